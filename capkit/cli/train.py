"""`capkit train`."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from capkit.cli import options
from capkit.errors import exit_status
from capkit.runtime.options import LoadOptions
from capkit.utils.display import printable

if TYPE_CHECKING:
    from capkit.training.outcome import TrainResult

EXAMPLE = "Example: capkit train my-photos/"

_RUN = "The run"
_MODEL = "The model"
_PAPERS = "The papers' models"

Out = Annotated[
    Path | None,
    typer.Option(
        help="The run folder, which works as --model afterwards. By default runs/ and the data set's name.",
        rich_help_panel=_RUN,
    ),
]
MaxSteps = Annotated[
    int | None, typer.Option(min=1, help="Pause once the run has taken this many steps.", rich_help_panel=_RUN)
]
Workers = Annotated[int, typer.Option(min=0, help="Threads that load batches.", rich_help_panel=_RUN)]
Preset = Annotated[
    str | None,
    options.one_of(
        "small",
        "lregt",
        "lregt-paper",
        "transformer",
        "semantic",
        "fine-tune",
        more="By default a small set fine-tunes the bundled model, and a large one trains `small` from scratch.",
        panel=_MODEL,
    ),
]
Start = Annotated[
    Path | None,
    typer.Option("--from", help="Fine-tune this model, hf:OWNER/NAME or `bundled`.", rich_help_panel=_MODEL),
]
Config = Annotated[
    Path | None, typer.Option(help="A TOML or JSON file of settings that change the preset.", rich_help_panel=_MODEL)
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in xe.epochs=4.", rich_help_panel=_MODEL),
]
Extractor = Annotated[str | None, typer.Option(help="Short for --set extractor=NAME.", rich_help_panel=_MODEL)]
ExtraCaptions = Annotated[
    Path | None,
    typer.Option(help="Also train on this file of captions without photos.", rich_help_panel=options.DATA_PANEL),
]
LabelVectors = Annotated[
    str | None, typer.Option(help="For the semantic model: a Numberbatch file, or siglip.", rich_help_panel=_PAPERS)
]
Classes = Annotated[
    Path | None, typer.Option(help="The class names of M²'s features, one on each line.", rich_help_panel=_PAPERS)
]
TextBank = Annotated[
    Path | None, typer.Option(help="Texts for cross-modal context, one on each line.", rich_help_panel=_PAPERS)
]


def _summary(result: "TrainResult") -> Iterator[str]:
    """Yield the lines that show the score and a few captions, before and after."""
    before = result.before
    after = result.after
    if before and before.step == after.step:
        before = None
    if after.val_cider is None:
        yield f"{result.folder} holds the model. The set has too few val photos to score it."
    elif after.step == 0:
        yield f"No epoch beat the starting model's val CIDEr of {after.val_cider:.1f} yet, so {result.folder} holds it."
    elif before is None:
        yield f"{result.folder} holds the model: val CIDEr {after.val_cider:.1f}."
    else:
        when = "before training" if before.step == 0 else f"at step {before.step}"
        yield f"{result.folder} holds the model: val CIDEr {after.val_cider:.1f}, from {before.val_cider:.1f} {when}."

    for name, caption in after.captions.items():
        yield f"  {name}"
        if before and name in before.captions:
            yield f"    before: {before.captions[name]}"
        yield f"    after:  {caption}"


def _next_steps(result: "TrainResult") -> Iterator[str]:
    yield f"Next, export the model or try it. With CAPKIT_MODEL={shlex.quote(str(result.folder))} set, omit --model."
    for command in result.next_commands:
        yield f"  {command}"


@options.with_load_options(without=("runtime", "precision", "beam", "batch", "trust_engines"))
def train(
    dataset: options.DatasetArgument,
    load: LoadOptions,
    out: Out = None,
    preset: Preset = None,
    config: Config = None,
    settings: Settings = None,
    start: Start = None,
    features: options.Features = None,
    extractor: Extractor = None,
    label_vectors: LabelVectors = None,
    classes: Classes = None,
    text_bank: TextBank = None,
    extra_captions: ExtraCaptions = None,
    columns: options.Columns = None,
    fps: options.Fps = None,
    images: options.Images = None,
    max_steps: MaxSteps = None,
    workers: Workers = 4,
) -> None:
    """Train or fine-tune a captioner.

    Run the same command again to resume, or to train a new model after the set has changed.
    """
    from capkit.tasks import train as task
    from capkit.utils.distributed import process_group

    result = task.train(
        dataset,
        out,
        preset=preset,
        config=config,
        settings=settings or (),
        start=start,
        features=features or (),
        extractor=extractor,
        label_vectors=label_vectors,
        classes=classes,
        text_bank=text_bank,
        extra_captions=extra_captions,
        columns=columns,
        fps=fps,
        images=images,
        max_steps=max_steps,
        workers=workers,
        **load.given(),
    )
    if process_group().is_rank_zero:
        for line in (*_summary(result), "", *_next_steps(result)):
            print(printable(line))
    raise typer.Exit(exit_status(done=1, failed=len(result.skipped)))
