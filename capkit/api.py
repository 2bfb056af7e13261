"""The Python interface: `capkit.load().caption(photos)`."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast, overload

import numpy as np

from capkit.artifacts.manifest import digest_of_weights, is_export
from capkit.config import ExtractorSpec, ModelConfig
from capkit.decoding.caption import Caption, require_caption
from capkit.decoding.options import DecodingOptions
from capkit.decoding.rules import RuleMaker, Rules, warn_of_unknown_bans
from capkit.decoding.task import DecodingTask, Found
from capkit.errors import CapkitError, PhotoError
from capkit.features import Features, fit_source, random_features, stack, take, with_boxes_in_pixels
from capkit.media.images import PhotoLike, load_photo, load_pixels
from capkit.runtime.interface import Runtime
from capkit.runtime.loading import locate, open_runtime, resolve_model
from capkit.runtime.options import LoadOptions
from capkit.runtime.pipeline import CAPTIONER_STAGES, Pipeline
from capkit.utils.cache import key_of
from capkit.utils.files import PathLike
from capkit.utils.prefetch import load_batches

log = logging.getLogger(__name__)

ModelInput = PhotoLike | Features
Result = TypeVar("Result")

_NO_OPTIONS = DecodingOptions()

# How many batches `stream` queues behind the one that it waits for. With two, a GPU that begins a batch finds the
# next one already queued, and can prefetch it.
_BATCHES_AHEAD = 2


@dataclass(frozen=True, slots=True)
class PreparedInput:
    """What `LoadedModel.prepare` returns."""

    content: np.ndarray | Features  # pixels [size, size, 3], or features padded to the model's numbers of tokens
    rules: Rules


@dataclass(frozen=True, slots=True)
class Region:
    """An object that a detector found."""

    label: str
    box: tuple[float, float, float, float]  # left, top, right and bottom, in the upright photo's pixels


@dataclass(frozen=True, slots=True)
class _StartedBatch:
    """Rows whose searches are queued. Pixels and features enter at different stages, so each kind has its own."""

    outcomes: dict[int, Caption | PhotoError]  # by row. At first it holds only the rows that could not be prepared
    searches: list[tuple[list[int], Future[list[Found]]]]  # each with its rows

    def is_done(self) -> bool:
        return all(search.done() for _, search in self.searches)


def _is_one_input(inputs: object) -> bool:
    """Tell one input from a collection of them. Text, bytes, features and open files are iterable, but are one."""
    if isinstance(inputs, np.ndarray):
        return inputs.ndim != 4
    if isinstance(inputs, str | bytes | bytearray | memoryview | Mapping) or hasattr(inputs, "read"):
        return True
    return not isinstance(inputs, Iterable)


class LoadedModel:
    """A model on a runtime, as `load` returns it.

    Any thread may call it. Threads decode their photos side by side, and take turns on the model.
    """

    def __init__(self, config: ModelConfig, pipeline: Pipeline, runtime: Runtime, features_only: bool = False) -> None:
        self.config = config
        self.pipeline = pipeline
        self.runtime = runtime
        self._features_only = features_only
        self._task = DecodingTask(config, pipeline.extractor)
        self._lock = threading.Lock()
        # The executor's thread starts with the first batch, and ends when the model is collected.
        self._thread = None if runtime.device == "cpu" else ThreadPoolExecutor(1, thread_name_prefix="capkit-model")
        self._queued_pixels: dict[int, np.ndarray] = {}  # the batches that have not begun, by `id`, oldest first
        self._unknown_bans: set[str] = set()  # those that the user has been told of

    @overload
    def caption(
        self,
        images: ModelInput,
        alternatives: int | None = None,
        *,
        options: DecodingOptions | None = None,
        **controls: Any,
    ) -> Caption: ...

    @overload
    def caption(
        self,
        images: Iterable[ModelInput],
        alternatives: int | None = None,
        *,
        options: DecodingOptions | None = None,
        **controls: Any,
    ) -> list[Caption]: ...

    def caption(
        self,
        images: ModelInput | Iterable[ModelInput],
        alternatives: int | None = None,
        *,
        options: DecodingOptions | None = None,
        **controls: Any,
    ) -> Caption | list[Caption]:
        """Return the caption of one image, or a list for several. An image that fails raises its PhotoError.

        An image is a path, bytes, an open binary file, a PIL image, a uint8 array, or one photo's stored features.
        `alternatives=3` gives three captions that really differ. The other keywords are those of
        `DecodingOptions`, which may also be given whole, as `options`.
        """
        outcomes = self.stream(images, alternatives, options=options, **controls)
        captions = [require_caption(outcome) for outcome in outcomes]
        return captions[0] if _is_one_input(images) else captions

    def stream(
        self,
        images: ModelInput | Iterable[ModelInput],
        alternatives: int | None = None,
        *,
        options: DecodingOptions | None = None,
        **controls: Any,
    ) -> Iterator[Caption | PhotoError]:
        """Yield a caption or an error for each image, in order. Later images are decoded while the model runs."""
        if alternatives is not None:
            controls["alternatives"] = alternatives
        rules = self._rules_for(replace(options or _NO_OPTIONS, **controls))
        if not self._unknown_bans.issuperset(rules.unknown_bans):
            self._unknown_bans.update(rules.unknown_bans)
            warn_of_unknown_bans(rules)
        inputs = cast(Iterable[ModelInput], [images] if _is_one_input(images) else images)
        return self._stream(inputs, rules)

    def _stream(self, inputs: Iterable[ModelInput], rules: Rules) -> Iterator[Caption | PhotoError]:
        started: deque[_StartedBatch] = deque()
        for loaded in load_batches(inputs, partial(self._prepare, rules=rules), self.runtime.max_batch):
            started.append(self._start([row for _, row in loaded]))
            while started and (started[0].is_done() or len(started) > _BATCHES_AHEAD):
                yield from self._finish(started.popleft())
        while started:
            yield from self._finish(started.popleft())

    def _rules_for(self, options: DecodingOptions | None) -> Rules:
        if options is None or options == _NO_OPTIONS:
            return self._task.plain_rules
        if options.needs_controls and self.pipeline.export:
            self.pipeline.export.require_controls(self.runtime.precision)
        return self._task.rules(options)

    def check_options(self, options: DecodingOptions) -> None:
        """Raise CapkitError if this model cannot honour the options. A new list of `names` is embedded now."""
        self._rules_for(options)

    def prepare(self, image: ModelInput, options: DecodingOptions | None = None) -> PreparedInput:
        """Decode and resize one image, or check one photo's features, for `caption_prepared`.

        This does not use the model, so any number of threads may do it at once. A bad image raises PhotoError.
        """
        return self._prepare(image, self._rules_for(options))

    def _prepare(self, image: ModelInput, rules: Rules) -> PreparedInput:
        if not isinstance(image, Mapping):
            return PreparedInput(load_pixels(image, self._require_extractor().preprocessing), rules)
        theirs = getattr(image, "extractor", None)
        ours = self.pipeline.extractor
        if theirs and ours and theirs.identity not in (ours.identity, ours.teacher.identity):
            raise CapkitError(  # the whole store is wrong, and not just this row
                f"These features come from another {theirs.name} extractor than the model's {ours.name}. "
                "Use the photos."
            )
        return PreparedInput({spec.name: fit_source(image, spec) for spec in self.config.sources}, rules)

    def caption_prepared(self, rows: Sequence[PreparedInput | PhotoError]) -> list[Caption | PhotoError]:
        """Caption what `prepare` returned, and give a caption or an error for each row.

        Up to `max_batch` rows run as one batch, whatever their options. A row that is already an error is returned as
        it is.
        """
        return self._finish(self._start(rows))

    def _submit(self, work: Callable[[], Result]) -> Future[Result]:
        """Give work its turn on the runtime, which serves one thread at a time.

        On a GPU all work runs on one thread of the model's own. ONNX Runtime captures its CUDA graphs again for each
        thread that calls it and never frees them, so a server with a thread for each request would fill the GPU. That
        thread also lets a caller queue more batches while one runs, so that the GPU does not wait for the host.

        On the CPU it runs at once in the caller's thread, under a lock: a second thread would only add its hand-over.
        """
        if self._thread is not None:
            return self._thread.submit(work)
        done: Future[Result] = Future()
        with self._lock:
            done.set_result(work())
        return done

    def _extract_and_prefetch(self, pixels: np.ndarray) -> None:
        """Start the extractor, and use the time that it takes to get the next queued batch ready."""
        self._queued_pixels.pop(id(pixels), None)
        self.runtime.extract(pixels)
        queued = list(self._queued_pixels.values())  # a copy, since other threads add to it
        if queued:
            self.runtime.prefetch(queued[0])

    def _search(self, rows: Sequence[PreparedInput]) -> Future[list[Found]]:
        """Queue the search for one batch, which is all pixels or all features."""
        contents = cast(list, [row.content for row in rows])
        rules = [row.rules for row in rows]
        batch = np.stack(contents) if isinstance(contents[0], np.ndarray) else stack(contents)
        if self._thread is not None and isinstance(batch, np.ndarray):
            self._queued_pixels[id(batch)] = batch

        def work() -> list[Found]:
            if isinstance(batch, np.ndarray):
                self._extract_and_prefetch(batch)
            else:
                self.runtime.give_features(batch, self.config.sources)
            return self._task.search(self.runtime, rules)

        return self._submit(work)

    def _start(self, rows: Sequence[PreparedInput | PhotoError]) -> _StartedBatch:
        errors: dict[int, Caption | PhotoError] = {}
        pixel_rows: list[int] = []
        feature_rows: list[int] = []
        for index, row in enumerate(rows):
            if isinstance(row, PhotoError):
                errors[index] = row
            elif isinstance(row.content, np.ndarray):
                pixel_rows.append(index)
            else:
                feature_rows.append(index)

        searches = []
        for indices in (pixel_rows, feature_rows):
            for first in range(0, len(indices), self.max_batch):
                together = indices[first : first + self.max_batch]
                batch = cast(list[PreparedInput], [rows[index] for index in together])
                searches.append((together, self._search(batch)))
        return _StartedBatch(errors, searches)

    def _finish(self, batch: _StartedBatch) -> list[Caption | PhotoError]:
        """Wait for a batch's searches, and make their captions. That is done here, while a GPU runs on."""
        for indices, search in batch.searches:
            captions = self._task.captions(search.result(), self.runtime)
            batch.outcomes.update(zip(indices, captions, strict=True))
        return [batch.outcomes[index] for index in range(len(batch.outcomes))]

    def _require_extractor(self) -> ExtractorSpec:
        extractor = self.pipeline.require_extractor()
        if self._features_only:
            raise CapkitError("This model was loaded for stored features. For photos, leave out features_only.")
        return extractor

    def _extract(self, pixels: np.ndarray) -> Features:
        def work() -> Features:
            self.runtime.extract(pixels[None])
            return self.runtime.read_features(self._require_extractor().sources)

        return self._submit(work).result()

    def features(self, photo: PhotoLike) -> Features:
        """Return the extractor's output for one photo, as a batch of one. Boxes are shares of the photo's sides."""
        return self._extract(load_pixels(photo, self._require_extractor().preprocessing))

    def regions(self, photo: PhotoLike) -> list[Region]:
        """Return what the model's detector finds, most confident first."""
        extractor = self._require_extractor()
        detected = [spec for spec in extractor.sources if spec.boxes]
        if not detected:
            raise CapkitError("This model has no detector. Train one with --extractor detr.")
        loaded = load_photo(photo, extractor.preprocessing)
        batch = self._extract(loaded.pixels)
        features = take(with_boxes_in_pixels(batch, [loaded.size]), 0)
        regions = []
        for spec in detected:
            source = features[spec.name]
            for box, label in zip(source.boxes[source.mask], source.labels[source.mask], strict=True):
                regions.append(Region(spec.classes[label], tuple(box.tolist())))
        return regions

    def warm_up(self, batches: Sequence[int] = (1,)) -> "LoadedModel":
        """Load, compile and capture for these batch sizes now, so that the first real call is as fast as the rest."""
        for batch in batches:
            if not 1 <= batch <= self.max_batch:
                raise CapkitError(
                    f"This model runs batches of 1 to {self.max_batch}, not {batch}. `load` sets that, with batch=."
                )
        if self.pipeline.extractor and not self._features_only:
            size = self.pipeline.extractor.preprocessing.size
            row = PreparedInput(np.zeros((size, size, 3), np.uint8), self._task.plain_rules)
        else:
            row = PreparedInput(take(random_features(self.config.sources, 1), 0), self._task.plain_rules)
        for batch in batches:
            require_caption(self.caption_prepared([row] * batch)[0])
        return self

    @property
    def max_batch(self) -> int:
        """The most images that run together."""
        return self.runtime.max_batch

    @property
    def key(self) -> str:
        """A digest that changes with anything that changes the captions: the weights, the beam or the precision."""
        weights = digest_of_weights(self.pipeline.require_model())
        members = [digest_of_weights(member) for member in self.pipeline.ensemble_members]
        return key_of(weights, self.pipeline.beam, self.runtime.precision, *members)


def _ensemble_members(first: Path, others: Sequence[PathLike]) -> tuple[Path, ...]:
    """Return the folders of an ensemble's other models, once they are known to fit the first."""
    members = tuple(resolve_model(Path(folder)) for folder in others)
    for folder in (first, *members):
        if is_export(folder):
            raise CapkitError(f"{folder} is an export, which an ensemble cannot use. Give the model behind it.")

    from capkit.runtime.stages import check_ensemble

    check_ensemble(first, members)
    return members


def load_model(
    model: PathLike | Sequence[PathLike] | None,
    options: LoadOptions,
    *,
    expected_photos: int | None = None,
    features_only: bool = False,
    check_options: DecodingOptions | None = None,
) -> LoadedModel:
    """Do what `load` does, for a caller that has its options as one record."""
    folders = [model] if model is None or isinstance(model, str | os.PathLike) else list(model)
    if not folders:
        raise CapkitError("The list of models is empty. Name at least one, or leave it out for the default model.")
    if features_only and options.weights is not None:
        raise CapkitError("Stored features need no extractor, so its weights would not be used. Leave out --weights.")

    config, pipeline = locate(folders[0], options.beam, options.weights)
    if check_options:
        RuleMaker(config)(check_options)
        if check_options.needs_controls and pipeline.export:
            pipeline.export.require_controls()
    if len(folders) > 1:
        members = _ensemble_members(pipeline.require_model(), cast(list[PathLike], folders[1:]))
        pipeline = replace(pipeline, ensemble_members=members)

    runtime = open_runtime(pipeline.only(CAPTIONER_STAGES) if features_only else pipeline, options, expected_photos)
    log.info("Using %s with %s on %s in %s.", pipeline.name, runtime.name, runtime.device, runtime.precision)
    loaded = LoadedModel(config, pipeline, runtime, features_only)
    if check_options:
        loaded.check_options(check_options)
    return loaded


def load(
    model: PathLike | Sequence[PathLike] | None = None,
    runtime: str = "auto",
    *,
    device: str | None = None,
    precision: str | None = None,
    beam: int | None = None,
    batch: int | None = None,
    weights: str | None = None,
    trust_engines: bool = False,
    expected_photos: int | None = None,
    features_only: bool = False,
    check_options: DecodingOptions | None = None,
) -> LoadedModel:
    """Open a model for captioning. An option that cannot be honoured raises CapkitError.

    Args:
        model: A model, run or export folder, or a list of models to use as an ensemble. By default the folder that
            CAPKIT_MODEL names, or else the bundled model.
        runtime: auto, torch, onnx, fused or trt.
        device: cpu, cuda or cuda:N. By default a GPU, if there is one.
        precision: fp32, fp16, bf16 or int8. The default depends on the runtime.
        beam: The width of the beam search. By default 5, or an export's own.
        batch: The most photos that run together.
        weights: A folder or hub name for the extractor's weights, if they have moved since training.
        trust_engines: Run an export's TensorRT engines even if another machine built them. They are executable code.
        expected_photos: About how many photos will come. For a few, `auto` prefers a runtime that starts quickly.
        features_only: Prepare no extractor, since only stored features will come.
        check_options: Options that later calls will give. If they cannot hold, that is raised before any long work.
    """
    options = LoadOptions(
        runtime=runtime,
        device=device,
        precision=precision,
        beam=beam,
        batch=batch,
        weights=weights,
        trust_engines=trust_engines,
    )
    return load_model(
        model, options, expected_photos=expected_photos, features_only=features_only, check_options=check_options
    )
