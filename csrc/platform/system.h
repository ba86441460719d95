// All that the core asks of the operating system. posix.cpp and windows.cpp provide it, and no
// other file may ask which system it is on.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <mutex>

namespace restride::os {

// All sizes are in bytes. Those of the cache are 0 if the system does not say.
std::size_t page_size() noexcept;
std::size_t cache_line_size() noexcept;
std::size_t second_level_cache_size() noexcept;

// CPUs that the calling thread may run on.
int available_cpus() noexcept;

// Zeroed private pages, or null. Ranges start and end at a page, here and below.
char* map(std::size_t bytes) noexcept;
void unmap(char* data, std::size_t bytes) noexcept;
// Whether the system backs aligned ranges with huge pages. Only then may a map be unmapped in
// parts.
bool has_huge_pages() noexcept;
void prefer_huge_pages(char* data, std::size_t bytes) noexcept;
// Frees the memory behind a range, which stays mapped. True if it now reads as zeros.
bool discard(char* data, std::size_t bytes) noexcept;
// Takes the page faults of a first write now, where the system can take them all in one.
void populate(char* data, std::size_t bytes) noexcept;
// Returns malloc's idle memory to the system, where malloc would keep it.
void trim_heap() noexcept;

// A thread that never ends, and that leaves signals such as Ctrl-C to Python's threads. False if
// the system has no more threads to give.
bool start_worker(void (*serve)(void*), void* argument) noexcept;
// Any of them may be null. A system without fork never calls them.
void at_fork(void (*before)(), void (*in_parent)(), void (*in_child)()) noexcept;
[[noreturn]] void sleep_forever() noexcept;

#ifdef _WIN32
// The system's own. MinGW's are built from kernel objects, and wake a thread too late to help with
// a copy of a few MiB.
class Mutex {
 public:
  void lock() noexcept;
  void unlock() noexcept;

 private:
  friend class Condition;
  void* state_ = nullptr;
};

class Condition {
 public:
  void wait(std::unique_lock<Mutex>& lock) noexcept;
  void notify_one() noexcept;
  void notify_all() noexcept;

 private:
  void* state_ = nullptr;
};
#else
using Mutex = std::mutex;
using Condition = std::condition_variable;
#endif

}  // namespace restride::os
