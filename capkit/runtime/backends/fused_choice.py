"""Use a Triton kernel only where it is the faster choice on this GPU. Each case is timed once, and remembered."""

import logging
import math
import statistics
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from triton.runtime.errors import OutOfResources

import capkit_kernels
from capkit.runtime.backends.fused_buffers import Bucket, StageFunction
from capkit.runtime.backends.fused_encoder import FusedEncoder, can_fuse_encoder
from capkit.runtime.backends.fused_step import FusedStep, can_fuse
from capkit.runtime.backends.fused_tower import fuse_extractor
from capkit.runtime.interface import Stage
from capkit.runtime.stages import EncoderStage, ExtractorStage, StepStage, Tensors
from capkit.utils.cache import has_marker, key_of, write_marker
from capkit.utils.files import file_digest
from capkit.utils.system import versions
from capkit_kernels.lowering import REFERENCE, Lowering, triton_lowering

log = logging.getLogger(__name__)

Timer = Callable[[Stage, StageFunction, Bucket], float]

_TIMED_RUNS = 7
_TIMED_PACKAGES = ("models", "extractors", "decoding", "runtime")


def implementations(module: nn.Module) -> dict[str, StageFunction]:
    """Return the ways to run a stage, by name. The most fused is first, and plain torch last."""
    if isinstance(module, ExtractorStage):
        fused = fuse_extractor(module)
        return {"the fused tower": fused, "torch": module} if fused else {"torch": module}
    if not isinstance(module, EncoderStage | StepStage):
        return {"torch": module}
    architecture = module.step.model.config.architecture
    found: dict[str, StageFunction] = {}
    if isinstance(module, EncoderStage) and can_fuse_encoder(module.step):
        found["the fused encoder"] = FusedEncoder(module.step)
    if isinstance(module, EncoderStage) and architecture.has_lcpm:
        found["torch with the LCPM kernels"] = partial(_run_lowered, module, triton_lowering())
    if isinstance(module, StepStage) and can_fuse(module.step):
        found["the fused step"] = FusedStep(module.step)
    if isinstance(module, StepStage) and architecture.has_dlgm:
        found["torch with the DLGM kernel"] = partial(_run_lowered, module, triton_lowering())
    found["torch"] = partial(_run_lowered, module, REFERENCE)
    return found


def most_fused(stage: Stage, module: nn.Module, bucket: Bucket | None = None) -> StageFunction:
    """Choose without timing, for tests and profiles."""
    return next(iter(implementations(module).values()))


def _run_lowered(module: EncoderStage | StepStage, lowering: Lowering, tensors: Tensors) -> dict[str, Tensor]:
    """The implementations share one model, so each sets its own lowering. A graph's replay does not come here."""
    module.step.model.lower(lowering)
    return module(tensors)


def time_in_cuda_graph(stage: Stage, function: StageFunction, bucket: Bucket) -> float:
    """Return the median milliseconds of a stage, or of all of a search's steps, on copies of the tensors."""
    trial = Bucket(bucket.rows, bucket.device)
    trial.tensors = {name: tensor.clone() for name, tensor in bucket.tensors.items()}
    replay = trial.capture(stage, function)
    replays = 1
    if stage == "step":  # a step beyond the last would write outside the cache
        replays = bucket.tensors["tokens"].shape[-1] - int(bucket.tensors["position"].max())
    times = []
    for _ in range(_TIMED_RUNS):
        for name, tensor in bucket.tensors.items():
            trial.tensors[name].copy_(tensor)
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(replays):
            replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times)


@cache
def _code_key() -> str:
    """Return a key of the source of every implementation."""
    package = Path(__file__).parents[2]
    folders = [Path(capkit_kernels.__path__[0]), *(package / name for name in _TIMED_PACKAGES)]
    return key_of([file_digest(file) for folder in folders for file in sorted(folder.rglob("*.py"))])


class KernelChooser:
    """Picks the fastest implementation of a stage, for each batch size."""

    def __init__(self, gpu: object, timer: Timer = time_in_cuda_graph) -> None:
        """`gpu` is anything that tells one kind of GPU from another, and that `key_of` can encode."""
        self._gpu = gpu
        self._timer = timer
        self._implementations = cache(implementations)

    def __call__(self, stage: Stage, module: nn.Module, bucket: Bucket) -> StageFunction:
        """Return the implementation to capture. The bucket holds the stage's inputs, and is left unchanged."""
        candidates = self._implementations(module)
        if len(candidates) == 1:
            return candidates["torch"]
        case = self._key(stage, module, bucket.rows)
        for name, function in candidates.items():
            if has_marker(key_of(case, name)):
                return function
        log.info("Timing the %s's kernels at batch %d. This happens once.", stage, bucket.rows)
        times = {name: self._time(stage, function, bucket) for name, function in candidates.items()}
        fastest = min(times, key=times.__getitem__)
        report = ", ".join(f"{name} {milliseconds:.3g} ms" for name, milliseconds in times.items())
        log.info("Using %s (%s%s).", fastest, "a whole search's steps: " if stage == "step" else "", report)
        write_marker(key_of(case, fastest))
        return candidates[fastest]

    def _time(self, stage: Stage, function: StageFunction, bucket: Bucket) -> float:
        try:
            return self._timer(stage, function, bucket)
        except OutOfResources:  # a GPU with less shared memory than an A100
            return math.inf

    def _key(self, stage: Stage, module: nn.Module, batch: int) -> str:
        """Return a key of all that decides the times. Weights do not, so models of one shape share a choice."""
        shapes: object = [tuple(parameter.shape) for parameter in module.parameters()]
        if isinstance(module, EncoderStage | StepStage):
            config = module.step.model.config
            shapes = (config.architecture, config.sources, len(config.vocabulary), module.step.beam)
        precision = str(next(module.parameters()).dtype)
        return key_of("kernel choice", self._gpu, stage, shapes, batch, precision, _code_key(), versions())
