// Quantising and dequantising whole arrays, on the engine's threads. These throw std::bad_alloc.
#pragma once

#include "copy/copy.h"
#include "quantize/kernels.h"

namespace restride::quantize {

// The least piece of a row of codes.
struct Packing {
  Size values, bytes;

  Size bytes_of(Size count) const { return count / values * bytes; }
};
Packing packing_of(Codes codes);

inline bool holds_scales(Codes codes) { return codes >= Codes::Q8_0; }

struct BlockAxis {
  Size extent, block;  // in values; a block is at most the extent, and the last may be short
  // Strides in bytes: between values, between bytes or rows of codes, and between blocks.
  Size values, data, scales, zeros;

  Size blocks() const { return (extent + block - 1) / block; }
};

struct Part {
  char* first;  // null if there is no such part
  ElementType type;
};

// An array, both as values and as codes. No extent is zero, and the last is whole pieces.
struct BlockedArray {
  SmallVector<BlockAxis> axes;
  Codes codes = Codes::Int8;
  char* data = nullptr;
  Part values{}, scales{}, zeros{};
  float global_scale = 1;
};

// Null if there is no such scheme.
const Encoder* find_encoder(Codes codes, Rule rule, const Settings& settings);

// Of the values, as a float32. NaN if there is one.
float largest_magnitude(const BlockedArray& array, const Settings& settings);

// Fills the codes and the scales, which are dense, and returns Findings. If the array is one block,
// a `largest` that is not negative stands for its largest magnitude.
int quantize(const BlockedArray& array, const Encoder& encoder, float largest,
             const Settings& settings);

// Fills the values, which overlap nothing.
void dequantize(const BlockedArray& array, const Settings& settings);

}  // namespace restride::quantize
