// What quantising and dequantising share: cutting an array into tiles, and walking their rows.
#pragma once

#include <functional>
#include <memory>

#include "quantize/quantize.h"

namespace restride::quantize {

const BlockKernels& kernels_for(const Settings& settings);

struct Span {
  Size start, length;

  Size first_block(Size block) const { return start / block; }
  Size blocks(Size block) const { return (start + length - 1) / block - start / block + 1; }
};
using Tile = SmallVector<Span>;

// Where one of a tile's rows is.
struct Row {
  Size values, data, scales, zeros;  // bytes to the start of the array's row
  Size index;                        // among the tile's rows
  Size block_row;                    // among the tile's rows of blocks
  bool starts_block;
};

class Tiling {
 public:
  // With `wants_blocks`, tiles are made of whole blocks unless those would not stay in a cache.
  Tiling(const BlockedArray& array, bool wants_blocks, const Settings& settings);

  const BlockAxis& last() const { return axes_[axes_.size() - 1]; }
  const Packing& packing() const { return packing_; }
  bool has_whole_blocks() const { return has_whole_blocks_; }
  Size volume() const { return volume_; }  // values in the array
  Size blocks() const;
  int threads() const { return threads_; }

  // Kernels work on the values where they are if they can, and otherwise on a dense copy of a tile.
  bool is_staged() const { return is_staged_; }
  bool is_transposed() const { return is_transposed_; }
  int value_type() const { return value_type_; }
  Size value_size() const { return value_type_ ? 2 : 4; }
  Size staged_bytes() const;
  Size most_blocks() const;  // that a tile touches

  // Where kernels find a row of a tile that starts at `column`.
  char* values_of(const Row& row, Size column, char* stage) const {
    return is_staged_ ? stage + row.index * stage_pitch_
                      : values_.first + row.values + column * value_size();
  }

  // Copies a tile's values to `stage`, or from it.
  void fetch(char* stage, const Tile& tile) const { copy(stage, tile, true); }
  void flush(char* stage, const Tile& tile) const { copy(stage, tile, false); }

  // Calls work(thread, tile, next) for each tile. `next` is likely to follow it on that thread.
  // `finish` ends each run of tiles.
  void for_each_tile(const std::function<void(int, const Tile&, const Tile&)>& work,
                     void (*finish)() = nullptr) const;

  // Bytes from one tile's first value, or code, to another's.
  Size values_between(const Tile& from, const Tile& to) const;
  Size data_between(const Tile& from, const Tile& to) const;

  template <class Visit>
  void for_each_row(const Tile& tile, Visit visit) const {
    Size index = 0;
    visit_rows(tile, 0, {0, 0, 0, 0, 0, 0, true}, index, visit);
  }

 private:
  void merge_axes(const SmallVector<BlockAxis>& given);
  Size choose_tile(bool wants_blocks);
  void locate(Tile& tile, Size index) const;
  void advance(Tile& tile) const;
  void copy(char* stage, const Tile& tile, bool is_fetch) const;

  template <class Visit>
  void visit_rows(const Tile& tile, int depth, Row outer, Size& index, Visit& visit) const {
    if (depth == axes_.size() - 1) return outer.index = index++, visit(outer);
    const BlockAxis& axis = axes_[depth];
    const Span span = tile[depth];
    const Size first_block = span.first_block(axis.block), blocks = span.blocks(axis.block);
    for (Size i = span.start; i < span.start + span.length; ++i) {
      const Size block = i / axis.block;
      const Row row{outer.values + i * axis.values,
                    outer.data + i * axis.data,
                    outer.scales + block * axis.scales,
                    outer.zeros + block * axis.zeros,
                    0,
                    outer.block_row * blocks + block - first_block,
                    outer.starts_block && (i == span.start || i % axis.block == 0)};
      visit_rows(tile, depth + 1, row, index, visit);
    }
  }

  const Part values_;
  const Packing packing_;
  Settings settings_;  // for the copies of staged tiles
  SmallVector<BlockAxis> axes_;
  SmallVector<Size> lengths_;  // of a tile
  Size volume_ = 1, tiles_ = 1, stage_pitch_;
  int value_type_, threads_;
  bool is_staged_, is_transposed_, has_whole_blocks_;
};

// The factors of a span's blocks, as kernels take them.
class FactorSpreader {
 public:
  // The span is at most kStrip long. The result may be `of_blocks` itself.
  const float* spread(const float* of_blocks, Size block, Span span);
  int shift() const { return shift_; }

 private:
  int shift_ = 0;
  float spread_[kStrip + kStep];
};

// Zeroed scratch with room for kStep more.
template <class T>
std::unique_ptr<T[]> make_scratch(Size count) {
  return std::make_unique<T[]>(count + kStep);
}

}  // namespace restride::quantize
