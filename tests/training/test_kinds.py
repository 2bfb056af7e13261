"""A run's classifier of kinds: which models get one, and which kinds they are taught."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image

from benchmarks.kinds import drawings
from benchmarks.kinds.charts import draw_chart
from capkit.config import BUNDLED_MODEL, POOLED, Tuning, read_config
from capkit.data.store import FeatureStore
from capkit.decoding.kinds import choose_kind, kind_probabilities
from capkit.extractors.build import new_extractor
from capkit.media.images import load_pixels
from capkit.training.kinds import FittedClassifier, classifier_for, with_kinds
from capkit.training.validation import PhotoSet
from capkit.utils.files import write_json
from tests.conftest import SAMPLES
from tests.kinds_support import colour_classifier, kind_of
from tests.support import CAT


def training_set(**counts):
    """Return a set with so many of the sample squares of each kind."""
    store = FeatureStore(SAMPLES / "features.h5")
    example_of = {kind_of(name): name for name in store.names}
    names = [example_of[kind] for kind, count in counts.items() for _ in range(count)]
    return PhotoSet(store, names, store.rows(names))


@pytest.fixture
def config(sample_model):
    return replace(read_config(sample_model), kinds=colour_classifier())


@pytest.mark.parametrize(
    ("counts", "taught"),
    [
        ({"photo": 100}, ()),
        ({"chart": 20}, ("chart",)),
        ({"photo": 97, "chart": 2, "logo": 1}, ("chart",)),
        ({"photo": 1991, "blank": 9}, ()),
        ({"photo": 50_000, "logo": 200, "chart": 199}, ("logo",)),
    ],
)
def test_a_kind_is_taught_by_enough_pictures_of_it(config, counts, taught):
    assert with_kinds(config, training_set(**counts)).kinds == replace(config.kinds, taught=taught)


def test_fine_tuning_keeps_what_was_taught_before(config):
    first = with_kinds(config, training_set(logo=5))
    assert with_kinds(first, training_set(photo=9, chart=5)).kinds.taught == ("chart", "logo")


def test_a_tuned_or_another_extractor_gets_no_classifier(config):
    tuned = replace(config, extractor=replace(config.extractor, tuning=Tuning("model.safetensors")))
    assert with_kinds(tuned, training_set(photo=2)).kinds is None
    assert with_kinds(replace(config, kinds=None), training_set(photo=2)).kinds is None


def test_a_run_stores_the_classifier_of_its_extractor_and_keeps_it_when_resumed(train, toy_store, tmp_path):
    [part] = FeatureStore(toy_store).header.extractor.teacher.parts
    classifier = colour_classifier(toy_store)
    write_json(tmp_path / "fitted.json", FittedClassifier(part.name, part.fingerprint, classifier))
    with mock.patch("capkit.training.kinds.CLASSIFIER_FILE", tmp_path / "fitted.json"):
        outcome = train(tmp_path / "run", "--max-steps=5")
    assert "not photos: chart (8), logo (8), blank (8)" in outcome.err
    train(tmp_path / "run", "--max-steps=6").succeeded()
    assert read_config(tmp_path / "run").kinds == replace(classifier, taught=("chart", "logo", "blank"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["siglip2_fast", "siglip2"])
def test_the_shipped_classifier_fits_the_real_tower(name):
    spec, extractor = new_extractor(name)
    rng = random.Random("not a seed of the training pictures")
    cat = Image.open(CAT)
    pictures = {
        "photo": cat,
        "chart": draw_chart(rng),
        "diagram": drawings.draw_diagram(rng),
        "text": drawings.draw_page(rng),
        "screenshot": drawings.draw_screenshot(rng, cat),
        "logo": drawings.draw_logo(rng),
        "blank": Image.new("RGB", (300, 200), "white"),
    }
    pixels = np.stack([load_pixels(picture, spec.preprocessing) for picture in pictures.values()])
    pooled = extractor(torch.from_numpy(pixels))[POOLED].tokens.numpy()
    assert list(map(choose_kind, kind_probabilities(classifier_for(spec), pooled))) == list(pictures)


def test_the_bundled_model_has_the_shipped_classifier_and_names_every_kind():
    config = read_config(BUNDLED_MODEL)
    assert config.kinds == classifier_for(config.extractor)
