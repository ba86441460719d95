// The few calls of the CUDA driver that a warm copy makes, for _backends/cuda, which finds their
// addresses and words their errors. Through cuda-bindings they would cost most of a small copy.
#include "python/call.h"

namespace restride::python {
namespace {

using Handle = void*;
using Address = unsigned long long;

constexpr int kNotReady = 600, kRelaxedCapture = 2;

// In the order of `_DIRECT` in driver.py. They are set once, before any device is open.
struct Driver {
  int (*push_context)(Handle);
  int (*pop_context)(Handle*);
  int (*is_capturing)(Handle stream, int* status);
  int (*exchange_capture_mode)(int*);
  int (*copy)(Address dst, Address src, size_t bytes, Handle stream);
  int (*launch)(Handle kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                unsigned shared_bytes, Handle stream, void** parameters, void** extra);
  int (*record)(Handle event, Handle stream);
  int (*query)(Handle event);
} driver;

const Name kBacklog = "backlog", kHandle = "handle", kEvent = "event", kSpares = "_spare_events",
           kNewEvent = "_new_event", kFenceClass = "_issued_fence", kRefuse = "_refuse",
           kPoll = "poll", kPop = "pop";

Address number(PyObject* integer) {
  const Address value = PyLong_AsUnsignedLongLongMask(integer);
  return value == Address(-1) && PyErr_Occurred() ? throw Raised() : value;
}

Handle handle(PyObject* integer) { return reinterpret_cast<Handle>(number(integer)); }

PyObject* item(PyObject* tuple, Py_ssize_t index) { return checked(PyTuple_GetItem(tuple, index)); }

char* bytes_of(PyObject* bytes) {
  char* const data = PyBytes_AsString(bytes);
  return data ? data : throw Raised();
}

// A command may wait for room in the driver's queue.
template <class Function, class... Arguments>
int without_gil(Function function, Arguments... arguments) {
  PyThreadState* const thread = PyEval_SaveThread();
  const int status = function(arguments...);
  PyEval_RestoreThread(thread);
  return status;
}

// Each launch is a kernel, its groups, their size and its struct. A kernel takes the buffers, that
// struct, and the offsets.
int launch_all(PyObject* launches, Address* buffers, Py_ssize_t count, PyObject* offsets,
               Handle stream) {
  void* parameters[8];
  for (Py_ssize_t i = 0; i < count; ++i) parameters[i] = buffers + i;
  parameters[count + 1] = bytes_of(offsets);
  for (Py_ssize_t i = 0; i < PyTuple_Size(launches); ++i) {
    PyObject* const each = item(launches, i);
    parameters[count] = bytes_of(item(each, 3));
    const auto groups = unsigned(number(item(each, 1))), size = unsigned(number(item(each, 2)));
    if (const int status = without_gil(driver.launch, handle(item(each, 0)), groups, 1u, 1u, size,
                                       1u, 1u, 0u, stream, parameters, nullptr)) {
      return status;
    }
  }
  return PyErr_Occurred() ? throw Raised() : 0;
}

// launches, buffers, offsets, stream
PyObject* cuda_launch(PyObject* const* args, Call& call) {
  Address buffers[6];
  const Py_ssize_t count = PyTuple_Size(args[1]);
  if (count < 0 || count > Py_ssize_t(std::size(buffers))) throw nb::type_error("bad buffers");
  for (Py_ssize_t i = 0; i < count; ++i) buffers[i] = number(item(args[1], i));
  return call.keep(PyLong_FromLong(launch_all(args[0], buffers, count, args[2], handle(args[3]))));
}

Handle stream_of(PyObject* queue, Call& call) {
  return handle(call.keep(PyObject_GetAttr(queue, kHandle)));
}

// The command is launches and offsets, or else two offsets and a size.
int run(Handle stream, PyObject* command, PyObject* dst, PyObject* src) {
  Address buffers[] = {number(dst), number(src)};
  if (PyTuple_Size(command) == 2) {
    return launch_all(item(command, 0), buffers, 2, item(command, 1), stream);
  }
  return without_gil(driver.copy, buffers[0] + number(item(command, 0)),
                     buffers[1] + number(item(command, 1)), size_t(number(item(command, 2))),
                     stream);
}

// queue, command, dst, src
bool cuda_run(PyObject* const* args, Call& call) {
  return run(stream_of(args[0], call), args[1], args[2], args[3]) == 0;
}

// backend, queue, command, dst, src
PyObject* cuda_issue(PyObject* const* args, Call& call) {
  PyObject* const backend = args[0];
  PyObject* const spares = call.keep(PyObject_GetAttr(backend, kSpares));
  PyObject* spare = PyObject_CallMethodNoArgs(spares, kPop);
  if (!spare) PyErr_Clear(), spare = PyObject_CallMethodNoArgs(backend, kNewEvent);
  PyObject* const parts[] = {call.keep(spare), spares};
  PyObject* const fence_class = call.keep(PyObject_GetAttr(backend, kFenceClass));
  PyObject* const fence = call.keep(PyObject_Vectorcall(fence_class, parts, 2, nullptr));
  const Handle stream = stream_of(args[1], call);
  const Handle event = handle(call.keep(PyNumber_Long(parts[0])));
  int status = run(stream, args[2], args[3], args[4]);
  if (!status) status = without_gil(driver.record, event, stream);
  if (!status) return fence;
  PyObject* const code = call.keep(PyLong_FromLong(status));
  return call.keep(PyObject_CallMethodOneArg(backend, kRefuse, code));
}

// backend, fence
PyObject* cuda_poll(PyObject* const* args, Call& call) {
  PyObject* const fence_class = call.keep(PyObject_GetAttr(args[0], kFenceClass));
  if (reinterpret_cast<PyObject*>(Py_TYPE(args[1])) == fence_class) {
    PyObject* const event = call.keep(PyObject_GetAttr(args[1], kEvent));
    const int status = driver.query(handle(call.keep(PyNumber_Long(event))));
    if (status == 0 || status == kNotReady) return status ? Py_False : Py_True;
  }
  return call.keep(PyObject_CallMethodOneArg(args[0], kPoll, args[1]));
}

// context, queue, work, its arguments
PyObject* cuda_on_stream(PyObject* const* args, Call& call) {
  if (!PyTuple_Check(args[3])) throw nb::type_error("expected a tuple");
  const Handle stream = stream_of(args[1], call);
  if (PyObject_IsTrue(call.keep(PyObject_GetAttr(args[1], kBacklog)))) return nullptr;
  if (driver.push_context(handle(args[0]))) return nullptr;
  int capture = 0, mode = kRelaxedCapture;
  const bool is_free =
      !driver.is_capturing(stream, &capture) && !capture && !driver.exchange_capture_mode(&mode);
  PyObject* const result = is_free ? PyObject_Call(args[2], args[3], nullptr) : nullptr;
  if (is_free) driver.exchange_capture_mode(&mode);
  Handle popped;
  driver.pop_context(&popped);
  return is_free ? call.keep(result) : nullptr;
}

template <class... Function>
void find_all(PyObject* addresses, Function*&... functions) {
  Py_ssize_t index = 0;
  ((functions = reinterpret_cast<Function*>(number(item(addresses, index++)))), ...);
}

bool set_cuda_functions(PyObject* const* args, Call&) {
  find_all(args[0], driver.push_context, driver.pop_context, driver.is_capturing,
           driver.exchange_capture_mode, driver.copy, driver.launch, driver.record, driver.query);
  return true;
}

}  // namespace

void bind_cuda_calls(nb::module_& module) {
  add_function<set_cuda_functions, 1>(module, "set_cuda_functions");
  add_function<cuda_launch, 4>(module, "cuda_launch");
  add_function<cuda_run, 4>(module, "cuda_run");
  add_function<cuda_issue, 5>(module, "cuda_issue");
  add_function<cuda_poll, 2>(module, "cuda_poll");
  add_function<cuda_on_stream, 4>(module, "cuda_on_stream");
}

}  // namespace restride::python
