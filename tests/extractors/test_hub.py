"""When capkit may use the network. No test reaches it: every look-up and connection is recorded and refused."""

import json
import logging
import shutil
import socket

import huggingface_hub
import pytest
from msgspec.structs import replace

from capkit import registry
from capkit.errors import CapkitError
from capkit.extractors.build import load_extractor, new_extractor
from capkit.extractors.hub import checkpoint_file, load_pretrained
from tests.support import write_tiny_siglip


@pytest.fixture(autouse=True)
def no_address_is_tried(tmp_path, monkeypatch):
    tried = []

    def refuse(*arguments, **options):
        tried.append(arguments)
        raise OSError("the test has no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    yield
    assert tried == []
    assert not huggingface_hub.constants.HF_HUB_OFFLINE


@pytest.fixture
def spec(tiny_siglip, tmp_path, monkeypatch):
    """The extractor of a model that was trained with --weights, in a new process with no cache and no trust."""
    spec, _ = new_extractor("siglip", str(tiny_siglip))
    monkeypatch.setattr(registry, "_named_by_the_user", set())
    monkeypatch.setenv("CAPKIT_CACHE", str(tmp_path / "empty cache"))
    monkeypatch.setenv("CAPKIT_TRUST", str(tmp_path / "nothing trusted.txt"))
    return spec


def pointing_to(spec, checkpoint):
    return replace(spec, parts=(replace(spec.parts[0], checkpoint=str(checkpoint)),))


def put_in_hub_cache(checkpoint, hub_cache, repository):
    folder = hub_cache / f"models--{repository.replace('/', '--')}"
    snapshot = shutil.copytree(checkpoint, folder / "snapshots" / ("0" * 40))
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text("0" * 40)
    return snapshot


def test_local_weights_load_after_the_cache_is_deleted(spec):
    assert load_extractor(spec).sources == spec.sources


def test_other_local_weights_are_refused(spec, tmp_path):
    with pytest.raises(CapkitError, match="are not those whose features"):
        load_extractor(pointing_to(spec, write_tiny_siglip(tmp_path / "other", seed=1)))
    with pytest.raises(CapkitError, match="There is no folder at"):
        load_extractor(pointing_to(spec, tmp_path / "moved"))


def test_weights_in_the_hub_cache_need_neither_consent_nor_the_hub(spec, tiny_siglip, tmp_path):
    put_in_hub_cache(tiny_siglip, tmp_path / "hub", "some/repository")
    assert load_extractor(pointing_to(spec, "some/repository")).sources == spec.sources


@pytest.mark.parametrize("checkpoint", ["some/repository", r"\\host.invalid\share\siglip", "//host.invalid/share"])
def test_a_model_alone_cannot_send_capkit_to_another_machine(spec, checkpoint):
    with pytest.raises(CapkitError, match="has not been named"):
        load_extractor(pointing_to(spec, checkpoint))


def test_a_cached_config_is_no_consent_to_download_weights(spec, tiny_siglip, tmp_path):
    snapshot = put_in_hub_cache(tiny_siglip, tmp_path / "hub", "some/repository")
    (snapshot / "model.safetensors").unlink()
    with pytest.raises(CapkitError, match="has not been named"):
        load_extractor(pointing_to(spec, "some/repository"))


def test_a_checkpoints_config_cannot_send_capkit_to_the_hub(tmp_path):
    config = {"model_type": "detr", "backbone": "some/repository", "use_timm_backbone": False}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CapkitError, match="Cannot load"):
        new_extractor("detr", str(tmp_path))


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation", "_attn_implementation_internal"])
def test_a_checkpoints_config_cannot_choose_code(tiny_siglip, tmp_path, key):
    config_file = shutil.copytree(tiny_siglip, tmp_path / "weights") / "config.json"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | {key: "some/kernels"}))
    tower = load_pretrained(str(config_file.parent), {"siglip": "SiglipVisionModel"})
    assert tower.config._attn_implementation == "sdpa"


def test_a_named_repository_is_downloaded_after_saying_so(spec, tiny_siglip, tmp_path, monkeypatch, caplog):
    def download(repository, file, revision):
        assert f"Downloading {file} of {repository}" in caplog.text
        return put_in_hub_cache(tiny_siglip, tmp_path / "hub", repository) / file

    caplog.set_level("INFO", "capkit")
    monkeypatch.setattr(logging.getLogger("capkit"), "propagate", True)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert new_extractor("siglip", "some/repository")[0].identity == spec.identity


def test_a_default_checkpoint_does_not_follow_new_commits(tiny_siglip, tmp_path, monkeypatch):
    repository = registry.default_checkpoint("siglip2")
    put_in_hub_cache(tiny_siglip, tmp_path / "hub", repository)  # as another program may have, from a newer commit
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repository, file, revision: f"{revision}/{file}")
    assert checkpoint_file(repository, "config.json").parent.name.startswith("75de2d55ec2d")
