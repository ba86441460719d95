"""`to` and `copyto` on trees: structure, ties, few transfers, one event and bad input."""

import collections
import contextlib
import types
import warnings

import numpy as np
import pytest
from support.devices import distinct, fail_next, filled, values

import restride as rs
from restride._copy import bundles, run

Point = collections.namedtuple("Point", "x y")
LARGE = bundles.SMALL_BYTES // 4


def model(seed=0, count=20):
    """Small arrays of several dtypes and layouts, and two large ones."""
    rng = np.random.default_rng(seed)
    tree = {f"bias{i}": rng.random(i + 1, "f4") for i in range(count)}
    tree |= {"steps": rng.integers(99, size=()), "mask": rng.random(7) < 0.5}
    tree |= {"odd": rng.random((6, 8), "f4")[::-2, 1:].T, "none": np.ones((0, 3), "f4")}
    tree |= {f"weight{i}": rng.random((2, LARGE), "f4") for i in range(2)}
    return {name: np.asarray(array) for name, array in tree.items()}


def assert_holds(tree, expected, device=None):
    assert list(tree) == list(expected)
    for name, array in expected.items():
        tensor = rs.view(tree[name])
        assert device is None or tensor.device == rs.Device(device)
        np.testing.assert_array_equal(values(tensor), array, name, strict=True)


@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_round_trip_over_two_devices(pair, non_blocking):
    tree = model()
    for device in (*pair, None, "cpu"):
        moved = rs.to(tree, device, non_blocking=non_blocking)
        assert_holds(moved, model(), device or pair[1])
        tree = moved


@pytest.mark.parametrize("non_blocking", [False, True])
def test_dtype_casts_floats_only(device, non_blocking):
    tree = model() | {"wave": np.ones(2, "c8"), "long": np.ones(2, np.longdouble)}
    narrow = {k: v.astype("f2") if v.dtype.kind == "f" else v for k, v in tree.items()}
    there = rs.to(tree, device, "f2", non_blocking=non_blocking)
    assert_holds(there, narrow, device)
    wide = {k: v.astype("f4") if v.dtype.kind == "f" else v for k, v in narrow.items()}
    assert_holds(rs.to(there, "cpu", "f4", non_blocking=non_blocking), wide, "cpu")
    assert rs.to(np.ones(1, "bfloat16"), dtype="f4").dtype == "f4"


def test_the_structure_and_other_leaves_stay(device):
    class Attributes(dict):
        __getattr__ = dict.__getitem__

    state = collections.OrderedDict(b=np.ones(1), a=np.ones(2))
    state._metadata = {"": {"version": 1}}
    others = [None, "text", b"bytes", 3, 2.5, np.float32(1), len, np.array([{}]), np.ndarray]
    tree = {
        "state": state,
        "point": Point(np.ones(3), (np.ones(4), [bytearray(5)])),
        "others": others,
        "default": collections.defaultdict(list, x=np.ones(1)),
        "user": collections.UserDict(x=np.ones(1)),
        "attributes": Attributes(x=np.ones(1)),
        "proxy": types.MappingProxyType({"x": np.ones(1)}),
        7: ((), [], {}),
    }
    moved = rs.to(tree, device)
    assert [*map(type, moved.values())] == [*map(type, (tree | {"proxy": {}}).values())]
    assert (list(moved["state"]), moved["state"]._metadata) == (["b", "a"], state._metadata)
    assert (moved["point"].y[1][0].shape, moved[7]) == ((5,), ((), [], {}))
    assert all(new is old for new, old in zip(moved["others"], others, strict=True))
    for name in ("default", "user", "attributes", "proxy"):
        assert (moved[name]["x"].device, type(tree[name]["x"])) == (device, np.ndarray)
    assert rs.to(np.ones(2), device).device == device


def test_a_dict_whose_attributes_are_its_items():
    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    tree = Attributes(x=np.ones(1))
    moved = rs.to(tree)
    assert (moved.x is moved["x"], type(moved.x), type(tree.x)) == (True, rs.Tensor, np.ndarray)


@pytest.mark.parametrize("dtype", [None, "f2"])
def test_tied_arrays_stay_tied(device, dtype):
    weight = np.asfortranarray(np.arange(24, dtype="f4").reshape(4, 6))
    views = {"T": weight.T, "same": weight[:], "part": weight[::-2, 1:], "weight": weight}
    apart = {"twin": weight.copy(), "repeated": np.broadcast_to(weight[0], (2, 6))}
    moved = rs.to(rs.to(views | apart | {"bias": np.ones(3, "f4")}, device, dtype), "cpu")
    moved = rs.to(moved, device)
    assert moved["same"] is moved["weight"]
    rs.copyto(moved["weight"], -weight)
    for name, view in (views | apart).items():
        np.testing.assert_array_equal(values(moved[name]), -view if name in views else view)


def test_a_state_dict_goes_there_and_back(device):
    torch = pytest.importorskip("torch")
    net = torch.nn.Sequential(
        torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 9)
    )
    net[2].weight = net[0].weight
    before = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    moved = rs.to(net.state_dict(), device)
    assert moved["2.weight"] is moved["0.weight"]
    assert moved._metadata == net.state_dict()._metadata
    rs.copyto(dict(net.named_parameters()), dict.fromkeys(dict(net.named_parameters()), 0))
    version = net[2].bias._version
    assert not net[2].bias.any()
    rs.copyto(net.state_dict(), moved)
    assert all(torch.equal(tensor, before[name]) for name, tensor in net.state_dict().items())
    assert net[2].bias._version > version


def test_small_arrays_travel_together(accelerator, spy):
    ups, downs, moves = (spy(accelerator, name) for name in ("upload", "download", "copy"))
    tree = model(count=200)
    there = rs.to(tree, accelerator)
    back = rs.to(there, "cpu", non_blocking=True)
    rs.copyto(there, back)
    rs.copyto(tree, there)
    assert (len(ups), len(downs), moves) == (6, 6, [])  # each time the small ones, and two large
    # Arrays that were allocated one by one meet on the device.
    apart = {name: rs.empty(a.shape, a.dtype, device=accelerator) for name, a in tree.items()}
    rs.copyto(apart, tree)
    back = rs.to(apart, "cpu")
    assert (len(ups), len(downs)) == (9, 9)
    assert_holds(back, model(count=200))


@pytest.mark.parametrize(("have", "want"), [("f4", "f2"), ("f2", "f4")])
def test_small_arrays_cross_in_the_narrower_dtype(accelerator, spy, have, want):
    ups = spy(accelerator, "upload")
    rs.to([np.ones(64, have) for _ in range(10)], accelerator, want)
    assert [call[3].nbytes for call in ups] == [10 * 64 * 2]


def test_bundles_are_bounded_and_aligned(accelerator, spy, monkeypatch):
    monkeypatch.setattr(bundles, "_MOST_BYTES", 1024)
    ups, tree = spy(accelerator, "upload"), {i: np.full(200, i, "u1") for i in range(9)}
    there = rs.to(tree, accelerator)
    assert sorted(call[3].nbytes for call in ups) == [200, 968, 968]
    back = rs.to(there, "cpu")
    assert_holds(back, tree)
    assert {tensor.data_ptr % 64 for tensor in back.values()} == {0}


def test_pinned_memory_is_sized_to_the_data(accelerator):
    tree = [np.ones(n, "f4") for n in (33000, 70000, 131073, *[300, 1000, 4100] * 20)]
    there, size = rs.to(tree, accelerator), sum(array.nbytes for array in tree)
    before = accelerator.memory_stats().pinned_allocated
    back = [tensor.wait() for tensor in rs.to(there, "cpu", non_blocking=True)]
    assert all(tensor.is_pinned for tensor in back)
    assert size <= accelerator.memory_stats().pinned_allocated - before <= 1.05 * size


@pytest.mark.parametrize("non_blocking", [False, True])
def test_copyto_between_any_homes(pair, non_blocking):
    rng = np.random.default_rng(0)
    homes = [None, "cpu", *pair]
    for turn in range(6):
        dst, src = model(1, 8), model(2, 8)
        for tree in (dst, src):
            if turn % 2:
                tree |= rs.to(tree, homes[rng.integers(1, 4)])
            for name in tree:
                if not turn % 3 and (home := homes[rng.integers(4)]):
                    tree[name] = rs.view(tree[name]).to(home)
        src = dict(reversed(src.items()))
        rs.copyto(dst, src, non_blocking=non_blocking, borrow=non_blocking).wait()
        assert_holds(dst, model(2, 8))


def test_copyto_writes_nothing_between_the_leaves(device):
    flat = filled(device, 0, 64, "u1"), filled(device, 0, 256, "u1")
    rs.copyto([flat[1][:60], flat[1][64:124]], [np.ones(60, "u1"), np.ones(60, "u1")])
    assert values(flat[1]).tolist() == [1] * 60 + [0] * 4 + [1] * 60 + [0] * 132
    together = rs.to([np.zeros(60, "u1") for _ in range(3)], device)
    rs.copyto([together[0][:50], together[1]], [np.ones(50, "u1"), np.ones(60, "u1")])
    assert [int(values(tensor).sum()) for tensor in together] == [50, 60, 0]


def test_copyto_reads_every_source_first(device):
    a, b, c = filled(device, 1), filled(device, 2), np.full(256, 3, "i4")
    rs.copyto([a, b, c], (b, c, a))
    assert (distinct(a), distinct(b), set(c)) == ({2}, {3}, {1})
    rs.copyto([a, a[:4], b], [c, np.full(4, 5, "i4"), c + 1], non_blocking=True)
    assert values(a)[3:5].tolist() == [5, 1]


def test_borrowed_leaves_that_overlap_are_written_in_order(accelerator, gate):
    array, ones = np.zeros(256, "i4"), filled(accelerator, 1)
    dst, src = [array, array[:], filled(accelerator, 0)], [ones, np.full(256, 2, "i4"), ones]
    stalled = gate(accelerator)
    event = rs.copyto(dst, src, non_blocking=True, borrow=True)
    stalled.yields_to_waits = False
    rs.synchronize("cpu")  # the second leaf is written, and the first must have been
    stalled.open()
    event.wait()
    assert set(array) == {2}


def test_scaled_leaves_travel_together(accelerator, spy):
    dst, ups = rs.to([np.ones(8, "f2") for _ in range(9)], accelerator), spy(accelerator, "upload")
    rs.copyto(dst, [np.ones(8, "f4")] * 9, shift=2)
    assert (len(ups), [*map(distinct, dst)]) == (1, [{3}] * 9)


def test_the_warning_of_an_imaginary_part_comes_before_any_write(device):
    dst, src = [filled(device, 0, 2, "f4") for _ in range(2)], [1, np.full(2, 2 + 3j, ">c16")]
    with warnings.catch_warnings(action="error"), pytest.raises(np.exceptions.ComplexWarning):
        rs.copyto(dst, src, casting="unsafe")
    assert distinct(dst[0]) == {0}
    with pytest.warns(np.exceptions.ComplexWarning) as caught:
        rs.copyto(dst, src, casting="unsafe")
    assert (len(caught), [*map(distinct, dst)]) == (1, [{1}, {2}])


@pytest.mark.parametrize("scale", [2, np.array([2, 2, 2], "f4")], ids=["number", "array"])
def test_copyto_scales_every_leaf(device, scale):
    src = [np.full((n, 3), n, "u1") for n in (1, 2, 3)]
    dst = rs.to([np.zeros(3, "f4"), *(np.zeros(each.shape, "f4") for each in src)], device)
    rs.copyto(dst, [np.full(3, 4, "u1"), *src], scale=scale, shift=dst[0][0])
    assert [distinct(tensor) for tensor in dst] == [{8}, {2}, {4}, {6}]


def test_sources_may_change_once_the_call_returns(device, gate):
    tree, dst = model(), rs.to(model(1), device)
    stream = rs.Stream(device)
    stalled = gate(stream)
    moved = rs.to(tree, device, stream=stream, non_blocking=True)
    event = rs.copyto(dst, tree, stream=stream, non_blocking=True)
    assert stalled.is_closed != (str(device) == "cpu")
    assert event.is_done != stalled.is_closed
    for array in tree.values():
        array[...] = 0
    assert_holds(moved, model())
    assert_holds(dst, model())


def test_one_event_covers_every_device(accelerators, gate):
    dst = [filled(device, 0) for device in accelerators * 2]
    for stalled_device in accelerators:
        stalled = gate(stalled_device, yields_to_waits=False)
        event = rs.copyto(dst, [np.ones(256, "i4")] * 4, non_blocking=True)
        dst[stalled_device is accelerators[0]].wait()
        assert not event.is_done
        stalled.open()
        event.wait()
        assert all(tensor.is_ready for tensor in dst)


def test_the_event_fails_if_any_leaf_does(device):
    stream, ones = rs.Stream(device), filled(device, 1)
    bad = filled(device, 0)
    fire = fail_next(stream)
    rs.copyto(bad, ones, stream=stream, non_blocking=True)
    event = rs.copyto([filled(device, 0) for _ in range(3)], [ones, bad, ones], non_blocking=True)
    fire()
    with pytest.raises(RuntimeError, match="failed"):
        event.wait()
    with contextlib.suppress(RuntimeError):  # PoCL also fails the other commands in the queue
        rs.synchronize()


def test_a_download_into_reachable_memory_blocks_and_warns(accelerator, gate, monkeypatch):
    monkeypatch.setattr(run, "_has_warned_of_blocking", False)
    there, dst = rs.to([np.ones(3), np.ones(4)], accelerator), [np.zeros(3), np.zeros(4)]
    stalled = gate(accelerator)
    with warnings.catch_warnings(action="error"):
        rs.copyto([np.zeros(3), np.zeros(4)], there, non_blocking=True, borrow=True)
    assert stalled.is_closed
    with pytest.warns(RuntimeWarning, match="borrow=True"):
        rs.copyto(dst, there, non_blocking=True)
    assert all(array.all() for array in dst)


@pytest.mark.parametrize(
    ("last", "error", "message"),
    [
        (
            {"b": np.ones(3, "f4")},
            ValueError,
            r"src\['z'\]\['a'\] is missing and dst\['z'\]\['b'\]",
        ),
        ([np.ones(3, "f4")], ValueError, r"dst\['z'\] is of type dict but src\['z'\] of list"),
        ({"a": [1, 2]}, ValueError, r"dst\['z'\]\['a'\] has 1 items but src\['z'\]\['a'\] has 2"),
        ({"a": [np.ones(4, "f4")]}, ValueError, r"at \['z'\]\['a'\]\[0\], dst has shape \(3,\)"),
        ({"a": [np.ones(3, "c8")]}, TypeError, r"at \['z'\]\['a'\]\[0\], casting='same_kind'"),
        ({"a": [None]}, TypeError, r"at \['z'\]\['a'\]\[0\], dst has an array but src has None"),
        ({"a": [{}]}, TypeError, r"at \['z'\]\['a'\]\[0\], dst has an array but src has dict"),
        ({"a": [np.ma.ones(3)]}, TypeError, r"at \['z'\]\['a'\]\[0\], src is a masked array"),
    ],
)
def test_a_mismatch_names_its_leaf_and_writes_nothing(device, last, error, message):
    dst = {"first": filled(device, 0, 3, "f4"), "z": {"a": [filled(device, 0, 3, "f4")]}}
    with pytest.raises(error, match=f"^copyto: {message}"):
        rs.copyto(dst, {"first": np.ones(3, "f4"), "z": last})
    assert distinct(dst["first"]) == {0}


def test_other_bad_input_writes_nothing(device):
    first, ones, frozen = filled(device, 0, 3, "f4"), np.ones(3, "f4"), np.ones(3, "f4")
    frozen.flags.writeable = False
    for dst, src, options, error, message in [
        (frozen, ones, {}, ValueError, r"at \[1\], dst is read-only"),
        (np.ones(2, "f4"), ones[:2], {"scale": ones}, ValueError, r"at \[1\], scale has shape"),
        (3, ones, {}, TypeError, r"at \[1\], src has an array but dst has int"),
        (np.empty(2, object), ones, {}, ValueError, r"at \[1\], dst has shape"),
        (first[:2], np.array([1, 2, 3], object), {}, ValueError, r"at \[1\], dst has shape"),
        (ones, np.array(["1", "2", "x"]), {"casting": "unsafe"}, ValueError, r"was at \[1\]"),
        (ones, ones, {"stream": 3}, TypeError, "stream must be"),
    ]:
        with pytest.raises(error, match=message):
            rs.copyto([first, dst], [ones, src], **options)
    assert distinct(first) == {0}
    with pytest.raises(TypeError, match=r"to: at \['a'\]\[1\], the array is a masked array"):
        rs.to({"a": [ones, np.ma.ones(3)]}, device)
    loop = [ones]
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        rs.to(loop, device)
    assert rs.copyto({}, {}).is_done


def test_a_stream_serves_the_leaves_on_its_device(accelerators):
    here, there = accelerators
    tree = [filled(here, 1), filled(there, 2), np.full(2, 3)]
    assert [*map(distinct, rs.to(tree, "cpu", stream=rs.Stream(here)))] == [{1}, {2}, {3}]
    with pytest.raises(ValueError, match=f"to: the copy runs on {here} but the stream is on"):
        rs.to(tree[2:], here, stream=rs.Stream(there))
