"""An LRU cache of per-keyframe data, so that memory does not grow with the duration of a flight."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

ValueT = TypeVar("ValueT")

_MAX_CACHED_KEYFRAMES = 24


class KeyframeCache(Generic[ValueT]):
    """Values by keyframe id. Entries are evicted only by `evict_before`, since unstored ones cannot be reloaded.

    Args:
        load: Reads a stored value on a cache miss.
    """

    def __init__(self, load: Callable[[int], ValueT]) -> None:
        self._load = load
        self._entries: OrderedDict[int, ValueT] = OrderedDict()

    def __setitem__(self, key: int, value: ValueT) -> None:
        self._entries[key] = value

    def __getitem__(self, key: int) -> ValueT:
        if key not in self._entries:
            self._entries[key] = self._load(key)
        self._entries.move_to_end(key)
        return self._entries[key]

    def peek(self, key: int) -> ValueT:
        """Return a value without caching it or updating its recency."""
        return self._entries[key] if key in self._entries else self._load(key)

    def discard(self, key: int) -> None:
        self._entries.pop(key, None)

    def evict_before(self, key: int) -> None:
        """Evict the least recently used entries among the keys below `key`, all of which must have been stored."""
        for evicted_key in [cached_key for cached_key in self._entries if cached_key < key][:-_MAX_CACHED_KEYFRAMES]:
            del self._entries[evicted_key]
