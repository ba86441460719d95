#include "copy/box_fetcher.h"

#include <cstring>

namespace restride {

BoxFetcher::BoxFetcher(const Task& task, const BoxPlan& plan, const TileWalker& first, Size tiles,
                       char* even_stage, char* odd_stage)
    : Sweep{},
      task_(task),
      plan_(plan),
      cursor_(first, plan_.src),
      scout_(first, plan_.src),
      stages_{even_stage, odd_stage},
      tiles_(plan_.is_swept ? tiles : 0) {
  refill = [](Sweep& sweep) { return static_cast<BoxFetcher&>(sweep).next_stretch(); };
  if (plan_.is_staged) {
    for (Size lead = 0; lead < task.tuning.prefetch_lead; scout_.next()) {
      lead += std::max(scout_.bytes(), kLine) * (scout_.is_abreast() ? kStreams : 1);
    }
  } else if (is_small(plan_.src, task.tuning)) {
    depth_ = 2;
  }
}

const char* BoxFetcher::start_tile(const TileWalker& tile) {
  // Finishes what the kernels have left over, and allows them one more tile.
  if (!is_idle) task_.kernels.finish_sweep(*this);
  const Size index = started_++;
  is_idle = tiles_ == 0;
  owed = 0;
  if (!plan_.is_staged) return task_.src + tile.src();
  return stages_[index % 2] - tile.span(plan_.src).low;
}

bool BoxFetcher::next_stretch() {
  // Unless a run starts on a line, its steps stop one line short.
  for (int i = 0; i < kStreams && ahead; ++i)
    __builtin_prefetch(ahead + end - 1 + (step == kLine ? i * pitch : 0), 0, 2);
  is_idle = cursor_.tile() >= std::min(tiles_, started_ + depth_);
  if (is_idle) return false;

  const Size bytes = cursor_.bytes();
  const bool is_abreast = cursor_.is_abreast();
  const bool is_quartered = !is_abreast && bytes >= kStreams * kLine;
  pitch = is_abreast ? cursor_.rows().step : is_quartered ? kLine : 0;
  step = is_quartered ? kStreams * kLine : kLine;
  position = 0;
  end = bytes;
  last = std::max<Size>(bytes - step, 0);
  ahead = src = task_.src + cursor_.offset();
  if (plan_.is_staged) {
    stage = stages_[cursor_.tile() % 2] + cursor_.staged_offset();
    stage_pitch = is_abreast ? cursor_.rows().second_step : pitch;
    if (bytes < kLine) {
      for (int i = 0; i < kStreams; ++i)
        std::memcpy(stage + i * stage_pitch, src + i * pitch, bytes);
      stage = nullptr;
    }
    ahead = task_.src + scout_.offset();
    scout_.next();
  }

  cursor_.next();
  return true;
}

}  // namespace restride
