"""Flaws that a reader sees at once, and that the metrics hardly punish."""

from capkit.text.tokenizer import tokenize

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
    words = tokenize(caption)
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return len(set(trigrams)) < len(trigrams)
