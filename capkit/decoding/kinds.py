"""Tell a photo from a chart, a logo and the like, and call a picture that is no photo what it is.

A captioner that has seen only photos invents a scene for anything else. The extractor knows better, so a linear layer
on its pooled token gives each kind's probability. That is done on the host, and so is the same on every runtime.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from capkit.config import KINDS, Kind, KindClassifier
from capkit.decoding.caption import Caption, join_prefix
from capkit.decoding.rules import Rules
from capkit.errors import PhotoError
from capkit.text.english import ARTICLES, FUNCTION_WORDS

# The first name is the caption. The others serve when a ban or a limit on length rules it out.
NAMES: dict[Kind, tuple[str, ...]] = {
    "chart": ("a chart", "a graph", "a data chart", "a chart of data", "chart", "graph"),
    "diagram": ("a diagram", "a schematic", "a schematic diagram", "a diagram or schematic", "diagram", "schematic"),
    "text": ("a page of text", "a text document", "a document", "a page", "text", "document"),
    "screenshot": ("a screenshot", "a screen capture", "a screenshot of software", "screenshot"),
    "logo": ("a logo or icon", "a logo", "an icon", "a graphic logo", "an emblem", "logo", "icon"),
    "blank": ("a blank image", "an empty picture", "a completely blank image", "blank image", "blank", "empty"),
}
# What may follow a name to reach --min-words. Each is true of every kind, so nothing is invented.
_ENDINGS = (
    "",
    "rather than a photo",
    "rather than a photo of a real scene",
    "rather than a photo that was taken of a real scene",
    "rather than a photo that was taken with a camera of a real scene",
    "rather than a photo that was taken with a camera of a scene in the real world",
)

_MIN_PHOTO_PROBABILITY = 0.5
# A user's own charts may look a little like diagrams, so a taught kind wins even when it is far from the likeliest.
_MIN_TAUGHT_PROBABILITY = 0.05
# A soft wallpaper or a night sky looks fairly blank. A picture that really is blank leaves no doubt.
_MIN_BLANK_PROBABILITY = 0.97
_MIN_ALTERNATIVE_PROBABILITY = 0.1

Probabilities = dict[Kind, float]


class UnnameableError(PhotoError):
    """The controls rule out every way to say what a picture is."""


def kind_probabilities(classifier: KindClassifier, pooled: np.ndarray) -> list[Probabilities]:
    """Return each picture's probability of each kind, from the pooled tokens [batch, 1, width]."""
    weights = np.frombuffer(classifier.weights, "<f2").reshape(len(KINDS), -1).astype(np.float32)
    tokens = np.asarray(pooled, np.float32)
    lengths = np.sqrt(np.vecdot(tokens, tokens)) + 1e-12
    # A matmul would wake BLAS's threads, which then spin on the cores that the model needs.
    logits = np.vecdot(tokens, weights) / lengths + classifier.biases
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    return [dict(zip(KINDS, row, strict=True)) for row in probabilities.tolist()]


def choose_kind(probabilities: Probabilities, taught: tuple[Kind, ...] = ()) -> Kind:
    """Return a picture's kind. One that is surely no photo does not become one because its kind is in doubt."""
    if probabilities["blank"] >= _MIN_BLANK_PROBABILITY:
        return "blank"
    if probabilities["photo"] + probabilities["blank"] >= _MIN_PHOTO_PROBABILITY:
        return "photo"
    possible = [kind for kind in taught if probabilities[kind] >= _MIN_TAUGHT_PROBABILITY]
    return max(possible or [kind for kind in NAMES if kind != "blank"], key=probabilities.__getitem__)


def _wordings(kind: Kind, after_article: bool) -> Iterator[list[str]]:
    """Yield the ways to say a kind, as words, the best first."""
    for ending, name in itertools.product(_ENDINGS, NAMES[kind]):
        words = f"{name} {ending}".split()
        yield words[1:] if after_article and words[0] in ARTICLES else words


def _choose_words(kind: Kind, rules: Rules) -> list[str] | None:
    """Return the first wording that obeys the ban and the limits on length, if there is one."""
    options = rules.options
    typed = options.prefix.lower().split()
    for words in _wordings(kind, after_article=bool(typed) and typed[-1] in ARTICLES):
        length = len(typed) + len(words)
        if (options.min_words or 0) <= length <= (options.max_words or length) and rules.banned_words.isdisjoint(words):
            return words
    return None


def _text(words: list[str], rules: Rules) -> str:
    """Join the prefix, as it was typed, and a name. A prefix that a name cannot continue is followed by a colon."""
    prefix = rules.options.prefix
    if rules.prefix_ids and prefix.split()[-1].lower() not in FUNCTION_WORDS:
        prefix += ":"
    return join_prefix(prefix, words, rules, spellings={})


def _name(kind: Kind, probability: float, rules: Rules) -> Caption | None:
    """Return the caption that names a kind. Its first word carries the kind's probability, and the rest follow."""
    words = _choose_words(kind, rules)
    if words is None:
        return None
    prefix_words = rules.prefix_words
    log_prob = math.log(probability)
    word_log_probs = [0.0] * (len(prefix_words) + len(words))
    word_log_probs[len(prefix_words)] = log_prob
    return Caption(
        text=_text(words, rules),
        log_prob=log_prob,
        words=(*prefix_words, *words),
        word_log_probs=tuple(word_log_probs),
        prefix_length=len(prefix_words),
    )


def with_kind(
    caption: Caption, probabilities: Probabilities, classifier: KindClassifier, rules: Rules
) -> Caption | PhotoError:
    """Return the model's caption with the picture's kind, or the kind's name if the model cannot describe it.

    The alternatives of a name are the other kinds that are plausible, and never scenes.
    """
    kind = choose_kind(probabilities, classifier.taught)
    if rules.options.as_photo or not classifier.names(kind):
        return replace(caption, kind=kind)
    named = _name(kind, probabilities[kind], rules)
    if named is None:
        return UnnameableError(
            f"It is {NAMES[kind][0]}, and the banned words or the limits on length leave no way to say so. "
            "Loosen them, or pass --as-photo."
        )
    ranked = sorted(NAMES, key=probabilities.__getitem__, reverse=True)
    plausible = [other for other in ranked if other != kind and probabilities[other] >= _MIN_ALTERNATIVE_PROBABILITY]
    wanted = (rules.options.alternatives or 1) - 1
    others = [_name(other, probabilities[other], rules) for other in plausible[:wanted]]
    return replace(named, kind=kind, alternatives=tuple(filter(None, others)))
