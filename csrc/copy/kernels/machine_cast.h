// Casts of dense runs among the types that the processor has, left to the compiler to vectorise.
#pragma once

#include "copy/kernels/number.h"

namespace restride {
namespace {

template <class To, class From, To (*kFunction)(From)>
void map_values(char* dst, const char* src, Size count, Leads leads, const Operands&) {
  for_each_value<sizeof(To), sizeof(From)>(dst, src, count, leads, [](char* to, const char* from) {
    store<To>(to, kFunction(load<From>(from)));
  });
}

template <class To, class From, class Function>
RESTRIDE_INLINE void map_block(char* dst, const char* src, Function function) {
  RESTRIDE_INDEPENDENT(sizeof(To) > sizeof(From) ? sizeof(To) : sizeof(From))
  for (Size i = 0; i < kCastBlock; ++i)
    store<To>(dst + i * sizeof(To), function(load<From>(src + i * sizeof(From))));
}

// Whether a block of floats all lie within an int's range, or within its positive half.
template <class T, bool kMayBeNegative>
RESTRIDE_INLINE bool are_all_small(const char* values) {
  // The words that hold the signs and exponents are ordered as the magnitudes are.
  using Words = Vector<u32, kVector>;
  constexpr u32 kTooLarge = sizeof(T) == 4 ? 0x4F000000 : 0x41E00000;
  Words largest{};
  RESTRIDE_UNROLL
  for (Size i = 0; i < kCastBlock * Size(sizeof(T)); i += kVector) {
    const Words words = load<Words>(values + i);
    largest = greater(largest, kMayBeNegative ? words + words : words);
  }
  const auto is_large = (Vector<u64, kVector>)(largest >= kTooLarge << kMayBeNegative);
  u64 any = 0;
  RESTRIDE_UNROLL
  for (int i = 0; i < kVector / 8; ++i) any |= is_large[i];
  return (sizeof(T) == 8 ? any >> 32 : any) == 0;
}

// Most floats that become integers are small ones. Every instruction set has a vector cast for
// those, and they can be clamped as integers, which is cheaper.
template <class To, class From>
void floats_to_integers(char* dst, const char* src, Size count, Leads leads, const Operands&) {
  const auto cast = [](char* to, const char* from) RESTRIDE_INLINE_LAMBDA {
    constexpr bool kClamps = sizeof(To) < 4, kMayBeNegative = kClamps || std::is_signed_v<To>;
    if (are_all_small<From, kMayBeNegative>(from))
      return map_block<To, From>(to, from,
                                 [](From x) { return convert<To, i32, kClamps>(i32(x)); });
    map_block<To, From>(to, from, [](From x) { return float_to_integer<To>(x); });
  };
  for_each_value<sizeof(To), sizeof(From), kCastBlock>(dst, src, count, leads, cast);
}

// Likewise, most integers of 64 bits would fit in 32.
template <class From>
void long_integers_to_floats(char* dst, const char* src, Size count, Leads leads, const Operands&) {
  const auto cast = [](char* to, const char* from) RESTRIDE_INLINE_LAMBDA {
    constexpr u64 kBias = std::is_signed_v<From> ? u64{1} << 31 : 0;
    u64 bits = 0;
    for (Size i = 0; i < kCastBlock; ++i) bits |= load<u64>(from + 8 * i) + kBias;
    if (bits >> (kBias ? 32 : 31))
      return map_block<float, From>(to, from,
                                    [](From x) { return convert<float, From, false>(x); });
    map_block<float, From>(to, from, [](From x) { return float(i32(x)); });
  };
  for_each_value<sizeof(float), sizeof(From), kCastBlock>(dst, src, count, leads, cast);
}

template <class T>
void clamp_values(char* dst, const char* src, Size count, Leads leads, const Operands& operands) {
  const T high = T(operands.limit);
  for_each_value<sizeof(T), sizeof(T)>(dst, src, count, leads, [=](char* to, const char* from) {
    store(to, greater(-high, lesser(high, load<T>(from))));  // in this order, NaN gets through
  });
}

// The everyday `x * a + b`, with both numbers in registers.
template <class To, class From>
RESTRIDE_INLINE void scale_by_numbers(char* dst, const char* src, Size count, Leads leads,
                                      const Operands& operands) {
  const To scale = load<To>(operands.scale.values), shift = load<To>(operands.shift.values);
  for_each_value<sizeof(To), sizeof(From)>(dst, src, count, leads, [=](char* to, const char* from) {
    store<To>(to, convert<To, From, false>(load<From>(from)) * scale + shift);
  });
}

template <class From>
void scale_as_float64(char* dst, const char* src, Size count, Leads leads,
                      const Operands& operands) {
  if (!operands.scale.step && !operands.shift.step)
    return scale_by_numbers<double, From>(dst, src, count, leads, operands);
  FactorReader<double, kCastBlock * 8 / kVector> scales(operands.scale), shifts(operands.shift);
  for_each_value<sizeof(double), sizeof(From), kCastBlock>(
      dst, src, count, leads, [&](char* to, const char* from) {
        const char *const scale = scales.take(), *const shift = shifts.take();
        RESTRIDE_INDEPENDENT(sizeof(double))
        for (Size i = 0; i < kCastBlock; ++i) {
          const double value = convert<double, From, false>(load<From>(from + i * sizeof(From)));
          store(to + 8 * i, value * load<double>(scale + 8 * i) + load<double>(shift + 8 * i));
        }
      });
}

template <class T>
void real_parts(char* dst, const char* src, Size count, Leads leads, const Operands&) {
  for_each_value<sizeof(T), 2 * sizeof(T)>(
      dst, src, count, leads, [](char* to, const char* from) { store(to, load<T>(from)); });
}

template <class T>
void add_imaginary_parts(char* dst, const char* src, Size count, Leads leads, const Operands&) {
  for_each_value<2 * sizeof(T), sizeof(T)>(dst, src, count, leads, [](char* to, const char* from) {
    store(to, load<T>(from));
    store(to + sizeof(T), T(0));
  });
}

template <class T>
void complex_to_bools(char* dst, const char* src, Size count, Leads leads, const Operands&) {
  for_each_value<1, 2 * sizeof(T)>(dst, src, count, leads, [](char* to, const char* from) {
    *to = char(load<T>(from) != 0) | char(load<T>(from + sizeof(T)) != 0);
  });
}

RESTRIDE_INLINE u16 swap16(u16 x) { return u16(x << 8 | x >> 8); }
RESTRIDE_INLINE u32 swap32(u32 x) { return __builtin_bswap32(x); }
RESTRIDE_INLINE u64 swap64(u64 x) { return __builtin_bswap64(x); }

}  // namespace
}  // namespace restride
