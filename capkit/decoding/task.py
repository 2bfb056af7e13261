"""From a batch's features to its captions, on any runtime. Every caption that capkit writes comes this way.

1. `rules` turns the user's options into one model's tokens.
2. `search` chooses a name or a taught subject for each photo, if the model has such, and runs the photos' plans.
3. `captions` turns the chosen beams into text, and names the pictures that are no photos.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from capkit.config import ExtractorSpec, ModelConfig, Name
from capkit.decoding.bank import Sighting
from capkit.decoding.caption import Caption, join_prefix
from capkit.decoding.kinds import kind_probabilities, with_kind
from capkit.decoding.names import Namer
from capkit.decoding.options import DecodingOptions
from capkit.decoding.rules import RuleMaker, Rules
from capkit.decoding.scope import ScopeChooser
from capkit.decoding.search import Beam, Searcher, answer_queries, read_beams
from capkit.decoding.steering import Plan, Steering
from capkit.errors import PhotoError
from capkit.text.names import spell
from capkit.text.vocabulary import Vocabulary


class Found(NamedTuple):
    """What the searches found for one photo."""

    rules: Rules
    beams: list[Beam]  # the caption's, then its alternatives'. There is none if the numbers were not finite
    given: int = 0  # how many of each beam's tokens were forced
    name: Name | None = None  # what goes into the beams' slot
    sighting: Sighting | None = None
    pooled: np.ndarray | None = None  # [1, width], if the model tells kinds of picture apart


class DecodingTask:
    """Captions batches with one model. `extractor` says where its weights are, if they have moved since training."""

    def __init__(self, config: ModelConfig, extractor: ExtractorSpec | None = None) -> None:
        self.config = config
        self._vocabulary = Vocabulary(config.vocabulary)
        self._make_rules = RuleMaker(config)
        self._namer = Namer(config, self._vocabulary, extractor or config.extractor) if config.names else None
        self._scope = ScopeChooser(config, self._vocabulary) if config.scope else None
        self.plain_rules = self.rules(DecodingOptions())

    def rules(self, options: DecodingOptions) -> Rules:
        """Return the rules for these options, or raise CapkitError. Any thread may call this."""
        rules = self._make_rules(options)
        if self._namer and options.names:
            self._namer.own_names(options.names)  # the first time is slow, and must not hold up a batch
        return rules

    def _run_plans(self, runtime: Searcher, plans: Sequence[Plan]) -> list[list[Beam]]:
        """Search again and again, until every plan has chosen its beams."""
        queries = {row: next(plan) for row, plan in enumerate(plans)}
        chosen: list[list[Beam]] = [[] for _ in plans]
        while queries:
            for row, beams in answer_queries(runtime, self.config, queries).items():
                try:
                    queries[row] = plans[row].send(beams)
                except StopIteration as finished:
                    chosen[row] = finished.value
                    del queries[row]
        return chosen

    def _begin(self, rules: Rules, pooled: np.ndarray | None) -> tuple[Plan, Found]:
        """Choose one photo's name or taught subject, and return its plan and what is known before the search."""
        cue = None
        sighting = None
        wrong_subjects = []
        if self._namer and pooled is not None:
            ordinary = rules.ordinary or rules
            sighting = self._namer.look(pooled, ordinary)
            cue = self._namer.cue(sighting, ordinary)
            taught = self._scope.choose(pooled, sighting.logits, has_name=cue is not None) if self._scope else None
            if taught:
                cue = taught
            else:
                rules = ordinary
                wrong_subjects = [] if rules.prefix_ids else self._namer.wrong_subjects(sighting)
        steering = Steering(self.config, self._vocabulary, rules, cue, wrong_subjects)
        return steering.plan(), Found(rules, [], len(steering.given), cue.name if cue else None, sighting)

    def search(self, runtime: Searcher, rules: Sequence[Rules]) -> list[Found]:
        """Search on the features that the runtime holds, each photo under its own rules.

        On a GPU, reading the pooled tokens waits for all work so far, so they are read first only if names need them.
        """
        pooled = runtime.read_pooled() if self._namer else None
        photos = [
            self._begin(row_rules, None if pooled is None else pooled[row, 0]) for row, row_rules in enumerate(rules)
        ]
        chosen = self._run_plans(runtime, [plan for plan, _ in photos])
        if self.config.kinds and pooled is None:
            pooled = runtime.read_pooled()
        return [
            photo._replace(beams=beams, pooled=None if pooled is None else pooled[row])
            for row, ((_, photo), beams) in enumerate(zip(photos, chosen, strict=True))
        ]

    def read_captions(self, runtime: Searcher) -> list[Caption | PhotoError]:
        """Return the best beams' captions of a search that the caller ran, as a benchmark with forced steps does."""
        return self.captions([Found(self.plain_rules, beams) for beams in read_beams(runtime)], runtime)

    def _caption_of_beam(self, beam: Beam, found: Found) -> Caption:
        """Return a beam's caption, with the photo's name in its slot. The tokens that were forced cost nothing."""
        rules = found.rules
        words = [self.config.vocabulary[index] for index in beam.ids[found.given :]]
        if found.name:
            words = spell(words, found.name)
        log_probs = beam.log_probs[found.given :]
        spellings = self.config.spellings if rules.options.style == "sentence" else {}
        return Caption(
            text=join_prefix(rules.options.prefix, words, rules, spellings),
            log_prob=sum(log_probs) + beam.end_log_prob,
            words=(*rules.prefix_words, *words),
            word_log_probs=(*[0.0] * len(rules.prefix_words), *log_probs),
            prefix_length=len(rules.prefix_words),
            token_ids=tuple(beam.ids),
        )

    def _caption_of_photo(self, found: Found) -> Caption | PhotoError:
        captions = [self._caption_of_beam(beam, found) for beam in found.beams]
        if self._namer and found.sighting:
            captions = [self._namer.checked(caption, found.sighting, found.rules) for caption in captions]
            if found.rules.verbatim:  # the bank cannot judge a user's own words
                captions = [replace(caption, fit=None) for caption in captions]
        best, *others = captions
        if others:
            best = replace(best, alternatives=tuple(others))
        if self.config.kinds and found.pooled is not None:
            [probabilities] = kind_probabilities(self.config.kinds, found.pooled[None])
            return with_kind(best, probabilities, self.config.kinds, found.rules)
        return best

    def captions(self, found: Sequence[Found], runtime: Searcher) -> list[Caption | PhotoError]:
        """Return each photo's caption, or its error.

        `runtime` is only named in an error, so another thread may already be using it for the next batch.
        """
        fix = "Check the features and the weights." if runtime.precision == "fp32" else "Try --precision fp32."
        problem = f"The model gave numbers that are not finite on {runtime.name} in {runtime.precision}. {fix}"
        return [self._caption_of_photo(photo) if photo.beams else PhotoError(problem) for photo in found]
