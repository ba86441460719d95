// Whole calls of `stack` on samples that are plain trees, with no option but `pad`. It declines as
// convert.cpp does. It walks private copies of the branches, for the reason given in trees.cpp.
#include <memory>

#include "python/place.h"
#include "python/stack.h"

namespace restride::python {
namespace {

constexpr int kDeepest = 32;
constexpr int kMostNodes = 10'000;  // a sample may hold the same branches over and over

bool is_number(PyObject* node) {
  return PyLong_CheckExact(node) || PyFloat_CheckExact(node) || PyBool_Check(node) ||
         PyArray_IsScalar(node, Number) || PyArray_IsScalar(node, Bool);
}

class Collator {
 public:
  Collator(Kind kind, PyObject* pad, Call& call) : kind_(kind), call_(call) { options_.pad = pad; }

  // `allocate` is None, or takes each result's shape and dtype, and returns two lists: NumPy arrays
  // to fill, and the results that share their memory.
  PyObject* collate(PyObject* samples, PyObject* allocate) {
    PyObject* const root = call_.keep(PyTuple_New(1));
    if (!read({root, nullptr, 0}, samples, 0) ||
        !(allocate == Py_None ? make_results() : ask_for_results(allocate))) {
      return nullptr;
    }
    for (const auto& column : columns_) {
      if (!column->stack.fill(call_)) return nullptr;
    }
    return PyTuple_GET_ITEM(root, 0);
  }

 private:
  struct Column {
    explicit Column(const Place& at) : place(at) {}

    Place place;
    Stack stack;
  };

  // `nodes` is a tuple of what each sample has in that place.
  bool read(const Place& place, PyObject* nodes, int depth) {
    PyObject **const items = PySequence_Fast_ITEMS(nodes), *const first = items[0];
    const Size count = PyTuple_GET_SIZE(nodes);
    if (depth == kDeepest || ++nodes_ > kMostNodes) return false;
    const bool is_sequence = PyTuple_CheckExact(first) || PyList_CheckExact(first);
    const bool is_text = PyUnicode_CheckExact(first);
    if (!is_sequence && !is_text && !PyDict_CheckExact(first) && first != Py_None &&
        !is_number(first)) {
      return add_column(place, items, count);
    }
    const auto is_alike = [&](PyObject* item) { return Py_IS_TYPE(item, Py_TYPE(first)); };
    if (!std::all_of(items, items + count, is_alike)) return false;
    if (is_sequence) return read_sequences(place, items, count, depth);
    if (PyDict_CheckExact(first)) return read_dicts(place, items, count, depth);
    if (is_number(first)) return read_numbers(place, nodes);
    place.put(is_text ? checked(PySequence_List(nodes)) : Py_NewRef(Py_None));
    return true;
  }

  bool read_dicts(const Place& place, PyObject* const* dicts, Size count, int depth) {
    PyObject* const branch = call_.keep(PyDict_Copy(dicts[0]));
    PyObject* const keys = call_.keep(PyDict_Keys(branch));
    for (Size i = 0; i < count; ++i) {
      if (PyDict_Size(dicts[i]) != PyList_GET_SIZE(keys)) return false;
    }
    for (Size k = 0; k < PyList_GET_SIZE(keys); ++k) {
      PyObject *const key = PyList_GET_ITEM(keys, k), *const parts = call_.keep(PyTuple_New(count));
      for (Size i = 0; i < count; ++i) {
        PyObject* const part = PyObject_GetItem(dicts[i], key);
        if (!part && !PyErr_ExceptionMatches(PyExc_KeyError)) throw Raised();
        if (!part) return PyErr_Clear(), false;
        PyTuple_SET_ITEM(parts, i, part);
      }
      if (!read({branch, key, 0}, parts, depth + 1)) return false;
    }
    place.put(Py_NewRef(branch));
    return true;
  }

  bool read_sequences(const Place& place, PyObject* const* sequences, Size count, int depth) {
    const bool is_list = PyList_CheckExact(sequences[0]);
    PyObject* const first = call_.keep(PySequence_Tuple(sequences[0]));
    const Size length = PyTuple_GET_SIZE(first);
    // A list of numbers, or of such lists, is an array.
    if (is_list && (!length || PyList_CheckExact(PyTuple_GET_ITEM(first, 0)) ||
                    PyArray_IsAnyScalar(PyTuple_GET_ITEM(first, 0)))) {
      return false;
    }
    std::vector<PyObject*> rows(count, first);
    for (Size i = 1; i < count; ++i) {
      rows[i] = is_list ? call_.keep(PySequence_Tuple(sequences[i])) : sequences[i];
      if (PyTuple_GET_SIZE(rows[i]) != length) return false;
    }
    PyObject* const branch = call_.keep(is_list ? PyList_New(length) : PyTuple_New(length));
    for (Size k = 0; k < length; ++k) {
      PyObject* const parts = call_.keep(PyTuple_New(count));
      for (Size i = 0; i < count; ++i) {
        PyTuple_SET_ITEM(parts, i, Py_NewRef(PyTuple_GET_ITEM(rows[i], k)));
      }
      if (!read({branch, nullptr, k}, parts, depth + 1)) return false;
    }
    place.put(Py_NewRef(branch));
    return true;
  }

  // They become a stack of one array, which then loses its first axis.
  bool read_numbers(const Place& place, PyObject* numbers) {
    PyObject* const one = call_.keep(PyTuple_Pack(1, call_.keep(PyArray_FROM_O(numbers))));
    if (!add_column(place, PySequence_Fast_ITEMS(one), 1)) return false;
    Operand& result = columns_.back()->stack.result;
    result.ndim = 1, result.shape[0] = result.shape[1], result.strides[0] = result.strides[1];
    return !PyLong_CheckExact(PyTuple_GET_ITEM(numbers, 0)) || result.type.scalar == Scalar::Int64;
  }

  bool add_column(const Place& place, PyObject* const* items, Size count) {
    Stack& stack = columns_.emplace_back(std::make_unique<Column>(place))->stack;
    return stack.plan(items, count, options_, call_) && stack.result.type.scalar != Scalar::Bytes &&
           can_make(kind_, stack.result.type, call_);
  }

  bool make_results() {
    for (const auto& column : columns_) {
      PyObject* const result = new_result(kind_, column->stack.result);
      if (!result) return false;
      column->place.put(result);
    }
    return true;
  }

  bool ask_for_results(PyObject* allocate) {
    const Size count = columns_.size();
    if (!count) return true;
    PyObject* const layouts = call_.keep(PyList_New(count));
    for (Size i = 0; i < count; ++i) {
      const Operand& wanted = columns_[i]->stack.result;
      PyObject* const shape = call_.keep(PyArray_IntTupleFromIntp(wanted.ndim, wanted.shape));
      PyList_SET_ITEM(layouts, i, checked(PyTuple_Pack(2, shape, wanted.dtype)));
    }
    PyObject* const answer = call_.keep(PyObject_CallOneArg(allocate, layouts));
    PyObject* const arrays = call_.keep(PySequence_GetItem(answer, 0));
    PyObject* const results = call_.keep(PySequence_GetItem(answer, 1));
    for (Size i = 0; i < count; ++i) {
      Operand &wanted = columns_[i]->stack.result, given;
      if (!read_operand(call_.keep(PySequence_GetItem(arrays, i)), given, call_) ||
          !given.is_writable || given.ndim != wanted.ndim || given.nbytes() != wanted.nbytes() ||
          span_of(given).high != std::uintptr_t(given.data) + given.nbytes()) {
        throw nb::value_error("expected dense arrays with those layouts");
      }
      wanted.data = given.data;
      columns_[i]->place.put(checked(PySequence_GetItem(results, i)));
    }
    return true;
  }

  const Kind kind_;
  Call& call_;
  StackOptions options_;
  std::vector<std::unique_ptr<Column>> columns_;
  int nodes_ = 0;
};

PyObject* collate_if_plain(PyObject* const* args, Call& call) {
  PyObject *const pad = args[2], *const allocate = args[3];
  Kind kind;
  if ((!PyList_CheckExact(args[0]) && !PyTuple_CheckExact(args[0])) || !read_kind(args[1], kind) ||
      (pad != Py_None && !PyLong_CheckExact(pad) && !PyFloat_CheckExact(pad))) {
    return nullptr;
  }
  PyObject* const samples = call.keep(PySequence_Tuple(args[0]));
  if (!PyTuple_GET_SIZE(samples)) return nullptr;
  // With neither `kind` nor `pad`, text or a pair may be one array.
  PyObject* const first = PyTuple_GET_ITEM(samples, 0);
  const bool may_be_array = PyTuple_Check(first) || PyList_Check(first) || PyUnicode_Check(first);
  if (args[1] == Py_None && pad == Py_None && (may_be_array || first == Py_None)) return nullptr;
  return Collator(kind, pad, call).collate(samples, allocate);
}

}  // namespace

void bind_collate(nb::module_& module) {
  add_function<collate_if_plain, 4>(module, "collate_if_plain");
}

}  // namespace restride::python
