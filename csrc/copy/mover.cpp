#include "copy/mover.h"

#include <cstdlib>

namespace restride {
namespace {

constexpr Size kLane = 16;  // bytes

// For the small numbers here, this is quicker than a division of 64 bits.
Size quotient(Size a, Size b) { return std::uint32_t(a) / std::uint32_t(b); }

}  // namespace

void Mover::choose(const SmallVector<Loop>& loops, Size unit, const Kernels& kernels) {
  origin_ = {};
  block_.unit = unit;
  outer_ = loops;
  outer_.sort_by([](const Loop& loop) { return loop.dst; });
  int kept = 0;
  for (const Loop& loop : outer_) {
    const Loop inner = kept ? outer_[kept - 1] : Loop{block_.unit, 1, 1};
    if (loop.src == inner.count * inner.src && loop.dst == inner.count * inner.dst) {
      (kept ? outer_[kept - 1].count : block_.unit) *= loop.count;
    } else if (loop.count > 1) {
      outer_[kept++] = loop;
    }
  }
  outer_.truncate(kept);
  const bool writes_densely = !outer_.empty() && outer_[0].dst == block_.unit;
  if (writes_densely && block_.unit < kLane &&
      (choose_transpose(kernels) || choose_shuffle(kernels))) {
    block_.loops[2] = take(0);
  } else {
    choose_plain_moves(kernels);
  }
}

// A loop of one step if there is no such loop.
Loop Mover::take(int index) {
  if (index >= outer_.size()) return {1, 0, 0};
  const Loop loop = outer_[index];
  outer_.erase(index);
  return loop;
}

bool Mover::choose_transpose(const Kernels& kernels) {
  const Size unit = block_.unit;
  int index = 1;
  while (index < outer_.size() && std::abs(outer_[index].src) != unit) ++index;
  if (index == outer_.size() || unit > kWidestChannel) return false;
  const Loop rows = outer_[0];
  Loop columns = outer_[index];
  const Size back = columns.src < 0 ? columns.count - 1 : 0;
  if (back) columns = {columns.count, unit, -columns.dst};

  const auto has_channels = [&](const Loop& channels, const Loop& pixels, Size pitch) {
    return channels.count <= kMostChannels && pitch == channels.count * unit &&
           pixels.count * unit >= kLane && kernels.split[unit][channels.count];
  };
  block_.loops[0] = rows, block_.loops[1] = columns;
  kind_ = Kind::Channels;
  if (has_channels(rows, columns, columns.dst)) {
    kernel_ = kernels.merge[unit][rows.count];
  } else if (has_channels(columns, rows, rows.src)) {
    kernel_ = kernels.split[unit][columns.count];
    std::swap(block_.loops[0], block_.loops[1]);
  } else {
    const Size least_side = unit == 1 ? 8 : unit == 8 ? 2 : 4;
    kernel_ = kernels.transpose_block[unit];
    if (!kernel_ || std::min(rows.count, columns.count) < least_side) return false;
    kind_ = Kind::Transpose;
  }
  origin_.src = -back * unit, origin_.dst = -back * columns.dst;
  outer_.erase(index);
  outer_.pop_front();
  return true;
}

// For cells that are dense in the destination, and of which a few lie within 16 bytes of the
// source.
bool Mover::choose_shuffle(const Kernels& kernels) {
  const Size unit = block_.unit;
  const bool has_cell = outer_.size() > 1 && outer_[0].count * unit <= kLane &&
                        outer_[1].dst == outer_[0].count * unit;
  const Loop cell = has_cell ? outer_[0] : Loop{1, 0, 0}, cells = outer_[has_cell];
  const Size span = (cell.count - 1) * std::abs(cell.src) + unit, step = std::abs(cells.src);
  if (!kernels.shuffle_block || span > kLane || step > kLine ||
      cells.count * cells.dst < 3 * kLane) {
    return false;
  }
  Window& window = block_.window;
  window.cells = quotient(kLane, cells.dst);
  if (step) window.cells = std::min(window.cells, quotient(kLane - span, step) + 1);
  if (window.cells * cell.count < 2) return false;

  // Neither a load nor a store may pass the last cell.
  const Size reach =
      std::max(quotient(kLane - 1, cells.dst), step ? quotient(kLane - span + step - 1, step) : 0);
  window.count = cells.count > reach ? (cells.count - reach - 1) / window.cells + 1 : 0;
  const Size lowest = std::min<Size>(0, (cell.count - 1) * cell.src);
  window.start = cells.src >= 0 ? lowest : lowest + span - kLane;
  std::uint8_t* pick = std::fill_n(window.pick, kLane, 0) - kLane;
  for (Size i = 0; i < cell.count; ++i) {
    for (Size byte = 0; byte < unit; ++byte) *pick++ = i * cell.src + byte - window.start;
  }
  for (; pick < window.pick + window.cells * cells.dst; ++pick)
    *pick = pick[-cells.dst] + cells.src;

  kernel_ = kernels.shuffle_block;
  kind_ = Kind::Windows;
  block_.loops[1] = take(has_cell);
  block_.loops[0] = has_cell ? take(0) : cell;
  return true;
}

void Mover::choose_plain_moves(const Kernels& kernels) {
  kernel_ = kernels.move_block;
  kind_ = Kind::Plain;
  Loop* const loops = block_.loops;
  for (int i = 0; i < 3; ++i) loops[i] = take(0);
  if (block_.unit < kLane && loops[0].count < 4 && loops[1].count > loops[0].count)
    std::swap(loops[0], loops[1]);
}

const char* Mover::method() const {
  if (kind_ == Kind::Plain) return block_.unit > kWidestUnit ? "rows" : "gather";
  return kind_ == Kind::Transpose ? "transpose" : "shuffle";
}

double Mover::cycles_per_byte() const {
  constexpr double kCall = 30, kLoop = 6;
  const Size unit = block_.unit, inner = block_.loops[0].count, middle = block_.loops[1].count;
  double plane = kLoop;  // cycles for the first two loops
  if (kind_ == Kind::Plain) {
    const bool is_one_move = unit <= kLane && (unit & (unit - 1)) == 0;
    plane += middle * (kLoop / 2 + inner * (is_one_move ? 1.2 : 2.5 + unit / 24.0));
  } else if (kind_ == Kind::Transpose) {
    const bool has_halves = unit <= 2 && std::min(inner, middle) * unit < kLane;
    const Size side = transposed_side(unit) / (has_halves ? 2 : 1);
    plane += round_up(inner, side) * round_up(middle, side) * unit * (has_halves ? 0.2 : 0.11) +
             middle / side * kLoop / 2;
  } else if (kind_ == Kind::Channels) {
    plane += 0.07 * inner * round_up(middle * unit, 2 * kLane);
  } else {
    const Window& window = block_.window;
    plane += 1.5 * (window.count + (middle - window.count * window.cells) * inner * unit);
  }
  return (plane + kCall / block_.loops[2].count) / (inner * middle * unit);
}

void Mover::run(char* dst, const char* src, int depth) const {
  if (depth == 0) return kernel_(dst, src, block_);
  const Loop loop = outer_[depth - 1];
  for (Size i = 0; i < loop.count; ++i, dst += loop.dst, src += loop.src) {
    depth == 1 ? kernel_(dst, src, block_) : run(dst, src, depth - 1);
  }
}

}  // namespace restride
