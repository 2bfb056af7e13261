"""The beam update in Triton, in place. Its reference is the caller's own: `capkit.decoding.step.BeamSelection`.

One block for a whole photo would read every logit through a single multiprocessor. So a first kernel, spread over the
GPU, sums up each tile of words, and the second then opens only the `beam` tiles that hold the winners.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from capkit_kernels.launch import Launch
from capkit_kernels.tiles import await_inputs

TILE = 128
_TILES_PER_BLOCK = 8
_NONE = tl.constexpr(-1e30)  # below any ban


@triton.jit
def summary_kernel(
    logits: tl.tensor,
    bans: tl.tensor,
    ban_at: tl.tensor,
    position: tl.tensor,
    summary: tl.tensor,
    beam: tl.constexpr,
    words: tl.constexpr,
    stride: tl.constexpr,
    tiles: tl.constexpr,
    tile_width: tl.constexpr,
    block: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    """summary [rows, 3, tiles]: a tile's largest logit, its sum of exp(logit - largest), its best allowed logit."""
    row, tile = tl.program_id(0), tl.program_id(1) * block + tl.arange(0, block)
    word = tile[:, None] * tile_width + tl.arange(0, tile_width)[None, :]
    await_inputs(chained)
    ban = tl.load(bans + tl.load(ban_at + tl.load(position + row // beam)) * words + word, word < words, 0.0)
    x = tl.load(logits + row.to(tl.int64) * stride + word, word < words, 0.0).to(tl.float32)
    x = tl.where(word < words, x, _NONE)
    peak, own = tl.max(x, 1), summary + row * 3 * tiles + tile
    tl.store(own, peak, tile < tiles)
    tl.store(own + tiles, tl.sum(tl.exp(x - peak[:, None]), 1), tile < tiles)
    tl.store(own + 2 * tiles, tl.max(x + ban, 1), tile < tiles)


@triton.jit
def _pick(vector: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, vector, 0), 0)


@triton.jit
def select_kernel(
    logits: tl.tensor,
    summary: tl.tensor,
    bans: tl.tensor,
    ban_at: tl.tensor,
    position: tl.tensor,
    last: tl.tensor,
    tokens: tl.tensor,
    word_log_probs: tl.tensor,
    scores: tl.tensor,
    finished: tl.tensor,
    ancestors: tl.tensor,
    beam: tl.constexpr,
    length: tl.constexpr,
    words: tl.constexpr,
    stride: tl.constexpr,
    tiles: tl.constexpr,
    tile_width: tl.constexpr,
    lanes: tl.constexpr,
    padded_tiles: tl.constexpr,
    padded_length: tl.constexpr,
    padding: tl.constexpr,
    end: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    photo, lane, tile = tl.program_id(0), tl.arange(0, lanes), tl.arange(0, padded_tiles)[None, :]
    row, real = photo * beam + lane, lane < beam
    own, inside = summary + row[:, None] * 3 * tiles + tile, real[:, None] & (tile < tiles)
    await_inputs(chained)
    now = tl.load(position + photo)
    score, ended = tl.load(scores + row, real, 0.0), tl.load(finished + row, real, 0) != 0
    peaks = tl.load(own, inside, _NONE)
    peak = tl.max(peaks, 1)
    log_mass = peak + tl.log(tl.sum(tl.load(own + tiles, inside, 1.0) * tl.exp(peaks - peak[:, None]), 1))
    # Each tile's best extension of each beam. An ended beam has one: padding, at no cost.
    best = tl.where(
        ended[:, None], tl.where(tile == 0, 0.0, _NONE), tl.load(own + 2 * tiles, inside, 0.0) - log_mass[:, None]
    )
    best = tl.where(inside, score[:, None] + best, _NONE)
    bans += tl.load(ban_at + now) * words
    parents, chosen = tl.zeros((lanes,), tl.int32), tl.full((lanes,), -1, tl.int32)
    gains, new_scores = tl.zeros((lanes,), tl.float32), tl.zeros((lanes,), tl.float32)
    for rank in range(beam):
        winner = tl.argmax(tl.reshape(best, (lanes * padded_tiles,)), 0).to(tl.int32)
        parent, opened = tl.minimum(winner // padded_tiles, beam - 1), tl.minimum(winner % padded_tiles, tiles - 1)
        word, is_parent = opened * tile_width + tl.arange(0, tile_width), lane == parent
        gain = tl.load(logits + (photo * beam + parent).to(tl.int64) * stride + word, word < words, 0.0).to(tl.float32)
        gain += tl.load(bans + word, word < words, 0.0) - _pick(log_mass, is_parent)
        gain = tl.where(_pick(ended.to(tl.int32), is_parent) != 0, tl.where(word == padding, 0.0, _NONE), gain)
        taken = tl.max(((parents == parent)[:, None] & (chosen[:, None] == word[None, :])).to(tl.int32), 0)
        gain = tl.where((taken == 0) & (word < words), gain, _NONE)
        choice = tl.minimum(opened * tile_width + tl.argmax(gain, 0).to(tl.int32), words - 1)
        top, before = _pick(gain, word == choice), _pick(score, is_parent)
        runner_up = before + tl.max(tl.where(word == choice, _NONE, gain), 0)
        best = tl.where(is_parent[:, None] & (tile == opened), runner_up, best)
        parents, chosen = tl.where(lane == rank, parent, parents), tl.where(lane == rank, choice, chosen)
        gains, new_scores = tl.where(lane == rank, top, gains), tl.where(lane == rank, before + top, new_scores)
    time = tl.arange(0, padded_length)[None, :]
    kept, source, place = (
        real[:, None] & (time < length),
        (photo * beam + parents[:, None]) * length + time,
        row[:, None] * length + time,
    )
    new_tokens = tl.where(time == now, chosen[:, None], tl.load(tokens + source, kept, 0))
    new_log_probs = tl.where(time == now, gains[:, None], tl.load(word_log_probs + source, kept, 0.0))
    new_ancestors = tl.where(time == now + 1, lane[:, None], tl.load(ancestors + source, kept, 0))
    tl.debug_barrier()  # every thread has read the old state before any overwrites it
    tl.store(tokens + place, new_tokens, kept)
    tl.store(word_log_probs + place, new_log_probs, kept)
    tl.store(ancestors + place, new_ancestors, kept)
    tl.store(last + row, chosen, real)
    tl.store(scores + row, new_scores, real)
    tl.store(finished + row, (chosen == end) | (chosen == padding), real)
    tl.store(position + photo, now + 1)


def select(logits: Tensor, bans: Tensor, ban_at: Tensor, state: Sequence[Tensor], padding: int, end: int) -> None:
    """Advance `state`: position, last, tokens, word_log_probs, scores, finished and ancestors.

    logits is [batch * beam, at least words]. Row ban_at[position] of bans [kinds, words] is added to log-probs.
    """
    (batch, beam, length), words = state[2].shape, bans.shape[1]
    tiles = triton.cdiv(words, TILE)
    summary = logits.new_empty(batch * beam, 3, tiles, dtype=torch.float32)
    shared = {"beam": beam, "words": words, "stride": logits.stride(0), "tiles": tiles, "tile_width": TILE}
    grid = batch * beam, triton.cdiv(tiles, _TILES_PER_BLOCK)
    Launch(summary_kernel, grid, (logits, bans, ban_at, state[0], summary), shared | {"block": _TILES_PER_BLOCK})()
    padded = {"lanes": beam, "padded_tiles": tiles, "padded_length": length}
    constants = shared | {name: max(2, triton.next_power_of_2(size)) for name, size in padded.items()}
    constants |= {"length": length, "padding": padding, "end": end}
    Launch(select_kernel, (batch,), (logits, summary, bans, ban_at, *state), constants, stages=1)()
