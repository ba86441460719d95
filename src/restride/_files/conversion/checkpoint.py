"""Casts, filters, renames, joins or shards the tensors of a checkpoint."""

import fnmatch
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from restride._core.errors import warn_caller
from restride._core.patterns import read_patterns
from restride._files.atomic import Drafts
from restride._files.conversion.options import Options, Report
from restride._files.formats import index, safetensors
from restride._files.formats.interface import FLOATS, Contents, Format, Outline, Shard, shown
from restride._files.loop import Progress, copy_all
from restride._files.losses import Losses
from restride._files.saving import copies_into
from restride._files.selection import FloatCast, Matcher, check_float
from restride._files.stores.store import Store

MAX_MEMORY = 2**26

# A checkpoint's own names for dtypes count bits.
_NUMPY_COUNTS_BYTES = {"f8": "float64, or a float8 type such as float8_e4m3fn", "f16": "float16"}


def convert_checkpoint(
    contents: Contents,
    src: str,
    dst: str,
    written: Format | None,
    options: Options,
    progress: Progress | None,
) -> Report:
    check_options(src, options)
    written = written or safetensors.FORMAT
    if written.holds_one_array or written.create is None:
        raise ValueError(
            f"{src} is a checkpoint, which {dst} cannot hold; "
            "end it in .safetensors or .safetensors.index.json"
        )
    if options.shard_size is not None and written is not index.FORMAT:
        raise ValueError(
            f"{dst} is one file, which --shard-size cannot cut; end it in .safetensors.index.json"
        )
    report, losses = Report(), Losses()
    only, keep = (
        _matcher(flag, getattr(options, flag), contents.arrays) for flag in ("only", "keep")
    )
    arrays = {name: store for name, store in contents.arrays.items() if not only or only(name)}
    cast = FloatCast(options.dtype, options.saturate, keep)
    dtypes = cast.dtypes_of(arrays)
    names = renamed(arrays, options.rename)
    outline = Outline(
        {
            names[name]: (store.shape, dtypes.get(name, store.dtype))
            for name, store in arrays.items()
        },
        [
            Shard([names[n] for n in shard.names if n in names], shard.metadata)
            for shard in contents.shards
        ],
        options.shard_size,
        contents.fields,
    )
    old_names = {new: old for old, new in names.items()}
    with Drafts(overwrite=options.force, is_derived=True) as drafts:
        places = {
            old_names[new]: place for new, place in written.create(dst, outline, drafts).items()
        }
        copies = copies_into(
            {n: p for n, p in places.items() if n in dtypes}, arrays, cast.options, losses
        )
        copies += copies_into({n: p for n, p in places.items() if n not in dtypes}, arrays)
        copy_all(copies, MAX_MEMORY, progress)
        contents.check_unchanged()
        drafts.commit()
    report.overflows = {name: losses.overflows[name] for name in arrays if name in losses.overflows}
    report.underflows = {
        name: losses.underflows[name] for name in arrays if name in losses.underflows
    }
    if options.dtype is not None:
        report.notes += _note_uncast(arrays)
    return report


def check_options(src: str, options: Options) -> None:
    if flag := options.first_given("axes", "order", "rounding", "input_dtype"):
        raise ValueError(f"{src} is a checkpoint, and {flag} is for .npy; leave it out")
    if meant := _NUMPY_COUNTS_BYTES.get(options.spelling or ""):
        raise ValueError(f"--dtype {options.spelling} could count bits or bytes; write {meant}")
    if options.dtype is not None:
        check_float(options.dtype, "--dtype")


def renamed(names: Collection[str], rules: Sequence[tuple[str, str]]) -> dict[str, str]:
    """The new name of each. A rule replaces text, which `^` ties to the start of the name."""
    result = dict(zip(names, names, strict=True))
    for old, new in rules:
        if old.startswith("^"):
            found = {k: new + v[len(old) - 1 :] for k, v in result.items() if v.startswith(old[1:])}
        else:
            found = {k: v.replace(old, new) for k, v in result.items() if old in v}
        if not found:
            raise ValueError(
                f"--rename finds {shown(old)} in no name; `restride inspect` lists them"
            )
        result |= found
    owners: dict[str, str] = {}
    for name, new in result.items() if rules else ():
        if owners.setdefault(new, name) != name:
            raise ValueError(
                f"--rename gives both {shown(owners[new])} and {shown(name)} the name "
                f"{shown(new)}; "
                "make OLD longer, or start it with ^"
            )
    return result


def _matcher(flag: str, patterns: Sequence[str], names: Collection[str]) -> Matcher | None:
    for pattern in patterns:
        if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
            message = (
                f"--{flag} {shown(pattern)} matches no tensor; "
                "a pattern must match the whole name, "
                "as '*norm*' does, and `restride inspect` lists the names"
            )
            if flag == "only":
                raise ValueError(message)
            warn_caller(message, UserWarning)
    return read_patterns(patterns, flag, "convert_file")


def _note_uncast(arrays: Mapping[str, Store]) -> list[str]:
    dtypes = Counter(store.dtype for store in arrays.values())
    kept = [
        f"{count:,} {safetensors.code_of(dtype)}"
        for dtype, count in dtypes.items()
        if "float" in dtype.name and dtype.newbyteorder("=") not in FLOATS
    ]
    return [f"block-scaled tensors were copied as they are ({', '.join(kept)})"] if kept else []
