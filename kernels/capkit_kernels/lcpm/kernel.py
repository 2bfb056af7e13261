"""LCPM in one Triton kernel. A block keeps its rows of the hidden layer on chip, from one product to the next."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from capkit_kernels.launch import Launch
from capkit_kernels.tiles import add_product, layer_norm, load_tile, load_vector, store_tile

_BLOCK = 16  # the smallest tile that tensor cores take


# The order of arguments is TensorRT's: input pointers, int32 scalars, output pointers.
@triton.jit(do_not_specialize=["rows"])
def lcpm_kernel(
    x: tl.tensor,
    in_weight: tl.tensor,
    in_bias: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    out_weight: tl.tensor,
    out_bias: tl.tensor,
    rows: tl.int32,
    out: tl.tensor,
    width: tl.constexpr,
    padded_width: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
    block_inner: tl.constexpr,
) -> None:
    row = tl.program_id(0) * block_rows + tl.arange(0, block_rows)
    channel = tl.arange(0, padded_width)
    hidden = tl.zeros((block_rows, padded_width), tl.float32)
    for start in range(0, width, block_inner):
        inner = start + tl.arange(0, block_inner)
        tile = load_tile(x, row, inner, rows, width, width)
        hidden = add_product(hidden, tile, load_tile(in_weight, channel, inner, width, width, width))
    hidden = layer_norm(hidden + load_vector(in_bias, channel, width), norm_weight, norm_bias, channel, width)
    hidden = hidden.to(x.dtype.element_ty)
    for offset in range(0, block_columns, block_inner):
        column = tl.program_id(1) * block_columns + offset + tl.arange(0, block_inner)
        total = tl.zeros((block_rows, block_inner), tl.float32)
        total = add_product(total, hidden, load_tile(out_weight, column, channel, width, width, width))
        store_tile(out, total + load_vector(out_bias, column, width), row, column, rows, width)


def plan_lcpm(x: Tensor, *weights: Tensor, out: Tensor) -> Launch:
    rows, width = x.shape
    padded_width = max(_BLOCK, triton.next_power_of_2(width))
    # One photo's rows would leave most of the GPU idle, so blocks then share out the second product's columns.
    block_columns = min(64, padded_width) if rows <= 256 else padded_width
    constants = {
        "width": width,
        "padded_width": padded_width,
        "block_rows": _BLOCK,
        "block_columns": block_columns,
        "block_inner": _BLOCK,
    }
    grid = triton.cdiv(rows, _BLOCK), triton.cdiv(width, block_columns)
    return Launch(lcpm_kernel, grid, (x, *weights, rows, out), constants, warps=8)


def lcpm(x: Tensor, *weights: Tensor) -> Tensor:
    """As `reference.lcpm`."""
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    plan_lcpm(x.contiguous(), *(weight.contiguous() for weight in weights), out=out)()
    return out
