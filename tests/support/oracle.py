"""The rules for values, written the slow and plain way with NumPy."""

import functools

import ml_dtypes
import numpy as np

NIBBLE_INTEGERS = (np.dtype("int4"), np.dtype("uint4"))
E2M1, E8M0 = np.dtype("float4_e2m1fn"), np.dtype("float8_e8m0fnu")


def is_float(dtype):
    return dtype.kind in "fV" and dtype not in NIBBLE_INTEGERS


def is_integer(dtype):
    return dtype.kind in "iu" or dtype in NIBBLE_INTEGERS


def all_values(dtype):
    """Every bit pattern of an 8- or 16-bit type."""
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)


def swapped(array):
    """The same values in the other byte order."""
    part = array.itemsize // (2 if array.dtype.kind == "c" else 1)
    raw = np.ascontiguousarray(array).view(f"u{part}").byteswap()
    return raw.view(array.dtype.newbyteorder()).reshape(array.shape)


def native(array):
    return array if array.dtype.isnative else swapped(array)


@functools.cache
def magnitudes_and_midpoints(dtype):
    """A small float's magnitudes by code, with the one that overflows; and the ties between."""
    with np.errstate(invalid="ignore"):
        values = all_values(dtype).astype("float64")
    values = values[np.isfinite(values) & ~np.signbit(values)]
    values = np.append(values, 2 * values[-1] - (0 if dtype == E8M0 else values[-2]))
    return values, (values[:-1] + values[1:]) / 2


def expected_cast(array, dtype, saturate=False, rounding="trunc", scale=None, shift=None):
    """In native byte order."""
    array, dtype = native(array), dtype.newbyteorder("=")
    with np.errstate(all="ignore"):
        if scale is not None or shift is not None:
            wide = {"float64", "int32", "uint32", "int64", "uint64"} & {
                array.dtype.name,
                dtype.name,
            }
            work = np.dtype("float64" if wide else "float32")
            array = expected_cast(array, work)
            if scale is not None:
                array = array * expected_cast(np.asarray(scale), work)
            if shift is not None:
                array = array + expected_cast(np.asarray(shift), work)
        is_nibble = dtype in NIBBLE_INTEGERS or (dtype == E2M1 and not saturate)
        if is_nibble and array.dtype == dtype:
            return array.copy()  # with any bits that the type does not use
        if dtype.kind == "c":
            part = np.dtype(f"f{dtype.itemsize // 2}")
            result = np.zeros(array.shape, dtype)
            if array.dtype.kind == "c":
                array, result.imag = array.real, expected_cast(array.imag, part, saturate)
            result.real = expected_cast(array, part, saturate)
            return result
        if array.dtype.kind == "b":
            array = (array.view("uint8") != 0).astype("uint8")
        elif array.dtype in NIBBLE_INTEGERS:
            array = array.astype("int8")
        elif is_float(array.dtype) and array.itemsize < 4:
            array = array.astype("float32")
        if dtype.kind == "b":
            return array != 0
        if is_float(dtype):
            return _to_float(array.real, dtype, saturate)
        return _to_integer(array.real, dtype, saturate, rounding)


def _to_integer(array, dtype, saturate, rounding):
    if array.dtype.kind in "iu" and not saturate:
        return (array.astype("int8") if dtype in NIBBLE_INTEGERS else array).astype(dtype)
    if array.dtype.kind == "f":
        array = np.where(
            np.isnan(array), 0, (np.rint if rounding == "nearest" else np.trunc)(array)
        )
    limits = ml_dtypes.iinfo(dtype)
    if array.dtype.kind == "f":
        # The largest integer may not be a float64, but the power of two after it is.
        array = array.astype("float64")
        is_too_high = array >= float(limits.max + 1)
        inside = np.where(is_too_high, 0, np.maximum(array, float(limits.min)))
        whole = np.dtype("int8") if dtype in NIBBLE_INTEGERS else dtype
        clamped = np.where(is_too_high, whole.type(limits.max), inside.astype(whole))
    else:
        own = np.iinfo(array.dtype)
        clamped = np.clip(array, max(limits.min, own.min), min(limits.max, own.max))
    return (clamped.astype("int8") if dtype in NIBBLE_INTEGERS else clamped).astype(dtype)


def _rounded_to_odd(array):
    """As float64. Bits that do not fit leave a trace, so a narrower float still rounds once."""
    if array.dtype.kind == "f" or array.itemsize < 8:
        return array.astype("float64")
    magnitude = np.abs(array).astype("uint64")  # the lowest int64 too
    low = magnitude % np.uint64(2048)
    odd = (magnitude - low) | np.where(low == 0, np.uint64(0), np.uint64(2048))
    return np.where(magnitude < 2**53, magnitude, odd).astype("float64") * np.sign(array)


def _to_float(array, dtype, saturate):
    largest = float(ml_dtypes.finfo(dtype).max)
    if dtype.itemsize >= 4:
        is_narrowed = array.dtype.kind != "f" and dtype.itemsize == 4
        result = (_rounded_to_odd(array) if is_narrowed else array).astype(dtype)
        return np.clip(result, -largest, largest) if saturate else result
    # ml_dtypes rounds wide sources twice, so find the nearest value by searching.
    exact = _rounded_to_odd(array)
    values, midpoints = magnitudes_and_midpoints(dtype)
    below = np.searchsorted(midpoints, np.abs(exact), "left")
    above = np.searchsorted(midpoints, np.abs(exact), "right")
    if dtype == E8M0:
        codes = np.minimum(np.where(exact > 0, above, 0 if saturate else 255), 255 - saturate)
        return np.where(np.isnan(exact), 255, codes).astype("uint8").view(dtype)
    nearest = values[np.where(below % 2 == 0, below, above)]
    nearest = np.where(nearest > largest, largest if saturate else np.inf, nearest)
    signed = np.where(np.isnan(exact), np.nan, np.where(np.signbit(exact), -nearest, nearest))
    return signed.astype("float32").astype(dtype)


def assert_same_values(actual, expected, context=""):
    """Bit for bit, except that any NaN equals any other."""
    actual = native(actual)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), context
    actual, expected = actual.ravel(), expected.ravel()
    if actual.tobytes() == expected.tobytes():
        return
    if actual.dtype.kind == "c":
        actual, expected = (a.view(a.real.dtype) for a in (actual, expected))
    bits = f"u{actual.itemsize}"
    wrong = np.flatnonzero(actual.view(bits) != expected.view(bits))
    if is_float(actual.dtype):
        with np.errstate(invalid="ignore"):
            wrong = wrong[~(np.isnan(actual[wrong]) & np.isnan(expected[wrong]))]
    first = wrong[:5]
    assert not wrong.size, f"{context}: at {first} got {actual[first]}, not {expected[first]}"
