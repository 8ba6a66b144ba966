"""All that has been seen of one program, over any number of batches."""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from mixedprec.analysis.profiling.ledger import Ledger
from mixedprec.analysis.profiling.measure import Tally
from mixedprec.analysis.profiling.places import Place, Places
from mixedprec.analysis.profiling.recorder import Recorder
from mixedprec.formats import Format
from mixedprec.ir.compat import Value
from mixedprec.ir.program import Body, Op

# For one measured value: what running it by itself wastes, and what compiling it costs.
_SECONDS_PER_CALL, _SECONDS_PER_ELEMENT, _SECONDS_TO_COMPILE = 5e-5, 6e-10, 0.02
_FEWEST_BATCHES = 32  # Op by op, no activation outlives its last reader. XLA does not promise that.

# The batch, then the index of each enclosing loop, negated if the loop runs backwards.
Moment = tuple[int, ...]


class Record(NamedTuple):
    """All that was seen in one place. `first` dates each kind of overflow or NaN that it had."""

    tally: Tally
    first: dict[int, Moment]


class Recording:
    """Runs the program op by op, until enough batches would repay compiling it whole.

    Single ops are mostly in JAX's cache. One program with a reduction after each op takes ten
    times as long to compile as the function itself.
    """

    def __init__(self, body: Body, format: Format) -> None:
        self.places, self.format = Places(body), format
        self._batches = 0
        self._ledgers: dict[Body, Ledger] = {}
        self._owners = [owner for owner, rows in self.places.rows.items() if rows]
        self._compiled = jax.jit(functools.partial(self._run, compiled_op=None))
        self._compiled_op = functools.cache(lambda op: jax.jit(functools.partial(self._run_op, op)))
        sizes = [math.prod(self.places.aval(place).shape) for place in self.places.rows[body]]
        mean_size = sum(sizes) / max(len(sizes), 1)
        waste = _SECONDS_PER_CALL + _SECONDS_PER_ELEMENT * mean_size
        self._batches_to_repay = max(_FEWEST_BATCHES, _SECONDS_TO_COMPILE / waste)

    def add(self, args: list[Value], batch: int, still_to_come: int) -> None:
        """Runs the program on one batch."""
        self._batches += 1
        before = [self._ledgers.get(owner) for owner in self._owners]
        if self._batches + still_to_come > self._batches_to_repay:
            self._batches_to_repay = 0
            after = self._compiled(args, np.int32(batch))
        else:
            after = self._run(args, np.int32(batch), self._compiled_op)
        # On the host, since the next batch may be on other devices.
        for owner, old, new in zip(self._owners, before, jax.device_get(after), strict=True):
            self._ledgers[owner] = old.merge(new) if old else new

    @functools.cached_property
    def records(self) -> dict[Place, Record]:
        """Once all batches are in: the places that hold floats and ran."""
        records = {}
        for owner, ledger in self._ledgers.items():
            extremes, sums, carries, first = (np.asarray(part, np.int64) for part in ledger)
            sums = sums + (carries << 32)
            for row, place in enumerate(self.places.rows[owner]):
                tally = Tally.of(extremes[row], sums[row], self.places.aval(place))
                moments = enumerate(map(tuple, first[row].tolist()))
                if tally.size:
                    records[place] = Record(tally, {e: at for e, at in moments if tally.share(e)})
        copies = self.places.same_as.items()
        return records | {place: records[source] for place, source in copies if source in records}

    def _run(self, args: list[Value], batch: Value, compiled_op: Any) -> list[Ledger]:
        recorder = Recorder(
            places=self.places, format=self.format, steps=(batch,), compiled_op=compiled_op
        )
        recorder.measure(None, args)
        recorder.run(self.places.body, args)
        return [recorder.ledgers[owner] for owner in self._owners]

    def _run_op(self, op: Op, args: list[Value], batch: Value) -> tuple[list[Value], list[Ledger]]:
        recorder = Recorder(places=self.places, format=self.format, steps=(batch,))
        return recorder.apply(op, args), recorder.recall(op)
