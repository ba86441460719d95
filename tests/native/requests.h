// What the servers read from their standard input. Its end is theirs.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "copy/copy.h"

namespace restride {

inline void read_bytes(void* into, Size bytes) {
  if (bytes && std::fread(into, bytes, 1, stdin) != 1) std::exit(0);
}

inline Size read_number() {
  std::int64_t number;
  read_bytes(&number, sizeof number);
  return number;
}

inline ElementType read_type() {
  return {Scalar(read_number()), read_number(), read_number() != 0};
}

inline void read_settings(Settings& settings) {
  settings.threads = static_cast<int>(read_number());
  for (const TuningField& field : kTuningFields) settings.tuning.*field.value = read_number();
}

inline Settings settings_for(int argc, char** argv) {
  Settings settings;
  settings.follows_affinity = false;
  settings.kernels = argc == 2 ? find_kernels(argv[1]) : nullptr;
  if (settings.kernels) return settings;
  std::fprintf(stderr, "usage: %s ISA, with one that this processor has\n", argv[0]);
  std::exit(2);
}

}  // namespace restride
