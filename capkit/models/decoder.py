"""LREGT's decoder layer. Equation numbers are those of He and Jiang (2025)."""

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from capkit.config import Architecture
from capkit.models.layers import Block, Cache, SelfAttention, StackedLinear, StackedNorm, split_heads
from capkit_kernels.lowering import REFERENCE


class CrossAttention(nn.Module):
    """v_s = LN(l + MHA_s(l, stream_s, stream_s)) for each stream s (eq. 13), with all streams' heads side by side."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, self.streams, self.heads = architecture.width, architecture.streams, architecture.heads
        self.head_width = width // self.heads
        self.query = nn.Linear(width, self.streams * width)
        self.key = StackedLinear(self.streams, width, width)
        self.value = StackedLinear(self.streams, width, width)
        self.out = StackedLinear(self.streams, width, width)
        self.dropout = nn.Dropout(architecture.dropout)
        self.norm = StackedNorm(self.streams, width)

    def project(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """[streams, batch, tokens, width] to keys and values, each [batch, streams * heads, tokens, head_width]."""
        by_head = self.streams, -1, streams.shape[2], self.heads, self.head_width
        keys, values = (
            projection(streams.flatten(1, 2)).view(by_head).permute(1, 0, 3, 2, 4).flatten(1, 2).contiguous()
            for projection in (self.key, self.value)
        )
        return keys, values

    def forward(self, query: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        """[batch, queries, width] to [streams, batch * queries, width]."""
        attended = scaled_dot_product_attention(split_heads(self.query(query), self.head_width), keys, values, bias)
        by_stream = attended.unflatten(1, (self.streams, self.heads)).permute(1, 0, 3, 2, 4)
        by_stream = by_stream.reshape(self.streams, -1, query.shape[-1])
        return self.norm(query.flatten(0, 1) + self.dropout(self.out(by_stream)))


class DLGM(nn.Module):
    """g_s = GELU(FC_s [v_s; l]) * l (eq. 14); h = ((g_global + g_local) * l + g_out) * l (eq. 15, twice).

    With one level, h is the sum of the three g_s.
    """

    def __init__(self, width: int, levels: int) -> None:
        super().__init__()
        self.levels = levels
        self.gates = StackedLinear(3, 2 * width, width)
        self.lowering = REFERENCE

    def forward(self, attended: Tensor, query: Tensor) -> Tensor:
        return self.lowering.dlgm(attended, query, self.gates.weight, self.gates.bias, self.levels)


class DecoderLayer(nn.Module):
    """l = LN(y + MaskedMHA(y)) (eq. 12); out = Block(DLGM(v, l)).

    Without a gate the v_s are averaged, and for one stream that is the plain Transformer's layer.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.self_attention = SelfAttention(architecture)
        self.cross_attention = CrossAttention(architecture)
        self.dlgm = DLGM(architecture.width, architecture.dlgm_levels) if architecture.has_dlgm else None
        self.block = Block(architecture)

    def open_gate(self) -> None:
        """DLGM is cubic in l, so around 0 a few large channels drown the rest. Around 1 it is close to linear."""
        if self.dlgm is not None:
            nn.init.constant_(self.self_attention.norm.weight, 0.25)
            nn.init.ones_(self.self_attention.norm.bias)
            nn.init.ones_(self.dlgm.gates.bias)

    def forward(
        self,
        y: Tensor,
        memory: tuple[Tensor, Tensor, Tensor],
        past_bias: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """y is [captions, positions, width] when training, and [photos, beams, width] with a cache."""
        query = self.self_attention(y, past_bias, cache)
        attended = self.cross_attention(query, *memory)
        if self.dlgm is not None:
            joined = self.dlgm(attended, query.flatten(0, 1))
        else:
            joined = attended.mean(0) if len(attended) > 1 else attended
        return self.block(joined.view(y.shape))
