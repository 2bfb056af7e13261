"""Build a pipeline's stages as torch modules, on demand."""

from functools import cached_property

from torch import nn

from capkit.config import Precision
from capkit.decoding.step import BeamStep
from capkit.models.captioner import Captioner
from capkit.models.storage import DTYPES, load_model
from capkit.runtime.base import Stage
from capkit.runtime.pipeline import Pipeline
from capkit.runtime.stages import EncoderStage, ExtractorStage, StepStage
from capkit.vision.weights import load_extractor
from capkit_kernels.lowering import REFERENCE, Lowering


def captioner_stages(model: Captioner, beam: int) -> dict[Stage, nn.Module]:
    step = BeamStep(model, beam)
    return {"encoder": EncoderStage(step), "step": StepStage(step)}


class StageModules:
    """Call it with a stage's name. Weights are cast before the search is added, whose scores stay in float32."""

    def __init__(
        self, pipeline: Pipeline, precision: Precision, device: str = "cpu", lowering: Lowering = REFERENCE
    ) -> None:
        self.pipeline, self.dtype, self.device, self.lowering = pipeline, DTYPES[precision], device, lowering

    @cached_property
    def _extractor(self) -> nn.Module:
        spec = self.pipeline.require_extractor()
        return ExtractorStage(load_extractor(spec).to(self.device, self.dtype), spec.sources).eval()

    @cached_property
    def _captioner(self) -> dict[Stage, nn.Module]:
        model = load_model(self.pipeline.require_model()).to(self.device, self.dtype).lower(self.lowering)
        return {stage: module.eval() for stage, module in captioner_stages(model, self.pipeline.beam).items()}

    def __call__(self, stage: Stage) -> nn.Module:
        return self._extractor if stage == "extractor" else self._captioner[stage]
