"""Searches under each control, checked against an exhaustive search that applies the rule to whole captions."""

import functools
import itertools
import math
from unittest import mock

import numpy as np
import pytest
from msgspec.structs import replace

from capkit.decoding.options import DecodingOptions
from capkit.decoding.rules import Cue
from capkit.decoding.search import Beam, Query, answer_queries
from capkit.decoding.steering import REPEAT_PENALTY, Steering, really_differ
from capkit.decoding.task import DecodingTask
from capkit.errors import PhotoError
from capkit.features import random_features, take
from capkit.text.english import grammar_slips
from capkit.text.vocabulary import END, SPECIAL_TOKENS, UNKNOWN, Vocabulary
from tests.decoding.test_search import log_probs_after, with_bias
from tests.support import SOURCES, eager, search, tiny_model

WORDS = ("with", "cat", "dog", "london")
IDS = {word: index for index, word in enumerate(SPECIAL_TOKENS + WORDS)}
WIDE_BEAM = 128  # more than the 84 captions of up to three words
MIXED = [
    DecodingOptions(ban=("cat", "dog")),
    DecodingOptions(),
    DecodingOptions(prefix="cat sks", style="sentence"),
    DecodingOptions(min_words=3),
    DecodingOptions(max_words=1),
    DecodingOptions(alternatives=2),
]


def worded_model(**switches):
    model = tiny_model(words=len(IDS), **{"max_length": 4, "encoder_layers": 1, "decoder_layers": 1} | switches)
    model.config = replace(model.config, vocabulary=tuple(IDS), cased_words=("London",))
    return model


def every_beam(steering):
    return steering._search_past_flaws(steering._controls, all_beams=True)


def steer(runtime, config, features, options, all_beams=False):
    runtime.give_features(features, config.sources)
    task = DecodingTask(config)
    # With `all_beams`, a photo keeps every flawless beam of its first search, and not only the best.
    with mock.patch.object(Steering, "plan", every_beam if all_beams else Steering.plan):
        return task.captions(task.search(runtime, list(map(task.rules, options))), runtime)


@functools.cache
def case(seed):
    """Return a model, a photo's features, and a function that scores words that follow some given tokens."""
    model = worded_model(seed=seed)
    features = random_features(SOURCES, 1, seed)
    next_log_probs = functools.cache(lambda tokens: log_probs_after(model, features, tokens))

    def score(words, given=()):
        tokens = (*given, *(IDS[word] for word in words), END)
        return sum(next_log_probs(tokens[:place])[tokens[place]] for place in range(len(given), len(tokens)))

    return model, features, score


def all_captions(longest=3):
    return [words for length in range(1, longest + 1) for words in itertools.product(WORDS, repeat=length)]


def is_whole(words):
    return words[-1] != "with"


def is_unpadded(words):
    return all(words.count(word) == 1 for word in words if word != "with")


def wide_search(seed, all_beams=True, **options):
    model, features, _ = case(seed)
    [best] = steer(eager(model, WIDE_BEAM), model.config, features, [DecodingOptions(**options)], all_beams)
    return {caption.text: caption.log_prob for caption in (best, *best.alternatives)}


def assert_ranked_alike(found, expected):
    assert list(found) == sorted(expected, key=expected.get, reverse=True)
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"ban": ["CAT"]}, lambda words: "cat" not in words),
        ({"min_words": 2}, lambda words: len(words) >= 2 and is_whole(words) and is_unpadded(words)),
        ({"max_words": 2}, lambda words: len(words) <= 2 and is_whole(words)),
        (
            {"min_words": 2, "max_words": 2, "ban": "dog"},
            lambda words: len(words) == 2 and "dog" not in words and is_whole(words) and is_unpadded(words),
        ),
    ],
    ids=["ban", "min", "max", "all"],
)
def test_a_wide_beam_equals_exhaustive_search(seed, options, rule):
    _, _, score = case(seed)
    expected = {" ".join(words): score(words) for words in all_captions() if rule(words)}
    assert_ranked_alike(wide_search(seed, **options), expected)


@pytest.mark.parametrize(
    ("prefix", "given"),
    [
        ("Dog with", (IDS["dog"], IDS["with"])),
        ("cat OhWx", (IDS["cat"], UNKNOWN)),
        ("OhWx cat", (IDS["cat"],)),
        ("OhWx", ()),
        ("dog style, cat", (IDS["cat"],)),
        ("cat:", ()),
    ],
)
def test_a_prefix_is_written_as_typed_and_continued_as_exhaustive_search_does(prefix, given):
    _, _, score = case(0)
    expected = {" ".join([prefix, *words]): score(words, given) for words in all_captions(3 - len(given))}
    assert_ranked_alike(wide_search(0, prefix=prefix), expected)


def test_the_limits_count_the_words_of_the_prefix():
    texts = wide_search(0, prefix="OhWx cat", min_words=4, max_words=4)
    assert {len(text.split()) for text in texts} == {4}


@pytest.mark.parametrize("seed", range(2))
def test_alternatives_equal_exhaustive_search(seed):
    """Each is the best that shares under half its content with every earlier one, after their words' penalties."""
    _, _, score = case(seed)

    def differ(first, second):
        ours = set(first) - {"with"}
        theirs = set(second) - {"with"}
        return 2 * len(ours & theirs) < len(ours | theirs)

    def penalised_score(words):
        repeats = sum(word in earlier for word in words if word != "with" for earlier in chosen)
        return score(words) - REPEAT_PENALTY * repeats

    chosen = [max(all_captions(), key=score)]
    for _ in range(2):
        candidates = [
            words for words in filter(is_whole, all_captions()) if all(differ(words, earlier) for earlier in chosen)
        ]
        chosen.append(max(candidates, key=penalised_score))
    found = wide_search(seed, all_beams=False, alternatives=3)
    assert list(found) == [" ".join(words) for words in chosen]
    assert list(found.values()) == pytest.approx([score(words) for words in chosen], abs=1e-4)


def test_there_can_be_more_alternatives_than_beams():
    model = tiny_model()
    [best] = steer(eager(model, 1), model.config, random_features(SOURCES, 1), [DecodingOptions(alternatives=3)])
    assert len({frozenset(caption.words) for caption in (best, *best.alternatives)}) == 3


@pytest.mark.parametrize(
    ("other", "differs"),
    [
        ("the man sitting with the cell phone", False),
        ("a man sits with a cellphone", False),
        ("a person sitting with a cell phone", False),
        ("a man talking on a phone in a park", True),
    ],
)
def test_captions_really_differ_only_in_what_they_say(other, differs):
    caption = "a man sitting with a cell phone"
    assert really_differ(caption.split(), other.split()) == differs


def test_a_narrow_beam_still_ends_on_a_whole_phrase():
    model = with_bias(worded_model(), {IDS["with"]: 9, END: -9})
    [caption] = steer(eager(model, 1), model.config, random_features(SOURCES, 1), [DecodingOptions(max_words=2)])
    assert caption.words[0] == "with"
    assert caption.words[1] != "with"
    assert caption.log_prob < -9  # it paid for its ending


@pytest.mark.parametrize(("end_bias", "word"), [(-9, "dog"), (12, "red")], ids=["made to end", "willing to end"])
def test_a_caption_ends_on_an_adjective_only_if_the_model_wants_it_to(end_bias, word):
    model = with_bias(worded_model(), {IDS["cat"]: 9, IDS["dog"]: 6, END: end_bias})
    config = replace(model.config, vocabulary=tuple("red" if token == "cat" else token for token in IDS))
    [caption] = steer(eager(model, 1), config, random_features(SOURCES, 1), [DecodingOptions(max_words=1)])
    assert caption.text == word


def test_a_caption_that_can_only_be_padded_still_has_its_length():
    model = worded_model()
    options = DecodingOptions(min_words=3, ban=("with", "dog", "london"))
    [caption] = steer(eager(model, 2), model.config, random_features(SOURCES, 1), [options])
    assert caption.text == "cat cat cat"


def test_a_caption_is_not_about_a_thing_that_the_photo_rules_out():
    model = with_bias(worded_model(), {IDS["cat"]: 20, IDS["dog"]: 10, IDS["london"]: 5})
    task = DecodingTask(model.config)
    runtime = eager(model, 2)
    runtime.give_features(random_features(SOURCES, 1), model.config.sources)
    steering = Steering(model.config, Vocabulary(IDS), task.plain_rules, None, wrong_subjects=[IDS["cat"], IDS["dog"]])
    [[beam]] = task._run_plans(runtime, [steering.plan()])
    assert beam.ids[0] == IDS["london"]


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_slip_of_grammar_is_passed_over_within_the_first_search(device):
    model = with_bias(worded_model(), {IDS["cat"]: 3, END: -30})
    features = random_features(SOURCES, 2)
    runtime = eager(model, 16)
    ranked = [[best, *best.alternatives] for best in search(runtime, model.config, features, all_beams=True)]
    assert all(grammar_slips(captions[0].words) for captions in ranked)
    expected = [next(caption for caption in captions if not grammar_slips(caption.words)) for captions in ranked]

    spy = mock.Mock(wraps=runtime, batch=2, device=device)
    found = steer(spy, replace(model.config, plain_grammar=True), features, [DecodingOptions()] * 2)
    assert [caption.text for caption in found] == [caption.text for caption in expected]
    assert spy.encode.call_count == 1


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_search_stops_once_no_beam_can_pass_an_acceptable_one(device):
    flawed, good, unfinished = [4, 4, END], [5, END, 0], [6, 6, 6]
    arrays = [np.array([[flawed, good, unfinished]]), np.zeros((1, 3, 3)), np.zeros((1, 3))]
    ended_after_each_step = [[False, True, False], [True, False, True], [True, True, False], [True, True, True]]
    runtime = mock.Mock(batch=1, device=device)
    runtime.finished.side_effect = np.array(ended_after_each_step)[:, None]
    runtime.read.return_value = arrays

    answers = answer_queries(runtime, worded_model(max_length=6).config, {0: Query(None, lambda beam: beam.ids == [5])})
    assert [beam.ids for beam in answers[0]] == [[4, 4], [5]]
    assert runtime.step.call_count == 3


def test_the_search_passes_over_a_beam_whose_closing_text_is_garbled():
    config = worded_model(max_length=6).config
    taught = Cue(token_id=7, penalties={}, closing_ids=[5, 6])
    plan = Steering(config, Vocabulary(IDS), DecodingTask(config).plain_rules, taught).plan()
    garbled, whole = (Beam([taught.token_id, *ids], [0.0] * 4, 0.0) for ids in ([5, 6, 6], [4, 5, 6]))
    query = next(plan)
    assert (query.controls.ending_penalties == 0).nonzero()[0].tolist() == [6]
    assert not query.accepts(garbled)
    with pytest.raises(StopIteration) as finished:
        plan.send([garbled, whole])
    assert finished.value.value == [whole]


def test_a_mixed_batch_equals_its_rows_alone():
    model = worded_model(max_length=6)
    runtime = eager(model, 3)
    features = random_features(SOURCES, len(MIXED), padded=True)
    together = steer(runtime, model.config, features, MIXED)
    for row, options in enumerate(MIXED):
        [alone] = steer(runtime, model.config, take(features, [row]), [options])
        assert_same_captions([alone], [together[row]])
    assert search(runtime, model.config, features)[1].text == together[1].text


def assert_same_captions(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.text == theirs.text
        assert ours.log_prob == pytest.approx(theirs.log_prob, abs=1e-3)
        assert_same_captions(ours.alternatives, theirs.alternatives)


def test_controls_do_not_outlive_their_search():
    model, features, _ = case(0)
    runtime = eager(model, 3)
    [before] = search(runtime, model.config, features)
    steer(runtime, model.config, features, [DecodingOptions(prefix="cat sks")])
    assert search(runtime, model.config, features) == [before]


def test_a_style_alone_uploads_no_controls():
    model = with_bias(worded_model(), {IDS["london"]: 20, END: -20})
    runtime = eager(model, 2)
    with mock.patch.object(runtime, "step", wraps=runtime.step) as step:
        [caption] = steer(runtime, model.config, random_features(SOURCES, 1), [DecodingOptions(style="sentence")])
    assert {call.args for call in step.call_args_list} == {(None,)}
    assert caption.text == "London" + " London" * (len(caption.words) - 1) + "."


@pytest.mark.parametrize(
    ("prefix", "text"),
    [
        ("cat with", "Cat with dog."),
        ("sks cat", "sks cat dog."),
        ("sks,", "sks, dog."),
        ("Made by sks.", "Made by sks. Dog."),
    ],
)
def test_a_sentence_keeps_a_trigger_word_as_typed(prefix, text):
    model = with_bias(worded_model(), {IDS["dog"]: 20})
    options = DecodingOptions(prefix=prefix, max_words=len(prefix.split()) + 1, style="sentence")
    [caption] = steer(eager(model, 2), model.config, random_features(SOURCES, 1), [options])
    assert caption.text == text


def test_confidence_leaves_out_the_prefix():
    model, features, score = case(0)
    [caption] = steer(eager(model, 3), model.config, features, [DecodingOptions(prefix="cat sks")])
    assert caption.words[:2] == ("cat", "sks")
    assert caption.word_log_probs[:2] == (0, 0)
    own_log_prob = score(caption.words[2:], given=(IDS["cat"], UNKNOWN))
    assert caption.confidence == pytest.approx(math.exp(own_log_prob / 2), abs=1e-4)


def test_numbers_that_are_not_finite_fail_only_their_own_row():
    model = worded_model()
    features = random_features(SOURCES, 2)
    features["pooled"].tokens[0] = math.nan
    failed, fine = steer(eager(model, 3), model.config, features, [DecodingOptions(alternatives=2)] * 2)
    assert isinstance(failed, PhotoError)
    assert len(fine.alternatives) == 1
