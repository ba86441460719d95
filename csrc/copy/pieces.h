// A copy cut into pieces that fit in a buffer on the stack. That needs no allocation, and so little
// thought that a small copy can afford it on every call.
//
// A piece is cast in runs. An operand that does not lie in such runs goes by way of the buffer.
#pragma once

#include <string>

#include "copy/layout.h"
#include "copy/task.h"

namespace restride {

enum OperandIndex { kSource, kDestination, kScale, kShift, kOperands };

struct PiecePlan {
  // The layout's first unit stays the first.
  PiecePlan(const Layout& layout, const Tuning& tuning);

  SmallVector<Axis> axes;   // in the order of the buffer, fastest first
  SmallVector<Size> block;  // how much of each axis a piece covers; the last may cover less
  Size tiles;               // how many pieces there are
  Size sizes[kOperands];    // of an element, or of a unit without a cast; 0 for no such operand
  bool is_cast;
  bool is_buffered[kOperands];
  int run_axes;
  Size lead;  // how far ahead casts prefetch the source

  // The last piece takes from the one before it, so that it is no sliver.
  Size start(int axis, Size piece) const {
    const Size extent = axes[axis].extent, even = piece * block[axis];
    return even >= extent ? extent : std::min(even, extent - std::min(kCastBlock, block[axis] / 2));
  }

  // Chooses all but `axes` and `sizes` again. Without a cast, the buffer is there only if asked
  // for.
  void cut(bool takes_two_moves, const Tuning& tuning);

 private:
  void order_axes(const Layout& layout);
  Size choose_buffers();
  void halve();
};

struct PieceCost {
  double cycles;    // an estimate, for each unit of the layout, leaving out the cast itself
  bool transposes;  // or gathers, so that it comes back to each line
  bool regroups;    // its only move splits or merges long rows of channels
};
PieceCost cost_of(const PiecePlan& plan, const Layout& layout, const Kernels& kernels);

// Where short axes leave no quick move, two may do it, by way of a buffer in a third order.
PiecePlan cheapest_pieces(const Layout& layout, const Kernels& kernels, const Tuning& tuning);

inline Size scratch_bytes(const Task&, const PiecePlan&) { return 0; }

// Copies `count` pieces from `first` on.
void run_tiles(const Task& task, const PiecePlan& plan, Size first, Size count, char*) noexcept;

std::string describe(const PiecePlan& plan, const Kernels& kernels);

}  // namespace restride
