#include "memory/host_pool.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <new>
#include <unordered_map>

#include "memory/block_cache.h"
#include "memory/pages.h"

namespace restride::host_pool {
namespace {

using std::size_t;

constexpr size_t kAlignment = 64;
const size_t kPage = pages::size();

size_t round_up(size_t value, size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

bool is_aligned(const void* block, size_t alignment) {
  return (reinterpret_cast<std::uintptr_t>(block) & (alignment - 1)) == 0;
}

enum class Contents { Any, Zeroed, Untouched };

class Pool {
 public:
  char* allocate(size_t bytes, Contents contents) {
    std::unique_lock lock(mutex);
    auto block = contents == Contents::Untouched ? std::nullopt : cache_.take(bytes);
    const bool must_clear = block && contents == Contents::Zeroed;
    if (!block) block = map(bytes);
    if (!block) return nullptr;
    try {
      in_use_.emplace(block->memory, *block);
    } catch (const std::bad_alloc&) {
      cache_.recall(*block);
      unmap(*block);
      return nullptr;
    }
    shrink_idle_to(idle_limit_);
    lock.unlock();
    if (must_clear) pages::clear(block->memory, bytes);
    return block->memory;
  }

  // Zero if the block is not ours.
  size_t size_of(void* data) {
    const std::lock_guard lock(mutex);
    const auto found = in_use_.find(data);
    return found == in_use_.end() ? 0 : found->second.used;
  }

  // False if the block is not ours.
  bool release(void* data, bool may_keep) {
    std::unique_lock lock(mutex);
    const auto found = in_use_.find(data);
    if (found == in_use_.end()) return false;
    const Cache::Block block = found->second;
    in_use_.erase(found);
    cache_.recall(block);
    if (may_keep && block.bytes <= idle_limit_ && keep(block)) return true;
    lock.unlock();
    unmap(block);
    return true;
  }

  void set_idle_limit(size_t bytes) {
    const std::lock_guard lock(mutex);
    shrink_idle_to(idle_limit_ = bytes);
  }

  void trim() {
    const std::lock_guard lock(mutex);
    shrink_idle_to(0);
  }

  Stats stats() {
    const std::lock_guard lock(mutex);
    return {cache_.allocated(), cache_.reserved()};
  }

  std::mutex mutex;

 private:
  using Cache = BlockCache<char*>;

  static void unmap(const Cache::Block& block) { munmap(block.memory, block.bytes); }

  std::optional<Cache::Block> map(size_t bytes) {
    if (const auto outgrown = cache_.take_outgrown(bytes)) unmap(*outgrown);
    Cache::Block block{pages::map(bytes), bytes, bytes};
    if (!block.memory) {
      shrink_idle_to(0);
      block.memory = pages::map(bytes);
      if (!block.memory) return std::nullopt;
    }
    cache_.lend(block);
    return block;
  }

  bool keep(const Cache::Block& block) {
    try {
      cache_.keep(block);
    } catch (const std::bad_alloc&) {
      return false;
    }
    shrink_idle_to(idle_limit_);
    return true;
  }

  void shrink_idle_to(size_t bytes) {
    while (const auto block = cache_.take_surplus(bytes)) unmap(*block);
  }

  Cache cache_;
  std::unordered_map<void*, Cache::Block> in_use_;
  size_t idle_limit_ = size_t{1} << 30;
};

// Never destroyed: arrays may be freed during exit. The lock is held across a fork, so that the
// child gets a consistent pool.
Pool* const pool = [] {
  const auto unlock = [] { pool->mutex.unlock(); };
  Pool* created = new Pool;
  pthread_atfork([] { pool->mutex.lock(); }, unlock, unlock);
  return created;
}();

void* allocate_block(size_t bytes, bool is_zeroed) {
  if (bytes > PTRDIFF_MAX) return nullptr;
  if (bytes >= kSmallestPooled) {
    return pool->allocate(round_up(bytes, kPage), is_zeroed ? Contents::Zeroed : Contents::Any);
  }
  void* block = nullptr;
  if (posix_memalign(&block, kAlignment, std::max<size_t>(bytes, 1)) != 0) return nullptr;
  return is_zeroed ? std::memset(block, 0, bytes) : block;
}

}  // namespace

void* allocate(size_t bytes) noexcept { return allocate_block(bytes, false); }

void* allocate_zeroed(size_t bytes) noexcept { return allocate_block(bytes, true); }

void* reallocate(void* block, size_t bytes) noexcept {
  void* moved = allocate(bytes);
  if (!moved || !block) return moved;
  size_t kept = std::min(pool->size_of(block), bytes);
  if (!pool->size_of(block)) {
    // Only malloc knows how long its block is, so it brings the block to a known length.
    kept = std::clamp<size_t>(bytes, 1, kSmallestPooled);
    block = std::realloc(block, kept);
    if (!block) {
      release(moved);
      return nullptr;
    }
  }
  std::memcpy(moved, block, kept);
  release(block);
  return moved;
}

void release(void* block) noexcept {
  if (!is_aligned(block, kPage) || !pool->release(block, true)) std::free(block);
}

void* allocate_unpooled(size_t bytes) noexcept {
  if (bytes > PTRDIFF_MAX) return nullptr;
  return pool->allocate(round_up(std::max<size_t>(bytes, 1), kPage), Contents::Untouched);
}

void release_unpooled(void* block) noexcept { pool->release(block, false); }

void set_idle_limit(size_t bytes) noexcept { pool->set_idle_limit(bytes); }

void trim() noexcept { pool->trim(); }

Stats stats() noexcept { return pool->stats(); }

}  // namespace restride::host_pool
