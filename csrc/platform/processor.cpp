#include "platform/processor.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace restride {

// __builtin_cpu_supports would need a runtime library that Clang does not link on every system.
Processor detect_processor() {
  Processor found{};
#if defined(__x86_64__)
  unsigned vendor = 0, signature = 0, features = 0, extended = 0, saved = 0, unused = 0;
  __get_cpuid(0, &unused, &vendor, &unused, &unused);
  __get_cpuid(1, &signature, &unused, &features, &unused);
  __get_cpuid_count(7, 0, &unused, &extended, &unused, &unused);
  // The registers that the system saves when it switches threads.
  constexpr unsigned kYmm = 0x6, kZmm = 0xE0;
  if (features & bit_OSXSAVE) asm volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  found.has_avx2 = has(saved, kYmm) && has(features, bit_AVX | bit_F16C) && has(extended, bit_AVX2);
  found.has_avx512 = found.has_avx2 && has(saved, kZmm) &&
                     has(extended, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  found.is_intel = vendor == signature_INTEL_ebx;
  // Skylake, Cascade Lake and Cooper Lake servers: family 6, model 0x55.
  found.has_slow_streaming_stores = found.is_intel && (signature & 0xF0FF0) == 0x50650;
#endif
  return found;
}

}  // namespace restride
