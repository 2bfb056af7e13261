"""Time each Triton kernel against its PyTorch reference, both replayed in a CUDA graph. Needs a GPU."""

import json
from functools import partial

import torch
from triton.testing import do_bench_cudagraph

from capkit_kernels.lowering import REFERENCE, triton_lowering

BEAM, TOKENS = 5, 49


def _inputs(op: str, batch: int, width: int, dtype: torch.dtype) -> list[object]:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device="cuda") * shape[-1] ** -0.5

    if op == "dlgm":
        rows = batch * BEAM
        return [random(3, rows, width), random(rows, width), random(3, width, 2 * width), random(3, width), 2]
    vectors = [random(width) for _ in range(4)]
    return [random(batch * TOKENS, width), random(width, width), *vectors[:3], random(width, width), vectors[3]]


def main() -> None:
    lowerings = {"reference_us": REFERENCE, "triton_us": triton_lowering()}
    for op in ("dlgm", "lcpm"):
        for width, batch in ((256, 1), (512, 1), (512, 50), (512, 256)):
            inputs = _inputs(op, batch, width, torch.float16)
            calls = {name: partial(getattr(lowering, op), *inputs) for name, lowering in lowerings.items()}
            times = {
                name: round(1000 * do_bench_cudagraph(call, return_mode="median"), 2) for name, call in calls.items()
            }
            print(json.dumps({"gpu": torch.cuda.get_device_name(), "op": op, "width": width, "batch": batch} | times))


if __name__ == "__main__":
    main()
