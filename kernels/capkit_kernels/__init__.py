"""GPU kernels, each beside its plain PyTorch reference. This package knows tensors only.

Every op is a folder with `reference.py` and `kernel.py`. Only the latter needs Triton.
"""
