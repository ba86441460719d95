// What encoding and decoding share.
#pragma once

#include "copy/kernels/small_cast.h"
#include "quantize/kernels.h"

namespace restride::quantize {
namespace {

using Words = Vector<u32, kVector>;

constexpr Size kFloats = kVector / 4;  // in a vector
constexpr i32 kQuietNan = 0x7FC00000;

// For the vector of floats that starts `offset` values after `first`, a multiple of kVector.
template <bool kPerValue>
RESTRIDE_INLINE Floats factors_at(const float* factors, int shift, Size first, Size offset) {
  if constexpr (kPerValue) return load<Floats>(factors + first + offset);
  return splat<Floats>(factors[(first + (offset & -(1 << kLeastShift))) >> shift]);
}

// To nearest even. The values fit.
RESTRIDE_INLINE Ints round_to_ints(Floats x) {
#if defined(__AVX512BW__)
  return (Ints)_mm512_maskz_cvtps_epi32(0xFFFF, x);
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtps_epi32(x);
#elif defined(__x86_64__)
  return (Ints)_mm_cvtps_epi32(x);
#else
  return (Ints)vcvtnq_s32_f32((float32x4_t)x);
#endif
}

// For each int: its low half times kLow, plus its high half times kHigh. The halves are signed.
template <int kLow, int kHigh>
RESTRIDE_INLINE Ints weigh_halves(Ints x) {
  [[maybe_unused]] const Ints weights = Ints{} + (kHigh << 16 | kLow);
#if defined(__AVX512BW__)
  return (Ints)_mm512_madd_epi16((__m512i)x, (__m512i)weights);
#elif defined(__AVX2__)
  return (Ints)_mm256_madd_epi16((__m256i)x, (__m256i)weights);
#elif defined(__x86_64__)
  return (Ints)_mm_madd_epi16((__m128i)x, (__m128i)weights);
#else
  return ((Ints)((Words)x << 16) >> 16) * kLow + (x >> 16) * kHigh;
#endif
}

// Reads kVector / 2 bytes.
RESTRIDE_INLINE Shorts load_int8s_as_shorts(const char* from) {
#if defined(__AVX512BW__)
  return (Shorts)_mm512_cvtepi8_epi16(load<__m256i>(from));
#elif defined(__AVX2__)
  return (Shorts)_mm256_cvtepi8_epi16(load<__m128i>(from));
#else
  const auto bytes = (Bytes<16>)Vector<u64, 16>{load<u64>(from)};
  return (Shorts)zip<0>(bytes, bytes) >> 8;
#endif
}

// Reads kFloats bytes.
RESTRIDE_INLINE Floats load_int8s(const char* from) {
#if defined(__AVX512BW__)
  const auto wide = (Ints)_mm512_maskz_cvtepi8_epi32(0xFFFF, load<__m128i>(from));
#elif defined(__AVX2__)
  const auto wide = (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<i64>(from)));
#else
  const auto bytes = (Bytes<16>)Ints{load<i32>(from)};
  const auto pairs = (Shorts)zip<0>(bytes, bytes);
  const auto wide = (Ints)zip<0>(pairs, pairs) >> 24;
#endif
  return __builtin_convertvector(wide, Floats);
}

}  // namespace
}  // namespace restride::quantize
