"""Features for captions that have no photo.

A linear map, fitted on the training photos, predicts a photo's mean token from the text embedding of its captions.
An absent photo borrows the features of a lender, which is a training photo with a similar prediction. Every token is
then moved by the difference between the two predictions:

    features = lender's features + predicted(absent photo's captions) - predicted(lender's captions)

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

LENDERS = 16  # how many similar photos an absent one draws from
_PHOTOS_AT_ONCE = 1024

Embed = Callable[[Sequence[str]], np.ndarray]  # from texts to [texts, width]


@dataclass(frozen=True)
class Borrowing:
    """Whom each absent photo borrows from, and how the features then move."""

    lender_photos: np.ndarray  # [lenders], each one's index among the training photos
    similar: np.ndarray  # [absent photos, choices], indices of lenders
    lender_predictions: Mapping[str, np.ndarray]  # for each source, [lenders, width]
    absent_predictions: Mapping[str, np.ndarray]  # for each source, [absent photos, width]

    def choose_lenders(self, absent: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Return a lender for each of these absent photos. Their noise is from 0 to 1."""
        choices = (noise * self.similar.shape[1]).astype(np.int64)
        return self.similar[absent, choices]

    def move(self, features: Mapping[str, Source], places: np.ndarray, absent: np.ndarray, lenders: np.ndarray) -> None:
        """Turn the lenders' features, which are at `places` in a batch, into those of the absent photos."""
        for name, predictions in self.absent_predictions.items():
            tokens = features[name].tokens
            shifts = np.zeros((len(tokens), 1, tokens.shape[-1]), tokens.dtype)
            shifts[places, 0] = predictions[absent] - self.lender_predictions[name][lenders]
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


def _most_similar(absent: Tensor, lenders: Tensor) -> Tensor:
    """Return the lenders [absent photos, choices] whose predictions have the highest cosine with each absent one's."""
    directions = torch.nn.functional.normalize(lenders)
    choices = min(LENDERS, len(lenders))
    return torch.cat([(piece @ directions.T).topk(choices).indices for piece in absent.split(_PHOTOS_AT_ONCE)])


def plan_borrowing(
    store: FeatureStore,
    rows: np.ndarray,
    captions: Sequence[Sequence[str]],
    extra_captions: Sequence[Sequence[str]],
    embed: Embed,
    device: str,
) -> Borrowing:
    """Find lenders for the absent photos, among the training photos that have these `rows` and `captions`.

    Only photos with at least the mean number of captions lend, because more captions predict a photo better.
    """
    counts = np.array([len(group) for group in captions])
    lender_photos = np.flatnonzero(counts >= counts.mean())
    lender_count = len(lender_photos)
    groups = [*(captions[photo] for photo in lender_photos.tolist()), *extra_captions]
    embeddings = _mean_embeddings(groups, embed).to(device)
    embeddings -= embeddings[:lender_count].mean(0)

    predictions = {}
    for name, means in _mean_tokens(store, rows[lender_photos], device).items():
        predictions[name] = embeddings @ _ridge_map(embeddings[:lender_count], means)
    directions = torch.cat([torch.nn.functional.normalize(predicted) for predicted in predictions.values()], dim=1)
    similar = _most_similar(directions[lender_count:], directions[:lender_count])

    arrays = {name: predicted.cpu().numpy() for name, predicted in predictions.items()}
    return Borrowing(
        lender_photos=lender_photos,
        similar=similar.cpu().numpy(),
        lender_predictions={name: array[:lender_count] for name, array in arrays.items()},
        absent_predictions={name: array[lender_count:] for name, array in arrays.items()},
    )
