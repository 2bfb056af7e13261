"""`capkit caption`."""

import logging
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from capkit.cli import options
from capkit.cli.controls import GivenControls, with_controls
from capkit.errors import CapkitError, exit_status
from capkit.jobs.writers import FORMATS
from capkit.runtime.options import LoadOptions

log = logging.getLogger(__name__)

EXAMPLE = "Example: capkit caption photos --out captions.csv --style sentence --update"

_OUTPUT = "Output"
_SIDECARS = "Files beside the photos"
_LARGE_JOBS = "Large jobs"


def _option(panel: str, help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel)


Paths = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="PATH",
        help="Photos, videos, tar or Parquet files, or folders; - is standard input.",
        show_default=False,
    ),
]
Fps = Annotated[float | None, typer.Option(help="Captions a second of video. By default 1.")]

Out = Annotated[Path | None, _option(_OUTPUT, "Write to this file. The same command resumes an interrupted job.")]
Format = Annotated[
    str | None,
    options.one_of(*FORMATS, more="By default text, or what --out suggests. Tables also hold keywords.", panel=_OUTPUT),
]
Update = Annotated[
    bool, _option(_OUTPUT, "Caption only new and changed photos, and keep the corrections in --out.", "--update")
]
Overwrite = Annotated[
    bool, _option(_OUTPUT, "Discard --out and any corrections in it, and redo capkit's own side-cars.", "--overwrite")
]
MinConfidence = Annotated[
    float | None, _option(_OUTPUT, "From 0 to 1. Mark less sure captions for review, and charts, logos and the like.")
]
Attention = Annotated[Path | None, _option(_OUTPUT, "Draw where the model looked, for one photo.")]

Xmp = Annotated[
    bool, _option(_SIDECARS, "Put the caption and keywords into photo.jpg.xmp, for a photo library.", "--xmp")
]
Sidecar = Annotated[
    bool, _option(_SIDECARS, "Write the caption to photo.txt, unless a person wrote or edited that.", "--sidecar")
]
SidecarSuffix = Annotated[
    str | None, _option(_SIDECARS, "The suffix for --sidecar, such as .caption. By default .txt.")
]

PathsFrom = Annotated[
    str | None, _option(_LARGE_JOBS, "A list of paths, one on each line; - is standard input.", metavar="FILE")
]
Columns = Annotated[
    str | None, _option(_LARGE_JOBS, "The picture to caption, if an archive has several.", metavar="image=NAME")
]
Shard = Annotated[
    str | None, _option(_LARGE_JOBS, "Caption only the Ith of N parts of the inputs, from 0.", metavar="I/N")
]
Ray = Annotated[bool, _option(_LARGE_JOBS, "Caption on Ray's workers, each with a model. It needs --out.", "--ray")]
RayAddress = Annotated[
    str | None, _option(_LARGE_JOBS, "A Ray cluster to join, or auto. By default RAY_ADDRESS, or else a local Ray.")
]
Workers = Annotated[
    int | None, _option(_LARGE_JOBS, "How many of Ray's workers. By default one for each GPU, or each four cores.")
]


@options.with_load_options()
@with_controls(before="paths_from")
def caption(
    load: LoadOptions,
    controls: GivenControls,
    paths: Paths = None,
    model: options.Model = None,
    fps: Fps = None,
    out: Out = None,
    format: Format = None,
    update: Update = False,
    overwrite: Overwrite = False,
    min_confidence: MinConfidence = None,
    attention: Attention = None,
    xmp: Xmp = False,
    sidecar: Sidecar = False,
    sidecar_suffix: SidecarSuffix = None,
    paths_from: PathsFrom = None,
    columns: Columns = None,
    shard: Shard = None,
    ray: Ray = False,
    ray_address: RayAddress = None,
    workers: Workers = None,
) -> None:
    """Caption photos and videos."""
    if not paths and paths_from is None:
        raise CapkitError("There is nothing to caption. Give photos, videos or folders, or --paths-from.")

    from capkit.jobs.job import Job
    from capkit.tasks.caption import run
    from capkit.utils.files import as_path

    job = Job(
        paths or [],
        model,
        load,
        controls.decoding,
        out=as_path(out) or sys.stdout,
        format=format,
        update=update,
        overwrite=overwrite,
        min_confidence=min_confidence,
        sidecar=sidecar,
        sidecar_suffix=sidecar_suffix,
        xmp=xmp,
        attention=as_path(attention),
        protected=controls.files,
        fps=fps,
        paths_from=paths_from,
        columns=columns,
        shard=shard,
        ray=ray,
        ray_address=ray_address,
        workers=workers,
    )
    result = run(job)
    done = result.captioned + result.kept
    if done and (out or job.has_sidecars):
        place = f" in {out}" if out else ""
        kept = f" Kept as they were: {result.kept}." if result.kept else ""
        log.info("Captions%s: %d.%s Failed inputs: %d.", place, result.captioned, kept, result.failed)
    if done and min_confidence is not None:
        log.info("Marked for review: %d of %d new captions.", result.to_review, result.captioned)
    if result.captioned == 1 and model:
        from capkit.tasks.next_commands import after_caption

        if command := after_caption(model, job.paths):
            log.info("Next: %s", command)
    raise typer.Exit(exit_status(done, result.failed))
