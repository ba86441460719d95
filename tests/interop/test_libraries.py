"""What is particular to PyTorch, JAX, Arrow, Pillow and the objects with `__array__`."""

import mmap

import h5py
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import xarray
import zarr
from PIL import Image
from support.exchange import Offers, address_of, aligned, assert_same_values
from support.system import run_python

import restride as rs

READS = [rs.view, rs.asarray, rs.convert, lambda x: rs.copyto(np.zeros(2), x)]

# PyTorch


def test_reversed_and_big_endian_arrays_reach_pytorch_as_copies():
    for array in (np.arange(4)[::-1], np.array([3, 2, 1, 0], ">f4")):
        assert rs.view(array).torch().tolist() == [3, 2, 1, 0]
        with pytest.raises(BufferError, match="cannot be shared"):
            rs.view(array).torch(copy=False)


def test_a_write_to_a_read_only_mapping_lands_in_a_copy(tmp_path):
    (tmp_path / "file").write_bytes(b"\1\2")
    with open(tmp_path / "file", "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    for tensor in (rs.view(mapping).torch(), torch.from_dlpack(rs.view(mapping))):
        assert tensor.add_(1).tolist() == [2, 3]
    assert mapping[:] == b"\1\2"
    assert rs.view(mapping).torch(copy=False).data_ptr() == rs.view(mapping).data_ptr


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_small_floats_go_to_pytorch_and_back_in_place(name):
    array = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name))
    there = rs.view(array).torch()
    back = rs.view(there).numpy()
    assert there.dtype == getattr(torch, name)
    assert there.data_ptr() == address_of(back) == address_of(array)
    assert_same_values(back, array)


@pytest.mark.parametrize(
    ("bit", "expected"), [("conjugate", [1 - 2j, 3 - 4j]), ("negative", [-2, -4])]
)
def test_lazy_signs_are_resolved_or_refused(bit, expected):
    x = torch.tensor([1 + 2j, 3 + 4j]).conj()
    x = x if bit == "conjugate" else x.imag
    target = np.zeros(2, complex)
    rs.copyto(target, x)
    assert rs.convert(x).tolist() == target.tolist() == rs.asarray(x).numpy().tolist() == expected
    for share in (rs.view, lambda x: rs.copyto(x, 0), lambda x: rs.asarray(x, copy=False)):
        with pytest.raises(BufferError, match=f"{bit} bit"):
            share(x)


def test_a_parameter_is_data_except_to_convert():
    weight = torch.nn.Parameter(torch.ones(2))
    target = np.zeros(2)
    rs.copyto(target, weight)
    assert target.tolist() == rs.view(weight).numpy().tolist() == [1, 1]
    assert rs.convert(weight).grad_fn is not None
    with torch.no_grad():
        result = rs.convert(weight, torch.bfloat16)
    assert (type(result), result.requires_grad, result.tolist()) == (torch.Tensor, False, [1, 1])
    assert weight._version == 0


@pytest.mark.parametrize("through", [lambda x: x, lambda x: rs.view(x)[1:]])
def test_autograd_notices_a_write(through):
    weight = torch.nn.Parameter(torch.ones(2))
    loss = (weight * weight).sum()
    rs.copyto(through(weight), 3)
    assert (weight[1].item(), weight._version) == (3, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_can_be_written():
    with torch.inference_mode():
        x = torch.zeros(2)
    rs.copyto(x, 5)
    assert x.tolist() == [5, 5]


def test_a_view_outlives_the_swapping_of_a_parameters_data():
    weight = torch.nn.Parameter(torch.ones(1000))
    storage = torch.multiprocessing.reductions.StorageWeakRef(weight.untyped_storage())
    tensor = rs.view(weight)
    weight.data = torch.zeros(3)
    assert not storage.expired()
    del tensor
    assert storage.expired()


def test_a_pytorch_without_the_exchange_api(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    monkeypatch.setattr(torch.Tensor, "__dlpack__", lambda x, stream=None: torch.to_dlpack(x))
    weight = torch.nn.Parameter(torch.zeros(2))
    rs.copyto(weight, 4)
    assert weight.tolist() == [4, 4]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.ones(2).to_sparse(), "sparse_coo.*to_dense"),
        (lambda: torch.ones(2, 2).to_sparse_csr(), "sparse_csr.*to_dense"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8), "dequantize"),
        (lambda: torch.ones(2, device="meta"), "meta device"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: torch.masked.masked_tensor(torch.ones(2), torch.ones(2).bool()), "mask"),
        (lambda: torch.empty(2, dtype=torch.float4_e2m1fn_x2), "`dtype`"),
        (lambda: torch._efficientzerotensor(2), "`data`"),
    ],
)
def test_tensors_without_plain_memory_are_refused(make, words):
    for read in READS:
        with pytest.raises((TypeError, BufferError), match=words):
            read(make())


def test_convert_of_a_pytorch_tensor():
    x = torch.arange(24.0).reshape(1, 2, 3, 4)
    result = rs.convert(x, torch.float16, axes=(0, 3, 1, 2), order=(0, 2, 3, 1))
    assert torch.equal(result, x.permute(0, 3, 1, 2).half())
    assert result.is_contiguous(memory_format=torch.channels_last)
    for dtype in (">f4", "U3", "float8_e3m4"):
        with pytest.raises(TypeError, match="PyTorch has no dtype"):
            rs.convert(x, dtype)


@pytest.mark.linux
@pytest.mark.unsanitized
def test_pytorch_results_come_from_the_pool():
    import resource

    x = torch.ones(2048, 2048)
    rs.convert(x)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(5):
        rs.convert(x)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 1000  # 4096 pages each
    cpu = rs.Device("cpu")
    result = rs.convert(x)
    held = cpu.memory_stats().allocated
    del result
    assert held - cpu.memory_stats().allocated >= x.nbytes


def test_copyto_sees_an_overlap_across_libraries():
    x = torch.arange(8).reshape(2, 4)
    rs.copyto(x[:, 1:], x.numpy()[:, :3])
    assert x.tolist() == [[0, 0, 1, 2], [4, 4, 5, 6]]


@pytest.mark.parametrize("start", [0, 5])
@pytest.mark.parametrize("read", READS)
def test_a_tensor_whose_storage_was_freed_is_refused(read, start):
    part = torch.ones(7)[start : start + 2]
    part.untyped_storage().resize_(0)
    with pytest.raises(BufferError, match="storage was freed"):
        read(part)
    assert rs.convert(torch.ones(0, 2)).shape == (0, 2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_convert_does_not_drop_a_tangent():
    forward = torch.autograd.forward_ad
    with forward.dual_level():
        dual = forward.make_dual(torch.ones(2), torch.ones(2))
        assert forward.unpack_dual(rs.convert(dual, scale=3)).tangent.tolist() == [3, 3]
        with pytest.raises(ValueError, match="tangent"):
            rs.convert(torch.ones(2), scale=dual)
        assert rs.convert(dual.detach()).tolist() == [1, 1]


# JAX


def test_jax_never_narrows():
    tensor = rs.view(np.array([2**40 + 5]))
    for call in (
        tensor.jax,
        lambda: tensor.like(jnp.ones(1)),
        lambda: rs.convert(jnp.ones(1), "f8"),
    ):
        with pytest.raises(TypeError, match="x64"):
            call()
    with jax.enable_x64(True):
        assert tensor.jax().tolist() == [2**40 + 5]


def test_a_jax_array_never_changes_behind_its_back():
    array = aligned()
    locked = array.view()
    locked.flags.writeable = False
    result = rs.view(locked).jax()
    array[...] = 0
    assert result[0, 0] == 1
    with pytest.raises(ValueError, match="read-only"):
        rs.copyto(result, 0)


@pytest.mark.parametrize("order", ["C", "F"])
def test_convert_of_a_jax_array(order):
    x = jnp.asarray(aligned((256, 128)))
    cpu = rs.Device("cpu")
    result = rs.convert(x, jnp.int32, axes=(1, 0), order=order).block_until_ready()
    assert isinstance(result, jax.Array)
    assert not result.committed
    assert_same_values(result, np.asarray(x).T.astype("int32"))
    assert cpu.memory_stats().allocated >= result.nbytes  # handed over, not copied again
    assert rs.convert(jax.device_put(x, jax.devices()[0])).committed


def test_packed_jax_dtypes_are_copied():
    x = jnp.array([1, -2], jnp.int4)
    assert rs.convert(x, "int8").tolist() == rs.convert(x).tolist() == [1, -2]
    with pytest.raises(BufferError, match="packs"):
        rs.view(x)


def test_a_view_outlives_a_donation():
    x = jnp.ones(1000) + 1
    tensor = rs.view(x)
    jax.jit(lambda x: x * 0, donate_argnums=0)(x).block_until_ready()
    assert (tensor.numpy() == 2).all()


@pytest.mark.parametrize("read", READS)
def test_jax_values_without_memory_are_refused(read):
    if read is not rs.convert:  # which becomes JAX's own operations
        with pytest.raises(TypeError, match="tracer"):
            jax.make_jaxpr(read)(jnp.ones(2))
    with pytest.raises(TypeError, match="key_data"):
        read(jax.random.key(0))
    deleted = jnp.ones(2)
    deleted.delete()
    with pytest.raises(ValueError, match="deleted"):
        read(deleted)


def test_jax_on_two_devices():
    code = """
        import jax, numpy as np, restride as rs
        second = jax.device_put(np.ones(4, "f4"), jax.devices()[1])
        assert rs.convert(second, "float16").devices() == second.devices()
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
        try:
            rs.convert(jax.device_put(second, jax.NamedSharding(mesh, jax.P("x"))))
        except BufferError as error:
            print(error)
    """
    assert "sharded over 2 devices" in run_python(code, JAX_NUM_CPU_DEVICES="2").stdout


# Arrow


@pytest.mark.parametrize(
    "x",
    [
        pa.array([1, None]),
        pa.chunked_array([[1], [None]]),
        pa.array([[1, None], [2, 3]], pa.list_(pa.int8(), 2)),
        pa.array([None, [2, 3]], pa.list_(pa.int8(), 2)),
        pa.DictionaryArray.from_arrays([0, 1], [1, None]),
        pa.table({"a": [1, None]}),
    ],
)
def test_arrow_nulls_are_refused(x):
    with pytest.raises(ValueError, match="nulls"):
        rs.convert(x)


@pytest.mark.parametrize(
    ("x", "values", "is_shared"),
    [
        (pa.array([None, 2, 3]).slice(1), [2, 3], True),
        (pa.chunked_array([[1, 2]]), [1, 2], True),
        (pa.chunked_array([], pa.int8()), [], True),
        (pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)).slice(1), [[3, 4]], True),
        (pa.py_buffer(b"\1"), [1], True),
        (pa.chunked_array([[1], [2]]), [1, 2], False),
        (pa.array([True, False]), [True, False], False),
        (pa.array([7, 7]).dictionary_encode(), [7, 7], False),
        (pa.table({"a": [1], "b": [2]}), [[1, 2]], False),
    ],
)
def test_arrow_kinds(x, values, is_shared):
    assert rs.convert(x).tolist() == values
    if is_shared:
        assert rs.view(x).numpy().tolist() == values
    else:
        with pytest.raises(BufferError, match="cannot be shared"):
            rs.view(x)


def test_arrow_tensor_columns_and_ragged_lists():
    array = aligned((2, 3, 4, 5)).transpose(0, 3, 2, 1)
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(array)
    assert_same_values(rs.view(column).numpy(), array)
    with pytest.raises(TypeError, match="nested Arrow type"):
        rs.convert(pa.array([[1], [2, 3]]))


# Sources that only give values


def test_pillow_images_are_sources():
    pixels = aligned((2, 4, 3), "uint8")
    image = Image.fromarray(pixels)
    assert_same_values(
        rs.convert(image, "f4", axes=(2, 0, 1)), pixels.transpose(2, 0, 1) * np.float32(1)
    )
    assert rs.asarray(Image.new("1", (2, 1), 1)).numpy().tobytes() == b"\1\1"
    for share in (rs.view, lambda x: rs.copyto(x, 0)):
        with pytest.raises(BufferError, match="Pillow"):
            share(image)


@pytest.mark.parametrize(
    ("make", "can_share"),
    [
        (lambda array, _: pd.DataFrame(array, copy=False), True),
        (lambda array, _: xarray.DataArray(array), True),
        (lambda array, file: file.create_dataset("x", data=array), False),
        (lambda array, _: zarr.array(array), False),
        (lambda array, _: array.astype(int).tolist(), False),
    ],
    ids=["pandas", "xarray", "h5py", "zarr", "list"],
)
def test_anything_with_an_array_method_is_a_source(make, can_share, tmp_path):
    array = aligned(dtype=int)
    with h5py.File(tmp_path / "file.h5", "w") as file:
        x, target = make(array, file), torch.zeros(4, 6)
        rs.copyto(target, x)
        assert target.tolist() == array.tolist()
        assert type(rs.convert(x)) is np.ndarray
        assert_same_values(rs.convert(x, axes=(1, 0)), array.T)
        assert np.shares_memory(rs.asarray(x).numpy(), array) == can_share
        if can_share:
            assert rs.asarray(x, copy=False).data_ptr == address_of(array)
        else:
            with pytest.raises(BufferError, match="cannot share"):
                rs.asarray(x, copy=False)
        for share in (rs.view, lambda x: rs.copyto(x, 0)):
            with pytest.raises(TypeError, match="can share its memory"):
                share(x)


def test_no_mask_is_dropped():
    masked = np.ma.array([1, 2], mask=[0, 1])
    for read in READS:
        with pytest.raises(TypeError, match="mask"):
            read(masked)
    with pytest.raises(TypeError, match="mask"):
        rs.convert(Offers(__array__=lambda dtype=None, copy=None: masked))


@pytest.mark.parametrize("x", [None, {"a": 1}, object(), np.ndarray])
def test_other_objects_are_refused(x):
    for read in READS:
        with pytest.raises(TypeError, match=r"^\w+: .*must be an? "):
            read(x)


# Arrays inside other containers


def test_arrays_in_a_list_are_read_as_they_are_alone():
    rows = [torch.tensor([1, 2]).bfloat16(), jnp.array([3, 4], "bfloat16")]
    assert_same_values(rs.convert(rows), np.array([[1, 2], [3, 4]], "bfloat16"))
    assert rs.convert([torch.tensor(1j).conj()]).tolist() == [-1j]
    with pytest.raises(ValueError, match=r"x\[0\] has nulls"):
        rs.convert([pa.array([1, None])])


@pytest.mark.parametrize(
    "column",
    [pa.array([[1, None]], pa.list_(pa.int8(), 2)), pa.DictionaryArray.from_arrays([0], [None, 1])],
)
def test_nulls_below_a_column_of_a_table_are_found(column):
    with pytest.raises(ValueError, match=r"x\['a'\] has nulls"):
        rs.convert(pa.table({"a": column}))


@pytest.mark.parametrize("dtype", ["Int64", "Float32", "boolean", "int64[pyarrow]", "category"])
@pytest.mark.parametrize(
    "wrap", [pd.Series, pd.Index, lambda values: values, lambda values: pd.DataFrame({"a": values})]
)
def test_the_mask_of_a_pandas_column_is_not_dropped(dtype, wrap):
    values = pd.array([1, None], dtype)
    with pytest.raises(ValueError, match="has nulls"):
        rs.convert(wrap(values), "int32")
    assert rs.convert(wrap(values[:1]), "int32").ravel().tolist() == [1]


def test_nan_in_pandas_is_a_value():
    assert np.isnan(rs.convert(pd.DataFrame({"a": [np.nan]}), "float16")).all()
    assert rs.convert(pd.MultiIndex.from_tuples([(1, 2)])).tolist() == [(1, 2)]


@pytest.mark.parametrize(
    "dst", [[0], pd.Series([0]), torch.zeros(1, dtype=torch.cfloat).conj(), Image.new("L", (1, 1))]
)
def test_a_destination_is_never_told_to_become_a_copy(dst):
    with pytest.raises(BufferError, match=r"; write into a new array, and store that$"):
        rs.copyto(dst, 1)


def test_pillow_takes_a_dense_tensor():
    pixels = np.arange(18, dtype="u1").reshape(2, 3, 3)
    assert_same_values(np.asarray(Image.fromarray(rs.view(pixels))), pixels)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
def test_float8_goes_as_bytes_for_an_older_pytorch(name, monkeypatch):
    from restride._interop.frameworks import pytorch

    monkeypatch.setattr(pytorch, "_is_older", lambda: True)
    x = torch.tensor([[1.0, 2], [4, 8]]).to(getattr(torch, name)).T
    tensor = pytorch._read_older(x, pytorch.Request("view", "x"))
    assert (tensor.dtype.name, tensor.numpy().tolist()) == (name, [[1, 4], [2, 8]])
    back = tensor.torch()
    assert (back.dtype, back.stride(), back.data_ptr()) == (x.dtype, x.stride(), x.data_ptr())
