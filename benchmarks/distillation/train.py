"""Teach the `siglip2_fast` tower to give the features of `siglip2`, and write its adapters.

    capkit extract DATASET --extractor siglip2 --out teacher.h5
    python -m benchmarks.distillation.train DATASET --features teacher.h5 --out adapters.safetensors

Only the training split's photos are used. The adapters that capkit ships came from `PART` in the bundled model's card.
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.distillation.examples import Example, read_examples
from benchmarks.distillation.loss import WEIGHTS, Loss
from benchmarks.distillation.low_rank import LowRankLinear, Muon
from capkit.config import BUNDLED_MODEL, Preprocessing, VisionSettings
from capkit.extractors.siglip2 import MergingSiglip
from capkit.extractors.siglip2_checkpoint import read_tower
from capkit.extractors.siglip2_fast import shrunk
from capkit.features import Source, stack
from capkit.media.images import load_pixels
from capkit.models.storage import load_model, write_tensors
from capkit.registry import default_checkpoint

_BATCH = 8
_CALIBRATION_BATCHES = 8
_MATRIX_RATE = 9e-5
_SHIFT_RATE = 5e-4
_WARMUP_STEPS = 10
_STEPS_BETWEEN_REPORTS = 50


class LearnedEmbeddings(nn.Module):
    """The tower's embeddings with their convolution as a linear layer, and with positions that can be learned."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        convolution = original.patch_embedding
        self.patch_size = convolution.stride[0]
        self.patch_embedding = nn.Linear(convolution.weight[0].numel(), convolution.out_channels).requires_grad_(False)
        self.patch_embedding.load_state_dict({"weight": convolution.weight.flatten(1), "bias": convolution.bias})
        self.positions = original.position_embedding.weight
        self.shift = nn.Parameter(torch.zeros_like(self.positions))

    def forward(self, images: Tensor) -> Tensor:
        patches = functional.unfold(images, self.patch_size, stride=self.patch_size).mT
        return self.patch_embedding(patches) + self.positions + self.shift


def _losses(tower: MergingSiglip, loss: Loss, examples: Sequence[Example]) -> dict[str, Tensor]:
    preprocessing = Preprocessing(tower.size, "bicubic")
    pixels = np.stack([load_pixels(example.picture, preprocessing) for example in examples])
    teacher = {}
    for name, source in stack([example.features for example in examples]).items():
        teacher[name] = Source(torch.from_numpy(source.tokens).float(), torch.from_numpy(source.mask))
    return loss(tower(torch.from_numpy(pixels).permute(0, 3, 1, 2).float()), teacher)


def _backward(losses: dict[str, Tensor]) -> None:
    torch.stack([WEIGHTS[name] * value for name, value in losses.items()]).sum().backward()


def add_adapters(tower: MergingSiglip, run_batch: Callable[[], None]) -> dict[str, LowRankLinear]:
    """Give each linear layer before the pooling head an adapter, whitened for what `run_batch` sends through it."""
    linears = {name: module for name, module in tower.named_modules() if isinstance(module, nn.Linear)}
    linears = {name: linear for name, linear in linears.items() if not name.startswith("head.")}
    inputs = defaultdict(list)
    gradients = defaultdict(list)

    def record(linear: nn.Module, given: tuple[Tensor], output: Tensor) -> None:
        inputs[linear].append(given[0].detach().flatten(0, 1))
        output.requires_grad_().register_hook(lambda gradient: gradients[linear].append(gradient.flatten(0, 1)))

    hooks = [linear.register_forward_hook(record) for linear in linears.values()]
    for _ in range(_CALIBRATION_BATCHES):
        run_batch()
    for hook in hooks:
        hook.remove()

    adapters = {}
    for name, linear in linears.items():
        adapters[name] = LowRankLinear(linear, torch.cat(inputs.pop(linear)), torch.cat(gradients.pop(linear)))
        tower.set_submodule(name, adapters[name])
    return adapters


@torch.no_grad()
def save_adapters(adapters: dict[str, LowRankLinear], embeddings: LearnedEmbeddings, file: Path) -> None:
    """Write the file that `siglip2_fast.add_adapters` reads."""
    tensors = {"embeddings.position_embedding.weight.shift": embeddings.shift.data}
    for name, adapter in adapters.items():
        up, down, shift = adapter.change()
        tensors |= {f"{name}.weight.up": up, f"{name}.weight.down": down, f"{name}.bias.shift": shift}
    write_tensors(file, {name: tensor.half().contiguous() for name, tensor in tensors.items()})


def distil(examples: list[Example], steps: int, out: Path) -> None:
    """Train the adapters, and write them to `out` after each report."""
    torch.manual_seed(0)
    rng = random.Random(0)
    loss = Loss(load_model(BUNDLED_MODEL))
    tower: Any = MergingSiglip(default_checkpoint("siglip2"), VisionSettings(), lambda place: shrunk(read_tower(place)))
    tower.requires_grad_(False)
    tower.embeddings = LearnedEmbeddings(tower.embeddings)
    adapters = add_adapters(tower, lambda: _backward(_losses(tower, loss, rng.sample(examples, _BATCH))))

    matrices = [matrix for adapter in adapters.values() for matrix in (adapter.up, adapter.down)]
    shifts = [tower.embeddings.shift, *(adapter.shift for adapter in adapters.values())]
    adam = torch.optim.Adam(shifts, _SHIFT_RATE, betas=(0.9, 0.98), eps=1e-12)
    optimizers = [Muon(matrices, _MATRIX_RATE), adam]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / _WARMUP_STEPS, 1 - step / steps))
        for optimizer in optimizers
    ]

    waiting: list[Example] = []
    recent: dict[str, list[float]] = defaultdict(list)
    for step in range(1, steps + 1):
        if len(waiting) < _BATCH:
            waiting = rng.sample(examples, len(examples))
        batch = [waiting.pop() for _ in range(_BATCH)]
        tower.zero_grad()
        losses = _losses(tower, loss, batch)
        _backward(losses)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        for name, value in losses.items():
            recent[name].append(value.item())
        if step % _STEPS_BETWEEN_REPORTS == 0 or step == steps:
            print(step, {name: round(fmean(recent.pop(name)), 4) for name in WEIGHTS}, flush=True)
            save_adapters(adapters, tower.embeddings, out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--features", type=Path, required=True, help="the data set's `siglip2` features")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=640, help=f"of {_BATCH} pictures each")
    arguments = parser.parse_args()
    examples = read_examples(arguments.dataset, arguments.features)
    distil(examples, arguments.steps, arguments.out)


if __name__ == "__main__":
    main()
