#include "copy/pieces.h"

#include <cstdlib>
#include <utility>

#include "copy/mover.h"

namespace restride {
namespace {

constexpr Size kBuffer = 16384;               // bytes
constexpr Size kWorthACall = 2 * kCastBlock;  // elements: shorter runs are cast together
constexpr double kCastCall = 40;              // cycles
constexpr Size Axis::* kStrides[] = {&Axis::src, &Axis::dst, &Axis::scale, &Axis::shift};
constexpr Size Offsets::* kOffsets[] = {&Offsets::src, &Offsets::dst, &Offsets::scale,
                                        &Offsets::shift};

// One piece at a time. What depends only on its shape is kept for the next.
class Piece {
 public:
  Piece(const PiecePlan& plan, const Kernels& kernels)
      : plan_(plan), kernels_(kernels), leads_{plan.is_buffered[kSource] ? 0 : plan.lead, 0} {}

  void set_shape(const SmallVector<Size>& extents) {
    axes_ = plan_.axes;
    Size elements = 1;
    for (int i = 0; i < axes_.size(); ++i) {
      elements *= axes_[i].extent = extents[i];
      if (i < plan_.run_axes) run_ = elements;
    }
    if (is_one_move()) return choose_mover(kSource, &Axis::dst, &Axis::src);
    char* unused = memory_;
    for (int operand = 0; operand < kOperands; ++operand) {
      held_[operand] = nullptr;
      if (!plan_.is_buffered[operand]) continue;
      buffers_[operand] = unused;
      if (plan_.is_cast) unused += round_up(elements * plan_.sizes[operand], kLine);
      operand == kDestination ? choose_mover(operand, &Axis::dst, nullptr)
                              : choose_mover(operand, nullptr, kStrides[operand]);
      Size step = plan_.sizes[operand];
      for (Axis& axis : axes_) axis.*kStrides[operand] = std::exchange(step, step * axis.extent);
    }
  }

  void copy(const Task& task, const Offsets& at) {
    if (is_one_move()) return movers_[kSource].run(task.dst + at.dst, task.src + at.src);
    const auto input = [&](int operand, const char* origin) -> const char* {
      const char* const first = origin + at.*kOffsets[operand];
      if (!plan_.is_buffered[operand]) return first;
      if (std::exchange(held_[operand], first) != first)
        movers_[operand].run(buffers_[operand], first);
      return buffers_[operand];
    };
    const bool is_unpacked = plan_.is_buffered[kDestination];
    const Task runs{task.cast,
                    task.kernels,
                    task.tuning,
                    is_unpacked ? buffers_[kDestination] : task.dst + at.dst,
                    input(kSource, task.src),
                    input(kScale, task.scale),
                    input(kShift, task.shift),
                    task.factor_size};
    if (plan_.is_cast) cast(runs, {}, axes_.size());
    if (is_unpacked) movers_[kDestination].run(task.dst + at.dst, runs.dst);
  }

  const char* method() const {
    if (!plan_.is_cast || plan_.is_buffered[kSource]) return movers_[kSource].method();
    return plan_.is_buffered[kDestination] ? movers_[kDestination].method() : "rows";
  }

  // For each element.
  PieceCost cost() const {
    PieceCost cost{plan_.is_cast ? kCastCall / run_ : 0, false, false};
    int moves = 0;
    for (int operand : {kSource, kDestination}) {
      if (!plan_.is_buffered[operand] && !(operand == kSource && is_one_move())) continue;
      const Mover& mover = movers_[operand];
      cost.cycles += mover.cycles_per_byte() * plan_.sizes[operand];
      cost.transposes |= mover.revisits_lines();
      cost.regroups = ++moves == 1 && mover.regroups_long_rows();
    }
    return cost;
  }

 private:
  bool is_one_move() const { return !plan_.is_cast && !plan_.is_buffered[kSource]; }

  // The side with no stride is the buffer.
  void choose_mover(int operand, Size Axis::* to, Size Axis::* from) {
    const Size size = plan_.sizes[operand];
    SmallVector<Loop> loops;
    Size packed = size;
    for (const Axis& axis : axes_) {
      loops.push_back({axis.extent, from ? axis.*from : packed, to ? axis.*to : packed});
      packed *= axis.extent;
    }
    movers_[operand].choose(loops, size, kernels_);
  }

  void cast(const Task& runs, Offsets at, int depth) const {
    const auto cast_run = [&] {
      runs.cast.run(runs.dst + at.dst, runs.src + at.src, run_, leads_,
                    {runs.scale + at.scale, axes_[0].scale},
                    {runs.shift + at.shift, axes_[0].shift});
    };
    if (depth == plan_.run_axes) return cast_run();
    const Axis axis = axes_[depth - 1];
    for (Size i = 0; i < axis.extent; ++i, at.move(axis, 1))
      depth - 1 == plan_.run_axes ? cast_run() : cast(runs, at, depth - 1);
  }

  const PiecePlan& plan_;
  const Kernels& kernels_;
  const Leads leads_;
  SmallVector<Axis> axes_;  // with the buffer's strides for what is buffered
  Size run_;                // elements
  Mover movers_[kOperands];
  char* buffers_[kOperands];
  const char* held_[kOperands];  // where the contents of each buffer came from
  alignas(kLine) char memory_[kBuffer + kOperands * kLine];
};

}  // namespace

PiecePlan::PiecePlan(const Layout& layout, const Tuning& tuning)
    : sizes{layout.unit.src, layout.unit.dst, layout.factor_size, layout.factor_size},
      is_cast(layout.is_cast),
      is_buffered{},
      run_axes(0),
      lead(layout.units() * (layout.unit.src + layout.unit.dst) > tuning.unfetched_copy
               ? tuning.prefetch_lead
               : 0) {
  order_axes(layout);
  cut(false, tuning);
}

void PiecePlan::cut(bool takes_two_moves, const Tuning& tuning) {
  is_buffered[kSource] = is_buffered[kDestination] = takes_two_moves;
  block.truncate(0);
  for (const Axis& axis : axes) block.push_back(axis.extent);
  tiles = 1;
  for (const Size most = std::min(tuning.piece, kBuffer);; halve()) {
    Size elements = 1;
    for (Size extent : block) elements *= extent;
    // With no buffer, pieces only keep a transpose in the cache, and give threads their shares.
    const Size buffered = is_cast ? choose_buffers() : sizes[kSource];
    if (elements == 1 || (buffered ? elements * buffered : elements / 4) <= most) break;
    tiles = 0;
  }
  if (std::exchange(tiles, 1)) return;
  for (int i = 0; i < axes.size(); ++i) tiles *= (axes[i].extent - 1) / block[i] + 1;
}

// Values are rearranged at the narrower of their two sizes, where that can be done.
void PiecePlan::order_axes(const Layout& layout) {
  const Unit& unit = layout.unit;
  if (unit.elements > 1 && is_cast) {
    sizes[kSource] /= unit.elements, sizes[kDestination] /= unit.elements;
    axes.push_back({unit.elements, sizes[kSource], sizes[kDestination], unit.scale, unit.shift});
  }
  for (const Axis& axis : layout.axes) axes.push_back(axis);
  const auto is_source_run = [&](const Axis& axis) { return axis.src == sizes[kSource]; };
  if (sizes[kDestination] < sizes[kSource] && !is_source_run(axes[0]) &&
      std::any_of(axes.begin(), axes.end(), is_source_run)) {
    axes.sort_by([](const Axis& axis) { return std::size_t(std::abs(axis.src)) - 1; });
  }
}

// Returns the bytes that are buffered for each element.
Size PiecePlan::choose_buffers() {
  Size bytes = 0;
  run_axes = axes.size();
  for (int operand = 0; operand < kOperands && sizes[operand]; ++operand) {
    const auto stride = kStrides[operand];
    const Size step = operand >= kScale && axes[0].*stride == 0 ? 0 : sizes[operand];
    int depth = 0;
    Size run = 1;
    for (; depth < axes.size(); run *= block[depth++]) {
      const bool follows_whole_axes = depth == 0 || block[depth - 1] == axes[depth - 1].extent;
      if (axes[depth].*stride != run * step || !(follows_whole_axes || step == 0)) break;
    }
    const Size enough = operand >= kScale ? kCastBlock : kWorthACall;
    is_buffered[operand] = depth < axes.size() && run < enough && run != kCastBlock;
    if (is_buffered[operand]) {
      bytes += sizes[operand];
    } else {
      run_axes = std::min(run_axes, depth);
    }
  }
  return bytes;
}

// Cuts the axis that matters least to the runs of either side.
void PiecePlan::halve() {
  int chosen = 0;
  Size widest = -1;
  for (int i = 0; i < axes.size(); ++i) {
    const Size src = std::abs(axes[i].src) * sizes[kDestination],
               dst = axes[i].dst * sizes[kSource];
    const Size width = block[i] * (src ? std::min(src, dst) : dst) * (i == 0 && is_cast ? 1 : 3);
    if (block[i] > 1 && width >= widest) chosen = i, widest = width;
  }
  Size& length = block[chosen];
  length = length <= 16 ? (length + 1) / 2
                        : round_up((length + 1) / 2, length <= kCastBlock ? 16 : kCastBlock);
}

PieceCost cost_of(const PiecePlan& plan, const Layout& layout, const Kernels& kernels) {
  Piece piece(plan, kernels);
  piece.set_shape(plan.block);
  PieceCost cost = piece.cost();
  if (plan.is_cast) cost.cycles *= layout.unit.elements;
  return cost;
}

PiecePlan cheapest_pieces(const Layout& layout, const Kernels& kernels, const Tuning& tuning) {
  constexpr double kQuick = 0.15, kWorthIt = 0.8;  // cycles for a byte; share of the time
  const PiecePlan plain(layout, tuning);
  PiecePlan best = plain, other = plain;
  double least = kWorthIt * cost_of(plain, layout, kernels).cycles;
  if (least < kQuick * std::min(layout.unit.src, layout.unit.dst)) return best;
  // The buffer has the order of either side, but for one axis that comes first.
  for (const auto stride : {&Axis::src, &Axis::dst}) {
    for (int first = 0; first < plain.axes.size(); ++first) {
      other.axes = plain.axes;
      other.axes.sort_by([&](const Axis& axis) { return std::abs(axis.*stride); });
      std::rotate(other.axes.begin(), &other.axes[first], &other.axes[first] + 1);
      other.cut(true, tuning);
      const double cycles = cost_of(other, layout, kernels).cycles;
      if (cycles < least) best = other, least = cycles;
    }
  }
  return best;
}

void run_tiles(const Task& task, const PiecePlan& plan, Size first, Size count, char*) noexcept {
  Piece piece(plan, task.kernels);
  if (plan.tiles == 1) {
    piece.set_shape(plan.block);
    return piece.copy(task, {});
  }
  SmallVector<Size> index, extents;
  for (int i = 0; i < plan.axes.size(); ++i) {
    const Size pieces = first ? (plan.axes[i].extent - 1) / plan.block[i] + 1 : 1;
    index.push_back(first % pieces);
    first /= pieces;
    extents.push_back(0);
  }
  while (count--) {
    Offsets at{};
    bool is_same_shape = true, carries = true;
    for (int i = 0; i < index.size(); ++i) {
      const Size start = plan.start(i, index[i]), end = plan.start(i, index[i] + 1);
      at.move(plan.axes[i], start);
      is_same_shape &= std::exchange(extents[i], end - start) == end - start;
      if (!carries) continue;
      carries = end == plan.axes[i].extent;
      index[i] = carries ? 0 : index[i] + 1;
    }
    if (!is_same_shape) piece.set_shape(extents);
    piece.copy(task, at);
  }
}

std::string describe(const PiecePlan& plan, const Kernels& kernels) {
  using std::to_string;
  Piece piece(plan, kernels);
  piece.set_shape(plan.block);
  std::string shape;
  for (Size extent : plan.block) shape += (shape.empty() ? "" : "x") + to_string(extent);
  return (plan.tiles == 1 ? "small " : "") + std::string(piece.method()) + " of " +
         to_string(plan.sizes[kSource]) + " B units; " + to_string(plan.tiles) + " pieces of " +
         shape +
         (plan.is_buffered[kSource] && plan.is_buffered[kDestination] ? ", moved twice" : "");
}

}  // namespace restride
