import pytest

from capkit.errors import CapkitError
from capkit.training.recipe import PRESETS, build_recipe, make_recipe, read_changes
from capkit.training.stages import learning_rate


def test_a_settings_file_and_set_change_the_preset_in_that_order(tmp_path):
    file = tmp_path / "mine.toml"
    file.write_text("seed = 3\n[xe]\nepochs = 2\nbatch = 7\n", encoding="utf-8-sig")
    recipe = make_recipe("small", file, ["xe.batch = 9", "model.encoder=plain"])
    assert (recipe.seed, recipe.xe.epochs, recipe.xe.batch, recipe.model.encoder) == (3, 2, 9, "plain")
    assert (recipe.xe.schedule, recipe.model.width) == ("cosine", 256)


@pytest.mark.parametrize("mapping", [{"xe.batch": 9, "xe.epochs": 2}, {"xe": {"batch": 9, "epochs": 2}}])
def test_a_mapping_gives_what_assignments_do(mapping):
    expected = make_recipe("small", None, ["xe.batch=9", "xe.epochs=2"])
    assert build_recipe("small", read_changes(None, mapping)) == expected


@pytest.mark.parametrize(
    ("assignment", "meant"),
    [("epochs=3", "xe.epochs or scst.epochs"), ("model.widht=64", "model.width"), ("xe.seed=1", "seed")],
)
def test_an_unknown_setting_is_told_the_nearest(assignment, meant):
    with pytest.raises(CapkitError, match=rf"Did you mean {meant}\?"):
        make_recipe("small", None, [assignment])


@pytest.mark.parametrize(("name", "start"), [("deep.json", '{"seed": '), ("deep.toml", "seed = ")])
def test_a_deeply_nested_settings_file_is_refused(tmp_path, name, start):
    (tmp_path / name).write_text(start + "[" * 200_000)
    with pytest.raises(CapkitError, match="Cannot read"):
        make_recipe("small", tmp_path / name)


def test_every_preset_that_builds_lregt_centres_it():
    recipes = [make_recipe(name) for name in PRESETS if name not in ("fine-tune", "lregt-paper")]
    assert [(recipe.model.centred, recipe.open_gates) for recipe in recipes if recipe.model.has_dlgm] == [
        (True, True)
    ] * 2


def test_the_papers_schedule():
    recipe = make_recipe("lregt")
    assert (recipe.xe.epochs, recipe.xe.batch, recipe.scst.epochs, recipe.scst.batch) == (19, 10, 31, 20)
    xe_rates = [learning_rate(recipe.xe, 1, 512, epoch - 1) for epoch in (1, 3, 4, 10, 11, 12, 13, 19)]
    assert xe_rates == pytest.approx([2.5e-5, 7.5e-5, 1e-4, 1e-4, 2e-5, 2e-5, 4e-6, 4e-6])
    scst_rates = [learning_rate(recipe.scst, 1, 512, epoch - 20) for epoch in (20, 28, 29, 40, 41, 50)]
    assert scst_rates == pytest.approx([5e-6, 5e-6, 5e-7, 5e-7, 6.4e-7, 7.8e-7], rel=0.01)
