"""Give a model a bank of names, and teach it to write them.

A training caption that holds a name of the bank is rewritten with a cue and a slot, as `capkit.text.names` shows. The
model never sees which name a slot stands for, so what it learns from "dog" and "pizza" holds for every other name.
"""

import logging
from collections import Counter

import numpy as np
from msgspec.structs import replace

from capkit.config import BUNDLED_MODEL, POOLED, ExtractorSpec, Name, NameBank, read_config
from capkit.data.store import FeatureStore
from capkit.decoding.bank import Bank
from capkit.errors import CapkitError
from capkit.extractors.text_tower import embed_texts
from capkit.models.captioner import Captioner
from capkit.registry import has_text_tower
from capkit.text.english import ADJECTIVES, DETERMINERS, DOUBTFUL_ENDINGS, FUNCTION_WORDS, NUMBERS, grammar_slips
from capkit.text.names import PLURAL_SLOT, SINGULAR_SLOT, SLOTS, Mention, NameFinder, cue_token
from capkit.text.tokenizer import tokenize
from capkit.training.name_list import read_name_list
from capkit.training.validation import PhotoSet, caption_photos

log = logging.getLogger(__name__)

Words = list[str]

_MIN_PROBABILITY = 0.03  # a name gets a slot only if the bank sees it in the photo, as it must when captioning
_CUED_SHARE = 0.7  # of the captions that could have a slot. The others keep the model's own words alive
_PHRASE_SHARE = 0.25  # of those, how many also lose their article, as examples for names like "Big Ben"
_MADE_UP_SHARE = 0.01  # of all captions, for each of the two roles that photos' captions hardly show
_MIN_EXAMPLES = 20  # a cue that has fewer is not learned
_FAMILIAR_SHARE = 0.002  # of the captions
_MAX_MODIFIERS = 4
_MAX_PHOTOS_FOR_THE_MEAN = 10_000


def _embedded_names(extractor: ExtractorSpec, device: str) -> tuple[tuple[Name, ...], bytes]:
    """Return the list's names and their embeddings. The bundled model has them ready for its own extractor."""
    names, prompts = read_name_list()
    bundled = read_config(BUNDLED_MODEL)
    has_the_same_tower = bundled.extractor and bundled.extractor.teacher.identity == extractor.teacher.identity
    if has_the_same_tower and bundled.names and bundled.names.names == tuple(names):
        return bundled.names.names, bundled.names.embeddings
    vectors = embed_texts(extractor.parts[0].checkpoint, prompts, device)
    rounded = np.rint(127 * vectors / np.abs(vectors).max(axis=1, keepdims=True))
    return tuple(names), rounded.astype(np.int8).tobytes()


def _pooled_tokens(train_set: PhotoSet, rows: np.ndarray) -> np.ndarray:
    assert isinstance(train_set.store, FeatureStore)
    return train_set.store.read_tokens(POOLED, rows)[:, 0].astype(np.float32)


def new_bank(extractor: ExtractorSpec | None, train_set: PhotoSet, device: str) -> NameBank:
    """Make a bank for a model on this extractor. Its familiar names are those that the captions use often."""
    if extractor is None or extractor.tuning or not has_text_tower(extractor.parts[0].name):
        raise CapkitError(
            "names=true needs an extractor that has a text tower, such as siglip2, and that is not tuned. "
            "Choose one, or leave the setting out."
        )
    names, embeddings = _embedded_names(extractor, device)
    pooled = _pooled_tokens(train_set, train_set.rows[:_MAX_PHOTOS_FOR_THE_MEAN])
    mean_photo = np.mean(pooled / np.linalg.norm(pooled, axis=1, keepdims=True), axis=0)
    bank = NameBank(names, embeddings, mean_photo.astype("<f2").tobytes())

    find_names = NameFinder(names)
    captions = [caption for captions in train_set.references for caption in captions]
    counts = Counter(
        names[mention.name_index].text for caption in captions for mention in find_names(tokenize(caption))
    )
    enough = max(_MIN_EXAMPLES, _FAMILIAR_SHARE * len(captions))
    return replace(bank, familiar=tuple(sorted(text for text, count in counts.items() if count >= enough)))


def _ends_its_phrase(words: Words, mention: Mention) -> bool:
    """Whether a name is the thing that its phrase is about, unlike "train" in "train tracks"."""
    following = words[mention.stop] if mention.stop < len(words) else "and"
    return following in FUNCTION_WORDS or following in DOUBTFUL_ENDINGS or following.endswith(("ing", "ed"))


def _start_of_modifiers(words: Words, mention: Mention) -> int:
    """Return where the words between a name and its determiner begin, as "black and white" does in "a ... cat"."""
    for start in range(mention.start, max(0, mention.start - _MAX_MODIFIERS - 1), -1):
        before = words[start - 1]
        if before in DETERMINERS or before in NUMBERS:
            return start
        joins_adjectives = before == "and" and words[start - 2] in ADJECTIVES
        if before.endswith("ing") or (before in FUNCTION_WORDS and not joins_adjectives):
            break
    return mention.start


def with_slot(words: Words, mention: Mention, name: Name, as_phrase: bool) -> Words:
    """Return a caption with a cue before it, and a slot in place of one name.

    Colours and sizes stay, since they suit any name. "pepperoni" suits only the pizza, so such words go.
    """
    start = _start_of_modifiers(words, mention)
    before = words[:start]
    modifiers = words[start : mention.start]
    if as_phrase:
        has_determiner = bool(before) and (before[-1] in DETERMINERS or before[-1] in NUMBERS)
        phrase = [*(before[:-1] if has_determiner else before), SINGULAR_SLOT]
    else:
        if not all(word in ADJECTIVES or word == "and" for word in modifiers):
            modifiers = [word for word in modifiers if word in ADJECTIVES]
            before = [*before[:-1], "a"] if before[-1:] == ["an"] else before
        if not modifiers and before[-1:] == ["an"]:  # `spell` chooses the article
            before = [*before[:-1], "a"]
        phrase = [*before, *modifiers, PLURAL_SLOT if mention.is_plural else SINGULAR_SLOT]
    return [cue_token(name.role, as_phrase), *phrase, *words[mention.stop :]]


def _cued(words: Words, bank: Bank, probabilities: np.ndarray, random: np.random.Generator) -> Words:
    """Return one caption as the model should learn it: mostly with a slot for the likeliest name in it."""
    draw = random.random()
    if draw < _MADE_UP_SHARE:  # a planet or a map has no scene around it, so its caption must not invent one
        is_phrase = random.random() < 0.5
        return [cue_token("view", is_phrase), "a", "picture", "of", *([] if is_phrase else ["a"]), SINGULAR_SLOT]
    if draw < 2 * _MADE_UP_SHARE and words[:1] == ["a"] and "of" not in words[:4]:
        return [cue_token("picture", False), "a", SINGULAR_SLOT, "of", *words]

    mentions = bank.find_names(words)
    counts = Counter(mention.name_index for mention in mentions)
    candidates = [
        mention
        for mention in mentions
        if bank.names[mention.name_index].role not in ("silent", "view")
        and probabilities[mention.name_index] >= _MIN_PROBABILITY
        and counts[mention.name_index] == 1
        and _ends_its_phrase(words, mention)
    ]
    if not candidates or random.random() > _CUED_SHARE:
        return words
    mention = max(candidates, key=lambda mention: probabilities[mention.name_index])
    name = bank.names[mention.name_index]
    as_phrase = not name.plural or (not mention.is_plural and random.random() < _PHRASE_SHARE)
    return with_slot(words, mention, name, as_phrase)


def cued_captions(
    stored: NameBank, train_set: PhotoSet, seed: int, teacher: Captioner | None = None
) -> tuple[NameBank, list[list[Words]]]:
    """Return the bank with the cues that the set teaches, and each photo's captions as words, many with a cue.

    A cue that is too rare to be learned is left out, unless the model knows it already. A `teacher`'s own
    caption is added to each photo's, twice, so that captions with names are as plain and safe as its others.
    """
    bank = Bank(stored, known_bonus=0)  # a bonus would hide the rare names, which teach the most
    random = np.random.default_rng([seed, 5])
    plain = [[tokenize(caption) for caption in captions] for captions in train_set.references]
    if teacher:
        log.info("Captioning the training photos with the starting model.")
        for captions, own in zip(plain, map(tokenize, caption_photos(teacher, train_set, beam=1)), strict=True):
            captions += [] if grammar_slips(own) else [own, own]
    cued = []
    for index, captions in enumerate(plain):
        [pooled] = _pooled_tokens(train_set, train_set.rows[index : index + 1])
        probabilities = bank.look(pooled).probabilities
        cued.append([_cued(words, bank, probabilities, random) for words in captions])

    counts = Counter(words[0] for captions in cued for words in captions if set(words) & set(SLOTS))
    learned = {cue for cue, count in counts.items() if count >= _MIN_EXAMPLES} | set(stored.cues)
    log.info("%d captions teach the model to write names.", sum(counts[cue] for cue in learned))
    return replace(stored, cues=tuple(sorted(learned))), [
        [new if new and new[0] in learned else old for old, new in zip(before, after, strict=True)]
        for before, after in zip(plain, cued, strict=True)
    ]
