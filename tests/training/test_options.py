"""Every option and setting of `train` is used or refused, and a run folder leaves the user's files alone."""

import shutil

import h5py
import numpy as np
import pytest

from capkit.config import SourceSpec, read_config
from capkit.errors import CapkitError
from capkit.training.options import Options, require_fitting_sources
from capkit.training.recipe import build_recipe
from tests.support import TINY_SETTINGS, write_tiny_siglip


@pytest.mark.parametrize(
    ("option", "phrase"),
    [
        ("--set=model.depth=3", "unknown field `depth`"),
        ("--set=xe.batch=0", "xe.batch"),
        ("--set=xe.learning_rate=nan", "xe.learning_rate"),
        ("--set=model.heads=5", "heads 5"),
        ("--set=xe.epochs=0", "--from"),
        ("--set=x", "KEY"),
        ("--preset=large", "no preset named 'large'"),
        ("--extractor=resnet", "is siglip2_fast, so --extractor resnet cannot apply"),
        ("--extractor=siglip --set=extractor=clip", "Leave one out"),
        ("--set=vision.regions=20", "another vision.regions"),
        ("--set=vision.regions=36", "vision.regions needs an extractor that reads it"),
        ("--classes=classes.txt", "--classes"),
        ("--label-vectors=siglip", "--label-vectors needs --preset semantic"),
        ("--set=xe.extra_share=0.5", "xe.extra_share needs --extra-captions"),
        ("--set=scst.candidates=sample --set=scst.loss=risk", "needs scst.candidates=beam"),
        ("--fps=2", "--fps"),
        ("--images=nowhere", "nowhere"),
        ("--set=max_regions=10", "max_regions needs other tools' regions"),
        ("--set=xe.extractor_rate=0.01", "--features needs an extractor that is not tuned"),
        ("--set=xe.distil=true", "needs a model to start from"),
        ("--set=xe.new_word_rate=0.01", "needs a model to start from"),
        ("--set=xe.schedule=constant --set=xe.warmup_steps=3", "needs xe.schedule=cosine"),
        ("--set=model.encoder=plain --set=model.lgfm=false", "model.lgfm needs model.encoder=lrem"),
        ("--set=model.decoder=plain --set=model.dlgm_levels=1", "needs model.decoder=dmgd"),
        ("--set=model.dlgm_levels=0 --set=model.centred=false", "model.centred needs DLGM"),
        ("--set=model.encoder=plain --set=open_gates=false", "a centred DLGM always starts open"),
        ("--preset=transformer --set=open_gates=true", "needs a model with gates"),
    ],
)
def test_a_wrong_or_unused_option_is_refused_before_any_work(train, tmp_path, option, phrase):
    train(tmp_path / "run", *option.split()).refused(phrase)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("option", "phrase"),
    [
        ("--extractor=resnet", "--extractor resnet cannot apply"),
        ("--set=vision.regions=20", "another vision.regions"),
        ("--set=model.heads=4", "Only dropout and max_length can change"),
        ("--set=model.centred=false", "Only dropout and max_length can change"),
        ("--set=pretrained_words=true", "is trained already"),
        ("--set=open_gates=true", "is trained already"),
        ("--set=bank_size=9", "brings its own tables"),
        ("--label-vectors=siglip", "brings its own tables"),
    ],
)
def test_what_a_starting_model_has_decided_cannot_be_changed(cli, toy_set, toy_run, tmp_path, option, phrase):
    cli("train", toy_set, "--from", toy_run, "--out", tmp_path / "run", option).refused(phrase)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("setting", "phrase"),
    [
        ("xe.keep_tokens={gird=3}", "names gird, and the features have pooled, grid"),
        ("bank_size=9", "needs the context extractor"),
        ("model.texts_per_crop=2", "needs the context extractor"),
    ],
)
def test_a_setting_for_a_source_that_the_features_lack_is_refused(train, tmp_path, setting, phrase):
    train(tmp_path, "--set", setting).refused(phrase)
    assert not list(tmp_path.iterdir())


def test_a_presets_own_keep_tokens_passes_with_a_detector_and_the_users_does_not(tmp_path):
    regions = [SourceSpec("regions", 36, 256, varying=True)]
    recipe = build_recipe("small", [])
    assert "grid" in recipe.xe.keep_tokens
    require_fitting_sources(Options(tmp_path), recipe, regions)
    with pytest.raises(CapkitError, match="names grid"):
        require_fitting_sources(Options(tmp_path, settings=["xe.keep_tokens={grid=24}"]), recipe, regions)


def test_weights_beside_a_store_must_be_its_extractors_and_are_recorded(train, tiny_siglip, tmp_path):
    other = write_tiny_siglip(tmp_path / "other", seed=1)
    train(tmp_path / "run", "--weights", other).refused("are not those")
    copy = shutil.copytree(tiny_siglip, tmp_path / "copy")
    train(tmp_path / "run", "--weights", copy, "--extractor=siglip2_fast", "--max-steps=1").succeeded()
    assert read_config(tmp_path / "run").extractor.parts[0].checkpoint == str(copy)


@pytest.mark.parametrize("option", ["--weights=some/weights", "--extractor=siglip", "--classes=classes.txt"])
def test_other_tools_features_have_no_extractor(cli, toy_set, tmp_path, option):
    with h5py.File(tmp_path / "m2.hdf5", "w") as file:
        file["1_features"] = np.ones((2, 5), np.float32)
    outcome = cli("train", toy_set, "--features", tmp_path / "m2.hdf5", "--out", tmp_path / "run", option)
    outcome.refused(option.lstrip("-").partition("=")[0])
    assert not (tmp_path / "run").exists()


def test_features_left_in_the_folder_serve_only_the_extractor_that_made_them(
    cli, toy_set, toy_store, tiny_siglip, tmp_path
):
    run = tmp_path / "run"
    run.mkdir()
    shutil.copy(toy_store, run / "features.h5")
    command = ["train", toy_set, "--out", run, "--max-steps=1", *TINY_SETTINGS]
    other = write_tiny_siglip(tmp_path / "other", seed=1)
    cli(*command, "--weights", other).refused("features.h5 holds features of siglip", "--features")
    cli(*command, "--weights", tiny_siglip, "--extractor=siglip").refused("this run needs those of siglip,")
    cli(*command, "--weights", tiny_siglip).succeeded()
    assert (run / "features.h5").read_bytes() == toy_store.read_bytes()


def test_features_left_in_the_folder_do_not_stop_the_extractor_from_being_tuned(
    cli, toy_set, toy_store, tiny_siglip, tmp_path
):
    shutil.copy(toy_store, tmp_path / "features.h5")
    options = ["--weights", tiny_siglip, "--set=xe.extractor_rate=0.01", "--max-steps=1"]
    cli("train", toy_set, "--out", tmp_path, *TINY_SETTINGS, *options).succeeded()
    assert read_config(tmp_path).extractor.tuning
    cli("caption", toy_set / "test-00-red.png", "--model", tmp_path, "--runtime=torch").succeeded()


def test_another_run_is_refused_with_what_differs(train, toy_run):
    train(toy_run, "--set=xe.epochs=3").refused("xe.epochs was 16, and is now 3", "--out")
    train(toy_run, "--set=xe.epochs=16", "--preset=lregt").refused("its preset was small")


@pytest.mark.parametrize("name", ["config.json", "run.json", "splits.json", "notes.txt", ".lock"])
def test_a_folder_of_the_users_is_not_taken_over(train, tmp_path, name):
    (tmp_path / name).write_text("mine")
    train(tmp_path).refused(tmp_path)
    assert {entry.name: entry.read_text() for entry in tmp_path.iterdir()} == {name: "mine"}


def test_a_run_removes_only_its_own_half_written_files(train, tmp_path):
    mine = [tmp_path / ".letter.draft", tmp_path / ".notes/.config.json.7.draft", tmp_path / ".plan.txt.7.draft"]
    left_by_a_killed_run = tmp_path / ".checkpoint.safetensors.7.draft"
    for file in (*mine, left_by_a_killed_run):
        file.parent.mkdir(exist_ok=True)
        file.write_text("text")
    train(tmp_path, "--max-steps=1").succeeded()
    assert sorted(tmp_path.rglob("*.draft")) == sorted(mine)
