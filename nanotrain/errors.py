"""The exceptions that end a command without a traceback."""


class UserError(Exception):
    """Something the user can put right. The message names the cause and the cure."""


class Stopped(Exception):
    """A run was saved and stopped before its end, on request."""

    def __init__(self, status: int) -> None:
        self.status = status
