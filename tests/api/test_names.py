"""A model with a bank says names that its captions never did: on every runtime, and under every control."""

import csv
import io
import json
import operator
from dataclasses import replace
from unittest import mock

import numpy as np
import pyarrow.parquet
import pytest

import capkit
from capkit.config import POOLED, Name, read_config
from capkit.data.store import FeatureStore
from tests.api.test_kinds import load_fused
from tests.doubles.gpu_runtime import load_on_the_double
from tests.serve.support import running
from tests.support import COLOURS
from tests.training.helpers import assert_same_checkpoint

# The toy captions say "square". The bank sees one in red and green photos, and things of its own in the others.
NAMES = [
    Name("square", "squares", "thing"),
    Name("gem", "gems", "thing"),
    Name("ice cube", "ice cubes", "thing", broader=1),
    Name("the sun", "", "thing"),
]
LOOKS = {"square": ("red", "green"), "gem": (), "ice cube": ("blue",), "the sun": ("yellow",), "lawn": ("green",)}
SETTINGS = ["--set=names=true", "--set=xe.epochs=24", "--set=model.max_length=9", "--set=keep=last"]


@pytest.fixture(scope="module", autouse=True)
def text_tower(toy_store):
    """Stand in for the list and the text tower. A name's embedding tells its colours from the others."""
    store = FeatureStore(toy_store)
    pooled = store.read_tokens(POOLED, store.rows(store.names))[:, 0].astype(np.float64)
    pooled /= np.linalg.norm(pooled, axis=1, keepdims=True)

    def embed(checkpoint, prompts, device="cpu"):
        colours = [next(looks for name, looks in LOOKS.items() if name in prompt) for prompt in prompts]
        wanted = [[1 if name.split("-")[2][:-4] in looks else -1 for looks in colours] for name in store.names]
        vectors = np.linalg.lstsq(pooled - pooled.mean(0) / 2, np.array(wanted), rcond=0.01)[0].T
        return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)

    with (
        mock.patch("capkit.training.names.read_name_list", return_value=(NAMES, [name.text for name in NAMES])),
        mock.patch("capkit.training.names.embed_texts", embed),
        mock.patch("capkit.training.names._MIN_EXAMPLES", 3),
        mock.patch("capkit.training.names._PHRASE_SHARE", 0.5),
    ):
        yield embed


@pytest.fixture(scope="module")
def run(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("names") / "run"
    train(folder, *SETTINGS).succeeded()
    return folder


@pytest.fixture(scope="module")
def export(cli, run):
    cli("export", "--model", run, "--out", run.with_name("export"), "--precision=fp32").succeeded()
    return run.with_name("export")


@pytest.fixture(scope="module")
def model(run):
    return capkit.load(run, "torch", device="cpu", batch=3)


@pytest.fixture(scope="module")
def caption_command(cli, run):
    return lambda *arguments: cli("caption", *arguments, "--model", run, "--runtime=torch", "--device=cpu")


@pytest.fixture(scope="module")
def photos(toy_set):
    return {colour: next(toy_set.glob(f"test-*-{colour}.png")) for colour in COLOURS}


def assert_names_are_said(model, photos):
    red, blue, yellow = model.caption([photos["red"], photos["blue"], photos["yellow"]])
    assert "red" in red.words
    assert blue.text.count("ice cube") == 1
    assert yellow.text.count("the sun") == 1
    assert "<" not in red.text + blue.text + yellow.text
    assert (blue.keywords, yellow.keywords) == (("ice cube", "gem"), ("sun",))


def test_a_model_says_names_that_no_training_caption_has(model, run, tiny_siglip, photos):
    assert_names_are_said(model, photos)
    assert_names_are_said(load_fused(run, str(tiny_siglip)), photos)


@pytest.mark.slow
def test_its_export_says_them_too(export, photos):
    assert_names_are_said(capkit.load(export, "onnx", device="cpu", batch=3), photos)
    assert_names_are_said(load_on_the_double(export, max_batch=3), photos)


def test_stored_features_get_the_names_too(model, toy_store, photos):
    features = FeatureStore(toy_store)[photos["blue"].name]
    assert "ice cube" in model.caption(features).words


def test_a_banned_name_gives_way_to_the_broader_one(model, photos):
    caption = model.caption(photos["blue"], ban="cube")
    assert "gem" in caption.words
    assert caption.keywords == ("gem",)
    assert not {"gem", "gems", "ice cube"} & set(model.caption(photos["blue"], ban=["ice", "gem"]).words)


@pytest.mark.parametrize("words", range(1, 8))
def test_the_limits_count_each_word_of_a_name(model, photos, words):
    caption = model.caption(photos["blue"], min_words=words, max_words=words)
    assert len(caption.text.split()) == words
    assert ("gem" if words == 1 else "ice cube") in caption.text


def test_a_prefix_a_style_and_alternatives_keep_the_name(model, photos):
    caption = model.caption(photos["blue"], prefix="the box is", style="sentence")
    assert caption.text.startswith("The box is ")
    assert "ice cube" in caption.text
    assert model.caption(photos["blue"], prefix="an ice cube").text.count("ice cube") == 1
    with mock.patch("capkit.decoding.steering.really_differ", operator.ne):  # the toy model has little to say
        best = model.caption(photos["blue"], alternatives=2)
    assert [other.text.count("ice cube") for other in best.alternatives] == [1]


def test_a_caption_that_misses_the_subject_is_less_sure(model, photos):
    named = model.caption(photos["blue"])
    missed = model.caption(photos["blue"], ban=["ice", "gem"])
    assert missed.fit < named.fit / 2
    assert named.confidence == pytest.approx((replace(named, fit=None).confidence * named.fit**3) ** 0.25)


def test_a_user_adds_names_without_training(caption_command, photos, text_tower, tmp_path):
    file = tmp_path / "names.txt"
    file.write_text("\ufeff# My goods\r\nEvergreen 3000 = a lawn,\r\n\r\n", encoding="utf-8", newline="")
    arguments = [photos["green"], photos["blue"], "--names", file, "--format=jsonl"]
    embed = mock.Mock(side_effect=lambda tower, tokenizer, texts, device: text_tower(tower, texts))
    for _ in range(2):
        with mock.patch.multiple("capkit.extractors.text_tower", _load=lambda checkpoint: (None, None), _embed=embed):
            green, blue = map(json.loads, caption_command(*arguments).succeeded().splitlines())
        assert "Evergreen 3000" in green["caption"]
        assert green["keywords"][0] == "Evergreen 3000"
        assert "ice cube" in blue["caption"]
    assert embed.call_count == 1


@pytest.mark.parametrize(
    ("text", "phrase"), [("robin,Erithacus\n", "line 1"), ("# none\n", "no name"), ("= a lawn\n", "NAME = DESCRIPTION")]
)
def test_an_unclear_list_of_names_is_refused(caption_command, photos, tmp_path, text, phrase):
    (tmp_path / "names.txt").write_text(text)
    caption_command(photos["red"], "--names", tmp_path / "names.txt").refused(phrase)


def test_a_model_without_a_bank_refuses_names(sample_photos, oldest_export):
    with pytest.raises(capkit.CapkitError, match="no bank of names"):
        capkit.load(oldest_export, device="cpu").caption(sample_photos / "00-red.png", names=["lawn"])


def test_every_format_and_the_server_give_the_keywords(caption_command, model, photos, tmp_path):
    caption_command(photos["blue"], "--out", tmp_path / "all.parquet").succeeded()
    with running(model) as client:
        answer = client.post(photos["blue"].read_bytes()).json()
    for row in (
        json.loads(caption_command(photos["blue"], "--format=jsonl").succeeded()),
        pyarrow.parquet.read_table(tmp_path / "all.parquet").to_pylist()[0],
        answer,
    ):
        assert row["keywords"] == ["ice cube", "gem"]
    [row] = csv.DictReader(io.StringIO(caption_command(photos["blue"], "--format=csv").succeeded()))
    assert row["keywords"] == "ice cube; gem"


def test_attention_has_a_panel_for_the_name(caption_command, photos, tmp_path):
    caption_command(photos["blue"], "--attention", tmp_path / "look.svg").succeeded()
    assert "<!-- ice cube  " in (tmp_path / "look.svg").read_text()


def test_a_run_that_is_paused_learns_the_same(train, tmp_path):
    train(tmp_path / "whole", *SETTINGS, "--max-steps=6").succeeded()
    for steps in (3, 6):
        train(tmp_path / "paused", *SETTINGS, f"--max-steps={steps}").succeeded()
    assert_same_checkpoint(tmp_path / "whole", tmp_path / "paused")
    assert read_config(tmp_path / "paused").names == read_config(tmp_path / "whole").names
