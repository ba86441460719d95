"""Builds Restride, then runs the GPU bench and the CUDA tests, with no network.

It prints one summary, and changes nothing in this Python. What the machine lacks comes from a kit
of wheels, which `python tests/gpu_run prepare` fills beforehand.
"""

import argparse
import os
import platform
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gpu_run import kit, steps


def parse(arguments):
    parser = argparse.ArgumentParser("python tests/gpu_run", description=__doc__)
    add = parser.add_argument
    add("--kit", type=Path, default=kit.KIT, help="the folder of wheels (default: build/gpu-kit)")
    add("--output", type=Path, default=kit.ROOT / "build" / "gpu", help="the folder for the logs")
    add("--seconds", type=float, default=470, help="the time limit of the whole run (default: 470)")
    add("--workers", type=int, default=min(os.cpu_count() or 1, 8), help="processes for the tests")
    add("-k", metavar="EXPRESSION", help="only the CUDA tests that match, as in pytest")
    commands = parser.add_subparsers(dest="command", metavar="[prepare]")
    add = commands.add_parser("prepare", help="fill the kit, where there is a network").add_argument
    add("--python", default="{}.{}".format(*sys.version_info), help="its Python, such as 3.12")
    add("--machine", default=platform.machine(), help="its processor: x86_64 or aarch64")
    add("--glibc", type=int, default=28, metavar="N", help="it has glibc 2.N (default: 28)")
    add("--cuda", type=int, choices=(12, 13), default=13, help="its driver's major version")
    add("--installed", type=Path, metavar="FILE", help="its `pip freeze`: spares the large wheels")
    add("--build", action="store_true", help="add Restride, compiled here, for lack of a compiler")
    return parser.parse_args(arguments)


def prepare(given):
    try:
        installed = given.installed.read_text("utf-8-sig") if given.installed else ""
        target = given.python, given.machine, given.glibc, given.cuda
        wheels = kit.prepare(given.kit.resolve(), *target, installed, given.build)
    except (kit.KitError, OSError) as error:
        return f"prepare: {error}"
    for wheel in wheels:
        print(f"{wheel.stat().st_size / 2**20:7.1f} MiB  {wheel.name}")
    total = sum(wheel.stat().st_size for wheel in wheels) / 2**20
    print(f"{total:7.1f} MiB  in {given.kit}")
    return 0


def main(arguments):
    given = parse(arguments)
    if given.command:
        return prepare(given)
    # A shell's background job ignores Ctrl-C, and so would a step that is out of time.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    folders = given.kit.resolve(), given.output.resolve()
    options = ["-k", given.k] if given.k else []
    summary, passed = steps.Run(*folders, given.seconds, given.workers, options).perform()
    print(f"\n{summary}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
