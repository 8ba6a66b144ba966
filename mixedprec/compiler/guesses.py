"""Guesses a call's executable without reading its whole signature, which the executable checks."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from mixedprec.compiler.cache import Lru
from mixedprec.compiler.executable import Executable
from mixedprec.compiler.signature import outer_shapes

# A wrong guess costs about what this many right ones save.
_STREAK_BEFORE_NOT_LOOKING = 32


class _Known(NamedTuple):
    executable: Executable
    touch: Callable[[], None]


class Guesses:
    """Replaced as a whole when an executable is added, so that it never holds an evicted one.

    Attributes:
        likeliest: The entry to call without a look at the arguments. It is the most recently used.
    """

    def __init__(self) -> None:
        self.likeliest: Executable | None = None
        # None for outer shapes that have belonged to several signatures.
        self._by_shapes: dict[Hashable, _Known | None] = {}
        self._previous: Executable | None = None
        self._streak = 0

    def by_shapes(self, args: tuple[Any, ...]) -> Executable | None:
        known = self._by_shapes.get(outer_shapes(args))
        if known is None:
            return None
        known.touch()
        self._count(known.executable)
        return known.executable

    def learn(
        self, args: tuple[Any, ...], executable: Executable, lru: Lru[Any, Any], key: Hashable
    ) -> None:
        """Note the entry that a call had to look up."""
        if (shapes := outer_shapes(args)) not in self._by_shapes:
            self._by_shapes[shapes] = _Known(executable, lru.toucher(key))
        self._count(executable)

    def break_streak(self) -> None:
        self.likeliest = self._previous = None

    def _count(self, executable: Executable) -> None:
        self._streak = self._streak + 1 if executable is self._previous else 0
        self._previous = executable
        self.likeliest = executable if self._streak >= _STREAK_BEFORE_NOT_LOOKING else None

    def was_wrong(self, args: tuple[Any, ...], executable: Executable) -> None:
        self.break_streak()
        known = self._by_shapes.get(shapes := outer_shapes(args))
        if known and known.executable is executable:
            self._by_shapes[shapes] = None
