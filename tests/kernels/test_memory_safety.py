"""Watch every address that a kernel touches in Triton's interpreter. Races inside one block stay invisible."""

import importlib
import os
import pkgutil
from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder

import capkit_kernels
from capkit_kernels.launch import Launch
from tests.kernels.cases import WORKLOADS

pytestmark = pytest.mark.skipif(
    os.environ["TRITON_INTERPRET"] != "1", reason="on a GPU, benchmarks.gpu_suite runs compute-sanitizer instead"
)


def span_of(tensor):
    """Return the addresses from a tensor's first entry to just past its last. A view's rows may lie apart."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


class Watcher:
    """Runs a launch, and fails if it leaves its arguments or if one block touches what another writes."""

    def __init__(self):
        self.kernels_seen = set()
        self._launch = Launch.__call__

    def run(self, launch):
        self._spans = [span_of(tensor) for tensor in launch.tensors()]
        self._overruns = 0
        reads = defaultdict(set)
        writes = defaultdict(set)
        load = InterpreterBuilder.create_masked_load
        store = InterpreterBuilder.create_masked_store

        def watched_load(builder, pointers, mask, *rest):
            return load(builder, pointers, self._note(reads[builder.grid_idx], pointers, mask), *rest)

        def watched_store(builder, pointers, value, mask, *rest):
            return store(builder, pointers, value, self._note(writes[builder.grid_idx], pointers, mask), *rest)

        with mock.patch.multiple(
            InterpreterBuilder, create_masked_load=watched_load, create_masked_store=watched_store
        ):
            self._launch(launch)
        name = launch.kernel.__name__
        assert not self._overruns, f"{name} overruns its arguments"
        all_written = set().union(*writes.values())
        assert len(all_written) == sum(map(len, writes.values())), f"{name} has a race between writes"
        for block, addresses in reads.items():
            assert (addresses & all_written) <= writes[block], f"{name} has a race between a read and a write"
        self.kernels_seen.add(name)

    def _note(self, addresses, pointers, mask):
        """Record an access. Return its mask without any overrun, so that this process's memory stays intact."""
        inside = np.zeros(pointers.data.shape, bool)
        for start, end in self._spans:
            inside |= (start <= pointers.data) & (pointers.data < end)
        self._overruns += np.count_nonzero(mask.data & ~inside)
        safe = mask.data.astype(bool) & inside  # a mask made from a scalar holds integers
        addresses.update(pointers.data[safe].tolist())
        return type(mask)(safe, mask.dtype)


def all_kernels():
    names = set()
    for module in pkgutil.walk_packages(capkit_kernels.__path__, "capkit_kernels."):
        names.update(name for name in vars(importlib.import_module(module.name)) if name.endswith("_kernel"))
    return names - {"probe_kernel"}


@pytest.fixture
def poisoned_memory():
    """In its deterministic mode, torch fills each new, empty tensor with NaN or the largest integer."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@torch.no_grad()
def test_no_kernel_overruns_races_or_uses_what_nothing_wrote(poisoned_memory):
    assert torch.empty(1).isnan()
    watcher = Watcher()
    with mock.patch.object(Launch, "__call__", lambda launch: watcher.run(launch)):
        for name, workload in WORKLOADS.items():
            assert all(result.isfinite().all() for result in workload()), name
    assert watcher.kernels_seen == all_kernels()


@triton.jit
def copy_in_blocks(memory, read_at, write_at, write_step):
    index = tl.arange(0, 4)
    tl.store(memory + write_at + tl.program_id(0) * write_step + index, tl.load(memory + read_at + index))


@pytest.mark.parametrize(
    ("read_at", "write_at", "write_step", "fault"),
    [
        (0, 5, 4, "overruns"),
        (-1, 4, 4, "overruns"),
        (0, 4, 3, "race between writes"),
        (1, 4, 4, "race between a read and a write"),
    ],
)
def test_a_planted_fault_is_caught(read_at, write_at, write_step, fault):
    memory = torch.zeros(12)
    Watcher().run(Launch(copy_in_blocks, (2,), (memory, 0, 4, 4), {}))
    with pytest.raises(AssertionError, match=fault):
        Watcher().run(Launch(copy_in_blocks, (2,), (memory, read_at, write_at, write_step), {}))
