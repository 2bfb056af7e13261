"""Choose one photo's beams under its `Rules`, with as many searches as that takes.

Most rules hold within one beam search, whose step reads them as `Controls`. Alternatives take further searches, and
so does a photo whose beams all have a flaw. So each photo has a plan: a generator that yields its next `Query`, is sent
that search's beams, and returns the beams that it chose. `DecodingTask` runs a batch's plans together.
"""

import itertools
import math
from collections.abc import Generator, Sequence

import numpy as np

from capkit.config import ModelConfig
from capkit.decoding.rules import Cue, Rules, controls_for, given_ids
from capkit.decoding.search import Beam, Controls, Query, forbid_endings, penalise, with_lengths
from capkit.text.english import ARTICLES, DOUBTFUL_ENDINGS, FUNCTION_WORDS, grammar_slips, stem, subject_of
from capkit.text.names import NAME_TOKENS, SINGULAR_SLOT, SLOTS
from capkit.text.verbatim import is_wordlike, join_verbatim
from capkit.text.vocabulary import IMPOSSIBLE, Vocabulary

# What a word's log-probability loses for each earlier search that used it, or padded a caption with it.
REPEAT_PENALTY = 0.5
_WILLING_END_LOG_PROB = math.log(0.1)
_SEARCHES_PER_ALTERNATIVE = 6
_SEARCHES_PAST_FLAWS = 4
_SEARCHES_FOR_A_LENGTH = 6

Plan = Generator[Query, list[Beam], list[Beam]]


def _content(words: Sequence[str], other_words: Sequence[str]) -> set[str]:
    """Return the stems of a caption's content words. `cell phone` is one word if the other caption has `cellphone`."""
    stems = {stem(word) for word in words if word not in FUNCTION_WORDS}
    for left, right in itertools.pairwise(words):
        for compound in {left + right, f"{left}-{right}"}.intersection(other_words):
            stems -= {stem(left), stem(right)}
            stems.add(stem(compound))
    return stems


def really_differ(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether two captions share fewer than half of all their content words."""
    ours = _content(first, second)
    theirs = _content(second, first)
    return 2 * len(ours & theirs) < len(ours | theirs)


class _FlawFinder:
    """Finds what is wrong with a beam that the step's controls allowed, and steers the next search away from it.

    `wrong_subjects` are the ids of words that the photo's caption may not be about.
    """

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


class Steering:
    """Plans the searches of one photo. The beams that it returns start with the tokens of `given`."""

    def __init__(
        self,
        config: ModelConfig,
        vocabulary: Vocabulary,
        rules: Rules,
        cue: Cue | None = None,
        wrong_subjects: Sequence[int] = (),
    ) -> None:
        if cue and (rules.options.max_words or set(cue.closing_ids).intersection(rules.banned_ids)):
            cue = cue._replace(closing_ids=())  # the user's options come first
        self._config = config
        self._vocabulary = vocabulary
        self._rules = rules
        self.given = given_ids(rules, cue)
        self._flaws = _FlawFinder(config, vocabulary, rules, cue, wrong_subjects)
        self._controls = controls_for(config, vocabulary, rules, cue)
        self._is_unsteered = not (cue or config.names or rules.options.needs_controls)

    def _search(self, controls: Controls[np.ndarray], all_beams: bool) -> Plan:
        """Search once, and return the beams with the model's own log-probabilities, free of any penalty."""
        accepts = None if all_beams else self._flaws.is_flawless
        if self._is_unsteered and controls is self._controls:
            return (yield Query(None, accepts))
        beams = yield Query(controls, accepts)
        forced = np.count_nonzero(controls.prefix)
        unpenalised = []
        for beam in beams:
            log_probs = np.array(beam.log_probs)
            log_probs[forced:] -= controls.word_penalties[beam.ids[forced:]]
            unpenalised.append(beam._replace(log_probs=np.minimum(log_probs, 0).tolist()))
        return unpenalised

    def _count_words(self, ids: list[int]) -> int:
        """Count the words that verbatim tokens add to the prefix."""
        start = len(self.given) - len(self._rules.prefix_ids)
        with_prefix = join_verbatim(self._vocabulary.decode(ids[start:]))
        return len(with_prefix.split()) - len(join_verbatim(self._vocabulary.decode(self.given[start:])).split())

    def _search_within_limits(self, controls: Controls[np.ndarray], all_beams: bool) -> Plan:
        """Return the beams that have an allowed number of words.

        The step counts tokens. Where a word may take several, the limits move until the words come out right.
        """
        rules = self._rules
        if not rules.verbatim or not (rules.options.min_words or rules.options.max_words):
            return (yield from self._search(controls, all_beams))
        min_words = rules.min_length - len(rules.prefix_ids) if rules.options.min_words else 0
        max_words = rules.max_length - len(rules.prefix_ids)
        too_short: list[Beam] = []
        for _ in range(_SEARCHES_FOR_A_LENGTH):
            beams = yield from self._search(controls, all_beams=True)
            fitting = [beam for beam in beams if min_words <= self._count_words(beam.ids) <= max_words]
            if fitting or not beams:
                return fitting or too_short
            ids = beams[0].ids
            missing = min_words - self._count_words(ids)
            if missing > 0:
                too_short = beams[:1]
                length = min(len(ids) + missing, self._config.architecture.max_length - 1)
                controls = with_lengths(controls, length, max(length, int(controls.max_length)))
            else:
                stops = range(len(self.given), len(ids))
                length = max(stop for stop in stops if self._count_words(ids[:stop]) <= max_words)
                controls = with_lengths(controls, min(length, int(controls.min_length)), length)
        # A token never adds more than one word, so this limit holds for certain.
        certain = with_lengths(controls, len(self.given) + 1, len(self.given) + max_words)
        return too_short or (yield from self._search(certain, all_beams=True))

    def _search_past_flaws(self, controls: Controls[np.ndarray], all_beams: bool) -> Plan:
        """Return beams that have no flaw, best first. If all have one, search again, steered away from their flaws.

        If that never succeeds, the least flawed beam is returned alone.
        """
        flawed: list[Beam] = []
        for _ in range(_SEARCHES_PAST_FLAWS):
            found = yield from self._search_within_limits(controls, all_beams)
            if not found:
                break
            flawless = list(filter(self._flaws.is_flawless, found))
            if flawless:
                return flawless
            beams = list(filter(self._flaws.can_be_spelled, found))
            flawed += beams
            if beams and all(map(self._flaws.lacks_closing, beams)):  # no penalty would bring it back
                break
            controls = self._flaws.steer_away(controls, beams)
        return sorted(flawed, key=self._flaws.severity)[:1]

    def plan(self) -> Plan:
        """Find the caption, and then its alternatives. It returns no beam if the model's numbers are not finite."""
        wanted = self._rules.options.alternatives or 1
        beams = yield from self._search_past_flaws(self._controls, all_beams=False)
        chosen = beams[:1]
        if wanted == 1 or not chosen:
            return chosen

        words = self._flaws.words
        latest = chosen[0]
        # A penalty on content words would otherwise favour captions that stop short.
        controls = forbid_endings(self._controls, self._rules.function_word_ids)
        for _ in range((wanted - 1) * _SEARCHES_PER_ALTERNATIVE):
            controls = penalise(controls, self._flaws.content_ids(latest), -REPEAT_PENALTY)
            beams = yield from self._search_past_flaws(controls, all_beams=True)
            if not beams:
                break
            different = [beam for beam in beams if all(really_differ(words(beam), words(old)) for old in chosen)]
            chosen += different[:1]
            if len(chosen) == wanted:
                break
            latest = (different or beams)[0]
        return chosen
