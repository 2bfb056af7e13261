"""A caption, and how its prefix and its words are joined into text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from capkit.config import Kind
from capkit.decoding.rules import Rules
from capkit.errors import PhotoError
from capkit.text.detokenizer import SENTENCE_ENDS, detokenize, restore_case, space_before, with_capital, with_full_stop
from capkit.text.verbatim import join_verbatim, literal_text


@dataclass(frozen=True, slots=True)
class Caption:
    """One caption, with how likely the model finds it."""

    text: str  # for people to read
    log_prob: float  # natural logarithm, the end token included
    words: tuple[str, ...]  # the model's own tokens, such as "-lrb-" where the text has "("
    word_log_probs: tuple[float, ...]
    alternatives: tuple["Caption", ...] = ()  # other captions of the same photo, when asked for
    prefix_length: int = 0  # how many of `words` were given as a prefix. Their log-probabilities are 0
    kind: Kind | None = None  # "photo", "chart" and so on. None if the model does not tell them apart
    keywords: tuple[str, ...] = ()  # the names of what the photo shows, if the model has a bank of names
    fit: float | None = None  # from 0 to 1: how well, by that bank, the photo shows what the caption names
    token_ids: tuple[int, ...] = field(default=(), repr=False)  # all that the model read and wrote, but the end token

    @property
    def confidence(self) -> float:
        """From 0 to 1: the geometric mean of the probabilities of the model's own tokens, the end token included.

        If the caption has a `fit`, that counts three times as much, in a geometric mean of the two.
        """
        fluency = math.exp(self.log_prob / (len(self.words) - self.prefix_length + 1))
        return fluency if self.fit is None else fluency**0.25 * self.fit**0.75


def require_caption(outcome: Caption | PhotoError) -> Caption:
    """Return a caption, or raise the error that stands in its place."""
    if isinstance(outcome, PhotoError):
        raise outcome
    return outcome


def _space_after_prefix(first_word: str, rules: Rules) -> str:
    """Return what stands between a prefix and the model's first token: a space, or nothing."""
    if not rules.verbatim or not rules.prefix_ids:
        return space_before(first_word)
    last_given = literal_text(rules.prefix_words[-1])
    if last_given is not None:
        return " " if last_given.endswith(" ") else ""
    return "" if literal_text(first_word) else space_before(first_word)


def join_prefix(prefix: str, words: Sequence[str], rules: Rules, spellings: Mapping[str, str]) -> str:
    """Join a prefix, as it was typed, and the words that follow it, in the style that the rules ask for."""
    text = join_verbatim(words) if rules.verbatim else detokenize(words)
    if rules.options.style == "sentence":
        text = with_full_stop(restore_case(text, spellings))
        if not prefix or (prefix.endswith(SENTENCE_ENDS) and not rules.prefix_ids):
            text = with_capital(text)
        if not rules.prefix_starts_with_label:  # a trigger word must stay as it is
            prefix = with_capital(prefix)
    return prefix + _space_after_prefix(words[0], rules) + text if prefix else text
