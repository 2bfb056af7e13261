"""A recipe's stages: what each one trains on, with which objective, at which rates.

Learning rates are plain functions of the step within its stage, from 0, so a resumed run has no schedule to restore.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from capkit.models.captioner import Captioner
from capkit.training.batches import Batches, Examples
from capkit.training.objectives import CrossEntropy, Distillation, Objective, SelfCritical
from capkit.training.recipe import CrossEntropySettings, Recipe, StageSettings
from capkit.training.reward import CiderReward
from capkit.utils.devices import has_bf16
from capkit.utils.distributed import ProcessGroup

_PAPER_XE_EPOCHS = 19
_PAPER_WARMUP = 20_000  # w in equation 20


def learning_rate(settings: StageSettings, steps_per_epoch: int, width: int, step: int) -> float:
    """Return the rate of a stage's step. The cosine schedule is a straight rise, then half a cosine to 0."""
    peak = settings.learning_rate
    if settings.schedule == "constant":
        return peak
    if settings.schedule == "cosine":
        total = settings.epochs * steps_per_epoch
        warmup = min(settings.warmup_steps, total // 2)
        if step < warmup:
            return peak * (step + 1) / warmup
        return peak * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2

    # The paper's equation 20. It counts epochs through both stages, so SCST's first is its 20th.
    epoch = step // steps_per_epoch + 1
    if isinstance(settings, CrossEntropySettings):
        if epoch <= 10:
            return peak * min(epoch / 4, 1)
        return peak * (0.2 if epoch <= 12 else 0.04)
    epoch += _PAPER_XE_EPOCHS
    if epoch <= 40:
        return peak * (1 if epoch <= 28 else 0.1)
    return width**-0.5 * min(epoch**-0.5, epoch * _PAPER_WARMUP**-1.5)


@dataclass(frozen=True)
class Stage:
    """Cross-entropy or SCST, ready to run."""

    name: str
    settings: StageSettings
    batches: Batches
    make_objective: Callable[[], Objective]  # the reward's tables take time, so they wait until they are needed

    @property
    def steps(self) -> int:
        return self.settings.epochs * self.batches.per_epoch


def plan_stages(
    recipe: Recipe,
    model: Captioner,
    examples: Examples,
    group: ProcessGroup,
    xe_examples: Examples | None = None,
    teacher: Captioner | None = None,
) -> list[Stage]:
    """Return the stages that have epochs, in order. Cross-entropy takes `xe_examples`, if it has its own."""
    xe = recipe.xe
    scst = recipe.scst
    bf16 = recipe.precision == "bf16" or (recipe.precision == "auto" and has_bf16(str(model.device)))
    few_shapes = model.device.type == "cuda" or recipe.compile
    make_batches = partial(Batches, group=group, few_shapes=few_shapes)

    def xe_objective() -> Objective:
        if teacher:
            return Distillation(model, teacher, bf16, xe)
        return CrossEntropy(model, bf16, xe.label_smoothing, xe.feature_dropout)

    def scst_objective() -> Objective:
        reward = CiderReward(examples.captions, scst.reward_end_token, model.config.verbatim)
        return SelfCritical(model, bf16, scst, recipe.beam, reward)

    xe_examples = xe_examples or examples
    if xe.batch_of == "captions":
        xe_examples = xe_examples.one_per_caption()
    xe_batches = make_batches(
        xe_examples, xe.batch, (recipe.seed, 0), recipe.model.max_length, xe.keep_tokens, xe.extra_share
    )
    scst_batches = make_batches(examples, scst.batch, (recipe.seed, 1), None, scst.keep_tokens, scst.extra_share)
    stages = [Stage("xe", xe, xe_batches, xe_objective), Stage("scst", scst, scst_batches, scst_objective)]
    return [stage for stage in stages if stage.settings.epochs]
