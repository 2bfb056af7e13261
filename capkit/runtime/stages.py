"""The three stages as torch modules from named tensors to named tensors. Every runtime is made from these.

`capkit.runtime.interface` lists each stage's inputs and outputs. An ensemble has its own encoder and step, which wrap
those of its members.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.backends import cudnn

from capkit.config import TUNED, WEIGHTS_FILE, ModelConfig, Precision, SourceSpec, read_config
from capkit.decoding.search import Controls
from capkit.decoding.step import Beams, BeamStep, State
from capkit.errors import CapkitError
from capkit.extractors.build import load_extractor
from capkit.features import flat_names, flatten, unflatten
from capkit.models.captioner import Captioner, Memory
from capkit.models.storage import DTYPES, load_model, read_tensors
from capkit.runtime.interface import CACHE, CONTROL_BUFFERS, MEMORY, NEXT, Stage, name_controls
from capkit.runtime.pipeline import Pipeline
from capkit_kernels.lowering import REFERENCE, Lowering

Tensors = Mapping[str, Tensor]
Layers = tuple[Tensor, ...]  # one tensor for each decoder layer


def _name_layers(prefix: str, keys: Layers, values: Layers) -> dict[str, Tensor]:
    named_keys = {f"{prefix}keys_{layer}": tensor for layer, tensor in enumerate(keys)}
    named_values = {f"{prefix}values_{layer}": tensor for layer, tensor in enumerate(values)}
    return named_keys | named_values


def _find_layers(tensors: Tensors, prefix: str, count: int) -> tuple[Layers, Layers]:
    keys = tuple(tensors[f"{prefix}keys_{layer}"] for layer in range(count))
    values = tuple(tensors[f"{prefix}values_{layer}"] for layer in range(count))
    return keys, values


def name_memory(memory: Memory) -> dict[str, Tensor]:
    """Return the decoder's memory under its buffers' names."""
    return {"memory_bias": memory.bias} | _name_layers(MEMORY, memory.keys, memory.values)


def name_cache(keys: Layers, values: Layers) -> dict[str, Tensor]:
    """Return the decoder's cache under its buffers' names."""
    return _name_layers(CACHE, keys, values)


def _name_state(state: State) -> dict[str, Tensor]:
    return state.beams._asdict() | name_cache(state.keys, state.values)


def _step_outputs(next_state: Tensors, logits: Tensor) -> dict[str, Tensor]:
    return {NEXT + name: tensor for name, tensor in next_state.items()} | {"logits": logits}


def memory_and_state(tensors: Tensors, layers: int) -> tuple[Memory, State]:
    """Gather a step's named inputs into the records that `BeamStep` takes."""
    memory = Memory(tensors["memory_bias"], *_find_layers(tensors, MEMORY, layers))
    beams = Beams(*(tensors[name] for name in Beams._fields))
    return memory, State(beams, *_find_layers(tensors, CACHE, layers))


def find_controls(tensors: Tensors) -> Controls[Tensor]:
    """Gather the controls from a step's named inputs."""
    return Controls(*(tensors[name] for name in CONTROL_BUFFERS))


class ExtractorStage(nn.Module):
    """Turns pixels into features. Tokens leave as float32 at every precision, so any extractor fits any encoder."""

    def __init__(self, extractor: nn.Module, sources: tuple[SourceSpec, ...]) -> None:
        super().__init__()
        self.extractor = extractor
        self.sources = sources

    def forward(self, tensors: Tensors) -> dict[str, Tensor]:
        pixels = tensors["pixels"]
        # By default cuDNN would round float32 convolutions to TF32.
        with cudnn.flags(enabled=True, allow_tf32=False) if pixels.is_cuda else nullcontext():
            outputs = flatten(self.extractor(pixels), self.sources)
        widened = [output.float() if output.is_floating_point() else output for output in outputs]
        return dict(zip(flat_names(self.sources), widened, strict=True))


class EncoderStage(nn.Module):
    """Turns features into the decoder's memory, neutral controls and the first state, so the host resets nothing."""

    def __init__(self, step: BeamStep) -> None:
        super().__init__()
        self.step = step

    def forward(self, tensors: Tensors) -> dict[str, Tensor]:
        model = self.step.model
        sources = model.config.sources
        features = unflatten([tensors[name] for name in flat_names(sources)], sources)
        memory = model.encode(features)
        controls = self.step.select.neutral_controls(memory.bias.shape[0])
        return name_memory(memory) | name_controls(controls) | _name_state(self.step.start(memory))


class StepStage(nn.Module):
    """Adds one token to every beam."""

    def __init__(self, step: BeamStep) -> None:
        super().__init__()
        self.step = step

    def forward(self, tensors: Tensors) -> dict[str, Tensor]:
        memory, state = memory_and_state(tensors, len(self.step.model.layers))
        next_state, logits = self.step(memory, state, find_controls(tensors))
        return _step_outputs(_name_state(next_state), logits)


class EnsembleEncoder(nn.Module):
    """Runs every member's encoder. Member i's memory and cache are named i/<name>, and the rest is shared."""

    def __init__(self, steps: Sequence[BeamStep]) -> None:
        super().__init__()
        self.members = nn.ModuleList(EncoderStage(step) for step in steps)

    def forward(self, tensors: Tensors) -> dict[str, Tensor]:
        outputs = {}
        for index, member in enumerate(self.members):
            for name, tensor in member(tensors).items():
                is_shared = name in Beams._fields or name in CONTROL_BUFFERS
                outputs[name if is_shared else f"{index}/{name}"] = tensor
        return outputs


class EnsembleStep(nn.Module):
    """Chooses the next token from the mean of the members' probabilities."""

    def __init__(self, steps: Sequence[BeamStep]) -> None:
        super().__init__()
        self.steps = list(steps)

    def forward(self, tensors: Tensors) -> dict[str, Tensor]:
        log_probs = []
        for index, step in enumerate(self.steps):
            member_tensors = {name.removeprefix(f"{index}/"): tensor for name, tensor in tensors.items()}
            memory, state = memory_and_state(member_tensors, len(step.model.layers))
            log_probs.append(step.decode(memory, state).log_softmax(-1))
        mean_log_probs = torch.stack(log_probs).logsumexp(0) - math.log(len(log_probs))
        beams = self.steps[0].select(mean_log_probs, state.beams, find_controls(tensors))
        return _step_outputs(beams._asdict(), mean_log_probs)


def _shared_by_members(config: ModelConfig) -> tuple[object, ...]:
    extractor = config.extractor.identity if config.extractor else None
    return config.vocabulary, config.sources, config.architecture.max_length, extractor


def _tuned_weights(folder: Path) -> dict[str, Tensor]:
    weights = read_tensors(folder / WEIGHTS_FILE)
    return {name: tensor for name, tensor in weights.items() if name.startswith(TUNED)}


def _are_equal(ours: Tensors, theirs: Tensors) -> bool:
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def check_ensemble(first: Path, members: Sequence[Path]) -> None:
    """Raise unless these models can run as an ensemble, in which all read the features of the first's extractor."""
    config = read_config(first)
    for member in members:
        if _shared_by_members(read_config(member)) != _shared_by_members(config):
            raise CapkitError(
                f"An ensemble's models need the same vocabulary, features and length, and {member} differs."
            )
    if not (config.extractor and config.extractor.tuning):
        return
    tuned = _tuned_weights(first)
    for member in members:
        if not _are_equal(_tuned_weights(member), tuned):
            raise CapkitError(
                f"An ensemble's models share one extractor, and {member} tuned it differently from {first}. "
                "Use them one at a time, or train the members with the extractor frozen."
            )


def captioner_stages(model: Captioner, beam: int) -> dict[Stage, nn.Module]:
    """Return the encoder and step stages of one model."""
    step = BeamStep(model, beam)
    return {"encoder": EncoderStage(step), "step": StepStage(step)}


class StageModules:
    """Loads a pipeline's stages when they are first asked for. Call it with a stage's name to get its module.

    int8 gives float32 modules: it is their exported graphs that are quantised.
    """

    def __init__(
        self, pipeline: Pipeline, precision: Precision, device: str = "cpu", lowering: Lowering = REFERENCE
    ) -> None:
        self.pipeline = pipeline
        self.dtype = DTYPES["fp32" if precision == "int8" else precision]
        self.device = device
        self.lowering = lowering

    @cached_property
    def _extractor(self) -> nn.Module:
        spec = self.pipeline.require_extractor()
        extractor = load_extractor(spec).to(self.device, self.dtype)
        return ExtractorStage(extractor, spec.sources).eval()

    def _load_model(self, folder: Path) -> Captioner:
        """Cast the weights here, before the search is added around them: its scores stay in float32."""
        return load_model(folder).to(self.device, self.dtype).lower(self.lowering)

    @cached_property
    def _captioner(self) -> dict[Stage, nn.Module]:
        folders = (self.pipeline.require_model(), *self.pipeline.ensemble_members)
        models = [self._load_model(folder) for folder in folders]
        if len(models) == 1:
            return captioner_stages(models[0], self.pipeline.beam)
        steps = [BeamStep(model, self.pipeline.beam) for model in models]
        return {"encoder": EnsembleEncoder(steps), "step": EnsembleStep(steps)}

    def __call__(self, stage: Stage) -> nn.Module:
        return self._extractor if stage == "extractor" else self._captioner[stage]
