// From a carrier and its factors to values, in float32.
#pragma once

#include "quantize/kernels/floats.h"

namespace restride::quantize {
namespace {

enum class Offset {
  None,
  ZeroPoint,  // (code - offset) * scale
  Minimum,    // code * scale + offset
};

void prepare_factors(float* factors, Size count, float by) {
  for (Size i = 0; i < count; i += kFloats) {
    const Floats x = load<Floats>(factors + i) * by;
    store(factors + i, x == x ? (Ints)x : Ints{} + kQuietNan);
  }
}

enum class Store { Plain, Streamed, StreamedInLanes };  // NumPy aligns its arrays only to a lane

RESTRIDE_INLINE Store store_for(Output out) {
  if (!out.streams) return Store::Plain;
  return reinterpret_cast<std::uintptr_t>(out.dst) % kVector ? Store::StreamedInLanes
                                                             : Store::Streamed;
}

// Writes the kCount vectors that follow one another.
template <int kCount>
RESTRIDE_INLINE void put(char* to, const Bytes<kVector> (&vectors)[kCount], Store how) {
  if (__builtin_expect(how == Store::Streamed, 1)) {
    RESTRIDE_UNROLL
    for (int i = 0; i < kCount; ++i) store_past_cache(to + i * kVector, vectors[i]);
#if defined(__AVX2__)
  } else if (how == Store::StreamedInLanes) {
    RESTRIDE_UNROLL
    for (int i = 0; i < kCount * kVector / 8; i += 2) {
      const auto quads = (Vector<long long, kVector>)vectors[i * 8 / kVector];
      const __m128i lane{quads[i % (kVector / 8)], quads[i % (kVector / 8) + 1]};
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + 8 * i), lane);
    }
#endif
  } else {
    RESTRIDE_UNROLL
    for (int i = 0; i < kCount; ++i) store(to + i * kVector, vectors[i]);
  }
}

template <Offset kOffset, class At>
RESTRIDE_INLINE Floats apply(Floats code, BlockFactors factors, At at) {
  if constexpr (kOffset == Offset::ZeroPoint) code -= at(factors.offsets);
  code *= at(factors.scales);
  if constexpr (kOffset == Offset::Minimum) code += at(factors.offsets);
  return code;
}

// Decodes kVector values from `first` on.
template <class To, class Carrier, Offset kOffset, bool kPerValue>
RESTRIDE_INLINE void decode_in_order(Bytes<kVector> (&out)[sizeof(To)], const char* carrier,
                                     Size first, BlockFactors factors) {
  Quartet x;
  if constexpr (!std::is_same_v<Carrier, i8>) load_block<Carrier>(x, carrier + 2 * first);
  RESTRIDE_UNROLL
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<Carrier, i8>) x[i] = load_int8s(carrier + first + i * kFloats);
    x[i] = apply<kOffset>(x[i], factors, [&](const float* values) RESTRIDE_INLINE_LAMBDA {
      return factors_at<kPerValue>(values, factors.shift, first, i * kFloats);
    });
  }
  store_block<To>(reinterpret_cast<char*>(out), x);
}

// Of each int, the low half from `low` and the high half from `high`.
template <std::size_t... kIndex>
RESTRIDE_INLINE Shorts blend_halves(Words low, Words high, std::index_sequence<kIndex...>) {
  const auto a = (Shorts)low, b = (Shorts)high;
  return RESTRIDE_PERMUTE(a, b, (kIndex + kIndex % 2 * sizeof...(kIndex))...);
}

// The same for a vector of bfloat16s. Even and odd values are worked on apart, so nothing leaves
// its int, and the rounding is done for both at once. No NaN has a payload that could carry.
template <class Carrier, Offset kOffset>
RESTRIDE_INLINE Bytes<kVector> decode_in_pairs(const char* carrier, Size first,
                                               BlockFactors factors) {
  Floats even, odd;
  if constexpr (std::is_same_v<Carrier, i8>) {
    const auto codes = (Ints)load_int8s_as_shorts(carrier + first);
    even = __builtin_convertvector(weigh_halves<1, 0>(codes), Floats);
    odd = __builtin_convertvector(weigh_halves<0, 1>(codes), Floats);
  } else {
    const auto codes = load<Words>(carrier + 2 * first);
    even = (Floats)(codes << 16), odd = (Floats)(codes & 0xFFFF0000);
  }
  const auto at = [&](const float* values) RESTRIDE_INLINE_LAMBDA {
    const Floats factor = splat<Floats>(values[first >> factors.shift]);
#if defined(__AVX512BW__)
    return _mm512_mask_blend_ps(0xFF00, factor,
                                splat<Floats>(values[(first + 16) >> factors.shift]));
#else
    return factor;
#endif
  };
  const Words a = (Words)apply<kOffset>(even, factors, at) + 0x8000;
  const Words b = (Words)apply<kOffset>(odd, factors, at) + 0x8000;
  constexpr auto kAll = std::make_index_sequence<kVector / 2>();
  const Shorts is_tie = blend_halves(a, b << 16, kAll) == 0;
  return (Bytes<kVector>)(blend_halves(a >> 16, b, kAll) &
                          ~(Shorts)((Vector<u16, kVector>)is_tie >> 15));
}

template <class To, class Carrier, Offset kOffset, bool kPerValue>
void decode_steps(Output out, const char* carrier, Size count, BlockFactors factors,
                  const char* ahead, Size ahead_bytes) {
  constexpr Size kPerStep = 2 * kVector < kStep ? 2 * kVector : kStep;
  const Size ahead_step = ahead_bytes * kPerStep / count;
  const Store how = store_for(out);
  for (Size step = 0; step < count; step += kPerStep, ahead += ahead_step) {
    prefetch(ahead);
    RESTRIDE_UNROLL
    for (Size i = 0; i < kPerStep; i += kVector) {
      const Size first = step + i;
      Bytes<kVector> vectors[sizeof(To)];
      if constexpr (std::is_same_v<To, Bfloat16> && !kPerValue) {
        vectors[0] = decode_in_pairs<Carrier, kOffset>(carrier, first, factors);
        vectors[1] = decode_in_pairs<Carrier, kOffset>(carrier, first + kVector / 2, factors);
      } else {
        decode_in_order<To, Carrier, kOffset, kPerValue>(vectors, carrier, first, factors);
      }
      put(out.dst + first * sizeof(To), vectors, how);
    }
  }
}

// kOffset says what the offsets are, if there are any.
template <class To, class Carrier, Offset kOffset>
void decode(Output out, const char* carrier, Size count, BlockFactors factors, const char* ahead,
            Size ahead_bytes) {
  const auto run = [&](auto steps) RESTRIDE_INLINE_LAMBDA {
    steps(out, carrier, count, factors, ahead, ahead_bytes);
  };
  if constexpr (kOffset == Offset::ZeroPoint) {
    if (!factors.shift && factors.offsets) return run(decode_steps<To, Carrier, kOffset, true>);
    if (!factors.shift) return run(decode_steps<To, Carrier, Offset::None, true>);
    if (!factors.offsets) return run(decode_steps<To, Carrier, Offset::None, false>);
  }
  run(decode_steps<To, Carrier, kOffset, false>);
}

}  // namespace
}  // namespace restride::quantize
