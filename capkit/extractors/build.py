"""Build an extractor by name, or as a model describes it, and check that it has the weights that the model knows."""

import pkgutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import nn

from capkit.config import TUNED, ExtractorSpec, PartSpec, Preprocessing, VisionSettings
from capkit.errors import CapkitError
from capkit.extractors.base import Backbone, Extractor, tensor_digest
from capkit.models.storage import read_tensors
from capkit.registry import REGISTRY, default_checkpoint, locate_weights


def stable_names(parameters: Iterable[nn.Parameter]) -> dict[str, nn.Parameter]:
    """Name each weight after its pretrained values. Tuned weights are stored under these names.

    The names that transformers gives them change between its versions.
    """
    named = {}
    times_seen = Counter[str]()
    for parameter in parameters:
        digest = tensor_digest(parameter).hex()[:24]
        times_seen[digest] += 1
        named[f"{digest}-{times_seen[digest]}"] = parameter
    return named


def _build(checkpoints: dict[str, str], settings: VisionSettings) -> tuple[ExtractorSpec, Extractor]:
    """Load each named backbone from its checkpoint, and describe their combination."""
    backbones: dict[str, Backbone] = {}
    parts = []
    for name, checkpoint in checkpoints.items():
        backbone_class = pkgutil.resolve_name(REGISTRY[name].class_path)
        backbones[name] = backbone_class(checkpoint, settings)
        parts.append(PartSpec(name, checkpoint, backbones[name].fingerprint()))
    extractor = Extractor(backbones).eval().requires_grad_(False)
    spec = ExtractorSpec(tuple(parts), Preprocessing(extractor.size, "bicubic"), extractor.sources, settings)
    return spec, extractor


def new_extractor(
    names: str, weights: str | None = None, settings: VisionSettings | None = None
) -> tuple[ExtractorSpec, Extractor]:
    """Load an extractor such as `siglip` or `detr+resnet`, and describe it. `weights` is the --weights option."""
    chosen = [name.strip() for name in names.split("+")]
    has_repeats = len(set(chosen)) < len(chosen)
    if has_repeats or any(name not in REGISTRY for name in chosen):
        raise CapkitError(
            f"There is no extractor named {names!r}. Choose from {', '.join(REGISTRY)}, or join several with +. "
            "Another checkpoint goes in --weights."
        )
    defaults = {name: default_checkpoint(name) for name in chosen}
    return _build(locate_weights(defaults, weights), settings or VisionSettings())


def load_pretrained_extractor(spec: ExtractorSpec) -> Extractor:
    """Load the extractor that `spec` describes, as it was before any tuning."""
    checkpoints = {part.name: part.checkpoint for part in spec.parts}
    found, extractor = _build(checkpoints, spec.settings)
    for expected_part, found_part in zip(spec.parts, found.parts, strict=True):
        expected_part.require_fingerprint(found_part.fingerprint)
    if found.preprocessing != spec.preprocessing or found.sources != spec.sources:
        raise CapkitError(f"The {spec.name} extractor does not have the sizes that the model's config.json gives it.")
    return extractor


def load_extractor(spec: ExtractorSpec) -> Extractor:
    """Load the extractor that `spec` describes, with its tuned weights if it has any."""
    extractor = load_pretrained_extractor(spec)
    if spec.tuning is None:
        return extractor
    stored = read_tensors(Path(spec.tuning.file))
    for name, parameter in stable_names(extractor.parameters()).items():
        tuned = stored.get(f"{TUNED}.{name}")
        if tuned is None or tuned.shape != parameter.shape:
            raise CapkitError(f"{spec.tuning.file} lacks some of its tuned extractor's weights. Copy it again.")
        with torch.no_grad():
            parameter.copy_(tuned)
    return extractor
