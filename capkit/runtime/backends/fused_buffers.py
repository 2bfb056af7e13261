"""The `fused` runtime's tensors, which keep their addresses, and the CUDA graphs that read and write them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from capkit.runtime.backends.capture import capturing
from capkit.runtime.interface import NEXT, Stage
from capkit.runtime.stages import Tensors

StageFunction = Callable[[Tensors], dict[str, Tensor]]
Replay = Callable[[], None]


@dataclass(frozen=True)
class CapturedStage:
    """Replays a CUDA graph, and keeps alive the function that it recorded.

    A graph holds only addresses. Without the function, tensors that it alone owns, such as a rearranged copy of a
    weight, would be freed, and the graph would read whatever took their place.
    """

    graph: torch.cuda.CUDAGraph
    function: StageFunction

    def __call__(self) -> None:
        self.graph.replay()


class Bucket:
    """The tensors of one batch size, by name, and the graph of each stage that has run on them."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self.rows = rows
        self.device = device
        self.tensors: dict[str, Tensor] = {}
        self.replays: dict[Stage, Replay] = {}

    def write(self, name: str, tensor: Tensor) -> None:
        """Overwrite the first rows of a tensor. From pinned memory, this returns without waiting."""
        self._buffer_for(name, tensor)[: len(tensor)].copy_(tensor, non_blocking=True)

    def capture(self, stage: Stage, function: StageFunction) -> Replay:
        """Return a call that runs the stage on these tensors. Capturing does not change them."""
        if self.device.type == "cpu":  # Triton's interpreter, in tests
            return lambda: self._run(stage, function)
        # Compiling kernels and allocating workspaces cannot be captured, so one run comes first, on copies.
        stream = torch.cuda.Stream(self.device)
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            outputs = function({name: tensor.clone() for name, tensor in self.tensors.items()})
        stream.synchronize()  # waiting for the whole GPU would ruin a capture on another model's thread
        if stage == "extractor":
            for name, tensor in outputs.items():
                self._buffer_for(name, tensor)
        with capturing(stream) as graph:
            self._run(stage, function)
        return CapturedStage(graph, function)

    def _buffer_for(self, name: str, like: Tensor) -> Tensor:
        if name not in self.tensors:
            dtype = torch.float32 if name.endswith("_tokens") else like.dtype  # stores hold features in float16
            self.tensors[name] = torch.zeros((self.rows, *like.shape[1:]), dtype=dtype, device=self.device)
        return self.tensors[name]

    def _run(self, stage: Stage, function: StageFunction) -> None:
        for output_name, tensor in function(self.tensors).items():
            name = output_name.removeprefix(NEXT)
            # A graph's own outputs never move, so only what another graph has already seen must be copied.
            if self.device.type == "cuda" and (stage == "encoder" or name == "logits"):
                self.tensors[name] = tensor
            elif tensor is not self.tensors.get(name):
                self._buffer_for(name, tensor).copy_(tensor)


class LaggedFlags:
    """Lets the host see a step's flags one step late, so that the GPU never waits for it."""

    def __init__(self, like: Tensor) -> None:
        self._hosts = [torch.zeros(like.shape, dtype=like.dtype, pin_memory=True) for _ in range(2)]
        self._copied = [torch.cuda.Event() for _ in range(2)]

    def exchange(self, flags: Tensor, is_first_step: bool) -> np.ndarray:
        """Start copying `flags` to the host, and return those of the call before."""
        self._hosts.reverse()
        self._copied.reverse()
        self._hosts[0].copy_(flags, non_blocking=True)
        self._copied[0].record(torch.cuda.current_stream(flags.device))
        if is_first_step:
            return np.zeros(flags.shape, np.bool_)
        self._copied[1].synchronize()
        return self._hosts[1].numpy()
