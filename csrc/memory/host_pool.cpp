#include "memory/host_pool.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <new>
#include <unordered_map>
#include <utility>

#include "memory/block_cache.h"
#include "memory/pages.h"
#include "platform/system.h"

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
    const bool is_new = !block;
    if (is_new) block = map(bytes, contents);
    if (!block) return nullptr;
    try {
      in_use_.emplace(block->memory, InUse{*block, is_new});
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
    return found == in_use_.end() ? 0 : found->second.block.used;
  }

  size_t claim_untouched(void* data) {
    const std::lock_guard lock(mutex);
    const auto found = in_use_.find(data);
    const bool is_untouched =
        found != in_use_.end() && std::exchange(found->second.is_untouched, false);
    return is_untouched ? found->second.block.used : 0;
  }

  // False if the block is not ours.
  bool release(void* data, bool may_keep) {
    std::unique_lock lock(mutex);
    const auto found = in_use_.find(data);
    if (found == in_use_.end()) return false;
    const Cache::Block block = found->second.block;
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
    carver_.trim();
  }

  Stats stats() {
    const std::lock_guard lock(mutex);
    return {cache_.allocated(), cache_.reserved()};
  }

  os::Mutex mutex;

 private:
  using Cache = BlockCache<char*>;

  struct InUse {
    Cache::Block block;
    bool is_untouched;
  };

  static void unmap(const Cache::Block& block) { pages::unmap(block.memory, block.bytes); }

  std::optional<Cache::Block> map(size_t bytes, Contents contents) {
    if (const auto outgrown = cache_.take_outgrown(bytes)) unmap(*outgrown);
    char* const memory = contents == Contents::Untouched ? pages::map(bytes) : carver_.map(bytes);
    Cache::Block block{memory, bytes, bytes};
    if (!block.memory) {
      shrink_idle_to(0);
      carver_.trim();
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
  pages::Carver carver_;
  std::unordered_map<void*, InUse> in_use_;
  size_t idle_limit_ = size_t{1} << 30;
};

// Never destroyed: arrays may be freed during exit. The lock is held across a fork, so that the
// child gets a consistent pool.
Pool* const pool = [] {
  const auto unlock = [] { pool->mutex.unlock(); };
  Pool* created = new Pool;
  os::at_fork([] { pool->mutex.lock(); }, unlock, unlock);
  return created;
}();

// It stands before each small block. Aligning by hand takes a third of the time of posix_memalign.
struct SmallHeader {
  void* from_malloc;
  size_t bytes;
};

SmallHeader* header_of(void* block) { return static_cast<SmallHeader*>(block) - 1; }

void* allocate_small(size_t bytes) {
  char* const start = static_cast<char*>(std::malloc(sizeof(SmallHeader) + kAlignment + bytes));
  if (!start) return nullptr;
  char* block = start + sizeof(SmallHeader);
  block += -reinterpret_cast<std::uintptr_t>(block) % kAlignment;
  new (header_of(block)) SmallHeader{start, bytes};
  return block;
}

void* allocate_block(size_t bytes, bool is_zeroed) {
  if (bytes > PTRDIFF_MAX) return nullptr;
  if (bytes >= kSmallestPooled) {
    return pool->allocate(round_up(bytes, kPage), is_zeroed ? Contents::Zeroed : Contents::Any);
  }
  void* const block = allocate_small(bytes);
  return block && is_zeroed ? std::memset(block, 0, bytes) : block;
}

}  // namespace

void* allocate(size_t bytes) noexcept { return allocate_block(bytes, false); }

void* allocate_zeroed(size_t bytes) noexcept { return allocate_block(bytes, true); }

void* reallocate(void* block, size_t bytes) noexcept {
  void* moved = allocate(bytes);
  if (!moved || !block) return moved;
  const size_t pooled = pool->size_of(block);
  std::memcpy(moved, block, std::min(pooled ? pooled : header_of(block)->bytes, bytes));
  release(block);
  return moved;
}

void release(void* block) noexcept {
  if (!block || (is_aligned(block, kPage) && pool->release(block, true))) return;
  std::free(header_of(block)->from_malloc);
}

size_t claim_untouched(void* block) noexcept {
  return is_aligned(block, kPage) ? pool->claim_untouched(block) : 0;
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
