"""Transformer parts that the encoder and the decoder share."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, relu, scaled_dot_product_attention

from capkit.config import Architecture

# Added to the attention scores of hidden keys. It is finite and fits float16 with room for the score itself.
HIDDEN = -30_000.0


def attention_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, 0.0, HIDDEN).to(dtype)


def split_heads(x: Tensor, head_width: int) -> Tensor:
    """[batch, tokens, heads * head_width] to [batch, heads, tokens, head_width]."""
    return x.unflatten(-1, (x.shape[-1] // head_width, head_width)).transpose(1, 2)


class StackedLinear(nn.Module):
    """One linear layer per stream, kept in one tensor: [streams, rows, in] to [streams, rows, out]."""

    def __init__(self, streams: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = math.sqrt(6 / (inputs + outputs))  # Xavier's, for each stream alone
        self.weight = nn.Parameter(torch.empty(streams, outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(streams, outputs))

    def forward(self, x: Tensor) -> Tensor:
        product = x @ self.weight.mT
        return product + self.bias[:, None].to(product.dtype)  # under autocast, the bias alone is float32


class StackedNorm(nn.Module):
    """One LayerNorm per stream, on [streams, rows, width]."""

    def __init__(self, streams: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(streams, width))
        self.bias = nn.Parameter(torch.zeros(streams, width))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.bias[:, None], nn.functional.layer_norm(x, x.shape[-1:]), self.weight[:, None])


class Cache(NamedTuple):
    """One layer's keys and values for every position and beam, and the slots that this step fills."""

    keys: Tensor  # [batch, heads, max_length * beam, head_width]
    values: Tensor
    slots: tuple[Tensor, Tensor, Tensor]  # indices along the first three axes, which broadcast to [batch, heads, beam]


class SelfAttention(nn.Module):
    """LN(x + MHA(x, x, x))."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width = architecture.width
        self.head_width = width // architecture.heads
        self.query_key_value = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.dropout = nn.Dropout(architecture.dropout)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, bias: Tensor | None, cache: Cache | None = None) -> Tensor:
        """x [batch, tokens, width]. Without a `bias`, each token sees those before it. A cache is written in place."""
        query, keys, values = split_heads(self.query_key_value(x), self.head_width).chunk(3, dim=1)
        if cache is not None:
            keys, values = cache.keys.index_put_(cache.slots, keys), cache.values.index_put_(cache.slots, values)
        attended = scaled_dot_product_attention(query, keys, values, bias, is_causal=bias is None)
        return self.norm(x + self.dropout(self.out(attended.transpose(1, 2).flatten(2))))


class Block(nn.Module):
    """Block(x) = LN(x + FFN(x)), with FFN(x) = W2 ReLU(W1 x + b1) + b2 (eq. 7, 9)."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.up = nn.Linear(architecture.width, architecture.feed_forward)
        self.down = nn.Linear(architecture.feed_forward, architecture.width)
        self.dropout = nn.Dropout(architecture.dropout)
        self.norm = nn.LayerNorm(architecture.width)

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype.itemsize > self.up.weight.dtype.itemsize:
            return self._forward_wide(x)
        return self.norm(x + self.dropout(self.down(relu(self.up(x)))))

    def _forward_wide(self, x: Tensor) -> Tensor:
        """For a float32 input that may be far outside the range of half weights, as the gate's output is.

        ReLU commutes with a positive scale, so each row goes through the products shrunk to at most 1.
        """
        half = self.up.weight.dtype
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1)
        hidden = relu(linear((x / scale).to(half), self.up.weight) + (self.up.bias.float() / scale).to(half))
        total = x + linear(hidden, self.down.weight).float() * scale + self.down.bias.float()
        return nn.functional.layer_norm(total, x.shape[-1:], self.norm.weight.float(), self.norm.bias.float()).to(half)
