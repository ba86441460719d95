// Copies between NumPy arrays that Python has vetted.
#include <nanobind/stl/string.h>

#include "python/batch.h"

namespace restride::python {
namespace {

// Returns the size of their values.
Size add_factors(PyObject* scale, PyObject* shift, ElementType from, ElementType to,
                 SmallVector<Axis>& axes) {
  if (!PyArray_Check(scale) || !PyArray_Check(shift)) throw nb::type_error("expected NumPy arrays");
  Operand scales, shifts;
  read_ndarray(scale, scales);
  read_ndarray(shift, shifts);
  const ElementType type = scales.type, other = shifts.type;
  const bool fits_float32 = from.size < 4 || from.scalar == Scalar::Float32;
  const bool is_wide_enough =
      type.scalar == Scalar::Float64 || (type.scalar == Scalar::Float32 && fits_float32);
  if (!is_wide_enough || type.scalar != other.scalar || type.is_swapped || other.is_swapped ||
      !is_real(from) || !is_real(to)) {
    throw nb::type_error("the engine has no such scaling");
  }
  if (!broadcast(scales, &Axis::scale, axes) || !broadcast(shifts, &Axis::shift, axes)) {
    throw nb::value_error("shapes differ");
  }
  return type.size;
}

// What the engine needs to know of arrays that Python has vetted.
struct Vetted {
  Vetted(PyObject* target, PyObject* source, CastOptions given, PyObject* scales = nullptr,
         PyObject* shifts = nullptr)
      : options(given) {
    if (!PyArray_Check(target) || !PyArray_Check(source))
      throw nb::type_error("expected NumPy arrays");
    read_ndarray(target, dst);
    read_ndarray(source, src);
    const bool is_opaque = src.type.scalar == Scalar::Bytes || dst.type.scalar == Scalar::Bytes;
    if (is_opaque && (!is_same(src.type, dst.type) || PyDataType_REFCHK(dst.dtype))) {
      throw nb::type_error("the engine has no such cast");
    }
    start_axes(dst, axes);
    if (!broadcast(src, &Axis::src, axes)) throw nb::value_error("shapes differ");
    if (!scales) return;
    options.factor_size = add_factors(scales, shifts, src.type, dst.type, axes);
    scale = PyArray_BYTES(reinterpret_cast<PyArrayObject*>(scales));
    shift = PyArray_BYTES(reinterpret_cast<PyArrayObject*>(shifts));
  }

  Copy plan() const { return Copy(axes, src.type, dst.type, options, settings); }

  // False if it is empty.
  bool run() const {
    if (dst.nbytes() == 0) return false;
    python::run(plan(), dst.data, src.data, scale, shift);
    return true;
  }

  Operand dst, src;
  SmallVector<Axis> axes;
  CastOptions options;
  const char *scale = nullptr, *shift = nullptr;
};

bool copy_vetted(PyObject* const* args, Call&) {
  return Vetted(args[0], args[1], {args[2] == Py_True, args[3] == Py_True}).run();
}

bool copy_scaled(PyObject* const* args, Call&) {
  return Vetted(args[0], args[1], {args[2] == Py_True, args[3] == Py_True}, args[4], args[5]).run();
}

// Many copies, each a tuple of dst, src, and perhaps scale and shift.
bool copy_together(PyObject* const* args, Call&) {
  if (!PyTuple_Check(args[0])) throw nb::type_error("expected a tuple");
  Batch batch;
  batch.reserve(PyTuple_GET_SIZE(args[0]));
  for (Size i = 0; i < PyTuple_GET_SIZE(args[0]); ++i) {
    PyObject *const part = PyTuple_GET_ITEM(args[0], i), *arrays[4] = {};
    const Size count = PyTuple_Check(part) ? PyTuple_GET_SIZE(part) : 0;
    if (count != 2 && count != 4)
      throw nb::type_error("expected tuples of two or four NumPy arrays");
    std::copy_n(PySequence_Fast_ITEMS(part), count, arrays);
    const Vetted copy(arrays[0], arrays[1], {args[1] == Py_True, args[2] == Py_True}, arrays[2],
                      arrays[3]);
    batch.add(copy.axes, copy.src.type, copy.dst.type, copy.options, copy.dst.data, copy.src.data,
              copy.scale, copy.shift);
  }
  batch.run();
  return true;
}

}  // namespace

void bind_copy(nb::module_& module) {
  add_function<copy_vetted, 4>(module, "copy");
  add_function<copy_scaled, 6>(module, "copy_scaled");
  add_function<copy_together, 3>(module, "copy_together");
  module.def("describe_copy", [](nb::handle dst, nb::handle src) {
    const Vetted copy(dst.ptr(), src.ptr(), {});
    return copy.dst.nbytes() ? copy.plan().describe() : "empty";
  });
}

}  // namespace restride::python
