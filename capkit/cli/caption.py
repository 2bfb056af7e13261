"""`capkit caption`."""

import logging
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from capkit.cli import options

log = logging.getLogger(__name__)


def caption(
    paths: Annotated[list[Path], typer.Argument(help="Photos, or folders of them.", show_default=False)],
    model: options.Model = None,
    runtime: options.Runtime = "auto",
    device: options.Device = None,
    precision: options.Precision = None,
    beam: options.Beam = None,
    batch: options.Batch = None,
    weights: options.Weights = None,
    trust_engines: options.TrustEngines = False,
    output_format: Annotated[Literal["text", "jsonl", "csv", "coco"], typer.Option("--format")] = "text",
) -> None:
    """Caption photos."""
    from capkit.api import load
    from capkit.data.images import photos_under
    from capkit.data.results import result_writer
    from capkit.errors import PhotoError

    loaded = load(
        model,
        runtime,
        device=device,
        precision=precision,
        beam=beam,
        batch=batch,
        weights=weights,
        trust_engines=trust_engines,
    )
    photos, failed, done = [], 0, 0
    for path in paths:
        found = photos_under(path) if path.is_dir() else [path]
        if not found:
            log.error("%s holds no photos.", path)
            failed += 1
        photos += found
    with result_writer(sys.stdout, output_format, named=photos != paths[:1] or len(paths) > 1) as write:
        for photo, result in zip(photos, loaded.stream(photos), strict=True):
            if isinstance(result, PhotoError):
                log.error("%s", result)
                failed += 1
            else:
                write(str(photo), result)
                done += 1
    raise options.exit_for(failed, done)
