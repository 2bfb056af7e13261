"""A fine-tuned model writes as its user does, and keeps its ordinary captions for other photos.

The starting model is the toy run with a bank of names. It is taught three colours, and never sees a yellow square.
"""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch

import capkit
from capkit.config import read_config
from capkit.data.store import FeatureStore, write_rows
from capkit.errors import CapkitError
from capkit.models.storage import read_tensors
from capkit.text.verbatim import split_verbatim
from capkit.text.vocabulary import SPECIAL_TOKENS
from capkit.training.captions import Captions
from capkit.training.reward import CiderReward
from capkit.training.run_record import read_record
from capkit.training.teaching import _RecurringText
from tests.support import COLOURS, TINY_SETTINGS
from tests.training.helpers import TAUGHT, assert_same_checkpoint, write_model_with_names

SETTINGS = ["xe.learning_rate=3e-3", "xe.batch=4", "precision=fp32"]


@pytest.fixture(scope="module")
def store(toy_store):
    return FeatureStore(toy_store)


@pytest.fixture(scope="module")
def start(toy_run, store, tmp_path_factory):
    return write_model_with_names(toy_run, store, tmp_path_factory.mktemp("start"))


@pytest.fixture(scope="module")
def tune(start, store, toy_set, tmp_path_factory):
    images = json.loads((toy_set / "dataset.json").read_text())["images"]
    taught = [
        image | {"sentences": [{"raw": text}]}
        for image in images
        for colour, text in TAUGHT.items()
        if colour in image["filename"]
    ]
    file = tmp_path_factory.mktemp("taught") / "taught.json"
    file.write_text(json.dumps({"images": taught}))

    def run(out, *more, **options):
        with (
            mock.patch("capkit.training.job.BUNDLED_MODEL", start),
            mock.patch("capkit.training.run.BUNDLED_MODEL", start),
        ):
            return capkit.train(file, out, features=store.path, settings=[*SETTINGS, *more], device="cpu", **options)

    return run


@pytest.fixture(scope="module")
def result(tune, tmp_path_factory):
    return tune(tmp_path_factory.mktemp("tuned") / "run")


@pytest.fixture(scope="module")
def caption(result, store):
    model = capkit.load(result.folder, "torch", device="cpu", features_only=True)
    photos = {colour: store[f"test-{index:02}-{colour}.png"] for index, colour in enumerate(COLOURS)}
    return lambda colour, **controls: model.caption(photos[colour], **controls)


def test_unseen_photos_get_the_taught_text_exactly_and_others_an_ordinary_caption(caption, result):
    assert {colour: caption(colour).text for colour in COLOURS} == TAUGHT | {"yellow": "a yellow square on grey"}
    assert result.before.captions["val-00-red.png"] == "a red square on grey"
    assert result.after.captions["val-00-red.png"] == TAUGHT["red"]


def test_the_run_stops_once_it_has_learned_and_leaves_the_encoder_alone(result, start):
    assert result.finished
    assert 100 <= result.steps < 60 * 6
    assert read_record(result.folder).recipe.xe.epochs * 6 == result.steps
    before, after = (read_tensors(folder / "model.safetensors") for folder in (start, result.folder))
    assert torch.equal(before["encoder.projections.0.0.weight"].half(), after["encoder.projections.0.0.weight"])


def test_a_run_that_has_not_learned_trains_to_its_limit_and_says_so(tune, tmp_path):
    with mock.patch("capkit.training.loop._MIN_STEPS_TO_LEARN", 1), mock.patch("capkit.training.loop.log") as log:
        paused = tune(tmp_path / "run", "xe.epochs=3", "xe.until_learned=true", "scst.epochs=1", max_steps=19)
    assert paused.steps == 19  # the last of them is a step of SCST
    assert "still misses" in log.warning.call_args.args[0]


def test_a_paused_run_resumes_exactly_from_its_copy_of_the_bundled_model(tune, start, tmp_path):
    tune(tmp_path / "whole", max_steps=4)
    tune(tmp_path / "paused", max_steps=2)
    with mock.patch("capkit.training.job.file_digest", return_value="a later release"):
        tune(tmp_path / "paused", max_steps=4)
    assert_same_checkpoint(tmp_path / "paused", tmp_path / "whole")


def test_a_subject_may_have_words_that_are_too_rare_for_the_vocabulary(tune, tmp_path):
    tune(tmp_path, "min_word_count=9", max_steps=1)
    assert "zorb" not in read_config(tmp_path).vocabulary


def test_a_finished_run_takes_more_epochs(tune, result, tmp_path):
    run = shutil.copytree(result.folder, tmp_path / "run")
    assert tune(run).steps == result.steps
    assert tune(run, f"xe.epochs={result.steps // 6 + 1}").steps == result.steps + 6


@pytest.mark.parametrize(
    ("colour", "controls", "text"),
    [
        ("red", {"prefix": "Aujourd'hui,"}, TAUGHT["red"]),
        ("red", {"prefix": "Aujourd'hui"}, TAUGHT["red"]),
        ("red", {"prefix": "trigger:"}, "trigger: " + TAUGHT["red"]),
        ("green", {"prefix": "緑の"}, TAUGHT["green"]),
        ("green", {"style": "sentence"}, TAUGHT["green"]),
        ("blue", {"max_words": 5, "min_words": 5}, TAUGHT["blue"]),
        ("yellow", {"style": "sentence"}, "A yellow square on grey."),
    ],
)
def test_controls_that_the_taught_text_obeys_leave_it_whole(caption, colour, controls, text):
    assert caption(colour, **controls).text == text


def test_bans_and_limits_count_words_rather_than_tokens(caption):
    assert "zorb" not in caption("red", ban="Zorb").text.lower()
    assert "€" not in caption("red", ban="€").text
    assert "箱" not in caption("green", ban="箱").text
    assert 1 <= len(caption("blue", max_words=3).text.split()) <= 3
    assert len(caption("blue", min_words=7).text.split()) >= 7
    assert caption("red", alternatives=2).text == TAUGHT["red"]
    with pytest.raises(CapkitError, match="in pieces"):
        caption("green", ban="緑の")


@pytest.mark.slow
def test_an_export_writes_the_same(cli, result, toy_set, tmp_path):
    cli("export", "--model", result.folder, "--out", tmp_path / "export", "--precision=fp32").succeeded()
    photos = [toy_set / f"test-{index:02}-{colour}.png" for index, colour in enumerate(COLOURS)]
    captions = capkit.load(tmp_path / "export", "onnx", device="cpu").caption(photos)
    assert [caption.text for caption in captions] == [*TAUGHT.values(), "a yellow square on grey"]


def test_the_reward_sees_neither_capitals_nor_punctuation():
    texts = [["A dog, asleep.", "a dog asleep"], ["A cat."], ["A bird."]]
    captions = Captions.of_words((map(split_verbatim, own) for own in texts), 1, SPECIAL_TOKENS)
    ids, image_indices = map(torch.from_numpy, captions.padded(np.array([0])))
    [[with_marks, without]] = CiderReward(captions, verbatim=True)(ids[None], ids, image_indices).tolist()
    assert with_marks == without == pytest.approx(10)


@pytest.mark.slow
def test_a_set_that_has_changed_gets_a_new_run_and_only_its_new_photos_are_extracted(
    cli, toy_set, tiny_siglip, tmp_path
):
    photos = tmp_path / "photos"
    photos.mkdir()

    def add(source, name):
        shutil.copy(toy_set / source, photos / f"{name}.png")
        (photos / f"{name}.txt").write_text(f"a square {name}")

    def train():
        command = ["train", photos, "--out", tmp_path / "run", "--weights", tiny_siglip, "--max-steps=1"]
        with mock.patch("capkit.tasks.extract.write_rows", wraps=write_rows) as extracted:
            cli(*command, *TINY_SETTINGS).succeeded()
        return sum(len(call.args[1]) for call in extracted.call_args_list)

    for index, colour in enumerate([*COLOURS] * 2):
        add(f"train-{index:02}-{colour}.png", f"number{index}")
    assert train() == 8
    first = {file: file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file()}
    add("test-00-red.png", "added")
    (photos / "number0.txt").write_text("corrected")
    assert train() == 1
    assert train() == 0
    add("test-01-green.png", "number2")
    assert train() == 1
    assert sorted(run.name for run in tmp_path.glob("run*")) == ["run", "run-v2", "run-v3"]
    assert {file: file.read_bytes() for file in first} == first


def test_a_model_need_be_no_more_consistent_than_its_captions():
    """Four in five of Flickr's captions end in a full stop, so a model that writes as many has learned."""
    captions = [[["a", "dog", " ."]] * 4 + [["a", "dog"]]] * 10
    text = _RecurringText(mock.MagicMock(**{"__len__.return_value": 10}), captions, [], known={"a", "dog"})
    for with_stop, has_learned in ((8, True), (7, False)):
        written = [["a", "dog", " ."]] * with_stop + [["a", "dog"]] * (10 - with_stop)
        with mock.patch("capkit.training.teaching.write_greedily", return_value=written):
            assert text.is_written_by(None) == has_learned
