// Works ahead of the kernels on the source: prefetches it, and stages the next tile.
//
// It only describes that work, in a Sweep. The kernels do it, a few lines at a time between
// their own steps.
#pragma once

#include "copy/box_walk.h"
#include "copy/run_boxes.h"

namespace restride {

// Goes through the source of a range of tiles: four runs abreast where it can, since hardware
// prefetchers then have more in flight, and otherwise one.
class RunCursor {
 public:
  RunCursor(const TileWalker& first, const Footprint& src) : tile_(first), src_(src) {
    start_tile();
  }

  Size tile() const { return tiles_passed_; }
  Size bytes() const { return bytes_; }
  Size offset() const { return origin_ + rows_.offset; }
  Size staged_offset() const { return rows_.second_offset; }
  const Odometer::Level& rows() const { return rows_.fastest(); }
  bool is_abreast() const { return rows().left >= Sweep::kStreams; }

  void next() {
    if (rows_.advance(is_abreast() ? Sweep::kStreams : 1)) return;
    ++tiles_passed_;
    tile_.next();
    start_tile();
  }

 private:
  void start_tile() {
    const TileWalker::Span span = tile_.span(src_);
    origin_ = tile_.src() + span.low;
    bytes_ = span.bytes;
    rows_.start(tile_, src_.rows, &TileAxis::src, &TileAxis::read);
  }

  TileWalker tile_;
  const Footprint& src_;
  Odometer rows_;
  Size tiles_passed_ = 0, origin_ = 0, bytes_ = 0;
};

class BoxFetcher : public Sweep {
 public:
  BoxFetcher(const Task& task, const BoxPlan& plan, const TileWalker& first, Size tiles,
             char* even_stage, char* odd_stage);

  // Returns where the kernels find the tile's first unit.
  const char* start_tile(const TileWalker& tile);

 private:
  bool next_stretch();

  const Task& task_;
  const BoxPlan& plan_;
  RunCursor cursor_;
  RunCursor scout_;  // for staged tiles: what to prefetch while the cursor's runs are copied
  char* const stages_[2];
  Size tiles_;        // to fetch in all
  Size depth_ = 1;    // how many tiles it may be ahead
  Size started_ = 0;  // tiles
};

}  // namespace restride
