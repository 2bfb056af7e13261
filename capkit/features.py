"""Features: a record of named sources, the one thing that extractors, stores and encoders exchange."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from capkit.config import SourceSpec
from capkit.errors import PhotoError


class Source(NamedTuple):
    """One kind of feature, as arrays or tensors. They have a leading batch axis unless they describe one photo."""

    tokens: Any  # [batch, tokens, width]
    mask: Any  # [batch, tokens], true where a token is real
    boxes: Any = None  # [batch, tokens, 4]: x0, y0, x1, y1. Shares of the photo's sides in a runtime; pixels outside
    labels: Any = None  # [batch, tokens], indices into the source's classes
    patches: Any = None  # [batch, tokens, patches], true where a merged token covers a patch. They run row by row

    def map(self, change: Callable[[Any], Any]) -> "Source":
        """Return the source with `change` applied to each array that it has."""
        return Source(*(None if array is None else change(array) for array in self))


Features = Mapping[str, Source]


def flat_names(sources: Iterable[SourceSpec]) -> list[str]:
    """Return the names that features have as a graph's inputs or outputs, such as `grid_tokens`."""
    return [f"{source.name}_{field}" for source in sources for field in source.parts]


def flatten(features: Features, sources: Iterable[SourceSpec]) -> list[Any]:
    """Return the features' arrays in the order of `flat_names`."""
    return [getattr(features[source.name], field) for source in sources for field in source.parts]


def unflatten(arrays: Sequence[Any], sources: Iterable[SourceSpec]) -> Features:
    """Undo `flatten`."""
    remaining = iter(arrays)
    features = {}
    for source in sources:
        fields = {field: next(remaining) for field in source.parts}
        features[source.name] = Source(**fields)
    return features


def batch_size(features: Features) -> int:
    """Return how many photos a batch of features describes."""
    first_source = next(iter(features.values()))
    return len(first_source.mask)


def take(features: Features, rows: Any) -> Features:
    """Index the batch axis of every array with `rows`: a number, a slice or an array of numbers."""
    return {name: source.map(lambda array: array[rows]) for name, source in features.items()}


def stack(photos: Sequence[Features]) -> Features:
    """Join single photos' features into one batch."""
    batch = {}
    for name in photos[0]:
        by_field = zip(*(photo[name] for photo in photos), strict=True)
        batch[name] = Source(*(None if arrays[0] is None else np.stack(arrays) for arrays in by_field))
    return batch


def padded_to(source: Source, tokens: int) -> Source:
    """Cut or pad one photo's source to this many tokens. The padding is zeros, and is masked out."""
    missing = max(0, tokens - len(source.mask))

    def fit(array: np.ndarray) -> np.ndarray:
        other_axes = [(0, 0)] * (array.ndim - 1)
        return np.pad(array[:tokens], [(0, missing), *other_axes])

    return source.map(fit)


def fit_source(features: Features, spec: SourceSpec) -> Source:
    """Check one source of one photo's stored features, and pad it to the model's number of tokens."""
    needed = f"The model needs {spec.name!r} features: up to {spec.tokens} tokens of width {spec.width}, with a mask."
    try:
        given = Source(*features[spec.name])
        with np.errstate(over="ignore"):  # what float32 cannot hold becomes infinite, and is refused below
            tokens = np.asarray(given.tokens, np.float32)
        mask = np.asarray(given.mask, bool)
        labels = np.asarray(given.labels) if spec.classes else None
    except KeyError:
        raise PhotoError(f"{needed} It was given none.") from None
    except (TypeError, ValueError):
        raise PhotoError(f"{needed} It was given something other than such arrays.") from None

    if mask.ndim != 1 or tokens.shape != (len(mask), spec.width) or not 0 < len(mask) <= spec.tokens:
        raise PhotoError(f"{needed} It was given {list(tokens.shape)}, with a mask of {list(mask.shape)}.")
    is_finite = np.isfinite(tokens)
    if not is_finite[mask].all():
        raise PhotoError(f"The {spec.name!r} features hold numbers that are not finite. Extract them again.")
    if not is_finite.all():  # attention would multiply the masked tokens by zero, which leaves a NaN as it is
        tokens = np.where(is_finite, tokens, 0)
    if labels is not None:
        if labels.shape != mask.shape or not np.isin(labels, range(len(spec.classes))).all():
            raise PhotoError(
                f"The model needs each of its {spec.name} labelled with one of its {len(spec.classes)} classes."
            )
        labels = labels.astype(np.int64)
    return padded_to(Source(tokens, mask, labels=labels), spec.tokens)


def with_boxes_in_pixels(features: Features, sizes: Sequence[tuple[int, int]]) -> Features:
    """Scale boxes from shares of a photo's sides to pixels. `sizes` are the upright photos' widths and heights."""
    scale = np.tile(np.array(sizes, np.float32), 2)[:, None]  # [batch, 1, 4]
    scaled = dict(features)
    for name, source in features.items():
        if source.boxes is not None:
            scaled[name] = source._replace(boxes=source.boxes * scale)
    return scaled


def random_features(sources: Iterable[SourceSpec], batch: int, seed: int = 0, padded: bool = False) -> Features:
    """Draw seeded features for benchmarks and checks. With `padded`, each photo masks a random tail of its tokens."""
    random = np.random.default_rng(seed)
    features = {}
    for source in sources:
        real_tokens = random.integers(1, source.tokens + 1, batch) if padded else np.full(batch, source.tokens)
        mask = np.arange(source.tokens) < real_tokens[:, None]
        tokens = random.standard_normal((batch, source.tokens, source.width), dtype=np.float32)
        labels = random.integers(len(source.classes), size=mask.shape) if source.classes else None
        features[source.name] = Source(tokens, mask, labels=labels)
    return features
