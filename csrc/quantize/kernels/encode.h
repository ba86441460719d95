// The arithmetic of each scheme: from a block's largest value to its scale, and from values to
// codes. docs/quantizing.md states it.
#pragma once

#include "quantize/kernels/floats.h"

namespace restride::quantize {
namespace {

// Calls find(x, scales) on each kVector of `factors`, which it changes. It returns the magnitudes
// that it has stored as float16, or zeros.
template <Size kScaleSize, class Find>
RESTRIDE_INLINE int for_each_largest(char* scales, float* factors, Size count, Find find) {
  constexpr i32 kPastFloat16 = 0x477FF000;  // 65520
  for (Size i = count; i % kVector; ++i) factors[i] = 0;
  Ints found{};
  for (Size i = 0; i < count; i += kVector) {
    Quartet x;
    load_block<float>(x, reinterpret_cast<const char*>(factors + i));
    for (const Floats& part : x) {
      const Ints magnitude = (Ints)part & kHighest<i32>;
      found |= ((magnitude > kInfinity32) & int{kFoundNan}) |
               ((magnitude == kInfinity32) & int{kFoundInfinity});
    }
    found |= (find(x, scales + i * kScaleSize) >= kPastFloat16) & int{kFoundTooLarge};
    store_block<float>(reinterpret_cast<char*>(factors + i), x);
  }
  int findings = 0;
  for (Size i = 0; i < kFloats; ++i) findings |= found[i];
  return findings;
}

// kRange is the distance from the lowest code to the highest.
template <int kRange>
int find_ratios(char* scales, float* factors, Size count, float) {
  return for_each_largest<4>(scales, factors, count, [](Quartet& x, char* to) {
    for (Floats& part : x) {
      part /= kRange / 2.0f;
      part = part == 0 ? Floats{} + 0x1p-23f : part;
    }
    store_block<float>(to, x);
    return Ints{};
  });
}

// kTop is the exponent of the largest code.
template <int kTop>
int find_powers_of_two(char* scales, float* factors, Size count, float) {
  return for_each_largest<1>(scales, factors, count, [](Quartet& x, char* to) {
    Ints codes[4];
    for (int i = 0; i < 4; ++i) {
      const Ints is_nan = x[i] != x[i], code = greater(((Ints)x[i] >> 23) - kTop, Ints{});
      codes[i] = code | (is_nan & 255);
      x[i] = (Floats)((254 - code) << 23 & ~is_nan);
    }
    store_collected<4>(to, pack_quarters<u8>([&](int i) { return codes[i]; }));
    return Ints{};
  });
}

int find_two_level_scales(char* scales, float* factors, Size count, float global_scale) {
  const float inverse = 1 / global_scale;
  return for_each_largest<1>(scales, factors, count, [=](Quartet& x, char* to) {
    Ints codes[4];
    for (int i = 0; i < 4; ++i) {
      const Floats wanted = x[i] / 6 / global_scale;
      // Only normal e4m3s are used, so rounding the bits is enough.
      const auto bits = (Ints)greater(lesser(wanted, Floats{} + 448), Floats{} + 0x1p-6f);
      const Ints rounded = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20;
      codes[i] = rounded - ((127 - E4m3fn::kBias) << 3);
      x[i] = inverse / (Floats)(rounded << 20);
    }
    store_collected<4>(to, pack_quarters<u8>([&](int i) { return codes[i]; }));
    return Ints{};
  });
}

// kExtreme is the code that a block's largest value gets.
template <int kExtreme>
int find_ggml_scales(char* scales, float* factors, Size count, float) {
  return for_each_largest<2>(scales, factors, count, [](Quartet& x, char* to) {
    Ints largest{};
    for (Floats& part : x) part /= float(kExtreme);
    store_block<Float16>(to, x);
    for (Floats& part : x) {
      largest = greater(largest, (Ints)part & kHighest<i32>);
      const auto inverse = (Ints)(1 / part) & (part != 0);
      // ggml leaves the codes undefined if the inverse overflows. These give zeros, as it does.
      const Ints instead = Ints{} + (kExtreme < 0 ? kQuietNan : 0);
      part = (Floats)((inverse & kHighest<i32>) == kInfinity32 ? instead : inverse);
    }
    return largest;
  });
}

// Each of these gives the bytes for values `x` and their factors, in the order of `pack_quarters`.

struct DivideToInteger {
  static constexpr bool kTakesAnyBlock = true;
  static RESTRIDE_INLINE Bytes<kVector> encode(const Quartet& x, const Quartet& by) {
    return pack_quarters<i8>([&](int i) { return round_to_ints(x[i] / by[i]); });
  }
};

// Magnitudes stay under twice the largest code's, so only the codes need a clamp.
template <int kFraction, int kBias, u8 kLargest, u8 kSign, bool kDivides>
struct ToFloat {
  static constexpr bool kTakesAnyBlock = kDivides;
  static constexpr int kUnused = 7 - kFraction;

  // The code, shifted left by kUnused. Adding a float whose last place is the code's makes the
  // hardware round. The sum's high half then counts binades, and its low half the steps in one.
  static RESTRIDE_INLINE Ints code_of(Floats magnitude) {
    constexpr i32 kLeast = 128 - kBias, kDropped = 23 - kFraction;  // exponents
    constexpr i32 kCancelsBias = 0x10000 - ((kLeast + kDropped) << kFraction);
    const auto binade =
        greater((Floats)((Ints)magnitude & kInfinity32), (Floats)(Ints{} + (kLeast << 23)));
    const auto rounder = (Floats)((Words)binade + ((kDropped << 23) + kCancelsBias));
    return weigh_halves<1 << kUnused, 1>((Ints)(magnitude + rounder));
  }

  static RESTRIDE_INLINE Bytes<kVector> encode(const Quartet& x, const Quartet& by) {
    const auto code = [&](int i) RESTRIDE_INLINE_LAMBDA {
      const auto magnitude = (Floats)((Ints)x[i] & kHighest<i32>);
      return code_of(kDivides ? magnitude / by[i] : magnitude * by[i]);
    };
    const auto codes = pack_shorts<u8>(pack_ints(code(0), code(1)) >> kUnused,
                                       pack_ints(code(2), code(3)) >> kUnused);
    auto signs = pack_quarters<i8>([&](int i) { return (Ints)x[i]; });
    if (kSign != 0x80) signs = (Bytes<kVector>)((Vector<i8, kVector>)signs < 0);
    return lesser(codes, Bytes<kVector>{} + kLargest) | (signs & kSign);
  }
};
template <bool kDivides>
using ToE4m3 = ToFloat<3, 7, 126, 0x80, kDivides>;
using ToE2m1 = ToFloat<1, 1, 7, 8, false>;

// A tie goes away from zero.
struct ToQ8 {
  static constexpr bool kTakesAnyBlock = false;
  static RESTRIDE_INLINE Bytes<kVector> encode(const Quartet& x, const Quartet& by) {
    constexpr i32 kUnderHalf = 0x3EFFFFFF;
    return pack_quarters<i8>([&](int i) {
      return to_ints(x[i] * by[i] + (Floats)(((Ints)x[i] & kLowest<i32>) | kUnderHalf));
    });
  }
};

struct ToQ4 {
  static constexpr bool kTakesAnyBlock = false;
  static RESTRIDE_INLINE Bytes<kVector> encode(const Quartet& x, const Quartet& by) {
    const auto codes = pack_quarters<u8>([&](int i) { return to_ints(x[i] * by[i] + 8.5f); });
    return lesser(codes, Bytes<kVector>{} + 15);
  }
};

template <class Method, class From, bool kPerValue>
RESTRIDE_INLINE void encode_steps(char* out, const char* src, Size count, BlockFactors factors,
                                  Ahead ahead) {
  constexpr Size kBytes = kVector * sizeof(From);
  for (Size first = 0; first < count; first += kVector, src += kBytes) {
    RESTRIDE_UNROLL
    for (Size i = 0; i < kBytes; i += kLine) {
      prefetch(reinterpret_cast<const char*>(ahead.first));
      if (kBytes >= kLine || first & kVector) ahead.first += ahead.step;
    }
    prefetch(ahead.codes + first);
    Quartet x, by;
    load_block<From>(x, src);
    RESTRIDE_UNROLL
    for (int i = 0; i < 4; ++i)
      by[i] = factors_at<kPerValue>(factors.scales, factors.shift, first, i * kFloats);
    store_collected<4>(out + first, Method::encode(x, by));
  }
}

template <class Method, class From>
void encode(char* out, const char* src, Size count, BlockFactors factors, Ahead ahead) {
  if constexpr (Method::kTakesAnyBlock) {
    if (!factors.shift) return encode_steps<Method, From, true>(out, src, count, factors, ahead);
  }
  encode_steps<Method, From, false>(out, src, count, factors, ahead);
}

}  // namespace
}  // namespace restride::quantize
