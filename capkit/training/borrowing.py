"""Features for captions that have no photo.

A linear map, fitted on the training photos, predicts a photo's mean token from the text embedding of its captions.
A text-only sample borrows the features of a neighbour: a training photo with a similar prediction. Every token is
then moved by the difference between the two predictions:

    features = neighbour's features + predicted(text-only sample's captions) - predicted(neighbour's captions)

What captions do not say, such as the light and the background, so comes from a real photo. The result gives away no
more of the captions' wording than real features do.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from capkit.data.store import FeatureStore
from capkit.features import Source

NEIGHBOURS = 16  # how many similar photos a text-only sample draws from
_PHOTOS_AT_ONCE = 1024

Embed = Callable[[Sequence[str]], np.ndarray]  # from texts to [texts, width]


@dataclass(frozen=True)
class Borrowing:
    """Whom each text-only sample borrows from, and how the features then move."""

    neighbour_photos: np.ndarray  # [neighbours], each one's index among the training photos
    similar: np.ndarray  # [text-only samples, choices], indices of neighbours
    neighbour_predictions: Mapping[str, np.ndarray]  # for each source, [neighbours, width]
    text_only_predictions: Mapping[str, np.ndarray]  # for each source, [text-only samples, width]

    def choose_neighbours(self, text_only: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Return a neighbour for each of these text-only samples. Their noise is from 0 to 1."""
        choices = (noise * self.similar.shape[1]).astype(np.int64)
        return self.similar[text_only, choices]

    def move(
        self, features: Mapping[str, Source], places: np.ndarray, text_only: np.ndarray, neighbours: np.ndarray
    ) -> None:
        """Turn the neighbours' features, which are at `places` in a batch, into those of the text-only samples."""
        for name, predictions in self.text_only_predictions.items():
            tokens = features[name].tokens
            shifts = np.zeros((len(tokens), 1, tokens.shape[-1]), tokens.dtype)
            shifts[places, 0] = predictions[text_only] - self.neighbour_predictions[name][neighbours]
            torch.from_numpy(tokens).add_(torch.from_numpy(shifts))  # numpy's float16 sums are many times slower


def _mean_embeddings(groups: Sequence[Sequence[str]], embed: Embed) -> Tensor:
    """Embed each photo's captions, and return their means [photos, width]."""
    embeddings = torch.from_numpy(embed([text for group in groups for text in group]))
    sizes = torch.tensor([len(group) for group in groups])
    return torch.segment_reduce(embeddings, "mean", lengths=sizes)


def _mean_tokens(store: FeatureStore, rows: np.ndarray, device: str) -> dict[str, Tensor]:
    """Return each source's mean real token [photos, width], for these rows."""
    means: dict[str, list[Tensor]] = {source.name: [] for source in store.header.sources}
    for start in range(0, len(rows), _PHOTOS_AT_ONCE):
        for name, source in store.read(rows[start : start + _PHOTOS_AT_ONCE]).items():
            tokens = torch.from_numpy(source.tokens).to(device).float()
            mask = torch.from_numpy(source.mask).to(device)[..., None]
            means[name].append(torch.where(mask, tokens, 0).sum(1) / mask.sum(1).clamp(min=1))
    return {name: torch.cat(pieces) for name, pieces in means.items()}


def _ridge_map(inputs: Tensor, targets: Tensor) -> Tensor:
    """Fit centred inputs [photos, any] to targets [photos, width]. The penalty weighs as much as one photo."""
    inputs = inputs.double()
    targets = (targets - targets.mean(0)).double()
    penalty = inputs.square().sum(1).mean().clamp(min=1e-12)
    identity = torch.eye(inputs.shape[1], dtype=inputs.dtype, device=inputs.device)
    return torch.linalg.solve(inputs.T @ inputs + penalty * identity, inputs.T @ targets).float()


def _most_similar(text_only: Tensor, neighbours: Tensor) -> Tensor:
    """Return the neighbours [text-only samples, choices] whose predictions have the highest cosine with each one's."""
    directions = torch.nn.functional.normalize(neighbours)
    choices = min(NEIGHBOURS, len(neighbours))
    return torch.cat([(piece @ directions.T).topk(choices).indices for piece in text_only.split(_PHOTOS_AT_ONCE)])


def plan_borrowing(
    store: FeatureStore,
    rows: np.ndarray,
    captions: Sequence[Sequence[str]],
    extra_captions: Sequence[Sequence[str]],
    embed: Embed,
    device: str,
) -> Borrowing:
    """Find neighbours for the text-only samples, among the training photos that have these `rows` and `captions`.

    Only photos with at least the mean number of captions count, because more captions predict a photo better.
    """
    counts = np.array([len(group) for group in captions])
    neighbour_photos = np.flatnonzero(counts >= counts.mean())
    neighbour_count = len(neighbour_photos)
    groups = [*(captions[photo] for photo in neighbour_photos.tolist()), *extra_captions]
    embeddings = _mean_embeddings(groups, embed).to(device)
    embeddings -= embeddings[:neighbour_count].mean(0)

    predictions = {}
    for name, means in _mean_tokens(store, rows[neighbour_photos], device).items():
        predictions[name] = embeddings @ _ridge_map(embeddings[:neighbour_count], means)
    directions = torch.cat([torch.nn.functional.normalize(predicted) for predicted in predictions.values()], dim=1)
    similar = _most_similar(directions[neighbour_count:], directions[:neighbour_count])

    arrays = {name: predicted.cpu().numpy() for name, predicted in predictions.items()}
    return Borrowing(
        neighbour_photos=neighbour_photos,
        similar=similar.cpu().numpy(),
        neighbour_predictions={name: array[:neighbour_count] for name, array in arrays.items()},
        text_only_predictions={name: array[neighbour_count:] for name, array in arrays.items()},
    )
