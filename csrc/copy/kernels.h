// What each instruction set provides. No kernel needs aligned pointers.
#pragma once

#include "copy/basics.h"

namespace restride {

// Kernels may read or write this far past either end of a scratch buffer's contents.
constexpr Size kSlack = 128;

// Kernels prefetch as they go: a burst of prefetches would stall the work that should hide it.
// With leads, they fetch the addresses that they use plus these distances.
struct Leads {
  Size src, dst;
  // Casts only: the output starts on a line, and goes past the cache. It is a whole word, since a
  // copy of a byte that was just set would wait for all earlier stores.
  Size streams = 0;
};
// Kernels that jump about the source work through a later tile instead, in its own order. Each
// step fetches a line of each stream, and copies one to the staging buffer if there is one.
struct Sweep {
  static constexpr int kStreams = 4;
  const char* ahead;  // to prefetch
  const char* src;    // to copy
  char* stage;
  Size pitch, stage_pitch;  // between the streams
  Size position, step, end;
  Size last;  // the final step moves back to here, so that it stays inside
  static constexpr Size kEvenRate = 16;  // a byte for each byte
  Size rate;                             // how much to fetch for what the running kernel moves
  Size owed;                             // bytes by which the sweep is behind, times kEvenRate
  bool is_idle;
  bool (*refill)(Sweep&);  // moves on to the next streams; false if that leaves it idle
};

// The same for a matrix's tile. Each step takes one block of kAbreast rows.
struct RowSweep {
  static constexpr Size kAbreast = 4;
  static constexpr Size kStep = 1 << 20;
  const char* const* ahead;  // to prefetch
  const char* const* rows;   // to stage, if any
  char* stage;
  Size row, row_count;
  Size position, bytes;  // in a row
  Size blocks, block_bytes, block_pitch;
  Size rate, owed;  // in 1 / kStep of a step: for each byte that a kernel moves, and in all
  void (*convert)(RowSweep&);  // if set, each step is a call, which stages one row
};

// A scale or a shift for each value. With a step of 0, one serves for all.
struct Factors {
  const char* values;
  Size step;
};

// What a few casts need beside the values.
struct Operands {
  Factors scale, shift;  // null for none
  double limit;          // of a clamp; 0 for none
  bool rounds;           // to the nearest integer, after a clamp
};

// Casts `count` values, a multiple of kCastBlock.
using CastKernel = void (*)(char* dst, const char* src, Size count, Leads leads, const Operands&);
constexpr Size kCastBlock = 64;

struct CastKernels {
  CastKernel between[2][kMachineScalars][kMachineScalars];  // [saturate integers][from][to]
  CastKernel to_odd_float32[kMachineScalars];  // keeps what a second rounding needs to be right
  CastKernel scale_as_float64[kMachineScalars];
  // [from][to], for the types but bool that float32 holds exactly. They apply all the operands.
  CastKernel small[kScalars][kScalars];
  // To and from a narrow type's carrier: bfloat16 and float32 for a float, a byte for an integer.
  CastKernel widen[kNarrowScalars], narrow[2][kNarrowScalars];  // [saturate]
  CastKernel float64_to_e8m0[2];  // by way of float32, tiny values would be zero, and so NaN
  // These come in pairs: float32, float64.
  CastKernel clamp[2], round_to_nearest[2], real_part[2], add_imaginary[2], complex_to_bool[2];
  CastKernel swap_bytes[3];  // 2, 4 and 8 bytes
};

constexpr Size kWidestTransposed = 32;  // bytes in a unit

// Static, so that no instruction set's copy of these serves another.
// Units along a square that is transposed in registers. Three-byte units are padded to four.
static constexpr Size transposed_side(Size unit) {
  return unit == 3 ? 4 : 16 % unit ? 1 : 16 / unit;
}
// Units of a row that a kernel takes from one place.
static constexpr Size transposed_block(Size unit) { return unit == 3 ? 16 : kLine / unit; }
// Bytes that a kernel may read past the end of each row.
static constexpr Size transposed_excess(Size unit, Size rows, Size columns) {
  const Size side = transposed_side(unit);
  return unit & (unit - 1) ? 16
         : rows < side     ? -columns * unit & (kLine - 1)
                           : -columns * unit & 15;
}

// out[column][row] = the unit at src[row][column]. A row's blocks are `block_pitch` apart. The
// output is packed scratch, unless the unit is a power of two, `columns` makes whole squares and
// `rows` fills one.
struct Transposition {
  Size unit, pitch, block_pitch, out_pitch;
  Leads leads;
  bool is_crowded;  // the lines of a square would evict one another
};
using TransposeKernel = void (*)(char* out, const char* src, Size rows, Size columns,
                                 const Transposition& how, RowSweep& sweep);

// Unit i of `out` comes from src + offsets[i % length] + i / length * step.
struct GatherTable {
  const Size* offsets;
  Size length, step;
};

// Sixteen output bytes, picked from `loads` 16-byte windows of the source. The others pick nothing.
constexpr int kMaxWindows = 8, kMaxSharing = 4;
struct ShuffledVector {
  int loads;
  Size window[kMaxWindows];
  std::uint8_t pick[kMaxWindows][16];  // 0x80: the byte is in another window
};

// A group of output vectors, repeated at fixed steps. The last may spill into the next group.
struct Shuffle {
  const ShuffledVector* vectors;
  Size length, src_step, out_step;
  int most_loads;
  // If not 0: each that many vectors share that many windows, and pick as the first ones do.
  int sharing;
};

// Output bytes that do not fill a cache line yet. [begin, end) are their addresses.
struct PartialLine {
  char bytes[kLine];
  char* begin;
  char* end;
};

// Lines that will never be filled wait here while the cache fetches the rest of them.
struct SpillQueue {
  static constexpr unsigned kLength = 16;
  PartialLine lines[kLength];
  unsigned next;
};

// `count` runs of `bytes`, packed in the input and `step` apart at `dst`.
struct Runs {
  char* dst;
  Size step, bytes, count;
};

struct Loop {
  Size count;
  Size src, dst;  // strides in bytes
};

// Byte i of each 16-byte store is byte pick[i] of a 16-byte load. It holds a few whole cells.
struct Window {
  std::uint8_t pick[16];
  Size start;  // of the first load, from the first cell
  Size cells;  // in a window
  Size count;  // of windows that stay inside a row; the other cells move byte by byte
};

// Three loops of units, the fastest first.
struct Block {
  Size unit;
  Loop loops[3];
  Window window;  // for shuffles, whose second loop is over the cells
};
using BlockKernel = void (*)(char* dst, const char* src, const Block& block);
constexpr Size kMostChannels = 8, kWidestChannel = 8;

// Unit i of column j comes from rows[i] + j * step. Each column starts a line, at dst + offsets[j].
// The rows make whole lines, and the columns at least a square.
struct Band {
  char* dst;
  const Size* offsets;
  const char* const* rows;
  const char* const* ahead;  // rows to prefetch,
  Size lead;                 // from this far into them
  Size row_count, columns, step;
};

struct Kernels {
  const char* name;
  const CastKernels* casts;
  // All but the first may be null.
  BlockKernel move_block, shuffle_block;
  BlockKernel transpose_block[kWidestChannel + 1];           // by unit size
  BlockKernel split[kWidestChannel + 1][kMostChannels + 1];  // by unit size and channels
  BlockKernel merge[kWidestChannel + 1][kMostChannels + 1];
  TransposeKernel transpose[kWidestTransposed + 1];  // by unit size
  void (*gather)(char* out, const char* src, Size count, Size unit, const GatherTable& table,
                 Sweep& sweep, Size out_lead);
  // Null without a byte-shuffle instruction.
  void (*shuffle)(char* out, const char* src, Size groups, const Shuffle& shuffle, Sweep& sweep,
                  Leads leads);
  void (*stream_lines[17])(const Band& band);  // by unit size: 2, 4, 8 or 16
  void (*fence)();                             // makes those lines visible to other threads
  void (*finish_sweep)(Sweep& sweep);
  void (*finish_row_sweep)(RowSweep& sweep);
  // Cuts `data`, which is scratch, into blocks of at most a line, and writes each as a line.
  void (*scatter_lines)(char* out, Size pitch, const char* data, Size block_bytes, Size bytes);
  void (*load)(char* out, const char* src, Size step, Size count, Size unit);
  void (*store)(const Runs& runs, const char* data, Leads leads);
  void (*start_stream)(PartialLine* partial, Size count, SpillQueue& spills);
  // Like store, but past the cache. Run i continues partial[i * partial_step] if it can, and
  // leaves its own tail there. `data` is scratch.
  void (*stream)(const Runs& runs, const char* data, PartialLine* partial, Size partial_step,
                 SpillQueue& spills, Sweep& sweep);
  void (*stream_band)(const Runs& runs, const char* data, PartialLine* partial, Size partial_step,
                      SpillQueue& spills, RowSweep& sweep);
  // Writes all that `stream` held back, and makes it visible to other threads.
  void (*finish_stream)(PartialLine* partial, Size count, SpillQueue& spills);
};

}  // namespace restride
