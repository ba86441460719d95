"""What the commands say on standard error: failures, notes and progress."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from restride._files.progress import printable as printable
from restride._files.progress import progress_bar as progress_bar


class CommandError(Exception):
    """A failure that the user can mend. The message gives the cause, then the cure."""


@contextmanager
def refusing() -> Iterator[None]:
    """Around a public function, whose errors give their cause and their cure."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or str(error)
        if error.filename is not None and not reason.startswith("cannot "):
            reason = f"cannot read {error.filename}: {reason}"
        raise CommandError(reason if "; " in reason else f"{reason}; check the path") from error
    except (TypeError, ValueError, ImportError) as error:
        raise CommandError(error) from error


def tell(message: str) -> None:
    """Prints exactly one line."""
    if sys.stderr:
        with suppress(OSError):  # the terminal has gone, so there is nobody to tell
            print(printable(message), file=sys.stderr)
