"""Learning rates as plain functions of the step, so that a resumed run has no schedule to restore."""

import math

from capkit.training.recipe import CrossEntropySettings


def cross_entropy_rate(settings: CrossEntropySettings, step: int, steps_per_epoch: int) -> float:
    """`step` counts from 0."""
    if settings.schedule == "paper":
        epoch = step // steps_per_epoch + 1
        return settings.learning_rate * (min(epoch / 4, 1) if epoch <= 10 else 0.2 if epoch <= 12 else 0.04)
    total = settings.epochs * steps_per_epoch
    warmup = min(settings.warmup_steps, total // 2)
    if step < warmup:
        return settings.learning_rate * (step + 1) / warmup
    return settings.learning_rate * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
