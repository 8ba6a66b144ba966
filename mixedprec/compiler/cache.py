"""The LRU table, and locks that let one thread compile what several ask for."""

import contextlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class CacheInfo(NamedTuple):
    """What a `mixedprec.jit` function has done since it was made or cleared.

    Attributes:
        hits: Calls that needed no compile.
        misses: Calls that compiled.
        evictions: Executables dropped to stay within the capacity.
        size: Executables held now.
        capacity: The most that are ever held.
        compile_seconds: Time spent tracing and compiling.
        padded_calls: Calls that the shortcut served.
        fallbacks: The latest distinct reasons why the shortcut compiled a size exactly.
    """

    hits: int
    misses: int
    evictions: int
    size: int
    capacity: int
    compile_seconds: float
    padded_calls: int
    fallbacks: tuple[str, ...]


class Lru(Generic[K, V]):
    """A thread-safe mapping that forgets its least recently used keys."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.evictions = 0
        self._lock = threading.Lock()
        # Recency is kept by a token, as hashing a signature twice would show in the cost of a hit.
        self._entries: dict[K, tuple[object, V]] = {}
        self._order: OrderedDict[object, K] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._order.move_to_end(entry[0])
            return entry[1]

    def toucher(self, key: K) -> Callable[[], None]:
        """A function that makes `key` the most recently used, without hashing it again."""
        token = self._entries.get(key, (None,))[0]

        def touch() -> None:
            with self._lock:
                if token in self._order:
                    self._order.move_to_end(token)

        return touch

    def put(self, key: K, value: V) -> None:
        with self._lock:
            token = self._entries[key][0] if key in self._entries else object()
            self._entries[key], self._order[token] = (token, value), key
            self._order.move_to_end(token)
            while len(self._entries) > self.capacity:
                del self._entries[self._order.popitem(last=False)[1]]
                self.evictions += 1

    def items(self) -> list[tuple[K, V]]:
        """From the least to the most recently used."""
        with self._lock:
            return [(key, self._entries[key][1]) for key in self._order.values()]


class KeyedLocks:
    """A reentrant lock for each key, which exists only while some thread wants it."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._locks: weakref.WeakValueDictionary[Hashable, threading.RLock]
        self._locks = weakref.WeakValueDictionary()

    @contextlib.contextmanager
    def holding(self, key: Hashable) -> Iterator[None]:
        with self._guard:
            lock = self._locks.setdefault(key, threading.RLock())
        with lock:
            yield
