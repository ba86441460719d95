// ggml's blocks, which hold their own scales. Each comment lists a block's fields, with their sizes
// in bytes. `d` scales the codes and `m` gives the minimum; both are float16.
#pragma once

#include "quantize/kernels/floats.h"

namespace restride::quantize {
namespace {

using Lane = Bytes<16>;
// Rows of 32 codes take one vector where it is wide enough.
constexpr int kRowPart = kVector < 32 ? kVector : 32;
using RowPart = Bytes<kRowPart>;

constexpr Size kSmallBlock = 32, kSuperBlock = 256;

// The float16 at `field` and at the same place in the following blocks.
RESTRIDE_INLINE void gather_float16s(float* out, const char* field, Size pitch, Size blocks) {
  u16 halves[kStrip / kSmallBlock + kFloats];
  RESTRIDE_UNROLL
  for (Size i = 0; i < blocks; ++i) halves[i] = load<u16>(field + i * pitch);
  store(halves + blocks, Bytes<2 * kFloats>{});
  for (Size i = 0; i < blocks; i += kFloats)
    store(out + i, load_float16s(reinterpret_cast<const char*>(halves + i)));
}

// d 2, codes 32.
void pack_q8_0(char* data, const char* bytes, const char* scales, Size count) {
  for (Size i = 0; i < count / kSmallBlock; ++i, data += 34) {
    __builtin_memcpy(data, scales + 2 * i, 2);
    for (Size j = 0; j < kSmallBlock; j += kRowPart)
      store(data + 2 + j, load<RowPart>(bytes + i * kSmallBlock + j));
  }
}

void unpack_q8_0(char* carrier, float* scales, float*, const char* data, Size count) {
  gather_float16s(scales, data, 34, count / kSmallBlock);
  for (Size i = 0; i < count; i += kSmallBlock, data += 34) {
    for (Size j = 0; j < kSmallBlock; j += kRowPart)
      store(carrier + i + j, load<RowPart>(data + 2 + j));
  }
}

// d 2, nibbles 16. The low halves are the first 16 codes, and the high halves the others.
void pack_q4_0(char* data, const char* bytes, const char* scales, Size count) {
  using Pairs = Vector<u16, 16>;
  for (Size i = 0; i < count / kSmallBlock; ++i, data += 18, bytes += kSmallBlock) {
    __builtin_memcpy(data, scales + 2 * i, 2);
    store(data + 2, load<Pairs>(bytes) | load<Pairs>(bytes + 16) << 4);
  }
}

// Byte i is 16 if bit i of the 16 at `from` is set.
RESTRIDE_INLINE Lane fifth_bits(const char* from) {
  constexpr Lane kBit = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
  const auto pair = (Lane)(Vector<u16, 16>{} + load<u16>(from));
  const Lane spread = RESTRIDE_PERMUTE(pair, pair, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1);
  return (Lane)((spread & kBit) == kBit) & 16;
}

// Q4_0, Q4_1, Q5_0 and Q5_1: d 2, m 2 or none, fifth bits 4 or none, nibbles 16. Without a minimum,
// the middle code means zero.
template <int kBits, bool kHasMinimum>
void unpack_small(char* carrier, float* scales, float* offsets, const char* data, Size count) {
  constexpr Size kFifths = kHasMinimum ? 4 : 2, kNibbles = kFifths + 4 * (kBits - 4);
  constexpr Size kBytes = kNibbles + 16;
  constexpr u8 kZero = kHasMinimum ? 0 : 1 << (kBits - 1);
  gather_float16s(scales, data, kBytes, count / kSmallBlock);
  if (kHasMinimum) gather_float16s(offsets, data + 2, kBytes, count / kSmallBlock);
  for (Size i = 0; i < count; i += kSmallBlock, data += kBytes) {
    const auto nibbles = load<Lane>(data + kNibbles);
    Lane low = nibbles & 15, high = nibbles >> 4;
    if constexpr (kBits == 5)
      low |= fifth_bits(data + kFifths), high |= fifth_bits(data + kFifths + 2);
    store(carrier + i, low - kZero);
    store(carrier + i + 16, high - kZero);
  }
}

// kCount bits of each byte, from bit `first` on, moved to bit kTo.
template <int kCount, int kTo = 0>
RESTRIDE_INLINE RowPart bits_at(const char* from, int first) {
  const auto pairs = load<Vector<u16, kRowPart>>(from);
  return (RowPart)(first > kTo ? pairs >> (first - kTo) : pairs << (kTo - first)) &
         u8(((1 << kCount) - 1) << kTo);
}

// The K formats. 256 codes are 8 rows of 32, and each group of 16 or 32 has a small integer by
// which d is multiplied, and perhaps one for m. `groups` gives those integers.

// groups 16 (a nibble for d, then one for m), two-bit codes 64, d 2, m 2.
struct Q2K {
  static constexpr Size kBytes = 84, kD = 80, kM = 82, kGroups = 16;
  static RESTRIDE_INLINE void groups(char* of_d, char* of_m, const char* block) {
    store(of_d, load<Lane>(block) & 15);
    store(of_m, load<Lane>(block) >> 4);
  }
  static RESTRIDE_INLINE RowPart codes(const char* block, int row) {
    return bits_at<2>(block + 16 + row / 4 * 32, row % 4 * 2);
  }
};

// third bits 32, two-bit codes 64, six-bit groups 12, d 2.
struct Q3K {
  static constexpr Size kBytes = 110, kD = 108, kM = -1, kGroups = 16;
  static RESTRIDE_INLINE void groups(char* of_d, char*, const char* block) {
    const u64 low = load<u64>(block + 96), tops = load<u32>(block + 104);
    const u64 high = tops | tops >> 2 << 32;
    const Vector<u64, 16> nibbles = {low, low >> 4}, pairs = {high << 4, high};
    store(of_d, (((Lane)nibbles & 15) | ((Lane)pairs & 0x30)) - 32);
  }
  static RESTRIDE_INLINE RowPart codes(const char* block, int row) {
    return (bits_at<2>(block + 32 + row / 4 * 32, row % 4 * 2) | bits_at<1, 2>(block, row)) - 4;
  }
};

// d 2, m 2, six-bit groups 12, fifth bits 32 or none, nibbles 128.
template <int kBits>
struct Q45K {
  static constexpr Size kNibbles = 16 + 32 * (kBits - 4);
  static constexpr Size kBytes = kNibbles + 128, kD = 0, kM = 2, kGroups = 8;
  static RESTRIDE_INLINE void groups(char* of_d, char* of_m, const char* block) {
    // The last four groups have nibbles of their own, and the top bits of the first four's bytes.
    const auto join = [](u32 first, u32 nibbles) {
      return (first & 0x3F3F3F3F) | u64{(nibbles & 0x0F0F0F0F) | (first >> 2 & 0x30303030)} << 32;
    };
    store(of_d, join(load<u32>(block + 4), load<u32>(block + 12)));
    store(of_m, join(load<u32>(block + 8), load<u32>(block + 12) >> 4));
  }
  static RESTRIDE_INLINE RowPart codes(const char* block, int row) {
    const RowPart low = bits_at<4>(block + kNibbles + row / 2 * 32, row % 2 * 4);
    return kBits == 5 ? low | bits_at<1, 4>(block + 16, row) : low;
  }
};

// nibbles 128, top two bits 64, groups 16 (signed), d 2.
struct Q6K {
  static constexpr Size kBytes = 210, kD = 208, kM = -1, kGroups = 16;
  static RESTRIDE_INLINE void groups(char* of_d, char*, const char* block) {
    store(of_d, load<Lane>(block + 192));
  }
  static RESTRIDE_INLINE RowPart codes(const char* block, int row) {
    const RowPart low = bits_at<4>(block + row / 4 * 64 + row % 2 * 32, row % 4 / 2 * 4);
    return (low | bits_at<2, 4>(block + 128 + row / 4 * 32, row % 4 * 2)) - 32;
  }
};

template <class Format>
void unpack_k(char* carrier, float* scales, float* offsets, const char* data, Size count) {
  constexpr Size kMost = kStrip / kSuperBlock, kGroups = Format::kGroups;
  constexpr bool kHasMinimum = Format::kM >= 0;
  const Size blocks = count / kSuperBlock;
  float d[kMost + kFloats], m[kMost + kFloats];
  char of_d[kMost * kGroups + kFloats] = {}, of_m[kMost * kGroups + kFloats] = {};
  gather_float16s(d, data + Format::kD, Format::kBytes, blocks);
  if (kHasMinimum) gather_float16s(m, data + Format::kM, Format::kBytes, blocks);
  for (Size i = 0; i < blocks; ++i, data += Format::kBytes, carrier += kSuperBlock) {
    Format::groups(of_d + i * kGroups, of_m + i * kGroups, data);
    RESTRIDE_UNROLL
    for (int row = 0; row < 8; ++row) {
      for (int j = 0; j < 32; j += kRowPart)
        store(carrier + 32 * row + j, Format::codes(data + j, row));
    }
  }
  // A vector may be wider than a block's groups. The next block then overwrites the rest.
  for (Size i = 0; i < blocks; ++i) {
    for (Size j = i * kGroups; j < (i + 1) * kGroups; j += kFloats) {
      store(scales + j, load_int8s(of_d + j) * d[i]);
      if (kHasMinimum) store(offsets + j, load_int8s(of_m + j) * -m[i]);
    }
  }
}

}  // namespace
}  // namespace restride::quantize
