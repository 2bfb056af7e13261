"""`capkit.train` and `capkit train`: the default folder, what is returned and printed, and awkward data sets."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import capkit
from capkit.tasks import next_commands
from capkit.training.run_record import default_run_folder
from tests.doubles.driver import environment_with_driver
from tests.support import ROOT, TINY, TINY_SETTINGS, log_of

FROM_PHOTOS = ["--set=xe.extractor_rate=1e-4", "--max-steps=1"]  # this needs no export of the extractor


def test_the_function_returns_a_record_and_prints_nothing(toy_run, toy_set, toy_store, tmp_path, capsys):
    run = shutil.copytree(toy_run, tmp_path / "run")
    settings = {"model": TINY, "xe.epochs": 16}
    result = capkit.train(str(toy_set), str(run), features=toy_store, settings=settings, device="cpu")
    scores = log_of(run, "val_cider")
    assert (result.folder, result.start, result.steps, result.finished) == (run, None, 64, True)
    assert (result.before.step, result.before.val_cider) == (4, scores[0])
    assert result.after.val_cider == max(scores)
    assert result.after.captions["val-00-red.png"] == "a red square on grey"
    assert capsys.readouterr().out == ""


def test_without_out_the_same_command_resumes(cli, toy_set, toy_store, tmp_path, monkeypatch):
    photos = shutil.copytree(toy_set, tmp_path / "my photos")
    monkeypatch.chdir(tmp_path)
    options = ["--features", toy_store, "--device=cpu", *TINY_SETTINGS]
    first = cli("train", "my photos", *options, "--max-steps=1")
    assert f"Training LREGT from scratch with siglip2_fast features from {toy_store} on cpu" in first.err
    assert "capkit export --model runs/my-photos --out runs/my-photos-export" in first.succeeded()
    assert "Resuming after step 1" in cli("train", photos / "dataset.json", *options, "--max-steps=2").err
    cli("train", photos, *options, "--set=seed=1").refused("runs/my-photos holds another run: seed was 0", "--out")


@pytest.mark.parametrize(
    ("dataset", "name"),
    [("birds/captions.csv", "birds"), ("sets/dataset_coco.json", "dataset_coco"), ("a/-caf\udce9 $x.csv", "caf-x")],
)
def test_the_default_folder_is_named_after_the_data_set(dataset, name):
    assert default_run_folder(Path(dataset)) == Path("runs", name)


@pytest.mark.parametrize(("libraries", "options"), [([], []), (["tensorrt"], []), (["tensorrt_rtx"], ["--trt"])])
def test_export_is_told_to_build_engines_only_where_it_can(libraries, options, tmp_path, monkeypatch):
    monkeypatch.setattr(next_commands, "installed_libraries", lambda: libraries)
    monkeypatch.setattr(next_commands, "gpus", lambda: [])
    monkeypatch.chdir(tmp_path)
    Path("run-export").mkdir()
    command = shlex.split(next_commands.export_command(Path("run")))
    assert command == ["capkit", "export", "--model", "run", "--out", "run-export-2", *options]


def test_it_ends_with_commands_that_a_shell_can_run(train, cli, toy_run, toy_set, tmp_path):
    run = shutil.copytree(toy_run, tmp_path / "it's $mine")
    *_, advice, export, caption = train(run, "--set=xe.epochs=16").succeeded().splitlines()
    assert f"CAPKIT_MODEL={shlex.quote(str(run))}" in advice
    assert shlex.split(export)[:6] == ["capkit", "export", "--model", str(run), "--out", f"{run}-export"]
    assert cli(*shlex.split(caption)[1:], "--runtime=torch").succeeded() == "a red square on grey\n"


def test_each_command_leads_to_the_next_with_the_users_photo(cli, sample_export, sample_photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(sample_photos / "00-red.png", "-my photo.png")
    next_commands.remember_photo(sample_export, Path("-my photo.png"))
    exported = cli("export", "--model", sample_export, "--out", "copy", "--precision=fp32").succeeded()
    assert exported.endswith("Next: capkit caption './-my photo.png' --model copy\n")
    assert next_commands.after_caption(Path("copy"), [str(sample_photos / "00-red.png")]) is None
    bench = next_commands.after_caption(Path("copy"), ["./-my photo.png"])
    assert bench == "capkit bench latency --model copy --images './-my photo.png'"


def write_side_cars(folder, toy_set, names):
    folder.mkdir()
    for name, photo in zip(names, sorted(toy_set.glob("train-*.png")), strict=False):
        shutil.copy(photo, folder / f"{name}.png")
        (folder / f"{name}.txt").write_text(f"a {photo.stem.rpartition('-')[2]} square")
    return folder


def test_a_set_too_small_to_fill_val_says_so_and_trains(cli, toy_set, toy_run, tmp_path):
    photos = write_side_cars(tmp_path / "photos", toy_set, ["one", "two"])
    outcome = cli("train", photos, "--from", toy_run, "--out", tmp_path / "run", *FROM_PHOTOS)
    assert "too few val photos" in outcome.succeeded()
    assert "needs two val photos" in outcome.err
    cli("caption", photos / "one.png", "--model", tmp_path / "run", "--runtime=torch").succeeded()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf_8(cli, toy_set, tiny_siglip, tmp_path):
    names = [os.fsdecode(b"caf\xe9-%d" % number) for number in range(12)]
    photos = write_side_cars(tmp_path / os.fsdecode(b"set-\xe9"), toy_set, names)
    command = ["train", photos, "--out", tmp_path / "run", "--weights", tiny_siglip, *TINY_SETTINGS, *FROM_PHOTOS]
    assert "caf\\udce9" in cli(*command).succeeded()
    assert set(log_of(tmp_path / "run", "samples")[0]) <= {f"{name}.png" for name in names}
    assert "already taken 1" in cli(*command).err
    cli("train", photos, "--out", tmp_path / os.fsdecode(b"run-\xe9")).refused("UTF-8", "--out")


def test_a_bad_row_costs_only_itself_and_shows_in_the_exit_status(cli, toy_set, toy_store, tmp_path):
    rows = [f"{photo.name},a square" for photo in sorted(toy_set.glob("*.png"))]
    (tmp_path / "mine.csv").write_text("\n".join(["image,caption", *rows, ",a caption of no photo"]))
    options = ["--features", toy_store, "--out", tmp_path / "run", "--max-steps=1", *TINY_SETTINGS]
    outcome = cli("train", tmp_path / "mine.csv", *options)
    assert outcome.status == 1, outcome.err
    assert (tmp_path / "run/model.safetensors").is_file()


def test_the_scorers_tokens_refuse_captions_without_spaces(cli, toy_set, tmp_path):
    rows = [f"{photo.name},一只棕色的狗躺在沙发上" for photo in toy_set.glob("*.png")]
    (tmp_path / "mine.csv").write_text("\n".join(["image,caption", *rows]), encoding="utf-8")
    cli("train", tmp_path / "mine.csv", "--out", tmp_path / "run", "--preset=small").refused(
        "segmented", "text=verbatim"
    )


@pytest.mark.slow
def test_a_driver_that_is_too_old_for_torch_is_named_before_any_work(toy_set, tmp_path):
    command = [sys.executable, "-m", "capkit", "train", toy_set, "--out", tmp_path / "run", "--device=cuda"]
    environment = environment_with_driver(tmp_path, 11_000)
    child = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert child.returncode == 2, child.stderr
    assert "install" in child.stderr.lower()
    assert not (tmp_path / "run").exists()
