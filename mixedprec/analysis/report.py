"""How every report is shown: as a compact table in a terminal, and as HTML in a notebook."""

import abc
import html
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tabulate import tabulate

MAX_ROWS = 40


class Table(NamedTuple):
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[Any]]


class Report(abc.ABC):
    """A result with `rows`. Printing it shows the first few of them; `text(None)` shows all."""

    @abc.abstractmethod
    def tables(self) -> list[Table]:
        """What to show, the rows that matter most first."""

    def notes(self) -> list[str]:
        """Sentences that follow the tables."""
        return []

    def text(self, max_rows: int | None = MAX_ROWS) -> str:
        """Returns the report as plain text, with at most `max_rows` rows in each table."""
        return "\n".join(self._parts("simple", max_rows))

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return "\n".join(self._parts("html", MAX_ROWS))

    def _parts(self, style: str, max_rows: int | None) -> list[str]:
        def sentence(text: str) -> str:
            return f"<p>{html.escape(text)}</p>" if style == "html" else text

        parts = []
        for title, headers, rows in self.tables():
            parts.append(sentence(title))
            if rows:  # tabulate's "html" style escapes every cell.
                parts.append(tabulate(rows[:max_rows], headers, style, disable_numparse=True))
            if max_rows is not None and len(rows) > max_rows:
                parts.append(sentence(f"... and {len(rows) - max_rows:,} more in .rows"))
        return [*parts, *map(sentence, self.notes())]


def error_text(error: float) -> str:
    return f"{error:.2e}" if math.isfinite(error) else "failed"


def short_source(source: str) -> str:
    """`file:line` without its folders."""
    return source.replace("\\", "/").rpartition("/")[2]


def definition_of(fun: Callable[..., Any]) -> str:
    """The `file:line` of a function, which stands for its arguments."""
    code = getattr(inspect.unwrap(fun), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""
