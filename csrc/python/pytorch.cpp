#include "python/pytorch.h"

#include <atomic>
#include <cstdlib>

#include "python/result.h"

namespace restride::python::pytorch {
namespace {

// DLPack's code for each Scalar. PyTorch has no unpacked 4-bit types.
constexpr std::uint8_t kNone = 255;
constexpr std::uint8_t kCodes[] = {6, 0,  1,  0,  1,  0,     1,  0,     1,     2, 2, 2,
                                   4, 10, 11, 12, 13, kNone, 14, kNone, kNone, 5, 5};
static_assert(std::size(kCodes) == kScalars);

// Functions of torch._C that give False or 0 while nothing watches.
constexpr const char* kWatchers[] = {"_is_tracing", "_len_torch_dispatch_stack",
                                     "_is_torch_function_mode_enabled",
                                     "_are_functorch_transforms_active"};

// Most real addresses are higher, which saves a call into PyTorch.
constexpr std::uintptr_t kLargestOffset = std::uintptr_t{1} << 44;

// What is needed of PyTorch. It is looked up once, and kept for good.
struct Library {
  PyObject *tensor_class, *parameter_class;
  PyObject *is_conj, *is_neg, *untyped_storage, *requires_grad;  // descriptors of the class
  PyObject* data_ptr;                                            // and of the storage's
  PyObject *is_grad_enabled, *increment_version, *forward_ad, *level_name;
  PyObject* watchers[std::size(kWatchers)];
  const dlpack::ExchangeApi* api;  // null if this PyTorch lacks any of these
};

const Name kTorch = "torch";
std::atomic<const Library*> library;

const Library* look_up(PyObject* torch) {
  bool is_whole = true;
  const auto get = [&](PyObject* owner, const char* name) {
    PyObject* const found = owner ? PyObject_GetAttrString(owner, name) : nullptr;
    if (found) return found;
    if (owner && !PyErr_ExceptionMatches(PyExc_AttributeError)) throw Raised();
    PyErr_Clear();
    is_whole = false;
    return found;
  };
  Library found{};
  PyObject* const native = get(torch, "_C");
  found.tensor_class = get(torch, "Tensor");
  found.parameter_class = get(get(torch, "nn"), "Parameter");
  found.forward_ad = get(get(torch, "autograd"), "forward_ad");
  if (!is_whole) return nullptr;  // it is still being imported
  PyObject* const base = get(native, "TensorBase");
  found.is_conj = get(base, "is_conj");
  found.is_neg = get(base, "is_neg");
  found.untyped_storage = get(base, "untyped_storage");
  found.requires_grad = get(base, "requires_grad");
  found.data_ptr = get(get(native, "StorageBase"), "data_ptr");
  found.is_grad_enabled = get(native, "is_grad_enabled");
  found.increment_version = get(native, "_increment_version");
  found.level_name = checked(PyUnicode_InternFromString("_current_level"));
  get(found.forward_ad, "_current_level");
  for (size_t i = 0; i < std::size(kWatchers); ++i) found.watchers[i] = get(native, kWatchers[i]);
  PyObject* const table = get(found.tensor_class, "__dlpack_c_exchange_api__");
  const dlpack::ExchangeApi* const api = is_whole ? interop::find_exchange_api(table) : nullptr;
  if (api && api->describe_object && api->import_object &&
      Py_TYPE(found.requires_grad)->tp_descr_get) {
    found.api = api;
  }
  return library = new Library(found);
}

// Null until PyTorch has been imported.
const Library* find_library() {
  if (const Library* const torch = library) return torch;
  PyObject *const modules = PyImport_GetModuleDict(), *module;
  {
    const nb::ft_object_guard guard(modules);
    module = PyDict_GetItem(modules, kTorch);
    if (!module || !PyModule_Check(module)) return nullptr;
    Py_INCREF(module);  // for good
  }
  return look_up(module);
}

// Takes over the result of a call.
bool is_true(PyObject* result) {
  const int truth = PyObject_IsTrue(checked(result));
  Py_DECREF(result);
  return truth < 0 ? throw Raised() : truth;
}

bool is_watching(const Library& torch) {
  for (PyObject* watcher : torch.watchers) {
    if (is_true(PyObject_CallNoArgs(watcher))) return true;
  }
  // Dual tensors exist only within a level.
  PyObject* const level = checked(PyObject_GetAttr(torch.forward_ad, torch.level_name));
  const bool has_level = !PyLong_CheckExact(level) || PyLong_AsLong(level) >= 0;
  Py_DECREF(level);
  return has_level;
}

// Python says why PyTorch refuses this tensor. But Ctrl-C must not be lost.
bool decline_after_error() {
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) throw Raised();
  PyErr_Clear();
  return false;
}

bool read_type(const dlpack::Description& from, Operand& operand) {
  for (int i = 0; i < kScalars && from.lanes == 1; ++i) {
    if (kCodes[i] != from.code) continue;
    operand.dtype = dtype_of(Scalar(i));
    operand.type = {Scalar(i), PyDataType_ELSIZE(operand.dtype), false};
    if (8 * operand.type.size == from.bits) return true;
  }
  return false;
}

bool read_layout(const dlpack::Description& from, Operand& operand) {
  if (from.ndim > NPY_MAXDIMS || !read_type(from, operand) || (from.ndim && !from.strides)) {
    return false;
  }
  operand.data = reinterpret_cast<char*>(std::uintptr_t(from.data) + from.byte_offset);
  operand.is_writable = operand.is_torch = true;
  operand.ndim = from.ndim;
  Size bytes = operand.type.size;
  for (int i = 0; i < from.ndim; ++i) {
    operand.shape[i] = from.shape[i];
    if (__builtin_mul_overflow(from.strides[i], operand.type.size, &operand.strides[i]) ||
        __builtin_mul_overflow(bytes, std::max<Size>(from.shape[i], 1), &bytes)) {
      return false;
    }
  }
  return true;
}

// PyTorch calls it on any thread, with or without the GIL.
void delete_result(dlpack::Versioned* managed) {
  release_result(managed->context);
  std::free(managed);
}

}  // namespace

bool is_ready(Call& call) {
  if (call.is_unwatched) return true;
  const Library* const torch = find_library();
  return call.is_unwatched = torch && torch->api && !is_watching(*torch);
}

bool is_on_gpu(PyObject* object) {
  if (object == Py_None || PyArray_CheckExact(object)) return false;
  const Library* const torch = find_library();
  PyObject* const type = interop::as_object(Py_TYPE(object));
  if (!torch || !torch->api || (type != torch->tensor_class && type != torch->parameter_class)) {
    return false;
  }
  dlpack::Description description;
  if (torch->api->describe_object(object, &description) != 0) return decline_after_error();
  return description.device_type == dlpack::kCuda;
}

bool read(PyObject* object, Operand& operand, Call& call, OnGpu* gpu) {
  if (!read_data(object, operand, call, true, gpu)) return false;
  const Library& torch = *library;
  return operand.type.scalar < Scalar::Float32 ||
         !is_true(Py_TYPE(torch.requires_grad)->tp_descr_get(torch.requires_grad, object, {})) ||
         !is_true(PyObject_CallNoArgs(torch.is_grad_enabled));
}

bool read_data(PyObject* object, Operand& operand, Call& call, bool holds, OnGpu* gpu) {
  const Library* const torch = find_library();
  PyObject* const type = interop::as_object(Py_TYPE(object));
  // The export looks at neither the negative nor the conjugate bit, and would give the wrong sign.
  if (!torch || (type != torch->tensor_class && type != torch->parameter_class) ||
      !is_ready(call) || is_true(PyObject_CallOneArg(torch->is_neg, object))) {
    return false;
  }
#ifdef Py_GIL_DISABLED
  holds = true;
#endif
  // Held, since `x.data = other` on another thread would free the memory under the copy.
  PyObject* const storage = holds ? PyObject_CallOneArg(torch->untyped_storage, object) : nullptr;
  if (holds && !storage) return decline_after_error();
  if (holds) call.keep(storage);
  dlpack::Description description;
  if (torch->api->describe_object(object, &description) != 0) return decline_after_error();
  if (gpu && description.device_type == dlpack::kCuda) {
    *gpu = {description.device_id, storage};
  } else if (description.device_type != dlpack::kCpu) {
    return false;
  }
  if (!read_layout(description, operand)) return false;
  const bool is_complex = operand.type.scalar >= Scalar::Complex64;
  // A slice of a freed storage is exported as NULL plus its offset, which looks like a pointer.
  const bool may_be_freed = std::uintptr_t(operand.data) < kLargestOffset && operand.count();
  if (!is_complex && !may_be_freed) return true;
  if (!holds) return read_data(object, operand, call, true, gpu);
  if (is_complex && is_true(PyObject_CallOneArg(torch->is_conj, object))) return false;
  if (!may_be_freed) return true;
  PyObject* const address = PyObject_CallOneArg(torch->data_ptr, storage);
  return address ? is_true(address) : decline_after_error();
}

bool has_type(ElementType type) {
  return type.scalar != Scalar::Bytes && !type.is_swapped && kCodes[int(type.scalar)] != kNone;
}

PyObject* new_tensor(Operand& array) {
  const Size bytes = array.nbytes();
  auto* const managed = static_cast<dlpack::Versioned*>(
      std::malloc(sizeof(dlpack::Versioned) + 2 * array.ndim * sizeof(std::int64_t)));
  array.data = managed ? static_cast<char*>(allocate_result(std::max<Size>(bytes, 1))) : nullptr;
  if (!array.data) {
    std::free(managed);
    return nullptr;
  }
  auto* const shape = reinterpret_cast<std::int64_t*>(managed + 1);
  auto* const strides = shape + array.ndim;
  std::int64_t dense = 1;
  for (int i = array.ndim - 1; i >= 0; --i) {
    shape[i] = array.shape[i];
    // As in every export, a stride that is never taken is that of C order.
    strides[i] = shape[i] > 1 && bytes ? array.strides[i] / array.type.size : dense;
    dense *= std::max<std::int64_t>(shape[i], 1);
  }
  const std::uint8_t code = kCodes[int(array.type.scalar)], bits = 8 * array.type.size;
  *managed = {dlpack::kMajor,
              dlpack::kMinor,
              array.data,
              delete_result,
              0,
              {array.data, dlpack::kCpu, 0, array.ndim, code, bits, 1, shape, strides, 0}};
  void* tensor = nullptr;
  if (library.load()->api->import_object(managed, &tensor) != 0) throw Raised();
  return static_cast<PyObject*>(tensor);
}

void note_writes(PyObject* const* tensors, Size count, Call& call) {
  PyObject* const tuple = call.keep(PyTuple_New(count));
  for (Size i = 0; i < count; ++i) PyTuple_SET_ITEM(tuple, i, Py_NewRef(tensors[i]));
  call.keep(PyObject_CallOneArg(library.load()->increment_version, tuple));
}

}  // namespace restride::python::pytorch
