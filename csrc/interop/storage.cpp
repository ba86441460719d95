#include "interop/storage.h"

#include "interop/dlpack_abi.h"

namespace restride::interop {

const Name kPending = "pending", kWait = "wait";

PyTypeObject* storage_base;
PyTypeObject* storage_class;

Storage* new_storage(std::uintptr_t address, PyObject* owner, std::int32_t device_type,
                     std::int32_t device_id) {
  auto* storage = reinterpret_cast<Storage*>(storage_class->tp_alloc(storage_class, 0));
  if (!storage) return nullptr;
  storage->address = address;
  storage->device_type = device_type;
  storage->device_id = device_id;
  storage->owner = Py_NewRef(owner);
  storage->origin = Py_NewRef(Py_None);
  storage->pending = Py_NewRef(Py_None);
  return storage;
}

bool settle(Storage* storage, bool writes) {
  if (is_none(storage->pending)) return true;
  PyObject* const pending = PyObject_GetAttr(as_object(storage), kPending);
  if (!pending) return false;
  PyObject* const result =
      pending == Py_None ? Py_NewRef(Py_None)
                         : PyObject_CallMethodOneArg(pending, kWait, writes ? Py_True : Py_False);
  Py_DECREF(pending);
  Py_XDECREF(result);
  return result != nullptr;
}

bool begin_export(Storage* storage, bool writes) {
  // Counted first: work that another thread queues during the wait must already see the export.
  Py_INCREF(storage);
  ++storage->exports;
  if (!dlpack::is_host(storage->device_type) || settle(storage, writes)) return true;
  end_export(storage);
  return false;
}

void end_export(Storage* storage) {
  --storage->exports;
  Py_DECREF(storage);
}

namespace {

PyObject* construct(PyTypeObject*, PyObject* args, PyObject*) {
  unsigned long long address;
  PyObject* owner;
  int device_type = dlpack::kCpu, device_id = 0;
  if (!PyArg_ParseTuple(args, "KO|ii", &address, &owner, &device_type, &device_id)) return nullptr;
  return as_object(new_storage(address, owner, device_type, device_id));
}

int traverse(Storage* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(self->owner);
  Py_VISIT(self->origin);
  Py_VISIT(self->pending);
  return 0;
}

void destroy(Storage* self) {
  PyTypeObject* const type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  Py_XDECREF(self->pending);
  Py_XDECREF(self->owner);
  Py_XDECREF(self->origin);
  type->tp_free(self);
  Py_DECREF(type);
}

PyObject* settle_method(PyObject* self, PyObject* writes) {
  return settle(reinterpret_cast<Storage*>(self), writes == Py_True) ? Py_NewRef(Py_None) : nullptr;
}

PyObject* get_is_host(PyObject* self, void*) {
  return PyBool_FromLong(dlpack::is_host(reinterpret_cast<Storage*>(self)->device_type));
}

PyMemberDef members[] = {
    {"address", T_ULONG, offsetof(Storage, address), READONLY, nullptr},
    {"device_type", T_INT, offsetof(Storage, device_type), READONLY, nullptr},
    {"device_id", T_INT, offsetof(Storage, device_id), 0, nullptr},
    {"exports", T_PYSSIZET, offsetof(Storage, exports), READONLY, nullptr},
    {"owner", T_OBJECT_EX, offsetof(Storage, owner), READONLY, nullptr},
    {"origin", T_OBJECT_EX, offsetof(Storage, origin), 0, nullptr},
    {"pending", T_OBJECT_EX, offsetof(Storage, pending), 0, nullptr},
    {},
};
PyGetSetDef properties[] = {{"is_host", get_is_host, nullptr, nullptr, nullptr}, {}};
PyMethodDef methods[] = {{"settle", settle_method, METH_O, nullptr}, {}};
PyType_Slot slots[] = {
    slot(Py_tp_new, construct),
    slot(Py_tp_traverse, traverse),
    slot(Py_tp_dealloc, destroy),
    {Py_tp_members, members},
    {Py_tp_getset, properties},
    {Py_tp_methods, methods},
    {},
};

}  // namespace

PyType_Spec storage_spec = {"restride._core._native.StorageBase", sizeof(Storage), 0,
                            Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};

}  // namespace restride::interop
