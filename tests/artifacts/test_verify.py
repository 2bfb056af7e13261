"""The check against torch notices what it should, and allows for near ties."""

from unittest import mock

import numpy as np
import pytest

from capkit.artifacts.verify import check_runtime, record_captioner, record_with_torch
from capkit.config import SourceSpec
from capkit.errors import DisagreementError
from capkit.features import Source, flat_names, flatten, take
from capkit.runtime.backends.eager import TorchRuntime
from capkit.runtime.interface import CONTROL_BUFFERS
from capkit.runtime.loading import locate
from capkit.runtime.stages import StageModules
from capkit.text.vocabulary import END
from tests.decoding.test_search import with_bias
from tests.support import eager, tiny_model


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def reference(model):
    return record_captioner(eager(model, 3), model.config)


def test_other_weights_are_noticed(model, reference):
    nudged = tiny_model()
    nudged.layers[0].cross_attention.value.weight[2] *= 1.2
    with pytest.raises(DisagreementError, match="batch 1"):
        check_runtime(eager(nudged, 3), reference, None, model.config, [1])


def test_wrong_scores_from_right_logits_are_named(model, reference):
    runtime = eager(model, 3)
    read = runtime.read
    runtime.read = lambda *names: [array + (name == "scores") for name, array in zip(names, read(*names), strict=True)]
    with pytest.raises(DisagreementError, match="beam scores differ by 1"):
        check_runtime(runtime, reference, None, model.config, [1])


def test_mixed_up_rows_are_noticed(model, reference):
    runtime = eager(model, 3)
    read = runtime.read
    runtime.read = lambda *names: [np.roll(array, 1, axis=0) for array in read(*names)]
    with pytest.raises(DisagreementError, match="batch 8"):
        check_runtime(runtime, reference, None, model.config, [1, 8])


def test_a_state_that_is_not_carried_over_is_noticed(model, reference):
    runtime = eager(model, 3)

    def step(controls=None):
        runtime.run("step")
        runtime.tensors["ancestors"] = runtime.tensors["ancestors"].flip(1)

    runtime.step = step
    with pytest.raises(DisagreementError, match="strays"):
        check_runtime(runtime, reference, None, model.config, [2])


@pytest.mark.parametrize("ignored", CONTROL_BUFFERS)
def test_each_ignored_control_is_noticed(ignored):
    model = with_bias(tiny_model(), {END: 1})  # its captions are neither the shortest nor the longest
    runtime = eager(model, 3)
    reference = record_captioner(runtime, model.config)
    check_runtime(runtime, reference, None, model.config, [3])
    run = runtime.run
    runtime.run = lambda stage, inputs=None: run(
        stage, {name: array for name, array in (inputs or {}).items() if name != ignored}
    )
    with pytest.raises(DisagreementError, match="under controls"):
        check_runtime(runtime, reference, None, model.config, [3])


SOURCES = (SourceSpec("pooled", 1, 8), SourceSpec("grid", 4, 8, patches=8))


def merged_features(reordered_photos=(), scales=1.0):
    """Three photos of four tokens, which cover two patches each. Reordering stands for another way to merge."""
    tokens = np.random.default_rng(0).normal(size=(3, 5, 8)).astype(np.float32) * np.reshape(scales, (-1, 1, 1))
    pooled, grid = tokens[:, :1], tokens[:, 1:]
    patches = np.tile(np.eye(4, dtype=bool), (3, 1, 2))
    for photo in reordered_photos:
        grid[photo] = np.roll(grid[photo], 1, axis=0)
        patches[photo] = np.roll(patches[photo], 1, axis=0)
    return {
        "pooled": Source(pooled, np.ones((3, 1), bool)),
        "grid": Source(grid, np.ones((3, 4), bool), patches=patches),
    }


def check_features(found, precision, batch=3):
    """Check a runtime that gives `found` for the three photos, against a reference that holds `merged_features()`."""
    expected = zip(flat_names(SOURCES), flatten(merged_features(), SOURCES), strict=True)
    reference = {"pixels": np.arange(3)} | {f"extracted/{name}": array for name, array in expected}
    runtime = mock.Mock(precision=precision)
    runtime.read_features = lambda sources: take(found, runtime.extract.call_args.args[0])
    return check_runtime(runtime, reference, mock.Mock(sources=SOURCES), None, [batch]).feature_error


@pytest.mark.parametrize("batch", [1, 2, 8])
def test_a_near_tie_may_move_some_photos_but_a_fault_that_moves_all_is_refused(batch):
    assert check_features(merged_features([0, 1], [1.3, 1.3, 1]), "fp16", batch) == pytest.approx(0.3)
    with pytest.raises(DisagreementError, match="every picture"):
        check_features(merged_features([0, 1, 2], 1.25), "fp16", batch)


@pytest.mark.parametrize(
    ("features", "precision", "phrase"),
    [
        (merged_features([0, 1]), "fp32", "merges other patches"),
        (merged_features([0], [1.5, 1, 1]), "fp16", r"past 0\.4"),
        (merged_features([], [1, 1, 1.1]), "fp16", r"past 0\.02"),
    ],
)
def test_features_that_no_near_tie_explains_are_refused(features, precision, phrase):
    with pytest.raises(DisagreementError, match=phrase):
        check_features(features, precision)


def test_a_patch_that_no_token_covers_is_noticed():
    found = merged_features()
    found["grid"].patches[0, :, 0] = False
    with pytest.raises(DisagreementError, match="differ by inf"):
        check_features(found, "fp16")


@pytest.mark.slow
def test_the_real_tower_with_another_activation_fails_in_fp16():
    pipeline = locate("bundled")[1].only(["extractor"])
    modules = StageModules(pipeline, "fp32")
    reference = record_with_torch(pipeline, modules)
    runtime = TorchRuntime(modules, "cpu", "fp16", 1)  # judged as fp16, though it computes in float32
    with (
        mock.patch("torch.nn.functional.gelu", lambda rows, approximate: rows * (1.702 * rows).sigmoid()),
        pytest.raises(DisagreementError, match="every picture"),
    ):
        check_runtime(runtime, reference, pipeline.extractor, None, [1])
