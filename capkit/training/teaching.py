"""What a run adds to a set's captions, and how it judges that the model has learned them.

In fine-tuning, each caption gets its subject's cue. Each photo also gets an ordinary caption, which the starting model
writes, and on which the new model imitates it. So it writes as it was taught after a cue, and as before without one.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import chain

import numpy as np
from msgspec.structs import replace

from capkit.config import Scope, read_config
from capkit.data.store import FeatureStore
from capkit.extractors.text_tower import embed_texts
from capkit.models.captioner import Captioner
from capkit.text.tokenizer import tokenize
from capkit.text.vocabulary import Vocabulary
from capkit.training.batches import Examples
from capkit.training.borrowing import plan_borrowing
from capkit.training.captions import Captions
from capkit.training.job import Job, split_for
from capkit.training.names import cued_captions, new_bank
from capkit.training.subjects import MIN_PHOTOS, NEARLY_ALL, Phrase, Tokens, describe_photos, fit_scope, phrases_of
from capkit.training.text_bank import own_texts, text_tower
from capkit.training.validation import PhotoSet, write_greedily

_MIN_ORDINARY_CAPTIONS = 48  # a set with fewer photos gets two for each
_PHOTOS_TO_JUDGE = 64
_MIN_SHARE_WITH_FIXED_TEXT = 0.97  # of the photos
_MIN_SHARE_OF_NEW_WORDS = 0.85


def _ordinary_captions(teacher: Captioner, train_set: PhotoSet, seed: int) -> list[list[Tokens]]:
    """Return the starting model's captions of each photo. Half follow the cue of a name, so that names are kept."""
    name_cues = teacher.config.names.cues if teacher.config.names else ()
    photos = list(range(len(train_set))) * (1 if len(train_set) >= _MIN_ORDINARY_CAPTIONS else 2)
    cues: list[str | None] = [None] * len(photos)
    if name_cues:
        order = np.random.default_rng([seed, 6]).permutation(len(photos))
        for number, place in enumerate(order[: len(photos) // 2]):
            cues[place] = name_cues[number % len(name_cues)]

    captions: list[list[Tokens]] = [[] for _ in range(len(train_set))]
    for photo, tokens in zip(photos, write_greedily(teacher, train_set.select(photos), cues), strict=True):
        captions[photo].append(tokens)
    return captions


def _fixed_phrases(phrases: Sequence[set[Phrase]], cues: Sequence[str | None]) -> list[set[Phrase]]:
    """Return those of each photo's phrases that nearly all photos with its cue have."""
    counts: dict[str | None, Counter[Phrase]] = defaultdict(Counter)
    for own_phrases, cue in zip(phrases, cues, strict=True):
        counts[cue].update(own_phrases)
    enough = {cue: max(MIN_PHOTOS, NEARLY_ALL * size) for cue, size in Counter(cues).items()}
    return [
        {phrase for phrase in own_phrases if counts[cue][phrase] >= enough[cue]}
        for own_phrases, cue in zip(phrases, cues, strict=True)
    ]


class _RecurringText:
    """What a model must write of some training photos before it has learned: fixed text, and recurring new words.

    The rest of a caption differs from photo to photo. A model that learns that too describes other photos worse.
    """

    def __init__(
        self, train_set: PhotoSet, captions: Sequence[Sequence[Tokens]], cues: Sequence[str], known: Collection[str]
    ) -> None:
        all_cues: Sequence[str | None] = cues or [None] * len(train_set)
        phrases = [phrases_of(own, known) for own in captions]
        fixed = _fixed_phrases(phrases, all_cues)
        counts = Counter(phrase for own in phrases for phrase in own if len(phrase) == 1)
        recurring_words = {phrase for phrase, count in counts.items() if count >= MIN_PHOTOS}

        chosen = np.random.default_rng(0).permutation(len(train_set))[:_PHOTOS_TO_JUDGE].tolist()
        self._known = known
        self._photos = train_set.select(chosen)
        self._cues = [all_cues[photo] for photo in chosen]
        self._fixed = [fixed[photo] for photo in chosen]
        self._new_words = [phrases[photo] & recurring_words for photo in chosen]
        # A photo's several captions may disagree, and a model need be no more consistent than they are.
        by_caption = [[self._amounts(row, tokens) for tokens in captions[photo]] for row, photo in enumerate(chosen)]
        self._taught_amounts = np.sum([np.mean(amounts, axis=0) for amounts in by_caption], axis=0)

    def _amounts(self, photo: int, tokens: Tokens) -> tuple[bool, int]:
        """Return whether a caption of one of the photos has all its fixed text, and how many of its new words."""
        phrases = phrases_of([tokens], self._known)
        return self._fixed[photo] <= phrases, len(self._new_words[photo] & phrases)

    def is_written_by(self, model: Captioner) -> bool:
        """Caption the photos, and say whether they have nearly as much of the text as the training captions have."""
        written = write_greedily(model, self._photos, self._cues)
        amounts = np.sum([self._amounts(photo, tokens) for photo, tokens in enumerate(written)], axis=0)
        return bool(np.all(amounts >= self._taught_amounts * (_MIN_SHARE_WITH_FIXED_TEXT, _MIN_SHARE_OF_NEW_WORDS)))


def _split_captions(job: Job) -> list[list[list[str]]]:
    """Return the tokens of each training photo's captions."""
    return [list(map(split_for(job.recipe), photo.captions)) for photo in job.train_photos]


def new_scope(job: Job, train_set: PhotoSet, vocabulary: Vocabulary) -> tuple[Scope, list[str]]:
    """Return the scope of a run that is beginning, and each training photo's cue. Cues follow the `vocabulary`."""
    assert job.start
    assert isinstance(train_set.store, FeatureStore)
    start = read_config(job.start)
    assert start.names
    descriptors = describe_photos(start.names, train_set.store, train_set.rows)
    captions = [
        [[token for token in tokens if token in vocabulary.ids] for tokens in own] for own in _split_captions(job)
    ]
    return fit_scope(captions, descriptors, start, len(vocabulary.tokens), for_all=job.recipe.scope == "all")


def gather_examples(
    job: Job, model: Captioner, teacher: Captioner | None, train_set: PhotoSet, captions: Captions, cues: Sequence[str]
) -> tuple[Examples, Examples]:
    """Return what SCST trains on, and what cross-entropy does. A model that learns names gets its bank here."""
    config = model.config
    device = str(model.device)
    barred_texts = own_texts(job.train_photos, config.bank, config.texts_per_crop) if config.bank else None
    borrowing = None
    if job.extra_captions:
        assert isinstance(train_set.store, FeatureStore)
        embed = partial(embed_texts, text_tower(config.extractor), device=device)
        references = train_set.references
        borrowing = plan_borrowing(train_set.store, train_set.rows, references, job.extra_captions, embed, device)

    xe_captions = captions
    if job.recipe.names:
        bank = config.names or new_bank(config.extractor, train_set, device)
        bank, with_slots = cued_captions(bank, train_set, job.recipe.seed, teacher)
        model.config = replace(config, names=bank)
        extra = (map(tokenize, own) for own in job.extra_captions)
        xe_captions = Captions.of_words(chain(with_slots, extra), None, config.vocabulary)
    if cues and teacher:
        cued = [[[cue, *tokens] for tokens in own] for cue, own in zip(cues, _split_captions(job), strict=True)]
        ordinary = _ordinary_captions(teacher, train_set, job.recipe.seed)
        captions = Captions.of_words(cued, None, config.vocabulary)
        xe_captions = Captions.of_words(map(chain, cued, ordinary), None, config.vocabulary)
    examples = Examples(train_set.store, train_set.rows, captions, barred_texts, borrowing)
    return examples, dataclasses.replace(examples, captions=xe_captions)


def judge_for(
    job: Job, model: Captioner, train_set: PhotoSet, cues: Sequence[str], known_tokens: int
) -> Callable[[], bool] | None:
    """Return the function that says whether the model has learned its captions, if the run stops when it has."""
    if not job.recipe.xe.until_learned:
        return None
    known = set(model.config.vocabulary[:known_tokens])
    text = _RecurringText(train_set, _split_captions(job), cues, known)
    return partial(text.is_written_by, model)
