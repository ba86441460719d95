#include "copy/plan.h"

#include <atomic>
#include <vector>

#include "copy/cost.h"

namespace restride {
namespace {

constexpr double kCheapTranspose = 20;  // cycles for a line

constexpr double kQuickPieces = 0.25;  // cycles for a byte
constexpr double kUnfetched = 0.15;    // more for each byte, where pieces have to wait for memory

// How a piece lies in one side's memory.
struct Reach {
  bool is_followed;  // by hardware prefetchers: its runs are few, or long
  bool is_crowded;   // in the cache
};

Reach reach_of(const PiecePlan& plan, Size Axis::* stride, Size size) {
  TileAxes axes;
  for (int i = 0; i < plan.axes.size(); ++i) {
    axes.push_back({plan.axes[i].extent, plan.block[i], plan.axes[i].*stride, 0, 0, 0, 0, 0, 0});
  }
  const Footprint side = footprint_of(axes, order_by(axes, &TileAxis::src), &TileAxis::src, size);
  return {side.runs <= 16 || side.run_bytes >= kLongRun,
          !side.rows.empty() && crowds_cache(axes[side.rows[0]].block, axes[side.rows[0]].src)};
}

// All that the planners see. They are pure, so an equal request has an equal plan.
struct Request {
  const Layout& layout;
  Size dst_offset, src_offset;  // within a line
  const Kernels& kernels;
  const Tuning& tuning;

  std::vector<Size> key() const {
    const Unit& unit = layout.unit;
    std::vector<Size> key;
    key.reserve(10 + std::size(kTuningFields) + 5 * layout.axes.size());
    key = {dst_offset,     src_offset,         reinterpret_cast<Size>(&kernels),
           layout.is_cast, layout.factor_size, unit.src,
           unit.dst,       unit.elements,      unit.scale,
           unit.shift};
    for (const Axis& axis : layout.axes)
      key.insert(key.end(), {axis.extent, axis.src, axis.dst, axis.scale, axis.shift});
    for (const TuningField& field : kTuningFields) key.push_back(tuning.*field.value);
    return key;
  }

  Plan plan() const {
    if (written() >= tuning.streamed_copy) {
      if (const auto bands = plan_bands(layout, dst_offset, tuning)) return *bands;
    }
    if (tuning.small_copy == 0) return tiles().first;
    const PiecePlan pieces = cheapest_pieces(layout, kernels, tuning);
    const PieceCost cost = cost_of(pieces, layout, kernels);
    const Reach src = reach_of(pieces, &Axis::src, pieces.sizes[kSource]);
    const Reach dst = reach_of(pieces, &Axis::dst, pieces.sizes[kDestination]);
    if (cost.transposes && (src.is_crowded || dst.is_crowded)) return tiles().first;

    // Pieces are not staged or streamed. Hardware makes up for the one where it can follow
    // them, and a quick kernel for the other.
    const bool is_followed = src.is_followed && dst.is_followed;
    const bool is_near = !layout.is_cast && is_cached();
    const bool narrows_to_bytes = pieces.sizes[kDestination] == 1 && pieces.sizes[kSource] > 1;
    const bool needs_no_streaming = cost.regroups && (!layout.is_cast || narrows_to_bytes);
    const bool suits = is_near || (is_followed && (is_cached() || needs_no_streaming));
    if (suits && cost.cycles <= kQuickPieces * layout.unit.src) return pieces;
    auto [other, cycles] = tiles();
    if (cost.cycles + (suits ? 0 : kUnfetched * (layout.unit.src + layout.unit.dst)) < cycles)
      return pieces;
    return std::move(other);
  }

 private:
  Size written() const { return layout.units() * layout.unit.dst; }

  // Whether both sides stay in the shared cache. Only bands stream quickly enough to gain there.
  bool is_cached() const {
    const Size traffic = written() + layout.units() * layout.unit.src;
    return written() < 2 * tuning.streamed_copy && traffic < 3 * tuning.streamed_copy;
  }

  // A plan of matrices or of boxes, and its cycles for each unit.
  std::pair<Plan, double> tiles() const {
    Tuning sizes = tuning;
    if (is_cached()) sizes.streamed_copy *= 2;
    const auto matrix = plan_matrix(layout, dst_offset, src_offset, sizes);
    // Boxes take longer to plan, and cannot beat whole squares by much.
    if (matrix && matrix->cycles * kLine <= kCheapTranspose * layout.unit.src &&
        std::min(matrix->width(), matrix->height()) >= matrix->side)
      return {*matrix, matrix->cycles};
    const BoxPlan boxes = plan_boxes(layout, dst_offset, kernels, sizes);
    if (matrix && matrix->cycles < boxes.cycles) return {*matrix, matrix->cycles};
    return {boxes, boxes.cycles};
  }
};

// A caller that finds the cache busy does without it. So a child that was forked in the midst of a
// change never sees that change, and cannot hang.
class PlanCache {
 public:
  std::shared_ptr<const Plan> find(const std::vector<Size>& key) {
    std::shared_ptr<const Plan> found;
    if (is_busy_.exchange(true, std::memory_order_acquire)) return found;
    Entry* const entry = std::find_if(entries_, entries_ + kEntries,
                                      [&](const Entry& held) { return held.key == key; });
    if (entry != entries_ + kEntries) {
      found = entry->plan;
      std::rotate(entries_, entry, entry + 1);
    }
    is_busy_.store(false, std::memory_order_release);
    return found;
  }

  void add(std::vector<Size> key, std::shared_ptr<const Plan> plan) {
    if (is_busy_.exchange(true, std::memory_order_acquire)) return;
    std::rotate(entries_, entries_ + kEntries - 1, entries_ + kEntries);
    entries_[0].key.swap(key);
    entries_[0].plan.swap(plan);
    is_busy_.store(false, std::memory_order_release);
  }

 private:
  static constexpr int kEntries = 64;
  struct Entry {
    std::vector<Size> key;
    std::shared_ptr<const Plan> plan;
  };
  std::atomic<bool> is_busy_{false};
  Entry entries_[kEntries];  // the last used first
};

PlanCache* const cache = new PlanCache;  // never destroyed: threads may copy during exit

Size offset_in_line(const char* address, const Tuning& tuning) {
  return reinterpret_cast<std::uintptr_t>(address) & (tuning.line - 1);
}

}  // namespace

std::shared_ptr<const Plan> plan_for(const Layout& layout, const char* dst, const char* src,
                                     const Kernels& kernels, const Tuning& tuning) {
  const Request request{layout, offset_in_line(dst, tuning), offset_in_line(src, tuning), kernels,
                        tuning};
  std::vector<Size> key = request.key();
  if (auto known = cache->find(key)) return known;
  auto plan = std::make_shared<const Plan>(request.plan());
  cache->add(std::move(key), plan);
  return plan;
}

}  // namespace restride
