"""Transformer parts that the encoder and the decoder share."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear, relu, scaled_dot_product_attention

from capkit.config import Architecture

# Added to the attention scores of hidden keys. It is finite and fits float16 with room for the score itself.
HIDDEN = -30_000.0


def attention_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a mask of visible keys into what is added to their attention scores."""
    return torch.where(visible, 0.0, HIDDEN).to(dtype)


def split_heads(x: Tensor, head_width: int) -> Tensor:
    """Reshape [batch, tokens, heads * head_width] to [batch, heads, tokens, head_width]."""
    heads = x.shape[-1] // head_width
    return x.unflatten(-1, (heads, head_width)).transpose(1, 2)


class StackedLinear(nn.Module):
    """One linear layer for each stream, kept in one tensor: [streams, rows, inputs] to [streams, rows, outputs]."""

    def __init__(self, streams: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = math.sqrt(6 / (inputs + outputs))  # Xavier's, for each stream alone
        self.weight = nn.Parameter(torch.empty(streams, outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(streams, outputs))

    def forward(self, x: Tensor) -> Tensor:
        projected = x @ self.weight.mT
        return projected + self.bias[:, None].to(projected.dtype)  # under autocast, the bias alone is float32


class StackedNorm(nn.Module):
    """One LayerNorm for each stream, on [streams, rows, width]."""

    def __init__(self, streams: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(streams, width))
        self.bias = nn.Parameter(torch.zeros(streams, width))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.bias[:, None], layer_norm(x, x.shape[-1:]), self.weight[:, None])


class Cache(NamedTuple):
    """One layer's keys and values for every position and beam, and the slots that this step fills."""

    keys: Tensor  # [batch, heads, max_length * beam, head_width]
    values: Tensor  # the same
    slots: tuple[Tensor, Tensor, Tensor]  # indices along the first three axes, which broadcast to [batch, heads, beam]


class SelfAttention(nn.Module):
    """Multi-head self-attention with its residual and norm: LN(x + MHA(x, x, x))."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width = architecture.width
        self.head_width = width // architecture.heads
        self.query_key_value = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.dropout = nn.Dropout(architecture.dropout)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, bias: Tensor | None, cache: Cache | None = None) -> Tensor:
        """Attend within x [batch, tokens, width], and return the same shape.

        Without a `bias`, each token sees itself and those before it. With a `cache`, the new keys and values are
        written into it in place, and the tokens attend to all of it that `bias` leaves visible.
        """
        query, keys, values = split_heads(self.query_key_value(x), self.head_width).chunk(3, dim=1)
        if cache is not None:
            keys = cache.keys.index_put_(cache.slots, keys)
            values = cache.values.index_put_(cache.slots, values)
        attended = scaled_dot_product_attention(query, keys, values, bias, is_causal=bias is None)
        joined_heads = attended.transpose(1, 2).flatten(2)
        return self.norm(x + self.dropout(self.out(joined_heads)))


class Block(nn.Module):
    """The feed-forward block with its residual and norm.

    Computes LN(x + FFN(x)), with FFN(x) = W2 ReLU(W1 x + b1) + b2 (equations 7 and 9), on x [..., width].
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.up = nn.Linear(architecture.width, architecture.feed_forward)
        self.down = nn.Linear(architecture.feed_forward, architecture.width)
        self.dropout = nn.Dropout(architecture.dropout)
        self.norm = nn.LayerNorm(architecture.width)

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype.itemsize > self.up.weight.dtype.itemsize:
            return self._forward_wide(x)
        hidden = relu(self.up(x))
        return self.norm(x + self.dropout(self.down(hidden)))

    def _forward_wide(self, x: Tensor) -> Tensor:
        """Run half-precision weights on a float32 input that may be far outside their range, as DLGM's output is.

        ReLU commutes with a positive scale. So each row is shrunk to at most 1 for the matmuls, and scaled back after.
        """
        half = self.up.weight.dtype
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1)
        shrunk_matmul = linear((x / scale).to(half), self.up.weight)
        shrunk_bias = (self.up.bias.float() / scale).to(half)
        hidden = relu(shrunk_matmul + shrunk_bias)
        total = x + linear(hidden, self.down.weight).float() * scale + self.down.bias.float()
        return layer_norm(total, x.shape[-1:], self.norm.weight.float(), self.norm.bias.float()).to(half)
