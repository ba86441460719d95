#include "python/arguments.h"

#include <nanobind/stl/vector.h>
#include <numpy/arrayscalars.h>

#include <cstring>

namespace restride::python {
namespace {

const Name kCastings[] = {"same_kind", "unsafe", "safe", "equiv", "no"};
const Name kRoundings[] = {"trunc", "nearest"};
const Name kKinds[] = {"tensor", "numpy", "torch"};
const Name kOrders[] = {"C", "F", "K"};

// Both are set during the import.
bool is_cast_allowed[std::size(kCastings)][kScalars][kScalars];
PyObject* dtype_of_name;  // no entry is ever replaced or removed

// Finds a word among `kWords`, or returns -1. Python interns literals, so identity is usual.
template <const auto& kWords>
int index_of_word(PyObject* word) {
  constexpr int kCount = std::size(kWords);
  for (int i = 0; i < kCount; ++i) {
    if (word == kWords[i]) return i;
  }
  for (int i = 0; i < kCount && PyUnicode_Check(word); ++i) {
    if (PyUnicode_CompareWithASCIIString(word, kWords[i].text()) == 0) return i;
  }
  return -1;
}

bool read_integer(PyObject* object, long long& value) {
  if (!PyLong_CheckExact(object) && !PyBool_Check(object)) return false;
  int overflows;
  value = PyLong_AsLongLongAndOverflow(object, &overflows);
  return !overflows;
}

// Also NumPy's integers, such as `np.argsort` gives.
bool read_axis(PyObject* axes, int index, long long& axis) {
  if (PyArray_CheckExact(axes)) {
    axis = *static_cast<npy_intp*>(PyArray_GETPTR1(reinterpret_cast<PyArrayObject*>(axes), index));
    return true;
  }
  PyObject* const item = PySequence_Fast_GET_ITEM(axes, index);
  if (read_integer(item, axis)) return true;
  if (PyArray_IsScalar(item, LongLong)) {  // NumPy's usual integer where `long` has 32 bits
    axis = PyArrayScalar_VAL(item, LongLong);
    return true;
  }
  if (!PyArray_IsScalar(item, Long)) return false;
  axis = PyArrayScalar_VAL(item, Long);
  return true;
}

// -1 for anything that `read_axis` cannot index.
Size count_axes(PyObject* axes) {
  if (PyTuple_CheckExact(axes) || PyList_CheckExact(axes)) return Py_SIZE(axes);
  auto* const array = reinterpret_cast<PyArrayObject*>(axes);
  const bool is_plain = PyArray_CheckExact(axes) && PyArray_NDIM(array) == 1 &&
                        PyArray_TYPE(array) == NPY_INTP && PyArray_ISBEHAVED_RO(array);
  return is_plain ? PyArray_DIM(array, 0) : -1;
}

bool read_axes(PyObject* axes, int ndim, int* permutation) {
  if (count_axes(axes) != ndim) return false;
  std::uint64_t seen = 0;
  for (int i = 0; i < ndim; ++i) {
    long long axis;
    if (!read_axis(axes, i, axis)) return false;
    if (axis < 0) axis += ndim;
    if (axis < 0 || axis >= ndim || seen >> axis & 1) return false;
    seen |= std::uint64_t{1} << axis;
    permutation[i] = static_cast<int>(axis);
  }
  return true;
}

// A number, or a flat list of them, as the array that NumPy makes of it. Others stay as they are.
PyObject* numbers_as_array(PyObject* object, Call& call) {
  const auto is_number = [](PyObject* item) {
    long long whole;
    return PyFloat_CheckExact(item) || read_integer(item, whole) ||
           PyArray_IsScalar(item, Number) || PyArray_IsScalar(item, Bool);
  };
  if (PyArray_CheckExact(object)) return object;
  object = call.steady(object);
  const bool is_list = PyList_CheckExact(object) || PyTuple_CheckExact(object);
  PyObject** const items = is_list ? PySequence_Fast_ITEMS(object) : &object;
  const bool are_numbers = std::all_of(items, items + (is_list ? Py_SIZE(object) : 1), is_number);
  return are_numbers ? call.keep(PyArray_FROM_O(object)) : object;
}

// As in NumPy, a Python number has a kind but no width.
bool fits(PyObject* number, ElementType type) {
  long long whole = 0;
  if (!PyFloat_CheckExact(number) && !(PyLong_CheckExact(number) && read_integer(number, whole))) {
    return false;
  }
  if (type.scalar == Scalar::Int4 || type.scalar == Scalar::Uint4) {
    const int least = type.scalar == Scalar::Int4 ? -8 : 0;
    return PyLong_CheckExact(number) && whole >= least && whole < least + 16;
  }
  if (type.scalar >= Scalar::Float32) return type.scalar != Scalar::Bytes;
  if (type.scalar == Scalar::Bool || PyFloat_CheckExact(number)) return false;
  const bool is_signed = PyDataType_ISSIGNED(dtype_of(type.scalar));
  if (whole < 0 && !is_signed) return false;
  return type.size == 8 || (whole < 0 ? ~whole : whole) >> (8 * type.size - is_signed) == 0;
}

}  // namespace

bool read_casting(PyObject* word, Casting& casting) {
  const int index = index_of_word<kCastings>(word);
  casting = Casting(index);
  return index >= 0;
}

bool read_options(PyObject* saturate, PyObject* rounding, CastOptions& options) {
  const int index = index_of_word<kRoundings>(rounding);
  options = {saturate == Py_True, index == 1};
  return index >= 0 && PyBool_Check(saturate);
}

bool read_kind(PyObject* word, Kind& kind) {
  const int index = word == Py_None ? 0 : index_of_word<kKinds>(word);
  kind = Kind(index);
  return index >= 0;
}

bool read_dtype(PyObject* spec, Operand& array) {
  if (PyUnicode_CheckExact(spec) || !PyArray_DescrCheck(spec)) {
    if (!dtype_of_name) return false;
    PyObject* const known = PyDict_GetItemWithError(dtype_of_name, spec);
    if (PyErr_Occurred()) {
      if (!PyErr_ExceptionMatches(PyExc_TypeError)) throw Raised();
      PyErr_Clear();  // it has no hash
      return false;
    }
    if (!known) Py_DECREF(checked(PyObject_GetItem(dtype_of_name, spec)));  // the table learns it
    spec = known ? known : PyDict_GetItem(dtype_of_name, spec);
    if (!spec || !PyArray_DescrCheck(spec)) return false;
  }
  array.dtype = reinterpret_cast<PyArray_Descr*>(spec);
  array.type = element_type_of(array.dtype);
  return array.type.scalar != Scalar::Bytes;
}

bool read_permutation(PyObject* axes, int ndim, int* permutation) {
  if (!PyList_CheckExact(axes)) return read_axes(axes, ndim, permutation);
  const nb::ft_object_guard guard(axes);
  return read_axes(axes, ndim, permutation);
}

bool read_order(PyObject* order, const Operand& source, int* axes) {
  const int word = index_of_word<kOrders>(order), ndim = source.ndim;
  if (word < 0) return read_permutation(order, ndim, axes);
  for (int i = 0; i < ndim; ++i) axes[i] = word == 1 ? ndim - 1 - i : i;
  if (word == 2) order_like(source, axes);
  return true;
}

// As `memory_order` in _core/layout.py: broadcast and length-1 axes keep their places.
void order_like(const Operand& source, int* axes) {
  const auto is_placed = [&](int axis) { return source.strides[axis] && source.shape[axis] > 1; };
  SmallVector<int> placed;
  for (int axis = 0; axis < source.ndim; ++axis) {
    if (is_placed(axis)) placed.push_back(axis);
  }
  placed.sort_by([&](int axis) { return -std::abs(source.strides[axis]); });
  for (int axis = 0, next = 0; axis < source.ndim; ++axis) {
    axes[axis] = is_placed(axis) ? placed[next++] : axis;
  }
}

bool is_plain_cast(const Operand& dst, const Operand& src, Casting casting, CastOptions options) {
  if (src.type.scalar != Scalar::Bytes && dst.type.scalar != Scalar::Bytes) {
    return is_cast_allowed[int(casting)][int(src.type.scalar)][int(dst.type.scalar)] &&
           (casting != Casting::No || src.type.is_swapped == dst.type.is_swapped);
  }
  // Both ways round, since a time without a unit is equivalent to any other in one direction.
  return !options.saturate &&
         (dst.dtype == src.dtype ||
          (dst.dtype->type_num == src.dtype->type_num && !PyDataType_HASFIELDS(dst.dtype) &&
           PyArray_EquivTypes(dst.dtype, src.dtype) && PyArray_EquivTypes(src.dtype, dst.dtype)));
}

bool read_pair(PyObject* target, PyObject* source, Casting casting, CastOptions options,
               Operand& dst, Operand& src, SmallVector<Axis>& axes, Call& call) {
  // A record may have gaps, which hold the fields that a view leaves out.
  if (!read_operand(target, dst, call) || !dst.is_writable || PyDataType_HASFIELDS(dst.dtype)) {
    return false;
  }
  if (!PyArray_CheckExact(source) && !PyList_Check(source) && !PyTuple_Check(source)) {
    if (casting < Casting::Equiv && fits(source, dst.type)) {
      casting = Casting::Unsafe;
    } else if (PyLong_CheckExact(source) || PyFloat_CheckExact(source)) {
      return false;
    }
    source = numbers_as_array(source, call);
  }
  if (!read_operand(source, src, call) || !is_plain_cast(dst, src, casting, options)) return false;
  for (; src.ndim > dst.ndim && src.shape[0] == 1; --src.ndim) {  // as NumPy's `copyto` allows
    std::copy(src.shape + 1, src.shape + src.ndim, src.shape);
    std::copy(src.strides + 1, src.strides + src.ndim, src.strides);
  }
  start_axes(dst, axes);
  return broadcast(src, &Axis::src, axes);
}

bool is_scaled_as_double(const Operand& dst, const Operand& src) {
  const auto is_wide = [](ElementType type) {
    return type.size >= 4 && type.scalar != Scalar::Float32;
  };
  return is_wide(dst.type) || is_wide(src.type);
}

template <class Number>
bool Scaling::Table::set(Number number, Scalar working) {
  const DefaultFloatMode mode;
  const volatile Number given = number;  // so that it is rounded while the mode holds
  const auto store = [&](auto value) { std::memcpy(few, &value, sizeof value); };
  working == Scalar::Float32 ? store(float(given)) : store(double(given));
  values = few;
  return true;
}

bool Scaling::Table::read(PyObject* factor, double neutral, Scalar working, Size Axis::* stride,
                          const Span& written, SmallVector<Axis>& axes, Call& call) {
  if (factor == Py_None) return set(neutral, working);
  if (PyFloat_CheckExact(factor)) return set(PyFloat_AS_DOUBLE(factor), working);
  if (long long whole; read_integer(factor, whole)) return set(whole, working);
  Operand given;
  if (!read_operand(numbers_as_array(factor, call), given, call) || !is_real(given.type) ||
      !broadcast(given, stride, axes)) {
    return false;
  }
  if (given.count() == 0) return true;  // then so is the copy

  // The table is dense, with one value along each axis that repeats.
  const ElementType type{working, working == Scalar::Float32 ? 4 : 8, false};
  const int missing = axes.size() - given.ndim;
  SmallVector<Axis> filling;
  Size bytes = type.size;
  bool is_table = given.type.scalar == working && !given.type.is_swapped &&
                  std::uintptr_t(given.data) % type.size == 0;
  for (int i = given.ndim - 1; i >= 0; --i) {
    Axis& axis = axes[missing + i];
    if (axis.*stride == 0) continue;
    is_table &= axis.*stride == bytes;
    filling.push_back({axis.extent, axis.*stride, bytes, 0, 0});
    axis.*stride = bytes;
    if (__builtin_mul_overflow(bytes, axis.extent, &bytes)) return false;
  }
  values = given.data;
  if (is_table && !span_of(given).meets(written)) return true;
  if (bytes > Size(sizeof few)) {
    many.reset(static_cast<char*>(host_pool::allocate(bytes)));
    if (!many) return false;
  }
  char* const table = many ? many.get() : few;
  run(Copy(filling, given.type, type, {}, settings), table, given.data);
  values = table;
  return true;
}

bool Scaling::read(PyObject* scale, PyObject* shift, const Operand& dst, const Operand& src,
                   const Span& written, SmallVector<Axis>& axes, CastOptions& options, Call& call) {
  if (scale == Py_None && shift == Py_None) return true;
  if (!is_real(dst.type) || !is_real(src.type)) return false;
  const bool is_double = is_scaled_as_double(dst, src);
  const Scalar working = is_double ? Scalar::Float64 : Scalar::Float32;
  options.factor_size = is_double ? 8 : 4;
  // Adding +0 would turn -0 into +0.
  return tables_[0].read(scale, 1.0, working, &Axis::scale, written, axes, call) &&
         tables_[1].read(shift, -0.0, working, &Axis::shift, written, axes, call);
}

void bind_arguments(nb::module_& module) {
  module.def("allow_casts", [](nb::handle word, const std::vector<bool>& is_allowed) {
    Casting casting;
    if (!read_casting(word.ptr(), casting) || is_allowed.size() != kScalars * kScalars) {
      throw nb::value_error("bad table");
    }
    for (int i = 0; i < kScalars * kScalars; ++i) {
      is_cast_allowed[int(casting)][i / kScalars][i % kScalars] = is_allowed[i];
    }
  });
  module.def("set_dtype_names", [](nb::dict table) { dtype_of_name = table.release().ptr(); });
}

}  // namespace restride::python
