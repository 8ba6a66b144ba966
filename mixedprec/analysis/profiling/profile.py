"""`profile`: where a function's values leave a format's range."""

import collections
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import TYPE_CHECKING, Any, NamedTuple

from mixedprec.analysis import plots
from mixedprec.analysis.profiling.masks import find_origins
from mixedprec.analysis.profiling.measure import NAN, OUT_OF_RANGE, TOO_SMALL, Tally
from mixedprec.analysis.profiling.places import LOOPS, Place
from mixedprec.analysis.profiling.recording import Moment, Recording
from mixedprec.analysis.profiling.scales import stand_ins
from mixedprec.analysis.progress import progress
from mixedprec.analysis.report import Report, Table, definition_of, short_source
from mixedprec.analysis.subject import Batch, Subject, subject_statics
from mixedprec.formats import Format
from mixedprec.formats.format import FormatLike
from mixedprec.ir.program import Site, walk
from mixedprec.ir.tracing import TracedCall

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class ProfileRow:
    """The results of one op, or one argument, over all iterations and batches.

    Attributes:
        name: The op's name, or an argument such as "params['w']".
        opcode: The op's HLO opcode, or "parameter".
        source: The user's `file:line`.
        phase: "forward" or "backward".
        dtype: The type that it really has.
        min: The lowest finite value; NaN if there is none.
        max: The highest finite value.
        smallest: The smallest magnitude but zero.
        histogram: For each `floor(log2(abs(x)))`, its share of the finite values that are not 0.
        overflow: The share of values that are, or would become, too large for the format.
        underflow: The share that are not zero, but would round to it.
        nan: The share that are NaN.
        masked: The share that a mask put out of range. They do not count as overflow.
        batch: The batch of its first overflow or NaN, 0 for `args`; None if it has none.
        iterations: The index of each enclosing loop at that moment, outermost first.
    """

    name: str
    opcode: str
    source: str
    phase: str
    dtype: str
    min: float
    max: float
    smallest: float
    histogram: Mapping[int, float] = dataclasses.field(repr=False)
    overflow: float
    underflow: float
    nan: float
    masked: float
    batch: int | None = None
    iterations: tuple[int, ...] = ()

    @property
    def iteration(self) -> int | None:
        """The index of the innermost loop at its first overflow or NaN."""
        return self.iterations[-1] if self.iterations else None

    @property
    def largest(self) -> float:
        """The largest finite magnitude."""
        return max(abs(self.min), abs(self.max))


@dataclasses.dataclass(frozen=True, repr=False)
class Profile(Report):
    """What `profile` returns: `rows`, worst first, and the faults that came first in time.

    Attributes:
        opaque: The ops, such as Pallas calls, of which only the results could be seen.
    """

    format: Format
    rows: tuple[ProfileRow, ...]
    first_overflow: ProfileRow | None
    first_nan: ProfileRow | None
    opaque: tuple[str, ...]

    def tables(self) -> list[Table]:
        def percent(share: float) -> str:
            return f"{100 * share:.3g}%" if share else ""

        cells = [
            (
                _label(row),
                row.opcode,
                *(f"{value:.3g}" for value in (row.min, row.max, row.smallest)),
                *map(percent, (row.overflow, row.underflow, row.nan, row.masked)),
                short_source(row.source),
            )
            for row in self.rows
        ]
        headers = "op opcode min max smallest overflow underflow NaN masked source".split()
        limits = f"{self.format.smallest_subnormal:.3g} to {self.format.max:,.6g}"
        return [Table(f"{len(cells):,} values against {self.format} ({limits})", headers, cells)]

    def notes(self) -> list[str]:
        notes = ["Nothing overflows."]
        if row := self.first_overflow:
            size = f"{row.largest:,.6g} > {self.format.max:,.6g}"
            is_finite = row.largest > self.format.max
            notes = [f"First overflow: {_where(row)}: {size if is_finite else 'inf'}."]
        if self.first_nan:
            notes.append(f"First NaN: {_where(self.first_nan)}.")
        if self.opaque:
            notes.append(f"Only the results are seen of: {', '.join(self.opaque)}.")
        return notes

    def plot(self, max_rows: int = 30) -> "Figure":
        """Draws the range of the worst ops against the format's limits. Needs matplotlib."""
        rows = [row for row in self.rows if row.histogram][:max_rows]
        ranges = [plots.Range(_label(r), r.smallest, r.largest, r.histogram) for r in rows]
        return plots.ranges(ranges, self.format)


def _label(row: ProfileRow) -> str:
    return row.name + " (backward)" * (row.phase == "backward")


def _where(row: ProfileRow) -> str:
    words = f"{row.name} ({row.opcode}) at {short_source(row.source)}"
    if row.phase == "backward":
        words += ", in the backward pass"
    if row.iterations:
        words += f", iteration {', '.join(map(str, row.iterations))}"
    return f"{words}, batch {row.batch}" if row.batch else words


def profile(
    fun: Callable[..., Any],
    args: Batch,
    format: FormatLike = "float16",
    *,
    batches: Iterable[Batch] = (),
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Profile:
    """Runs `fun` as it is, and reports which values would not fit in `format`.

    Args:
        fun: Any JAX function. To see the backward pass, give one that takes a gradient.
        args: Its arguments, as a tuple.
        format: A floating-point format without a scale.
        batches: More tuples like `args`. An iterator is read one batch at a time.
        kwargs: Keyword arguments for every call.
        static_argnums: Positions of arguments that are not traced.
        static_argnames: The same, by name.

    Returns:
        A report with one of its `rows` for each argument and each op that ran and gave floats.

    Example:
        >>> report = profile(lambda x: 1 / (x * x), (300.0,), "float16")
        >>> report.first_overflow.name, report.first_overflow.max
        ('mul', 90000.0)
    """
    format = Format(format)
    if format.is_integer or format.block_size:
        raise ValueError(
            f"{format} is used with a scale, so it has no fixed range to overflow. Profile for a "
            "plain float format, or measure the error that it causes with sweep."
        )
    recordings: dict[Recording, TracedCall] = {}

    def prepare(call: TracedCall) -> Recording:
        recordings[recording := Recording(call.body, format)] = call
        return recording

    static = subject_statics(fun, args, kwargs or {}, static_argnums, static_argnames)
    subject = Subject(fun, kwargs, static, prepare)
    total = 1 + len(batches) if isinstance(batches, Sized) else None
    with progress("profile", "batches", total) as bar:
        for number, batch in enumerate(itertools.chain([args], batches)):
            recording, leaves = subject.bind(batch)
            # Batches of several shapes might never repay a compile for each.
            is_steady = total and number > 1 and len(recordings) == 1
            recording.add(leaves, number, total - number - 1 if total and is_steady else 0)
            bar.update()
    return _report(format, recordings)


class _Event(NamedTuple):
    """An overflow or a NaN. Events sort by time."""

    order: tuple[int, ...]
    moment: Moment

    def stamp(self, row: ProfileRow) -> ProfileRow:
        iterations = tuple(map(abs, self.moment[1:]))
        return dataclasses.replace(row, batch=self.moment[0], iterations=iterations)


class _Finding(NamedTuple):
    """One place's record, with masks and NaN constants set apart from faults."""

    tally: Tally
    site: Site | None
    dtype: str
    faults: frozenset[int]
    overflow: _Event | None
    nan: _Event | None


def _findings(recording: Recording, call: TracedCall) -> Iterator[tuple[Any, _Finding]]:
    """Each place that ran, under a key that is the same for a batch of another shape."""
    origins, sites = find_origins(recording), list(walk(recording.places.body))
    ranks = {site.op: rank for rank, site in enumerate(sites)}

    def finding(place: Place, site: Site | None) -> _Finding | None:
        def event(moment: Moment | None) -> _Event | None:
            if moment is None:
                return None
            loops = [ranks[op] for op in site.callers if op.primitive in LOOPS] if site else []
            path = [*loops, ranks[site.op] if site else -1]
            return _Event(tuple(itertools.chain(*zip(moment, path, strict=True))), moment)

        if (record := recording.records.get(place)) is None:
            return None
        origin = origins[place]
        overflow = event(min((record.first[kind] for kind in origin.faults), default=None))
        nan = event(None if origin.is_constant else record.first.get(NAN))
        dtype = recording.places.aval(place).dtype.name
        return _Finding(record.tally, site, dtype, origin.faults, overflow, nan)

    for position, name in enumerate(call.argument_names()):
        if found := finding((None, position), None):
            yield (name, "parameter", False, 0), found
    repeats: collections.Counter[Any] = collections.Counter()
    shown = stand_ins(recording.places.body)
    for site in sites:
        if not (op := site.op).entered and (measured := shown.get(op, op)):
            name = op.scope.name("round") if op.is_rounding else op.name
            key = name, op.opcodes[0] if op.opcodes else "reduce-precision", op.scope.backward
            repeats[key] += 1
            for position in range(len(op.eqn.outvars)):
                if found := finding((measured, position), site):
                    yield (*key, repeats[key]), found


def _row(key: Any, findings: list[_Finding], source: str) -> ProfileRow:
    name, opcode, backward, _ = key
    tally = functools.reduce(operator.add, (found.tally for found in findings))

    def share(count: Callable[[_Finding], float]) -> float:
        return sum(count(found) * found.tally.size for found in findings) / tally.size

    low, high, smallest = (
        value if math.isfinite(value) else math.nan
        for value in (tally.low, tally.high, tally.smallest)
    )
    site = findings[0].site
    return ProfileRow(
        name=name,
        opcode=opcode,
        source=site.source if site else source,
        phase="backward" if backward else "forward",
        dtype=findings[0].dtype,
        min=low,
        max=high,
        smallest=smallest,
        histogram=tally.histogram,
        overflow=share(lambda found: found.tally.share(*found.faults)),
        underflow=tally.share(TOO_SMALL),
        nan=share(lambda found: found.tally.share(NAN) if found.nan else 0),
        masked=share(lambda found: found.tally.share(*OUT_OF_RANGE - found.faults)),
    )


def _report(format: Format, recordings: dict[Recording, TracedCall]) -> Profile:
    by_op, opaque = collections.defaultdict(list), set()
    for recording, call in recordings.items():
        for key, found in _findings(recording, call):
            by_op[key].append(found)
            if found.site and (found.site.op.hidden or found.site.op.unreadable):
                opaque.add(key[0])
    definition = definition_of(call.fun)
    rows, overflows, nans = [], [], []
    for key, findings in by_op.items():
        row = _row(key, findings, definition)
        its_overflows = [(found.overflow, row) for found in findings if found.overflow]
        its_nans = [(found.nan, row) for found in findings if found.nan]
        rows.append(_first(its_overflows + its_nans) or row)
        overflows += its_overflows
        nans += its_nans
    rows.sort(key=_badness, reverse=True)
    return Profile(format, tuple(rows), _first(overflows), _first(nans), tuple(sorted(opaque)))


def _first(events: list[tuple[_Event, ProfileRow]]) -> ProfileRow | None:
    if not events:
        return None
    event, row = min(events, key=operator.itemgetter(0))
    return event.stamp(row)


def _badness(row: ProfileRow) -> tuple[float, ...]:
    largest = 0 if row.masked or math.isnan(row.largest) else row.largest
    return row.overflow + row.nan, row.underflow, largest
