#ifdef _WIN32

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <exception>
#include <thread>
#include <vector>

#include "platform/system.h"

namespace restride::os {
namespace {

using std::size_t;

CACHE_DESCRIPTOR data_cache(int level) {
  DWORD bytes = 0;
  GetLogicalProcessorInformation(nullptr, &bytes);
  std::vector<SYSTEM_LOGICAL_PROCESSOR_INFORMATION> parts(bytes / sizeof parts[0]);
  if (!GetLogicalProcessorInformation(parts.data(), &bytes)) return {};
  for (const auto& part : parts) {
    if (part.Relationship == RelationCache && part.Cache.Level == level &&
        part.Cache.Type != CacheInstruction) {
      return part.Cache;
    }
  }
  return {};
}

}  // namespace

size_t page_size() noexcept {
  SYSTEM_INFO system;
  GetSystemInfo(&system);
  return system.dwPageSize;
}

size_t cache_line_size() noexcept { return data_cache(1).LineSize; }

size_t second_level_cache_size() noexcept { return data_cache(2).Size; }

int available_cpus() noexcept {
  // A mask covers one group of 64, so it counts only if it takes some CPUs away.
  DWORD_PTR allowed = 0, all = 0;
  if (GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) && allowed && allowed != all) {
    return __builtin_popcountll(allowed);
  }
  const DWORD count = GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
  return count ? static_cast<int>(count) : 1;
}

// The pages count against the commit limit from now on, so a later touch cannot fail.
char* map(size_t bytes) noexcept {
  return static_cast<char*>(VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE));
}

void unmap(char* data, size_t) noexcept { VirtualFree(data, 0, MEM_RELEASE); }

// Large pages need a privilege that users lack.
bool has_huge_pages() noexcept { return false; }

void prefer_huge_pages(char*, size_t) noexcept {}

// Decommitting would give zeros, but committing again may fail.
bool discard(char* data, size_t bytes) noexcept {
  VirtualAlloc(data, bytes, MEM_RESET, PAGE_READWRITE);
  VirtualUnlock(data, bytes);  // pages that were not locked leave the working set
  return false;
}

void populate(char*, size_t) noexcept {}

void trim_heap() noexcept {}

bool start_worker(void (*serve)(void*), void* argument) noexcept {
  try {
    std::thread(serve, argument).detach();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

void at_fork(void (*)(), void (*)(), void (*)()) noexcept {}

void sleep_forever() noexcept {
  for (;;) Sleep(INFINITE);
}

// Each of the system's types is one pointer, which starts as null.
void Mutex::lock() noexcept { AcquireSRWLockExclusive(PSRWLOCK(&state_)); }

void Mutex::unlock() noexcept { ReleaseSRWLockExclusive(PSRWLOCK(&state_)); }

void Condition::wait(std::unique_lock<Mutex>& lock) noexcept {
  SleepConditionVariableSRW(PCONDITION_VARIABLE(&state_), PSRWLOCK(&lock.mutex()->state_), INFINITE,
                            0);
}

void Condition::notify_one() noexcept { WakeConditionVariable(PCONDITION_VARIABLE(&state_)); }

void Condition::notify_all() noexcept { WakeAllConditionVariable(PCONDITION_VARIABLE(&state_)); }

}  // namespace restride::os

#endif
