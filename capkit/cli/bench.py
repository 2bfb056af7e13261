"""`capkit bench`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from capkit.cli import options
from capkit.errors import CapkitError

if TYPE_CHECKING:
    from capkit.bench.latency import Benchmark
    from capkit.bench.timing import Result

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Measure speed on this machine.")

Preset = Annotated[str | None, typer.Option(help="Time this preset with random weights, instead of a model.")]
Runtimes = Annotated[list[str] | None, typer.Option(help="Repeat for several. By default all that work here.")]
Precisions = Annotated[list[str] | None, typer.Option(help="Repeat for several. By default each runtime's own.")]
Batches = Annotated[list[int] | None, typer.Option(min=1, help="Repeat for several.")]
Photos = Annotated[Path | None, typer.Option("--images", help="Photos to time a model on. By default a sample.")]
Seconds = Annotated[float, typer.Option(min=0, help="How long to time each stage.")]


def _benchmark(
    model: Path | None, preset: str | None, images: Path | None, device: str | None, beam: int | None, seconds: float
) -> "Benchmark":
    from dataclasses import replace

    from capkit.api import locate
    from capkit.bench.latency import Benchmark
    from capkit.config import SAMPLE_PHOTO
    from capkit.data.images import photos_under

    if preset and (model or images):
        raise CapkitError("--preset times random weights on random features. Leave out --model and --images.")
    if preset:
        from capkit.bench.workload import preset_model

        model = preset_model(preset)
    config, request = locate(model, beam)
    photos = photos_under(images) if images and images.is_dir() else [images or SAMPLE_PHOTO]
    if not photos:
        raise CapkitError(f"{images} holds no photos.")
    return Benchmark(config, replace(request, device=device), photos if config.extractor else [], seconds)


def _report(workload: str, results: list["Result"], as_json: bool) -> None:
    import msgspec

    from capkit.environment import describe_hardware, versions

    hardware = describe_hardware()
    if as_json:
        report = {"hardware": hardware, "versions": versions(), "workload": workload, "results": results}
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
        return
    print(", ".join([hardware["cpu"], f"{hardware['cores']} cores", *hardware["gpus"]]), f"\nWorkload: {workload}\n")
    row = "{:<9}{:<11}{:<8}{:>5}  {:<11}{:>10}{:>10}{:>11}{:>7}"
    print(row.format("runtime", "precision", "device", "batch", "stage", "p50 ms", "p99 ms", "photos/s", "runs"))
    for each in results:
        figures = f"{each.p50_ms:.2f}", f"{each.p99_ms:.2f}", f"{each.per_second:.1f}", each.runs
        print(row.format(each.runtime, each.precision, each.device, each.batch, each.stage, *figures))


@app.command()
def latency(
    model: options.Model = None,
    preset: Preset = None,
    runtime: Runtimes = None,
    precision: Precisions = None,
    batch: Batches = None,
    images: Photos = None,
    device: options.Device = None,
    beam: options.Beam = None,
    seconds: Seconds = 3.0,
    as_json: options.Json = False,
) -> None:
    """Time each stage, from the call to the words on the host. By default at batch 1."""
    benchmark = _benchmark(model, preset, images, device, beam, seconds)
    _report(benchmark.workload, benchmark.run(runtime or [], precision or [], batch or [1]), as_json)
