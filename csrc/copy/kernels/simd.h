// Vectors, and the few operations that differ by instruction set.
//
// Everything under kernels/ is in an unnamed namespace and calls no library templates: the linker
// must never swap one instruction set's copy of a function for another's.
#pragma once

#include <limits>
#include <utility>

#include "copy/kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "Restride supports x86-64 and aarch64"
#endif

#define RESTRIDE_INLINE inline __attribute__((always_inline))
#define RESTRIDE_INLINE_LAMBDA __attribute__((always_inline))
#define RESTRIDE_UNROLL _Pragma("GCC unroll 16")
// For a loop of few steps, which Clang would unroll at a greater cost than it saves.
#define RESTRIDE_ROLLED _Pragma("GCC unroll 1")
#define RESTRIDE_PRAGMA(text) _Pragma(#text)

// RESTRIDE_INDEPENDENT comes before a loop over kCastBlock values, of `size` bytes on their wider
// side, whose steps may run in any order.
#if defined(__clang__)
#define RESTRIDE_PERMUTE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
// Left alone, Clang unrolls such a loop first, and then fears overlap too much to vectorise it.
#define RESTRIDE_INDEPENDENT(size)                                    \
  RESTRIDE_PRAGMA(clang loop vectorize(assume_safety) unroll(disable) \
                      interleave_count(vectors_abreast(size)))
#pragma clang diagnostic ignored "-Wpass-failed"  // some casts have no vector form
#else
#define RESTRIDE_PERMUTE(a, b, ...) __builtin_shuffle(a, b, decltype(a == b){__VA_ARGS__})
#define RESTRIDE_INDEPENDENT(size) _Pragma("GCC ivdep")
#endif

namespace restride {
namespace {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i8 = std::int8_t;
using i16 = std::int16_t;
using i32 = std::int32_t;
using i64 = std::int64_t;

template <class T>
constexpr T kLowest = std::numeric_limits<T>::lowest();
template <class T>
constexpr T kHighest = std::numeric_limits<T>::max();

#if defined(__AVX512BW__)
constexpr int kVector = 64;
#elif defined(__AVX2__)
constexpr int kVector = 32;
#else
constexpr int kVector = 16;
#endif

// How many vectors an independent loop takes in one step.
constexpr int vectors_abreast(Size size) {
  return size * kCastBlock < 8 * kVector ? size * kCastBlock / kVector : 8;
}

template <class T, int kBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};
template <class T, int kBytes>
using Vector = typename VectorOf<T, kBytes>::type;
template <int kBytes>
using Bytes = Vector<u8, kBytes>;

// Clang forgets that a memcpy was in an independent loop, and GCC 12 crashes on this struct.
template <class T>
struct __attribute__((packed, may_alias)) Unaligned {
  T value;
};

template <class T>
RESTRIDE_INLINE T load(const void* from) {
#if defined(__clang__)
  return static_cast<const Unaligned<T>*>(from)->value;
#else
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
#endif
}

template <class T>
RESTRIDE_INLINE void store(void* to, T value) {
#if defined(__clang__)
  static_cast<Unaligned<T>*>(to)->value = value;
#else
  __builtin_memcpy(to, &value, sizeof value);
#endif
}

template <class To, class From>
RESTRIDE_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

// Unlike a sum with zero, this keeps the sign of a zero.
template <class V, class T>
RESTRIDE_INLINE V splat(T value) {
  return value - V{};
}

template <class T>
RESTRIDE_INLINE T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
RESTRIDE_INLINE T greater(T a, T b) {
  return a > b ? a : b;
}

// Hides where a pointer came from. Compilers that see a walk over many rows give each row a pointer
// of its own, and have to keep those on the stack.
template <class T>
RESTRIDE_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// The same for a vector, where Clang would merge two quick steps into a slow one.
template <class V>
RESTRIDE_INLINE V opaque(V vector) {
#if defined(__x86_64__)
  asm("" : "+v"(vector));
#endif
  return vector;
}

// Any address will do, mapped or not.
RESTRIDE_INLINE void prefetch(const char* address) { __builtin_prefetch(address, 0, 3); }

RESTRIDE_INLINE void copy_line(char* to, const char* from) {
  RESTRIDE_UNROLL
  for (Size i = 0; i < kLine; i += kVector) store(to + i, load<Bytes<kVector>>(from + i));
}

// Each 16-byte lane comes from its own address. That costs a load, and saves a shuffle.
template <int kBytes, class AddressOfLane>
RESTRIDE_INLINE Bytes<kBytes> load_lanes(AddressOfLane address) {
#if defined(__AVX512BW__)
  if constexpr (kBytes == 64) {
    __m512i lanes = _mm512_castsi128_si512(load<__m128i>(address(0)));
    lanes = _mm512_inserti32x4(lanes, load<__m128i>(address(1)), 1);
    lanes = _mm512_inserti32x4(lanes, load<__m128i>(address(2)), 2);
    return (Bytes<64>)_mm512_inserti32x4(lanes, load<__m128i>(address(3)), 3);
  }
#endif
#if defined(__AVX2__)
  if constexpr (kBytes == 32) {
    const __m256i low = _mm256_castsi128_si256(load<__m128i>(address(0)));
    return (Bytes<32>)_mm256_inserti128_si256(low, load<__m128i>(address(1)), 1);
  }
#endif
  if constexpr (kBytes == 16) return load<Bytes<16>>(address(0));
}

template <int kBytes>
RESTRIDE_INLINE Bytes<kBytes> load_lanes(const char* from, Size step) {
  return load_lanes<kBytes>([=](int lane) RESTRIDE_INLINE_LAMBDA { return from + lane * step; });
}

RESTRIDE_INLINE void store_lanes(char* to, [[maybe_unused]] Size step, Bytes<kVector> value) {
#if defined(__AVX512BW__)
  const auto quads = (Vector<u64, 64>)value;
  store(to, Vector<u64, 16>{quads[0], quads[1]});
  store(to + step, _mm512_maskz_extracti32x4_epi32(0xF, (__m512i)value, 1));
  store(to + 2 * step, _mm512_maskz_extracti32x4_epi32(0xF, (__m512i)value, 2));
  store(to + 3 * step, _mm512_maskz_extracti32x4_epi32(0xF, (__m512i)value, 3));
#elif defined(__AVX2__)
  store(to, _mm256_castsi256_si128((__m256i)value));
  store(to + step, _mm256_extracti128_si256((__m256i)value, 1));
#else
  store(to, value);
#endif
}

// Stores the first lane of each of n vectors, then the second of each, and so on.
template <int n, int kBytes>
RESTRIDE_INLINE void store_by_lanes(char* to, const Bytes<kBytes> (&v)[n]) {
  RESTRIDE_UNROLL
  for (int i = 0; i < n; ++i) {
    if constexpr (kBytes == 16) {
      store(to + 16 * i, v[i]);
    } else {  // two lanes at a time
      static_assert(kBytes == 32);
      using Quads = Vector<u64, kBytes>;
      const auto a = (Quads)v[2 * i % n], b = (Quads)v[(2 * i + 1) % n];
      store(to + 32 * i, 2 * i + 1 < n ? RESTRIDE_PERMUTE(a, b, 0, 1, 4, 5)
                         : 2 * i < n   ? RESTRIDE_PERMUTE(a, b, 0, 1, 6, 7)
                                       : RESTRIDE_PERMUTE(a, b, 2, 3, 6, 7));
    }
  }
}

// `to` is aligned to a vector.
RESTRIDE_INLINE void store_past_cache(char* to, Bytes<kVector> value) {
#if defined(__AVX512BW__)
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), (__m512i)value);
#elif defined(__AVX2__)
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), (__m256i)value);
#elif defined(__x86_64__)
  _mm_stream_si128(reinterpret_cast<__m128i*>(to), (__m128i)value);
#else
  store(to, value);  // Arm cores notice whole lines being written, and stream by themselves.
#endif
}

RESTRIDE_INLINE void stream_line(char* line, const char* data) {
  RESTRIDE_UNROLL
  for (Size i = 0; i < kLine; i += kVector)
    store_past_cache(line + i, load<Bytes<kVector>>(data + i));
}

RESTRIDE_INLINE void fence_streamed_stores() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

#if defined(__AVX2__) || defined(__aarch64__)
#define RESTRIDE_HAS_BYTE_SHUFFLE 1
#define RESTRIDE_HAS_FLOAT16 1

// Within each lane, result byte i is value[pick[i]], or zero where pick[i] is 0x80.
template <int kBytes>
RESTRIDE_INLINE Bytes<kBytes> pick_bytes(Bytes<kBytes> value, Bytes<kBytes> pick) {
#if defined(__AVX512BW__)
  if constexpr (kBytes == 64) return (Bytes<64>)_mm512_shuffle_epi8((__m512i)value, (__m512i)pick);
#endif
#if defined(__AVX2__)
  if constexpr (kBytes == 32) return (Bytes<32>)_mm256_shuffle_epi8((__m256i)value, (__m256i)pick);
  if constexpr (kBytes == 16) return (Bytes<16>)_mm_shuffle_epi8((__m128i)value, (__m128i)pick);
#else
  return (Bytes<16>)vqtbl1q_u8((uint8x16_t)value, (uint8x16_t)pick);
#endif
}
#endif

}  // namespace
}  // namespace restride
