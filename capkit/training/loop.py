"""The training loop: steps, validation after each epoch, and checkpoints."""

import logging
import math
import time
from collections.abc import Sequence

import numpy as np
import torch

from capkit.data.caption_files import Photo
from capkit.data.features import Source
from capkit.errors import CapkitError
from capkit.metrics.cider import cider
from capkit.models.captioner import Captioner
from capkit.progress import progress
from capkit.runtime.eager import to_tensor
from capkit.training.batches import TrainingSet, drop_tokens
from capkit.training.cross_entropy import cross_entropy_loss
from capkit.training.recipe import Recipe
from capkit.training.run_folder import RunFolder
from capkit.training.schedules import cross_entropy_rate
from capkit.training.validation import caption_stored

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_CHECKPOINTS = 300


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


class Trainer:
    def __init__(
        self, model: Captioner, recipe: Recipe, photos: TrainingSet, val: Sequence[Photo], folder: RunFolder
    ) -> None:
        self.model, self.recipe, self.photos, self.val, self.folder = model, recipe, photos, val, folder
        self.device, settings = model.positions.device, recipe.xe
        self.bf16 = recipe.precision == "bf16" or (recipe.precision == "auto" and has_bf16(self.device))
        self.steps_per_epoch = math.ceil(len(photos) / settings.batch)
        self.optimizer = torch.optim.AdamW(
            model.parameters(), betas=settings.betas, weight_decay=settings.weight_decay, fused=True
        )

    def _step(self, step: int) -> float:
        settings, (epoch, index) = self.recipe.xe, divmod(step, self.steps_per_epoch)
        order = np.random.default_rng([self.recipe.seed, 0, epoch]).permutation(len(self.photos))
        # Seeding every step leaves no generator state to save.
        random = np.random.default_rng([self.recipe.seed, 1, step])
        torch.manual_seed(random.integers(2**63))
        batch = self.photos.batch(order[index * settings.batch :][: settings.batch])
        features = {
            name: Source(*(to_tensor(array).to(self.device) for array in source))
            for name, source in drop_tokens(batch.features, settings.keep_tokens, random).items()
        }
        captions, owners = (to_tensor(array).to(self.device) for array in (batch.captions, batch.owners))
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            loss = cross_entropy_loss(self.model.train(), features, captions, owners, settings.label_smoothing)
        if not loss.isfinite():
            raise CapkitError(f"The loss is not finite at step {step + 1}. The last good state is kept.")
        self.optimizer.zero_grad()
        loss.backward()
        if settings.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), settings.clip, foreach=True)
        self.optimizer.param_groups[0]["lr"] = cross_entropy_rate(settings, step, self.steps_per_epoch)
        self.optimizer.step()
        return loss.item()

    def _validate(self, steps: int, loss: float) -> None:
        captions = caption_stored(self.model, self.photos.store, [photo.name for photo in self.val], self.recipe.beam)
        score = cider(captions, [photo.captions for photo in self.val])
        best = self.folder.offer(self.model, score, self.recipe.save_precision)
        epoch = math.ceil(steps / self.steps_per_epoch)
        self.folder.log(epoch=epoch, step=steps, loss=loss, val_cider=score)
        log.info("Epoch %d, step %d: loss %.3f, val CIDEr %.1f%s", epoch, steps, loss, score, " (best)" * best)

    def run(self, max_steps: int | None = None) -> None:
        """Go on from the last checkpoint. `max_steps` stops early without changing the schedule."""
        total = self.recipe.xe.epochs * self.steps_per_epoch
        stop = min(total, max_steps or total)
        if first := self.folder.saved_step:
            log.info("Resuming after step %d of %d.", first, total)
            self.folder.restore(self.model, self.optimizer)
        losses, saved = [], time.monotonic()
        with progress("Training", stop, first) as advance:
            for step in range(first, stop):
                losses.append(self._step(step))
                advance(1)
                pause = (step + 1) % self.steps_per_epoch == 0 or step + 1 == stop
                if pause:
                    self._validate(step + 1, float(np.mean(losses)))
                    losses.clear()
                if pause or time.monotonic() - saved > _SECONDS_BETWEEN_CHECKPOINTS:
                    self.folder.save_checkpoint(step + 1, self.model, self.optimizer)
                    saved = time.monotonic()
