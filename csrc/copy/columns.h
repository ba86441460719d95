// A table's columns, each with a type and memory of its own, into one matrix.
#pragma once

#include <vector>

#include "copy/copy.h"

namespace restride {

// Consecutive rows of a column.
struct Chunk {
  Size column, first_row, rows;
  ElementType type;
  const char* data;
  Size stride;          // in bytes, or 0 for bools that are packed as bits
  const char* present;  // null, or a bit for each row. Those without a value become NaN.
  Size first_bit;       // in `present`, and in packed `data`
  bool is_packed;
};

inline bool bit_at(const char* bits, Size index) { return bits[index >> 3] >> (index & 7) & 1; }

struct Matrix {
  char* data;
  ElementType type;
  Axis rows, columns;  // `src` is unused
  const char *scale, *shift;
};

// The chunks are sorted by column and then by row, cover the matrix, and lie apart from it. Each
// is cast to the matrix's type. With factors, it is cast to `common`, which is then scaled.
void copy_columns(const Matrix& matrix, const std::vector<Chunk>& chunks, ElementType common,
                  CastOptions options, const Settings& settings);

}  // namespace restride
