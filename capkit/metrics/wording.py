"""How captions are worded: flaws that the metrics hardly punish, and the share of words in each LIWC category."""

import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote, unquote

import liwc

from capkit.errors import CapkitError
from capkit.text.english import repeated_trigrams
from capkit.text.tokenizer import tokenize
from capkit.utils.files import read_text

MAX_ENTRY_LENGTH = 64  # the `liwc` package recurses once for each character of an escaped entry

# No English caption ends on one of these, but a reward without the end token teaches models to.
BAD_ENDINGS = frozenset({
    "a", "an", "the", "and", "or", "of", "with", "in", "on", "at", "to", "for", "near", "upon", "is", "are", "its",
    "their",
})  # fmt: skip


def ends_badly(caption: str) -> bool:
    """Whether a caption is empty, or stops in the middle of a phrase, as "a man with a" does."""
    words = tokenize(caption)
    return not words or words[-1] in BAD_ENDINGS


def repeats_itself(caption: str) -> bool:
    """Whether some three words in a row occur twice."""
    return bool(repeated_trigrams(tokenize(caption)))


def _escape(text: str) -> str:
    """Return text in the ASCII that `liwc` handles: it reads in the locale's encoding, and reserves `$` for itself."""
    return quote(text, safe="*", errors="replace")


def _tidy_lines(path: Path) -> list[str]:
    """Return the dictionary's lines escaped, in lower case, and without the empty cells that `liwc` trips over."""
    lines = []
    for number, line in enumerate(unicodedata.normalize("NFC", read_text(path)).split("\n"), start=1):
        cells = [cell.strip() for cell in line.split("\t") if cell.strip()]
        if cells == ["%"]:
            lines.append("%")
        elif len(cells) > 1:
            if len(cells[0]) > MAX_ENTRY_LENGTH:
                raise CapkitError(f"{path}, line {number}: an entry may have at most {MAX_ENTRY_LENGTH} characters.")
            cells[0] = cells[0].lower()
            lines.append("\t".join(map(_escape, cells)))
    return lines


class Lexicon:
    """A LIWC (Linguistic Inquiry and Word Count) dictionary.

    Its .dic file lists the categories between two `%` lines, and then each word or `stem*` with its categories.
    """

    def __init__(self, path: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "lexicon.dic")
            copy.write_text("\n".join(_tidy_lines(path)), encoding="ascii")
            try:
                self._categories_of, self._categories = liwc.load_token_parser(copy)
            except KeyError as error:
                category = unquote(error.args[0])
                raise CapkitError(
                    f"{path} gives a word the category {category!r}, which its header does not list."
                ) from None
        if not self._categories:
            raise CapkitError(f"{path} is not a LIWC .dic file: it lists no tab-separated categories between % lines.")

    def shares(self, captions: Iterable[str]) -> dict[str, float]:
        """Return each category's share of all the captions' words, in per cent."""
        word_counts = Counter(word for caption in captions for word in tokenize(caption))
        category_counts: Counter[str] = Counter()
        for word, count in word_counts.items():
            for category in set(self._categories_of(_escape(word))):
                category_counts[category] += count
        total = max(1, word_counts.total())
        return {unquote(category): 100 * category_counts[category] / total for category in self._categories}
