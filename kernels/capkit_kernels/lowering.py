"""A model calls its ops through a `Lowering`, so that one definition runs as torch, Triton or plugin nodes."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from capkit_kernels.dlgm.reference import dlgm
from capkit_kernels.lcpm.reference import lcpm


class Lowering(NamedTuple):
    dlgm: Callable[..., Tensor]
    lcpm: Callable[..., Tensor]


REFERENCE = Lowering(dlgm, lcpm)


def triton_lowering() -> Lowering:
    from capkit_kernels.dlgm import kernel as dlgm_kernel
    from capkit_kernels.lcpm import kernel as lcpm_kernel

    return Lowering(dlgm_kernel.dlgm, lcpm_kernel.lcpm)
