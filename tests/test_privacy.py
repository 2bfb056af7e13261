"""With the weights at hand, capkit tries no address, and writes only to its outputs and its cache."""

from pathlib import Path

import pytest

from tests.conftest import LATEST_SAMPLES, SAMPLES
from tests.isolation import IsolatedMachine

EXAMPLE = Path(__file__).parent.parent / "examples" / "caption_with_onnx_runtime.py"
EXPORT = LATEST_SAMPLES / "export"
PHOTO = SAMPLES / "photos" / "00-red.png"
PROGRAMS = {
    "command": ["-m", "capkit", "caption", PHOTO, "--model", EXPORT, "--device=cpu"],
    "python": ["-c", f"import capkit; print(capkit.load({str(EXPORT)!r}, device='cpu').caption({str(PHOTO)!r}).text)"],
    "example": [EXAMPLE, EXPORT, PHOTO],
}
# One process runs them all, so that torch is imported once.
EVERY_COMMAND = """
import sys
from capkit.cli.main import main

samples = sys.argv[1]
photos = f"{samples}/photos"
on_torch = ["--model=run", "--runtime=torch", "--device=cpu"]
for command in (
    ["extract", photos, "--out=features.h5", f"--weights={samples}/siglip", "--runtime=torch", "--device=cpu"],
    ["train", photos, "--out=run", "--features=features.h5", f"--config={samples}/settings.toml", "--device=cpu"],
    ["caption", f"{photos}/00-red.png", *on_torch, "--attention=attention.png"],
    ["eval", photos, *on_torch, "--report=report.html", "--no-meteor"],
    ["compare", f"{samples}/export", f"{samples}/export", "--data", photos, "--no-meteor"],
    ["bench", "latency", *on_torch, "--seconds=0", "--chart=chart.png"],
    ["export", "--model=run"],
    ["info"],
):
    sys.argv[1:] = command
    try:
        main()
    except SystemExit as ending:
        assert not ending.code, command
"""


@pytest.fixture
def machine(tmp_path):
    return IsolatedMachine(tmp_path)


def test_the_isolated_machine_notices_a_connection_and_a_file(machine):
    machine.python("-c", "import socket, tempfile; socket.socket().connect_ex(('127.0.0.1', 0)); tempfile.mkdtemp()")
    assert machine.connections_tried() == ["connect"]
    assert len(machine.stray_files()) == 1


@pytest.mark.parametrize("program", PROGRAMS)
def test_captioning_tries_no_address_and_leaves_no_file(machine, program):
    assert machine.python(*PROGRAMS[program]).stdout == "a red square on grey\n"
    assert machine.connections_tried() == []
    assert machine.stray_files() == []
    assert list(machine.work.iterdir()) == []


@pytest.mark.slow
def test_loading_a_model_for_the_first_time_writes_only_to_the_cache(machine):
    load = f"capkit.load({str(SAMPLES / 'model')!r}, device='cpu', weights={str(SAMPLES / 'siglip')!r})"
    machine.python("-c", f"import capkit; {load}.caption({str(PHOTO)!r})")
    assert machine.connections_tried() == []
    assert machine.stray_files() == []
    assert list(machine.work.iterdir()) == []


@pytest.mark.slow
def test_every_command_writes_only_its_outputs(machine):
    machine.python("-c", EVERY_COMMAND, SAMPLES)
    assert machine.connections_tried() == []
    assert machine.stray_files() == []
    outputs = {"features.h5", "run", "attention.png", "report.html", "chart.png", "exported"}
    assert {path.name for path in machine.work.iterdir()} == outputs
