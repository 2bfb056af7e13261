"""`capkit export`."""

from pathlib import Path
from typing import Annotated

import typer

from capkit.cli import options
from capkit.runtime.options import PRECISIONS
from capkit.utils.display import printable, printable_lines

EXAMPLE = "Example: capkit export --model runs/small --out exported"

_GRAPHS = "Graphs"
_ENGINES = "TensorRT engines"

Out = Annotated[Path, typer.Option(help="The folder to write. It works as --model afterwards.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace another export in --out.")]
Precisions = Annotated[
    list[str] | None,
    options.one_of(
        *PRECISIONS, more="Repeat for several. By default fp32 and, on SigLIP 2, int8; --trt adds fp16.", panel=_GRAPHS
    ),
]
Beam = Annotated[int | None, typer.Option(help="The width of the beam search. By default 5.", rich_help_panel=_GRAPHS)]
MaxBatch = Annotated[
    int | None, typer.Option(min=1, max=4096, help="The largest batch. By default 64.", rich_help_panel=_GRAPHS)
]
Trt = Annotated[bool, typer.Option("--trt", help="Also build TensorRT engines.", rich_help_panel=_ENGINES)]
Arch = Annotated[
    str | None,
    typer.Option(help="Build for a GPU that is not here. With no GPU, by default sm80.", rich_help_panel=_ENGINES),
]
Device = Annotated[
    str | None, typer.Option(help="The GPU to build on: cuda or cuda:N, or cpu for none.", rich_help_panel=_ENGINES)
]


def export(
    out: Out = Path("exported"),
    model: options.Model = None,
    overwrite: Overwrite = False,
    precision: Precisions = None,
    beam: Beam = None,
    max_batch: MaxBatch = None,
    trt: Trt = False,
    arch: Arch = None,
    device: Device = None,
    weights: options.Weights = None,
) -> None:
    """Write a model as checked ONNX graphs, or as TensorRT engines."""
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
