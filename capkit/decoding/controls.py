"""The record that steers a search, in terms of token ids. The host fills it in here, and the decoding step reads it."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from capkit.config import ModelConfig, Name
from capkit.decoding.rules import Rules
from capkit.text.names import NAME_TOKENS, PLURAL_SLOT, SINGULAR_SLOT
from capkit.text.vocabulary import IMPOSSIBLE, Vocabulary

Array = TypeVar("Array")


class Controls(NamedTuple, Generic[Array]):
    """The step's inputs that steer each photo's search, as arrays or as tensors.

    No penalty is above 0, so a beam's score still only falls, and a search may stop once its best beam has ended.
    """

    word_penalties: Array  # float32 [batch, vocab_size], added to a word's log-probability. IMPOSSIBLE bans it
    ending_penalties: Array  # float32 [batch, vocab_size]: IMPOSSIBLE for a word that may not be the last, or else 0
    prefix: Array  # int64 [batch, max_length]: the token that each position must take, or PAD where it is free
    min_length: Array  # int64 [batch], in tokens before the end token
    max_length: Array  # int64 [batch]


def neutral_controls(config: ModelConfig) -> Controls[np.ndarray]:
    """Return one photo's controls for a search that nothing steers, as the encoder outputs them, with no batch axis."""
    max_length = config.architecture.max_length
    ending_penalties = np.zeros(len(config.vocabulary), np.float32)
    ending_penalties[config.banned_ending_ids] = IMPOSSIBLE
    return Controls(
        word_penalties=np.zeros(len(config.vocabulary), np.float32),
        ending_penalties=ending_penalties,
        prefix=np.zeros(max_length, np.int64),
        min_length=np.array(1, np.int64),
        max_length=np.array(max_length - 1, np.int64),
    )


def stack_controls(rows: Sequence[Controls[np.ndarray]]) -> Controls[np.ndarray]:
    """Join photos' controls into a batch's."""
    return Controls(*(np.stack(field) for field in zip(*rows, strict=True)))


def penalise(controls: Controls[np.ndarray], ids: Sequence[int], penalty: float) -> Controls[np.ndarray]:
    """Return controls that add a penalty, which is below 0, to these words' log-probabilities."""
    word_penalties = controls.word_penalties.copy()
    word_penalties[list(ids)] += penalty
    return controls._replace(word_penalties=word_penalties)


def forbid_endings(controls: Controls[np.ndarray], ids: Sequence[int]) -> Controls[np.ndarray]:
    """Return controls under which no caption ends on one of these words."""
    ending_penalties = controls.ending_penalties.copy()
    ending_penalties[list(ids)] = IMPOSSIBLE
    return controls._replace(ending_penalties=ending_penalties)


def with_lengths(controls: Controls[np.ndarray], min_length: int, max_length: int) -> Controls[np.ndarray]:
    """Return controls with other limits on the number of tokens."""
    return controls._replace(min_length=np.array(min_length, np.int64), max_length=np.array(max_length, np.int64))


class Cue(NamedTuple):
    """A token that starts a caption, and tells the model to write a name, or a subject that fine-tuning taught."""

    token_id: int
    penalties: dict[int, float]  # by token id, for the words that would say it again or speak of something else
    name: Name | None = None  # what goes into the caption's slot. A taught subject has none
    closing_ids: Sequence[int] = ()  # the fixed text that a taught subject's captions end with


def cued_lengths(rules: Rules, name: Name, config: ModelConfig) -> range:
    """Return the numbers of tokens that a caption with this name may have. The cue is a token, but no word."""
    extra_words = len(name.text.split()) - 1
    min_length = max(len(rules.prefix_ids) + 1, rules.min_length - extra_words) + 1
    max_length = config.architecture.max_length - 1
    if rules.options.max_words:
        max_length = min(max_length, rules.max_length - extra_words + 1)
    return range(min_length, max_length + 1)


def given_ids(rules: Rules, cue: Cue | None) -> list[int]:
    """Return the tokens that a caption is made to start with."""
    return [cue.token_id, *rules.prefix_ids] if cue else list(rules.prefix_ids)


def controls_for(config: ModelConfig, vocabulary: Vocabulary, rules: Rules, cue: Cue | None) -> Controls[np.ndarray]:
    """Return one photo's controls for its bans, its prefix, its lengths and its cue."""
    controls = neutral_controls(config)
    given = given_ids(rules, cue)
    controls.prefix[: len(given)] = given

    name = cue.name if cue else None
    if rules.verbatim:  # a word may take several tokens, so the plan counts the words itself
        controls = with_lengths(controls, rules.min_length + bool(cue), config.architecture.max_length - 1)
    elif name:
        lengths = cued_lengths(rules, name, config)
        controls = with_lengths(controls, lengths[0], lengths[-1])
    else:
        controls = with_lengths(controls, rules.min_length, rules.max_length)

    if cue:
        controls.word_penalties[list(cue.penalties)] = list(cue.penalties.values())
    unwritten = set(NAME_TOKENS) if config.names else set()
    if name:
        unwritten -= {SINGULAR_SLOT, PLURAL_SLOT} if name.plural else {SINGULAR_SLOT}
    controls.word_penalties[[vocabulary.ids[token] for token in unwritten]] = IMPOSSIBLE
    controls.word_penalties[list(rules.banned_ids)] = IMPOSSIBLE

    if cue and cue.closing_ids:
        controls.ending_penalties[:] = IMPOSSIBLE
        controls.ending_penalties[cue.closing_ids[-1]] = 0
    if rules.options.min_words or rules.options.max_words:
        return forbid_endings(controls, rules.function_word_ids)
    return controls
