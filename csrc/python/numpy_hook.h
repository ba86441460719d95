// Shows NumPy's allocations to record and replay, by way of a memory handler (NEP 49).
#pragma once

#include "memory/replay.h"
#include "python/numpy_api.h"

namespace restride::python {

struct HookedAllocator {
  replay::Source source;
  PyDataMemAllocator heap;  // takes whatever no replay serves

  // It refers to this object.
  PyDataMemAllocator for_numpy();
};

// Use this in place of `PyDataMem_SetHandler`. It returns the same.
PyObject* swap_numpy_handler(PyObject* handler);

// Puts the hook in front of this context's handler. Returns what `unhook_numpy` needs, which is
// null if the hook was there already.
nb::object hook_numpy();
void unhook_numpy(nb::handle hook);

}  // namespace restride::python
