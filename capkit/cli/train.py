"""`capkit train`."""

from pathlib import Path
from typing import Annotated

import typer

from capkit.cli import options


def train(
    dataset: options.DatasetArgument,
    out: Annotated[Path, typer.Option(help="The run folder. It works as --model afterwards.")],
    preset: Annotated[str, typer.Option(help="small, lregt or transformer.")] = "small",
    config: Annotated[Path | None, typer.Option(help="A TOML or JSON file of settings that change the preset.")] = None,
    settings: options.Settings = None,
    start: Annotated[Path | None, typer.Option("--from", help="Start from this model, adding any new words.")] = None,
    features: options.Features = None,
    images: options.Images = None,
    weights: options.Weights = None,
    device: options.Device = None,
    max_steps: Annotated[int | None, typer.Option(min=1, help="Stop once the run has taken this many steps.")] = None,
    workers: Annotated[int, typer.Option(min=0, help="Threads that load batches.")] = 4,
) -> None:
    """Train a captioner, extracting features first if none are given. Run again, it resumes."""
    from capkit.config import read_config
    from capkit.data.dataset import read_dataset
    from capkit.team import team
    from capkit.training.recipe import make_recipe

    recipe = make_recipe(preset, config, settings or (), read_config(start).architecture if start else None)
    photos = read_dataset(dataset, images)
    from capkit.training.train import Job
    from capkit.training.train import train as run

    score = run(Job(photos, out, recipe, features or (), start, device, weights, max_steps, workers))
    if team().leads:
        print(f"{out} holds the best model: val CIDEr {score:.1f}.")
