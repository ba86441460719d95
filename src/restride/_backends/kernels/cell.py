"""What one GPU thread loads and stores: the constants of cell.cl, packs.cl and tiles.cl."""

import math
from typing import NamedTuple

WHOLE, SHIFTED, STRIDED = range(3)  # as in cell.cl
WIDEST_ACCESS = 16  # bytes


def shared_pixels(chunk: int, pixel_size: int) -> int:
    """What shifted tiles overlap by: the fewest pixels that make whole chunks."""
    return chunk // math.gcd(chunk, pixel_size)


class Cell(NamedTuple):
    """`rows` by `lanes` pixels. Lanes follow the source; rows exist only in tiles."""

    lanes: int
    rows: int = 1
    channels: int = 1
    src_access: int = WHOLE
    pitch: int = 1  # elements from one pixel to the next in a run of the source
    is_mirrored: bool = False
    is_src_planar: bool = True
    are_channels_reversed: bool = False  # within a pixel of the source
    dst_access: int = WHOLE
    is_dst_planar: bool = False
    do_factors_vary_in_x: bool = False
    do_factors_vary_in_y: bool = False
    x_cells: int = 0  # in a tile, and so 0 in packs

    def src_bytes(self, size: int) -> int:
        planes = self.channels if self.is_src_planar else 1
        return self.rows * planes * self.lanes * self.pitch * size

    def dst_bytes(self, size: int) -> int:
        return self.rows * self.lanes * self.channels * size

    def pixel_size(self, size: int) -> int:
        """In a run of the destination."""
        return size if self.is_dst_planar else self.channels * size

    def src_chunk(self, size: int) -> int:
        return math.gcd(self.lanes * self.pitch * size, WIDEST_ACCESS)

    def dst_chunk(self, size: int) -> int:
        run = self.x_cells * self.rows or self.lanes
        return math.gcd(run * self.pixel_size(size), WIDEST_ACCESS)

    def overlap(self, size: int) -> int:
        """The pixels that a tile shares with the one before, or the cells that a group does."""
        if self.dst_access != SHIFTED:
            return 0
        return shared_pixels(self.dst_chunk(size), self.pixel_size(size)) if self.x_cells else 1

    def turns(self, dst_size: int, src_size: int) -> int:
        """Cells for each thread of packs: enough loads in flight, in few registers."""
        most = min(32 // self.src_bytes(src_size), 64 // self.dst_bytes(dst_size))
        return max(min(most, 4 if self.dst_access == WHOLE else 2), 1)

    def constants(self, dst_size: int, src_size: int) -> dict[str, int]:
        return {name.upper(): int(value) for name, value in self._asdict().items()} | {
            "SRC_CHUNK": self.src_chunk(src_size),
            "DST_CHUNK": self.dst_chunk(dst_size),
            "PIECE": math.gcd(self.rows * self.pixel_size(dst_size), WIDEST_ACCESS),
            "OVERLAP": self.overlap(dst_size),
            "TURNS": self.turns(dst_size, src_size),
        }
