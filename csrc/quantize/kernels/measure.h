// The largest value of each block. Magnitudes are compared as integers, at the source's own width.
#pragma once

#include "quantize/kernels/floats.h"

namespace restride::quantize {
namespace {

template <class From>
using SignedBits = std::conditional_t<sizeof(From) == 2, i16, i32>;

// As the bits of a float32.
template <class From>
RESTRIDE_INLINE i32 widen_bits(SignedBits<From> bits) {
  if constexpr (std::is_same_v<From, Float16>) {
    const Shorts all = Shorts{} + bits;
    return ((Ints)load_float16s(reinterpret_cast<const char*>(&all)))[0];
  }
  return i32(u32(bits) << (32 - 8 * sizeof(From)));
}

template <class From>
RESTRIDE_INLINE i32 largest_magnitude(const char* src, Size count) {
  using Bits = SignedBits<From>;
  using Many = Vector<Bits, kVector>;
  constexpr Size kPerLine = kLine / sizeof(Bits);
  Many parts[kLine / kVector] = {};
  const auto add_line = [&](const char* line) RESTRIDE_INLINE_LAMBDA {
    prefetch(line + kLead / 2);
    RESTRIDE_UNROLL
    for (Size i = 0; i < kLine / kVector; ++i)
      parts[i] = greater(parts[i], load<Many>(line + i * kVector) & kHighest<Bits>);
  };
  if (count >= 8 * kStrip) {  // this is a pass of its own, and memory is faster four runs abreast
    const Size quarter = count / (4 * kPerLine) * kLine;
    for (Size at = 0; at < quarter; at += kLine) {
      RESTRIDE_UNROLL
      for (int run = 0; run < 4; ++run) add_line(src + run * quarter + at);
    }
    src += 4 * quarter, count %= 4 * kPerLine;
  }
  for (; count >= kPerLine; count -= kPerLine, src += kLine) add_line(src);
  for (const Many& part : parts) parts[0] = greater(parts[0], part);
  Bits largest = 0, lanes[kVector / sizeof(Bits)];
  store(lanes, parts[0]);
  for (const Bits lane : lanes) largest = greater(largest, lane);
  for (Size i = 0; i < count; ++i)
    largest = greater(largest, Bits(load<Bits>(src + i * sizeof(Bits)) & kHighest<Bits>));
  return widen_bits<From>(largest);
}

// The greatest of (bits & kMask) in each of a vector's worth of blocks. A block is whole lanes.
template <class Bits, Bits kMask>
RESTRIDE_INLINE Vector<Bits, kVector> greatest_of_blocks(const char* src, Size block_bytes) {
  using Many = Vector<Bits, kVector>;
  constexpr int kPerLane = 16 / sizeof(Bits);
  const auto piece = [&](int block, Size at) RESTRIDE_INLINE_LAMBDA {
    return (Many)load_lanes<kVector>(src + block * block_bytes + at, kPerLane * block_bytes) &
           kMask;
  };
  Many rows[kPerLane];
  RESTRIDE_UNROLL
  for (int i = 0; i < kPerLane; ++i) rows[i] = piece(i, 0);
  for (Size at = 16; at < block_bytes; at += 16) {
    RESTRIDE_UNROLL
    for (int i = 0; i < kPerLane; ++i) rows[i] = greater(rows[i], piece(i, at));
  }
  // A transpose that keeps the greater half at each step.
  RESTRIDE_UNROLL
  for (int half = kPerLane / 2; half; half /= 2) {
    RESTRIDE_UNROLL
    for (int i = 0; i < half; ++i)
      rows[i] = greater(zip<0>(rows[i], rows[i + half]), zip<1>(rows[i], rows[i + half]));
  }
  return rows[0];
}

// The same for kVector blocks, as floats.
template <class From, class Bits, Bits kMask>
RESTRIDE_INLINE void greatest_of_batch(Quartet& x, const char* src, Size block) {
  char found[kVector * sizeof(From)];
  for (Size i = 0; i < Size{sizeof(From)}; ++i) {
    store(found + i * kVector,
          greatest_of_blocks<Bits, kMask>(src + i * kVector * block, block * sizeof(From)));
  }
  load_block<From>(x, found);
}

// kBlock is the block's length where a scheme fixes it.
template <class From, Size kBlock = 0>
void measure(float* largest, const char* src, Size blocks, Size block) {
  using Bits = SignedBits<From>;
  constexpr Size kLongBlock = 256;
  if (kBlock) block = kBlock;
  const Size block_bytes = block * sizeof(From);
  const bool has_batches = block == 1 || (block_bytes % 16 == 0 && block < kLongBlock);
  for (; has_batches && blocks >= kVector; blocks -= kVector) {
    Quartet x;
    if (block == 1) prefetch(src + kLead);
    block == 1 ? load_block<From>(x, src)
               : greatest_of_batch<From, Bits, kHighest<Bits>>(x, src, block);
    for (const Floats& part : x) {
      store(largest, greater(load<Ints>(largest), (Ints)part & kHighest<i32>));
      largest += kFloats;
    }
    src += kVector * block_bytes;
  }
  for (Size i = 0; i < blocks; ++i, src += block_bytes)
    store(largest + i, greater(load<i32>(largest + i), largest_magnitude<From>(src, block)));
}

template <class From>
float first_extreme(const char* src, Size count) {
  using Bits = SignedBits<From>;
  Bits found = load<Bits>(src);
  for (Size i = 1; i < count; ++i) {
    const auto bits = load<Bits>(src + i * sizeof(Bits));
    found = (bits & kHighest<Bits>) > (found & kHighest<Bits>) ? bits : found;
  }
  return bit_cast<float>(widen_bits<From>(found));
}

// For Q4_0: the first value of the greatest magnitude in each block of 32, with its sign.
template <class From>
void measure_with_signs(float* extremes, const char* src, Size blocks, Size) {
  using Bits = SignedBits<From>;
  using Unsigned = std::make_unsigned_t<Bits>;
  constexpr Size kBlock = 32, kBytes = kBlock * sizeof(From);
  for (; blocks >= kVector; blocks -= kVector, src += kVector * kBytes, extremes += kVector) {
    // As signed bits the greatest is the highest value, and as unsigned ones the lowest, if the
    // block has values of both signs.
    Quartet high, low;
    greatest_of_batch<From, Bits, Bits(-1)>(high, src, kBlock);
    greatest_of_batch<From, Unsigned, kHighest<Unsigned>>(low, src, kBlock);
    Ints ties[4];
    for (int i = 0; i < 4; ++i) {
      const Ints up = (Ints)high[i], down = (Ints)low[i] ^ kLowest<i32>;
      store(extremes + i * kFloats, up > down ? high[i] : low[i]);
      ties[i] = up == down;
    }
    char is_tie[kVector];
    store_collected<4>(is_tie, pack_quarters<i8>([&](int i) { return ties[i]; }));
    for (Size i = 0; i < kVector; i += 8) {
      for (u64 left = load<u64>(is_tie + i) & 0x0101010101010101; left; left &= left - 1) {
        const Size tie = i + __builtin_ctzll(left) / 8;
        extremes[tie] = first_extreme<From>(src + tie * kBytes, kBlock);
      }
    }
  }
  for (Size i = 0; i < blocks; ++i) extremes[i] = first_extreme<From>(src + i * kBytes, kBlock);
}

}  // namespace
}  // namespace restride::quantize
