"""Caption a run's photos with the model that is being trained."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace

from capkit.config import ModelConfig
from capkit.data.photo import Photo
from capkit.decoding.caption import require_caption
from capkit.decoding.options import DecodingOptions
from capkit.decoding.search import neutral_controls, read_beams, run_search, stack_controls
from capkit.decoding.task import DecodingTask
from capkit.features import Features
from capkit.models.captioner import Captioner
from capkit.runtime.backends.eager import TorchRuntime, to_host, to_tensor
from capkit.runtime.stages import captioner_stages
from capkit.text.segmentation import space_out
from capkit.text.vocabulary import PAD, Vocabulary
from capkit.training.batches import Store
from capkit.training.tuning import TunableCaptioner

SAMPLES = 3  # how many captions are shown
_BATCH = 50
_BATCH_ON_A_GPU = 256
_BATCH_OF_PIXELS = 8


@dataclass(frozen=True)
class PhotoSet:
    """Some photos, and the store that has their features."""

    store: Store
    photos: list[Photo]
    rows: np.ndarray  # each photo's row in the store

    def __len__(self) -> int:
        return len(self.photos)

    @property
    def names(self) -> list[str]:
        return [photo.name for photo in self.photos]

    @property
    def references(self) -> list[list[str]]:
        return [photo.captions for photo in self.photos]

    def select(self, indices: Iterable[int]) -> "PhotoSet":
        """Return the set of the photos at these indices."""
        chosen = list(indices)
        return PhotoSet(self.store, [self.photos[index] for index in chosen], self.rows[chosen])


@torch.no_grad()
def _extract(model: TunableCaptioner, pixels: Features) -> Features:
    """Run the model's own extractor, from arrays to arrays."""
    inputs = {name: source.map(lambda array: to_tensor(array).to(model.device)) for name, source in pixels.items()}
    return {name: source.map(to_host) for name, source in model.forward_features(inputs).items()}


def _loaded_batches(model: Captioner, photo_set: PhotoSet, beam: int) -> Iterator[tuple[TorchRuntime, slice]]:
    """Give a runtime each batch's features in turn, and yield it with the batch's place in the set."""
    stages = captioner_stages(model.eval(), beam)
    max_batch = _BATCH_ON_A_GPU if model.device.type == "cuda" else _BATCH
    runtime = TorchRuntime(stages.__getitem__, str(model.device), "fp32", max_batch)
    batch = _BATCH_OF_PIXELS if isinstance(model, TunableCaptioner) else max_batch
    for start in range(0, len(photo_set), batch):
        place = slice(start, min(start + batch, len(photo_set)))
        features = photo_set.store.read(photo_set.rows[place])
        if isinstance(model, TunableCaptioner):
            features = _extract(model, features)
        runtime.give_features(features, model.config.sources)
        yield runtime, place


def caption_photos(model: Captioner, photo_set: PhotoSet, beam: int) -> list[str]:
    """Return each photo's caption, by the search that captioning uses.

    Slips of grammar are left in. They count against an epoch, and a young model would need many searches to avoid them.
    """
    task = DecodingTask(replace(model.config, plain_grammar=False))
    rules = task.rules(DecodingOptions(as_photo=bool(model.config.kinds)))
    captions = []
    for runtime, place in _loaded_batches(model, photo_set, beam):
        found = task.search(runtime, [rules] * (place.stop - place.start))
        captions += [require_caption(outcome).text for outcome in task.captions(found, runtime)]
    return captions


def write_greedily(model: Captioner, photo_set: PhotoSet, cues: Sequence[str | None]) -> list[list[str]]:
    """Return the tokens that the model writes for each photo, with its cue if it has one, and no other steering."""
    config = model.config
    vocabulary = Vocabulary(config.vocabulary)
    written = []
    for runtime, place in _loaded_batches(model, photo_set, beam=1):
        controls = stack_controls([neutral_controls(config)] * len(cues[place]))
        controls.prefix[:, 0] = [vocabulary.ids[cue] if cue else PAD for cue in cues[place]]
        controls.ending_penalties[:] = 0
        run_search(runtime, config.architecture.max_length, controls=controls)
        written += [vocabulary.decode(beams[0].ids) if beams else [] for beams in read_beams(runtime)]
    return written


def as_scored(config: ModelConfig, texts: Iterable[str]) -> list[str]:
    """Return texts as a model's score reads them. Verbatim Chinese or Japanese is scored letter by letter."""
    return [space_out(text) if config.verbatim else text for text in texts]
