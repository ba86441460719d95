"""NVIDIA GPUs, and all that Restride knows of CUDA. Each device works in its primary context.

`sharing` and `monitor` need no package. The other files need cuda-bindings.
"""
