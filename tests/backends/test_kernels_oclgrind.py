"""Oclgrind finds no stray access, misaligned access or data race in the kernels."""

from pathlib import Path

import pytest
from support.system import require_program, run_python

from restride._quantize.schemes import SCHEMES

pytestmark = pytest.mark.slow

PRELUDE = """
import warnings
import numpy as np
from support.cells import PATTERNS, check_pattern
from support.kernels import KERNELS, Runner, check_copy, check_scaled, permutation, random_case
warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
rng = np.random.default_rng(0)
"""

# The buffers have no margins, so that a step past either end is out of bounds. On a GPU, the
# larger shapes here take cells.
EVERY_KERNEL = """
runner = Runner("Oclgrind")
origin, target = np.dtype({origin!r}), np.dtype({target!r})
for is_cpu in (False, True):
    used = set()
    for shape in {matrices}:
        case = permutation(rng, shape, (1, 0), target, origin, margin=0)
        used |= check_copy(runner, *case, is_cpu=is_cpu, few=2000)
    for shape in [(1043,), (5, 3, 3)]:
        case = permutation(rng, shape, (0, 2, 1)[: len(shape)], target, origin, margin=0)
        used |= check_copy(runner, *case, is_cpu=is_cpu, few=1000)
    assert used == KERNELS[is_cpu], used
    for _ in range({random_cases}):
        check_copy(runner, *random_case(rng, 2000, target, origin, margin=0), is_cpu=is_cpu)
"""

SCALED = """
runner = Runner("Oclgrind")
for is_cpu in (False, True):
    for shape, order in [((70, 37), (1, 0)), ((3, 400), (1, 0)), ((9, 48), (0, 1)), ((43,), (0,))]:
        for _ in range(4):
            case = permutation(rng, shape, order, np.dtype("f4"), np.dtype("u1"), margin=0)
            check_scaled(runner, rng, *case, is_cpu=is_cpu)
"""

# Oclgrind 21.10 lacks llvm.fshl, which some shuffles compile to. A hidden factor of 1 prevents it.
CELLS = """
word = "? words[at / 4]"
runner = Runner("Oclgrind", edit=lambda text: text.replace(word, f"{word} * get_work_dim()"))
for pattern in PATTERNS.values():
    # In small groups, small images have whole tiles and edges alike.
    smaller = pattern._replace(sides=(48, 48) if pattern.channels == 1 else (16, 48))
    assert check_pattern(runner, rng, smaller, most_threads=16) != {"copy_elements"}, pattern
"""

SPOILED = """
runner = Runner("Oclgrind", edit=lambda text: text.replace({old!r}, {new!r}))
case = permutation(rng, (40, 38), (1, 0), np.dtype("f4"), np.dtype("f4"), margin=0)
try:
    check_copy(runner, *case, is_cpu=False, few=0)
except AssertionError:
    pass  # the values may be wrong too
"""


@pytest.fixture
def findings(tmp_path):
    """Runs code with Oclgrind as the only driver, and returns what it reports."""
    prefix = Path(require_program("oclgrind", "oclgrind")).resolve().parents[1]
    driver = next(prefix.glob("lib/oclgrind/liboclgrind-rt-icd.so"))
    (tmp_path / "oclgrind.icd").write_text(f"{driver}\n")
    pytest.importorskip("pyopencl")

    def run(code):
        log = tmp_path / "log"
        run_python(
            PRELUDE + code,
            PYTHONPATH=str(Path(__file__).parents[1]),
            PYOPENCL_NO_CACHE="1",
            OCL_ICD_VENDORS=str(tmp_path),
            OCLGRIND_DATA_RACES="1",
            OCLGRIND_UNIFORM_WRITES="1",
            OCLGRIND_MAX_ERRORS="10",
            OCLGRIND_LOG=str(log),
        )
        return log.read_text()

    return run


def test_nothing_is_found(findings):
    code = EVERY_KERNEL.format(
        origin="f2", target="f4", matrices=[(70, 37), (3, 400)], random_cases=0
    )
    assert findings(code) == ""


def test_nothing_is_found_in_reading_factors(findings):
    assert findings(SCALED) == ""


def test_nothing_is_found_in_any_sort_of_cell(findings):
    assert findings(CELLS) == ""


# Oclgrind 21.10 lacks llvm.abs, which casts from wide signed integers to floats compile to.
@pytest.mark.parametrize(
    ("origin", "target"), [("u1", "u1"), ("f4", "u1"), (">u8", "f2"), ("c16", "c8"), ("c16", "c16")]
)
def test_nothing_is_found_for_any_size_or_alignment(findings, origin, target):
    matrices = [(70, 37), (2, 700), (700, 2), (3, 400), (400, 3), (4, 300), (300, 4), (150, 9)]
    code = EVERY_KERNEL.format(origin=origin, target=target, matrices=matrices, random_cases=20)
    assert findings(code) == ""


@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        pytest.param("BARRIER();", "", "data race", id="barrier"),
        pytest.param("SRC_PLANES < rows", "SRC_PLANES <= rows", "Invalid read", id="bounds"),
    ],
)
def test_a_spoiled_kernel_is_found(findings, old, new, finding):
    assert finding in findings(SPOILED.format(old=old, new=new))


# Its flush runs the whole queue, and so would never return from behind a user event.
HELD = """
import faulthandler
import restride as rs
from support.devices import Gate, distinct, filled

faulthandler.dump_traceback_later(60, exit=True)  # a hang here holds the GIL
host, first, second = filled("cpu", 7), rs.Stream("opencl:0"), rs.Stream("opencl:0")
gates = [Gate(rs.Device("cpu")), Gate(first)]
uploaded = host.to(non_blocking=True).to("opencl:0", stream=first, non_blocking=True)
mirrored = uploaded[::-1].to(dtype="f4", stream=second, non_blocking=True)
assert not mirrored.is_ready
assert distinct(filled("opencl:0", 1)) == {1}  # other streams go on
for gate in gates:
    gate.open()
assert distinct(mirrored) == {7}
"""


def test_work_behind_a_held_stream_does_not_hang(findings):
    assert findings(HELD) == ""


DEQUANTIZING = """
from support.decoding import check_in_exact_buffers, random_quantized
runner = Runner("Oclgrind", edit=lambda text: text.replace({old!r}, {new!r}))
for name, shape, block, zeros, dtype, axes in {cases}:
    q = random_quantized(rng, name, shape, block, zeros=zeros)
    try:
        check_in_exact_buffers(runner, q, dtype, axes)
    except AssertionError:
        assert {old!r}  # a spoiled kernel's values may be wrong too
"""
TRANSPOSED = ("mxfp4", (2, 12, 32), None, None, "float32", (0, 2, 1))
SCHEME_CASES = [(name, (256,), None, None, "bfloat16", None) for name in SCHEMES]
LAYOUT_CASES = [
    TRANSPOSED,
    ("int4", (5, 14), (2, 3), "i1", "float32", None),
    ("int8", (12, 6), (-1, 1), "f2", "float64", (1, 0)),
    ("fp8", (3, 12, 20), (2, 8, 8), None, "float32", None),
]


@pytest.mark.parametrize("cases", [SCHEME_CASES, LAYOUT_CASES], ids=["schemes", "layouts"])
def test_nothing_is_found_in_dequantising(findings, cases):
    assert findings(DEQUANTIZING.format(old="", new="", cases=cases)) == ""


def test_a_spoiled_dequantising_kernel_is_found(findings):
    bounds = {"old": "index >= (INDEX)decoding->rows", "new": "index > (INDEX)decoding->rows"}
    assert "Invalid read" in findings(DEQUANTIZING.format(**bounds, cases=[TRANSPOSED]))
