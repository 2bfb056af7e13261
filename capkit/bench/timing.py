"""Time a call, and record the result."""

import time
from collections.abc import Callable

import msgspec
import numpy as np

_WARM_UP_CALLS, _FEWEST_CALLS, _MOST_CALLS = 3, 5, 2000


class Result(msgspec.Struct, omit_defaults=True):
    runtime: str
    precision: str
    device: str
    batch: int
    stage: str
    p50_ms: float
    p99_ms: float
    per_second: float  # photos, at the median
    runs: int
    first_call_ms: float  # with any compiling and capturing
    share_of_total: float | None = None  # with a detector, the share of `vision` is the detector's
    log_prob_error: float | None = None  # against torch in float32, teacher-forced


def measure(
    call: Callable[[], object],
    seconds: float,
    runtime: str,
    precision: str,
    device: str,
    batch: int,
    stage: str,
    before: Callable[[], object] | None = None,
    batches: int = 1,
) -> Result:
    """`call` must return only once its result is on the host. Times are for one of the `batches` that it runs."""

    def timed() -> float:
        if before:
            before()
        start = time.perf_counter()
        call()
        return 1000 * (time.perf_counter() - start) / batches

    first, *_ = (timed() for _ in range(_WARM_UP_CALLS))
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < _FEWEST_CALLS or (time.perf_counter() < deadline and len(times) < _MOST_CALLS):
        times.append(timed())
    p50, p99 = (round(float(each), 3) for each in np.percentile(times, [50, 99]))
    rate = round(1000 * batch / p50, 1)
    return Result(runtime, precision, device, batch, stage, p50, p99, rate, len(times), round(first, 1))
