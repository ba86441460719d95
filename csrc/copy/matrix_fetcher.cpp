#include "copy/matrix_fetcher.h"

#include <cstdlib>
#include <utility>

namespace restride {

MatrixFetcher::MatrixFetcher(const Task& task, const MatrixPlan& plan, Scratch& scratch)
    : RowSweep{},
      task_(task),
      plan_(plan),
      most_rows_(round_up(plan.row_cuts.largest(), kAbreast)) {
  const Size columns = round_up(plan.column_cuts.largest(), plan.block);
  block_pitch = (most_rows_ + 1) * kLine;  // an odd number of lines spreads over the whole cache
  table_ = scratch.take<const char*>(2 * most_rows_ + kAbreast);
  for (char*& buffer : stages_) buffer = scratch.take<char>(columns / plan.block * block_pitch);
  gathered_ = place_on_page(scratch.take_strip(columns * plan.unit.src));
  narrowed_ = place_on_page(scratch.take_strip(columns * plan.unit.dst));
}

MatrixFetcher::Source MatrixFetcher::start_tile(const Tile& tile, const Tile* next,
                                                const Tile& later) {
  const bool is_staged = plan_.is_staged || !may_read_in_place(tile);
  task_.kernels.finish_row_sweep(*this);
  if (is_staged && (!plan_.is_staged || std::exchange(is_first_, false))) {
    start_staging(tile, next ? *next : tile);
    task_.kernels.finish_row_sweep(*this);
  }
  const Source source = is_staged ? Source{stages_[current_], kLine, block_pitch}
                                  : Source{first_unit(tile) + tile.row * plan_.rows[0].src,
                                           plan_.rows[0].src, plan_.block * plan_.kernel_unit};
  steps_ = owed = 0;
  if (next && plan_.is_staged) {
    start_staging(*next, later);
  } else if (next && plan_.is_prefetched) {
    const bool is_small =
        next->rows * next->columns * plan_.unit.src <= task_.tuning.smallest_tile / 2;
    start_prefetching(is_small ? later : *next);
  }
  return source;
}

// Of the tile's columns, in the matrix's first row.
const char* MatrixFetcher::first_unit(const Tile& tile) const {
  return task_.src + tile.matrix.src + tile.column * plan_.columns[0].src;
}

void MatrixFetcher::list_rows(const char** table, const Tile& tile, Size count) const {
  Cursor(plan_.rows, tile.row).list(table, count, first_unit(tile), &Offsets::src, &Axis::src);
}

// Kernels read whole vectors, so past the end of a row. That must not touch another page.
bool MatrixFetcher::may_read_in_place(const Tile& tile) const {
  const Size unit = plan_.kernel_unit, pitch = plan_.rows[0].src;
  const Size excess = transposed_excess(unit, tile.rows, tile.columns);
  if (excess <= (plan_.width() - tile.column - tile.columns) * unit) return true;
  const char* const highest = first_unit(tile) + tile.columns * unit - 1 +
                              (tile.row + (pitch < 0 ? 0 : tile.rows - 1)) * pitch;
  if (excess >= task_.src + (plan_.src_end - plan_.origin.src) - highest) return false;
  for (Size i = 0; i < (plan_.is_one_run ? 1 : tile.rows); ++i) {
    const auto last = reinterpret_cast<std::uintptr_t>(highest - i * std::abs(pitch));
    if (Size(last & (task_.tuning.page - 1)) + excess >= task_.tuning.page) return false;
  }
  return true;
}

void MatrixFetcher::start_staging(const Tile& tile, const Tile& later) {
  const bool converts = plan_.is_narrowed || plan_.is_stepped();
  units_ = tile.columns;
  bytes = (units_ - 1) * plan_.columns[0].src + plan_.unit.src;
  block_bytes = plan_.block * plan_.kernel_unit;
  row_count = converts ? tile.rows : round_up(tile.rows, kAbreast);
  list_rows(table_, tile, tile.rows);
  std::fill(table_ + tile.rows, table_ + row_count, table_[tile.rows - 1]);
  // Prefetches run some rows ahead, and so on into the later tile.
  const Size lead = std::min(
      {round_up(task_.tuning.prefetch_lead / bytes + 1, converts ? 1 : kAbreast), later.rows});
  list_rows(table_ + row_count, later, lead);
  rows = table_;
  ahead = table_ + lead;
  stage = stages_[current_ ^= 1];
  row = position = blocks = 0;
  convert = nullptr;
  if (converts) convert = [](RowSweep& sweep) { static_cast<MatrixFetcher&>(sweep).convert_row(); };
  steps_ = converts ? row_count : row_count / kAbreast * ((bytes - 1) / block_bytes + 1);
}

void MatrixFetcher::start_prefetching(const Tile& tile) {
  const Size pitch = plan_.rows[0].src;
  bytes = tile.columns * plan_.unit.src;
  if (plan_.is_one_run) {
    const char* const lowest =
        first_unit(tile) + (tile.row + (pitch < 0 ? tile.rows - 1 : 0)) * pitch;
    bytes = round_up((tile.rows - 1) * std::abs(pitch) + bytes, kAbreast * kLine) / kAbreast;
    row_count = kAbreast;
    for (Size i = 0; i < kAbreast; ++i) table_[i] = lowest + i * bytes;
  } else {
    row_count = round_up(tile.rows, kAbreast);
    list_rows(table_, tile, tile.rows);
    std::fill(table_ + tile.rows, table_ + row_count, table_[tile.rows - 1]);
  }
  block_bytes = kLine;
  rows = nullptr;
  ahead = table_;
  row = position = blocks = 0;
  convert = nullptr;
  steps_ = row_count / kAbreast * ((bytes - 1) / kLine + 1);
}

void MatrixFetcher::convert_row() {
  const char* from = rows[row];
  Leads leads{ahead[row] - from, 0};
  if (plan_.is_stepped()) {
    for (Size at = 0; at < bytes; at += kLine) __builtin_prefetch(ahead[row] + at);
    task_.kernels.load(gathered_, from, plan_.columns[0].src, units_, plan_.unit.src);
    from = gathered_;
    leads = {};
  }
  __builtin_prefetch(ahead[row] + bytes - 1);
  if (plan_.is_narrowed) {
    task_.cast.run(narrowed_, from, units_ * plan_.unit.elements, leads);
    from = narrowed_;
  }
  task_.kernels.scatter_lines(stage + row * kLine, block_pitch, from, block_bytes,
                              units_ * plan_.kernel_unit);
  ++row;
}

}  // namespace restride
