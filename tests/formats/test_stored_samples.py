"""What each release stored opens, captions and resumes."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import capkit
from capkit.data.store import FeatureStore
from capkit.migrations import format_version
from tests.formats.samples import STORED
from tests.kinds_support import kind_of
from tests.support import CAT

RELEASES = {"0.1.0": STORED / "version_1", "0.2.0": STORED / "release_0_2_0", "0.3.0": STORED / "release_0_3_0"}
NAMES = sorted(photo.name for photo in (STORED / "version_1" / "photos").glob("*.png"))


@pytest.fixture(scope="module", params=RELEASES)
def samples(request):
    return RELEASES[request.param]


def expected(samples, key):
    return json.loads((samples / "expected.json").read_text())[key]


def inputs_of(samples):
    """Return the folder with a release's photos, tower and store. Those after 0.2.0 use that one's."""
    return samples if (samples / "siglip").exists() else RELEASES["0.2.0"]


def photos_of(samples):
    return [inputs_of(samples) / "photos" / name for name in NAMES]


def load_on_torch(samples, folder):
    return capkit.load(samples / folder, "torch", device="cpu", weights=str(inputs_of(samples) / "siglip"))


def assert_as_recorded(captions, recorded, tolerance):
    texts, log_probs = zip(*(recorded[name] for name in NAMES), strict=True)
    assert [caption.text for caption in captions] == list(texts)
    assert [caption.log_prob for caption in captions] == pytest.approx(log_probs, abs=tolerance)


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("folder", ["model", "run"])
def test_a_model_and_a_paused_run_caption_as_they_did(samples, folder):
    captions = load_on_torch(samples, folder).caption(photos_of(samples))
    assert_as_recorded(captions, expected(samples, folder), 1e-3)


def test_a_stores_features_give_the_photos_captions(samples):
    store = FeatureStore(inputs_of(samples) / "features.h5")
    captions = load_on_torch(samples, "model").caption([store[name] for name in NAMES])
    assert_as_recorded(captions, expected(samples, "model"), 1e-2)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("fp16", 0.05), ("int8", 0.2)])
def test_an_export_captions_as_its_model_did(samples, precision, tolerance):
    model = capkit.load(samples / "export", device="cpu", precision=precision)
    assert_as_recorded(model.caption(photos_of(samples)), expected(samples, "model"), tolerance)


def test_a_stored_classifier_still_tells_kinds_apart():
    samples = RELEASES["0.2.0"]
    captions = load_on_torch(samples, "model_with_kinds").caption(photos_of(samples))
    assert [caption.kind for caption in captions] == [kind_of(name) for name in NAMES]


def test_eval_takes_a_store_beside_its_photos(cli, samples):
    options = ["--model", samples / "export", "--split=all", "--device=cpu", "--no-meteor", "--json"]
    inputs = inputs_of(samples)
    from_photos = cli("eval", inputs / "photos", *options).succeeded()
    from_store = cli("eval", inputs / "photos", *options, "--features", inputs / "features.h5").succeeded()
    assert json.loads(from_store)["photos"] == len(NAMES)
    assert json.loads(from_store)["scores"] == json.loads(from_photos)["scores"]


@pytest.mark.parametrize("name", ["table.csv", "table.jsonl"])
def test_a_stored_table_keeps_its_edit_and_follows_a_renamed_photo(cli, tmp_path, monkeypatch, name):
    samples = RELEASES["0.2.0"]
    photos = shutil.copytree(samples / "photos", tmp_path / "photos")
    table = Path(shutil.copy(samples / name, tmp_path))
    (photos / "00-red.png").rename(photos / "renamed.png")
    shutil.copy(CAT, photos / "01-green.png")
    monkeypatch.chdir(tmp_path)

    outcome = cli("caption", "photos", "--model", samples / "export", "--device=cpu", "--out", name, "--update")

    outcome.succeeded()
    rows = list(csv.DictReader(table.read_text().splitlines())) if name == "table.csv" else read_json_lines(table)
    by_photo = {row["image"]: row for row in rows}
    assert len(rows) == len(NAMES)
    assert by_photo["photos/renamed.png"]["caption"] == "my own words"
    assert float(by_photo["photos/02-blue.png"]["log_prob"]) == -0.9136
    assert float(by_photo["photos/01-green.png"]["log_prob"]) != -0.5973


@pytest.mark.parametrize("name", ["table.csv", "table.jsonl", "photos/02-blue.png.xmp", "photos/02-blue.txt"])
def test_capkits_own_captions_and_keywords_are_known_as_its_own_and_renewed(cli, tmp_path, monkeypatch, name):
    samples = RELEASES["0.3.0"]
    monkeypatch.chdir(tmp_path)
    shutil.copytree(samples / "photos", "photos")
    shutil.copy(samples / name, name)
    shutil.copy(inputs_of(samples) / "photos" / "03-yellow.png", "photos/02-blue.png")
    options = {".xmp": ["--xmp"], ".txt": ["--sidecar"]}.get(Path(name).suffix, ["--update", "--out", name])
    model = ["--model", samples / "model_with_names", "--weights", inputs_of(samples) / "siglip", "--runtime=torch"]

    cli("caption", "photos", *model, "--device=cpu", *options).succeeded()

    text = Path(name).read_text().replace("02-blue.png", "")
    assert "a yellow square on grey" in text
    assert "blue" not in text
    assert ("my own words" in text) == name.startswith("table")


def data_of(samples):
    """Return the arguments that name the data set of a release's run."""
    if (samples / "taught.csv").exists():
        return [samples / "taught.csv", "--images", inputs_of(samples) / "photos"]
    return [samples / "photos"]


@pytest.fixture(scope="module")
def resumed(cli, samples, tmp_path_factory):
    run = shutil.copytree(samples / "run", tmp_path_factory.mktemp("resumed") / "run")
    options = ["--config", samples / "settings.toml", "--weights", inputs_of(samples) / "siglip", "--device=cpu"]
    if (samples / "model_with_names").exists():
        options += ["--from", samples / "model_with_names", "--features", inputs_of(samples) / "features.h5"]
    outcome = cli("train", *data_of(samples), "--out", run, *options)
    outcome.succeeded()
    assert "Resuming after step" in outcome.err
    return run


def test_a_paused_run_goes_on_as_it_would_have(samples, resumed):
    log = read_json_lines(resumed / "log.jsonl")
    recorded = expected(samples, "log")
    assert [(entry["stage"], entry["step"]) for entry in log] == [(entry["stage"], entry["step"]) for entry in recorded]
    losses = [entry["loss"] for entry in log if "loss" in entry]
    assert losses == pytest.approx([entry["loss"] for entry in recorded if "loss" in entry], rel=0.02, abs=1e-3)


@pytest.mark.parametrize("split", ["val", "test"])
def test_a_run_keeps_the_splits_that_were_drawn_for_it(cli, samples, resumed, tmp_path, split):
    options = ["--weights", inputs_of(samples) / "siglip", "--runtime=torch", "--device=cpu", "--no-meteor"]
    options += ["--model", resumed, "--split", split, "--per-image", tmp_path / "scores.jsonl"]
    cli("eval", *data_of(samples), *options).succeeded()
    assert sorted(row["image"] for row in read_json_lines(tmp_path / "scores.jsonl")) == expected(samples, split)


def test_the_export_and_the_model_that_other_tests_use_are_in_todays_format(sample_export, sample_model):
    for kind, file in (("export", sample_export / "manifest.json"), ("model", sample_model / "config.json")):
        assert json.loads(file.read_text())["format_version"] == format_version(kind), "see make_samples.py"
