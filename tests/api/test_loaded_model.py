import dataclasses
import io
import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

import capkit
from capkit.api import LoadedModel, Region
from capkit.config import SourceSpec
from capkit.data.store import FeatureStore
from capkit.features import Source, take

BLUE = "a blue square on grey"


@pytest.fixture(scope="module")
def model(sample_export):
    return capkit.load(sample_export, device="cpu").warm_up()


@pytest.fixture(scope="module")
def blue(sample_photos):
    return sample_photos / "02-blue.png"


@pytest.fixture
def features(model, blue):
    return take(model.features(blue), 0)


def test_every_form_of_a_photo_gives_one_caption(model, blue, sample_store):
    stored = FeatureStore(sample_store)[blue.name]
    content = blue.read_bytes()
    with Image.open(blue) as image, blue.open("rb") as file:
        forms = [blue, str(blue), content, bytearray(content), file, io.BytesIO(content), image]
        forms += [np.asarray(image), stored]
        captions = [model.caption(form) for form in forms]
    assert [caption.text for caption in captions] == [BLUE] * len(forms)
    assert [caption.log_prob for caption in captions] == pytest.approx([captions[0].log_prob] * len(forms), abs=1e-2)


def test_a_collection_gives_a_list_even_if_it_holds_one_or_none(model, blue):
    pixels = np.asarray(Image.open(blue))
    for several in ([blue], (blue,), iter([blue]), pixels[None]):
        assert [caption.text for caption in model.caption(several)] == [BLUE]
    assert model.caption([]) == []


def test_a_lone_caption_on_the_cpu_starts_no_thread(model, blue):
    with mock.patch.object(threading.Thread, "start", side_effect=AssertionError("a thread was started")):
        assert model.caption(blue).text == BLUE


def test_threads_get_their_own_captions(model, sample_photos):
    photos = sorted([*sample_photos.glob("*-red.png"), *sample_photos.glob("*-blue.png")])
    with ThreadPoolExecutor(4) as pool:
        captions = list(pool.map(model.caption, photos))
    assert [caption.text for caption in captions] == [f"a {photo.stem[3:]} square on grey" for photo in photos]


def test_confidence_is_the_geometric_mean_with_the_end_token():
    caption = capkit.Caption("a cat", math.log(0.5 * 0.25 * 1.0), ("a", "cat"), (math.log(0.5), math.log(0.25)))
    assert caption.confidence == pytest.approx(0.5)


def test_the_text_shows_brackets_and_not_the_scorers_codes(model, blue):
    codes = {"square": "-lrb-", "grey": "-rrb-"}
    config = replace(model.config, vocabulary=tuple(codes.get(word, word) for word in model.config.vocabulary))
    caption = LoadedModel(config, model.pipeline, model.runtime).caption(blue)
    assert caption.text == "a blue (on)"
    assert len(caption.words) == len(caption.word_log_probs) == 5


def with_grid(features, **changes):
    return features | {"grid": features["grid"]._replace(**changes)}


def with_first_token(features, value):
    tokens = features["grid"].tokens.astype(np.float64)
    tokens[0] = value
    return with_grid(features, tokens=tokens)


BAD_ROWS = {
    "NaN": (lambda good: with_first_token(good, np.nan), "not finite"),
    "infinity": (lambda good: with_first_token(good, np.inf), "not finite"),
    "beyond float32": (lambda good: with_first_token(good, 1e300), "not finite"),
    "overflows in the model": (lambda good: with_first_token(good, 3e38), "model gave numbers that are not finite"),
    "too narrow": (lambda good: with_grid(good, tokens=good["grid"].tokens[:, :5]), "of width"),
    "short mask": (lambda good: with_grid(good, mask=good["grid"].mask[:2]), "with a mask of [2]"),
    "batched": (lambda good: good | {"grid": good["grid"].map(lambda part: part[None])}, "It was given [1, "),
    "ragged": (lambda good: with_grid(good, tokens=[[1.0], [1.0, 2.0]]), "other than such arrays"),
    "not a source": (lambda good: good | {"grid": None}, "other than such arrays"),
    "missing source": (lambda good: {"pooled": good["pooled"]}, "given none"),
}


@pytest.mark.parametrize("fault", BAD_ROWS)
def test_a_bad_row_of_features_costs_only_itself(model, features, fault):
    spoil, phrase = BAD_ROWS[fault]
    before, error, after = model.stream([features, spoil(features), features])
    assert isinstance(error, capkit.PhotoError)
    assert phrase in str(error)
    assert before.text == after.text == BLUE
    with pytest.raises(capkit.PhotoError):
        model.caption(spoil(features))


def test_what_lies_under_the_mask_does_not_matter(model, features):
    mask = features["grid"].mask.copy()
    mask[0] = False
    expected = model.caption(with_grid(features, mask=mask))
    found = model.caption(with_grid(with_first_token(features, np.nan), mask=mask))
    assert (found.text, found.log_prob) == (expected.text, pytest.approx(expected.log_prob, abs=1e-5))


def test_prepared_rows_of_any_kind_and_number_each_get_their_own_outcome(model, features, sample_photos):
    error = capkit.PhotoError("a bad upload")
    red = model.prepare(sample_photos / "00-red.png")
    rows = [red, error, model.prepare(features)] * (model.max_batch + 1)
    outcomes = model.caption_prepared(rows)
    found = [outcome if outcome is error else outcome.text for outcome in outcomes]
    assert found == ["a red square on grey", error, BLUE] * (model.max_batch + 1)
    assert model.caption_prepared([]) == []
    with pytest.raises(capkit.PhotoError):
        model.prepare(b"not a photo")


def test_lists_serve_as_arrays_of_features(model, features):
    as_json = json.dumps({name: [source.tokens.tolist(), source.mask.tolist()] for name, source in features.items()})
    assert model.caption({name: Source(*parts) for name, parts in json.loads(as_json).items()}).text == BLUE


def test_a_model_for_stored_features_refuses_photos(sample_export, features, blue):
    model = capkit.load(sample_export, device="cpu", features_only=True).warm_up()
    assert model.caption(features).text == BLUE
    with pytest.raises(capkit.CapkitError, match="leave out features_only"):
        model.caption(blue)


def test_what_a_model_cannot_do_is_refused(model, blue):
    with pytest.raises(capkit.CapkitError, match=f"batches of 1 to {model.max_batch}"):
        model.warm_up([model.max_batch + 1])
    with pytest.raises(capkit.CapkitError, match="no detector"):
        model.regions(blue)


def test_regions_are_the_real_detections_in_the_photos_pixels(model):
    detector = SourceSpec("regions", 3, 2, boxes=True, classes=("cat", "dog"))
    pipeline = dataclasses.replace(model.pipeline, extractor=replace(model.pipeline.extractor, sources=(detector,)))
    detected = Source(
        tokens=np.zeros((1, 3, 2)),
        mask=np.array([[True, True, False]]),
        boxes=np.array([[[0, 0, 0.5, 1], [0.25, 0.5, 1, 0.75], [0, 0, 1, 1]]]),
        labels=np.array([[1, 0, 0]]),
    )
    runtime = mock.Mock(device="cpu", read_features=lambda sources: {"regions": detected})
    regions = LoadedModel(model.config, pipeline, runtime).regions(Image.new("RGB", (200, 40)))
    assert regions == [Region("dog", (0, 0, 100, 40)), Region("cat", (50, 20, 200, 30))]
