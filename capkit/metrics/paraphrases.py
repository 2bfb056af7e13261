"""Cut METEOR's table of paraphrases down to those that some captions could use.

The table has five million pairs, and Java takes longer to load them than to score thousands of captions. A pair counts
only if both its phrases occur, so leaving out the others changes no score.

Phrases are compared by their letters alone. METEOR's normaliser moves spaces and punctuation, but never cuts a run of
letters in two, so every phrase that it can find is spelled by consecutive runs.
"""

import gzip
import re
import string
from collections.abc import Iterable, Iterator
from io import BufferedIOBase
from pathlib import Path

import numpy as np

_LINES_PER_PAIR = 3  # a probability, a phrase, and its paraphrase
_LONGEST_PHRASE = 80  # letters. The table's longest has fewer
_ENTITY = re.compile("&(quot|apos|lt|gt|amp);")  # the normaliser may turn these into punctuation
_BLOCK_BYTES = 2**20
_NOT_LETTERS = bytes(byte for byte in range(256) if chr(byte) not in string.ascii_lowercase + "\n")


def _spellings(texts: Iterable[str]) -> set[bytes]:
    """Return the letters of every phrase in the texts, and the empty spelling of those that have no letters."""
    spellings = {b""}
    lowered = {text.lower() for text in texts}
    for text in lowered | {_ENTITY.sub(" ", text) for text in lowered}:
        runs = re.findall(rb"[a-z]+", text.encode(errors="replace"))
        for first in range(len(runs)):
            spelling = b""
            for run in runs[first : first + _LONGEST_PHRASE]:
                spelling += run
                if len(spelling) > _LONGEST_PHRASE:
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
    """Write the pairs of a gzipped table that could occur in these texts to `out`, in the same format."""
    spellings = _spellings(texts)
    with gzip.open(table) as source:
        out.write_bytes(gzip.compress(b"".join(_usable_pairs(source, spellings)), compresslevel=1))
