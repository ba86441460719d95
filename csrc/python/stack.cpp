// Whole calls of `stack` on host arrays of one shape and dtype. It declines as convert.cpp does.
#include "python/arguments.h"
#include "python/batch.h"

namespace restride::python {
namespace {

bool is_like(const Operand& item, const Operand& first) {
  return is_same(item.type, first.type) && item.ndim == first.ndim &&
         std::equal(item.shape, item.shape + item.ndim, first.shape) &&
         (item.type.scalar != Scalar::Bytes || is_plain_cast(first, item, Casting::Safe, {}));
}

PyObject* stack_if_plain(PyObject* const* args, Call& call) {
  PyObject *const arrays = args[0], *const dtype = args[1], *const permutation = args[2];
  CastOptions options;
  Kind kind;
  if ((!PyList_CheckExact(arrays) && !PyTuple_CheckExact(arrays)) || Py_SIZE(arrays) == 0 ||
      !read_options(args[5], args[6], options) || !read_kind(args[7], kind)) {
    return nullptr;
  }
  PyObject* const items = call.keep(PySequence_Tuple(arrays));  // another thread may change a list
  const Size count = PyTuple_GET_SIZE(items);
  Operand first, dst;
  if (!count || !read_operand(PyTuple_GET_ITEM(items, 0), first, call) ||
      first.ndim == NPY_MAXDIMS || first.count() == 0) {
    return nullptr;
  }

  int stacked_axis[NPY_MAXDIMS];  // for each axis of the result
  dst.ndim = first.ndim + 1;
  for (int i = 0; i < dst.ndim; ++i) stacked_axis[i] = i;
  if (permutation != Py_None && !read_permutation(permutation, dst.ndim, stacked_axis)) return {};
  for (int i = 0; i < dst.ndim; ++i) {
    dst.shape[i] = stacked_axis[i] ? first.shape[stacked_axis[i] - 1] : count;
  }
  dst.dtype = first.type.is_swapped ? dtype_of(first.type.scalar) : first.dtype;
  dst.type = element_type_of(dst.dtype);
  if ((dtype != Py_None && !read_dtype(dtype, dst)) || PyDataType_HASFIELDS(dst.dtype) ||
      !is_plain_cast(dst, first, Casting::Unsafe, options) || !make_dense(dst, nullptr) ||
      (dst.type.scalar == Scalar::Bytes && PyDataType_ISBYTESWAPPED(dst.dtype)) ||
      !can_make(kind, dst.type, call)) {
    return nullptr;
  }
  SmallVector<Axis> whole;
  start_axes(dst, whole);
  Scaling scaling;
  if (!scaling.read(args[3], args[4], dst, first, {}, whole, options, call)) return nullptr;

  // From here on, the axes are in the order of the stack: the items' axis, and then their own.
  SmallVector<Axis> axes = whole;
  Size slot_stride = 0;
  for (int i = 0; i < dst.ndim; ++i) {
    axes[stacked_axis[i]] = whole[i];
    if (stacked_axis[i] == 0) slot_stride = dst.strides[i];
  }
  // If the slots are interleaved, each item would be a pass over the whole result. So they are
  // stacked side by side first.
  const bool is_interleaved = count > 1 && slot_stride < kLine && dst.nbytes() / count >= kLine;
  whole = axes;
  for (Size i = dst.ndim - 1, stride = dst.type.size; is_interleaved && i >= 0; --i) {
    whole[i] = {axes[i].extent, stride, axes[i].dst, 0, 0};
    axes[i].dst = stride;
    stride *= axes[i].extent;
  }
  const Axis across = axes[0];
  axes.pop_front();

  Batch batch;
  batch.reserve(count);
  Operand other;
  for (Size i = 0; i < count; ++i) {
    if (i && !(read_operand(PyTuple_GET_ITEM(items, i), other, call) && is_like(other, first))) {
      return nullptr;
    }
    const Operand& item = i ? other : first;
    broadcast(item, &Axis::src, axes);
    batch.add(axes, item.type, dst.type, options, nullptr, item.data,
              scaling.scale() + i * across.scale, scaling.shift() + i * across.shift);
  }

  const host_pool::Block apart(
      static_cast<char*>(is_interleaved ? host_pool::allocate(dst.nbytes()) : nullptr));
  PyObject* const result = is_interleaved && !apart ? nullptr : new_result(kind, dst);
  if (!result) return nullptr;
  call.keep(result);
  char* const slots = apart ? apart.get() : dst.data;
  for (Size i = 0; i < count; ++i) batch.set_dst(i, slots + i * across.dst);
  batch.run(slots);
  if (apart) run(Copy(whole, dst.type, dst.type, {}, settings), dst.data, slots);
  return result;
}

}  // namespace

void bind_stack(nb::module_& module) { add_function<stack_if_plain, 8>(module, "stack_if_plain"); }

}  // namespace restride::python
