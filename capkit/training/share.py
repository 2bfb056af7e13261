"""A run's `share/` folder: its model with a model card, and nothing private, for `hf upload` to publish whole.

The rest of a run names its photos, holds their features, and records where things are on this machine.
"""

import shutil
from pathlib import Path

import msgspec

from capkit import __version__
from capkit.artifacts.manifest import portable_config
from capkit.config import BUNDLED_MODEL, CONFIG_FILE, WEIGHTS_FILE, ExtractorSpec, read_config
from capkit.models.captioner import Captioner
from capkit.training.job import Job
from capkit.training.outcome import TrainResult
from capkit.utils.files import atomic, write_json

SHARE_FOLDER = "share"
CARD_FILE = "README.md"

_FACTS_START = b"<!-- Training rewrites what stands between this comment and the next. -->"
_FACTS_END = b"<!-- The end of what training rewrites. -->"
_NEW_CARD = b"""---
library_name: capkit
pipeline_tag: image-to-text
tags:
- image-captioning
---

# An image captioner

This model runs with capkit. In the command below, put this repository's name in place of `OWNER/NAME`.

%b
%b
""" % (_FACTS_START, _FACTS_END)


def _describe_extractor(extractor: ExtractorSpec | None) -> str:
    if extractor is None:
        return "None: the model reads features that another tool made"
    descriptions = []
    for part, published in zip(extractor.parts, extractor.portable().parts, strict=True):
        if part == published:
            descriptions.append(f"`{part.name}`, from `{part.checkpoint}`")
        else:
            advice = f"Unless that was a copy of `{published.checkpoint}`, give `--weights`"
            descriptions.append(f"`{part.name}`, from local weights. {advice}")
    return "; ".join(descriptions)


def _facts(job: Job, result: TrainResult, model: Captioner) -> str:
    """Return the part of the card that follows from the run, as Markdown."""
    extractor = model.config.extractor
    command = "caption photo.jpg" if extractor else "eval DATASET --features FEATURES"
    start = "capkit's bundled model" if job.start == BUNDLED_MODEL else "another model"
    rows = {
        "Model": job.model_name,
        "Parameters": f"{sum(weight.numel() for weight in model.parameters()) / 1e6:.2f} M",
        "Extractor": _describe_extractor(extractor),
        "Training": f"{len(job.train_photos):,} photos, from {start if job.start else 'scratch'}",
        "Steps": f"{result.steps:,} of {result.total_steps:,}",
        "capkit": __version__,
    }
    if result.after.val_cider is not None:
        rows["Val CIDEr-D"] = f"{result.after.val_cider:.1f} on {len(job.val_photos):,} photos"
    settings = msgspec.json.format(msgspec.json.encode(job.recipe)).decode()
    blocks = [
        f"```sh\ncapkit {command} --model hf:OWNER/NAME\n```",
        "\n".join(["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in rows.items())]),
        f"<details><summary>The training settings</summary>\n\n```json\n{settings}\n```\n\n</details>",
    ]
    return "\n\n".join(blocks)


def _write_card(path: Path, facts: str) -> None:
    """Put the facts between the card's two comments. The rest is its owner's, as is a card without the comments."""
    card = path.read_bytes() if path.exists() else _NEW_CARD
    before, _, rest = card.partition(_FACTS_START)
    _, has_both_comments, after = rest.partition(_FACTS_END)
    if has_both_comments:
        with atomic(path) as temporary:
            temporary.write_bytes(before + b"\n\n".join([_FACTS_START, facts.encode(), _FACTS_END]) + after)


def write_share_folder(job: Job, result: TrainResult, model: Captioner) -> None:
    """Copy the model that a run keeps into its `share/` folder, and bring the card up to date."""
    folder = job.out / SHARE_FOLDER
    write_json(folder / CONFIG_FILE, portable_config(read_config(job.out)))
    with atomic(folder / WEIGHTS_FILE) as temporary:
        shutil.copyfile(job.out / WEIGHTS_FILE, temporary)
    _write_card(folder / CARD_FILE, _facts(job, result, model))
