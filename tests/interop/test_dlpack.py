import ctypes

import ml_dtypes
import numpy as np
import pytest
from support import capsules
from support.capsules import IS_COPIED, IS_PADDED, READ_ONLY, Handmade, Legacy, Versioned, look_into
from support.exchange import Offers, address_of, aligned, read_only
from support.peers import Peer

import restride as rs

torch = Peer("torch")
jnp = Peer("jax.numpy")

KINDS = pytest.mark.parametrize("kind", [Legacy, Versioned])


@KINDS
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"shape": (4,), "byte_offset": 64}, [16, 17, 18, 19]),
        ({"shape": (2, 3)}, [[0, 1, 2], [3, 4, 5]]),
        ({"shape": (0, 3), "data": None}, []),
        ({"shape": None, "byte_offset": 8}, 2),
        ({"shape": (3,), "strides": (-2,), "byte_offset": 16}, [4, 2, 0]),
        ({"shape": (1, 2), "strides": (2**63 - 1, 0)}, [[0, 0]]),
    ],
)
def test_reads_a_capsule_and_deletes_it_once(kind, fields, expected):
    made = Handmade(kind, **fields)
    array = rs.view(made.capsule).numpy()
    assert array.tolist() == expected
    assert capsules.name_of(made.capsule).startswith(b"used_")
    assert made.deletions == 0
    del array
    assert made.deletions == 1


@KINDS
@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"ndim": -1}, "ndim"),
        ({"ndim": 65}, "ndim"),
        ({"shape": None, "ndim": 2}, "shape"),
        ({"shape": (-1,)}, "shape"),
        ({"shape": (2**40, 2**40)}, "shape"),
        ({"shape": (0, 2**62)}, "shape"),
        ({"shape": (2,), "strides": (2**62,)}, "strides"),
        ({"shape": (9,), "strides": (2**60,)}, "strides"),
        ({"shape": (2,), "strides": (-(2**58),)}, "strides"),
        ({"byte_offset": 2**63}, "byte_offset"),
        ({"data": None}, "data"),
        ({"data": 2**64 - 8}, "data"),
        ({"code": 3}, "dtype"),
        ({"code": 99}, "dtype"),
        ({"bits": 24}, "dtype"),
        ({"lanes": 4}, "dtype"),
        ({"code": 17, "bits": 4}, "dtype"),
        ({"device_type": 8}, "device"),
        ({"device_type": 2, "device_id": -1}, "device"),
    ],
)
def test_a_malformed_capsule_is_refused_by_field_and_released(kind, fields, field):
    made = Handmade(kind, **fields)
    with pytest.raises(BufferError, match=f"^view: x .*`{field}`"):
        rs.view(made.capsule)
    assert made.deletions == 1


def test_versions():
    future = Handmade(major=2, ndim=-5)
    with pytest.raises(BufferError, match=r"`version` is 2\.0"):
        rs.view(future.capsule)
    assert future.deletions == 1
    assert rs.view(Handmade(minor=99).capsule).shape == (32,)


def test_a_used_capsule_is_refused():
    made = Handmade()
    tensor = rs.view(made.capsule)
    with pytest.raises(BufferError, match="already used"):
        rs.view(made.capsule)
    assert (made.deletions, tensor[3].item()) == (0, 3)


def test_what_is_not_a_dlpack_capsule_is_refused():
    with pytest.raises(TypeError, match="capsule named 'dltensor'"):
        rs.view(Offers(__dlpack__=lambda **options: 7))
    with pytest.raises(TypeError, match="capsule named 'dltensor'"):
        rs.view(np.ones(1).__array_struct__)
    with pytest.raises(TypeError, match="__dlpack_device__"):
        rs.view(Offers(__dlpack__=np.ones(1).__dlpack__, __dlpack_device__=lambda: "cpu"))


def test_flags_on_import():
    assert not rs.view(Handmade(deleter=capsules.Deleter()).capsule).readonly
    assert rs.view(Handmade(flags=READ_ONLY).capsule).readonly
    assert rs.view(Handmade(Legacy).capsule).readonly
    padded = rs.view(Handmade(flags=IS_PADDED, code=17, bits=4).capsule)
    assert padded.dtype == ml_dtypes.float4_e2m1fn
    with pytest.raises(BufferError, match="`flags` say that it is a copy"):
        rs.view(Handmade(flags=IS_COPIED).capsule)
    assert rs.asarray(Handmade(flags=IS_COPIED).capsule)[5].item() == 5


def test_pinned_memory_is_host_memory():
    tensor = rs.view(Handmade(device_type=3).capsule)
    assert (tensor.is_pinned, tensor.device, tensor[7].item()) == (True, rs.Device("cpu"), 7)
    assert tensor.__dlpack_device__() == (1, 0)
    assert not rs.view(np.ones(1)).is_pinned


def test_a_cuda_producer_is_told_a_stream_and_never_read():
    asked = {}

    def export(**options):
        asked.update(options)
        return Handmade(device_type=2, device_id=1, data=0x100).capsule

    tensor = rs.view(Offers(__dlpack__=export, __dlpack_device__=lambda: (2, 1)))
    assert asked == {"stream": 1, "max_version": (1, 3), "copy": False}
    assert (str(tensor.device), tensor.__dlpack_device__()) == ("cuda:1", (2, 1))
    assert rs.asarray(tensor, device=tensor.device) is tensor
    with pytest.raises(BufferError, match="on cuda:1"):
        tensor.numpy()


def test_a_refusal_to_share_is_final_unless_a_copy_will_do():
    array = np.array([1, 2], ">f4")
    x = Offers(__dlpack__=array.__dlpack__, __array__=array.__array__)
    with pytest.raises(BufferError, match="byte order"):
        rs.view(x)
    assert rs.convert(x).tolist() == [1, 2]


@pytest.mark.parametrize(("majors", "is_used"), [((1,), True), ((3, 2, 1), True), ((2,), False)])
def test_the_exchange_api_is_used_if_its_version_is_known(majors, is_used):
    made = Handmade(shape=(2,))

    @capsules.Export
    def export(x, out):
        out[0] = ctypes.addressof(made.struct)
        return 0

    tables = [capsules.ExchangeApi(major=major, export=export) for major in majors]
    for table, previous in zip(tables, [*tables[1:], tables[0]], strict=True):  # a loop
        table.previous = ctypes.addressof(previous)

    class Producer:
        __dlpack_c_exchange_api__ = capsules.capsule_over(tables[0])
        __dlpack__ = np.array([8, 9]).__dlpack__

    assert rs.view(Producer()).numpy().tolist() == ([0, 1] if is_used else [8, 9])
    assert made.deletions == is_used


@pytest.mark.parametrize(
    ("max_version", "kind"),
    [(None, Legacy), ((0, 8), Legacy), ((1, 0), Versioned), ((7, 0), Versioned)],
)
def test_export_describes_the_memory(max_version, kind):
    array = aligned(dtype=ml_dtypes.bfloat16)[1:, ::2]
    capsule = rs.view(array).__dlpack__(max_version=max_version, dl_device=(1, 0))
    found = look_into(capsule)
    assert type(found) is kind
    assert (found.data, found.byte_offset, found.device_type) == (address_of(array), 0, 1)
    assert (found.code, found.bits, found.lanes) == (4, 16, 1)
    assert (found.shape[: found.ndim], found.strides[: found.ndim]) == ([3, 3], [6, 2])
    if kind is Versioned:
        assert (found.major, found.minor, found.flags) == (1, 3, 0)


@pytest.mark.parametrize(
    ("make", "copy", "flags"),
    [
        (aligned, False, 0),
        (aligned, True, IS_COPIED),
        (lambda: read_only(aligned()), None, IS_COPIED),
        (lambda: read_only(aligned()), False, READ_ONLY),
        (lambda: aligned()[::-1], None, IS_COPIED),
        (lambda: aligned((1, 6))[::-1], False, 0),
        (lambda: aligned(offset=1), False, 0),
    ],
)
def test_export_flags(make, copy, flags):
    array = make()
    capsule = rs.view(array).__dlpack__(max_version=(1, 0), copy=copy)
    found = look_into(capsule)
    assert found.flags == flags
    assert (found.data == address_of(array)) == (flags != IS_COPIED)
    assert min(found.strides[: found.ndim]) > 0


def test_an_empty_export_has_null_data():
    capsule = rs.empty((2, 0), "int8").__dlpack__()
    assert look_into(capsule).data is None


@pytest.mark.parametrize(
    ("array", "options", "error", "words"),
    [
        (aligned()[::-1], {"copy": False, "max_version": (1, 0)}, BufferError, "negative strides"),
        (aligned(dtype=">f4"), {"copy": False}, BufferError, "byte order"),
        (read_only(aligned()), {"copy": False}, BufferError, "read-only"),
        (np.array(["a"]), {}, BufferError, "no dtype <U1"),
        (aligned(), {"dl_device": (2, 0)}, BufferError, "dl_device"),
        (aligned(), {"dl_device": "cpu"}, TypeError, "dl_device"),
        (aligned(), {"stream": 1}, ValueError, "no streams"),
        (aligned(), {"max_version": 1}, TypeError, "max_version"),
        (aligned(), {"copy": "no"}, TypeError, "copy must be"),
    ],
)
def test_export_refusals(array, options, error, words):
    with pytest.raises(error, match=f"^__dlpack__: .*{words}"):
        rs.view(array).__dlpack__(**options)


def test_the_peers_pass_copy_through():
    array = np.arange(4, dtype="float32")
    for from_dlpack in (np.from_dlpack, torch.from_dlpack):
        assert address_of(from_dlpack(rs.view(array), copy=True)) != address_of(array)
        with pytest.raises(BufferError, match="negative strides"):
            from_dlpack(rs.view(array[::-1]), copy=False)
    assert jnp.from_dlpack(rs.view(array[::-1])).tolist() == [3, 2, 1, 0]
