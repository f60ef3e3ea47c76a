"""Keeps the credentials in a URI out of whatever is stored, uploaded or printed."""

import re
from functools import cache
from itertools import groupby

HIDDEN = "***"
NAMES = "password|passwd|pwd|token|secret|key|keyid|signature|sig|credential|auth|jwt|hmac"


def redacted(text: str, whole: bool = False) -> str:
    """The text with the user, the password and any secret query value of each URI in it replaced by `HIDDEN`.

    A URI ends at white space, unless it is the `whole` text.
    """
    if "@" not in text and "=" not in text:
        return text
    hidden = {at for form in _forms(whole) for match in form.finditer(text) for at in range(*match.span(1))}
    if not hidden:
        return text
    runs = groupby(range(len(text)), hidden.__contains__)
    return "".join(HIDDEN if secret else "".join(text[at] for at in places) for secret, places in runs)


@cache
def _forms(whole: bool) -> list[re.Pattern[str]]:
    """Each one's group is a secret. They may overlap, as when a password has an `@` or an `=`."""
    end, quotes = (r"\0", "") if whole else (r"\s", "'\"")
    forms = (
        rf"://([^{end}/]*)@",
        rf"://([^{end}/:]*:(?!\d+/)[^{end}]*)@",  # a password with a bare slash, unless it could be a port and a path
        rf"(?:postgres|mysql)[\w+]*://([^{end}?]*)@",  # even then, since a database's path has no `@`
        rf"(?:[?&;][\w.-]*(?:{NAMES})|password)=([^{end}&]*[^{end}&{quotes}])",
    )
    return [re.compile(form, re.IGNORECASE) for form in forms]
