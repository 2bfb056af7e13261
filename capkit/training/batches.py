"""The training photos as batches. What a step sees depends on the seed and the step's number alone."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from capkit.data.features import Features, Source
from capkit.data.store import FeatureStore
from capkit.data.vocabulary import PAD, Vocabulary

Words = Sequence[str]


class Batch(NamedTuple):
    features: Features
    captions: np.ndarray  # [captions, length]
    owners: np.ndarray  # [captions], the photo in this batch that each describes


class TrainingSet:
    def __init__(
        self,
        store: FeatureStore,
        names: Sequence[str],
        captions: Sequence[Sequence[Words]],
        vocabulary: Vocabulary,
        max_length: int,
    ) -> None:
        self.store, self.rows = store, store.rows(names)
        self.counts = np.array([len(photo) for photo in captions])
        self.first = np.cumsum(self.counts) - self.counts
        self.ids = np.full((self.counts.sum(), max_length), PAD, np.int32)
        self.cut = 0  # how many captions were too long
        for row, words in enumerate(words for photo in captions for words in photo):
            ids = vocabulary.encode(words, max_length)
            self.ids[row, : len(ids)] = ids
            self.cut += len(words) >= max_length

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, photos: np.ndarray) -> Batch:
        owners = np.repeat(np.arange(len(photos)), self.counts[photos])
        captions = np.concatenate([self.ids[self.first[photo] :][: self.counts[photo]] for photo in photos])
        length = (captions != PAD).sum(1).max()
        return Batch(self.store.read(self.rows[photos]), captions[:, :length].astype(np.int64), owners)


def drop_tokens(features: Features, keep: Mapping[str, int], random: np.random.Generator) -> Features:
    """Keep a random `keep[name]` of each photo's tokens, real ones before padding."""
    kept = dict(features)
    for name in sorted(keep.keys() & features.keys()):
        tokens, mask = features[name]
        chosen = np.sort(np.argsort(random.random(mask.shape) - mask, axis=1)[:, : keep[name]], axis=1)
        photos = np.arange(len(mask))[:, None]
        kept[name] = Source(tokens[photos, chosen], mask[photos, chosen])
    return kept
