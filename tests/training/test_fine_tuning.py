"""Runs that start from a model, and when that is the default. The toy run stands in for the bundled model."""

import json
import shutil
from unittest import mock

import pytest
import torch

import capkit
from capkit.config import BUNDLED_MODEL, read_config
from capkit.data.dataset import read_dataset
from capkit.data.store import FeatureStore
from capkit.errors import CapkitError
from capkit.models.storage import load_model, read_tensors, save_model
from capkit.runtime.options import LoadOptions
from capkit.training.job import plan_job
from capkit.training.loop import Trainer
from capkit.training.options import Options
from capkit.training.recipe import PRESETS
from capkit.training.run_record import read_record
from tests.formats.samples import STORED
from tests.support import SHARED, log_of, needs_shared, tiny_model, write_tiny_siglip
from tests.training.helpers import assert_same_checkpoint, rewrite_captions, settings


@pytest.fixture
def bundled(toy_run, tmp_path):
    folder = tmp_path / "bundled"
    save_model(load_model(toy_run), folder)
    with (
        mock.patch("capkit.training.job.BUNDLED_MODEL", folder),
        mock.patch("capkit.training.run.BUNDLED_MODEL", folder),
    ):
        yield folder


@pytest.fixture
def tune(cli, toy_set, toy_store, tmp_path):
    """Train on the toy set's features, with "zorb" in place of "square"."""
    file = rewrite_captions(
        toy_set, tmp_path / "zorbs.json", lambda text: text.replace("square", "zorb").lower().rstrip(".")
    )
    return lambda out, *more: cli("train", file, "--features", toy_store, "--out", out, "--device=cpu", *more)


def test_a_small_set_starts_from_the_bundled_model_and_learns_its_new_word(bundled, tune, tmp_path):
    outcome = tune(tmp_path / "run")
    out = outcome.succeeded()
    assert "Fine-tuning the bundled model (LREGT) with siglip2_fast features" in outcome.err
    assert "    before: a red square on grey\n    after:  a red zorb on grey\n" in out
    scores = log_of(tmp_path / "run", "val_cider")
    assert f"val CIDEr {scores[-1]:.1f}, from {scores[0]:.1f} before training" in out
    config = read_config(tmp_path / "run")
    assert config.vocabulary == (*read_config(bundled).vocabulary, "zorb")


@pytest.mark.parametrize("from_a_store", [True, False])
def test_the_bundled_model_also_learns_from_siglip2(bundled, cli, toy_set, tiny_siglip, tmp_path, from_a_store):
    options = ["--extractor=siglip2", "--weights", tiny_siglip]
    if from_a_store:
        cli("extract", toy_set, "--out", tmp_path / "full.h5", *options, "--runtime=torch", "--device=cpu").succeeded()
        options = ["--features", tmp_path / "full.h5"]
        store = FeatureStore(tmp_path / "full.h5")
        assert capkit.load(bundled, "torch", device="cpu").caption(store[store.names[0]]).text == "a red square on grey"
    outcome = cli("train", toy_set, "--out", tmp_path / "run", "--device=cpu", "--max-steps=1", *options)
    outcome.succeeded()
    assert "Fine-tuning the bundled model" in outcome.err
    assert read_config(tmp_path / "run").extractor.name == "siglip2"


def test_a_new_word_starts_as_the_word_that_it_stands_in_for(bundled, tune, tmp_path):
    tune(tmp_path / "run", "--max-steps=1").succeeded()
    embeddings = read_tensors(tmp_path / "run" / "model.safetensors")["embedding.weight"].float()
    nearest = torch.cosine_similarity(embeddings[:-1], embeddings[-1:]).argmax()
    assert read_config(tmp_path / "run").vocabulary[nearest] == "square"


def test_only_the_new_words_move_at_their_own_rate(bundled, tune, tmp_path):
    options = [*settings("xe.learning_rate=1e-4", "xe.average_decay=0", "save_precision=fp32"), "--max-steps=1"]
    tune(tmp_path / "fast", *options).succeeded()
    tune(tmp_path / "plain", *options, "--set=xe.new_word_rate=1e-4").succeeded()
    fast, plain = (read_tensors(tmp_path / run / "model.safetensors")["embedding.weight"] for run in ("fast", "plain"))
    assert torch.equal(fast[:-1], plain[:-1])
    assert (fast[-1] - plain[-1]).abs().max() == pytest.approx(1e-2 - 1e-4, rel=0.01)  # Adam's first step is the rate


def replace_by_a_later_release(bundled):
    """Give the bundled model another architecture, vocabulary and features, and a record of other training photos."""
    save_model(tiny_model(), bundled)
    (bundled / "splits.json").write_text("not to be read")


@pytest.mark.parametrize("named", [False, True], ids=["by default", "with --from"])
def test_a_run_resumes_exactly_even_after_the_bundled_model_has_changed(bundled, tune, tmp_path, named):
    options = ["--from", bundled, "--preset=small"] if named else []
    tune(tmp_path / "whole", *options, "--max-steps=4").succeeded()
    tune(tmp_path / "paused", *options, "--max-steps=3").succeeded()
    replace_by_a_later_release(bundled)
    assert "Resuming after step 3" in tune(tmp_path / "paused", *options, "--max-steps=4").err
    assert_same_checkpoint(tmp_path / "paused", tmp_path / "whole")


@pytest.mark.parametrize("can_validate", [True, False])
def test_a_run_killed_before_its_first_checkpoint_has_its_own_copy_of_the_bundled_model(
    bundled, tune, tmp_path, can_validate
):
    options = ["--set=save_precision=fp32", "--max-steps=2"]
    with mock.patch.object(Trainer, "can_validate", can_validate):
        tune(tmp_path / "whole", *options).succeeded()
        with mock.patch.object(Trainer, "_run_stage", side_effect=CapkitError("killed")):
            tune(tmp_path / "killed", *options).refused("killed")
        replace_by_a_later_release(bundled)
        tune(tmp_path / "killed", *options).succeeded()
    assert_same_checkpoint(tmp_path / "killed", tmp_path / "whole")

    (tmp_path / "killed/model.safetensors").unlink()
    tune(tmp_path / "killed", *options).refused("began from an earlier release's bundled model")


def test_a_first_release_run_is_known_to_have_begun_from_the_bundled_model(tmp_path):
    record = json.loads((STORED / "version_1/run/run.json").read_text())
    for start in (None, "88d500543c7a22734bd8fca724a62623a2c1cbdeccb311dba14f6c6c9f17faff"):
        (tmp_path / "run.json").write_text(json.dumps(record | {"start": start}))
        assert read_record(tmp_path).from_bundled == bool(start)


def test_a_run_goes_on_by_its_recorded_recipe_whatever_the_presets_have_become(bundled, tune, tmp_path):
    tune(tmp_path / "whole", "--set=seed=3", "--max-steps=2").succeeded()
    tune(tmp_path / "run", "--set=seed=3", "--max-steps=1").succeeded()
    with mock.patch.dict(PRESETS, {"fine-tune": PRESETS["lregt"]}):
        assert "Resuming after step 1" in tune(tmp_path / "run", "--max-steps=2").err
    assert_same_checkpoint(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize(
    ("options", "starts_from_bundled"),
    [
        ({}, True),
        ({"extractor": "siglip2", "settings": ["xe.epochs=2", "model.max_length=30", "model.dropout=0"]}, True),
        ({"preset": "fine-tune"}, True),
        ({"preset": "small"}, False),
        ({"extractor": "resnet"}, False),
        ({"settings": ["model.width=64"]}, False),
        ({"settings": ["pretrained_words=true"]}, False),
    ],
    ids=str,
)
def test_options_that_the_bundled_model_cannot_serve_train_from_scratch(
    bundled, toy_set, tmp_path, options, starts_from_bundled
):
    job = plan_job(Options(toy_set, tmp_path / "run", **options))
    assert (job.start, job.preset) == ((bundled, "fine-tune") if starts_from_bundled else (None, "small"))


def test_a_copy_of_the_bundled_models_extractor_serves_and_other_weights_do_not(
    bundled, toy_set, tiny_siglip, tmp_path
):
    copy = shutil.copytree(tiny_siglip, tmp_path / "copy")
    other = write_tiny_siglip(tmp_path / "other", seed=1)
    assert plan_job(Options(toy_set, tmp_path / "run", load=LoadOptions(weights=str(copy)))).start == bundled
    assert plan_job(Options(toy_set, tmp_path / "run", load=LoadOptions(weights=str(other)))).start is None


def test_a_large_set_or_another_extractors_store_trains_from_scratch(toy_set, toy_store, tmp_path):
    assert plan_job(Options(toy_set, tmp_path)).start == BUNDLED_MODEL
    assert plan_job(Options(toy_set, tmp_path, features=[str(toy_store)])).start is None
    with mock.patch("capkit.training.job.SMALL_SET", 32):
        assert plan_job(Options(toy_set, tmp_path)).start is None


def test_captions_longer_than_the_starting_models_are_taken_whole(cli, toy_run, toy_set, toy_store, tmp_path):
    file = rewrite_captions(
        toy_set, tmp_path / "long.json", lambda text: f"{text.lower().rstrip('.')} that lies flat and still"
    )
    options = ["--from", toy_run, "--features", toy_store, "--out", tmp_path / "run"]
    outcome = cli("train", file, *options, "--set=xe.learning_rate=0.003", "--set=xe.epochs=16")
    assert "(0 cut to 11 tokens)" in outcome.err
    assert "before: a red square on grey\n    after:  a red square on grey that lies flat and still" in outcome.out


def test_a_run_that_never_beats_its_starting_model_says_so_and_fails_at_its_end(train, toy_run, tmp_path):
    ruinous = ["--from", toy_run, "--preset=small", *settings("xe.learning_rate=1", "xe.schedule=constant")]
    paused = train(tmp_path, *ruinous, "--set=xe.epochs=1", "--max-steps=2")
    assert "No epoch beat the starting model" in paused.succeeded()
    assert "Paused after step 2" in paused.err
    train(tmp_path, *ruinous, "--set=xe.epochs=1").refused("learned nothing", "no epoch beat")


def test_a_tuned_run_remembers_what_its_starting_model_trained_on(cli, toy_run, toy_set, toy_store, tmp_path):
    content = json.loads((toy_set / "dataset.json").read_text())
    images = content["images"]
    later_set = [{**image, "split": "train" if image["split"] == "test" else "val"} for image in images[32:]]
    (tmp_path / "later.json").write_text(json.dumps({"images": later_set}))
    options = ["--images", toy_set, "--features", toy_store, "--from", toy_run, "--max-steps=1"]
    cli("train", tmp_path / "later.json", "--out", tmp_path / "run", *options).succeeded()

    (tmp_path / "all.json").write_text(json.dumps({"images": [{**image, "split": "test"} for image in images]}))
    unseen = read_dataset(tmp_path / "all.json", toy_set, splits_of=tmp_path / "run").split("test")
    assert [photo.name for photo in unseen] == [image["filename"] for image in images[32:40]]


@pytest.mark.slow
def test_photos_are_extracted_as_the_model_needs_and_a_damaged_one_must_be_replaced(cli, toy_run, toy_set, tmp_path):
    photos = shutil.copytree(toy_set, tmp_path / "photos")
    rewrite_captions(toy_set, photos / "dataset.json", lambda text: text.replace("square", "carré").lower().rstrip("."))
    (photos / "val-00-red.png").write_text("cut off")
    command = ["train", photos, "--from", toy_run, "--out", tmp_path / "run", "--device=cpu"]
    cli(*command).refused("val-00-red.png", "Replace them")
    shutil.copy(toy_set / "val-00-red.png", photos)
    cli(*command).succeeded()
    out = cli("caption", photos / "test-00-red.png", "--model", tmp_path / "run", "--runtime=torch").succeeded()
    assert out == "a red carré on grey\n"


@needs_shared
def test_flickr8ks_sample_trains_until_it_has_learned_with_room_for_its_captions(tmp_path):
    job = plan_job(Options(SHARED / "flickr8k-sample", tmp_path))
    assert job.start == BUNDLED_MODEL
    assert job.recipe.xe.until_learned
    assert job.recipe.model.max_length > read_config(BUNDLED_MODEL).architecture.max_length
