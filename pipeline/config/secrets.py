"""Keeps the credentials in a URI out of whatever is stored, uploaded or printed."""

import re

HIDDEN = "***"
_USER = re.compile(r"(?<=://)[^\s/]*@|(?<=://)[^\s/:]*:(?!\d*/)\S*@")  # the second: a password with a bare slash
_QUERY = re.compile(r"([?&][\w.-]*(?:password|passwd|pwd|token|secret|key|signature|sig|credential)=)[^\s&'\"]+", re.I)


def redacted(text: str) -> str:
    """The text with the user, the password and any secret query value of each URI in it replaced by `HIDDEN`."""
    return _QUERY.sub(rf"\1{HIDDEN}", _USER.sub(f"{HIDDEN}@", text))
