import json
from unittest import mock

import numpy as np
import pytest
import torch

from capkit.config import read_config
from capkit.data.features import random_features
from capkit.data.vocabulary import END, PAD
from capkit.models.storage import read_notes, read_tensors
from capkit.training.batches import drop_tokens
from capkit.training.cross_entropy import cross_entropy_loss
from tests.support import SOURCES, TINY_SETTINGS, as_tensors, tiny_model


@pytest.fixture
def train(cli, toy_set, toy_store):
    def run(out, *more):
        return cli("train", toy_set, "--features", toy_store, "--out", out, "--device=cpu", *TINY_SETTINGS, *more)

    return run


def epochs_of(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


def test_training_learns_and_keeps_its_best_model(toy_run):
    epochs = epochs_of(toy_run)
    assert epochs[-1]["loss"] < epochs[0]["loss"] / 2
    assert float(read_notes(toy_run / "model.safetensors")["val_cider"]) == max(each["val_cider"] for each in epochs)


def test_a_worse_epoch_never_replaces_a_better_model(train, tmp_path):
    with mock.patch("capkit.training.loop.cider", side_effect=[50.0, 10.0]):
        train(tmp_path, "--max-steps=4").succeeded()
        kept = (tmp_path / "model.safetensors").read_bytes()
        train(tmp_path, "--max-steps=8").succeeded()
    assert (tmp_path / "model.safetensors").read_bytes() == kept


def test_a_resumed_run_equals_an_undisturbed_one(train, tmp_path):
    for out, stops in (("whole", [20]), ("resumed", [10, 12, 20])):
        for stop in stops:
            train(tmp_path / out, f"--max-steps={stop}").succeeded()
    whole, resumed = (read_tensors(tmp_path / out / "checkpoint.safetensors") for out in ("whole", "resumed"))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)


def test_other_settings_or_files_are_never_overwritten(train, toy_run, tmp_path):
    train(toy_run, "--set=xe.epochs=3").refused("xe.epochs was 16, and is now 3")
    (tmp_path / "config.json").write_text("mine")
    train(tmp_path).refused("not a run")
    assert (tmp_path / "config.json").read_text() == "mine"


@pytest.mark.parametrize(
    ("setting", "phrase"),
    [
        ("model.depth=3", "unknown field `depth`"),
        ("xe.batch=0", "xe.batch"),
        ("model.heads=5", "heads 5"),
        ("x", "KEY"),
    ],
)
def test_a_wrong_setting_is_refused_before_any_work(train, tmp_path, setting, phrase):
    train(tmp_path / "run", "--set", setting).refused(phrase)
    assert not (tmp_path / "run").exists()


def test_the_vocabulary_comes_from_the_train_split_alone(cli, toy_set, toy_store, tmp_path):
    content = json.loads((toy_set / "dataset.json").read_text())
    for image in content["images"]:
        image["sentences"].append({"raw": f"only in {image['split']}"})
    (file := tmp_path / "dataset.json").write_text(json.dumps(content))
    cli("train", file, "--features", toy_store, "--out", tmp_path / "run", "--max-steps=1", *TINY_SETTINGS).succeeded()
    assert {"train", "val", "test"} & set(read_config(tmp_path / "run").vocabulary) == {"train"}


def test_each_photo_is_encoded_once_and_the_end_token_gets_a_gradient():
    model, encoded, states = tiny_model().requires_grad_(), [], []
    model.encoder.register_forward_hook(lambda module, inputs, output: encoded.append(output[0].shape[1]))
    model.layers[-1].register_forward_hook(lambda module, inputs, output: states.append(output))
    captions = torch.tensor([[5, 6, END, PAD], [5, 7, 8, END], [9, END, PAD, PAD]])
    loss = cross_entropy_loss(model, as_tensors(random_features(SOURCES, 2)), captions, torch.tensor([0, 0, 1]), 0.1)
    [gradient] = torch.autograd.grad(loss, states)
    assert encoded == [2]
    assert torch.equal(gradient.abs().sum(-1) > 0, captions != PAD)


def test_dropping_tokens_keeps_real_ones_first():
    features = random_features(SOURCES, 8, padded=True)
    kept = drop_tokens(features, {"regions": 3}, np.random.default_rng(0))
    assert kept["pooled"] is features["pooled"]
    assert kept["regions"].tokens.shape == (8, 3, 10)
    np.testing.assert_array_equal(kept["regions"].mask.sum(1), features["regions"].mask.sum(1).clip(max=3))
