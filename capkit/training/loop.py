"""The training loop: steps, validation after each epoch, checkpoints, and stopping without loss."""

import dataclasses
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from capkit.errors import CapkitError, StoppedError
from capkit.metrics.scores import cider
from capkit.models.captioner import Captioner
from capkit.training.recipe import Recipe
from capkit.training.run_folder import RunFolder, Snapshot, TrainingLogger
from capkit.training.stages import Stage, learning_rate
from capkit.training.train_step import TrainStep, WeightAverage
from capkit.training.validation import SAMPLES, PhotoSet, as_scored, caption_photos
from capkit.utils.display import printable
from capkit.utils.distributed import ProcessGroup
from capkit.utils.prefetch import load_ahead
from capkit.utils.progress import progress

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_CHECKPOINTS = 300
_STEPS_BETWEEN_LOGS = 50
_BATCHES_AHEAD = 8
_MIN_VAL_PHOTOS = 2  # CIDEr weighs words by how many photos share them
_MIN_STEPS_TO_LEARN = 100  # a model can repeat its training captions some time before it can vary them
_MIN_EPOCHS_TO_LEARN = 3


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM in a list, for the loop to act on between steps. Only the main thread can catch them."""
    caught: list[int] = []
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[number] = signal.signal(number, lambda number, _: caught.append(number))
    try:
        yield caught
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


@dataclass
class Trainer:
    """Takes a run's steps, which are counted through all its stages.

    Every process of the group runs this, and only rank 0 writes.
    """

    model: Captioner
    recipe: Recipe
    stages: list[Stage]
    val_set: PhotoSet
    folder: RunFolder
    group: ProcessGroup
    workers: int  # threads that load batches
    known_tokens: int  # later tokens of the vocabulary are new to the starting model
    has_learned: Callable[[], bool] | None = None  # if it says so after an epoch, cross-entropy ends
    logger: TrainingLogger | None = None  # rank 0's, while it runs
    shown_captions: dict[str, str] = dataclasses.field(default_factory=dict)  # the last epoch's samples, by photo

    @property
    def total_steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    @property
    def can_validate(self) -> bool:
        return len(self.val_set) >= _MIN_VAL_PHOTOS

    def run(self, max_steps: int | None = None, start_model: Captioner | None = None) -> None:
        """Go on from the last checkpoint. `max_steps` pauses the run early, without changing its schedule.

        The score of `start_model` is the one to beat.
        """
        total = self.total_steps
        resumed_after = self.group.broadcast(self.folder.saved_step)
        stop = min(total, max_steps or total)
        if resumed_after >= stop:
            log.info("The run has already taken %d of its %d steps.", resumed_after, total)
            return
        if resumed_after:
            log.info("Resuming after step %d of %d.", resumed_after, total)
        if not self.can_validate:
            log.warning("A score needs two val photos, and the set has fewer. The run keeps its last model, unscored.")

        if self.group.is_rank_zero:
            self.logger = TrainingLogger(self.folder, resumed_after)
        with _deferred_signals() as signals, closing(self.logger) if self.logger else nullcontext():
            if start_model and not resumed_after:
                # This also stores the starting model, so that the run no longer depends on the original.
                self._validate(start_model, self.stages[0], step=0, epoch=0)
            for index, stage in enumerate(self.stages):
                offset = sum(earlier.steps for earlier in self.stages[:index])
                first = max(0, resumed_after - offset)
                last = min(stage.steps, stop - offset)
                if first < last:
                    self._run_stage(stage, offset, first, last, signals)
        if stop < self.total_steps:
            log.info("Paused after step %d of %d. Leave out --max-steps to go on.", stop, self.total_steps)

    def _ends_early(self, stage: Stage, step: int, epoch: int) -> bool:
        """Say whether the model has learned its captions in this epoch. If so, make it the stage's last."""
        is_due = step >= _MIN_STEPS_TO_LEARN and epoch >= _MIN_EPOCHS_TO_LEARN
        if self.has_learned is None or stage.name != "xe" or not is_due:
            return False
        if not self.group.broadcast(self.group.is_rank_zero and self.has_learned()):
            if epoch == stage.settings.epochs:
                log.warning("The model still misses some of the set's recurring text. A higher xe.epochs trains on.")
            return False
        log.info("The model now writes the set's recurring text, so epoch %d is the last.", epoch)
        self.stages[0] = dataclasses.replace(stage, settings=replace(stage.settings, epochs=epoch))
        if self.group.is_rank_zero:
            self.folder.end_cross_entropy(epoch)
        return True

    def _run_stage(self, stage: Stage, offset: int, first: int, last: int, signals: list[int]) -> None:
        """Take a stage's steps from `first` to `last`, which count from its start. `offset` steps came before it."""
        if offset and not first:
            self.folder.first_stage.load_kept_weights(self.model)
        train_step = TrainStep(
            stage.make_objective(), stage.settings, self.group, self.recipe.compile, self.known_tokens
        )
        average = WeightAverage(self.model, stage.settings.average_decay)
        if first:
            self.folder.load_checkpoint(self.model, train_step.optimizer, average)

        batches = load_ahead(
            range(first, last), lambda index: train_step.prepare(stage.batches(index)), _BATCHES_AHEAD, self.workers
        )
        unlogged: list[Tensor] = []  # each step's loss and metric, still on the device
        saved_at = time.monotonic()
        with progress(f"Training ({stage.name})", last, first) as advance:
            for done, batch in enumerate(batches, first + 1):
                self._seed_step(stage, done)
                rate = learning_rate(stage.settings, stage.batches.per_epoch, self.recipe.model.width, done - 1)
                unlogged.append(train_step(batch, rate))
                average.update(done)
                advance(1)

                step = offset + done
                epoch = math.ceil(done / stage.batches.per_epoch)
                ends_epoch = done % stage.batches.per_epoch == 0
                stop_signal, checkpoint_is_due = self._poll(signals, saved_at)
                should_validate = ends_epoch or done == last
                should_log = should_validate or stop_signal or done % _STEPS_BETWEEN_LOGS == 0
                should_save = should_validate or stop_signal or checkpoint_is_due
                if not should_log and not should_save:
                    continue

                metric = self._finite_mean(unlogged, step)
                if should_log:
                    unlogged.clear()
                    if self.logger:
                        self.logger.write(stage.name, step, epoch, {train_step.objective.metric: metric, "rate": rate})
                ends_early = False
                if should_validate:
                    with average.applied():
                        ends_early = ends_epoch and self._ends_early(stage, step, epoch)
                        result = self._validate(self.model, stage, step, epoch)
                        # Only epochs' ends compete here, so that a pause cannot change where the next stage starts.
                        if ends_epoch and stage.name != self.stages[-1].name and self.group.is_rank_zero:
                            self.folder.first_stage.offer(self.model, result, "fp32", self.recipe.keep)
                if should_save:
                    if self.group.is_rank_zero:
                        self.folder.save_checkpoint(step, self.model, train_step.optimizer, average)
                    saved_at = time.monotonic()
                if stop_signal:
                    self.group.barrier()  # torchrun would kill rank 0, still saving, once another rank had ended
                    raise StoppedError(f"Stopped and saved at step {step}. The same command resumes.", stop_signal)
                if ends_early:
                    break
        self.group.barrier()

    def _seed_step(self, stage: Stage, done: int) -> None:
        """Seed dropout and sampling afresh for each step, which leaves no generator's state to save."""
        sequence = np.random.SeedSequence([*stage.batches.seed, 2, done, self.group.rank])
        torch.manual_seed(sequence.generate_state(1)[0])

    def _poll(self, signals: list[int], saved_at: float) -> tuple[int, bool]:
        """Agree among the processes on the signal that stops the run, or 0, and on whether a checkpoint is due."""
        is_due = time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS
        votes = self.group.gather((max(signals, default=0), is_due))
        return max(number for number, _ in votes), any(due for _, due in votes)

    def _finite_mean(self, results: list[Tensor], step: int) -> float:
        """Wait for these steps, and return their mean metric. Nothing is saved until it has passed here as finite."""
        weight_norm = torch.nn.utils.get_total_norm([weight.detach() for weight in self.model.parameters()])
        means = torch.stack(results).mean(0) + 0 * weight_norm  # a weight that is not finite spoils the means
        loss, metric = np.mean(self.group.gather(means.tolist()), axis=0)
        if not math.isfinite(loss):
            raise CapkitError(
                f"The loss stopped being finite by step {step}. The run keeps its last good state, of step "
                f"{self.folder.saved_step}. Check the features, or start a run with a lower learning rate."
            )
        return float(metric)

    def _validate(self, model: Captioner, stage: Stage, step: int, epoch: int) -> Snapshot:
        """Score a model on the val photos, log that, and offer the run's model to its folder under that score."""
        result = Snapshot(step)
        if self.can_validate:
            own_photos = self.val_set.select(self.group.shard(list(range(len(self.val_set)))))
            captions = self.group.unshard(caption_photos(model, own_photos, self.recipe.beam))
            config = self.model.config
            score = cider(as_scored(config, captions), [as_scored(config, own) for own in self.val_set.references])
            result = Snapshot(step, score, dict(zip(self.val_set.names[:SAMPLES], captions, strict=False)))
        if self.logger is None:
            return result

        is_kept = self.folder.offer(self.model, result, self.recipe.save_precision, self.recipe.keep)
        if self.can_validate:
            self.logger.write(stage.name, step, epoch, {"val_cider": score}, result.captions)
            remark = " (best)" if is_kept and self.recipe.keep == "best" else ""
            changed = {name: text for name, text in result.captions.items() if text != self.shown_captions.get(name)}
            self.shown_captions = result.captions
            lines = "".join(f"\n  {printable(name)}: {printable(text)}" for name, text in changed.items())
            log.info("%s epoch %d, step %d: val CIDEr %.1f%s%s", stage.name, epoch, step, score, remark, lines)
        return result
