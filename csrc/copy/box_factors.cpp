#include "copy/box_factors.h"

#include <cstring>

namespace restride {
namespace {

template <class Word>
void collect_words(char* out, const char* from, Size step, Size count) {
  Word word;
  std::memcpy(&word, from, sizeof word);
  if (step == 0) {
    for (Size i = 0; i < count; ++i) std::memcpy(out + i * sizeof word, &word, sizeof word);
    return;
  }
  for (Size i = 0; i < count; ++i) std::memcpy(out + i * sizeof word, from + i * step, sizeof word);
}

}  // namespace

void BoxFactors::start_tile(const TileWalker& tile) {
  SmallVector<Odometer::Level> levels;
  const auto add = [&](Size count, Size step) {
    if (count == 1) return;
    if (levels.empty() || levels.back().count * levels.back().step != step) {
      return levels.push_back({count, count, step, 0});
    }
    levels.back().left = levels.back().count *= count;
  };
  add(plan_.unit.elements, unit_step_);
  for (const AxisList* list : {&plan_.dst_run, &plan_.dst_rows}) {
    for (int i : *list) add(tile.extent(i), tile.axis(i).*stride_);
  }
  if (levels.empty()) levels.push_back({1, 1, 0, 0});

  const Odometer::Level first = levels[0];
  const bool is_long = first.count >= kCastBlock;
  period_ = 1;
  period_step_ = 0;
  if (first.step == 0) {
    pattern_ = is_long ? Pattern::Periodic : Pattern::Scattered;
  } else if (first.count <= kCapacity / 4 && levels.size() > 1 && levels[1].step == 0) {
    pattern_ = Pattern::Periodic;
    period_ = first.count;
    period_step_ = first.step;
    levels.pop_front();
    levels[0].left = levels[0].count *= period_;
  } else {
    pattern_ = is_long && first.step == size_ ? Pattern::Dense : Pattern::Scattered;
  }
  origin_ = tile.offset(stride_);
  place_.start(levels);
}

Size BoxFactors::reach() const {
  if (pattern_ == Pattern::Scattered) return kCapacity;
  const Size left = place_.fastest().left;
  return period_ == 1 ? left : std::min(left, (kCapacity - period_) & -kCastBlock);
}

Factors BoxFactors::take(Size count) {
  const Size offset = origin_ + place_.offset;
  if (pattern_ == Pattern::Dense) {
    place_.advance(count);
    return {table_ + offset, size_};
  }
  if (pattern_ != Pattern::Periodic) {
    held_period_ = 0;
    for (Size at = 0; at < count;) {
      const Size run = std::min(count - at, place_.fastest().left);
      collect(at, origin_ + place_.offset, place_.fastest().step, run);
      place_.advance(run);
      at += run;
    }
    return {buffer_, size_};
  }

  const Odometer::Level& level = place_.fastest();
  if (held_period_ != period_ || held_offset_ != offset || held_step_ != period_step_) {
    held_period_ = period_, held_offset_ = offset, held_step_ = period_step_;
    Size filled = period_;
    collect(0, offset, period_step_, filled);
    for (; period_ > 1 && filled < kCapacity; filled *= 2) {
      std::memcpy(buffer_ + filled * size_, buffer_, std::min(filled, kCapacity - filled) * size_);
    }
  }
  const Factors factors =
      period_ == 1 ? Factors{buffer_, 0}
                   : Factors{buffer_ + (level.count - level.left) % period_ * size_, size_};
  place_.advance(count);
  return factors;
}

void BoxFactors::collect(Size at, Size offset, Size step, Size count) {
  const auto collect = size_ == 4 ? collect_words<std::uint32_t> : collect_words<std::uint64_t>;
  collect(buffer_ + at * size_, table_ + offset, step, count);
}

}  // namespace restride
