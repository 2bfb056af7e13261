"""Record what torch computes on a few inputs, and check another runtime against that record. Checking needs no torch.

A reference is a dictionary of arrays, for three photos:

    pixels              [photo, size, size, 3]      the extractor's input
    extracted/<name>    [photo, ...]                the extractor's outputs
    given/<name>        [photo, ...]                random features, the encoder's input
    state/<name>        [step + 1, photo, ...]      the beam search's state at the start and after each step
    words               [step, photo, beam, 16]     the likeliest next words
    log_probs           [step, photo, beam, 16]     their log-probabilities
    controls/<name>     [photo, ...]                controls that turn each photo's search away from its first result
    steered/<name>      [step + 1, photo, ...]      the state again, under those controls
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from capkit import __version__
from capkit.artifacts.manifest import (
    EXPORT_FORMAT,
    REFERENCE_FILE,
    Agreement,
    Export,
    Manifest,
    StoredFile,
    portable_config,
)
from capkit.config import SAMPLE_PHOTO, WEIGHTS_FILE, ExtractorSpec, ModelConfig, Precision, SourceSpec, read_config
from capkit.decoding.search import Controls, run_search
from capkit.errors import DisagreementError
from capkit.features import Features, Source, flat_names, flatten, random_features, take, unflatten
from capkit.media.images import load_pixels
from capkit.runtime.interface import BEAM_STATE, CONTROL_BUFFERS, Runtime, Stage
from capkit.runtime.pipeline import Pipeline
from capkit.text.vocabulary import IMPOSSIBLE, UNKNOWN
from capkit.utils.cache import remembered_digest

Reference = dict[str, np.ndarray]

# Three photos repeat down a batch. Batch sizes are mostly powers of two, so rows that get swapped are noticed.
_PHOTOS = 3
_WORDS_COMPARED = 16
# A CPU has no kernels that depend on the batch, and its extractor takes seconds for a large one.
_MAX_CPU_EXTRACTOR_BATCH = 2


class Tolerance(NamedTuple):
    """The most that a runtime may differ from torch in float32."""

    features: float  # relative error
    log_probs: float  # root mean square error


TOLERANCES: dict[Precision, Tolerance] = {
    "fp32": Tolerance(1e-3, 2e-3),
    "fp16": Tolerance(0.02, 0.03),
    "bf16": Tolerance(0.08, 0.2),
    "int8": Tolerance(0.3, 0.3),
}
# Where patches are merged into tokens, a near tie merges others, and then these apply. With SigLIP 2 in int8, the three
# photos differed by up to 0.50 patch by patch and 0.23 in the pooled token; the wrong photo differed by 0.93 or more.
_PATCH_TOLERANCE = 0.75
_TOLERANCE_AFTER_ANOTHER_MERGE = 0.4
# A fault changes the merges too, and must not loosen its own limit. A near tie moves only some pictures far, and a
# fault moves them all, so one picture's pooled token must be this close. With rounding simulated on SigLIP 2, it was
# past the limit in 2 of 12 pictures in fp16 and in 1 in bf16. Another GELU moved each of the three by 0.25 or more.
_CLOSEST_PICTURE_TOLERANCES: dict[Precision, float] = {"fp32": 1e-3, "fp16": 0.1, "bf16": 0.2, "int8": 0.3}


class _Fault(Exception):
    """How a runtime differs from the reference. `check_runtime` adds which runtime, and at which batch size."""


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


# Recording.


def record_extractor(runtime: Runtime, spec: ExtractorSpec) -> Reference:
    """Record the extractor's outputs for the sample photo, upside down, and transposed with its colours reversed."""
    photo = load_pixels(SAMPLE_PHOTO, spec.preprocessing)
    pixels = np.stack([photo, photo[::-1], photo.transpose(1, 0, 2)[..., ::-1]])
    runtime.extract(pixels)
    names = flat_names(spec.sources)
    reference = {"pixels": pixels}
    for name, array in zip(names, runtime.read(*names), strict=True):
        reference[f"extracted/{name}"] = array
    return reference


def _record_search(
    runtime: Runtime, max_length: int, key: str, controls: Controls[np.ndarray] | None = None
) -> tuple[Reference, np.ndarray]:
    """Return a whole search's states, named <key>/<name>, and its log-probabilities [step, photo, beam, vocab_size]."""
    runtime.encode()
    states = [runtime.read(*BEAM_STATE)]
    step_log_probs = []
    for _ in range(max_length):
        runtime.step(controls)
        states.append(runtime.read(*BEAM_STATE))
        [logits] = runtime.read("logits")
        step_log_probs.append(_log_softmax(logits))
    stacked = {f"{key}/{name}": np.stack([state[index] for state in states]) for index, name in enumerate(BEAM_STATE)}
    return stacked, np.stack(step_log_probs)


def _controls_against(best_tokens: np.ndarray, neutral: Controls[np.ndarray]) -> Controls[np.ndarray]:
    """Return controls that rule out the three photos' captions, [photo, max_length], each by other means."""
    controls = Controls(*(field.copy() for field in neutral))
    longest = best_tokens.shape[1] - 1
    first_words = best_tokens[:, 0]

    controls.word_penalties[0, first_words[0]] = IMPOSSIBLE

    controls.prefix[1, 0] = UNKNOWN
    controls.min_length[1] = longest

    controls.ending_penalties[2, first_words[2]] = IMPOSSIBLE
    controls.max_length[2] = 1
    return controls


def record_captioner(runtime: Runtime, config: ModelConfig) -> Reference:
    """Record a whole beam search on padded random features, and another under controls."""
    max_length = config.architecture.max_length
    features = random_features(config.sources, _PHOTOS, padded=True)
    runtime.give_features(features, config.sources)
    reference, log_probs = _record_search(runtime, max_length, "state")

    neutral = Controls(*runtime.read(*CONTROL_BUFFERS))
    controls = _controls_against(reference["state/tokens"][-1, :, 0], neutral)
    steered_states, _ = _record_search(runtime, max_length, "steered", controls)
    reference |= steered_states
    for name, array in controls._asdict().items():
        reference[f"controls/{name}"] = array

    for name, array in zip(flat_names(config.sources), flatten(features, config.sources), strict=True):
        reference[f"given/{name}"] = array
    reference["words"] = np.argsort(-log_probs, axis=-1)[..., :_WORDS_COMPARED]
    reference["log_probs"] = np.take_along_axis(log_probs, reference["words"], -1)
    return reference


def record_with_torch(pipeline: Pipeline, modules: Callable[[Stage], Any] | None = None) -> Reference:
    """Record a pipeline's reference with eager torch, in float32, on the CPU. `modules` saves loading it again."""
    from capkit.runtime.backends.eager import TorchRuntime
    from capkit.runtime.stages import StageModules

    runtime = TorchRuntime(modules or StageModules(pipeline, "fp32"), "cpu", "fp32", _PHOTOS)
    reference: Reference = {}
    if pipeline.model:
        reference |= record_captioner(runtime, read_config(pipeline.model))
    if pipeline.extractor:
        reference |= record_extractor(runtime, pipeline.extractor)
    return reference


def new_export(
    pipeline: Pipeline, folder: Path, max_batch: int, reference: Reference, versions: dict[str, str]
) -> Export:
    """Write a reference into `folder`, and return an export of the pipeline that has no graphs yet."""
    reference_file = folder / REFERENCE_FILE
    contiguous = {name: np.ascontiguousarray(array) for name, array in reference.items()}
    reference_file.write_bytes(safetensors.numpy.save(contiguous))
    manifest = Manifest(
        format_version=EXPORT_FORMAT,
        model=portable_config(read_config(pipeline.model)) if pipeline.model else None,
        extractor=pipeline.extractor and pipeline.extractor.portable(),
        weights_sha256=remembered_digest(pipeline.model / WEIGHTS_FILE) if pipeline.model else None,
        beam=pipeline.beam,
        max_batch=max_batch,
        versions={"capkit": __version__} | versions,
        reference=StoredFile.of(reference_file, folder),
        graphs={},
    )
    return Export(folder, manifest)


def reference_of(export: Export, precision: Precision) -> Reference:
    """Read what an export's graphs in one precision are checked against, or raise if it is damaged."""
    reference = safetensors.numpy.load_file(export.manifest.reference.inside(export.folder))
    if export.manifest.graphs[precision].takes_controls:
        return reference
    return {name: array for name, array in reference.items() if not name.startswith("controls/")}


# Checking. `rows` [batch] says which of the reference's photos each row of a batch holds.


def _stored_features(reference: Reference, prefix: str, sources: tuple[SourceSpec, ...], rows: np.ndarray) -> Features:
    return unflatten([reference[f"{prefix}/{name}"][rows] for name in flat_names(sources)], sources)


def _stored_state(reference: Reference, step: int, rows: np.ndarray, key: str = "state") -> dict[str, np.ndarray]:
    """Return the beam search's state after `step` steps."""
    return {name: reference[f"{key}/{name}"][step][rows] for name in BEAM_STATE}


def _region_error(found: Source, expected: Source) -> float:
    """Return one photo's median distance from an expected region to the nearest that was found.

    Near ties reorder a detector's regions, and swap those at the cut, so they cannot be compared in order.
    """
    found_tokens = found.tokens[found.mask]
    expected_tokens = expected.tokens[expected.mask]
    lengths = np.linalg.norm(expected_tokens, axis=-1, keepdims=True).clip(1e-9)
    distances = np.linalg.norm(expected_tokens[:, None] - found_tokens, axis=-1) / lengths  # [expected, found]
    distances += np.abs(expected.boxes[expected.mask][:, None] - found.boxes[found.mask]).max(-1)
    distances += expected.labels[expected.mask][:, None] != found.labels[found.mask]
    return float(np.median(distances.min(1, initial=np.inf)))


def feature_error(found: Features, expected: Features) -> float:
    """Return the relative error of the worst source of the worst photo in a batch."""
    errors: list[float] = []
    for name, source in found.items():
        if source.boxes is not None:
            for row in range(len(source.mask)):
                errors.append(_region_error(take(found, row)[name], take(expected, row)[name]))
        elif (source.mask != expected[name].mask).any():
            return np.inf
        else:
            tokens = expected[name].tokens
            errors.extend(np.linalg.norm(source.tokens - tokens, axis=(1, 2)) / np.linalg.norm(tokens, axis=(1, 2)))
    return float(np.max(errors))


def _relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _patch_error(found: Source, expected: Source) -> float:
    """Return one photo's relative error when each patch takes the token that covers it, however they were merged."""
    if (found.patches.sum(0) != 1).any():  # patches is [tokens, patches]
        return np.inf
    found_by_patch = found.patches.T.astype(np.float32) @ found.tokens
    expected_by_patch = expected.patches.T.astype(np.float32) @ expected.tokens
    return _relative_error(found_by_patch, expected_by_patch)


def _is_merged_alike(found: Features, expected: Features, precision: Precision) -> bool:
    """Whether an extractor that merges patches into tokens merged the same ones. Any other extractor did."""
    merged = [name for name, source in found.items() if source.patches is not None]
    if merged and precision == "int8":  # it rounds so coarsely that earlier layers merge differently too
        return False
    return all(np.array_equal(found[name].patches, expected[name].patches) for name in merged)


class _PictureError(NamedTuple):
    """How one picture's features differ from the reference's."""

    worst: float  # of any source
    pooled: float  # of the sources that are neither merged tokens nor regions
    is_merged_alike: bool


def _check_picture(found: Features, expected: Features, precision: Precision) -> _PictureError:
    """Compare the features of a batch of one picture, and raise _Fault if no near tie could explain them."""
    is_merged_alike = _is_merged_alike(found, expected, precision)
    errors = []
    pooled_errors = [0.0]
    for name, source in found.items():
        limit = TOLERANCES[precision].features
        if is_merged_alike or source.boxes is not None:
            error = feature_error({name: source}, expected)
        elif source.patches is not None:
            error = _patch_error(take(found, 0)[name], take(expected, 0)[name])
            limit = _PATCH_TOLERANCE
        else:
            error = feature_error({name: source}, expected)
            limit = _TOLERANCE_AFTER_ANOTHER_MERGE
            pooled_errors.append(error)
        if not error <= limit:  # NaN fails too
            raise _Fault(f"features differ by {error:.2g}, past {limit}")
        errors.append(error)
    return _PictureError(max(errors), max(pooled_errors), is_merged_alike)


def _check_extractor(runtime: Runtime, reference: Reference, spec: ExtractorSpec, batch: int) -> float:
    """Return the worst error of the features, or raise _Fault. A small batch takes more pictures until one is close."""
    limit = _CLOSEST_PICTURE_TOLERANCES[runtime.precision]
    errors: list[_PictureError] = []
    merged_differently = set()
    for first_picture in range(0, _PHOTOS, batch):
        rows = (first_picture + np.arange(batch)) % _PHOTOS
        runtime.extract(reference["pixels"][rows])
        found = runtime.read_features(spec.sources)
        for row, picture in enumerate(rows):
            expected = _stored_features(reference, "extracted", spec.sources, rows[row : row + 1])
            errors.append(_check_picture(take(found, slice(row, row + 1)), expected, runtime.precision))
            if not errors[-1].is_merged_alike:
                merged_differently.add(picture)
        if runtime.precision == "fp32" and len(merged_differently) > 1:  # one may be a near tie
            raise _Fault("it merges other patches")
        closest = min(error.pooled for error in errors)
        if closest <= limit:
            return max(error.worst for error in errors)
    raise _Fault(f"every picture's features differ by {closest:.2g} or more, past {limit}")


def _teacher_forced_error(runtime: Runtime, reference: Reference, rows: np.ndarray, tolerance: float) -> float:
    """Return the worst photo's root mean square error in log-probabilities, or raise _Fault.

    Each step starts from the reference's own state, so a near tie that falls the other way cannot part the two.
    """
    runtime.encode()
    squared_errors = np.zeros(len(rows))
    counts = np.zeros(len(rows))
    score_errors = []
    for step in range(len(reference["words"])):
        before = _stored_state(reference, step, rows)
        runtime.run("step", before)
        logits, scores = runtime.read("logits", "scores")

        log_probs = np.take_along_axis(_log_softmax(logits), reference["words"][step][rows], -1)
        errors = log_probs - reference["log_probs"][step][rows]  # [batch, beam, word]
        is_alive = (before["scores"] > IMPOSSIBLE / 2) & ~before["finished"]
        squared_errors += np.where(is_alive, (errors**2).mean(-1), 0).sum(1)
        counts += is_alive.sum(1)

        expected_scores = reference["state/scores"][step + 1][rows]
        is_possible = expected_scores > IMPOSSIBLE / 2
        score_errors.append(np.abs(scores - expected_scores)[is_possible].max(initial=0))

    error = float(np.sqrt(squared_errors / counts).max())
    if not error <= tolerance:  # NaN fails too
        raise _Fault(f"log-probabilities differ by {error:.2g}, past {tolerance}")
    score_error = np.max(score_errors)
    if not score_error <= 10 * tolerance:
        raise _Fault(f"its log-probabilities are right, but beam scores differ by {score_error:.2g}")
    return error


def _share_of_same_captions(
    runtime: Runtime,
    reference: Reference,
    rows: np.ndarray,
    tolerance: float,
    controls: Controls[np.ndarray] | None = None,
) -> float | None:
    """Search freely, and return the share of captions that are the reference's, or None if the search is faulty.

    A near tie may fall the other way and lead anywhere. So scores must agree up to and at the step where paths part.
    """
    max_length = len(reference["words"])
    key = "steered" if controls else "state"
    is_on_path = np.ones(len(rows), bool)
    runtime.encode()
    for step in range(1, max_length + 1):
        runtime.step(controls if step == 1 else None)
        tokens, scores, ancestors = runtime.read("tokens", "scores", "ancestors")
        expected = _stored_state(reference, step, rows, key)
        # Each of these is [batch, beam].
        is_ignored = (expected["scores"] < IMPOSSIBLE / 2) | ~is_on_path[:, None]
        has_near_score = np.abs(scores - expected["scores"]) <= (10 + step) * tolerance
        has_same_words = (tokens == expected["tokens"]).all(-1)
        has_same_ancestors = (ancestors == expected["ancestors"]).all(-1)
        is_right = has_near_score & (has_same_ancestors | ~has_same_words)
        if not (is_ignored | is_right).all():
            return None
        is_on_path &= (is_ignored | has_same_words).all(1)
    full_search_scores = scores[:, 0]

    run_search(runtime, max_length, controls=controls)  # as in real use, which stops early
    tokens, word_log_probs, scores = runtime.read("tokens", "word_log_probs", "scores")
    if not np.allclose([word_log_probs[:, 0].sum(1), full_search_scores], scores[:, 0], atol=1e-2):
        return None
    expected_tokens = reference[f"{key}/tokens"][max_length][rows]
    return float((tokens[:, 0] == expected_tokens[:, 0]).all(1).mean())


def _check_captioner(
    runtime: Runtime, reference: Reference, config: ModelConfig, rows: np.ndarray
) -> tuple[float, float]:
    """Return the error in log-probabilities and the share of captions that are the same, or raise _Fault."""
    tolerance = TOLERANCES[runtime.precision].log_probs
    runtime.give_features(_stored_features(reference, "given", config.sources, rows), config.sources)
    error = _teacher_forced_error(runtime, reference, rows, tolerance)
    share = _share_of_same_captions(runtime, reference, rows, tolerance)
    if share is None:
        raise _Fault("its search strays from torch's")
    if "controls/prefix" in reference:
        controls = Controls(*(reference[f"controls/{name}"][rows] for name in Controls._fields))
        if _share_of_same_captions(runtime, reference, rows, tolerance, controls) is None:
            raise _Fault("its search under controls strays from torch's")
    return error, share


def check_runtime(
    runtime: Runtime,
    reference: Reference,
    extractor: ExtractorSpec | None,
    config: ModelConfig | None,
    batches: Sequence[int],
) -> Agreement:
    """Raise DisagreementError unless the runtime computes what the reference holds, at each batch size.

    The extractor is checked if `extractor` is given, and the captioner if `config` is.
    """
    feature_errors = []
    log_prob_errors = []
    same_captions = []
    for batch in batches:
        rows = np.arange(batch) % _PHOTOS
        try:
            if extractor and (runtime.device != "cpu" or batch <= _MAX_CPU_EXTRACTOR_BATCH):
                feature_errors.append(_check_extractor(runtime, reference, extractor, batch))
            if config:
                error, share = _check_captioner(runtime, reference, config, rows)
                log_prob_errors.append(error)
                same_captions.append(share)
        except _Fault as fault:
            fix = " Pass --precision fp32." if runtime.precision == "int8" else ""  # int8 may have been the default
            raise DisagreementError(
                f"{runtime.name} in {runtime.precision} on {runtime.device} disagrees with torch at batch {batch}: "
                f"{fault}.{fix}"
            ) from None
    return Agreement(
        runtime=runtime.name,
        batches=tuple(batches),
        feature_error=max(feature_errors, default=None),
        log_prob_error=max(log_prob_errors, default=None),
        same_captions=float(np.average(same_captions, weights=batches)) if same_captions else None,
    )


def batches_to_check(max_batch: int) -> list[int]:
    """Return batch sizes that between them run each kind of kernel and engine profile."""
    return sorted({min(batch, max_batch) for batch in (1, 2, 8, max_batch)})
