"""`capkit caption`."""

import logging
import sys
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from capkit.cli import controls, options
from capkit.errors import CapkitError

log = logging.getLogger(__name__)

Paths = Annotated[
    list[str] | None,
    typer.Argument(help="Photos, videos, tar or Parquet files, or folders; - is standard input.", show_default=False),
]
Out = Annotated[Path | None, typer.Option(help="Write to this file. Run again, an interrupted job resumes.")]
Format = Annotated[
    str | None,
    options.one_of(
        "text", "jsonl", "csv", "parquet", "coco", "vtt", "html", more="By default text, or what --out suggests."
    ),
]
Update = Annotated[
    bool, typer.Option("--update", help="Caption only the photos that are new or changed, and keep the edits in --out.")
]
Sidecar = Annotated[
    bool, typer.Option("--sidecar", help="Write photo.txt beside each photo, unless a person wrote or edited it.")
]
SidecarSuffix = Annotated[str | None, typer.Option(help="The side-cars' suffix, such as .caption. By default .txt.")]
MinConfidence = Annotated[
    float | None, typer.Option(help="From 0 to 1. Mark the captions with a lower confidence for review.")
]
Fps = Annotated[float | None, typer.Option(help="Captions a second of video. By default 1.")]
Attention = Annotated[Path | None, typer.Option(help="Draw where the model looked, for one photo.")]
PathsFrom = Annotated[
    str | None, typer.Option(metavar="FILE", help="A list of paths, one on each line; - is standard input.")
]
Shard = Annotated[
    str | None, typer.Option(metavar="I/N", help="Caption only the Ith of N parts of the inputs, from 0.")
]
Ray = Annotated[bool, typer.Option("--ray", help="Caption on Ray's workers, each with a model. It needs --out.")]
RayAddress = Annotated[
    str | None, typer.Option(help="A Ray cluster to join, or auto. By default RAY_ADDRESS, or else a local Ray.")
]
Workers = Annotated[
    int | None, typer.Option(help="How many of Ray's workers. By default one for each GPU, or each four cores.")
]


def caption(
    paths: Paths = None,
    model: options.Model = None,
    out: Out = None,
    format: Format = None,
    update: Update = False,
    sidecar: Sidecar = False,
    sidecar_suffix: SidecarSuffix = None,
    min_confidence: MinConfidence = None,
    fps: Fps = None,
    attention: Attention = None,
    overwrite: options.Overwrite = False,
    ban: controls.Ban = None,
    prefix: controls.Prefix = None,
    min_words: controls.MinWords = None,
    max_words: controls.MaxWords = None,
    alternatives: controls.Alternatives = None,
    style: controls.Style = "plain",
    as_photo: controls.AsPhoto = False,
    paths_from: PathsFrom = None,
    shard: Shard = None,
    ray: Ray = False,
    ray_address: RayAddress = None,
    workers: Workers = None,
    runtime: options.Runtime = "auto",
    device: options.Device = None,
    precision: options.Precision = None,
    beam: options.Beam = None,
    batch: options.Batch = None,
    weights: options.Weights = None,
    trust_engines: options.TrustEngines = False,
) -> None:
    """Caption photos and videos."""
    if not paths and paths_from is None:
        raise CapkitError("There is nothing to caption. Give photos, videos or folders, or --paths-from.")

    from capkit.tasks import caption as task

    result = task.caption(
        paths or [],
        model,
        out=out or sys.stdout,
        format=format,
        update=update,
        sidecar=sidecar,
        sidecar_suffix=sidecar_suffix,
        min_confidence=min_confidence,
        fps=fps,
        attention=attention,
        overwrite=overwrite,
        ban=controls.banned_words(ban),
        prefix=prefix or "",
        min_words=min_words,
        max_words=max_words,
        alternatives=alternatives,
        style=cast(Any, style),  # the task checks it
        as_photo=as_photo,
        protected=controls.ban_files(ban),
        paths_from=paths_from,
        shard=shard,
        ray=ray,
        ray_address=ray_address,
        workers=workers,
        runtime=runtime,
        device=device,
        precision=precision,
        beam=beam,
        batch=batch,
        weights=weights,
        trust_engines=trust_engines,
    )
    done = result.captioned + result.kept
    if done and (out or sidecar):
        place = f" in {out}" if out else ""
        kept = f" Kept as they were: {result.kept}." if result.kept else ""
        log.info("Captions%s: %d.%s Unreadable inputs: %d.", place, result.captioned, kept, result.failed)
    if done and min_confidence is not None:
        log.info("Marked for review: %d of %d new captions.", result.to_review, result.captioned)
    raise options.exit_for(done, result.failed)
