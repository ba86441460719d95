#define RESTRIDE_LOADS_NUMPY
#include "python/bindings.h"

NB_MODULE(_native, module) {
  using namespace restride::python;
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  restride::Name::intern_all();
  bind_settings(module);
  bind_operands(module);
  bind_arguments(module);
  bind_copy(module);
  bind_convert(module);
  bind_stack(module);
  bind_collate(module);
  bind_columns(module);
  bind_trees(module);
  bind_quantize(module);
  bind_host_pool(module);
  bind_block_cache(module);
  bind_turns(module);
  bind_warm_calls(module);
  bind_submit(module);
  bind_cuda_calls(module);
  bind_loan(module);
  bind_replay(module);
  bind_interop(module);
}
