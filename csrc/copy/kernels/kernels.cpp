// Compiled once for each instruction set, which the build names in RESTRIDE_ISA.
#include "copy/kernels/band.h"
#include "copy/kernels/block.h"
#include "copy/kernels/channels.h"
#include "copy/kernels/move.h"
#include "copy/kernels/shuffle.h"
#include "copy/kernels/stream.h"
#include "copy/kernels/transpose.h"

#define RESTRIDE_QUOTE(name) #name
#define RESTRIDE_NAME(name) RESTRIDE_QUOTE(name)

namespace restride {

namespace RESTRIDE_ISA {
extern const CastKernels kCasts;
}

namespace {

template <int kUnit, int kChannels = 2>
constexpr void add_block_kernels(Kernels& kernels) {
#ifdef RESTRIDE_HAS_BYTE_SHUFFLE
  constexpr bool kCanRegroup = true;
#else
  constexpr bool kCanRegroup = kUnit >= 4 || (kChannels & (kChannels - 1)) == 0;
#endif
  if constexpr (kCanRegroup) {
    kernels.split[kUnit][kChannels] = regroup_block<true, kChannels, kUnit>;
    kernels.merge[kUnit][kChannels] = regroup_block<false, kChannels, kUnit>;
  }
  if constexpr (kChannels < kMostChannels) add_block_kernels<kUnit, kChannels + 1>(kernels);
  kernels.transpose_block[kUnit] = transpose_block<kUnit, kVector>;
}

constexpr Kernels all_kernels() {
  Kernels kernels{};
  kernels.name = RESTRIDE_NAME(RESTRIDE_ISA);
  kernels.casts = &RESTRIDE_ISA::kCasts;
  for (Size unit = 1; unit <= kWidestTransposed; ++unit) {
    kernels.transpose[unit] = unit <= 8    ? transpose_units<8>
                              : unit <= 16 ? transpose_units<16>
                                           : transpose_units<32>;
  }
  kernels.transpose[1] = transpose<1>;
  kernels.transpose[2] = transpose<2>;
  kernels.transpose[4] = transpose<4>;
  kernels.transpose[8] = transpose<8>;
  kernels.transpose[16] = transpose<16>;
  kernels.move_block = move_block;
  add_block_kernels<1>(kernels);
  add_block_kernels<2>(kernels);
  add_block_kernels<4>(kernels);
  add_block_kernels<8>(kernels);
#ifdef RESTRIDE_HAS_BYTE_SHUFFLE
  kernels.transpose_block[3] = transpose_block<3, kVector>;
  kernels.shuffle_block = shuffle_block;
  kernels.transpose[3] = transpose<3>;
  kernels.shuffle = shuffle_bytes;
#endif
  kernels.stream_lines[2] = stream_lines<2>;
  kernels.stream_lines[4] = stream_lines<4>;
  kernels.stream_lines[8] = stream_lines<8>;
  kernels.stream_lines[16] = stream_lines<16>;
  kernels.fence = fence_streamed_stores;
  kernels.finish_sweep = finish_sweep;
  kernels.finish_row_sweep = finish_row_sweep;
  kernels.scatter_lines = scatter_lines;
  kernels.gather = gather;
  kernels.load = load_units;
  kernels.store = store_runs;
  kernels.start_stream = start_stream;
  kernels.stream = stream_runs<Sweep>;
  kernels.stream_band = stream_runs<RowSweep>;
  kernels.finish_stream = finish_stream;
  return kernels;
}

}  // namespace

// A constant, so that loading the library runs none of this instruction set's code.
namespace RESTRIDE_ISA {
extern const Kernels kKernels;
constexpr Kernels kKernels = all_kernels();
}  // namespace RESTRIDE_ISA

}  // namespace restride
