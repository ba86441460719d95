// What this processor offers.
#pragma once

#include <cstddef>

namespace restride {

struct Processor {
  bool has_avx2;    // with F16C
  bool has_avx512;  // F, BW, DQ and VL
  bool is_intel;
  bool has_slow_streaming_stores;
  std::ptrdiff_t second_level_cache;  // bytes; 0 if the system does not say
};

Processor detect_processor();

// CPUs that the calling thread may run on.
int available_cpus();

}  // namespace restride
