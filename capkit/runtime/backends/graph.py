"""What the `onnx` and `trt` runtimes share: compiled graphs that read and write fixed addresses.

Every buffer is allocated once, for the largest batch; a smaller batch uses its first rows. A graph may not write where
it reads, so each part of the search's state has two buffers, which swap roles at every step.
"""

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from capkit.artifacts.manifest import GraphFile, TensorSpec
from capkit.config import Precision
from capkit.runtime.interface import CACHE, NEXT, Runtime, Stage, bucket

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
        self._blocks: dict[int, memoryview] = {}  # by address

    def allocate(self, size: int) -> int:
        padded = np.zeros(size + _CACHE_LINE, np.uint8)  # pages cost nothing until they are touched
        block = padded[-padded.ctypes.data % _CACHE_LINE :]
        self._blocks[block.ctypes.data] = block.data
        return block.ctypes.data

    def copy(self, source: int, target: int, size: int) -> None:
        """Copy `size` bytes from one address to another."""
        ctypes.memmove(target, source, size)

    def upload(self, copies: Copies) -> None:
        for address, array in copies.items():
            self._blocks[address][: array.nbytes] = array.data.cast("B")

    def download(self, copies: Copies) -> None:
        for address, array in copies.items():
            array.data.cast("B")[:] = self._blocks[address][: array.nbytes]


Launch = Callable[[], None]


class Binding(NamedTuple):
    """One input or output of a graph, and where it lies."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    address: int


def bytes_per_row(spec: TensorSpec) -> int:
    """Return the size of one photo's part of a buffer."""
    element_size = 2 if spec.dtype == "bfloat16" else np.dtype(spec.dtype).itemsize  # NumPy has no bfloat16
    return spec.rows * math.prod(spec.shape) * element_size


class GraphRuntime(Runtime):
    """Owns the buffers of compiled graphs. A backend implements `_open` and `_prepare`.

    `graphs` returns a stage's file, and `memory` is the device on which the buffers are allocated.
    """

    cache_in_place: ClassVar[bool]  # whether next_cache_* may be at the address of cache_*

    def __init__(
        self, graphs: Callable[[Stage], GraphFile], memory: Device, precision: Precision, max_batch: int
    ) -> None:
        super().__init__(memory.name, precision, max_batch)
        self.memory = memory
        self._find_graph = graphs
        self._graphs: dict[Stage, GraphFile] = {}
        self._specs: dict[str, TensorSpec] = {}
        self._double_buffered: set[str] = set()
        self._addresses: dict[tuple[str, int], int] = {}  # by name, and which of its two buffers
        self._launches: dict[tuple[Stage, int, int], Launch] = {}  # by stage, rows, and whether the step is odd
        self._steps = 0  # taken in the current search

    @abstractmethod
    def _open(self, stage: Stage, graph: GraphFile) -> None:
        """Load a stage's graph."""

    @abstractmethod
    def _prepare(self, stage: Stage, inputs: list[Binding], outputs: list[Binding]) -> Launch:
        """Return a function that runs the stage on these buffers. This may run it, since doing so twice is harmless."""

    def load(self, stage: Stage) -> None:
        if stage in self._graphs:
            return
        graph = self._find_graph(stage)
        self.memory.activate()
        self._open(stage, graph)
        for spec in (*graph.inputs, *graph.outputs):
            self._specs[spec.name] = spec
        state = [spec.name.removeprefix(NEXT) for spec in graph.outputs if spec.name.startswith(NEXT)]
        self._double_buffered |= {name for name in state if not (self.cache_in_place and name.startswith(CACHE))}
        self._graphs[stage] = graph

    def _address(self, name: str) -> int:
        """Return where a buffer is now, allocating it on first use. next_<name> is where <name> is after this step."""
        buffer = name.removeprefix(NEXT)
        steps = self._steps + 1 if name.startswith(NEXT) else self._steps
        side = steps % 2 if buffer in self._double_buffered else 0
        if (buffer, side) not in self._addresses:
            self._addresses[buffer, side] = self.memory.allocate(self.max_batch * bytes_per_row(self._specs[name]))
        return self._addresses[buffer, side]

    def _bind(self, specs: Iterable[TensorSpec], rows: int, first_row: int = 0) -> list[Binding]:
        bindings = []
        for spec in specs:
            address = self._address(spec.name) + first_row * bytes_per_row(spec)
            bindings.append(Binding(spec.name, spec.dtype, (rows * spec.rows, *spec.shape), address))
        return bindings

    def _launch(self, stage: Stage) -> None:
        """Run a stage at this batch size on the current buffers. Each such launch is prepared once."""
        rows = self.batch if self.device == "cpu" else bucket(self.batch, self.max_batch)
        key = (stage, rows, self._steps % 2)
        if key not in self._launches:
            graph = self._graphs[stage]
            self._launches[key] = self._prepare(stage, self._bind(graph.inputs, rows), self._bind(graph.outputs, rows))
        self._launches[key]()

    def _upload(self, inputs: dict[str, np.ndarray]) -> None:
        copies = {}
        for name, array in inputs.items():
            spec = self._specs[name]
            if array.shape != (self.batch, *spec.shape):
                raise ValueError(f"{name} must be {[self.batch, *spec.shape]}, not {list(array.shape)}")
            copies[self._address(name)] = np.ascontiguousarray(array, spec.dtype)
        self.memory.upload(copies)

    def run(self, stage: Stage, inputs: dict[str, np.ndarray] | None = None) -> None:
        self.load(stage)
        if stage != "step":
            self.memory.activate()
            self._steps = 0
        if inputs:
            self._upload(inputs)
        self._launch(stage)
        if stage == "step":
            self._steps += 1

    def prefetch(self, pixels: np.ndarray) -> None:
        self.memory.prefetch([np.ascontiguousarray(pixels)])

    def _empty_like(self, name: str) -> np.ndarray:
        spec = self._specs[name]
        return np.empty((self.batch * spec.rows, *spec.shape), spec.dtype)

    def read(self, *names: str) -> list[np.ndarray]:
        addresses = [self._address(name) for name in names]
        copies = {address: self._empty_like(name) for address, name in zip(addresses, names, strict=True)}
        self.memory.download(copies)
        return [copies[address] for address in addresses]

    def has_buffer(self, name: str) -> bool:
        return name in self._specs

    def finished(self) -> np.ndarray:
        flags = self._empty_like("finished")
        self.memory.download_lagged(self._address("finished"), flags, first=self._steps == 1)
        return flags

    def synchronize(self) -> None:
        self.memory.synchronize()
