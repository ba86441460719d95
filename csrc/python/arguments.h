// The arguments of the public functions, as plain values. Each reader returns false for whatever
// is not plainly valid, and sets no error: Python then says what is wrong, or knows what to do.
#pragma once

#include "memory/host_pool.h"
#include "python/result.h"

namespace restride::python {

enum class Casting { SameKind, Unsafe, Safe, Equiv, No };

bool read_casting(PyObject* word, Casting& casting);
bool read_options(PyObject* saturate, PyObject* rounding, CastOptions& options);
bool read_kind(PyObject* word, Kind& kind);

// Gives `array` the dtype that `spec` names, which must be one of the engine's.
bool read_dtype(PyObject* spec, Operand& array);

// A tuple, a list or an array that names each of `ndim` axes once.
bool read_permutation(PyObject* axes, int ndim, int* permutation);

// The axes of a result, slowest first. "K" follows `source`.
bool read_order(PyObject* order, const Operand& source, int* axes);
void order_like(const Operand& source, int* axes);

// Whether the engine makes `dst`'s elements of `src`'s, with neither an error nor a warning.
bool is_plain_cast(const Operand& dst, const Operand& src, Casting casting, CastOptions options);

// The two sides of a `copyto`, and the axes that pair them. The source may be a number.
bool read_pair(PyObject* target, PyObject* source, Casting casting, CastOptions options,
               Operand& dst, Operand& src, SmallVector<Axis>& axes, Call& call);

// Whether float32 is too narrow for one of them.
bool is_scaled_as_double(const Operand& dst, const Operand& src);

// Scale and shift, as the engine takes them.
class Scaling {
 public:
  Scaling() {}
  Scaling(const Scaling&) = delete;

  // Fills in their strides and their size, unless both are None. `written` is what the copy
  // overwrites, if that exists already.
  bool read(PyObject* scale, PyObject* shift, const Operand& dst, const Operand& src,
            const Span& written, SmallVector<Axis>& axes, CastOptions& options, Call& call);

  const char* scale() const { return tables_[0].values; }
  const char* shift() const { return tables_[1].values; }

 private:
  struct Table {
    const char* values = nullptr;
    host_pool::Block many;
    alignas(double) char few[256];

    bool read(PyObject* factor, double neutral, Scalar working, Size Axis::* stride,
              const Span& written, SmallVector<Axis>& axes, Call& call);
    template <class Number>
    bool set(Number number, Scalar working);
  };

  Table tables_[2];
};

}  // namespace restride::python
