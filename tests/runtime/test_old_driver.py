"""On an A100 whose driver runs only CUDA 12, every command works or names the fix before any long work.

The driver is a stand-in, which the installed CUDA 13 libraries see too. All commands run in one child process, so that
torch is imported once.
"""

import contextlib
import io
import json
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from capkit.cli import bench, main
from capkit.cli.app import app as top_level
from capkit.utils.devices import built_for_cuda
from tests.doubles.driver import environment_with_driver
from tests.formats.samples import STORED

ROOT = Path(__file__).parents[2]
SAMPLES = STORED / "version_1"
PLACES = {
    "EXPORT": ["--model", SAMPLES / "export"],
    "MODEL": ["--model", SAMPLES / "model", "--weights", SAMPLES / "siglip"],
    "SIZES": ["--model", SAMPLES / "model"],
    "WEIGHTS": ["--weights", SAMPLES / "siglip"],
    "RECIPE": ["--config", SAMPLES / "settings.toml", "--max-steps=1"],
    "PHOTOS": [SAMPLES / "photos"],
    "PHOTO": [SAMPLES / "photos" / "00-red.png"],
    "STORE": ["--features", SAMPLES / "features.h5"],
    "TWO_EXPORTS": [SAMPLES / "export", SAMPLES / "export"],
}
LONG_WORK = "<a network starts>"
FIX = "this machine's driver runs up to CUDA 12.4"

# These can do without the GPU, and say how to get it.
FALL_BACK = [
    "caption PHOTOS EXPORT",
    "caption PHOTO MODEL --runtime=torch",
    "extract PHOTOS WEIGHTS --runtime=torch --out=a.h5",
    "train PHOTOS STORE RECIPE --out=run-a",
    "eval PHOTOS EXPORT --split=all",
    "compare TWO_EXPORTS --data PHOTOS --split=all",
    "bench latency MODEL --runtime=torch --seconds=0",
    "bench throughput EXPORT --batch=1 --seconds=0",
    "bench train SIZES --batch=2 --set=scst.epochs=0 --seconds=0",
]
REFUSED = [
    "caption PHOTO EXPORT --device=cuda",
    "caption PHOTO MODEL --device=cuda",
    *(f"caption PHOTO MODEL --runtime={runtime}" for runtime in ("onnx", "fused", "trt")),
    "extract PHOTOS WEIGHTS --device=cuda --out=b.h5",
    "train PHOTOS WEIGHTS RECIPE --device=cuda --out=run-b",
    "eval PHOTOS MODEL --device=cuda",
    "compare TWO_EXPORTS --data PHOTOS --device=cuda",
    "export MODEL --trt --out=engines",
    "serve MODEL --device=cuda --port=0",
    "bench latency MODEL --device=cuda",
    "bench throughput MODEL --device=cuda",
    "bench train --device=cuda",
]
OTHERS = ["caption PHOTO EXPORT", "info --json"]
COMMANDS = [*FALL_BACK, *REFUSED, *OTHERS]

needs_cuda_13 = pytest.mark.skipif(
    any(built_for_cuda(library) != 13 for library in ("torch", "cuda-bindings", "onnxruntime", "tensorrt_rtx")),
    reason="needs the CUDA 13 builds, with the trt-rtx extra",
)
pytestmark = [pytest.mark.slow, needs_cuda_13]


def run_in_this_process(command):
    """Run a command. The first use of a network is marked among its messages."""
    import onnxruntime
    import torch

    arguments = [str(part) for word in shlex.split(command) for part in PLACES.get(word, [word])]
    out = io.StringIO()
    err = io.StringIO()

    def marked(function):
        def call(*args, **kwargs):
            if LONG_WORK not in err.getvalue():
                print(LONG_WORK, file=err)
            return function(*args, **kwargs)

        return call

    with (
        mock.patch("sys.argv", ["capkit", *arguments]),
        mock.patch.object(torch.nn.Module, "__init__", marked(torch.nn.Module.__init__)),
        mock.patch.object(onnxruntime.InferenceSession, "__init__", marked(onnxruntime.InferenceSession.__init__)),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ending,
    ):
        main.main()
    return {"status": ending.value.code or 0, "out": out.getvalue(), "err": err.getvalue()}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old driver")
    environment = environment_with_driver(folder, cuda_version=12040)
    environment["PYTHONPATH"] = ":".join([str(ROOT), *filter(None, sys.path)])
    environment["CAPKIT_CACHE"] = str(folder / "cache")
    child = subprocess.run([sys.executable, __file__], cwd=folder, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return json.loads((folder / "outcomes.json").read_text())


@pytest.mark.parametrize("command", FALL_BACK)
def test_a_command_that_can_use_the_cpu_names_the_fix_first_and_works(outcomes, command):
    outcome = outcomes[command]
    assert outcome["status"] == 0, outcome["err"]
    assert FIX in outcome["err"].partition(LONG_WORK)[0]
    assert "UserWarning" not in outcome["err"]


@pytest.mark.parametrize("command", REFUSED)
def test_a_command_that_needs_the_gpu_is_refused_at_once_with_the_fix(outcomes, command):
    outcome = outcomes[command]
    assert outcome["status"] == 2, outcome["err"]
    assert FIX in outcome["err"].partition("Error: ")[2]
    assert LONG_WORK not in outcome["err"]


def test_one_photo_is_captioned(outcomes):
    assert outcomes["caption PHOTO EXPORT"]["out"] == "a red square on grey\n"


def test_info_says_no_to_every_gpu_path_and_names_the_fix(outcomes):
    found = json.loads(outcomes["info --json"]["out"])
    assert found["hardware"]["gpus"] == ["NVIDIA A100 (sm80)"]
    assert found["hardware"]["driver_cuda"] == "12.4"
    for name in ("torch on a GPU", "onnx on a GPU", "fused", "trt, export --trt"):
        assert FIX in found["parts"][name]["problem"]
    assert "pip install tensorrt-cu12" in found["parts"]["trt, export --trt"]["problem"]


def test_every_command_is_tried():
    for prefix, app in (("", top_level), ("bench ", bench.app)):
        for registered in app.registered_commands:
            name = prefix + (registered.name or registered.callback.__name__)
            assert any(command.startswith(f"{name} ") for command in COMMANDS), name


if __name__ == "__main__":
    Path("outcomes.json").write_text(json.dumps({command: run_in_this_process(command) for command in COMMANDS}))
