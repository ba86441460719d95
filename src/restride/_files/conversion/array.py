"""Crops, transposes and casts one array, from any format to any that can hold it."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._copy.description import read_cast
from restride._core.cast import Cast
from restride._core.dtypes import DType
from restride._core.factors import working_dtype
from restride._core.layout import Shape, normalize_axes
from restride._files.blocks import Block, extents_of, iter_blocks, piece_extents
from restride._files.conversion.options import MAX_MEMORY, Options, Report
from restride._files.copies import cast_into, result_dtype
from restride._files.formats import format_named, npy
from restride._files.formats.interface import Contents, Format, NewArray, listed, refuse_to_delete
from restride._files.formats.labels import Labels, packing_of, plain_attributes
from restride._files.formats.libraries import writing
from restride._files.loop import Copy, Progress, Watcher
from restride._files.losses import Losses
from restride._files.staging import Room, copy_array
from restride._files.stores.cropped import Crop, cropped
from restride._files.stores.store import Store
from restride._files.stores.unpacked import unpacked

_ELEMENTS_AT_ONCE = 2**17
# NumPy counts bytes in these names, where other libraries count bits.
_COUNTS_BYTES = {"u8": "uint8", "i8": "int8", "f8": "float8_e4m3fn", "f16": "float16"}


def convert_array(
    contents: Contents,
    path: str,
    name: str,
    output: tuple[str, str | None],
    written: Format,
    options: Options,
    progress: Progress | None,
    close_input: Callable[[], None],
) -> Report:
    """Saves what `convert` would return. `output` is a path, and the array's name there."""
    report, stored = Report(), contents.arrays[name]
    if options.force and not output[1] and _is_same_file(path, output[0]):
        refuse_to_delete(output[0], contents.arrays, can_join=written.name in ("zarr", "hdf5"))
    source = _with_true_dtype(stored, contents, options)
    if source.dtype.hasobject or source.dtype.kind == "T" or source.dtype.shape:
        raise TypeError(
            f"{source.name} has dtype {source.dtype}, whose elements are not plain values of one "
            "size; read it with its own library"
        )
    labels = _all_labels(contents, path, name, output)
    source, labels = _with_true_values(source, labels, written, options, report)
    crop = _resolve(options.crop, source)
    if options.crop is not None:
        source = cropped(source, crop)
    ndim = len(source.shape)
    axes = range(ndim) if options.axes is None else normalize_axes(options.axes, ndim, "convert")
    shape = tuple(source.shape[axis] for axis in axes)
    cast = read_cast(
        "convert", None, options.scale, options.shift, options.saturate, options.rounding
    )
    dtype = report._dtype = result_dtype(source.name, source.dtype, options.dtype, cast)
    cast = cast.fitted(source.dtype, dtype, shape, "convert")

    def moved(lengths: Shape) -> Shape:
        kept = [n for n, part in zip(lengths, crop, strict=True) if isinstance(part, range)]
        return tuple(kept[axis] for axis in axes)

    # The strips of a TIFF file would make poor chunks.
    has_chunks = stored.chunks and shape and contents.format in ("zarr", "hdf5", "netcdf")
    new = NewArray(
        *output,
        shape=shape,
        dtype=dtype,
        labels=(labels.rescaled() if cast.factors else labels).moved(crop, axes),
        force=options.force,
        order=options.order,
        chunks=_lengths(options.chunks, shape, "--chunks"),
        shards=_lengths(options.shards, shape, "--shards"),
        zarr_format=options.zarr_format,
        old_name=name,
        old_chunks=moved(stored.chunks) if has_chunks and stored.chunks else None,
        moved=moved,
        keeps_values=not cast.factors and source.dtype == stored.dtype,
        fields=contents.fields,
        notes=report.notes,
    )
    losses = Losses(options.rounding == "nearest")
    watcher: Watcher | None = losses.watcher([name])
    if cast.factors:
        # The loop sees a Fortran-ordered output as it lies, with its axes reversed.
        seen = cast.transposed(tuple(range(ndim))[::-1]) if options.order == "F" else cast
        watcher = _after_scaling(losses.watcher([name]), seen, source.dtype, dtype)
    room = Room(
        options.max_memory or MAX_MEMORY,
        options.max_memory is not None,
        options.temp_dir or os.path.dirname(os.path.abspath(new.path)),
        ("--max-memory", "--temp-dir"),
    )
    assert written.write is not None
    with writing(), written.write(new) as place:
        copy_array(Copy(place, source, axes, cast, watcher), room, progress)
        contents.check_unchanged()
        close_input()  # which the output may replace
    report.overflows, report.underflows = dict(losses.overflows), dict(losses.underflows)
    if new.labels.others:
        report.notes.append(f"not carried over: {'; '.join(new.labels.others)}")
    if cast.factors and written.is_volume and "units" in new.labels.attributes:
        units = plain_attributes(new.labels.attributes).get("units")
        report.notes.append(
            f"the values have changed, but the attribute units still says {units!r}"
        )
    if contents.format != "npy" and format_named(new.path) is None:
        report.notes.append(
            f"the name {new.path} gives no format, so it is a .npy file; "
            "for another, end it in .zarr, .h5 or .tif"
        )
    report.notes += _notes_on_dtypes(options, dtype)
    return report


def _is_same_file(a: str, b: str) -> bool:
    return os.path.exists(b) and os.path.samefile(a, b)


def _all_labels(contents: Contents, path: str, name: str, output: tuple[str, str | None]) -> Labels:
    """The array's own, with a word on what the file has around it."""
    labels = contents.labels(name)
    others = list(labels.around)
    if contents.format in ("netcdf", "zarr"):
        folder = name[: name.rfind("/") + 1]
        axes = [axis for axis in labels.axes if axis and folder + axis != name]
        if found := [
            axis for axis in axes if folder + axis in (*contents.arrays, *contents.unopened)
        ]:
            others.append(f"the coordinates in {listed(found)}, which are arrays of their own")
    is_same_file = output[1] and _is_same_file(path, output[0])
    if keys := [key for shard in contents.shards for key in shard.metadata or ()]:
        others.append(f"the attributes of the whole file ({listed(keys, 4)})")
    return dataclasses.replace(labels, others=labels.others + ([] if is_same_file else others))


def _with_true_values(
    source: Store, labels: Labels, written: Format, options: Options, report: Report
) -> tuple[Store, Labels]:
    """Packed numbers stay packed only where the attributes that explain them stay true."""
    packing = packing_of(labels.implied | labels.attributes, source.dtype)
    if packing is None:
        return source, labels
    dtype = source.dtype if options.dtype is None else options.dtype
    is_scaled = options.scale is not None or options.shift is not None
    is_changed = is_scaled or dtype.newbyteorder("=") != source.dtype.newbyteorder("=")
    if not is_changed and written.name in ("zarr", "hdf5"):
        return source, labels
    if not (packing.is_scaled or packing.stored or is_scaled):
        if dtype.kind in "iu":  # which have no NaN, and which floats would round
            return source, labels.as_integers(dtype)
        if not packing.missing:  # they are NaN already
            return source, labels
    done = ["scale_factor and add_offset were applied"] * packing.is_scaled
    fate = "0" if options.dtype is not None and dtype.kind in "iu" else "NaN"
    done += [f"any value marked as missing became {fate}"] * bool(packing.missing)
    report.notes += [", and ".join(done)] if done else []
    # As in xarray, a valid range hides nothing here: files often give it in the unpacked units.
    return unpacked(source, packing._replace(valid=(None, None))), labels.unpacked()


def _resolve(crop: tuple[slice | int, ...] | None, source: Store) -> Crop:
    given, shape = crop or (), source.shape
    if len(given) > len(shape):
        raise ValueError(
            f"--crop has {len(given)} axes, but {source.name} has shape {shape}; give fewer"
        )
    parts: list[range | int] = list(map(range, shape))
    for axis, part in enumerate(given):
        try:
            parts[axis] = found = range(shape[axis])[part]
        except IndexError:
            found = range(0)
        if found == range(0) and (shape[axis] or isinstance(part, int)):
            raise ValueError(
                f"--crop leaves nothing of axis {axis} of {source.name}, whose shape is {shape}; "
                "give a range inside it, in the order of the input's axes"
            )
    return parts


def _lengths(given: Shape | None, shape: Shape, flag: str) -> Shape | None:
    """One length stands for every axis, as far as each reaches, and -1 for a whole axis."""
    if given is None:
        return None
    if len(given) not in (1, len(shape)) or not shape:
        raise ValueError(
            f"{flag} has {len(given)} lengths, but the output has shape {shape}; "
            "give one for each of its axes"
        )
    if len(given) < len(shape):
        given = tuple(given[0] if given[0] < whole else -1 for whole in shape)
    return tuple(max(whole, 1) if n == -1 else n for n, whole in zip(given, shape, strict=True))


def _after_scaling(watch: Watcher, cast: Cast, source: DType, target: DType) -> Watcher | None:
    """Values are lost in the cast of the scaled ones, which the copy never holds."""
    working = working_dtype(source, target, "convert") if target.kind in "iu" else np.dtype("f8")
    if target.kind == "b" or target == np.dtype("f8"):
        return None
    scale, shift = (np.abs(np.asarray(factor, "f8")) for factor in cast.factors)
    if source.kind in "biu" and target == "f4" and all(map(_is_moderate, (scale, shift))):
        return None

    def watch_scaled(block: Block, values: Any, result: Any) -> None:
        factors = (cast if values.ndim == len(cast.factors[0].shape) else cast.flattened()).part(
            block
        )
        extents = piece_extents(values.shape, (1,) * values.ndim, _ELEMENTS_AT_ONCE)
        for part in iter_blocks(values.shape, extents):
            scaled = np.empty(extents_of(part), working)
            cast_into(scaled, values[(*part, ...)], Cast(factors=factors.part(part).factors))
            watch(block, scaled, result[(*part, ...)])

    return watch_scaled


def _is_moderate(magnitudes: NDArray[Any]) -> bool:
    """No integer times such a factor leaves the range of float32."""
    return bool(np.all((magnitudes == 0) | ((magnitudes > 1e-15) & (magnitudes < 1e15))))


def _notes_on_dtypes(options: Options, dtype: DType) -> list[str]:
    notes = []
    for flag, spelling in (
        ("--dtype", options.spelling),
        ("--input-dtype", options.input_spelling),
    ):
        if meant := _COUNTS_BYTES.get(spelling or ""):
            notes.append(
                f"{flag} {spelling} is {np.dtype(spelling)}, since NumPy's short names count "
                f"bytes; if you meant bits, write {meant}"
            )
    factors = [
        np.asarray(factor) for factor in (options.scale, options.shift) if factor is not None
    ]
    if options.dtype is None and dtype.kind in "iu" and any((f % 1).any() for f in factors):
        notes.append(
            f"the output is {dtype.name}, like the input, so the scaled values lost their "
            "fractions; pass --dtype float32 to keep them"
        )
    return notes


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
