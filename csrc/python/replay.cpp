// Sessions, schedules and arenas, and the functions that the PyTorch hook calls.
#include "memory/replay.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include "python/bindings.h"
#include "python/numpy_hook.h"

namespace restride::python {
namespace {

using replay::Source;
using Rows = nb::ndarray<const std::int64_t, nb::shape<-1, 3>, nb::c_contig, nb::device::cpu>;

// The core drops these without the GIL, so Python must not own them directly.
struct Arena {
  std::shared_ptr<replay::Arena> shared;
};
struct Schedule {
  std::shared_ptr<const replay::Schedule> shared;
};

// Entering and leaving are native, so that Ctrl-C cannot come between their parts.
struct Session {
  replay::Session core;
  nb::object numpy_hook;
};

// As `Core` in restride/memory/_replay/torch_hook.cpp.
const struct {
  void* (*serve)(size_t bytes);
  bool (*watch)(size_t bytes, void* block);
  bool (*release)(void* block);
  size_t (*served_size)(void* block);
} core_for_torch = {
    [](size_t bytes) { return replay::serve(Source::PyTorch, bytes, false); },
    [](size_t bytes, void* block) { return replay::watch(Source::PyTorch, bytes, block); },
    replay::release,
    replay::served_size,
};

void make_schedule(Schedule* self, const Rows& rows) {
  replay::Schedule slots(rows.shape(0));
  for (size_t i = 0; i < slots.size(); ++i) {
    // -1 and -2 become kNoPlace and kBorrowed.
    slots[i] = {{Source(rows(i, 0)), size_t(rows(i, 1))}, size_t(rows(i, 2))};
  }
  new (self) Schedule{std::make_shared<const replay::Schedule>(std::move(slots))};
}

void make_replay(Session* self, size_t log_limit, const std::vector<Schedule>& schedules,
                 const Arena& arena) {
  if (schedules.empty()) throw nb::value_error("a replay needs a schedule");
  replay::Schedules shared;
  for (const Schedule& schedule : schedules) shared.push_back(schedule.shared);
  new (self) Session{{log_limit, std::move(shared), arena.shared}, {}};
}

void enter(Session& session) {
  if (!session.core.begin()) throw std::runtime_error("a session can be entered only once");
  try {
    session.numpy_hook = hook_numpy();
  } catch (...) {
    session.core.end();
    throw;
  }
}

void leave(Session& session, const nb::args&) {
  session.core.end();
  const nb::object hook = std::move(session.numpy_hook);
  unhook_numpy(hook);
}

nb::bytes log_of(const Session& session) {
  std::vector<std::int64_t> rows;
  for (const auto& [request, freed_after] : session.core.log()) {
    rows.insert(rows.end(), {std::int64_t(request.source), std::int64_t(request.bytes),
                             freed_after == replay::kNotFreed ? -1 : std::int64_t(freed_after)});
  }
  return nb::bytes(rows.data(), rows.size() * sizeof(rows[0]));
}

nb::tuple counts_of(const Session& session) {
  const auto [hits, results, misses, elsewhere] = session.core.counts();
  return nb::make_tuple(hits.count, hits.bytes, results.count, results.bytes, misses.count,
                        misses.bytes, elsewhere.count, elsewhere.bytes);
}

}  // namespace

void bind_replay(nb::module_& module) {
  // A planned step keeps its arena for as long as its module lives, which may be past the exit.
  nb::set_leak_warnings(false);

  nb::class_<Arena>(module, "Arena")
      .def("__init__",
           [](Arena* self, size_t bytes) {
             new (self) Arena{std::make_shared<replay::Arena>(bytes)};
           })
      .def_prop_ro("size", [](const Arena& self) { return self.shared->size(); })
      .def_prop_ro("is_occupied", [](const Arena& self) { return self.shared->is_occupied(); });

  nb::class_<Schedule>(module, "Schedule").def("__init__", make_schedule);

  nb::class_<Session>(module, "Session")
      .def("__init__", [](Session* self,
                          size_t log_limit) { new (self) Session{replay::Session(log_limit), {}}; })
      .def("__init__", make_replay)
      .def("__enter__", enter, nb::lock_self())
      .def("__exit__", leave, nb::lock_self())
      .def("log", log_of)
      .def("counts", counts_of)
      .def_prop_ro("request_count", [](const Session& self) { return self.core.request_count(); })
      .def_prop_ro("followed", [](const Session& self) { return self.core.followed(); });

  module.def("thread_has_session", [] { return replay::thread_has_session(); });
  module.def("core_for_torch", [] { return reinterpret_cast<std::uintptr_t>(&core_for_torch); });
}

}  // namespace restride::python
