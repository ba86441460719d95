// Quantising and dequantising NumPy arrays. Python has vetted them; the checks here only keep a
// mistake of its own from reaching memory.
#include "quantize/quantize.h"

#include "python/operand.h"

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

// Fills in the part's strides. extent_of(i) is how long its axis i must be.
template <class ExtentOf>
quantize::Part read_part(PyObject* object, Size BlockAxis::* stride, bool is_written,
                         BlockedArray& array, ExtentOf extent_of) {
  require(PyArray_Check(object));
  Operand part;
  read_ndarray(object, part);
  require(part.ndim == array.axes.size() && part.type.scalar < Scalar::Complex64);
  require(part.is_writable || !is_written);
  for (int i = 0; i < part.ndim; ++i) {
    require(part.shape[i] == extent_of(i));
    array.axes[i].*stride = part.strides[i];
  }
  return {part.data, part.type};
}

// Returns the bytes of the values.
Size read_values(PyObject* object, bool is_written, BlockedArray& array) {
  require(PyArray_Check(object));
  Operand values;
  read_ndarray(object, values);
  require(values.count() > 0);
  for (int i = 0; i < values.ndim; ++i) array.axes.push_back({values.shape[i], 1, 0, 0, 0, 0});
  array.values = read_part(object, &BlockAxis::values, is_written, array,
                           [&](int i) { return values.shape[i]; });
  return values.nbytes();
}

// Reads (values, codes, block, data, scales, global_scale), and returns the bytes of the values.
Size read_array(PyObject* const* args, bool is_encoded, BlockedArray& array) {
  const Size bytes = read_values(args[0], !is_encoded, array);
  SmallVector<BlockAxis>& axes = array.axes;
  array.codes = static_cast<quantize::Codes>(read_size(args[1], quantize::kCodes));
  require(PyTuple_Check(args[2]) && PyTuple_GET_SIZE(args[2]) == axes.size());
  for (int i = 0; i < axes.size(); ++i) {
    axes[i].block = read_size(PyTuple_GET_ITEM(args[2], i));
    require(0 < axes[i].block && axes[i].block <= axes[i].extent);
  }
  const quantize::Packing packing = quantize::packing_of(array.codes);
  require((axes.empty() ? 1 : axes.back().extent) % packing.values == 0);
  const quantize::Part data = read_part(args[3], &BlockAxis::data, is_encoded, array, [&](int i) {
    return i == axes.size() - 1 ? packing.bytes_of(axes[i].extent) : axes[i].extent;
  });
  require(data.type.size == 1 && quantize::holds_scales(array.codes) == (args[4] == Py_None));
  array.data = data.first;
  if (args[4] != Py_None) {
    array.scales = read_part(args[4], &BlockAxis::scales, is_encoded, array,
                             [&](int i) { return axes[i].blocks(); });
  }
  array.global_scale = read_float(args[5]);
  return bytes;
}

bool is_dense(PyObject* array) { return PyArray_ISCARRAY(reinterpret_cast<PyArrayObject*>(array)); }

PyObject* largest_magnitude(PyObject* const* args, Call& call) {
  BlockedArray array{};
  const Settings chosen = settings;
  float largest = 0;
  run_without_gil_if_long(read_values(args[0], false, array),
                          [&] { largest = quantize::largest_magnitude(array, chosen); });
  return call.keep(PyFloat_FromDouble(largest));
}

PyObject* encode_blocks(PyObject* const* args, Call& call) {
  BlockedArray array{};
  const Settings chosen = settings;
  const Size bytes = read_array(args, true, array);
  const auto rule = static_cast<quantize::Rule>(read_size(args[6], quantize::kRules));
  const quantize::Encoder* const encoder = quantize::find_encoder(array.codes, rule, chosen);
  require(encoder && is_dense(args[3]));
  require(args[4] == Py_None ||
          (is_dense(args[4]) && array.scales.type.size == encoder->scale_size));
  for (int i = 0; encoder->block && i < array.axes.size(); ++i) {
    const BlockAxis& axis = array.axes[i];
    require(axis.block == (i == array.axes.size() - 1 ? encoder->block : 1));
    require(axis.extent % axis.block == 0);
  }
  const float largest = args[7] == Py_None ? -1 : read_float(args[7]);
  int findings = 0;
  run_without_gil_if_long(bytes,
                          [&] { findings = quantize::quantize(array, *encoder, largest, chosen); });
  return call.keep(PyLong_FromLong(findings));
}

PyObject* decode_blocks(PyObject* const* args, Call&) {
  BlockedArray array{};
  const Settings chosen = settings;
  const Size bytes = read_array(args, false, array);
  if (args[6] != Py_None) {
    array.zeros = read_part(args[6], &BlockAxis::zeros, false, array,
                            [&](int i) { return array.axes[i].blocks(); });
  }
  run_without_gil_if_long(bytes, [&] { quantize::dequantize(array, chosen); });
  return nullptr;
}

}  // namespace

void bind_quantize(nb::module_& module) {
  add_function<largest_magnitude, 1>(module, "largest_magnitude");
  add_function<encode_blocks, 8>(module, "encode_blocks");
  add_function<decode_blocks, 7>(module, "decode_blocks");
}

}  // namespace restride::python
