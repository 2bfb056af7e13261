"""Time each stage of captioning on each runtime."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from capkit.api import LoadedModel
from capkit.bench.timing import Result, measure
from capkit.config import ModelConfig
from capkit.data.features import random_features
from capkit.data.images import load_pixels
from capkit.errors import CapkitError, DisagreementError, UnavailableError
from capkit.exporting.reference import Reference, check_runtime, read_reference, record_captioner
from capkit.runtime.base import Runtime
from capkit.runtime.choice import RUNTIMES, Request, open_runtime

log = logging.getLogger(__name__)


@dataclass
class Benchmark:
    config: ModelConfig
    request: Request
    photos: Sequence[Path]  # none means random features, and every step forced
    seconds: float

    @property
    def workload(self) -> str:
        search = f"beam {self.request.pipeline.beam}"
        if self.photos:
            return f"{len(self.photos)} real photo{'s' * (len(self.photos) > 1)}, {search}, stopping as in real use"
        return f"random features, {search}, {self.config.architecture.max_length} forced steps"

    @cached_property
    def _reference(self) -> Reference:
        if export := self.request.export:
            return read_reference(export.manifest.reference.inside(export.folder))
        return record_captioner(open_runtime(Request(self.request.pipeline, None, "torch", "cpu")), self.config)

    def _stages(self, model: LoadedModel, batch: int) -> dict[str, Callable[[], object]]:
        if not self.photos:
            features = random_features(self.config.sources, batch)
            return {"captioner": lambda: model.caption_batch(features, forced=True)}
        spec, runtime = model.pipeline.require_extractor(), model.runtime
        starts = range(0, min(len(self.photos), 16 * batch), batch)
        groups = [[self.photos[(start + row) % len(self.photos)] for row in range(batch)] for start in starts]

        def load(photos: list[Path]) -> np.ndarray:
            return np.stack([load_pixels(photo, spec.preprocessing) for photo in photos])

        def see(pixels: np.ndarray) -> None:
            runtime.extract(pixels)
            runtime.synchronize()

        loaded, extracted = [load(group) for group in groups], []
        for each in loaded:
            runtime.extract(each)
            extracted.append(runtime.read_features(spec.sources))
        next_group, next_pixels, next_features = (
            itertools.cycle(each).__next__ for each in (groups, loaded, extracted)
        )
        return {
            "load": lambda: load(next_group()),
            "vision": lambda: see(next_pixels()),
            "captioner": lambda: model.caption_batch(next_features()),
            "total": lambda: model.caption(next_group()),
        }

    def time_runtime(self, runtime: Runtime, batches: Sequence[int], label: str | None = None) -> Iterator[Result]:
        """A runtime is timed only once it agrees with torch."""
        log.info("Timing %s on %s in %s.", label or runtime.name, runtime.device, runtime.precision)
        model = LoadedModel(self.config, self.request.pipeline, runtime)
        for batch in batches:
            labels = label or runtime.name, runtime.precision, runtime.device, batch
            results = [
                measure(call, self.seconds, *labels, stage) for stage, call in self._stages(model, batch).items()
            ]
            error = check_runtime(runtime, self._reference, None, self.config, [batch]).log_prob_error
            for result in results:
                result.log_prob_error = error if result.stage == "captioner" else None
                yield result

    def run(self, runtimes: Sequence[str], precisions: Sequence[str], batches: Sequence[int]) -> list[Result]:
        """With no `runtimes`, every one that works here."""
        results: list[Result] = []
        for name, precision in itertools.product(runtimes or RUNTIMES, precisions or [None]):
            request = replace(self.request, runtime=name, precision=precision, batch=max(batches))
            try:
                results += self.time_runtime(open_runtime(request), batches)
            except UnavailableError as error:
                if isinstance(error, DisagreementError) or (runtimes and len(precisions) <= 1):
                    raise
                log.info("Skipping %s: %s", name, error)
        if not results:
            raise CapkitError("No runtime works here with these settings. See `capkit info`.")
        return results
