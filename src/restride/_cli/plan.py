"""`restride plan`."""

import argparse
import io
import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from restride._cli.terminal import CommandError, printable, progress_bar, tell

if TYPE_CHECKING:
    from restride.memory import Plan

SUMMARY = "give each buffer of a trace an offset in one arena"

_EXAMPLES = """\
examples:
  restride plan buffers.csv -o plan.csv --capacity 1MiB
  restride plan profile.json.gz -o plan.csv --html plan.html
  restride plan plan.csv --check
"""

_UNITS = {"": 1, "b": 1, "kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Give each buffer an offset, so that no two share a byte while both are alive and the\n"
        "arena is as small as can be found. Ctrl-C ends the search and keeps the best plan."
    )
    parser.epilog = _EXAMPLES
    add = parser.add_argument
    add(
        "input",
        metavar="TRACE",
        nargs="?",  # `--check PLAN` may stand alone
        help="a CSV of id,lower,upper,size, a PyTorch profiler trace, a CUDA memory snapshot, "
        "or a saved Trace",
    )
    add(
        "-o",
        "--output",
        metavar="PLAN.csv",
        help="the file to write, in Restride's own format if it ends in .json "
        "(default: standard output)",
    )
    add(
        "--capacity",
        metavar="N",
        type=_bytes,
        help="stop at the first plan within N bytes, such as 65536 or 64KiB; fail without one",
    )
    add("--timeout", metavar="S", type=_seconds, default=10, help="seconds to search (default: 10)")
    add("--html", metavar="FILE", help="also write a report, as one self-contained page")
    add("--device", metavar="D", help="cpu or cuda:N, in PyTorch's traces (default: the busiest)")
    add(
        "--check",
        metavar="PLAN",
        nargs="?",
        const=True,
        help="verify the offsets in TRACE instead, or that the file PLAN is a plan for TRACE",
    )


def run(args: argparse.Namespace) -> None:
    # Imported late, so that the other commands start no slower.
    from restride.memory._formats import files
    from restride.memory._planning import report

    if args.input is None and isinstance(args.check, str):
        args.input, args.check = args.check, True
    if args.input is None:
        raise CommandError("there is no TRACE to plan; see `restride plan --help`")
    to_stdout = args.output == "-" or (args.output is None and args.check is None)
    if to_stdout and sys.stdout is None:
        raise CommandError("standard output is closed; name a file with -o")
    _check_outputs(args)
    try:
        plan = _solve(args) if args.check is None else _check(args)
    except (ValueError, TimeoutError) as error:
        raise CommandError(str(error).removeprefix("solve: ")) from error

    if to_stdout:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", newline="")  # as in a file, on any system
        sys.stdout.write(files.spell(plan._content(), as_table=True))
    elif args.output is not None:
        as_table = not args.output.lower().removesuffix(".gz").endswith(".json")
        with _writing(args.output):
            files.write_text(args.output, files.spell(plan._content(), as_table=as_table))
    if args.html is not None:
        page = report.render(
            plan._content(), printable(os.path.basename(args.input)), args.capacity
        )
        with _writing(args.html):
            files.write_text(args.html, page)
    count = len(plan.trace._buffers)
    summary = f"{count:,} buffer{'s' * (count != 1)}, {_standing(plan.height, plan.lower_bound)}"
    (tell if to_stdout else print)(summary if args.check is None else f"valid: {summary}")


def _solve(args: argparse.Namespace) -> "Plan":
    from restride.memory import Trace
    from restride.memory._solve import search

    total = math.ceil(min(args.timeout, 86400))
    with progress_bar(counts_bytes=False) as advance:
        advance("reading", 0, total)
        with _reading(args.input):
            trace = Trace.load(args.input, device=args.device)
        advance("placing", 0, total)
        began = time.monotonic()

        def report(height: int, lower_bound: int) -> None:
            advance(_standing(height, lower_bound), int(time.monotonic() - began), total)

        with _ctrl_c_as_keyboard_interrupt():
            plan, interrupt = search(trace, args.capacity, args.timeout, report)
    if interrupt:
        tell("restride plan: note: interrupted, so this is the best plan so far")
    return plan


def _check(args: argparse.Namespace) -> "Plan":
    from restride.memory import Plan, Trace

    name = args.input if args.check is True else args.check
    with _reading(name):
        plan = Plan.load(name)
    if args.check is not True:
        with _reading(args.input):
            trace = Trace.load(args.input, device=args.device)
        offsets = dict(zip(plan.trace._buffers.ids, plan.offsets, strict=True))
        if strays := offsets.keys() ^ set(trace._buffers.ids):
            raise ValueError(
                f"buffer {min(strays)!r} is in only one of {args.input} and {name}; plan it again"
            )
        plan = Plan(trace, [offsets[buffer] for buffer in trace._buffers.ids])
    if args.capacity is not None and plan.height > args.capacity:
        raise ValueError(
            f"{name} needs {plan.height:,} bytes, but the capacity is {args.capacity:,}; "
            "plan it again with --capacity"
        )
    return plan


def _standing(height: int, lower_bound: int) -> str:
    from restride.memory._planning.report import verdict

    return f"height {height:,} bytes, {verdict(height, lower_bound)}"


def _check_outputs(args: argparse.Namespace) -> None:
    """Finds a wrong path before the search, not after it."""
    from restride._files.atomic import Drafts

    if args.html == "-":
        raise CommandError("the report cannot go to standard output; give --html a file name")
    taken = {os.path.realpath(name) for name in (args.input, args.check) if isinstance(name, str)}
    for name in (None if args.output == "-" else args.output, args.html):
        if name is None:
            continue
        path = os.path.realpath(name)
        if path in taken:
            raise CommandError(f"{name} is named twice, so it would be lost; choose another name")
        if os.path.isdir(path):
            raise CommandError(f"cannot write {name}: it is a folder; name a file in it")
        if not os.path.isdir(os.path.dirname(path)):
            raise CommandError(f"cannot write {name}: its folder is missing; create that first")
        with _writing(name), Drafts(overwrite=True) as drafts:
            drafts.add(name, 0)
            taken.add(path)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot read {name}: {error.strerror}; check the path") from error


@contextmanager
def _writing(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(
            f"cannot write {name}: {error.strerror}; choose another place"
        ) from error
    except ValueError as error:
        raise CommandError(error) from error


@contextmanager
def _ctrl_c_as_keyboard_interrupt() -> Iterator[None]:
    """The search keeps its plan on KeyboardInterrupt. One that it passes on stops the command."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        previous(signal.SIGINT, None)
        raise
    finally:
        signal.signal(signal.SIGINT, previous)


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,30})\s*([a-z]*)", text.strip().lower().replace("_", ""))
    if not match or match[2] not in _UNITS:
        raise argparse.ArgumentTypeError(
            f"expected bytes such as 1048576, 512KiB or 2GiB but found {text!r}"
        )
    return int(match[1]) * _UNITS[match[2]]


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise argparse.ArgumentTypeError(f"expected seconds such as 2.5 but found {text!r}")
    return seconds
