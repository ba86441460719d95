"""`restride bench`."""

import argparse
import dataclasses
import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import restride
from restride import _platform
from restride._cli.bench import gpu
from restride._cli.bench.cases import COLUMNS, Case, builtin_cases, read_cases
from restride._cli.bench.measure import measure
from restride._cli.bench.peers import installed_peers
from restride._cli.bench.report import FORMAT_VERSION, build_report, describe_case, print_table
from restride._cli.bench.sizes import QUICK_SIZES, SIZES, sized_cases
from restride._cli.bench.transfers import measure_transfers, print_transfers
from restride._cli.terminal import CommandError, progress_bar
from restride._runtime.machine import describe_machine

SUMMARY = "time Restride beside memcpy, NumPy, PyTorch, JAX and OpenCV"

# One of each kind, at full size: smaller arrays would time the cache instead.
QUICK_CASES = (
    "matrix f32 odd",
    "4K frame to planes",
    "image batch to float planes",
    "BGR to RGB",
    "channels last",
    "f32 to bf16",
)
_ROUNDS, _QUICK_ROUNDS = 4, 2
_MAX_THREADS = 1024

_EPILOG = f"""\
A file of cases has a header and a row for each; only `shape` is required:
  {",".join(COLUMNS)}
  mirrored planes,1080 1920 3,uint8,: ::-1,2 0 1,float32
"""


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Time everyday layout changes and casts beside memcpy and whichever of NumPy,\n"
        "PyTorch, JAX and OpenCV are installed: large arrays, then sizes from 1 KiB up,\n"
        "and then transfers if there is a CUDA or OpenCL device. Every result is checked."
    )
    parser.epilog = _EPILOG
    add = parser.add_argument
    add("--quick", action="store_true", help="a short run: fewer cases and fewer rounds")
    add("--threads", metavar="N", type=_threads, help="threads for all (default: Restride's)")
    add("--only", metavar="TEXT", help="only the cases with TEXT in their name")
    add("--cases", metavar="FILE", help="time the cases in this CSV file instead")
    add("--device", metavar="NAME", help="time only the transfers to this device, such as cuda:0")
    add("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> None:
    if args.device is not None:
        return _run_transfers(args)
    cases = _select(args)
    is_whole = args.only is None and args.cases is None
    sized = list(sized_cases(QUICK_SIZES if args.quick else SIZES)) if is_whole else []
    everything = [*cases, *(case for _, case in sized)]
    threads = args.threads or restride.get_num_threads()
    rounds = _QUICK_ROUNDS if args.quick else _ROUNDS
    machine = describe_machine()
    measurements = []
    with _limited_to(threads), progress_bar(counts_bytes=False) as advance:
        advance("loading the peers", 0, len(everything))
        peers = installed_peers(threads)
        for done, case in enumerate(everything):
            advance(case.name, done, len(everything))
            try:
                measurements.append(measure(case, peers, threads, rounds))
            except (TypeError, ValueError) as error:
                raise CommandError(f"cannot run `{case.name}`: {error}") from error
    report = build_report(measurements[: len(cases)], peers, machine, threads, rounds)
    if is_whole:
        report["sizes"] = [
            {"size": size} | describe_case(measurement)
            for (size, _), measurement in zip(sized, measurements[len(cases) :], strict=True)
        ]
        for device in sorted(restride.devices()[1:], key=lambda found: not _is_gpu(found))[:1]:
            report["transfers"] = _transfers(device, args)
    if args.json:
        print(json.dumps(report, indent=2))
        return
    print_table(report)
    if "transfers" in report:
        print()
        _print_transfers(report["transfers"])


def _run_transfers(args: argparse.Namespace) -> None:
    if args.only is not None or args.cases is not None:
        raise CommandError("--only and --cases choose copies on the host; leave out --device")
    try:
        device = restride.Device(args.device)
    except ValueError as error:
        raise CommandError(str(error).removeprefix("Device: ")) from error
    if device is restride.Device("cpu"):
        raise CommandError("the CPU has no transfers to time; leave out --device")
    transfers = _transfers(device, args)
    if args.json:
        machine = dataclasses.asdict(describe_machine())
        report = {"format_version": FORMAT_VERSION, "machine": machine, "transfers": transfers}
        print(json.dumps(report, indent=2))
    else:
        _print_transfers(transfers)


def _is_gpu(device: object) -> bool:
    return str(device).startswith("cuda")


def _print_transfers(report: dict[str, Any]) -> None:
    (gpu.print_report if _is_gpu(report["device"]) else print_transfers)(report)


def _transfers(device: restride.Device, args: argparse.Namespace) -> dict[str, Any]:
    threads = restride.get_num_threads()
    restride.set_num_threads(args.threads or threads)  # the driver keeps its own, and its CPUs
    try:
        rounds = _QUICK_ROUNDS if args.quick else _ROUNDS
        if _is_gpu(device):
            return gpu.measure(device, gpu.QUICK_SIDE if args.quick else gpu.SIDE, rounds)
        return measure_transfers(device, rounds)
    except (RuntimeError, MemoryError) as error:
        raise CommandError(error) from error
    finally:
        restride.set_num_threads(threads)


def _select(args: argparse.Namespace) -> list[Case]:
    try:
        cases = builtin_cases() if args.cases is None else read_cases(args.cases)
    except OSError as error:
        raise CommandError(f"cannot read {args.cases}: {error.strerror}; check the path") from error
    except ValueError as error:
        raise CommandError(error) from error
    if args.only is not None:
        names = ", ".join(case.name for case in cases[:30])
        cases = [case for case in cases if args.only.casefold() in case.name.casefold()]
        if not cases:
            raise CommandError(f"no case has `{args.only}` in its name; choose from: {names}")
    elif args.quick and args.cases is None:
        cases = [case for case in cases if case.name in QUICK_CASES]
    for case in cases:
        _check_fits(case)
    return cases


def _check_fits(case: Case) -> None:
    """The system would grant the memory, and kill the process when it is used."""
    # Source and result, again for memcpy, again for JAX, and the reference and its comparison.
    needed = 4 * math.prod(case.shape) * (case.dtype.itemsize + case.to.itemsize)
    memory = _platform.physical_memory()
    if needed > memory:
        raise CommandError(
            f"`{case.name}` needs about {needed / 2**30:,.1f} GiB and this machine has "
            f"{memory / 2**30:,.1f}; give it a smaller shape"
        )


@contextmanager
def _limited_to(threads: int) -> Iterator[None]:
    """Also takes the other CPUs away, since not every peer can be told how many to use."""
    with ExitStack() as restore:
        restore.callback(restride.set_num_threads, restride.get_num_threads())
        restore.enter_context(_platform.confined_to_cpus(threads))
        restride.set_num_threads(threads)
        yield


def _threads(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MAX_THREADS):
        raise argparse.ArgumentTypeError(f"expected 1 to {_MAX_THREADS} but found {text!r}")
    return int(text)
