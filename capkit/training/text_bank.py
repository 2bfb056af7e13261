"""The texts that cross-modal context retrieves from, and the text tower that embeds a run's texts."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from capkit.config import ExtractorSpec
from capkit.data.dataset import Dataset
from capkit.data.photo import Photo
from capkit.errors import CapkitError
from capkit.registry import default_checkpoint, has_text_tower
from capkit.text.tokenizer import tokenize
from capkit.utils.files import read_text

log = logging.getLogger(__name__)

# The words at which a caption is cut into phrases.
_LINKING_WORDS = frozenset(
    ("and", "at", "by", "for", "from", "in", "is", "are", "near", "next", "on", "that", "to", "while", "with")
)
_NO_TEXT = -1


def text_tower(extractor: ExtractorSpec | None, backbone: str | None = None) -> str:
    """Return the checkpoint of the named backbone, or of the first that embeds text, or else SigLIP's."""
    for part in extractor.parts if extractor else ():
        if has_text_tower(part.name) and backbone in (None, part.name):
            return part.checkpoint
    return default_checkpoint("siglip")


def normalised(text: str) -> str:
    """Return a text as its tokens, so that case and punctuation do not tell two texts apart."""
    return " ".join(tokenize(text))


def held_out_texts(dataset: Dataset) -> set[str]:
    """Return the normalised captions of the val and test photos."""
    return {normalised(text) for photo in dataset.photos if photo.split != "train" for text in photo.captions}


def phrases_of(photo: Photo) -> set[str]:
    """Return the stretches of two words or more that lie between the linking words of a photo's captions."""
    phrases = set()
    for caption in photo.captions:
        for is_link, stretch in groupby(tokenize(caption), lambda word: word in _LINKING_WORDS):
            words = list(stretch)
            if not is_link and len(words) > 1:
                phrases.add(" ".join(words))
    return phrases


def _commonest_phrases(dataset: Dataset, count: int) -> list[str]:
    counts = Counter(phrase for photo in dataset.photos if photo.split == "train" for phrase in phrases_of(photo))
    return sorted(counts, key=lambda phrase: (-counts[phrase], phrase))[:count]


def _read_texts(file: Path, dataset: Dataset) -> list[str]:
    """Read a file's distinct lines, without any that would give away a val or test photo's caption."""
    lines = dict.fromkeys(normalised(line) for line in read_text(file).split("\n"))
    lines.pop("", None)
    held_out = held_out_texts(dataset)
    texts = [line for line in lines if line not in held_out]
    if len(texts) < len(lines):
        log.info("Leaving out %d lines of %s that are captions of val or test photos.", len(lines) - len(texts), file)
    return texts


def make_bank(dataset: Dataset, file: Path | None, size: int) -> tuple[str, ...]:
    """Return the file's lines, or else the `size` phrases that most training photos share."""
    texts = _read_texts(file, dataset) if file else _commonest_phrases(dataset, size)
    if not texts:
        raise CapkitError(f"{file or dataset.caption_file} gives no texts to retrieve. Give some with --text-bank.")
    return tuple(texts)


def own_texts(photos: Sequence[Photo], bank: Sequence[str], per_crop: int) -> np.ndarray:
    """Return the indices [photos, any] of the texts that each photo may not retrieve, padded with -1.

    Those are the texts that its own captions hold. A new photo has no such help, so training must not rely on it.
    """
    index_of = {text: index for index, text in enumerate(bank)}
    rows = []
    for photo in photos:
        texts = phrases_of(photo) | {normalised(caption) for caption in photo.captions}
        rows.append(sorted(index_of[text] for text in texts if text in index_of))
    longest = max(1, *map(len, rows))
    if len(bank) - longest < per_crop:
        raise CapkitError(f"A bank of {len(bank)} texts is too small. Lower model.texts_per_crop, or give --text-bank.")
    return np.array([row + [_NO_TEXT] * (longest - len(row)) for row in rows], np.int64)
