#include "copy/matrix_plan.h"

#include <cstdlib>

#include "copy/cost.h"

namespace restride {
namespace {

constexpr Size kMostColumns = 1024;   // the page of each stays in the TLB
constexpr Size kMostRows = 256;       // a line of each stays in the first-level cache
constexpr Size kLargestBand = 16384;  // bytes; it shares the first-level cache with its source

Size lowest_bit(Size value) { return value & -value; }

// Units that make whole lines.
Size granule_of(Size unit, Size line) { return line / std::min(line, lowest_bit(unit)); }

// Tiles of about that size. None is a sliver, and all but the first and last have whole granules.
Cuts cut(Size extent, Size wanted, Size granule, Size shift) {
  if (2 * extent <= 3 * wanted || extent < shift + 2 * granule) return {extent, extent, 1, 0};
  const Size size =
      round_up(std::max<Size>(1, extent / ((extent + wanted / 2) / wanted) - granule / 2), granule);
  return {extent, size, std::max<Size>(1, (extent - shift - granule) / size + 1), shift};
}

class MatrixPlanner {
 public:
  MatrixPlanner(const Layout& layout, const Tuning& tuning, MatrixPlan& plan)
      : layout_(layout), tuning_(tuning), plan_(plan), rest_(layout.axes) {}

  bool plan(std::uintptr_t dst, std::uintptr_t src) {
    plan_.unit = unit_;
    if (std::min(unit_.src, unit_.dst) > kWidestTransposed || !group_axes()) return false;
    // Eight-byte elements cost too little to transpose.
    plan_.is_narrowed = unit_.dst < unit_.src && unit_.src <= 4 * unit_.elements &&
                        !layout_.factor_size && height_ >= 8 &&
                        width_ * unit_.elements >= 4 * kCastBlock;
    plan_.kernel_unit = plan_.is_narrowed ? unit_.dst : unit_.src;
    if (plan_.kernel_unit > kWidestTransposed) return false;
    plan_.side = transposed_side(plan_.kernel_unit);
    plan_.block = transposed_block(plan_.kernel_unit);
    const Size units = layout_.units();
    plan_.is_prefetched = units * (unit_.src + unit_.dst) > tuning_.unfetched_copy;
    plan_.is_streamed = units * unit_.dst >= tuning_.streamed_copy;
    cut_rows(dst + plan_.origin.dst);
    cut_columns(src + plan_.origin.src);
    choose_band();
    order_tiles();
    choose_stores();
    estimate();
    return true;
  }

 private:
  // The first of the other axes whose stride is that long, or -1.
  int find(Size Axis::* stride, Size step) const {
    for (int i = 0; i < rest_.size(); ++i) {
      if (std::abs(rest_[i].*stride) == step) return i;
    }
    return -1;
  }

  Axis take(int index) {
    const Axis axis = rest_[index];
    rest_.erase(index);
    return axis;
  }

  void add_to_rows(int index) {
    plan_.rows.push_back(take(index));
    height_ *= plan_.rows.back().extent;
  }

  void add_to_columns(int index) {
    Axis axis = take(index);
    if (axis.src < 0) reverse(axis, plan_.origin);
    plan_.columns.push_back(axis);
    width_ *= axis.extent;
  }

  bool group_axes() {
    if (rest_.size() < 2 || rest_[0].dst != unit_.dst) return false;
    plan_.src_end = unit_.src;
    int fastest = 0;
    const auto size_of_step = [&](int i) { return std::size_t(std::abs(rest_[i].src)) - 1; };
    for (int i = 0; i < rest_.size(); ++i) {
      plan_.src_end += std::max<Size>(0, (rest_[i].extent - 1) * rest_[i].src);
      if (size_of_step(i) < size_of_step(fastest)) fastest = i;
    }
    const Size step = std::abs(rest_[fastest].src);
    if (fastest == 0 || step < unit_.src || (step > unit_.src && step > kLine / 2)) return false;
    add_to_columns(fastest);
    add_to_rows(0);

    // An axis that would lengthen either side's runs goes to the side that has the shorter ones.
    for (;;) {
      const Size src_run = width_ * step, dst_run = height_ * unit_.dst;
      const int for_src = src_run < 4 * kLongRun ? find(&Axis::src, src_run) : -1;
      // Uneven rows are staged, which short ones are not worth.
      const bool stays_even = for_src < 0 && src_run < kLine && height_ >= kLine;
      const int for_dst = dst_run < 4 * kLongRun && !stays_even ? find(&Axis::dst, dst_run) : -1;
      if (for_dst >= 0 && (for_src < 0 || dst_run <= src_run)) {
        add_to_rows(for_dst);
      } else if (for_src >= 0) {
        add_to_columns(for_src);
      } else {
        return true;
      }
    }
  }

  // Whether every run starts at the same place in a line.
  bool keeps_place_in_line(Size Axis::* stride, const SmallVector<Axis>& others,
                           Size line = kLine) const {
    const auto is_whole = [&](const Axis& axis) { return axis.*stride % line == 0; };
    return std::all_of(others.begin(), others.end(), is_whole) &&
           std::all_of(rest_.begin(), rest_.end(), is_whole);
  }

  // Units from `address` to a line, if that is the same for every run.
  Size shift_to_line(std::uintptr_t address, Size Axis::* stride, const SmallVector<Axis>& others,
                     Size line) const {
    const Size step = stride == &Axis::dst ? unit_.dst : plan_.columns[0].src;
    if (!keeps_place_in_line(stride, others, line)) return 0;
    for (Size shift = 0; shift < granule_of(step, line); ++shift) {
      if ((address + shift * step) % line == 0) return shift;
    }
    return 0;
  }

  bool can_be_one_run() const {
    return plan_.rows.size() == 1 &&
           std::abs(plan_.rows[0].src) <= width_ * plan_.columns[0].src + kLine;
  }

  bool can_merge() const { return plan_.columns[0].dst == height_ * unit_.dst; }

  Size least_band() const {
    return plan_.side > 1 && plan_.kernel_unit != 3 ? plan_.side : plan_.block;
  }

  // Streamed runs can be short, unless they all go to the same channel of the memory.
  Size wanted_dst_run() const {
    if (!plan_.is_streamed) return tuning_.dst_run;
    const Size alignment = std::min(lowest_bit(std::abs(plan_.columns[0].dst)), 2 * kLongRun);
    const Size spreading = alignment / (plan_.is_narrowed ? 8 : 4);  // narrowing mostly reads
    return std::max(tuning_.short_dst_run, std::min(spreading, tuning_.aliased_dst_run));
  }

  void cut_rows(std::uintptr_t dst) {
    const Size unit = plan_.kernel_unit, step = plan_.columns[0].src, run = wanted_dst_run();
    // Few enough that the source's runs stay long too.
    const Size tile = (run > tuning_.short_dst_run ? 2 : 1) * tuning_.largest_tile;
    Size rows = std::min({std::max(run / unit_.dst, kLine / unit), kMostRows,
                          std::max(kLine, tile / (kLongRun / 2))});
    if (can_be_one_run()) rows = std::max(rows, 2 * tuning_.smallest_tile / (width_ * step));
    // Whole columns merge into long runs, which is worth shorter reads.
    const Size least_read = (height_ * unit_.dst < kLongRun / 2 ? 1 : 3) * kLongRun / 4;
    const Size least_tile = height_ * std::min(width_, least_read / step) * unit;
    if (can_merge() && least_tile <= 2 * tuning_.largest_tile) rows = height_;

    rows = std::min({rows, height_, kLargestBand / (least_band() * std::max(unit, unit_.dst))});
    // Tiles, and so threads, share no line of the destination.
    const Size line =
        keeps_place_in_line(&Axis::dst, plan_.columns, tuning_.line) ? tuning_.line : kLine;
    plan_.row_cuts = cut(height_, rows, std::max(granule_of(unit_.dst, line), plan_.side),
                         shift_to_line(dst, &Axis::dst, plan_.columns, line));
    plan_.is_merged = can_merge() && plan_.row_cuts.count == 1;
  }

  void cut_columns(std::uintptr_t src) {
    const Size rows = plan_.row_cuts.size, pitch = plan_.rows[0].src;
    const bool is_packed = can_be_one_run() && std::abs(pitch) < kLongRun / 2;
    plan_.is_staged = plan_.rows.size() > 1 || plan_.is_narrowed || plan_.is_stepped() ||
                      (plan_.is_streamed && !is_packed && crowds_cache(rows, pitch));
    const Size fitting = tuning_.largest_tile / (rows * plan_.kernel_unit);
    const bool may_be_large = plan_.is_staged || plan_.is_merged || !plan_.is_prefetched;
    const Size run = std::max(tuning_.src_run, tuning_.smallest_tile / rows);
    Size columns = std::min(may_be_large ? 2 * fitting : fitting, run / plan_.columns[0].src);
    if (can_be_one_run() && width_ <= 2 * fitting) columns = width_;
    if (!plan_.is_merged) columns = std::min(columns, kMostColumns);
    plan_.column_cuts = cut(width_, std::max<Size>(columns, 1), plan_.block,
                            shift_to_line(src, &Axis::src, plan_.rows, kLine));
    plan_.is_one_run = can_be_one_run() && plan_.column_cuts.count == 1;
  }

  // Part of a block, or whole ones.
  void choose_band() {
    const Size unit = plan_.kernel_unit;
    const bool has_few_rows = height_ < plan_.side,
               spills = has_few_rows || unit != lowest_bit(unit);
    // A band may lie on both sides of a page's start, unless its stores spill across columns.
    const Size bytes =
        spills ? tuning_.strip - kLine : 2 * tuning_.strip * unit / std::max(unit, unit_.dst);
    const Size fitting = bytes / (plan_.row_cuts.size * unit);
    plan_.band = least_band();
    while (plan_.band < plan_.block && (2 * plan_.band <= fitting || has_few_rows)) plan_.band *= 2;
    if (fitting >= plan_.block) plan_.band = fitting / plan_.block * plan_.block;
  }

  // Runs are continued at once where they can be. Otherwise the source is read in order.
  void order_tiles() {
    const SmallVector<Axis>& columns = plan_.columns;
    const bool is_cut = plan_.is_merged && columns[0].extent > plan_.column_cuts.size;
    continuous_bytes_ = height_ * unit_.dst * (plan_.is_merged ? columns[0].extent : 1);
    const int next = is_cut ? -1 : find(&Axis::dst, continuous_bytes_);
    plan_.period = is_cut;
    Size period = 1, spanned = plan_.is_merged ? columns[0].extent : 1;
    for (int i = plan_.is_merged; i < columns.size() && !is_cut && plan_.row_cuts.count == 1; ++i) {
      if (columns[i].dst == continuous_bytes_ && spanned < plan_.column_cuts.size &&
          !plan_.period) {
        plan_.period = period;
        continuous_bytes_ *= columns[i].extent;
      }
      period *= columns[i].extent;
      spanned *= columns[i].extent;
    }

    SmallVector<Axis>& axes = plan_.tile_axes;
    const auto add_cuts = [&](const Cuts& cuts) {
      axes.push_back({cuts.count, 0, 0, 0, 0});
      return axes.size() - 1;
    };
    // Runs of whole lines leave nothing to continue.
    const bool reads_on =
        plan_.is_streamed && plan_.row_cuts.count > 2 && keeps_place_in_line(&Axis::dst, columns);
    if (reads_on) plan_.column_axis = add_cuts(plan_.column_cuts);
    plan_.row_axis = add_cuts(plan_.row_cuts);
    if (next >= 0) {
      axes.push_back(take(next));
      continuous_bytes_ *= axes.back().extent;
    }
    if (!reads_on) plan_.column_axis = add_cuts(plan_.column_cuts);
    rest_.sort_by([](const Axis& axis) { return std::abs(axis.src); });
    for (const Axis& axis : rest_) axes.push_back(axis);
    plan_.tiles = 1;
    for (const Axis& axis : axes) plan_.tiles *= axis.extent;
  }

  Size run_units() const {
    const Size columns = std::min(plan_.columns[0].extent, plan_.column_cuts.size);
    return plan_.row_cuts.size * (plan_.is_merged ? columns : 1);
  }

  void estimate() {
    constexpr double kPerTile = 400, kPerCall = 30;
    const Size unit = plan_.kernel_unit, side = plan_.side;
    const Size rows = plan_.row_cuts.size, columns = plan_.column_cuts.size;
    const double waste = double(round_up(rows, side) * round_up(columns, side)) / (rows * columns);
    const double per_unit = unit == 3 ? 0.5 : unit == lowest_bit(unit) ? 0.08 * unit : 1;
    const Size stored_together = std::min(plan_.band, plan_.columns[0].extent) * rows;
    plan_.cycles = per_unit * waste * (rows < 2 * side ? 1.5 : 1) + cycles_to_store(run_units()) +
                   kPerCall / stored_together + kPerTile / (rows * columns);
    if (plan_.is_staged) plan_.cycles += cycles_to_stage(columns * unit, unit);
    if (plan_.is_stepped()) plan_.cycles += 1;
  }

  void choose_stores() {
    const Size run = run_units() * unit_.dst;
    const bool is_in_sequence = run >= 2 * kLongRun || (width_ <= 32 && run >= kLongRun / 2);
    if (run < kLine || continuous_bytes_ < kLongRun / 4 ||
        (is_in_sequence && !tuning_.streams_long_runs)) {
      plan_.is_streamed = false;
    }
    const bool casts_late = layout_.is_cast && !plan_.is_narrowed;
    const bool is_exact =
        plan_.kernel_unit == lowest_bit(plan_.kernel_unit) && height_ >= plan_.side;
    plan_.is_direct = !plan_.is_streamed && !casts_late && is_exact && plan_.columns.size() == 1;
    plan_.is_crowded = crowds_cache(plan_.block, plan_.columns[0].dst) ||
                       (!plan_.is_staged && crowds_cache(plan_.block, plan_.rows[0].src));
  }

  const Layout& layout_;
  const Tuning& tuning_;
  MatrixPlan& plan_;
  const Unit& unit_ = layout_.unit;
  SmallVector<Axis> rest_;  // the axes that have no place yet
  Size width_ = 1, height_ = 1;
  Size continuous_bytes_ = 0;  // of the destination: written by one run and those that continue it
};

}  // namespace

std::optional<MatrixPlan> plan_matrix(const Layout& layout, std::uintptr_t dst, std::uintptr_t src,
                                      const Tuning& tuning) {
  std::optional<MatrixPlan> plan(std::in_place);
  if (!MatrixPlanner(layout, tuning, *plan).plan(dst, src)) plan.reset();
  return plan;
}

std::string describe(const MatrixPlan& plan) {
  using std::to_string;
  const auto runs = [](Size count, Size bytes, bool is_one) {
    return to_string(is_one ? 1 : count) + " x " + to_string(is_one ? count * bytes : bytes) + " B";
  };
  const Size rows = plan.row_cuts.size, columns = plan.column_cuts.size;
  return "transpose of " + to_string(plan.unit.src) + " B units; " + to_string(plan.tiles) +
         " tiles of " + to_string(plan.height()) + " x " + to_string(plan.width()) +
         " matrices; reads " + runs(rows, columns * plan.columns[0].src, plan.is_one_run) +
         (plan.is_staged ? ", staged" : "") + (plan.is_narrowed ? ", narrowed" : "") + "; writes " +
         runs(columns, rows * plan.unit.dst, plan.is_merged && plan.columns.size() == 1) +
         (plan.is_streamed ? ", streamed" : "") + (plan.is_direct ? ", direct" : "");
}

}  // namespace restride
