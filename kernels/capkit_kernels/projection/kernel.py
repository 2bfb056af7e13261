"""The projections in Triton.

For a few rows, time goes on waiting for launches, so each block prepares the rows itself and then multiplies them by
its own slice of the weights. For many rows that would repeat real work: they are prepared once, and go to cuBLAS.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from capkit_kernels.dlgm.kernel import dlgm, join_gates
from capkit_kernels.launch import Launch
from capkit_kernels.projection import reference
from capkit_kernels.projection.rows import Embedded, Normed, Rows, Shrunk
from capkit_kernels.tiles import add_product, await_inputs, layer_norm, load_tile, load_vector, store_tile

FEW_ROWS = 64
_BLOCK = 16  # the smallest tile that tensor cores take


@triton.jit
def _row_scale(wide: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.max(tl.abs(wide), 1), 1.0)[:, None]


@triton.jit(do_not_specialize=["rows"])
def project_kernel(
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    fourth: tl.tensor,
    branch_bias: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    prepared: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    kind: tl.constexpr,
    beam: tl.constexpr,
    width: tl.constexpr,
    padded_width: tl.constexpr,
    outputs: tl.constexpr,
    has_bias: tl.constexpr,
    relu: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    """`first` to `fourth` are the fields of the rows' description. With no `outputs`, it only prepares them."""
    row, channel = tl.program_id(0) * block_rows + tl.arange(0, block_rows), tl.arange(0, padded_width)
    column, stream = tl.program_id(1) * block_columns + tl.arange(0, block_columns), tl.program_id(2)
    if outputs:  # weights do not depend on the kernel before, so they can be on their way while it ends
        weights = load_tile(weight, column, channel, outputs, width, width)
    await_inputs(chained)
    if kind == "embedded":
        inside = (row[:, None] < rows) & (channel[None, :] < width)
        token, position = tl.load(third + row, row < rows, 0), tl.load(fourth + row // beam, row < rows, 0)
        x = tl.load(first + token[:, None] * width + channel[None, :], inside, 0.0).to(tl.float32)
        x += tl.load(second + position[:, None] * width + channel[None, :], inside, 0.0).to(tl.float32)
    else:
        x = load_tile(first, row, channel, rows, width, width).to(tl.float32)
        if kind == "shrunk":
            scale = _row_scale(x)
            x /= scale
        else:
            branch = load_tile(second + stream * rows * width, row, channel, rows, width, width).to(tl.float32)
            if kind == "widened":
                branch = branch * _row_scale(x) + load_vector(branch_bias, channel, width)
            x = layer_norm(x + branch, third + stream * width, fourth + stream * width, channel, width)
    if tl.program_id(1) == 0:
        store_tile(prepared + stream * rows * width, x, row, channel, rows, width)
    if outputs:
        total = add_product(tl.zeros((block_rows, block_columns), tl.float32), x, weights)
        if has_bias:
            total += (
                load_vector(bias, column, outputs) / scale if kind == "shrunk" else load_vector(bias, column, outputs)
            )
        store_tile(out, tl.maximum(total, 0.0) if relu else total, row, column, rows, outputs)


@triton.jit(do_not_specialize=["rows"])
def linear_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    has_bias: tl.constexpr,
    block: tl.constexpr,
    block_inner: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    row, column = tl.program_id(0) * block + tl.arange(0, block), tl.program_id(1) * block + tl.arange(0, block)
    stream = tl.program_id(2)
    await_inputs(chained)
    total = tl.zeros((block, block), tl.float32)
    for start in range(0, inputs, block_inner):
        inner = start + tl.arange(0, block_inner)
        tile = load_tile(x + stream * rows * inputs, row, inner, rows, inputs, inputs)
        total = add_product(
            total, tile, load_tile(weight + stream * outputs * inputs, column, inner, outputs, inputs, inputs)
        )
    if has_bias:
        total += load_vector(bias + stream * outputs, column, outputs)
    store_tile(out + stream * rows * outputs, total, row, column, rows, outputs)


@triton.jit(do_not_specialize=["rows"])
def normed_dlgm_kernel(
    query: tl.tensor,
    branch: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    width: tl.constexpr,
    padded_width: tl.constexpr,
    levels: tl.constexpr,
    block: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    """DLGM with the three cross-attentions' residuals and norms folded in."""
    row, column = tl.program_id(0) * block + tl.arange(0, block), tl.program_id(1) * block + tl.arange(0, block)
    channel = tl.arange(0, padded_width)
    await_inputs(chained)
    own = load_tile(query, row, channel, rows, width, width)
    gates = ()
    for stream in tl.static_range(3):
        attended = load_tile(branch + stream * rows * width, row, channel, rows, width, width).to(tl.float32)
        attended = layer_norm(own + attended, norm_weight + stream * width, norm_bias + stream * width, channel, width)
        halves = weight + stream * 2 * width * width
        total = tl.zeros((block, block), tl.float32)
        total = add_product(total, attended, load_tile(halves, column, channel, width, width, 2 * width))
        total = add_product(total, own, load_tile(halves + width, column, channel, width, width, 2 * width))
        gates += (total + load_vector(bias + stream * width, column, width),)  # type: ignore[assignment]
    joined = join_gates(gates[0], gates[1], gates[2], load_tile(query, row, column, rows, width, width), levels)  # type: ignore[misc]
    store_tile(out, joined, row, column, rows, width)


def _shape(rows: Rows) -> tuple[int, int, int]:
    if isinstance(rows, Embedded):
        return 1, rows.tokens.numel(), rows.words.shape[1]
    streams, count, width = rows.wide[None].shape if isinstance(rows, Shrunk) else rows.branch.shape
    return streams, count, width


def _run(rows: Rows, like: Tensor, weight: Tensor | None, bias: Tensor | None, relu: bool) -> tuple[Tensor, Tensor]:
    (streams, count, width), outputs = _shape(rows), 0 if weight is None else len(weight)
    prepared, out = like.new_empty(streams, count, width), like.new_empty(count, max(1, outputs))
    widened = isinstance(rows, Normed) and rows.branch_bias is not None
    block_columns = _BLOCK if outputs <= 4096 else 64  # about one block for each of a GPU's multiprocessors
    constants = {
        "kind": "widened" if widened else type(rows).__name__.lower(),
        "beam": rows.tokens.shape[1] if isinstance(rows, Embedded) else 1,
        "width": width,
        "padded_width": max(_BLOCK, triton.next_power_of_2(width)),
        "outputs": outputs,
        "has_bias": bias is not None,
        "relu": relu,
        "block_rows": _BLOCK if outputs else 4,
        "block_columns": block_columns,
    }
    # A pointer that this kind of launch never follows still needs a value.
    fields = (*rows, *[None] * (5 - len(rows)), weight, bias)
    pointers = [like if each is None else each for each in fields]
    grid = triton.cdiv(count, _BLOCK if outputs else 4), triton.cdiv(max(1, outputs), block_columns), streams
    Launch(project_kernel, grid, (*pointers, prepared, out, count), constants, warps=8 if outputs else 4)()
    return prepared, out


def project(rows: Rows, weight: Tensor, bias: Tensor | None, relu: bool = False) -> tuple[Tensor, Tensor]:
    """As `reference.project`."""
    if _shape(rows)[1] <= FEW_ROWS:
        prepared, out = _run(rows, weight, weight, bias, relu)
        return prepared[0], out
    x = _run(rows, weight, None, None, False)[0][0]
    if isinstance(rows, Shrunk) and bias is not None:
        shrink = torch.linalg.vector_norm(rows.wide, torch.inf, -1).clamp_(min=1).reciprocal_().to(x.dtype)
        out = torch.outer(shrink, bias).addmm_(x, weight.T)
    else:
        out = torch.nn.functional.linear(x, weight, bias)
    return x, out.relu_() if relu else out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As `reference.linear`."""
    (streams, rows, inputs), outputs = x.shape, weight.shape[1]
    if rows > FEW_ROWS:
        return reference.linear(x, weight, bias)
    out = x.new_empty(streams, rows, outputs)
    block_inner = max(_BLOCK, min(triton.next_power_of_2(inputs), 512 // x.element_size()))
    constants = {
        "inputs": inputs,
        "outputs": outputs,
        "has_bias": bias is not None,
        "block": _BLOCK,
        "block_inner": block_inner,
    }
    grid = triton.cdiv(rows, _BLOCK), triton.cdiv(outputs, _BLOCK), streams
    Launch(linear_kernel, grid, (x, weight, weight if bias is None else bias, out, rows), constants, stages=4)()
    return out


def normed_dlgm(attended: Normed, weight: Tensor, bias: Tensor, levels: int) -> Tensor:
    """`dlgm(prepare(attended), attended.residual, weight, bias, levels)`."""
    query = attended.residual
    rows, width = query.shape
    if rows > FEW_ROWS:
        return dlgm(_run(attended, weight, None, None, False)[0], query, weight, bias, levels)
    out = query.new_empty(rows, width, dtype=torch.float32)
    constants = {
        "width": width,
        "padded_width": max(_BLOCK, triton.next_power_of_2(width)),
        "levels": levels,
        "block": _BLOCK,
    }
    grid = triton.cdiv(rows, _BLOCK), triton.cdiv(width, _BLOCK)
    Launch(normed_dlgm_kernel, grid, (*attended[:4], weight, bias, out, rows), constants, warps=8)()
    return out
