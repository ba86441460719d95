#include "copy/copy.h"

#include <atomic>
#include <cstring>
#include <new>

#include "copy/mover.h"
#include "copy/pieces.h"
#include "copy/plan.h"
#include "copy/run_boxes.h"
#include "copy/run_matrix.h"
#include "memory/host_pool.h"
#include "platform/system.h"
#include "platform/thread_pool.h"

namespace restride {

int usable_threads(const Settings& settings) {
  return settings.follows_affinity ? std::min(settings.threads, os::available_cpus())
                                   : settings.threads;
}

Copy::Copy(const SmallVector<Axis>& axes, ElementType from, ElementType to, CastOptions options,
           const Settings& settings)
    : settings_(settings),
      cast_(from, to, options, *settings.kernels->casts),
      layout_(simplify(axes, from.size, to.size, !cast_.empty(), options.factor_size)),
      units_(layout_.units()) {}

Copy::Route Copy::route() const {
  const Tuning& tuning = settings_.tuning;
  if (layout_.is_dense() && !layout_.factor_size && traffic() <= tuning.cached_copy)
    return Route::Dense;
  const bool is_streamed = units_ * layout_.unit.dst >= tuning.streamed_copy;
  return traffic() <= tuning.small_copy && !is_streamed ? Route::Pieces : Route::Planned;
}

int Copy::threads() const {
  const Size share = std::max<Size>(1, settings_.tuning.thread_share);
  if (traffic() < 2 * share) return 1;
  const Size shares = traffic() / share;
  return static_cast<int>(std::min<Size>(shares, usable_threads(settings_)));
}

void Copy::run(char* dst, const char* src, const char* scale, const char* shift) const {
  dst += layout_.origin.dst;
  src += layout_.origin.src;
  Route chosen = route();
  if (dst == src && is_in_place(layout_, dst - layout_.origin.dst, src - layout_.origin.src)) {
    if (cast_.empty()) return;
    chosen = Route::Pieces;  // what has just been read needs no fetching, and is best not streamed
  }
  if (cast_.empty() && chosen == Route::Dense) return void(std::memcpy(dst, src, units_));
  if (cast_.empty() && chosen == Route::Pieces && traffic() <= 2 * settings_.tuning.piece) {
    SmallVector<Loop> loops;
    for (const Axis& axis : layout_.axes) loops.push_back({axis.extent, axis.src, axis.dst});
    Mover mover;
    mover.choose(loops, layout_.unit.src, *settings_.kernels);
    return mover.run(dst, src);
  }
  const DefaultFloatMode mode;
  if (chosen == Route::Dense) return cast_.run(dst, src, units_);
  const Task task{cast_,
                  *settings_.kernels,
                  settings_.tuning,
                  dst,
                  src,
                  scale + layout_.origin.scale,
                  shift + layout_.origin.shift,
                  layout_.factor_size};
  if (chosen == Route::Pieces) return run_plan(task, PiecePlan(layout_, task.tuning));
  std::visit([&](const auto& plan) { run_plan(task, plan); },
             *plan_for(layout_, dst, src, task.kernels, task.tuning));
}

template <class AnyPlan>
void Copy::run_plan(const Task& task, const AnyPlan& plan) const {
  const int threads = static_cast<int>(std::min<Size>(this->threads(), plan.tiles));
  const Size share = scratch_bytes(task, plan);
  const host_pool::Block scratch(share ? static_cast<char*>(host_pool::allocate(share * threads))
                                       : nullptr);
  if (share && !scratch) throw std::bad_alloc();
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
  if (route() == Route::Dense) return "dense";
  if (route() == Route::Pieces)
    return restride::describe(PiecePlan(layout_, settings_.tuning), *settings_.kernels);
  return std::visit(
      [&](const auto& plan) {
        if constexpr (std::is_same_v<decltype(plan), const PiecePlan&>) {
          return restride::describe(plan, *settings_.kernels);
        } else {
          return restride::describe(plan);
        }
      },
      *plan_for(layout_, nullptr, nullptr, *settings_.kernels, settings_.tuning));
}

}  // namespace restride
