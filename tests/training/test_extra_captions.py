"""Training on captions whose photos are absent."""

import json

import numpy as np
import pytest
import torch

from capkit.config import SourceSpec, read_config
from capkit.data.dataset import read_dataset
from capkit.data.store import STORE_FORMAT, FeatureStore, StoreHeader, create_store, write_rows
from capkit.features import Source
from capkit.training.batches import Batches, Examples
from capkit.training.borrowing import plan_borrowing
from capkit.training.captions import Captions
from capkit.training.job import read_extra_captions
from capkit.training.objectives import with_dropout
from capkit.utils.distributed import ProcessGroup
from tests.training.helpers import assert_same_checkpoint, settings

WORDS = ["red", "blue", "cat", "bus"]
PHOTOS = ["red cat", "blue cat", "red bus"] * 40  # no photo shows a blue bus
TEXT_ONLY = [["blue bus"], ["red cat"]] * 5
LOOKS = np.random.default_rng(0).normal(size=(len(WORDS), 6))  # what each word adds to a photo's tokens
DETAILS = np.array([[1.0], [-1.0]])  # what tells a photo's two tokens apart


def embed(texts):
    return np.array([[word in text.split() for word in WORDS] for text in texts], np.float32)


@pytest.fixture
def examples(tmp_path):
    """Photos whose tokens are the sum of their words' looks."""
    rows = np.arange(len(PHOTOS))
    header = StoreHeader(STORE_FORMAT, (SourceSpec("grid", 2, 6),), None, "fp32")
    create_store(tmp_path / "store.h5", header, [str(row) for row in rows])
    tokens = (embed(PHOTOS) @ LOOKS)[:, None] + DETAILS
    write_rows(tmp_path / "store.h5", rows, {"grid": Source(tokens, np.ones((len(rows), 2), bool))}, [1] * len(rows))
    store = FeatureStore(tmp_path / "store.h5")
    captions = [[text] for text in PHOTOS]
    borrowing = plan_borrowing(store, rows, captions, TEXT_ONLY, embed, "cpu")
    return Examples(store, rows, Captions.read([*captions, *TEXT_ONLY], 1), borrowing=borrowing)


def test_a_text_only_sample_gets_the_features_that_it_would_have_had(examples):
    tokens = examples.features(np.array([len(PHOTOS), 1]), np.array([0.5, 0.5]))["grid"].tokens
    np.testing.assert_allclose(tokens[0], embed(["blue bus"]) @ LOOKS + DETAILS, atol=0.15)
    np.testing.assert_array_equal(tokens[1], examples.store["1"]["grid"].tokens)


def test_the_neighbours_are_the_most_similar_photos(examples):
    borrowing = examples.borrowing
    assert {PHOTOS[photo] for photo in borrowing.neighbour_photos[borrowing.similar[1]]} == {"red cat"}


def test_an_epoch_has_every_photo_and_a_new_share_of_the_text_only_ones(examples):
    batches = Batches(examples, size=200, seed=(0,), max_length=5, extra_share=0.5)
    epochs = [set(batches._photos_of(step).tolist()) for step in range(4)]
    present = set(range(len(PHOTOS)))
    assert all(epoch > present and len(epoch - present) == 5 for epoch in epochs)
    assert len(set.union(*epochs) - present) > 5


def test_a_photos_neighbour_does_not_depend_on_the_number_of_processes(examples):
    def tokens(group):
        return Batches(examples, size=130, seed=(0,), max_length=5, group=group)(0).features["grid"].tokens

    second = ProcessGroup(rank=1, size=2)
    np.testing.assert_array_equal(tokens(second), tokens(ProcessGroup())[second.shard(list(range(130)))])


def write_lines(file, pairs):
    file.write_text("".join(json.dumps({"image_id": name, "caption": text}) + "\n" for name, text in pairs))
    return file


def test_captions_of_val_and_test_photos_are_left_out(toy_set, tmp_path):
    dataset = read_dataset(toy_set)
    held_out = dataset.split("test")[0].captions[0].upper() + "."
    file = write_lines(tmp_path / "more.jsonl", [(1, "a mauve ring"), (1, held_out), (2, held_out), (1, "a ring")])
    assert read_extra_captions(file, dataset) == [["a mauve ring", "a ring"]]


def test_a_run_learns_their_words_and_resumes_only_with_them(train, tmp_path, monkeypatch):
    def embed_texts(checkpoint, texts, device):
        return np.array([[len(text), text.count("e"), text.count(" ")] for text in texts], np.float32)

    monkeypatch.setattr("capkit.training.teaching.embed_texts", embed_texts)
    file = write_lines(tmp_path / "more.jsonl", [(number, "a mauve ring") for number in range(8)])
    options = ["--extra-captions", file, *settings("xe.feature_dropout=0.1")]
    train(tmp_path / "whole", *options, "--max-steps=3").succeeded()
    train(tmp_path / "run", *options, "--max-steps=1").succeeded()
    assert "The set has changed" in train(tmp_path / "run", *options[2:], "--max-steps=1").err
    train(tmp_path / "run", *options, "--max-steps=3").succeeded()
    assert_same_checkpoint(tmp_path / "run", tmp_path / "whole")
    assert "mauve" in read_config(tmp_path / "run").vocabulary
    train(tmp_path / "unused", *options, *settings("xe.extra_share=0", "scst.epochs=0")).refused("extra_share above 0")


def test_feature_dropout_zeroes_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    mask = torch.ones(10, 10, dtype=torch.bool)
    features = {"grid": Source(torch.ones(10, 10, 100).half(), mask), "ids": Source(mask.long(), mask)}
    noisy = with_dropout(features, 0.25)
    assert (noisy["grid"].tokens == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert noisy["grid"].tokens.mean() == pytest.approx(1, abs=0.03)
    assert noisy["ids"] is features["ids"]
