"""LCPM in plain PyTorch."""

from torch import Tensor
from torch.nn.functional import layer_norm, linear

NORM_EPSILON = 1e-5


def lcpm(
    x: Tensor,
    in_weight: Tensor,
    in_bias: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
) -> Tensor:
    """Linear, LayerNorm, Linear. x [rows, width]; both weights [width, width], output first; the rest [width]."""
    hidden = layer_norm(linear(x, in_weight, in_bias), norm_weight.shape, norm_weight, norm_bias, NORM_EPSILON)
    return linear(hidden, out_weight, out_bias)
