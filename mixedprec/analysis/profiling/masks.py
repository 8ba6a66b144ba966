"""Tells values that a mask put out of range on purpose from those that overflowed.

An op's out-of-range results are a mask's if they can be traced to a constant that was laid over
data: by a select, by a multiple of zeros and ones, or as an argument that looks like a mask.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from mixedprec.analysis.profiling.measure import INF, TOO_LARGE, Tally
from mixedprec.analysis.profiling.places import Place
from mixedprec.analysis.profiling.recording import Recording
from mixedprec.formats import Format
from mixedprec.ir.program import Body, Op, holds_floats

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
# The least that people write for "minus infinity".
_MASK_BY_CONVENTION = -1e9


class Origin(NamedTuple):
    """Where a value's out-of-range elements, if any, came from.

    Attributes:
        masked: The share of its elements that masks account for.
        is_constant: Whether it is made of constants alone, and has met no data yet.
        is_huge: Whether it is a finite constant out of range, which only its use makes a mask.
        is_indicator: Whether it holds zeros and ones alone.
        overflowed: Whether it holds a real overflow.
    """

    masked: float = 0.0
    is_constant: bool = False
    is_huge: bool = False
    is_indicator: bool = False
    overflowed: bool = False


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
    return tally.low >= 0 and tally.high <= 1 <= tally.smallest


def _of_argument(tally: Tally, format: Format) -> Origin:
    share, is_finite = tally.out_of_range, tally.share(TOO_LARGE) > 0
    if not share:
        return Origin(is_indicator=_is_indicator(tally))
    has_mask_value = tally.low == -tally.smallest or tally.low <= _MASK_BY_CONVENTION
    if tally.high > format.max or tally.share(INF) or (is_finite and not has_mask_value):
        return Origin(overflowed=True)
    return Origin(share, is_huge=is_finite and tally.low == tally.high)


def _of_constant(value: Any, atom: Any, format: Format) -> Origin:
    if not holds_floats(atom) or not getattr(value, "is_fully_addressable", True):
        return Origin(is_constant=True)
    sizes = abs(np.asarray(value))
    if not sizes.size or not (large := sizes > np.float64(format.max)).any():
        is_indicator = bool(((sizes == 0) | (sizes == 1)).all())
        return Origin(is_constant=True, is_indicator=is_indicator)
    is_placed = np.isinf(sizes[large]).all() or (not large.all() and np.ptp(sizes[large]) == 0)
    return Origin(float(large.mean()), is_constant=True, is_huge=not is_placed)


def _either(origins: Sequence[Origin]) -> Origin:
    """A value that is one of several, such as a loop's carry."""
    masked = max(origin.masked for origin in origins)
    is_indicator = all(origin.is_indicator for origin in origins)
    return Origin(masked, False, False, is_indicator, any(o.overflowed for o in origins))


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

        for op in body.ops:
            results = (self.call if op.entered else self.leaf)(op, read(op.eqn.invars))
            origins.update(zip(op.eqn.outvars, results, strict=True))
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

    def leaf(self, op: Op, inputs: list[Origin]) -> list[Origin]:
        results = []
        for position in range(len(op.eqn.outvars)):
            record = self.recording.records.get((op, position))
            results.append(_of_result(op, inputs, record.tally) if record else Origin())
            self.found[op, position] = results[-1]
        return results


def _of_result(op: Op, inputs: list[Origin], tally: Tally) -> Origin:
    opcode = "reduce-precision" if op.is_rounding else op.opcodes[0]
    share, masked = tally.out_of_range, sum(origin.masked for origin in inputs)
    is_moved = opcode in _MOVES
    from_constants = bool(inputs) and all(origin.is_constant for origin in inputs)
    if not share:
        is_constant = from_constants and (is_moved or opcode == "convert")
        return Origin(is_constant=is_constant, is_indicator=_is_indicator(tally))
    if any(origin.overflowed for origin in inputs):
        # Under a mask, an overflow that is handed on can't be dated. Its source has a row.
        return Origin(share if masked else 0, overflowed=True)
    is_huge = any(origin.is_huge for origin in inputs)
    is_explained = opcode in _ELEMENTWISE and share <= masked * (1 + 1e-12)
    if masked and (is_moved or ((from_constants or opcode == "convert") and is_explained)):
        return Origin(share, from_constants, is_huge and bool(tally.share(TOO_LARGE)))
    has_indicator = any(origin.is_indicator for origin in inputs)
    if op.primitive in _PICKS:
        is_mask = masked > 0
    elif is_huge or opcode == "log":
        is_mask = opcode in ("multiply", "log") and has_indicator
    else:
        is_mask = is_explained
    return Origin(share) if is_mask else Origin(overflowed=True)
