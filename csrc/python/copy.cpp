// Copies between NumPy arrays that Python has vetted.
#include <nanobind/stl/string.h>

#include <atomic>
#include <optional>

#include "platform/thread_pool.h"
#include "python/operand.h"

namespace restride::python {
namespace {

bool is_empty(const SmallVector<Axis>& axes) {
  return std::any_of(axes.begin(), axes.end(), [](const Axis& axis) { return axis.extent == 0; });
}

void run(const Copy& copy, PyArrayObject* dst, PyArrayObject* src, const char* scale = nullptr,
         const char* shift = nullptr) {
  char *const to = PyArray_BYTES(dst), *const from = PyArray_BYTES(src);
  run_without_gil_if_long(copy.traffic(), [&] { copy.run(to, from, scale, shift); });
}

PyArrayObject* as_array(PyObject* object) { return reinterpret_cast<PyArrayObject*>(object); }

bool is_real(ElementType type) { return type.scalar < Scalar::Complex64; }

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

// The copy between two arrays that Python has vetted; nothing if they are empty.
std::optional<Copy> vetted_copy(PyObject* dst, PyObject* src, CastOptions options,
                                PyObject* scale = nullptr, PyObject* shift = nullptr,
                                const Settings& chosen = settings) {
  if (!PyArray_Check(dst) || !PyArray_Check(src)) throw nb::type_error("expected NumPy arrays");
  Operand target, source;
  read_ndarray(dst, target);
  read_ndarray(src, source);
  const ElementType from = source.type, to = target.type;
  const bool is_opaque = from.scalar == Scalar::Bytes || to.scalar == Scalar::Bytes;
  if (is_opaque &&
      (from.scalar != to.scalar || from.size != to.size || PyDataType_REFCHK(target.dtype))) {
    throw nb::type_error("the engine has no such cast");
  }
  SmallVector<Axis> axes;
  start_axes(target, axes);
  if (!broadcast(source, &Axis::src, axes)) throw nb::value_error("shapes differ");
  if (scale) options.factor_size = add_factors(scale, shift, from, to, axes);
  if (is_empty(axes) || to.size == 0) return std::nullopt;
  return Copy(axes, from, to, options, chosen);
}

bool copy_vetted(PyObject* const* args, Call&) {
  const auto copy = vetted_copy(args[0], args[1], {args[2] == Py_True, args[3] == Py_True});
  if (copy) run(*copy, as_array(args[0]), as_array(args[1]));
  return copy.has_value();
}

bool copy_scaled(PyObject* const* args, Call&) {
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
bool copy_together(PyObject* const* args, Call&) {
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

}  // namespace

void bind_copy(nb::module_& module) {
  add_function<copy_vetted, 4>(module, "copy");
  add_function<copy_scaled, 6>(module, "copy_scaled");
  add_function<copy_together, 3>(module, "copy_together");
  module.def("describe_copy", [](nb::handle dst, nb::handle src) {
    const auto copy = vetted_copy(dst.ptr(), src.ptr(), {});
    return copy ? copy->describe() : "empty";
  });
}

}  // namespace restride::python
