"""Files from strangers, damaged caches and broken installs."""

import hashlib
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import h5py
import onnx
import pytest
import torch

from capkit.artifacts.engines import _require_own_weights
from capkit.data.store import FeatureStore
from capkit.errors import CapkitError
from tests.support import CAT, ROOT


@pytest.fixture
def model(sample_model, sample_weights, tmp_path, edit_json):
    folder = shutil.copytree(sample_model, tmp_path / "model")
    edit_json(folder / "config.json", lambda config: extractor_of(config).update(checkpoint=str(sample_weights)))
    return folder


def extractor_of(config):
    return config["extractor"]["parts"][0]


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda config: config.update(format_version=99, new_key=1), "format version 99"),
        (lambda config: config["architecture"].update(width=10**9), "width"),
        (lambda config: config["architecture"].update(width=65_536, decoder_layers=200), "does not fit"),
        (lambda config: config["sources"][0].update(tokens=60_000), "not its extractor's"),
        (lambda config: extractor_of(config).update(checkpoint=str(ROOT)), "has no config.json"),
        (lambda config: extractor_of(config).update(checkpoint="some/repository"), "has not been named"),
    ],
)
def test_a_model_that_asks_too_much_is_refused(cli, model, edit_json, change, phrase):
    edit_json(model / "config.json", change)
    cli("caption", CAT, "--model", model, "--runtime=torch").refused(phrase)


def test_weights_that_are_cut_off_a_pickle_or_elsewhere_are_refused(cli, model, sample_model, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    weights = model / "model.safetensors"
    command = "caption", CAT, "--model", model, "--runtime=torch"
    weights.write_bytes(weights.read_bytes()[:-9])
    cli(*command).refused("cut off")
    torch.save(Payload(), weights)
    cli(*command).refused("damaged")
    assert not (tmp_path / "ran").exists()
    weights.unlink()
    weights.symlink_to(sample_model / "model.safetensors")
    cli(*command).refused("link to outside")


def step_of(manifest):
    return manifest["graphs"]["fp32"]["stages"]["step"]


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda manifest: manifest.update(format_version=99), "format version 99"),
        (lambda manifest: step_of(manifest)["files"][0].update(path="../other/step.onnx"), "path"),
        (lambda manifest: step_of(manifest)["inputs"][0].update(shape=[10**6, 10**6]), "absurd shape"),
        (lambda manifest: step_of(manifest)["outputs"][0].update(shape=[999]), "does not fit"),
        (lambda manifest: manifest["model"]["vocabulary"].append("more"), "does not fit"),
    ],
)
def test_a_manifest_that_asks_too_much_is_refused(cli, export, edit_json, change, phrase):
    edit_json(export / "manifest.json", change)
    cli("caption", CAT, "--model", export, "--precision=fp32").refused(phrase)


def test_a_graph_cannot_read_weights_from_outside_its_folder(cli, export, edit_json):
    path = export / "fp32/step.onnx"
    outside = shutil.copy(export / "fp32/step.weights", export.parent / "outside")
    graph = onnx.load(path, load_external_data=False)
    for tensor in graph.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = f"../../{outside.name}"
    content = graph.SerializeToString()
    path.write_bytes(content)
    signed = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    edit_json(export / "manifest.json", lambda manifest: step_of(manifest)["files"][0].update(signed))
    cli("caption", CAT, "--model", export, "--device=cpu", "--precision=fp32").refused("cannot load")
    with pytest.raises(CapkitError, match="not among its files"):
        _require_own_weights(path, [export / "fp32/step.weights"])


def test_a_store_that_is_cut_off_newer_or_linked_elsewhere_is_refused(sample_store, tmp_path):
    store = sample_store
    copy = tmp_path / "store.h5"
    copy.write_bytes(store.read_bytes()[:-1000])
    with pytest.raises(CapkitError, match="damaged"):
        FeatureStore(copy)
    with h5py.File(shutil.copy(store, copy), "r+") as file:
        del file["sources/grid"]
        file["sources/grid"] = h5py.ExternalLink(str(store), "sources/grid")
    with pytest.raises(CapkitError, match="is a link"):
        FeatureStore(copy)
    with h5py.File(copy, "r+") as file:
        file.attrs["capkit"] = '{"format_version": 7}'
    with pytest.raises(CapkitError, match="format version 7"):
        FeatureStore(copy)


@pytest.mark.slow
def test_cached_weights_need_no_network(cli):
    cli("caption", CAT, "--runtime=torch").succeeded()
    with (
        mock.patch("socket.getaddrinfo", side_effect=OSError) as lookup,
        mock.patch("socket.socket.connect") as connect,
    ):
        cli("caption", CAT, "--runtime=torch").succeeded()
    assert lookup.call_count == connect.call_count == 0


def test_info_spots_broken_installs(cli):
    def problem():
        return json.loads(cli("info", "--json").succeeded())["parts"]["onnx on the CPU"]["problem"]

    with mock.patch("capkit.tasks.info.versions", return_value={"onnxruntime": "1", "onnxruntime-gpu": "1"}):
        assert "both installed" in problem()
    with mock.patch.dict(sys.modules, onnxruntime=type(sys)("what uninstalling one of them leaves")):
        assert "pip uninstall" in problem()
