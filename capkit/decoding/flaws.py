"""What can be wrong with a beam that the step's controls allowed, and how to steer the next search away from it."""

import math
from collections.abc import Sequence

import numpy as np

from capkit.config import ModelConfig
from capkit.decoding.controls import Controls, Cue, forbid_endings, given_ids, penalise
from capkit.decoding.rules import Rules
from capkit.decoding.search import Beam
from capkit.text.english import ARTICLES, DOUBTFUL_ENDINGS, FUNCTION_WORDS, grammar_slips, subject_of
from capkit.text.names import NAME_TOKENS, SINGULAR_SLOT, SLOTS
from capkit.text.verbatim import is_wordlike
from capkit.text.vocabulary import IMPOSSIBLE, Vocabulary

# What a word's log-probability loses for each earlier search that used it, or padded a caption with it.
REPEAT_PENALTY = 0.5
_WILLING_END_LOG_PROB = math.log(0.1)


class FlawFinder:
    """Judges one photo's beams. `wrong_subjects` are the ids of words that its caption may not be about."""

    def __init__(
        self, config: ModelConfig, vocabulary: Vocabulary, rules: Rules, cue: Cue | None, wrong_subjects: Sequence[int]
    ) -> None:
        self._config = config
        self._vocabulary = vocabulary
        self._rules = rules
        self._given = given_ids(rules, cue)
        self._name = cue.name if cue else None
        self._closing = list(cue.closing_ids) if cue else []
        self._wrong_subjects = wrong_subjects

    def words(self, beam: Beam) -> list[str]:
        """Return the tokens that the model chose, without any for capitals and punctuation."""
        tokens = self._vocabulary.decode(beam.ids[len(self._given) :])
        if not self._rules.verbatim:
            return tokens
        return [token for token in tokens if is_wordlike(token)] or tokens

    def content_ids(self, beam: Beam) -> list[int]:
        """Return the ids of those of `words` that say something about the photo."""
        words = [word for word in self.words(beam) if word not in FUNCTION_WORDS and word not in SLOTS]
        return [self._vocabulary.ids[word] for word in words]

    def _is_cut_off(self, beam: Beam) -> bool:
        """Whether --max-words made a beam stop on a word such as "red", where the model wanted to go on."""
        is_unwilling = beam.end_log_prob < _WILLING_END_LOG_PROB
        return bool(self._rules.options.max_words) and is_unwilling and self.words(beam)[-1] in DOUBTFUL_ENDINGS

    def _unwanted_ids(self, beam: Beam) -> list[int]:
        """Return the words of a beam's slips of grammar, and those that it says again to pad it out to --min-words."""
        unwanted = []
        if self._config.plain_grammar and not self._rules.verbatim:
            unwanted += [self._vocabulary.ids[word] for word in grammar_slips(self.words(beam))]
        if self._rules.options.min_words:
            content_ids = self.content_ids(beam)
            unwanted += [index for place, index in enumerate(content_ids) if index in content_ids[:place]]
        return unwanted

    def lacks_closing(self, beam: Beam) -> bool:
        """Whether a beam fails to end with its taught subject's fixed text."""
        return bool(self._closing) and beam.ids[-len(self._closing) :] != self._closing

    def _has_wrong_subject(self, beam: Beam) -> bool:
        if not self._wrong_subjects:
            return False
        return self._vocabulary.ids.get(subject_of(self.words(beam))) in self._wrong_subjects

    def severity(self, beam: Beam) -> tuple[bool, int]:
        """Return whether a beam is about the wrong thing, which is worst, and how many other flaws it has."""
        other_flaws = self.lacks_closing(beam) + self._is_cut_off(beam) + len(self._unwanted_ids(beam))
        return self._has_wrong_subject(beam), other_flaws

    def can_be_spelled(self, beam: Beam) -> bool:
        """Whether a beam has one slot if there is a name to write, and else none."""
        if not self._config.names:
            return True
        return sum(word in NAME_TOKENS for word in self.words(beam)) == bool(self._name)

    def is_flawless(self, beam: Beam) -> bool:
        """Whether a beam will do as it is."""
        return self.can_be_spelled(beam) and not any(self.severity(beam))

    def _with_slot_given(self, controls: Controls[np.ndarray]) -> Controls[np.ndarray]:
        """Return controls under which the name comes first, for a model that left it out or said it twice."""
        assert self._name
        ids = self._vocabulary.ids
        start = [*self._given, ids[SINGULAR_SLOT]]
        needs_article = self._name.plural and self._vocabulary.tokens[self._given[-1]] not in ARTICLES
        can_have_article = "a" in ids and ids["a"] not in self._rules.banned_ids and len(start) < controls.max_length
        if needs_article and can_have_article:
            start.insert(-1, ids["a"])
        prefix = controls.prefix.copy()
        prefix[: len(start)] = start
        return penalise(controls._replace(prefix=prefix), [ids[slot] for slot in SLOTS], IMPOSSIBLE)

    def steer_away(self, controls: Controls[np.ndarray], beams: Sequence[Beam]) -> Controls[np.ndarray]:
        """Return the next search's controls. `beams` are those of the last that can be spelled, which may be none."""
        if not beams:
            return self._with_slot_given(controls)
        controls = forbid_endings(controls, [beam.ids[-1] for beam in beams if self._is_cut_off(beam)])
        controls = penalise(controls, [index for beam in beams for index in self._unwanted_ids(beam)], -REPEAT_PENALTY)
        if any(map(self._has_wrong_subject, beams)):
            controls = penalise(controls, self._wrong_subjects, IMPOSSIBLE)
        return controls
