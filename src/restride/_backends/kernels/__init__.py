"""Device kernels for strided copies and casts, in one source for OpenCL and CUDA.

`plan_copy` says what to launch, and `source` gives the text to build. A program depends on the
dtypes, the options, whether it scales, and whether elements are aligned. For a large copy on a GPU
it also depends on the sort of layout, which `Cell` describes. Shapes, strides, offsets and factors
are arguments.
"""

from restride._backends.kernels.plan import Launch, plan_copy
from restride._backends.kernels.program import GROUP_SIZE, float32_prelude, source
from restride._backends.kernels.walk import pack_offsets

__all__ = ["GROUP_SIZE", "Launch", "float32_prelude", "pack_offsets", "plan_copy", "source"]
