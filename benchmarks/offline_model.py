"""Write a model of the bundled one's size whose extractor has seeded random weights, for timing without a network."""

import sys
from pathlib import Path

import msgspec
import torch
import transformers

from capkit.config import BUNDLED_MODEL
from capkit.models.storage import load_model, save_model
from capkit.vision.weights import new_extractor


def main(folder: Path) -> None:
    torch.manual_seed(0)
    transformers.SiglipVisionModel(transformers.SiglipVisionConfig()).save_pretrained(folder / "siglip")
    model = load_model(BUNDLED_MODEL)
    model.config = msgspec.structs.replace(model.config, extractor=new_extractor("siglip", str(folder / "siglip"))[0])
    save_model(model, folder, "fp16")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
