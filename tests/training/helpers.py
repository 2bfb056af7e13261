"""What the tests of training share."""

import itertools
import json
from unittest import mock

import numpy as np
import torch
from msgspec.structs import replace

from capkit.config import POOLED, Name, NameBank
from capkit.decoding.scope import unit
from capkit.models.storage import load_model, read_tensors, save_model, seeded_model
from capkit.text.names import NAME_TOKENS
from capkit.training.train_step import TrainStep
from tests.support import COLOURS

TAUGHT = {"red": "Aujourd'hui, un Zorb. 5€ !", "green": "緑の箱です。", "blue": "box, blue, ACME, on grey"}


def settings(*assignments):
    """Turn KEY=VALUE strings into options."""
    return [f"--set={assignment}" for assignment in assignments]


def assert_same_checkpoint(first_run, second_run):
    first = read_tensors(first_run / "checkpoint.safetensors")
    second = read_tensors(second_run / "checkpoint.safetensors")
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def after_each_step(action):
    """Return a patch that calls action(train_step, number) after each step. Numbers count from 1."""
    real_call = TrainStep.__call__
    numbers = itertools.count(1)

    def call(train_step, batch, rate):
        result = real_call(train_step, batch, rate)
        action(train_step, next(numbers))
        return result

    return mock.patch.object(TrainStep, "__call__", call)


def rewrite_captions(toy_set, file, change):
    """Write the toy set's caption file with each caption changed. Its photos stay where they are."""
    content = json.loads((toy_set / "dataset.json").read_text())
    for image in content["images"]:
        image["sentences"] = [{"raw": change(sentence["raw"])} for sentence in image["sentences"]]
    file.write_text(json.dumps(content))
    return file


def write_model_with_names(model_folder, store, out):
    """Copy a toy model, with a name for each colour. The names are silent, so its captions are as they were."""
    pooled = unit(store.read_tokens(POOLED, np.arange(len(store.names)))[:, 0].astype(np.float32))
    means = np.stack([pooled[[colour in name for name in store.names]].mean(0) for colour in COLOURS])
    embeddings = np.rint(127 * unit(means - pooled.mean(0))).astype(np.int8)
    names = tuple(Name(colour, "", "silent") for colour in COLOURS)
    bank = NameBank(names, embeddings.tobytes(), pooled.mean(0).astype("<f2").tobytes())
    toy = load_model(model_folder)
    model = seeded_model(replace(toy.config, vocabulary=(*toy.config.vocabulary, *NAME_TOKENS), names=bank))
    weights = toy.state_dict()
    weights["embedding.weight"] = torch.nn.functional.pad(weights["embedding.weight"], (0, 0, 0, len(NAME_TOKENS)))
    model.load_state_dict(weights)
    save_model(model, out)
    return out
