"""The three stages as torch modules from named tensors to named tensors. Every runtime is made from these."""

from collections.abc import Mapping
from contextlib import nullcontext

from torch import Tensor, nn
from torch.backends import cudnn

from capkit.config import SourceSpec
from capkit.data.features import flat_names, flatten, unflatten
from capkit.decoding.step import Beams, BeamStep, State
from capkit.models.captioner import Memory
from capkit.runtime.base import CACHE, NEXT

Tensors = Mapping[str, Tensor]


def _by_layer(prefix: str, keys: tuple[Tensor, ...], values: tuple[Tensor, ...]) -> dict[str, Tensor]:
    parts = {"keys": keys, "values": values}
    return {f"{prefix}{part}_{layer}": each for part, layers in parts.items() for layer, each in enumerate(layers)}


def _layers(tensors: Tensors, prefix: str, count: int) -> list[tuple[Tensor, ...]]:
    return [tuple(tensors[f"{prefix}{part}_{layer}"] for layer in range(count)) for part in ("keys", "values")]


def _named_state(state: State) -> dict[str, Tensor]:
    return state.beams._asdict() | _by_layer(CACHE, state.keys, state.values)


def memory_and_state(tensors: Tensors, layers: int) -> tuple[Memory, State]:
    memory = Memory(tensors["memory_bias"], *_layers(tensors, "memory_", layers))
    return memory, State(Beams(*(tensors[name] for name in Beams._fields)), *_layers(tensors, CACHE, layers))


class ExtractorStage(nn.Module):
    def __init__(self, extractor: nn.Module, sources: tuple[SourceSpec, ...]) -> None:
        super().__init__()
        self.extractor, self.sources = extractor, sources

    def forward(self, tensors: Tensors) -> dict[str, Tensor]:
        """Tokens leave as float32 at every precision, so that any extractor stage fits any encoder stage."""
        pixels = tensors["pixels"]
        # By default cuDNN would round float32 convolutions to TF32.
        with cudnn.flags(enabled=True, allow_tf32=False) if pixels.is_cuda else nullcontext():
            outputs = flatten(self.extractor(pixels), self.sources)
        widened = (each.float() if each.is_floating_point() else each for each in outputs)
        return dict(zip(flat_names(self.sources), widened, strict=True))


class EncoderStage(nn.Module):
    """It also makes the search's first state, so that the host has nothing to reset."""

    def __init__(self, step: BeamStep) -> None:
        super().__init__()
        self.step = step

    def forward(self, tensors: Tensors) -> dict[str, Tensor]:
        sources = self.step.model.config.sources
        memory = self.step.model.encode(unflatten([tensors[name] for name in flat_names(sources)], sources))
        named_memory = {"memory_bias": memory.bias} | _by_layer("memory_", memory.keys, memory.values)
        return named_memory | _named_state(self.step.start(memory))


class StepStage(nn.Module):
    def __init__(self, step: BeamStep) -> None:
        super().__init__()
        self.step = step

    def forward(self, tensors: Tensors) -> dict[str, Tensor]:
        state, logits = self.step(*memory_and_state(tensors, len(self.step.model.layers)))
        return {NEXT + name: tensor for name, tensor in _named_state(state).items()} | {"logits": logits}
