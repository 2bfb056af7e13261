"""Compile a kernel to PTX that takes exactly what TensorRT passes: input pointers, int32 scalars, output pointers."""

import re
from dataclasses import dataclass, replace
from functools import cache

import torch

from capkit_kernels.dlgm.kernel import plan_dlgm
from capkit_kernels.launch import Launch
from capkit_kernels.lcpm.kernel import plan_lcpm

# A kernel gets more only after a driver call, which TensorRT does not promise to make.
SHARED_MEMORY_LIMIT = 48 * 1024


@dataclass(frozen=True)
class PluginKernel:
    """Its grid is (ceil(rows / block_rows), column_blocks), and its only scalar is `rows`."""

    name: str
    ptx: str
    threads: int
    shared_memory: int
    block_rows: int
    column_blocks: int


def _without_scratch(ptx: str, name: str, kept: int) -> str:
    """Triton appends pointers to scratch memory to every kernel's parameters."""
    entry = re.search(rf"\.entry {name}\(\s*([^)]*?)\s*\)", ptx)
    assert entry, f"{name} has no entry"
    parameters = entry[1].split(",")
    stripped = ptx[: entry.start(1)] + ",".join(parameters[:kept]) + ptx[entry.end(1) :]
    if any(re.search(rf"\b{parameter.split()[-1]}\b", stripped) for parameter in parameters[kept:]):
        raise RuntimeError(f"{name} uses scratch memory, which a plugin cannot have")
    return stripped


def _compile(launch: Launch, capability: int) -> PluginKernel:
    for stages in range(launch.stages, 0, -1):
        compiled = replace(launch, stages=stages).compile(capability)
        if (shared := compiled.metadata.shared) <= SHARED_MEMORY_LIMIT:
            ptx = _without_scratch(compiled.asm["ptx"], compiled.name, len(launch.arguments))
            threads = 32 * compiled.metadata.num_warps
            return PluginKernel(compiled.name, ptx, threads, shared, launch.constants["block_rows"], launch.grid[1])
    raise RuntimeError(f"{compiled.name} needs {shared} bytes of shared memory at this width")


# One kernel serves every batch, so each takes the tiles of a single row: latency is what plugins are for.
@cache
def dlgm_ptx(width: int, dtype: torch.dtype, levels: int, capability: int) -> PluginKernel:
    row = torch.empty(1, width, dtype=dtype)  # planning reads only the types of the others
    return _compile(plan_dlgm(row, row, row, row, row.float(), levels), capability)


@cache
def lcpm_ptx(width: int, dtype: torch.dtype, capability: int) -> PluginKernel:
    row = torch.empty(1, width, dtype=dtype)
    return _compile(plan_lcpm(*[row] * 7, out=row), capability)
