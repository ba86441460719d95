#include "python/result.h"

#include "python/pytorch.h"

namespace restride::python {

// Python's header forgets the linkage before 3.13.
extern "C" int PyTraceMalloc_Track(unsigned domain, std::uintptr_t block, size_t bytes);

namespace {

constexpr unsigned kTraceDomain = 389047;  // numpy.lib.tracemalloc_domain

const Name kIsForeign = "is_foreign", kNbytes = "nbytes";

// Swapping NumPy's handler costs as much as a small copy. So the array is made over its memory,
// and then given that memory as NumPy would have.
PyObject* new_ndarray(Operand& array) {
  const size_t bytes = std::max<Size>(array.nbytes(), 1);
  array.data = static_cast<char*>(allocate_result(bytes));
  if (!array.data) return nullptr;
  if (array.count() == 0) std::fill_n(array.strides, array.ndim, 0);
  Py_INCREF(array.dtype);
  PyObject* const result =
      PyArray_NewFromDescr(&PyArray_Type, array.dtype, array.ndim, array.shape, array.strides,
                           array.data, NPY_ARRAY_WRITEABLE, nullptr);
  if (!result) {
    release_result(array.data);
    throw Raised();
  }
  auto* const fields = reinterpret_cast<PyArrayObject_fields*>(result);
  fields->flags |= NPY_ARRAY_OWNDATA;
  fields->mem_handler = Py_NewRef(result_handler());
  PyTraceMalloc_Track(kTraceDomain, reinterpret_cast<std::uintptr_t>(array.data), bytes);
  return result;
}

// Its owner is a new NumPy array with that layout, as after `adopt` in Python.
interop::Storage* new_storage_for(Operand& array) {
  PyObject* const owner = new_ndarray(array);
  if (!owner) return nullptr;
  interop::Storage* storage =
      interop::new_storage(reinterpret_cast<std::uintptr_t>(array.data), owner, dlpack::kCpu, 0);
  Py_DECREF(owner);
  PyObject* const size = storage ? PyLong_FromSsize_t(array.nbytes()) : nullptr;
  if (!size || PyObject_SetAttr(interop::as_object(storage), kIsForeign, Py_False) < 0 ||
      PyObject_SetAttr(interop::as_object(storage), kNbytes, size) < 0) {
    Py_CLEAR(storage);
  }
  Py_XDECREF(size);
  return storage ? storage : throw Raised();
}

}  // namespace

bool can_make(Kind kind, ElementType type, Call& call) {
  return kind != Kind::Torch || (pytorch::has_type(type) && pytorch::is_ready(call));
}

PyObject* new_result(Kind kind, Operand& array) {
  if (kind == Kind::NumPy) return new_ndarray(array);
  if (kind == Kind::Torch) return pytorch::new_tensor(array);
  interop::Storage* const storage = new_storage_for(array);
  if (!storage) return nullptr;
  PyObject* const tensor = new_tensor_in(storage, 0, array);
  Py_DECREF(storage);
  return tensor;
}

interop::Storage* new_private_storage(Size bytes) {
  Operand flat;
  flat.dtype = dtype_of(Scalar::Uint8), flat.type = element_type_of(flat.dtype);
  flat.ndim = 1, flat.shape[0] = bytes, flat.strides[0] = 1;
  return new_storage_for(flat);
}

PyObject* new_tensor_in(interop::Storage* storage, Size offset, Operand& array) {
  array.data = reinterpret_cast<char*>(storage->address + offset);
  if (array.count() == 0) std::fill_n(array.strides, array.ndim, 0);
  Py_INCREF(storage);
  return checked(interop::new_tensor(
      storage, {array.dtype, array.ndim, array.shape, array.strides, offset, false}));
}

}  // namespace restride::python
