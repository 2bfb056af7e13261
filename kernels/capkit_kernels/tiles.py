"""Pieces that the Triton kernels share."""

import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def await_inputs(chained: tl.constexpr) -> None:
    """A chained kernel starts before the one ahead of it ends, and may touch only weights until it has called this."""
    if chained:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.jit
def load_tile(matrix: tl.tensor, row: tl.tensor, column: tl.tensor, rows: int, columns: int, stride: int) -> tl.tensor:
    """A tile of a row-major matrix, with zeros beyond `rows` and `columns`."""
    inside = (row[:, None] < rows) & (column[None, :] < columns)
    return tl.load(matrix + row[:, None] * stride + column[None, :], inside, 0.0)


@triton.jit
def store_tile(matrix: tl.tensor, tile: tl.tensor, row: tl.tensor, column: tl.tensor, rows: int, columns: int) -> None:
    inside = (row[:, None] < rows) & (column[None, :] < columns)
    tl.store(matrix + row[:, None] * columns + column[None, :], tile.to(matrix.dtype.element_ty), inside)


@triton.jit
def load_vector(vector: tl.tensor, column: tl.tensor, columns: int) -> tl.tensor:
    """float32 [1, columns], to broadcast over a tile's rows."""
    return tl.load(vector + column, column < columns, 0.0).to(tl.float32)[None, :]


@triton.jit
def add_product(total: tl.tensor, x: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """total + x weight^T, summed in float32. "ieee" keeps float32 inputs off TF32, and does not affect halves."""
    return tl.dot(x.to(weight.dtype), tl.trans(weight), total, input_precision="ieee")


@triton.jit
def layer_norm(x: tl.tensor, weight: tl.tensor, bias: tl.tensor, column: tl.tensor, width: int) -> tl.tensor:
    """Normalise whole float32 rows, which hold zeros beyond `width`. The result does too."""
    centred = tl.where(column[None, :] < width, x - tl.sum(x, 1)[:, None] / width, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 1) / width + 1e-5)
    return centred * scale[:, None] * load_vector(weight, column, width) + load_vector(bias, column, width)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
