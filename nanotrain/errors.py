"""The one exception that commands show without a traceback."""


class UserError(Exception):
    """Something the user can put right. The message names the cause and the cure."""
