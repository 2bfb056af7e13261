"""Features: a record of named sources, the one thing that extractors, stores and encoders exchange."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from capkit.config import SourceSpec


class Source(NamedTuple):
    """Arrays or tensors, with a leading batch axis unless they describe one photo."""

    tokens: Any  # [batch, tokens, width]
    mask: Any  # [batch, tokens], true where a token is real

    def map(self, change: Callable[[Any], Any]) -> "Source":
        return Source(*map(change, self))


Features = Mapping[str, Source]


def flat_names(sources: Iterable[SourceSpec]) -> list[str]:
    """The names that features have as a graph's inputs or outputs."""
    return [f"{source.name}_{field}" for source in sources for field in Source._fields]


def flatten(features: Features, sources: Iterable[SourceSpec]) -> list[Any]:
    return [array for source in sources for array in features[source.name]]


def unflatten(arrays: Sequence[Any], sources: Iterable[SourceSpec]) -> Features:
    return {source.name: Source(*arrays[2 * index : 2 * index + 2]) for index, source in enumerate(sources)}


def batch_size(features: Features) -> int:
    return len(next(iter(features.values())).mask)


def take(features: Features, rows: Any) -> Features:
    """Index the batch axis."""
    return {name: source.map(lambda part: part[rows]) for name, source in features.items()}


def stack(photos: Sequence[Features]) -> Features:
    return {
        name: Source(np.stack([each[name].tokens for each in photos]), np.stack([each[name].mask for each in photos]))
        for name in photos[0]
    }


def random_features(sources: Iterable[SourceSpec], batch: int, seed: int = 0, padded: bool = False) -> Features:
    """Seeded features for benchmarks and checks. With `padded`, each photo masks out a random tail of its tokens."""
    random = np.random.default_rng(seed)
    features = {}
    for source in sources:
        counts = random.integers(1, source.tokens + 1, batch) if padded else np.full(batch, source.tokens)
        tokens = random.standard_normal((batch, source.tokens, source.width), dtype=np.float32)
        features[source.name] = Source(tokens, np.arange(source.tokens) < counts[:, None])
    return features
