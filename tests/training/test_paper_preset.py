"""The preset that follows the LREGT paper's text, and the settings that turn capkit's additions off."""

import json

import numpy as np
import pytest
import torch
from pycocoevalcap.cider.cider import Cider

import capkit
from capkit.config import read_config
from capkit.training.batches import Examples
from capkit.training.captions import Captions
from capkit.training.recipe import make_recipe
from capkit.training.stages import learning_rate, plan_stages
from capkit.utils.distributed import ProcessGroup
from tests.conftest import SAMPLES
from tests.support import tiny_model

REFERENCES = [["a man with a dog", "a man and a dog", "two pals"], ["a red bus"], ["the sea", "a sea with a boat"]]


class RowNumbers:
    def read(self, rows):
        return {"rows": rows}


def stages_of(*settings):
    examples = Examples(RowNumbers(), np.array([70, 80, 90]), Captions.read(REFERENCES, 1))
    recipe = make_recipe("lregt-paper", assignments=settings)
    return examples.captions, *plan_stages(recipe, tiny_model(), examples, ProcessGroup())


def test_an_epoch_of_single_captions_has_each_once_with_its_own_photo():
    captions, xe, scst = stages_of("xe.batch=2")
    assert xe.batches.per_epoch == 3
    assert [learning_rate(xe.settings, 3, 512, step) for step in (0, xe.steps - 1)] == [1e-4, 1e-4]
    pairs = []
    for batch in map(xe.batches, range(3)):
        for ids, index in zip(batch.captions, batch.image_indices, strict=True):
            words = [captions.vocabulary.tokens[token] for token in ids if token > 3]
            pairs.append((batch.features["rows"][index], " ".join(words)))
    assert sorted(pairs) == sorted((70 + 10 * photo, text) for photo, texts in enumerate(REFERENCES) for text in texts)
    assert len(scst.batches(0).features["rows"]) == 3  # the reward needs all of a photo's captions


def test_the_reward_is_plain_cider():
    captions, _, scst = stages_of()
    candidates = ["a man with a", "a red bus", "the sea with a dog"]
    ids, _ = Captions.read([[text] for text in candidates], None, captions.vocabulary.tokens).padded(np.arange(3))
    references, image_indices = map(torch.from_numpy, captions.padded(np.arange(3)))
    rewards = scst.make_objective().reward(torch.from_numpy(ids)[:, None], references, image_indices)
    _, expected = Cider().compute_score(dict(enumerate(REFERENCES)), {n: [text] for n, text in enumerate(candidates)})
    assert rewards[:, 0].tolist() == pytest.approx(expected)


def test_a_run_has_none_of_capkits_additions(cli, tmp_path, sample_photos, monkeypatch):
    monkeypatch.setattr("capkit.training.init.with_kinds", None)
    command = ["train", sample_photos, "--features", SAMPLES / "features.h5", "--config", SAMPLES / "settings.toml"]
    command += ["--preset=lregt-paper", "--device=cpu", "--set=xe.epochs=1", "--max-steps=13", "--out", tmp_path]
    cli(*command).succeeded()
    config = read_config(tmp_path)
    assert (config.architecture.centred, config.banned_endings, config.kinds) == (False, (), None)
    assert json.loads((tmp_path / "run.json").read_text())["capkit_version"] == capkit.__version__
