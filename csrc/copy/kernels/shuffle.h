// Runs a shuffle program. Each 16-byte lane of a vector works on its own group.
#pragma once

#include "copy/kernels/sweep.h"

#ifdef RESTRIDE_HAS_BYTE_SHUFFLE
namespace restride {
namespace {

// Where groups are 16 bytes apart, one access serves all lanes.
enum class Packed { Neither, Source, Output };

constexpr Size kRound = 4;     // groups between two prefetches
constexpr Size kStretch = 32;  // groups between two turns of the sweep

// One output vector of every group.
struct Pass {
  char* out;
  const char* src;
  Size groups, out_step, src_step;
  Leads leads;
};

template <int kLoads, Packed kPacked>
RESTRIDE_INLINE void shuffle_vector(Pass pass, const ShuffledVector& vector, Sweep& sweep) {
  if constexpr (kLoads < kMaxWindows) {
    if (vector.loads > kLoads) return shuffle_vector<kLoads + 1, kPacked>(pass, vector, sweep);
  }
  constexpr Size kLanes = kVector / 16;
  auto [out, src, groups, out_step, src_step, leads] = pass;
  Bytes<kVector> pick[kLoads];
  Size window[kLoads], ahead[kLoads];
  // The windows may be in one stream, which moves about as many lines in a round.
  const Size spread = vector.window[kLoads - 1] - vector.window[0];
  const bool is_one_stream = greater(spread, -spread) < greater(src_step, -src_step);
  RESTRIDE_UNROLL
  for (int i = 0; i < kLoads; ++i) {
    pick[i] = load_lanes<kVector>(reinterpret_cast<const char*>(vector.pick[i]), 0);
    window[i] = vector.window[i];
    ahead[i] = leads.src + (is_one_stream ? i * kRound * src_step / kLoads : window[i]);
  }
  while (groups >= kRound) {
    const Size stretch = lesser(groups & -kRound, kStretch);
    groups -= stretch;
    keep_pace(sweep, 16 * stretch);
    RESTRIDE_ROLLED
    for (Size round = 0; round < stretch; round += kRound) {
      prefetch(out + leads.dst);
      if (leads.src) {
        RESTRIDE_UNROLL
        for (int i = 0; i < kLoads; ++i) prefetch(src + ahead[i]);
      }
      RESTRIDE_UNROLL
      for (Size done = 0; done < kRound; done += kLanes) {
        Bytes<kVector> result{};
        RESTRIDE_UNROLL
        for (int i = 0; i < kLoads; ++i) {
          const auto bytes = kPacked == Packed::Source
                                 ? load<Bytes<kVector>>(src + window[i])
                                 : load_lanes<kVector>(src + window[i], src_step);
          result |= pick_bytes<kVector>(bytes, pick[i]);
        }
        kPacked == Packed::Output ? store(out, result) : store_lanes(out, out_step, result);
        src += kLanes * src_step;
        out += kLanes * out_step;
      }
    }
  }
  RESTRIDE_ROLLED
  for (; groups; --groups, src += src_step, out += out_step) {
    Bytes<16> result{};
    RESTRIDE_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      result |= pick_bytes<16>(load<Bytes<16>>(src + window[i]), load<Bytes<16>>(vector.pick[i]));
    }
    store(out, result);
  }
}

// All vectors of one group after another. With few groups that beats a pass for each vector.
template <int kLoads>
void shuffle_groups(Pass pass, const Shuffle& shuffle, Sweep& sweep) {
  if constexpr (kLoads < kMaxWindows) {
    if (shuffle.most_loads > kLoads) return shuffle_groups<kLoads + 1>(pass, shuffle, sweep);
  }
  constexpr Size kLanes = kVector / 16;
  const auto [out, src, groups, out_step, src_step, leads] = pass;
  const ShuffledVector* const vectors = shuffle.vectors;
  const Size length = shuffle.length;
  for (Size next = 0; next < groups; next += kLanes) {
    keep_pace(sweep, kLanes * out_step);
    const Size group = lesser(next, groups - kLanes);  // the last ones overlap
    const char* const from = src + group * src_step;
    char* const to = out + group * out_step;
    for (Size at = 0; leads.dst && at < kLanes * out_step; at += kLine)
      prefetch(to + leads.dst + at);
    for (Size i = length - 1; i >= 0; --i) {
      Bytes<kVector> result{};
      RESTRIDE_UNROLL
      for (int j = 0; j < kLoads; ++j) {
        result |= pick_bytes<kVector>(
            load_lanes<kVector>(from + vectors[i].window[j], src_step),
            load_lanes<kVector>(reinterpret_cast<const char*>(vectors[i].pick[j]), 0));
      }
      store_lanes(to + 16 * i, out_step, result);
    }
  }
}

template <int kSharing>
void shuffle_shared(Pass pass, const Shuffle& shuffle, Sweep& sweep) {
  if constexpr (kSharing < kMaxSharing) {
    if (shuffle.sharing > kSharing) return shuffle_shared<kSharing + 1>(pass, shuffle, sweep);
  }
  constexpr Size kLanes = kVector / 16;
  const auto [out, src, groups, out_step, src_step, leads] = pass;
  const ShuffledVector* const vectors = shuffle.vectors;
  const Size length = shuffle.length;
  Bytes<kVector> pick[kSharing][kSharing];
  for (int v = 0; v < kSharing; ++v) {
    for (int w = 0; w < kSharing; ++w)
      pick[v][w] = load_lanes<kVector>(reinterpret_cast<const char*>(vectors[v].pick[w]), 0);
  }
  const Size stretch = greater<Size>(1, kStretch / (kLanes * length)) * kLanes;
  for (Size next = 0; next < groups;) {
    const Size end = lesser(groups, next + stretch);
    keep_pace(sweep, (end - next) * out_step);
    for (Size at = next * out_step; leads.dst && at < end * out_step; at += kLine)
      prefetch(out + leads.dst + at);
    for (; next < end; next += kLanes) {
      const Size group = lesser(next, groups - kLanes);  // the last ones overlap
      const char* const from = src + group * src_step;
      char* to = out + group * out_step;
      for (Size first = 0; first < length; first += kSharing) {
        Bytes<kVector> windows[kSharing];
        RESTRIDE_UNROLL
        for (int w = 0; w < kSharing; ++w)
          windows[w] = load_lanes<kVector>(from + vectors[first].window[w], src_step);
        RESTRIDE_UNROLL
        for (int v = 0; v < kSharing; ++v, to += 16) {
          Bytes<kVector> result{};
          RESTRIDE_UNROLL
          for (int w = 0; w < kSharing; ++w) result |= pick_bytes<kVector>(windows[w], pick[v][w]);
          store_lanes(to, out_step, result);
        }
      }
    }
  }
}

void shuffle_bytes(char* out, const char* src, Size groups, const Shuffle& shuffle, Sweep& sweep,
                   Leads leads) {
  const Size out_step = shuffle.out_step, src_step = shuffle.src_step;
  if (out_step == 16) {
    return shuffle_vector<1, Packed::Output>({out, src, groups, 16, src_step, leads},
                                             shuffle.vectors[0], sweep);
  }
  if (shuffle.sharing && groups >= kVector / 16) {
    return shuffle_shared<2>({out, src, groups, out_step, src_step, leads}, shuffle, sweep);
  }
  if (shuffle.length > 1 && groups >= kVector / 16 && groups < kStretch) {
    return shuffle_groups<1>({out, src, groups, out_step, src_step, leads}, shuffle, sweep);
  }
  // Backwards, so that the first vector overwrites what the last one spilled.
  for (Size i = shuffle.length - 1; i >= 0; --i) {
    // Each pass prefetches the output of another of a round's groups.
    const Pass pass{out + 16 * i, src,      groups,
                    out_step,     src_step, {leads.src, leads.dst + i % kRound * out_step}};
    src_step == 16 ? shuffle_vector<1, Packed::Source>(pass, shuffle.vectors[i], sweep)
                   : shuffle_vector<1, Packed::Neither>(pass, shuffle.vectors[i], sweep);
  }
}

}  // namespace
}  // namespace restride
#endif
