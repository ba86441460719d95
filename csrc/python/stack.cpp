// Whole calls of `stack` on host arrays of one dtype. It declines as convert.cpp does.
#include "python/stack.h"

#include <cmath>
#include <cstring>
#include <optional>

#include "python/batch.h"
#include "python/pytorch.h"

namespace restride::python {
namespace {

bool read_item(PyObject* item, Operand& operand, Call& call, bool holds) {
  return PyArray_Check(item) ? read_operand(item, operand, call)
                             : pytorch::read_data(item, operand, call, holds);
}

bool is_like(const Operand& item, const Operand& first) {
  return is_same(item.type, first.type) && item.ndim == first.ndim &&
         (item.type.scalar != Scalar::Bytes || is_plain_cast(first, item, Casting::Safe, {}));
}

// Lengthens the axes of `slot` until each item fits in it.
bool grow_to_fit(Operand& slot, PyObject* const* items, Size count, Call& call) {
  Operand item;
  for (Size i = 1; i < count; ++i) {
    if (!read_item(items[i], item, call, false) || !is_like(item, slot)) return false;
    for (int k = 0; k < slot.ndim; ++k) slot.shape[k] = std::max(slot.shape[k], item.shape[k]);
  }
  return true;
}

PyObject* stack_if_plain(PyObject* const* args, Call& call) {
  StackOptions options{args[1], args[2], args[3], args[4], args[8]};
  Kind kind;
  if ((!PyList_CheckExact(args[0]) && !PyTuple_CheckExact(args[0])) ||
      !read_options(args[5], args[6], options.cast) || !read_kind(args[7], kind)) {
    return nullptr;
  }
  PyObject* const items = call.keep(PySequence_Tuple(args[0]));  // another thread may change a list
  Stack stack;
  if (!stack.plan(PySequence_Fast_ITEMS(items), PyTuple_GET_SIZE(items), options, call) ||
      !can_make(kind, stack.result.type, call)) {
    return nullptr;
  }
  PyObject* const result = new_result(kind, stack.result);
  if (!result) return nullptr;
  call.keep(result);
  return stack.fill(call) ? result : nullptr;
}

}  // namespace

bool Stack::plan(PyObject* const* items, Size count, const StackOptions& options, Call& call) {
  const bool may_pad = options.pad != Py_None;
  Operand &slot = slot_, &dst = result;
  if (!count || (may_pad && !PyLong_CheckExact(options.pad) && !PyFloat_CheckExact(options.pad)) ||
      !read_item(items[0], slot, call, false) || slot.ndim == NPY_MAXDIMS ||
      (may_pad && !grow_to_fit(slot, items, count, call)) ||
      std::count(slot.shape, slot.shape + slot.ndim, 0)) {
    return false;
  }

  int stacked_axis[NPY_MAXDIMS];  // for each axis of the result
  dst.ndim = slot.ndim + 1;
  for (int i = 0; i < dst.ndim; ++i) stacked_axis[i] = i;
  if (options.axes != Py_None && !read_permutation(options.axes, dst.ndim, stacked_axis)) return {};
  for (int i = 0; i < dst.ndim; ++i) {
    dst.shape[i] = stacked_axis[i] ? slot.shape[stacked_axis[i] - 1] : count;
  }
  dst.dtype = slot.type.is_swapped ? dtype_of(slot.type.scalar) : slot.dtype;
  dst.type = element_type_of(dst.dtype);
  CastOptions& cast = cast_ = options.cast;
  if ((options.dtype != Py_None && !read_dtype(options.dtype, dst)) ||
      PyDataType_HASFIELDS(dst.dtype) || !is_plain_cast(dst, slot, Casting::Unsafe, cast) ||
      !make_dense(dst, nullptr) ||
      (dst.type.scalar == Scalar::Bytes && PyDataType_ISBYTESWAPPED(dst.dtype))) {
    return false;
  }
  SmallVector<Axis> whole;
  start_axes(dst, whole);
  if (!scaling_.read(options.scale, options.shift, dst, slot, {}, whole, cast, call)) return false;

  // From here on, the axes are in the order of the stack: the items' axis, and then their own.
  SmallVector<Axis>& axes = axes_ = whole;
  for (int i = 0; i < dst.ndim; ++i) axes[stacked_axis[i]] = whole[i];
  // If the slots are interleaved, each item would be a pass over the whole result. So they are
  // stacked side by side first.
  if (count > 1 && axes[0].dst < kLine && dst.nbytes() / count >= kLine) {
    interleaving_ = axes;
    for (Size i = dst.ndim - 1, stride = dst.type.size; i >= 0; --i) {
      interleaving_[i] = {axes[i].extent, stride, axes[i].dst, 0, 0};
      axes[i].dst = stride;
      stride *= axes[i].extent;
    }
  }
  items_ = items, across_ = axes[0];
  axes.pop_front();
  can_pad_ = may_pad && read_padding(options.pad);
  return true;
}

// As `_padding` in _api/stack.py: a float may be rounded, but no value may become another.
bool Stack::read_padding(PyObject* pad) {
  int overflows = 0;
  const double given = PyFloat_CheckExact(pad)
                           ? PyFloat_AS_DOUBLE(pad)
                           : double(PyLong_AsLongLongAndOverflow(pad, &overflows));
  const ElementType type = result.type, wide{Scalar::Float64, sizeof given, false};
  if (overflows || (PyLong_CheckExact(pad) && std::abs(given) >= 0x1p53) ||
      type.scalar >= Scalar::Complex64) {
    return false;
  }
  double held;
  Copy({}, wide, type, {}, settings).run(padding_, reinterpret_cast<const char*>(&given));
  Copy({}, type, wide, {}, settings).run(reinterpret_cast<char*>(&held), padding_);
  const bool is_rounded = type.scalar == Scalar::Float32 && std::isfinite(held);
  return held == given || is_rounded || (std::isnan(held) && std::isnan(given));
}

// Calls `add` as `Batch::add` is called.
template <class Add>
bool Stack::add_parts(char* slots, bool holds, Call& call, Add add) const {
  SmallVector<Axis> own = axes_;
  Operand item;
  for (Size i = 0; i < across_.extent; ++i, slots += across_.dst) {
    if (!read_item(items_[i], item, call, holds) || !is_like(item, slot_)) return false;
    bool is_short = false;
    for (int k = 0; k < item.ndim; ++k) {
      if (item.shape[k] > slot_.shape[k]) return false;
      is_short |= item.shape[k] < slot_.shape[k];
      own[k].extent = item.shape[k], own[k].src = item.shape[k] > 1 ? item.strides[k] : 0;
    }
    if (is_short && !can_pad_) return false;
    if (!is_short || item.count()) {
      add(own, item.type, result.type, cast_, slots, item.data,
          scaling_.scale() + i * across_.scale, scaling_.shift() + i * across_.shift);
    }
    if (!is_short) continue;
    // What the item leaves of its slot is a box for each axis on which it is short.
    SmallVector<Axis> box = axes_;
    for (Axis& axis : box) axis.scale = axis.shift = 0;
    for (int k = 0; k < item.ndim && (k == 0 || item.shape[k - 1]); ++k) {
      if ((box[k].extent -= item.shape[k])) {
        add(box, result.type, result.type, CastOptions{}, slots + item.shape[k] * box[k].dst,
            padding_, nullptr, nullptr);
      }
      box[k].extent = item.shape[k];
    }
  }
  return true;
}

bool Stack::fill(Call& call) {
  const Size bytes = result.nbytes();
  const host_pool::Block apart(
      static_cast<char*>(interleaving_.empty() ? nullptr : host_pool::allocate(bytes)));
  if (!interleaving_.empty() && !apart) return false;
  char* const slots = apart ? apart.get() : result.data;
  const Settings chosen = settings;
  // To hold a small tensor's memory for later costs as much as to copy it now.
  if (slot_.is_torch && slot_.nbytes() < kLongCopy && bytes < chosen.tuning.thread_share) {
    fault_in(slots, bytes, chosen);
    std::optional<Copy> copy;
    SmallVector<Axis> planned;
    const auto copy_now = [&](const SmallVector<Axis>& axes, ElementType from, ElementType to,
                              CastOptions cast, char* dst, const char* src, const char* scale,
                              const char* shift) {
      // Items that leave no padding differ in nothing but their strides.
      if (!copy || can_pad_ ||
          std::memcmp(planned.begin(), axes.begin(), axes.size() * sizeof(Axis))) {
        copy.emplace(planned = axes, from, to, cast, chosen);
      }
      copy->run(dst, src, scale, shift);
    };
    if (!add_parts(slots, false, call, copy_now)) return false;
  } else {
    Batch batch;
    batch.reserve(across_.extent);
    if (!add_parts(slots, true, call, [&](const auto&... part) { batch.add(part...); }))
      return false;
    batch.run(slots);
  }
  if (apart) run(Copy(interleaving_, result.type, result.type, {}, chosen), result.data, slots);
  return true;
}

void bind_stack(nb::module_& module) { add_function<stack_if_plain, 9>(module, "stack_if_plain"); }

}  // namespace restride::python
