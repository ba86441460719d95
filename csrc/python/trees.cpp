// Whole calls of `to` and `copyto` on plain trees of host arrays that share no memory. They decline
// as those of convert.cpp do. They walk private copies of the branches, since reading a tensor or
// hashing a key can run code that changes the originals.
#include <cstring>
#include <unordered_set>

#include "python/arguments.h"
#include "python/batch.h"
#include "python/place.h"
#include "python/pytorch.h"

namespace restride::python {
namespace {

constexpr int kDeepest = 32;
constexpr Size kMostRevisited = 10'000;

// A storage costs more than copying a Tensor this small, so such results share one.
constexpr Size kSmallLeaf = 4 << 10, kLargestSharedStorage = 64 << 10;

bool is_mapping(PyObject* node) { return PyDict_CheckExact(node) || PyODict_CheckExact(node); }
bool is_sequence(PyObject* node) { return PyList_CheckExact(node) || PyTuple_CheckExact(node); }

// A leaf that passes through.
bool is_value(PyObject* node) {
  return node == Py_None || PyBool_Check(node) || PyLong_CheckExact(node) ||
         PyFloat_CheckExact(node) || PyUnicode_CheckExact(node) || PyBytes_CheckExact(node) ||
         PyArray_CheckAnyScalarExact(node);
}

// Ends the walk of a tree that holds itself, or the same branches over and over.
class Visits {
 public:
  bool may_enter(PyObject* branch, int depth) {
    if (depth && !seen_.insert(branch).second) revisited_ += 1 + PyObject_Length(branch);
    return depth < kDeepest && revisited_ <= kMostRevisited;
  }

 private:
  std::unordered_set<PyObject*> seen_;
  Size revisited_ = 0;
};

// Sorts them too.
bool are_apart(std::vector<Span>& spans) {
  const auto is_before = [](const Span& a, const Span& b) { return a.low < b.low; };
  if (!std::is_sorted(spans.begin(), spans.end(), is_before)) {
    std::sort(spans.begin(), spans.end(), is_before);
  }
  const auto meet = [](const Span& a, const Span& b) { return a.meets(b); };
  return std::adjacent_find(spans.begin(), spans.end(), meet) == spans.end();
}

class TreeConverter {
 public:
  TreeConverter(const Operand* floats, CastOptions options, Kind kind, Call& call)
      : floats_(floats), options_(options), kind_(kind), call_(call) {}

  PyObject* convert(PyObject* tree) {
    PyObject* const root = call_.keep(PyTuple_Pack(1, tree));
    const Size count = is_mapping(tree) || is_sequence(tree) ? PyObject_Length(tree) : 1;
    batch_.reserve(count), leaves_.reserve(count), spans_.reserve(count);  // enough, if it is flat
    if (!read({root, nullptr, 0}, tree, 0) || !are_apart(spans_)) return nullptr;
    spans_ = std::vector<Span>();
    for (size_t i = 0; i < leaves_.size(); ++i) {
      if (!make_result(i)) return nullptr;
    }
    batch_.run();
    return PyTuple_GET_ITEM(root, 0);
  }

 private:
  struct Leaf {
    Place place;
    PyArray_Descr* dtype;  // the result's
  };

  bool read(const Place& place, PyObject* node, int depth) {
    if (!is_mapping(node) && !is_sequence(node)) {
      return PyArray_CheckExact(node) || !is_value(node) ? read_leaf(place, node) : true;
    }
    if (!visits_.may_enter(node, depth)) return false;
    const size_t leaves_before = leaves_.size();
    PyObject* const branch = call_.keep(copy_of(node));
    if (is_mapping(branch)) {
      PyObject *key, *value;
      for (Py_ssize_t at = 0; PyDict_Next(branch, &at, &key, &value);) {
        if (!read({branch, key, 0}, value, depth + 1)) return false;
      }
    } else {
      for (Size i = 0; i < Py_SIZE(branch); ++i) {
        if (!read({branch, nullptr, i}, PySequence_Fast_GET_ITEM(branch, i), depth + 1))
          return false;
      }
    }
    if (PyTuple_CheckExact(node) && leaves_.size() == leaves_before &&
        !std::memcmp(PySequence_Fast_ITEMS(node), PySequence_Fast_ITEMS(branch),
                     Py_SIZE(node) * sizeof node)) {
      return true;  // nothing in it changes
    }
    call_.keep(Py_NewRef(node));  // `visits_` knows it by its address
    place.put(Py_NewRef(branch));
    return true;
  }

  PyObject* copy_of(PyObject* node) {
    if (PyDict_CheckExact(node)) return PyDict_Copy(node);
    if (PyList_CheckExact(node)) return PyList_GetSlice(node, 0, PY_SSIZE_T_MAX);
    if (PyTuple_CheckExact(node)) return PyList_AsTuple(call_.keep(PySequence_List(node)));
    // With its attributes, such as a state dict's `_metadata`.
    PyObject* const copy = call_.keep(PyObject_CallOneArg(interop::as_object(&PyODict_Type), node));
    PyObject* const attributes = call_.keep(PyObject_GenericGetDict(copy, nullptr));
    if (PyDict_Update(attributes, call_.keep(PyObject_GenericGetDict(node, nullptr))) < 0)
      return {};
    return Py_NewRef(copy);
  }

  bool read_leaf(const Place& place, PyObject* leaf) {
    Operand src, dst;
    if (!read_operand(leaf, src, call_)) return false;
    const Scalar scalar = src.type.scalar;
    const bool is_float = scalar >= Scalar::Float32 && scalar <= Scalar::E5m2fnuz;
    const bool is_cast = is_float && floats_;
    const CastOptions options = is_float ? options_ : CastOptions{};
    const bool is_complex = scalar == Scalar::Complex64 || scalar == Scalar::Complex128;
    // It may be a float of some other sort.
    if ((floats_ || options_.saturate) && scalar > Scalar::E5m2fnuz && !is_complex) return false;
    // It may be a counter, such as an optimiser's step, which is worth a warning.
    if (is_cast && src.ndim == 0 && floats_->type.size < 4) return false;
    dst.dtype = (is_cast ? *floats_ : src).dtype, dst.type = (is_cast ? *floats_ : src).type;
    dst.ndim = src.ndim;
    for (int i = 0; i < src.ndim; ++i) dst.shape[i] = src.shape[i];
    int order[NPY_MAXDIMS];
    order_like(src, order);
    if (!is_plain_cast(dst, src, Casting::Unsafe, options) || !make_dense(dst, order) ||
        !can_make(kind_, dst.type, call_)) {
      return false;
    }
    SmallVector<Axis> axes;
    start_axes(dst, axes);
    broadcast(src, &Axis::src, axes);
    batch_.add(axes, src.type, dst.type, options, nullptr, src.data);
    const auto identity = reinterpret_cast<std::uintptr_t>(leaf);  // an empty one may be tied too
    spans_.push_back(src.count() ? span_of(src) : Span{identity, identity + 1});
    leaves_.push_back({place, dst.dtype});
    call_.keep(Py_NewRef(leaf));  // its result takes its place before it is read
    return true;
  }

  bool make_result(size_t index) {
    Operand dst;
    batch_.describe_dst(index, dst);
    dst.dtype = leaves_[index].dtype;
    PyObject* result;
    if (const Size bytes = shared_bytes(index)) {
      if (used_ == capacity_ && !open_shared_storage(index)) return false;
      result = new_tensor_in(storage_, used_, dst);
      used_ += bytes;
    } else if (!(result = new_result(kind_, dst))) {
      return false;
    }
    batch_.set_dst(index, dst.data);
    leaves_[index].place.put(result);
    return true;
  }

  // Zero for a result that has memory of its own.
  Size shared_bytes(size_t index) const {
    const Size bytes = batch_.dst_bytes(index);
    return kind_ == Kind::Tensor && bytes < kSmallLeaf && leaves_.size() > 1
               ? round_up(bytes, kLine)
               : 0;
  }

  bool open_shared_storage(size_t first) {
    used_ = capacity_ = 0;
    for (size_t i = first; i < leaves_.size(); ++i) {
      if (capacity_ + shared_bytes(i) > kLargestSharedStorage) break;
      capacity_ += shared_bytes(i);
    }
    storage_ = new_private_storage(capacity_);
    return storage_ && call_.keep(interop::as_object(storage_));
  }

  const Operand* const floats_;  // what floats become, if they are cast
  const CastOptions options_;
  const Kind kind_;
  Call& call_;
  Visits visits_;
  Batch batch_;
  std::vector<Leaf> leaves_;
  std::vector<Span> spans_;
  interop::Storage* storage_ = nullptr;
  Size used_ = 0, capacity_ = 0;
};

class TreeCopier {
 public:
  TreeCopier(Casting casting, CastOptions options, PyObject* scale, PyObject* shift, Call& call)
      : casting_(casting), options_(options), scale_(scale), shift_(shift), call_(call) {}

  bool copy(PyObject* dst, PyObject* src) {
    if (!read(dst, src, 0) || !batch_.size() || !are_apart(written_)) return false;
    for (const Span& source : read_) {
      const auto is_before = [&](const Span& span) { return span.high <= source.low; };
      const auto next = std::partition_point(written_.begin(), written_.end(), is_before);
      if (next != written_.end() && next->meets(source)) return false;
    }
    batch_.run();
    if (!tensors_.empty()) pytorch::note_writes(tensors_.data(), tensors_.size(), call_);
    return true;
  }

 private:
  bool read(PyObject* dst, PyObject* src, int depth) {
    if (is_mapping(dst)) {
      if (!is_mapping(src) || !visits_.may_enter(dst, depth)) return false;
      dst = call_.keep(PyDict_Copy(dst)), src = call_.steady(src);
      if (PyDict_GET_SIZE(dst) != PyDict_GET_SIZE(src)) return false;
      PyObject *key, *value;
      for (Py_ssize_t at = 0; PyDict_Next(dst, &at, &key, &value);) {
        PyObject* const other = PyDict_GetItemWithError(src, key);
        if (!other) return PyErr_Occurred() ? throw Raised() : false;
        if (!read(value, call_.keep(Py_NewRef(other)), depth + 1)) return false;
      }
      return true;
    }
    if (is_sequence(dst)) {
      if (!is_sequence(src) || !visits_.may_enter(dst, depth)) return false;
      dst = call_.keep(PySequence_Tuple(dst)), src = call_.keep(PySequence_Tuple(src));
      if (Py_SIZE(dst) != Py_SIZE(src)) return false;
      for (Size i = 0; i < Py_SIZE(dst); ++i) {
        if (!read(PyTuple_GET_ITEM(dst, i), PyTuple_GET_ITEM(src, i), depth + 1)) return false;
      }
      return true;
    }
    return PyArray_CheckExact(dst) || !is_value(dst) ? read_leaves(dst, src) : is_value(src);
  }

  bool read_leaves(PyObject* target, PyObject* source) {
    Operand dst, src;
    SmallVector<Axis> axes;
    CastOptions options = options_;
    if (!read_pair(target, source, casting_, options, dst, src, axes, call_)) return false;
    Scaling& scaling = scalings_[is_scaled_as_double(dst, src)];
    if (!scaling.read(scale_, shift_, dst, src, {}, axes, options, call_)) return false;
    if (dst.is_torch) tensors_.push_back(target);
    const bool is_new_layout = batch_.add(axes, src.type, dst.type, options, dst.data, src.data,
                                          scaling.scale(), scaling.shift());
    if (dst.count() == 0) return true;
    if (is_new_layout || dst.data == src.data) {
      const Layout layout = simplify(axes, src.type.size, dst.type.size, true, false);
      if (!has_distinct_destination(layout)) return false;
      if (is_in_place(layout, dst.data, src.data)) return written_.push_back(span_of(dst)), true;
    }
    written_.push_back(span_of(dst));
    read_.push_back(span_of(src));
    return true;
  }

  const Casting casting_;
  const CastOptions options_;
  PyObject *const scale_, *const shift_;
  Call& call_;
  Scaling scalings_[2];  // of numbers, so one serves all the leaves that have its working type
  Visits visits_;
  Batch batch_;
  std::vector<Span> written_, read_;
  std::vector<PyObject*> tensors_;
};

PyObject* to_if_plain(PyObject* const* args, Call& call) {
  Operand floats;
  Kind kind;
  const bool casts = args[1] != Py_None;
  if ((casts && !read_dtype(args[1], floats)) || !PyBool_Check(args[2]) ||
      !read_kind(args[3], kind) || !is_sequence(args[4]) || Py_SIZE(args[4])) {
    return nullptr;
  }
  return TreeConverter(casts ? &floats : nullptr, {args[2] == Py_True, false}, kind, call)
      .convert(args[0]);
}

bool copy_tree_if_plain(PyObject* const* args, Call& call) {
  const auto is_number = [](PyObject* factor) {
    return factor == Py_None || PyArray_IsAnyScalar(factor);
  };
  Casting casting;
  CastOptions options;
  return (is_mapping(args[0]) || is_sequence(args[0])) && read_casting(args[2], casting) &&
         read_options(args[3], args[4], options) && is_number(args[5]) && is_number(args[6]) &&
         TreeCopier(casting, options, args[5], args[6], call).copy(args[0], args[1]);
}

}  // namespace

void bind_trees(nb::module_& module) {
  add_function<to_if_plain, 5>(module, "to_if_plain");
  add_function<copy_tree_if_plain, 7>(module, "copy_tree_if_plain");
}

}  // namespace restride::python
