"""Cross-modal context (Kuo and Kira, CVPR 2022): descriptions retrieved for crops of the photo become extra tokens."""

import torch
from torch import Tensor, nn

from capkit.config import ModelConfig

OWN_TEXTS = "own_texts"  # a source that only training batches have: the texts that each photo may not retrieve


class Retrieval(nn.Module):
    """The bank's embeddings are a buffer, so they are saved and exported with the model."""

    bank: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        crops, width = config.crops, config.architecture.width
        assert crops
        self.per_crop = config.texts_per_crop
        self.register_buffer("bank", torch.zeros(len(config.bank), crops.width))
        self.project = nn.Linear(crops.width, width)
        self.crop_positions = nn.Parameter(0.02 * torch.randn(crops.tokens, 1, width))
        self.norm = nn.LayerNorm(width)

    def fill(self, embeddings: Tensor) -> None:
        """Rounded to what both half types hold exactly, so that every precision retrieves the same texts."""
        scaled = embeddings * embeddings.shape[1] ** 0.5
        self.bank.copy_(scaled.bfloat16().half())

    def nearest(self, crops: Tensor, own: Tensor | None = None) -> Tensor:
        """[batch, crops, per_crop] into the bank. `own` [batch, any] are texts that came from the photo's captions."""
        with torch.autocast(crops.device.type, enabled=False):
            similarity = (self.bank.float() @ crops.float().mT).mT  # with the bank on the left, int8 leaves it alone
        if own is not None:
            barred = (own[..., None] == torch.arange(len(self.bank), device=own.device)).any(1)
            similarity = similarity.masked_fill(barred[:, None], -torch.inf)
        return similarity.topk(self.per_crop).indices

    def forward(self, crops: Tensor, own: Tensor | None) -> Tensor:
        """[batch, crops * per_crop, width]."""
        texts = nn.functional.embedding(self.nearest(crops, own), self.bank)
        return self.norm(self.project(texts).relu() + self.crop_positions).flatten(1, 2)
