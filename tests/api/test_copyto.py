import asyncio
import mmap
from datetime import datetime, timedelta
from decimal import Decimal

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support.layouts import random_strides

import restride as rs


def test_the_event_is_done():
    async def copy():
        await rs.copyto(dst, np.full(3, 2.0))

    dst = np.zeros(3)
    event = rs.copyto(dst, np.ones(3))
    event.wait()
    assert isinstance(event, rs.Event)
    assert event.is_done
    asyncio.run(copy())
    assert dst.tolist() == [2, 2, 2]


@pytest.mark.parametrize("shape", [(), (1,), (40,), (30, 1), (1, 30, 40), (1, 1, 1, 40)])
def test_broadcasting(shape):
    src = np.random.default_rng(0).random(shape)
    dst, expected = np.zeros((2, 30, 40), "float32")
    rs.copyto(dst, src)
    np.copyto(expected, src)
    assert np.array_equal(dst, expected)


@pytest.mark.parametrize(
    ("dtype", "number"), [("uint8", 200), ("float16", 1.5), ("bfloat16", 3), ("complex64", 2j)]
)
def test_python_numbers_have_no_width(dtype, number):
    dst = np.zeros(3, dtype)
    rs.copyto(dst, number, casting="safe")
    assert dst.tolist() == [number] * 3


def test_a_python_integer_never_wraps():
    dst = np.zeros(2, "uint8")
    with pytest.raises(OverflowError, match="300 does not fit uint8"):
        rs.copyto(dst, 300)
    rs.copyto(dst, 300, saturate=True)
    assert dst.tolist() == [255, 255]


def test_shifting_columns_does_not_smear():
    x = np.arange(8).reshape(2, 4)
    rs.copyto(x[:, 1:], x[:, :3])
    assert x.tolist() == [[0, 0, 1, 2], [4, 4, 5, 6]]


def test_overlap_gives_the_result_of_copying_the_source_first():
    rng = np.random.default_rng(0)
    for _ in range(300):
        shape = tuple(rng.integers(1, 16, rng.integers(1, 4)))
        memory = np.frombuffer(rng.bytes(1 << 19), "uint8").copy()
        expected = memory.copy()
        src_layout, dst_layout = (
            (
                dtype,
                (1 << 18) + rng.integers(40),
                random_strides(rng, shape, dtype.itemsize, is_src),
            )
            for is_src in (True, False)
            for dtype in [np.dtype(rng.choice(["u1", "u2", "u4"]))]
        )
        src, dst, expected_dst = (
            np.ndarray(shape, dtype, buffer, offset, strides)
            for buffer, (dtype, offset, strides) in (
                (memory, src_layout),
                (memory, dst_layout),
                (expected, dst_layout),
            )
        )
        expected_dst[...] = src.copy()
        rs.copyto(dst, src)
        assert np.array_equal(memory, expected)


def test_a_destination_is_refused_exactly_when_it_overlaps_itself():
    rng = np.random.default_rng(1)
    outcomes = set()
    for _ in range(400):
        shape, strides = rng.integers(1, 5, 3), rng.integers(-14, 15, 3)
        dst = np.ndarray(shape, "u2", np.zeros(400, "u1"), 200, strides)
        src = np.arange(dst.size, dtype="u2").reshape(shape)
        starts = np.sort(np.tensordot(strides, np.indices(shape), 1), axis=None)
        overlaps = bool((np.diff(starts) < 2).any())
        outcomes.add(overlaps)
        if overlaps:
            with pytest.raises(ValueError, match="overlap one another"):
                rs.copyto(dst, src)
            assert not dst.any()
        else:
            rs.copyto(dst, src)
            assert np.array_equal(dst, src)
    assert outcomes == {False, True}


def test_fields_that_a_view_leaves_out_are_kept():
    dst, src = (np.array([(n, n, n)] * 3, "i4,i4,i4") for n in (1, 2))
    rs.copyto(dst[["f0", "f2"]], src[["f0", "f2"]])
    assert dst.tolist() == [(2, 1, 2)] * 3


@pytest.mark.parametrize("shape", [(3, 5), (70, 3000)])
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_offsets_past_4_gib(shape, dtype):
    # Only the pages that are touched take memory.
    sparse = np.frombuffer(mmap.mmap(-1, 5 << 30), "uint8")
    far = as_strided(sparse, shape, (((5 << 30) - shape[1]) // (shape[0] - 1), 1))
    values = np.random.default_rng(0).integers(256, size=shape[::-1], dtype=dtype).T
    rs.copyto(far[::-1], values)
    assert np.array_equal(far[::-1], values)
    assert np.array_equal(rs.convert(far[::-1], dtype, axes=(1, 0)), values.T)


@pytest.mark.parametrize(
    ("src", "options", "error", "message"),
    [
        (np.ones((4, 3), "i4"), {}, ValueError, r"shape \(3, 4\) but src has \(4, 3\); transpose"),
        (np.ones((2, 3, 4), "i4"), {}, ValueError, "must broadcast"),
        (np.ones((3, 4)), {}, TypeError, "from float64 to int32; pass casting='unsafe'"),
        (1.5, {}, TypeError, "pass casting='unsafe'"),
        (np.ones(4, "i8"), {"casting": "safe"}, TypeError, "forbids"),
        (np.ones(4, ">i4"), {"casting": "no"}, TypeError, "forbids"),
        (np.ones(4, "i4,i4"), {"casting": "unsafe"}, TypeError, "no cast"),
        (np.ones(4, "i4"), {"casting": "any"}, ValueError, "casting must be one of"),
        (np.ones(4, "i4"), {"rounding": None}, ValueError, "rounding must be one of"),
        (np.ma.ones(4, "i4"), {}, TypeError, "mask"),
        (np.array([1, 2, "x", 4], object), {"casting": "unsafe"}, ValueError, "wrote nothing"),
    ],
)
def test_bad_input_leaves_the_destination_untouched(src, options, error, message):
    dst = np.zeros((3, 4), "int32")
    with pytest.raises(error, match=message):
        rs.copyto(dst, src, **options)
    assert not dst.any()


def test_a_read_only_destination():
    dst = np.zeros(3)
    dst.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        rs.copyto(dst, np.ones(3))
    assert not dst.any()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *((dtype, b"ab") for dtype in ("S2", "U2", "V2", object)),
        (object, None),
        (object, Decimal("1.5")),
        ("datetime64[s]", datetime(2020, 1, 2, 3)),
        ("timedelta64[s]", timedelta(minutes=2)),
    ],
)
def test_one_value_fills_the_destination_as_in_numpy(dtype, value):
    dst, expected = np.zeros((2, 2), dtype)
    rs.copyto(dst, value, casting="unsafe")
    expected[...] = value
    assert dst.tolist() == expected.tolist()


@pytest.mark.parametrize(("items", "dtype"), [([1, "a"], object), ([(1, 2.5), (3, 4.5)], "i4,f4")])
def test_lists_of_objects_and_records_keep_their_elements(items, dtype):
    dst = np.zeros(2, dtype)
    rs.copyto(dst, items)
    assert dst.tolist() == rs.convert(items, dtype).tolist() == items


def test_records_that_end_in_a_gap_reach_numpy():
    first = np.array([(1, 2), (3, 4)], "i4,i4")[["f0"]]
    assert np.asarray(rs.view(first))["f0"].tolist() == [1, 3]


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_four_bit_integers_take_numbers_as_other_integers_do(dtype):
    dst = np.zeros(2, dtype)
    rs.copyto(dst, 3)
    with pytest.raises(TypeError, match="casting='same_kind' forbids"):
        rs.copyto(dst, 1.5)
    with pytest.raises(OverflowError, match=f"16 does not fit {dtype}"):
        rs.copyto(dst, 16)
    assert dst.tolist() == [3, 3]
