"""`sweep`: the error of each layer in each format."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from mixedprec.analysis import plots
from mixedprec.analysis.progress import progress
from mixedprec.analysis.report import Report, Table, error_text
from mixedprec.analysis.search.error import Metric
from mixedprec.analysis.search.layers import FormatChoice, Groups, read_choices
from mixedprec.analysis.search.trials import Program, Trials
from mixedprec.analysis.subject import Batch, Subject, subject_statics
from mixedprec.ir.opcodes import MATMUL_OPCODES

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class SweepRow:
    """One layer in one format, with all other layers unrounded.

    Attributes:
        layer: Its scope, or the name of its group.
        format: How it is rounded.
        error: Infinite if an output became NaN.
        bits: Mean bits for each of its numbers, scales counted.
        size: How many numbers it rounds, over all the batches.
    """

    layer: str
    format: str
    error: float
    bits: float
    size: int


@dataclasses.dataclass(frozen=True, repr=False)
class Sweep(Report):
    """What `sweep` returns: `rows`, worst first, and the `layers` in program order."""

    rows: tuple[SweepRow, ...]
    layers: tuple[str, ...]
    formats: tuple[str, ...]

    def _errors(self) -> dict[str, list[float]]:
        """For each layer, worst first, its error in each format."""
        found = {(row.layer, row.format): row.error for row in self.rows}
        worst_first = dict.fromkeys(row.layer for row in self.rows)
        return {layer: [found[layer, format] for format in self.formats] for layer in worst_first}

    def tables(self) -> list[Table]:
        cells = [(layer, *map(error_text, errors)) for layer, errors in self._errors().items()]
        return [Table("Error when one layer is rounded", ("layer", *self.formats), cells)]

    def plot(self, max_rows: int = 40) -> "Figure":
        """Draws a heat map of the worst layers, in program order. Needs matplotlib."""
        worst = dict(list(self._errors().items())[:max_rows])
        layers = [layer for layer in self.layers if layer in worst]
        return plots.heat_map(layers, self.formats, np.array([worst[layer] for layer in layers]))


def sweep(
    fun: Callable[..., Any],
    args: Batch,
    formats: Iterable[FormatChoice],
    *,
    metric: Metric | None = None,
    batches: Iterable[Batch] = (),
    groups: Groups | None = None,
    opcodes: str | Iterable[str] = MATMUL_OPCODES,
    location: str | int = "OP_INPUTS",
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Sweep:
    """Measures the error of rounding each layer alone to each format, with one compile.

    Args:
        fun: Any JAX function.
        args: Its arguments, as a tuple.
        formats: Formats, or rules that say only how to round, such as
            `HloReducePrecisionOptions(format="int8", scaling="CHANNEL")`.
        metric: `metric(rounded, exact)` of two results of `fun`; its mean over the batches is the
            error. By default, the relative L2 distance of all floating-point outputs.
        batches: More tuples like `args`.
        groups: Layers of your own: parts of op names, or a dict from a name to some. By default,
            each scope that has ops with the `opcodes`.
        opcodes: Which ops are rounded. Matmuls and convolutions by default.
        location: "OP_INPUTS" or "OP_OUTPUTS".
        kwargs: Keyword arguments for every call.
        static_argnums: Positions of arguments that are not traced.
        static_argnames: The same, by name.

    Returns:
        A report with one of its `rows` for each layer and format.

    Raises:
        NoMatchError: If the function has no such op, or a group names none.

    Example:
        >>> w = np.full((2, 2), 1.125, np.float32)
        >>> report = sweep(lambda w, x: x @ w, (w, np.eye(2)), ["bfloat16", "float8_e5m2"])
        >>> [(row.layer, row.format, round(row.error, 3)) for row in report.rows]
        [('w', 'float8_e5m2', 0.111), ('w', 'bfloat16', 0.0)]
    """
    choices = read_choices(formats, opcodes, location)
    static = subject_statics(fun, args, kwargs or {}, static_argnums, static_argnames)
    prepare = functools.partial(Program, choices=choices, groups=groups)
    trials = Trials(Subject(fun, kwargs, static, prepare), [args, *batches], metric)
    layers, rows = tuple(trials.layers.members), []
    with progress("sweep", "runs", len(layers) * len(choices)) as bar:
        for position, layer in enumerate(layers):
            for index, choice in enumerate(choices):
                error = trials.error(trials.single(position, index))
                bits, size = trials.storage(layer, choice.rule.rounder)
                rows.append(SweepRow(layer, choice.name, error, bits / max(size, 1), size))
                bar.update()
    rows.sort(key=lambda row: row.error, reverse=True)
    return Sweep(tuple(rows), layers, tuple(choice.name for choice in choices))
