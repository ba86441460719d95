"""Lets Ctrl-C end the command quietly while it is still importing NumPy.

The package is imported before any code of the command runs, so this is its first import. It does
nothing in any other program.
"""

import os
import sys


def _is_the_command() -> bool:
    program = sys.argv[0] if getattr(sys, "argv", None) else ""
    if program == "-m":  # Python has not found the module yet
        return sys.orig_argv[-len(sys.argv)] in ("restride", "-mrestride")
    return os.path.basename(program) in ("restride", "restride.exe")


if _is_the_command():
    import signal

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        # There is nothing to clean up. A command sets its own handler before it starts work.
        signal.signal(signal.SIGINT, lambda number, frame: os._exit(128 + number))
