// What the module needs to be right without the GIL. With the GIL, none of it costs anything.
//
// - A global is set once, during an import.
// - An item of a list or a dict is borrowed only under `nb::ft_object_guard`, from `Call::steady`,
//   or from a table that never loses one.
// - A field that Python assigns is `T_OBJECT_EX`, and is used under its object's guard.
// - No static within a function is initialised by calling Python. A second thread would wait for
//   it in C++, where the collector cannot stop that thread, and all three would hang.
#pragma once

#include <atomic>
#include <utility>

#include "python/numpy_api.h"

namespace restride {

// An interned string. Define each outside all functions: the import makes them.
class Name {
 public:
  Name(const char* text) : text_(text), next_(std::exchange(last_, this)) {}
  Name(const Name&) = delete;

  operator PyObject*() const { return object_; }
  const char* text() const { return text_; }

  static void intern_all() {
    for (const Name* name = last_; name; name = name->next_) {
      if (!(name->object_ = PyUnicode_InternFromString(name->text_))) throw nb::python_error();
    }
  }

 private:
  static inline const Name* last_ = nullptr;
  const char* const text_;
  const Name* const next_;
  mutable PyObject* object_ = nullptr;
};

#ifdef Py_GIL_DISABLED
using SharedCount = std::atomic<Py_ssize_t>;
#else
using SharedCount = Py_ssize_t;
#endif

// For an object that is kept for good, and whose count the calls of all threads would fight over.
// That doubles the cost of a small call. Only the thread that made the object can do this.
inline void make_immortal([[maybe_unused]] nb::handle object) {
#ifdef Py_GIL_DISABLED
  if (_Py_IsOwnedByCurrentThread(object.ptr())) Py_SET_REFCNT(object.ptr(), PY_SSIZE_T_MAX);
#endif
}

// Whether a field that Python assigns is None just now. It needs no guard.
inline bool is_none(PyObject* const& field) {
  const PyObject* const value = __atomic_load_n(&field, __ATOMIC_SEQ_CST);
  return value == Py_None || !value;  // the second after `del`
}

}  // namespace restride
