"""The failure that the command line prints as one line, with no traceback."""


class UsageError(ValueError):
    """Something that the user can mend. The message gives the cause and the fix."""
