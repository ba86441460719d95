#include "copy/tuning.h"

#include <algorithm>

#include "platform/processor.h"
#include "platform/system.h"

namespace restride {

#if defined(__x86_64__)
namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
#else
namespace neon {
extern const Kernels kKernels;
}
#endif

namespace {

constexpr Size KiB = 1024, MiB = 1024 * KiB;

#if defined(__x86_64__)
constexpr bool kStreamsSingleLines = true;
#else
constexpr bool kStreamsSingleLines = false;  // Arm cores stream only what they see to be a sequence
#endif

std::vector<const Kernels*> detect_kernels() {
#if defined(__x86_64__)
  const Processor processor = detect_processor();
  std::vector<const Kernels*> found{&baseline::kKernels};
  if (processor.has_avx2) found.push_back(&avx2::kKernels);
  if (processor.has_avx512) found.push_back(&avx512::kKernels);
  return found;
#else
  return {&neon::kKernels};
#endif
}

}  // namespace

const std::vector<const Kernels*>& supported_kernels() {
  static const auto& kernels = *new std::vector<const Kernels*>(detect_kernels());
  return kernels;
}

const Kernels* find_kernels(std::string_view name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (name == kernels->name) return kernels;
  }
  return nullptr;
}

Tuning detect_tuning() {
  const Processor processor = detect_processor();
  const Size reported = os::second_level_cache_size();
  const Size cache = reported ? std::clamp(reported, 256 * KiB, 2 * MiB) : 1 * MiB;
  Tuning tuning;
  tuning.line = Size(os::cache_line_size()) > kLine ? 2 * kLine : kLine;
  tuning.page = os::page_size();
  tuning.small_copy = 192 * KiB;
  tuning.piece = 16 * KiB;
  tuning.cached_copy = cache;
  tuning.unfetched_copy = 8 * MiB;
  tuning.streamed_copy = 4 * MiB;
  tuning.thread_share = 1 * MiB;
  tuning.smallest_tile = 8 * KiB;
  tuning.largest_tile = cache / 8;
  tuning.src_run = 4 * KiB;
  tuning.dst_run = 1 * KiB;
  tuning.short_dst_run = 256;
  tuning.aliased_dst_run = 512;
  tuning.transpose_share = 33;
  tuning.band = processor.has_slow_streaming_stores || !kStreamsSingleLines ? 0 : tuning.line;
  tuning.strip = 4 * KiB;
  tuning.prefetch_lead = 2 * KiB;
  tuning.streams_long_runs = !processor.has_slow_streaming_stores;
  if (processor.is_intel) {  // its shared cache is further away, and it streams short runs well
    tuning.unfetched_copy = cache;
    tuning.short_dst_run = tuning.aliased_dst_run = 128;
    tuning.transpose_share = 50;
  }
  return tuning;
}

}  // namespace restride
