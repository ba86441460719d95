// Transposes straight from the source's rows to whole lines of the destination, past the cache.
#pragma once

#include "copy/kernels/transpose.h"

namespace restride {
namespace {

// kLines lines of each column of a square.
template <int kUnit, int kLines>
RESTRIDE_INLINE void stream_square(char* dst, const Size* offsets, const char* const* rows, Size at,
                                   const char* const* ahead, Size lead) {
  constexpr int n = kSide<kUnit>, kRows = kLine / kUnit, kVectors = kLines * kLine / kVector;
  Bytes<kVector> squares[kVectors][n];
  RESTRIDE_UNROLL
  for (int v = 0; v < kVectors; ++v, rows += kVector / kUnit) {
    RESTRIDE_UNROLL
    for (int i = 0; i < n; ++i)
      squares[v][i] = load_lanes<kVector>([=](int lane) { return rows[lane * n + i] + at; });
    zip_rounds<kUnit, kVector>(squares[v]);
  }
  RESTRIDE_UNROLL
  for (int i = 0; i < n; ++i) {
    for (int line = 0; line < kLines; ++line)
      __builtin_prefetch(ahead[line * kRows + i] + lead, 0, 2);
    char* const to = dst + offsets[i];
    RESTRIDE_UNROLL
    for (int v = 0; v < kVectors; ++v) store_past_cache(to + v * kVector, squares[v][i]);
  }
}

template <int kUnit>
void stream_lines(const Band& given) {
  constexpr int n = kSide<kUnit>, kRows = kLine / kUnit;
  const Band band = given;
  // Four squares use up a line of each row, and each prefetches for a quarter of the rows.
  const Size quarters = band.step == kUnit ? 3 : 0;
  for (Size next = 0; next < band.columns; next += n) {
    const Size column = lesser(next, band.columns - n), at = column * band.step;
    const char* const* ahead = band.ahead + (next / n & quarters) * n;
    const Size lead = band.lead + (next & -(quarters + 1) * n) * band.step;
    Size row = 0;
    for (; row + 2 * kRows <= band.row_count; row += 2 * kRows) {
      stream_square<kUnit, 2>(band.dst + row * kUnit, band.offsets + column, band.rows + row, at,
                              ahead + row, lead);
    }
    if (row == band.row_count) continue;
    stream_square<kUnit, 1>(band.dst + row * kUnit, band.offsets + column, band.rows + row, at,
                            ahead + row, lead);
  }
}

}  // namespace
}  // namespace restride
