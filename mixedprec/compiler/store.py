"""All that one `mixedprec.jit` function keeps: its executables, and the counts it reports."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mixedprec.compiler.cache import CacheInfo, KeyedLocks, Lru
from mixedprec.compiler.executable import Executable
from mixedprec.compiler.guesses import Guesses
from mixedprec.compiler.signature import Signature

logger = logging.getLogger("mixedprec")

_FALLBACKS_KEPT = 16


class Key(NamedTuple):
    """An executable's place in the cache. A padded one serves the sizes up to its signature's."""

    signature: Signature
    padded_axes: frozenset[tuple[int, int]] = frozenset()


class Store:
    """Replaced as a whole by `cache_clear`, so that calls in flight cannot corrupt the new one."""

    def __init__(self, name: str, capacity: int) -> None:
        self.name = name
        self.executables: Lru[Key, Executable] = Lru(capacity)
        self.locks = KeyedLocks()
        self.guesses = Guesses()
        self.hits = self.misses = self.padded_calls = 0
        self.compile_seconds = 0.0
        self._fallbacks: Lru[str, None] = Lru(_FALLBACKS_KEPT)
        self.lock = threading.Lock()

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            elapsed = time.perf_counter() - start
            with self.lock:
                self.compile_seconds += elapsed

    def add(self, key: Key, executable: Executable, is_likeliest: bool = False) -> None:
        executable.seal()
        with self.lock:
            self.misses += 1
            self.executables.put(key, executable)
            self.guesses = Guesses()
            if is_likeliest and len(self.executables) == 1:
                self.guesses.likeliest = executable

    def note_miss(self, cause: Callable[[], str]) -> None:
        if logger.isEnabledFor(logging.INFO):
            logger.info("Cache miss: compiling %s, because %s.", self.name, cause())

    def note_fallback(self, reason: str) -> None:
        self._fallbacks.put(reason, None)
        logger.info("No shortcut for this size of %s: %s.", self.name, reason)

    def info(self) -> CacheInfo:
        executables = self.executables
        return CacheInfo(
            self.hits,
            self.misses,
            executables.evictions,
            len(executables),
            executables.capacity,
            self.compile_seconds,
            self.padded_calls,
            tuple(reason for reason, _ in self._fallbacks.items()),
        )
