// Casts a tile's packed output, and cuts it into the destination's runs.
#pragma once

#include <utility>

#include "copy/box_factors.h"
#include "copy/box_walk.h"
#include "copy/run_boxes.h"

namespace restride {

class BoxWriter {
 public:
  BoxWriter(const Task& task, const BoxPlan& plan, Sweep& sweep, char* cast_buffer,
            PartialLine* partial)
      : task_(task),
        plan_(plan),
        sweep_(sweep),
        cast_buffer_(cast_buffer),
        partial_(partial),
        scale_(plan_, task.scale, task.factor_size, &TileAxis::scale, plan_.unit.scale),
        shift_(plan_, task.shift, task.factor_size, &TileAxis::shift, plan_.unit.shift) {
    reads_source_ = plan_.method == Method::Rows;
    const Size run_elements = units_in(plan_.axes, plan_.dst_run) * plan_.unit.elements;
    casts_ = !task.cast.empty();
    casts_into_runs_ = casts_ && !plan_.is_streamed && run_elements >= kCastBlock;
    // Streaming reads around its input, which only scratch allows.
    uses_buffer_ = !casts_into_runs_ && (casts_ || (plan_.is_streamed && reads_source_));
    if (plan_.is_streamed) task.kernels.start_stream(partial_, plan_.slots, spills_);
  }

  void start_tile(const TileWalker& tile, Leads leads) {
    leads_ = {reads_source_ ? leads.src : 0, leads.dst};
    origin_ = task_.dst + tile.dst();
    run_ = tile.units(plan_.dst_run);
    rows_.start(tile, plan_.dst_rows, &TileAxis::dst, &TileAxis::slot);
    if (!task_.factor_size) return;
    scale_.start_tile(tile);
    shift_.start_tile(tile);
  }

  void write(const char* data, Size units) {
    // A cast can stream its results itself, which keeps reads and writes finely mixed.
    while (plan_.streams_casts && units) {
      char* const out = origin_ + rows_.offset + done_ * plan_.unit.dst;
      const Size length = std::min(units, run_ - done_);
      const Size to_line = -reinterpret_cast<std::uintptr_t>(out) % kLine;
      const Size whole = length & -kCastBlock;
      if (!whole || (to_line && (length < 8 * kCastBlock || to_line % plan_.unit.dst))) break;
      const Size count = to_line ? std::min(to_line / plan_.unit.dst, plan_.strip) : whole;
      if (to_line) {
        write_by_runs(data, count);
      } else {
        stream_cast(out, data, count);
        advance(count, 1);
      }
      data += count * plan_.unit.src;
      units -= count;
    }
    const Size most = reads_source_ ? plan_.strip : units;
    for (Size done = 0; done < units; done += most)
      write_by_runs(data + done * plan_.unit.src, std::min(most, units - done));
  }

  void finish() {
    if (plan_.is_streamed) task_.kernels.finish_stream(partial_, plan_.slots, spills_);
  }

 private:
  void stream_cast(char* out, const char* data, Size units) {
    const Unit& unit = plan_.unit;
    const Leads leads{leads_.src, 0, true};
    if (casts_) return cast(out, data, units * unit.elements, leads);
    constexpr int kByte = int(Scalar::Uint8);
    task_.kernels.casts->between[0][kByte][kByte](out, data, units * unit.dst, leads, {});
  }

  void advance(Size units, Size runs) {
    if ((done_ += units) < run_) return;
    done_ = 0;
    rows_.advance(runs);
  }

  void write_by_runs(const char* data, Size units) {
    const Unit& unit = plan_.unit;
    Leads leads = leads_;
    if (uses_buffer_) {
      const Leads source_only{std::exchange(leads.src, 0), 0};
      if (!casts_) {
        task_.kernels.store({cast_buffer_, 0, units * unit.dst, 1}, data, source_only);
      } else {
        cast(cast_buffer_, data, units * unit.elements, source_only);
      }
      data = cast_buffer_;
    }
    while (units) {
      const Size length = std::min(units, run_ - done_);
      const Runs runs{origin_ + rows_.offset + done_ * unit.dst, rows_.fastest().step,
                      length * unit.dst, whole_runs_in(units)};
      if (casts_into_runs_) {
        cast(runs.dst, data, length * unit.elements, leads);
      } else if (plan_.is_streamed) {
        sweep_.rate = plan_.stream_sweep_rate;
        task_.kernels.stream(runs, data, partial_ + rows_.second_offset,
                             rows_.fastest().second_step, spills_, sweep_);
      } else {
        task_.kernels.store(runs, data, leads);
      }
      data += runs.count * length * (casts_into_runs_ ? unit.src : unit.dst);
      units -= runs.count * length;
      advance(length, runs.count);
    }
  }

  void cast(char* out, const char* data, Size elements, Leads leads) {
    if (!task_.factor_size) return task_.cast.run(out, data, elements, leads);
    while (elements) {
      const Size count = std::min({elements, scale_.reach(), shift_.reach()});
      task_.cast.run(out, data, count, leads, scale_.take(count), shift_.take(count));
      out += count * task_.cast.dst_size();
      data += count * task_.cast.src_size();
      elements -= count;
    }
  }

  // How many runs one kernel call can store; at least 1.
  Size whole_runs_in(Size units) const {
    if (done_ || casts_into_runs_ || units < 2 * run_) return 1;
    return std::min<Size>(rows_.fastest().left, std::uint32_t(units) / std::uint32_t(run_));
  }

  const Task& task_;
  const BoxPlan& plan_;
  Sweep& sweep_;
  char* const cast_buffer_;
  PartialLine* const partial_;
  BoxFactors scale_, shift_;
  bool reads_source_, casts_, casts_into_runs_, uses_buffer_;
  SpillQueue spills_;
  Odometer rows_;
  Leads leads_{};
  char* origin_ = nullptr;
  Size run_ = 0, done_ = 0;  // units
};

}  // namespace restride
