"""The training photos as batches. What a step sees depends on the seed and the step's number alone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from capkit.data.store import StoreHeader
from capkit.features import Features, Source
from capkit.models.context import OWN_TEXTS
from capkit.text.vocabulary import PAD
from capkit.training.borrowing import Borrowing
from capkit.training.captions import Captions
from capkit.utils.distributed import ProcessGroup

_MIN_ROW_MULTIPLE = 8
_REFERENCE_LENGTH_MULTIPLE = 32


class Batch(NamedTuple):
    """One process's part of a step, as arrays or tensors."""

    features: Features
    captions: Any  # [captions, length]
    image_indices: Any  # [captions], the photo in this batch that each caption describes
    weight: Any  # what each token's or photo's loss counts for, so that the processes' mean is the whole batch's


def drop_tokens(source: Source, keep: int, noise: np.ndarray) -> Source:
    """Keep `keep` tokens of each photo: real ones before padding, and then those with the least noise.

    noise is [batch, tokens], from 0 to 1.
    """
    ranked = np.argsort(noise - source.mask, axis=1)
    kept = np.sort(ranked[:, :keep], axis=1)
    photos = np.arange(len(kept))[:, None]
    return source.map(lambda array: array[photos, kept])


@lru_cache(maxsize=8)
def _shuffled(count: int, *seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)


class Store(Protocol):
    """Gives features by row. `FeatureStore` and `PhotoStore` both do."""

    header: StoreHeader

    def read(self, rows: np.ndarray) -> Features: ...


@dataclass(frozen=True)
class Examples:
    """The training photos, with their features and captions.

    The text-only samples of --extra-captions are numbered after the others. They have captions, and no rows.
    """

    store: Store
    rows: np.ndarray  # each photo's row in the store
    captions: Captions
    own_texts: np.ndarray | None = None  # [photos, any]: with cross-modal context, the texts that each may not retrieve
    borrowing: Borrowing | None = None  # how the text-only samples get features

    @property
    def text_only_count(self) -> int:
        return len(self.captions) - len(self.rows)

    def one_per_caption(self) -> "Examples":
        """Return these examples with each photo repeated for each of its captions. None may be text-only."""
        photos = np.repeat(np.arange(len(self.rows)), np.diff(self.captions.photo_starts))
        captions = replace(self.captions, photo_starts=np.arange(len(photos) + 1))
        own_texts = None if self.own_texts is None else self.own_texts[photos]
        return Examples(self.store, self.rows[photos], captions, own_texts)

    def features(self, photos: np.ndarray, noise: np.ndarray) -> dict[str, Source]:
        """Return these photos' features. A text-only sample's noise, from 0 to 1, picks its neighbour."""
        if self.borrowing is None:
            return self._read(photos)
        places = np.flatnonzero(photos >= len(self.rows))
        text_only = photos[places] - len(self.rows)
        neighbours = self.borrowing.choose_neighbours(text_only, noise[places])
        present = photos.copy()
        present[places] = self.borrowing.neighbour_photos[neighbours]
        features = self._read(present)
        self.borrowing.move(features, places, text_only, neighbours)
        return features

    def _read(self, photos: np.ndarray) -> dict[str, Source]:
        features = dict(self.store.read(self.rows[photos]))
        if self.own_texts is not None:
            own_texts = self.own_texts[photos]
            features[OWN_TEXTS] = Source(own_texts, own_texts >= 0)
        return features


@dataclass(frozen=True)
class Batches:
    """One stage's batches. Calling it with a step's number, from 0, gives this process's part of that step."""

    examples: Examples
    size: int  # photos in a step, over all processes
    seed: tuple[int, ...]
    max_length: int | None  # cross-entropy cuts captions to this. None keeps them whole, as SCST's references
    keep_tokens: Mapping[str, int] = field(default_factory=dict)
    extra_share: float = 1.0  # of the text-only samples, how many each epoch draws
    group: ProcessGroup = field(default_factory=ProcessGroup)
    few_shapes: bool = False  # pad the captions, since each shape costs a CUDA graph or a compilation

    @property
    def photos_per_epoch(self) -> int:
        return len(self.examples.rows) + round(self.extra_share * self.examples.text_only_count)

    @property
    def per_epoch(self) -> int:
        return math.ceil(self.photos_per_epoch / self.size)

    def _photos_of(self, step: int) -> np.ndarray:
        """Return the indices of a step's photos, over all processes."""
        epoch, index = divmod(step, self.per_epoch)
        order = _shuffled(self.photos_per_epoch, *self.seed, 0, epoch)
        photos = order[index * self.size : (index + 1) * self.size].copy()
        first_text_only = len(self.examples.rows)
        is_text_only = photos >= first_text_only
        drawn = _shuffled(self.examples.text_only_count, *self.seed, 3, epoch)
        photos[is_text_only] = first_text_only + drawn[photos[is_text_only] - first_text_only]
        return photos

    def _captions(self, photos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return these photos' captions [captions, length], and their image indices [captions]."""
        if self.max_length:
            ids, image_indices = self.examples.captions.targets(photos, self.max_length)
            extra_length = self.max_length - ids.shape[1]
        else:
            ids, image_indices = self.examples.captions.padded(photos)
            extra_length = -ids.shape[1] % _REFERENCE_LENGTH_MULTIPLE
        if not self.few_shapes:
            return ids, image_indices
        extra_rows = -len(ids) % max(_MIN_ROW_MULTIPLE, len(photos))
        padded_ids = np.pad(ids, ((0, extra_rows), (0, extra_length)), constant_values=PAD)
        return padded_ids, np.pad(image_indices, (0, extra_rows))

    def _loss_terms(self, photos: np.ndarray) -> int:
        """Count what the loss is a mean over: tokens in cross-entropy, and photos in SCST."""
        if not self.max_length:
            return len(photos)
        ids, _ = self.examples.captions.targets(photos, self.max_length)
        return int((ids != PAD).sum())

    def __call__(self, step: int) -> Batch:
        all_photos = self._photos_of(step)
        own_places = self.group.shard(list(range(len(all_photos))))
        weight = self.group.size / self._loss_terms(all_photos)
        if not own_places:  # this process must still take the step, so it borrows a photo that counts for nothing
            own_places = [0]
            weight = 0.0
        photos = all_photos[own_places]

        # Noise is drawn for the whole batch, so that a photo's does not depend on the number of processes.
        neighbour_noise = np.random.default_rng([*self.seed, 4, step]).random(len(all_photos))
        features = self.examples.features(photos, neighbour_noise[own_places])
        random = np.random.default_rng([*self.seed, 1, step])
        for name in sorted(self.keep_tokens.keys() & features.keys()):
            noise = random.random((len(all_photos), features[name].mask.shape[1]))
            features[name] = drop_tokens(features[name], self.keep_tokens[name], noise[own_places])
        ids, image_indices = self._captions(photos)
        return Batch(features, ids, image_indices, np.array(weight, np.float32))
