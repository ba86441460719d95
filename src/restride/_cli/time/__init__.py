"""`restride time`."""

import argparse
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from restride import _platform
from restride._cli.terminal import CommandError

if TYPE_CHECKING:
    from restride._timing.results import Comparison, Timing

SUMMARY = "time or compare Python statements, or saved PyTorch and ONNX models"

_EXAMPLES = """\
examples:
  restride time -s 'import jax.numpy as jnp; x = jnp.ones((1000, 1000))' 'x @ x'
  restride time -s 'import numpy as np; x = np.ones(10**6)' 'x * 2' 'x + x'
  restride time --model resnet.pt2 --input-dims 1,3,224,224 --memory-format channels_last
  restride time --model bert.pt --input-dims '1,128;1,128' --input-type int64 --device cuda:1
  restride time --model resnet.pt2 --model resnet.onnx
"""
_MODEL_FLAGS = ("input_dims", "input_type", "memory_format", "device", "include_transfers")
_ONE_TIME, _SEVERAL_TIME = 2.0, 5.0
# A plan is replayed from the fourth call, and TorchScript optimises during the first three.
_SETTLING_CALLS = 3


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Time Python statements or saved models until the work has ended, on\n"
        "whichever device it runs. Several are compared with the first."
    )
    parser.epilog = _EXAMPLES
    _allow_flags_between_statements(parser)
    add = parser.add_argument
    add("statements", metavar="STATEMENT", nargs="*", help="Python code; each is timed apart")
    add("-s", "--setup", metavar="CODE", action="append", help="code to run once, before all")
    add(
        "--max-time", metavar="S", type=_seconds, help="seconds to spend (default: 2; 5 to compare)"
    )
    add("--warmup", metavar="N", type=_count(0), help="untimed calls (default: until steady)")
    add("--iter", metavar="N", type=_count(1), help="timed calls (default: until precise)")
    add("--cold", action="store_true", help="empty the caches before each call")
    add("--bytes", metavar="N", type=_count(0), help="the bytes that a call moves, to show GB/s")
    add("--planned", action="store_true", help="replay allocations from a plan")
    add("--json", action="store_true", help="print JSON, with every sample, instead of a table")
    add = parser.add_argument_group("models").add_argument
    add(
        "--model",
        metavar="FILE",
        action="append",
        help="a torch.export, TorchScript or ONNX file that you trust; repeat it to compare",
    )
    add(
        "--input-dims",
        metavar="1,3,224,224",
        action="append",
        help="an input's shape; repeat it, or use ';', for more (default: as exported)",
    )
    add(
        "--input-type",
        metavar="D",
        action="append",
        help="a PyTorch dtype, for all inputs or for each (default: as exported, or float32)",
    )
    add(
        "--memory-format",
        metavar="F",
        action="append",
        help="contiguous, channels_last or channels_last_3d (default: as exported)",
    )
    add("--device", metavar="NAME", help="a PyTorch device, such as cuda:1 or mps (default: cpu)")
    add("--include-transfers", action="store_true", help="time the upload and the download too")


def _allow_flags_between_statements(parser: argparse.ArgumentParser) -> None:
    """argparse takes one run of statements, and its intermixed mode refuses subcommands."""
    parse = parser.parse_known_args

    def parse_twice(args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        namespace, rest = parse(args, namespace)
        later, unknown = parse(rest)
        namespace.statements += later.statements
        return namespace, unknown

    vars(parser)["parse_known_args"] = parse_twice


def run(args: argparse.Namespace) -> None:
    # Imported late, so that the other commands start without them.
    from restride._cli.time import model, statements
    from restride._timing.report import labels
    from restride._timing.saved import as_json

    _check_flags(args)
    with ExitStack() as scope:
        # The code may print, or replace sys.stdout.
        scope.enter_context(_output_to_stderr() if args.json else redirect_stdout(sys.stdout))
        facts: dict[str, Any] = {}
        models: dict[str, Any] = {}
        namespace = scope.enter_context(statements.as_script())
        if args.model is None:
            scope.enter_context(statements.own_tracebacks())
            fns = statements.prepare(args.statements, args.setup or [], namespace)
        else:
            with statements.own_tracebacks():
                fns = statements.prepare([], args.setup or [], namespace)
            for number, path in enumerate(args.model, 1):
                name = f"{path} ({number})" if path in fns else path
                fns[name], models[name] = scope.enter_context(model.prepared(args, path))
            facts |= {"model": models[args.model[0]], "models": models}
        if args.planned:
            from restride.memory import planned

            fns = {name: planned(fn) for name, fn in fns.items()}
        result = _measure(fns, args)
    if args.planned:
        facts["planned"] = {name: _replay_counts(fn) for name, fn in fns.items()}
    if args.json:
        print(as_json(result, **facts))
        return
    names = labels(list(fns))
    opening = [f"{names[n]}: " * (len(fns) > 1) + model.describe(m) for n, m in models.items()]
    opening += [""] * bool(models)
    replays = [f"{names[n]}: {_describe_replay(c)}." for n, c in facts.get("planned", {}).items()]
    text = "\n".join([*opening, str(result), *replays])
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """That of C libraries and child processes too."""

    def flush() -> None:
        with suppress(AttributeError, OSError, ValueError):
            sys.__stdout__.flush()  # type: ignore[union-attr]
        _platform.flush_c_streams()

    with ExitStack() as scope:
        flush()
        with suppress(OSError):  # one of the two is closed
            saved = os.dup(1)
            scope.callback(os.close, saved)
            scope.callback(os.dup2, saved, 1)
            os.dup2(2, 1)
        scope.callback(flush)
        with redirect_stdout(sys.stderr):
            yield


def _check_flags(args: argparse.Namespace) -> None:
    if args.model is not None and args.statements:
        raise CommandError("--model takes no statements; leave out one or the other")
    if args.model is None:
        if not args.statements:
            raise CommandError("there is nothing to time; give a statement, or --model FILE")
        for flag in _MODEL_FLAGS:
            if getattr(args, flag):
                raise CommandError(f"--{flag.replace('_', '-')} is for models; add --model FILE")
    if args.iter is not None and args.max_time is not None:
        raise CommandError("--iter and --max-time both say when to stop; leave one out")
    if args.planned and args.warmup is not None and args.warmup < _SETTLING_CALLS:
        raise CommandError(
            f"--planned needs time to make its plan; give a --warmup of {_SETTLING_CALLS} or more"
        )


def _measure(
    fns: dict[str, Callable[[], object]], args: argparse.Namespace
) -> "Timing | Comparison":
    from restride._timing.options import options_of
    from restride._timing.results import Comparison
    from restride._timing.rounds import measure

    usual_time = _ONE_TIME if len(fns) == 1 else _SEVERAL_TIME
    given = {
        "max_time": usual_time if args.max_time is None else args.max_time,
        "warmup": args.warmup,
        "rounds": args.iter,
        "batch": args.iter and 1,
        "cold": args.cold,
        "nbytes": args.bytes,
    }
    settling = _SETTLING_CALLS if args.planned or args.model else 0
    timings = measure(fns, options_of("time", fns, given), least_warmup=settling)
    return Comparison(timings) if len(timings) > 1 else timings.popitem()[1]


def _replay_counts(step: Any) -> dict[str, int] | None:
    replay = step.last_replay
    return None if replay is None else {"hits": replay.hits, "misses": replay.misses}


def _describe_replay(counts: dict[str, int] | None) -> str:
    if counts is None:
        return "no allocations were replayed"
    if not (total := counts["hits"] + counts["misses"]):
        return "nothing to replay; a plan holds the CPU arrays that a call both makes and frees"
    return f"the plan served {counts['hits']:,} of {total:,} allocations"


def _count(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        is_number = re.fullmatch(r"\d+(_\d+)*|\d+(\.\d+)?[eE]\+?\d\d?", text) and len(text) < 20
        count = Fraction(text) if is_number else -1
        if count < least or count != int(count):
            raise argparse.ArgumentTypeError(
                f"expected a whole number, {least} or more, but found {text!r}"
            )
        return int(count)

    return parse


def _seconds(text: str) -> float:
    try:
        seconds = float(text.removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise argparse.ArgumentTypeError(f"expected seconds, such as 0.5, but found {text!r}")
    return seconds
