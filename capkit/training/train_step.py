"""One optimiser step, and the moving average of the weights that follows it.

A step is eager on a CPU or in a process group, and replayed as a CUDA graph on a single GPU.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map_only

from capkit.config import TUNED
from capkit.models.captioner import Captioner
from capkit.runtime.backends.capture import capturing
from capkit.runtime.backends.eager import gpu_memory_errors, to_tensor
from capkit.training.batches import Batch
from capkit.training.new_words import word_tables
from capkit.training.objectives import Objective
from capkit.training.recipe import CrossEntropySettings, StageSettings
from capkit.utils.distributed import ProcessGroup

_AVERAGE_WARMUP_STEPS = 9
_VISION = ("encoder.", ".cross_attention.")  # parts of the names of the weights that `freeze_vision` leaves alone


@dataclass
class _CapturedStep:
    """A step's CUDA graph, with the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    batch: Batch
    result: Tensor


def _tensors_of(batch: Batch) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(batch) if leaf is not None]


def _row_rates(model: Captioner, settings: StageSettings, known_tokens: int) -> list[tuple[Tensor, float]]:
    """Return views of the word tables' rows that do not move at the stage's rate, each with its factor."""
    if not isinstance(settings, CrossEntropySettings):
        return []
    rates = []
    for table in word_tables(model):
        if settings.new_word_rate and len(table) > known_tokens:
            rates.append((table[known_tokens:], settings.new_word_rate / settings.learning_rate))
        if settings.freeze_vision:
            rates.append((table[:known_tokens], 0.0))
    return rates


def _data_parallel(objective: Objective, has_extractor: bool) -> DistributedDataParallel:
    """Wrap the objective so that its gradients are averaged over the processes. Its buffers never change."""
    on_gpu = objective.model.device.type == "cuda"
    gradient_group = torch.distributed.new_group(backend="nccl") if on_gpu else None
    # Newer versions of torch have renamed this argument, and warn of the old name.
    has_new_name = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    no_buffer_sync: dict[str, Any] = {"forward_sync_buffers" if has_new_name else "broadcast_buffers": False}
    return DistributedDataParallel(
        objective, process_group=gradient_group, find_unused_parameters=has_extractor, **no_buffer_sync
    )


class TrainStep:
    """Takes AdamW steps on one stage's objective.

    Tokens from `known_tokens` on are new to the starting model, and may have a learning rate of their own.
    """

    def __init__(
        self,
        objective: Objective,
        settings: StageSettings,
        group: ProcessGroup,
        compiled: bool = False,
        known_tokens: int = 0,
    ) -> None:
        model = objective.model
        self.objective = objective
        self.clip = settings.clip
        self.device = model.device

        freezes = isinstance(settings, CrossEntropySettings) and settings.freeze_vision
        captioner_weights = []
        extractor_weights = []
        for name, weight in model.named_parameters():
            if name.startswith(TUNED):
                extractor_weights.append(weight.requires_grad_(settings.extractor_rate > 0))
            else:
                is_frozen = freezes and any(part in name for part in _VISION)
                captioner_weights.append(weight.requires_grad_(not is_frozen))
        self.extractor_factor = settings.extractor_rate / settings.learning_rate
        self._row_rates = _row_rates(model, settings, known_tokens)

        # An extractor is other people's code, which may wait for the GPU. That cannot be captured.
        self.captures = self.device.type == "cuda" and group.size == 1 and not extractor_weights
        self.optimizer = torch.optim.AdamW(
            [{"params": weights} for weights in (captioner_weights, extractor_weights) if weights],
            lr=torch.zeros((), device=self.device) if self.captures else 0.0,  # a graph reads its rate from a tensor
            betas=settings.betas,
            weight_decay=settings.weight_decay,
            fused=True,
            capturable=self.captures,
        )
        if compiled:
            for module in (model.encoder, *model.layers):
                module.compile()
        self.forward: nn.Module = _data_parallel(objective, bool(extractor_weights)) if group.size > 1 else objective

        self._graphs: dict[tuple[torch.Size, ...], _CapturedStep | None] = {}  # by the shapes of a batch
        self._stream = torch.cuda.Stream(self.device) if self.captures else None
        self._pool = torch.cuda.graph_pool_handle() if self.captures else None

    def prepare(self, batch: Batch) -> Batch:
        """Turn a batch of arrays into tensors that are quick to send to the device. Loader threads call this."""
        tensors = tree_map_only(np.ndarray, to_tensor, batch)
        if self.device.type == "cuda":
            return tree_map_only(Tensor, Tensor.pin_memory, tensors)
        return tensors

    def send(self, batch: Batch) -> Batch:
        """Copy a prepared batch to the device."""
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device, non_blocking=True), batch)

    def __call__(self, batch: Batch, rate: float) -> Tensor:
        """Take a step on a prepared batch, and return [loss, the objective's metric], still on the device."""
        captioner_group, *extractor_groups = self.optimizer.param_groups
        with gpu_memory_errors(str(self.device)):
            if self.captures:
                captioner_group["lr"].fill_(rate)
                return self._replay(batch)
            captioner_group["lr"] = rate
            for extractor_group in extractor_groups:
                extractor_group["lr"] = rate * self.extractor_factor
            return self._step(self.send(batch))

    @contextmanager
    def _rows_at_their_rates(self) -> Iterator[None]:
        """Scale the change that a block makes to some words' rows. An optimiser has one rate for a whole tensor."""
        before = [rows.clone() for rows, _ in self._row_rates]
        yield
        for (rows, factor), old_rows in zip(self._row_rates, before, strict=True):
            rows.copy_(old_rows + factor * (rows - old_rows))

    def _step(self, batch: Batch) -> Tensor:
        self.optimizer.zero_grad()
        # On a CPU, flash attention's backward pass is slower than plain matmuls at these sizes.
        with sdpa_kernel(SDPBackend.MATH) if self.device.type == "cpu" else nullcontext():
            loss, metric = self.forward(batch)
        loss.backward()
        if self.clip:
            nn.utils.clip_grad_norm_(self.objective.model.parameters(), self.clip, foreach=True)
        with self._rows_at_their_rates():
            self.optimizer.step()
        return torch.stack([loss.detach(), metric])

    def _warm_up(self, batch: Batch) -> Tensor:
        """Take a step eagerly on the stream that will capture the next one, as CUDA graphs require."""
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(self._stream):
            result = self._step(self.send(batch))
        torch.cuda.synchronize(self.device)
        return result

    def _capture(self, batch: Batch) -> _CapturedStep:
        """Record a step without running it."""
        assert self._stream
        inputs = self.send(batch)
        with capturing(self._stream, self._pool) as graph:
            result = self._step(inputs)
        return _CapturedStep(graph, inputs, result)

    def _replay(self, batch: Batch) -> Tensor:
        """Take a step through the graph for the batch's shapes. The first such batch warms up; the second captures."""
        tensors = _tensors_of(batch)
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes not in self._graphs:
            self._graphs[shapes] = None
            return self._warm_up(batch)
        captured = self._graphs[shapes] or self._capture(batch)
        self._graphs[shapes] = captured
        for graph_input, tensor in zip(_tensors_of(captured.batch), tensors, strict=True):
            graph_input.copy_(tensor, non_blocking=True)
        captured.graph.replay()
        return captured.result.clone()


class WeightAverage:
    """A moving average of a model's trainable weights, which is less noisy than those of any one step.

    With a `decay` of 0 it holds nothing and changes nothing.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self._weights = {name: weight for name, weight in model.named_parameters() if decay and weight.requires_grad}
        self.averages = {name: weight.detach().clone() for name, weight in self._weights.items()}

    @torch.no_grad()
    def update(self, steps_done: int) -> None:
        """Move the average towards the weights. It moves faster at first, to forget the untrained ones."""
        if self.averages:
            decay = min(self.decay, steps_done / (steps_done + _AVERAGE_WARMUP_STEPS))
            torch._foreach_lerp_(list(self.averages.values()), list(self._weights.values()), 1 - decay)

    @torch.no_grad()
    def _swap(self) -> None:
        for name, weight in self._weights.items():
            held = weight.clone()
            weight.copy_(self.averages[name])  # in place, since a CUDA graph holds the weights' addresses
            self.averages[name].copy_(held)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the averaged weights for the length of a block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()
