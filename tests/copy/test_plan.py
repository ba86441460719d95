"""The planner, which needs no device."""

import itertools

import numpy as np
import pytest

from restride._copy.plan import plan_copy

ROUTES = ["host", "upload", "download", "within", "peer", "relay"]


def layout(array):
    return array.shape, array.strides, array.dtype


def names(dst, src, *traits, **options):
    """The steps, with a star on the one that casts."""
    plan = plan_copy(layout(dst), layout(src), *traits, **options)
    return " ".join(step.name + "*" * step.casts for step in plan.steps)


F4, U1 = np.empty((6, 6), "f4"), np.empty((6, 6), "u1")
GAPS = np.empty((6, 12), "f4")[:, ::2]


@pytest.mark.parametrize(
    ("dst", "src", "traits", "expected"),
    [
        (U1, F4.T, ["host"], "copy*"),
        (F4, F4, ["upload"], "pack send"),
        (F4, F4, ["upload", "readable"], "send"),
        (F4, F4.T, ["upload", "readable"], "pack send"),
        (F4, F4.T, ["upload", "pinned"], "send launch"),
        (U1, F4, ["upload", "pinned"], "pack* send"),
        (F4, U1, ["upload", "pinned"], "send launch*"),
        (GAPS, F4, ["upload"], "pack send launch"),
        (F4, F4[0], ["upload"], "pack send launch"),
        (F4, F4, ["download"], "fetch unpack"),
        (F4, F4, ["download", "pinned"], "fetch"),
        (U1, F4, ["download", "pinned"], "launch* fetch"),
        (F4, U1.T, ["download", "pinned"], "launch fetch unpack*"),
        (F4, F4, ["within"], "move"),
        (F4, F4.T, ["within"], "launch"),
        (F4, F4, ["peer"], "move"),
        (F4, U1.T, ["peer"], "launch move launch*"),
        (U1, F4, ["relay"], "launch* fetch send"),
    ],
)
def test_the_steps(dst, src, traits, expected):
    assert names(dst, src, *traits) == expected


def test_options_count_as_a_cast():
    assert names(F4, F4, "within", saturate=True) == "launch*"
    assert names(U1, U1, "within", saturate=True) == "move"
    scaled = {"factor_shapes": ((1, 1), (1, 1))}
    assert names(F4, F4, "upload", "pinned", **scaled) == "send launch*"
    assert names(F4, F4, "download", "pinned", **scaled) == "launch* fetch"


def test_factors_that_differ_along_a_broadcast_apply_after_the_bus():
    assert names(U1, F4[0], "upload", factor_shapes=((1, 6), (1, 1))) == "pack* send launch"
    assert names(U1, F4[0], "upload", factor_shapes=((6, 1), (1, 1))) == "pack send launch*"


def test_an_overlap_goes_by_way_of_scratch():
    assert names(F4, F4, "within", overlaps=True) == "launch launch"
    assert names(F4, U1, "host", overlaps=True) == "copy copy*"


@pytest.mark.parametrize("route", ROUTES)
def test_every_plan_leads_from_src_to_dst_and_casts_once(route):
    arrays = [F4, F4.T, GAPS, U1, U1[::-1], np.empty((6, 6), "i4"), np.empty((6, 6), "f8").T]
    sources = [*arrays, F4[0], U1[:, :1], F4[0, 0, ...], F4[None]]
    for dst, src, memory in itertools.product(arrays, sources, ["staged", "readable", "pinned"]):
        plan = plan_copy(layout(dst), layout(src), route, memory)
        assert [step.src for step in plan.steps] == ["src", *(s.dst for s in plan.steps[:-1])]
        assert plan.steps[-1].dst == "dst"
        assert sum(step.casts for step in plan.steps) == (dst.dtype != src.dtype)
        assert plan.payload.nbytes == src.size * min(dst.itemsize, src.itemsize)


@pytest.mark.parametrize("most", [1, 4, 20, 50, 100, 500])
def test_chunks_cover_the_payload_in_order(most):
    dst = np.empty((5, 3, 4), "f4").transpose(2, 0, 1)
    payload = plan_copy(layout(dst), layout(dst), "upload").payload
    places = np.ndarray(payload.shape, "i4", np.arange(60, dtype="i4"), 0, payload.strides)
    chunks = [np.sort(places[where], None) for where in payload.chunks(most)]
    assert np.concatenate(chunks).tolist() == list(range(60))
    assert max(chunk.nbytes for chunk in chunks) <= max(most, 4)


def test_a_plan_prints():
    assert str(plan_copy(layout(F4), layout(U1.T), "relay")).splitlines() == [
        "payload: (6, 6) uint8 in order (0, 1), 36 bytes",
        "launch: src -> src scratch",
        "fetch: src scratch -> staging",
        "send: staging -> dst scratch",
        "launch: dst scratch -> dst, with the cast",
    ]
