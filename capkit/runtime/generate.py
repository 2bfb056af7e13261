"""Generate captions: a search's options, the host's loop over its steps on any runtime, and its results."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

import numpy as np

from capkit.config import Kind
from capkit.errors import CapkitError, PhotoError
from capkit.runtime.interface import Runtime
from capkit.text.controls import Controls
from capkit.text.detokenizer import detokenize
from capkit.text.vocabulary import IMPOSSIBLE, Vocabulary

Style = Literal["plain", "sentence"]

MOST_ALTERNATIVES = 10
LONGEST_PREFIX = 1000  # characters


def _require_count(option: str, value: object) -> None:
    is_count = isinstance(value, int) and not isinstance(value, bool) and value >= 1
    if value is not None and not is_count:
        raise CapkitError(f"{option} must be a whole number from 1 up, not {value!r}.")


def _tidy_ban(ban: object) -> tuple[str, ...]:
    words = tuple(ban) if isinstance(ban, Iterable) and not isinstance(ban, str) else (ban,)
    for word in words:
        if not isinstance(word, str):
            raise CapkitError(f"--ban takes words, not {word!r}.")
    return tuple(sorted({word.strip() for word in words}))


def _tidy_prefix(prefix: object) -> str:
    if not isinstance(prefix, str):
        raise CapkitError(f"--prefix takes text, not {prefix!r}.")
    if len(prefix) > LONGEST_PREFIX:
        raise CapkitError(f"--prefix takes up to {LONGEST_PREFIX} characters, not {len(prefix)}.")
    if re.search(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", prefix.strip()):
        raise CapkitError("--prefix must be one line of UTF-8 text, with no control characters.")
    return prefix.strip()


@dataclass(frozen=True, slots=True)
class DecodingOptions:
    """What a caption must be like. Options that no model could honour raise CapkitError here."""

    ban: tuple[str, ...] = ()  # words that are never written, in any case, nor their plurals
    prefix: str = ""  # the caption's start, which is written as it is given
    min_words: int | None = None  # the prefix's words count too
    max_words: int | None = None
    alternatives: int | None = None  # how many captions in all, each really different from the others
    style: Style = "plain"  # "sentence" adds capitals and a full stop
    as_photo: bool = False  # describe even a chart or a logo as a scene, rather than say what it is

    def __post_init__(self) -> None:
        object.__setattr__(self, "ban", _tidy_ban(self.ban))
        object.__setattr__(self, "prefix", _tidy_prefix(self.prefix))
        _require_count("--min-words", self.min_words)
        _require_count("--max-words", self.max_words)
        _require_count("--alternatives", self.alternatives)
        if self.alternatives and self.alternatives > MOST_ALTERNATIVES:
            raise CapkitError(f"--alternatives gives up to {MOST_ALTERNATIVES} captions, not {self.alternatives}.")
        if self.style not in get_args(Style):
            raise CapkitError(f"There is no style named {self.style!r}. Choose from: {', '.join(get_args(Style))}.")
        if not isinstance(self.as_photo, bool):
            raise CapkitError(f"as_photo takes True or False, not {self.as_photo!r}.")
        if self.max_words is None:
            return
        if self.min_words and self.min_words > self.max_words:
            raise CapkitError(f"--min-words {self.min_words} is more than --max-words {self.max_words}.")
        prefix_words = len(self.prefix.split())
        if prefix_words >= self.max_words:
            raise CapkitError(
                f"--max-words {self.max_words} counts the words of --prefix too, and so leaves none for the model. "
                f"Allow at least {prefix_words + 1}."
            )

    @property
    def needs_controls(self) -> bool:
        """Whether they need a step that reads `Controls`. A style does not."""
        return bool(self.ban or self.prefix or self.min_words or self.max_words) or (self.alternatives or 1) > 1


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

    @property
    def confidence(self) -> float:
        """The geometric mean of the probabilities of the model's own tokens, the end token included. From 0 to 1."""
        return math.exp(self.log_prob / (len(self.words) - self.prefix_length + 1))


class SearchResult(NamedTuple):
    """The beams of a finished search, on the host, best first. The fields are named after the runtime's buffers."""

    tokens: np.ndarray  # [batch, beam, max_length]
    word_log_probs: np.ndarray  # [batch, beam, max_length]
    scores: np.ndarray  # [batch, beam]


def run_search(
    runtime: Runtime,
    max_length: int,
    all_beams: bool = False,
    forced: bool = False,
    controls: Controls[np.ndarray] | None = None,
) -> None:
    """Run beam search on the features that the runtime holds.

    It stops once every photo's best beam has ended: scores only fall, so no other beam can pass it. With `all_beams`
    it waits for every beam. With `forced` it takes all `max_length` steps, as benchmarks do.
    """
    runtime.encode()
    for position in range(max_length):
        runtime.step(controls if position == 0 else None)
        if forced:
            continue
        finished = runtime.finished()
        is_done = np.asarray(finished.all(axis=1)) if all_beams else finished[:, 0]
        if is_done.all():
            return
        runtime.retire(is_done)


def read_search(runtime: Runtime, all_beams: bool = False) -> SearchResult:
    """Copy the search's best beam, or all its beams, to the host. One read means one wait for a GPU."""
    beams = slice(None) if all_beams else slice(1)
    arrays = runtime.read(*SearchResult._fields)
    return SearchResult(*(array[:, beams] for array in arrays))


def _caption_of_beam(tokens: list[int], word_log_probs: list[float], score: float, vocabulary: Vocabulary) -> Caption:
    words = tuple(vocabulary.decode(tokens))
    return Caption(detokenize(words), score, words, tuple(word_log_probs[: len(words)]))


def is_possible(score: float) -> bool:
    """Say whether a beam holds a real caption. It does not if it took a banned word, or if its score is NaN."""
    return score > IMPOSSIBLE / 2


def numerical_failure(runtime: Runtime) -> PhotoError:
    """Return the error of a photo that has no possible beam."""
    fix = "Check the features and the weights." if runtime.precision == "fp32" else "Try --precision fp32."
    return PhotoError(f"The model gave numbers that are not finite on {runtime.name} in {runtime.precision}. {fix}")


def make_captions(result: SearchResult, vocabulary: Vocabulary, runtime: Runtime) -> list[Caption | PhotoError]:
    """Turn each photo's beams into its caption, or into an error if its numbers are not finite.

    `runtime` is only named in that error, so another thread may already be using it for the next batch.
    """
    outcomes: list[Caption | PhotoError] = []
    for tokens, word_log_probs, scores in zip(*(array.tolist() for array in result), strict=True):
        if not is_possible(scores[0]):
            outcomes.append(numerical_failure(runtime))
            continue
        best = _caption_of_beam(tokens[0], word_log_probs[0], scores[0], vocabulary)
        if len(scores) > 1:
            possible = [beam for beam in range(1, len(scores)) if is_possible(scores[beam])]
            others = [
                _caption_of_beam(tokens[beam], word_log_probs[beam], scores[beam], vocabulary) for beam in possible
            ]
            best = replace(best, alternatives=tuple(others))
        outcomes.append(best)
    return outcomes


def require_caption(outcome: Caption | PhotoError) -> Caption:
    """Return a caption, or raise the error that stands in its place."""
    if isinstance(outcome, PhotoError):
        raise outcome
    return outcome


def read_captions(runtime: Runtime, vocabulary: Vocabulary, all_beams: bool = False) -> list[Caption]:
    """Return the captions of the search that has just run, or raise the first photo's error."""
    outcomes = make_captions(read_search(runtime, all_beams), vocabulary, runtime)
    return [require_caption(outcome) for outcome in outcomes]
