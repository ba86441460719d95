#include "python/operand.h"

#include "python/pytorch.h"

namespace restride::python {
namespace {

// These are set during the import.
std::vector<Scalar> scalar_of_type_number;
PyArray_Descr* dtype_of_scalar[kScalars];
PyObject* memmap_class;  // any other subclass may have a mask, or units

void register_scalar(nb::handle dtype, size_t scalar) {
  if (!PyArray_DescrCheck(dtype.ptr())) throw nb::type_error("expected a NumPy dtype");
  auto* const descr = reinterpret_cast<PyArray_Descr*>(dtype.ptr());
  if (scalar >= kScalars || descr->type_num < 0) throw nb::value_error("no such scalar type");
  const size_t number = descr->type_num;
  scalar_of_type_number.resize(std::max(scalar_of_type_number.size(), number + 1), Scalar::Bytes);
  scalar_of_type_number[number] = static_cast<Scalar>(scalar);
  if (dtype_of_scalar[scalar]) return;
  make_immortal(dtype.inc_ref());
  dtype_of_scalar[scalar] = descr;
}

}  // namespace

Span span_of(const Operand& array) {
  const auto first = reinterpret_cast<std::uintptr_t>(array.data);
  Span span{first, first + array.type.size};
  for (int i = 0; i < array.ndim; ++i) {
    (array.strides[i] < 0 ? span.low : span.high) +=
        std::uintptr_t(array.shape[i] - 1) * array.strides[i];
  }
  return span;
}

ElementType element_type_of(PyArray_Descr* dtype) {
  const auto number = static_cast<size_t>(dtype->type_num);
  const Scalar scalar =
      number < scalar_of_type_number.size() ? scalar_of_type_number[number] : Scalar::Bytes;
  return {scalar, PyDataType_ELSIZE(dtype),
          scalar != Scalar::Bytes && PyDataType_ISBYTESWAPPED(dtype)};
}

PyArray_Descr* dtype_of(Scalar scalar) { return dtype_of_scalar[static_cast<int>(scalar)]; }

void read_ndarray(PyObject* object, Operand& operand) {
  auto* const array = reinterpret_cast<PyArrayObject*>(object);
  operand.data = PyArray_BYTES(array);
  operand.dtype = PyArray_DESCR(array);
  operand.type = element_type_of(operand.dtype);
  operand.is_writable = PyArray_ISWRITEABLE(array);
  operand.is_torch = false;
  operand.ndim = PyArray_NDIM(array);
  for (int i = 0; i < operand.ndim; ++i) {
    operand.shape[i] = PyArray_DIM(array, i);
    operand.strides[i] = PyArray_STRIDE(array, i);
  }
}

bool read_operand(PyObject* object, Operand& operand, Call& call) {
  if (!PyArray_CheckExact(object) && reinterpret_cast<PyObject*>(Py_TYPE(object)) != memmap_class) {
    return pytorch::read(object, operand, call);
  }
  read_ndarray(object, operand);
  return operand.type.scalar != Scalar::Bytes ||
         (PyDataType_ISLEGACY(operand.dtype) && !PyDataType_REFCHK(operand.dtype) &&
          operand.type.size > 0);
}

bool make_dense(Operand& array, const int* order) {
  Size stride = array.type.size;
  for (int i = array.ndim - 1; i >= 0; --i) {
    const int axis = order ? order[i] : i;
    array.strides[axis] = stride;
    if (__builtin_mul_overflow(stride, std::max<Size>(array.shape[axis], 1), &stride)) return false;
  }
  return true;
}

void bind_operands(nb::module_& module) {
  memmap_class = nb::object(nb::module_::import_("numpy").attr("memmap")).release().ptr();
  module.def("register_scalar", register_scalar);
}

}  // namespace restride::python
