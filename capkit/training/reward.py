"""CIDEr-D on token ids, as tensor operations of fixed shapes, so that it runs on the GPU inside a captured step.

A caption is its ids, the end token included, then padding. An n-gram is a 64-bit hash of its ids. N-grams are counted
by sorting, so memory grows in step with a caption's length, and not with its square.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from capkit.text.names import is_cue
from capkit.text.tokenizer import tokenize
from capkit.text.verbatim import is_marker, literal_text
from capkit.text.vocabulary import END, PAD, Vocabulary
from capkit.training.captions import Captions

_ORDERS = 4  # n-grams of one to four tokens
_SIGMA = 6.0  # of the penalty for a difference in length
_MIXER = -7_046_029_254_386_353_131  # odd, with well-spread bits; products wrap around
_PHOTOS_AT_ONCE = 10_000


def _hash_ngrams(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Hash the n-grams that start at each token of ids [..., length].

    Returns the hashes [..., 4, length], and which of them end before the padding.
    """
    length = ids.shape[-1]
    padded = nn.functional.pad(ids, (0, _ORDERS - 1), value=PAD)
    running_hash = torch.ones_like(ids)
    hashes = []
    is_real = []
    for order in range(_ORDERS):
        last_token = padded[..., order : order + length]
        running_hash = (running_hash * _MIXER + last_token) * _MIXER
        running_hash = running_hash ^ (running_hash >> 29)
        hashes.append(running_hash)
        is_real.append(last_token != PAD)
    return torch.stack(hashes, -2), torch.stack(is_real, -2)


def _count_in(sorted_hashes: Tensor, wanted: Tensor) -> Tensor:
    """Count how often each of wanted [..., any] occurs in its row of sorted_hashes [..., length]."""
    wanted = wanted.contiguous()
    return torch.searchsorted(sorted_hashes, wanted, right=True) - torch.searchsorted(sorted_hashes, wanted)


def _ngrams_of_photos(captions: Captions, first_photo: int, stop_photo: int) -> np.ndarray:
    """Return the hashes of a range of photos' n-grams, each once for every photo that has it."""
    photo_starts = captions.photo_starts[first_photo : stop_photo + 1]
    caption_starts = captions.caption_starts[photo_starts[0] : photo_starts[-1] + 1]
    # The captions are hashed end to end, so that one long caption does not pad all the others to its length.
    ids = captions.ids[caption_starts[0] : caption_starts[-1]].astype(np.int64)
    hashes = _hash_ngrams(torch.from_numpy(ids))[0].numpy()  # [4, tokens]

    token_places = np.arange(caption_starts[0], caption_starts[-1])
    caption_ends = np.repeat(caption_starts[1:], np.diff(caption_starts))
    ends_in_its_caption = token_places + np.arange(_ORDERS)[:, None] < caption_ends
    tokens_per_photo = np.diff(captions.caption_starts[photo_starts])
    photo_of_token = np.repeat(np.arange(len(tokens_per_photo)), tokens_per_photo)

    ngrams_with_photos = (hashes + photo_of_token * _MIXER)[ends_in_its_caption]
    _, first_occurrences = np.unique(ngrams_with_photos, return_index=True)
    return hashes[ends_in_its_caption][first_occurrences]


def _document_frequencies(captions: Captions) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted hashes of the n-grams that several photos share, and by how many photos.

    An n-gram of a single photo weighs as much as an unseen one, so it needs no entry.
    """
    starts = range(0, len(captions), _PHOTOS_AT_ONCE)
    hashes = np.concatenate([_ngrams_of_photos(captions, start, start + _PHOTOS_AT_ONCE) for start in starts])
    hashes.sort()
    repeats = hashes[1:][hashes[1:] == hashes[:-1]]
    shared, repeat_counts = np.unique(repeats, return_counts=True)
    return shared, repeat_counts + 1


def _unscored_ids(vocabulary: Vocabulary) -> list[int]:
    """Return the tokens of verbatim text that the scorer does not see: cues, capitals and punctuation."""
    unscored = []
    for token, index in vocabulary.ids.items():
        literal = literal_text(token)
        if is_marker(token) or is_cue(token) or (literal is not None and not tokenize(literal)):
            unscored.append(index)
    return unscored


def _drop_tokens(ids: Tensor, unwanted: Tensor) -> Tensor:
    """Take the tokens in `unwanted` out of ids [..., length], and move the later ones up."""
    is_dropped = (ids[..., None] == unwanted).any(-1)
    order = is_dropped.int().argsort(dim=-1, stable=True)
    return ids.masked_fill(is_dropped, PAD).gather(-1, order)


class _Ngrams(NamedTuple):
    """The n-grams of some captions. All but the last two fields are [..., 4, length]."""

    hashes: Tensor
    sorted_hashes: Tensor
    counts: Tensor  # how often each n-gram occurs in its caption
    squared_weights: Tensor  # its squared inverse document frequency, or 0 in the padding
    norms: Tensor  # [..., 4], of each order's vector of counts times weights
    lengths: Tensor  # [...], in tokens


class CiderReward(nn.Module):
    """SCST's reward. Document frequencies count the photos of `captions`, which must be the run's training captions.

    With `end_token`, that token counts as a word of every candidate and reference.
    """

    hashes: Tensor  # sorted, of the n-grams that several photos share
    weights: Tensor  # their inverse document frequencies
    unscored: Tensor  # the ids of `_unscored_ids`

    def __init__(self, captions: Captions, end_token: bool = True, verbatim: bool = False) -> None:
        super().__init__()
        self.end_token = end_token
        unscored = _unscored_ids(captions.vocabulary) if verbatim else []
        self.register_buffer("unscored", torch.tensor(unscored, dtype=torch.long), persistent=False)
        hashes, photo_counts = _document_frequencies(captions.without(unscored) if unscored else captions)
        self.unseen_weight = math.log(len(captions))
        # One more entry is there for searches that run off the end.
        hashes = np.append(hashes, np.iinfo(np.int64).max)
        weights = self.unseen_weight - np.log(np.append(photo_counts, 1))
        self.register_buffer("hashes", torch.from_numpy(hashes), persistent=False)
        self.register_buffer("weights", torch.from_numpy(weights), persistent=False)

    def _describe(self, ids: Tensor) -> _Ngrams:
        if len(self.unscored):
            ids = _drop_tokens(ids, self.unscored)
        if not self.end_token:
            ids = ids.masked_fill(ids == END, PAD)
        hashes, is_real = _hash_ngrams(ids)
        places = torch.searchsorted(self.hashes, hashes)
        weights = torch.where(self.hashes[places] == hashes, self.weights[places], self.unseen_weight)
        squared_weights = weights**2 * is_real
        sorted_hashes = hashes.sort(-1).values
        counts = _count_in(sorted_hashes, hashes)
        # An n-gram that occurs c times is met c times in this sum, which makes its share (c * weight) squared.
        norms = (counts * squared_weights).sum(-1).sqrt()
        return _Ngrams(hashes, sorted_hashes, counts, squared_weights, norms, is_real[..., 0, :].sum(-1))

    def forward(self, candidates: Tensor, references: Tensor, image_indices: Tensor) -> Tensor:
        """Return the rewards [photos, beam] of candidates [photos, beam, length].

        references [references, any length] describe the photos in `image_indices`. Rows of padding alone are ignored.
        """
        photos, beam, length = candidates.shape
        reference = self._describe(references)
        # Each reference meets all candidates of its photo, so these are [references, beam, ...].
        candidate = _Ngrams(*(field[image_indices] for field in self._describe(candidates)))

        by_order = candidate.hashes.transpose(1, 2).flatten(2)  # [references, 4, beam * length]
        reference_counts = _count_in(reference.sorted_hashes, by_order)
        reference_counts = reference_counts.unflatten(2, (beam, length)).transpose(1, 2).contiguous()
        clipped_counts = torch.minimum(candidate.counts, reference_counts)
        overlaps = (clipped_counts * reference_counts * candidate.squared_weights / candidate.counts).sum(-1)
        similarities = (overlaps / (candidate.norms * reference.norms[:, None]).clamp(min=1e-30)).mean(-1)
        length_gaps = (candidate.lengths - reference.lengths[:, None]).double()
        scores = similarities * torch.exp(-(length_gaps**2) / (2 * _SIGMA**2))  # [references, beam]

        # A matmul takes each photo's mean in a fixed order, where index_add on a GPU would not.
        photo_numbers = torch.arange(photos, device=image_indices.device)[:, None]
        belongs_to = ((image_indices == photo_numbers) & (reference.lengths > 0)).double()  # [photos, references]
        return 10 * (belongs_to @ scores) / belongs_to.sum(1, keepdim=True).clamp(min=1)
