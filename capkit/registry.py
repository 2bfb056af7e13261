"""The extractors that capkit knows, and where their pretrained weights may come from.

To add an extractor, write a `capkit.extractors.base.Backbone` in a new file and give it an entry in `REGISTRY`.
Classes are named by their path, and the cache is imported late, so that `capkit --help` reads the table
quickly.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from capkit.errors import CapkitError

DEFAULT_EXTRACTOR = "siglip2_fast"
NO_WEIGHTS = "none"  # the checkpoint of an extractor that loads nothing


@dataclass(frozen=True)
class Entry:
    """One extractor."""

    class_path: str  # of its Backbone
    checkpoint: str = NO_WEIGHTS  # its default weights
    has_text_tower: bool = False  # whether its checkpoints also embed text
    settings: tuple[str, ...] = ()  # the fields of VisionSettings that it reads. The others are refused


_DETECTOR_SETTINGS = ("detector_size", "regions", "threshold", "least_regions")

REGISTRY = {
    "siglip": Entry("capkit.extractors.contrastive.Contrastive", "google/siglip-base-patch16-224", has_text_tower=True),
    "siglip2": Entry("capkit.extractors.siglip2.MergingSiglip", "google/siglip2-base-patch16-224", has_text_tower=True),
    "siglip2_fast": Entry(
        "capkit.extractors.siglip2.FastSiglip", "google/siglip2-base-patch16-224", has_text_tower=True
    ),
    "clip": Entry("capkit.extractors.contrastive.Contrastive", "openai/clip-vit-base-patch32", has_text_tower=True),
    "resnet": Entry("capkit.extractors.resnet.ResNet", "microsoft/resnet-50"),
    "detr": Entry("capkit.extractors.detr.Detr", "facebook/detr-resnet-50", settings=_DETECTOR_SETTINGS),
    "faster-rcnn": Entry(
        "capkit.extractors.faster_rcnn.FasterRcnn", "torchvision-coco", settings=(*_DETECTOR_SETTINGS, "proposals")
    ),
    "context": Entry(
        "capkit.extractors.contrastive.Context",
        "google/siglip-base-patch16-224",
        has_text_tower=True,
        settings=("crops",),
    ),
}

# What this process was given with --weights. The trust file remembers the same, but may not be writable.
_named_by_the_user: set[str] = set()


def default_checkpoint(name: str) -> str:
    """Return where an extractor's weights come from when --weights is not given."""
    return REGISTRY[name].checkpoint


def has_text_tower(name: str) -> bool:
    """Whether an extractor's checkpoints also embed text, in the space of their image embeddings."""
    return REGISTRY[name].has_text_tower


def vision_settings(name: str) -> tuple[str, ...]:
    """Return the names of the `vision.*` settings that an extractor reads."""
    return REGISTRY[name].settings


def _parse_weights(checkpoints: dict[str, str], weights: str) -> dict[str, str]:
    """Read --weights into a checkpoint for each extractor that it names."""
    # A path may hold commas and equals signs, so only a known name followed by "=" starts an item.
    item_start = "|".join(f"{re.escape(name)}=" for name in REGISTRY)
    if not re.match(item_start, weights):
        if len(set(checkpoints.values())) > 1:
            raise CapkitError(f"Say whose weights those are, as in --weights {next(iter(checkpoints))}={weights}")
        return dict.fromkeys(checkpoints, weights)

    given = {}
    for item in re.split(f",(?={item_start})", weights):
        name, _, checkpoint = item.partition("=")
        if name not in checkpoints:
            raise CapkitError(f"--weights names {name}, and the extractor is {'+'.join(checkpoints)}.")
        if name in given:
            raise CapkitError(f"--weights names {name} twice. Give it one checkpoint.")
        if not checkpoint:
            raise CapkitError(f"--weights gives nothing after {name}=. Put a folder or a hub name there.")
        given[name] = checkpoint
    return given


def locate_weights(checkpoints: dict[str, str], weights: str | None) -> dict[str, str]:
    """Apply --weights to each extractor's checkpoint, and remember that the user named those places.

    `weights` is one checkpoint for a lone extractor, or NAME=CHECKPOINT,NAME=CHECKPOINT. Paths are made absolute.
    """
    from capkit.utils.cache import trust

    located = dict(checkpoints)
    if not weights:
        return located
    for name, checkpoint in _parse_weights(checkpoints, weights).items():
        if default_checkpoint(name) == NO_WEIGHTS:
            raise CapkitError(f"The {name} extractor loads no weights, so --weights cannot apply to it.")
        path = Path(checkpoint).expanduser()
        if path.exists():
            checkpoint = str(path.resolve())
        else:
            trust("weights", checkpoint)
        _named_by_the_user.add(checkpoint)
        located[name] = checkpoint
    return located


def require_consent(checkpoint: str) -> None:
    """Raise unless capkit may go to the network for this checkpoint: it is a default, or the user has named it.

    A model's files may come from anyone, so they alone cannot make capkit contact another machine. Weights that are
    already on this one need no consent. They are read as data, with the network off, and must match the model's
    fingerprint.
    """
    from capkit.utils.cache import is_trusted

    is_default = any(entry.checkpoint == checkpoint for entry in REGISTRY.values())
    if is_default or checkpoint in _named_by_the_user or is_trusted("weights", checkpoint):
        return
    raise CapkitError(
        f"This model takes its extractor's weights from {checkpoint!r}, which has not been named on this machine. "
        "If you trust it, pass it once with --weights, or give a copy's place."
    )
