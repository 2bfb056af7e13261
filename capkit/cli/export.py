"""`capkit export`."""

from pathlib import Path
from typing import Annotated

import typer

from capkit.cli import options
from capkit.utils.display import printable, printable_lines


def export(
    out: Annotated[Path, typer.Option(help="The folder to write. It works as --model afterwards.")] = Path("exported"),
    model: options.Model = None,
    trt: Annotated[bool, typer.Option("--trt", help="Also build TensorRT engines.")] = False,
    arch: Annotated[
        str | None, typer.Option(help="Build for this GPU without having it. With no GPU, by default sm80: an A100.")
    ] = None,
    precision: Annotated[
        list[str] | None,
        typer.Option(
            help="fp32, fp16, bf16 or int8; repeat for several. fp32 (and int8 on siglip2), or fp16 with --trt."
        ),
    ] = None,
    beam: options.Beam = None,
    max_batch: Annotated[int | None, typer.Option(min=1, max=4096, help="The largest batch. By default 64.")] = None,
    device: Annotated[
        str | None, typer.Option(help="With --trt, the GPU to build on: cuda or cuda:N, or cpu for none.")
    ] = None,
    weights: options.Weights = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another export in --out.")] = False,
) -> None:
    """Write ONNX graphs, check them against torch, and with --trt build engines from them."""
    from capkit.tasks.export import export as export_model

    result = export_model(
        model,
        out,
        trt=trt,
        arch=arch,
        precisions=precision or (),
        beam=beam,
        max_batch=max_batch,
        device=device,
        weights=weights,
        overwrite=overwrite,
    )
    manifest = result.manifest
    print(f"Wrote {printable(result.folder)}: beam {manifest.beam}, batches of 1 to {manifest.max_batch}.")
    for name, graphs in manifest.graphs.items():
        verdict = graphs.check.verdict(name) if graphs.check else "were not checked"
        print(f"{name} graphs {verdict}.")
    for engines in manifest.engines:
        print(printable_lines(engines))
    print(f"Next: {printable(result.next_command)}")
