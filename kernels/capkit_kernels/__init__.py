"""GPU kernels, each beside its plain PyTorch reference. This package knows tensors only.

Every op is a folder. Only its `kernel.py` needs Triton.
"""
