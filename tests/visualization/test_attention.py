"""Attention pictures show the weights that the model really uses, in the right places."""

import re
from unittest import mock

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image
from torch.nn.functional import scaled_dot_product_attention

import capkit
from capkit.api import LoadedModel
from capkit.config import BUNDLED_MODEL, SourceSpec, read_config
from capkit.decoding.caption import Caption
from capkit.features import random_features, take
from capkit.models.storage import save_model
from capkit.runtime.pipeline import Pipeline
from capkit.visualization.attention import measure_attention
from capkit.visualization.drawing import draw_attention, heat_map
from tests.support import eager, tiny_model

WORDS = ("w4", "w9", "w5")
CAPTION = Caption("w4 w9 w5", -3, WORDS, (-1, -1, -1), token_ids=(4, 9, 5))
POOLED = SourceSpec("pooled", 1, 12)


@pytest.fixture
def model_of(sample_model, tmp_path):
    """Load a random model that reads these sources from an extractor."""

    def make(*sources):
        model = tiny_model(sources=sources)
        save_model(model, tmp_path)
        config = replace(model.config, extractor=replace(read_config(sample_model).extractor, sources=sources))
        return LoadedModel(config, Pipeline(None, tmp_path), eager(model, beam=1))

    return make


def weights_used(calls):
    """Stand in for attention, and note its weights: attending to an identity matrix of values returns them."""

    def attend(query, keys, values, bias, **options):
        identity = torch.eye(keys.shape[2]).expand(*keys.shape[:2], -1, -1)
        calls.append(scaled_dot_product_attention(query, keys, identity, bias, **options)[0].mean(0).numpy())
        return scaled_dot_product_attention(query, keys, values, bias, **options)

    return attend


def test_the_weights_are_those_of_the_models_own_attention(model_of):
    sources = (POOLED, SourceSpec("grid", 9, 10, varying=True))
    features = random_features(sources, 1)
    features["grid"].mask[0, 7:] = False
    self_attention = []
    cross_attention = []
    with (
        mock.patch("capkit.models.layers.scaled_dot_product_attention", weights_used(self_attention)),
        mock.patch("capkit.models.decoder.scaled_dot_product_attention", weights_used(cross_attention)),
    ):
        attention = measure_attention(model_of(*sources), features, CAPTION)
    last_encoder_layer = self_attention[1]
    np.testing.assert_allclose(attention.by_word, cross_attention[-1][:, 1:8], atol=1e-6)
    np.testing.assert_allclose(attention.received, last_encoder_layer[:8, 1:8].mean(0), atol=1e-6)
    assert np.ptp(attention.by_word) > 0.005  # so uniform weights would not pass
    np.testing.assert_allclose(attention.places[5].box * 3, [2, 1, 3, 2])


def test_int8_graphs_give_the_weights_that_torch_computes():
    on_onnx = capkit.load(BUNDLED_MODEL, "onnx", device="cpu", precision="int8", features_only=True)
    on_torch = capkit.load(BUNDLED_MODEL, "torch", device="cpu", features_only=True)
    features = random_features(on_onnx.config.sources, 1)
    [_, grid] = on_onnx.config.extractor.sources
    features["grid"] = features["grid"]._replace(patches=np.eye(grid.tokens, grid.patches, dtype=bool)[None])
    caption = on_onnx.caption(take(features, 0), as_photo=True)
    with mock.patch("capkit.models.storage.load_model", side_effect=AssertionError("it needs no torch")):
        found = measure_attention(on_onnx, features, caption)
    expected = measure_attention(on_torch, features, caption)
    for ours, theirs in ((found.by_word, expected.by_word), (found.received, expected.received)):
        assert np.linalg.norm(ours - theirs) < 0.2 * np.linalg.norm(theirs - theirs.mean(0))


def test_a_merged_token_heats_and_outlines_just_its_patches(model_of, tmp_path):
    sources = (POOLED, SourceSpec("grid", 2, 10, patches=4))
    features = random_features(sources, 1)
    covered = np.array([[[True, True, True, False], [False, False, False, True]]])
    features["grid"] = features["grid"]._replace(patches=covered)
    attention = measure_attention(model_of(*sources), features, CAPTION)
    np.testing.assert_allclose([place.box for place in attention.places], [[0, 0, 1, 1], [0.5, 0.5, 1, 1]])
    heat = heat_map(attention.places, np.array([0.6, 0.4]))
    np.testing.assert_allclose(heat[::14, ::14], [[0.5, 0.5], [0.5, 1]])  # 0.2 a patch, against 0.4

    caption = mock.Mock(Caption, text="w4", words=WORDS[:1], word_log_probs=(-1,))
    attention.by_word[0] = [0.6, 0.4]
    draw_attention(tmp_path / "look.svg", Image.new("RGB", (40, 30)), caption, attention, with_objects=False)
    drawn = (tmp_path / "look.svg").read_text()
    assert (drawn.count("stroke: #ff2020"), drawn.count("stroke: #2060ff")) == (8, 4)  # the edges of each


def test_regions_are_drawn_with_their_labels(model_of, tmp_path):
    regions = SourceSpec("regions", 2, 10, boxes=True, classes=("dog", "$ball$"))
    features = random_features([regions], 1)
    boxes = np.array([[[0, 0, 0.5, 0.5], [0.5, 0.25, 1, 1]]], np.float32)
    features["regions"] = features["regions"]._replace(boxes=boxes, labels=np.array([[1, 0]]))
    attention = measure_attention(model_of(regions), features, CAPTION)
    assert [(place.label, place.box.tolist()) for place in attention.places] == [
        ("$ball$", [0, 0, 0.5, 0.5]),
        ("dog", [0.5, 0.25, 1, 1]),
    ]
    caption = mock.Mock(Caption, text="w4", words=WORDS[:1], word_log_probs=(-1,))
    draw_attention(tmp_path / "look.svg", Image.new("RGB", (40, 30)), caption, attention, with_objects=True)
    assert "$ball$" in (tmp_path / "look.svg").read_text()


def test_the_command_draws_a_panel_for_each_word(cli, sample_model, sample_weights, sample_photos, tmp_path):
    options = ("--model", sample_model, "--weights", sample_weights, "--runtime=torch")
    outcome = cli("caption", sample_photos / "00-red.png", *options, "--attention", tmp_path / "look.svg")
    assert outcome.succeeded() == "a red square on grey\n"
    titles = re.findall(r"<!-- (\w+)  0\.\d\d -->", (tmp_path / "look.svg").read_text())
    assert titles == ["a", "red", "square", "on", "grey"]
