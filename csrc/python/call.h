// How the functions that copy are called.
//
// They are plain CPython functions: nanobind's dispatch would cost as much as a small copy. And no
// destructor here touches Python. During exit, taking the GIL back ends a daemon thread by
// unwinding it, and a destructor would turn that into an abort.
#pragma once

#include <new>
#include <vector>

#include "python/bindings.h"

namespace restride::python {

// Thrown when a Python error is set.
struct Raised {};

inline PyObject* checked(PyObject* object) { return object ? object : throw Raised(); }

// Owns references until it ends.
class Call {
 public:
  Call() {}

  // Takes a new reference over. Null means that a Python error is set.
  PyObject* keep(PyObject* object) {
    checked(object);
    if (count_ < kFew) return few_[count_++] = object;
    return more_.emplace_back(object);
  }

  // The object, with items that stay put until this thread runs Python code. Without the GIL, that
  // takes a copy of a list or a dict.
  PyObject* steady(PyObject* object) {
#ifdef Py_GIL_DISABLED
    if (PyList_CheckExact(object)) return keep(PyList_AsTuple(object));
    if (PyDict_Check(object)) return keep(PyDict_Copy(object));
#endif
    return object;
  }

  // The key must be kept.
  void remove_at_end(PyObject* dict, PyObject* key) { dict_ = dict, key_ = key; }

  void end() {
    if (dict_) PyDict_DelItem(dict_, key_);
    for (; !more_.empty(); more_.pop_back()) Py_DECREF(more_.back());
    while (count_) Py_DECREF(few_[--count_]);
  }

  bool is_unwatched = false;  // PyTorch has been asked: see `pytorch::is_ready`

 private:
  static constexpr int kFew = 24;
  int count_ = 0;
  PyObject *dict_ = nullptr, *key_ = nullptr;
  PyObject* few_[kFew];
  std::vector<PyObject*> more_;
};

// A result is a truth value, or a borrowed reference. Null stands for None.
inline PyObject* as_result(bool value) { return Py_NewRef(value ? Py_True : Py_False); }
inline PyObject* as_result(PyObject* value) { return Py_NewRef(value ? value : Py_None); }

// Adds `kFunction(arguments, call)`.
template <auto kFunction, Py_ssize_t kArguments>
void add_function(nb::module_& module, const char* name) {
  PyObject* (*const entry)(PyObject*, PyObject* const*, Py_ssize_t) =
      [](PyObject*, PyObject* const* args, Py_ssize_t count) -> PyObject* {
    if (count != kArguments) {
      return PyErr_Format(PyExc_TypeError, "expected %zd arguments", kArguments);
    }
    Call call;
    PyObject* result = nullptr;
    try {
      result = as_result(kFunction(args, call));
    } catch (const Raised&) {
    } catch (const std::bad_alloc&) {
      PyErr_NoMemory();
    } catch (const nb::builtin_exception& error) {
      const bool is_type_error = error.type() == nb::exception_type::type_error;
      PyErr_SetString(is_type_error ? PyExc_TypeError : PyExc_ValueError, error.what());
    }
    call.end();
    return result;
  };
  static PyMethodDef method{name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(entry)),
                            METH_FASTCALL, nullptr};
  module.attr(name) = nb::steal(PyCFunction_New(&method, nullptr));
  make_immortal(module.attr(name));
}

}  // namespace restride::python
