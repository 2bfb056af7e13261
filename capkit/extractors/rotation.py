"""Rotate a Transformer's tokens so that int8 rounds them well, after Ashkboos et al., "QuaRot" (NeurIPS 2024).

A few of a token's channels are far larger than the rest. They would set its scale, and leave the others few levels. A
rotation spreads them over all channels. It can be multiplied into the weights that read and write the tokens, so the
network computes the same function at no further cost, and no sample inputs are needed.

The functions here change their modules in place.
"""

import math

import torch
from torch import Tensor, nn


def _spreading_matrix(size: int) -> Tensor:
    """Return an orthogonal matrix whose entries are all small, and which leaves a vector of ones as it is.

    It is the circular convolution with a chirp, which has every frequency at the same strength.
    """
    frequencies = torch.arange(size // 2 + 1, dtype=torch.float64)
    phases = 2 * math.pi * frequencies**2 / size
    phases[-1] = 0  # a real signal's highest frequency has no phase
    chirp = torch.fft.irfft(torch.exp(1j * phases), size)
    index = torch.arange(size)
    return chirp[(index[:, None] - index) % size].float()


class Rotation(nn.Module):
    """Rotates the last axis. It keeps each vector's mean and variance, so a norm without weights commutes with it.

    The axis is laid out as a rectangle, which is rotated along one side and then the other. For 768 channels that takes
    a fourteenth of the arithmetic of one matrix.
    """

    first: Tensor
    second: Tensor

    def __init__(self, first: Tensor, second: Tensor) -> None:
        super().__init__()
        self.register_buffer("first", first.contiguous(), persistent=False)
        self.register_buffer("second", second.contiguous(), persistent=False)

    @classmethod
    def of_width(cls, width: int) -> "Rotation":
        side = max(divisor for divisor in range(1, math.isqrt(width) + 1) if width % divisor == 0)
        return cls(_spreading_matrix(side), _spreading_matrix(width // side))

    def inverse(self) -> "Rotation":
        return Rotation(self.second.T, self.first.T)

    def forward(self, vectors: Tensor) -> Tensor:
        # Both matrices multiply from the left, where quantisation does not take them for weights.
        rectangles = vectors.unflatten(-1, (len(self.first), len(self.second)))
        return (self.second @ (self.first @ rectangles).mT).flatten(-2)


def _rotate_groups(vectors: Tensor, rotation: Rotation) -> Tensor:
    """Rotate the last axis in groups of the rotation's width, such as one for each attention head."""
    width = len(rotation.first) * len(rotation.second)
    return rotation(vectors.unflatten(-1, (-1, width))).flatten(-2)


def rotate_inputs(linear: nn.Linear, rotation: Rotation) -> None:
    """Make a layer give the same outputs for rotated inputs."""
    linear.weight.data = _rotate_groups(linear.weight, rotation)


def rotate_outputs(linear: nn.Linear, rotation: Rotation, start: int = 0) -> None:
    """Make a layer give its outputs rotated, from output number `start` on."""
    rotated = _rotate_groups(linear.weight[start:].T, rotation).T
    linear.weight.data = torch.cat([linear.weight[:start], rotated])
    linear.bias.data = torch.cat([linear.bias[:start], _rotate_groups(linear.bias[start:], rotation)])


def fold_norm(norm: nn.LayerNorm, linear: nn.Linear) -> nn.LayerNorm:
    """Move a norm's weights into the layer that follows it, and return the norm that is left, which has none."""
    linear.bias.data = linear.bias + linear.weight @ norm.bias
    linear.weight.data = linear.weight * norm.weight
    return nn.LayerNorm(list(norm.normalized_shape), norm.eps, elementwise_affine=False)
