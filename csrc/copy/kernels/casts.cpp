// The casts of one instruction set, which the build names in RESTRIDE_ISA.
#include "copy/kernels/machine_cast.h"
#include "copy/kernels/narrow_cast.h"
#include "copy/kernels/small_cast.h"

namespace restride {
namespace {

template <class T>
constexpr int kIndex = int(std::is_same_v<T, Flag>       ? Scalar::Bool
                           : std::is_same_v<T, i8>       ? Scalar::Int8
                           : std::is_same_v<T, u8>       ? Scalar::Uint8
                           : std::is_same_v<T, i16>      ? Scalar::Int16
                           : std::is_same_v<T, u16>      ? Scalar::Uint16
                           : std::is_same_v<T, i32>      ? Scalar::Int32
                           : std::is_same_v<T, u32>      ? Scalar::Uint32
                           : std::is_same_v<T, i64>      ? Scalar::Int64
                           : std::is_same_v<T, u64>      ? Scalar::Uint64
                           : std::is_same_v<T, float>    ? Scalar::Float32
                           : std::is_same_v<T, double>   ? Scalar::Float64
                           : std::is_same_v<T, Float16>  ? Scalar::Float16
                           : std::is_same_v<T, Bfloat16> ? Scalar::Bfloat16
                           : std::is_same_v<T, E4m3fn>   ? Scalar::E4m3fn
                           : std::is_same_v<T, E4m3fnuz> ? Scalar::E4m3fnuz
                           : std::is_same_v<T, E5m2>     ? Scalar::E5m2
                                                         : Scalar::E5m2fnuz);

template <class To, class From>
constexpr void add_machine_cast(CastKernels& kernels) {
  constexpr bool kCanWrap = std::is_integral_v<From> && std::is_integral_v<To>;
  CastKernel& wrapping = kernels.between[0][kIndex<From>][kIndex<To>];
  CastKernel& saturating = kernels.between[1][kIndex<From>][kIndex<To>];
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    wrapping = saturating = floats_to_integers<To, From>;
  } else if constexpr (std::is_same_v<To, float> && std::is_integral_v<From> && sizeof(From) == 8 &&
                       !kCastsLongVectors) {
    wrapping = saturating = long_integers_to_floats<From>;
  } else {
    wrapping = map_values<To, From, convert<To, From, false>>;
    saturating = map_values<To, From, convert<To, From, kCanWrap>>;
  }
}

template <class From, class... To>
constexpr void add_machine_casts_from(CastKernels& kernels) {
  (add_machine_cast<To, From>(kernels), ...);
  kernels.to_odd_float32[kIndex<From>] = map_values<float, From, to_odd_float32<From>>;
  kernels.scale_as_float64[kIndex<From>] = scale_as_float64<From>;
}

template <class From, class... To>
constexpr void add_small_casts_from(CastKernels& kernels) {
  ((kernels.small[kIndex<From>][kIndex<To>] = cast_small<To, From>), ...);
}

template <class... Types>
constexpr void add_machine_casts(CastKernels& kernels) {
  (add_machine_casts_from<Types, Types...>(kernels), ...);
}

template <class... Types>
constexpr void add_small_casts(CastKernels& kernels) {
  (add_small_casts_from<Types, Types...>(kernels), ...);
}

template <class T>
constexpr void add_float_steps(CastKernels& kernels, int index) {
  kernels.clamp[index] = clamp_values<T>;
  kernels.round_to_nearest[index] = map_values<T, T, round_to_nearest<T>>;
  kernels.real_part[index] = real_parts<T>;
  kernels.add_imaginary[index] = add_imaginary_parts<T>;
  kernels.complex_to_bool[index] = complex_to_bools<T>;
}

constexpr void add_narrow_casts(CastKernels& kernels) {
  enum { kE2m1, kE8m0, kInt4, kUint4 };
  kernels.widen[kE2m1] = map_values<u16, u8, widen_e2m1>;
  kernels.widen[kE8m0] = map_values<u16, u8, widen_e8m0>;
  kernels.widen[kInt4] = map_values<i8, u8, widen_int4>;
  kernels.widen[kUint4] = map_values<u8, u8, low_nibble>;
  kernels.narrow[0][kE2m1] = kernels.narrow[1][kE2m1] = map_values<u8, float, to_e2m1>;
  kernels.narrow[0][kE8m0] = map_values<u8, float, to_e8m0<float, false>>;
  kernels.narrow[1][kE8m0] = map_values<u8, float, to_e8m0<float, true>>;
  kernels.narrow[0][kInt4] = kernels.narrow[0][kUint4] = kernels.widen[kUint4];
  kernels.narrow[1][kInt4] = map_values<u8, i8, clamp_to_int4>;
  kernels.narrow[1][kUint4] = map_values<u8, u8, clamp_to_uint4>;
  kernels.float64_to_e8m0[0] = map_values<u8, double, to_e8m0<double, false>>;
  kernels.float64_to_e8m0[1] = map_values<u8, double, to_e8m0<double, true>>;
}

constexpr CastKernels all_casts() {
  CastKernels kernels{};
  add_machine_casts<Flag, i8, u8, i16, u16, i32, u32, i64, u64, float, double>(kernels);
  add_small_casts<i8, u8, i16, u16, float, Float16, Bfloat16, E4m3fn, E4m3fnuz, E5m2, E5m2fnuz>(
      kernels);
  add_narrow_casts(kernels);
  add_float_steps<float>(kernels, 0);
  add_float_steps<double>(kernels, 1);
  kernels.swap_bytes[0] = map_values<u16, u16, swap16>;
  kernels.swap_bytes[1] = map_values<u32, u32, swap32>;
  kernels.swap_bytes[2] = map_values<u64, u64, swap64>;
  return kernels;
}

}  // namespace

namespace RESTRIDE_ISA {
extern const CastKernels kCasts;
constexpr CastKernels kCasts = all_casts();
}  // namespace RESTRIDE_ISA

}  // namespace restride
