// The pools' policy for memory that Python allocates. A block is the tuple (memory, bytes, used).
// Each call is one step, which neither another thread nor Ctrl-C can split.
#include "memory/block_cache.h"

#include <nanobind/stl/pair.h>

#include "python/bindings.h"

namespace restride::python {
namespace {

using Cache = BlockCache<nb::object>;

void hand_out(const Cache::Block& block, nb::handle loan) {
  loan.attr("value") = nb::make_tuple(block.memory, block.bytes, block.used);
}

nb::object memory_of(const std::optional<Cache::Block>& block) {
  return block ? block->memory : nb::none();
}

bool take(Cache& cache, size_t bytes, size_t capacity, nb::handle loan) {
  const auto block = cache.take(bytes, cache.reserved() > capacity / 2);
  if (block) hand_out(*block, loan);
  return block.has_value();
}

void add(Cache& cache, nb::object memory, size_t bytes, nb::handle loan) {
  const Cache::Block block{memory, bytes, bytes};
  hand_out(block, loan);
  cache.lend(block);
}

// Null if there is none. Waiting for the list lets go of the cache, so others may empty it first.
nb::object pop(nb::list blocks) {
  const nb::ft_object_guard guard(blocks);
  return blocks.size() ? blocks.attr("pop")() : nb::object();
}

void put_back(Cache& cache, nb::list blocks) {
  while (const nb::object given = pop(blocks)) {
    const Cache::Block block{given[0], nb::cast<size_t>(given[1]), nb::cast<size_t>(given[2])};
    cache.recall(block);
    cache.keep(block);
  }
}

}  // namespace

void bind_block_cache(nb::module_& module) {
  nb::class_<Cache>(module, "BlockCache")
      .def(nb::init<>())
      .def("__init__", [](Cache* self, double period) { new (self) Cache(Cache::Seconds(period)); })
      .def("take", take, nb::lock_self())
      .def("add", add, nb::lock_self())
      .def("put_back", put_back, nb::lock_self())
      .def(
          "take_outgrown",
          [](Cache& cache, size_t bytes) { return memory_of(cache.take_outgrown(bytes)); },
          nb::lock_self())
      .def(
          "take_surplus",
          [](Cache& cache, size_t limit) { return memory_of(cache.take_surplus(limit)); },
          nb::lock_self())
      .def(
          "stats", [](Cache& cache) { return std::pair(cache.allocated(), cache.reserved()); },
          nb::lock_self());
}

}  // namespace restride::python
