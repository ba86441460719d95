"""The steps of a run, each within its share of the time, and their one summary."""

import importlib.metadata
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple
from xml.etree import ElementTree

from cuda_driver import control

from gpu_run.kit import ROOT, KitError, built_wheel, missing_wheels, pip

SITE = ROOT / "build" / "gpu-site"  # all that a run installs

# The most of the time limit that each may take. The tests get whatever is left.
_BENCH_SHARE, _RULES_SHARE = 0.35, 0.15
_GRACE = 10  # seconds for a step that is out of time to write its report
_MOST_LISTED = 15
_PACKAGES = ("numpy", "cuda-bindings", "torch", "jax", "numba", "cupy-cuda12x", "cupy-cuda13x")
_FOR_THE_TEST_DRIVER = {"timing/test_waiting_on_cuda.py"}

_BENCH = """
import sys
from restride._cli import main
from restride._cli.bench import gpu
gpu.SIDE = {side} or gpu.SIDE
sys.exit(main(["bench", "--device", "cuda:0", "--json"]))
"""
_TABLE = """
import json, sys
from restride._cli.bench import gpu
gpu.print_report(json.load(sys.stdin)["transfers"])
"""


class Outcome(NamedTuple):
    passed: bool
    result: str
    details: str = ""


def files_with_cuda_tests():
    """Those that use the mark, and the folders whose fixtures do."""
    tests, found = ROOT / "tests", []
    for path in sorted([*tests.glob("*/conftest.py"), *tests.glob("*/test_*.py")]):
        is_marked = re.search(r"\bmark\.cuda\b", path.read_text(encoding="utf-8"))
        if is_marked and path.relative_to(tests).as_posix() not in _FOR_THE_TEST_DRIVER:
            found.append(path.parent if path.name == "conftest.py" else path)
    return [path.relative_to(ROOT).as_posix() for path in found if path.parent not in found]


class Run:
    def __init__(self, kit, output, seconds, workers, pytest_options):
        self._kit, self._output, self._seconds = kit, output, seconds
        self._workers, self._pytest_options = workers, pytest_options
        self._start = time.monotonic()
        self._is_rehearsal = control.is_active()

    def perform(self):
        """The summary, and whether all passed. The bench goes first, so that it has a quiet GPU."""
        self._output.mkdir(parents=True, exist_ok=True)
        steps = self.install, self.build, self.bench, self.rules, self.tests
        for name in ("summary.txt", "bench.json", *(f"{step.__name__}.log" for step in steps)):
            (self._output / name).unlink(missing_ok=True)  # or it could pass for this run's
        rows, details, passed = [], [], True
        for step in steps:
            print(f"{step.__name__} ...", flush=True)
            start = time.monotonic()
            outcome = step()
            rows.append(f"{step.__name__:9}{time.monotonic() - start:5.0f} s  {outcome.result}")
            details += [outcome.details.rstrip()] if outcome.details else []
            passed &= outcome.passed
            if not passed and step in (self.install, self.build):
                break
        verdict = f"{'PASSED' if passed else 'FAILED'} in {time.monotonic() - self._start:.0f} s"
        parts = [self._heading(), *details, "\n".join(rows), f"{verdict}. Logs: {self._output}"]
        summary = "\n\n".join(parts)
        (self._output / "summary.txt").write_text(summary + "\n", encoding="utf-8")
        return summary, passed

    def install(self):
        shutil.rmtree(SITE, ignore_errors=True)
        try:
            wheels = missing_wheels(self._kit, builds=built_wheel(self._kit) is None)
        except KitError as error:
            return Outcome(False, "FAILED", str(error))
        if not wheels:
            return Outcome(True, "nothing was missing")
        names = sorted(wheel.rpartition("/")[2].partition("-")[0] for wheel in wheels)
        return self._pip_install(wheels, "install.log", f"from the kit: {', '.join(names)}")

    def build(self):
        if wheel := built_wheel(self._kit):
            return self._pip_install([str(wheel)], "build.log", "from the kit")
        options = ["--no-build-isolation", "--config-settings=build-dir=build/gpu-{wheel_tag}"]
        outcome = self._pip_install([*options, str(ROOT)], "build.log", "compiled")
        cure = "Without a C++ compiler or Python's headers, prepare the kit with --build."
        return outcome if outcome.passed else outcome._replace(details=f"{outcome.details}\n{cure}")

    def _pip_install(self, arguments, log, result):
        # A second installation into one folder would skip bin/, which nothing needs.
        options = ["--isolated", "--no-index", "--no-deps", "--no-compile", f"--target={SITE}"]
        status = self._call([*pip(self._kit), "install", *options, *arguments], log)
        return Outcome(True, result) if status == 0 else self._failure(status, log)

    def bench(self):
        code = _BENCH.format(side=128 if self._is_rehearsal else None)
        with (self._output / "bench.json").open("w+b") as report:
            status = self._call([sys.executable, "-c", code], "bench.log", _BENCH_SHARE, report)
            if status != 0:
                return self._failure(status, "bench.log")
            report.seek(0)
            table = subprocess.check_output(
                [sys.executable, "-c", _TABLE], stdin=report, env=_environment(), text=True
            )
        *lines, goals = table.splitlines()
        return Outcome(True, f"every result is right. {goals}", "\n".join(lines))

    def rules(self):
        return self._pytest("rules", ["tests/cuda_driver/rules"], _RULES_SHARE)

    def tests(self):
        marks = "cuda and not gpu" if self._is_rehearsal else "cuda"
        options = ["--gpu", "-m", marks, "--without-peers", "--durations=20"]
        options += f"--numprocesses={self._workers}", "--dist=worksteal"
        return self._pytest("tests", [*options, *files_with_cuda_tests(), *self._pytest_options], 1)

    def _pytest(self, name, arguments, share):
        report, log = SITE / f"{name}.xml", f"{name}.log"
        options = ["-p", "no:cacheprovider", "--tb=short", f"--junit-xml={report}"]
        status = self._call([sys.executable, "-m", "pytest", *options, *arguments], log, share)
        if status not in (0, 1, None) or not report.exists():
            return self._failure(status, log)
        counts, details = read_report(report)
        result = counts if status is not None else f"OUT OF TIME after {counts}"
        return Outcome(status == 0, result, details)

    def _call(self, command, log, share=1, stdout=None):
        """The exit status, or None if the time ran out."""
        left = self._start + self._seconds - _GRACE - time.monotonic()
        with (self._output / log).open("wb") as file:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=_environment(),
                stdin=subprocess.DEVNULL,
                stdout=stdout or file,
                stderr=file,
                process_group=0,
            )
        try:
            return process.wait(max(min(left, share * self._seconds), 0))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE)
            return None
        finally:
            with suppress(ProcessLookupError):  # whatever it left would hold on to the GPU
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _failure(self, status, log):
        lines = (self._output / log).read_text(errors="replace").splitlines()[-_MOST_LISTED:]
        details = "\n".join([f"The end of {log}:", *(f"  {line[:200]}" for line in lines)])
        return Outcome(False, "OUT OF TIME" if status is None else "FAILED", details)

    def _heading(self):
        versions = [f"Python {platform.python_version()}"]
        for name in _PACKAGES:
            found = importlib.metadata.distributions(name=name, path=[str(SITE), *sys.path])
            versions += [f"{name} {each.version}" for each in found][:1]
        title = "Restride on a GPU"
        if self._is_rehearsal:
            title = "A rehearsal on the CUDA test driver, whose speeds mean nothing"
        return f"{title}\n{', '.join(versions)}"


def read_report(path):
    """From pytest's JUnit file: the counts, and the failures and reasons for skips."""
    passed, failures, skips = 0, [], Counter()
    for case in ElementTree.parse(path).iterfind(".//testcase[@name]"):
        if faults := [*case.iter("failure"), *case.iter("error")]:
            test = f"{case.get('classname')}::{case.get('name')}"
            failures.append(f"FAILED {test}: {_message_of(faults[0])}")
        elif (skip := case.find("skipped")) is not None:
            skips[_message_of(skip)] += 1
        else:
            passed += 1
    lines = failures[:_MOST_LISTED] + ["FAILED ..."] * (len(failures) > _MOST_LISTED)
    lines += (f"Skipped {count}: {why}" for why, count in skips.most_common(_MOST_LISTED))
    return f"{passed} passed, {len(failures)} failed, {skips.total()} skipped", "\n".join(lines)


def _message_of(element):
    return element.get("message", "").partition("\n")[0][:120]


def _environment():
    def before(name, *folders):
        return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))

    # In CI a skip fails, and the package would be compiled anew by every test that starts Python.
    kept = {k: v for k, v in os.environ.items() if k not in ("CI", "PYTHONDONTWRITEBYTECODE")}
    folders = [*SITE.glob("cmake/data/bin"), SITE / "bin"]
    libraries = [os.environ.get("LD_LIBRARY_PATH"), *map(str, SITE.glob("nvidia/*/lib"))]
    return kept | {
        "PYTHONPATH": before("PYTHONPATH", SITE),
        "PATH": before("PATH", *folders),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
        "PYTHONUNBUFFERED": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or each process takes most of the GPU
    }
