#include "python/numpy_hook.h"

#include <algorithm>
#include <cstring>
#include <memory>

namespace restride::python {
namespace {

constexpr const char* kCapsuleName = "mem_handler";

void* hooked_malloc(void* context, size_t bytes) {
  const auto& [source, heap] = *static_cast<HookedAllocator*>(context);
  if (void* block = replay::serve(source, bytes, false)) return block;
  void* block = heap.malloc(heap.ctx, bytes);
  replay::watch(source, bytes, block);
  return block;
}

void* hooked_calloc(void* context, size_t count, size_t size) {
  const auto& [source, heap] = *static_cast<HookedAllocator*>(context);
  size_t bytes;
  if (__builtin_mul_overflow(count, size, &bytes)) return nullptr;
  if (void* block = replay::serve(source, bytes, true)) return block;
  void* block = heap.calloc(heap.ctx, count, size);
  replay::watch(source, bytes, block);
  return block;
}

// A block that is resized leaves the plan for the heap, which can often grow it without a copy.
void* hooked_realloc(void* context, void* block, size_t bytes) {
  const PyDataMemAllocator& heap = static_cast<HookedAllocator*>(context)->heap;
  const size_t old_bytes = replay::served_size(block);
  if (!old_bytes) {
    replay::release(block);
    return heap.realloc(heap.ctx, block, bytes);
  }
  // Not `malloc`: NumPy may resize without the GIL, which its own `malloc` needs.
  void* moved = heap.realloc(heap.ctx, nullptr, std::max<size_t>(bytes, 1));
  if (!moved) return nullptr;
  std::memcpy(moved, block, std::min(old_bytes, bytes));
  replay::release(block);
  return moved;
}

// NumPy may give a wrong size here, so only the address is trusted.
void hooked_free(void* context, void* block, size_t bytes) {
  const PyDataMemAllocator& heap = static_cast<HookedAllocator*>(context)->heap;
  if (!replay::release(block)) heap.free(heap.ctx, block, bytes);
}

// Its capsule owns it, and every array that it has allocated holds the capsule.
struct Hook {
  PyDataMem_Handler handler;
  HookedAllocator allocator;
  nb::object previous;
};

Hook* hook_in(PyObject* capsule) { return static_cast<Hook*>(PyCapsule_GetContext(capsule)); }

nb::object checked(PyObject* object) {
  if (!object) throw nb::python_error();
  return nb::steal(object);
}

}  // namespace

PyDataMemAllocator HookedAllocator::for_numpy() {
  return {this, hooked_malloc, hooked_calloc, hooked_realloc, hooked_free};
}

// The handler is a context variable. Python 3.11 may collect garbage while it sets one, and crashes
// if a finaliser or a signal handler then sets one too. Later Pythons wait with that.
PyObject* swap_numpy_handler(PyObject* handler) {
  const bool has_paused = PY_VERSION_HEX < 0x030C0000 && PyGC_Disable();
  PyObject* const previous = PyDataMem_SetHandler(handler);
  if (has_paused) PyGC_Enable();
  return previous;
}

nb::object hook_numpy() {
  const nb::object previous = checked(PyDataMem_GetHandler());
  const auto* handler =
      static_cast<PyDataMem_Handler*>(PyCapsule_GetPointer(previous.ptr(), kCapsuleName));
  if (!handler) throw nb::python_error();
  if (handler->allocator.malloc == hooked_malloc) return {};

  std::unique_ptr<Hook> hook(
      new Hook{{"restride_replay", 1, {}}, {replay::Source::NumPy, handler->allocator}, previous});
  hook->handler.allocator = hook->allocator.for_numpy();
  const nb::object capsule = checked(
      PyCapsule_New(&hook->handler, kCapsuleName, [](PyObject* self) { delete hook_in(self); }));
  PyCapsule_SetContext(capsule.ptr(), hook.release());
  checked(swap_numpy_handler(capsule.ptr()));
  return capsule;
}

// A generator may be closed in another context. Its own then keeps the hook, which does no harm.
void unhook_numpy(nb::handle hook) {
  if (!hook || !checked(PyDataMem_GetHandler()).is(hook)) return;
  checked(swap_numpy_handler(hook_in(hook.ptr())->previous.ptr()));
}

}  // namespace restride::python
