"""What a build depends on, and its text."""

import functools
import math
from importlib import resources
from typing import Any, NamedTuple

from restride._backends.kernels.cell import WIDEST_ACCESS, Cell
from restride._backends.kernels.formats import (
    BOOL,
    FLOAT,
    POWER_OF_TWO,
    Format,
    format_of,
    word_format,
)
from restride._backends.kernels.walk import most_digits
from restride._core.cast import CastOptions
from restride._core.dtypes import DType, is_engine_dtype, is_plain

GROUP_SIZE = 256  # threads on a GPU, unless it allows fewer
TURNS = 4  # elements for each of them, in the kernel that has no cells


class Program(NamedTuple):
    dst: Format
    src: Format
    options: CastOptions
    is_aligned: bool
    is_cpu: bool
    work: Format | None = None  # of the factors, if it scales
    group_size: int = GROUP_SIZE  # a power of two
    has_table: bool = False  # or else any factors are arguments
    cell: Cell | None = None  # on a GPU, it decides which one kernel the program has

    @property
    def widest(self) -> int:
        return max(self.dst.size, self.src.size)

    @property
    def tile(self) -> int:
        """Elements in a CPU's tile."""
        return 32768 // max(self.src.size, 2)


def choose_program(
    dst: DType, src: DType, options: CastOptions, dst_grain: int, src_grain: int, is_cpu: bool
) -> Program:
    """Casts that do the same share a program. A side's grain divides its elements' addresses.

    A program that only moves bytes may take an element as several words.
    """
    if is_engine_dtype(dst) and is_engine_dtype(src):
        target, origin = format_of(dst), format_of(src)
        options = CastOptions(
            options.saturate and _can_saturate(target, origin),
            options.round_to_nearest and origin.kind == FLOAT and target.is_integer,
        )
        if options.saturate or not _has_same_bits(target, origin):
            is_aligned = dst_grain % target.part_size == 0 and src_grain % origin.part_size == 0
            return Program(target, origin, options, is_aligned, is_cpu)
    elif dst != src or not is_plain(dst):
        raise TypeError(f"copy: a device cannot copy {src} to {dst}; convert it on the host")
    size = math.gcd(dst.itemsize, WIDEST_ACCESS)
    grain = math.gcd(dst_grain, src_grain)
    word = word_format(size if grain % min(size, 8) == 0 else math.gcd(size, grain))
    return Program(word, word, CastOptions(), True, is_cpu)


def choose_scaling_program(
    dst: DType, src: DType, work: DType, options: CastOptions, grains: tuple[int, int], is_cpu: bool
) -> Program:
    target, origin = format_of(dst), format_of(src)
    options = CastOptions(
        options.saturate and target.kind == FLOAT, options.round_to_nearest and target.is_integer
    )
    is_aligned = grains[0] % target.size == 0 and grains[1] % origin.size == 0
    return Program(target, origin, options, is_aligned, is_cpu, format_of(work))


def _can_saturate(dst: Format, src: Format) -> bool:
    if dst.specials == POWER_OF_TWO:  # even zero is out of its range
        return True
    if BOOL in (dst.kind, src.kind):
        return False
    if dst.kind == FLOAT:
        return src.kind == FLOAT or dst.bias < 127
    return src.is_integer and (
        dst.kind != src.kind or dst.width - dst.padding < src.width - src.padding
    )


def _has_same_bits(dst: Format, src: Format) -> bool:
    if dst.is_integer and src.is_integer and not dst.padding:
        return dst._replace(kind=src.kind) == src
    return dst == src


def source(program: Any, *, has_float64: bool = True, has_subnormals: bool = True) -> str:
    """The whole text of a launch's program, for OpenCL C 1.2 and for CUDA alike.

    The flags say what the device's own arithmetic offers. The results are the same without.
    """
    if not isinstance(program, Program):  # not a copy
        return str(program.source(has_subnormals=has_subnormals))
    work = program.work
    constants: dict[str, object] = {
        "SATURATE": int(program.options.saturate),
        "ROUND_TO_NEAREST": int(program.options.round_to_nearest),
        "IS_ALIGNED": int(program.is_aligned),
        "MOST_DIGITS": most_digits(program.has_table),
        "HAS_TABLE": int(program.has_table),
        "GROUP_SIZE": program.group_size,
        "TURNS": TURNS,
        "TILE": program.tile,
        "WORK": f"u{work.width if work else 32}",
        "WORK_WIDTH": work.width if work else 0,
    }
    if work:
        constants["WORK_FORMAT"] = _initializer(work)
        constants["HAS_FLOAT64"] = int(has_float64)
        constants["HAS_SUBNORMALS"] = int(has_subnormals)
    for side, form in (("DST", program.dst), ("SRC", program.src)):
        constants[f"{side}_FORMAT"] = _initializer(form)
        constants[f"{side}_PART"] = f"u{form.width}"
        constants[f"{side}_PARTS"] = form.parts
    kernel = ["cpu" if program.is_cpu else "elements"]
    if cell := program.cell:
        kernel = ["cell", "tiles" if cell.x_cells else "packs"]
        constants |= cell.constants(program.dst.size, program.src.size)
        # What every address is a multiple of.
        constants["SRC_GRAIN"] = program.src.part_size if program.is_aligned else 1
        constants["DST_GRAIN"] = f"u{program.dst.width if program.is_aligned else 8}"
    header = "".join(f"#define {name} {value}\n" for name, value in constants.items())
    files = ["dialect", "number", *(["arithmetic"] if work else []), "element", "walk"]
    files += kernel
    return "\n".join([header, *map(_read, files)])


def float32_prelude(*, has_subnormals: bool) -> str:
    """The casts and the float32 arithmetic, for a kernel that is not a copy."""
    header = f"#define WORK_WIDTH 32\n#define HAS_SUBNORMALS {int(has_subnormals)}\n"
    return "\n".join([header, *map(_read, ("dialect", "number", "arithmetic"))])


def _initializer(form: Format) -> str:
    return "{" + ", ".join(str(int(field)) for field in form) + "}"


@functools.cache
def _read(name: str) -> str:
    return resources.files(__package__).joinpath(f"{name}.cl").read_text(encoding="ascii")
