// Finds what _copy/warm.py has prepared for a call on a device. The key of a call is all that its
// checks and its plan depend on: each array's kind, device, layout and alignment, and the options.
#include <cstring>

#include "interop/tensor.h"
#include "python/pytorch.h"
#include "python/turn.h"

namespace restride::python {
namespace {

constexpr std::uintptr_t kAlignment = 16;  // BUFFER_ALIGNMENT

const Name kDevice = "opened_device", kStreams = "external_streams";
PyObject* warm_calls;  // set during the import

class Key {
 public:
  Key() {}

  void add_bytes(const void* bytes, size_t count) {
    if (size_ + count <= sizeof bytes_) std::memcpy(bytes_ + size_, bytes, count);
    size_ += count;
  }

  template <class... Values>
  void add(Values... values) {
    (add_bytes(&values, sizeof values), ...);
  }

  // Null if it is too long.
  PyObject* finish(Call& call) const {
    if (size_ > sizeof bytes_) return nullptr;
    return call.keep(PyBytes_FromStringAndSize(bytes_, Py_ssize_t(size_)));
  }

 private:
  size_t size_ = 0;
  char bytes_[512];
};

// Numbers, text and sequences of them count by value, and so 1, 1.0 and True differ. All else
// counts by its address: Python prepares a call only for objects that never change, and keeps them
// alive.
bool add_option(PyObject* option, int depth, Key& key, Call& call) {
  if (PyUnicode_CheckExact(option)) {
    Py_ssize_t size;
    const char* const text = PyUnicode_AsUTF8AndSize(option, &size);
    if (!text) return PyErr_Clear(), false;
    key.add('s', size), key.add_bytes(text, size_t(size));
  } else if (PyFloat_CheckExact(option)) {
    key.add('f', PyFloat_AS_DOUBLE(option));
  } else if (PyLong_CheckExact(option)) {
    int overflow;
    key.add('i', PyLong_AsLongLongAndOverflow(option, &overflow));
    return !overflow;
  } else if (PyTuple_CheckExact(option) || PyList_CheckExact(option)) {
    PyObject* const items = PyList_Check(option) ? call.keep(PyList_AsTuple(option)) : option;
    const Py_ssize_t count = PyTuple_GET_SIZE(items);
    if (depth > 1 || count > NPY_MAXDIMS) return false;
    key.add(items == option ? 't' : 'l', char(count));
    for (Py_ssize_t i = 0; i < count; ++i) {
      if (!add_option(PyTuple_GET_ITEM(items, i), depth + 1, key, call)) return false;
    }
  } else {
    key.add('o', option);
  }
  return true;
}

interop::Storage* storage_of(PyObject* array) {
  return is_tensor(array) ? reinterpret_cast<interop::Tensor*>(array)->storage : nullptr;
}

bool is_on_device(PyObject* array) {
  const interop::Storage* const storage = storage_of(array);
  return storage ? !dlpack::is_host(storage->device_type) : pytorch::is_on_gpu(array);
}

// Only its address is of use.
const void* identity_of(interop::Storage* storage, PyObject* attribute) {
  PyObject* const value = checked(PyObject_GetAttr(interop::as_object(storage), attribute));
  Py_DECREF(value);
  return value;
}

bool add_layout(ElementType type, int ndim, const void* shape, const void* strides, Key& key) {
  static_assert(sizeof(Size) == sizeof(npy_intp));
  key.add(type.scalar, type.is_swapped, char(ndim));
  key.add_bytes(shape, ndim * sizeof(Size)), key.add_bytes(strides, ndim * sizeof(Size));
  return type.scalar != Scalar::Bytes;
}

// What a prepared call is given for one array: a PyTorch tensor on a GPU goes by its aligned
// address.
struct Side {
  PyObject* array;
  PyObject* memory = Py_None;  // keeps that address valid
};

bool add_array(Side& side, bool is_source, Key& key, Call& call) {
  if (side.array == Py_None) return key.add('-'), true;
  if (interop::Storage* const storage = storage_of(side.array)) {
    auto* const tensor = reinterpret_cast<interop::Tensor*>(side.array);
    if (dlpack::is_host(storage->device_type)) {
      key.add('h', tensor->is_readonly);
    } else {
      const void* const device = identity_of(storage, kDevice);  // each lasts for good
      if (device == Py_None || identity_of(storage, kStreams) != Py_None) return false;
      key.add('d', tensor->is_readonly, device, char(std::uintptr_t(tensor->offset) % kAlignment));
    }
    return add_layout(element_type_of(tensor->dtype), tensor->ndim(), tensor->shape(),
                      tensor->strides(), key);
  }
  Operand array;
  pytorch::OnGpu gpu;
  if (PyArray_Check(side.array) ? !read_operand(side.array, array, call)
                                : !pytorch::read(side.array, array, call, &gpu)) {
    return false;
  }
  key.add(array.is_torch ? 'p' : 'n', array.is_writable, gpu.ordinal);
  if (gpu.memory) {
    const auto address = reinterpret_cast<std::uintptr_t>(array.data);
    key.add(char(address % kAlignment));
    side = {call.keep(PyLong_FromUnsignedLongLong(address - address % kAlignment)), gpu.memory};
  } else if (array.is_torch && is_source && array.count()) {  // so that it is not read again
    Py_INCREF(array.dtype);
    side.array = call.keep(PyArray_NewFromDescr(&PyArray_Type, array.dtype, array.ndim, array.shape,
                                                array.strides, array.data, 0, nullptr));
  }
  return add_layout(array.type, array.ndim, array.shape, array.strides, key);
}

PyObject* find_key(Side& dst, Side& src, PyObject* options, Call& call) {
  if (!is_on_device(src.array) && !is_on_device(dst.array) &&
      !(dst.array == Py_None && is_tensor(src.array))) {  // the options name the device
    return nullptr;
  }
  if (storage_of(src.array) && storage_of(src.array) == storage_of(dst.array)) return nullptr;
  Key key;
  const bool is_plain = add_option(options, 0, key, call) && add_array(dst, false, key, call) &&
                        add_array(src, true, key, call);
  return is_plain ? key.finish(call) : nullptr;
}

PyObject* key_of_call(PyObject* const* args, Call& call) {
  Side dst{args[0]}, src{args[1]};
  return find_key(dst, src, args[2], call);
}

PyObject* call_if_warm(PyObject* const* args, Call& call) {
  Side dst{args[0]}, src{args[1]};
  PyObject* const key = find_key(dst, src, args[2], call);
  PyObject* const prepared = key ? PyObject_GetItem(warm_calls, key) : nullptr;
  if (!prepared) {
    if (key && !PyErr_ExceptionMatches(PyExc_KeyError)) throw Raised();
    return PyErr_Clear(), nullptr;
  }
  if (call.keep(prepared) == Py_None) return nullptr;
  if ((is_tensor(args[0]) || is_tensor(args[1])) && !begin_turn(args[0], args[1], call)) {
    return nullptr;
  }
  const bool is_pytorchs = dst.memory != Py_None || src.memory != Py_None;
  PyObject* const kept = is_pytorchs ? call.keep(PyTuple_Pack(2, dst.memory, src.memory)) : Py_None;
  PyObject* const arguments[] = {dst.array, src.array, args[3], kept};
  PyObject* const result = call.keep(PyObject_Vectorcall(prepared, arguments, 4, nullptr));
  if (result != Py_None && dst.memory != Py_None) pytorch::note_writes(args, 1, call);
  return result;
}

}  // namespace

void bind_warm_calls(nb::module_& module) {
  warm_calls = nb::dict().release().ptr();
  module.attr("warm_calls") = nb::handle(warm_calls);
  add_function<key_of_call, 3>(module, "key_of_call");
  add_function<call_if_warm, 4>(module, "call_if_warm");
}

}  // namespace restride::python
