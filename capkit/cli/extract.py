"""`capkit extract`."""

from pathlib import Path
from typing import Annotated

import typer

from capkit.cli import options
from capkit.registry import DEFAULT_EXTRACTOR, REGISTRY
from capkit.utils.display import printable

Extractor = Annotated[
    str | None,
    options.one_of(*REGISTRY, more=f"Join several with +. By default the store's own, or else {DEFAULT_EXTRACTOR}."),
]


def extract(
    dataset: options.DatasetArgument,
    out: Annotated[Path, typer.Option(help="The feature store to write, such as features.h5.")],
    extractor: Extractor = None,
    images: options.Images = None,
    weights: options.Weights = None,
    runtime: options.Runtime = "auto",
    device: options.Device = None,
    precision: options.Precision = None,
    batch: options.Batch = None,
    settings: options.Settings = None,
    fps: options.Fps = None,
) -> None:
    """Write a data set's features to a store. Run again, it resumes."""
    from capkit.tasks import extract as task
    from capkit.utils.distributed import process_group

    result = task.extract(
        dataset,
        out,
        extractor=extractor,
        images=images,
        weights=weights,
        runtime=runtime,
        device=device,
        precision=precision,
        batch=batch,
        settings=settings or (),
        fps=fps,
    )
    if not process_group().is_rank_zero:
        return
    print(f"{printable(result.store)} holds the features of {result.stored} of {result.photos} photos.")
    raise options.exit_for(result.stored, len(result.failures))
