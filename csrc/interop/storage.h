// The native base of `Storage` in _runtime/storage.py, which documents the fields.
//
// This folder counts references by hand. Dropping one can run foreign code that lets go of the
// GIL; during exit, taking it back unwinds a daemon thread, and inside a destructor that aborts.
#pragma once

#include <cstdint>

#include "python/free_threading.h"

// After Python.h.
#include <structmember.h>

namespace restride::interop {

struct Storage {
  PyObject ob_base;
  std::uintptr_t address;
  std::int32_t device_type, device_id;  // in DLPack's numbering
  SharedCount exports;
  PyObject* owner;
  PyObject* origin;
  PyObject* pending;  // None when idle
};

extern PyType_Spec storage_spec;
extern PyTypeObject* storage_base;
extern PyTypeObject* storage_class;  // the Python subclass, which is what gets made

// Null with a Python error.
Storage* new_storage(std::uintptr_t address, PyObject* owner, std::int32_t device_type,
                     std::int32_t device_id);

// The gate: waits until the memory may be read, or also written. False with a Python error.
bool settle(Storage* storage, bool writes);

// Every pointer that leaves a storage with a way to release it is between these two calls.
// The first takes a reference and, for host memory, passes the gate; false with a Python error.
// Device memory is ordered on the consumer's stream instead, by the caller.
bool begin_export(Storage* storage, bool writes);
void end_export(Storage* storage);

template <class T>
PyObject* as_object(T* object) {
  return reinterpret_cast<PyObject*>(object);
}

template <class Function>
PyType_Slot slot(int id, Function* function) {
  return {id, reinterpret_cast<void*>(function)};
}

}  // namespace restride::interop
