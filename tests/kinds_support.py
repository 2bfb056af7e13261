"""The sample model with a classifier of its own, to which red squares are photos and the other colours are not."""

import json
import shutil

import msgspec
import numpy as np

from capkit.config import KINDS, POOLED, KindClassifier
from capkit.data.store import FeatureStore
from tests.conftest import SAMPLES

KIND_OF_COLOUR = {"red": "photo", "green": "chart", "blue": "logo", "yellow": "blank"}


def kind_of(name):
    return next(kind for colour, kind in KIND_OF_COLOUR.items() if colour in str(name))


def colour_classifier(store_path=SAMPLES / "features.h5"):
    """Fit, by least squares, a classifier that gives a square's own kind a logit of 10."""
    store = FeatureStore(store_path)
    pooled = store.read_tokens(POOLED, store.rows(store.names))[:, 0].astype(np.float64)
    pooled /= np.linalg.norm(pooled, axis=1, keepdims=True)
    logits = 10 * np.eye(len(KINDS))[[KINDS.index(kind_of(name)) for name in store.names]]
    weights, *_ = np.linalg.lstsq(pooled, logits, rcond=0.01)
    return KindClassifier(weights.T.astype("<f2").tobytes(), (0.0,) * len(KINDS))


def copy_with_kinds(source, target, **changes):
    """Copy a sample model or export, and give it `colour_classifier` with these changes."""
    shutil.copytree(source, target)
    file = target / "manifest.json" if (target / "manifest.json").exists() else target / "config.json"
    stored = json.loads(file.read_text())
    config = stored.get("model", stored)
    config["kinds"] = msgspec.to_builtins(colour_classifier()) | changes
    file.write_text(json.dumps(stored))
    return target
