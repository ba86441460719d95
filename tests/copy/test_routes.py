"""Values on every route, what crosses the bus, and what is refused."""

import copy
import pickle

import numpy as np
import pytest
from support.devices import filled, opencl_devices, values
from support.oracle import assert_same_values, expected_cast

import restride as rs
from restride._copy import allocation
from restride._core.dtypes import as_dtype
from restride._runtime.device import Context, context_of, device_named

ROUTES = ["up", "pinned up", "down", "pinned down", "within", "between"]
LAYOUTS = {
    "dense": lambda x: x[1],
    "permuted": lambda x: x[0].transpose((2, 0, 1)),
    "stepped": lambda x: x.reshape((6, 12, 6))[::-1, ::2],
}
CUBE = (2, 6, 6, 6)


def ends(route, pair):
    """Functions that put an array where the route begins, and where it ends."""

    def pinned(array):
        tensor = rs.empty(array.shape, array.dtype, pinned_for=pair[0])
        rs.copyto(tensor, array)
        return tensor

    host, here, there = (lambda a, d=d: rs.view(a).to(d) for d in ("cpu", *pair))
    return {
        "up": (host, here),
        "pinned up": (pinned, here),
        "down": (here, host),
        "pinned down": (here, pinned),
        "within": (here, here),
        "between": (here, there),
    }[route]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("have", "want"), [("f4", "f4"), ("f4", "u1"), ("u1", "f4")])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_any_strides_and_casts(pair, route, have, want, non_blocking, small_chunks):
    at_source, at_target = ends(route, pair)
    data = (np.random.default_rng(0).random(CUBE) * 255).astype(have)
    source = at_source(data)
    for read in (*LAYOUTS.values(), lambda x: x[0, 2, :, None, 1], lambda x: x[1, 2, 3, 4, ...]):
        for write in LAYOUTS.values():
            expected = np.zeros(CUBE, want)
            target = at_target(expected)
            rs.copyto(write(target), read(source), casting="unsafe", non_blocking=non_blocking)
            write(expected)[...] = read(data)
            assert_same_values(values(target), expected)


@pytest.mark.parametrize("route", ["up", "down", "within", "between"])
@pytest.mark.parametrize(
    ("have", "want", "options"),
    [
        ("float32", "float8_e4m3fn", {"saturate": True}),
        ("float32", "int32", {"rounding": "nearest"}),
        ("float16", "int32", {"rounding": "nearest"}),
        ("float16", "float32", {"saturate": True}),
        ("float32", "float32", {"saturate": True}),
        (">f4", "bfloat16", {}),
    ],
)
def test_cast_options_reach_the_side_that_casts(pair, route, have, want, options):
    at_source, _ = ends(route, pair)
    data = np.array([464, 465, np.inf, np.nan, -2.5, 1.5, 1e-6], have)
    where = {"down": "cpu", "between": pair[1]}.get(route, pair[0])
    result = at_source(data).to(where, want, **options)
    assert_same_values(values(result), expected_cast(data, as_dtype(want, ""), **options))


def test_to_convert_and_asarray(device):
    data = np.arange(24, dtype="f4").reshape(2, 3, 4)
    tensor = rs.asarray(data, device=device)
    assert (tensor.device, rs.asarray(tensor, device=device)) == (device, tensor)
    for result in (
        tensor.to(None, "u1", axes=(2, 0, 1), order="F"),
        rs.convert(tensor, "u1", axes=(2, 0, 1), order="F"),
        rs.asarray(tensor.transpose((2, 0, 1)), "u1", order="F"),
    ):
        assert (result.device, result.strides) == (device, (1, 4, 8))
        assert_same_values(values(result), data.transpose(2, 0, 1).astype("u1"))
    assert tensor[1, 2, 3].item() == 23
    for twin in (pickle.loads(pickle.dumps(tensor.transpose())), copy.copy(tensor.transpose())):
        assert (twin.device, twin.strides) == (device, (4, 16, 48))
        assert_same_values(values(twin), data.T)


def test_numbers_lists_and_empty_arrays(device):
    tensor = rs.empty((2, 3), "f4", device=device)
    rs.copyto(tensor, 7)
    rs.copyto(tensor[1], [1, 2, 3])
    assert rs.copyto(tensor[:0], np.ones(3, "f4"), non_blocking=True).is_done
    assert values(tensor).tolist() == [[7, 7, 7], [1, 2, 3]]
    assert values(tensor[:, 3:].to(dtype="f8")).shape == (2, 0)


def test_overlap_gives_the_result_of_copying_first(device):
    tensor = rs.view(np.arange(8, dtype="f4").reshape(2, 4)).to(device)
    rs.copyto(tensor[:, 1:], tensor[:, :3], non_blocking=True)
    assert values(tensor).tolist() == [[0, 0, 1, 2], [4, 4, 5, 6]]
    flat = tensor.reshape(8)
    rs.copyto(flat[1:], flat[:7], non_blocking=True)
    assert values(flat).tolist() == [0, 0, 0, 1, 2, 4, 4, 5]


def test_dtypes_that_only_numpy_casts(device):
    dates = np.array([["2020-01-01", "2021-06-30"]] * 2, "M8[D]")
    tensor = rs.view(dates).to(device)
    assert (values(tensor.transpose()) == dates.T).all()
    assert tensor.to("cpu", "U").numpy()[0, 1] == "2021-06-30"
    boxes = np.empty((2, 2), object)
    rs.copyto(boxes, tensor)
    assert boxes.tolist() == dates.tolist()
    numbers = rs.asarray(np.array([1, 2.5], object), "f4", device=device)
    rs.copyto(numbers[:1], np.array(["8"]), casting="unsafe")
    assert values(numbers).tolist() == [8, 2.5]


def test_a_download_leaves_the_gaps_of_a_record_alone(device):
    table = rs.empty(3, [("x", "i4"), ("y", "i4"), ("z", "i4")]).numpy()
    tensor = rs.view(np.ones_like(table)[["x", "z"]]).to(device)
    table["y"] = 5
    rs.copyto(table[["x", "z"]], tensor)
    assert table.tolist() == [(1, 5, 1)] * 3


@pytest.mark.parametrize("route", ["up", "pinned up", "down", "between"])
@pytest.mark.parametrize(
    ("have", "want", "index", "expected"),
    [
        ("f4", "u1", np.s_[:, :], 32 * 32),
        ("u1", "f4", np.s_[:, :], 32 * 32),
        ("f4", "f4", np.s_[::-1, 3:4], 32 * 4),  # one column, broadcast
    ],
)
def test_few_bytes_cross_the_bus(accelerators, spy, route, have, want, index, expected):
    at_source, at_target = ends(route, accelerators)
    source, target = at_source(np.ones((32, 32), have)), at_target(np.zeros((64, 32), want))
    ups = spy(accelerators[route == "between"], "upload")
    downs = spy(accelerators[0], "download")
    rs.copyto(target[::2], source[index], casting="unsafe")
    assert sum(call[3].nbytes for call in ups) == expected * (route != "down")
    assert sum(call[1].nbytes for call in downs) == expected * ("up" not in route)


def test_a_copy_within_a_device_stays_there(accelerator, spy):
    tensor = filled(accelerator, 1, (4, 4), "f4")
    ups, downs = spy(accelerator, "upload"), spy(accelerator, "download")
    rs.convert(tensor, "u1", axes=(1, 0)).wait()
    assert (ups, downs) == ([], [])


def test_pinned_memory_is_sent_as_it_is(accelerator, spy):
    pinned = rs.empty((8, 4), "f4", pinned_for=accelerator)
    rs.copyto(pinned, np.arange(4))
    ups, downs = spy(accelerator, "upload"), spy(accelerator, "download")
    back = pinned.to(accelerator, axes=(1, 0), non_blocking=True).to("cpu", non_blocking=True)
    assert (pinned.is_pinned, back.is_pinned, back.device) == (True, True, rs.Device("cpu"))
    assert (ups[0][3].ctypes.data, downs[0][1].ctypes.data) == (pinned.data_ptr, back.data_ptr)
    assert back.numpy()[:, 0].tolist() == [0, 1, 2, 3]


def test_devices_that_can_read_each_other_skip_the_host(spy, monkeypatch):
    accelerator = opencl_devices()[0]
    twin = device_named("twin:0")
    monkeypatch.setattr(twin, "_listing", accelerator._listing)
    original = context_of(accelerator).backend
    backend = type(original)(original.context)
    monkeypatch.setattr(twin, "_context", Context(twin, backend))
    tensor, downs = filled(accelerator, 3), spy(accelerator, "download")
    assert tensor[1:].to(twin, non_blocking=True)[-1].item() == 3
    assert downs == []


@pytest.mark.parametrize("non_blocking", [False, True])
def test_staging_is_bounded(accelerators, monkeypatch, spy, non_blocking):
    monkeypatch.setattr(allocation, "CHUNK_BYTES", 1 << 16)
    monkeypatch.setattr(allocation, "QUEUE_BYTES", 1 << 19)
    here, there = accelerators
    data = np.random.default_rng(0).random((512, 1024))
    result = np.empty((512, 1025))[:, 1:]
    for device in accelerators:
        device.trim()
    before = [device.memory_stats().pinned_reserved for device in accelerators]
    ups = spy(here, "upload")
    for _ in range(4):
        tensor = rs.view(data[::-1]).to(here, non_blocking=non_blocking)
        tensor = tensor.to(there, non_blocking=non_blocking)
        rs.copyto(result, tensor, non_blocking=non_blocking, borrow=True)
    rs.synchronize()
    assert (result == data[::-1]).all()
    assert {call[3].nbytes for call in ups} == {1 << 16}
    for device, reserved in zip(accelerators, before, strict=True):
        assert 0 < device.memory_stats().pinned_reserved - reserved <= 2 * allocation.QUEUE_BYTES


def test_chunks_are_packed_while_earlier_ones_wait(accelerator, gate, small_chunks):
    data = np.arange(24 * allocation.SLOTS, dtype="i4")
    stalled = gate(accelerator)
    tensor = rs.view(data).to(accelerator, non_blocking=True)
    assert stalled.is_closed
    assert (values(tensor) == data).all()


def test_a_new_shape_needs_no_new_build(accelerator, spy):
    rs.convert(filled(accelerator, 1, (70, 90), "f4"), axes=(1, 0))
    builds = spy(accelerator, "_build")
    rs.convert(filled(accelerator, 1, (110, 130), "f4"), axes=(1, 0)).wait()
    assert builds == []


def test_bad_arguments_write_nothing(device):
    tensor = filled(device, 1, (2, 3))
    frozen = np.ones((2, 3), "i4")
    frozen.flags.writeable = False
    repeated = np.lib.stride_tricks.as_strided(np.ones(3, "i4"), (2, 3), (0, 4))
    for dst, src, options, error, message in [
        (tensor, np.zeros((3, 2), "i4"), {}, ValueError, "transpose one of them"),
        (tensor, np.zeros(3), {}, TypeError, "casting='unsafe'"),
        (frozen, tensor, {}, ValueError, "read-only"),
        (repeated, tensor, {}, ValueError, "overlap one another"),
        (tensor, 0, {"stream": 3}, TypeError, "must be a restride.Stream"),
        (tensor, 0, {"borrow": 1}, TypeError, "borrow must be True or False"),
        (frozen.copy(), frozen, {"non_blocking": []}, TypeError, "non_blocking must be True or"),
    ]:
        with pytest.raises(error, match=f"copyto: .*{message}"):
            rs.copyto(dst, src, **({"non_blocking": True} | options))
    with pytest.warns(np.exceptions.ComplexWarning) as caught:
        rs.copyto(tensor[0], np.ones(3, "c8"), casting="unsafe")
    assert caught[0].filename == __file__
    assert (values(tensor) == 1).all()


def test_a_stream_of_another_device_is_refused(accelerators):
    here, there = accelerators
    tensor = filled(here, 1)
    for call in (
        lambda: rs.copyto(tensor, 2, stream=rs.Stream(there)),
        lambda: tensor.to("cpu", stream=rs.Stream("cpu")),
        lambda: rs.copyto(np.ones(1), np.ones(1), stream=rs.Stream(here)),
    ):
        with pytest.raises(ValueError, match=r"runs on \S+ but the stream is on \S+; pass a Str"):
            call()
    for stream in map(rs.Stream, accelerators):
        assert tensor.to(there, stream=stream)[0].item() == 1


def test_an_unknown_device_lists_those_there_are(accelerator):
    kind = str(accelerator).partition(":")[0]
    for use in (rs.Stream, rs.synchronize, lambda name: rs.empty(1, "u1", pinned_for=name)):
        with pytest.raises(ValueError, match=f"'{kind}:99'; choose from 'cpu', .*'{kind}:0'"):
            use(f"{kind}:99")


def test_device_memory_stays_on_the_device(accelerator):
    tensor = filled(accelerator, 1, 2)
    exports = (rs.Tensor.__dlpack__, lambda t: t.data_ptr) if "opencl" in str(accelerator) else ()
    for touch in (rs.Tensor.numpy, np.asarray, *exports):
        with pytest.raises(BufferError, match=rf"on {accelerator}.*to\('cpu'\)"):
            touch(tensor)
    assert repr(tensor) == f"<restride.Tensor (2,) int32 on {accelerator}>"
    with pytest.raises(TypeError, match=f"NumPy's, which cannot run on {accelerator}"):
        tensor.to(dtype="M8[s]")
    with pytest.raises(TypeError, match="plain bytes"):
        rs.empty(1, object, device=accelerator)
    with pytest.raises(ValueError, match="leave one of them out"):
        rs.empty(1, "u1", device=accelerator, pinned_for=accelerator)
