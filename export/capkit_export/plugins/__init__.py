"""The Triton kernels as TensorRT plugins, compiled ahead of time, so that an engine needs no Python to run them."""

NAMESPACE = "capkit"
