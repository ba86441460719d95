// Counts the zeros and the largest magnitudes among floats in one pass, for the report of what a
// cast lost. NumPy would take seven.
#pragma once

#include "quantize/kernels/floats.h"

namespace restride::quantize {
namespace {

// Bits is signed, since x86 compares only those. A magnitude lacks the sign, so it is in order.
template <class Bits>
Census take_census(const char* data, Size count, std::int64_t mask, std::int64_t limit) {
  using Lanes = Vector<Bits, kVector>;
  constexpr Size kLanes = kVector / sizeof(Bits),
                 kRun = 124 * kLanes;  // which no lane overflows in
  Census census;
  Size i = 0;
  while (count - i >= 4 * kLanes) {
    Lanes zeros{}, large{};
    for (const Size end = i + kRun; i < end && count - i >= 4 * kLanes; i += 4 * kLanes) {
      RESTRIDE_UNROLL
      for (Size j = 0; j < 4 * kLanes; j += kLanes) {
        const Lanes bits = load<Lanes>(data + (i + j) * sizeof(Bits)) & Bits(mask);
        zeros -= (Lanes)(bits == 0), large -= (Lanes)(bits > Bits(limit - 1));
      }
    }
    for (Size j = 0; j < kLanes; ++j) census.zeros += zeros[j], census.large += large[j];
  }
  for (; i < count; ++i) {
    const Bits bits = load<Bits>(data + i * sizeof(Bits)) & Bits(mask);
    census.zeros += bits == 0, census.large += bits >= Bits(limit);
  }
  return census;
}

}  // namespace
}  // namespace restride::quantize
