"""Carry out a job: get its features, build its model, train it, and see what it learned."""

import logging
import os
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from msgspec.structs import replace

from capkit import __version__
from capkit.config import BUNDLED_MODEL
from capkit.data.split_record import record_splits
from capkit.data.store import StoreHeader
from capkit.errors import CapkitError
from capkit.models.captioner import Captioner
from capkit.models.storage import load_model
from capkit.text.vocabulary import SPECIAL_TOKENS
from capkit.training.captions import Captions
from capkit.training.feature_source import Extract, open_features
from capkit.training.init import first_model, number_captions, resumed_model
from capkit.training.job import Job
from capkit.training.loop import Trainer
from capkit.training.new_words import start_new_words
from capkit.training.outcome import TrainResult, assess_run, find_failure
from capkit.training.run_folder import START_FOLDER, RunFolder, copy_model
from capkit.training.run_record import LOCK_FILE, RECORD_FILE, RUN_FORMAT, RunRecord
from capkit.training.share import write_share_folder
from capkit.training.stages import Stage, plan_stages
from capkit.training.teaching import gather_examples, judge_for
from capkit.training.validation import PhotoSet
from capkit.utils.devices import torch_device
from capkit.utils.distributed import ProcessGroup, process_group
from capkit.utils.files import exclusive, write_json

log = logging.getLogger(__name__)


def _prepare_device(requested: str | None, group: ProcessGroup) -> str:
    # A CPU's bf16 kernels are cached by shape, and batches have thousands: 1,024 of them take gigabytes.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")
    device = torch_device(group.device(requested))
    if device != "cpu":
        torch.cuda.set_device(device)
    return device


def _announce(job: Job, device: str) -> None:
    """Name the model, the extractor, the device and the folder, before any long work."""
    options = job.options
    action = (
        f"Fine-tuning {job.start_name} ({job.model_name})" if job.start else f"Training {job.model_name} from scratch"
    )
    if options.store and options.store.header.extractor:
        features = f"{options.store.header.extractor.name} features from {options.features[0]}"
    elif options.features:
        features = f"features from {', '.join(options.features)}"
    else:
        features = f"the {job.recipe.extractor} extractor"
    log.info("%s with %s on %s, by the %s preset, into %s.", action, features, device, job.preset, job.out)
    if job.start and not options.start and not options.preset:
        log.info("That is the default for a small set. To train from scratch, pass --preset small.")
    if not options.preset and job.recipe.text == "scorer":
        log.info("The model will write no capitals or punctuation. To keep them, pass --set text=verbatim.")


def _has_own_model(job: Job, folder: RunFolder) -> bool:
    """Whether the run goes on from the model in its folder. If not, its first model is built, perhaps again."""
    if not job.start_was_replaced:
        return folder.has_model and folder.saved_step > 0
    if not folder.has_model:
        raise CapkitError(
            f"{job.out} began from an earlier release's bundled model, and holds no model of its own. "
            "Start anew with another --out."
        )
    return True


def _log_sizes(model: Captioner, captions: Captions, known_tokens: int) -> None:
    max_length = model.config.architecture.max_length
    vocab_size = len(model.config.vocabulary)
    log.info(
        "%d photos, %d captions (%d cut to %d tokens), %d words (%d new), %.1f M parameters.",
        len(captions),
        len(captions.lengths),
        np.sum(captions.lengths > max_length),
        max_length,
        vocab_size,
        vocab_size - max(known_tokens, len(SPECIAL_TOKENS)),
        sum(weight.numel() for weight in model.parameters()) / 1e6,
    )


def _teacher(job: Job, device: str) -> Captioner | None:
    """Return the model that the run imitates, if it has a scope or xe.distil."""
    if not job.start or (not job.recipe.xe.distil and job.recipe.scope == "none"):
        return None
    return load_model(job.out / START_FOLDER if job.start_was_replaced else job.start).place(device)


def _record_run(
    job: Job, folder: RunFolder, header: StoreHeader, known_tokens: int, cues: Sequence[str], stages: list[Stage]
) -> None:
    """Write down what a new run was told and which photos it uses, or give an existing run its further epochs."""
    folder.remove_temporary_files()
    if job.record is None:
        record = RunRecord(
            RUN_FORMAT,
            job.recipe,
            job.captions_key,
            header,
            job.start_key,
            preset=job.preset,
            from_bundled=job.start == BUNDLED_MODEL,
            known_tokens=known_tokens,
            cues=tuple(cues),
            capkit_version=__version__,
        )
        write_json(job.out / RECORD_FILE, record)
    elif job.record.recipe != job.recipe:
        log.info("Giving the run more epochs.")
        folder.lengthen(job.record.recipe, job.recipe, stages[0].batches.per_epoch)
        write_json(job.out / RECORD_FILE, replace(job.record, recipe=job.recipe))
    record_splits(job.out, job.dataset, None if job.start_was_replaced else job.start)


def run_job(job: Job, extract: Extract) -> TrainResult:
    """Train or resume a run. `extract` fills its store, if it needs one. All of a group's processes call it."""
    group = process_group()
    folder = RunFolder(job.out)
    device = _prepare_device(job.options.load.device, group)
    _announce(job, device)
    resuming = _has_own_model(job, folder)
    teacher = _teacher(job, device)
    captions, known_tokens = number_captions(job, resuming)

    group.barrier()  # every process has looked at the folder before rank 0 changes it
    with exclusive(job.out / LOCK_FILE, job.out) if group.is_rank_zero else nullcontext():
        photos = job.train_photos + job.val_photos
        store = open_features(job, photos, extract)
        if job.record and job.record.features.identity != store.header.identity:
            raise CapkitError(f"{job.out} was trained on other features. Give those, or choose another --out.")
        rows = store.require_current(job.dataset, photos)
        train_set = PhotoSet(store, job.train_photos, rows[: len(job.train_photos)])
        val_set = PhotoSet(store, job.val_photos, rows[len(job.train_photos) :])

        cues: Sequence[str]
        if resuming and job.record:
            model, cues = resumed_model(job, store.header), job.record.cues
        else:
            model, cues = first_model(job, train_set, captions, device)
        model.place(device)
        _log_sizes(model, captions, known_tokens)

        examples, xe_examples = gather_examples(job, model, teacher, train_set, captions, cues)
        if job.start and not resuming and job.recipe.xe.new_word_rate:
            start_new_words(model, xe_examples, known_tokens)
        stages = plan_stages(job.recipe, model, examples, group, xe_examples, teacher)
        if group.is_rank_zero:
            _record_run(job, folder, store.header, known_tokens, cues, stages)
            if teacher and job.start == BUNDLED_MODEL and not resuming:
                copy_model(job.start, job.out / START_FOLDER)
        has_learned = judge_for(job, model, train_set, cues, known_tokens)
        workers = job.options.workers
        trainer = Trainer(model, job.recipe, stages, val_set, folder, group, workers, known_tokens, has_learned)
        start_model = teacher if cues else model  # the new cues mean nothing to the untrained model
        trainer.run(job.options.max_steps, start_model if job.start else None)

        result = None
        failure = None
        if group.is_rank_zero:
            result = assess_run(job, model, val_set or train_set, trainer.total_steps)
            write_share_folder(job, result, model)
            failure = find_failure(model, result.after, train_set, job.recipe.beam) if result.finished else None
        result, failure = group.broadcast((result, failure))
    if failure:
        advice = "Try more epochs, more photos or another learning rate."
        if not job.start:
            advice += " A small set does far better from the bundled model, which is the default without --preset."
        raise CapkitError(f"The model in {job.out} learned nothing: {failure}. {advice}")
    assert result
    return result
