// Host memory, aligned to 64 bytes. Large blocks are kept for reuse, so that a loop which makes
// and drops results takes no page faults. Any thread may call these.
#pragma once

#include <cstddef>
#include <memory>

namespace restride::host_pool {

// These three return null when the system has no more memory.
void* allocate(std::size_t bytes) noexcept;
void* allocate_zeroed(std::size_t bytes) noexcept;
void* reallocate(void* block, std::size_t bytes) noexcept;
void release(void* block) noexcept;

// If `block` is new from the system, and this is the first to ask, its size. Otherwise zero.
std::size_t claim_untouched(void* block) noexcept;

// Fresh pages that count in `stats`, but go straight back to the system.
void* allocate_unpooled(std::size_t bytes) noexcept;
void release_unpooled(void* block) noexcept;

struct Release {
  void operator()(char* block) const noexcept { release(block); }
};
using Block = std::unique_ptr<char, Release>;

// The most that idle blocks may add up to. The longest idle go back to the system first.
void set_idle_limit(std::size_t bytes) noexcept;
// Gives every idle block back to the system.
void trim() noexcept;

// Blocks under kSmallestPooled come from malloc, and are not counted.
constexpr std::size_t kSmallestPooled = 64 << 10;
struct Stats {
  std::size_t allocated;  // in use
  std::size_t reserved;   // in use or idle
};
Stats stats() noexcept;

}  // namespace restride::host_pool
