// Whole calls of `convert` and `copyto` between host arrays. These take the calls that are plainly
// valid. They decline all others before they write, and Python then does the work or says why not.
#include "python/arguments.h"
#include "python/pytorch.h"
#include "python/turn.h"

namespace restride::python {
namespace {

// Above this, it pays to let Python find out whether two arrays really overlap.
constexpr Size kLargestTemporary = 256 << 10;

bool transpose(Operand& array, PyObject* axes) {
  int permutation[NPY_MAXDIMS];
  if (!read_permutation(axes, array.ndim, permutation)) return false;
  Size shape[NPY_MAXDIMS], strides[NPY_MAXDIMS];
  for (int i = 0; i < array.ndim; ++i) {
    shape[i] = array.shape[permutation[i]], strides[i] = array.strides[permutation[i]];
  }
  for (int i = 0; i < array.ndim; ++i) array.shape[i] = shape[i], array.strides[i] = strides[i];
  return true;
}

PyObject* convert_if_plain(PyObject* const* args, Call& call) {
  PyObject *x = args[0], *nothing = nullptr, *const dtype = args[1], *const permutation = args[2];
  const bool gives_tensor = is_tensor(x);
  if (gives_tensor && !take_turn(nothing, x, call)) return nullptr;
  Operand src, dst;
  CastOptions options;
  int order[NPY_MAXDIMS];
  if (!read_options(args[6], args[7], options) || !read_operand(x, src, call) ||
      (permutation != Py_None && !transpose(src, permutation)) ||
      !read_order(args[3], src, order)) {
    return nullptr;
  }
  const Kind kind = gives_tensor ? Kind::Tensor : src.is_torch ? Kind::Torch : Kind::NumPy;
  dst.dtype = src.dtype, dst.type = src.type, dst.ndim = src.ndim;
  for (int i = 0; i < src.ndim; ++i) dst.shape[i] = src.shape[i];
  if ((dtype != Py_None && !read_dtype(dtype, dst)) || !can_make(kind, dst.type, call) ||
      !is_plain_cast(dst, src, Casting::Unsafe, options) || !make_dense(dst, order)) {
    return nullptr;
  }
  SmallVector<Axis> axes;
  start_axes(dst, axes);
  broadcast(src, &Axis::src, axes);
  Scaling scaling;
  if (!scaling.read(args[4], args[5], dst, src, {}, axes, options, call)) {
    return nullptr;
  }
  PyObject* const result = new_result(kind, dst);
  if (!result) return nullptr;
  call.keep(result);
  if (dst.count())
    run(Copy(axes, src.type, dst.type, options, settings), dst.data, src.data, scaling.scale(),
        scaling.shift());
  return result;
}

// The result goes to a temporary array first, since the two sides may overlap.
bool copy_by_detour(const Operand& dst, const Operand& src, SmallVector<Axis>& axes,
                    CastOptions options, const Scaling& scaling) {
  if (dst.nbytes() > kLargestTemporary) return false;
  const host_pool::Block temporary(static_cast<char*>(host_pool::allocate(dst.nbytes())));
  if (!temporary) return false;
  axes.sort_by([](const Axis& axis) { return std::abs(axis.dst); });
  SmallVector<Axis> back;
  Size stride = dst.type.size;
  for (Axis& axis : axes) {
    back.push_back({axis.extent, stride, axis.dst, 0, 0});
    axis.dst = stride;
    stride *= axis.extent;
  }
  run(Copy(axes, src.type, dst.type, options, settings), temporary.get(), src.data, scaling.scale(),
      scaling.shift());
  run(Copy(back, dst.type, dst.type, {}, settings), dst.data, temporary.get());
  return true;
}

bool copy_if_plain(PyObject* const* args, Call& call) {
  Operand dst, src;
  Casting casting;
  CastOptions options;
  SmallVector<Axis> axes;
  if (!read_casting(args[2], casting) || !read_options(args[3], args[4], options) ||
      !read_pair(args[0], args[1], casting, options, dst, src, axes, call)) {
    return false;
  }
  const bool is_empty = dst.count() == 0;
  const Span written = is_empty ? Span{} : span_of(dst);
  Scaling scaling;
  if (!scaling.read(args[5], args[6], dst, src, written, axes, options, call)) return false;
  if (!is_empty) {
    const Copy copy(axes, src.type, dst.type, options, settings);
    if (!has_distinct_destination(copy.layout())) return false;
    if (!written.meets(span_of(src)) || is_in_place(copy.layout(), dst.data, src.data)) {
      run(copy, dst.data, src.data, scaling.scale(), scaling.shift());
    } else if (!copy_by_detour(dst, src, axes, options, scaling)) {
      return false;
    }
  }
  if (dst.is_torch) pytorch::note_writes(args, 1, call);
  return true;
}

// For a blocking call in which either side is a Tensor.
bool copy_tensor_if_plain(PyObject* const* args, Call& call) {
  if (!is_tensor(args[0]) && !is_tensor(args[1])) return false;
  PyObject* unwrapped[7];
  std::copy_n(args, std::size(unwrapped), unwrapped);
  return take_turn(unwrapped[0], unwrapped[1], call) && copy_if_plain(unwrapped, call);
}

}  // namespace

void bind_convert(nb::module_& module) {
  add_function<convert_if_plain, 8>(module, "convert_if_plain");
  add_function<copy_if_plain, 7>(module, "copy_if_plain");
  add_function<copy_tensor_if_plain, 7>(module, "copy_tensor_if_plain");
}

}  // namespace restride::python
