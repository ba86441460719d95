// Settings, injected failures and counters. README.md lists them.
#pragma once

#include <cstdint>
#include <string>

#include "status.h"

#define FOR_EACH_SETTING(X)         \
  X(devices, 2)                     \
  X(driver_version, 13050)          \
  X(architecture, 80)               \
  X(architecture_step, 10)          \
  X(init_error, 0)                  \
  X(memory_limit, int64_t{8} << 30) \
  X(pinned_limit, int64_t{8} << 30) \
  X(peer_access, 1)                 \
  X(polls, 8)                       \
  X(patience_ms, 60000)             \
  X(pageable_blocks, 1)             \
  X(free_stalls, 0)                 \
  X(skips_work, 0)                  \
  X(quiet, 0)

struct Settings {
#define X(name, initial) int64_t name = from_environment(#name, initial);
  FOR_EACH_SETTING(X)
#undef X
  static int64_t from_environment(const char* name, int64_t initial);
};

extern Settings settings;

constexpr int NO_DEVICE_IN_PARTICULAR = -1;
void add_to_count(const std::string& name, int device, int64_t amount);
int64_t count_of(const std::string& name, int device);

void fail_call_if_asked(const std::string& name);

// What the copy, fill or launch that is being queued is to fail with, or SUCCESS.
Status take_command_failure();
