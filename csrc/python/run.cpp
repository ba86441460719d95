#include "python/run.h"

#include <atomic>

#include "memory/host_pool.h"
#include "memory/pages.h"
#include "platform/thread_pool.h"

namespace restride::python {

void fault_in(char* dst, Size bytes, const Settings& chosen) {
  if (bytes < Size(host_pool::kSmallestPooled)) return;
  const Size size = host_pool::claim_untouched(dst), huge = pages::kHuge;
  if (size == 0 || bytes < size - size / 8) return;
  const Size before = reinterpret_cast<std::uintptr_t>(dst) % huge;
  std::atomic<Size> next{-before};
  const auto work = [&](int) {
    for (Size start; (start = next.fetch_add(huge)) < size;) {
      const Size first = std::max<Size>(start, 0);
      pages::populate(dst + first, std::min(start + huge, size) - first);
    }
  };
  const Size shares = (size + huge - 1) / huge;
  const int threads = shares > 1 ? int(std::min<Size>(shares, usable_threads(chosen))) : 1;
  threads > 1 ? run_with_helpers(threads, work) : work(0);
}

void run(const Copy& copy, char* dst, const char* src, const char* scale, const char* shift) {
  if (copy.traffic() < kLongCopy) return copy.run(dst, src, scale, shift);
  const Settings chosen = settings;
  run_without_gil_if_long(copy.traffic(), [&] {
    fault_in(dst, copy.layout().units() * copy.layout().unit.dst, chosen);
    copy.run(dst, src, scale, shift);
  });
}

}  // namespace restride::python
