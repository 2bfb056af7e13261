"""The list of names, the choice among them, and the captions that teach them."""

import numpy as np
import pytest

from capkit.config import BUNDLED_MODEL, Name, NameBank, read_config
from capkit.decoding.bank import LOGIT_SCALE, Bank, Sighting
from capkit.decoding.names import Namer
from capkit.text.english import grammar_slips
from capkit.text.names import NameFinder, spell
from capkit.text.vocabulary import Vocabulary
from capkit.training.name_list import read_name_list
from capkit.training.names import with_slot

NAMES, PROMPTS = read_name_list()
BY_TEXT = {name.text: name for name in NAMES}
DOGS = (
    Name("animal", "animals", "animal"),
    Name("dog", "dogs", "animal", 0),
    Name("beagle", "beagles", "animal", 1),
    Name("foxhound", "foxhounds", "animal", 1),
    Name("fox", "foxes", "animal", 0),
    Name("person", "people", "silent"),
)


def seen(**probabilities):
    """Return the names that the bank is sure of, in a photo that gives its names these probabilities."""
    width = len(DOGS) + 1
    bank = Bank(NameBank(DOGS, np.eye(len(DOGS), width, dtype=np.int8).tobytes(), bytes(2 * width)), known_bonus=0)
    distance_from_the_mean = np.sqrt(1 - 1 / len(DOGS))
    cosines = np.log([probabilities.get(name.text, 1e-6) for name in DOGS]) * distance_from_the_mean / LOGIT_SCALE
    pooled = np.append(cosines, np.sqrt(1 - cosines @ cosines))
    return [name.text for name in bank.look(pooled).names]


def test_a_name_is_only_as_narrow_as_is_sure():
    assert seen(beagle=0.95, foxhound=0.05) == ["beagle", "dog", "animal"]
    assert seen(beagle=0.55, foxhound=0.45) == ["dog", "animal"]
    assert seen(beagle=0.5, fox=0.5) == ["animal"]


def test_a_person_outweighs_a_less_likely_animal():
    assert seen(person=0.6, fox=0.4) == ["person"]


@pytest.mark.parametrize(
    ("probabilities", "ruled_out"),
    [
        ({"person": 0.2, "animal": 0.06, "dog": 0.05, "bird": 0.01}, {"bird", "birds"}),
        ({"person": 0.2, "animal": 0.01}, {"bird", "birds", "dog"}),
        ({"person": 0.01, "animal": 0.001}, set()),
    ],
)
def test_where_a_person_may_be_only_an_animal_that_is_seen_can_be_the_subject(probabilities, ruled_out):
    config = read_config(BUNDLED_MODEL)
    vocabulary = Vocabulary(config.vocabulary)
    by_name = np.array([probabilities.get(name.text, 0.0) for name in config.names.names])
    sighting = Sighting(np.zeros_like(by_name), by_name, names=[], sureness=[])
    words = vocabulary.decode(Namer(config, vocabulary, None).wrong_subjects(sighting))
    assert set(words) & {"bird", "birds", "dog", "person", "beach"} == ruled_out


def test_the_list_has_thousands_of_names_of_every_sort():
    assert len(set(PROMPTS)) == len(NAMES) > 3000
    for text in ("tiger", "fern", "guacamole", "wrench", "cello", "tram", "glacier", "the Colosseum", "Saturn", "map"):
        assert BY_TEXT[text].role != "silent"
    assert NAMES[BY_TEXT["beagle"].broader].text == "dog"


def test_no_name_that_is_written_is_a_person_or_says_what_a_person_is():
    people = "man woman boy girl child baby lady guy person people player worker soldier"
    traits = "hijab burqa turban kippah nun monk priest imam rabbi rosary gay lesbian deaf disabled fat obese dwarf"
    insults = "ass bitch cock coon dyke hog pussy spade tramp negro gypsy eskimo"
    written = [name.text.lower() for name in NAMES if name.role != "silent"]
    assert set(written).isdisjoint(f"{people} {traits} {insults}".split())
    assert {word for text in written for word in text.split()}.isdisjoint(traits.split())


@pytest.mark.parametrize(
    ("words", "name", "text"),
    [
        ("a <name> on a leaf", "ant", "an ant on a leaf"),
        ("a small <name>", "ant", "a small ant"),
        ("a <name>", "unicycle", "a unicycle"),
        ("a <name>", "hourglass", "an hourglass"),
        ("a <name>", "SUV", "an SUV"),
        ("a <names>", "goose", "a goose"),
        ("two <names>", "goose", "two geese"),
        ("two <names>", "butterfly", "two butterflies"),
        ("<name> at night", "the Eiffel Tower", "the Eiffel Tower at night"),
    ],
)
def test_a_name_is_spelled_with_its_article_and_number(words, name, text):
    assert " ".join(spell(words.split(), BY_TEXT[name])) == text


@pytest.mark.parametrize(
    ("caption", "as_phrase", "taught"),
    [
        ("an elephant by the water", False, "<animal> a <name> by the water"),
        ("two black and white cats asleep", False, "<animal> two black and white <names> asleep"),
        ("a large pepperoni pizza", False, "<food> a large <name>"),
        ("he eats a hot dog", False, "<food> he eats a <name>"),
        ("a view of an old castle at night", True, "<place phrase> a view of <name> at night"),
    ],
)
def test_a_training_caption_gets_a_cue_and_a_slot(caption, as_phrase, taught):
    words = caption.split()
    mention = [mention for mention in NameFinder(NAMES)(words) if NAMES[mention.name_index].text != "pepperoni"][0]  # noqa: RUF015
    assert " ".join(with_slot(words, mention, NAMES[mention.name_index], as_phrase)) == taught


@pytest.mark.parametrize(
    ("caption", "blamed"),
    [
        ("a cat with it 's eyes open", ["it"]),
        ("a close up of a orange cat on a used bike", ["a"]),
        ("a still still life", ["still"]),
        ("a close up of a close up of a banana", ["close", "close", "up"]),
        ("a man in a hat on a man 's bike", []),
    ],
)
def test_slips_of_grammar(caption, blamed):
    assert grammar_slips(caption.split()) == blamed
