"""The ways in which a command ends early without a traceback."""


class TigerError(Exception):
    """A fault that the user can mend. Its message names the cause and the remedy, and is shown with no traceback."""


class Stopped(Exception):
    """Training was asked to stop, and has saved. The command exits with `STATUS`, on which a scheduler can requeue."""

    STATUS = 75  # EX_TEMPFAIL


class Damaged(TigerError):
    """A checkpoint's file that is not as it was written."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        return f"{self.path} is missing or damaged. Restore it, or use another checkpoint."
