"""Several models as one: their probabilities are averaged at each step of one shared search."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from capkit.decoding.step import Beams
from capkit.runtime.base import NEXT
from capkit.runtime.stages import EncoderStage, StepStage, Tensors, memory_and_state


class EnsembleEncoder(nn.Module):
    """Member i's memory and cache are named i/<name>. The beams are shared."""

    def __init__(self, members: Sequence[EncoderStage]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, tensors: Tensors) -> dict[str, Tensor]:
        return {
            name if name in Beams._fields else f"{index}/{name}": tensor
            for index, member in enumerate(self.members)
            for name, tensor in member(tensors).items()
        }


class EnsembleStep(nn.Module):
    def __init__(self, members: Sequence[StepStage]) -> None:
        super().__init__()
        self.steps = [member.step for member in members]

    def forward(self, tensors: Tensors) -> dict[str, Tensor]:
        log_probs = []
        for index, step in enumerate(self.steps):
            own = {name.removeprefix(f"{index}/"): tensor for name, tensor in tensors.items()}
            memory, state = memory_and_state(own, len(step.model.layers))
            log_probs.append(step.decode(memory, state).log_softmax(-1))
        logits = torch.stack(log_probs).logsumexp(0) - math.log(len(log_probs))
        beams = self.steps[0].select(logits, state.beams)
        return {NEXT + name: tensor for name, tensor in beams._asdict().items()} | {"logits": logits}
