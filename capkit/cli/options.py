"""Options that several commands share."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from capkit.runtime.options import PRECISIONS, RUNTIMES, LoadOptions

RUNTIME_NAMES = ("auto", *RUNTIMES)
DATA_PANEL = "Data set"
RUNTIME_PANEL = "Runtime"  # the heading in --help of the options that say how to run a model


def one_of(*names: str, more: str = "", panel: str | None = None) -> Any:
    """Make an option whose values show in the help and in shell completion. The code that uses the value checks it."""
    choices = f"{', '.join(names[:-1])} or {names[-1]}"
    return typer.Option(help=f"{choices}. {more}".strip(), autocompletion=lambda: names, rich_help_panel=panel)


def _runtime_option(help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=RUNTIME_PANEL, **settings)


def _data_option(help: str, **settings: Any) -> Any:
    return typer.Option(help=help, rich_help_panel=DATA_PANEL, **settings)


DatasetArgument = Annotated[Path, typer.Argument(help="A caption file, or its folder.", show_default=False)]
Images = Annotated[Path | None, _data_option("The photos' folder, if they are not beside the caption file.")]
Columns = Annotated[
    str | None,
    _data_option('Which column is which, as in image=Photo,caption="Alt Text".', metavar="ROLE=NAME,..."),
]
Features = Annotated[
    list[str] | None,
    _data_option("Features to use instead of the photos: a store, or other tools' files.", metavar="PATH"),
]
Model = Annotated[
    Path | None,
    typer.Option(
        help="A model, run or export folder, or hf:OWNER/NAME. By default CAPKIT_MODEL, or else the bundled model."
    ),
]
Runtime = Annotated[str, one_of(*RUNTIME_NAMES, panel=RUNTIME_PANEL)]
Device = Annotated[str | None, _runtime_option("cpu, cuda or cuda:N. By default a GPU, if there is one.")]
Precision = Annotated[str | None, one_of(*PRECISIONS, more="The default depends on the runtime.", panel=RUNTIME_PANEL)]
Beam = Annotated[int | None, _runtime_option("The width of the beam search. By default 5, or an export's own.")]
Batch = Annotated[int | None, _runtime_option("How many photos run together.", min=1)]
Weights = Annotated[
    str | None, _runtime_option("The extractor's weights: a folder or a hub name; for several, NAME=PLACE,NAME=PLACE.")
]
TrustEngines = Annotated[
    bool, _runtime_option("Run an export's engines even if another machine built them.", "--trust-engines")
]
Fps = Annotated[
    float | None, _data_option("Frames a second, for a data set of videos. By default 1.", min=1e-4, max=1000)
]
Settings = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace files that exist.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_LOAD_OPTIONS = {
    "runtime": Runtime,
    "device": Device,
    "precision": Precision,
    "beam": Beam,
    "batch": Batch,
    "weights": Weights,
    "trust_engines": TrustEngines,
}

Command = Callable[..., None]


def with_options(
    parameter: str, options: Mapping[str, tuple[Any, Any]], gather: Callable[..., Any], before: str | None = None
) -> Callable[[Command], Command]:
    """Give a command these options, each an annotation and a default, and pass it `gather(**values)` as `parameter`.

    In the help they come last, or `before` the command's own option of that name.
    """
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)
        for name, (annotation, default) in options.items()
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            arguments[parameter] = gather(**{name: arguments.pop(name) for name in options})
            command(**arguments)

        # Typer reads a command's options from its signature.
        own = dict(inspect.signature(command).parameters)
        del own[parameter]
        listed = [option.replace(kind=inspect.Parameter.KEYWORD_ONLY) for option in own.values()]
        place = list(own).index(before) if before else len(own)
        run.__signature__ = inspect.Signature([*listed[:place], *added, *listed[place:]])  # type: ignore[attr-defined]
        return run

    return decorate


def with_load_options(without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command an option for each field of `LoadOptions` but those in `without`, and their record as `load`."""
    taken = [field for field in fields(LoadOptions) if field.name not in without]
    options = {field.name: (_LOAD_OPTIONS[field.name], field.default) for field in taken}
    return with_options("load", options, LoadOptions)
