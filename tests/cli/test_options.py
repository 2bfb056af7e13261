"""An option is used or refused: every option of every command, in each situation, changes what the command does."""

import contextlib
import json
import re
import shlex
import shutil
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import typer.main

from capkit.cli.app import app
from tests.conftest import LATEST_SAMPLES, SAMPLES

# Each runs in a folder of its own, which holds the files that the `workspace` fixture makes.
SITUATIONS = {
    "caption": "caption photos/00-red.png --model export --device cpu --precision fp32 --format jsonl",
    "caption to a file": "caption photos --model export --device cpu --precision fp32 --out all.jsonl",
    "eval": "eval photos --model export --device cpu --precision fp32 --split all --no-meteor",
    "eval of features": "eval photos --model export --device cpu --split all --no-meteor --features features.h5",
    "eval of results": "eval photos --results red.json --split all --no-meteor",
    "compare": "compare export red.json --data photos --device cpu --precision fp32 --split all --no-meteor",
    "compare results": "compare blue.json red.json --data photos --split all --no-meteor",
    "extract": "extract photos --out new.h5 --weights siglip --runtime torch --device cpu",
    "train": "train photos --features features.h5 --config settings.toml --max-steps 1 --device cpu",
    "export": "export --model export --out copy",
    "serve": "serve --model export --device cpu --precision fp32 --port 0",
    "bench latency": "bench latency --model export --device cpu --precision fp32 --seconds 0",
    "bench throughput": "bench throughput --model export --device cpu --precision fp32 --batch 1 --seconds 0",
    "bench train": "bench train --model model --preset small --set scst.epochs=0 --batch 2 --device cpu --seconds 0",
}
# A value for each option that no situation has. Where an option's effect cannot be seen, such as the batch size's, the
# value is one that cannot be honoured, so that only ignoring it would leave the outcome as it was.
VALUES = {
    "--alternatives": "2",
    "--api-key": "a-key-for-the-test",
    "--arch": "sm80",
    "--attention": "attention.png",
    "--ban": "red",
    "--batch": "65",
    "--beam": "3",
    "--chart": "chart.svg",
    "--classes": "words.txt",
    "--columns": "caption=no such column",
    "--config": "words.txt",
    "--data": "missing",
    "--device": "cuda:99",
    "--extractor": "resnet",
    "--features": "missing.h5",
    "--format": "csv",
    "--fps": "2",
    "--from": "model",
    "--host": "0.0.0.0",  # refused without a key
    "--images": "empty",
    "--label-vectors": "siglip",
    "--lexicon": "lexicon.dic",
    "--max-batch": "3",
    "--max-queue": "3",
    "--max-steps": "2",
    "--max-upload-mb": "1",
    "--max-words": "3",
    "--min-confidence": "0.99",
    "--min-words": "6",
    "--model": "missing",
    "--names": "words.txt",
    "--out": "other.csv",
    "--paths-from": "words.txt",
    "--per-image": "scores.jsonl",
    "--port": "65536",
    "--precision": "int8",
    "--prefix": "the box",
    "--preset": "no-such-preset",
    "--ray-address": "auto",  # refused without --ray
    "--report": "report.html",
    "--request-log": "requests.jsonl",
    "--results": "blue.json",
    "--runtime": "fused",
    "--save-results": "saved.json",
    "--set": "vision.regions=7",
    "--shard": "1/2",
    "--sidecar-suffix": ".caption",
    "--split": "val",
    "--style": "sentence",
    "--submission": "mine.zip",
    "--text-bank": "words.txt",
    "--extra-captions": "words.txt",
    "--top": "1",
    "--weights": "empty",
}
# `caption` must use these, and may not pass by refusing them.
MUST_WORK = {"--ban", "--prefix", "--min-words", "--max-words", "--alternatives", "--style", "--precision"}
# Their effect is on time alone, or needs Java, TensorRT or Ray and is tested with those.
EXEMPT = {"--seconds", "--workers", "--meteor", "--trt", "--ray", "--help"}
# These act only on an output that exists, and an extractor takes any batch.
EXEMPT_IN = {"caption to a file": {"--update", "--overwrite"}, "export": {"--overwrite"}, "extract": {"--batch"}}


def command_named(words):
    command = typer.main.get_command(app)
    for word in words:
        command = getattr(command, "commands", {}).get(word, command)
    return command


def options_of(situation):
    command = command_named(shlex.split(SITUATIONS[situation])[:2])
    exempt = EXEMPT | EXEMPT_IN.get(situation, set())
    return [option for option in command.params if option.opts[0].startswith("--") and option.opts[0] not in exempt]


def with_option(words, option):
    """Add an option to a command line, in place of any value that it has there."""
    name = option.opts[0]
    if option.is_flag:
        return [*words, name]
    if name in words and name != "--set":
        place = words.index(name)
        words = words[:place] + words[place + 2 :]
    return [*words, name, VALUES[name]]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    for name in ("export", "model"):
        (folder / name).symlink_to(LATEST_SAMPLES / name)
    for name in ("siglip", "features.h5", "settings.toml"):
        (folder / name).symlink_to(SAMPLES / name)
    shutil.copytree(SAMPLES / "photos", folder / "photos")
    (folder / "empty").mkdir()
    (folder / "words.txt").write_text("red\nblue\n")
    (folder / "lexicon.dic").write_text("%\n1\tcolour\n%\nred\t1\n")
    for colour, caption in {"red": "a red square", "blue": "the box is blue"}.items():
        results = [{"image_id": photo.name, "caption": caption} for photo in folder.glob("photos/*.png")]
        (folder / f"{colour}.json").write_text(json.dumps(results))
    return folder


class ServerThatEnds:
    """Prints what it was given, in place of serving."""

    url = "nowhere"

    def __init__(self, model, listener, options):
        print(model.key, options.api_key, options.max_upload_mb, options.max_queue, options.request_log)

    def run(self):
        pass


@pytest.fixture(scope="module")
def outcome_of(cli, workspace):
    def run(words):
        with tempfile.TemporaryDirectory() as scratch:
            folder = shutil.copytree(workspace, Path(scratch, "here"), symlinks=True)
            with (
                contextlib.chdir(folder),
                mock.patch("capkit.serve.server.Server", ServerThatEnds),
                mock.patch("signal.signal"),
            ):
                status, out, _ = cli(*words)
                files = {str(file): file for file in Path().rglob("*") if "tensorboard" not in file.parts}
                texts = {name: file.read_text() for name, file in files.items() if file.suffix in (".json", ".jsonl")}
        if words[0] == "bench":
            out = re.sub(r" +\d+\.\d+| +\d+%", "", out)  # times differ from run to run
        return status, out, sorted(files), str(sorted(texts.items())).replace(scratch, "")

    return run


@pytest.fixture(scope="module")
def plain_outcome(outcome_of):
    @cache
    def run(situation):
        words = shlex.split(SITUATIONS[situation])
        outcome = outcome_of(words)
        assert outcome[0] == 0
        assert outcome_of(words) == outcome, "any option would seem to change an outcome that does not repeat"
        return outcome

    return run


@pytest.mark.parametrize(
    ("situation", "option"),
    [
        pytest.param(situation, option, id=f"{situation} {option.opts[0]}")
        for situation in SITUATIONS
        for option in options_of(situation)
    ],
)
def test_an_option_is_used_or_refused(plain_outcome, outcome_of, situation, option):
    words = with_option(shlex.split(SITUATIONS[situation]), option)
    outcome = outcome_of(words)
    assert outcome != plain_outcome(situation)
    if option.opts[0] in MUST_WORK and situation.startswith("caption"):
        assert outcome[0] == 0


def test_every_command_has_a_situation():
    root = typer.main.get_command(app)
    names = {*root.commands, *(f"bench {name}" for name in root.commands["bench"].commands)}
    assert names - {"bench", "info"} <= SITUATIONS.keys()
