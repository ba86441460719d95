#include "copy/plan.h"

#include <atomic>
#include <vector>

namespace restride {
namespace {

constexpr double kCheapTranspose = 20;  // cycles for a line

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
    key = {dst_offset,     src_offset,       reinterpret_cast<Size>(&kernels),
           layout.is_cast, layout.is_scaled, unit.src,
           unit.dst,       unit.elements,    unit.scale,
           unit.shift};
    for (const Axis& axis : layout.axes)
      key.insert(key.end(), {axis.extent, axis.src, axis.dst, axis.scale, axis.shift});
    for (const TuningField& field : kTuningFields) key.push_back(tuning.*field.value);
    return key;
  }

  Plan plan() const {
    const auto matrix = plan_matrix(layout, dst_offset, src_offset, tuning);
    // Boxes take longer to plan, and cannot beat whole squares by much.
    if (matrix && matrix->cycles * kLine <= kCheapTranspose * layout.unit.src &&
        std::min(matrix->width(), matrix->height()) >= matrix->side)
      return *matrix;
    BoxPlan boxes = plan_boxes(layout, dst_offset, kernels, tuning);
    if (matrix && matrix->cycles < boxes.cycles) return *matrix;
    return boxes;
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

Size offset_in_line(const char* address) {
  return reinterpret_cast<std::uintptr_t>(address) % kLine;
}

}  // namespace

std::shared_ptr<const Plan> plan_for(const Layout& layout, const char* dst, const char* src,
                                     const Kernels& kernels, const Tuning& tuning) {
  const Request request{layout, offset_in_line(dst), offset_in_line(src), kernels, tuning};
  std::vector<Size> key = request.key();
  if (auto known = cache->find(key)) return known;
  auto plan = std::make_shared<const Plan>(request.plan());
  cache->add(std::move(key), plan);
  return plan;
}

}  // namespace restride
