import math

import numpy as np
import pytest

from restride._files.blocks import Side, choose_extents, iter_blocks


def at_most(elements):
    return lambda extents: math.prod(extents) <= elements


@pytest.mark.parametrize("max_elements", [0, 1, 7, 60, 10**6])
def test_blocks_fit_and_cover_the_array_once(max_elements):
    rng = np.random.default_rng(max_elements)
    for _ in range(40):
        shape = tuple(rng.integers(1, 8, rng.integers(0, 5)).tolist())
        src, dst = (Side(tuple(rng.permutation(len(shape)).tolist()), size) for size in (4, 1))
        extents = choose_extents(shape, src, dst, at_most(max_elements))
        assert math.prod(extents) <= max(max_elements, 1)
        visits = np.zeros(shape, int)
        for block in iter_blocks(shape, extents):
            visits[block] += 1
        assert (visits == 1).all()


@pytest.mark.parametrize(
    ("shape", "src_order"),
    [
        ((32768, 32768), (1, 0)),
        ((1_000_003, 5801), (1, 0)),
        ((12, 10**9), (1, 0)),
        ((2048, 2048, 2048), (2, 1, 0)),
        ((3, 40000, 40000), (1, 2, 0)),
        ((2,) * 34, tuple(reversed(range(34)))),
    ],
)
@pytest.mark.parametrize("itemsizes", [(4, 4), (8, 1), (1, 4)])
def test_runs_are_long_in_both_files(shape, src_order, itemsizes):
    src, dst = Side(src_order, itemsizes[0]), Side(tuple(range(len(shape))), itemsizes[1])
    extents = choose_extents(shape, src, dst, at_most(2**25))
    # What a transposition allows at best, on both sides at once.
    ideal = math.sqrt(2**25 * math.prod(itemsizes))
    assert min(side.run(shape, extents)[0] for side in (src, dst)) >= ideal / 2


def test_a_plain_cast_takes_little_memory():
    side = Side((0, 1), 4)
    rows, columns = choose_extents((10**6, 1000), side, side, at_most(2**27))
    assert columns == 1000
    assert 2**22 <= rows * columns * 4 <= 2**24


def test_blocks_hold_whole_chunks_and_the_visits_are_counted_right():
    rng = np.random.default_rng(0)
    for _ in range(300):
        shape = tuple(rng.integers(1, 25, rng.integers(1, 4)).tolist())
        order = tuple(range(len(shape)))
        src, dst = (Side(order, 2, tuple(rng.integers(1, 9, len(shape)).tolist())) for _ in "ab")
        limit = max(int(rng.integers(1, 2000)), math.prod(dst.chunks))
        extents = choose_extents(shape, src, dst, at_most(limit))
        assert math.prod(extents) <= limit
        assert all(e % c == 0 or e == n for e, c, n in zip(extents, dst.chunks, shape, strict=True))
        visits = sum(
            math.prod(
                (p.stop - 1) // c - p.start // c + 1 for p, c in zip(b, src.chunks, strict=True)
            )
            for b in iter_blocks(shape, extents)
        )
        assert visits == src.chunk_visits(shape, extents)
        if np.minimum(np.lcm(src.chunks, dst.chunks), shape).prod() <= limit:
            assert visits == src.chunk_visits(shape, shape)


@pytest.mark.parametrize("passes", [2, 4, 16])
def test_planes_become_columns_in_as_few_passes_as_memory_allows(passes):
    shape, order = (4096,) * 3, (0, 1, 2)
    src, dst = Side(order, 2, (1, 4096, 4096)), Side(order, 2, (4096, 8, 8))
    extents = choose_extents(shape, src, dst, at_most(math.prod(shape) // passes))
    assert src.chunk_visits(shape, extents) <= 1.25 * passes * 4096
