// Copies between NumPy arrays. Python decides what is allowed; this only has to be quick about
// the calls that are plainly fine, and to decline the rest.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <optional>

#include "platform/thread_pool.h"
#include "python/bindings.h"

namespace restride::python {
namespace {

constexpr Size kLongCopy = 32 << 10;  // bytes of traffic that are worth releasing the GIL for

constexpr const char* kCastings[] = {"same_kind", "unsafe", "safe"};
constexpr const char* kRoundings[] = {"trunc", "nearest"};

std::vector<Scalar> scalar_of_type_number;
bool is_cast_allowed[std::size(kCastings)][kScalars][kScalars];

// Finds a word among `kWords`, or returns -1. Python interns literals, so identity is usual.
template <const auto& kWords>
int index_of_word(PyObject* word) {
  constexpr int kCount = std::size(kWords);
  static PyObject* interned[kCount];
  for (int i = 0; i < kCount; ++i) {
    if (!interned[i]) interned[i] = PyUnicode_InternFromString(kWords[i]);
    if (word == interned[i]) return i;
  }
  for (int i = 0; i < kCount && PyUnicode_Check(word); ++i) {
    if (PyUnicode_CompareWithASCIIString(word, kWords[i]) == 0) return i;
  }
  return -1;
}

ElementType element_type_of(PyArrayObject* array) {
  const auto number = static_cast<size_t>(PyArray_TYPE(array));
  const Scalar scalar =
      number < scalar_of_type_number.size() ? scalar_of_type_number[number] : Scalar::Bytes;
  return {scalar, PyArray_ITEMSIZE(array), scalar != Scalar::Bytes && PyArray_ISBYTESWAPPED(array)};
}

// Fills in one operand's strides. False unless it broadcasts to the axes.
bool broadcast(PyArrayObject* array, Size Axis::* stride, SmallVector<Axis>& axes) {
  const int missing = axes.size() - PyArray_NDIM(array);
  if (missing < 0) return false;
  for (int i = missing; i < axes.size(); ++i) {
    const Size extent = PyArray_DIM(array, i - missing);
    if (extent == 1) continue;
    if (extent != axes[i].extent) return false;
    axes[i].*stride = PyArray_STRIDE(array, i - missing);
  }
  return true;
}

bool pair_axes(PyArrayObject* dst, PyArrayObject* src, SmallVector<Axis>& axes) {
  for (int i = 0; i < PyArray_NDIM(dst); ++i) {
    axes.push_back({PyArray_DIM(dst, i), 0, PyArray_STRIDE(dst, i), 0, 0});
  }
  return broadcast(src, &Axis::src, axes);
}

bool is_empty(const SmallVector<Axis>& axes) {
  return std::any_of(axes.begin(), axes.end(), [](const Axis& axis) { return axis.extent == 0; });
}

template <class Work>
void run_without_gil_if_long(Size traffic, Work work) {
  if (traffic < kLongCopy) return work();
  // During exit, taking the GIL back ends a daemon thread by unwinding it. A destructor, as in
  // nb::gil_scoped_release, would turn that into an abort.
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

void run(const Copy& copy, PyArrayObject* dst, PyArrayObject* src, const char* scale = nullptr,
         const char* shift = nullptr) {
  char *const to = PyArray_BYTES(dst), *const from = PyArray_BYTES(src);
  run_without_gil_if_long(copy.traffic(), [&] { copy.run(to, from, scale, shift); });
}

PyArrayObject* as_array(PyObject* object) { return reinterpret_cast<PyArrayObject*>(object); }

bool copy_if_plain(PyObject* const* args) {
  if (!PyArray_CheckExact(args[0]) || !PyArray_CheckExact(args[1])) return false;
  PyArrayObject *const dst = as_array(args[0]), *const src = as_array(args[1]);
  const int casting = index_of_word<kCastings>(args[2]);
  const int rounding = index_of_word<kRoundings>(args[4]);
  const ElementType from = element_type_of(src), to = element_type_of(dst);
  SmallVector<Axis> axes;
  if (casting < 0 || rounding < 0 || !PyBool_Check(args[3]) || !PyArray_ISWRITEABLE(dst) ||
      from.scalar == Scalar::Bytes || to.scalar == Scalar::Bytes ||
      !is_cast_allowed[casting][int(from.scalar)][int(to.scalar)] || !pair_axes(dst, src, axes)) {
    return false;
  }
  if (is_empty(axes)) return true;
  const Copy copy(axes, from, to, {args[3] == Py_True, rounding == 1}, settings);
  if (!has_distinct_destination(copy.layout()) ||
      !are_apart(copy.layout(), PyArray_BYTES(dst), PyArray_BYTES(src))) {
    return false;
  }
  run(copy, dst, src);
  return true;
}

bool is_real(ElementType type) { return type.scalar < Scalar::Complex64; }

// Returns the size of their values.
Size add_factors(PyObject* scale, PyObject* shift, ElementType from, ElementType to,
                 SmallVector<Axis>& axes) {
  if (!PyArray_Check(scale) || !PyArray_Check(shift)) throw nb::type_error("expected NumPy arrays");
  const ElementType type = element_type_of(as_array(scale)),
                    other = element_type_of(as_array(shift));
  const bool fits_float32 = from.size < 4 || from.scalar == Scalar::Float32;
  const bool is_wide_enough =
      type.scalar == Scalar::Float64 || (type.scalar == Scalar::Float32 && fits_float32);
  if (!is_wide_enough || type.scalar != other.scalar || type.is_swapped || other.is_swapped ||
      !is_real(from) || !is_real(to)) {
    throw nb::type_error("the engine has no such scaling");
  }
  if (!broadcast(as_array(scale), &Axis::scale, axes) ||
      !broadcast(as_array(shift), &Axis::shift, axes)) {
    throw nb::value_error("shapes differ");
  }
  return type.size;
}

// The copy between two arrays that Python has vetted; nothing if they are empty.
std::optional<Copy> vetted_copy(PyObject* dst, PyObject* src, CastOptions options,
                                PyObject* scale = nullptr, PyObject* shift = nullptr,
                                const Settings& chosen = settings) {
  if (!PyArray_Check(dst) || !PyArray_Check(src)) throw nb::type_error("expected NumPy arrays");
  const ElementType from = element_type_of(as_array(src)), to = element_type_of(as_array(dst));
  const bool is_opaque = from.scalar == Scalar::Bytes || to.scalar == Scalar::Bytes;
  if (is_opaque && (from.scalar != to.scalar || from.size != to.size ||
                    PyDataType_REFCHK(PyArray_DESCR(as_array(dst))))) {
    throw nb::type_error("the engine has no such cast");
  }
  SmallVector<Axis> axes;
  if (!pair_axes(as_array(dst), as_array(src), axes)) throw nb::value_error("shapes differ");
  if (scale) options.factor_size = add_factors(scale, shift, from, to, axes);
  if (is_empty(axes) || to.size == 0) return std::nullopt;
  return Copy(axes, from, to, options, chosen);
}

bool copy_vetted(PyObject* const* args) {
  const auto copy = vetted_copy(args[0], args[1], {args[2] == Py_True, args[3] == Py_True});
  if (copy) run(*copy, as_array(args[0]), as_array(args[1]));
  return copy.has_value();
}

bool copy_scaled(PyObject* const* args) {
  const auto copy =
      vetted_copy(args[0], args[1], {args[2] == Py_True, args[3] == Py_True}, args[4], args[5]);
  if (!copy) return false;
  run(*copy, as_array(args[0]), as_array(args[1]), PyArray_BYTES(as_array(args[4])),
      PyArray_BYTES(as_array(args[5])));
  return true;
}

struct Part {
  Copy copy;
  char* dst;
  const char *src, *scale, *shift;

  void run() const { copy.run(dst, src, scale, shift); }
};

void share_out(const std::vector<Part>& parts, int threads) {
  std::atomic<size_t> next{0};
  std::atomic<bool> is_out_of_memory{false};
  const auto work = [&](int) {
    try {
      for (size_t i; (i = next++) < parts.size();) parts[i].run();
    } catch (const std::bad_alloc&) {
      is_out_of_memory = true;
    }
  };
  threads > 1 && parts.size() > 1 ? run_with_helpers(threads, work) : work(0);
  if (is_out_of_memory) throw std::bad_alloc();
}

// Bytes that a part writes, and that it reads and writes.
std::pair<Size, Size> measure(PyObject* part) {
  const Py_ssize_t count = PyTuple_Check(part) ? PyTuple_GET_SIZE(part) : 0;
  if ((count != 2 && count != 4) || !PyArray_Check(PyTuple_GET_ITEM(part, 0)) ||
      !PyArray_Check(PyTuple_GET_ITEM(part, 1))) {
    throw nb::type_error("expected tuples of two or four NumPy arrays");
  }
  PyArrayObject *const dst = as_array(PyTuple_GET_ITEM(part, 0)), *const src = as_array(
                                                                      PyTuple_GET_ITEM(part, 1));
  return {PyArray_NBYTES(dst), PyArray_NBYTES(dst) + PyArray_NBYTES(src)};
}

// Many vetted copies, each a tuple of dst, src, and perhaps scale and shift. No dst overlaps
// another array. Their sum decides on threads, prefetching and streaming, as the size of one copy
// would.
bool copy_together(PyObject* const* args) {
  if (!PyTuple_Check(args[0])) throw nb::type_error("expected a tuple");
  const nb::tuple given = nb::borrow<nb::tuple>(args[0]);
  Size written = 0, traffic = 0;
  for (nb::handle part : given) {
    const auto [its_written, its_traffic] = measure(part.ptr());
    written += its_written, traffic += its_traffic;
  }
  Settings whole = settings;
  Tuning& tuning = whole.tuning;
  const auto lower = [](Size& limit) { limit = std::min(limit, kLongCopy); };
  if (traffic > tuning.unfetched_copy) lower(tuning.unfetched_copy);
  if (written >= tuning.streamed_copy) lower(tuning.cached_copy), lower(tuning.streamed_copy);
  const Size shares = traffic / std::max<Size>(1, tuning.thread_share);
  const int threads = shares > 1 ? int(std::min<Size>(shares, usable_threads(whole))) : 1;
  Settings single = whole;
  single.threads = 1;

  // A thread takes whole parts, but for those that would keep the other threads waiting.
  std::vector<Part> small, large;
  small.reserve(given.size());
  for (nb::handle part : given) {
    PyObject* arrays[4] = {};
    std::copy_n(PySequence_Fast_ITEMS(part.ptr()), PyTuple_GET_SIZE(part.ptr()), arrays);
    const Size its_traffic = measure(part.ptr()).second;
    const bool is_large =
        its_traffic > traffic / (8 * threads) && its_traffic >= 2 * tuning.thread_share;
    const auto copy = vetted_copy(arrays[0], arrays[1], {args[1] == Py_True, args[2] == Py_True},
                                  arrays[2], arrays[3], is_large ? whole : single);
    const auto data = [&](int i) {
      return arrays[i] ? PyArray_BYTES(as_array(arrays[i])) : nullptr;
    };
    if (copy) (is_large ? large : small).push_back({*copy, data(0), data(1), data(2), data(3)});
  }
  run_without_gil_if_long(traffic, [&] {
    for (const Part& part : large) part.run();
    share_out(small, threads);
  });
  return true;
}

// Plain CPython functions: nanobind's dispatch would cost as much as a small copy, and would not
// let a daemon thread unwind.
template <bool (*kFunction)(PyObject* const*), Py_ssize_t kArguments>
void add_function(nb::module_& module, const char* name) {
  PyObject* (*const call)(PyObject*, PyObject* const*, Py_ssize_t) =
      [](PyObject*, PyObject* const* args, Py_ssize_t count) -> PyObject* {
    if (count != kArguments)
      return PyErr_Format(PyExc_TypeError, "expected %zd arguments", kArguments);
    try {
      return PyBool_FromLong(kFunction(args));
    } catch (const std::bad_alloc&) {
      return PyErr_NoMemory();
    } catch (const nb::builtin_exception& error) {
      const bool is_type_error = error.type() == nb::exception_type::type_error;
      return PyErr_Format(is_type_error ? PyExc_TypeError : PyExc_ValueError, "%s", error.what());
    }
  };
  static PyMethodDef method{name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)),
                            METH_FASTCALL, nullptr};
  module.attr(name) = nb::steal(PyCFunction_New(&method, nullptr));
}

}  // namespace

void bind_copy(nb::module_& module) {
  add_function<copy_if_plain, 5>(module, "copy_if_plain");
  add_function<copy_vetted, 4>(module, "copy");
  add_function<copy_scaled, 6>(module, "copy_scaled");
  add_function<copy_together, 3>(module, "copy_together");
  module.def("describe_copy", [](nb::handle dst, nb::handle src) {
    const auto copy = vetted_copy(dst.ptr(), src.ptr(), {});
    return copy ? copy->describe() : "empty";
  });
  module.def("register_scalar", [](size_t type_number, size_t scalar) {
    if (scalar >= kScalars) throw nb::value_error("no such scalar type");
    scalar_of_type_number.resize(std::max(scalar_of_type_number.size(), type_number + 1),
                                 Scalar::Bytes);
    scalar_of_type_number[type_number] = static_cast<Scalar>(scalar);
  });
  module.def("allow_casts", [](nb::handle casting, const std::vector<bool>& is_allowed) {
    const int rule = index_of_word<kCastings>(casting.ptr());
    if (rule < 0 || is_allowed.size() != kScalars * kScalars) throw nb::value_error("bad table");
    for (int i = 0; i < kScalars * kScalars; ++i) {
      is_cast_allowed[rule][i / kScalars][i % kScalars] = is_allowed[i];
    }
  });
}

}  // namespace restride::python
