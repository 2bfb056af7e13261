"""What the traced graphs hold, and that they compute what torch does."""

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import onnx
import pytest

import capkit
from capkit.artifacts.graphs import Tracer, _check_on_cpu
from capkit.artifacts.manifest import Export
from capkit.artifacts.verify import TOLERANCES, Tolerance
from capkit.errors import DisagreementError
from capkit.features import random_features, take
from capkit.models.storage import save_model
from capkit_export.onnx_graph.tracing import trace
from tests.support import ROOT, SOURCES, eager, search, tiny_model


def test_graphs_are_valid_onnx_with_a_free_batch_and_no_local_paths(toy_export):
    graphs = sorted(toy_export.glob("*/*.onnx"))
    assert [path.stem for path in graphs] == ["encoder", "extractor", "step"] * 3
    for path in graphs:
        onnx.checker.check_model(path, full_check=True)
        graph = onnx.load(path, load_external_data=False).graph
        for tensor in (*graph.input, *graph.output):
            is_by_beam = path.parent.name == "int8" and "cache_" in tensor.name
            assert tensor.type.tensor_type.shape.dim[0].dim_param == ("beams" if is_by_beam else "batch")
        readers_of_pixels = [node.op_type for node in graph.node if "pixels" in node.input]
        assert readers_of_pixels == (["Cast"] if path.stem == "extractor" else [])
        assert b".py" not in path.read_bytes()


@pytest.mark.parametrize(
    ("switches", "precision"),
    [
        ({}, "fp32"),
        pytest.param(
            {"encoder": "plain", "decoder": "plain", "semantics": True, "decoder_heads": 4},
            "fp32",
            marks=pytest.mark.slow,
        ),
        pytest.param({"dlgm_levels": 0, "lgfm": False}, "fp16", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_onnx_writes_torchs_captions_with_padded_regions(cli, tmp_path, switches, precision):
    model = tiny_model(**switches)
    save_model(model, tmp_path / "model")
    precisions = ["--precision=int8", "--precision=fp32"] if precision == "fp32" else [f"--precision={precision}"]
    with mock.patch("capkit.artifacts.graphs.trace", wraps=trace) as tracing:
        cli("export", "--model", tmp_path / "model", "--out", tmp_path / "out", *precisions).succeeded()
    check = Export.read(tmp_path / "out").manifest.graphs[precision].check
    assert check.log_prob_error < TOLERANCES[precision].log_probs
    if precision == "fp32":
        assert tracing.call_count == 2  # the int8 graphs were made from the same traces, and left them as they were
        features = random_features(SOURCES, 11, seed=3, padded=True)
        found = capkit.load(tmp_path / "out", device="cpu").caption([take(features, row) for row in range(11)])
        expected = search(eager(model, 5), model.config, features)
        assert [caption.text for caption in found] == [caption.text for caption in expected]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("tolerance", [TOLERANCES["fp32"], Tolerance(0, 0)], ids=["passes", "fails"])
def test_a_check_leaves_no_file_mapped_since_windows_could_not_move_it(export, tolerance):
    def require_nothing_mapped(*arguments, **options):
        assert str(export) not in Path("/proc/self/maps").read_text()

    # The bf16 check runs a copy of the graphs, from a folder that it then removes.
    stored = Export.read(export)
    stored = stored.changed(graphs={"bf16": stored.manifest.graphs["fp32"]})
    with (
        mock.patch.dict(TOLERANCES, bf16=tolerance),
        mock.patch("shutil.rmtree", side_effect=require_nothing_mapped) as removing,
        contextlib.nullcontext() if tolerance.features else pytest.raises(DisagreementError),
    ):
        _check_on_cpu(stored, "bf16")
    removing.assert_called_once()


def test_an_export_holds_no_path_of_this_machine(toy_export, tiny_siglip):
    assert str(tiny_siglip.parent) not in (toy_export / "manifest.json").read_text()


def test_an_export_that_fails_its_check_leaves_nothing(cli, tmp_path):
    save_model(tiny_model(encoder_layers=1, decoder_layers=1), tmp_path / "model")
    with mock.patch.object(Tracer, "add_graphs", side_effect=DisagreementError("it disagrees")):
        cli("export", "--model", tmp_path / "model", "--out", tmp_path / "out").refused("it disagrees")
    assert not (tmp_path / "out").exists()


def test_half_precision_keeps_the_gate_norms_and_scores_in_float32(toy_export):
    model = onnx.shape_inference.infer_shapes(onnx.load(toy_export / "fp16/step.onnx"))
    tensors = (*model.graph.value_info, *model.graph.output)
    types = {tensor.name: tensor.type.tensor_type.elem_type for tensor in tensors}
    found = {}
    for node in model.graph.node:
        found.setdefault(node.op_type, set()).add(types[node.output[0]])
    assert found["MatMul"] == {onnx.TensorProto.FLOAT16}
    for operator in ("Gelu", "LayerNormalization", "LogSoftmax", "TopK"):
        assert found[operator] == {onnx.TensorProto.FLOAT}, operator
    assert types["next_scores"] == onnx.TensorProto.FLOAT


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_example_captions_from_a_copied_export_without_capkit(toy_export, toy_set, tmp_path, precision):
    folder = shutil.copytree(toy_export, tmp_path / "copy")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["graphs"] = {precision: manifest["graphs"][precision]}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    example = ROOT / "examples/caption_with_onnx_runtime.py"
    program = (
        "import runpy, sys; sys.modules.update(capkit=None, torch=None, onnx=None); sys.argv.pop(0); "
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    command = [sys.executable, "-c", program, example, folder, toy_set / "test-01-green.png"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "a green square on grey\n"


def test_in_int8_a_caption_does_not_depend_on_its_batch(toy_export, toy_set):
    model = capkit.load(toy_export, device="cpu", precision="int8")
    photos = sorted(toy_set.glob("test-*"))
    together = model.caption(photos)
    assert together == [model.caption(photo) for photo in photos]
    assert together[0].text == "a red square on grey"


@pytest.mark.slow
def test_an_export_copies_the_caches_graphs(toy_run, toy_set, tmp_path, new_cache):
    photos = sorted(toy_set.glob("test-*"))
    expected = capkit.load(toy_run, device="cpu", precision="int8").caption(photos)
    with mock.patch("capkit.artifacts.graphs.trace") as tracing:
        export = capkit.export(toy_run, tmp_path / "out", precisions="int8")
    tracing.assert_not_called()
    found = capkit.load(export.folder, device="cpu").caption(photos)
    assert [caption.text for caption in found] == [caption.text for caption in expected]


@pytest.mark.slow
def test_int8_attention_is_fused_with_one_beam_and_one_head(cli, tmp_path):
    """The exporter may drop what it does to an axis of length 1."""
    save_model(tiny_model(encoder_layers=1, decoder_layers=1, heads=1), tmp_path / "model")
    cli("export", "--model", tmp_path / "model", "--out", tmp_path / "out", "--precision=int8", "--beam=1").succeeded()
    step = onnx.load(tmp_path / "out/int8/step.onnx", load_external_data=False)
    assert "DecoderMaskedMultiHeadAttention" in {node.op_type for node in step.graph.node}
