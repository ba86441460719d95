// All that differs between OpenCL C 1.2 and CUDA. The other files use only these names.

#ifdef __OPENCL_VERSION__

typedef uchar u8;
typedef ushort u16;
typedef uint u32;
typedef ulong u64;
typedef long i64;

#define KERNEL __kernel
#define INLINE static inline __attribute__((always_inline))
#define GLOBAL __global
#define SHARED __local
#define IN_SHARED __local
#define CONSTANT __constant
#define RESTRICT restrict
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define GROUP_ID ((u32)get_group_id(0))
#define LOCAL_ID ((u32)get_local_id(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)

// Passed by value, Intel's and AMD's compilers would copy it into each thread's scratch memory.
#define LARGE_PARAMETER(Type) __constant Type* restrict
#define POINTER_TO(large_parameter) (large_parameter)

INLINE int leading_zeros32(u32 x) { return (int)clz(x); }
INLINE int leading_zeros64(u64 x) { return (int)clz(x); }
INLINE u32 bits_of(float x) { return as_uint(x); }
INLINE float float_of(u32 bits) { return as_float(bits); }
INLINE float absolute(u32 bits) { return fabs(as_float(bits)); }

#if WORK_WIDTH
#pragma OPENCL FP_CONTRACT OFF
INLINE u64 high_product64(u64 a, u64 b) { return mul_hi(a, b); }
INLINE u32 product32(u32 a, u32 b) { return as_uint(as_float(a) * as_float(b)); }
INLINE u32 sum32(u32 a, u32 b) { return as_uint(as_float(a) + as_float(b)); }
#endif

#if WORK_WIDTH == 64 && HAS_FLOAT64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
INLINE u64 product64(u64 a, u64 b) { return as_ulong(as_double(a) * as_double(b)); }
INLINE u64 sum64(u64 a, u64 b) { return as_ulong(as_double(a) + as_double(b)); }
#endif

#else

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define KERNEL extern "C" __global__
#define INLINE __device__ __forceinline__
#define GLOBAL
#define SHARED __shared__
#define IN_SHARED
#define CONSTANT const
#define RESTRICT __restrict__
#define ALIGNED(bytes) alignas(bytes)
#define GROUP_ID blockIdx.x
#define LOCAL_ID threadIdx.x
#define BARRIER() __syncthreads()

// CUDA's parameters are in constant memory already.
#define LARGE_PARAMETER(Type) const Type
#define POINTER_TO(large_parameter) (&large_parameter)

INLINE int leading_zeros32(u32 x) { return __clz((int)x); }
INLINE int leading_zeros64(u64 x) { return __clzll((i64)x); }
INLINE u32 bits_of(float x) { return __float_as_uint(x); }
INLINE float float_of(u32 bits) { return __uint_as_float(bits); }
INLINE float absolute(u32 bits) { return fabsf(__uint_as_float(bits)); }

// The compiler would fuse `*` and `+`, but never these.
#if WORK_WIDTH
INLINE u64 high_product64(u64 a, u64 b) { return __umul64hi(a, b); }
INLINE u32 product32(u32 a, u32 b) { return bits_of(__fmul_rn(float_of(a), float_of(b))); }
INLINE u32 sum32(u32 a, u32 b) { return bits_of(__fadd_rn(float_of(a), float_of(b))); }

INLINE u64 product64(u64 a, u64 b) {
  return __double_as_longlong(__dmul_rn(__longlong_as_double(a), __longlong_as_double(b)));
}

INLINE u64 sum64(u64 a, u64 b) {
  return __double_as_longlong(__dadd_rn(__longlong_as_double(a), __longlong_as_double(b)));
}
#endif

// Conversions that round to nearest even and keep subnormals. Those to float8 saturate. A NaN
// becomes a positive one. Elsewhere number.cl does without them.
#if __CUDA_ARCH__ >= 800
#define CONVERTS_HALVES 1

INLINE u32 float_to_half(float x, int is_bfloat) {
  u32 pair;
  if (is_bfloat) asm("cvt.rn.bf16x2.f32 %0, 0f00000000, %1;" : "=r"(pair) : "f"(x));
  if (!is_bfloat) asm("cvt.rn.f16x2.f32 %0, 0f00000000, %1;" : "=r"(pair) : "f"(x));
  return pair;
}

INLINE float half_to_float(u32 code) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((u16)code));
  return x;
}
#endif

// CUDA 12.0 has them only from sm_90.
#if __CUDA_ARCH__ >= (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ > 1200 ? 890 : 900)
#define CONVERTS_FLOAT8 1

INLINE u32 float_to_float8(float x, int is_e5m2) {
  u16 pair;
  if (is_e5m2) asm("cvt.rn.satfinite.e5m2x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(x));
  if (!is_e5m2) asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(x));
  return pair;
}

INLINE u32 e4m3_to_half(u32 code) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((u16)code));
  return pair;
}
#endif

#endif

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))
