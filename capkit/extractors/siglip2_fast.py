"""Turn SigLIP 2's published tower into the smaller one of the `siglip2_fast` extractor, without torch.

It reads a picture of 176 pixels, which is 121 patches where the published one reads 196. Small adapters, which
`benchmarks.distillation` trained to give `siglip2`'s features, are added to its weights, and so cost nothing to run.
Models are trained on exactly these features, so other adapters or merges need another name in the registry.
"""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from msgspec.structs import replace

from capkit.extractors.siglip2_checkpoint import Tower, read_tower
from capkit.utils.cache import fingerprint_of_arrays

log = logging.getLogger(__name__)

ADAPTERS_FILE = Path(__file__).with_name("siglip2_fast.safetensors")
PATCHES_ON_A_SIDE = 11
MERGES = (4, 4, 4, 8, 8, 12, 16, 16, 0, 0, 0, 0)  # in each layer. Early merges save more time, and do far more harm
# Of google/siglip2-base-patch16-224, the only weights that the adapters fit.
_PUBLISHED_FINGERPRINT = "48b2746c045cac66e7828f96144e56fee44e1ad0921ff5f6ae4d1636e11540e7"
_POSITIONS = "embeddings.position_embedding.weight"


def shrunk(tower: Tower) -> Tower:
    """Return the tower for the smaller picture, by leaving out the middle rows and columns of its positions.

    That keeps neighbours together, and the few positions on the edge whose tokens the tower uses as scratch space.
    Interpolating the positions, as is usual, blurs both, and does three times the harm to the names that it sees.
    """
    config = tower.config
    side = PATCHES_ON_A_SIDE
    full_side = config.image_size // config.patch_size
    kept = np.r_[: side // 2, full_side - (side + 1) // 2 : full_side]
    grid = tower.weights[_POSITIONS].reshape(full_side, full_side, -1)
    tower.weights[_POSITIONS] = grid[np.ix_(kept, kept)].reshape(side * side, -1)
    return tower._replace(config=replace(config, image_size=side * config.patch_size), merges=MERGES)


def add_adapters(weights: dict[str, np.ndarray], adapters: Mapping[str, np.ndarray]) -> None:
    """Add to each weight, in place, its `shift`, or the matmul of its `up` [out, rank] and `down` [rank, in].

    The adapters are small float16 numbers, whose sums float64 holds exactly. So every machine gets the same weights,
    which a tuned tower's `stable_names` need.
    """
    for name, weight in weights.items():
        if f"{name}.shift" in adapters:
            weights[name] = weight + adapters[f"{name}.shift"]
        elif f"{name}.up" in adapters:
            change = adapters[f"{name}.up"].astype(np.float64) @ adapters[f"{name}.down"].astype(np.float64)
            weights[name] = weight + change.astype(np.float32).reshape(weight.shape)


def read_fast_tower(checkpoint: str) -> Tower:
    """Read the published tower, shrunk and adapted. Any other checkpoint has no adapters, and is left as it is."""
    tower = read_tower(checkpoint)
    if tower.fingerprint != _PUBLISHED_FINGERPRINT:
        log.info("siglip2_fast has no adapters for %s, so it runs at full size, as siglip2 does.", checkpoint)
        return tower
    tower = shrunk(tower)
    adapters = safetensors.numpy.load_file(ADAPTERS_FILE)
    add_adapters(tower.weights, adapters)
    digest = fingerprint_of_arrays([*adapters.values(), np.array(MERGES, "<i8")])
    return tower._replace(fingerprint=f"{tower.fingerprint}+{digest}")  # `ExtractorSpec.teacher` reads both parts


# The extractors that are a `MergingSiglip`, each with the function that reads its tower from a checkpoint.
TOWER_READERS = {"siglip2": read_tower, "siglip2_fast": read_fast_tower}
