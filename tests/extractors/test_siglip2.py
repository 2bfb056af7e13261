import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import capkit
from capkit.artifacts.manifest import Export
from capkit.data.store import FeatureStore
from capkit.extractors.build import new_extractor
from tests.extractors.support import pixels_of
from tests.support import CAT, TINY_SETTINGS
from tests.tiny_networks import write_siglip_tower


def as_images(pixels):
    return pixels.permute(0, 3, 1, 2) / 127.5 - 1


def test_with_nothing_to_merge_it_is_transformers_tower(tmp_path):
    tower = write_siglip_tower(tmp_path, side=7)
    features = new_extractor("siglip2", str(tmp_path))[1](pixels_of(28))
    expected = tower(pixel_values=as_images(pixels_of(28)))
    torch.testing.assert_close(features["grid"].tokens, expected.last_hidden_state, atol=1e-4, rtol=0)
    torch.testing.assert_close(features["pooled"].tokens[:, 0], expected.pooler_output, atol=1e-4, rtol=0)


def test_merging_equal_patches_changes_nothing(tmp_path):
    """That holds only if sizes weight the merges, the attention and the pooling, and each patch is followed."""
    tower = write_siglip_tower(tmp_path, side=14)
    noise = torch.Generator().manual_seed(0)
    kinds = torch.cat([torch.arange(49), torch.randint(20, (147,), generator=noise)])
    kinds = kinds[torch.randperm(196, generator=noise)]
    positions = next(parameter for name, parameter in tower.named_parameters() if "position" in name)
    positions.copy_(torch.randn(49, 32, generator=noise)[kinds])
    tower.save_pretrained(tmp_path)
    grey = torch.full((1, 56, 56, 3), 100, dtype=torch.uint8)

    spec, extractor = new_extractor("siglip2", str(tmp_path))
    features = extractor(grey)
    expected = tower(pixel_values=as_images(grey))
    grid = features["grid"]
    assert [(source.tokens, source.patches) for source in spec.sources] == [(1, 0), (49, 196)]
    assert [len(set(kinds[covered].tolist())) for covered in grid.patches[0]] == [1] * 49
    by_patch = grid.patches.mT.float() @ grid.tokens
    torch.testing.assert_close(by_patch, expected.last_hidden_state, atol=1e-4, rtol=0)
    torch.testing.assert_close(features["pooled"].tokens[:, 0], expected.pooler_output, atol=1e-4, rtol=0)


def test_its_fingerprint_is_that_of_the_unfused_weights(tiny_siglip):
    merging, _ = new_extractor("siglip2", str(tiny_siglip))
    plain, _ = new_extractor("siglip", str(tiny_siglip))
    assert merging.parts[0].fingerprint == plain.parts[0].fingerprint
    assert merging.identity != plain.identity


@pytest.mark.parametrize("stored_as", ["shards", "pickle", "bfloat16"])
def test_a_checkpoint_may_be_stored_in_any_of_the_usual_ways(tmp_path, stored_as):
    tower = write_siglip_tower(tmp_path / "plain", side=7, layers=1).bfloat16()
    if stored_as == "shards":
        tower.float().save_pretrained(tmp_path / "other", max_shard_size="20KB")
    else:
        tower.save_pretrained(tmp_path / "other")
    if stored_as == "pickle":
        (tmp_path / "other/model.safetensors").unlink()
        torch.save(tower.state_dict(), tmp_path / "other/pytorch_model.bin")
    tower.float().save_pretrained(tmp_path / "plain")
    plain, other = (new_extractor("siglip2", str(tmp_path / name))[0] for name in ("plain", "other"))
    assert other.identity == plain.identity


def test_every_weight_can_be_tuned(tmp_path):
    write_siglip_tower(tmp_path, side=10)
    extractor = new_extractor("siglip2", str(tmp_path))[1].requires_grad_(True)
    features = extractor(pixels_of(40))
    (features["grid"].tokens.sin().sum() + features["pooled"].tokens.sin().sum()).backward()
    for name, parameter in extractor.named_parameters():
        assert 0 < parameter.grad.abs().max() < torch.inf, name


def test_a_store_keeps_each_tokens_patches_and_trains_a_model(cli, toy_set, tiny_siglip, tmp_path):
    store = tmp_path / "features.h5"
    options = "--extractor=siglip2", "--weights", tiny_siglip, "--runtime=torch", "--device=cpu"
    cli("extract", toy_set, "--out", store, *options).succeeded()
    patches = FeatureStore(store)["test-02-blue.png"]["grid"].patches
    assert patches.shape == (49, 196)
    assert (patches.sum(axis=0) == 1).all()
    options = "--features", store, "--max-steps=2", "--device=cpu"
    cli("train", toy_set, "--out", tmp_path / "run", *TINY_SETTINGS, *options).succeeded()


@pytest.fixture(scope="module")
def tuned_run(cli, toy_set, tmp_path_factory):
    folder = tmp_path_factory.mktemp("siglip2")
    write_siglip_tower(folder / "weights", side=14, layers=2)
    options = "--extractor=siglip2", "--weights", folder / "weights", "--set=xe.extractor_rate=1e-3", "--device=cpu"
    cli("train", toy_set, "--out", folder / "run", *TINY_SETTINGS, "--set=xe.epochs=16", *options).succeeded()
    return folder / "run"


@pytest.mark.slow
def test_it_is_tuned_exported_and_drawn(cli, tuned_run, toy_set, tmp_path):
    cli("export", "--model", tuned_run, "--out", tmp_path / "export", "--precision=int8").succeeded()
    photo = toy_set / "test-02-blue.png"
    assert "blue" in capkit.load(tmp_path / "export", device="cpu").caption(photo).words

    graph = Export.read(tmp_path / "export").graph("int8", "extractor")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 6
    session = onnxruntime.InferenceSession(graph.path, options, ["CPUExecutionProvider"])
    cat = pixels_of(56).numpy()
    alone = session.run(None, {"pixels": cat})
    in_a_batch = session.run(None, {"pixels": np.concatenate([255 - cat, cat // 2, cat])})
    for own, shared in zip(alone, in_a_batch, strict=True):
        np.testing.assert_array_equal(own[0], shared[2])

    cli("caption", CAT, "--model", tuned_run, "--runtime=torch", "--attention", tmp_path / "cat.png").succeeded()
    with Image.open(tmp_path / "cat.png") as picture:
        assert picture.format == "PNG"
