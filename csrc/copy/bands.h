// A large move whose runs all start at the same place in a line of the destination. A band of a few
// rows is read from left to right, as few streams as hardware follows, and each of its columns is
// streamed as whole lines. Nothing passes through a buffer.
#pragma once

#include <optional>
#include <string>

#include "copy/layout.h"
#include "copy/task.h"

namespace restride {

struct BandPlan {
  Size unit;                        // bytes; a longer run is cut into rows of 16
  SmallVector<Axis> rows, columns;  // the axes of a destination run, and of a source run
  SmallVector<Axis> tile_axes;      // the first two count a matrix's tiles
  Size height, width, tiles;
  Size head;  // rows before the first whole line
  Size band;  // rows
  Size tile_rows, tile_columns;
  // Of every `period` columns, all but the last `successor` are continued in the destination by the
  // column that many later. So the two share a line.
  Size period, successor;
};

// Nothing if the layout does not suit. `dst` is the address of its first unit.
std::optional<BandPlan> plan_bands(const Layout& layout, std::uintptr_t dst, const Tuning& tuning);

inline Size scratch_bytes(const Task&, const BandPlan&) { return 0; }

// Copies `count` tiles from `first` on.
void run_tiles(const Task& task, const BandPlan& plan, Size first, Size count, char*) noexcept;

std::string describe(const BandPlan& plan);

}  // namespace restride
