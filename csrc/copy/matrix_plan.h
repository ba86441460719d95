// A copy seen as a batch of transposed matrices. Planning reads no memory and keeps no state.
//
// The axes that make a source run are the matrix's columns, and those that make a destination run
// are its rows. Each group counts as one index, so a tile can have its best size whatever the
// extents. A tile is transposed in bands of a few columns, which are then cast and stored.
#pragma once

#include <optional>
#include <string>

#include "copy/layout.h"
#include "copy/tuning.h"

namespace restride {

// How the rows or the columns are cut into tiles.
struct Cuts {
  Size extent, size, count;
  Size shift;  // the first tile is this much longer, so that the others start on a line

  Size start(Size tile) const {
    return tile == 0 ? 0 : tile == count ? extent : shift + tile * size;
  }
  Size largest() const { return std::max(start(1), extent - start(count - 1)); }
};

struct MatrixPlan {
  Unit unit;
  SmallVector<Axis> rows, columns;  // the columns' source strides are positive
  Cuts row_cuts, column_cuts;
  // The tiles, fastest first: two of these axes count the cuts.
  SmallVector<Axis> tile_axes;
  int row_axis, column_axis;
  Size tiles;
  double cycles;   // a rough estimate, for each unit
  Offsets origin;  // of the first tile, from the layout's first unit
  Size src_end;    // likewise, past the highest byte

  Size kernel_unit;  // bytes in a unit while it is transposed
  Size side;         // units along a square that is transposed in registers
  Size block;        // units of a row that make one staged line
  Size band;         // columns that are stored together

  bool is_one_run;  // the rows of a tile follow one another in the source
  bool is_merged;   // its columns do so in the destination
  bool is_prefetched;
  // A staged tile is first copied line by line, each block's rows together. There its strides
  // cannot alias in the cache, and kernels may read past its edges.
  bool is_staged;
  bool is_narrowed;  // a narrowing cast comes when it is staged, which leaves less to transpose
  bool is_direct;    // kernels write the destination themselves
  bool is_crowded;   // a block of rows or columns aliases in the cache
  bool is_streamed;
  Size period;  // if not 0: each run of the destination is continued by the one this much later

  bool is_stepped() const { return columns[0].src != unit.src; }
  Size width() const { return column_cuts.extent; }
  Size height() const { return row_cuts.extent; }
};

// Nothing if the copy is no transpose. The addresses are those of the layout's first unit.
std::optional<MatrixPlan> plan_matrix(const Layout& layout, std::uintptr_t dst, std::uintptr_t src,
                                      const Tuning& tuning);

std::string describe(const MatrixPlan& plan);

}  // namespace restride
