"""An order-preserving thread map over images, with bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from math import prod
from typing import Protocol, TypeVar

_MAX_PENDING_PIXELS = 200_000_000  # 600 MB: three 60 MP photos, regardless of the core count
_MAX_PENDING_ITEMS = 1000


class HasImageSize(Protocol):
    @property
    def size_wh(self) -> tuple[int, int]: ...


ItemT = TypeVar("ItemT", bound=HasImageSize)
ResultT = TypeVar("ResultT")


def count_usable_cores() -> int:
    """Return the number of CPU cores in this process's affinity mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_ordered(items: Iterable[ItemT], function: Callable[[ItemT], ResultT]) -> Generator[ResultT, None, None]:
    """Apply `function` to `items` on a thread pool, and yield the results in input order.

    `items` is consumed lazily. An item with zero pixels runs on the calling thread and occupies no worker.
    """
    pending: deque[tuple[Future[ResultT], int]] = deque()  # with each item's pixel count
    core_count = count_usable_cores()
    pool = ThreadPoolExecutor(core_count + 1, thread_name_prefix="frame")
    try:
        for item in items:
            pixel_count = prod(item.size_wh)
            while pending and (
                sum(pixels > 0 for _, pixels in pending) >= 2 * core_count + 1
                or len(pending) > _MAX_PENDING_ITEMS
                or pixel_count + sum(pixels for _, pixels in pending) > _MAX_PENDING_PIXELS
                or pending[0][0].done()
            ):
                yield pending.popleft()[0].result()
            future: Future[ResultT] = pool.submit(function, item) if pixel_count else Future()
            if not pixel_count:
                future.set_result(function(item))
            pending.append((future, pixel_count))
        while pending:
            yield pending.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)
