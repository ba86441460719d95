"""`kind`, `keep` and `saturate`, short names of dtypes, and the limits on trees."""

import sys

import numpy as np
import pytest
from support.devices import distinct, filled, values

import restride as rs
from restride._copy.description import Call
from restride._copy.plan import plan_copy
from restride._copy.run import plan_of
from restride._copy.single import describe
from restride._core.cast import NO_CAST

ARRAY_CLASSES = {"numpy": "ndarray", "torch": "Tensor", "jax": "Array"}


@pytest.mark.parametrize("kind", ARRAY_CLASSES)
def test_to_and_stack_give_a_kind(device, kind):
    wanted = getattr(pytest.importorskip(kind), ARRAY_CLASSES[kind])
    weight = np.arange(6, dtype="f4").reshape(2, 3)
    there = rs.to({"a": weight, "same": weight, "T": weight.T, "n": 1}, device)
    back = rs.to(there, "cpu", "fp16", kind=kind)
    assert [isinstance(leaf, wanted) for leaf in back.values()] == [True] * 3 + [False]
    assert (back["a"] is back["same"], back["T"].tolist()) == (True, weight.T.tolist())
    stacked = rs.stack([there["a"]] * 2, device="cpu", kind=kind)
    assert (isinstance(stacked, wanted), stacked.tolist()) == (True, [weight.tolist()] * 2)
    assert type(rs.to(there, kind="tensor")["a"]) is type(rs.stack([1], kind="tensor")) is rs.Tensor


def test_text_and_dates_pass_through_a_kind_that_cannot_hold_them():
    torch = pytest.importorskip("torch")
    batch = {"names": np.array(["a.png"]), "day": np.array(["2020"], "M8[Y]"), "x": np.ones(1)}
    moved = rs.to(batch, kind="torch")
    assert (moved["names"] is batch["names"], moved["day"] is batch["day"]) == (True, True)
    assert isinstance(moved["x"], torch.Tensor)
    assert rs.to(batch, kind="numpy")["names"] is not batch["names"]


def test_a_kind_that_does_not_fit_is_refused(accelerator):
    for call in (rs.to, rs.stack):
        with pytest.raises(ValueError, match=r"kind must be one of .*not 'pytorch'"):
            call([np.ones(1)], kind="pytorch")
        with pytest.raises(ValueError, match=f"NumPy array cannot be on {accelerator}"):
            call([np.ones(1)], device=accelerator, kind="numpy")


@pytest.mark.parametrize("size", [4, 1 << 15])
def test_kept_leaves_are_moved_but_not_cast(device, size):
    def big():
        return np.full(size, 1e6, "f4")

    tree = {"layers": [{"w": big(), "norm": big()}, {"w": big()}], "state": {7: {"step": big()}}}
    moved = rs.to(tree, device, "fp16", keep=["*norm*", "state.*.step"], saturate=True)
    leaves = [*moved["layers"][0].values(), moved["layers"][1]["w"], moved["state"][7]["step"]]
    assert [distinct(leaf) for leaf in leaves] == [{65504}, {1e6}, {65504}, {1e6}]
    assert {leaf.device for leaf in leaves} == {device}
    assert rs.to(tree, device, "fp16", keep="layers.1.w")["layers"][1]["w"].dtype == "f4"


def test_a_tie_ends_where_only_one_side_is_kept(device):
    weight, counts = np.full((2, 3), 1001, "f4"), np.arange(3)
    tree = {"kept": weight, "cast": weight, "kept row": weight[0], "row": weight[1]}
    moved = rs.to(tree | {"kept counts": counts, "counts": counts}, device, "bf16", keep="kept*")
    assert [distinct(moved[name]) for name in tree] == [{1001}, {1000}] * 2
    assert moved["kept counts"] is moved["counts"]


def test_saturate_clamps_infinities_without_a_dtype(device):
    tree = [np.array([np.inf], "f2"), np.array([np.inf], "f2"), np.array([1j * 1], "c8")]
    moved = rs.to(tree, device, keep="1", saturate=True)
    assert [leaf.item() for leaf in moved] == [65504, np.inf, 1j]


def test_a_cast_that_only_numpy_has_goes_by_way_of_the_host(pair):
    tree = [rs.view(np.full(3, 2.5, np.longdouble)).to(pair[0]), filled(pair[0], 1.5, 3, "f4")]
    assert [*map(distinct, rs.to(tree, pair[1], "f4"))] == [{2.5}, {1.5}]
    assert [*map(distinct, rs.to(tree, pair[1], "U3"))] == [{"2.5"}, {"1.5"}]


def test_bad_options_are_refused():
    with pytest.raises(TypeError, match=r"^to: keep must be a pattern .*not 3"):
        rs.to([np.ones(1)], keep=["a", 3])
    with pytest.raises(TypeError, match=r"^to: saturate must be True or False"):
        rs.to([np.ones(1)], saturate="yes")


@pytest.mark.parametrize(
    ("short", "name"),
    [("bf16", "bfloat16"), ("fp8", "float8_e4m3fn")]
    + [(f"fp{bits}", f"float{bits}") for bits in (16, 32, 64)],
)
def test_short_names_of_dtypes(short, name):
    x = np.ones(2, "f4")
    made = rs.convert(x, short), rs.to(x, None, short), rs.stack([x], short), rs.empty(1, short)
    assert {each.dtype for each in (*made, rs.view(x).to(dtype=short))} == {np.dtype(name)}


@pytest.mark.parametrize("kind", "mM")
def test_a_destination_without_a_unit_is_refused_as_in_numpy(kind):
    dst, src = np.zeros(2, "i8").view(f"{kind}8"), np.array([1500, 2]).astype(f"{kind}8[ms]")
    with pytest.raises(ValueError, match="generic units"):
        np.copyto(dst, src, casting="unsafe")
    for pair in ((dst, src), (rs.view(dst), src), ([dst], [src])):
        with pytest.raises(ValueError, match="generic units"):
            rs.copyto(*pair, casting="unsafe")
    assert not dst.view("i8").any()


def test_trees_that_never_end_are_refused_at_once(tmp_path):
    wide = dict.fromkeys(map(str, range(100_000)), np.ones(1))
    wide["self"] = wide
    doubled = [np.ones(1)]
    for _ in range(40):
        doubled = [doubled, doubled]
    for tree, message in (
        (wide, r"contains itself at \['self'\]"),
        (doubled, "add over 10,000,000 nodes"),
    ):
        for call in (rs.to, lambda tree: rs.copyto(tree, tree)):
            with pytest.raises(ValueError, match=message):
                call(tree)
    for dtype in (float, object):
        with pytest.raises(ValueError, match="over 2,147,483,648 items"):
            rs.convert(doubled, dtype)
        with pytest.raises(ValueError, match="over 2,147,483,648 items"):
            rs.copyto(np.ones(2, dtype), doubled)
    long = [0] * 100_000
    long.append(long)
    with pytest.raises(ValueError, match="nested over 64 deep"):
        rs.asarray(long)


def test_no_cache_keeps_an_arrays_text_alive():
    text = np.array(["a", "b"], np.dtypes.StringDType(na_object=[]))  # which has no hash
    before = sys.getrefcount(text.dtype)
    rs.copyto(text, rs.convert(text[::-1]))
    after = sys.getrefcount(text.dtype)
    assert (after, text.tolist()) == (before, ["b", "a"])


def test_a_container_may_be_there_twice():
    shared = {"x": np.ones(1)}
    moved = rs.to([shared, (shared,)])
    assert (moved[0]["x"] is moved[1][0]["x"], moved[0] is moved[1][0]) == (True, False)


def test_plans_and_programs_serve_every_offset(accelerator, spy):
    slots, row = filled(accelerator, 0, (300, 4), "f4"), filled(accelerator, 3, 8, "f4")[::2]
    rs.copyto(slots[0], row)
    plans, programs = plan_copy.cache_info().misses, spy(accelerator, "prepare")
    for slot in slots:
        rs.copyto(slot, row, non_blocking=True)
    assert (plan_copy.cache_info().misses, programs) == (plans, [])
    assert (values(slots) == 3).all()


def test_the_plan_for_any_pair_of_devices_prints(pair):
    for to in ("cpu", *pair):
        for origin in ("cpu", *pair):
            dst, src = filled(to, 0, 8, "f4"), filled(origin, 0, 8, "u1")
            copy = describe(dst, src, NO_CAST, Call("copyto"))
            printed = str(plan_of(copy, Call("copyto"), dst.device, src.device))
            assert printed.startswith("payload: (8,) uint8")
            assert printed.endswith("-> dst, with the cast")
