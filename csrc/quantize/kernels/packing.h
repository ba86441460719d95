// Codes that lie one after another, with their scales elsewhere. Of two 4-bit codes in a byte, the
// first is the low half.
#pragma once

#include "quantize/kernels/floats.h"

namespace restride::quantize {
namespace {

// Calls step(to, from) for each kFrom bytes, which give kTo. Neither side is touched past its end.
template <Size kTo, Size kFrom, class Step>
RESTRIDE_INLINE void for_each_step(char* to, const char* from, Size from_bytes, Step step) {
  for (; from_bytes >= kFrom; from_bytes -= kFrom, to += kTo, from += kFrom) step(to, from);
  if (!from_bytes) return;
  char in[kFrom] = {}, out[kTo];
  __builtin_memcpy(in, from, from_bytes);
  step(out, in);
  __builtin_memcpy(to, out, from_bytes * kTo / kFrom);
}

// Integers are clamped, and stored with kFlip's bits inverted.
template <bool kIsInteger, u8 kFlip = 0>
void pack_nibbles(char* data, const char* bytes, const char*, Size count) {
  using Signed = Vector<i8, kVector>;
  const auto pair = [](const char* from) {
    auto codes = load<Signed>(from);
    if (kIsInteger) codes = greater(lesser(codes, Signed{} + 7), Signed{} - 8) & 15;
    return ((Shorts)codes | (Shorts)codes >> 4) & 0xFF;
  };
  for_each_step<kVector, 2 * kVector>(data, bytes, count, [&](char* to, const char* from) {
    store_collected<2>(to, pack_shorts<u8>(pair(from), pair(from + kVector)) ^ kFlip);
  });
}

template <u8 kFlip>
void unpack_int4(char* carrier, float*, float*, const char* data, Size count) {
  for_each_step<2 * kVector, kVector>(carrier, data, count / 2, [](char* to, const char* from) {
    const auto plus_eight = load_spread<2>(from) ^ u8(0x88 ^ kFlip);
    const auto low = (plus_eight & 15) - 8, high = (plus_eight >> 4) - 8;
    store(to, zip<0>(low, high));
    store(to + kVector, zip<1>(low, high));
  });
}

void unpack_e2m1(char* carrier, float*, float*, const char* data, Size count) {
  // The two bytes of each code's bfloat16.
  static constexpr u8 kLow[16] = {0, 0, 0x80, 0xC0, 0, 0x40, 0x80, 0xC0,
                                  0, 0, 0x80, 0xC0, 0, 0x40, 0x80, 0xC0};
  static constexpr u8 kHigh[16] = {0,    0x3F, 0x3F, 0x3F, 0x40, 0x40, 0x40, 0x40,
                                   0x80, 0xBF, 0xBF, 0xBF, 0xC0, 0xC0, 0xC0, 0xC0};
  for_each_step<4 * kVector, kVector>(carrier, data, count / 2, [](char* to, const char* from) {
    const auto pairs = load_spread<4>(from);
    const Bytes<kVector> halves[] = {zip<0>(pairs & 15, pairs >> 4),
                                     zip<1>(pairs & 15, pairs >> 4)};
    for (const auto& codes : halves) {
      const auto low = look_up(kLow, codes), high = look_up(kHigh, codes);
      store(to, zip<0>(low, high));
      store(to + kVector, zip<1>(low, high));
      to += 2 * kVector;
    }
  });
}

void unpack_e4m3(char* carrier, float*, float*, const char* data, Size count) {
  for_each_step<2 * kVector, kVector>(carrier, data, count, [](char* to, const char* from) {
    cast_plainly<Bfloat16, E4m3fn>(to, from);
  });
}

}  // namespace
}  // namespace restride::quantize
