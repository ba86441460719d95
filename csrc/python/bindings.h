// Each part of the module adds its own functions to it.
#pragma once

#include "copy/copy.h"
#include "python/numpy_api.h"

namespace restride::python {

// Read and written with the GIL held.
extern Settings settings;

void bind_settings(nb::module_& module);
void bind_operands(nb::module_& module);
void bind_arguments(nb::module_& module);
void bind_copy(nb::module_& module);
void bind_convert(nb::module_& module);
void bind_stack(nb::module_& module);
void bind_collate(nb::module_& module);
void bind_columns(nb::module_& module);
void bind_trees(nb::module_& module);
void bind_quantize(nb::module_& module);
void bind_host_pool(nb::module_& module);
void bind_block_cache(nb::module_& module);
void bind_turns(nb::module_& module);
void bind_loan(nb::module_& module);
void bind_replay(nb::module_& module);
void bind_interop(nb::module_& module);

}  // namespace restride::python
