"""The projections in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from capkit_kernels.projection.rows import Embedded, Rows, Shrunk


def _scale(wide: Tensor) -> Tensor:
    return wide.abs().amax(-1, keepdim=True).clamp(min=1)


def prepare(rows: Rows) -> Tensor:
    """[streams, rows, width]."""
    if isinstance(rows, Embedded):
        return (rows.words[rows.tokens] + rows.positions[rows.position][:, None]).flatten(0, 1)[None]
    if isinstance(rows, Shrunk):
        return (rows.wide / _scale(rows.wide))[None]
    branch = rows.branch if rows.branch_bias is None else rows.branch * _scale(rows.residual) + rows.branch_bias
    return layer_norm(rows.residual + branch, branch.shape[-1:]) * rows.weight[..., None, :] + rows.bias[..., None, :]


def project(rows: Rows, weight: Tensor, bias: Tensor | None, relu: bool = False) -> tuple[Tensor, Tensor]:
    """The prepared rows [rows, width], and their product [rows, outputs] with weight [outputs, width]."""
    x = prepare(rows)[0]
    product = x @ weight.T
    if bias is not None:
        product = product + (bias / _scale(rows.wide) if isinstance(rows, Shrunk) else bias)
    return x, torch.relu(product) if relu else product


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[streams, rows, inputs] by [streams, outputs, inputs], plus bias [streams, outputs]."""
    return x @ weight.mT if bias is None else torch.baddbmm(bias[:, None], x, weight.mT)
