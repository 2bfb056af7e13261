"""Build the `siglip2` extractor with seeded random weights, for timing and compiling its kernels."""

import tempfile

import torch

from capkit.config import VisionSettings
from capkit.extractors import siglip2
from capkit.extractors.base import Extractor


def random_tower(
    width: int = 768, heads: int = 12, layers: int = 12, image_size: int = 224, patch_size: int = 16
) -> Extractor:
    """Return the extractor, frozen. The default sizes are those of the real one."""
    import transformers

    config = transformers.SiglipVisionConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        image_size=image_size,
        patch_size=patch_size,
    )
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as checkpoint:
        transformers.SiglipVisionModel(config).save_pretrained(checkpoint)
        backbone = siglip2.MergingSiglip(checkpoint, VisionSettings())
    return Extractor({"siglip2": backbone}).eval().requires_grad_(False)
