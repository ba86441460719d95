import asyncio
import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support.exchange import CASES, address_of, aligned, assert_same_values, read_only

import restride as rs


def test_properties():
    array = aligned()[1:, ::2]
    tensor = rs.view(array)
    assert (tensor.shape, tensor.strides, tensor.ndim, tensor.nbytes) == ((3, 3), (24, 8), 2, 36)
    assert (tensor.dtype, tensor.device) == (np.float32, rs.Device("cpu"))
    assert (tensor.readonly, tensor.is_contiguous, tensor.is_ready) == (False, False, True)
    assert tensor.data_ptr == address_of(array)
    assert rs.view(tensor) is tensor.wait() is tensor.like(tensor) is tensor
    for name in ("shape", "dtype", "readonly", "device", "anything"):
        with pytest.raises(AttributeError):
            setattr(tensor, name, None)
    with pytest.raises(TypeError, match="view, asarray or empty"):
        rs.Tensor()


def test_only_the_promised_names_are_public():
    assert {name for name in dir(rs.Tensor) if not name.startswith("_")} == {
        *("shape", "strides", "dtype", "ndim", "nbytes", "device", "readonly", "data_ptr"),
        *("is_contiguous", "is_pinned", "is_ready", "transpose", "reshape", "to", "wait", "item"),
        *("numpy", "torch", "jax", "cupy", "like"),
    }


def test_a_view_keeps_its_layout_and_its_read_only_flag():
    array = read_only(np.zeros(6))
    tensor = rs.view(array)
    array.shape = (2, 3)
    assert tensor.shape == (6,)
    exported = tensor[::2].transpose().reshape(-1).numpy()
    with pytest.raises(ValueError, match="WRITEABLE"):
        exported.flags.writeable = True


def test_repr():
    assert repr(rs.view(read_only(np.arange(4, dtype="int8"))[::-2])) == (
        "<restride.Tensor (2,) int8 on cpu, strides (-2,), read-only\n[3 1]>"
    )
    assert len(repr(rs.view(np.zeros((1000, 1000), ml_dtypes.bfloat16)))) < 200


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.data())
def test_views_match_numpy(data):
    shape = data.draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6))
    array = aligned(shape, "int16")
    tensor = rs.view(array)
    index = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    parts = index if isinstance(index, tuple) else (index,)
    array, tensor = array[parts if ... in parts else (*parts, ...)], tensor[index]
    axes = data.draw(st.none() | st.permutations(range(array.ndim)))
    array, tensor = array.transpose(axes), tensor.transpose(axes)
    assert_same_values(tensor.numpy(), array)
    assert tensor.is_contiguous == array.flags.c_contiguous

    lengths, left = [], array.size
    for _ in range(data.draw(st.integers(0, 3))):
        lengths.append(data.draw(st.sampled_from([n for n in range(1, 37) if left % n == 0])))
        left //= lengths[-1]
    lengths.insert(data.draw(st.integers(0, len(lengths))), data.draw(st.sampled_from([-1, left])))
    expected = array.reshape(lengths)
    if array.size and not np.shares_memory(expected, array):
        with pytest.raises(ValueError, match="cannot be viewed"):
            tensor.reshape(lengths)
    else:
        assert_same_values(tensor.reshape(lengths).numpy(), expected)
        assert not array.size or tensor.reshape(lengths).data_ptr == address_of(array)


@pytest.mark.parametrize(
    "index", [4, -5, (0, 0, 0), (..., ...), [0], True, 1.0, np.array([0, 1]), (None,) * 63]
)
def test_bad_indices(index):
    with pytest.raises(IndexError, match=r"^index: "):
        rs.view(aligned())[index]


def test_iteration_walks_the_first_axis():
    tensor = rs.view(aligned((3,)))
    assert [element.item() for element in tensor] == [1, 2, 3]
    with pytest.raises(TypeError, match="0-d"):
        iter(tensor[0])


def test_bad_reshapes_and_items():
    tensor = rs.view(aligned())
    for shape in (5, (-1, -1), (-4, -6), (0, -1), (5, -1), "ab", (2.0, 12)):
        with pytest.raises((ValueError, TypeError), match=r"^reshape: "):
            tensor.reshape(shape)
    with pytest.raises(ValueError, match=r"^transpose: "):
        tensor.transpose((0, 0))
    with pytest.raises(ValueError, match=r"^item: .*\(4, 6\)"):
        tensor.item()
    assert tensor[1 :: 10**30, -1].item() == 12


def test_to_and_convert_copy():
    array = read_only(aligned() * 20.5)
    expected = np.clip(np.rint(array.T), 0, 255).astype("uint8")
    options = {"axes": (1, 0), "order": "F", "saturate": True, "rounding": "nearest"}
    tensor = rs.view(array)
    for result in (tensor.to("cpu", "uint8", **options), rs.convert(tensor, "uint8", **options)):
        assert (type(result), result.strides, result.readonly) == (rs.Tensor, (1, 6), False)
        assert_same_values(result.numpy(), expected)
    assert not np.shares_memory(tensor.to().numpy(), array)


@pytest.mark.parametrize(
    ("options", "strides"),
    [
        ({"dtype": "float32", "device": "cpu"}, None),
        ({"order": "F"}, None),
        ({"order": (1, 0)}, None),
        ({"order": "C"}, (16, 4)),
        ({"dtype": "float64"}, (8, 48)),
    ],
)
def test_asarray_copies_only_what_does_not_fit(options, strides):
    array = aligned().T
    result = rs.asarray(array, **options)
    assert result.numpy().tolist() == array.tolist()
    assert result.strides == (strides or array.strides)
    assert np.shares_memory(result.numpy(), array) == (strides is None)
    if strides:
        with pytest.raises(BufferError, match=r"^asarray: .*cannot be shared"):
            rs.asarray(array, copy=False, **options)
    else:
        assert rs.asarray(array, copy=False, **options).data_ptr == address_of(array)


def test_a_tensor_holds_no_python_objects():
    objects = np.array([1, 2], object)
    for make in (rs.view, rs.asarray, lambda _: rs.empty(2, object), lambda _: rs.empty(2, "T")):
        with pytest.raises(TypeError, match="plain bytes"):
            make(objects)
    assert rs.asarray(objects, "int8").numpy().tolist() == [1, 2]


def test_empty():
    tensor = rs.empty([3, 5], "bfloat16")
    assert (tensor.shape, tensor.strides, tensor.data_ptr % 64) == ((3, 5), (10, 2), 0)
    assert (rs.empty(4, "u1").shape, rs.empty((), "u1").shape) == ((4,), ())
    for shape in (-1, (2**40, 2**40), 2**70, (1,) * 65, 1.5, None):
        with pytest.raises((ValueError, TypeError), match=r"^empty: shape"):
            rs.empty(shape, "u1")
    with pytest.raises(MemoryError):
        rs.empty(2**60, "u1")


def test_devices():
    cpu = rs.Device("cpu")
    assert rs.devices()[0] is cpu is rs.Device(cpu) is pickle.loads(pickle.dumps(cpu))
    assert (str(cpu), repr(cpu)) == ("cpu", "restride.Device('cpu')")
    for use in (rs.Device, rs.empty(1, "u1").to, lambda name: rs.asarray([1], device=name)):
        with pytest.raises(ValueError, match="no device 'tpu'; choose from 'cpu'"):
            use("tpu")
        with pytest.raises(TypeError, match="a device is"):
            use(0)


def test_memory_stats_and_trim():
    cpu = rs.Device("cpu")
    tensor = rs.empty(1 << 20, "u1")
    cpu.trim()
    held = cpu.memory_stats()
    del tensor
    freed = cpu.memory_stats()
    assert held.allocated - freed.allocated >= 1 << 20
    assert (freed.reserved, freed.pinned_allocated, freed.pinned_reserved) == (held.reserved, 0, 0)
    cpu.trim()
    assert cpu.memory_stats().reserved == cpu.memory_stats().allocated


def test_await():
    async def main(tensor):
        return await tensor

    tensor = rs.empty(1, "u1")
    assert asyncio.run(main(tensor)) is tensor


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickle(protocol):
    for case in CASES.values():
        array = case.make()
        back = pickle.loads(pickle.dumps(rs.view(array), protocol))
        assert (type(back), back.dtype) == (rs.Tensor, array.dtype)
        assert_same_values(back.numpy(), array)
        assert not back.readonly or not array.flags.writeable


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "M8[s]"])
def test_pickle_sends_dense_memory_out_of_band(dtype):
    array, buffers = aligned((10, 20, 30), dtype).transpose(1, 2, 0), []
    data = pickle.dumps(rs.view(array), 5, buffer_callback=buffers.append)
    back = pickle.loads(data, buffers=buffers)
    assert len(data) < 500
    assert (back.data_ptr, back.strides) == (address_of(array), array.strides)
    assert pickle.loads(data, buffers=[bytes(buffers[0])]).readonly
    with pytest.raises(ValueError, match="reshape"):
        pickle.loads(data, buffers=[bytes(8)])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_the_copy_module_copies(duplicate):
    array = aligned().T
    result = duplicate(rs.view(array)).numpy()
    assert_same_values(result, array)
    assert not np.shares_memory(result, array)


def test_objects_are_refused_before_anything_is_copied():
    huge = np.broadcast_to(np.uint8(1), (1 << 45,))
    for call in (lambda: rs.view(huge).to(dtype=object), lambda: rs.asarray(huge, object)):
        with pytest.raises(TypeError, match="a Tensor's elements are plain bytes"):
            call()
