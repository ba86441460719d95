// Restride's own Tensors in a native call. Unlike other arrays, they are ordered between threads.
#pragma once

#include "python/call.h"

namespace restride::python {

bool is_tensor(PyObject* object);

// Takes the call's turn, as `in_turn` in _runtime/locking.py does, on each operand that is a
// Tensor. False if another call is using one of their storages.
bool begin_turn(PyObject* dst, PyObject* src, Call& call);

// Takes the call's turn, as `in_turn` in _runtime/locking.py does, and puts a NumPy array over the
// same elements in the place of each operand that is a Tensor. `dst` may be null. False if there
// is anything to order: a device, queued work, another call on the same storage, or a framework
// that counts writes.
bool take_turn(PyObject*& dst, PyObject*& src, Call& call);

}  // namespace restride::python
