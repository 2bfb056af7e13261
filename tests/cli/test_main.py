import os
import subprocess
import sys
from importlib.util import find_spec
from unittest import mock

import pytest


def test_a_second_value_is_refused_where_only_one_would_be_used(cli):
    cli("eval", "photos", "--results", "a.json", "--results=b.json").refused("--results is given 2 times")


@pytest.mark.parametrize("command", ["export", "serve", "eval photos", "bench latency"])
def test_a_model_given_without_its_option_is_told_the_option(cli, command):
    cli(*command.split(), "runs/my zoo").refused("--model 'runs/my zoo'")


def test_names_given_in_place_of_their_file_are_told_so(cli):
    cli("caption", "photo.jpg", "--names", "robin,wren").refused("one name on each line")


def test_a_missing_package_is_named_with_the_install_command(cli):
    with mock.patch("capkit.tasks.train.train", side_effect=ModuleNotFoundError(name="torch")):
        cli("train", "photos").refused("needs torch", "pip install .")


def test_help_groups_its_options_and_cuts_nothing_off(cli):
    text = cli("caption", "--help").succeeded()
    assert text.index("\nArguments:") < text.index("\nLarge jobs:") < text.index("--shard") < text.index("\nExample: ")
    assert "list[" not in text
    for group in ([], ["bench"]):
        assert "..." not in cli(*group, "--help").succeeded().partition("Commands:")[2]


def test_a_cpu_quota_limits_the_threads_of_libraries(cli, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("capkit.utils.prefetch.cpu_quota", lambda: 1)
    with mock.patch("capkit.tasks.train.train", side_effect=MemoryError):
        cli("train", "photos").refused()
    assert os.environ["OMP_NUM_THREADS"] == "1"


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_a_command_that_imported_triton_ends_silently():
    program = "import triton; from capkit.cli.main import main; main()"
    child = subprocess.run([sys.executable, "-c", program, "--version"], capture_output=True, text=True, check=True)
    assert child.stderr == ""


def test_a_plain_caption_loads_no_parser_and_does_what_the_parser_would(cli, sample_export, sample_photos, tmp_path):
    (tmp_path / "broken.jpg").write_bytes(b"no photo")
    paths = [sample_photos / "00-red.png", tmp_path / "broken.jpg"]
    parsed = cli("caption", *paths, "--model", sample_export)
    with mock.patch.dict(os.environ, CAPKIT_MODEL=str(sample_export)), mock.patch.dict(sys.modules, typer=None):
        sys.modules.pop("capkit.cli.app")
        plain = cli("caption", *paths)
    assert (plain.status, plain.out) == (1, parsed.out)
    assert "a red square on grey" in plain.out


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 130), (BrokenPipeError, 1)])
def test_an_interrupted_plain_caption_ends_silently(cli, sample_photos, error, status):
    with mock.patch("capkit.tasks.caption.run", side_effect=error):
        assert cli("caption", sample_photos) == (status, "", "")
