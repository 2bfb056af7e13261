"""Turn a user's `DecodingOptions` into `Rules` in one model's tokens, and those into one photo's `Controls`.

`RuleMaker` says why options cannot all hold. It needs only the model's config, and so runs before any weights load.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import msgspec
import numpy as np

from capkit.config import ModelConfig, Name
from capkit.decoding.options import DecodingOptions
from capkit.decoding.search import Controls, forbid_endings, neutral_controls, with_lengths
from capkit.errors import CapkitError, some_of
from capkit.text.detokenizer import is_own_word
from capkit.text.english import FUNCTION_WORDS, plurals
from capkit.text.names import NAME_TOKENS, PLURAL_SLOT, SINGULAR_SLOT
from capkit.text.tokenizer import tokenize
from capkit.text.verbatim import is_marker, literal_text, split_verbatim
from capkit.text.vocabulary import IMPOSSIBLE, UNKNOWN, Vocabulary

log = logging.getLogger(__name__)

_LABEL_ENDS = tuple(",;:.!?|")
_REMEMBERED_OPTIONS = 32


@dataclass(frozen=True)
class Rules:
    """What one photo's captions must be like. Its ids are tokens of the model, and its lengths count tokens."""

    options: DecodingOptions
    banned_words: frozenset[str]  # with their plurals, whether or not the model knows them
    banned_ids: tuple[int, ...]
    function_word_ids: tuple[int, ...]  # the function words, on which no caption of a limited length may end
    prefix_words: tuple[str, ...]
    prefix_ids: tuple[int, ...]  # the part of the prefix that the model reads
    min_length: int  # `prefix_ids` included
    max_length: int
    prefix_starts_with_label: bool  # whether it starts with text that the model does not read
    unknown_bans: tuple[str, ...]  # they hold anyway, since the model cannot write them
    verbatim: bool = False  # whether the tokens are those of `text.verbatim`, of which a word may take several
    ordinary: "Rules | None" = None  # for the photos that are outside the model's scope, if it has one

    def bans(self, text: str) -> bool:
        """Whether a text that the host writes, such as a name, holds a banned word."""
        return any(self.banned_words & _parts(token) for token in tokenize(text)) if self.banned_words else False


def warn_of_unknown_bans(rules: Rules) -> None:
    """Name the banned words that the model does not know, since they may be typing errors."""
    if rules.unknown_bans:
        words = some_of(rules.unknown_bans)
        log.warning("The model does not know these banned words, so it never writes them: %s.", words)


def _parts(token: str) -> set[str]:
    """Return the words that a ban finds in a token: `t-shirt` holds `t-shirt`, `t` and `shirt`."""
    return {part.replace(".", "") for part in (token, *re.split("[-/_\xa0]", token))}


def _banned_word(entry: str) -> str:
    """Return an entry of the ban as the vocabulary would spell it."""
    tokens = tokenize(entry)
    if not tokens:
        raise CapkitError(f"--ban was given {entry!r}, which holds no word.")
    if len(tokens) > 1:
        raise CapkitError(
            f"--ban takes single words, and {entry!r} is {len(tokens)}: {some_of(tokens)}. Ban one of them, or each."
        )
    return tokens[0].replace(".", "")


def _as_word(token: str) -> str:
    """Return what a verbatim token writes, as a ban spells it."""
    return (literal_text(token) or token).strip().lower()


def _with_plurals(word: str) -> set[str]:
    return {word} | plurals(word)


def _ends_label(typed_word: str) -> bool:
    """Whether a word of the prefix ends in punctuation that is not its own, as the full stop of `st.` is."""
    return typed_word.endswith(_LABEL_ENDS) and not "".join(tokenize(typed_word)).endswith(".")


class RuleMaker:
    """Makes the rules for one model. Call it with options. Any thread may, and recent answers are remembered."""

    def __init__(self, config: ModelConfig) -> None:
        self._vocabulary = Vocabulary(config.vocabulary)
        self._longest = config.architecture.max_length - 1  # the end token takes a place
        self._tells_kinds = bool(config.kinds)
        self._names = config.names.names if config.names else ()
        self._verbatim = config.verbatim
        self._ordinary = None
        if config.scope:
            self._longest -= 1  # and so does a cue
            vocabulary = config.vocabulary[: config.scope.first_taught_token]
            ordinary = msgspec.structs.replace(
                config, vocabulary=vocabulary, banned_endings=(), verbatim=False, scope=None
            )
            self._ordinary = RuleMaker(ordinary)
        self._remembered = lru_cache(_REMEMBERED_OPTIONS)(self._make)

    def __call__(self, options: DecodingOptions) -> Rules:
        return self._remembered(options)

    @cached_property
    def _ids_by_part(self) -> dict[str, list[int]]:
        ids = defaultdict(list)
        for token, index in self._vocabulary.ids.items():
            for part in _parts(_as_word(token) if self._verbatim else token):
                ids[part].append(index)
        return dict(ids)

    @cached_property
    def _words_of_names(self) -> set[str]:
        return {part for name in self._names for word in name.text.lower().split() for part in _parts(word)}

    @cached_property
    def _function_word_ids(self) -> tuple[int, ...]:
        return tuple(index for token, index in self._vocabulary.ids.items() if token in FUNCTION_WORDS)

    @cached_property
    def _attached_ids(self) -> set[int]:
        """The tokens, such as 's, that add no word to the text."""
        return {index for token, index in self._vocabulary.ids.items() if not is_own_word(token)}

    def _require_one_token(self, entry: str) -> None:
        """Refuse a ban that could not hold, because the model can write the word in pieces."""
        pieces = [_as_word(token) for token in split_verbatim(entry) if not is_marker(token)]
        if len(pieces) > 1 and all(piece in self._ids_by_part for piece in pieces):
            raise CapkitError(f"This model writes {entry!r} in pieces: {some_of(pieces)}. Ban one of them instead.")

    def _split_prefix(self, text: str) -> list[str]:
        """Return the tokens of a prefix. A verbatim one takes in the space after it, where a token has that."""
        if not self._verbatim:
            return tokenize(text)
        with_space = split_verbatim(text + " ")
        takes_space = with_space[-1] in self._vocabulary.ids and literal_text(with_space[-1]) != " "
        return with_space if takes_space else split_verbatim(text)

    def _find_bans(self, options: DecodingOptions) -> tuple[set[int], list[str]]:
        """Return the banned tokens, and the entries of the ban that match none."""
        in_prefix = {part for token in tokenize(options.prefix) for part in _parts(token)}
        banned_ids: set[int] = set()
        unknown = []
        for entry in options.ban:
            forms = _with_plurals(_banned_word(entry))
            if forms & in_prefix:
                raise CapkitError(
                    f"--prefix holds {min(forms & in_prefix)!r}, which --ban forbids. Change one of them."
                )
            if self._verbatim:
                self._require_one_token(entry)
                forms.add(entry.lower())  # the scorer respells some symbols
            ids = [index for form in forms for index in self._ids_by_part.get(form, ())]
            banned_ids.update(ids)
            if not ids and forms.isdisjoint(self._words_of_names):
                unknown.append(entry)
        return banned_ids, unknown

    def _label_length(self, typed_words: list[str]) -> int:
        """Return how many words at the start of a prefix are a label, which is written but not read by the model.

        The model has not seen its punctuation, or a caption that starts with a trigger word. So the label runs to the
        last comma, colon or full stop, and on to the first word that the model knows. A verbatim model reads the whole
        prefix if it knows every token.
        """
        if self._verbatim and self._vocabulary.ids.keys() >= set(self._split_prefix(" ".join(typed_words))):
            return 0
        length = max((index + 1 for index, word in enumerate(typed_words) if _ends_label(word)), default=0)
        for word in typed_words[length:]:
            if any(token in self._vocabulary.ids for token in tokenize(word)):
                break
            length += 1
        return length

    def _length_limits(self, options: DecodingOptions, prefix_length: int) -> tuple[int, int]:
        """Return the fewest and the most tokens. The user's limits count the words of the text, its prefix included."""
        typed = len(options.prefix.split())
        room = self._longest - prefix_length  # for the model's own words
        if room < 1:
            raise CapkitError(
                f"This model's captions have up to {self._longest} words, so --prefix leaves it no room. Shorten it."
            )
        min_words = max(1, (options.min_words or 0) - typed)
        if min_words > room:
            raise CapkitError(
                f"This model writes up to {typed + room} words, so --min-words {options.min_words} is too many."
            )
        max_words = room if options.max_words is None else min(room, options.max_words - typed)
        return prefix_length + min_words, prefix_length + max_words

    def _make(self, options: DecodingOptions) -> Rules:
        if options.as_photo and not self._tells_kinds:
            raise CapkitError("This model takes every picture for a photo already. Leave out --as-photo.")
        if options.names and not self._names:
            raise CapkitError("This model has no bank of names for --names to add to. Train it with names=true.")
        banned_ids, unknown_bans = self._find_bans(options)
        if options.min_words:
            banned_ids |= self._attached_ids
        word_count = len(self._vocabulary.ids.keys() - NAME_TOKENS)
        if len(banned_ids.union(self._function_word_ids)) == word_count:
            raise CapkitError("--ban leaves this model no word that a caption could end on. Ban fewer words.")

        typed_words = options.prefix.split()
        label_length = self._label_length(typed_words)
        prefix_tokens = self._split_prefix(" ".join(typed_words[label_length:]))
        prefix_ids = tuple(
            UNKNOWN if token in NAME_TOKENS else self._vocabulary.ids.get(token, UNKNOWN) for token in prefix_tokens
        )
        min_length, max_length = self._length_limits(options, len(prefix_ids))
        return Rules(
            options=options,
            banned_words=frozenset(form for entry in options.ban for form in _with_plurals(_banned_word(entry))),
            banned_ids=tuple(sorted(banned_ids)),
            function_word_ids=self._function_word_ids,
            prefix_words=tuple(self._split_prefix(options.prefix)),
            prefix_ids=prefix_ids,
            min_length=min_length,
            max_length=max_length,
            prefix_starts_with_label=label_length > 0,
            unknown_bans=tuple(unknown_bans),
            verbatim=self._verbatim,
            ordinary=self._ordinary_rules(options),
        )

    def _ordinary_rules(self, options: DecodingOptions) -> Rules | None:
        """Return the starting model's rules, with a ban on every token that fine-tuning added."""
        if self._ordinary is None:
            return None
        rules = self._ordinary._make(options)
        taught_ids = range(len(self._ordinary._vocabulary.tokens), len(self._vocabulary.tokens))
        return replace(rules, banned_ids=(*rules.banned_ids, *taught_ids))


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
