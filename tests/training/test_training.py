"""Whole runs from scratch: what they learn, log and record."""

import json
import shutil
from unittest import mock

import pytest

from capkit.config import read_config
from capkit.data.store import FeatureStore
from capkit.models.storage import read_notes
from capkit.training.outcome import captions_follow_photos
from tests.support import CAT, TINY_SETTINGS, log_of
from tests.training.helpers import settings


def test_training_learns_and_keeps_its_best_model(toy_run):
    losses = log_of(toy_run, "loss")
    assert losses[-1] < losses[0] / 2
    assert float(read_notes(toy_run / "model.safetensors")["val_cider"]) == max(log_of(toy_run, "val_cider"))
    assert log_of(toy_run, "samples")[-1]["val-00-red.png"] == "a red square on grey"


def test_a_sample_caption_is_printed_only_when_it_changes(train, tmp_path):
    outcome = train(tmp_path / "run", "--set=xe.epochs=2", "--set=xe.learning_rate=1e-12")
    assert outcome.err.count("val CIDEr") >= 2
    assert outcome.err.count("  val-00-red.png: ") == 1


def test_tensorboard_gets_the_same_metrics(toy_run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(toy_run / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("xe/loss")] == pytest.approx(log_of(toy_run, "loss"))


def test_the_vocabulary_and_its_capitals_come_from_the_train_split_alone(cli, toy_set, toy_store, tmp_path):
    content = json.loads((toy_set / "dataset.json").read_text())
    for image in content["images"]:
        image["sentences"].append({"raw": f"only in {image['split'].capitalize()}"})
    file = tmp_path / "dataset.json"
    file.write_text(json.dumps(content))
    cli("train", file, "--features", toy_store, "--out", tmp_path / "run", "--max-steps=1", *TINY_SETTINGS).succeeded()
    config = read_config(tmp_path / "run")
    assert {"train", "val", "test"} & set(config.vocabulary) == {"train"}
    assert config.cased_words == ("Train",)


def test_a_missing_photo_is_an_error_before_the_first_step(cli, toy_set, tmp_path):
    photos = shutil.copytree(toy_set, tmp_path / "photos")
    (photos / "train-05-green.png").unlink()
    cli("train", photos, "--out", tmp_path / "run", *TINY_SETTINGS).refused("train-05-green.png is not there")


def test_features_of_a_photo_since_replaced_are_refused(cli, toy_run, toy_set, toy_store, tmp_path):
    photos = shutil.copytree(toy_set, tmp_path / "photos")
    shutil.copy(CAT, photos / "val-00-red.png")
    train = ["train", "--out", tmp_path / "run"]
    evaluate = ["eval", "--split=val", "--runtime=torch", "--model", toy_run]
    for command in (train, evaluate):
        cli(*command, photos, "--features", toy_store).refused("other versions of val-00-red.png")


def test_the_stores_rows_are_looked_up_once(train, tmp_path):
    with mock.patch.object(FeatureStore, "rows", autospec=True, side_effect=FeatureStore.rows) as rows:
        train(tmp_path, "--max-steps=5").succeeded()
    assert [len(call.args[1]) for call in rows.call_args_list if call.args[1]] == [40]


def test_a_run_that_ends_having_learned_nothing_fails(train, tmp_path):
    too_short = "--set=xe.epochs=1"
    train(tmp_path, too_short, "--max-steps=3").succeeded()  # a paused run may yet learn
    train(tmp_path, too_short).refused("learned nothing", "more epochs")


def test_one_caption_for_every_photo_counts_as_nothing_however_well_it_scores():
    references = [["a red square on grey"], ["a blue square on grey"], ["a green box"]] * 3
    assert captions_follow_photos([texts[0] for texts in references], references)
    assert not captions_follow_photos(["a red square on grey"] * 9, references)
    assert captions_follow_photos(["a square"] * 3, [["a square"]] * 3)


def test_bench_train_projects_from_what_it_timed(cli, toy_run):
    report = json.loads(cli("bench", "train", "--model", toy_run, "--seconds=0", "--json").succeeded())
    xe, scst = report["results"]
    assert [(result["stage"], result["batch"]) for result in (xe, scst)] == [("xe", 10), ("scst", 20)]
    hours = 113_287 * (19 / xe["per_second"] + 31 / scst["per_second"]) / 3600
    assert report["projected_hours"] == pytest.approx(hours, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "scst_epochs"), [("precision=bf16", 1), ("compile=true", 0)])
def test_faster_arithmetic_gives_nearly_the_same_loss(train, tmp_path, setting, scst_epochs):
    common = settings("model.dropout=0", "xe.epochs=1", f"scst.epochs={scst_epochs}")
    with mock.patch("capkit.training.outcome.captions_follow_photos", return_value=True):
        train(tmp_path / "plain", *common).succeeded()
        train(tmp_path / "fast", *common, "--set", setting).succeeded()
    assert log_of(tmp_path / "fast", "loss") == pytest.approx(log_of(tmp_path / "plain", "loss"), rel=0.03)
