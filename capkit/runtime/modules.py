"""Build a pipeline's stages as torch modules, on demand."""

from functools import cached_property
from typing import Any

from torch import nn

from capkit.config import Precision
from capkit.decoding.step import BeamStep
from capkit.models.captioner import Captioner
from capkit.models.storage import DTYPES, load_model
from capkit.runtime.base import STAGES, Stage
from capkit.runtime.ensemble import EnsembleEncoder, EnsembleStep
from capkit.runtime.pipeline import Pipeline
from capkit.runtime.stages import EncoderStage, ExtractorStage, StepStage
from capkit.vision.weights import load_extractor
from capkit_kernels.lowering import REFERENCE, Lowering


def captioner_stages(model: Captioner, beam: int) -> dict[Stage, nn.Module]:
    step = BeamStep(model, beam)
    return {"encoder": EncoderStage(step), "step": StepStage(step)}


class StageModules:
    """Call it with a stage's name. Weights are cast before the search is added, whose scores stay in float32.

    int8 gives float32 modules: it is their exported graphs that are quantised.
    """

    def __init__(
        self, pipeline: Pipeline, precision: Precision, device: str = "cpu", lowering: Lowering = REFERENCE
    ) -> None:
        self.pipeline, self.dtype, self.device, self.lowering = (
            pipeline,
            DTYPES["fp32" if precision == "int8" else precision],
            device,
            lowering,
        )

    @cached_property
    def _extractor(self) -> nn.Module:
        spec = self.pipeline.require_extractor()
        return ExtractorStage(load_extractor(spec).to(self.device, self.dtype), spec.sources).eval()

    @cached_property
    def _captioner(self) -> dict[Stage, nn.Module]:
        members: list[dict[Stage, Any]] = [
            captioner_stages(load_model(folder).to(self.device, self.dtype).lower(self.lowering), self.pipeline.beam)
            for folder in (self.pipeline.require_model(), *self.pipeline.partners)
        ]
        if len(members) == 1:
            return members[0]
        encoders, steps = ([each[stage] for each in members] for stage in STAGES[1:])
        return {"encoder": EnsembleEncoder(encoders), "step": EnsembleStep(steps)}

    def __call__(self, stage: Stage) -> nn.Module:
        return self._extractor if stage == "extractor" else self._captioner[stage]
