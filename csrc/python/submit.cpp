// `CommandQueue.submit` of _runtime/queue.py, for a command that has no other queue to follow and
// no failure to inherit. It keeps the same records under the same lock, and declines any other
// command before it has noted anything. In Python, those records alone cost more than a driver's
// call.
#include "python/call.h"

namespace restride::python {
namespace {

// One of the `__slots__` of a class.
struct Field {
  PyObject* descriptor;

  // Borrowed: these fields change only under the lock, or in a turn.
  PyObject* of(PyObject* owner) const {
    PyObject* const value = checked(Py_TYPE(descriptor)->tp_descr_get(descriptor, owner, nullptr));
    Py_DECREF(value);
    return value;
  }

  void set(PyObject* owner, PyObject* value) const {
    if (Py_TYPE(descriptor)->tp_descr_set(descriptor, owner, value) < 0) throw Raised();
  }
};

// All of these are set once, when queue.py is imported.
struct {
  Field queue, failure, fence, kept, causes, staged;
  PyObject* type;
} event;
struct {
  Field write, reads;
  PyObject* type;
} pending;
struct {
  PyObject *globals, *acquire, *release, *dropped;
} locking;
const Name kHolder = "_holder", kFlight = "_flight", kNative = "native", kAppend = "append",
           kReap = "_reap", kRefuse = "_refuse", kPending = "pending";
PyObject *busy_queues, *driver_error, *done, *zero;
Py_ssize_t most_readers;

void check(int status) {
  if (status < 0) throw Raised();
}

bool has_succeeded(PyObject* earlier) {
  return event.queue.of(earlier) == Py_None && event.failure.of(earlier) == Py_None;
}

bool is_ordinary(PyObject* oldest) {
  PyObject* const causes = event.causes.of(oldest);
  if (event.fence.of(oldest) == Py_None || !PyTuple_Check(causes)) return false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(causes); ++i) {
    if (!has_succeeded(PyTuple_GET_ITEM(causes, i))) return false;
  }
  return !PyObject_IsTrue(event.staged.of(oldest));
}

// Retires the events that have ended well. Python sees to any other kind.
void reap(PyObject* queue, PyObject* flight, PyObject* poll, Call& call) {
  while (PyObject_Size(flight) > 0) {
    PyObject* const oldest = call.keep(PySequence_GetItem(flight, 0));
    PyObject* const answer =
        is_ordinary(oldest) ? PyObject_CallOneArg(poll, event.fence.of(oldest)) : nullptr;
    if (!answer) {
      if (PyErr_Occurred() && !PyErr_ExceptionMatches(driver_error)) throw Raised();
      PyErr_Clear();
      call.keep(PyObject_CallMethodOneArg(queue, kReap, Py_None));
      return;
    }
    const bool is_done = PyObject_IsTrue(answer) > 0;
    Py_DECREF(answer);
    if (!is_done) return;
    call.keep(Py_NewRef(event.kept.of(oldest)));  // users' finalisers run after the lock
    event.queue.set(oldest, Py_None);
    check(PySequence_DelItem(flight, 0));
    for (const Field& field : {event.fence, event.causes, event.kept}) field.set(oldest, Py_None);
  }
}

PyObject* new_instance(PyObject* type, Call& call) {
  return call.keep(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type), 0));
}

// Null for None.
PyObject* pending_of(PyObject* storage, Call& call) {
  if (storage == Py_None) return nullptr;
  PyObject* found = call.keep(PyObject_GetAttr(storage, kPending));
  if (found != Py_None) return found;
  found = new_instance(pending.type, call);
  pending.write.set(found, done), pending.reads.set(found, call.keep(PyDict_New()));
  check(PyObject_SetAttr(storage, kPending, found));
  return found;
}

// The writes that are still in flight, or null unless the queue's own order covers all earlier
// work.
PyObject* find_causes(PyObject* queue, PyObject* target, PyObject* source, Call& call) {
  PyObject* causes[2] = {};
  Py_ssize_t count = 0;
  for (PyObject* side : {source, target}) {
    if (!side || has_succeeded(pending.write.of(side))) continue;
    if (event.queue.of(causes[count++] = pending.write.of(side)) != queue) return nullptr;
  }
  if (source && PyDict_Size(pending.reads.of(source)) >= most_readers) return nullptr;
  PyObject *reader, *read;
  for (Py_ssize_t at = 0; target && PyDict_Next(pending.reads.of(target), &at, &reader, &read);) {
    if (reader != queue && event.queue.of(read) != Py_None) return nullptr;
  }
  return call.keep(PyTuple_Pack(count, causes[0], causes[1]));
}

// The arguments are queue, poll, command, its arguments, dst, src and what else to keep.
PyObject* submit_with_lock(PyObject* const* args, Call& call) {
  PyObject *const queue = args[0], *const arguments = args[3];
  PyObject* given[8];
  const Py_ssize_t count = PyTuple_Check(arguments) ? PyTuple_GET_SIZE(arguments) + 1 : 0;
  if (!count || count > Py_ssize_t(std::size(given))) return nullptr;
  given[0] = call.keep(PyObject_GetAttr(queue, kNative));
  for (Py_ssize_t i = 1; i < count; ++i) given[i] = PyTuple_GET_ITEM(arguments, i - 1);

  PyObject* const flight = call.keep(PyObject_GetAttr(queue, kFlight));
  reap(queue, flight, args[1], call);
  PyObject *const target = pending_of(args[4], call), *const source = pending_of(args[5], call);
  PyObject* const causes = find_causes(queue, target, source, call);
  if (!causes) return nullptr;

  PyObject* const noted = new_instance(event.type, call);
  PyObject* const kept = call.keep(PyTuple_Pack(4, args[4], args[5], args[6], arguments));
  event.queue.set(noted, queue), event.causes.set(noted, causes), event.kept.set(noted, kept);
  event.failure.set(noted, Py_None), event.fence.set(noted, Py_None), event.staged.set(noted, zero);
  check(PySet_Add(busy_queues, queue));
  Py_DECREF(checked(PyObject_CallMethodOneArg(flight, kAppend, noted)));
  if (source) check(PyDict_SetItem(pending.reads.of(source), queue, noted));
  if (target) {
    pending.write.set(target, noted);
    if (PyDict_Size(pending.reads.of(target))) pending.reads.set(target, call.keep(PyDict_New()));
  }

  if (PyObject* const fence = PyObject_Vectorcall(args[2], given, size_t(count), nullptr)) {
    event.fence.set(noted, call.keep(fence));
    return noted;
  }
  // The frames hold the fence if there was one, and dropping that could wait for it.
  PyObject *type, *error, *frames;
  PyErr_Fetch(&type, &error, &frames);
  if (PyObject* const both = frames ? PyTuple_Pack(2, kept, frames) : nullptr) {
    event.kept.set(noted, call.keep(both));
  }
  PyErr_Restore(type, error, frames);
  throw Raised();
}

// As `exclusive` in _runtime/locking.py.
PyObject* submit_if_plain(PyObject* const* args, Call& call) {
  PyObject* const thread = call.keep(PyLong_FromUnsignedLong(PyThread_get_thread_ident()));
  Py_DECREF(checked(PyObject_CallNoArgs(locking.acquire)));
  PyObject *result = nullptr, *type = nullptr, *error = nullptr, *frames = nullptr;
  if (PyDict_GetItem(locking.globals, kHolder) == Py_None) {
    const bool was_collecting = PyGC_Disable();
    PyDict_SetItem(locking.globals, kHolder, thread);  // the key is there, so it cannot fail
    try {
      result = submit_with_lock(args, call);
    } catch (const Raised&) {
    } catch (const std::bad_alloc&) {
      PyErr_NoMemory();
    }
    PyErr_Fetch(&type, &error, &frames);
    PyDict_SetItem(locking.globals, kHolder, Py_None);
    if (was_collecting) PyGC_Enable();
  }
  Py_XDECREF(PyObject_CallNoArgs(locking.release));
  if (PyList_Size(locking.dropped)) PyList_SetSlice(locking.dropped, 0, PY_SSIZE_T_MAX, nullptr);
  if (!type) return result;
  if (!PyErr_GivenExceptionMatches(type, driver_error)) {
    PyErr_Restore(type, error, frames);
    throw Raised();
  }
  PyErr_NormalizeException(&type, &error, &frames);
  Py_DECREF(type), Py_XDECREF(frames);
  return call.keep(PyObject_CallMethodOneArg(args[0], kRefuse, call.keep(error)));
}

PyObject* for_good(nb::object object) { return object.release().ptr(); }

void set_queue_records(nb::object finished, nb::object pending_class, nb::object locking_module,
                       nb::object busy, nb::object error_class, Py_ssize_t readers) {
  const nb::object event_class = nb::borrow(finished.type()), lock = locking_module.attr("_lock");
  const auto get = [](nb::handle owner, const char* text) { return for_good(owner.attr(text)); };
  const auto slot = [&](const char* text) { return Field{get(event_class, text)}; };
  event = {slot("_queue"),  slot("_failure"), slot("_fence"),       slot("_kept"),
           slot("_causes"), slot("_staged"),  for_good(event_class)};
  pending = {{get(pending_class, "write")}, {get(pending_class, "reads")}, for_good(pending_class)};
  locking = {get(locking_module, "__dict__"), get(lock, "acquire"), get(lock, "release"),
             get(locking_module, "_dropped")};
  busy_queues = for_good(busy), driver_error = for_good(error_class), done = for_good(finished);
  zero = PyLong_FromLong(0), most_readers = readers;
}

}  // namespace

void bind_submit(nb::module_& module) {
  module.def("set_queue_records", set_queue_records);
  add_function<submit_if_plain, 7>(module, "submit_if_plain");
}

}  // namespace restride::python
