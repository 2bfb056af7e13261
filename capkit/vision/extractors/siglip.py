"""SigLIP's vision tower as an extractor."""

from typing import Any

import torch
from torch import Tensor, nn

from capkit.config import Preprocessing, SourceSpec
from capkit.data.features import Features, Source

DEFAULT_CHECKPOINT = "google/siglip-base-patch16-224"
GRID = 7


class SiglipExtractor(nn.Module):
    """Gives the pooled token, and the patch tokens averaged to a 7 by 7 grid."""

    def __init__(self, tower: Any) -> None:
        super().__init__()
        self.tower = tower
        width, size = tower.config.hidden_size, tower.config.image_size
        self.side = size // tower.config.patch_size
        self.preprocessing = Preprocessing(size, "bicubic", mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
        self.sources = (SourceSpec("pooled", 1, width), SourceSpec("grid", GRID * GRID, width))

    def forward(self, pixels: Tensor) -> Features:
        """pixels: uint8 [batch, size, size, 3]."""
        # The cast comes first, because it is the only thing that TensorRT can do with uint8.
        normalised = (pixels.float() / 127.5 - 1).permute(0, 3, 1, 2)
        output = self.tower(pixel_values=normalised.to(self.tower.dtype))
        patches = output.last_hidden_state.transpose(1, 2).unflatten(2, (self.side, self.side))
        grid = nn.functional.adaptive_avg_pool2d(patches, GRID).flatten(2).transpose(1, 2)
        return {
            name: Source(tokens, torch.ones_like(tokens[..., 0], dtype=torch.bool))
            for name, tokens in (("pooled", output.pooler_output[:, None]), ("grid", grid))
        }
