"""The memory in which a graph runtime keeps its buffers: the interface, and the CPU's version of it."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

# Contiguous arrays on the host, each under the address of its counterpart on the device.
Copies = Mapping[int, np.ndarray]

_CACHE_LINE = 64


class Device(ABC):
    """Memory that is known by its address. Copies and kernels happen in the order in which they are asked for."""

    kind: str  # "cpu" or "cuda"
    index: int = 0
    stream: int = 0

    @property
    def name(self) -> str:
        return "cpu" if self.kind == "cpu" else f"cuda:{self.index}"

    @abstractmethod
    def allocate(self, size: int) -> int:
        """Return the address of `size` zeroed bytes, which live as long as the device does."""

    @abstractmethod
    def upload(self, copies: Copies) -> None:
        """Copy arrays to the device. They are free to change once this returns."""

    @abstractmethod
    def download(self, copies: Copies) -> None:
        """Wait for earlier work, and fill the arrays from the device."""

    def prefetch(self, arrays: Sequence[np.ndarray]) -> None:  # noqa: B027 (a CPU needs nothing)
        """Do the host's part of uploading these arrays now, in case they are what the next `upload` is given."""

    def download_lagged(self, address: int, array: np.ndarray, first: bool) -> None:
        """Fill one array. To avoid waiting, a GPU gives what the previous call asked for, or zeros if `first`."""
        self.download({address: array})

    def activate(self) -> None:  # noqa: B027
        """Make this the calling thread's device."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait until all work so far is done."""


class HostDevice(Device):
    """The CPU's own memory."""

    kind = "cpu"

    def __init__(self) -> None:
        self._blocks: list[np.ndarray] = []

    def allocate(self, size: int) -> int:
        block = np.zeros(size + _CACHE_LINE, np.uint8)  # pages cost nothing until they are touched
        self._blocks.append(block)
        padding = -block.ctypes.data % _CACHE_LINE
        return block.ctypes.data + padding

    def copy(self, source: int, target: int, size: int) -> None:
        """Copy `size` bytes from one address to another."""
        ctypes.memmove(target, source, size)

    def upload(self, copies: Copies) -> None:
        for address, array in copies.items():
            ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, copies: Copies) -> None:
        for address, array in copies.items():
            ctypes.memmove(array.ctypes.data, address, array.nbytes)
