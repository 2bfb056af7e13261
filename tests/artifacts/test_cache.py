"""Graphs that are made on demand, and how a model's own export is found."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import capkit
from capkit.artifacts.cache import exports_of, pipeline_key, remember_tracing, source_digest
from capkit.artifacts.manifest import Export
from capkit.artifacts.on_demand import cached_export
from capkit.models.storage import save_model
from capkit.runtime.loading import locate
from capkit.runtime.pipeline import Pipeline
from tests.support import ROOT, tiny_model

SOURCE_FILES = [file for folder in ("capkit", "kernels", "export") for file in (ROOT / folder).rglob("*.py")]


def test_the_key_reads_every_source_file():
    unedited = source_digest()
    with mock.patch("pathlib.Path.read_bytes", autospec=True, return_value=b"edited") as digest:
        assert source_digest.__wrapped__() != unedited
    assert {call.args[0].resolve() for call in digest.call_args_list} == set(SOURCE_FILES)


def test_the_key_follows_weights_and_beam_and_not_the_folder(tmp_path):
    def key(name, seed, beam=5):
        save_model(tiny_model(seed=seed), tmp_path / name)
        return pipeline_key(Pipeline(None, tmp_path / name, beam))

    first = key("first", seed=0)
    assert key("copy", seed=0) == first
    assert len({first, key("first", seed=0, beam=6), key("first", seed=1)}) == 3


@pytest.fixture
def tracer(sample_export, new_cache):
    """Stand in for tracing by copying the sample export. The mock records the pipelines that were exported."""

    def start_export(folder, max_batch):
        return Export.read(shutil.copytree(sample_export, folder, dirs_exist_ok=True))

    with mock.patch("capkit.artifacts.graphs.Tracer") as tracer_class:
        tracer_class.return_value.start_export.side_effect = start_export
        tracer_class.return_value.add_graphs.side_effect = lambda export, precision, **options: export
        yield tracer_class


def exported_stages(tracer):
    return [call.args[0].stages for call in tracer.call_args_list]


def test_load_returns_once_the_graphs_exist_and_stored_features_need_no_extractor(tracer, sample_model, red):
    capkit.load(sample_model, device="cpu", features_only=True)
    assert exported_stages(tracer) == [("encoder", "step")]
    model = capkit.load(sample_model, device="cpu", precision="fp32")
    assert exported_stages(tracer) == [("encoder", "step"), ("extractor",)]
    assert model.caption(red).text == "a red square on grey"
    assert tracer.call_count == 2


def test_a_models_export_is_used_in_place_of_the_cache_only_if_it_was_traced_here(cli, tracer, export, sample_model):
    # This export names the model's weights, as anybody's could.
    cli("export", "--model", export, "--out", export).succeeded()
    pipeline = locate(sample_model)[1]
    assert list(exports_of(pipeline, "fp32")) == []

    remember_tracing(Export.read(export), pipeline, "fp32")
    capkit.load(sample_model, device="cpu", precision="fp32")
    assert tracer.call_count == 0
    assert list(exports_of(pipeline, "int8")) == []
    with mock.patch("capkit.artifacts.cache.source_digest", return_value="edited"):
        assert list(exports_of(pipeline, "fp32")) == []
    (export / "fp32/step.weights").write_bytes(b"cut")
    assert list(exports_of(pipeline, "fp32")) == []


def test_graphs_made_for_onnx_do_not_stand_in_for_those_with_plugins(tracer, sample_model):
    captioner = locate(sample_model)[1].only(["step"])
    for for_engines in (False, True, True):
        cached_export(captioner, "fp16", for_engines)
    assert [call.kwargs["plugins"] for call in tracer.return_value.add_graphs.call_args_list] == [False, True]


def test_only_unused_entries_of_other_source_code_are_removed(tracer, sample_model, sample_export, new_cache):
    key = "a" * 20
    stale = [f"extractor-{key}-fp32-{'b' * 20}", f"captioner-{key}-fp16"]
    in_use = f"whole-{key}-fp16-{'b' * 20}"
    not_an_export = f"extractor-{key}-int8"
    kept = [in_use, not_an_export, f"extractor-{key}-fp32-{source_digest()}", "my own export"]
    for name in stale + kept:
        entry = shutil.copytree(sample_export, new_cache / "graphs" / name)
        if name == not_an_export:
            (entry / "manifest.json").unlink()
        last_used = time.time() - (3600 if name == in_use else 48 * 3600)
        os.utime(entry, (last_used, last_used))
    capkit.load(sample_model, device="cpu", features_only=True)
    assert [name for name in stale + kept if (new_cache / "graphs" / name).exists()] == kept


def test_a_full_cache_disk_is_named(cli, tracer, sample_model, red, new_cache):
    tracer.return_value.add_graphs.side_effect = OSError("6272 requested and 4348 written")
    with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=0)):
        outcome = cli("caption", red, "--model", sample_model, "--device=cpu")
    outcome.refused(new_cache, "No space left on device", "CAPKIT_CACHE")
    assert [path for path in (new_cache / "graphs").iterdir() if path.is_dir()] == []


def test_without_a_cache_an_export_works_and_a_model_names_the_fix(cli, sample_model, sample_export, red, monkeypatch):
    monkeypatch.setenv("CAPKIT_CACHE", str(red / "cannot be made"))
    command = "caption", red, "--device=cpu", "--model"
    assert cli(*command, sample_export).succeeded() == "a red square on grey\n"
    cli(*command, sample_model).refused("Set CAPKIT_CACHE")


def test_two_first_runs_share_the_cache(tracer, sample_model):
    captioner = locate(sample_model)[1].only(["step"])
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: cached_export(captioner, "fp32"), range(2))
    assert (first, tracer.call_count) == (second, 1)


def test_a_damaged_entry_is_made_again(tracer, sample_model, new_cache):
    capkit.load(sample_model, device="cpu", features_only=True)
    [weights] = new_cache.glob("graphs/*/fp32/step.weights")
    weights.write_bytes(bytes(weights.stat().st_size))
    capkit.load(sample_model, device="cpu", features_only=True)
    assert tracer.call_count == 2
    assert any(weights.read_bytes())
