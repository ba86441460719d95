"""pandas, Polars and Arrow as matrices; other libraries' masks; and labelled factors."""

import datetime
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray
from support.calls import pick
from support.devices import opencl_devices, values
from support.oracle import assert_same_values, expected_cast
from support.peers import Peer

import restride as rs

torch = Peer("torch")

DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"]
# Through float64, the first would be rounded twice on its way to float32.
MIXED = {
    "count": np.array([2**60 + 2**36 + 1, -3, 7]),
    "flag": np.array([True, False, True]),
    "size": np.array([0.1, 2.5, -1e9]),
}


def in_chunks(column, rng):
    """Slices of longer arrays, so that no offset is 0."""
    cuts = np.sort(rng.integers(len(column) + 1, size=rng.integers(3)))
    skip = int(rng.integers(1, 20))
    padded = [np.concatenate([np.ones(skip, part.dtype), part]) for part in np.split(column, cuts)]
    return pa.chunked_array([pa.array(part)[skip:] for part in padded])


def arrow_table(columns, rng):
    return pa.table({name: in_chunks(column, rng) for name, column in columns.items()})


def with_steps(columns, rng):
    return pd.DataFrame({name: x.repeat(2)[::-1] for name, x in columns.items()}).iloc[::-2]


MAKERS = {
    "pandas": lambda columns, rng: pd.DataFrame(columns),
    "pandas, with steps": with_steps,
    "pandas, nullable": lambda columns, rng: pd.DataFrame(
        {name: pd.array(column) for name, column in columns.items()}
    ),
    "pandas, on Arrow": lambda *given: arrow_table(*given).to_pandas(types_mapper=pd.ArrowDtype),
    "Arrow": arrow_table,
    "record batch": lambda columns, rng: pa.record_batch(
        {name: np.insert(column, 0, 1) for name, column in columns.items()}
    ).slice(1),
    "Polars": lambda *given: pl.from_arrow(arrow_table(*given), rechunk=False),
}


@pytest.fixture(params=MAKERS)
def make(request):
    rng = np.random.default_rng(0)
    return lambda columns: MAKERS[request.param](columns, rng)


def by_column(columns, dtype, **options):
    if np.result_type(*columns.values()).kind == "f" and np.dtype(dtype).kind in "iu":
        options["saturate"] = True  # integers beside floats are clamped
    cast = [expected_cast(x, np.dtype(dtype), **options) for x in columns.values()]
    return np.stack(cast, 1)


def random_columns(rng, rows, count):
    def column(dtype):
        if dtype.kind == "f":
            return (rng.standard_normal(rows) * 1000).astype(dtype)
        raw = rng.integers(2 if dtype.kind == "b" else 256, size=rows * dtype.itemsize, dtype="u1")
        return raw.view(dtype)

    return {f"c{i}": column(np.dtype(pick(rng, DTYPES))) for i in range(count)}


def test_each_column_is_cast_once_into_any_layout(make):
    rng = np.random.default_rng(1)
    for rows, count in [(0, 2), (1, 1), (9, 4), (33, 7), (1100, 3), (300, 70), (70_000, 5)]:
        columns = random_columns(rng, rows, count)
        table = make(columns)
        for order in "CF":
            dtype = pick(rng, ["f4", "f4", ">f8", "f2", "bfloat16", "i2", "i8", "?"])
            options = {"saturate": rng.random() < 0.5, "rounding": pick(rng, ["trunc", "nearest"])}
            wanted, axes = by_column(columns, dtype, **options), pick(rng, [(0, 1), (1, 0)])
            found = rs.convert(table, dtype, axes=axes, order=order, **options)
            assert found.flags[f"{order}_CONTIGUOUS"]
            assert_same_values(found, wanted.transpose(axes))
        room = np.zeros((2 * rows, count + 1), dtype)
        rs.copyto(room[::-2, 1:], table, casting="unsafe", **options)
        assert_same_values(room[::-2, 1:], wanted)
        assert (room[::2].any(), room[:, 0].any()) == (False, False)


def test_integers_beside_floats_are_clamped_and_others_wrap(make):
    counts = {"count": np.array([300, -5])}
    table = make(counts | {"size": np.array([0.5, 300])})
    for cast in CASTS.keys() - {"scaled"}:
        assert CASTS[cast](table, "u1").ravel().tolist() == [255, 0, 0, 255]
    assert rs.convert(table, "int4")[:, 0].tolist() == [7, -5]
    assert rs.convert(make(counts | {"flag": np.ones(2, bool)}), "u1")[:, 0].tolist() == [44, 251]
    assert rs.convert(make(MIXED), "i8")[0, 0] == MIXED["count"][0]


def test_a_column_broadcasts_as_an_array_would():
    for dst, src in [(np.zeros((2, 1)), pa.array([1, 2])), (np.zeros(2), pa.table({"a": [1, 2]}))]:
        with pytest.raises(ValueError, match="must broadcast"):
            rs.copyto(dst, src)
    rs.copyto(dst := np.zeros((2, 2)), pa.array([1, 2]))
    assert dst.tolist() == [[1, 2], [1, 2]]


def test_factors_apply_to_the_common_dtype(make):
    rng = np.random.default_rng(2)
    for rows, count in [(5, 1), (4, 4), (700, 70)]:
        columns = random_columns(rng, rows, count)
        matrix = by_column(columns, np.result_type(*columns.values()))
        table, scale, shift = make(columns), rng.random(count), rng.random((rows, 1), "f4")
        wanted = expected_cast(matrix, np.dtype("f4"), scale=scale, shift=shift)
        assert_same_values(rs.convert(table), matrix)
        assert_same_values(rs.convert(table, "f4", scale=scale, shift=shift), wanted)
        turned = rs.convert(table, "f4", axes=(1, 0), scale=scale[:, None], shift=shift.T)
        assert_same_values(turned, wanted.T)
        assert_same_values(rs.stack([table], "f4", scale=scale, shift=shift).numpy()[0], wanted)


def test_every_function_takes_a_table(make, tmp_path):
    table, wanted = make(MIXED), by_column(MIXED, "f4")
    assert wanted[0, 0] != np.float32(np.float64(MIXED["count"][0]))
    for dst in (torch.zeros(3, 3), rs.empty((3, 3), "f4", device=opencl_devices()[0])):
        rs.copyto(dst, table)
        assert_same_values(values(rs.view(dst)), wanted)
    rs.copyto({"x": (twice := np.zeros((2, 3, 3), "f4"))}, {"x": table})
    rs.copy_chunked(chunked := np.zeros((3, 3), "f4"), table)
    moved = rs.to({"cast": table, "kept": table}, dtype="f4", kind="numpy", keep="kept")
    for found in [
        *twice,
        chunked,
        moved["cast"],
        rs.asarray(table, "f4").numpy(),
        rs.rearrange(table, "r c -> c r", "f4").T,
        rs.stack([table, table], "f4", kind="numpy")[1],
    ]:
        assert_same_values(found, wanted)
    rs.save(tmp_path / "table.npy", table)
    (fetched,) = rs.prefetch([table], "cpu", kind="numpy")
    for found in (moved["kept"], np.load(tmp_path / "table.npy"), fetched):
        assert_same_values(found, by_column(MIXED, "f8"))
    assert rs.quantize(table, "int8").shape == (3, 3)
    whole = {name: MIXED[name] for name in ("count", "flag")}
    assert_same_values(rs.to(make(whole), dtype="f2").numpy(), by_column(whole, "i8"))


def test_nothing_but_the_result_is_allocated(make):
    table = make({name: np.resize(column, 50_000) for name, column in MIXED.items()})
    for call in (rs.convert, rs.asarray):
        call(table, "f2")
        tracemalloc.start()
        nbytes = call(table, "f2").nbytes
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert nbytes <= peak < 1.1 * nbytes


def test_bad_calls_write_nothing(make):
    table, dst = make(MIXED), np.zeros((3, 3), "i4")
    with pytest.raises(TypeError, match="forbids a cast from float64 to int32"):
        rs.copyto(dst, table)
    with pytest.raises(TypeError, match="forbids a cast from float64 to int32"):
        rs.copyto(rs.view(dst), table)
    with pytest.raises(ValueError, match=r"\(3, 3\)"):
        rs.copyto(dst[:2], table, casting="unsafe")
    with pytest.raises(ValueError, match="overlap one another"):
        rs.copyto(np.lib.stride_tricks.as_strided(dst, (3, 3), (4, 4)), table, casting="unsafe")
    with pytest.raises(ValueError, match="does not broadcast"):
        rs.convert(table, "f4", scale=[1, 2])
    assert not dst.any()


def test_a_table_may_overlap_its_destination():
    dst = np.arange(6.0).reshape(3, 2, order="F")
    rs.copyto(dst, pa.table({"a": dst[:, 1], "b": dst[:, 0]}))
    assert dst.T.tolist() == [[3, 4, 5], [0, 1, 2]]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda chunks: chunks,
        lambda chunks: chunks.combine_chunks(),
        lambda chunks: pl.from_arrow(chunks, rechunk=False),
        lambda chunks: chunks.to_pandas(),
        lambda chunks: chunks.to_pandas(types_mapper=pd.ArrowDtype),
        lambda chunks: pd.array(chunks.to_numpy()),
        lambda chunks: pd.Index(chunks.to_numpy()),
        lambda chunks: chunks.to_pandas().astype("category"),
    ],
)
def test_a_single_column(wrap, tmp_path):
    rng = np.random.default_rng(3)
    for column in MIXED.values():
        x = wrap(in_chunks(column, rng))
        assert_same_values(rs.convert(x), column)
        assert_same_values(rs.asarray(x).numpy(), column)
        rs.save(tmp_path / "column.npy", x)
        assert_same_values(np.load(tmp_path / "column.npy"), column)
        assert_same_values(rs.convert(x, "f4", axes=(0,)), expected_cast(column, np.dtype("f4")))


def test_what_was_shared_still_is():
    matrix = np.ones((4, 3), order="F")
    for x in (pd.DataFrame(matrix, copy=False), pl.DataFrame(matrix), pl.Series(matrix[:, 0])):
        assert rs.asarray(x).data_ptr == np.asarray(x).ctypes.data
    for library in (pd.DataFrame, pl.DataFrame, pa.table):
        with pytest.raises(BufferError, match=r"^asarray: x .*cannot (be )?share"):
            rs.asarray(library(MIXED), copy=False)


def test_objects_are_those_of_each_column():
    assert repr(rs.convert(pd.DataFrame(MIXED), object)[1].tolist()) == "[-3, False, 2.5]"


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_other_columns_are_the_librarys_own_business(library):
    table = library({"name": ["1", "2"], "size": [0.5, 2.0]})
    assert rs.convert(table).tolist() == [["1", 0.5], ["2", 2]]
    assert rs.convert(library({}), "f4").size == 0


def test_pandas_without_its_private_names(monkeypatch):
    frame = pd.DataFrame(MIXED).astype({"flag": "boolean"})
    assert frame["flag"].all() is np.False_  # pandas has found its columns, and caches that
    monkeypatch.setattr(pd.core.internals.blocks.Block, "mgr_locs", None)
    assert_same_values(rs.convert(frame, "f4"), by_column(MIXED, "f4"))


# Nulls and masks

CASTS = {
    "convert": rs.convert,
    "scaled": lambda x, dtype: rs.convert(x, dtype, scale=1),
    "in a list": lambda x, dtype: rs.convert([x], dtype),
    "asarray": lambda x, dtype: rs.asarray(x, dtype).numpy(),
    "stack": lambda x, dtype: rs.stack([x], dtype).numpy(),
    "stack, in lists": lambda x, dtype: rs.stack([[x]], dtype).numpy(),
    "rearrange": lambda x, dtype: rs.rearrange(x, "... -> (...)", dtype),
    "rearrange, a list": lambda x, dtype: rs.rearrange([x], "... -> (...)", dtype),
    "to": lambda x, dtype: rs.to(x, dtype=dtype).numpy(),
    "copyto": lambda x, dtype: filled(x, dtype, lambda *pair: rs.copyto(*pair, casting="unsafe")),
    "copy_chunked": lambda x, dtype: filled(x, dtype, rs.copy_chunked),
}


def filled(x, dtype, copy):
    copy(dst := np.zeros(np.shape(np.asarray(x)), dtype), x)
    return dst


@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
def test_a_polars_null_becomes_nan_or_is_refused(cast):
    series = [pl.Series([1, None]).cast(dtype) for dtype in (pl.Int64, pl.Float32, pl.Boolean)]
    nested = pl.Series([[1, None]], dtype=pl.Array(pl.Int32, 2)), pl.Series([{"a": 1, "b": None}])
    for x in (*series, *nested, pl.DataFrame({"a": [True], "b": series[0][1:]})):
        np.testing.assert_array_equal(cast(x, "f2").ravel(), [1, np.nan])
        for dtype in ("int32", "bool", "float4_e2m1fn"):
            with pytest.raises(ValueError, match=f"has nulls, which {dtype} cannot hold"):
                cast(x, dtype)
    assert cast(series[0][:1], "int32").ravel().tolist() == [1]


def copied_into(copy):
    def scaled(x, dtype, **factor):
        copy(dst := np.zeros(x.shape, dtype), x, **factor)
        return dst

    return scaled


def in_dask(x, dtype, **factor):
    return rs.convert(pytest.importorskip("dask.array").from_array(x), dtype, **factor).compute()


def with_gradient(x, dtype, **factor):
    return rs.convert(torch.ones(x.shape, requires_grad=True), dtype, **factor).detach()


@pytest.mark.parametrize(
    "scaled",
    [
        rs.convert,
        lambda x, dtype, **factor: rs.convert(x.astype(dtype), **factor),
        lambda x, dtype, **factor: rs.view(x).to(None, dtype, **factor),
        lambda x, dtype, **factor: rs.stack([x], dtype, **factor),
        lambda x, dtype, **factor: rs.rearrange(x, "a b -> a b", dtype, **factor),
        copied_into(rs.copyto),
        copied_into(lambda dst, src, **factor: rs.copyto([dst], [src], **factor)),
        copied_into(rs.copy_chunked),
        in_dask,
        with_gradient,
    ],
)
def test_a_null_in_a_factor_becomes_nan_or_is_refused(scaled):
    x, series = np.ones((1, 2), "i1"), pl.Series([2, None])
    frame = pl.DataFrame({"a": [2.0], "b": series[1:]})
    for factor in [series, frame, *[[series]] * (scaled is not with_gradient)]:
        for name, first in (("scale", 2), ("shift", 3)):
            found = np.asarray(scaled(x, "f4", **{name: factor}))
            np.testing.assert_array_equal(found.ravel(), [first, np.nan])
            with pytest.raises(ValueError, match=rf"{name}\S* has nulls, which int32 cannot hold"):
                scaled(x, "i4", **{name: factor})
    with pytest.raises(ValueError, match="scale has nulls"):
        scaled(x, "f4", scale=pa.array([2, None]))
    assert np.asarray(scaled(x, "i4", scale=series.fill_null(3))).ravel().tolist() == [2, 3]


def test_polars_nulls_in_long_columns_and_in_others_than_numbers():
    numbers = np.where(np.arange(40_000) % 7 == 3, np.nan, 2.0)
    frame = pl.DataFrame({"a": 1, "b": pl.Series(numbers, nan_to_null=True).cast(pl.Int8)})[5:]
    np.testing.assert_array_equal(rs.convert(frame, "f4")[:, 1], numbers[5:])
    with pytest.raises(ValueError, match=r"x\['b'\] has nulls"):
        rs.convert(frame, "i4")
    days = pl.Series([datetime.date(2020, 1, 1), None])
    assert np.isnat(rs.convert(days, "M8[s]")).tolist() == [False, True]
    with pytest.raises(ValueError, match="has nulls"):
        rs.convert(days, "i8")


@pytest.mark.parametrize("dtype", ["Int8", "boolean", "float[pyarrow]", "category"])
def test_a_null_in_a_mixed_frame_is_named(dtype):
    frame = pd.DataFrame({"a": [1.0, 2], "b": pd.array([1, None], dtype), "c": [True, False]})
    with pytest.raises(ValueError, match=r"x\['b'\] has nulls"):
        rs.convert(frame, "f4")
    assert rs.convert(frame[:1], "f4").tolist() == [[1, 1, 1]]


class Wrapper:
    def __init__(self, data, mask):
        self.data, self.mask, self.shape = data, mask, data.shape

    def __array__(self, dtype=None, copy=None):
        return self.data


@pytest.mark.parametrize("library", ["astropy.utils.masked", "astropy.table", None])
def test_other_libraries_masks_are_not_dropped(library):
    module = library and pytest.importorskip(library)

    def masked(*flags):
        if library == "astropy.table":
            return module.Table([module.MaskedColumn([1, 2], mask=flags)])
        return (module.Masked if module else Wrapper)(np.array([1, 2]), np.array(flags))

    for cast in CASTS.values():
        with pytest.raises(TypeError, match="mask would be lost"):
            cast(masked(False, True), "i4")
    assert rs.convert(masked(False, False), "i4").tolist() == [1, 2]


def test_a_lazy_mask_is_refused_and_a_field_called_mask_is_not():
    lazy = pytest.importorskip("dask.array").ma.masked_equal(np.arange(3), 1)
    with pytest.raises(TypeError, match=r"dask.array.ma.filled\(x\)"):
        rs.asarray(lazy)
    assert rs.convert(np.rec.fromarrays([[True]], names="mask")).tolist() == [(True,)]
    labelled = xarray.DataArray([5], coords={"mask": ("x", [True])}, dims="x")
    assert rs.convert(labelled).tolist() == [5]


# Labels

SQUARE = xarray.DataArray(np.arange(4.0).reshape(2, 2), {"y": [10, 20], "x": ["a", "b"]})


@pytest.mark.parametrize(
    "scale",
    [SQUARE[:, 1], SQUARE[1], SQUARE.T, SQUARE[::-1, 1], SQUARE[:, 1].variable, SQUARE[1, 1]],
)
def test_a_labelled_factor_goes_by_name(scale):
    wanted = (SQUARE * scale + scale).transpose("y", "x").values
    factors = {"scale": scale, "shift": scale}
    assert_same_values(rs.convert(SQUARE, **factors), wanted)
    assert_same_values(rs.convert(SQUARE, axes=(1, 0), **factors), wanted.T)
    stacked = rs.stack([SQUARE] * 2, axes=(2, 0, 1), kind="numpy", **factors)
    assert_same_values(stacked[:, 1], wanted.T)
    rs.copyto(dst := np.zeros((2, 2, 2)), SQUARE, **factors)
    rs.copy_chunked(dst[0], SQUARE, axes=(1, 0), **factors)
    assert_same_values(dst, np.stack([wanted.T, wanted]))


def test_labels_that_do_not_fit_are_refused():
    column = SQUARE[:, 1]
    with pytest.raises(ValueError, match=r"scale has the axis 'z'.*scale\.values"):
        rs.convert(SQUARE, scale=column.rename(y="z"))
    with pytest.raises(ValueError, match="shift has other labels along 'y'"):
        rs.convert(SQUARE, shift=column.assign_coords(y=[10, 30]))
    with pytest.raises(ValueError, match="scale has labels"):
        rs.rearrange(SQUARE, "y x -> x y", scale=column)
    with pytest.raises(ValueError, match="scale has labels"):
        rs.copyto([np.zeros((2, 2))], [SQUARE], scale=column)
    assert_same_values(rs.convert(SQUARE.values, scale=column), SQUARE.values * column.values)


def test_a_series_scales_the_axis_whose_labels_it_has():
    frame = SQUARE.to_pandas() + 1
    for axis in (0, 1):
        sums = frame.sum(axis=axis)
        wanted = frame.mul(sums, axis=1 - axis).to_numpy()
        assert_same_values(rs.convert(frame, scale=sums[::-1]), wanted)
        assert_same_values(rs.convert(frame, axes=(1, 0), scale=sums), wanted.T)
    assert_same_values(rs.convert(frame, scale=pd.Series([2, 3])), frame.to_numpy() * [2, 3])
    with pytest.raises(ValueError, match="other labels along 'columns'"):
        rs.convert(frame, scale=pd.Series({"a": 1, "c": 2}))


def test_factors_beside_a_multiindex_and_in_one_row():
    rows = pd.MultiIndex.from_tuples([(1, "x"), (2, "y")])
    frame = pd.DataFrame([[1, 2], [3, 4]], rows, ["a", "b"])
    for scale, wanted in [
        (pd.Series({"b": 10, "a": 1}), [1, 10]),
        (pd.Series({"p": 10, "q": 1}), [10, 1]),
        (pd.Series([10, 1], rows[::-1]), [[1], [10]]),
        (frame.agg(["max"])[["b", "a"]], [3, 4]),
        (frame[["b"]][::-1], [[2], [4]]),
    ]:
        assert_same_values(rs.convert(frame, scale=scale), frame.to_numpy() * wanted)
