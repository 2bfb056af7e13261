"""`capkit eval`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from capkit.cli import options
from capkit.errors import exit_status
from capkit.runtime.options import LoadOptions

EXAMPLE = "Example: capkit eval photos/ --model runs/photos --report report.html"

_METRICS_PANEL = "Metrics"


def _output(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Output")


# These are `capkit compare`'s options too.
Split = Annotated[
    Literal["train", "val", "test", "all"] | None,
    typer.Option(help="The photos to score. By default test.", rich_help_panel=options.DATA_PANEL),
]
Meteor = Annotated[
    bool, typer.Option(help="METEOR needs Java, and takes some seconds to start.", rich_help_panel=_METRICS_PANEL)
]
Spice = Annotated[
    bool,
    typer.Option("--spice", help="Add SPICE, which needs Java 8 to 14 and a download.", rich_help_panel=_METRICS_PANEL),
]

Models = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FOLDER",
        help="A model, run or export. Repeat for an ensemble. By default CAPKIT_MODEL, or else the bundled model.",
    ),
]
Results = Annotated[
    Path | None, typer.Option(help="Score this file instead of a model: COCO results, JSON lines or CSV.")
]
Lexicon = Annotated[
    Path | None,
    typer.Option(help="A LIWC .dic file: report each category's share of words.", rich_help_panel=_METRICS_PANEL),
]


@options.with_load_options()
def evaluate(
    load: LoadOptions,
    dataset: options.DatasetArgument,
    model: Models = None,
    results: Results = None,
    split: Split = None,
    features: options.Features = None,
    images: options.Images = None,
    columns: options.Columns = None,
    fps: options.Fps = None,
    meteor: Meteor = True,
    spice: Spice = False,
    lexicon: Lexicon = None,
    save_results: Annotated[Path | None, _output("Write the captions as a COCO results file.")] = None,
    submission: Annotated[Path | None, _output("Add the captions to this zip for COCO's server.")] = None,
    per_image: Annotated[Path | None, _output("Write each photo's scores, as JSON lines.")] = None,
    report: Annotated[Path | None, _output("Write an HTML page with the best and worst photos.")] = None,
    overwrite: Annotated[bool, _output("Replace files that exist.", "--overwrite")] = False,
    as_json: Annotated[bool, _output("Print JSON.", "--json")] = False,
) -> None:
    """Score a model or a file of captions on a data set."""
    from capkit.tasks import evaluate as task
    from capkit.utils.distributed import process_group

    evaluation = task.evaluate(
        dataset,
        model,
        results=results,
        split=split,
        images=images,
        columns=columns,
        fps=fps,
        features=features,
        meteor=meteor,
        spice=spice,
        lexicon=lexicon,
        save_results=save_results,
        submission=submission,
        per_image=per_image,
        report=report,
        overwrite=overwrite,
        require_scores=as_json,
        **load.given(),
    )
    if evaluation.scores and process_group().is_rank_zero:
        print(evaluation.as_json() if as_json else evaluation)
    raise typer.Exit(exit_status(evaluation.photos, evaluation.failures))
