"""Low-rank adapters (Hu et al., "LoRA", 2021) that learn from few photos.

A tower's activations and gradients are far larger in some directions than in others, which makes plain gradient descent
slow. So each adapter learns in whitened coordinates, as in K-FAC (Martens and Grosse, 2015). The whitening is measured
once, and is multiplied into the adapter when it is saved.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

RANK = 16
_WHITENED_DIRECTIONS = 128
_SENSITIVITY = 0.1
_MOMENTUM = 0.85


class Whitening(NamedTuple):
    """Gives every channel unit size, and then shrinks the largest principal directions to the size of the rest."""

    scales: Tensor  # [channels]
    directions: Tensor  # [channels, directions]
    shrinkage: Tensor  # [directions], from 0 for none to 1 for all

    @classmethod
    def of(cls, samples: Tensor) -> "Whitening":
        """Measure samples [samples, channels]."""
        squares = samples.square().mean(0)
        scales = (squares + squares.mean()).rsqrt()
        _, strengths, directions = torch.svd_lowrank(samples * scales, _WHITENED_DIRECTIONS)
        whitening = cls(scales, directions, 1 - strengths[-1] / strengths)
        size = whitening.of_samples(samples).square().mean().sqrt()
        return whitening._replace(scales=scales / size)

    def _shrink(self, rows: Tensor) -> Tensor:
        return rows - (rows @ self.directions * self.shrinkage) @ self.directions.T

    def of_samples(self, samples: Tensor) -> Tensor:
        return self._shrink(samples * self.scales)

    def of_weights(self, rows: Tensor) -> Tensor:
        """Turn weights [rank, channels] for whitened samples into those for plain ones."""
        return self._shrink(rows) * self.scales


class LowRankLinear(nn.Module):
    """A frozen linear layer, with an adapter and a change of its bias that can be learned."""

    def __init__(self, linear: nn.Linear, inputs: Tensor, gradients: Tensor) -> None:
        """`inputs` [tokens, in] and the `gradients` of the outputs [tokens, out] are samples from the layer."""
        super().__init__()
        self.linear = linear
        self.mean = inputs.mean(0)
        self.input_whitening = Whitening.of(inputs - self.mean)
        self.output_whitening = Whitening.of(gradients)
        self.down = nn.Parameter(torch.randn(RANK, linear.in_features) / linear.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(RANK, linear.out_features))
        self.shift = nn.Parameter(torch.zeros(1, linear.out_features))
        # A step of one size then changes the loss about as much in every layer.
        unit_steps = self.output_whitening.of_weights(torch.randn(64, linear.out_features))
        self.gain = _SENSITIVITY / (gradients.norm() * unit_steps.square().mean().sqrt())

    def change(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return `up` [out, rank] and `down` [rank, in], whose product is added to the weight, and the bias's shift."""
        down = self.input_whitening.of_weights(self.down)
        up = self.gain * self.output_whitening.of_weights(self.up).T
        shift = self.gain * self.output_whitening.of_weights(self.shift)[0]
        return up, down, shift - up @ (down @ self.mean)

    def forward(self, tokens: Tensor) -> Tensor:
        up, down, shift = self.change()
        rows = tokens.flatten(0, -2)
        outputs = functional.linear(rows, self.linear.weight, self.linear.bias + shift)
        return outputs.addmm_(rows @ down.T, up.T).unflatten(0, tokens.shape[:-1])


class Muon(torch.optim.Optimizer):
    """Momentum whose step has the same size along each of an adapter's ranks (Jordan et al., 2024).

    torch's own Muon computes in bfloat16, which most CPUs only emulate.
    """

    def __init__(self, matrices: list[nn.Parameter], lr: float) -> None:
        super().__init__(matrices, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        [group] = self.param_groups
        for matrix in group["params"]:
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
            direction = matrix.grad.lerp(momentum, _MOMENTUM)
            rotation, _, axes = torch.linalg.svd(direction, full_matrices=False)
            if direction.any():  # `down` has no gradient while `up` is zero
                matrix -= group["lr"] * matrix.shape[1] ** 0.5 * rotation @ axes
