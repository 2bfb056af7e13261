"""DLGM in one Triton kernel: three gate projections, GELU and both levels, with nothing written in between."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from capkit_kernels.launch import Launch
from capkit_kernels.tiles import add_product, gelu, load_tile, load_vector, store_tile


@triton.jit
def _add_stream(
    total: tl.tensor,
    attended: tl.tensor,
    query_tile: tl.tensor,
    weight: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inner: tl.tensor,
    rows: int,
    width: tl.constexpr,
) -> tl.tensor:
    """FC [v; l] is (left half of FC) v + (right half) l, so the concatenation never exists."""
    attended_tile = load_tile(attended, row, inner, rows, width, width)
    total = add_product(total, attended_tile, load_tile(weight, column, inner, width, width, 2 * width))
    return add_product(total, query_tile, load_tile(weight + width, column, inner, width, width, 2 * width))


@triton.jit
def join_gates(main: tl.tensor, wide: tl.tensor, local: tl.tensor, query: tl.tensor, levels: tl.constexpr) -> tl.tensor:
    """From the three projections to h, in float32."""
    own = query.to(tl.float32)
    main, wide, local = gelu(main) * own, gelu(wide) * own, gelu(local) * own
    return ((wide + local) * own + main) * own if levels == 2 else main + wide + local


# The order of arguments is TensorRT's: input pointers, int32 scalars, output pointers.
@triton.jit(do_not_specialize=["rows"])
def dlgm_kernel(
    attended: tl.tensor,
    query: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.int32,
    out: tl.tensor,
    width: tl.constexpr,
    levels: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
    block_inner: tl.constexpr,
) -> None:
    row = tl.program_id(0) * block_rows + tl.arange(0, block_rows)
    column = tl.program_id(1) * block_columns + tl.arange(0, block_columns)
    stream, gate = rows * width, 2 * width * width  # elements from one stream to the next
    main = tl.zeros((block_rows, block_columns), tl.float32)
    wide = tl.zeros((block_rows, block_columns), tl.float32)
    local = tl.zeros((block_rows, block_columns), tl.float32)
    for start in range(0, width, block_inner):
        inner = start + tl.arange(0, block_inner)
        tile = load_tile(query, row, inner, rows, width, width)
        main = _add_stream(main, attended, tile, weight, row, column, inner, rows, width)
        wide = _add_stream(wide, attended + stream, tile, weight + gate, row, column, inner, rows, width)
        local = _add_stream(local, attended + 2 * stream, tile, weight + 2 * gate, row, column, inner, rows, width)
    main += load_vector(bias, column, width)
    wide += load_vector(bias + width, column, width)
    local += load_vector(bias + 2 * width, column, width)
    joined = join_gates(main, wide, local, load_tile(query, row, column, rows, width, width), levels)
    store_tile(out, joined, row, column, rows, width)


def plan_dlgm(attended: Tensor, query: Tensor, weight: Tensor, bias: Tensor, out: Tensor, levels: int) -> Launch:
    rows, width = query.shape
    # Few rows want many narrow blocks, to spread the weights over the GPU; many rows want tiles that reuse them.
    block_rows, block_columns, inner_bytes = (16, 16, 128) if rows <= 64 else (64, 32, 64)
    constants = {
        "width": width,
        "levels": levels,
        "block_rows": block_rows,
        "block_columns": block_columns,
        "block_inner": inner_bytes // query.element_size(),
    }
    grid = triton.cdiv(rows, block_rows), triton.cdiv(width, block_columns)
    return Launch(dlgm_kernel, grid, (attended, query, weight, bias, rows, out), constants)


def dlgm(attended: Tensor, query: Tensor, weight: Tensor, bias: Tensor, levels: int) -> Tensor:
    """As `reference.dlgm`."""
    out = torch.empty(query.shape, dtype=torch.float32, device=query.device)
    plan_dlgm(attended.contiguous(), query.contiguous(), weight.contiguous(), bias.contiguous(), out, levels)()
    return out
