#include "python/turn.h"

#include "interop/dlpack_abi.h"
#include "interop/tensor.h"

namespace restride::python {
namespace {

PyObject* turns;  // the dict in _runtime/locking.py

bool is_unset(PyObject* field) { return !field || field == Py_None; }

PyObject* tensors_among(PyObject* operand, Call& call) {
  return call.keep(operand && is_tensor(operand) ? PyTuple_Pack(1, operand) : PyTuple_New(0));
}

bool unwrap(PyObject*& operand, bool is_written, Call& call) {
  if (!operand || !is_tensor(operand)) return true;
  auto* const tensor = reinterpret_cast<interop::Tensor*>(operand);
  const interop::Storage& storage = *tensor->storage;
  if (!is_unset(storage.pending) || (is_written && !is_unset(storage.origin))) return false;
  operand = call.keep(interop::unguarded_array(tensor));
  return true;
}

bool is_on_device(PyObject* operand) {
  return operand && is_tensor(operand) &&
         !dlpack::is_host(reinterpret_cast<interop::Tensor*>(operand)->storage->device_type);
}

}  // namespace

bool is_tensor(PyObject* object) { return Py_IS_TYPE(object, interop::tensor_class); }

bool take_turn(PyObject*& dst, PyObject*& src, Call& call) {
  if (!turns || is_on_device(dst) || is_on_device(src)) return false;
  PyObject* const thread = call.keep(PyLong_FromUnsignedLong(PyThread_get_thread_ident()));
  PyObject* const turn =
      call.keep(PyTuple_Pack(3, thread, tensors_among(src, call), tensors_among(dst, call)));
  PyObject* const key = call.keep(PyLong_FromVoidPtr(&call));
  if (PyDict_SetItem(turns, key, turn) < 0) throw Raised();
  call.remove_at_end(turns, key);
  return PyDict_Size(turns) == 1 && unwrap(dst, true, call) && unwrap(src, false, call);
}

void bind_turns(nb::module_& module) {
  module.def("set_turns", [](nb::dict given) { turns = given.release().ptr(); });
}

}  // namespace restride::python
