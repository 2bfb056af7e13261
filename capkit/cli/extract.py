"""`capkit extract`."""

from pathlib import Path
from typing import Annotated

import typer

from capkit.cli import options


def extract(
    dataset: options.DatasetArgument,
    out: Annotated[Path, typer.Option(help="The feature store to write, such as features.h5.")],
    extractor: Annotated[str, typer.Option(help="The extractor's name.")] = "siglip",
    images: options.Images = None,
    weights: options.Weights = None,
    runtime: options.Runtime = "auto",
    device: options.Device = None,
    precision: options.Precision = None,
    batch: options.Batch = None,
) -> None:
    """Write a data set's features to a store. Run again, it resumes."""
    from capkit.data.dataset import read_dataset
    from capkit.team import team
    from capkit.vision.extraction import extract_with

    photos = read_dataset(dataset, images)
    failures = extract_with(photos, out, extractor, weights, runtime, device, precision, batch)
    if not team().leads:
        return
    done = len(photos.photos) - len(failures)
    print(f"{out} holds the features of {done} of {len(photos.photos)} photos.")
    raise options.exit_for(len(failures), done)
