"""Count the instructions of the GPU kernels, and print the most that each could reach on an H100.

    python benchmarks/gpu_ceilings.py [--only PATTERN] [--assembly FOLDER]

It needs no GPU: `pip install cuda-bindings nvidia-cuda-nvrtc nvidia-cuda-nvdisasm`. Each case is
planned as a real copy would be, and compiled by NVRTC for sm_90. A ceiling is the speed at which
the busiest pipe would be full, over that of a plain copy. It is not a result: it knows nothing of
caches or latency. The exit status is 1 if a ceiling is under 90% or a kernel has scratch memory.

The counts are upper bounds. Every thread of the grid counts as running every instruction, on both
sides of each branch. A loop counts once for each axis that a launch has beyond two, and at least
once. The only other loop reads the source's last few bytes, in the last few threads.
"""

import argparse
import functools
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from importlib import metadata
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (gives NumPy its dtypes' names)
import numpy as np
from numpy.typing import NDArray

from restride._backends import kernels
from restride._backends.contract import BUFFER_ALIGNMENT, BY_VALUE, Placement
from restride._backends.cuda import compiler
from restride._backends.kernels.program import Program
from restride._backends.kernels.walk import most_digits
from restride._cli.bench.gpu import DEQUANTIZING, SIDE
from restride._core.cast import CastOptions
from restride._quantize.blocks import blocking_of
from restride._quantize.kernel import plan_decoding
from restride._quantize.schemes import SCHEMES, Rule

GOAL = 0.9

# An H100 SXM, and the results for each multiprocessor and clock in CUDA's programming guide.
CLOCKS = 132 * 1.98e9  # of all multiprocessors, in a second
COPY_BYTES = 3.0e12  # read and written, in a second
RATES = {"issue": 128, "integer": 64, "float64": 64, "memory": 32, "convert": 16}

# Whatever is not listed counts as an integer instruction, the multiplies and moves too.
PIPES = {
    "issue": "U.*|R2UR|S2UR|FADD|FMUL|FFMA|HADD2|HFMA2|BRA|BSSY|BSYNC|BAR|EXIT|NOP|WARPSYNC",
    "float64": "DADD|DMUL|DFMA|DSETP",
    "memory": "LD[GSLC]?|ST[GSL]?",
    "convert": "I2F|F2I|F2F|FRND|MUFU|FLO|POPC|BREV",
}


class Case(NamedTuple):
    name: str
    launches: Sequence[kernels.Launch]
    elements: int
    nbytes: int  # read and written


def copy(
    name: str,
    src: NDArray[Any],
    dtype: str | None = None,
    factors: tuple[int, ...] | None = None,
    nearest: bool = False,
) -> Case:
    """To a new array in C order, from a view of an aligned one. `factors` is their shape."""
    dst = np.empty(src.shape, dtype or src.dtype)  # neither array's memory is ever touched
    offset = src.ctypes.data - (src if src.base is None else src.base).ctypes.data
    places: tuple[Placement, ...] = ()
    if factors is not None:
        table = np.broadcast_to(np.empty(factors, "f4"), src.shape)
        places = (Placement(table.dtype, table.strides, 0 if factors else BY_VALUE),) * 2
    to = Placement(dst.dtype, dst.strides, 0)
    origin = Placement(src.dtype, src.strides, offset % BUFFER_ALIGNMENT)
    launches = kernels.plan_copy(src.shape, to, origin, CastOptions(False, nearest), factors=places)
    return Case(name, launches, src.size, src.nbytes + dst.nbytes)


def dequantizing(name: str, scheme_name: str, block: Any, dtype: str, is_transposed: bool) -> Case:
    scheme, shape = SCHEMES[scheme_name], (2 * SIDE, 2 * SIDE)
    blocking, has_extra = blocking_of(scheme, shape, block, name), scheme.rule == Rule.TWO_LEVEL
    out = np.empty(shape, dtype).T if is_transposed else np.empty(shape, dtype)
    arrays = [out, np.empty(blocking.data_shape, scheme.data_dtype)]
    nbytes = out.nbytes + arrays[1].nbytes
    if scheme.scale_dtype is not None:
        scales = np.empty(blocking.grid, scheme.scale_dtype)
        arrays += scales, np.broadcast_to(np.float32(1), scales.shape) if has_extra else scales
        nbytes += scales.nbytes
    places = (Placement(array.dtype, array.strides, 0) for array in arrays)
    launches = plan_decoding(scheme, shape, blocking.lengths, has_extra, False, *places)
    return Case(name, launches, out.size, nbytes)


def cases() -> Iterator[Case]:
    """The kernels of `restride bench --device cuda:0`, and then other common copies."""
    matrix, halves, bytes_ = (np.empty((SIDE, SIDE), dtype) for dtype in ("f4", "f2", "u1"))
    batch = matrix.reshape(16, 64, SIDE // 32, SIDE // 32)
    pixels, frame = (
        np.empty((16, SIDE // 4, SIDE // 4, 3), "u1"),
        np.empty((SIDE, 2 * SIDE, 3), "u1"),
    )
    planes, odd = pixels.transpose(0, 3, 1, 2), (SIDE - 1, SIDE - 3)
    yield copy("matrix f32", matrix.T)
    yield copy("matrix f16", halves.T)
    yield copy("matrix f32 odd", np.empty(odd, "f4").T)
    yield copy("channels last f32", batch.transpose(0, 2, 3, 1))
    yield copy("attention heads f32", batch.transpose(0, 2, 1, 3))
    yield copy("image batch to f16 planes", planes, "float16")
    yield copy("matrix u8", frame.reshape(2 * SIDE, -1).T)
    yield copy("frame to u8 planes", frame.transpose(2, 0, 1))
    yield copy("BGR to RGB", frame[..., ::-1])
    yield copy("mirror frame", frame[:, ::-1])
    yield copy("crop frame", frame[3:-2, 3:-2])
    yield from starmap(dequantizing, DEQUANTIZING)

    yield copy("matrix f16 odd", np.empty(odd, "f2").T)
    yield copy("matrix u8 odd", np.empty(odd, "u1").T)
    yield copy("matrix f32 to bf16", matrix.T, "bfloat16")
    yield copy("image batch to f32 planes", planes, "float32")
    yield copy("image batch to scaled bf16 planes", planes, "bfloat16", ())
    yield copy("image batch to normalised bf16 planes", planes, "bfloat16", (3, 1, 1))
    yield copy("odd images to u8 planes", np.empty((256, 375, 501, 3), "u1").transpose(0, 3, 1, 2))
    yield copy("mirrored crops to f16 planes", planes[..., 5:229, 230:6:-1], "float16", (3, 1, 1))
    yield copy("u8 planes to frame", frame.reshape(3, SIDE, -1).transpose(1, 2, 0))
    floats = matrix.reshape(4, SIDE // 2, -1)[:3].transpose(1, 2, 0)
    yield copy("f32 planes to scaled u8 frame", floats, "uint8", (), nearest=True)
    yield copy("RGBA to RGB", bytes_.reshape(SIDE, -1, 4)[..., :3])
    yield copy("mirror u8", bytes_[:, ::-1])
    yield copy("rotate frame", np.rot90(frame))
    yield copy("dense f32 to bf16", matrix, "bfloat16")
    yield copy("dense bf16 to f16", halves.view("bfloat16"), "float16")
    for small in ("e4m3fn", "e5m2"):
        yield copy(f"dense bf16 to {small}", halves.view("bfloat16"), f"float8_{small}")
        yield copy(f"dense {small} to bf16", bytes_.view(f"float8_{small}"), "bfloat16")


class Kernel(NamedTuple):
    assembly: str
    seconds: float  # to compile

    def number(self, pattern: str) -> int:
        found = re.search(pattern, self.assembly, re.DOTALL)
        if found is None:
            raise ValueError(f"nvdisasm printed nothing like {pattern}")
        return int(found[1], 0)

    @property
    def registers(self) -> int:
        return self.number(r"EIATTR_REGCOUNT.*?\.word\s+(0x\w+)")

    @property
    def scratch_bytes(self) -> int:
        return self.number(r"EIATTR_FRAME_SIZE.*?\.word\s+(0x\w+)")

    @property
    def shared_bytes(self) -> int:
        has_any = re.search(section := r"\.section\s+\.nv\.shared\.(?!reserved)", self.assembly)
        return self.number(section + r".*?\.zero\s+(\d+)") if has_any else 0

    def opcodes(self, trips: int | None) -> Counter[str]:
        """How often a thread runs each, at most. Without `trips`, there must be no loop."""
        labels: dict[str, int] = {}
        names: list[str] = []
        counts: list[int] = []
        code = self.assembly.partition(".section\t.text")[2]
        line = r"^(\.L_\w+):|^\s+/\*\w+\*/\s+(?:@\S+\s+)?(\w+)([^;\n]*);"
        for label, name, operands in re.findall(line, code, re.MULTILINE):
            if label:
                labels[label] = len(names)
                continue
            target = re.search(r"\.L_\w+", operands) if name == "BRA" else None
            start = labels.get(target[0]) if target else None
            if start == len(names):  # the branch to itself that ends a kernel
                break
            if name == "CALL" or (start is not None and trips is None):
                raise ValueError("a call or an unknown loop cannot be counted")
            names.append(name)
            counts.append(1)
            if start is not None and trips is not None:
                counts[start:] = [count * trips for count in counts[start:]]
        total: Counter[str] = Counter()
        for name, count in zip(names, counts, strict=True):
            total[name] += count
        return total

    def occupancy(self, threads: int) -> float:
        """The share of a multiprocessor's 2,048 threads that its registers and memory allow."""
        by_registers = 65536 // (-(-self.registers // 8) * 8 * threads)
        by_memory = 228 * 1024 // (self.shared_bytes + 1024)
        return min(min(by_registers, by_memory, 32) * threads / 2048, 1)


def disassembler() -> str:
    try:
        files = metadata.files("nvidia-cuda-nvdisasm") or []
    except metadata.PackageNotFoundError:
        files = []
    packaged = (str(file.locate()) for file in files if file.stem == "nvdisasm")
    return next(packaged, shutil.which("nvdisasm")) or sys.exit("pip install nvidia-cuda-nvdisasm")


@functools.cache
def compiled(program: Hashable) -> Kernel:
    options, start = compiler.options_for(90)[1], time.process_time()
    image = compiler.compile_image(kernels.source(program), options)
    seconds = time.process_time() - start
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(image)
        return Kernel(subprocess.check_output([disassembler(), path], text=True), seconds)


def trips_of(launch: kernels.Launch) -> int | None:
    """Of the loop in `locate`. The digits end a walk, and those that are not in use are zero."""
    program = launch.program
    if not isinstance(program, Program):
        return None
    size, most = 40 if program.has_table else 24, most_digits(program.has_table)
    return max(-(-len(launch.walk[-size * most :].rstrip(b"\0")) // size) - 2, 1)


def pipe_of(opcode: str) -> str:
    return next((pipe for pipe, names in PIPES.items() if re.fullmatch(names, opcode)), "integer")


def report(case: Case, folder: Path | None) -> bool:
    """Prints a row, and says whether it meets the goal."""
    launches, spills = case.launches, 0
    built = [compiled(launch.program) for launch in launches]
    work = dict.fromkeys(RATES, 0.0)  # instructions for each element
    for launch, kernel in zip(launches, built, strict=True):
        opcodes = kernel.opcodes(trips_of(launch))
        spills += opcodes["STL"] + opcodes["LDL"]
        for opcode, count in opcodes.items():
            for pipe in {"issue", pipe_of(opcode)}:
                work[pipe] += count * launch.groups * launch.group_size / case.elements
    size = case.nbytes / case.elements
    busiest = max(RATES, key=lambda pipe: work[pipe] / RATES[pipe])
    ceiling = CLOCKS * RATES[busiest] / work[busiest] * size / COPY_BYTES
    scratch, first = max(kernel.scratch_bytes for kernel in built), built[0]
    print(
        f"{case.name:38}{launches[0].kernel.removeprefix('copy_'):10}{work['issue']:7.1f}"
        f"{work['integer'] / work['issue']:8.0%}{ceiling:8.0%} {busiest:8}{first.registers:5}"
        f"{first.occupancy(launches[0].group_size):8.0%}{spills:7}{scratch:8}{first.seconds:8.2f}",
        flush=True,
    )
    if folder is not None:
        (folder / f"{case.name}.sass").write_text(first.assembly)
    return ceiling >= GOAL and not spills and not scratch


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", default="", help="the cases whose names match this expression")
    parser.add_argument("--assembly", type=Path, help="a folder to write each case's code to")
    arguments = parser.parse_args()
    version = ".".join(map(str, compiler.options_for(90)[0]))
    print(f"NVRTC {version}, sm_90. Over 100%, memory is the limit. These are not measurements.")
    print(
        f"{'case':38}{'kernel':10}{'instr.':>7}{'integer':>8}{'ceiling':>8} {'set by':8}{'regs':>5}"
        f"{'threads':>8}{'spills':>7}{'scratch':>8}{'build s':>8}"
    )
    chosen = (case for case in cases() if re.search(arguments.only, case.name))
    missed = [case.name for case in chosen if not report(case, arguments.assembly)]
    if missed:
        print(f"Under {GOAL:.0%}, or with scratch memory: {', '.join(missed)}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
