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

// No NaN has a payload in its low half.
RESTRIDE_INLINE Ints round_to_bfloat16(Floats x) {
  const auto bits = (Vector<u32, kVector>)x;
  return (Ints)(bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

RESTRIDE_INLINE void put(char* to, Bytes<kVector> bytes, bool streams) {
  if (!streams) return store(to, bytes);
#if defined(__AVX2__)
  if (reinterpret_cast<std::uintptr_t>(to) % kVector) {  // as in NumPy's arrays
    RESTRIDE_UNROLL
    for (int i = 0; i < kVector / 16; ++i) {
      const auto quads = (Vector<long long, kVector>)bytes;
      _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i, __m128i{quads[2 * i], quads[2 * i + 1]});
    }
    return;
  }
#endif
  store_past_cache(to, bytes);
}

template <class To>
RESTRIDE_INLINE void put_block(char* to, const Quartet& x, bool streams) {
  RESTRIDE_UNROLL
  for (Size i = 0; i < Size{sizeof(To)}; ++i) {
    Bytes<kVector> bytes;
    if constexpr (std::is_same_v<To, float>) {
      bytes = (Bytes<kVector>)x[i];
    } else if constexpr (std::is_same_v<To, Float16>) {
      bytes = (Bytes<kVector>)to_float16s(x[2 * i], x[2 * i + 1]);
    } else {
      store_collected<2>(reinterpret_cast<char*>(&bytes),
                         pack_ints(round_to_bfloat16(x[2 * i]), round_to_bfloat16(x[2 * i + 1])));
    }
    put(to + i * kVector, bytes, streams);
  }
}

template <class To, class Carrier, Offset kOffset, bool kPerValue>
void decode_steps(Output out, const char* carrier, Size count, BlockFactors factors,
                  const char* ahead, Size ahead_bytes) {
  const Size ahead_step = ahead_bytes * kVector / count;
  for (Size first = 0; first < count; first += kVector, ahead += ahead_step) {
    prefetch(ahead);
    Quartet x;
    if constexpr (std::is_same_v<Carrier, i8>) {
      RESTRIDE_UNROLL
      for (int i = 0; i < 4; ++i) x[i] = load_int8s(carrier + first + i * kFloats);
    } else {
      load_block<Carrier>(x, carrier + first * sizeof(Carrier));
    }
    RESTRIDE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto at = [&](const float* values) RESTRIDE_INLINE_LAMBDA {
        return factors_at<kPerValue>(values, factors.shift, first, i * kFloats);
      };
      if constexpr (kOffset == Offset::ZeroPoint) x[i] -= at(factors.offsets);
      x[i] *= at(factors.scales);
      if constexpr (kOffset == Offset::Minimum) x[i] += at(factors.offsets);
    }
    put_block<To>(out.dst + first * sizeof(To), x, out.streams);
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
