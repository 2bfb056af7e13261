import pytest
import torch

from capkit.decoding.search import Controls
from capkit.decoding.step import BeamSelection
from capkit.text.vocabulary import END, IMPOSSIBLE, PAD, UNKNOWN
from capkit_kernels.projection.reference import prepare
from capkit_kernels.projection.rows import Normed
from capkit_kernels.selection import logits as logits_module
from capkit_kernels.selection.kernel import BeamState, select
from capkit_kernels.selection.logits import compute_logits, summarize
from capkit_kernels.selection.rules import Rules
from tests.kernels.cases import DEVICE, assert_near, each_dtype, in_double, on_gpu, random_tensors

MAX_LENGTH = 5


def start(vocab_size, beam, batch=2):
    """Return the reference, its rules, its first state, and a copy of that state for the kernel."""
    selection = BeamSelection(vocab_size, MAX_LENGTH, beam).to(DEVICE)
    beams = selection.start(batch)
    state = BeamState(*(tensor.clone() for tensor in beams))
    rules = Rules(selection.bans, selection.ban_at, state.last, *selection.neutral_controls(batch))
    return selection, rules, beams, state


def steer(rules):
    """Give each photo but the first its own controls, in place, and return them."""
    controls = Controls(*rules[-len(Controls._fields) :])
    chance = torch.rand(controls.word_penalties.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    chance[:, :6] = 0.5  # these words stay free
    controls.word_penalties[1:] = torch.where(chance < 0.3, IMPOSSIBLE, -3 * chance)[1:]
    controls.ending_penalties[1:] = ((chance > 0.6) * IMPOSSIBLE)[1:]
    controls.prefix[1::3, 0] = UNKNOWN
    controls.min_length[1::3] = 3
    controls.max_length[2::3] = 2
    return controls


def assert_same_beams(state, expected):
    possible = expected.scores > IMPOSSIBLE / 2
    assert torch.equal(state.scores > IMPOSSIBLE / 2, possible)
    assert torch.equal(state.position, expected.position)
    for name in BeamState._fields[1:]:
        torch.testing.assert_close(getattr(state, name)[possible], getattr(expected, name)[possible])


@pytest.mark.parametrize(("vocab_size", "beam"), [(6, 5), (300, 1), (150, 3), on_gpu(10_201, 5), on_gpu(40_000, 16)])
def test_a_search_equals_beam_selection(vocab_size, beam):
    random = random_tensors(torch.float32)
    selection, rules, expected, state = start(vocab_size, beam)
    ended_early = False
    for step in range(MAX_LENGTH):
        logits = random(2 * beam, vocab_size + 3, scale=3)
        logits[0, END] += 25  # ends beams, and at the first step must be ignored
        logits[1:, 130:133] += 9  # several winners in one tile
        expected = selection(logits[:, :vocab_size].reshape(2, beam, vocab_size), expected)
        select(summarize(logits, rules, state.position, END), rules, state, PAD, END)
        assert_same_beams(state, expected)
        ended_early |= step < 3 and bool(state.finished[expected.scores > IMPOSSIBLE / 2].any())
    assert ended_early


@pytest.mark.parametrize(("vocab_size", "beam"), [(150, 3), (40, 1), on_gpu(10_201, 5)])
def test_a_steered_search_equals_beam_selection(vocab_size, beam):
    random = random_tensors(torch.float32)
    selection, rules, expected, state = start(vocab_size, beam, batch=4)
    controls = steer(rules)
    for _ in range(MAX_LENGTH):
        logits = random(4 * beam, vocab_size, scale=3)
        logits[:, END] += 12  # so beams end as soon as their controls let them
        expected = selection(logits.view(4, beam, vocab_size), expected, controls)
        select(summarize(logits, rules, state.position, END), rules, state, PAD, END)
        assert_same_beams(state, expected)
    assert (state.scores[:, 0] > IMPOSSIBLE / 2).all()
    assert state.tokens[1, 0, 0] == UNKNOWN


@pytest.mark.parametrize(("vocab_size", "width", "batch"), [(300, 24, 3), (40, 24, 11), on_gpu(10_201, 256, 1)])
@each_dtype
def test_logits_equal_the_matmul_and_lead_to_the_same_beams(monkeypatch, dtype, tolerance, vocab_size, width, batch):
    if vocab_size < 1000:  # tiles of several chunks, as for a very large vocabulary
        monkeypatch.setattr(logits_module, "_MAX_TILES", 2)
    random = random_tensors(dtype)
    selection, rules, beams, state = start(vocab_size, 3, batch)
    controls = steer(rules)
    for position in (beams.position, state.position):
        position[1:2] = MAX_LENGTH - 1  # this photo may only end
        position[2:3] = 1  # and this one writes its last word
    rows = 3 * batch
    source = Normed(random(rows, width), random(1, 2, rows, width), random(width), random(width), random(width))
    weight = random(vocab_size, width, scale=width**-0.5)
    logits = compute_logits(source, weight, rules, state.position, END)
    values = logits.values[:, :vocab_size]
    assert_near(values, prepare(Normed(*in_double(*source)))[0] @ weight.double().T, 2 * tolerance)
    select(logits, rules, state, PAD, END)
    expected = selection(values.float().reshape(batch, 3, vocab_size), beams, controls)
    possible = expected.scores > IMPOSSIBLE / 2
    torch.testing.assert_close(state.scores[possible], expected.scores[possible])
    assert dtype != torch.float32 or torch.equal(state.last[possible], expected.last[possible])  # halves have ties


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_logits_that_are_not_numbers_give_no_caption_and_valid_indices():
    _, rules, _, state = start(40, 3)
    logits = torch.full((6, 40), torch.nan, device=DEVICE)
    select(summarize(logits, rules, state.position, END), rules, state, PAD, END)
    assert not (state.scores > IMPOSSIBLE / 2).any()
    assert ((state.last >= 0) & (state.last < 40)).all()


def test_of_equal_words_in_one_beam_the_first_are_kept():
    _, rules, _, state = start(300, 3, batch=1)
    logits = torch.zeros(3, 300, device=DEVICE)
    logits[:, [7, 140, 141, 290]] = 5
    select(summarize(logits, rules, state.position, END), rules, state, PAD, END)
    assert state.last.tolist() == [[7, 140, 141]]
