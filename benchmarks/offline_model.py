"""Write a model of the bundled one's size whose extractor has seeded random weights, for timing without a network.

`siglip2_fast` exists only for the published weights, so this model's tower does a third more arithmetic.
"""

import argparse
from pathlib import Path

import torch
import transformers
from msgspec.structs import replace

from capkit.config import BUNDLED_MODEL
from capkit.extractors.build import new_extractor
from capkit.models.storage import load_model, save_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--extractor", choices=["siglip", "siglip2"], default="siglip2")
    parser.add_argument("--layers", type=int, default=12, help="of the extractor; fewer make long folder runs short")
    options = parser.parse_args()

    # Both extractors read this kind of checkpoint, and give features of the same shapes.
    weights = options.folder / "siglip"
    torch.manual_seed(0)
    tower = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(num_hidden_layers=options.layers))
    tower.save_pretrained(weights)
    spec, _ = new_extractor(options.extractor, str(weights))

    model = load_model(BUNDLED_MODEL)
    model.config = replace(model.config, extractor=spec)
    save_model(model, options.folder, "fp16")


if __name__ == "__main__":
    main()
