"""LREGT's encoder. Equation numbers are those of He and Jiang (2025)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from capkit.config import Architecture, SourceSpec
from capkit.data.features import Features
from capkit.models.layers import Block, SelfAttention, attention_bias
from capkit_kernels.lowering import REFERENCE


class LCPM(nn.Module):
    """FC1(LN(FC2(v))) (eq. 2)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc2 = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, width)
        self.lowering = REFERENCE

    def forward(self, v: Tensor, mask: Tensor) -> Tensor:
        weights = self.fc2.weight, self.fc2.bias, self.norm.weight, self.norm.bias, self.fc1.weight, self.fc1.bias
        return self.lowering.lcpm(v.flatten(0, 1), *weights).view(v.shape)


def _mlp(width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))


class MixerLCPM(nn.Module):
    """LCPM as the authors' code has it: a pre-norm residual GELU MLP across tokens, then one across channels."""

    def __init__(self, width: int, tokens: int) -> None:
        super().__init__()
        self.token_norm, self.token_mlp = nn.LayerNorm(width), _mlp(tokens)
        self.channel_norm, self.channel_mlp = nn.LayerNorm(width), _mlp(width)

    def forward(self, v: Tensor, mask: Tensor) -> Tensor:
        v = v + self.token_mlp((self.token_norm(v) * mask[..., None].to(v.dtype)).mT).mT
        return v + self.channel_mlp(self.channel_norm(v))


class LGFM(nn.Module):
    """global * SiLU(W [global; local] + b) (eq. 4)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(2 * width, width)

    def forward(self, global_: Tensor, local: Tensor) -> Tensor:
        return global_ * nn.functional.silu(self.gate(torch.cat([global_, local], dim=-1)))


class LREMLayer(nn.Module):
    """global = LN(v + MHA(v)); local = LN(v + LCPM(v)); out = Block(LN(v + LGFM(global, local))) (eq. 8, 9)."""

    def __init__(self, architecture: Architecture, tokens: int) -> None:
        super().__init__()
        width = architecture.width
        self.attention = SelfAttention(architecture)
        self.lcpm = MixerLCPM(width, tokens) if architecture.lcpm == "mixer" else LCPM(width)
        self.local_norm = nn.LayerNorm(width)
        self.lgfm = LGFM(width) if architecture.lgfm else None
        self.fused_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(architecture.dropout)
        self.block = Block(architecture)

    def forward(self, v: Tensor, mask: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        global_ = self.attention(v, bias)
        local = self.local_norm(v + self.dropout(self.lcpm(v, mask)))
        fused = global_ + local if self.lgfm is None else self.lgfm(global_, local)
        return self.block(self.fused_norm(v + self.dropout(fused))), global_, local


class PlainEncoderLayer(nn.Module):
    """global = LN(v + MHA(v)); out = Block(global). `global` also stands in for the local stream."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.attention = SelfAttention(architecture)
        self.block = Block(architecture)

    def forward(self, v: Tensor, mask: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        global_ = self.attention(v, bias)
        return self.block(global_), global_, global_


class Encoder(nn.Module):
    """Each source goes through its own LN(ReLU(Linear(features))), then all tokens through the layers together."""

    def __init__(self, architecture: Architecture, sources: Sequence[SourceSpec]) -> None:
        super().__init__()
        width, tokens = architecture.width, sum(source.tokens for source in sources)
        self.source_names = [source.name for source in sources]
        self.projections = nn.ModuleList(
            nn.Sequential(nn.Linear(source.width, width), nn.ReLU(), nn.LayerNorm(width)) for source in sources
        )
        self.layers = nn.ModuleList(
            LREMLayer(architecture, tokens) if architecture.encoder == "lrem" else PlainEncoderLayer(architecture)
            for _ in range(architecture.encoder_layers)
        )
        self.side_blocks = nn.ModuleList(Block(architecture) for _ in range(architecture.streams - 1))

    def forward(self, features: Features) -> tuple[Tensor, Tensor]:
        """The streams [streams, batch, tokens, width] (out, global, local), and their bias [batch, 1, 1, tokens]."""
        dtype = next(self.parameters()).dtype
        sources = [features[name] for name in self.source_names]
        # Padding is zeroed, so that not even a NaN in it can reach a real token.
        cleaned = [torch.where(source.mask[..., None], source.tokens, 0).to(dtype) for source in sources]
        v = torch.cat([project(tokens) for project, tokens in zip(self.projections, cleaned, strict=True)], dim=1)
        mask = torch.cat([source.mask for source in sources], dim=1)
        bias = attention_bias(mask, dtype)[:, None, None]
        for layer in self.layers:
            v, *sides = layer(v, mask, bias)
        return torch.stack([v, *(block(side) for block, side in zip(self.side_blocks, sides, strict=False))]), bias
