"""BLEU, CIDEr-D and ROUGE-L, which measure how far a caption's words overlap with those of its references.

These give pycocoevalcap's scores, as the tests check. Each n-gram is counted once for BLEU and CIDEr-D, on whole
arrays, where pycocoevalcap loops in Python: for 1,000 captions that takes a fourteenth of its CPU time. BLEU's counts
are kept for each photo, which the bootstrap needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from capkit.metrics.metric import Metric

MAX_ORDER = 4
_CIDER_SIGMA = 6.0  # of the Gaussian penalty on a difference in length
_CIDER_SCALE = 10.0
_ROUGE_BETA = 1.2  # how much more recall counts than precision
# What pycocoevalcap adds to the two sides of each of BLEU's ratios, so that none divides by zero.
_TINY = 1e-15
_SMALL = 1e-9


@dataclass(frozen=True)
class _NgramTable:
    """The n-grams of one order: a row for each different n-gram of each sentence. Every array is [rows]."""

    sentence: np.ndarray
    ngram: np.ndarray  # equal n-grams have equal ids
    count: np.ndarray
    key: np.ndarray  # equal for the same n-gram in sentences of the same photo
    is_reference: np.ndarray
    caption_row: np.ndarray  # the row of this n-gram in the photo's caption, or -1 if the caption lacks it


class NgramCounts:
    """The n-grams of each photo's caption and references, given as tokens with spaces between them.

    The sentences are numbered with the captions first, so a caption's number is its photo's.
    """

    def __init__(self, captions: Sequence[str], references: Sequence[Sequence[str]]) -> None:
        self.photo_count = len(captions)
        self.reference_counts = np.array([len(group) for group in references])
        photos = np.arange(self.photo_count)
        self.photo_of = np.concatenate([photos, np.repeat(photos, self.reference_counts)])  # [sentences]

        sentences = [caption.split() for caption in captions]
        sentences += [reference.split() for group in references for reference in group]
        self.lengths = np.array([len(words) for words in sentences])  # [sentences]
        word_ids: dict[str, int] = {}
        words = np.array([word_ids.setdefault(word, len(word_ids)) for words in sentences for word in words], np.int64)
        sentence_of_word = np.repeat(np.arange(len(sentences)), self.lengths)
        words_left = np.cumsum(self.lengths)[sentence_of_word] - np.arange(len(words))

        # An n-gram's id is found from the id of its first n - 1 words and the id of its last word.
        self.tables = []
        starts = np.arange(len(words))
        ngrams = np.zeros(len(words), np.int64)
        for order in range(1, MAX_ORDER + 1):
            fits = words_left[starts] >= order
            starts = starts[fits]
            pairs = ngrams[fits] * len(word_ids) + words[starts + order - 1]
            ngrams = np.unique(pairs, return_inverse=True)[1]
            self.tables.append(self._tabulate(sentence_of_word[starts], ngrams))

    def _tabulate(self, sentences: np.ndarray, ngrams: np.ndarray) -> _NgramTable:
        """Count n-grams, given the sentence and the id of each occurrence."""
        id_count = int(ngrams.max(initial=0)) + 1
        pairs, count = np.unique(sentences * id_count + ngrams, return_counts=True)
        sentence, ngram = np.divmod(pairs, id_count)
        key = self.photo_of[sentence] * id_count + ngram
        is_reference = sentence >= self.photo_count
        # The captions' rows come first, and their keys are sorted. The sentinel ends a search that finds nothing.
        caption_keys = np.append(key[~is_reference], np.iinfo(np.int64).max)
        nearest_row = np.searchsorted(caption_keys, key)
        caption_row = np.where(caption_keys[nearest_row] == key, nearest_row, -1)
        return _NgramTable(sentence, ngram, count, key, is_reference, caption_row)


def _closest_reference_lengths(ngrams: NgramCounts) -> np.ndarray:
    """Return the length of the reference that is nearest in length to each caption. The shorter wins a tie."""
    photos = ngrams.photo_of[ngrams.photo_count :]
    lengths = ngrams.lengths[ngrams.photo_count :]
    distances = np.abs(lengths - ngrams.lengths[photos])
    ranking = np.lexsort((lengths, distances, photos))
    first_of_photo = np.cumsum(ngrams.reference_counts) - ngrams.reference_counts
    return lengths[ranking[first_of_photo]]


def _bleu_formula(order: int, totals: np.ndarray) -> np.ndarray:
    """Compute BLEU from [..., 2 + 2 * order]: the two lengths, then matched and written n-grams for each order."""
    precisions = (totals[..., 2::2] + _TINY) / (totals[..., 3::2] + _SMALL)
    length_ratio = (totals[..., 0] + _TINY) / (totals[..., 1] + _SMALL)
    brevity_penalty = np.exp(np.minimum(0, 1 - 1 / length_ratio))
    return brevity_penalty * precisions.prod(axis=-1) ** (1 / order)


def bleu(ngrams: NgramCounts) -> list[Metric]:
    """Return corpus BLEU-1 to BLEU-4 (Bilingual Evaluation Understudy): clipped n-gram precision."""
    caption_lengths = ngrams.lengths[: ngrams.photo_count]
    columns = [caption_lengths, _closest_reference_lengths(ngrams)]
    metrics = []
    for order, table in enumerate(ngrams.tables, start=1):
        # A caption's n-gram counts at most as often as any one reference has it.
        shared = table.is_reference & (table.caption_row >= 0)
        most_in_a_reference = np.zeros_like(table.count)
        np.maximum.at(most_in_a_reference, table.caption_row[shared], table.count[shared])
        clipped = np.minimum(table.count, most_in_a_reference)
        columns.append(np.bincount(ngrams.photo_of[table.sentence], clipped, ngrams.photo_count))
        columns.append(np.maximum(0, caption_lengths - order + 1))
        metrics.append(Metric(np.stack(columns, axis=1).astype(float), partial(_bleu_formula, order)))
    return metrics


def _clipped_cosines(ngrams: NgramCounts, table: _NgramTable) -> np.ndarray:
    """Return the similarity [sentences] of each reference's TF-IDF vector to its caption's. A caption's own is 0."""
    sentence_count = len(ngrams.lengths)
    once_per_photo = np.unique(table.key[table.is_reference], return_index=True)[1]
    document_frequency = np.bincount(table.ngram[table.is_reference][once_per_photo], minlength=len(table.ngram))
    idf = np.log(ngrams.photo_count) - np.log(np.maximum(1, document_frequency))
    weights = table.count * idf[table.ngram]
    norms = np.sqrt(np.bincount(table.sentence, weights**2, sentence_count))

    shared = table.is_reference & (table.caption_row >= 0)
    products = np.minimum(weights[table.caption_row[shared]], weights[shared]) * weights[shared]
    dot_products = np.bincount(table.sentence[shared], products, sentence_count)
    norm_products = norms * norms[ngrams.photo_of]
    return dot_products / np.where(norm_products > 0, norm_products, 1)


def cider_d(ngrams: NgramCounts) -> Metric:
    """Return CIDEr-D (Consensus-based Image Description Evaluation), with frequencies from these references."""
    similarities = np.mean([_clipped_cosines(ngrams, table) for table in ngrams.tables], axis=0)
    lengths = np.maximum(0, ngrams.lengths - 1)  # pycocoevalcap measures a sentence in bigrams
    penalties = np.exp(-((lengths - lengths[ngrams.photo_of]) ** 2) / (2 * _CIDER_SIGMA**2))
    totals = np.bincount(ngrams.photo_of, similarities * penalties)
    return Metric.mean_of(_CIDER_SCALE * totals / ngrams.reference_counts)


def _common_subsequence_length(positions: dict[str, int], caption_length: int, reference: Sequence[str]) -> int:
    """Return the length of the longest common subsequence of a caption and a reference.

    `positions` maps each of the caption's words to a bit mask of where it stands. This is the bit-parallel form of the
    usual dynamic programme: one integer holds a row of the table, with a zero bit wherever the length grows by one.
    """
    all_ones = (1 << caption_length) - 1
    row = all_ones
    for word in reference:
        if word in positions:
            matches = row & positions[word]
            row = ((row + matches) | (row - matches)) & all_ones
    return caption_length - row.bit_count()


def _rouge_of_photo(caption: str, references: Sequence[str]) -> float:
    words = caption.split(" ")
    positions: dict[str, int] = {}
    for index, word in enumerate(words):
        positions[word] = positions.get(word, 0) | (1 << index)

    precision = 0.0
    recall = 0.0
    for reference in references:
        reference_words = reference.split(" ")
        common = _common_subsequence_length(positions, len(words), reference_words)
        precision = max(precision, common / len(words))
        recall = max(recall, common / len(reference_words))
    if not precision:
        return 0.0
    return (1 + _ROUGE_BETA**2) * precision * recall / (recall + _ROUGE_BETA**2 * precision)


def rouge_l(captions: Sequence[str], references: Sequence[Sequence[str]]) -> Metric:
    """Return ROUGE-L for captions and references that are tokens with spaces between them."""
    per_photo = [_rouge_of_photo(caption, group) for caption, group in zip(captions, references, strict=True)]
    return Metric.mean_of(np.array(per_photo))
