// Casts among the types that float32 holds exactly. Each is one pass that stays in registers:
// widen to float32, scale and shift, clamp, round, narrow.
#pragma once

#include "copy/kernels/machine_cast.h"
#include "copy/kernels/small_float.h"

namespace restride {
namespace {

using Quartet = Floats[4];  // kVector values

template <class T>
constexpr bool kIsFloat8 = sizeof(T) == 1 && std::is_class_v<T>;

// `wide` holds each value in its high half, or its highest byte.
template <class From>
RESTRIDE_INLINE Floats from_high_bits(Shorts wide) {
  if constexpr (!std::is_integral_v<From>) {
    return (Floats)wide;
  } else {
    using Lanes = Vector<std::conditional_t<std::is_signed_v<From>, i32, u32>, kVector>;
    return __builtin_convertvector((Ints)((Lanes)wide >> (32 - 8 * sizeof(From))), Floats);
  }
}

template <class From>
RESTRIDE_INLINE void load_block(Quartet& x, const char* from) {
  constexpr Size kQuarter = sizeof(From) * kVector / 4;
  if constexpr (std::is_same_v<From, float>) {
    RESTRIDE_UNROLL
    for (int i = 0; i < 4; ++i) x[i] = load<Floats>(from + i * kQuarter);
  } else if constexpr (std::is_same_v<From, Float16>) {
    RESTRIDE_UNROLL
    for (int i = 0; i < 4; ++i) x[i] = load_float16s(from + i * kQuarter);
  } else {
    Shorts halves[2];
    if constexpr (sizeof(From) == 2) {
      halves[0] = (Shorts)load_spread<2>(from);
      halves[1] = (Shorts)load_spread<2>(from + kVector);
    } else if constexpr (kIsFloat8<From>) {
      widen_float8<Bfloat16, From>(halves, load_spread<4>(from));
    } else {
      const Bytes<kVector> bytes = load_spread<4>(from);
      halves[0] = (Shorts)zip<0>(Bytes<kVector>{}, bytes);
      halves[1] = (Shorts)zip<1>(Bytes<kVector>{}, bytes);
    }
    RESTRIDE_UNROLL
    for (int i = 0; i < 2; ++i) {
      x[2 * i] = from_high_bits<From>(zip<0>(Shorts{}, halves[i]));
      x[2 * i + 1] = from_high_bits<From>(zip<1>(Shorts{}, halves[i]));
    }
  }
}

// Truncates, and NaN gives 0. The packs clamp what is too low.
template <class To>
RESTRIDE_INLINE Ints truncate(Floats x) {
  x = std::is_signed_v<To> ? (Floats)((Ints)x & (x == x)) : greater(x, Floats{});
  return to_ints(lesser(x, Floats{} + float(kHighest<To>)));
}

template <class To>
RESTRIDE_INLINE Shorts narrow_pair(Floats a, Floats b) {
  if constexpr (std::is_same_v<To, Bfloat16>) {
    return pack_ints(encode_bfloat16(a), encode_bfloat16(b));
  } else {
    constexpr i16 kMiddle = std::is_signed_v<To> ? 0 : -0x8000;
    return pack_ints(truncate<To>(a) + kMiddle, truncate<To>(b) + kMiddle) ^ kMiddle;
  }
}

template <class To>
RESTRIDE_INLINE void store_block(char* to, const Quartet& x) {
  constexpr Size kQuarter = sizeof(To) * kVector / 4;
  if constexpr (std::is_same_v<To, float>) {
    RESTRIDE_UNROLL
    for (int i = 0; i < 4; ++i) store(to + i * kQuarter, x[i]);
  } else if constexpr (std::is_same_v<To, Float16>) {
    store(to, to_float16s(x[0], x[1]));
    store(to + kVector, to_float16s(x[2], x[3]));
  } else if constexpr (sizeof(To) == 2) {
    store_collected<2>(to, narrow_pair<To>(x[0], x[1]));
    store_collected<2>(to + kVector, narrow_pair<To>(x[2], x[3]));
  } else if constexpr (kIsFloat8<To>) {
    store_collected<4>(to, encode_float8<To>(x));
  } else {
    store_collected<4>(to, pack_quarters<To>([&](int i) { return truncate<To>(x[i]); }));
  }
}

template <class To, class From>
RESTRIDE_INLINE void cast_plainly(char* to, const char* from) {
  constexpr bool kFitsFloat16 = std::is_same_v<To, Float16> && !std::is_same_v<From, E5m2fnuz>;
  if constexpr (kIsFloat8<From> && (std::is_same_v<To, Bfloat16> || kFitsFloat16)) {
    Shorts halves[2];
    widen_float8<To, From>(halves, load_spread<2>(from));
    store(to, halves[0]);
    store(to + kVector, halves[1]);
    return;
  }
#ifdef RESTRIDE_HAS_BYTE_SHUFFLE
  if constexpr (std::is_same_v<From, Bfloat16> && kIsFloat8<To>) {
    const auto a = load<Shorts>(from), b = load<Shorts>(from + kVector);
    const auto codes = pack_shorts<u8>(bfloat16_to_float8<To>(a), bfloat16_to_float8<To>(b));
    return store_collected<2>(to, with_signs<To>(codes, pack_shorts<i8>(a, b)));
  }
#endif
  Quartet x;
  load_block<From>(x, from);
  if constexpr (sizeof(From) == 1 && std::is_same_v<To, Bfloat16>) {  // nothing to round
    store_collected<2>(to, pack_ints((Ints)x[0] >> 16, (Ints)x[1] >> 16));
    store_collected<2>(to + kVector, pack_ints((Ints)x[2] >> 16, (Ints)x[3] >> 16));
  } else {
    store_block<To>(to, x);
  }
}

template <class To, class From>
void cast_small(char* dst, const char* src, Size count, Leads leads, const Operands& operands) {
  // The other pairs have simpler kernels for a plain cast.
  constexpr bool kHasOwnPlainCast =
      !std::is_same_v<To, From> && (std::is_class_v<To> || !std::is_integral_v<From>);
  if (kHasOwnPlainCast && !operands.scale.values && !operands.limit) {
    return for_each_value<sizeof(To), sizeof(From), kVector>(
        dst, src, count, leads, [](char* to, const char* from) RESTRIDE_INLINE_LAMBDA {
          cast_plainly<To, From>(to, from);
        });
  }
  const bool scales = operands.scale.values;
  if constexpr (std::is_same_v<To, float> && !std::is_class_v<From>) {
    if (scales && !operands.scale.step && !operands.shift.step && !operands.limit)
      return scale_by_numbers<To, From>(dst, src, count, leads, operands);
  }
  FactorReader<float, 4> scale(operands.scale), shift(scales ? operands.shift : Factors{});
  const Floats limit = Floats{} + float(operands.limit);
  const bool clamps = operands.limit, rounds = std::is_integral_v<To> && operands.rounds;
  const auto cast = [&](char* to, const char* from) RESTRIDE_INLINE_LAMBDA {
    Quartet x;
    load_block<From>(x, from);
    if (scales) {
      const char *const a = scale.take(), *const b = shift.take();
      RESTRIDE_UNROLL
      for (int i = 0; i < 4; ++i)
        x[i] = x[i] * load<Floats>(a + i * kVector) + load<Floats>(b + i * kVector);
    }
    if (clamps) {
      RESTRIDE_UNROLL
      for (Floats& v : x) v = greater(-limit, lesser(limit, v));  // in this order, NaN gets through
    }
    if (rounds) {
      constexpr float kWhole = 0x1.8p23f;  // adding it leaves no room for a fraction
      RESTRIDE_UNROLL
      for (Floats& v : x) v = (v + kWhole) - kWhole;
    }
    store_block<To>(to, x);
  };
  for_each_value<sizeof(To), sizeof(From), kVector>(dst, src, count, leads, cast);
}

}  // namespace
}  // namespace restride
