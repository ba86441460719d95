// Counts the zeros and the largest magnitudes among floats in one pass. NumPy would take seven.
#include <algorithm>
#include <cstring>
#include <type_traits>

#include "python/operand.h"

namespace restride::python {
namespace {

struct Census {
  Size zeros = 0, large = 0;
};

// Bits is signed, since SSE2 compares only those. A magnitude lacks the sign, so it is in order.
template <class Bits>
Census take_census(const char* data, Size count, Bits mask, Bits limit) {
  constexpr Size kRun = sizeof(Bits) == 1 ? 128 : 4096;  // counters as narrow as the bits hold it
  Census census;
  for (Size start = 0; start < count; start += kRun) {
    const Size end = std::min(start + kRun, count);
    std::make_unsigned_t<Bits> zeros = 0, large = 0;
    for (Size i = start; i < end; ++i) {
      Bits bits;
      std::memcpy(&bits, data + i * sizeof bits, sizeof bits);
      bits &= mask;
      zeros += bits == 0;
      large += bits >= limit;
    }
    census.zeros += zeros, census.large += large;
  }
  return census;
}

// (values, mask, limit)
PyObject* count_extremes(PyObject* const* args, Call& call) {
  if (!PyArray_Check(args[0]) || !PyArray_ISONESEGMENT((PyArrayObject*)args[0]))
    throw nb::value_error("count_extremes takes a dense array");
  Operand values;
  read_ndarray(args[0], values);
  const long long mask = PyLong_AsLongLong(args[1]), limit = PyLong_AsLongLong(args[2]);
  if (PyErr_Occurred()) throw Raised();
  Census census;
  const auto take = [&](auto bits) {
    using Bits = decltype(bits);
    if (values.type.size == sizeof bits)
      census = take_census(values.data, values.count(), Bits(mask), Bits(limit));
  };
  run_without_gil_if_long(values.nbytes(), [&] {
    take(std::int8_t()), take(std::int16_t()), take(std::int32_t()), take(std::int64_t());
  });
  return call.keep(Py_BuildValue("nn", Py_ssize_t(census.zeros), Py_ssize_t(census.large)));
}

}  // namespace

void bind_census(nb::module_& module) { add_function<count_extremes, 3>(module, "count_extremes"); }

}  // namespace restride::python
