#include "copy/box_plan.h"

#include <cstdlib>

#include "copy/cost.h"

namespace restride {
namespace {

constexpr Size kLane = 16;          // bytes that a shuffle picks from
constexpr Size kWidestVector = 64;  // bytes
constexpr Size kFewRuns = 32;       // that hardware prefetchers follow at once
constexpr Size kShortAxis = 32;     // shorter axes are not worth a kernel call each
constexpr Size kLargestCell = 256;  // units
constexpr Size kShortestTable = 64;
constexpr double kShuffleSetup = 15;  // cycles to start on each vector of a program

AxisList slice(const AxisList& list, int begin, int end) {
  AxisList part;
  for (int i = begin; i < end; ++i) part.push_back(list[i]);
  return part;
}

// `first`, then the tile's other axes in the order of `rest`.
AxisList followed_by(const TileAxes& axes, AxisList first, const AxisList& rest) {
  for (int i : rest) {
    if (axes[i].block > 1 && !first.contains(i)) first.push_back(i);
  }
  return first;
}

// Where the axes from order[begin] on stop acting as one axis with the given step.
int end_of_run(const TileAxes& axes, const AxisList& order, int begin, Stride stride, Size step) {
  int end = begin;
  while (end < order.size() && axes[order[end]].*stride == step) {
    const TileAxis& axis = axes[order[end++]];
    if (!axis.is_whole()) break;
    step *= axis.block;
  }
  return end;
}

class BoxPlanner {
 public:
  BoxPlanner(const Layout& layout, const Kernels& kernels, const Tuning& tuning)
      : layout_(layout), kernels_(kernels), tuning_(tuning) {}

  BoxPlan plan(Size dst_offset) {
    choose_shape();
    choose_method();
    choose_stores();
    choose_fetching();
    if (plan_.is_streamed) align_tiles(dst_offset);
    plan_.cycles += cycles_to_store(units_in(axes_, plan_.dst_run));
    if (plan_.is_staged) plan_.cycles += cycles_to_stage(plan_.src.run_bytes, unit_.src);
    plan_.tiles = 1;
    for (const TileAxis& axis : axes_) plan_.tiles *= axis.tiles();
    return std::move(plan_);
  }

 private:
  void choose_shape() {
    const Size units = layout_.units();
    plan_.unit = unit_;
    plan_.is_prefetched = units * (unit_.src + unit_.dst) > tuning_.unfetched_copy;
    axes_ = choose_tile(layout_, tuning_.dst_run, tuning_);
    src_order_ = order_by(axes_, &TileAxis::src);
    dst_order_ = order_by(axes_, &TileAxis::dst);
    if (units * unit_.dst >= tuning_.streamed_copy) {
      consider_streaming();
    } else if (footprint_of(axes_, src_order_, &TileAxis::src, unit_.src).runs > 2 * kFewRuns) {
      axes_ =
          choose_tile(layout_, short_dst_run(), tuning_);  // the cache makes short runs cheap too
    }

    const AxisList dst_span = footprint_of(axes_, dst_order_, &TileAxis::dst, unit_.dst).span;
    plan_.src = footprint_of(axes_, src_order_, &TileAxis::src, unit_.src);
    plan_.src.rows.sort_by([](int i) { return i; });
    order_ = followed_by(axes_, dst_span, src_order_);
    if (order_.empty()) order_.push_back(0);
    plan_.strip = std::max<Size>(1, tuning_.strip / unit_.src);
  }

  // A narrowing cast mostly reads, and a kernel wants a vector's worth of source for each run.
  Size short_dst_run() const {
    const Size run = tuning_.short_dst_run / (unit_.src > unit_.dst ? 2 : 1);
    return std::max({run, tuning_.line, kWidestVector * unit_.dst / unit_.src});
  }

  void consider_streaming() {
    const Footprint src = footprint_of(axes_, src_order_, &TileAxis::src, unit_.src);
    const Footprint dst = footprint_of(axes_, dst_order_, &TileAxis::dst, unit_.dst);
    const bool reads_in_sequence = src.runs <= 2 * kFewRuns || src.run_bytes >= kLongRun;
    const bool writes_in_sequence = dst.runs <= kFewRuns || dst.run_bytes >= 2 * kLongRun;
    if (reads_in_sequence && writes_in_sequence) {
      plan_.is_streamed = tuning_.streams_long_runs && continuous_bytes(axes_) >= kLongRun;
      return;
    }
    // Streamed runs may be short, which leaves the tile few and long runs to read. If those would
    // cut across the destination's, shorter ones may not.
    Tuning tuning = tuning_;
    for (int tries = 0; tries < 4; ++tries, tuning.src_run /= 2) {
      const TileAxes slim = choose_tile(layout_, short_dst_run(), tuning);
      if (continuous_bytes(slim) < kLongRun) continue;
      axes_ = slim;
      break;
    }
    plan_.is_streamed = continuous_bytes(axes_) >= kLongRun / 2;
  }

  // How much of the destination is written in sequence, by one run and those that continue it.
  Size continuous_bytes(const TileAxes& axes) const {
    Size bytes = unit_.dst;
    bool is_past_run = false;
    for (const TileAxis& axis : axes) {
      if (axis.dst != bytes || (is_past_run && axis.block > 1)) break;
      bytes *= axis.extent;
      is_past_run |= !axis.is_whole();
    }
    return bytes;
  }

  void set_staged(bool is_staged) {
    plan_.is_staged = is_staged;
    // An odd number of lines spreads the rows over the whole cache.
    Size pitch = round_up(plan_.src.run_bytes, kLine) | kLine;
    for (int i : plan_.src.rows) {
      axes_[i].read = is_staged ? pitch : axes_[i].src;
      pitch *= axes_[i].block;
    }
    plan_.stage_bytes = is_staged ? pitch : 0;
  }

  // Whether the source rows of a tile crowd a few sets of the first-level cache.
  bool rows_alias() const {
    constexpr Size kWays = 8;
    return plan_.src.runs > kWays && (plan_.src.rows.size() > 1 ||
                                      crowds_cache(plan_.src.runs, axes_[plan_.src.rows[0]].src));
  }

  void set_cell(int cell_end) {
    plan_.cell = slice(order_, 0, cell_end);
    plan_.along = order_[cell_end];
    plan_.batch = slice(order_, cell_end + 1, order_.size());
    plan_.cell_units = units_in(axes_, plan_.cell);
    plan_.step = axes_[plan_.along].read;
  }

  void set_piece(Size granule) {
    plan_.piece = std::max<Size>(1, plan_.strip / plan_.cell_units / granule) * granule;
  }

  // A cell takes in axes until what follows it is worth a kernel call.
  int choose_cell_end() const {
    int end = 0;
    for (Size units = 1; end + 1 < order_.size();) {
      const TileAxis& axis = axes_[order_[end]];
      units *= axis.block;
      const bool is_long = (axis.block >= kShortAxis || unit_.src >= kLine) &&
                           (units * unit_.src >= kLongRun / 2 || axis.block >= 4 * kShortAxis);
      if (is_long || units > kLargestCell || units * unit_.src > 2 * kLongRun) break;
      ++end;
      // The last tile's cells are narrower. They can use the table's start only if this is last.
      if (!axis.is_whole()) break;
    }
    return end;
  }

  void choose_method() {
    const int cell_end = choose_cell_end();
    const TileAxis& along = axes_[order_[cell_end]];
    const bool is_in_order = cell_end == 0 && along.src == unit_.src;
    // Staging pays when the kernel comes back to a line. Shuffles may overshoot only into the
    // source's own next cell, or into scratch.
    const bool revisits = !is_in_order && unit_.src < kLine && plan_.src.run_bytes > unit_.src;
    const bool may_overshoot = along.src != 0 && plan_.src.span.contains(order_[cell_end]);
    set_staged(revisits && rows_alias());
    tabulate(cell_end);
    plan_.method = is_in_order ? Method::Rows : Method::Gather;
    set_piece(1);
    plan_.cycles = is_in_order ? 0 : (unit_.src & (unit_.src - 1) ? 1.5 : 1) + unit_.src / 32.0;
    if (is_in_order || !kernels_.shuffle || unit_.src >= kLane) return;

    const Size cell_units = plan_.cell_units;
    plan_.shuffle = compile_shuffle(plan_.offsets.data(), cell_units, unit_.src, plan_.step);
    const ShuffleProgram& program = plan_.shuffle;
    const double setup = kShuffleSetup / along.block;
    const double cycles =
        (program.cycles_per_cell * (program.vectors.size() > 4 ? 1 : 0.6) + setup) / cell_units;
    if (program.vectors.empty() || along.block < 4 * program.cells || cycles > plan_.cycles) return;
    if (program.overshoots && !plan_.is_staged &&
        !(may_overshoot && std::abs(along.src) < kLongRun)) {
      if (along.src != 0 && plan_.src.run_bytes < kLane) return;  // staging would be the gather
      set_staged(true);
      tabulate(cell_end);
      plan_.shuffle = compile_shuffle(plan_.offsets.data(), cell_units, unit_.src, plan_.step);
      if (program.vectors.empty()) return;
    }
    plan_.method = Method::Shuffle;
    plan_.cycles = cycles;
    plan_.guard =
        plan_.is_staged || !program.overshoots ? 0 : (kLane - 1) / std::abs(plan_.step) + 1;
    if (program.spills) plan_.strip = std::max<Size>(1, plan_.strip - kLane);
    set_piece(16 * program.cells);
  }

  void tabulate(int cell_end) {
    set_cell(cell_end);
    std::vector<Size>& offsets = plan_.offsets;
    const Size cell_units = plan_.cell_units;
    plan_.table_cells = (kShortestTable + cell_units - 1) / cell_units;
    offsets.assign(cell_units * plan_.table_cells, 0);
    Size filled = 1;
    const auto repeat = [&](Size times, Size step) {
      for (Size i = filled; i < filled * times; ++i) offsets[i] = offsets[i - filled] + step;
      filled *= times;
    };
    for (int i : plan_.cell) repeat(axes_[i].block, axes_[i].read);
    repeat(plan_.table_cells, plan_.step);
  }

  void choose_stores() {
    const int run_end = end_of_run(axes_, order_, 0, &TileAxis::dst, unit_.dst);
    plan_.dst_run = slice(order_, 0, run_end);
    plan_.dst_rows = slice(order_, run_end, order_.size());
    plan_.dst = footprint_of(axes_, order_, &TileAxis::dst, unit_.dst);

    const Size run_bytes = units_in(axes_, plan_.dst_run) * unit_.dst;
    if (run_bytes < kLine) plan_.is_streamed = false;
    plan_.is_direct = !layout_.is_cast && plan_.method != Method::Rows && !plan_.is_streamed &&
                      run_end > plan_.cell.size();
    if (plan_.is_direct && plan_.method == Method::Shuffle && plan_.shuffle.spills) {
      const Size cell_bytes = plan_.cell_units * unit_.dst;
      plan_.guard = std::max(plan_.guard, (kLane - 1) / cell_bytes + 1);
    }

    // Runs that continue one another share a slot.
    plan_.slots = 1;
    const int continued = end_of_run(axes_, dst_order_, 0, &TileAxis::dst, unit_.dst);
    for (int i : plan_.dst_rows) {
      if (i < continued) continue;
      axes_[i].slot = plan_.slots;
      plan_.slots *= axes_[i].block;
    }
    if (!plan_.is_streamed) plan_.slots = 0;
  }

  void choose_fetching() {
    // Leads suit a kernel that goes over a tile once, in the source's order.
    const auto is_faster = [&](int a, int b) {
      return std::abs(axes_[a].src) < std::abs(axes_[b].src);
    };
    const bool reads_in_order =
        (plan_.method == Method::Rows &&
         (plan_.src.runs == 1 || !plan_.is_streamed || layout_.is_cast)) ||
        (plan_.method == Method::Shuffle && plan_.shuffle.vectors.size() == 1 &&
         !plan_.is_streamed &&
         std::is_sorted(order_.begin() + plan_.cell.size(), order_.end(), is_faster));
    plan_.is_swept = plan_.is_staged || (plan_.is_prefetched && !reads_in_order);
    const Size fetched = plan_.src.lines() * kLine * Sweep::kEvenRate,
               units = units_in(axes_, order_);
    plan_.sweep_rate = (fetched - 1) / (units * unit_.src) + 1;
    // A cast that streams cannot sweep, so the kernel before it does all of that.
    const bool has_last_word =
        plan_.method == Method::Rows ? !plan_.is_swept : unit_.dst > unit_.src;
    plan_.streams_casts = plan_.is_streamed && has_last_word;
    if (plan_.streams_casts && plan_.method == Method::Rows) plan_.piece = axes_[plan_.along].block;
    if (plan_.is_streamed && !plan_.streams_casts) plan_.sweep_rate /= 2;
    plan_.stream_sweep_rate =
        (fetched - 1) / ((plan_.method == Method::Rows ? 1 : 2) * units * unit_.dst) + 1;
  }

  // Where all runs start at the same place in a line, tiles can store whole lines.
  void align_tiles(Size dst_offset) {
    TileAxis& fastest = axes_[0];
    const Size line = tuning_.line;
    if (fastest.is_whole() || fastest.block * unit_.dst % line || fastest.dst != unit_.dst) return;
    if (plan_.method == Method::Shuffle && !plan_.cell.empty()) return;  // cells must be whole
    for (int i = 1; i < axes_.size(); ++i) {
      if (axes_[i].dst % line) return;
    }
    for (Size shift = 0; shift < std::min(line, fastest.block); ++shift) {
      if (shift * unit_.dst % line == dst_offset) {
        fastest.shortfall = shift;
        return;
      }
    }
  }

  const Layout& layout_;
  const Kernels& kernels_;
  const Tuning& tuning_;
  const Unit& unit_ = layout_.unit;
  BoxPlan plan_{};
  TileAxes& axes_ = plan_.axes;
  AxisList src_order_, dst_order_;
  AxisList order_;  // the destination's runs, then the rest as the source has it
};

}  // namespace

BoxPlan plan_boxes(const Layout& layout, Size dst_offset, const Kernels& kernels,
                   const Tuning& tuning) {
  return BoxPlanner(layout, kernels, tuning).plan(dst_offset);
}

std::string describe(const BoxPlan& plan) {
  using std::to_string;
  const char* const kMethods[] = {"rows", "shuffle", "gather"};
  const auto blocks = [&](const AxisList& list) {
    std::string text;
    for (int i : list) text += (text.empty() ? "" : "x") + to_string(plan.axes[i].block);
    return text.empty() ? "1" : text;
  };
  const auto runs = [](const Footprint& side) {
    return to_string(side.runs) + " x " + to_string(side.run_bytes) + " B";
  };
  return kMethods[static_cast<int>(plan.method)] + (" of " + to_string(plan.unit.src)) +
         " B units; " + to_string(plan.tiles) + " tiles of (" + blocks(plan.cell) + ", " +
         to_string(plan.axes[plan.along].block) + ", " + blocks(plan.batch) + "); reads " +
         runs(plan.src) + (plan.is_staged ? ", staged" : "") + "; writes " + runs(plan.dst) +
         (plan.is_streamed ? ", streamed" : "") + (plan.is_direct ? ", direct" : "");
}

}  // namespace restride
