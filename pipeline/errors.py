"""The one error that users are meant to see."""


class TigerError(Exception):
    """A fault that the user can mend. Its message names the cause and the remedy, and is shown with no traceback."""
