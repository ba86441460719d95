// Chooses a tile: a box of the array that reads and writes memory in long runs.
#pragma once

#include "copy/layout.h"
#include "copy/tuning.h"

namespace restride {

struct TileAxis {
  Size extent;
  Size block;  // how much of the extent a tile covers; the last tile may cover less
  Size src, dst, scale, shift;  // strides in bytes
  Size read;  // the stride that kernels see: `src`, or its place in the staging buffer
  Size slot;  // the stride among the lines that streaming holds back

  Size shortfall;  // the first tile is this much shorter, so that the others start on a line

  bool is_whole() const { return block == extent; }
  Size tiles() const { return is_whole() ? 1 : (extent + shortfall + block - 1) / block; }
};

using TileAxes = SmallVector<TileAxis>;
using AxisList = SmallVector<int>;  // indices into TileAxes, fastest first
using Stride = Size TileAxis::*;

// The memory that a tile touches on one side: equal runs, which may contain small gaps.
struct Footprint {
  AxisList span;  // within a run
  AxisList rows;  // from run to run
  Stride stride;
  Size unit;
  Size run_bytes;   // in a full tile
  Size runs;        // in a full tile
  int growth_axis;  // more of this axis would lengthen the runs; -1 if none would

  Size lines() const { return runs * ((run_bytes + kLine - 1) / kLine); }
};

// Runs follow `order` for as long as memory is nearly contiguous.
Footprint footprint_of(const TileAxes& axes, const AxisList& order, Stride stride, Size unit);

// Whether that much can be prefetched whole into the first-level cache.
inline bool is_small(const Footprint& side, const Tuning& tuning) {
  return side.lines() * kLine <= 2 * tuning.smallest_tile;
}

// All axes, by the size of their stride. Broadcast axes come last.
AxisList order_by(const TileAxes& axes, Stride stride);

Size units_in(const TileAxes& axes, const AxisList& list);

TileAxes choose_tile(const Layout& layout, Size dst_run, const Tuning& tuning);

}  // namespace restride
