// The rules for values, one value at a time. There are no branches, so that loops vectorise.
#pragma once

#include <type_traits>

#include "copy/kernels/simd.h"

namespace restride {
namespace {

enum class Flag : u8 {};  // a bool as stored: any byte but zero is true

template <class To, class From>
RESTRIDE_INLINE To clamp_integer(From x) {
  if constexpr (i64{kLowest<From>} < i64{kLowest<To>}) x = greater(x, From(kLowest<To>));
  if constexpr (u64{kHighest<From>} > u64{kHighest<To>}) x = lesser(x, From(kHighest<To>));
  return To(x);
}

// Truncates; out of range clamps, and NaN gives 0.
template <class To, class From>
RESTRIDE_INLINE To float_to_integer(From x) {
  x = x == x ? x : From(0);
  x = greater(x, From(kLowest<To>));
  if constexpr (std::numeric_limits<To>::digits <= std::numeric_limits<From>::digits) {
    x = lesser(x, From(kHighest<To>));
    if constexpr (sizeof(To) < 4) return To(i32(x));
    return To(x);
  } else {
    constexpr From kTooLarge = From(kHighest<To> / 2 + 1) * 2;
    constexpr From kLargest = kTooLarge * (1 - std::numeric_limits<From>::epsilon() / 2);
    return To(lesser(x, kLargest)) | (x >= kTooLarge ? kHighest<To> : To(0));
  }
}

// Clears the low `kBits` bits, and sets the next one if any of them was set.
template <int kBits>
RESTRIDE_INLINE u64 round_to_odd(u64 bits) {
  constexpr u64 kLow = (u64{1} << kBits) - 1;
  return (bits | ((bits & kLow) + kLow)) & ~kLow;
}

// An integer of 64 bits that float64 holds exactly, and that rounds to float32 just as x would.
template <class T>
RESTRIDE_INLINE T to_odd_53_bits(T x) {
  constexpr u64 kExact = u64{1} << 52;
  const bool is_exact = (u64(x) + (std::is_signed_v<T> ? kExact : 0)) >> 53 == 0;
  return is_exact ? x : T(round_to_odd<11>(u64(x)));
}

#if defined(__x86_64__) && !defined(__AVX512DQ__)
constexpr bool kCastsLongVectors = false;  // between floats and integers of 64 bits
#else
constexpr bool kCastsLongVectors = true;
#endif

// Each half goes into the significand of a float64, and their sum rounds once.
template <class From>
RESTRIDE_INLINE double halves_to_float64(From x) {
  constexpr u64 kSign = std::is_signed_v<From> ? u64{1} << 31 : 0;
  const double high = bit_cast<double>((u64(x) >> 32) ^ (0x4530000000000000 | kSign));
  const double low = bit_cast<double>((u64(x) & 0xFFFFFFFF) | 0x4330000000000000);
  return (high - (0x1p84 + 0x1p52 + kSign * 0x1p32)) + low;
}

template <class To, class From, bool kSaturate>
RESTRIDE_INLINE To convert(From x) {
  if constexpr (std::is_same_v<From, Flag>) {
    return To(lesser(u8(x), u8(1)));
  } else if constexpr (std::is_same_v<To, Flag>) {
    return Flag(x != From(0));
  } else if constexpr (std::is_floating_point_v<To>) {
    if constexpr (std::is_integral_v<From> && sizeof(From) == 8 && !kCastsLongVectors)
      return To(halves_to_float64(sizeof(To) == 8 ? x : to_odd_53_bits(x)));
    return To(x);
  } else if constexpr (std::is_floating_point_v<From>) {
    return float_to_integer<To>(x);
  } else if constexpr (kSaturate) {
    return clamp_integer<To>(x);
  } else {
    return To(x);
  }
}

// A float32 that rounds to every small float just as x itself would.
template <class From>
RESTRIDE_INLINE float to_odd_float32(From x) {
  if constexpr (std::is_same_v<From, double>) {
    // 13 fraction bits are enough for float16, and stay exact down to bfloat16's subnormals.
    return float(bit_cast<double>(round_to_odd<52 - 13>(bit_cast<u64>(x))));
  } else if constexpr (sizeof(From) == 8) {
    return to_odd_float32(convert<double, From, false>(to_odd_53_bits(x)));
  } else if constexpr (sizeof(From) == 4 && std::is_integral_v<From>) {
    return to_odd_float32(double(x));
  } else {
    return convert<float, From, false>(x);
  }
}

template <class T>
RESTRIDE_INLINE T round_to_nearest(T x) {
  // Adding this pushes the fraction out of the significand. Larger values have no fraction.
  constexpr T kWhole = 1 / std::numeric_limits<T>::epsilon();
  const T push = x < 0 ? -kWhole : kWhole;
  return (x < 0 ? -x : x) < kWhole ? (x + push) - push : x;
}

// A value is read before its own result is written, and no other: so a cast may work in place.
template <Size kTo, Size kFrom, Size kGroup, class Cast>
RESTRIDE_INLINE void cast_block(char* dst, const char* src, Cast& cast) {
  if constexpr (kGroup == 1) {
    RESTRIDE_INDEPENDENT(kTo > kFrom ? kTo : kFrom)
    for (Size i = 0; i < kCastBlock; ++i) cast(dst + i * kTo, src + i * kFrom);
  } else if constexpr (kGroup < kVector) {
    RESTRIDE_UNROLL
    for (Size i = 0; i < kCastBlock; i += kGroup) cast(dst + i * kTo, src + i * kFrom);
  } else {  // long already: unrolling would only slow the build
    RESTRIDE_ROLLED
    for (Size i = 0; i < kCastBlock; i += kGroup) cast(dst + i * kTo, src + i * kFrom);
  }
}

// Reads a scale or a shift, kCount vectors at a time.
template <class T, int kCount>
class FactorReader {
 public:
  using V = Vector<T, kVector>;

  RESTRIDE_INLINE explicit FactorReader(Factors factors)
      : next_(factors.values), step_(factors.step ? sizeof repeated_ : 0) {
    if (step_ || !next_) return;
    RESTRIDE_UNROLL
    for (V& v : repeated_) v = splat<V>(load<T>(factors.values));
    next_ = reinterpret_cast<const char*>(repeated_);
  }

  RESTRIDE_INLINE const char* take() { return (next_ += step_) - step_; }

 private:
  const char* next_;
  const Size step_;
  V repeated_[kCount];
};

// Calls cast(dst, src) on every kGroup values, which take kFrom bytes each and give kTo.
template <Size kTo, Size kFrom, Size kGroup = 1, class Cast>
RESTRIDE_INLINE void for_each_value(char* dst, const char* src, Size count, Leads leads,
                                    Cast cast) {
  constexpr Size kBytes = kCastBlock * kTo;
  alignas(kLine) char block[kBytes];
  for (; count > 0; count -= kCastBlock, dst += kBytes, src += kCastBlock * kFrom) {
    if (leads.src) {
      RESTRIDE_UNROLL
      for (Size i = 0; i < kCastBlock * kFrom; i += kLine) prefetch(src + leads.src + i);
    }
    if (leads.dst) {
      RESTRIDE_UNROLL
      for (Size i = 0; i < kBytes; i += kLine) prefetch(dst + leads.dst + i);
    }
    cast_block<kTo, kFrom, kGroup>(leads.streams ? block : dst, src, cast);
    if (!leads.streams) continue;
    RESTRIDE_UNROLL
    for (Size i = 0; i < kBytes; i += kLine) stream_line(dst + i, block + i);
  }
}

}  // namespace
}  // namespace restride
