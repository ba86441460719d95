// DLPack capsules, in and out. _interop/protocols/dlpack.py decides what may be exported.
#include <algorithm>
#include <cstdarg>
#include <cstdlib>
#include <type_traits>

#include "interop/dlpack_abi.h"
#include "interop/tensor.h"
#include "platform/system.h"

namespace restride::interop {
namespace {

using dlpack::Description;
using dlpack::ExchangeApi;
using dlpack::Legacy;
using dlpack::Versioned;

// Out

bool is_python_exiting() {
#if PY_VERSION_HEX >= 0x030D0000
  return !Py_IsInitialized() || Py_IsFinalizing();
#else
  return !Py_IsInitialized() || _Py_IsFinalizing();
#endif
}

// If exit begins while a thread waits for the GIL, Python unwinds that thread. Deleters are called
// from destructors, where unwinding aborts the process; so the thread sleeps here instead.
struct SleepIfUnwound {
  bool has_returned = false;
  ~SleepIfUnwound() {
    if (!has_returned) os::sleep_forever();
  }
};

// Any thread may call this, with or without the GIL.
template <class Managed>
void delete_export(Managed* managed) {
  auto* const storage = static_cast<Storage*>(managed->context);
  std::free(managed);
  if (is_python_exiting()) return;
  SleepIfUnwound guard;
  const PyGILState_STATE state = PyGILState_Ensure();
  end_export(storage);
  PyGILState_Release(state);
  guard.has_returned = true;
}

template <class Managed>
void destroy_capsule(PyObject* capsule) {
  if (!PyCapsule_IsValid(capsule, Managed::kName)) return;  // a consumer took it
  delete_export(static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::kName)));
}

void describe(Tensor* tensor, Description& description) {
  const bool is_empty = tensor->size() == 0;
  description.data = is_empty ? nullptr : tensor->data();
  // Few consumers take the pinned and managed types, and none needs them.
  const bool is_host = dlpack::is_host(tensor->storage->device_type);
  description.device_type = is_host ? dlpack::kCpu : dlpack::kCuda;
  description.device_id = is_host ? 0 : tensor->storage->device_id;
  description.ndim = tensor->ndim();
  description.lanes = 1;
  std::int64_t dense = 1;
  for (int i = tensor->ndim() - 1; i >= 0; --i) {
    const npy_intp length = description.shape[i] = tensor->shape()[i];
    // A stride that is never taken may be anything, and some values upset consumers.
    const bool is_taken = length > 1 && !is_empty;
    description.strides[i] = is_taken ? tensor->strides()[i] / tensor->itemsize() : dense;
    dense *= std::max<npy_intp>(length, 1);
  }
}

template <class Managed>
PyObject* export_tensor(Tensor* tensor, std::uint8_t code, [[maybe_unused]] bool is_copied) {
  if (!begin_export(tensor->storage, !tensor->is_readonly)) return nullptr;
  auto* const managed = static_cast<Managed*>(
      std::calloc(1, sizeof(Managed) + 2 * tensor->ndim() * sizeof(std::int64_t)));
  if (!managed) {
    end_export(tensor->storage);
    return PyErr_NoMemory();
  }
  managed->context = tensor->storage;
  managed->deleter = delete_export<Managed>;
  if constexpr (std::is_same_v<Managed, Versioned>) {
    managed->major = dlpack::kMajor;
    managed->minor = dlpack::kMinor;
    if (tensor->is_readonly) managed->flags |= dlpack::kReadOnly;
    if (is_copied) managed->flags |= dlpack::kIsCopied;
  }
  Description& description = managed->tensor;
  description.code = code;
  description.bits = static_cast<std::uint8_t>(8 * tensor->itemsize());
  description.shape = reinterpret_cast<std::int64_t*>(managed + 1);
  description.strides = description.shape + tensor->ndim();
  describe(tensor, description);
  PyObject* const capsule = PyCapsule_New(managed, Managed::kName, destroy_capsule<Managed>);
  if (!capsule) delete_export(managed);
  return capsule;
}

PyObject* to_capsule(PyObject*, PyObject* args) {
  Tensor* tensor;
  unsigned char code;
  int is_versioned, is_copied;
  if (!PyArg_ParseTuple(args, "O!bpp", tensor_base, &tensor, &code, &is_versioned, &is_copied)) {
    return nullptr;
  }
  const std::int32_t type = tensor->storage->device_type;
  const bool is_on_gpu = type == dlpack::kCuda || type == dlpack::kCudaManaged;
  if (!dlpack::is_host(type) && !(is_on_gpu && tensor->storage->device_id >= 0)) {
    return PyErr_Format(PyExc_BufferError, "the tensor is neither on the host nor on a known GPU");
  }
  return is_versioned ? export_tensor<Versioned>(tensor, code, is_copied)
                      : export_tensor<Legacy>(tensor, code, is_copied);
}

// In

PyObject* dtypes;  // a dict from `code << 8 | bits`, which never changes

struct Request {
  PyObject* subject;  // printed at the start of errors
  int may_be_copy;
  int is_legacy_writable = false;
};

PyObject* refuse(const Request& request, const char* format, ...) {
  va_list values;
  va_start(values, format);
  PyObject* const reason = PyUnicode_FromFormatV(format, values);
  va_end(values);
  if (!reason) return nullptr;
  PyErr_Format(PyExc_BufferError, "%S gave a DLPack tensor whose %U", request.subject, reason);
  Py_DECREF(reason);
  return nullptr;
}

PyObject* refuse_malformed(const Request& request, const char* fault) {
  return refuse(request, "%s; report this to the library that made it", fault);
}

// Borrowed, or null.
PyArray_Descr* find_dtype(const Description& from, std::uint64_t flags) {
  if (!dtypes || from.lanes != 1 || (from.bits < 8 && !(flags & dlpack::kIsPadded))) return nullptr;
  PyObject* const key = PyLong_FromLong(from.code << 8 | from.bits);
  PyObject* const dtype = key ? PyDict_GetItem(dtypes, key) : nullptr;
  Py_XDECREF(key);
  return dtype && PyArray_DescrCheck(dtype) ? reinterpret_cast<PyArray_Descr*>(dtype) : nullptr;
}

// `known` is the storage, if the description is one of our own exports.
PyObject* read_description(const Description& from, std::uint64_t flags, PyObject* owner,
                           Storage* known, const Request& request) {
  if ((flags & dlpack::kIsCopied) && !request.may_be_copy) {
    return refuse(request, "`flags` say that it is a copy; call asarray, which accepts one");
  }
  const bool is_cuda = from.device_type == dlpack::kCuda;
  const bool is_managed = from.device_type == dlpack::kCudaManaged;
  if (!(dlpack::is_host(from.device_type) || is_cuda || is_managed) || from.device_id < 0) {
    return refuse(request, "`device` is (%d, %d), not host or CUDA memory; move it to the CPU",
                  from.device_type, from.device_id);
  }
  PyArray_Descr* const dtype = find_dtype(from, flags);
  if (!dtype) {
    return refuse(request,
                  "`dtype` (code %d, bits %d, lanes %d) is packed or unknown; cast it to a type "
                  "that NumPy or ml_dtypes has",
                  from.code, from.bits, from.lanes);
  }
  if (from.ndim < 0 || from.ndim > NPY_MAXDIMS) {
    return refuse(request, "`ndim` is %d; give it 0 to %d axes", from.ndim, NPY_MAXDIMS);
  }
  if (from.ndim && !from.shape) return refuse_malformed(request, "`shape` is NULL");
  if (from.byte_offset > NPY_MAX_INTP) return refuse_malformed(request, "`byte_offset` overflows");

  npy_intp shape[NPY_MAXDIMS], strides[NPY_MAXDIMS];
  std::copy_n(from.shape, from.ndim, shape);
  const bool is_empty = std::count(shape, shape + from.ndim, 0) > 0;
  const bool has_strides = from.strides && !is_empty;
  for (int i = 0; has_strides && i < from.ndim; ++i) {
    if (!__builtin_mul_overflow(from.strides[i], PyDataType_ELSIZE(dtype), &strides[i])) continue;
    if (shape[i] != 1) return refuse_malformed(request, "`strides` overflow");
    strides[i] = 0;
  }
  Layout layout{dtype,
                from.ndim,
                shape,
                has_strides ? strides : nullptr,
                npy_intp(from.byte_offset),
                bool(flags & dlpack::kReadOnly)};
  const auto address = reinterpret_cast<std::uintptr_t>(from.data);
  if (const char* fault = find_fault(layout, address)) return refuse_malformed(request, fault);
  if (!address && !is_empty) return refuse_malformed(request, "`data` is NULL, though not empty");

  if (known) {
    layout.offset = is_empty ? 0 : npy_intp(address + from.byte_offset - known->address);
    Py_INCREF(known);
    return new_tensor(known, layout);
  }
  // DLPack gives managed memory the id 0 whichever GPU it belongs to.
  const int device_id = is_managed ? -1 : from.device_id;
  std::uintptr_t start = address;
  if (is_cuda || is_managed) {
    // The kernels want an aligned buffer, and the driver a pointer that is inside the allocation.
    const std::uintptr_t first = is_empty ? 0 : address + from.byte_offset;
    start = first < 16 ? first : first & ~std::uintptr_t{15};  // 0 would pass for an empty array
    layout.offset = npy_intp(first - start);
  }
  return new_tensor(new_storage(start, owner, from.device_type, device_id), layout);
}

template <class Managed>
void call_deleter(Managed* managed) {
  if (!managed->deleter) return;
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);  // the deleter may run Python code
  managed->deleter(managed);
  PyErr_Restore(type, value, traceback);
}

// Takes `managed` over: its deleter runs once, whether or not this succeeds.
template <class Managed>
PyObject* read_managed(Managed* managed, const Request& request) {
  PyObject* const owner = PyCapsule_New(managed, nullptr, [](PyObject* capsule) {
    call_deleter(static_cast<Managed*>(PyCapsule_GetPointer(capsule, nullptr)));
  });
  if (!owner) {
    call_deleter(managed);
    return nullptr;
  }
  const bool is_ours = managed->deleter == delete_export<Managed>;
  Storage* const known = is_ours ? static_cast<Storage*>(managed->context) : nullptr;
  PyObject* tensor;
  if constexpr (std::is_same_v<Managed, Legacy>) {
    // A legacy capsule cannot say "read-only", and JAX puts immutable memory in them.
    const bool is_writable = is_ours || request.is_legacy_writable;
    const std::uint64_t flags = is_writable ? 0 : std::uint64_t{dlpack::kReadOnly};
    tensor = read_description(managed->tensor, flags, owner, known, request);
  } else if (managed->major == dlpack::kMajor) {
    tensor = read_description(managed->tensor, managed->flags, owner, known, request);
  } else {
    tensor = refuse(request, "`version` is %u.%u, not %u.x; upgrade Restride", managed->major,
                    managed->minor, dlpack::kMajor);
  }
  Py_DECREF(owner);
  return tensor;
}

// Null unless the capsule holds one of these, and no other call has taken it.
template <class Managed>
Managed* take(PyObject* capsule) {
  const nb::ft_object_guard guard(capsule);
  if (!PyCapsule_IsValid(capsule, Managed::kName)) return nullptr;
  auto* const managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::kName));
  PyCapsule_SetName(capsule, Managed::kUsedName);
  return managed;
}

PyObject* from_capsule(PyObject*, PyObject* args) {
  PyObject* capsule;
  Request request;
  if (!PyArg_ParseTuple(args, "OOp|p", &capsule, &request.subject, &request.may_be_copy,
                        &request.is_legacy_writable)) {
    return nullptr;
  }
  if (auto* const managed = take<Versioned>(capsule)) return read_managed(managed, request);
  if (auto* const managed = take<Legacy>(capsule)) return read_managed(managed, request);
  if (PyCapsule_IsValid(capsule, Versioned::kUsedName) ||
      PyCapsule_IsValid(capsule, Legacy::kUsedName)) {
    return PyErr_Format(PyExc_BufferError,
                        "%S gave a DLPack capsule that is already used; export the array again",
                        request.subject);
  }
  return PyErr_Format(PyExc_TypeError,
                      "%S must give a capsule named 'dltensor' or 'dltensor_versioned', not %.80R",
                      request.subject, capsule);
}

PyObject* current_stream(PyObject*, PyObject* args) {
  PyObject* table;
  int ordinal;
  if (!PyArg_ParseTuple(args, "Oi", &table, &ordinal)) return nullptr;
  const ExchangeApi* const api = find_exchange_api(table);
  if (!api || !api->current_stream) Py_RETURN_NONE;
  void* stream = nullptr;
  if (api->current_stream(dlpack::kCuda, ordinal, &stream) == 0) return PyLong_FromVoidPtr(stream);
  return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
}

PyObject* from_exchange_api(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 4) return PyErr_Format(PyExc_TypeError, "expected 4 arguments");
  PyObject *const table = args[0], *const object = args[1];
  const Request request{args[2], args[3] == Py_True};
  const ExchangeApi* const api = find_exchange_api(table);
  if (!api || !api->export_object) Py_RETURN_NONE;
  Versioned* managed = nullptr;
  if (api->export_object(object, &managed) == 0 && managed) return read_managed(managed, request);
  return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
}

const Name kIsConj = "is_conj", kIsNeg = "is_neg", kUntypedStorage = "untyped_storage",
           kExchangeApi = "__dlpack_c_exchange_api__";

// False for any other result, and for an error.
bool returns_false(PyObject* object, PyObject* method) {
  PyObject* const result = PyObject_CallMethodNoArgs(object, method);
  const bool is_false = result == Py_False;
  Py_XDECREF(result);
  return is_false;
}

// The usual case of `_read_unusual` in _interop/frameworks/pytorch.py, which says why each step is
// needed.
PyObject* from_torch(PyObject* module, PyObject* const* args, Py_ssize_t count) {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "expected 2 arguments");
  PyObject* const object = args[0];
  if (!returns_false(object, kIsConj) || !returns_false(object, kIsNeg)) {
    return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
  }
  PyObject* const table = PyObject_GetAttr(as_object(Py_TYPE(object)), kExchangeApi);
  if (!table) {
    PyErr_Clear();
    Py_RETURN_NONE;
  }
  PyObject* const arguments[] = {table, object, args[1], Py_False};
  PyObject* tensor = from_exchange_api(module, arguments, 4);
  Py_DECREF(table);
  if (!tensor || tensor == Py_None) return tensor;
  PyObject* const theirs = PyObject_CallMethodNoArgs(object, kUntypedStorage);
  PyObject* const origin = theirs ? PyTuple_Pack(2, object, theirs) : nullptr;
  Py_XDECREF(theirs);
  if (origin) {
    Storage* const storage = reinterpret_cast<Tensor*>(tensor)->storage;
    const nb::ft_object_guard guard(as_object(storage));
    Py_XSETREF(storage->origin, origin);
  } else {
    Py_CLEAR(tensor);
  }
  return tensor;
}

PyObject* set_dlpack_dtypes(PyObject*, PyObject* table) {
  if (!PyDict_Check(table)) return PyErr_Format(PyExc_TypeError, "expected a dict");
  Py_XSETREF(dtypes, Py_NewRef(table));
  Py_RETURN_NONE;
}

}  // namespace

const ExchangeApi* find_exchange_api(PyObject* table) {
  if (!PyCapsule_IsValid(table, ExchangeApi::kName)) return nullptr;
  auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(table, ExchangeApi::kName));
  constexpr int kMostVersions = 16;  // ends a list that loops
  for (int i = 0; i < kMostVersions && api && api->major != dlpack::kMajor; ++i) {
    api = api->previous;
  }
  return api && api->major == dlpack::kMajor ? api : nullptr;
}

PyMethodDef dlpack_functions[] = {
    {"to_capsule", to_capsule, METH_VARARGS, nullptr},
    {"from_capsule", from_capsule, METH_VARARGS, nullptr},
    fast_function("from_exchange_api", from_exchange_api),
    fast_function("from_torch", from_torch),
    {"current_stream", current_stream, METH_VARARGS, nullptr},
    {"set_dlpack_dtypes", set_dlpack_dtypes, METH_O, nullptr},
    {},
};

}  // namespace restride::interop
