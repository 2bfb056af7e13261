"""Launch every kernel at awkward sizes. `benchmarks.gpu_suite` runs this under compute-sanitizer."""

import pytest
import torch

pytest.importorskip("triton")

from tests.kernels.cases import WORKLOADS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", WORKLOADS)
@torch.no_grad()
def test_a_workload_gives_finite_results(name):
    assert all(result.isfinite().all() for result in WORKLOADS[name]())
