// PyTorch's CPU allocator, with Restride's record and replay in front of it. torch_hook.py
// compiles this against the installed PyTorch, whose C++ interface changes between versions.
#include <c10/core/CPUAllocator.h>

#include <mutex>

namespace {

// As `core_for_torch` in csrc/python/replay.cpp; csrc/memory/replay.h has the contract.
struct Core {
  void* (*serve)(size_t bytes);
  bool (*watch)(size_t bytes, void* block);
  bool (*release)(void* block);
  size_t (*served_size)(void* block);
};

Core core;
c10::Allocator* heap;  // the allocator that was there before
c10::DeleterFnPtr heap_deleter;

// oneDNN frees through whichever allocator is current, so this also gets the heap's blocks.
void release(void* block) {
  // The profiler hears first: after the release, another thread may report the same address.
  if (core.served_size(block)) c10::profiledCPUMemoryReporter().Delete(block);
  if (!core.release(block)) heap_deleter(block);
}

bool is_plain(const c10::DataPtr& pointer) {
  return pointer.get() == pointer.get_context() && pointer.get_deleter() == heap_deleter;
}

class Hook final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (void* block = core.serve(bytes)) {
      c10::DataPtr pointer(block, block, release, c10::Device(c10::DeviceType::CPU));
      c10::profiledCPUMemoryReporter().New(block, bytes);
      return pointer;
    }
    // A block that nobody watches keeps the heap's own deleter, and never comes here again.
    c10::DataPtr pointer = heap->allocate(bytes);
    if (is_plain(pointer) && core.watch(bytes, pointer.get())) {
      static_cast<void>(pointer.compare_exchange_deleter(heap_deleter, release));
    }
    return pointer;
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* dst, const void* src, size_t bytes) const override {
    default_copy_data(dst, src, bytes);
  }
};

}  // namespace

// Null, or why it cannot be installed. It stays for good, since its blocks may outlive anything.
extern "C" __attribute__((visibility("default"))) const char* restride_install(const Core* given) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (heap) return nullptr;
  c10::Allocator* const current = c10::GetCPUAllocator();
  heap_deleter = current->raw_deleter();
  if (!heap_deleter || !is_plain(current->allocate(64))) {
    return "another allocator is installed, and its blocks are not plain pointers";
  }
  core = *given;
  heap = current;
  Hook* const hook = new Hook;
  c10::SetCPUAllocator(hook);
  if (c10::GetCPUAllocator() == hook) return nullptr;
  heap = nullptr;
  return "another allocator is installed with a higher priority";
}
