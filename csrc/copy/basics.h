// Sizes and element types. Kernels include this, so it holds no code that could be shared
// between instruction sets at link time.
#pragma once

#include <cstddef>
#include <cstdint>

namespace restride {

using Size = std::ptrdiff_t;

constexpr Size kLine = 64;  // bytes in the smallest cache line; this machine's are in `Tuning`

constexpr Size kPage = 4096;  // in the smallest page, likewise

// In the order of ENGINE_DTYPES in _core/dtypes.py.
enum class Scalar : int {
  Bool,
  Int8,
  Uint8,
  Int16,
  Uint16,
  Int32,
  Uint32,
  Int64,
  Uint64,
  Float32,
  Float64,
  Float16,
  Bfloat16,
  E4m3fn,
  E4m3fnuz,
  E5m2,
  E5m2fnuz,
  E2m1fn,
  E8m0fnu,
  Int4,
  Uint4,
  Complex64,
  Complex128,
  Bytes,  // opaque: can be moved, never cast
};

constexpr int kMachineScalars = 11;  // Bool to Float64: what the processor casts by itself
constexpr int kNarrowScalars = 4;    // E2m1fn to Uint4
constexpr int kScalars = static_cast<int>(Scalar::Bytes);

struct ElementType {
  Scalar scalar;
  Size size;
  bool is_swapped;
};

struct CastOptions {
  bool saturate;
  bool round_to_nearest;
  Size factor_size = 0;  // 4 or 8: values are scaled and shifted in float32 or float64
};

}  // namespace restride
