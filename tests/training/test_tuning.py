import numpy as np
import pytest

import capkit
from capkit.data.store import FeatureStore
from capkit.extractors.build import new_extractor, stable_names
from capkit.models.storage import read_tensors
from tests.support import TINY_SETTINGS
from tests.training.helpers import assert_same_checkpoint


@pytest.fixture(scope="module")
def tune(cli, toy_set, tiny_siglip):
    def run(out, *more):
        options = "--weights", tiny_siglip, "--device=cpu", "--set=xe.extractor_rate=1e-3", "--set=xe.epochs=12"
        return cli("train", toy_set, "--out", out, *TINY_SETTINGS, *options, *more).succeeded()

    return run


@pytest.fixture(scope="module")
def tuned(tune, tmp_path_factory):
    run = tmp_path_factory.mktemp("tuned")
    tune(run)
    return run


def test_the_extractor_moves_at_its_own_rate_and_resumes(tune, tiny_siglip, tmp_path):
    run = tmp_path / "run"
    tune(run, "--max-steps=1")
    _, pretrained = new_extractor("siglip2", str(tiny_siglip))
    before = stable_names(pretrained.parameters())
    after = read_tensors(run / "model.safetensors")
    largest = max((after[f"extractor.{name}"] - weight).abs().max().item() for name, weight in before.items())
    assert largest == pytest.approx(1e-3 / 24, rel=0.3)  # Adam's first step, in a warm-up of 24
    tune(run, "--max-steps=3")
    tune(tmp_path / "whole", "--max-steps=3")
    assert_same_checkpoint(run, tmp_path / "whole")


def test_captioning_uses_the_tuned_weights_and_refuses_the_old_features(tuned, toy_set, toy_store):
    model = capkit.load(tuned, "torch", device="cpu")
    photo = toy_set / "test-00-red.png"
    stored = FeatureStore(toy_store)[photo.name]
    assert np.abs(model.features(photo)["grid"].tokens[0] - stored["grid"].tokens).max() > 0.02
    assert model.caption(photo).text == "a red square on grey"
    with pytest.raises(capkit.CapkitError, match="another siglip2_fast extractor"):
        model.caption(stored)


@pytest.mark.slow
def test_the_tuned_weights_are_exported_and_carried_into_later_runs(cli, tuned, toy_set, tmp_path):
    cli("export", "--model", tuned, "--out", tmp_path / "export").succeeded()
    settings = "--set=xe.epochs=0", "--set=scst.epochs=1", "--set=keep=last", "--set=precision=fp32"
    cli("train", toy_set, "--from", tuned, "--out", tmp_path / "next", *settings).succeeded()
    models = (
        capkit.load(tuned, "torch"),
        capkit.load(tmp_path / "export", precision="fp32"),
        capkit.load(tmp_path / "next", "torch"),
    )
    expected, *others = (model.features(toy_set / "test-00-red.png")["grid"].tokens for model in models)
    np.testing.assert_allclose(others, [expected] * 2, atol=1e-3)
