// Linux and macOS.
#ifndef _WIN32

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <exception>
#include <thread>

#include "platform/system.h"

#ifdef __APPLE__
#include <sys/sysctl.h>
#endif
#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace restride::os {
namespace {

using std::size_t;

size_t configured(int name) { return std::max(sysconf(name), 0L); }

char* map_at(char* data, size_t bytes, int flags) {
  void* const start =
      mmap(data, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
  return start == MAP_FAILED ? nullptr : static_cast<char*>(start);
}

void name_this_thread() {
#if defined(__APPLE__)
  pthread_setname_np("restride");
#elif defined(__linux__)
  pthread_setname_np(pthread_self(), "restride");
#endif
}

#ifdef __APPLE__
size_t hardware(const char* name) {
  std::uint64_t value = 0;  // a narrower value fills its low end
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
}
#endif

}  // namespace

size_t page_size() noexcept { return configured(_SC_PAGESIZE); }

#if defined(__APPLE__)
size_t cache_line_size() noexcept { return hardware("hw.cachelinesize"); }

// Apple's cores share this cache in clusters. Level 0 is the fastest kind of core.
size_t second_level_cache_size() noexcept {
  const size_t cores = hardware("hw.perflevel0.cpusperl2");
  return cores ? hardware("hw.perflevel0.l2cachesize") / cores : hardware("hw.l2cachesize");
}
#elif defined(_SC_LEVEL2_CACHE_SIZE)
size_t cache_line_size() noexcept { return configured(_SC_LEVEL1_DCACHE_LINESIZE); }
size_t second_level_cache_size() noexcept { return configured(_SC_LEVEL2_CACHE_SIZE); }
#else
size_t cache_line_size() noexcept { return 0; }
size_t second_level_cache_size() noexcept { return 0; }
#endif

int available_cpus() noexcept {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return static_cast<int>(std::max(1u, std::thread::hardware_concurrency()));
}

char* map(size_t bytes) noexcept { return map_at(nullptr, bytes, 0); }

void unmap(char* data, size_t bytes) noexcept { munmap(data, bytes); }

#ifdef __linux__
bool has_huge_pages() noexcept { return true; }

void prefer_huge_pages(char* data, size_t bytes) noexcept { madvise(data, bytes, MADV_HUGEPAGE); }

bool discard(char* data, size_t bytes) noexcept { return madvise(data, bytes, MADV_DONTNEED) == 0; }

void populate(char* data, size_t bytes) noexcept {
  constexpr int kPopulateWrite = 23;  // older headers lack it, and kernels before 5.14 refuse it
  madvise(data, bytes, kPopulateWrite);
}
#else
bool has_huge_pages() noexcept { return false; }

void prefer_huge_pages(char*, size_t) noexcept {}

// Here madvise is only a hint, so new pages take the place of the old.
bool discard(char* data, size_t bytes) noexcept { return map_at(data, bytes, MAP_FIXED); }

void populate(char*, size_t) noexcept {}
#endif

void trim_heap() noexcept {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

bool start_worker(void (*serve)(void*), void* argument) noexcept {
  // The thread inherits this mask.
  sigset_t blocked, previous;
  sigfillset(&blocked);
  for (int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_SETMASK, &blocked, &previous);
  bool has_started = true;
  try {
    std::thread([=] { name_this_thread(), serve(argument); }).detach();
  } catch (const std::exception&) {
    has_started = false;
  }
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  return has_started;
}

void at_fork(void (*before)(), void (*in_parent)(), void (*in_child)()) noexcept {
  pthread_atfork(before, in_parent, in_child);
}

void sleep_forever() noexcept {
  for (;;) pause();
}

}  // namespace restride::os

#endif
