"""Give a new model the classifier that tells photos from charts and the like, and note the kinds that it is taught."""

import logging
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from capkit.config import POOLED, ExtractorSpec, Kind, KindClassifier, ModelConfig, Settings
from capkit.data.store import FeatureStore
from capkit.decoding.kinds import NAMES, choose_kind, kind_probabilities
from capkit.training.validation import PhotoSet

log = logging.getLogger(__name__)

CLASSIFIER_FILE = Path(__file__).with_name("kind_classifier.json")  # written by benchmarks.kinds.fit

# A kind is taught by 1 in 200 of a set's pictures. One stray logo does not teach it, and 200 logos always do.
_TEACHING_SHARE = 0.005
_MIN_TO_TEACH = 2
_ALWAYS_ENOUGH_TO_TEACH = 200
_BATCH = 4096


class FittedClassifier(Settings, frozen=True):
    """The whole of CLASSIFIER_FILE: a classifier, and the extractor whose features it reads."""

    extractor: str
    fingerprint: str
    classifier: KindClassifier


def classifier_for(extractor: ExtractorSpec) -> KindClassifier | None:
    """Return capkit's classifier if it was fitted to this very extractor, or to the one that it imitates."""
    fitted = msgspec.json.decode(CLASSIFIER_FILE.read_bytes(), type=FittedClassifier)
    parts = [(part.name, part.fingerprint) for part in extractor.teacher.parts]
    return fitted.classifier if parts == [(fitted.extractor, fitted.fingerprint)] else None


def _count_kinds(classifier: KindClassifier, store: FeatureStore, rows: np.ndarray) -> Counter[Kind]:
    counts = Counter[Kind]()
    for start in range(0, len(rows), _BATCH):
        pooled = store.read_tokens(POOLED, rows[start : start + _BATCH])
        counts.update(map(choose_kind, kind_probabilities(classifier, pooled)))
    return counts


def with_kinds(config: ModelConfig, train_set: PhotoSet) -> ModelConfig:
    """Return the config of a model that is about to be trained on these pictures, with its `kinds`.

    A model that is fine-tuned keeps its classifier, and what it was taught before. Tuning the extractor changes the
    features that the classifier reads, so such a model has none.
    """
    if config.extractor is None or config.extractor.tuning:
        return replace(config, kinds=None)
    classifier = config.kinds or classifier_for(config.extractor)
    if classifier is None:
        return config

    assert isinstance(train_set.store, FeatureStore)  # only a run that tunes its extractor reads pixels
    counts = _count_kinds(classifier, train_set.store, train_set.rows)
    enough = np.clip(_TEACHING_SHARE * len(train_set), _MIN_TO_TEACH, _ALWAYS_ENOUGH_TO_TEACH)
    learned = [kind for kind in NAMES if counts[kind] >= enough]
    if learned:
        found = ", ".join(f"{kind} ({counts[kind]})" for kind in learned)
        log.info("Some training pictures are not photos: %s. The model will describe such pictures as taught.", found)
    taught = tuple(kind for kind in NAMES if kind in learned or kind in classifier.taught)
    return replace(config, kinds=replace(classifier, taught=taught))
