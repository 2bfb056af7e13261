"""The traces that come with capkit. If one is out of date, run `python -m benchmarks.ship_traces`."""

import shutil
import subprocess
import sys
from unittest import mock

import pytest

import capkit
from capkit.artifacts import shipped
from capkit.artifacts.graphs import Tracer
from capkit.artifacts.manifest import DEFAULT_MAX_BATCH
from capkit.artifacts.on_demand import cached_export
from capkit.config import BUNDLED_MODEL
from capkit.errors import CapkitError
from capkit.extractors.build import new_extractor
from capkit.extractors.siglip2_fast import TOWER_READERS
from capkit.runtime.loading import locate
from capkit.runtime.pipeline import Pipeline
from tests.support import CAT

CAPTIONER = Pipeline(None, BUNDLED_MODEL)


def check_against_torch(pipeline, folder):
    """Make each precision's graphs with NumPy's weights, as a first run does, and give them an export's check."""
    tracer = Tracer(pipeline)
    export = tracer.start_export(folder, DEFAULT_MAX_BATCH)
    with mock.patch("capkit.artifacts.graphs.trace", side_effect=AssertionError("a trace is missing")):
        for precision in ("fp32", "int8"):
            cached = cached_export(pipeline, precision)
            assert cached.manifest.graphs[precision].check is None  # it was made without torch
            shutil.copytree(cached.folder / precision, folder / precision)
            export = tracer.add_graphs(export, precision, copied=cached.manifest.graphs[precision].stages)
    return export.manifest.graphs["fp32"].check


def test_the_bundled_captioners_traces_compute_what_torch_does(tmp_path):
    assert check_against_torch(CAPTIONER, tmp_path).same_captions == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", TOWER_READERS)
def test_a_towers_trace_computes_what_torch_does(name, tmp_path):
    spec, _ = new_extractor(name)
    assert check_against_torch(Pipeline(spec), tmp_path).feature_error is not None


@pytest.mark.slow
def test_a_lone_photos_features_are_those_that_it_has_among_many():
    packed = capkit.load("bundled", device="cpu", precision="int8").features(CAT)
    model = capkit.load("bundled", device="cpu", precision="int8", expected_photos=1)
    session = model.runtime._session("extractor", None)
    assert session.get_session_options().get_session_config_entry("session.disable_prepacking") == "1"
    for name, source in model.features(CAT).items():
        assert (source.tokens == packed[name].tokens).all()


def test_only_the_model_and_beam_that_were_traced_have_traces(sample_model):
    _, bundled = locate("bundled")
    assert all(shipped.has_trace(bundled, stage) for stage in bundled.stages)
    assert not shipped.has_trace(locate("bundled", beam=3)[1], "step")
    _, sample = locate(sample_model)
    assert not any(shipped.has_trace(sample, stage) for stage in sample.stages)


def test_other_weights_never_fill_a_trace(tiny_siglip, new_cache):
    with pytest.raises(CapkitError, match="are not those whose features"):
        capkit.load("bundled", "onnx", device="cpu", weights=tiny_siglip)
    assert not list(new_cache.glob("graphs/extractor-*"))


def test_finished_graphs_and_engines_need_none_of_the_libraries_that_make_them():
    program = "import sys, capkit.api, capkit.artifacts.engine_choice; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"onnx", "onnx_ir", "huggingface_hub"}.isdisjoint(imported)


@pytest.mark.slow
def test_the_first_run_needs_no_torch(new_cache):
    program = "import sys; sys.modules.update(torch=None, transformers=None, onnxscript=None); "
    command = [sys.executable, "-c", program + "from capkit.cli.main import main; main()"]
    assert "cat" in subprocess.check_output([*command, "caption", CAT], text=True).split()
