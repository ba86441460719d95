"""Transposes and casts one array."""

from restride._core.cast import Cast, cast_options
from restride._core.layout import normalize_axes
from restride._files.atomic import Drafts
from restride._files.conversion.options import Options, Report
from restride._files.copies import result_dtype
from restride._files.formats import npy
from restride._files.formats.interface import Contents, Format, Outline
from restride._files.loop import Copy, Progress, copy_all
from restride._files.losses import Losses
from restride._files.stores.store import Store


def convert_array(
    contents: Contents,
    src: str,
    dst: str,
    written: Format | None,
    options: Options,
    progress: Progress | None,
) -> Report:
    """Saves what `convert` would return."""
    ((name, source),) = contents.arrays.items()
    source = _with_true_dtype(source, contents, options)
    written = written or npy.FORMAT
    if not written.holds_one_array or written.create is None:
        raise ValueError(f"{src} holds one array, but {dst} names a checkpoint; end it in .npy")
    if flag := options.first_given(
        "keep", "only", "rename", "shard_size", "dequantize", "quantize"
    ):
        raise ValueError(f"{src} holds one array, and {flag} is for checkpoints; leave it out")
    ndim = len(source.shape)
    axes = range(ndim) if options.axes is None else normalize_axes(options.axes, ndim, "convert")
    cast = Cast(None, cast_options(options.saturate, options.rounding, "convert"))
    dtype = result_dtype(src, source.dtype, options.dtype, cast)
    shape = tuple(source.shape[axis] for axis in axes)
    outline = Outline({name: (shape, dtype)}, fields=contents.fields, order=options.order)
    losses = Losses(options.rounding == "nearest")
    with Drafts(overwrite=options.force, is_derived=True) as drafts:
        place = written.create(dst, outline, drafts)[name]
        copy = Copy(place, source, axes, cast, losses.watcher([name]))
        copy_all([copy], options.max_memory, progress)
        contents.check_unchanged()
        drafts.commit()
    report = Report(dict(losses.overflows), dict(losses.underflows))
    if written is npy.FORMAT and not npy.can_name(dtype):
        report.notes.append(
            f".npy cannot name {dtype.name}, so {dst} holds raw bytes; read it with "
            f"np.load(...).view(ml_dtypes.{dtype.name}), or with --input-dtype {dtype.name}"
        )
    return report


def _with_true_dtype(source: Store, contents: Contents, options: Options) -> Store:
    """Applies --input-dtype. Never guesses: one raw byte could be any of the float8 types."""
    name, stored, claimed, target = source.name, source.dtype, options.input_dtype, options.dtype
    if claimed is None:
        if npy.is_raw(stored) and (options.saturate or (target is not None and target != stored)):
            guess = {1: ", such as float8_e4m3fn", 2: ", such as bfloat16"}.get(stored.itemsize, "")
            raise TypeError(
                f"{name} holds raw {stored.itemsize}-byte elements, which cannot be cast; "
                f"name their dtype with --input-dtype{guess}"
            )
        return source
    if claimed == stored:
        return source
    # Integers are the other common disguise: PyTorch users save `t.view(torch.int16)`.
    is_disguised = npy.is_raw(stored) or (stored.kind in "iu" and not npy.can_name(claimed))
    if not (is_disguised and contents.format == "npy"):
        raise TypeError(
            f"{name} says that it holds {stored}, not {claimed}; leave out --input-dtype"
        )
    if claimed.hasobject or claimed.itemsize != stored.itemsize:
        raise TypeError(
            f"{name} has {stored.itemsize}-byte elements, which cannot be {claimed}; "
            "give --input-dtype a numeric dtype of that size"
        )
    return npy.reinterpreted(contents, claimed)
