// What this processor offers.
#pragma once

namespace restride {

struct Processor {
  bool has_avx2;    // with F16C
  bool has_avx512;  // F, BW, DQ and VL
  bool is_intel;
  bool has_slow_streaming_stores;
};

Processor detect_processor();

}  // namespace restride
