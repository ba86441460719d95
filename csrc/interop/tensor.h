// The native base of `Tensor`: a layout over a storage. It never changes once made.
#pragma once

#include "interop/dlpack_abi.h"
#include "interop/storage.h"

namespace restride::interop {

struct Tensor {
  PyVarObject ob_base;  // its size is the number of axes
  PyObject* weak_references;
  Storage* storage;
  PyArray_Descr* dtype;
  npy_intp offset;  // of the first element from the storage's address, in bytes
  bool is_readonly;

  int ndim() const { return static_cast<int>(ob_base.ob_size); }
  npy_intp* shape() { return reinterpret_cast<npy_intp*>(this + 1); }
  npy_intp* strides() { return shape() + ndim(); }  // in bytes
  npy_intp itemsize() const { return PyDataType_ELSIZE(dtype); }
  npy_intp size() { return PyArray_MultiplyList(shape(), ndim()); }
  char* data() const { return reinterpret_cast<char*>(storage->address + offset); }
};

struct Layout {
  PyArray_Descr* dtype;
  int ndim;
  const npy_intp* shape;
  const npy_intp* strides;  // null for C order
  npy_intp offset;
  bool is_readonly;
};

extern PyType_Spec tensor_spec;
extern PyTypeObject* tensor_base;
extern PyTypeObject* tensor_class;  // the Python subclass, which is what gets made

// What is wrong with a layout that came from outside, naming the field; or null.
const char* find_fault(const Layout& layout, std::uintptr_t address);

// The layout must be sound. Takes over the reference to `storage`, and passes a null one on.
PyObject* new_tensor(Storage* storage, const Layout& layout);

// Neither waits nor counts as an export. The tensor must be on the host.
PyObject* unguarded_array(Tensor* tensor);

// The buffer protocol, in ndarray.cpp.
int get_buffer(Tensor* tensor, Py_buffer* buffer, int flags);

// Null unless the capsule has a version that we know. In dlpack.cpp.
const dlpack::ExchangeApi* find_exchange_api(PyObject* table);

// A function that reads its own arguments: parsing a tuple would be a third of its cost.
inline PyMethodDef fast_function(const char* name,
                                 PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), METH_FASTCALL,
          nullptr};
}

// The module's functions; _native.pyi describes them.
extern PyMethodDef tensor_functions[], ndarray_functions[], dlpack_functions[];

}  // namespace restride::interop
