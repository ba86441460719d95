// Each part of the module adds its own functions to it.
#pragma once

#include "copy/copy.h"
#include "python/free_threading.h"

namespace restride::python {

// A call works from a copy. Without the GIL it may be taken in the midst of a change, which does no
// harm: each field is one word, and any mixture of old and new values is valid.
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
void bind_warm_calls(nb::module_& module);
void bind_submit(nb::module_& module);
void bind_cuda_calls(nb::module_& module);
void bind_loan(nb::module_& module);
void bind_replay(nb::module_& module);
void bind_interop(nb::module_& module);

}  // namespace restride::python
