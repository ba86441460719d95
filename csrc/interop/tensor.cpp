#include "interop/tensor.h"

#include <algorithm>

namespace restride::interop {

PyTypeObject* tensor_base;
PyTypeObject* tensor_class;

const char* find_fault(const Layout& layout, std::uintptr_t address) {
  const npy_intp itemsize = PyDataType_ELSIZE(layout.dtype);
  npy_intp bytes = itemsize;
  bool is_empty = false;
  for (int i = 0; i < layout.ndim; ++i) {
    if (layout.shape[i] < 0) return "`shape` has a negative length";
    is_empty |= layout.shape[i] == 0;
    if (__builtin_mul_overflow(bytes, std::max<npy_intp>(layout.shape[i], 1), &bytes)) {
      return "`shape` overflows: the array would have 2**63 bytes or more";
    }
  }
  if (is_empty) return nullptr;
  npy_intp below = 0, above = layout.strides ? itemsize : bytes, span, start;
  for (int i = 0; layout.strides && i < layout.ndim; ++i) {
    npy_intp reach, &side = layout.strides[i] < 0 ? below : above;
    if (__builtin_mul_overflow(layout.strides[i], layout.shape[i] - 1, &reach) ||
        __builtin_add_overflow(side, reach, &side) || __builtin_sub_overflow(above, below, &span)) {
      return "`strides` overflow: the array would span 2**63 bytes or more";
    }
  }
  std::uintptr_t edge;
  if (__builtin_add_overflow(layout.offset, below, &start) ||
      __builtin_add_overflow(address, start, &edge) ||
      __builtin_add_overflow(edge, above - below, &edge)) {
    return "`data`, its offset and `strides` reach outside the address space";
  }
  return nullptr;
}

PyObject* new_tensor(Storage* storage, const Layout& layout) {
  if (!storage) return nullptr;
  auto* tensor = reinterpret_cast<Tensor*>(tensor_class->tp_alloc(tensor_class, layout.ndim));
  if (!tensor) {
    Py_DECREF(storage);
    return nullptr;
  }
  tensor->storage = storage;
  tensor->dtype = layout.dtype;
  Py_INCREF(layout.dtype);
  tensor->offset = layout.offset;
  tensor->is_readonly = layout.is_readonly;
  npy_intp dense = tensor->itemsize();
  for (int i = layout.ndim - 1; i >= 0; --i) {
    tensor->shape()[i] = layout.shape[i];
    tensor->strides()[i] = layout.strides ? layout.strides[i] : dense;
    dense *= std::max<npy_intp>(layout.shape[i], 1);
  }
  return as_object(tensor);
}

namespace {

PyObject* refuse_construction(PyTypeObject*, PyObject*, PyObject*) {
  return PyErr_Format(PyExc_TypeError,
                      "Tensor: it has no constructor; call restride.view, asarray or empty");
}

int traverse(Tensor* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(self->storage);
  return 0;
}

void destroy(Tensor* self) {
  PyTypeObject* const type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  if (self->weak_references) PyObject_ClearWeakRefs(as_object(self));
  Py_XDECREF(self->dtype);
  Py_XDECREF(self->storage);
  type->tp_free(self);
  Py_DECREF(type);
}

PyObject* get_shape(Tensor* self) { return PyArray_IntTupleFromIntp(self->ndim(), self->shape()); }

PyObject* get_strides(Tensor* self) {
  return PyArray_IntTupleFromIntp(self->ndim(), self->strides());
}

PyObject* get_ndim(Tensor* self) { return PyLong_FromLong(self->ndim()); }

PyObject* get_nbytes(Tensor* self) { return PyLong_FromSsize_t(self->size() * self->itemsize()); }

template <PyObject* (*kGet)(Tensor*)>
PyGetSetDef property(const char* name, const char* doc) {
  const getter get = [](PyObject* self, void*) { return kGet(reinterpret_cast<Tensor*>(self)); };
  return {name, get, nullptr, doc, nullptr};
}

PyMemberDef members[] = {
    {"dtype", T_OBJECT_EX, offsetof(Tensor, dtype), READONLY, "The elements' NumPy dtype."},
    {"readonly", T_BOOL, offsetof(Tensor, is_readonly), READONLY, "Whether writes are refused."},
    {"_storage", T_OBJECT_EX, offsetof(Tensor, storage), READONLY, nullptr},
    {"_offset", T_PYSSIZET, offsetof(Tensor, offset), READONLY, nullptr},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Tensor, weak_references), READONLY, nullptr},
    {},
};
PyGetSetDef properties[] = {
    property<get_shape>("shape", "The length of each axis."),
    property<get_strides>("strides", "The step along each axis, in bytes."),
    property<get_ndim>("ndim", "The number of axes."),
    property<get_nbytes>("nbytes", "The bytes that a dense copy would take."),
    {},
};
PyType_Slot slots[] = {
    slot(Py_tp_new, refuse_construction),
    slot(Py_tp_traverse, traverse),
    slot(Py_tp_dealloc, destroy),
    slot(Py_bf_getbuffer, get_buffer),
    {Py_tp_members, members},
    {Py_tp_getset, properties},
    {},
};

bool read_integers(PyObject* tuple, Py_ssize_t count, npy_intp* values) {
  if (count > NPY_MAXDIMS || !PyTuple_Check(tuple) || PyTuple_GET_SIZE(tuple) != count) {
    PyErr_SetString(PyExc_ValueError, "`shape` and `strides` must match, with at most 64 axes");
    return false;
  }
  for (Py_ssize_t i = 0; i < count; ++i) {
    values[i] = PyLong_AsSsize_t(PyTuple_GET_ITEM(tuple, i));
    if (values[i] == -1 && PyErr_Occurred()) return false;
  }
  return true;
}

PyObject* make_tensor(PyObject*, PyObject* args) {
  Storage* storage;
  PyArray_Descr* dtype;
  PyObject *lengths, *steps;
  npy_intp shape[NPY_MAXDIMS], strides[NPY_MAXDIMS], offset;
  int is_readonly;
  if (!PyArg_ParseTuple(args, "O!O!O!Onp", storage_base, &storage, &PyArrayDescr_Type, &dtype,
                        &PyTuple_Type, &lengths, &steps, &offset, &is_readonly)) {
    return nullptr;
  }
  const Py_ssize_t ndim = PyTuple_GET_SIZE(lengths);
  const bool is_dense = steps == Py_None;
  if (!read_integers(lengths, ndim, shape) || !(is_dense || read_integers(steps, ndim, strides))) {
    return nullptr;
  }
  const Layout layout{dtype,  int(ndim),        shape, is_dense ? nullptr : strides,
                      offset, bool(is_readonly)};
  if (const char* fault = find_fault(layout, storage->address)) {
    return PyErr_Format(PyExc_ValueError, "%s", fault);
  }
  Py_INCREF(storage);
  return new_tensor(storage, layout);
}

PyObject* register_class(PyObject*, PyObject* object) {
  auto* type = reinterpret_cast<PyTypeObject*>(object);
  if (PyType_Check(object) && PyType_IsSubtype(type, tensor_base)) {
    tensor_class = type;
  } else if (PyType_Check(object) && PyType_IsSubtype(type, storage_base)) {
    storage_class = type;
  } else {
    return PyErr_Format(PyExc_TypeError, "expected a subclass of TensorBase or StorageBase");
  }
  Py_INCREF(object);  // for good
  return Py_NewRef(object);
}

}  // namespace

PyType_Spec tensor_spec = {"restride._core._native.TensorBase", sizeof(Tensor),
                           2 * sizeof(npy_intp),
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};

PyMethodDef tensor_functions[] = {
    {"make_tensor", make_tensor, METH_VARARGS, nullptr},
    {"register_class", register_class, METH_O, nullptr},
    {},
};

}  // namespace restride::interop
