"""The words that a model's captions never end on."""

from msgspec.structs import replace

from capkit.config import read_config
from capkit.decoding.search import neutral_controls
from capkit.features import random_features
from capkit.training.captions import Captions
from capkit.training.wording import endings_to_ban
from tests.support import SOURCES, eager, search, tiny_model


def test_an_open_ending_is_banned_unless_the_captions_teach_it():
    common = [["a cup of tea on a tray"]] * 300
    assert endings_to_ban(Captions.read([*common, ["a man with a hat on"]], 1)) == ("a", "of", "on", "with")
    assert endings_to_ban(Captions.read([*common, ["the light is on"] * 5], 1)) == ("a", "is", "of", "the")


def test_a_run_records_them(toy_run):
    assert read_config(toy_run).banned_endings == ("a", "is", "on", "the")


def test_the_search_ends_on_none_of_them():
    model = tiny_model()
    features = random_features(SOURCES, 8)
    endings = {caption.words[-1] for caption in search(eager(model, 3), model.config, features)}
    model.config = replace(model.config, banned_endings=tuple(endings))
    runtime = eager(model, 3)
    assert endings.isdisjoint(caption.words[-1] for caption in search(runtime, model.config, features))
    [penalties] = runtime.read("memory_ending_penalties")
    assert (penalties == neutral_controls(model.config).ending_penalties).all()
