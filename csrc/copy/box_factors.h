// Serves a scale or a shift in the order in which a tile's elements are cast.
#pragma once

#include "copy/box_plan.h"
#include "copy/box_walk.h"

namespace restride {

class BoxFactors {
 public:
  // `size` is that of a value; `unit_step` is the stride between the elements of a unit.
  BoxFactors(const BoxPlan& plan, const char* table, Size size, Stride stride, Size unit_step)
      : plan_(plan), table_(table), size_(size), stride_(stride), unit_step_(unit_step) {}

  void start_tile(const TileWalker& tile);

  // The most that the next `take` can serve.
  Size reach() const;

  // The values of the next `count` elements.
  Factors take(Size count);

 private:
  enum class Pattern {
    Periodic,   // a few values, or one, repeat: they are laid out once
    Dense,      // the table itself is in order
    Scattered,  // they are collected for each call
  };
  static constexpr Size kCapacity = 1024;  // values

  void collect(Size at, Size offset, Size step, Size count);

  const BoxPlan& plan_;
  const char* const table_;
  const Size size_;
  const Stride stride_;
  const Size unit_step_;
  Pattern pattern_;
  Odometer place_;
  Size origin_, period_, period_step_;
  Size held_offset_ = 0, held_period_ = 0, held_step_ = 0;  // the period that is in the buffer
  alignas(kLine) char buffer_[kCapacity * sizeof(double)];
};

}  // namespace restride
