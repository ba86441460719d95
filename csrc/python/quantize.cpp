// Quantising and dequantising host arrays. `Quantized` has vetted their parts, so the checks here
// only keep a later change, or a mistake, from reaching memory.
#include "quantize/quantize.h"

#include <cstring>

#include "python/arguments.h"
#include "quantize/tiling.h"

namespace restride::python {
namespace {

using quantize::BlockAxis;
using quantize::BlockedArray;

void require(bool condition) {
  if (!condition) throw nb::value_error("the parts of a quantised array disagree");
}

Size read_size(PyObject* object, Size end = PY_SSIZE_T_MAX) {
  const Size value = PyLong_AsSsize_t(object);
  if (value == -1 && PyErr_Occurred()) throw Raised();
  require(0 <= value && value < end);
  return value;
}

float read_float(PyObject* object) {
  const double value = PyFloat_AsDouble(object);
  if (value == -1 && PyErr_Occurred()) throw Raised();
  return static_cast<float>(value);
}

bool is_float(ElementType type) {
  return type.scalar >= Scalar::Float32 && type.scalar <= Scalar::E8m0fnu;
}

Operand vetted(PyObject* object, bool is_written) {
  require(PyArray_Check(object));
  Operand array;
  read_ndarray(object, array);
  require(array.is_writable || !is_written);
  return array;
}

// Starts the axes, with one block for each value.
BlockedArray blocked(const Operand& values) {
  require(values.count() > 0 && is_float(values.type));
  BlockedArray array;
  array.values = {values.data, values.type};
  for (int i = 0; i < values.ndim; ++i)
    array.axes.push_back({values.shape[i], 1, values.strides[i], 0, 0, 0});
  return array;
}

// Returns whether the scales are a part of their own.
bool read_scheme(PyObject* codes, PyObject* block, BlockedArray& array) {
  SmallVector<BlockAxis>& axes = array.axes;
  array.codes = static_cast<quantize::Codes>(read_size(codes, quantize::kCodes));
  require((axes.empty() ? 1 : axes.back().extent) % packing_of(array.codes).values == 0);
  require(PyTuple_Check(block) && PyTuple_GET_SIZE(block) == axes.size());
  for (int i = 0; i < axes.size(); ++i) {
    axes[i].block = read_size(PyTuple_GET_ITEM(block, i));
    require(0 < axes[i].block && axes[i].block <= axes[i].extent);
  }
  return !holds_scales(array.codes);
}

bool add_data(const Operand& data, BlockedArray& array) {
  if (data.ndim != array.axes.size() || data.type.size != 1) return false;
  for (int i = 0; i < data.ndim; ++i) {
    const Size extent = array.axes[i].extent;
    if (data.shape[i] != (i + 1 < data.ndim ? extent : packing_of(array.codes).bytes_of(extent)))
      return false;
    array.axes[i].data = data.strides[i];
  }
  array.data = data.data;
  return true;
}

// For scales or zeros. Axes of length 1 are left out of the comparison.
bool add_factors(const Operand& factors, quantize::Part& part, Size BlockAxis::* stride,
                 BlockedArray& array) {
  int next = 0;
  const auto skip_ones = [&] {
    while (next < factors.ndim && factors.shape[next] == 1) ++next;
  };
  for (BlockAxis& axis : array.axes) {
    if (axis.block == axis.extent) continue;
    skip_ones();
    if (next == factors.ndim || factors.shape[next] != axis.blocks()) return false;
    axis.*stride = factors.strides[next++];
  }
  skip_ones();
  part = {factors.data, factors.type};
  return next == factors.ndim && is_real(factors.type);
}

void run_dequantize(const BlockedArray& array, Size bytes) {
  const Settings chosen = settings;
  run_without_gil_if_long(bytes, [&] { quantize::dequantize(array, chosen); });
}

PyObject* largest_magnitude(PyObject* const* args, Call& call) {
  const Operand values = vetted(args[0], false);
  const BlockedArray array = blocked(values);
  const Settings chosen = settings;
  float largest = 0;
  run_without_gil_if_long(values.nbytes(),
                          [&] { largest = quantize::largest_magnitude(array, chosen); });
  return call.keep(PyFloat_FromDouble(largest));
}

// (values, mask, limit)
PyObject* count_extremes(PyObject* const* args, Call& call) {
  const Operand values = vetted(args[0], false);
  require(is_float(values.type) && PyArray_ISONESEGMENT((PyArrayObject*)args[0]));
  const long long mask = PyLong_AsLongLong(args[1]), limit = PyLong_AsLongLong(args[2]);
  if (PyErr_Occurred()) throw Raised();
  const Settings chosen = settings;
  const auto take = quantize::kernels_for(chosen).take_census[__builtin_ctz(values.type.size)];
  quantize::Census found;
  run_without_gil_if_long(values.nbytes(),
                          [&] { found = take(values.data, values.count(), mask, limit); });
  return call.keep(Py_BuildValue("nn", Py_ssize_t(found.zeros), Py_ssize_t(found.large)));
}

// (values, codes, block, data, scales, global_scale, rule, largest)
PyObject* encode_blocks(PyObject* const* args, Call& call) {
  const Operand values = vetted(args[0], false);
  BlockedArray array = blocked(values);
  const bool has_scales = read_scheme(args[1], args[2], array);
  const Settings chosen = settings;
  const auto rule = static_cast<quantize::Rule>(read_size(args[6], quantize::kRules));
  const quantize::Encoder* const encoder = quantize::find_encoder(array.codes, rule, chosen);
  const auto is_dense = [&](int i) { return PyArray_ISCARRAY((PyArrayObject*)args[i]); };
  require(encoder && add_data(vetted(args[3], true), array) && is_dense(3));
  if (has_scales) {
    require(add_factors(vetted(args[4], true), array.scales, &BlockAxis::scales, array));
    require(is_dense(4) && array.scales.type.size == encoder->scale_size);
  }
  for (int i = 0; encoder->block && i < values.ndim; ++i) {
    const BlockAxis& axis = array.axes[i];
    require(axis.block == (i + 1 < values.ndim ? 1 : encoder->block) &&
            !(axis.extent % axis.block));
  }
  array.global_scale = read_float(args[5]);
  const float largest = args[7] == Py_None ? -1 : read_float(args[7]);
  int findings = 0;
  run_without_gil_if_long(values.nbytes(),
                          [&] { findings = quantize::quantize(array, *encoder, largest, chosen); });
  return call.keep(PyLong_FromLong(findings));
}

// (values, codes, block, data, scales, global_scale, zeros)
PyObject* decode_blocks(PyObject* const* args, Call&) {
  const Operand values = vetted(args[0], true);
  BlockedArray array = blocked(values);
  if (read_scheme(args[1], args[2], array))
    require(add_factors(vetted(args[4], false), array.scales, &BlockAxis::scales, array));
  require(add_data(vetted(args[3], false), array));
  array.global_scale = read_float(args[5]);
  if (args[6] != Py_None)
    require(add_factors(vetted(args[6], false), array.zeros, &BlockAxis::zeros, array));
  run_dequantize(array, values.nbytes());
  return nullptr;
}

// A whole call of `dequantize` without `out`, if it is plainly valid:
// (shape, codes, block, dtype, axes, data, scales, zeros, global_scale)
PyObject* dequantize_if_plain(PyObject* const* args, Call& call) {
  PyObject *const shape = args[0], *const axes = args[4], *const number = args[8];
  Operand values, data, part;
  int order[NPY_MAXDIMS];
  if (!read_operand(args[5], data, call) || !read_dtype(args[3], values) ||
      !is_float(values.type) || !data.count() || !data.ndim || data.strides[data.ndim - 1] != 1 ||
      !PyTuple_Check(shape) || PyTuple_GET_SIZE(shape) != data.ndim ||
      (axes != Py_None && !read_permutation(axes, data.ndim, order))) {
    return nullptr;
  }
  const Kind kind = data.is_torch ? Kind::Torch : Kind::NumPy;
  values.data = nullptr, values.ndim = data.ndim;
  for (int i = 0; i < data.ndim; ++i) values.shape[i] = read_size(PyTuple_GET_ITEM(shape, i));
  if (!can_make(kind, values.type, call) ||
      !make_dense(values, axes == Py_None ? nullptr : order) || !values.count()) {
    return nullptr;
  }

  BlockedArray array = blocked(values);
  const auto add = [&](PyObject* factors, quantize::Part& to, Size BlockAxis::* stride) {
    return read_operand(factors, part, call) && add_factors(part, to, stride, array);
  };
  if (read_scheme(args[1], args[2], array) &&
      !(add(args[6], array.scales, &BlockAxis::scales) && is_float(part.type))) {
    return nullptr;
  }
  if (!add_data(data, array) ||
      (args[7] != Py_None && !add(args[7], array.zeros, &BlockAxis::zeros)))
    return nullptr;
  if (number != Py_None) {
    if (!read_operand(number, part, call) || part.count() != 1 ||
        !is_same(part.type, {Scalar::Float32, sizeof(float), false})) {
      return nullptr;
    }
    std::memcpy(&array.global_scale, part.data, sizeof(float));
  }

  for (int i = 0; axes != Py_None && i < values.ndim; ++i) {
    const BlockAxis& axis = array.axes[order[i]];
    values.shape[i] = axis.extent, values.strides[i] = axis.values;
  }
  PyObject* const result = new_result(kind, values);
  if (!result) return nullptr;
  call.keep(result);
  array.values.first = values.data;
  run_dequantize(array, values.nbytes());
  return result;
}

}  // namespace

void bind_quantize(nb::module_& module) {
  add_function<largest_magnitude, 1>(module, "largest_magnitude");
  add_function<count_extremes, 3>(module, "count_extremes");
  add_function<encode_blocks, 8>(module, "encode_blocks");
  add_function<decode_blocks, 7>(module, "decode_blocks");
  add_function<dequantize_if_plain, 9>(module, "dequantize_if_plain");
}

}  // namespace restride::python
