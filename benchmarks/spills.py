"""Compile every Triton kernel for an A100 (sm80) and an H100 (sm90), and report what it needs. No GPU is used.

The kernels are those that the three stages and the TensorRT plugins really launch, recorded on meta tensors.
The exit status is 0 only if nothing spills out of its registers, and everything fits in shared memory.
"""

import argparse
import itertools
import math
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

os.environ["TRITON_INTERPRET"] = "0"  # read when a kernel is defined

import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode
from triton import knobs

from capkit.bench.workload import preset_config
from capkit.models.captioner import Captioner
from capkit.models.storage import DTYPES
from capkit.runtime.backends.fused_choice import implementations
from capkit.runtime.stages import captioner_stages
from capkit.utils.prefetch import usable_cores
from capkit_export.plugins import ptx
from capkit_kernels.encoder.attention import token_attention
from capkit_kernels.launch import MULTIPROCESSORS, WARP_THREADS, Launch
from capkit_kernels.merging.kernel import Groups, add_and_norm, add_merge_and_norm

BEAM = 5
PRESETS = {256: "small", 512: "lregt"}
DECODERS: dict[str, dict[str, Any]] = {"gated": {}, "uncentred": {"centred": False}, "plain": {"decoder": "plain"}}
PRECISIONS = ("fp16", "bf16", "fp32")
HALF_PRECISIONS = ("fp16", "bf16")
# One batch of each class: norms joined to the matmuls; plain matmuls in Triton; cuBLAS.
BATCHES = (1, 8, 64)
BLOCK_SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}  # the most that one block may have, in bytes


@dataclass(frozen=True)
class Job:
    """One launch, to be compiled for one GPU."""

    case: str  # the width, precision, decoder and batch that first led to it
    launch: Launch
    capability: int
    is_plugin: bool = False

    @property
    def name(self) -> str:
        name = self.launch.kernel.__name__.removesuffix("_kernel")
        kind = self.launch.constants.get("kind")
        return f"{name} ({kind.lower()})" if kind else name

    @property
    def binary_key(self) -> tuple[str, str, int]:
        """Equal for two jobs that compile to the same binary."""
        source, options = self.launch.specialize(self.capability)
        return source.hash(), options.hash(), self.capability


@dataclass(frozen=True)
class Usage:
    """What a compiled kernel needs."""

    registers: int  # for each thread
    spilled_bytes: int  # for each thread: its stack frame, which a Triton kernel has only for spills
    shared_bytes: int  # for each block
    has_tensor_cores: bool
    uses_pdl: bool  # a programmatic dependent launch


class _CountTorchCalls(TorchDispatchMode):
    """Counts the torch operations that do work on a GPU. Each is at least one launch."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation.__name__
        if not (operation.is_view or "empty" in name or "view" in name):
            self.count += 1
        return operation(*args, **(kwargs or {}))


def record(function: Any, tensors: dict[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], list[Launch], int]:
    """Call a stage without running its kernels. Return its outputs, its launches, and its count of torch calls."""
    launches: list[Launch] = []
    patch = mock.patch.object(Launch, "__call__", lambda launch: launches.append(launch))
    with patch, torch.no_grad(), _CountTorchCalls() as calls:
        outputs = function(tensors)
    return outputs, launches, calls.count


def model_launches(width: int, precision: str, decoder: str, batch: int) -> tuple[list[Launch], str]:
    """Return the launches of every implementation of the encoder and the step, and a line on the most fused step."""
    config = preset_config(PRESETS[width])
    config = replace(config, architecture=replace(config.architecture, **DECODERS[decoder]))
    with torch.device("meta"):
        model = Captioner(config).eval().to(DTYPES[precision])
    stages = captioner_stages(model, BEAM)
    [grid] = config.sources
    tokens = torch.empty(batch, grid.tokens, grid.width, device="meta")
    features = {"grid_tokens": tokens, "grid_mask": tokens[..., 0].bool()}

    launches: list[Launch] = []
    for encoder in implementations(stages["encoder"]).values():
        memory_and_state, encoder_launches, _ = record(encoder, features)
        launches += encoder_launches
    descriptions: list[str] = []
    for name, step in implementations(stages["step"]).items():
        if name == "torch" and descriptions:
            break
        _, step_launches, torch_calls = record(step, memory_and_state)
        launches += step_launches
        descriptions.append(f"{name}: {len(step_launches)} Triton launches and {torch_calls} torch calls")
    return launches, descriptions[0]


def tower_launches(precision: str, patches: int) -> list[Launch]:
    """Return the launches of one layer of the fused SigLIP tower."""
    with torch.device("meta"):
        tokens = torch.empty(1, patches, 768, dtype=DTYPES[precision])
        norm = torch.nn.LayerNorm(768, dtype=tokens.dtype)
        projected = tokens.new_empty(patches, 3 * 768 + 64)
        groups = Groups(torch.empty(1, patches), tokens.new_empty(1, patches), torch.arange(patches)[None])

    def layer(_: object) -> None:
        token_attention(projected, groups.log_sizes, 12, out=tokens[0])
        add_merge_and_norm(tokens, tokens, norm, projected[:, -64:], groups, 16)
        add_and_norm(tokens, tokens, norm)

    _, launches, _ = record(layer, {})
    return launches


def plugin_launches(width: int, precision: str, decoder: str, batch: int) -> list[Launch]:
    """Return the launches of the two TensorRT plugins."""
    dtype = DTYPES[precision]
    [grid] = preset_config(PRESETS[width]).sources
    centred = decoder != "uncentred"
    return [ptx.dlgm_launch(width, dtype, 2, centred, batch * BEAM), ptx.lcpm_launch(width, dtype, batch * grid.tokens)]


def collect_jobs(options: argparse.Namespace) -> Iterator[Job]:
    """Yield a job for each launch of the chosen cases, and print how many launches each case's step has."""
    for width, precision, decoder, batch in itertools.product(
        options.width, options.precision, options.decoder, options.batch
    ):
        if decoder == "uncentred" and precision != options.precision[0]:
            continue  # its kernels are the centred ones less a few sums, so one precision is enough
        case = f"{width} {precision} {decoder} batch {batch}"
        launches, step_description = model_launches(width, precision, decoder, batch)
        print(f"{case}: {step_description}")
        plugins = []
        if precision in HALF_PRECISIONS:
            launches += tower_launches(precision, patches=196) + tower_launches(precision, patches=121)
            plugins = plugin_launches(width, precision, decoder, batch)
        for capability in options.sm:
            yield from (Job(case, launch, capability) for launch in launches)
            if batch == options.batch[0]:  # one binary serves every batch
                yield from (Job(case, launch, capability, is_plugin=True) for launch in plugins)


def measure(job: Job) -> Usage:
    """Compile a job, or take it from Triton's cache, and read its needs from the binary."""
    compiled = ptx.compile_to_fit(job.launch, job.capability) if job.is_plugin else job.launch.compile(job.capability)
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder) / "kernel.cubin"
        binary.write_bytes(compiled.asm["cubin"])
        report = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary], text=True)
    resources = {name: int(value) for name, value in re.findall(r"\b(REG|STACK):(\d+)", report)}
    return Usage(
        registers=resources["REG"],
        spilled_bytes=resources["STACK"],
        shared_bytes=compiled.metadata.shared,
        has_tensor_cores="mma" in compiled.asm["ptx"],
        uses_pdl="griddepcontrol" in compiled.asm["ptx"],
    )


def find_faults(job: Job, usage: Usage) -> list[str]:
    """Return what is wrong with a compiled kernel."""
    faults = []
    if usage.spilled_bytes:
        faults.append("spills")
    limit = ptx.SHARED_MEMORY_LIMIT if job.is_plugin else BLOCK_SHARED_MEMORY[job.capability]
    if usage.shared_bytes > limit:
        faults.append("does not fit")
    multiplies_halves = "splits" in job.launch.constants or "block_keys" in job.launch.constants
    multiplies_halves &= any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in job.launch.tensors())
    if multiplies_halves and not usage.has_tensor_cores:
        faults.append("uses no tensor cores")
    if usage.uses_pdl != (job.capability >= 90 and "use_pdl" in job.launch.kernel.arg_names):
        faults.append("uses programmatic dependent launch wrongly")
    return faults


def count_waves(job: Job, usage: Usage) -> int:
    """Return how many turns 108 multiprocessors need for a launch, given how many of its blocks each can hold."""
    threads = job.launch.warps * WARP_THREADS
    by_registers = 65_536 // (threads * 8 * math.ceil(usage.registers / 8))  # registers are given out in eights
    reserved = 1024  # the driver keeps this much shared memory for each block
    by_shared_memory = (BLOCK_SHARED_MEMORY[job.capability] + reserved) // (usage.shared_bytes + reserved)
    resident_blocks = max(1, min(by_registers, by_shared_memory, 2048 // threads, 32))
    return math.ceil(math.prod(job.launch.grid) / (MULTIPROCESSORS * resident_blocks))


_COLUMNS = "{:<30}{:<4}{:<26}{:>7}{:>7}{:>6}{:>10}{:>10}{:>10}  {}"


def format_row(job: Job, usage: Usage) -> str:
    """Return one kernel's line of the table."""
    blocks = math.prod(job.launch.grid)
    share = f"{min(1, blocks / MULTIPROCESSORS):.0%}"
    sizes = (usage.registers, usage.spilled_bytes, usage.shared_bytes)
    verdict = ", ".join(find_faults(job, usage))
    row = _COLUMNS.format(job.case, job.capability, job.name, blocks, share, count_waves(job, usage), *sizes, verdict)
    return row.rstrip()


_to_compile: list[Job] = []  # the workers inherit this when they are forked, since a kernel cannot be pickled


def _measure_by_index(index: int) -> Usage:
    return measure(_to_compile[index])


def check(jobs: Sequence[Job], processes: int) -> int:
    """Compile each distinct binary once, print a row for each distinct grid of it, and return the exit status."""
    by_binary: dict[object, dict[tuple[int, ...], Job]] = {}
    for job in jobs:
        by_grid = by_binary.setdefault(job.binary_key, {})
        by_grid.setdefault(job.launch.grid, job)
    groups = [list(by_grid.values()) for by_grid in by_binary.values()]
    _to_compile[:] = [group[0] for group in groups]

    headings = ("case", "sm", "kernel", "blocks", "share", "waves", "registers", "spilled B", "shared B", "")
    print("\n" + _COLUMNS.format(*headings).rstrip(), flush=True)
    faulty = 0
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        for group, usage in zip(groups, pool.imap(_measure_by_index, range(len(groups))), strict=True):
            for job in group:
                print(format_row(job, usage), flush=True)
            if find_faults(group[0], usage):
                faulty += 1
    print(f"\n{len(groups)} kernels compiled, {faulty} with faults. Share and waves are for {MULTIPROCESSORS} SMs.")
    return 1 if faulty or not groups else 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", type=int, nargs="+", choices=BLOCK_SHARED_MEMORY, default=list(BLOCK_SHARED_MEMORY))
    parser.add_argument("--width", type=int, nargs="+", choices=PRESETS, default=list(PRESETS))
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--decoder", nargs="+", choices=DECODERS, default=list(DECODERS))
    parser.add_argument("--batch", type=int, nargs="+", default=BATCHES)
    parser.add_argument("--kernel", nargs="+", help="compile only the kernels whose names start with one of these")
    parser.add_argument("--processes", type=int, default=usable_cores())
    options = parser.parse_args(arguments)
    jobs = list(collect_jobs(options))
    if options.kernel:
        jobs = [job for job in jobs if job.name.startswith(tuple(options.kernel))]
    return check(jobs, options.processes)


if __name__ == "__main__":
    sys.exit(main())
