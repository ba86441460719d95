"""Stacks the columns of a batch, whatever their kinds, devices and options."""

import contextlib
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from restride._api.samples import Column
from restride._api.trees import is_float, passes_through
from restride._copy.allocation import allocate_result, check_plain_bytes
from restride._copy.batch import copy_all
from restride._copy.collate import collate
from restride._copy.description import Call, Copy, as_operand, device_of, read_cast
from restride._copy.export import hand_over
from restride._copy.run import with_queue
from restride._copy.single import copy_into, needs_numpy, new_copy
from restride._core._native import TensorBase, empty, stack_if_plain, to_if_plain
from restride._core.cast import NO_CAST, Cast
from restride._core.dtypes import DType, is_engine_dtype
from restride._core.layout import Shape, normalize_axes
from restride._core.tree import LEAF_ERRORS, Path, name_leaf, naming_leaf, spelled
from restride._core.views import MOST_AXES, part_of, transposed
from restride._interop.frameworks.adapter import Framework
from restride._interop.frameworks.registry import NUMPY, check_kind, framework_named, framework_of
from restride._interop.labels import placed
from restride._interop.protocols.dlpack import in_native_order
from restride._interop.readers import read_for
from restride._interop.request import ArrayOrTensor, Request
from restride._runtime.device import CPU, Device
from restride._tensor import Tensor

_SMALL_ITEM_BYTES = 16 << 10  # to read one in Python takes as long as to copy it twice
_COPIED_BYTES = 64 << 10  # a native copy of so few is quicker than an export


class Options(NamedTuple):
    """As they were given, in the order of `stack_if_plain`."""

    dtype: Any = None
    axes: Any = None
    scale: Any = None
    shift: Any = None
    saturate: Any = False
    rounding: Any = "trunc"


def request_for(path: Path, index: int) -> Request:
    return Request("stack", f"arrays[{index}]{spelled(path)}", is_source=True, may_copy=True)


class _Job(NamedTuple):
    """A column that has been checked."""

    items: Sequence[Any]
    shape: Shape  # of the result
    dtype: DType
    back: Shape  # the result's axes, in the order of the stack
    cast: Cast
    to: Device
    origin: Device
    call: Call
    padding: Any = None  # one element of the result, if the items differ in shape


class Stacker(NamedTuple):
    to: Device | None
    framework: Framework
    pad: Any
    call: Call
    is_plain: bool  # host arrays would stay on the host, and the call blocks
    is_shared: bool

    def stack(self, columns: list[tuple[Column, Options]]) -> list[Any]:
        results = [self._begin(column, options) for column, options in columns]
        shared = [i for i, x in enumerate(results) if self._can_share(x)] if self.is_shared else []
        if shared:
            for index, result in zip(
                shared, self._share([results[i] for i in shared]), strict=True
            ):
                results[index] = result
        for index, (column, options) in enumerate(columns):
            if type(results[index]) in (_Job, np.ndarray) and index not in shared:
                try:
                    results[index] = self._finish(results[index])
                except LEAF_ERRORS as error:
                    name_leaf(error, column.path, "stack")
                    raise
            if column.holds == "arrays" and options.axes is None:
                results[index] = self._in_subclass(results[index], column.items)
        return results

    def _begin(self, column: Column, options: Options) -> Any:
        """The result, if that is quick: of the kind, or a new NumPy array. Or else a `_Job`."""
        path, items, holds = column
        if holds == "other":
            return None if all(item is None for item in items) else list(items)
        if holds == "numbers":
            numbers = _read_numbers(items, path, 0)
            numbers = numbers if options.dtype is not None else self.framework.narrowed(numbers)
            if self.is_plain and all(map(operator.is_, options, Options())):
                return numbers
            items = [numbers[index, ...] for index in range(len(numbers))]
        elif type(items[0]) is list:
            rows = _read_lists(items, path, options.dtype)
            items = rows if options.dtype is not None else list(map(self.framework.narrowed, rows))
        if self.is_plain:
            if not self.is_shared and self.framework.is_made_natively:
                stacked = stack_if_plain(items, *options, self.framework.kind, self.pad)
            elif not self.is_shared or getattr(items[0], "nbytes", 0) < _SMALL_ITEM_BYTES:
                stacked = stack_if_plain(items, *options, "numpy", self.pad)
            else:
                stacked = None
            if stacked is not None:
                return stacked
        return self._describe(items, path, options)

    def _describe(self, arrays: Sequence[Any], path: Path, options: Options) -> _Job:
        with naming_leaf(path, "stack"):
            factors = placed(arrays[0], options.axes, *options[2:4], "stack", is_stacked=True)
            cast = read_cast("stack", options.dtype, *factors, *options[4:])
        items = [
            x if type(x) is np.ndarray else read_for(x, request_for(path, index), cast)
            for index, x in enumerate(arrays)
        ]
        stacked = (len(items), *_common_shape(items, path, self.pad is not None))
        with naming_leaf(path, "stack"):
            origins = list(dict.fromkeys(device_of(item, "stack") for item in items))
            source = _common_dtype(items)
            target = cast.target_for(in_native_order(source))
            is_text = passes_through(target, self.framework)
            to = CPU if is_text else self.to or _common_device(items, origins)
            check_kind(self.framework.kind, None if is_text else to, "stack")
            call = with_queue(self.call, [(to, origin) for origin in origins], items)
            axes = range(len(stacked)) if options.axes is None else options.axes
            axes = normalize_axes(axes, len(stacked), "stack")
            shape, back = tuple(stacked[i] for i in axes), tuple(map(axes.index, range(len(axes))))
            cast = cast.fitted(source, target, shape, "stack")

            items = _cast_all(items, Cast(source))
            if needs_numpy(source, target, cast, "unsafe", "stack"):
                items = _cast_all(items, Cast(target, cast.options))
                target = _common_dtype(items)  # NumPy has filled in what "U" leaves open
                items = _cast_all(items, Cast(target))
            check_plain_bytes(target, "stack")
            is_ragged = self.pad is not None and any(x.shape != stacked[1:] for x in items)
            padding = _padding(self.pad, target) if is_ragged else None
        origin = next((origin for origin in origins if origin is not CPU), CPU)
        return _Job(items, shape, target, back, cast.transposed(back), to, origin, call, padding)

    def _can_share(self, begun: Any) -> bool:
        is_on_host = type(begun) is np.ndarray or (type(begun) is _Job and begun.to is CPU)
        if not is_on_host or self.framework.kind not in ("torch", "numpy", "tensor"):
            return False
        return is_engine_dtype(begun.dtype) and self.framework.has_dtype(begun.dtype)

    def _share(self, begun: list[Any]) -> list[Any]:
        layouts = [(each.shape, each.dtype) for each in begun]
        arrays, results = allocate_shared(self.framework.kind, layouts)
        for array, each in zip(arrays, begun, strict=True):
            if type(each) is _Job:
                _fill(as_operand(array), each)
            else:
                array[...] = each
        return results

    def _finish(self, begun: Any) -> Any:
        framework = NUMPY if passes_through(begun.dtype, self.framework) else self.framework
        if type(begun) is _Job:
            result = allocate_result(
                begun.shape, begun.dtype, (), begun.to, begun.origin, begun.call, framework
            )
            _fill(result, begun)
            return hand_over(result, framework, "stack")
        if framework is NUMPY:
            return begun
        if begun.nbytes < _COPIED_BYTES and framework.is_made_natively:
            copied = to_if_plain(begun, None, False, framework.kind, ())
            if copied is not None:
                return copied
        check_kind(framework.kind, CPU, "stack")
        framework.check_dtype(begun.dtype, "stack")
        return framework.wrap_new(begun, "stack")

    def _in_subclass(self, result: Any, items: Sequence[Any]) -> Any:
        """If the items agree in their class and their attributes."""
        if framework_of(first := items[0]) is not self.framework:
            return result
        if (subclass := self.framework.find_subclass(first)) is None:
            return result
        try:
            agree = all(type(x) is type(first) and vars(x) == vars(first) for x in items)
        except (ValueError, RuntimeError):  # some attribute is an array
            agree = False
        return subclass(result) if agree else result


def allocate_shared(
    kind: str | None, layouts: list[tuple[Shape, DType]]
) -> tuple[list[Any], list[Any]]:
    """NumPy arrays, in one block of shared memory if there is one, and the same as `kind`."""
    from restride._interop.frameworks import pytorch_workers

    if (block := pytorch_workers.new_block(layouts)) is None:
        arrays = [empty(shape, dtype, ()) for shape, dtype in layouts]
        return arrays, [framework_named(kind).wrap_new(array, "stack") for array in arrays]
    if kind == "torch":
        return block.arrays, block.as_torch()
    pytorch_workers.send_by_reference(Tensor)
    return block.arrays, block.arrays if kind == "numpy" else list(map(as_operand, block.arrays))


def _read_numbers(values: Any, path: Path, index: int, cast: Cast = NO_CAST) -> Any:
    if type(values) in (list, tuple) and set(map(type, values)) == {int}:
        with contextlib.suppress(OverflowError):
            return np.array(values, np.int64)
    return read_for(values, request_for(path, index), cast)


def _read_lists(lists: Sequence[Any], path: Path, target: Any) -> list[Any]:
    """An empty list has no dtype of its own, and must not turn integers into floats."""
    cast = read_cast("stack", target)
    rows = [_read_numbers(row, path, index, cast) for index, row in enumerate(lists)]
    dtype = next((row.dtype for row in rows if row.nbytes), None)
    return [x if x.nbytes or dtype is None else np.empty(x.shape, dtype) for x in rows]


def _fill(result: TensorBase, job: _Job) -> None:
    slots = transposed(result, job.back)
    if not result.nbytes:
        return
    if job.padding is None:
        collate(slots, job.items, job.cast, job.call)
        return
    copy_into(result, job.padding, NO_CAST, job.call._replace(borrow=False))
    copies = []
    for index, item in enumerate(job.items):
        if item.nbytes:
            where = (index, *map(slice, item.shape))
            copies.append(Copy(part_of(slots, where), as_operand(item), job.cast.part(where)))
    copy_all(copies, job.call)


@functools.lru_cache(64, typed=True)
def _padding(pad: Any, dtype: DType) -> Any:
    """A float may be rounded, but no value may become another."""
    with np.errstate(all="ignore"):
        try:
            value = np.asarray(pad).astype(dtype)
            found = complex(value.astype(complex))
            is_rounded = is_float(dtype) or dtype.kind == "c"
            # A float with neither infinity nor NaN clamps what is beyond its range.
            is_near = np.isfinite(found) and abs(complex(pad)) < 2 * max(abs(found), 1)
            both_nan = np.isnan(found) and pad != pad
            if value.item() == pad or (is_rounded and (is_near or both_nan)):
                return value
        except (TypeError, ValueError, OverflowError):
            pass
    raise ValueError(f"stack: pad is {pad}, which {dtype} cannot hold; pass another pad or dtype")


def _common_shape(items: list[ArrayOrTensor], path: Path, may_pad: bool) -> Shape:
    shape, place = items[0].shape, spelled(path)
    for index, item in enumerate(items):
        if item.shape != shape:
            if not may_pad or item.ndim != len(shape):
                cure = "crop them to one shape, or pass pad=0 to fill the shorter ones"
                cure = cure if item.ndim == len(shape) else "give them one rank"
                raise ValueError(
                    f"stack: arrays[{index}]{place} has shape {item.shape} but arrays[0]{place} "
                    f"has {items[0].shape}; {cure}"
                )
            shape = tuple(map(max, shape, item.shape))
    if len(shape) == MOST_AXES:
        raise ValueError(f"stack: the result would have over {MOST_AXES} axes; reshape the arrays")
    return shape


def _common_device(items: list[ArrayOrTensor], origins: list[Device]) -> Device:
    if len(origins) > 1:
        index = [device_of(item, "stack") for item in items].index(origins[1])
        raise ValueError(
            f"stack: arrays[{index}] is on {origins[1]} but arrays[0] is on {origins[0]}; "
            "pass device= to say where the result goes"
        )
    return origins[0]


def _common_dtype(items: list[ArrayOrTensor]) -> DType:
    dtypes = [item.dtype for item in items]
    distinct = list(dict.fromkeys(dtypes))
    try:
        return np.result_type(*distinct) if distinct[1:] else distinct[0]
    except TypeError:
        listed = ", ".join(f"arrays[{dtypes.index(dtype)}] is {dtype}" for dtype in distinct)
        raise TypeError(f"stack: no dtype holds them all ({listed}); convert them to one") from None


def _cast_all(items: list[ArrayOrTensor], cast: Cast) -> list[ArrayOrTensor]:
    def cast_one(item: ArrayOrTensor) -> ArrayOrTensor:
        stays = is_engine_dtype(item.dtype) and is_engine_dtype(cast.target_for(item.dtype))
        return new_copy(item, None if stays else CPU, cast, "K", Call("stack"))

    return [item if item.dtype == cast.dtype else cast_one(item) for item in items]
