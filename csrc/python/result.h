// New arrays of each kind, on memory from the pool.
#pragma once

#include "interop/tensor.h"
#include "python/operand.h"

namespace restride::python {

enum class Kind { Tensor, NumPy, Torch };

// Whether arrays of this kind can have that type, and may be made now.
bool can_make(Kind kind, ElementType type, Call& call);

// Gives a dense `array` memory, and returns a new reference to its owner. Null, with no error set,
// if there is no memory.
PyObject* new_result(Kind kind, Operand& array);

// Memory that no other library can reach, for any number of Tensors. Likewise.
interop::Storage* new_private_storage(Size bytes);

// A new reference.
PyObject* new_tensor_in(interop::Storage* storage, Size offset, Operand& array);

// The memory behind results, which record and replay see. Any thread may call these.
void* allocate_result(size_t bytes) noexcept;
void release_result(void* block) noexcept;
PyObject* result_handler() noexcept;  // NumPy's capsule for those two

}  // namespace restride::python
