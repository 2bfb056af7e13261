"""The shipped model, with the real extractor."""

import json

import pytest

import capkit
from capkit.config import BUNDLED_MODEL, read_config
from capkit.data.dataset import read_dataset
from capkit.extractors.siglip2_fast import ADAPTERS_FILE
from capkit.metrics.scores import cider
from capkit.metrics.wording import ends_badly
from capkit.text.english import grammar_slips, subject_of
from capkit.text.names import CUES, NameFinder
from capkit.text.tokenizer import tokenize
from capkit.training.name_list import read_name_list
from capkit.training.recipe import make_recipe
from tests.support import CAT, ROOT, SHARED, needs_shared

CONFIG = read_config(BUNDLED_MODEL)


def test_it_fits_its_budget():
    assert CONFIG.extractor.parts[0].checkpoint == "google/siglip2-base-patch16-224"
    assert sum(file.stat().st_size for file in (*BUNDLED_MODEL.iterdir(), ADAPTERS_FILE)) <= 28e6


def test_its_recipes_build_its_architecture():
    first = make_recipe("small", BUNDLED_MODEL / "recipe.toml")
    second = make_recipe("small", BUNDLED_MODEL / "names.toml", model=first.model)
    assert (second.model, second.extractor) == (CONFIG.architecture, CONFIG.extractor.name)


def test_its_bank_is_todays_list():
    assert list(CONFIG.names.names) == read_name_list()[0]
    assert {"<animal>", "<instrument>", "<place phrase>", "<view phrase>"} <= set(CONFIG.names.cues) <= set(CUES)


@pytest.mark.slow
def test_it_sees_the_cat_and_things_that_coco_lacks(cli):
    pictures = ROOT / "docs" / "pictures"
    lines = cli("caption", CAT, pictures / "astronaut.jpg", pictures / "deep-field.jpg", "--format=jsonl").succeeded()
    cat, astronaut, deep_field = map(json.loads, lines.splitlines())
    assert "cat" in cat["caption"].split()
    assert grammar_slips(tokenize(cat["caption"])) == []
    assert (cat["kind"], cat["keywords"][:2]) == ("photo", ["cat", "animal"])
    assert "spacesuit" in astronaut["caption"]
    assert "galaxy" in deep_field["caption"]


@pytest.fixture(scope="module")
def captioned():
    """Each of coco-mini's test photos' references, and its caption with default settings."""
    dataset = read_dataset(SHARED / "coco-mini")
    photos = dataset.split("test")
    return [photo.captions for photo in photos], capkit.load(device="cpu").caption(map(dataset.path, photos))


@pytest.mark.slow
@needs_shared
def test_its_score_and_its_grammar(captioned):
    references, captions = captioned
    texts = [caption.text for caption in captions]
    assert cider(texts, references) >= 125  # it is about 128, and int8 rounds differently on each kind of CPU
    assert sum(map(ends_badly, texts)) <= 1
    assert [caption.text for caption in captions if grammar_slips(caption.words)] == []


@pytest.mark.slow
@needs_shared
def test_no_person_is_called_an_animal(captioned):
    names = CONFIG.names.names
    find_names = NameFinder(names)

    def broadest_names(text):
        found = [names[mention.name_index] for mention in find_names(tokenize(text))]
        while any(name.broader >= 0 for name in found):
            found = [names[name.broader] if name.broader >= 0 else name for name in found]
        return {name.text for name in found}

    of_people = []
    for references, caption in zip(*captioned, strict=True):
        said = set().union(*map(broadest_names, references))
        if "person" in said and "animal" not in said:
            of_people.append(caption)
    assert len(of_people) > 100
    assert [caption.text for caption in of_people if "animal" in caption.keywords] == []
    assert [caption.text for caption in of_people if "animal" in broadest_names(subject_of(caption.words))] == []


@pytest.mark.slow
@needs_shared
def test_onnx_writes_torchs_captions_in_fp32():
    dataset = read_dataset(SHARED / "coco-mini")
    paths = [dataset.path(photo) for photo in dataset.split("val")[:20]]
    fast = capkit.load(None, "onnx", device="cpu", precision="fp32").caption(paths)
    plain = capkit.load(None, "torch", device="cpu").caption(paths)
    assert [caption.text for caption in fast] == [caption.text for caption in plain]
