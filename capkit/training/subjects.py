"""Find the subjects of a fine-tuning set, and give the model the `Scope` by which it knows their photos again.

A subject is a group of photos that look alike, and whose captions share a new word or a fixed phrase: a product and its
slogan, or a species and its name. A hundred captions are too few for the model to learn to tell subjects apart, and the
pooled token does so at once. `capkit.decoding.scope` shows how the result is used.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from capkit.config import POOLED, ModelConfig, NameBank, Reach, Scope, Subject
from capkit.data.store import FeatureStore
from capkit.decoding.bank import Bank
from capkit.decoding.scope import MIN_SIMILARITY, describe, unit
from capkit.text.names import subject_cue
from capkit.text.verbatim import is_marker

log = logging.getLogger(__name__)

Tokens = Sequence[str]
Phrase = tuple[str, ...]

MIN_PHOTOS = 3  # that share a phrase, before it counts as taught
_PHRASE_LENGTH = 4  # tokens. A shorter run of known words recurs by chance
_MIN_COHERENCE = 0.5
NEARLY_ALL = 0.8
_MAX_CANDIDATES = 500
_MAX_SUBJECTS = 100
_MAX_PROTOTYPES_OF_A_SUBJECT = 4
_MAX_PROTOTYPES_OF_THE_REST = 64
_MAX_LONE_SHARE = 0.15  # in a set with more photos that are like no other, the next photo may show anything
_MIN_SHARE_WITH_THE_CLOSING = 0.95


def phrases_of(captions: Sequence[Tokens], known: Collection[str]) -> set[Phrase]:
    """Return the new tokens, and the runs of four tokens, that most of one photo's captions hold."""
    counts = Counter[Phrase]()
    for caption in captions:
        tokens = [token for token in caption if not is_marker(token)]
        runs = zip(*(tokens[start:] for start in range(_PHRASE_LENGTH)), strict=False)
        counts.update({*runs, *((token,) for token in tokens if token not in known)})
    return {phrase for phrase, count in counts.items() if 2 * count > len(captions)}


def _coherence(members: list[int], descriptors: np.ndarray) -> float:
    """Return how well a group's photos find each other: 1 if they are the nearest to its mean, and 0 by chance."""
    similarities = descriptors @ descriptors[members].sum(0) / len(members)
    similarities[members] = (similarities[members] * len(members) - 1) / (len(members) - 1)  # each without itself
    nearest = np.argsort(-similarities)[: len(members)]
    chance = len(members) / len(descriptors)
    return float((np.isin(nearest, members).mean() - chance) / (1 - chance))


def _candidates(phrases: Sequence[set[Phrase]], descriptors: np.ndarray) -> list[frozenset[int]]:
    """Return the groups of photos that share a phrase and look alike, those with the most shared text first."""
    photos_with = defaultdict(set)
    for photo, own_phrases in enumerate(phrases):
        for phrase in own_phrases:
            photos_with[phrase].add(photo)
    shared_text = Counter[frozenset[int]]()
    for phrase in sorted(photos_with):
        if MIN_PHOTOS <= len(photos_with[phrase]) < len(phrases):
            shared_text[frozenset(photos_with[phrase])] += len(photos_with[phrase])

    merits = {}
    for group, amount in shared_text.most_common(_MAX_CANDIDATES):
        coherence = _coherence(sorted(group), descriptors)
        if coherence >= _MIN_COHERENCE:
            merits[group] = coherence**2 * amount
    return sorted(merits, key=merits.__getitem__, reverse=True)


def _disjoint(groups: Iterable[frozenset[int]]) -> list[frozenset[int]]:
    """Take the groups in turn, without the photos that are taken already. Skip one that would lose many."""
    chosen = []
    taken: set[int] = set()
    for group in groups:
        if len(group - taken) >= NEARLY_ALL * len(group):
            chosen.append(group - taken)
            taken |= group
    return chosen


def find_subjects(phrases: Sequence[set[Phrase]], descriptors: np.ndarray) -> list[list[int]]:
    """Return the photos of each subject, given each photo's `phrases_of` and its descriptor.

    A group that falls into smaller ones, as a brand does into its products, is no subject.
    """
    candidates = _candidates(phrases, descriptors)

    def is_divisible(group: frozenset[int]) -> bool:
        parts = _disjoint(other for other in candidates if other < group and len(other) < NEARLY_ALL * len(group))
        return sum(map(len, parts)) >= NEARLY_ALL * len(group)

    subjects = _disjoint(group for group in candidates if not is_divisible(group))
    return [sorted(group) for group in subjects[:_MAX_SUBJECTS]]


class _Cluster(NamedTuple):
    prototype: np.ndarray
    size: int


def _clusters(descriptors: np.ndarray, max_count: int) -> list[_Cluster]:
    """Gather photos around the most typical one, and go on with the others. Buses and trains so get one each."""
    clusters: list[_Cluster] = []
    while len(descriptors) and len(clusters) < max_count:
        prototype = descriptors[(descriptors @ descriptors.mean(0)).argmax()]
        for _ in range(2):
            is_member = descriptors @ prototype >= MIN_SIMILARITY
            prototype = unit(descriptors[is_member].mean(0))
        clusters.append(_Cluster(prototype, int(is_member.sum())))
        descriptors = descriptors[~is_member]
    return clusters


def _subject_clusters(descriptors: np.ndarray) -> list[_Cluster]:
    """Leave out a photo that is like no other of its subject, since it mostly shows something else."""
    clusters = _clusters(descriptors, _MAX_PROTOTYPES_OF_A_SUBJECT)
    return [cluster for cluster in clusters if cluster.size > 1] or clusters


def _reach(rest: list[_Cluster], photo_count: int) -> Reach:
    """Say which other photos get the set's style, from the clusters of the photos that have no subject."""
    lone_photos = sum(cluster.size == 1 for cluster in rest)
    is_broad = lone_photos > _MAX_LONE_SHARE * photo_count or len(rest) == _MAX_PROTOTYPES_OF_THE_REST
    return "unnamed" if is_broad else "similar"


def _closing(captions: Sequence[Tokens]) -> Phrase:
    """Return the longest run of tokens that these captions end with. One or two captions show no rule."""
    needed = max(MIN_PHOTOS, _MIN_SHARE_WITH_THE_CLOSING * len(captions))
    closing: Phrase = ()
    for length in range(1, max(map(len, captions)) + 1):
        [(ending, count)] = Counter(tuple(caption[-length:]) for caption in captions).most_common(1)
        if count < needed:
            break
        closing = ending
    return closing


def _own_tokens(groups: Sequence[Sequence[Tokens]], known: Collection[str]) -> list[tuple[str, ...]]:
    """Return, for each group of captions, the new tokens that most of them hold, and no other group's do."""
    counts = [Counter(token for caption in captions for token in dict.fromkeys(caption)) for captions in groups]
    group_counts = Counter(token for own_counts in counts for token in own_counts)
    own_tokens = []
    for captions, own_counts in zip(groups, counts, strict=True):
        frequent = [token for token, count in own_counts.items() if 2 * count > len(captions)]
        new = [token for token in frequent if token not in known and not is_marker(token)]
        own_tokens.append(tuple(token for token in new if group_counts[token] == 1))
    return own_tokens


def describe_photos(bank: NameBank, store: FeatureStore, rows: np.ndarray) -> np.ndarray:
    """Return the descriptors [photos, width + names] of these rows."""
    look = Bank(bank).look
    mean_photo = np.frombuffer(bank.mean_photo, "<f2").astype(np.float32)
    pooled = store.read_tokens(POOLED, rows)[:, 0]
    return np.stack([describe(token, look(token).logits, mean_photo) for token in pooled])


def _announce(scope: Scope, groups: Sequence[Sequence[int]]) -> None:
    if groups:
        log.info("Subjects found: %d, in %d photos.", len(groups), sum(map(len, groups)))
    if scope.reach == "similar":
        log.info("Photos that are unlike these will get ordinary captions. --set scope=all gives them your style too.")
    elif scope.reach == "unnamed":
        log.info("The set is varied, so all photos will get its style, but for things that only the names cover.")


def fit_scope(
    captions: Sequence[Sequence[Tokens]], descriptors: np.ndarray, start: ModelConfig, first_cue_id: int, for_all: bool
) -> tuple[Scope, list[str]]:
    """Return the scope of the photos with these captions, and each one's cue. The run begins from the model `start`."""
    known = set(start.vocabulary)
    found = find_subjects([phrases_of(own, known) for own in captions], descriptors)
    rest = sorted(set(range(len(captions))).difference(*found))
    rest_clusters = _clusters(descriptors[rest], _MAX_PROTOTYPES_OF_THE_REST)
    groups = [*found, rest] if rest else found
    texts = [[caption for photo in photos for caption in captions[photo]] for photos in groups]

    subjects: list[Subject] = []
    cues = [""] * len(captions)
    for photos, own_texts, own_tokens in zip(groups, texts, _own_tokens(texts, known), strict=True):
        clusters = rest_clusters if photos is rest else _subject_clusters(descriptors[photos])
        subject = Subject(
            cue=subject_cue(first_cue_id + len(subjects)),
            prototypes=np.array([cluster.prototype for cluster in clusters], "<f2").tobytes(),
            own_tokens=own_tokens,
            closing=_closing(own_texts),
        )
        subjects.append(subject)
        for photo in photos:
            cues[photo] = subject.cue

    scope = Scope(
        subjects=tuple(subjects),
        has_rest=bool(rest),
        reach="all" if for_all else _reach(rest_clusters, len(captions)),
        first_taught_token=start.scope.first_taught_token if start.scope else len(start.vocabulary),
    )
    _announce(scope, found)
    return scope, cues
