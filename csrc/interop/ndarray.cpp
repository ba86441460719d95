// Tensors over NumPy arrays, and NumPy arrays and buffers over tensors.
#include "interop/dlpack_abi.h"
#include "interop/tensor.h"

namespace restride::interop {
namespace {

// The name of the capsule that is the base of an exported array, and points to its storage.
constexpr const char* kExport = "restride.export";

Storage* exported_storage(PyObject* capsule) {
  return static_cast<Storage*>(PyCapsule_GetPointer(capsule, kExport));
}

// Takes over the reference to `base`.
PyObject* array_over(Tensor* tensor, bool is_writable, PyObject* base) {
  alignas(64) static char nothing;  // given a null pointer, NumPy would allocate
  Py_INCREF(tensor->dtype);
  PyObject* array = PyArray_NewFromDescr(
      &PyArray_Type, tensor->dtype, tensor->ndim(), tensor->shape(), tensor->strides(),
      tensor->data() ? tensor->data() : &nothing, is_writable ? NPY_ARRAY_WRITEABLE : 0, nullptr);
  if (!array) {
    Py_DECREF(base);
  } else if (PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array), base) < 0) {
    Py_CLEAR(array);
  }
  return array;
}

PyObject* export_array(Tensor* tensor, bool is_writable) {
  if (!dlpack::is_host(tensor->storage->device_type)) {
    return PyErr_Format(PyExc_BufferError, "the tensor is not in host memory");
  }
  is_writable &= !tensor->is_readonly;
  if (!begin_export(tensor->storage, is_writable)) return nullptr;
  PyObject* const base = PyCapsule_New(
      tensor->storage, kExport, [](PyObject* capsule) { end_export(exported_storage(capsule)); });
  if (!base) {
    end_export(tensor->storage);
    return nullptr;
  }
  return array_over(tensor, is_writable, base);
}

PyObject* to_ndarray(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 2 || !PyObject_TypeCheck(args[0], tensor_base)) {
    return PyErr_Format(PyExc_TypeError, "expected a tensor and a bool");
  }
  return export_array(reinterpret_cast<Tensor*>(args[0]), args[1] == Py_True);
}

PyObject* unguarded_ndarray(PyObject*, PyObject* object) {
  auto* const tensor = reinterpret_cast<Tensor*>(object);
  if (!PyObject_TypeCheck(object, tensor_base) || !dlpack::is_host(tensor->storage->device_type)) {
    return PyErr_Format(PyExc_TypeError, "expected a tensor in host memory");
  }
  return unguarded_array(tensor);
}

// An array that we exported goes back to its storage, so round trips build no chain of owners.
Storage* storage_of(PyArrayObject* array) {
  PyObject* base = PyArray_BASE(array);
  while (base && PyArray_Check(base)) base = PyArray_BASE(reinterpret_cast<PyArrayObject*>(base));
  if (base && PyCapsule_IsValid(base, kExport)) {
    Storage* const storage = exported_storage(base);
    Py_INCREF(storage);
    return storage;
  }
  const auto address = reinterpret_cast<std::uintptr_t>(PyArray_DATA(array));
  return new_storage(address, as_object(array), dlpack::kCpu, 0);
}

PyObject* from_ndarray(PyObject*, PyObject* object) {
  if (!PyArray_CheckExact(object)) Py_RETURN_NONE;
  auto* array = reinterpret_cast<PyArrayObject*>(object);
  if (PyDataType_REFCHK(PyArray_DESCR(array)) || PyArray_ITEMSIZE(array) == 0) Py_RETURN_NONE;
  Storage* const storage = storage_of(array);
  if (!storage) return nullptr;
  const auto offset =
      npy_intp(reinterpret_cast<std::uintptr_t>(PyArray_DATA(array)) - storage->address);
  return new_tensor(storage, {PyArray_DESCR(array), PyArray_NDIM(array), PyArray_DIMS(array),
                              PyArray_STRIDES(array), offset, !PyArray_ISWRITEABLE(array)});
}

}  // namespace

PyObject* unguarded_array(Tensor* tensor) {
  return array_over(tensor, !tensor->is_readonly, Py_NewRef(as_object(tensor)));
}

static bool ends_in_padding(PyArray_Descr* dtype) {
  if (!PyDataType_HASFIELDS(dtype)) return false;
  npy_intp end = 0;
  PyObject* field;
  for (Py_ssize_t at = 0; PyDict_Next(PyDataType_FIELDS(dtype), &at, nullptr, &field);) {
    auto* type = reinterpret_cast<PyArray_Descr*>(PyTuple_GET_ITEM(field, 0));
    const npy_intp field_end =
        PyLong_AsSsize_t(PyTuple_GET_ITEM(field, 1)) + PyDataType_ELSIZE(type);
    if (field_end > end) end = field_end;
  }
  return end < PyDataType_ELSIZE(dtype);
}

// The buffer belongs to an exported array, so releasing it ends the export.
int get_buffer(Tensor* tensor, Py_buffer* buffer, int flags) {
  buffer->obj = nullptr;
  if (tensor->dtype->type_num == NPY_VOID && !PyDataType_HASFIELDS(tensor->dtype)) {
    // NumPy would call the bytes padding, and read them back as a record with no fields.
    PyErr_Format(PyExc_BufferError, "buffer: no format names %S; call numpy()", tensor->dtype);
    return -1;
  }
  if (ends_in_padding(tensor->dtype)) {
    PyErr_Format(PyExc_BufferError,
                 "buffer: a format would drop the gap that ends %S; call numpy()", tensor->dtype);
    return -1;
  }
  PyObject* const array = export_array(tensor, true);
  if (!array) return -1;
  const int status = PyObject_GetBuffer(array, buffer, flags);
  Py_DECREF(array);
  if (status < 0 && PyErr_ExceptionMatches(PyExc_ValueError)) {  // PEP 3118 asks for BufferError
    PyObject *type, *reason, *traceback;
    PyErr_Fetch(&type, &reason, &traceback);
    PyErr_Format(PyExc_BufferError,
                 "buffer: this %S tensor cannot meet the request (%S); call numpy(), or to() for "
                 "a dense and writable copy",
                 tensor->dtype, reason);
    for (PyObject* part : {type, reason, traceback}) Py_XDECREF(part);
  }
  return status;
}

PyMethodDef ndarray_functions[] = {
    {"from_ndarray", from_ndarray, METH_O, nullptr},
    fast_function("to_ndarray", to_ndarray),
    {"unguarded_ndarray", unguarded_ndarray, METH_O, nullptr},
    {},
};

}  // namespace restride::interop
