// NumPy arrays that own memory of the host pool, by way of a NumPy memory handler (NEP 49).
#include "memory/host_pool.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "python/numpy_hook.h"
#include "python/result.h"

namespace restride::python {

namespace {

HookedAllocator pool_allocator = {
    replay::Source::Restride,
    {
        nullptr,
        [](void*, size_t bytes) { return host_pool::allocate(bytes); },
        [](void*, size_t count, size_t size) { return host_pool::allocate_zeroed(count * size); },
        [](void*, void* block, size_t bytes) { return host_pool::reallocate(block, bytes); },
        [](void*, void* block, size_t) { host_pool::release(block); },
    },
};

PyDataMem_Handler pool_handler = {"restride", 1, pool_allocator.for_numpy()};

PyObject* pool_capsule;  // set during the import

// NumPy allocates from the pool while this lives, in this thread's context alone.
class PoolScope {
 public:
  PoolScope() {
    previous_ = nb::steal(swap_numpy_handler(pool_capsule));
    if (!previous_) throw nb::python_error();
  }
  ~PoolScope() { Py_XDECREF(swap_numpy_handler(previous_.ptr())); }

 private:
  nb::object previous_;
};

// `order` lists the axes, slowest first; an empty one means C order.
nb::object empty(const std::vector<npy_intp>& shape, nb::handle dtype,
                 const std::vector<size_t>& order) {
  if (!PyArray_DescrCheck(dtype.ptr())) throw nb::type_error("dtype must be a NumPy dtype");
  if (shape.size() > NPY_MAXDIMS) throw nb::value_error("an array has at most 64 axes");
  auto* descr = reinterpret_cast<PyArray_Descr*>(dtype.ptr());
  npy_intp strides[NPY_MAXDIMS];
  if (!order.empty()) {
    std::vector<size_t> axes(shape.size());
    for (size_t i = 0; i < axes.size(); ++i) axes[i] = i;
    if (!std::is_permutation(order.begin(), order.end(), axes.begin(), axes.end())) {
      throw nb::value_error("order must name each axis once");
    }
    size_t stride = PyDataType_ELSIZE(descr);  // if it overflows, NumPy refuses the shape
    for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
      strides[*axis] = static_cast<npy_intp>(stride);
      stride *= std::max<npy_intp>(shape[*axis], 1);
    }
  }
  const PoolScope scope;
  Py_INCREF(descr);
  PyObject* array =
      PyArray_NewFromDescr(&PyArray_Type, descr, static_cast<int>(shape.size()), shape.data(),
                           order.empty() ? nullptr : strides, nullptr, 0, nullptr);
  if (!array) throw nb::python_error();
  return nb::steal(array);
}

// A plain CPython function, which a daemon thread can unwind when it takes the GIL back at exit.
PyObject* trim_pool(PyObject*, PyObject*) {
  PyThreadState* const state = PyEval_SaveThread();
  host_pool::trim();
  PyEval_RestoreThread(state);
  Py_RETURN_NONE;
}

}  // namespace

void* allocate_result(size_t bytes) noexcept {
  return pool_handler.allocator.malloc(pool_handler.allocator.ctx, bytes);
}

void release_result(void* block) noexcept {
  pool_handler.allocator.free(pool_handler.allocator.ctx, block, 0);
}

PyObject* result_handler() noexcept { return pool_capsule; }

void bind_host_pool(nb::module_& module) {
  pool_capsule = PyCapsule_New(&pool_handler, "mem_handler", nullptr);
  if (!pool_capsule) throw nb::python_error();
  make_immortal(pool_capsule);  // every result refers to it
  module.def("empty", empty);
  module.def("set_pool_limit", [](size_t bytes) { host_pool::set_idle_limit(bytes); });
  static PyMethodDef trim{"trim_pool", trim_pool, METH_NOARGS, nullptr};
  module.attr("trim_pool") = nb::steal(PyCFunction_New(&trim, nullptr));
  module.def("pool_stats", [] {
    const host_pool::Stats stats = host_pool::stats();
    return std::pair(stats.allocated, stats.reserved);
  });
}

}  // namespace restride::python
