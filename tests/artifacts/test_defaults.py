"""Which precision and batch size a model gets when the user names none."""

from dataclasses import replace
from unittest import mock

import pytest
from msgspec import structs

import capkit
from capkit.runtime import loading
from capkit.runtime.options import LoadOptions
from capkit.runtime.pipeline import CAPTIONER_STAGES


def pipeline_on(extractor, folder):
    """Return the pipeline of a model or export, as if it had been trained on the named extractor."""
    _, pipeline = loading.locate(folder)
    spec = pipeline.extractor
    parts = tuple(structs.replace(spec.parts[0], name=name) for name in extractor.split("+"))
    return replace(pipeline, extractor=structs.replace(spec, parts=parts))


def precision_of(pipeline, device="cpu", **options):
    return loading.choose_precision(pipeline, LoadOptions(**{"runtime": "onnx"} | options), device)


@pytest.fixture(autouse=True)
def modern_cpu(monkeypatch):
    monkeypatch.setattr(loading, "has_fast_int8", lambda: True)


@pytest.mark.parametrize(
    ("extractor", "options", "device", "expected"),
    [
        ("siglip2", {}, "cpu", "int8"),
        ("siglip2_fast", {}, "cpu", "int8"),
        ("siglip2", {"precision": "fp32"}, "cpu", "fp32"),
        ("siglip2", {"runtime": "torch"}, "cpu", "fp32"),
        ("siglip2", {}, "cuda:0", "fp16"),
        ("siglip", {}, "cpu", "fp32"),
        ("siglip2+detr", {}, "cpu", "fp32"),
    ],
)
def test_int8_is_the_default_only_where_siglip2_runs_on_a_cpu(sample_model, extractor, options, device, expected):
    assert precision_of(pipeline_on(extractor, sample_model), device, **options) == expected


def test_stored_features_run_in_fp32(sample_model):
    assert precision_of(pipeline_on("siglip2", sample_model).only(CAPTIONER_STAGES)) == "fp32"


def test_a_cpu_without_wide_integer_products_keeps_fp32(sample_model, monkeypatch):
    monkeypatch.setattr(loading, "has_fast_int8", lambda: False)
    assert precision_of(pipeline_on("siglip2", sample_model)) == "fp32"
    assert precision_of(pipeline_on("siglip2", sample_model), precision="int8") == "int8"


def test_an_export_without_int8_graphs_runs_in_fp32(sample_export):
    pipeline = pipeline_on("siglip2", sample_export)
    only_fp32 = pipeline.export.changed(graphs={"fp32": pipeline.export.manifest.graphs["fp32"]})
    assert precision_of(replace(pipeline, export=only_fp32)) == "fp32"


@pytest.mark.parametrize(("cores", "runtime", "expected"), [(1, "onnx", 8), (32, "onnx", 128), (32, "torch", 8)])
def test_a_batch_gives_each_core_several_photos(monkeypatch, cores, runtime, expected):
    monkeypatch.setattr(loading, "usable_cores", lambda: cores)
    assert loading.choose_batch(None, LoadOptions(runtime=runtime), "cpu") == expected


@pytest.mark.parametrize(
    ("extractor", "given", "expected"),
    [
        ("siglip2", {}, ["fp32", "int8"]),
        ("siglip2", {"trt": True}, ["fp16", "fp32", "int8"]),
        ("siglip2", {"precisions": "fp32"}, ["fp32"]),
        ("siglip", {}, ["fp32"]),
    ],
)
def test_an_export_gets_the_precision_that_its_model_runs_in(sample_model, tmp_path, extractor, given, expected):
    located = None, pipeline_on(extractor, sample_model)
    with (
        mock.patch("capkit.tasks.export.locate", return_value=located),
        mock.patch("capkit.tasks.export.plan_engines"),
        mock.patch("capkit.tasks.export.write_export", return_value=mock.MagicMock()) as write_export,
    ):
        capkit.export(sample_model, tmp_path / "export", **given)
    assert write_export.call_args.args[0].precisions == expected
