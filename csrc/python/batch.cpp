#include "python/batch.h"

#include <atomic>
#include <cstring>
#include <limits>
#include <optional>

#include "platform/thread_pool.h"

namespace restride::python {
namespace {

constexpr Size kAny = std::numeric_limits<Size>::max();

// The same source may be repeated any number of times.
void add_without_overflow(Size& sum, Size more) {
  if (__builtin_add_overflow(sum, more, &sum)) sum = kAny;
}

}  // namespace

bool Batch::add(const SmallVector<Axis>& axes, ElementType from, ElementType to,
                CastOptions options, char* dst, const char* src, const char* scale,
                const char* shift) {
  const auto is_alike = [&](const Shared& last) {
    return last.ndim == axes.size() && is_same(last.from, from) && is_same(last.to, to) &&
           last.options.saturate == options.saturate &&
           last.options.round_to_nearest == options.round_to_nearest &&
           last.options.factor_size == options.factor_size &&
           (axes.empty() ||
            !std::memcmp(&axes_[last.first_axis], axes.begin(), axes.size() * sizeof(Axis)));
  };
  const bool is_new = shared_.empty() || !is_alike(shared_.back());
  if (is_new) {
    Size count = 1;
    for (const Axis& axis : axes) count *= axis.extent;
    shared_.push_back({from, to, options, axes_.size(), axes.size(), count});
    axes_.insert(axes_.end(), axes.begin(), axes.end());
  }
  if (options.factor_size) {
    factors_.resize(parts_.size());
    factors_.emplace_back(scale, shift);
  }
  parts_.push_back({dst, src, shared_.size() - 1});
  add_without_overflow(written_, shared_.back().count * to.size);
  add_without_overflow(traffic_, shared_.back().traffic());
  return is_new;
}

void Batch::describe_dst(size_t part, Operand& dst) const {
  const Shared& shared = shared_[parts_[part].shared];
  dst.type = shared.to;
  dst.ndim = shared.ndim;
  for (int i = 0; i < shared.ndim; ++i) {
    dst.shape[i] = axes_[shared.first_axis + i].extent;
    dst.strides[i] = axes_[shared.first_axis + i].dst;
  }
}

Size Batch::dst_bytes(size_t part) const {
  const Shared& shared = shared_[parts_[part].shared];
  return shared.count * shared.to.size;
}

void Batch::run_range(size_t first, size_t last, Size least, Size most,
                      const Settings& chosen) const {
  std::optional<Copy> copy;
  const Shared* planned = nullptr;
  for (size_t i = first; i < last; ++i) {
    const Part& part = parts_[i];
    const Shared& shared = shared_[part.shared];
    if (shared.traffic() < least || shared.traffic() >= most) continue;
    if (&shared != planned) {
      SmallVector<Axis> axes;
      for (int k = 0; k < shared.ndim; ++k) axes.push_back(axes_[shared.first_axis + k]);
      copy.emplace(axes, shared.from, shared.to, shared.options, chosen);
      planned = &shared;
    }
    fault_in(part.dst, shared.count * shared.to.size, chosen);
    shared.options.factor_size
        ? copy->run(part.dst, part.src, factors_[i].first, factors_[i].second)
        : copy->run(part.dst, part.src);
  }
}

void Batch::run(char* filled) const {
  Settings whole = settings;
  Tuning& tuning = whole.tuning;
  const auto lower = [](Size& limit) { limit = std::min(limit, kLongCopy); };
  if (traffic_ > tuning.unfetched_copy) lower(tuning.unfetched_copy);
  if (written_ >= tuning.streamed_copy) lower(tuning.cached_copy), lower(tuning.streamed_copy);
  const Size shares = traffic_ / std::max<Size>(1, tuning.thread_share);
  const int threads = shares > 1 ? int(std::min<Size>(shares, usable_threads(whole))) : 1;
  run_without_gil_if_long(traffic_, [&] {
    if (filled) fault_in(filled, written_, whole);
    if (threads == 1) return run_range(0, size(), 1, kAny, whole);
    // A thread takes whole parts, but for those that would keep the other threads waiting.
    const Size large = std::max({traffic_ / (8 * threads), 2 * tuning.thread_share, Size{1}});
    run_range(0, size(), large, kAny, whole);
    whole.threads = 1;
    const size_t step = std::max<size_t>(1, size() / (256 * threads));
    std::atomic<size_t> next{0};
    std::atomic<bool> is_out_of_memory{false};
    run_with_helpers(threads, [&](int) {
      try {
        for (size_t i; (i = next.fetch_add(step)) < size();) {
          run_range(i, std::min(i + step, size()), 1, large, whole);
        }
      } catch (const std::bad_alloc&) {
        is_out_of_memory = true;
      }
    });
    if (is_out_of_memory) throw std::bad_alloc();
  });
}

}  // namespace restride::python
