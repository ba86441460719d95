// Host arrays of one dtype, as one array with an axis more.
#pragma once

#include "python/arguments.h"

namespace restride::python {

// As `stack` was given them.
struct StackOptions {
  PyObject *dtype = Py_None, *axes = Py_None, *scale = Py_None, *shift = Py_None, *pad = Py_None;
  CastOptions cast{};
};

class Stack {
 public:
  Stack() {}

  // Both are false unless the call is plainly valid. The caller keeps the items until the end.
  bool plan(PyObject* const* items, Size count, const StackOptions& options, Call& call);
  bool fill(Call& call);  // once the result has its memory

  Operand result;

 private:
  bool read_padding(PyObject* pad);

  template <class Add>
  bool add_parts(char* slots, bool holds, Call& call, Add add) const;

  PyObject* const* items_;
  Operand slot_;  // the first item, with the longest of their extents
  CastOptions cast_;
  Scaling scaling_;
  Axis across_;                     // from one item to the next
  SmallVector<Axis> axes_;          // of an item's slot
  SmallVector<Axis> interleaving_;  // from slots that lie side by side, if the result's do not
  bool can_pad_;
  alignas(16) char padding_[16];
};

}  // namespace restride::python
