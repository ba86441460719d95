"""What a file says about an array besides its values, and how that follows a conversion."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from restride._core.dtypes import DType
from restride._files.stores.cropped import Crop
from restride._files.stores.unpacked import Packing

FILL = "_FillValue"
# The CF conventions' names, which netCDF, xarray and many HDF5 products use.
_SCALES = ("scale_factor", "add_offset")
_MARKS = (FILL, "missing_value")
_LIMITS = ("valid_range", "valid_min", "valid_max")
# OME's names for the step along an axis. Every format's steps are given these names.
STEPS = {"x": "PhysicalSizeX", "y": "PhysicalSizeY", "z": "PhysicalSizeZ", "t": "TimeIncrement"}


@dataclass
class Labels:
    """`others` names in words what else belongs to the array, and no output can hold."""

    axes: tuple[str | None, ...] = ()  # their names; empty if none has one
    attributes: dict[str, Any] = field(default_factory=dict)
    others: list[str] = field(default_factory=list)
    around: list[str] = field(default_factory=list)  # likewise, of its group
    implied: dict[str, Any] = field(default_factory=dict)  # attributes that its format assumes

    def without(self, *names: str) -> "Labels":
        kept = {key: value for key, value in self.attributes.items() if key not in names}
        return dataclasses.replace(self, attributes=kept)

    def unpacked(self) -> "Labels":
        """For the values that the stored numbers stand for."""
        return dataclasses.replace(self, implied={}).without(
            *_SCALES, *_MARKS, *_LIMITS, "_Unsigned"
        )

    def as_integers(self, dtype: DType) -> "Labels":
        """A mark of missing values that the dtype cannot hold would come to mean a true value."""
        stale = [n for n in _MARKS if not holds(dtype, self.attributes.get(n))]
        others = [f"the attribute {name}, which {dtype.name} cannot hold" for name in stale]
        return dataclasses.replace(self.without(*stale), others=self.others + others)

    def rescaled(self) -> "Labels":
        """For values that have been scaled or shifted."""
        stale = [n for n in ("actual_range", *_LIMITS) if n in self.attributes]
        others = [f"the attribute {name}, which the new values would belie" for name in stale]
        return dataclasses.replace(self.without(*stale), others=self.others + others)

    def moved(self, crop: Crop, axes: Sequence[int]) -> "Labels":
        """For the array once it is cropped, and then transposed."""
        if not self.axes:
            return self
        parts = dict(zip(self.axes, crop, strict=True))
        kept = [name for name, part in zip(self.axes, crop, strict=True) if isinstance(part, range)]
        names = tuple(kept[axis] for axis in axes)
        attributes, others = dict(self.attributes), list(self.others)
        for name, key in STEPS.items():
            part = parts.get(name)
            if isinstance(part, range) and isinstance(attributes.get(key), int | float | np.number):
                attributes[key] *= part.step
        voxel_axes = [name for name in self.axes if name in ("x", "y", "z")]
        if len(voxel_axes) == 3 and _numbers(attributes.get("affine")).size == 16:
            affine = _numbers(attributes["affine"]).reshape(4, 4).astype(float)
            for column, name in enumerate(voxel_axes):
                part = parts[name]
                start, step = (part.start, part.step) if isinstance(part, range) else (part, 1)
                affine[:, 3] += affine[:, column] * start
                affine[:, column] *= step
            columns = [voxel_axes.index(name) for name in names if name in voxel_axes]
            if len(columns) == 3:
                attributes["affine"] = affine[:, [*columns, 3]]
            else:
                del attributes["affine"]
                others.append("the affine, which is for three axes")
        channels, part = attributes.get("channel_names"), parts.get("c")
        if channels is not None and part is not None:
            wanted = part if isinstance(part, range) else [part]
            attributes["channel_names"] = [channels[i] for i in wanted if i < len(channels)]
        return Labels(names if any(names) else (), attributes, others)


def packing_of(attributes: Mapping[str, Any], dtype: DType) -> Packing | None:
    """What the CF conventions' attributes say of the stored numbers, if anything."""
    found = {name: _numbers(attributes.get(name)) for name in (*_SCALES, *_MARKS, *_LIMITS)}
    if dtype.kind not in "iuf" or not any(found[name].size for name in (*_SCALES, *_MARKS)):
        return None
    stored = dtype = dtype.newbyteorder("=")
    if dtype.kind == "i" and str(plain(attributes.get("_Unsigned"))).lower() == "true":
        stored = np.dtype(f"u{dtype.itemsize}")

    def as_stored(*names: str) -> list[Any]:
        """Numbers that the dtype cannot hold are not about the stored values."""
        with np.errstate(all="ignore"):
            pairs = [(n, n.astype(dtype)) for name in names for n in found[name]]
        return [m.view(stored) for n, m in pairs if m == n or (dtype.kind == "f" and n == n)]

    factors = [found[name][0] for name in _SCALES if found[name].size]
    scale, offset = (
        found[n][0] if found[n].size else x for n, x in zip(_SCALES, (1, 0), strict=True)
    )
    # Beside a scale, a limit of another dtype is in the unpacked units, as in NCEP's reanalysis.
    found |= {n: np.empty(0) for n in _LIMITS if factors and found[n].dtype not in (dtype, stored)}
    valid = as_stored("valid_range")
    if len(valid) != 2:
        valid = [next(iter(as_stored(name)), None) for name in ("valid_min", "valid_max")]
    return Packing(
        np.result_type(stored, np.float32, *factors),
        scale,
        offset,
        list(dict.fromkeys(as_stored(*_MARKS))),
        (valid[0], valid[1]),
        None if stored == dtype else stored,
    )


def holds(dtype: DType, value: Any) -> bool:
    """Whether a dtype of integers has each number of an attribute."""
    limits = np.iinfo(dtype)
    return all(limits.min <= n <= limits.max and n % 1 == 0 for n in _numbers(value).tolist())


def _numbers(value: Any) -> Any:
    try:
        numbers = np.ravel(value)
    except ValueError:  # a ragged list
        return np.empty(0)
    return numbers if numbers.dtype.kind in "iuf" else np.empty(0)


def plain(value: Any) -> Any:
    """An attribute as JSON would have it. TypeError if it cannot."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.astype(str) if value.dtype.kind in "mM" else value
        value = (value.astype(float) if value.dtype.kind == "f" else value).tolist()
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value.decode("latin1")
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(type(value).__name__)


def plain_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Those that JSON can hold."""
    found = {}
    for name, value in attributes.items():
        try:
            found[name] = plain(value)
        except TypeError:
            continue
    return found
