"""Learning rates as plain functions of the step, so that a resumed run has no schedule to restore."""

import math

from capkit.training.recipe import CrossEntropySettings, SelfCriticalSettings, StageSettings

_PAPER_XE_EPOCHS, _PAPER_WARMUP = 19, 20_000


def _cosine(settings: StageSettings, step: int, steps_per_epoch: int) -> float:
    total = settings.epochs * steps_per_epoch
    warmup = min(settings.warmup_steps, total // 2)
    if step < warmup:
        return settings.learning_rate * (step + 1) / warmup
    return settings.learning_rate * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2


def cross_entropy_rate(settings: CrossEntropySettings, step: int, steps_per_epoch: int) -> float:
    """`step` counts from 0 within the stage."""
    if settings.schedule != "paper":
        return _cosine(settings, step, steps_per_epoch) if settings.schedule == "cosine" else settings.learning_rate
    epoch = step // steps_per_epoch + 1
    return settings.learning_rate * (min(epoch / 4, 1) if epoch <= 10 else 0.2 if epoch <= 12 else 0.04)


def self_critical_rate(settings: SelfCriticalSettings, step: int, steps_per_epoch: int, width: int) -> float:
    """The paper counts epochs through both stages, so this stage's first is its 20th."""
    if settings.schedule != "paper":
        return _cosine(settings, step, steps_per_epoch) if settings.schedule == "cosine" else settings.learning_rate
    epoch = _PAPER_XE_EPOCHS + step // steps_per_epoch + 1
    if epoch <= 40:
        return settings.learning_rate * (1 if epoch <= 28 else 0.1)
    return width**-0.5 * min(epoch**-0.5, epoch * _PAPER_WARMUP**-1.5)  # eq. 20's last line
