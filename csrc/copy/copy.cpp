#include "copy/copy.h"

#include <atomic>
#include <cstring>
#include <new>

#include "copy/run_boxes.h"
#include "copy/run_matrix.h"
#include "memory/host_pool.h"
#include "platform/processor.h"
#include "platform/thread_pool.h"

namespace restride {
namespace {

constexpr Size kSmallBuffer = 8192;
constexpr double kCheapTranspose = 20;  // cycles for a line

// Calls visit(offset) for each index of the axes from `slowest` down to 1.
template <class Visit>
void for_each_row(const SmallVector<Axis>& axes, int slowest, Size Axis::* stride, Size offset,
                  Visit& visit) {
  if (slowest == 0) return visit(offset);
  for (Size i = 0; i < axes[slowest].extent; ++i, offset += axes[slowest].*stride) {
    slowest == 1 ? visit(offset) : for_each_row(axes, slowest - 1, stride, offset, visit);
  }
}

bool is_packed_destination(const Layout& layout) {
  Size bytes = layout.unit.dst;
  for (const Axis& axis : layout.axes) {
    if (axis.dst != bytes) return false;
    bytes *= axis.extent;
  }
  return true;
}

}  // namespace

int usable_threads(const Settings& settings) {
  return settings.follows_affinity ? std::min(settings.threads, available_cpus())
                                   : settings.threads;
}

Copy::Copy(const SmallVector<Axis>& axes, ElementType from, ElementType to, CastOptions options,
           const Settings& settings)
    : settings_(settings),
      cast_(from, to, options, *settings.kernels->casts),
      layout_(simplify(axes, from.size, to.size, !cast_.empty(), options.factor_size)),
      units_(layout_.units()),
      factor_size_(options.factor_size) {}

Copy::Route Copy::route() const {
  const Tuning& tuning = settings_.tuning;
  if (layout_.is_scaled) return Route::Tiled;
  if (layout_.is_dense() && traffic() <= tuning.cached_copy) return Route::Dense;
  return traffic() <= std::min(tuning.small_copy, kSmallBuffer) ? Route::Small : Route::Tiled;
}

int Copy::threads() const {
  const Size shares = traffic() / std::max<Size>(1, settings_.tuning.thread_share);
  return shares <= 1 ? 1 : static_cast<int>(std::min<Size>(shares, usable_threads(settings_)));
}

template <class Use>
auto Copy::with_plan(const char* dst, const char* src, Use use) const {
  const auto dst_address = reinterpret_cast<std::uintptr_t>(dst);
  const Tuning& tuning = settings_.tuning;
  const auto matrix =
      plan_matrix(layout_, dst_address, reinterpret_cast<std::uintptr_t>(src), tuning);
  // Boxes take longer to plan, and cannot beat whole squares by much.
  if (matrix && matrix->cycles * kLine <= kCheapTranspose * layout_.unit.src &&
      std::min(matrix->width(), matrix->height()) >= matrix->side)
    return use(*matrix);
  const BoxPlan boxes = plan_boxes(layout_, dst_address % kLine, *settings_.kernels, tuning);
  return matrix && matrix->cycles < boxes.cycles ? use(*matrix) : use(boxes);
}

void Copy::run(char* dst, const char* src, const char* scale, const char* shift) const {
  const DefaultFloatMode mode;
  dst += layout_.origin.dst;
  src += layout_.origin.src;
  if (dst == src && cast_.empty()) return;
  switch (dst == src ? Route::Tiled : route()) {
    case Route::Dense:
      return cast_.empty() ? void(std::memcpy(dst, src, units_)) : cast_.run(dst, src, units_);
    case Route::Small:
      return run_small(dst, src);
    case Route::Tiled:
      const Task task{cast_,
                      *settings_.kernels,
                      settings_.tuning,
                      dst,
                      src,
                      scale + layout_.origin.scale,
                      shift + layout_.origin.shift,
                      factor_size_};
      return with_plan(dst, src, [&](const auto& plan) { run_plan(task, plan); });
  }
}

// Packs, casts and unpacks the whole array, leaving out the steps that it does not need.
void Copy::run_small(char* dst, const char* src) const {
  const Kernels& kernels = *settings_.kernels;
  const SmallVector<Axis>& axes = layout_.axes;
  const Unit& unit = layout_.unit;
  const Axis& row = axes[0];
  alignas(kLine) char packed[kSmallBuffer], converted[kSmallBuffer];
  const bool is_packed = is_packed_destination(layout_);
  char* result = is_packed ? dst : converted;

  char* out = cast_.empty() ? result : packed;
  auto pack = [&](Size offset) {
    kernels.load(out, src + offset, row.src, row.extent, unit.src);
    out += row.extent * unit.src;
  };
  for_each_row(axes, axes.size() - 1, &Axis::src, 0, pack);
  if (!cast_.empty()) cast_.run(result, packed, units_ * unit.elements);
  if (is_packed) return;
  auto unpack = [&](Size offset) {
    kernels.store({dst + offset, row.dst, unit.dst, row.extent}, result, {});
    result += row.extent * unit.dst;
  };
  for_each_row(axes, axes.size() - 1, &Axis::dst, 0, unpack);
}

template <class AnyPlan>
void Copy::run_plan(const Task& task, const AnyPlan& plan) const {
  const int threads = static_cast<int>(std::min<Size>(this->threads(), plan.tiles));
  const Size share = scratch_bytes(task, plan);
  const host_pool::Block scratch(static_cast<char*>(host_pool::allocate(share * threads)));
  if (!scratch) throw std::bad_alloc();
  if (threads == 1) return run_tiles(task, plan, 0, plan.tiles, scratch.get());

  // Ranges shrink as the work runs out, so that a thread which is late or slow holds nobody up.
  const Size fewest = std::max<Size>(1, plan.tiles / (16 * threads));
  std::atomic<Size> next{0};
  run_with_helpers(threads, [&](int thread) {
    const DefaultFloatMode mode;
    for (Size first = next; first < plan.tiles;) {
      const Size left = plan.tiles - first;
      const Size count = std::min(left, std::max(fewest, left / (2 * threads)));
      if (!next.compare_exchange_weak(first, first + count)) continue;
      run_tiles(task, plan, first, count, scratch.get() + thread * share);
      first = next;
    }
  });
}

std::string Copy::describe() const {
  if (route() != Route::Tiled) return route() == Route::Dense ? "dense" : "small";
  return with_plan(nullptr, nullptr, [](const auto& plan) { return restride::describe(plan); });
}

}  // namespace restride
