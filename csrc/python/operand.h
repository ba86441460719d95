// A host array as plain values, whichever library it came from.
#pragma once

#include "python/call.h"
#include "python/run.h"

namespace restride::python {

struct Operand {
  char* data;
  PyArray_Descr* dtype;  // borrowed
  ElementType type;
  bool is_writable, is_torch;
  int ndim;
  Size shape[NPY_MAXDIMS], strides[NPY_MAXDIMS];  // in bytes

  Size count() const {
    Size count = 1;
    for (int i = 0; i < ndim; ++i) count *= shape[i];
    return count;
  }
  Size nbytes() const { return count() * type.size; }
};

// The addresses from an array's first byte to past its last.
struct Span {
  std::uintptr_t low, high;

  bool meets(const Span& other) const { return low < other.high && other.low < high; }
};

// The array must not be empty.
Span span_of(const Operand& array);

inline bool is_same(ElementType a, ElementType b) {
  return a.scalar == b.scalar && a.size == b.size && a.is_swapped == b.is_swapped;
}

inline bool is_real(ElementType type) { return type.scalar < Scalar::Complex64; }

ElementType element_type_of(PyArray_Descr* dtype);
PyArray_Descr* dtype_of(Scalar scalar);

void read_ndarray(PyObject* array, Operand& operand);

// False unless the object is a NumPy array of plain bytes, or an ordinary PyTorch tensor on the
// host. Its memory stays for as long as the object and the call do.
bool read_operand(PyObject* object, Operand& operand, Call& call);

// Gives `array` dense strides for its shape and type. `order` lists the axes, slowest first, and
// null means C order. False if its bytes would overflow.
bool make_dense(Operand& array, const int* order);

// Starts the axes of a copy, with the destination's extents and strides.
inline void start_axes(const Operand& dst, SmallVector<Axis>& axes) {
  for (int i = 0; i < dst.ndim; ++i) axes.push_back({dst.shape[i], 0, dst.strides[i], 0, 0});
}

// Fills in one operand's strides. False unless it broadcasts to the axes.
inline bool broadcast(const Operand& array, Size Axis::* stride, SmallVector<Axis>& axes) {
  const int missing = axes.size() - array.ndim;
  if (missing < 0) return false;
  for (int i = 0; i < array.ndim; ++i) {
    if (array.shape[i] == 1) continue;
    if (array.shape[i] != axes[missing + i].extent) return false;
    axes[missing + i].*stride = array.strides[i];
  }
  return true;
}

}  // namespace restride::python
