"""Words and their ids."""

from collections import Counter
from collections.abc import Iterable, Sequence

# A beam has ended exactly when its last token is at most END.
PAD, END, START, UNKNOWN = range(4)
SPECIAL_TOKENS = ("<pad>", "<eos>", "<bos>", "<unk>")


class Vocabulary:
    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = tuple(tokens)
        self._ids = {word: index for index, word in enumerate(self.tokens) if index > UNKNOWN}

    @classmethod
    def build(cls, captions: Iterable[Sequence[str]], min_count: int) -> "Vocabulary":
        counts = Counter(word for caption in captions for word in caption)
        words = [word for word, count in counts.items() if count >= min_count and word not in SPECIAL_TOKENS]
        return cls([*SPECIAL_TOKENS, *sorted(words, key=lambda word: (-counts[word], word))])

    def encode(self, words: Sequence[str], max_length: int) -> list[int]:
        """At most `max_length` ids, the last of which is the end token."""
        return [*(self._ids.get(word, UNKNOWN) for word in words[: max_length - 1]), END]

    def decode(self, ids: Iterable[int]) -> list[str]:
        return [self.tokens[index] for index in ids if index > END]
