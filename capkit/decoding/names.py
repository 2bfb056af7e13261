"""Use what the bank sees in a photo: cue the model to write a name, list the keywords, and check the caption's fit."""

import math
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from capkit.config import ExtractorSpec, ModelConfig, Name
from capkit.decoding.bank import Bank, OwnNames, Sighting
from capkit.decoding.caption import Caption
from capkit.decoding.rules import Cue, Rules, cued_lengths
from capkit.text.english import FUNCTION_WORDS, plural_of
from capkit.text.names import cue_token, prompt_for
from capkit.text.vocabulary import IMPOSSIBLE, Vocabulary

_MIN_KEYWORD_PROBABILITY = 0.6
_MIN_SEEN_PROBABILITY = 0.02  # below it, the bank does not see a thing at all
# From it on, a photo may show a person. Of 13,300 photos, this kept 4 of people and 5 others from being captioned as an
# animal, and cost 14 an animal that was there. A higher value misses the people, and a lower one costs more animals.
_MIN_PERSON_PROBABILITY = 0.05
_UNSEEN_LOGIT = 2.0  # after a cue, the words for things with a lower logit are penalised
_UNSEEN_PENALTY = -2.0
# A caption's fit is a logistic function of its best name's logit, fitted to whether captions named their subjects.
_LOGIT_OF_HALF_A_FIT = 12.0
_FIT_SLOPE = 0.4
_LOGIT_WITHOUT_A_NAME = 5.0
_REMEMBERED_LISTS = 8


def _as_name(text: str) -> Name:
    """Return a text as a name. One that starts with "the" takes no other article, and "a" is the model's to write."""
    first_word, _, rest = text.partition(" ")
    if rest and first_word in ("a", "an"):
        text = rest
    is_phrase = bool(rest) and first_word.lower() == "the"
    return Name(text, "" if is_phrase else plural_of(text), "thing")


def _embed_own_names(entries: tuple[str, ...], extractor: ExtractorSpec | None) -> OwnNames:
    """Embed each "NAME" or "NAME = DESCRIPTION" of --names, by its description if it has one.

    That needs the text tower once, and the cache keeps the result.
    """
    from capkit.extractors.text_tower import embed_texts

    assert extractor  # only a model with an extractor gets a bank
    names = []
    prompts = []
    for entry in entries:
        text, _, description = (part.strip() for part in entry.partition("="))
        names.append(_as_name(text))
        prompts.append(prompt_for(_as_name(description or text)))

    tower = extractor.parts[0]
    return OwnNames(names, embed_texts(tower.checkpoint, prompts, fingerprint=tower.fingerprint))


def _is_banned(name: Name, rules: Rules) -> bool:
    return rules.bans(f"{name.text} {name.plural}")


class Namer:
    """Chooses the names in one model's captions. Any thread may use it."""

    def __init__(self, config: ModelConfig, vocabulary: Vocabulary, extractor: ExtractorSpec | None) -> None:
        assert config.names
        self.bank = Bank(config.names)
        self.own_names = lru_cache(_REMEMBERED_LISTS)(partial(_embed_own_names, extractor=extractor))
        self._config = config
        self._vocabulary = vocabulary
        self._cues = set(config.names.cues)
        # The words of the vocabulary that are names, and the bank's index of each.
        pairs = [
            (vocabulary.ids[form], index)
            for index, name in enumerate(self.bank.names)
            for form in (name.text, name.plural)
            if form in vocabulary.ids and name.role != "silent" and form not in FUNCTION_WORDS
        ]
        self._word_ids, self._word_names = np.array(pairs, np.int64).reshape(-1, 2).T
        self._is_animal_word = np.array([self.bank.names[index].role == "animal" for index in self._word_names], bool)
        self._is_person = np.array([name.text == "person" for name in self.bank.names], bool)

    def look(self, pooled: np.ndarray, rules: Rules) -> Sighting:
        """Return what the bank and the user's own names see in one photo's pooled token [width]."""
        entries = rules.options.names
        return self.bank.look(pooled, self.own_names(entries) if entries else None)

    def _penalties(self, name: Name, sighting: Sighting) -> dict[int, float]:
        """Keep the model from saying the name again, and from adding what it first took the thing for."""
        is_unseen = sighting.logits[self._word_names] < _UNSEEN_LOGIT
        penalties = dict.fromkeys(self._word_ids[is_unseen].tolist(), _UNSEEN_PENALTY)
        if name.role == "animal":
            penalties |= dict.fromkeys(self._word_ids[self._is_animal_word].tolist(), IMPOSSIBLE)
        for sure in sighting.names:
            for word in set(f"{sure.text} {sure.plural}".lower().split()) - FUNCTION_WORDS:
                ids = (self._vocabulary.ids.get(form) for form in (word, plural_of(word)))
                penalties |= dict.fromkeys(filter(None, ids), IMPOSSIBLE)
        return penalties

    def cue(self, sighting: Sighting, rules: Rules) -> Cue | None:
        """Return the cue for the narrowest name that is sure and allowed, unless the model says it by itself."""
        if sighting.is_left_to_the_model:
            return None
        prefix = f" {' '.join(rules.prefix_words)} "
        for name in sighting.names:
            is_familiar = name.text in self.bank.familiar and name is not sighting.own_name
            is_in_prefix = f" {name.text.lower()} " in prefix or (name.plural and f" {name.plural.lower()} " in prefix)
            if name.role == "silent" or is_familiar or is_in_prefix:
                return None
            tokens = [cue_token(name.role, not name.plural), cue_token("thing", not name.plural)]
            learned = [token for token in tokens if token in self._cues]
            if learned and not _is_banned(name, rules) and cued_lengths(rules, name, self._config):
                return Cue(self._vocabulary.ids[learned[0]], self._penalties(name, sighting), name)
        return None

    def wrong_subjects(self, sighting: Sighting) -> list[int]:
        """Return the words for animals that the bank does not see, where it may see a person to be taken for one."""
        if sighting.probabilities[self._is_person].sum() < _MIN_PERSON_PROBABILITY:
            return []
        is_unseen = sighting.probabilities[self._word_names] < _MIN_SEEN_PROBABILITY
        return self._word_ids[self._is_animal_word & is_unseen].tolist()

    def _keywords(self, caption: Caption, sighting: Sighting, rules: Rules) -> tuple[str, ...]:
        """Return the names that the bank is sure of, and then those that both it and the model see."""
        sure = zip(sighting.names, sighting.sureness, strict=True)
        found = [name for name, probability in sure if probability >= _MIN_KEYWORD_PROBABILITY]
        for mention in self.bank.find_names(caption.words[caption.prefix_length :]):
            name = self.bank.names[mention.name_index]
            was_cued = name in sighting.names and name.text not in self.bank.familiar
            if sighting.probabilities[mention.name_index] >= _MIN_SEEN_PROBABILITY and not was_cued:
                found.append(name)
        # Of the names for people, only the broadest is given, which says nothing about them.
        allowed = [
            name for name in found if (name.role != "silent" or name.broader < 0) and not _is_banned(name, rules)
        ]
        return tuple(dict.fromkeys(name.text.removeprefix("the ") for name in allowed))

    def _fit(self, caption: Caption, sighting: Sighting) -> float:
        """Return how well the photo shows the best of the names that a caption says, from 0 to 1."""
        logits = [float(sighting.logits[mention.name_index]) for mention in self.bank.find_names(caption.words)]
        if sighting.own_name and {sighting.own_name.text, sighting.own_name.plural} & set(caption.words):
            logits.append(sighting.own_logit)
        best = max([*logits, _LOGIT_WITHOUT_A_NAME])
        return 1 / (1 + math.exp(_FIT_SLOPE * (_LOGIT_OF_HALF_A_FIT - best)))

    def checked(self, caption: Caption, sighting: Sighting, rules: Rules) -> Caption:
        """Return a caption with the photo's keywords, and with how well it fits the photo."""
        return replace(caption, keywords=self._keywords(caption, sighting, rules), fit=self._fit(caption, sighting))
