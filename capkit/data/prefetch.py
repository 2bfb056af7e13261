"""Decode photos on threads, ahead of the model."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from capkit.errors import PhotoError

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def load_batches(
    items: Iterable[Item], load: Callable[[Item], Loaded], size: int
) -> Iterator[list[tuple[Item, Loaded | PhotoError]]]:
    """Yield batches in order. Only two batches are read ahead, so memory does not grow with the number of items."""

    def attempt(item: Item) -> tuple[Item, Loaded | PhotoError]:
        try:
            return item, load(item)
        except PhotoError as error:
            return item, error

    remaining = iter(items)
    pool = ThreadPoolExecutor(usable_cores())
    pending: deque[Future[tuple[Item, Loaded | PhotoError]]] = deque()
    try:
        while True:
            pending.extend(pool.submit(attempt, item) for item in islice(remaining, 2 * size - len(pending)))
            if not pending:
                return
            yield [pending.popleft().result() for _ in range(min(size, len(pending)))]
    finally:
        pool.shutdown(cancel_futures=True)
