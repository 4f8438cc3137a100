"""A pool of large array buffers. Page faults on new memory cost up to a quarter of the time of a 60 MP frame."""

import threading
import weakref
from collections import deque
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_MIN_POOLED_BYTES = 4_000_000  # malloc reuses smaller blocks itself
_idle_buffers: deque[NDArray[np.uint8]] = deque(maxlen=8)
_pool_lock = threading.Lock()


def allocate_pooled_array(shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> NDArray[Any]:
    """Return an uninitialized array, whose buffer returns to the pool once it and all its views are collected."""
    if (byte_count := prod(shape) * np.dtype(dtype).itemsize) < _MIN_POOLED_BYTES:
        return np.empty(shape, dtype)
    with _pool_lock:
        buffers = [_idle_buffers.popleft() for _ in range(len(_idle_buffers))]
        if byte_count in (sizes := [len(buffer) for buffer in buffers]):
            buffer = buffers.pop(sizes.index(byte_count))
        else:  # release as many bytes as are allocated, so that idle buffers never raise the peak
            del buffers[: 1 + int(np.searchsorted(np.cumsum(sizes), byte_count))]
            buffer = np.empty(byte_count, np.uint8)
        _idle_buffers.extend(buffers)
    # Going through a memoryview makes `array`, not `buffer`, the base of all views.
    array = np.frombuffer(buffer.data, dtype)
    weakref.finalize(array, _idle_buffers.append, buffer)
    return array.reshape(shape)


def release_idle_buffers() -> None:
    """Free the buffers that no array uses."""
    with _pool_lock:
        _idle_buffers.clear()
