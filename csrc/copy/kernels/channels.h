// Splits a few interleaved channels into planes, and merges planes into channels. Each 16-byte lane
// of a vector works on its own pixels.
#pragma once

#include "copy/kernels/stream.h"
#include "copy/kernels/transpose.h"

namespace restride {
namespace {

// The even (kHalf = 0) or odd elements of each lane of a, and then those of b.
template <int kHalf, class V, std::size_t... kIndex>
RESTRIDE_INLINE V unzip(V a, V b, std::index_sequence<kIndex...>) {
  constexpr int kPerLane = 16 / sizeof a[0], kTaken = kPerLane / 2;
  return RESTRIDE_PERMUTE(a, b,
                          (kIndex / kPerLane * kPerLane + kIndex % kTaken * 2 + kHalf +
                           kIndex % kPerLane / kTaken * sizeof...(kIndex))...);
}

template <int kUnit, int kBytes>
RESTRIDE_INLINE void split_pair(Bytes<kBytes>& even, Bytes<kBytes>& odd, Bytes<kBytes> a,
                                Bytes<kBytes> b) {
  if constexpr (kUnit == 16) {
    even = a, odd = b;
  } else {
#ifdef RESTRIDE_HAS_BYTE_SHUFFLE
    if constexpr (kUnit <= 2) {  // sorts each vector by itself first
      using Narrow = Vector<Unsigned<kUnit>, kBytes>;
      const auto sorted = [](Narrow v) RESTRIDE_INLINE_LAMBDA {
        return (Bytes<kBytes>)transpose_in_lanes<2>(v, std::make_index_sequence<kBytes / kUnit>());
      };
      return split_pair<8, kBytes>(even, odd, sorted((Narrow)a), sorted((Narrow)b));
    }
#endif
    using V = Vector<std::conditional_t<kUnit == 4, float, Unsigned<kUnit>>, kBytes>;
    even = (Bytes<kBytes>)unzip<0>((V)a, (V)b, std::make_index_sequence<kBytes / kUnit>());
    odd = (Bytes<kBytes>)unzip<1>((V)a, (V)b, std::make_index_sequence<kBytes / kUnit>());
  }
}

// With an odd number of channels, the values of one channel all have different places in their
// lanes. So blends and one shuffle take a plane out of the interleaved vectors, or put it there.
template <int kChannels, int kUnit, int kBytes>
struct OddChannels {
  using V = Vector<Unsigned<kUnit>, kBytes>;
  static constexpr int kPerLane = 16 / kUnit;
  static constexpr auto kElements = std::make_index_sequence<kBytes / kUnit>();

  static constexpr int channel_at(int vector, int place) {
    return (vector * kPerLane + place % kPerLane) % kChannels;
  }
  static constexpr int place_of(int channel, int pixel) {
    return pixel / kPerLane * kPerLane + (pixel % kPerLane * kChannels + channel) % kPerLane;
  }
  static constexpr int pixel_at(int channel, int place) {
    int pixel = 0;
    while (place_of(channel, pixel) != place) ++pixel;
    return pixel;
  }

  // Takes from b the places where interleaved vector kVectorIndex has kChannel.
  template <int kVectorIndex, int kChannel, std::size_t... kIndex>
  static RESTRIDE_INLINE V blend(V a, V b, std::index_sequence<kIndex...>) {
    return RESTRIDE_PERMUTE(
        a, b, (kIndex + (channel_at(kVectorIndex, kIndex) == kChannel) * sizeof...(kIndex))...);
  }

  template <bool kSplits, int kChannel, std::size_t... kIndex>
  static RESTRIDE_INLINE V reorder(V v, std::index_sequence<kIndex...>) {
    return RESTRIDE_PERMUTE(
        v, v,
        (std::integral_constant < int,
         kSplits ? place_of(kChannel, kIndex) : pixel_at(kChannel, kIndex) > ::value)...);
  }

  template <bool kSplits, int kOutput, std::size_t... kInput>
  static RESTRIDE_INLINE V collect(const V* in, std::index_sequence<kInput...>) {
    V v = in[0];
    ((v = blend<(kSplits ? kInput : kOutput), (kSplits ? kOutput : kInput)>(v, in[kInput],
                                                                            kElements)),
     ...);
    return v;
  }

  template <bool kSplits, std::size_t... kEach>
  static RESTRIDE_INLINE void run(Bytes<kBytes>* v, std::index_sequence<kEach...> each) {
    if constexpr (kSplits) {
      const V in[] = {(V)v[kEach]...};
      ((v[kEach] = (Bytes<kBytes>)reorder<true, kEach>(collect<true, kEach>(in, each), kElements)),
       ...);
    } else {
      const V in[] = {reorder<false, kEach>((V)v[kEach], kElements)...};
      ((v[kEach] = (Bytes<kBytes>)collect<false, kEach>(in, each)), ...);
    }
  }
};

// An even number of channels is half as many, of twice the size.
template <bool kSplits, int kChannels, int kUnit, int kBytes>
RESTRIDE_INLINE void regroup(Bytes<kBytes>* v) {
  constexpr int kHalf = kChannels / 2;
  if constexpr (kChannels == 1 || kUnit == 16) {
    return;
  } else if constexpr (kChannels % 2) {
    OddChannels<kChannels, kUnit, kBytes>::template run<kSplits>(
        v, std::make_index_sequence<kChannels>());
  } else {
    Bytes<kBytes> wide[kChannels];
    RESTRIDE_UNROLL
    for (int i = 0; i < kHalf; ++i) {
      using V = Vector<Unsigned<kUnit>, kBytes>;
      wide[i] = kSplits ? v[i] : (Bytes<kBytes>)zip<0>((V)v[2 * i], (V)v[2 * i + 1]);
      wide[kHalf + i] =
          kSplits ? v[kHalf + i] : (Bytes<kBytes>)zip<1>((V)v[2 * i], (V)v[2 * i + 1]);
    }
    regroup<kSplits, kHalf, 2 * kUnit, kBytes>(wide);
    regroup<kSplits, kHalf, 2 * kUnit, kBytes>(wide + kHalf);
    RESTRIDE_UNROLL
    for (int i = 0; i < kHalf; ++i) {
      if constexpr (kSplits) {
        split_pair<kUnit, kBytes>(v[2 * i], v[2 * i + 1], wide[i], wide[kHalf + i]);
      } else {
        v[i] = wide[i], v[kHalf + i] = wide[kHalf + i];
      }
    }
  }
}

// `bytes` of each plane. The last vector overlaps the one before it.
template <bool kSplits, int kChannels, int kUnit, int kBytes>
RESTRIDE_INLINE void regroup_row(char* dst, const char* src, Size bytes, Size pitch) {
  if constexpr (kBytes > 16) {
    if (bytes < kBytes) return regroup_row<kSplits, kChannels, kUnit, 16>(dst, src, bytes, pitch);
  }
  for (Size next = 0; next < bytes; next += kBytes) {
    const Size at = lesser(next, bytes - kBytes);
    Bytes<kBytes> v[kChannels];
    RESTRIDE_UNROLL
    for (int i = 0; i < kChannels; ++i) {
      v[i] = kSplits ? load_lanes<kBytes>(src + at * kChannels + 16 * i, 16 * kChannels)
                     : load<Bytes<kBytes>>(src + at + i * pitch);
    }
    regroup<kSplits, kChannels, kUnit, kBytes>(v);
    if constexpr (kSplits) {
      RESTRIDE_UNROLL
      for (int i = 0; i < kChannels; ++i) store(dst + at + i * pitch, v[i]);
    } else {
      store_by_lanes<kChannels, kBytes>(dst + at * kChannels, v);
    }
  }
}

// The first loop is over the channels, and the second over the pixels.
template <bool kSplits, int kChannels, int kUnit>
void regroup_block(char* dst, const char* src, const Block& block) {
  const Size pitch = kSplits ? block.loops[0].dst : block.loops[0].src;
  const Size bytes = block.loops[1].count * kUnit;
  for_each_step(block.loops[2], dst, src, [=](char* to, const char* from) RESTRIDE_INLINE_LAMBDA {
    // Vectors as wide as a line pay only where each is stored into one line. Merges never gain.
    if constexpr (kSplits && kVector == kLine) {
      if ((offset_in_line(to) | pitch) % kLine == 0 && bytes >= kLine)
        return regroup_row<kSplits, kChannels, kUnit, kVector>(to, from, bytes, pitch);
    }
    regroup_row<kSplits, kChannels, kUnit, kVector == 16 ? 16 : 32>(to, from, bytes, pitch);
  });
}

}  // namespace
}  // namespace restride
