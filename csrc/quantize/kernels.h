// What each instruction set provides for quantised arrays. Kernels work on dense runs that stay in
// the first-level cache, so they add up instead of multiplying:
//
//   quantise:    measure -> find scales -> encode to bytes -> pack
//   dequantise:  unpack to a carrier (int8 or bfloat16) -> decode
#pragma once

#include "copy/basics.h"

namespace restride::quantize {

// How codes lie in memory. In the order of `Codes` in _quantize/schemes.py.
enum class Codes : int {
  Int8,
  E4m3,
  Int4,
  OffsetInt4,  // the value plus 8
  E2m1,
  Q8_0,  // this and the rest are ggml's, with the scales among the codes
  Q4_0,
  Q4_1,
  Q5_0,
  Q5_1,
  Q2_K,
  Q3_K,
  Q4_K,
  Q5_K,
  Q6_K,
};
constexpr int kCodes = static_cast<int>(Codes::Q6_K) + 1;

// How a block's largest value gives its scale. In the order of `Rule` in _quantize/schemes.py.
enum class Rule : int {
  Ratio,       // a float32, by which values are divided
  PowerOfTwo,  // an e8m0
  TwoLevel,    // an e4m3, times one float32 for the array
  Ggml,        // a float16
};
constexpr int kRules = static_cast<int>(Rule::Ggml) + 1;

// What the search for scales came across. As `Findings` in _quantize/host.py.
enum Findings : int { kFoundNan = 1, kFoundInfinity = 2, kFoundTooLarge = 4 };

constexpr int kValueTypes = 3;  // that kernels read and write: float32, float16 and bfloat16
constexpr Size kStep = 64;      // `encode` and `decode` take a multiple of this many values
constexpr Size kStrip = 4096;   // and `unpack` at most this many
constexpr Size kLead = 2048;    // bytes by which prefetches run ahead in a long run
constexpr int kLeastShift = 4;  // no vector holds more than 16 floats

// Value i has the factors at i >> shift. The shift is 0, or at least kLeastShift.
struct BlockFactors {
  const float* scales;
  const float* offsets;  // may be null
  int shift;
};

// What a kernel prefetches as it goes.
struct Ahead {
  std::uintptr_t first;  // one line for each line of values that it reads,
  Size step;
  const char* codes;  // and a byte for each value
};

// Arrays of floats and of scales are scratch, with room for kStep more.
struct Encoder {
  // Raises each of `largest` to the greatest magnitude in its block. NaN is above infinity.
  void (*measure[kValueTypes])(float* largest, const char* src, Size blocks, Size block);
  // Turns `factors` from the largest values into what `encode` needs, and returns Findings.
  int (*find_scales)(char* scales, float* factors, Size count, float global_scale);
  // Gives a byte for each value.
  void (*encode[kValueTypes])(char* out, const char* src, Size count, BlockFactors, Ahead);
  // Null if the bytes are the codes.
  void (*pack)(char* data, const char* bytes, const char* scales, Size count);
  Size scale_size;
  Size block;  // along a row, if the kernels fix it
};

struct Output {
  char* dst;
  bool streams;  // past the cache; then dst is a multiple of 16
};

struct Decoder {
  // Null if the codes are their own carrier. Only ggml's formats fill in the factors.
  void (*unpack)(char* carrier, float* scales, float* offsets, const char* data, Size count);
  // Prefetches `ahead_bytes` from `ahead` on the way.
  void (*decode[kValueTypes])(Output, const char* carrier, Size count, BlockFactors,
                              const char* ahead, Size ahead_bytes);
  Size carrier_size;
  int shift;  // of the factors that `unpack` gives
  bool has_offsets;
};

struct Census {
  Size zeros = 0, large = 0;
};

struct BlockKernels {
  Encoder encoders[kCodes][kRules];  // empty where there is no such scheme
  Decoder decoders[kCodes];
  // Multiplies by `by`, and clears the payloads of NaNs, which `decode` could round away.
  void (*prepare_factors)(float* factors, Size count, float by);
  // By the logarithm of an element's size. Large are those whose bits under `mask` reach `limit`.
  Census (*take_census[4])(const char* data, Size count, std::int64_t mask, std::int64_t limit);
  void (*fence)();  // makes streamed stores visible to other threads
};

}  // namespace restride::quantize
