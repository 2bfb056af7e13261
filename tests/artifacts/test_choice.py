"""Which runtime and engines are used, with a pretended GPU."""

import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from unittest import mock

import pytest

import capkit
from capkit import registry
from capkit.artifacts import first_use
from capkit.artifacts.first_use import GpuPath
from capkit.config import BUNDLED_MODEL
from capkit.errors import DisagreementError, OutOfMemoryError, UnavailableError
from capkit.runtime import loading
from capkit.utils.cache import library_folder
from capkit.utils.devices import CudaVersion, built_for_cuda
from tests.artifacts.doubles import needs_no_gpu, pretend_gpu
from tests.doubles.driver import environment_with_driver
from tests.support import ROOT

pytestmark = needs_no_gpu

RED = "a red square on grey\n"


def test_the_model_is_the_named_one_else_the_environments_else_the_bundled_one(cli, sample_export, red, monkeypatch):
    assert loading.resolve_model(None) == loading.resolve_model("bundled") == BUNDLED_MODEL
    monkeypatch.setenv("CAPKIT_MODEL", str(sample_export))
    assert loading.resolve_model("bundled") == BUNDLED_MODEL
    assert capkit.load().pipeline.model == sample_export
    outcome = cli("caption", red)
    assert outcome.succeeded() == RED
    assert f"Using {sample_export} with onnx on cpu in " in outcome.err
    monkeypatch.setenv("CAPKIT_MODEL", "runs/mistyped")
    cli("caption", red).refused("CAPKIT_MODEL names runs/mistyped")


def test_a_models_files_are_those_that_capkit_wrote_and_its_extractors_weights(export, sample_model, sample_weights):
    written = {path for path in export.rglob("*") if path.is_file()}
    (export / "fp32/scores.json").write_text("the user's")
    assert set(loading.model_files(export)) == written
    run = sample_model.parent / "run"
    expected = {path for folder in (run, sample_weights) for path in folder.iterdir() if path.is_file()}
    assert set(loading.model_files(run, str(sample_weights))) == expected


def test_options_that_cannot_apply_are_refused(cli, built, sample_export, sample_model, sample_weights, red):
    command = "caption", red, "--model"
    cli(*command, sample_export, "--weights", sample_weights).refused("is an export", "Leave out --weights")
    cli(*command, sample_export, "--trust-engines").refused("not an export with engines")
    cli(*command, sample_model, "--trust-engines").refused("not an export with engines")
    cli(*command, built, "--trust-engines", "--runtime=onnx").refused("--runtime onnx runs no engines")
    cli(*command, built, "--trust-engines", "--device=cpu").refused("do not run with --device cpu")
    cli(*command, built, "--beam=3").refused("capkit export", "--beam 3")
    cli(*command, built, "--batch=13").refused("capkit export", "--max-batch 13")
    cli(*command, built, "--runtime=torch").refused("is an export")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"built_from": "other"}, "other weights"),
        ({"version": "10.1"}, "tensorrt 10.1"),
        ({"gpu": "another GPU"}, "another GPU"),
        ({"capability": 90}, "sm90"),
    ],
)
def test_engines_for_something_else_are_never_loaded(cli, built, red, edit_json, changes, reason):
    def change(manifest):
        [record] = manifest["engines"]
        (record if "built_from" in changes else record["target"]).update(changes)

    edit_json(built / "manifest.json", change)
    with (
        mock.patch("capkit.artifacts.engine_choice.build_engines", side_effect=UnavailableError("no builder")),
        mock.patch("capkit.runtime.backends.trt.Engine") as engine,
    ):
        cli("caption", red, "--model", built, "--runtime=trt").refused(reason, "no builder")
    engine.assert_not_called()


def test_another_machines_engines_are_rebuilt_once(cli, built, builder, red, new_cache):
    files_before = sorted(built.rglob("*"))
    first = cli("caption", red, "--model", built, "--runtime=trt")
    assert first.succeeded() == RED
    assert "not built on this machine" in first.err
    second = cli("caption", red, "--model", built)
    assert (second.succeeded(), second.err) == (RED, f"Using {built} with trt on cuda:0 in fp32.\n")
    assert builder.call_count == 3
    assert sorted(built.rglob("*")) == files_before
    assert [file.read_bytes() for file in (library_folder("tensorrt")).glob("timings-*")] == [b"+++"]


def test_deleting_the_cache_forgets_neither_what_was_built_nor_which_weights_were_named(
    build, builder, trials, tmp_path, new_cache
):
    build("fp32").succeeded()
    registry.locate_weights({"siglip": "default"}, "somebody/tower")
    shutil.rmtree(new_cache)
    assert capkit.load(tmp_path / "out").runtime.name == "trt"
    assert builder.call_count == 3
    with mock.patch.object(registry, "_named_by_the_user", set()):
        registry.require_consent("somebody/tower")
        with pytest.raises(capkit.CapkitError, match="has not been named"):
            registry.require_consent("somebody/tow")


def test_trusted_engines_are_checked_at_their_first_load(cli, built, builder, red, new_cache):
    command = "caption", red, "--model", built, "--trust-engines"
    with (
        mock.patch.dict(os.environ, DOUBLE_FAULT="wrong at batch 8"),
        mock.patch("capkit.artifacts.engine_choice.build_engines", side_effect=UnavailableError("no builder")),
    ):
        cli(*command, "--runtime=trt").refused("disagrees with torch at batch 8")
    outcomes = [cli(*command), cli(*command)]
    assert ["Checked" in outcome.err for outcome in outcomes] == [True, False]
    assert all("with trt" in outcome.err for outcome in outcomes)
    assert builder.call_count == 0


@pytest.mark.parametrize("expected_photos", [1, None])
def test_auto_falls_back_when_engines_that_passed_no_longer_load(built, red, monkeypatch, expected_photos):
    monkeypatch.setenv("DOUBLE_FAULT", "load")
    model = capkit.load(built, expected_photos=expected_photos)
    assert (model.runtime.device, model.caption(red).text) == ("cpu", RED.strip())


def test_a_failed_rebuild_is_not_repeated_by_auto(built, builder, new_cache, monkeypatch):
    monkeypatch.setenv("DOUBLE_FAULT", "wrong at batch 8")
    assert [capkit.load(built).runtime.device for _ in range(2)] == ["cpu", "cpu"]
    assert builder.call_count == 3
    monkeypatch.delenv("DOUBLE_FAULT")
    capkit.load(built, "trt")  # naming it tries again
    assert capkit.load(built).runtime.name == "trt"


def test_a_few_photos_wait_for_no_build_and_no_check(built, builder, trials, new_cache):
    with mock.patch.object(loading, "_open_checked") as other_gpu_runtime:
        assert capkit.load(built, expected_photos=loading.FEW_PHOTOS).runtime.device == "cpu"
    assert builder.call_count == trials.call_count == other_gpu_runtime.call_count == 0
    assert capkit.load(built, expected_photos=loading.FEW_PHOTOS + 1).runtime.name == "trt"


def test_a_few_photos_without_engines_do_not_even_start_the_driver(sample_export):
    with mock.patch("capkit.utils.devices._ask_driver") as driver:
        assert capkit.load(sample_export, expected_photos=1).runtime.device == "cpu"
    driver.assert_not_called()


def test_onnx_runtime_never_takes_the_cpu_unannounced(cli, gpu, sample_export, sample_photos, red):
    """ONNX Runtime is the real one here, and cannot start CUDA."""
    cli("caption", red, "--model", sample_export, "--runtime=onnx", "--device=cuda").refused("CUDA")
    automatic = cli("caption", sample_photos, "--model", sample_export)
    assert RED in automatic.succeeded()
    assert "Not using onnx on cuda:0" in automatic.err


def test_onnx_on_a_gpu_that_cannot_run_it_is_refused_before_any_export(cli, gpu, sample_model, red, new_cache):
    with mock.patch("capkit.artifacts.on_demand.cached_export") as exporting:
        cli("caption", red, "--model", sample_model, "--runtime=onnx").refused("CUDA")
    exporting.assert_not_called()


@pytest.mark.skipif(built_for_cuda("torch") != 13, reason="needs the CUDA 13 libraries")
def test_with_a_cuda_12_driver_each_runtime_names_the_fix_without_loading_torch(sample_model, tmp_path):
    program = """
import sys, capkit
for runtime in ("fused", "onnx", "trt"):
    try:
        capkit.load(sys.argv[1], runtime)
    except capkit.CapkitError as error:
        print(repr(error))
assert "torch" not in sys.modules
"""
    command = [sys.executable, "-c", program, sample_model]
    errors = subprocess.check_output(command, env=environment_with_driver(tmp_path), cwd=ROOT, text=True).splitlines()
    for error, fix in zip(errors, ("--torch-backend=cu126", "--runtime fused", "tensorrt-cu12"), strict=True):
        assert fix in error


def test_fused_is_probed_before_anything_is_loaded(gpu, sample_model):
    with (
        mock.patch.object(loading, "torch_device", return_value="cuda:0"),
        mock.patch("capkit.runtime.backends.fused_probe.require_triton", side_effect=UnavailableError("needs gcc")),
        mock.patch("capkit.runtime.backends.fused.open_fused") as open_fused,
        pytest.raises(UnavailableError, match="needs gcc"),
    ):
        capkit.load(sample_model, "fused")
    open_fused.assert_not_called()


@pytest.fixture
def onnx_on_the_gpu(new_cache):
    """Make `onnx` on a GPU work, by running it on the CPU. The mock counts how often it is opened."""

    def open_on_cpu(pipeline, options):
        runtime = loading._open_onnx(pipeline, replace(options, device="cpu", precision="fp32"))
        runtime.load = mock.Mock(wraps=runtime.load)
        return mock.Mock(wraps=runtime, device=options.device, max_batch=options.batch or 64, precision="fp32")

    opener = mock.Mock(side_effect=open_on_cpu)
    with pretend_gpu(), mock.patch.dict(loading._OPENERS, onnx=opener):
        yield opener


def open_device(export, **options):
    return capkit.load(export, **options).runtime.device


def test_a_pass_vouches_only_for_its_batch_size_stages_and_source(onnx_on_the_gpu, sample_export):
    with mock.patch.object(first_use, "check_runtime") as check:
        for batch in (1, 1, 64, 64):
            assert open_device(sample_export, batch=batch, features_only=True) == "cuda:0"
        assert [call.args[-1] for call in check.call_args_list] == [[1], [1, 2, 8, 64]]
        open_device(sample_export, batch=64)
        assert check.call_count == 3
        with mock.patch.object(first_use, "source_digest", return_value="fused_step.py was edited"):
            open_device(sample_export, batch=64)
        assert check.call_count == 4


def test_a_failed_check_is_remembered_until_the_machine_changes_or_a_day_passes(onnx_on_the_gpu, sample_export):
    def gpu_attempts():
        return sum(call.args[1].device != "cpu" for call in onnx_on_the_gpu.call_args_list)

    with mock.patch.object(first_use, "check_runtime", side_effect=DisagreementError("it is wrong")):
        assert [open_device(sample_export) for _ in range(2)] == ["cpu", "cpu"]
        with pytest.raises(UnavailableError, match="it is wrong"):
            open_device(sample_export, device="cuda")
        assert gpu_attempts() == 1
        changes = [
            mock.patch.object(first_use, "driver_cuda_version", return_value=CudaVersion(13, 1)),
            mock.patch.object(first_use, "_time_of_last_install", return_value=1),
            mock.patch.object(first_use, "time", mock.Mock(time=lambda: time.time() + 25 * 3600)),
            pretend_gpu("another GPU"),
        ]
        for attempts, change in enumerate(changes, start=2):
            with change:
                open_device(sample_export)
            assert gpu_attempts() == attempts


def test_without_torch_a_model_runs_on_the_cpu_beside_a_gpu(new_cache):
    with pretend_gpu(), mock.patch.dict(sys.modules, torch=None), mock.patch.dict(loading._OPENERS) as openers:
        openers.update(onnx=mock.Mock(), fused=mock.Mock())
        loading.open_runtime(loading.locate("bundled")[1], loading.LoadOptions())
        assert [call.args[1].device for call in openers["onnx"].call_args_list] == ["cpu"]
        openers["fused"].assert_not_called()


def test_a_lack_of_memory_is_not_remembered(new_cache, sample_export):
    path = GpuPath("onnx", "cuda:0", "fp16", 64, loading.locate(sample_export)[1])
    with pretend_gpu(), pytest.raises(OutOfMemoryError), path.remembering_failure():
        raise OutOfMemoryError("cuda:0")
    with pretend_gpu():
        path.require_no_recent_failure()
