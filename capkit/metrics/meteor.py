"""What capkit computes around METEOR's jar: the formula over its counts, and a shorter table of paraphrases."""

import gzip
import re
import string
from collections.abc import Iterable, Iterator
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from capkit.metrics.metric import Metric

# METEOR 1.5's parameters for English, and the columns of the counts that it gives for a caption. Each pair of columns
# is for the caption and then the reference.
_ALPHA = 0.85
_BETA = 0.2
_GAMMA = 0.6
_DELTA = 0.75
_MATCHER_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])  # exact, stem, synonym and paraphrase
_LENGTHS = slice(0, 2)
_FUNCTION_WORDS = slice(2, 4)
_MATCHES = slice(4, 20)  # for each matcher, a pair for content words and a pair for function words
_CHUNKS = 20
_MATCHED_WORDS = slice(21, 23)

_LINES_PER_PAIR = 3  # a probability, a phrase, and its paraphrase
_MAX_PHRASE_LETTERS = 80  # the table's longest has fewer
_ENTITY = re.compile("&(quot|apos|lt|gt|amp);")  # the normaliser may turn these into punctuation
_BLOCK_BYTES = 2**20
_NOT_LETTERS = bytes(byte for byte in range(256) if chr(byte) not in string.ascii_lowercase + "\n")


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide, where a denominator is 0 only if its numerator is, and the result then is 0."""
    return numerator / np.where(denominator > 0, denominator, 1)


def _formula(totals: np.ndarray) -> np.ndarray:
    """Compute METEOR from summed counts [..., 23], as its own EVAL command does."""
    function_words = totals[..., _FUNCTION_WORDS]
    weighted_lengths = _DELTA * (totals[..., _LENGTHS] - function_words) + (1 - _DELTA) * function_words
    matches = totals[..., _MATCHES].reshape(*totals.shape[:-1], 4, 2, 2)  # matcher, kind of word, side
    weighted_matches = np.einsum("...mks,m,k->...s", matches, _MATCHER_WEIGHTS, [_DELTA, 1 - _DELTA])
    precision, recall = np.moveaxis(_divide(weighted_matches, weighted_lengths), -1, 0)
    harmonic_mean = _divide(precision * recall, _ALPHA * precision + (1 - _ALPHA) * recall)
    fragmentation = _divide(totals[..., _CHUNKS], totals[..., _MATCHED_WORDS].mean(axis=-1))
    return harmonic_mean * (1 - _GAMMA * fragmentation**_BETA)


def meteor_from_counts(counts: np.ndarray) -> Metric:
    """Return METEOR for the counts [photos, 23] that the jar gives."""
    # A caption that matches its reference whole, in one chunk, has no penalty and adds no chunk to the total.
    matches_whole = (counts[:, _MATCHED_WORDS] == counts[:, _LENGTHS]).all(axis=1) & (counts[:, _CHUNKS] == 1)
    counts[matches_whole, _CHUNKS] = 0
    return Metric(counts, _formula)


def _spellings(texts: Iterable[str]) -> set[bytes]:
    """Return the letters of every phrase in the texts, and the empty spelling of those that have no letters."""
    spellings = {b""}
    lowered = {text.lower() for text in texts}
    for text in lowered | {_ENTITY.sub(" ", text) for text in lowered}:
        runs = re.findall(rb"[a-z]+", text.encode(errors="replace"))
        for first in range(len(runs)):
            spelling = b""
            for run in runs[first : first + _MAX_PHRASE_LETTERS]:
                spelling += run
                if len(spelling) > _MAX_PHRASE_LETTERS:
                    break
                spellings.add(spelling)
    return spellings


def _usable_pairs(table: BufferedIOBase, spellings: set[bytes]) -> Iterator[bytes]:
    """Yield the lines of each pair whose phrases both have one of these spellings, in the table's order."""
    while block := table.read(_BLOCK_BYTES) + table.readline():
        for _ in range(-block.count(b"\n") % _LINES_PER_PAIR):
            block += table.readline()
        letters = block.translate(None, _NOT_LETTERS).split(b"\n")
        line_starts = np.flatnonzero(np.frombuffer(b"\n" + block, np.uint8) == ord("\n"))
        has_first_phrase = np.fromiter(map(spellings.__contains__, letters[1::_LINES_PER_PAIR]), bool)
        for line in (_LINES_PER_PAIR * np.flatnonzero(has_first_phrase)).tolist():
            if letters[line + 2] in spellings:
                yield block[line_starts[line] : line_starts[line + _LINES_PER_PAIR]]


def write_usable_paraphrases(table: Path, texts: Iterable[str], out: Path) -> None:
    """Write the pairs of a gzipped table that could occur in these texts to `out`, in the same format.

    METEOR's table has five million pairs, and Java takes longer to load them than to score thousands of captions. A
    pair counts only if both its phrases occur, so leaving out the others changes no score. For 1,000 captions it
    saves 63% of the CPU time.

    Phrases are compared by their letters alone. METEOR's normaliser moves spaces and punctuation, but never cuts a run
    of letters in two, so every phrase that it can find is spelled by consecutive runs.
    """
    spellings = _spellings(texts)
    with gzip.open(table) as source:
        out.write_bytes(gzip.compress(b"".join(_usable_pairs(source, spellings)), compresslevel=1))
