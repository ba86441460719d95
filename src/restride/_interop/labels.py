"""Puts a labelled `scale` or `shift` on the axes of a labelled array that it names."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from restride._core.layout import normalize_axes
from restride._core.tree import flatten
from restride._interop.containers import open_node
from restride._interop.frameworks.registry import class_names_of
from restride._interop.readers import read
from restride._interop.request import Request

Labels = dict[Hashable, Any]  # for each axis in turn, its name and its pandas index or None

_LIBRARIES = {"xarray.DataArray": "xarray", "xarray.Variable": "xarray", "pandas.NDFrame": "pandas"}


def placed(
    x: Any, axes: Any, scale: Any, shift: Any, operation: str, *, is_stacked: bool = False
) -> tuple[Any, Any]:
    """The two, ready to broadcast against `x.transpose(axes)`, or against a stack's."""
    if (scale is None and shift is None) or not (_library_of(scale) or _library_of(shift)):
        return scale, shift
    if not (library := _library_of(x)):
        check_unlabelled(x, scale, shift, operation)
        return scale, shift
    labels = ({object(): None} if is_stacked else {}) | _labels_of(x)
    if axes is not None:
        names = list(labels)
        labels = {names[i]: labels[names[i]] for i in normalize_axes(axes, len(names), operation)}
    scale, shift = (
        _by_name(factor, labels, Request(operation, name, is_source=True, may_copy=True))
        if _library_of(factor) == library
        else factor
        for name, factor in (("scale", scale), ("shift", shift))
    )
    return scale, shift


def check_unlabelled(tree: Any, scale: Any, shift: Any, operation: str) -> None:
    """For results whose axes are not those of one array."""
    for name, factor in (("scale", scale), ("shift", shift)):
        library = _library_of(factor)
        leaves = flatten(tree, operation, open_node)[0] if library else []
        if any(_library_of(leaf) == library for _, leaf in leaves):
            raise ValueError(
                f"{operation}: {name} has labels, which cannot be matched with the result's axes; "
                f"pass {name}.values, in a shape that broadcasts against the result"
            )


def _library_of(x: Any) -> str:
    """Or "" if x has no labelled axes."""
    library = _library_for(type(x))  # type: ignore[arg-type]
    return library if library and x.ndim else ""


@functools.lru_cache(256)
def _library_for(kind: type) -> str:
    return next(filter(None, map(_LIBRARIES.get, class_names_of(kind))), "")


def _labels_of(x: Any) -> Labels:
    if _library_of(x) == "pandas":
        return dict(zip(("index", "columns"), x.axes, strict=False))
    indexes = getattr(x, "indexes", {})
    return {name: indexes.get(name) for name in x.dims}


def _by_name(factor: Any, labels: Labels, request: Request) -> Any:
    own = _labels_of(factor)
    if _library_of(factor) == "pandas":
        own = {name: None if _is_unnamed(index) else index for name, index in own.items()}
        if len(own) == 2:  # one row or column, as `agg(["max"])` gives, is for all of them
            lengths = zip(own.items(), factor.shape, strict=True)
            own = {name: None if length == 1 else index for (name, index), length in lengths}
        elif not (own := _name_series(own["index"], labels)):
            return factor
    cure = f"make the two agree, or pass {request.name}.values to broadcast it by position"
    values: Any = read(factor, request)
    for axis, (name, index) in enumerate(own.items()):
        if name not in labels:
            raise ValueError(f"{request} has the axis {name!r}, which the array has not; {cure}")
        if index is not None and labels[name] is not None and not index.equals(labels[name]):
            places = index.get_indexer(labels[name]) if index.is_unique else None
            if places is None or (places < 0).any():
                raise ValueError(
                    f"{request} has other labels along {name!r} than the array; {cure}"
                )
            values = values.take(places, axis)
    names = list(own)
    values = values.transpose([names.index(name) for name in labels if name in own])
    return values[tuple(slice(None) if name in own else None for name in labels)]


def _is_unnamed(index: Any) -> bool:
    """pandas numbers what has no labels."""
    return type(index).__name__ == "RangeIndex" and (index.start, index.step) == (0, 1)


def _name_series(index: Any, labels: Labels) -> Labels:
    """It belongs to the axis whose labels it has. With none of them, it goes by position."""
    names: Sequence[Hashable] = (
        [] if index is None else [n for n in labels if labels[n] is not None]
    )
    matches = [name for name in reversed(names) if index.equals(labels[name])]
    matches = matches or [name for name in reversed(names) if _share_labels(labels[name], index)]
    return {matches[0]: index} if matches else {}


def _share_labels(index: Any, other: Any) -> bool:
    """`isin` raises if only one of them is a MultiIndex."""
    return bool(index.nlevels == other.nlevels and index.isin(other).any())
