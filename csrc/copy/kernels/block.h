// Moves of a Block. They need no plan, and touch nothing outside it.
#pragma once

#include "copy/kernels/transpose.h"

namespace restride {
namespace {

void move_block(char* dst, const char* src, const Block& block) {
  const Loop inner = block.loops[0], middle = block.loops[1], outer = block.loops[2];
  const auto move_all = [=](auto move) RESTRIDE_INLINE_LAMBDA {
    for_each_step(outer, dst, src, [=](char* plane, const char* src_plane) RESTRIDE_INLINE_LAMBDA {
      for_each_step(middle, plane, src_plane,
                    [=](char* to, const char* from) RESTRIDE_INLINE_LAMBDA {
                      Size left = inner.count;
                      for (; move.kIsShort && left >= 4;
                           left -= 4, to += 4 * inner.dst, from += 4 * inner.src) {
                        to = opaque(to), from = opaque(from);
                        RESTRIDE_UNROLL
                        for (Size i = 0; i < 4; ++i) move(to + i * inner.dst, from + i * inner.src);
                      }
                      for_each_step({left, inner.src, inner.dst}, to, from, move);
                    });
    });
  };
  if (block.unit <= kLine) return with_move(block.unit, move_all);
  move_all(MoveVectors{block.unit});
}

// Calls visit(i) at every kStep up to `count`, which is at least that. The last step overlaps.
template <Size kStep, class Visit>
RESTRIDE_INLINE void cover(Size count, Visit visit) {
  for (Size next = 0; next < count; next += kStep) visit(lesser(next, count - kStep));
}

// A square whose rows fill half a lane.
template <int kUnit>
RESTRIDE_INLINE void transpose_half_square(char* to, Size out_pitch, const char* from, Size pitch) {
  constexpr int n = kSide<kUnit> / 2;
  using V = Vector<Unsigned<kUnit>, 16>;
  using Halves = Vector<u64, 16>;
  const auto row = [=](int i) { return (V)Halves{load<u64>(from + i * pitch), 0}; };
  Bytes<16> pairs[n / 2];
  RESTRIDE_UNROLL
  for (int i = 0; i < n / 2; ++i) pairs[i] = (Bytes<16>)zip<0>(row(i), row(i + n / 2));
  zip_rounds<kUnit, 16>(pairs);
  RESTRIDE_UNROLL
  for (int i = 0; i < n; ++i) store<u64>(to + i * out_pitch, ((Halves)pairs[i / 2])[i % 2]);
}

// The first loop is dense in the destination, and the second in the source. kBytes is the length of
// a store: 8 for half squares.
template <int kUnit, int kBytes>
void transpose_block(char* dst, const char* src, const Block& block) {
  constexpr Size kColumns = kBytes == 8 ? kSide<kUnit> / 2 : kSide<kUnit>;
  constexpr Size kRows = kBytes == 8 ? kColumns : kBytes / 16 * kColumns;
  const Size rows = block.loops[0].count, pitch = block.loops[0].src;
  const Size columns = block.loops[1].count, out_pitch = block.loops[1].dst;
  if constexpr (kBytes > (kUnit <= 2 ? 8 : 16)) {
    // Narrower stores, where wider ones would not fit or would mostly overlap.
    const bool overlaps = rows > kRows && rows <= kRows * 3 / 2 && kBytes > 16;
    if (rows < kRows || columns < kColumns || overlaps)
      return transpose_block<kUnit, kBytes / 2>(dst, src, block);
  }
  // Loads of three-byte units reach into two more columns.
  const Size squared = kUnit != 3 ? columns : columns >= kColumns + 2 ? columns - 2 : 0;
  for_each_step(block.loops[2], dst, src, [=](char* out, const char* in) RESTRIDE_INLINE_LAMBDA {
    cover<kColumns>(squared, [=](Size column) RESTRIDE_INLINE_LAMBDA {
      cover<kRows>(rows, [=](Size row) RESTRIDE_INLINE_LAMBDA {
        char* const to = out + column * out_pitch + row * kUnit;
        const char* const from = in + row * pitch + column * kUnit;
        if constexpr (kBytes == 8) {
          transpose_half_square<kUnit>(to, out_pitch, from, pitch);
        } else {
          transpose_columns<kUnit, kBytes, 1>(to, out_pitch, from, pitch);
        }
      });
    });
    for (Size column = squared; column < columns; ++column) {
      for_each_step({rows, pitch, kUnit}, out + column * out_pitch, in + column * kUnit,
                    MoveExactly<kUnit>{});
    }
  });
}

#ifdef RESTRIDE_HAS_BYTE_SHUFFLE
void shuffle_block(char* dst, const char* src, const Block& block) {
  const Window window = block.window;
  const Loop cells = block.loops[1];
  const Size src_step = window.cells * cells.src, dst_step = window.cells * cells.dst;
  const auto pick = load<Bytes<16>>(window.pick);
  for_each_step(block.loops[2], dst, src, [&](char* to, const char* from) RESTRIDE_INLINE_LAMBDA {
    from += window.start;
    if (src_step == 0) {  // one cell fills the row, and a load would pass it
      Bytes<16> repeated{};
      for (int i = 0; i < 16; ++i) repeated[i] = from[window.pick[i]];
      _Pragma("GCC unroll 4") for (Size i = 0; i < window.count; ++i, to += dst_step)
          store(to, repeated);
    } else {
      _Pragma("GCC unroll 4") for (Size i = 0; i < window.count; ++i) {
        store(to, pick_bytes<16>(load<Bytes<16>>(from), pick));
        to += dst_step, from += src_step;
      }
    }
    for (Size left = (cells.count - window.count * window.cells) * cells.dst; left > 0;) {
      for (Size i = 0; i < lesser(left, dst_step); ++i) to[i] = from[window.pick[i]];
      left -= dst_step, to += dst_step, from += src_step;
    }
  });
}
#endif

}  // namespace
}  // namespace restride
