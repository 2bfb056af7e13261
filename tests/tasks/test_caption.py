"""`capkit caption`: its inputs, its rows and its options. tests/jobs has the files that it keeps."""

import csv
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from capkit import CapkitError, DecodingOptions
from capkit.tasks.caption import caption
from capkit.utils.devices import gpus
from tests.kinds_support import copy_with_kinds
from tests.media.support import encode, square, write_squares, write_video

ROOT = Path(__file__).parents[2]
RED = "a red square on grey"
BLUE = "a blue square on grey"


@pytest.fixture
def run(cli, sample_export, tmp_path, monkeypatch):
    """Run the command in a folder that holds photos/a.png, which is red, and photos/b.png, which is blue."""
    write_squares(tmp_path / "photos", {"a.png": "red", "b.png": "blue"})
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: cli("caption", *arguments, "--model", sample_export)


def rows_of(json_lines):
    return [json.loads(line) for line in json_lines.splitlines()]


def test_one_photo_prints_just_its_caption_and_names_the_model(cli, run, sample_export, monkeypatch):
    monkeypatch.setenv("CAPKIT_MODEL", str(sample_export))
    outcome = cli("caption", "photos/b.png", "--device=cpu")
    assert outcome.succeeded() == f"{BLUE}\n"
    assert f"{sample_export} with onnx" in outcome.err


def test_a_folder_is_captioned_in_order_with_names_as_typed(run):
    write_squares(Path("photos"), {"[bold]c[red].PNG": "red", "sub folder/猫.png": "blue", ".hidden/d.png": "red"})
    assert run("photos").succeeded().splitlines() == [
        f"photos/[bold]c[red].PNG\t{RED}",
        f"photos/a.png\t{RED}",
        f"photos/b.png\t{BLUE}",
        f"photos/sub folder/猫.png\t{BLUE}",
    ]


def test_the_function_returns_rows_and_prints_nothing(sample_export, tmp_path, capsys):
    write_squares(tmp_path, {"a.png": "red"})
    result = caption([tmp_path / "a.png", tmp_path / "gone.png"], sample_export)
    assert [row.caption for row in result.rows] == [RED, None]
    assert (result.captioned, result.failures) == (1, result.rows[1:])
    assert capsys.readouterr().out == ""


def test_the_function_takes_the_commands_options_as_keywords_or_as_records(sample_export, sample_photos, tmp_path):
    photo = sample_photos / "00-red.png"
    caption(photo, sample_export, out=str(tmp_path / "o.txt"), style="sentence", device="cpu", precision="fp32")
    assert (tmp_path / "o.txt").read_text() == "A red square on grey.\n"
    [row] = caption(photo, sample_export, decoding=DecodingOptions(style="sentence"), ban="red").rows
    assert row.caption.endswith(".")
    assert "red" not in row.caption
    with pytest.raises(CapkitError, match="bf16"):
        caption(photo, sample_export, device="cpu", precision="bf16")


@pytest.mark.parametrize(("taught", "marks"), [([], [False, True]), (["logo"], [False, False])])
def test_a_picture_that_is_only_named_is_marked_for_review(cli, run, sample_export, taught, marks):
    copy_with_kinds(sample_export, Path("export"), taught=taught)
    rows = rows_of(cli("caption", "photos", "--model=export", "--format=jsonl", "--min-confidence=0").succeeded())
    assert [row["kind"] for row in rows] == ["photo", "logo"]
    assert [row["review"] for row in rows] == marks


def test_every_input_gets_a_row_in_its_place(run):
    Path("photos/a2.jpg").write_text("not a photo")
    Path("photos/logo.svg").write_text("<svg/>")
    Path("empty").mkdir()
    outcome = run("gone.jpg", "photos", "empty", "--format=jsonl", "--batch=2")
    assert outcome.status == 1
    assert [(row["image"], row.get("caption") or row["error"][-14:]) for row in rows_of(outcome.out)] == [
        ("gone.jpg", " or directory."),
        ("photos/a.png", RED),
        ("photos/a2.jpg", "EIF, JPEG XL)."),
        ("photos/b.png", BLUE),
        ("photos/logo.svg", "s. Convert it."),
        ("empty", "lds no photos."),
    ]
    assert outcome.err.count("Cannot read") == 3


def test_nothing_to_caption_is_status_two_and_leaves_no_file(run):
    run("gone.jpg", "--out=o.csv").refused("gone.jpg: No such file")
    assert list(Path().iterdir()) == [Path("photos")]


def test_confidence_marks_rows_for_review_and_drops_none(run):
    rows = rows_of(run("photos", "--format=jsonl").succeeded())
    confidences = [row["confidence"] for row in rows]
    assert confidences == pytest.approx(
        [math.exp(row["log_prob"] / 6) for row in rows], abs=1e-3
    )  # five words and the end
    threshold = f"--min-confidence={sum(confidences) / 2}"
    is_lower = [confidence < max(confidences) for confidence in confidences]
    table = csv.DictReader(run("photos", "--format=csv", threshold).succeeded().splitlines())
    assert [row["review"] == "true" for row in table] == is_lower
    assert [line.endswith("\treview") for line in run("photos", threshold).succeeded().splitlines()] == is_lower
    assert sum(is_lower) == 1


@pytest.mark.parametrize(
    "names", [["mon/1.png", "mon/2.png", "tue/1.png"], [f"{number:012}.png" for number in (1, 2, 3)]]
)
def test_coco_output_is_scored_against_each_photos_own_captions(cli, run, names):
    colours = dict(zip(names, ["red", "yellow", "blue"], strict=True))
    write_squares(Path("set"), colours)
    lines = [f"{name},a {colour} square on grey" for name, colour in colours.items()]
    Path("set/captions.csv").write_text("\n".join(["image,caption", *lines]))
    run("set", "--out=all.json").succeeded()
    assert len({result["image_id"] for result in json.loads(Path("all.json").read_text())}) == 3
    report = json.loads(cli("eval", "set", "--results=all.json", "--no-meteor", "--json").succeeded())
    assert report["scores"]["BLEU-4"] == pytest.approx(100)


def test_timed_captions_as_json_lines_and_webvtt(run):
    write_video(Path("film.MP4"), ["red", "yellow", "blue"])
    rows = rows_of(run("film.MP4", "--format=jsonl").succeeded())
    timed = [(row["start"], row["end"], row["caption"].split()[1]) for row in rows]
    assert timed == [(0, 1, "red"), (1, 2, "yellow"), (2, 3, "blue")]
    run("film.MP4", "--fps=0.5", "--out=film.vtt").succeeded()
    assert Path("film.vtt").read_text() == (
        f"WEBVTT\n\n00:00:00.000 --> 00:00:02.000\n{RED}\n\n00:00:02.000 --> 00:00:03.000\n{BLUE}\n"
    )


def test_a_video_that_is_cut_off_ends_in_an_error_row(run):
    film = write_video(Path("film.mkv"), ["red"] * 8)
    film.write_bytes(film.read_bytes()[: film.stat().st_size * 2 // 3])
    outcome = run(film, "--format=jsonl")
    *captioned, last = rows_of(outcome.out)
    assert outcome.status == 1
    assert {row["caption"] for row in captioned} == {RED}
    assert "cut off" in last["error"]


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("photos --out=o.arrow", "does not write .arrow"),
        ("photos --out=o.xlsx", ".csv"),
        ("photos --out=o.csv --format=jsonl", "suggests csv"),
        ("photos --format=yaml", "no format named"),
        ("photos --format=vtt", "one video"),
        ("film.mp4 --format=coco", "for photos"),
        ("photos --fps=2", "--fps is for videos"),
        ("film.mp4 --fps=nan", "--fps must be"),
        ("photos --overwrite", "nothing to replace"),
        ("photos --update", "needs --out"),
        ("photos --update --out=o.html", "CSV or JSON lines"),
        ("photos --update --out=o.csv --overwrite", "one of them"),
        ("photos --update --out=o.csv --sidecar", "one after the other"),
        ("- --update --out=o.csv", "standard input"),
        ("- -", "once"),
        ("photos --sidecar-suffix=.caption", "Pass --sidecar"),
        ("photos --sidecar --sidecar-suffix=.PNG", "plain text"),
        ("photos --sidecar --sidecar-suffix=/../x", "plain text"),
        ("photos --sidecar --out=photos/a.txt", "side-car"),
        ("film.mp4 --sidecar", "not for videos"),
        ("film.mp4 --xmp", "not for videos"),
        ("photos --xmp --update --out=o.csv", "one after the other"),
        ("photos/a.png --format=text --out=photos/a.xmp", "does not write .xmp"),
        ("photos --min-confidence=70", "from 0 to 1"),
        ("photos --min-confidence=0.5 --format=coco", "no place"),
        ("photos --attention=look.png", "one photo"),
        ("photos/a.png --attention=look.gif", "ends in .png"),
        ("photos/a.png --attention=look.png", "is an export"),
        ("photos/a.png --attention=photos/a.png --overwrite", "is an input"),
    ],
)
def test_an_option_that_cannot_be_used_is_refused_before_anything_is_written(run, arguments, phrase):
    Path("film.mp4").touch()
    before = {path: path.stat().st_mtime_ns for path in Path().rglob("*.*")}
    run(*arguments.split()).refused(phrase)
    assert {path: path.stat().st_mtime_ns for path in Path().rglob("*.*")} == before


def test_torchrun_is_refused(run, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    run("photos").refused("torchrun")


def test_a_wrong_model_folder(cli, run, tmp_path):
    cli("caption", "photos", "--model", tmp_path).refused("not a capkit model", "config.json")
    cli("caption", "photos", "--model", tmp_path / "nowhere").refused("no such folder")


@pytest.mark.skipif(bool(gpus()), reason="needs a machine with no GPU")
@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--runtime=fused"], "NVIDIA GPU"),
        (["--device=cuda"], "no NVIDIA GPU"),
        (["--runtime=onnx", "--precision=bf16"], "not bf16"),
        (["--runtime=fast"], "no runtime named"),
        (["--beam=0"], "beam must be"),
    ],
)
def test_what_cannot_work_here_is_refused(cli, run, sample_model, sample_weights, options, phrase):
    cli("caption", "photos", "--model", sample_model, "--weights", sample_weights, *options).refused(phrase)


def test_another_extractor_of_equal_width_is_refused(cli, run, sample_model, tmp_path):
    from tests.support import write_tiny_siglip

    other = write_tiny_siglip(tmp_path / "other", seed=1)
    outcome = cli("caption", "photos", "--model", sample_model, "--weights", other, "--runtime=torch")
    outcome.refused("not those whose features")


def in_a_child(*arguments, program="from capkit.cli.main import main; main()", **options):
    command = [sys.executable, "-c", program, "caption", *map(str, arguments), "--device=cpu"]
    return subprocess.run(command, cwd=ROOT, stderr=subprocess.PIPE, **{"stdout": subprocess.PIPE} | options)


LIST_HEAVY_IMPORTS = """
import atexit, sys
from capkit.cli.main import main
unused = {"torch", "transformers", "onnx", "av", "pillow_heif", "pylibjxl", "pyarrow", "lxml"}
unused |= {f"capkit.jobs.{name}" for name in ("ray_job", "ray_cluster", "journal", "update", "sidecars", "xmp")}
unused |= {f"capkit.jobs.writers.{name}" for name in ("tables", "contact_sheet")}
atexit.register(lambda: print(unused & sys.modules.keys()))
main()
"""


def test_standard_input_is_captioned_without_heavy_imports(sample_export):
    child = in_a_child("-", "--model", sample_export, program=LIST_HEAVY_IMPORTS, input=encode(square("red"), "PNG"))
    assert child.stdout.decode() == f"{RED}\nset()\n"


@pytest.mark.slow
def test_a_model_whose_graphs_are_cached_needs_no_torch(cli, toy_run, toy_set):
    photo = toy_set / "test-00-red.png"
    cli("caption", photo, "--model", toy_run, "--device=cpu").succeeded()  # fills the cache
    assert in_a_child(photo, "--model", toy_run, program=LIST_HEAVY_IMPORTS).stdout.decode() == f"{RED}\nset()\n"


def test_a_closed_pipe_is_no_error_to_report(sample_export, sample_photos):
    reader, writer = os.pipe()
    os.close(reader)
    child = in_a_child(sample_photos, "--model", sample_export, stdout=writer)
    os.close(writer)
    assert [line.split()[0] for line in child.stderr.splitlines()] == [b"Using"]


@pytest.mark.slow
def test_an_unreachable_hub_is_one_message(sample_model, sample_photos, tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    arguments = (sample_photos, "--model", sample_model, "--weights=some/name", "--runtime=torch")
    child = in_a_child(*arguments, env=environment, text=True)
    assert child.returncode == 2
    assert child.stderr.splitlines()[-1].startswith("Error: Cannot get some/name from the Hugging Face Hub")
    assert "Traceback" not in child.stderr
