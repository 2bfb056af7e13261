"""The decoding controls through `capkit.load`: on each runtime, and on an export that predates them."""

import runpy
from unittest import mock

import pytest

import capkit
from capkit import CapkitError, DecodingOptions
from capkit.artifacts.manifest import Export
from capkit.data.store import FeatureStore
from capkit.decoding.steering import really_differ
from tests.api.test_example import SCRIPT
from tests.artifacts.doubles import builder_in_this_process, needs_no_gpu, tensorrt_double, trials_in_this_process
from tests.decoding.test_controls import assert_same_captions

MIXED = [
    DecodingOptions(ban="RED"),
    None,
    DecodingOptions(prefix="sks, the box", style="sentence"),
    DecodingOptions(min_words=6),
    DecodingOptions(max_words=4),
    DecodingOptions(alternatives=2),
    DecodingOptions(prefix="a sks"),
]


@pytest.fixture(scope="module")
def model(sample_model):
    return capkit.load(sample_model, "torch", device="cpu", features_only=True)


@pytest.fixture(scope="module")
def rows(sample_store, sample_photos):
    """The features of squares that the model calls red, green, blue, yellow, and so on."""
    store = FeatureStore(sample_store)
    return [store[photo.name] for photo in sorted(sample_photos.glob("*.png"))[: len(MIXED)]]


def caption_mixed(model, rows):
    return model.caption_prepared([model.prepare(row, options) for row, options in zip(rows, MIXED, strict=True)])


def test_each_row_of_a_batch_keeps_to_its_own_options(model, rows):
    banned, plain, prefixed, long, short, varied, triggered = caption_mixed(model, rows)
    assert "red" not in banned.words
    assert plain.text == "a green square on grey"
    assert prefixed.text == "sks, the box is blue."
    assert len(long.words) == 6
    assert short.text == "the box is red"
    assert varied.text == plain.text
    assert [really_differ(varied.words, other.words) for other in varied.alternatives] == [True]
    assert triggered.text.startswith("a sks ")


def test_keywords_are_options(model, rows):
    options = DecodingOptions(max_words=4, alternatives=2)
    expected = model.caption(rows[0], options=options)
    assert model.caption(rows[0], max_words=4, alternatives=2) == expected
    assert model.caption(rows[0], options=options, style="sentence").text == "The Box is red."
    with pytest.raises(CapkitError, match="whole number"):
        model.caption(rows[0], alternatives=True)


def test_a_stream_refuses_before_it_reads_an_input(model):
    with pytest.raises(CapkitError, match="up to 6 words"):
        model.stream(iter(()), min_words=7)


def test_an_unknown_banned_word_is_named_once(model, rows):
    with mock.patch("capkit.decoding.rules.log") as log:
        for _ in range(2):
            model.caption(rows[0], ban=["rde", "grey"])
    assert [call.args[1] for call in log.warning.call_args_list] == ["rde"]


def test_an_ensemble_of_one_model_twice_is_steered_like_that_model(model, sample_model, rows):
    ensemble = capkit.load([sample_model, sample_model], device="cpu", features_only=True)
    assert_same_captions(caption_mixed(ensemble, rows), caption_mixed(model, rows))


def test_options_are_refused_before_a_runtime_is_opened(sample_model, oldest_export):
    with mock.patch("capkit.api.open_runtime") as open_runtime:
        with pytest.raises(CapkitError, match="up to 6 words"):
            capkit.load(sample_model, check_options=DecodingOptions(min_words=7))
        with pytest.raises(CapkitError, match="Export it again"):
            capkit.load(oldest_export, check_options=DecodingOptions(ban="red"))
    open_runtime.assert_not_called()


def test_an_old_export_takes_a_style_and_refuses_the_rest(oldest_export):
    photo = oldest_export.parent / "photos" / "00-red.png"
    old = capkit.load(oldest_export, device="cpu")
    assert old.caption(photo, style="sentence").text == "A red square on grey."
    for controls in ({"ban": "red"}, {"prefix": "a"}, {"min_words": 2}, {"max_words": 4}, {"alternatives": 2}):
        with pytest.raises(CapkitError, match="Export it again"):
            old.caption(photo, **controls)


@pytest.fixture(scope="module")
def on_torch(sample_model, sample_export, rows):
    beam = Export.read(sample_export).manifest.beam
    return caption_mixed(capkit.load(sample_model, "torch", device="cpu", beam=beam, features_only=True), rows)


def test_an_export_is_steered_like_torch_and_then_is_neutral_again(sample_export, rows, on_torch):
    model = capkit.load(sample_export, device="cpu", precision="fp32")
    assert_same_captions(caption_mixed(model, rows), on_torch)
    assert model.caption(rows[0]).text == "a red square on grey"


@pytest.mark.slow
@needs_no_gpu
def test_engines_are_steered_like_torch(sample_export, rows, on_torch):
    with tensorrt_double(), builder_in_this_process(), trials_in_this_process():
        assert_same_captions(caption_mixed(capkit.load(sample_export, "trt", precision="fp32"), rows), on_torch)


def test_a_program_that_knows_nothing_of_controls_still_runs(sample_export, sample_photos):
    assert runpy.run_path(str(SCRIPT))["caption"](sample_export, sample_photos / "00-red.png") == "a red square on grey"
