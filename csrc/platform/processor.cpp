#include "platform/processor.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace restride {

Processor detect_processor() {
  Processor found{};
#if defined(__x86_64__)
  unsigned signature = 0, unused = 0, features = 0;
  __get_cpuid(1, &signature, &unused, &features, &unused);
  found.has_avx2 = __builtin_cpu_supports("avx2") && (features & bit_F16C);
  found.has_avx512 = found.has_avx2 && __builtin_cpu_supports("avx512f") &&
                     __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                     __builtin_cpu_supports("avx512vl");
  found.is_intel = __builtin_cpu_is("intel");
  // Skylake, Cascade Lake and Cooper Lake servers: family 6, model 0x55.
  found.has_slow_streaming_stores = found.is_intel && (signature & 0xF0FF0) == 0x50650;
#endif
#ifdef _SC_LEVEL2_CACHE_SIZE
  found.second_level_cache = std::max(sysconf(_SC_LEVEL2_CACHE_SIZE), 0L);
#endif
  return found;
}

int available_cpus() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return static_cast<int>(std::max(1u, std::thread::hardware_concurrency()));
}

}  // namespace restride
