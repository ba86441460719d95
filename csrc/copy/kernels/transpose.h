// Transposes in registers. Each 16-byte lane holds one row of a small square.
#pragma once

#include <type_traits>

#include "copy/kernels/lanes.h"
#include "copy/kernels/row_sweep.h"

namespace restride {
namespace {

template <int kUnit>
using Unsigned = std::conditional_t<
    kUnit == 1, u8, std::conditional_t<kUnit == 2, u16, std::conditional_t<kUnit <= 4, u32, u64>>>;

template <int kUnit>
constexpr int kSide = transposed_side(kUnit);

// Interleaves the units of n rows. For kSide rows, that is a transpose.
template <int kUnit, int kBytes, int n>
RESTRIDE_INLINE void zip_rounds(Bytes<kBytes> (&rows)[n]) {
  using V = Vector<Unsigned<kUnit>, kBytes>;
  RESTRIDE_UNROLL
  for (int round = 1; round < n; round *= 2) {
    Bytes<kBytes> zipped[n];
    RESTRIDE_UNROLL
    for (int i = 0; i < n / 2; ++i) {
      zipped[2 * i] = (Bytes<kBytes>)zip<0>((V)rows[i], (V)rows[i + n / 2]);
      zipped[2 * i + 1] = (Bytes<kBytes>)zip<1>((V)rows[i], (V)rows[i + n / 2]);
    }
    RESTRIDE_UNROLL
    for (int i = 0; i < n; ++i) rows[i] = zipped[i];
  }
}

template <class V, std::size_t... kIndex>
RESTRIDE_INLINE V pad_triples(V v, std::index_sequence<kIndex...>) {
  return RESTRIDE_PERMUTE(v, v, (kIndex / 16 * 16 + kIndex % 16 / 4 * 3 + kIndex % 4)...);
}

// Leaves the first three of every four elements at the front of each kSpan of them.
template <int kSpan, class V, std::size_t... kIndex>
RESTRIDE_INLINE V drop_fourths(V v, std::index_sequence<kIndex...>) {
  return RESTRIDE_PERMUTE(
      v, v, (kIndex / kSpan * kSpan + (kIndex % kSpan / 3 * 4 + kIndex % kSpan % 3) % kSpan)...);
}

template <int kBytes>
RESTRIDE_INLINE void store_triples(char* to, Bytes<kBytes> padded) {
  const auto in_lanes =
      opaque(drop_fourths<16>(opaque(padded), std::make_index_sequence<kBytes>()));
  const auto packed = drop_fourths<kBytes / 4>((Vector<u32, kBytes>)in_lanes,
                                               std::make_index_sequence<kBytes / 4>());
  // The masked store is one instruction, where a copy of 48 bytes goes by way of the stack.
#if defined(__AVX512BW__)
  if constexpr (kBytes == 64) return _mm512_mask_storeu_epi32(to, 0x0FFF, (__m512i)packed);
#endif
  const auto words = (Vector<u64, kBytes>)packed;
  RESTRIDE_UNROLL
  for (int i = 0; i < kBytes * 3 / 32; ++i) store<u64>(to + 8 * i, words[i]);
  if constexpr (kBytes == 16) store<u32>(to + 8, packed[2]);
}

// Transposes kSide units from each of kBytes / 16 * kSide source rows.
template <int kUnit, int kBytes>
RESTRIDE_INLINE void load_squares(Bytes<kBytes> (&rows)[kSide<kUnit>], const char* from,
                                  Size pitch) {
  RESTRIDE_UNROLL
  for (int i = 0; i < kSide<kUnit>; ++i, from += pitch) {
    from = opaque(from);
    rows[i] = load_lanes<kBytes>(from, kSide<kUnit> * pitch);
    if constexpr (kUnit == 3) rows[i] = pad_triples(rows[i], std::make_index_sequence<kBytes>());
  }
  zip_rounds<kUnit, kBytes>(rows);
}

// kSide columns of kVectors * kBytes / kUnit rows. Each column's bytes are stored together.
template <int kUnit, int kBytes, int kVectors>
RESTRIDE_INLINE void transpose_columns(char* to, Size out_pitch, const char* from, Size pitch) {
  constexpr int n = kSide<kUnit>;
  Bytes<kBytes> squares[kVectors][n];
  RESTRIDE_UNROLL
  for (int v = 0; v < kVectors; ++v)
    load_squares<kUnit, kBytes>(squares[v], from + v * (kBytes / 16 * n) * pitch, pitch);
  RESTRIDE_UNROLL
  for (int i = 0; i < n; ++i, to += out_pitch) {
    to = opaque(to);
    RESTRIDE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (kUnit == 3) {
        store_triples<kBytes>(to, squares[v][i]);
      } else {
        store(to + v * kBytes, squares[v][i]);
      }
    }
  }
}

// At most a block of columns, and at least kSide rows. Each line of the source is used up at once.
template <int kUnit, int kBytes, int kVectors = 1, bool kCopiesFirst = false>
RESTRIDE_INLINE void transpose_squares(char* out, const char* src, Size rows, Size columns,
                                       const Transposition& how, RowSweep& sweep) {
  constexpr int n = kSide<kUnit>;
  constexpr Size kRows = kVectors * kBytes / 16 * n;
  if constexpr (kBytes * kVectors > 16 && !kCopiesFirst) {
    constexpr int kFewerBytes = kVectors > 1 ? kBytes : kBytes / 2;
    if (rows < kRows)
      return transpose_squares<kUnit, kFewerBytes>(out, src, rows, columns, how, sweep);
  }
  // Steps overlap at both ends, so that those between store whole lines.
  const Size misplaced = reinterpret_cast<std::uintptr_t>(out) % (kRows * kUnit) / kUnit;
  const bool aligns = kUnit != 3 && how.out_pitch % kLine == 0 && rows >= 4 * kRows;
  for (Size next = aligns ? -misplaced : 0; next < rows; next += kRows) {
    keep_pace(sweep, columns * kRows * kUnit);
    const Size row = greater<Size>(0, lesser(next, rows - kRows));
    const char* from = src + row * how.pitch;
    char* to = out + row * kUnit;
    if (how.leads.src) {
      const char* ahead = from + how.leads.src;
      RESTRIDE_UNROLL
      for (Size i = 0; i < kRows; ++i, ahead = opaque(ahead + how.pitch))
        __builtin_prefetch(ahead, 0, 2);
    }
    if (how.leads.dst && (next * kUnit & (kLine - 1)) < kRows * kUnit) {
      for (Size i = 0; i < columns; ++i) prefetch(to + how.leads.dst + i * how.out_pitch);
    }
    alignas(kLine) char lines[kCopiesFirst ? kRows * kLine : 1];
    if constexpr (kCopiesFirst) {
      for (Size i = 0; i < kRows; ++i, from = opaque(from + how.pitch))
        copy_line(lines + i * kLine, from);
      from = lines;
    }
    for (Size column = 0; column < columns;
         column += n, from += n * kUnit, to += n * how.out_pitch) {
      transpose_columns<kUnit, kBytes, kVectors>(to, how.out_pitch, from,
                                                 kCopiesFirst ? kLine : how.pitch);
    }
  }
}

// Fewer than kSide rows. Each output column spills into the next, which is stored after it.
template <int kUnit>
RESTRIDE_INLINE void transpose_few_rows(char* out, const char* src, Size rows, Size columns,
                                        Size pitch, RowSweep& sweep) {
  constexpr int n = kSide<kUnit>;
  keep_pace(sweep, columns * rows * kUnit);
  for (Size column = 0; column < columns; column += kVector / kUnit) {
    Bytes<kVector> square[n];
    RESTRIDE_UNROLL
    for (int i = 0; i < n; ++i) {
      square[i] = load<Bytes<kVector>>(src + column * kUnit + lesser<Size>(i, rows - 1) * pitch);
    }
    zip_rounds<kUnit, kVector>(square);
    for (int lane = 0; lane < kVector; lane += 16) {
      RESTRIDE_UNROLL
      for (int i = 0; i < n; ++i, out += rows * kUnit) {
        __builtin_memcpy(out, reinterpret_cast<const char*>(&square[i]) + lane, 16);
      }
    }
  }
}

// One unit at a time. Each moves kBytes, and so may spill into the next.
template <int kBytes>
void transpose_units(char* out, const char* src, Size rows, Size columns, const Transposition& how,
                     RowSweep& sweep) {
  const Size unit = how.unit, pitch = how.pitch, block_pitch = how.block_pitch,
             out_pitch = how.out_pitch;
  const Size block = transposed_block(unit);
  for (; columns > 0; columns -= block, src += block_pitch) {
    for (Size column = 0; column < lesser(block, columns); ++column, out += out_pitch) {
      keep_pace(sweep, rows * unit);
      const char* from = src + column * unit;
      char* to = out;
      _Pragma("GCC unroll 4") for (Size row = 0; row < rows; ++row, from += pitch, to += unit)
          __builtin_memcpy(to, from, kBytes);
    }
  }
}

template <int kUnit>
void transpose(char* out, const char* src, Size rows, Size columns, const Transposition& given,
               RowSweep& sweep) {
  constexpr Size kBlock = transposed_block(kUnit);
  const Transposition how = given;
  if (kUnit == 3 && rows < kSide<kUnit>)
    return transpose_units<4>(out, src, rows, columns, how, sweep);
  for (; columns > 0; columns -= kBlock, src += how.block_pitch, out += kBlock * how.out_pitch) {
    if constexpr (kUnit <= 2) {
      if (how.is_crowded && lesser(rows, columns) >= kBlock) {
        transpose_squares<kUnit, kVector, kLine / kVector, true>(out, src, rows, kBlock, how,
                                                                 sweep);
        continue;
      }
    }
    if (rows >= kSide<kUnit>) {
      transpose_squares<kUnit, kVector, (kUnit < 4 ? 1 : kLine / kVector)>(
          out, src, rows, lesser(columns, kBlock), how, sweep);
    } else if constexpr (kUnit != 3) {
      transpose_few_rows<kUnit>(out, src, rows, lesser(columns, kBlock), how.pitch, sweep);
    }
  }
}

}  // namespace
}  // namespace restride
