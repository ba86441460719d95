// Rough costs, in cycles for each unit. They serve only to choose between two plans.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "copy/basics.h"

namespace restride {

inline double cycles_to_store(Size run_units) { return (run_units > 1 ? 20.0 : 2.0) / run_units; }

inline double cycles_to_stage(Size run_bytes, Size unit) {
  return (4.0 * ((run_bytes + kLine - 1) / kLine) + 6) * unit / run_bytes;
}

// Whether that many rows crowd a few sets of the first-level cache.
inline bool crowds_cache(Size rows, Size pitch) {
  constexpr Size kSets = 64, kWays = 8;
  Size lines_in_set[kSets] = {};
  for (Size row = 0; row < std::min(rows, kSets * kWays / 2); ++row) {
    if (++lines_in_set[row * std::abs(pitch) / kLine % kSets] > kWays) return true;
  }
  return false;
}

}  // namespace restride
