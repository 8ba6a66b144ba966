"""`tune`: the fewest bits that keep the error within a budget."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mixedprec.analysis import plots
from mixedprec.analysis.progress import progress
from mixedprec.analysis.report import Report, Table, error_text
from mixedprec.analysis.search.assign import Columns, Search
from mixedprec.analysis.search.error import Metric
from mixedprec.analysis.search.layers import (
    Choice,
    FormatChoice,
    Groups,
    Layers,
    config_for,
    read_choices,
)
from mixedprec.analysis.search.trials import Program, Trials
from mixedprec.analysis.subject import Batch, Subject, subject_statics
from mixedprec.config import Config
from mixedprec.ir.opcodes import MATMUL_OPCODES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The last stage's runs follow from estimated work, not a clock, so that a search repeats exactly.
_REFINING_SECONDS = 20
_FEWEST_RUNS, _MOST_RUNS = 24, 1000
_UNROUNDED = "unrounded"


@dataclasses.dataclass(frozen=True)
class TuneRow:
    """One layer's format.

    Attributes:
        layer: Its scope, or the name of its group.
        format: How it is rounded, or "unrounded".
        bits: Mean bits for each of its numbers, scales counted.
        size: How many numbers it rounds, over all the batches.
        error: The error when only this layer is rounded so.
    """

    layer: str
    format: str
    bits: float
    size: int
    error: float


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning(Report):
    """What `tune` returns.

    Attributes:
        config: Rules for exactly these layers, ready for `save_config` or `reduce_precision`.
        error: The config's error through the ordinary pass.
        mean_bits: Bits for each rounded number, scales counted.
        held_out_error: The same error on the held-out batches, if there were any.
        rows: The layers, the one that takes the most bits first.
        uniform: For each format, its `bits` and `error` when every layer that it narrows has it.
        tried: The `bits` and `error` of each assignment that was run.
    """

    config: Config
    error: float
    mean_bits: float
    max_error: float
    held_out_error: float | None
    rows: tuple[TuneRow, ...]
    uniform: Mapping[str, plots.Point]
    tried: tuple[plots.Point, ...]

    def tables(self) -> list[Table]:
        total = sum(row.size for row in self.rows) or 1
        cells = [
            (r.layer, r.format, f"{r.bits:.2f}", f"{r.size / total:.1%}", error_text(r.error))
            for r in self.rows
        ]
        title = (
            f"{self.mean_bits:.2f} bits on average, for an error of {self.error:.3g} "
            f"(budget {self.max_error:.3g})"
        )
        return [Table(title, ("layer", "format", "bits", "of all numbers", "error alone"), cells)]

    def notes(self) -> list[str]:
        passing = {n: p.bits for n, p in self.uniform.items() if p.error <= self.max_error}
        notes = ["No single format meets the budget."]
        if passing:
            name = min(passing, key=passing.__getitem__)
            notes = [f"The best single format is {name}, with {passing[name]:.2f} bits."]
        if self.held_out_error is not None:
            verdict = "within" if self.held_out_error <= self.max_error else "OVER"
            notes.append(f"Held out, the error is {self.held_out_error:.3g}: {verdict} the budget.")
        return notes

    def plot(self) -> "Figure":
        """Draws bits against error for all that was tried. Needs matplotlib."""
        tried = [point for point in self.tried if math.isfinite(point.error)]
        chosen = plots.Point(self.mean_bits, self.error)
        return plots.frontier(tried, self.uniform, chosen, self.max_error)


def tune(
    fun: Callable[..., Any],
    args: Batch,
    formats: Iterable[FormatChoice],
    max_error: float,
    *,
    metric: Metric | None = None,
    batches: Iterable[Batch] = (),
    held_out: Iterable[Batch] = (),
    groups: Groups | None = None,
    opcodes: str | Iterable[str] = MATMUL_OPCODES,
    location: str | int = "OP_INPUTS",
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Tuning:
    """Gives each layer one of `formats`, or none, for the fewest bits within an error budget.

    Args:
        fun: Any JAX function.
        args: Its arguments, as a tuple.
        formats: As for `sweep`.
        max_error: The budget, for the error over `args` and `batches`.
        metric: As for `sweep`.
        batches: More tuples like `args`.
        held_out: Tuples like `args` that play no part in the search, and are reported on.
        groups: As for `sweep`. No op may be in two.
        opcodes: As for `sweep`.
        location: As for `sweep`.
        kwargs: Keyword arguments for every call.
        static_argnums: Positions of arguments that are not traced.
        static_argnames: The same, by name.

    Returns:
        A report with the `config`, its `error` and its `mean_bits`.

    Raises:
        ValueError: If no layer can be rounded within the budget.

    Example:
        >>> w = np.full((2, 2), 1.125, np.float32)
        >>> formats = ["bfloat16", "float8_e4m3fn", "float4_e2m1fn"]
        >>> found = tune(lambda w, x: x @ w, (w, np.eye(2)), formats, max_error=0.01)
        >>> found.rows[0].format, found.mean_bits, found.error
        ('float8_e4m3fn', 8.0, 0.0)
    """
    if not math.isfinite(max_error):
        raise ValueError(f"max_error must be a finite number, not {max_error}.")
    choices = read_choices(formats, opcodes, location)
    static = subject_statics(fun, args, kwargs or {}, static_argnums, static_argnames)
    subject = Subject(
        fun, kwargs, static, functools.partial(Program, choices=choices, groups=groups)
    )
    trials = Trials(subject, [args, *batches], metric)
    _require_disjoint(trials.layers)
    others = Trials(subject, held_out, metric) if (held_out := list(held_out)) else None
    if others:
        trials.require_same_layers(others.layers)

    layers = list(trials.layers.members)
    rounders = [None, *(choice.rule.rounder for choice in choices)]
    storage = np.array([[trials.storage(layer, r) for r in rounders] for layer in layers])
    bits, sizes = storage[..., 0], storage[:, 0, 1]
    with progress("tune", "runs") as bar:

        def measure(columns: Columns) -> float:
            bar.update()
            return trials.error(tuple(column - 1 for column in columns))

        search = Search(bits, measure, max_error, trials.baseline, trials.distance.power)
        runs = _REFINING_SECONDS / max(trials.work, _REFINING_SECONDS / _MOST_RUNS)
        search.run(patience=max(_FEWEST_RUNS, int(runs)))

    def point(columns: Columns) -> plots.Point:
        return plots.Point(search.total_bits(columns) / (sizes.sum() or 1), search.errors[columns])

    names = [_UNROUNDED, *(choice.name for choice in choices)]
    # XLA fuses the ordinary pass differently, which can tip an error that is on the line.
    for columns in filter(any, search.within_budget()):
        config = _config(trials.layers, choices, columns)
        if (error := trials.error_under(config)) <= max_error:
            rows = [
                TuneRow(
                    layers[i],
                    names[c],
                    float(bits[i, c] / (sizes[i] or 1)),
                    int(sizes[i]),
                    float(search.alone[i, c]),
                )
                for i, c in enumerate(columns)
            ]
            return Tuning(
                config=config,
                error=error,
                mean_bits=float(point(columns).bits),
                max_error=max_error,
                held_out_error=others.error_under(config) if others else None,
                rows=tuple(sorted(rows, key=lambda row: row.bits * row.size, reverse=True)),
                uniform=dict(zip(names[1:], map(point, search.uniform), strict=True)),
                tried=tuple(map(point, filter(any, search.errors))),
            )
    raise _nothing_meets(search, layers, names)


def _require_disjoint(layers: Layers) -> None:
    owners: dict[str, str] = {}
    for layer, names in layers.members.items():
        for name in names:
            if owners.setdefault(name, layer) != layer:
                raise ValueError(
                    f"{name} is in both the groups {owners[name]!r} and {layer!r}, but can have "
                    'only one format. Name the groups more exactly: "layer1/" leaves out layer10.'
                )


def _config(layers: Layers, choices: Sequence[Choice], columns: Columns) -> Config:
    names: dict[int, list[str]] = collections.defaultdict(list)
    for members, column in zip(layers.members.values(), columns, strict=True):
        names[column] += members
    selected = ((choices[c - 1], dict.fromkeys(names[c])) for c in sorted(names) if c)
    return config_for(selected, layers)


def _nothing_meets(search: Search, layers: Sequence[str], names: Sequence[str]) -> ValueError:
    rounded = search.alone[:, 1:]
    layer, column = divmod(int(rounded.argmin()), rounded.shape[1])
    closest = "Every format gives NaN or inf, or saves no bits."
    if math.isfinite(least := rounded[layer, column]):
        closest = (
            f"The least error is {least:.3g}, with only {layers[layer]} in {names[column + 1]}."
        )
    return ValueError(
        f"No assignment of these formats meets max_error={search.budget:g}. {closest} "
        "Raise the budget, or offer a wider format."
    )
