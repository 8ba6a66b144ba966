"""Tells values that a mask put out of range on purpose from those that overflowed.

An op's out-of-range results are a mask's if they can be traced to a constant that was laid over
data: by a select, by a multiple of zeros and ones, or as an argument that looks like a mask.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from mixedprec.analysis.conventions import MASK_VALUE
from mixedprec.analysis.profiling.measure import (
    INF,
    MINUS_INF,
    OUT_OF_RANGE,
    TOO_HIGH,
    TOO_LOW,
    Tally,
)
from mixedprec.analysis.profiling.places import Place
from mixedprec.analysis.profiling.recording import Recording
from mixedprec.formats import Format
from mixedprec.ir.program import Body, Op, holds_floats
from mixedprec.passes.selection import REF_WRITES

_MOVES = frozenset(
    """broadcast reshape transpose reverse copy slice dynamic-slice gather sort opt-barrier
    all-gather all-to-all collective-permute""".split()
)
_PICKS = frozenset(
    """select_n max min clamp pad concatenate stack dynamic_update_slice scatter scatter-max
    scatter-min reduce_max reduce_min reduce_window_max reduce_window_min cummax cummin pmax
    pmin""".split()
)
_ELEMENTWISE = frozenset("add subtract multiply divide negate abs convert reduce-precision".split())
_FINITE, _NEGATIVE = frozenset({TOO_HIGH, TOO_LOW}), frozenset({TOO_LOW, MINUS_INF})
_NEGATED = {TOO_HIGH: TOO_LOW, TOO_LOW: TOO_HIGH, INF: MINUS_INF, MINUS_INF: INF}
_GROWN = {TOO_HIGH: INF, TOO_LOW: MINUS_INF}


class Origin(NamedTuple):
    """Where a value's out-of-range elements, if any, came from.

    Attributes:
        masked: The share of its elements that masks account for.
        is_constant: Whether it is made of constants alone, and has met no data yet.
        is_huge: Whether it is a finite constant out of range, which only its use makes a mask.
        is_indicator: Whether it is zeros and ones by construction, not by saturating.
        is_count: Whether it is a sum of those, as when masks are combined.
        overflowed: Whether it holds a real overflow.
        masks: The kinds of out-of-range value that masks account for.
        faults: The kinds that it holds and they do not.
    """

    masked: float = 0.0
    is_constant: bool = False
    is_huge: bool = False
    is_indicator: bool = False
    is_count: bool = False
    overflowed: bool = False
    masks: frozenset[int] = frozenset()
    faults: frozenset[int] = frozenset()


def find_origins(recording: Recording) -> dict[Place, Origin]:
    tracker = _Tracker(recording)
    args = []
    for position in range(len(recording.places.body.jaxpr.invars)):
        record = recording.records.get((None, position))
        args.append(_of_argument(record.tally, recording.format) if record else Origin())
        tracker.found[None, position] = args[-1]
    tracker.visit(recording.places.body, args)
    return tracker.found


def _is_indicator(tally: Tally) -> bool:
    return tally.low >= -1 and tally.high <= 1 <= tally.smallest


def _kinds(tally: Tally) -> frozenset[int]:
    return frozenset(filter(tally.share, OUT_OF_RANGE))


def _split(tally: Tally, masks: frozenset[int] = frozenset()) -> Origin:
    """All that is out of range is an overflow, but for these kinds."""
    faults = _kinds(tally) - masks
    return Origin(tally.share(*masks), overflowed=bool(faults), masks=masks, faults=faults)


def _of_argument(tally: Tally, format: Format) -> Origin:
    if not (kinds := _kinds(tally)):
        return Origin(is_indicator=_is_indicator(tally))
    # Data that is merely large also has values on the way there.
    between = range(math.frexp(format.max)[1], math.frexp(MASK_VALUE)[1] - 1)
    stands_apart = tally.low <= MASK_VALUE and not any(e in between for e in tally.histogram)
    has_mask_value = tally.low == -tally.smallest or stands_apart
    if kinds - _NEGATIVE or (TOO_LOW in kinds and not has_mask_value):
        return _split(tally)
    return _split(tally, kinds)._replace(is_huge=TOO_LOW in kinds and tally.low == tally.high)


def _of_constant(value: Any, atom: Any, format: Format) -> Origin:
    if not holds_floats(atom) or not getattr(value, "is_fully_addressable", True):
        return Origin(is_constant=True)
    values = np.asarray(value)
    sizes = abs(values)
    if not sizes.size or not (large := sizes > np.float64(format.max)).any():
        is_indicator = bool(((sizes == 0) | (sizes == 1)).all())
        return Origin(is_constant=True, is_indicator=is_indicator)
    values = values[large].real.astype(np.float64)
    finite = values[np.isfinite(values)]
    is_mask_value = bool((finite <= MASK_VALUE).all())
    if not is_mask_value and np.ptp(finite):  # Data, such as weights that are closed over.
        return Origin(overflowed=True)
    is_placed = not finite.size or (not large.all() and (finite[0] < 0 or finite[0] >= -MASK_VALUE))
    found = {TOO_HIGH: finite > 0, TOO_LOW: finite < 0}
    found |= {INF: values == np.inf, MINUS_INF: values == -np.inf}
    masks = frozenset(kind for kind, where in found.items() if where.any())
    return Origin(float(large.mean()), is_constant=True, is_huge=not is_placed, masks=masks)


def _either(origins: Sequence[Origin]) -> Origin:
    """A value that is one of several, such as a loop's carry."""
    return Origin(
        max(origin.masked for origin in origins),
        is_indicator=all(origin.is_indicator for origin in origins),
        overflowed=any(origin.overflowed for origin in origins),
        masks=frozenset().union(*(origin.masks for origin in origins)),
    )


def _subtracted(body: Body) -> set[Op]:
    """The ops whose result is taken away from something."""
    found = set()
    variables: set[Any] = set()
    for op in reversed(body.ops):
        if not variables.isdisjoint(op.eqn.outvars):
            found.add(op)
        passes_on = op in found and not {"convert", *_MOVES}.isdisjoint(op.opcodes)
        if op.primitive in ("sub", "neg") or passes_on:
            read = op.eqn.invars[op.primitive == "sub"]
            variables.update([] if type(read) is core.Literal else [read])
    return found


class _Tracker:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.found: dict[Place, Origin] = {}

    def visit(self, body: Body, args: Sequence[Origin]) -> list[Origin]:
        format = self.recording.format
        origins = dict(zip(body.jaxpr.invars, args, strict=True))
        for var, value in zip(body.jaxpr.constvars, body.consts, strict=True):
            origins[var] = _of_constant(value, var, format)

        def read(atoms: Sequence[Any]) -> list[Origin]:
            return [
                _of_constant(a.val, a, format) if type(a) is core.Literal else origins[a]
                for a in atoms
            ]

        subtracted = _subtracted(body)
        for op in body.ops:
            inputs = read(op.eqn.invars)
            results = self.call(op, inputs) if op.entered else self.leaf(op, inputs, subtracted)
            origins.update(zip(op.eqn.outvars, results, strict=True))
            if op.primitive in REF_WRITES:
                origins[op.eqn.invars[0]] = _either(inputs[:2])
        return read(body.jaxpr.outvars)

    def call(self, op: Op, inputs: list[Origin]) -> list[Origin]:
        while True:  # What a loop returns is carried back in, until nothing changes.
            outs = [self.visit(body, [inputs[i] for i in body.operands]) for body in op.bodies]
            if op.primitive == "cond":
                return [_either(each) for each in zip(*outs, strict=True)]
            before = list(inputs)
            for position, origin in zip(op.carried, outs[-1], strict=False):
                inputs[position] = _either([inputs[position], origin])
            if inputs == before:
                return [*(inputs[i] for i in op.carried), *outs[-1][len(op.carried) :]]

    def leaf(self, op: Op, inputs: list[Origin], subtracted: set[Op]) -> list[Origin]:
        results = []
        for position in range(len(op.eqn.outvars)):
            if record := self.recording.records.get((op, position)):
                results.append(_of_result(op, inputs, record.tally, op in subtracted))
            elif op.primitive == "new_ref":
                results.append(_either(inputs))
            else:
                results.append(Origin())
            self.found[op, position] = results[-1]
        return results


def _reachable(opcode: str, inputs: list[Origin]) -> frozenset[int]:
    """The kinds of out-of-range value that an op can make of its operands' masks."""
    kinds: set[int] = set()
    for position, origin in enumerate(inputs):
        is_negated = opcode == "negate" or (opcode == "subtract" and position == 1)
        if not is_negated:
            kinds.update(origin.masks)
        if is_negated or opcode in ("multiply", "divide", "abs"):
            kinds.update(_NEGATED[kind] for kind in origin.masks)
    if opcode in _ELEMENTWISE:
        kinds.update([_GROWN[kind] for kind in kinds & _FINITE])
    return frozenset(kinds)


def _of_result(op: Op, inputs: list[Origin], tally: Tally, is_subtracted: bool) -> Origin:
    opcode = "reduce-precision" if op.is_rounding else op.opcodes[0]
    is_moved = opcode in _MOVES or op.primitive in ("swap", "freeze")
    from_constants = bool(inputs) and all(origin.is_constant for origin in inputs)
    if not (kinds := _kinds(tally)):
        is_constant = from_constants and (is_moved or opcode == "convert")
        floats = (o for o, atom in zip(inputs, op.eqn.invars, strict=True) if holds_floats(atom))
        is_built = all(o.is_indicator or o.is_count or o.is_constant for o in floats)
        is_count = is_built and (is_moved or opcode in ("add", "subtract"))
        is_indicator = is_built and _is_indicator(tally)
        return Origin(is_constant=is_constant, is_indicator=is_indicator, is_count=is_count)
    masks = kinds & _reachable(opcode, inputs)
    if any(origin.overflowed for origin in inputs):
        # An overflow that is handed on can't be told from a mask of its kind. Its source has a row.
        return _split(tally, masks)._replace(overflowed=True)
    is_huge, masked = any(o.is_huge for o in inputs), sum(o.masked for o in inputs)
    is_explained = opcode in _ELEMENTWISE and tally.share(*masks) <= masked * (1 + 1e-12)
    if is_huge and op.scope.backward and kinds == {TOO_HIGH} and opcode == "multiply":
        return _split(tally)  # A loss scale.
    if masks and (is_moved or ((from_constants or opcode == "convert") and is_explained)):
        is_huge = is_huge and bool(kinds & _FINITE)
        return _split(tally, masks)._replace(is_constant=from_constants, is_huge=is_huge)
    has_indicator = any(origin.is_indicator for origin in inputs)
    if op.primitive in _PICKS:
        return _split(tally, masks)
    if op.primitive == "scatter-add":
        return _split(tally, masks & _NEGATIVE)
    if opcode == "log":
        return _split(tally, kinds if has_indicator else frozenset())
    if is_huge:  # Two signs of three make a mask. A loss scale times a step function has one.
        lowers = is_subtracted or kinds <= _NEGATIVE
        is_vast = bool(kinds - _FINITE) or max(-tally.low, tally.high) >= -MASK_VALUE
        signs = lowers + is_vast + (tally.out_of_range < 1)
        is_explained = opcode == "multiply" and has_indicator and signs >= 2
    return _split(tally, masks if is_explained else frozenset())
