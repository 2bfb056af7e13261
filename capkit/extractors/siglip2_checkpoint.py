"""Read the vision tower of a SigLIP checkpoint into NumPy arrays. `siglip2.py` is the network that they fill.

This needs neither torch nor transformers, so a small install can fill the tower's graph from it.
"""

import re
from typing import NamedTuple

import msgspec
import numpy as np

from capkit.errors import CapkitError
from capkit.extractors.hub import checkpoint_file, naming_a_bad_checkpoint, read_arrays
from capkit.utils.cache import fingerprint_of_arrays
from capkit.utils.files import decode_json

# What follows this in a checkpoint is the name of a weight of the tower, as `MergingSiglip` has it.
_TOWER_PREFIX = re.compile(r"(vision_model\.)?(encoder\.|(?=embeddings\.|post_layernorm\.|head\.))")


class TowerConfig(msgspec.Struct, frozen=True):
    """A tower's sizes. The names and defaults are those of a checkpoint's `config.json`."""

    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    image_size: int = 224
    patch_size: int = 16
    layer_norm_eps: float = 1e-6
    hidden_act: str = "gelu_pytorch_tanh"
    vision_use_head: bool = True


class Tower(NamedTuple):
    """All that `MergingSiglip` is made from."""

    config: TowerConfig
    weights: dict[str, np.ndarray]  # float32, under the names of `MergingSiglip`'s parameters
    fingerprint: str
    merges: tuple[int, ...] | None = None  # how many each layer makes. By default, as many as leave 49 tokens


def _read_config(checkpoint: str) -> TowerConfig:
    settings = decode_json(checkpoint_file(checkpoint, "config.json").read_bytes(), dict)
    family = settings.get("model_type", "timm").partition("_")[0]
    if family != "siglip":
        raise ValueError(f"it is a {family} model, and not siglip")
    config = msgspec.convert(settings.get("vision_config", settings), TowerConfig)
    if config.hidden_act != "gelu_pytorch_tanh" or not config.vision_use_head:
        raise CapkitError(f"The siglip2 extractor needs SigLIP's own GELU and pooling head, unlike {checkpoint}.")
    return config


def _name_in_tower(stored_name: str) -> str | None:
    prefix = _TOWER_PREFIX.match(stored_name)
    return stored_name[prefix.end() :] if prefix else None


def _fuse_projections(weights: dict[str, np.ndarray], layers: int) -> None:
    """Give queries, keys and values one matrix. No value changes, so `stable_names` are the same on every machine."""
    for layer in range(layers):
        prefix = f"layers.{layer}.self_attn"
        for kind in ("weight", "bias"):
            separate = [weights.pop(f"{prefix}.{projection}.{kind}") for projection in ("q_proj", "k_proj", "v_proj")]
            weights[f"{prefix}.qkv_proj.{kind}"] = np.concatenate(separate)


def read_tower(checkpoint: str) -> Tower:
    """Read a checkpoint's tower, and download it first if need be. The fingerprint is of the published weights."""
    with naming_a_bad_checkpoint(checkpoint):
        config = _read_config(checkpoint)
        weights = read_arrays(checkpoint, {"siglip": "SiglipVisionModel"}, "vision_model", _name_in_tower)
        fingerprint = fingerprint_of_arrays(weights.values())
        _fuse_projections(weights, config.num_hidden_layers)
    return Tower(config, weights, fingerprint)
