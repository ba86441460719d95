// Where a result goes in a tree that is being built.
#pragma once

#include "python/call.h"

namespace restride::python {

// The branch is a dict, a list or a tuple that no other code has seen.
struct Place {
  PyObject *branch, *key;  // a sequence has no key
  Size index;

  // Takes `node` over.
  void put(PyObject* node) const {
    if (key) {
      const int status = PyDict_SetItem(branch, key, node);
      Py_DECREF(node);
      if (status < 0) throw Raised();
    } else {
      Py_XSETREF(PySequence_Fast_ITEMS(branch)[index], node);
    }
  }
};

}  // namespace restride::python
