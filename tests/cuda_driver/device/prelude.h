// As much of CUDA C++ as copy kernels need, for g++.
#pragma once

#include "grid.h"

#define __device__
#define __host__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static __attribute__((section("shared_memory")))

#pragma GCC visibility push(hidden)
extern Dim3 threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
#pragma GCC visibility pop

// Through memory, so that no compiler fuses a product with a sum.
template <typename T>
__forceinline__ T rounded_alone(volatile T x) {
  return x;
}
__forceinline__ float __fmul_rn(float a, float b) { return rounded_alone(a * b); }
__forceinline__ float __fadd_rn(float a, float b) { return rounded_alone(a + b); }
__forceinline__ double __dmul_rn(double a, double b) { return rounded_alone(a * b); }
__forceinline__ double __dadd_rn(double a, double b) { return rounded_alone(a + b); }
__forceinline__ long long __double_as_longlong(double x) {
  return __builtin_bit_cast(long long, x);
}
__forceinline__ double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
__forceinline__ unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

__forceinline__ float fabsf(float x) { return __builtin_fabsf(x); }
__forceinline__ int __clz(int x) { return x ? __builtin_clz(x) : 32; }
__forceinline__ int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
__forceinline__ unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
__forceinline__ float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }

namespace prelude {

template <typename T>
constexpr bool is_pointer = false;
template <typename T>
constexpr bool is_pointer<T*> = true;

template <auto function, typename Positions, typename... Types>
struct Thread;

template <unsigned long... positions>
struct Sequence {};

template <auto function, unsigned long... positions, typename... Types>
struct Thread<function, Sequence<positions...>, Types...> {
  static constexpr Parameter parameters[] = {{sizeof(Types), is_pointer<Types>}..., {}};
  static void run(void** arguments) { function(*static_cast<Types*>(arguments[positions])...); }
};

template <auto function, typename... Types>
constexpr Kernel describe(void (*)(Types...)) {
  using Own = Thread<function, Sequence<__integer_pack(sizeof...(Types))...>, Types...>;
  return {Own::run, Own::parameters, sizeof...(Types)};
}

}  // namespace prelude
