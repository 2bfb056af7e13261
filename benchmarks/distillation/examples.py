"""The pictures that the small tower learns from, each with the features that `siglip2` gives it."""

import itertools
from pathlib import Path
from typing import NamedTuple

from benchmarks.kinds.examples import training_pictures
from capkit.config import KINDS
from capkit.data.dataset import read_dataset
from capkit.data.store import FeatureStore
from capkit.features import Features, take
from capkit.media.images import PhotoLike, load_pixels
from capkit.runtime.loading import open_runtime
from capkit.runtime.options import LoadOptions
from capkit.runtime.pipeline import Pipeline

_DRAWINGS_OF_EACH_KIND = 60


class Example(NamedTuple):
    picture: PhotoLike
    features: Features


def read_examples(dataset_path: Path, store_path: Path) -> list[Example]:
    """Return the data set's training photos, and drawn charts, logos and the like, which it lacks."""
    dataset = read_dataset(dataset_path)
    store = FeatureStore(store_path)
    examples = [Example(dataset.path(photo), store[photo.name]) for photo in dataset.split("train")]

    teacher = store.header.extractor
    assert teacher
    runtime = open_runtime(Pipeline(teacher), LoadOptions(runtime="onnx", device="cpu"))
    for kind in KINDS:
        for picture in itertools.islice(training_pictures(dataset, kind), _DRAWINGS_OF_EACH_KIND):
            runtime.extract(load_pixels(picture, teacher.preprocessing)[None])
            examples.append(Example(picture, take(runtime.read_features(teacher.sources), 0)))
    return examples
