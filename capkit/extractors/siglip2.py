"""The `siglip2` and `siglip2_fast` extractors: SigLIP 2's vision tower (Tschannen et al., 2025), with merged tokens.

The tower is written out here, because merging happens inside its layers. `siglip2_checkpoint.py` reads its weights.
Models are trained on exactly these features, so another way of merging needs another name in the registry.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from capkit.config import SourceSpec, VisionSettings
from capkit.extractors.base import GRID_TOKENS, Backbone, unmasked
from capkit.extractors.contrastive import SIGLIP_MEAN, SIGLIP_STD
from capkit.extractors.hub import naming_a_bad_checkpoint
from capkit.extractors.siglip2_checkpoint import Tower, TowerConfig, read_tower
from capkit.extractors.siglip2_fast import read_fast_tower
from capkit.extractors.token_merging import match_tokens, membership, merge_schedule, merge_tokens
from capkit.features import Features

# Submodules have the names that their weights have in SigLIP's checkpoints. `artifacts/rotation.py` relies on them.


class _Embeddings(nn.Module):
    """Cuts an image into patches, and makes a token of each."""

    def __init__(self, config: TowerConfig, patches: int) -> None:
        super().__init__()
        self.patch_embedding = nn.Conv2d(3, config.hidden_size, config.patch_size, stride=config.patch_size)
        self.position_embedding = nn.Embedding(patches, config.hidden_size)

    def forward(self, images: Tensor) -> Tensor:
        return self.patch_embedding(images).flatten(2).mT + self.position_embedding.weight


class _FeedForward(nn.Module):
    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.hidden_size, config.intermediate_size)
        self.fc2 = nn.Linear(config.intermediate_size, config.hidden_size)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc2(functional.gelu(self.fc1(tokens), approximate="tanh"))


class _SelfAttention(nn.Module):
    """Self-attention in which a merged token counts as often as it has patches."""

    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.qkv_proj = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.out_proj = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, tokens: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output [batch, tokens, width], and the keys [batch, heads, tokens, head width]."""
        by_head = self.qkv_proj(tokens).unflatten(-1, (3 * self.heads, -1)).transpose(1, 2)
        queries, keys, values = by_head.chunk(3, dim=1)
        bias = sizes.log().to(tokens.dtype)[:, None, None]
        attended = functional.scaled_dot_product_attention(queries, keys, values, bias)
        return self.out_proj(attended.transpose(1, 2).flatten(2)), keys


class _Layer(nn.Module):
    """A pre-norm Transformer layer that merges tokens between its attention and its feed-forward block."""

    def __init__(self, config: TowerConfig, merges: int) -> None:
        super().__init__()
        self.merges = merges
        self.layer_norm1 = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.self_attn = _SelfAttention(config)
        self.layer_norm2 = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.mlp = _FeedForward(config)

    def forward(self, tokens: Tensor, sizes: Tensor, token_of_patch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Advance the tokens [batch, tokens, width], their sizes [batch, tokens] and each patch's token."""
        attended, keys = self.self_attn(self.layer_norm1(tokens), sizes)
        tokens = tokens + attended
        if self.merges:
            destinations = match_tokens(keys, self.merges)
            tokens, sizes = merge_tokens(tokens, sizes, destinations, tokens.shape[1] - self.merges)
            token_of_patch = destinations.gather(1, token_of_patch)
        tokens = tokens + self.mlp(self.layer_norm2(tokens))
        return tokens, sizes, token_of_patch


class _PoolingHead(nn.Module):
    """Pools the tokens into the embedding that the text tower shares, by attention from one learned query."""

    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        self.probe = nn.Parameter(torch.empty(1, 1, config.hidden_size))
        self.attention = nn.MultiheadAttention(config.hidden_size, config.num_attention_heads)  # only for its weights
        self.layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.mlp = _FeedForward(config)

    def _projection(self, index: int) -> tuple[Tensor, Tensor]:
        """Return the weight and bias for queries (0), keys (1) or values (2). Export folds slices, but not `chunk`."""
        width = self.attention.embed_dim
        rows = slice(index * width, (index + 1) * width)
        return self.attention.in_proj_weight[rows], self.attention.in_proj_bias[rows]

    def forward(self, tokens: Tensor, sizes: Tensor) -> Tensor:
        """Pool tokens [batch, tokens, width] with sizes [batch, tokens] into [batch, 1, width]."""
        heads = self.attention.num_heads
        head_width = self.attention.head_dim
        query_weight, query_bias = self._projection(0)
        key_weight, _ = self._projection(1)  # its bias moves all scores alike
        value_weight, value_bias = self._projection(2)

        # The query is the same for every photo. Taken back through the keys' weights, it scores the tokens themselves.
        query = functional.linear(self.probe, query_weight, query_bias).view(heads, head_width, 1)
        scorers = (query * key_weight.view(heads, head_width, -1)).sum(dim=1) * head_width**-0.5  # [heads, width]
        scores = functional.linear(tokens, scorers).mT + sizes.log().to(tokens.dtype)[:, None]  # [batch, heads, tokens]

        values = functional.linear(tokens, value_weight, value_bias).unflatten(-1, (heads, head_width))
        attended = scores.softmax(dim=-1)[:, :, None] @ values.transpose(1, 2)  # [batch, heads, 1, head width]
        pooled = self.attention.out_proj(attended.flatten(1)[:, None])
        return pooled + self.mlp(self.layernorm(pooled))


class MergingSiglip(Backbone):
    """Gives the pooled token, and merged tokens with the patches that each covers.

    It takes any SigLIP or SigLIP 2 checkpoint of a fixed resolution.
    """

    def __init__(self, checkpoint: str, settings: VisionSettings, read: Callable[[str], Tower] = read_tower) -> None:
        super().__init__(SIGLIP_MEAN, SIGLIP_STD)
        config, weights, self._fingerprint, merges_by_layer = read(checkpoint)
        self.size = config.image_size
        patches = (config.image_size // config.patch_size) ** 2
        schedule = merges_by_layer or merge_schedule(patches, min(patches, GRID_TOKENS), config.num_hidden_layers)
        self.token_count = patches - sum(schedule)
        with torch.device("meta"):  # without memory or random values: the checkpoint's tensors take their place
            self.embeddings = _Embeddings(config, patches)
            self.layers = nn.ModuleList(_Layer(config, merges) for merges in schedule)
            self.post_layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
            self.head = _PoolingHead(config)
        with naming_a_bad_checkpoint(checkpoint):
            self.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()}, assign=True)
        self.sources = (
            SourceSpec("pooled", 1, config.hidden_size),
            SourceSpec("grid", self.token_count, config.hidden_size, patches=patches),
        )

    def fingerprint(self) -> str:
        return self._fingerprint

    def forward(self, images: Tensor) -> Features:
        tokens = self.embeddings(self.normalise(images))
        batch, patches, _ = tokens.shape
        sizes = torch.ones(batch, patches, device=tokens.device)
        token_of_patch = torch.arange(patches, device=tokens.device).expand(batch, patches)
        for layer in self.layers:
            tokens, sizes, token_of_patch = layer(tokens, sizes, token_of_patch)
        tokens = self.post_layernorm(tokens)
        grid = unmasked(tokens)._replace(patches=membership(token_of_patch, self.token_count))
        return {"pooled": unmasked(self.head(tokens, sizes)), "grid": grid}


class FastSiglip(MergingSiglip):
    """The same network on a smaller picture, with the weights that `siglip2_fast.py` makes."""

    def __init__(self, checkpoint: str, settings: VisionSettings) -> None:
        super().__init__(checkpoint, settings, read_fast_tower)
