"""The beams' attention in Triton. One block serves all beams of one photo for one head, and reads each key once."""

import triton
import triton.language as tl
from torch import Tensor

from capkit_kernels.launch import Launch
from capkit_kernels.tiles import add_product, await_inputs, load_tile


@triton.jit
def _absorb(
    scores: tl.tensor, values: tl.tensor, peak: tl.tensor, mass: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a block of keys to a running softmax, of which `peak` is the largest score so far."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
    total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
    return new_peak, mass * decay + tl.sum(weights, 1), total


@triton.jit
def past_kernel(
    projected: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    ancestors: tl.tensor,
    position: tl.tensor,
    out: tl.tensor,
    beam: tl.constexpr,
    length: tl.constexpr,
    heads: tl.constexpr,
    head_width: tl.constexpr,
    lanes: tl.constexpr,
    block: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    photo, head = tl.program_id(0), tl.program_id(1)
    lane, channel, width = tl.arange(0, lanes), tl.arange(0, head_width), heads * head_width
    cache = (photo * heads + head).to(tl.int64) * length * beam * head_width
    own = projected + photo * beam * 3 * width + head * head_width
    await_inputs(chained)
    query = load_tile(own, lane, channel, beam, head_width, 3 * width)
    key = load_tile(own + width, lane, channel, beam, head_width, 3 * width)
    value = load_tile(own + 2 * width, lane, channel, beam, head_width, 3 * width)
    filled = tl.load(position + photo).to(tl.int32) * beam
    # The new entries start the softmax from registers, so no block reads what it writes.
    peak = tl.sum(query.to(tl.float32) * key.to(tl.float32), 1) * head_width**-0.5
    mass, total = tl.full((lanes,), 1.0, tl.float32), value.to(tl.float32)
    for start in range(0, length * beam, block):
        slot = start + tl.arange(0, block)
        earlier = (lane[:, None] < beam) & (slot[None, :] < filled)
        writer = tl.load(ancestors + (photo * beam + lane[:, None]) * length + slot[None, :] // beam, earlier, -1)
        past = load_tile(keys + cache, slot, channel, filled, head_width, head_width)
        scores = add_product(tl.zeros((lanes, block), tl.float32), query, past) * head_width**-0.5
        scores = tl.where(writer == slot[None, :] % beam, scores, float("-inf"))
        past = load_tile(values + cache, slot, channel, filled, head_width, head_width)
        peak, mass, total = _absorb(scores, past, peak, mass, total)
    real, entry = lane[:, None] < beam, cache + (filled + lane[:, None]) * head_width + channel[None, :]
    tl.store(keys + entry, key, real)
    tl.store(values + entry, value, real)
    place = (photo * beam + lane[:, None]) * width + head * head_width + channel[None, :]
    tl.store(out + place, (total / mass[:, None]).to(out.dtype.element_ty), real)


@triton.jit(do_not_specialize=["rows"])
def memory_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    beam: tl.constexpr,
    tokens: tl.constexpr,
    streams: tl.constexpr,
    heads: tl.constexpr,
    head_width: tl.constexpr,
    lanes: tl.constexpr,
    block: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    photo, head = tl.program_id(0), tl.program_id(1)  # `head` counts through all streams
    lane, channel, width = tl.arange(0, lanes), tl.arange(0, head_width), heads * head_width
    memory = (photo * streams * heads + head).to(tl.int64) * tokens * head_width
    await_inputs(chained)
    own = queries + photo * beam * streams * width + head * head_width
    query = load_tile(own, lane, channel, beam, head_width, streams * width)
    peak, mass = tl.full((lanes,), float("-inf"), tl.float32), tl.zeros((lanes,), tl.float32)
    total = tl.zeros((lanes, head_width), tl.float32)
    for start in range(0, tokens, block):
        token = start + tl.arange(0, block)
        tile = load_tile(keys + memory, token, channel, tokens, head_width, head_width)
        scores = add_product(tl.zeros((lanes, block), tl.float32), query, tile) * head_width**-0.5
        scores += tl.load(bias + photo * tokens + token, token < tokens, float("-inf")).to(tl.float32)[None, :]
        tile = load_tile(values + memory, token, channel, tokens, head_width, head_width)
        peak, mass, total = _absorb(scores, tile, peak, mass, total)
    row = head // heads * rows + photo * beam + lane[:, None]
    place = row * width + head % heads * head_width + channel[None, :]
    tl.store(out + place, (total / mass[:, None]).to(out.dtype.element_ty), lane[:, None] < beam)


def _tiles(beam: int, keys: Tensor) -> dict[str, int]:
    slots, head_width = keys.shape[2:]
    block = min(max(16, triton.next_power_of_2(slots)), 128)
    return {"head_width": head_width, "lanes": max(16, triton.next_power_of_2(beam)), "block": block}


def attend_to_past(projected: Tensor, keys: Tensor, values: Tensor, ancestors: Tensor, position: Tensor) -> Tensor:
    """As `reference.attend_to_past`. The width of a head must be a power of two, from 16."""
    (batch, beam, length), heads = ancestors.shape, keys.shape[1]
    out = projected.new_empty(1, batch * beam, projected.shape[1] // 3)
    constants = {"beam": beam, "length": length, "heads": heads} | _tiles(beam, keys)
    Launch(past_kernel, (batch, heads), (projected, keys, values, ancestors, position, out), constants, stages=1)()
    return out


def attend_to_memory(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, streams: int) -> Tensor:
    """As `reference.attend_to_memory`."""
    (batch, heads, tokens, _), rows = keys.shape, len(query)
    out, beam = query.new_empty(streams, rows, query.shape[1] // streams), rows // batch
    constants = {"beam": beam, "tokens": tokens, "streams": streams, "heads": heads // streams} | _tiles(beam, keys)
    Launch(memory_kernel, (batch, heads), (query, keys, values, bias, out, rows), constants, stages=1)()
    return out
