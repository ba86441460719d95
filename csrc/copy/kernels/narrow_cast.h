// The narrow types, each in the low bits of a byte. They are cast by way of a carrier, a common
// type that holds all their values, so they add two kernels each instead of a row and a column.
#pragma once

#include "copy/kernels/number.h"

namespace restride {
namespace {

RESTRIDE_INLINE i8 widen_int4(u8 code) { return i8(((code & 15) ^ 8) - 8); }
RESTRIDE_INLINE u8 low_nibble(u8 x) { return x & 15; }
RESTRIDE_INLINE u8 clamp_to_int4(i8 x) { return greater(lesser(x, i8(7)), i8(-8)) & 15; }
RESTRIDE_INLINE u8 clamp_to_uint4(u8 x) { return lesser(x, u8(15)); }

// To bfloat16. As in ml_dtypes, any of the high bits is a sign.
RESTRIDE_INLINE u16 widen_e2m1(u8 code) {
  const u16 magnitude = code & 7;
  const u16 bits = magnitude < 2 ? magnitude * 0x3F00 : (magnitude << 6) + 0x3F00;
  return bits | (code > 7 ? 0x8000 : 0);
}

RESTRIDE_INLINE u16 widen_e8m0(u8 code) {
  return u16(code << 7) | (code == 0 || code == 255 ? 0x40 : 0);
}

// There is no code for overflow, so it clamps; nor for NaN, which gives -0.
RESTRIDE_INLINE u8 to_e2m1(float x) {
  const float m = __builtin_fabsf(x);
  const i32 code = (m > 0.25f) + (m >= 0.75f) + (m > 1.25f) + (m >= 1.75f) + (m > 2.5f) +
                   (m >= 3.5f) + (m > 5.0f);
  return u8(code | ((bit_cast<i32>(x) < 0) | (x != x)) << 3);
}

// The nearest power of two. A tie goes up: the significand, 1, is odd.
template <class From, bool kSaturate>
RESTRIDE_INLINE u8 to_e8m0(From x) {
  using Bits = std::conditional_t<sizeof(From) == 4, u32, u64>;
  constexpr int kFraction = std::numeric_limits<From>::digits - 1;
  constexpr i32 kRebias = std::numeric_limits<From>::max_exponent - 128, kNan = 255;
  const i32 exponent = i32((bit_cast<Bits>(x) + (Bits{1} << (kFraction - 1))) >> kFraction);
  const i32 code = x < From(0x1.8p-127) ? 0 : lesser(exponent - kRebias, kNan - kSaturate);
  return u8((kSaturate ? x == x : x > 0) ? code : kNan);
}

}  // namespace
}  // namespace restride
