"""One step of beam search, as a module whose shapes never change.

Fixed shapes let the same module run eagerly, be captured in a CUDA graph, and be exported whole. A step has two halves:
`BeamStep.decode` computes the next token's logits, and `BeamSelection` (or `Sampling`) chooses from them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from capkit.decoding.search import Controls
from capkit.models.captioner import Captioner, Memory
from capkit.models.layers import Cache, attention_bias
from capkit.text.vocabulary import END, IMPOSSIBLE, PAD, START, UNKNOWN

# The rows of `BeamSelection.bans`: one for a caption's first position, one for its last, and one for all between.
_FIRST, _MIDDLE, _LAST = range(3)


class Beams(NamedTuple):
    """Each photo's beams, best first."""

    position: Tensor  # [batch], how many tokens are written
    last: Tensor  # [batch, beam], the newest token
    tokens: Tensor  # [batch, beam, max_length]
    word_log_probs: Tensor  # [batch, beam, max_length]
    scores: Tensor  # [batch, beam], the sum of word_log_probs
    finished: Tensor  # [batch, beam]
    # [batch, beam, max_length]: at each position, the beam whose cache entry this one inherited. -1 if not yet written
    ancestors: Tensor


class State(NamedTuple):
    """The beams and the decoder's cache.

    The cache is never reordered: what beam j wrote at position t stays in slot t * beam + j, and `Beams.ancestors`
    says which slots belong to each beam.
    """

    beams: Beams
    keys: tuple[Tensor, ...]  # per layer, [batch, heads, max_length * beam, head_width]
    values: tuple[Tensor, ...]


class Choice(NamedTuple):
    """How each new beam extends an old one. Every field is [batch, beam]."""

    parent: Tensor  # the old beam
    word: Tensor
    log_prob: Tensor  # of the word
    score: Tensor  # of the whole new beam


class Bans(NamedTuple):
    """What is added to the next token's log-probabilities. Beams differ only in whether they may end."""

    words: Tensor  # [batch, 1, vocab_size]
    end: Tensor | None  # [batch, beam, 1], for the end token alone

    def with_end_penalty(self, log_probs: Tensor, words: Tensor) -> Tensor:
        """Add `end` to those of log_probs [batch, beam, candidates] whose word is the end token."""
        return log_probs if self.end is None else log_probs + (words == END).float() * self.end


def _ban_table(vocab_size: int) -> Tensor:
    """Return what is added to each word's log-probability, [3, vocab_size]: IMPOSSIBLE where it may not be written."""
    banned = torch.zeros(3, vocab_size, dtype=torch.bool)
    banned[:, [PAD, START, UNKNOWN]] = True
    banned[_FIRST, END] = True  # no caption is empty
    banned[_LAST] = torch.arange(vocab_size) != END  # every caption ends
    return banned * IMPOSSIBLE


class BeamSelection(nn.Module):
    """Extends every beam by every allowed word, and keeps the likeliest. There is no length penalty."""

    bans: Tensor  # [3, vocab_size], from `_ban_table`
    ban_at: Tensor  # [max_length], the row of `bans` for each position
    ended_log_probs: Tensor  # [candidates_per_beam]: an ended beam has one candidate, which costs nothing
    candidate_parents: Tensor  # [beam * candidates_per_beam], the beam that each candidate extends
    word_ids: Tensor  # [vocab_size]
    ending_penalties: Tensor  # [vocab_size]: IMPOSSIBLE for the words that the model never ends on
    beam_indices: Tensor  # [beam]
    positions: Tensor  # [max_length]

    def __init__(self, vocab_size: int, max_length: int, beam: int, banned_endings: Sequence[int] = ()) -> None:
        super().__init__()
        self.beam = beam
        self.candidates_per_beam = min(beam + 1, vocab_size)  # one is spare, in case the end token is ruled out
        ending_penalties = torch.zeros(vocab_size)
        ending_penalties[list(banned_endings)] = IMPOSSIBLE
        constants = {
            "bans": _ban_table(vocab_size),
            "ban_at": torch.tensor([_FIRST, *[_MIDDLE] * (max_length - 2), _LAST]),
            "ended_log_probs": (torch.arange(self.candidates_per_beam) > 0) * IMPOSSIBLE,
            "candidate_parents": torch.arange(beam).repeat_interleave(self.candidates_per_beam),
            "word_ids": torch.arange(vocab_size),
            "ending_penalties": ending_penalties,
            "beam_indices": torch.arange(beam),
            "positions": torch.arange(max_length),
        }
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)

    def start(self, batch: int) -> Beams:
        """Return the beams before the first step. Only the first is alive, or all would write the same words."""
        beam_column = self.beam_indices[:, None]
        zeros = torch.zeros_like(beam_column + self.positions)  # [beam, max_length]
        one_photo = Beams(
            position=torch.zeros_like(self.positions[0]),
            last=torch.full_like(self.beam_indices, START),
            tokens=zeros + PAD,
            word_log_probs=zeros.float(),
            scores=torch.where(self.beam_indices == 0, 0.0, IMPOSSIBLE),
            finished=self.beam_indices < 0,
            ancestors=torch.where(self.positions == 0, beam_column, zeros - 1),
        )
        return Beams(*(field.expand(batch, *field.shape).clone() for field in one_photo))

    def neutral_controls(self, batch: int) -> Controls[Tensor]:
        """Return the controls of a search that the user does not steer. They ban only the model's own endings."""
        zero = torch.zeros_like(self.positions[0])
        one_photo = Controls(
            word_penalties=torch.zeros_like(self.ending_penalties),
            ending_penalties=self.ending_penalties,
            prefix=torch.full_like(self.positions, PAD),
            min_length=zero + 1,
            max_length=zero + len(self.positions) - 1,
        )
        return Controls(*(field.expand(batch, *field.shape).clone() for field in one_photo))

    def bans_for(self, beams: Beams, controls: Controls[Tensor] | None) -> Bans:
        """Return what is added to each word's log-probability at this step.

        Every rule about which word may come next belongs here, and again in `capkit_kernels.selection.rules`. What is
        left is not renormalised, so a caption that is made to end pays the model's own price for ending there.
        """
        bans = nn.functional.embedding(self.ban_at[beams.position], self.bans)
        if controls is None:
            return Bans(bans[:, None], end=None)
        position = beams.position[:, None]
        max_length = controls.max_length[:, None]

        # The last place is not given to a word that could not end the caption, or its beam would be wasted.
        is_last_word = position + 1 == max_length
        bans = bans + controls.word_penalties + is_last_word.float() * controls.ending_penalties

        # A forced word is free, and all others are banned. Where none is forced, PAD is named, and stays banned.
        forced_word = torch.where(position >= max_length, END, controls.prefix.gather(1, position))  # [batch, 1]
        others_penalty = (forced_word != PAD).float() * IMPOSSIBLE
        bans = (bans + others_penalty).scatter(1, forced_word, IMPOSSIBLE - others_penalty)

        is_too_short = position < controls.min_length[:, None]
        end_penalties = controls.ending_penalties.gather(1, beams.last) + is_too_short.float() * IMPOSSIBLE
        return Bans(bans[:, None], end_penalties[..., None])

    def choose(self, logits: Tensor, bans: Bans, beams: Beams) -> Choice:
        """Find the likeliest extensions. They are among each beam's own likeliest, so only those are compared."""
        log_probs, words = (logits.log_softmax(-1) + bans.words).topk(self.candidates_per_beam)
        log_probs = bans.with_end_penalty(log_probs, words)
        ended = beams.finished[..., None]
        log_probs = torch.where(ended, self.ended_log_probs, log_probs)
        words = torch.where(ended, PAD, words)
        candidate_scores = (beams.scores[..., None] + log_probs).flatten(1)
        scores, best = candidate_scores.topk(self.beam)
        return Choice(
            parent=self.candidate_parents[best],
            word=words.flatten(1).gather(1, best),
            log_prob=log_probs.flatten(1).gather(1, best),
            score=scores,
        )

    def forward(self, logits: Tensor, beams: Beams, controls: Controls[Tensor] | None = None) -> Beams:
        """Return the beams after one more token, given its logits [batch, beam, vocab_size]."""
        choice = self.choose(logits, self.bans_for(beams, controls), beams)
        parent = choice.parent[..., None].expand_as(beams.tokens)
        next_position = beams.position + 1
        is_current = self.positions == beams.position[:, None, None]  # [batch, 1, max_length]
        is_next = self.positions == next_position[:, None, None]
        return Beams(
            position=next_position,
            last=choice.word,
            tokens=torch.where(is_current, choice.word[..., None], beams.tokens.gather(1, parent)),
            word_log_probs=torch.where(is_current, choice.log_prob[..., None], beams.word_log_probs.gather(1, parent)),
            scores=choice.score,
            finished=choice.word <= END,
            ancestors=torch.where(is_next, self.beam_indices[:, None], beams.ancestors.gather(1, parent)),
        )


class Sampling(BeamSelection):
    """Draws each beam's words from the model's distribution over the allowed ones. The beams are in no order."""

    def start(self, batch: int) -> Beams:
        beams = super().start(batch)
        return beams._replace(scores=torch.zeros_like(beams.scores))

    def choose(self, logits: Tensor, bans: Bans, beams: Beams) -> Choice:
        """Sample by the Gumbel-max trick, since a CUDA graph cannot capture `torch.multinomial`."""
        log_probs = logits.log_softmax(-1)
        gumbel_noise = -torch.empty_like(log_probs).exponential_().clamp_(min=1e-30).log()
        allowed_log_probs = bans.with_end_penalty(log_probs + bans.words, self.word_ids)
        word = torch.where(beams.finished, PAD, (allowed_log_probs + gumbel_noise).argmax(-1))
        log_prob = torch.where(beams.finished, 0.0, log_probs.gather(-1, word[..., None])[..., 0])
        return Choice(self.beam_indices.expand_as(word), word, log_prob, beams.scores + log_prob)


class BeamStep(nn.Module):
    """Runs the decoder on every beam's newest token, then selects the next beams."""

    def __init__(self, model: Captioner, beam: int, sample: bool = False) -> None:
        super().__init__()
        architecture = model.config.architecture.in_decoder
        self.model = model
        self.beam = beam
        self.heads = architecture.heads
        self.head_width = architecture.width // architecture.heads
        self.slots = architecture.max_length * beam
        selection = Sampling if sample else BeamSelection
        vocab_size = len(model.config.vocabulary)
        self.select = selection(vocab_size, architecture.max_length, beam, model.config.banned_ending_ids)
        self.select.to(model.positions.device)

    def start(self, memory: Memory) -> State:
        """Return the state before the first step, with an empty cache."""
        batch = memory.bias.shape[0]
        shape = (batch, self.heads, self.slots, self.head_width)
        keys = tuple(memory.keys[0].new_zeros(shape) for _ in memory.keys)
        values = tuple(memory.keys[0].new_zeros(shape) for _ in memory.keys)
        return State(self.select.start(batch), keys, values)

    def _slots_to_write(self, beams: Beams) -> tuple[Tensor, Tensor, Tensor]:
        """Return indices into a cache's first three axes, which broadcast to [batch, heads, beam]."""
        device = beams.position.device
        photos = torch.arange(beams.position.shape[0], device=device)
        heads = torch.arange(self.heads, device=device)
        slots = beams.position[:, None, None] * self.beam + self.select.beam_indices
        return photos[:, None, None], heads[:, None], slots

    def decode(self, memory: Memory, state: State) -> Tensor:
        """Return the next token's logits [batch, beam, vocab_size], and write this position of the cache in place.

        A photo's beams attend to all its slots in one matmul, each masked down to its own ancestors.
        """
        beams = state.beams
        visible = (beams.ancestors[..., None] == self.select.beam_indices).flatten(2)  # [batch, beam, slots]
        bias = attention_bias(visible, memory.bias.dtype)[:, None]
        slots = self._slots_to_write(beams)
        caches = [Cache(keys, values, slots) for keys, values in zip(state.keys, state.values, strict=True)]
        hidden = self.model.decode(memory, beams.last, beams.position[:, None], bias, caches)
        return self.model.logits(hidden)

    def forward(self, memory: Memory, state: State, controls: Controls[Tensor] | None = None) -> tuple[State, Tensor]:
        """Return the next state, and the logits that it was chosen from."""
        logits = self.decode(memory, state)
        return state._replace(beams=self.select(logits, state.beams, controls)), logits
