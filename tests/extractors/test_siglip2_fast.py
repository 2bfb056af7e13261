"""The distilled tower, and the script that makes its adapters."""

from fractions import Fraction

import numpy as np
import pytest
import safetensors.numpy
import torch

from benchmarks.distillation import train
from capkit.config import BUNDLED_MODEL, VisionSettings, read_config
from capkit.extractors import siglip2_fast
from capkit.extractors.build import new_extractor
from capkit.extractors.siglip2 import MergingSiglip
from capkit.extractors.siglip2_checkpoint import read_tower
from tests.extractors.support import pixels_of
from tests.tiny_networks import write_siglip_tower

POSITIONS = "embeddings.position_embedding.weight"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tower")
    write_siglip_tower(folder, side=14, layers=12)
    return str(folder)


def test_a_smaller_picture_keeps_the_positions_along_the_edges(checkpoint):
    full = read_tower(checkpoint).weights[POSITIONS].reshape(14, 14, -1)
    small = siglip2_fast.shrunk(read_tower(checkpoint)).weights[POSITIONS].reshape(11, 11, -1)
    assert np.array_equal(small[:5, :5], full[:5, :5])
    assert np.array_equal(small[-6:, :5], full[-6:, :5])
    assert np.array_equal(small[-6:, -6:], full[-6:, -6:])


def test_the_folded_adapters_compute_what_was_trained(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.distillation.low_rank._WHITENED_DIRECTIONS", 4)
    student = MergingSiglip(checkpoint, VisionSettings(), lambda place: siglip2_fast.shrunk(read_tower(place)))
    student.requires_grad_(False)
    pixels = pixels_of(student.size)
    images = pixels.permute(0, 3, 1, 2).float()
    untrained = student(images)["pooled"].tokens
    student.embeddings = train.LearnedEmbeddings(student.embeddings)
    adapters = train.add_adapters(student, lambda: student(images)["pooled"].tokens.square().sum().backward())
    for parameter in student.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    train.save_adapters(adapters, student.embeddings, tmp_path / "adapters.safetensors")

    published = read_tower(checkpoint).fingerprint
    monkeypatch.setattr(siglip2_fast, "_PUBLISHED_FINGERPRINT", published)
    monkeypatch.setattr(siglip2_fast, "ADAPTERS_FILE", tmp_path / "adapters.safetensors")
    spec, extractor = new_extractor("siglip2_fast", checkpoint)
    folded = extractor(pixels)["pooled"].tokens
    trained = student(images)["pooled"].tokens
    assert (folded - trained).norm() < 0.05 * (untrained - trained).norm()
    assert [(source.tokens, source.patches) for source in spec.sources] == [(1, 0), (49, 121)]
    assert spec.teacher.parts[0].fingerprint == published != spec.parts[0].fingerprint


def test_the_shipped_adapters_fold_exactly():
    adapters = safetensors.numpy.load_file(siglip2_fast.ADAPTERS_FILE)
    for name in (name.removesuffix(".up") for name in adapters if name.endswith(".up")):
        up, down = adapters[f"{name}.up"], adapters[f"{name}.down"]
        assert (up.dtype, down.dtype) == (np.float16, np.float16)
        # Every product is a multiple of 2 ** -48, so float64's 53 bits hold any sum below 2 ** 5.
        assert np.abs(up).astype(float).max(axis=0) @ np.abs(down).astype(float).max(axis=1) < 2**5

    weights = {name: np.zeros((len(up), down.shape[1]), np.float32)}
    siglip2_fast.add_adapters(weights, adapters)
    exact = sum(Fraction(float(left)) * Fraction(float(right)) for left, right in zip(up[3], down[:, 5], strict=True))
    assert weights[name][3, 5] == np.float32(float(exact))


def test_another_checkpoint_runs_as_in_siglip2(checkpoint):
    fast_spec, fast = new_extractor("siglip2_fast", checkpoint)
    full_spec, full = new_extractor("siglip2", checkpoint)
    assert fast_spec.teacher == full_spec == full_spec.teacher
    assert torch.equal(fast(pixels_of(56))["grid"].tokens, full(pixels_of(56))["grid"].tokens)


@pytest.mark.slow
def test_the_bundled_model_has_the_shipped_tower_and_knows_its_teacher():
    bundled = read_config(BUNDLED_MODEL).extractor
    assert bundled == new_extractor("siglip2_fast")[0]
    assert bundled.teacher == new_extractor("siglip2")[0]
