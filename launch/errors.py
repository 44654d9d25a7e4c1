"""The failure that the command line prints as one line, with no traceback."""

import contextlib
from collections.abc import Iterator


class UsageError(ValueError):
    """Something that the user can mend. The message gives the cause and the fix."""


@contextlib.contextmanager
def as_usage_errors() -> Iterator[None]:
    """For calls of the public names that refuse bad input with a one-line `ValueError`."""
    try:
        yield
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(str(error)) from None
