// How a call runs its copies.
#pragma once

#include <new>

#include "python/bindings.h"

namespace restride::python {

constexpr Size kLongCopy = 32 << 10;  // bytes of traffic that are worth releasing the GIL for

// Not nb::gil_scoped_release, which is a destructor: see call.h.
template <class Work>
void run_without_gil_if_long(Size traffic, Work work) {
  if (traffic < kLongCopy) return work();
  PyThreadState* const state = PyEval_SaveThread();
  bool is_out_of_memory = false;
  try {
    work();
  } catch (const std::bad_alloc&) {
    is_out_of_memory = true;
  }
  PyEval_RestoreThread(state);
  if (is_out_of_memory) throw std::bad_alloc();
}

// Takes the page faults of `dst`, if it is a new block that `bytes` nearly fill. Left to the copy,
// they would come one at a time, and its threads would each clear the same huge pages.
void fault_in(char* dst, Size bytes, const Settings& chosen);

// One whole copy.
void run(const Copy& copy, char* dst, const char* src, const char* scale = nullptr,
         const char* shift = nullptr);

}  // namespace restride::python
