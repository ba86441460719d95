#include "call.h"

#include <pthread.h>

#include <cstdio>
#include <cstring>

#include "context.h"
#include "control.h"

// State is never destroyed: other threads may still be calling while the process exits.
std::mutex& driver_lock = *new std::mutex;
Refusal& sticky_error = *new Refusal{SUCCESS, ""};
std::string& last_explanation = *new std::string;
thread_local bool is_in_host_function = false;

namespace {

bool is_initialized = false;
bool is_forked_child = false;

void explain(const std::string& subject, const Refusal& refusal) {
  const char* name = name_of(refusal.status);
  last_explanation = subject + ": " + (name ? name : "error") + ": " + refusal.reason;
  if (!settings.quiet) fprintf(stderr, "CUDA test driver: %s\n", last_explanation.c_str());
}

std::string without_version(const char* symbol) {
  return std::string(symbol, strcspn(symbol, "_"));
}

void admit(const std::string& name, Needs needs) {
  REQUIRE(!is_in_host_function, NOT_PERMITTED, "a host function must not call CUDA");
  REQUIRE(!is_forked_child || name == "cuDriverGetVersion", NOT_INITIALIZED,
          "this process was forked after cuInit");
  if (needs >= Needs::INIT) REQUIRE(is_initialized, NOT_INITIALIZED, "cuInit has not succeeded");
  if (needs >= Needs::CONTEXT) current_context();
  if (needs >= Needs::HEALTH) require_health();
  fail_call_if_asked(name);
}

[[gnu::constructor]] void watch_forks() {
  pthread_atfork([] { driver_lock.lock(); }, [] { driver_lock.unlock(); },
                 [] {
                   is_forked_child = is_initialized;
                   driver_lock.unlock();
                 });
}

}  // namespace

void mark_initialized() { is_initialized = true; }

void poison(const Refusal& cause) {
  if (sticky_error.status != SUCCESS) return;
  sticky_error = cause;
  add_to_count("faults", NO_DEVICE_IN_PARTICULAR, 1);
  explain("the process is poisoned", cause);
}

void require_health() {
  if (sticky_error.status != SUCCESS) throw sticky_error;
}

Status run_call(const char* symbol, Needs needs, void (*invoke)(void*), void* body) {
  if (settings.skips_work) return SUCCESS;
  const std::string name = without_version(symbol);
  const std::lock_guard lock(driver_lock);
  add_to_count("calls", current_device_or_none(), 1);
  add_to_count(name, current_device_or_none(), 1);
  try {
    admit(name, needs);
    invoke(body);
    return SUCCESS;
  } catch (const Refusal& refusal) {
    // A sticky error was explained when it struck.
    if (refusal.status != NOT_READY && refusal.status != sticky_error.status) {
      add_to_count("refusals", current_device_or_none(), 1);
      explain(name, refusal);
    }
    return refusal.status;
  }
}

Handle new_handle() {
  static Handle last = 0x7e5700000000;
  return last += 16;
}
