"""`capkit compare`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from capkit.cli import options
from capkit.cli.evaluate import Meteor, Spice, Split
from capkit.errors import CapkitError, exit_status
from capkit.runtime.options import LoadOptions

EXAMPLE = "Example: capkit compare runs/base-* runs/mine-* --data photos/ --format latex"

_OUTPUT = "Output"

Runs = Annotated[
    list[Path],
    typer.Argument(
        metavar="RUN",
        help="Runs, models, exports or results files. The first is the baseline. Seeds of one recipe share a row.",
    ),
]
Data = Annotated[Path, typer.Option(help="A caption file, or its folder.", rich_help_panel=options.DATA_PANEL)]
Top = Annotated[
    int | None,
    typer.Option(min=0, help="For two runs, list this many gains and losses. By default 5.", rich_help_panel=_OUTPUT),
]
Format = Annotated[
    Literal["text", "markdown", "latex"] | None,
    typer.Option("--format", help="The tables' format. By default text.", rich_help_panel=_OUTPUT),
]


@options.with_load_options()
def compare(
    load: LoadOptions,
    runs: Runs,
    data: Data,
    split: Split = None,
    features: options.Features = None,
    images: options.Images = None,
    columns: options.Columns = None,
    meteor: Meteor = True,
    spice: Spice = False,
    fps: options.Fps = None,
    top: Top = None,
    layout: Format = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.", rich_help_panel=_OUTPUT)] = False,
) -> None:
    """Compare runs in one table, with bootstrap intervals."""
    from capkit.tasks import compare as task
    from capkit.utils.distributed import process_group

    if as_json and layout:
        raise CapkitError("--json prints no tables. Leave out --format or --json.")
    comparison = task.compare(
        runs,
        data=data,
        split=split,
        images=images,
        fps=fps,
        features=features,
        columns=columns,
        meteor=meteor,
        spice=spice,
        top=top,
        **load.given(),
    )
    if process_group().is_rank_zero:
        print(comparison.as_json() if as_json else comparison.as_tables(layout or "text"))
    raise typer.Exit(exit_status(comparison.photos, comparison.failures))
