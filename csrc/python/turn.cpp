#include "python/turn.h"

#include <algorithm>

#include "interop/tensor.h"

namespace restride::python {
namespace {

PyObject* turns;  // the dict in _runtime/locking.py

const interop::Storage* storage_of(PyObject* tensor) {
  return reinterpret_cast<interop::Tensor*>(tensor)->storage;
}

PyObject* tensors_among(PyObject* operand, Call& call) {
  return call.keep(operand && is_tensor(operand) ? PyTuple_Pack(1, operand) : PyTuple_New(0));
}

// Whether `operand` may be on the storage of one of `tensors`. Only a tuple is sure not to change.
bool may_meet(PyObject* operand, PyObject* tensors) {
  if (!operand || !is_tensor(operand)) return false;
  if (!PyTuple_CheckExact(tensors)) return true;
  PyObject** const items = PySequence_Fast_ITEMS(tensors);
  return std::any_of(items, items + Py_SIZE(tensors), [&](PyObject* other) {
    return !is_tensor(other) || storage_of(other) == storage_of(operand);
  });
}

// Whether no other call writes the two storages, or reads the first.
bool is_free(PyObject* own, PyObject* dst, PyObject* src) {
  const nb::ft_object_guard guard(turns);
  if (PyDict_GET_SIZE(turns) == 1) return true;
  PyObject* turn;
  for (Py_ssize_t at = 0; PyDict_Next(turns, &at, nullptr, &turn);) {
    PyObject *const reads = PyTuple_GET_ITEM(turn, 1), *const writes = PyTuple_GET_ITEM(turn, 2);
    if (turn != own && (may_meet(dst, reads) || may_meet(dst, writes) || may_meet(src, writes))) {
      return false;
    }
  }
  return true;
}

bool unwrap(PyObject*& operand, bool is_written, Call& call) {
  if (!operand || !is_tensor(operand)) return true;
  auto* const tensor = reinterpret_cast<interop::Tensor*>(operand);
  const interop::Storage& storage = *tensor->storage;
  if (!is_none(storage.pending) || (is_written && !is_none(storage.origin))) return false;
  operand = call.keep(interop::unguarded_array(tensor));
  return true;
}

bool is_on_device(PyObject* operand) {
  return operand && is_tensor(operand) && !dlpack::is_host(storage_of(operand)->device_type);
}

}  // namespace

bool is_tensor(PyObject* object) { return Py_IS_TYPE(object, interop::tensor_class); }

bool begin_turn(PyObject* dst, PyObject* src, Call& call) {
  if (!turns) return false;
  PyObject* const thread = call.keep(PyLong_FromUnsignedLong(PyThread_get_thread_ident()));
  PyObject* const turn =
      call.keep(PyTuple_Pack(3, thread, tensors_among(src, call), tensors_among(dst, call)));
  PyObject* const key = call.keep(PyLong_FromVoidPtr(&call));
  if (PyDict_SetItem(turns, key, turn) < 0) throw Raised();
  call.remove_at_end(turns, key);
  return is_free(turn, dst, src);
}

bool take_turn(PyObject*& dst, PyObject*& src, Call& call) {
  return !is_on_device(dst) && !is_on_device(src) && begin_turn(dst, src, call) &&
         unwrap(dst, true, call) && unwrap(src, false, call);
}

void bind_turns(nb::module_& module) {
  module.def("set_turns", [](nb::dict given) { turns = given.release().ptr(); });
}

}  // namespace restride::python
