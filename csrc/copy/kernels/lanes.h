// Widening and narrowing. Processors do both within 16-byte lanes, so a wide vector is spread over
// its lanes before the one, and collected from them after the other.
#pragma once

#include <type_traits>

#include "copy/kernels/simd.h"

namespace restride {
namespace {

using Floats = Vector<float, kVector>;
using Ints = Vector<i32, kVector>;
using Shorts = Vector<i16, kVector>;

template <int kHalf, class V, std::size_t... kIndex>
RESTRIDE_INLINE V zip(V a, V b, std::index_sequence<kIndex...>) {
  constexpr int kPerLane = 16 / sizeof a[0];
  return RESTRIDE_PERMUTE(a, b,
                          (kIndex / kPerLane * kPerLane + kHalf * kPerLane / 2 +
                           kIndex % kPerLane / 2 + kIndex % 2 * sizeof...(kIndex))...);
}

// Interleaves the low (kHalf = 0) or high halves of each lane of a and b.
template <int kHalf, class V>
RESTRIDE_INLINE V zip(V a, V b) {
  return zip<kHalf>(a, b, std::make_index_sequence<sizeof a / sizeof a[0]>());
}

// Transposes the elements, seen as a matrix with kRows rows.
template <int kRows, class V, std::size_t... kIndex>
RESTRIDE_INLINE V transpose_elements(V v, std::index_sequence<kIndex...>) {
  return RESTRIDE_PERMUTE(v, v, (kIndex % kRows * (sizeof...(kIndex) / kRows) + kIndex / kRows)...);
}

// The same within each lane, for a matrix with kColumns columns.
template <int kColumns, class V, std::size_t... kIndex>
RESTRIDE_INLINE V transpose_in_lanes(V v, std::index_sequence<kIndex...>) {
  constexpr int kPerLane = 16 / sizeof v[0], kRows = kPerLane / kColumns;
  return RESTRIDE_PERMUTE(
      v, v,
      (kIndex / kPerLane * kPerLane + kIndex % kRows * kColumns + kIndex % kPerLane / kRows)...);
}

template <int kWays, int kRows>
RESTRIDE_INLINE Bytes<kVector> transpose_parts(Bytes<kVector> v) {
  using Parts = Vector<std::conditional_t<kWays == 2, u64, u32>, kVector>;
  return (Bytes<kVector>)transpose_elements<kRows>(
      (Parts)v, std::make_index_sequence<kVector / 16 * kWays>());
}

// Loads a vector that will be widened into kWays.
template <int kWays>
RESTRIDE_INLINE Bytes<kVector> load_spread(const char* from) {
  return transpose_parts<kWays, kWays>(load<Bytes<kVector>>(from));
}

// Stores a vector that was packed from kWays.
template <int kWays, class V>
RESTRIDE_INLINE void store_collected(char* to, V packed) {
  store(to, transpose_parts<kWays, kVector / 16>((Bytes<kVector>)packed));
}

// The packs saturate.
RESTRIDE_INLINE Shorts pack_ints(Ints a, Ints b) {
#if defined(__AVX512BW__)
  return (Shorts)_mm512_packs_epi32((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (Shorts)_mm256_packs_epi32((__m256i)a, (__m256i)b);
#elif defined(__x86_64__)
  return (Shorts)_mm_packs_epi32((__m128i)a, (__m128i)b);
#else
  return (Shorts)vqmovn_high_s32(vqmovn_s32((int32x4_t)a), (int32x4_t)b);
#endif
}

template <class To>
RESTRIDE_INLINE Bytes<kVector> pack_shorts(Shorts a, Shorts b) {
  using Result = Bytes<kVector>;
  constexpr bool kSigned = std::is_signed_v<To>;
#if defined(__AVX512BW__)
  const auto x = (__m512i)a, y = (__m512i)b;
  return (Result)(kSigned ? _mm512_packs_epi16(x, y) : _mm512_packus_epi16(x, y));
#elif defined(__AVX2__)
  const auto x = (__m256i)a, y = (__m256i)b;
  return (Result)(kSigned ? _mm256_packs_epi16(x, y) : _mm256_packus_epi16(x, y));
#elif defined(__x86_64__)
  const auto x = (__m128i)a, y = (__m128i)b;
  return (Result)(kSigned ? _mm_packs_epi16(x, y) : _mm_packus_epi16(x, y));
#else
  const auto x = (int16x8_t)a, y = (int16x8_t)b;
  return kSigned ? (Result)vqmovn_high_s16(vqmovn_s16(x), y)
                 : (Result)vqmovun_high_s16(vqmovun_s16(x), y);
#endif
}

// Packs quarter(0) to quarter(3) into bytes.
template <class To, class Quarter>
RESTRIDE_INLINE Bytes<kVector> pack_quarters(Quarter quarter) {
  return pack_shorts<To>(pack_ints(quarter(0), quarter(1)), pack_ints(quarter(2), quarter(3)));
}

// Truncates. What is too low for an int gives the lowest one.
RESTRIDE_INLINE Ints to_ints(Floats x) {
#if defined(__AVX512BW__)
  return (Ints)_mm512_maskz_cvttps_epi32(0xFFFF, x);
#elif defined(__AVX2__)
  return (Ints)_mm256_cvttps_epi32(x);
#elif defined(__x86_64__)
  return (Ints)_mm_cvttps_epi32(x);
#else
  return (Ints)vcvtq_s32_f32((float32x4_t)x);
#endif
}

#ifdef RESTRIDE_HAS_FLOAT16
RESTRIDE_INLINE Floats load_float16s(const char* from) {
#if defined(__AVX512BW__)
  return opaque(_mm512_maskz_cvtph_ps(0xFFFF, load<__m256i>(from)));
#elif defined(__AVX2__)
  return opaque(_mm256_cvtph_ps(load<__m128i>(from)));
#else
  return (Floats)vcvt_f32_f16(load<float16x4_t>(from));
#endif
}

RESTRIDE_INLINE Shorts to_float16s(Floats a, Floats b) {
#if defined(__AVX512BW__)
  const auto half = [](Floats x) {
    return _mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT);
  };
  return (Shorts)_mm512_maskz_inserti64x4(0xFF, _mm512_castsi256_si512(half(a)), half(b), 1);
#elif defined(__AVX2__)
  return (Shorts)_mm256_set_m128i(_mm256_cvtps_ph(b, _MM_FROUND_TO_NEAREST_INT),
                                  _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
#else
  return (Shorts)vcvt_high_f16_f32(vcvt_f16_f32((float32x4_t)a), (float32x4_t)b);
#endif
}
#endif

#ifdef RESTRIDE_HAS_BYTE_SHUFFLE
RESTRIDE_INLINE Bytes<kVector> look_up(const u8 (&table)[16], Bytes<kVector> index) {
  return pick_bytes<kVector>(load_lanes<kVector>(reinterpret_cast<const char*>(table), 0), index);
}
#else
[[maybe_unused]]
__attribute__((noinline)) Bytes<kVector> look_up(const u8 (&table)[16], Bytes<kVector> index) {
  for (int i = 0; i < kVector; ++i) index[i] = table[index[i]];
  return index;
}
#endif

}  // namespace
}  // namespace restride
