"""`capkit bench`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from capkit.cli import options
from capkit.errors import exit_status
from capkit.runtime.options import PRECISIONS, LoadOptions
from capkit.utils.display import printable

if TYPE_CHECKING:
    from capkit.tasks.bench import Report, Result

log = logging.getLogger(__name__)

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Measure speed on this machine.")

Preset = Annotated[str | None, typer.Option(help="Time this preset with random weights, instead of a model.")]
Runtimes = Annotated[
    list[str] | None,
    options.one_of(
        *options.RUNTIME_NAMES,
        more="Repeat for several. By default, latency takes all that work here.",
        panel=options.RUNTIME_PANEL,
    ),
]
Precisions = Annotated[
    list[str] | None,
    options.one_of(*PRECISIONS, more="Repeat for several. By default each runtime's own.", panel=options.RUNTIME_PANEL),
]
Batches = Annotated[
    list[int] | None,
    typer.Option(min=1, help="The batch size. Repeat for several.", rich_help_panel=options.RUNTIME_PANEL),
]
Photos = Annotated[Path | None, typer.Option("--images", help="Photos to time a model on. By default a sample.")]
Chart = Annotated[Path | None, typer.Option(help="Draw latency against batch size in this picture.")]
Seconds = Annotated[float, typer.Option(min=0, help="How long to time each stage.")]

_ROW = "{:<13}{:<11}{:<8}{:>5}  {:<11}{:>10}{:>10}{:>10}{:>11}{:>7}{:>7}"
_HEADINGS = (
    "runtime",
    "precision",
    "device",
    "batch",
    "stage",
    "p50 ms",
    "p99 ms",
    "max ms",
    "photos/s",
    "runs",
    "share",
)


def _format_row(result: "Result") -> str:
    row = _ROW.format(
        result.runtime,
        result.precision,
        result.device,
        result.batch,
        result.stage,
        f"{result.p50_ms:.2f}",
        "-" if result.p99_ms is None else f"{result.p99_ms:.2f}",
        f"{result.max_ms:.2f}",
        f"{result.per_second:.1f}",
        result.runs,
        "" if result.share_of_total is None else f"{result.share_of_total:.0%}",
    )
    return row.rstrip()


def print_report(report: "Report", as_json: bool) -> None:
    """Print a benchmark's report, as JSON or as a table with its failures beneath."""
    if as_json:
        import json

        import msgspec

        print(json.dumps(msgspec.to_builtins(report), indent=2))
        return
    print(report.hardware)
    print(f"Model: {printable(report.model)}")
    print(f"Workload: {report.workload}\n")
    print(_ROW.format(*_HEADINGS))
    for result in report.results:
        print(_format_row(result))
    for failure in report.failures:
        print(printable(f"{failure.name} FAILED: {failure.problem}"))
    if report.projected_hours is not None:
        print(f"Projected hours: {report.projected_hours}")
    if report.reward_share is not None:
        print(f"Reward share: {report.reward_share}")


def _finish(report: "Report", as_json: bool) -> typer.Exit:
    print_report(report, as_json)
    if report.failures:
        log.error("Not timed: %s.", ", ".join(printable(failure.name) for failure in report.failures))
    return typer.Exit(exit_status(done=len(report.results), failed=len(report.failures)))


@options.with_load_options(without=("runtime", "precision", "batch"))
def _time_captioning(
    context: typer.Context,
    load: LoadOptions,
    model: options.Model = None,
    preset: Preset = None,
    runtime: Runtimes = None,
    precision: Precisions = None,
    batch: Batches = None,
    images: Photos = None,
    seconds: Seconds = 3.0,
    chart: Chart = None,
    as_json: options.Json = False,
) -> None:
    """Run `latency` or `throughput`, which take the same options."""
    from capkit.tasks.bench import BenchOptions, bench_latency, bench_throughput

    chosen = BenchOptions(
        model=model,
        preset=preset,
        runtimes=runtime or (),
        precisions=precision or (),
        batches=batch or (),
        images=images,
        load=load,
        seconds=seconds,
        chart=chart,
    )
    bench = bench_latency if context.info_name == "latency" else bench_throughput
    raise _finish(bench(chosen), as_json)


_LATENCY_HELP = "Time each stage, from the call to the words on the host. By default at batch 1."
_THROUGHPUT_HELP = "Measure photos a second over a range of batch sizes, with decoding overlapped."
app.command("latency", help=_LATENCY_HELP, epilog="Example: capkit bench latency --model exported")(_time_captioning)
app.command("throughput", help=_THROUGHPUT_HELP, epilog="Example: capkit bench throughput --images photos")(
    _time_captioning
)


@app.command(epilog="Example: capkit bench train --preset small")
def train(
    preset: Annotated[str | None, typer.Option(help="The recipe to time. By default lregt.")] = None,
    model: Annotated[Path | None, typer.Option(help="Time this model's sizes under the preset's schedule.")] = None,
    settings: options.Settings = None,
    precision: Annotated[str | None, typer.Option(help="fp32 or bf16. By default bf16 where it is fast.")] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Photos a step, in both stages.")] = None,
    device: options.Device = None,
    seconds: Seconds = 5.0,
    as_json: options.Json = False,
) -> None:
    """Measure photos a second in both training stages, and project the whole schedule on COCO."""
    from capkit.tasks.bench import bench_training

    report = bench_training(
        preset, model, settings=settings or (), precision=precision, batch=batch, device=device, seconds=seconds
    )
    raise _finish(report, as_json)
