"""`capkit extract`."""

from pathlib import Path
from typing import Annotated

import typer

from capkit.cli import options
from capkit.errors import exit_status
from capkit.registry import DEFAULT_EXTRACTOR, REGISTRY
from capkit.runtime.options import LoadOptions
from capkit.utils.display import printable

EXAMPLE = "Example: capkit extract photos/ --out features.h5"

Extractor = Annotated[
    str | None,
    options.one_of(*REGISTRY, more=f"Join several with +. By default the store's own, or else {DEFAULT_EXTRACTOR}."),
]


@options.with_load_options(without=("beam", "trust_engines"))
def extract(
    load: LoadOptions,
    dataset: options.DatasetArgument,
    out: Annotated[Path, typer.Option(help="The feature store to write, such as features.h5.")],
    extractor: Extractor = None,
    settings: options.Settings = None,
    images: options.Images = None,
    columns: options.Columns = None,
    fps: options.Fps = None,
) -> None:
    """Write a data set's features to a store.

    Run again, it extracts only the photos that are new or have changed.
    """
    from capkit.tasks import extract as task
    from capkit.utils.distributed import process_group

    result = task.extract(
        dataset,
        out,
        extractor=extractor,
        images=images,
        columns=columns,
        settings=settings or (),
        fps=fps,
        **load.given(),
    )
    if not process_group().is_rank_zero:
        return
    print(f"{printable(result.store)} holds the features of {result.stored} of {result.photos} photos.")
    raise typer.Exit(exit_status(result.stored, len(result.failures)))
