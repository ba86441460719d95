// Lays a scale or a shift out like the band that it is cast with.
#pragma once

#include <cstring>

#include "copy/matrix_walk.h"
#include "copy/task.h"

namespace restride {

class MatrixFactors {
 public:
  struct Operand {
    const char* table;
    Size Offsets::* offset;
    Size Axis::* stride;
    Size unit_step;
  };

  MatrixFactors(const MatrixPlan& plan, Operand operand, Size size, Scratch& scratch)
      : plan_(plan), operand_(operand), size_(size) {
    const Size rows = size ? plan.row_cuts.largest() : 0, columns = size ? plan.band : 0;
    row_offsets_ = scratch.take<Size>(rows);
    column_offsets_ = scratch.take<Size>(columns);
    values_ = scratch.take<char>(rows * columns * plan.unit.elements * size);
    const auto varies = [&](const Axis& axis) { return axis.*operand.stride != 0; };
    varies_in_column_ =
        operand.unit_step || std::any_of(plan.rows.begin(), plan.rows.end(), varies);
    varies_in_row_ = std::any_of(plan.columns.begin(), plan.columns.end(), varies);
  }

  // The values for `count` of the tile's columns, from `first` on. A tile's bands come in order.
  Factors band(const Tile& tile, Size first, Size count) {
    const bool is_constant = !varies_in_row_ && !varies_in_column_;
    if (first == 0 || varies_in_row_) {
      const Size base = tile.matrix.*operand_.offset;
      if (first == 0 && varies_in_column_) {
        Cursor(plan_.rows, tile.row)
            .list(row_offsets_, tile.rows, Size{}, operand_.offset, operand_.stride);
      }
      Cursor(plan_.columns, tile.column + first)
          .list(column_offsets_, count, base, operand_.offset, operand_.stride);
      const Size rows = is_constant ? 1 : tile.rows, columns = is_constant ? 1 : count;
      size_ == 4 ? lay_out<float>(rows, columns, is_constant)
                 : lay_out<double>(rows, columns, is_constant);
    }
    return {values_, is_constant ? 0 : size_};
  }

 private:
  template <class T>
  void lay_out(Size rows, Size columns, bool is_constant) {
    const auto value_at = [&](Size offset) {
      T value;
      std::memcpy(&value, operand_.table + offset, sizeof value);
      return value;
    };
    const Size elements = is_constant ? 1 : plan_.unit.elements;
    T* out = reinterpret_cast<T*>(values_);
    for (Size column = 0; column < columns; ++column) {
      if (!varies_in_column_) {
        out = std::fill_n(out, rows * elements, value_at(column_offsets_[column]));
        continue;
      }
      for (Size row = 0; row < rows; ++row) {
        const Size offset = column_offsets_[column] + row_offsets_[row];
        for (Size i = 0; i < elements; ++i) *out++ = value_at(offset + i * operand_.unit_step);
      }
    }
  }

  const MatrixPlan& plan_;
  const Operand operand_;
  const Size size_;
  Size *row_offsets_, *column_offsets_;
  char* values_;
  bool varies_in_column_, varies_in_row_;
};

}  // namespace restride
