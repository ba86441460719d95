#include "copy/bands.h"

#include <cstdlib>
#include <cstring>
#include <utility>

#include "copy/cost.h"
#include "copy/matrix_walk.h"

namespace restride {
namespace {

constexpr Size kLane = 16;           // bytes
constexpr Size kMostColumns = 1024;  // in a tile: the page of each stays in the TLB
constexpr Size kMostRows = 256;      // in a band

// An axis that would lengthen either side's runs goes to the source's, until those are long.
void group_axes(SmallVector<Axis>& rest, Size run, BandPlan& plan) {
  const auto find = [&](Size Axis::* stride, Size step) {
    const auto matches = [&](const Axis& axis) { return axis.*stride == step; };
    return int(std::find_if(rest.begin(), rest.end(), matches) - rest.begin());
  };
  for (;;) {
    const Size src_run = plan.width * run, dst_run = plan.height * plan.unit;
    const int for_src = find(&Axis::src, src_run), for_dst = find(&Axis::dst, dst_run);
    const bool widens = for_src < rest.size() &&
                        (for_dst == rest.size() || src_run < std::min(16 * dst_run, 8 * kLongRun));
    const int index = widens ? for_src : for_dst;
    if (index == rest.size()) return;
    (widens ? plan.columns : plan.rows).push_back(rest[index]);
    (widens ? plan.width : plan.height) *= rest[index].extent;
    rest.erase(index);
  }
}

class BandWriter {
 public:
  BandWriter(const Task& task, const BandPlan& plan) : task_(task), plan_(plan) {}

  void run(Size first, Size count) {
    Cursor cursor(plan_.tile_axes, first);
    Tile tile = tile_at(cursor);
    list_rows(tables_[0], tile, tile.row);
    for (Size listed = -1; count--;) {
      cursor.advance(1);
      const Tile next = tile_at(cursor);
      if (std::exchange(listed, tile.column) != tile.column) {
        Cursor(plan_.columns, tile.column)
            .list(offsets_, tile.columns, Size{}, &Offsets::dst, &Axis::dst);
      }
      copy_tile(tile, next);
      tile = next;
    }
    task_.kernels.fence();
  }

 private:
  Size step() const { return plan_.columns[0].src; }
  Size line() const { return kLine / plan_.unit; }

  // Its rows are those of whole lines.
  Tile tile_at(const Cursor& cursor) const {
    const Size row = plan_.head + cursor.index(0) * plan_.tile_rows;
    const Size column = cursor.index(1) * plan_.tile_columns;
    const bool is_last = cursor.index(1) + 1 == plan_.tile_axes[1].extent;
    return {cursor.offsets(), row, std::min(plan_.tile_rows, (plan_.height - row) & -line()),
            column, is_last ? plan_.width - column : plan_.tile_columns};
  }

  // Rows past the last are the first ones of the columns' successors.
  void list_rows(const char** table, const Tile& tile, Size row) const {
    const char* const first = task_.src + tile.matrix.src + tile.column * step();
    const Size own = std::min(plan_.band, plan_.height - row);
    Cursor cursor(plan_.rows, row);
    cursor.list(table, own, first, &Offsets::src, &Axis::src);
    cursor.list(table + own, plan_.band - own, first + plan_.successor * step(), &Offsets::src,
                &Axis::src);
  }

  void copy_tile(const Tile& tile, const Tile& next) {
    const Size end = tile.row + tile.rows;
    const bool has_tail = end < plan_.height && plan_.height - end < line();
    if (tile.row == plan_.head && plan_.head) copy_heads(tile);
    for (Size row = tile.row; row < end + has_tail; current_ ^= 1) {
      const Size rows = row < end ? std::min(plan_.band, end - row) : line();
      const bool is_last = row + rows >= end + has_tail;
      list_rows(tables_[current_ ^ 1], is_last ? next : tile, is_last ? next.row : row + rows);
      row < end ? stream(tile, row, rows, 0, tile.columns) : copy_tails(tile, row);
      row += rows;
    }
  }

  // Prefetches run some columns ahead, and so on into the next band.
  void stream(const Tile& tile, Size row, Size rows, Size first, Size end) {
    const Size side = transposed_side(plan_.unit), granule = step() < kLine ? line() : 1;
    const Size lead = round_up(3 * task_.tuning.prefetch_lead / (plan_.band * plan_.unit), granule);
    Size turn = std::clamp((tile.columns - lead) & -granule, first, end);
    if (end - turn < side || turn - first < side) turn = turn - first < end - turn ? first : end;
    const char* shifted[kMostRows];
    for (const bool wraps : {false, true}) {
      const Size from = wraps ? turn : first, to = wraps ? end : turn;
      if (from == to) continue;
      for (Size i = 0; i < rows; ++i) shifted[i] = tables_[current_][i] + from * step();
      const Size ahead = wraps ? 0 : from + lead;
      task_.kernels.stream_lines[plan_.unit]({first_row(tile) + row * plan_.unit, offsets_ + from,
                                              shifted, tables_[current_ ^ wraps], ahead * step(),
                                              rows, to - from, step()});
    }
  }

  char* first_row(const Tile& tile) const { return task_.dst + tile.matrix.dst; }

  // The last rows share a line with the first ones of a successor, where there is one.
  void copy_tails(const Tile& tile, Size row) {
    const Size joined = plan_.period - plan_.successor, tail = plan_.height - row;
    for (Size first = 0, end; first < tile.columns; first = end) {
      const Size place = (tile.column + first) % plan_.period;
      end = std::min(tile.columns, first + (place < joined ? joined : plan_.period) - place);
      if (place < joined && end - first >= transposed_side(plan_.unit)) {
        stream(tile, row, line(), first, end);
      } else {
        move(first_row(tile) + row * plan_.unit, tables_[current_], place < joined ? line() : tail,
             first, end);
      }
    }
  }

  // The first rows of the columns that succeed no other.
  void copy_heads(const Tile& tile) {
    const char* table[kMostRows];
    list_rows(table, tile, 0);
    for (Size start = -(tile.column % plan_.period); start < tile.columns; start += plan_.period) {
      move(first_row(tile), table, plan_.head, std::max<Size>(start, 0),
           std::min(start + plan_.successor, tile.columns));
    }
  }

  // Part of a line for each column, by ordinary stores.
  void move(char* dst, const char* const* rows, Size row_count, Size first, Size end) const {
    const auto move_all = [&](auto unit) {
      for (Size column = first; column < end; ++column) {
        __builtin_prefetch(dst + offsets_[std::min(column + 16, end - 1)], 1);
        for (Size i = 0; i < row_count; ++i)
          std::memcpy(dst + offsets_[column] + i * unit, rows[i] + column * step(), unit);
      }
    };
    if (plan_.unit == 2) return move_all(std::integral_constant<Size, 2>());
    if (plan_.unit == 4) return move_all(std::integral_constant<Size, 4>());
    if (plan_.unit == 8) return move_all(std::integral_constant<Size, 8>());
    move_all(std::integral_constant<Size, kLane>());
  }

  const Task& task_;
  const BandPlan& plan_;
  const char* tables_[2][kMostRows];  // the rows of this band and of the next
  int current_ = 0;
  Size offsets_[kMostColumns * 3 / 2];  // of the tile's columns, in the destination
};

}  // namespace

std::optional<BandPlan> plan_bands(const Layout& layout, std::uintptr_t dst, const Tuning& tuning) {
  if (layout.is_cast || tuning.band < kLine) return {};
  SmallVector<Axis> rest = layout.axes;
  Size run = layout.unit.src;
  if (rest[0].src == run && rest[0].dst == run) run *= rest[0].extent, rest.pop_front();
  const bool is_wide = run >= kLine && run % kLane == 0;
  if (!is_wide && (run == 1 || kLane % run)) return {};

  std::optional<BandPlan> result(std::in_place);
  BandPlan& plan = *result;
  const Size unit = plan.unit = is_wide ? kLane : run, line = kLine / unit;
  plan.width = 1, plan.height = run / unit;
  if (is_wide) plan.rows.push_back({plan.height, unit, unit, 0, 0});
  group_axes(rest, run, plan);
  const auto keeps_place = [](const Axis& axis) { return axis.dst % kLine == 0; };
  if (dst % unit || plan.width < line || plan.height < 2 * line ||
      !std::all_of(rest.begin(), rest.end(), keeps_place) ||
      !std::all_of(plan.columns.begin(), plan.columns.end(), keeps_place)) {
    return {};
  }
  plan.head = -dst % kLine / unit;
  plan.period = plan.successor = plan.width;
  Size before = 1;
  for (const Axis& axis : plan.columns) {
    if (axis.dst == plan.height * unit) plan.successor = before, plan.period = before * axis.extent;
    before *= axis.extent;
  }

  // Lines a large power of two apart go to one channel of the memory, unless they come in runs. So
  // many rows, and rows that alias in the cache or lie close together, are better read by tiles.
  const Size pitch = plan.columns[0].dst, spreading = std::min(pitch & -pitch, 2 * kLongRun) / 4;
  const Size bytes =
      std::max({tuning.band, spreading, is_wide ? run * (run < 4 * kLine ? 8 : 16) : 0});
  plan.band = std::min({bytes / unit, kMostRows, plan.height & -line}) / line * line;
  if (!is_wide) {
    const bool is_packed = std::abs(plan.rows[0].src) < kLongRun && plan.height * unit < kLongRun;
    if (bytes > std::max(tuning.band, 2 * kLine) || is_packed ||
        crowds_cache(plan.band, plan.rows[0].src))
      return {};
  }

  const Size wanted = std::clamp(4 * tuning.src_run / run, 4 * line, kMostColumns);
  plan.tile_columns =
      std::min(plan.width, divide_up(plan.width, divide_up(plan.width, wanted)) / line * line);
  plan.tile_rows = 64 * plan.band;
  const Size across =
      std::max<Size>(1, (plan.width + plan.tile_columns / 2 - 1) / plan.tile_columns);
  plan.tile_axes.push_back(
      {divide_up((plan.height - plan.head) & -line, plan.tile_rows), 0, 0, 0, 0});
  plan.tile_axes.push_back({across, 0, 0, 0, 0});
  rest.sort_by([](const Axis& axis) { return std::abs(axis.src); });
  for (const Axis& axis : rest) plan.tile_axes.push_back(axis);
  plan.tiles = 1;
  for (const Axis& axis : plan.tile_axes) plan.tiles *= axis.extent;
  return result;
}

void run_tiles(const Task& task, const BandPlan& plan, Size first, Size count, char*) noexcept {
  BandWriter(task, plan).run(first, count);
}

std::string describe(const BandPlan& plan) {
  using std::to_string;
  return "transpose of " + to_string(plan.columns[0].src) + " B units; " + to_string(plan.tiles) +
         " tiles of " + to_string(plan.height) + " x " + to_string(plan.width) +
         " matrices; bands of " + to_string(plan.band) + " x " + to_string(plan.tile_columns) +
         ", streamed";
}

}  // namespace restride
