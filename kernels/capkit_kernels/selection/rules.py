"""What the search may write. Every selection kernel asks these functions, and knows nothing else of the rules.

They may be called before `pdl_wait`. Their reference is `capkit.decoding.step.BeamSelection.bans_for`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from capkit_kernels.tiles import load_before_wait

BANNED = tl.constexpr(-1e9)  # far below any real score


class Rules(NamedTuple):
    """The tensors that hold the rules. Those from `word_penalties` on are `capkit.decoding.search.Controls`."""

    bans: Tensor  # float32 [kinds, vocab_size]: 0 for an allowed word, and BANNED for any other
    ban_at: Tensor  # [max_length], the row of `bans` that applies at each position
    last: Tensor  # [batch, beam], each beam's newest token
    word_penalties: Tensor  # float32 [batch, vocab_size]
    ending_penalties: Tensor  # float32 [batch, vocab_size]
    prefix: Tensor  # [batch, max_length], with 0 where the position is free
    min_length: Tensor  # [batch]
    max_length: Tensor  # [batch]


@triton.jit
def rules_in_force(
    rules: tl.tuple, photo: tl.tensor, now: tl.tensor, max_length: tl.constexpr, end_token: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return, for a photo at position `now`, its row of bans, whether this is its last word, and a forced word or 0."""
    longest = tl.load(rules.max_length + photo).to(tl.int32)
    ban_row = tl.load(rules.ban_at + now).to(tl.int32)
    prefix_word = tl.load(rules.prefix + photo * max_length + now).to(tl.int32)
    return ban_row, now + 1 == longest, tl.where(now >= longest, end_token, prefix_word)


@triton.jit
def word_penalty(
    rules: tl.tuple, in_force: tl.tuple, photo: tl.tensor, word: tl.tensor, vocab_size: tl.constexpr
) -> tl.tensor:
    """Return what is added to a word's log-probability in every beam of a photo. `word` may be past the vocabulary."""
    ban_row, is_last_word, forced_word = in_force
    is_word = word < vocab_size
    penalty = tl.load(rules.bans + ban_row * vocab_size + word, is_word, 0.0)
    penalty += tl.load(rules.word_penalties + photo * vocab_size + word, is_word, 0.0)
    endings_to_read = tl.where(is_last_word, vocab_size, 0)  # only the last word must be able to end
    penalty += tl.load(rules.ending_penalties + photo * vocab_size + word, word < endings_to_read, 0.0)
    return tl.where(forced_word == 0, penalty, tl.where(word == forced_word, 0.0, BANNED))


@triton.jit
def end_penalty(
    rules: tl.tuple, photo: tl.tensor, row: tl.tensor, now: tl.tensor, vocab_size: tl.constexpr
) -> tl.tensor:
    """Return what one beam pays for the end token on top of that. `row` is photo * beam + the beam's index."""
    last_word = load_before_wait(rules.last + row).to(tl.int32)
    penalty = tl.load(rules.ending_penalties + photo * vocab_size + last_word)
    return penalty + tl.where(now < tl.load(rules.min_length + photo), BANNED, 0.0)
