"""The `restride` command. Each subcommand is a module with `register` and `run`."""

import argparse
import importlib
import io
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

import restride
from restride import _platform
from restride._cli.terminal import CommandError, tell

_COMMANDS = ("convert", "inspect", "bench", "time", "plan", "info")
_KILLED_BY_SIGPIPE = 128 + 13


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if found := re.fullmatch(r"argument (--[\w-]+): expected one argument", message):
            message += f"; write a value that starts with a minus as {found[1]}=VALUE"
        tell(f"{self.prog}: {message}; see `{self.prog} --help`")
        self.exit(2)


class _Stopped(BaseException):
    """Unwinds the command when a signal arrives, so that it cleans up."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    # A name in the output may be beyond its encoding, which is a small one in a pipe on Windows.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run(argv)
        if sys.stdout:
            sys.stdout.flush()
        return status
    except OSError as error:
        # Python flushes once more at exit, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if _platform.is_closed_pipe(error):
            return _KILLED_BY_SIGPIPE
        tell(f"restride: cannot write the output: {error.strerror}; send it somewhere else")
        return 1


def _run(argv: Sequence[str] | None) -> int:
    words = sys.argv[1:] if argv is None else argv
    # The other commands' imports would delay a small conversion.
    parser = _build_parser(words[:1] if words and words[0] in _COMMANDS else _COMMANDS)
    try:
        args, unknown = parser.parse_known_args(argv)
        if unknown:  # argparse would point to the help that lists no flags
            getattr(args, "parser", parser).error(f"unrecognized arguments: {' '.join(unknown)}")
    except SystemExit as exit:
        return int(exit.code or 0)
    if args.command is None:
        parser.print_help(sys.stderr)
        return 2

    name = f"restride {args.command}"
    try:
        with _stopping_on_signals(), _one_line_warnings(name):
            args.run(args)
    except _Stopped as stop:
        tell(f"{name}: stopped by {stop.signal.name}")
        return 128 + stop.signal
    except MemoryError:
        tell(f"{name}: out of memory; close other programs, or raise the memory limit")
        return 1
    except CommandError as error:
        # The library's messages open with their operation, which is often the command's name.
        tell(f"{name}: {str(error).removeprefix(f'{args.command}: ')}")
        return 1
    return 0


def _build_parser(names: Sequence[str] = _COMMANDS) -> argparse.ArgumentParser:
    # No abbreviations: each would become a promise that the next flag breaks.
    parser = _Parser(
        prog="restride",
        description="Change the layout and dtype of arrays at about the cost of copying them.",
        epilog="`restride COMMAND --help` describes a command.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"restride {restride.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    for name in names:
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(
            name,
            help=module.SUMMARY,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.register(command)
        command.set_defaults(run=module.run, parser=command)
    return parser


@contextmanager
def _stopping_on_signals() -> Iterator[None]:
    def stop(number: int, frame: FrameType | None) -> None:
        raise _Stopped(number)

    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in _platform.STOPPING_SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:  # as nohup leaves SIGHUP
                previous[number] = signal.signal(number, stop)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def _one_line_warnings(name: str) -> Iterator[None]:
    seen = set()

    def show(message: Warning | str, *details: object, **more: object) -> None:
        if str(message) not in seen:
            seen.add(str(message))
            tell(f"{name}: warning: {message}")

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
