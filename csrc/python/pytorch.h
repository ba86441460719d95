// Ordinary PyTorch tensors on the host, by way of DLPack's C exchange API. Nothing here imports
// PyTorch or links to it.
#pragma once

#include "python/operand.h"

namespace restride::python::pytorch {

// Where a tensor is, if not on the host.
struct OnGpu {
  int ordinal = -1;
  PyObject* memory = nullptr;  // its storage, which the call keeps
};

// False for any other object, and for a tensor that is unusual, or that autograd, a tracer, a mode
// or a transform follows. One on a GPU is read only for a caller that gives `gpu`.
bool read(PyObject* object, Operand& operand, Call& call, OnGpu* gpu = nullptr);

// A quick look, which says nothing about whether it can be read.
bool is_on_gpu(PyObject* object);

// Likewise, for a caller that gives no gradient anyway. Unless it `holds` the memory, that stays
// only until the GIL is next released, which any call into PyTorch may do.
bool read_data(PyObject* object, Operand& operand, Call& call, bool holds, OnGpu* gpu = nullptr);

// Whether PyTorch has been imported, and nothing follows this thread's operations.
bool is_ready(Call& call);

bool has_type(ElementType type);

// The rest may be called once it is ready.

// As `new_result`, for a type that PyTorch has.
PyObject* new_tensor(Operand& array);

// Lets autograd notice that tensors which it saved have changed.
void note_writes(PyObject* const* tensors, Size count, Call& call);

}  // namespace restride::python::pytorch
