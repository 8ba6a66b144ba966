"""The part of `explain` that says which type each op runs in under autocast, and why."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from mixedprec.analysis.report import Table, short_source
from mixedprec.ir.opcodes import MATMUL_OPCODES
from mixedprec.ir.program import Body, Op, Site, holds_floats
from mixedprec.passes.autocast import tables
from mixedprec.passes.autocast.flow import SETTLED, Boundary, Decision, Flow, outer_boundary
from mixedprec.passes.autocast.matmul import operand_dtypes
from mixedprec.passes.marks import Mark
from mixedprec.runtime import Type


@dataclasses.dataclass(frozen=True)
class AutocastRow:
    """One floating-point op under autocast.

    Attributes:
        name: The op's name.
        opcode: The op's HLO opcode.
        dtype: The type that it reads, or "a x b" for operands of two types.
        result: The type in which its result is stored.
        shape: The shape of its result.
        reason: Why it runs in that type.
        phase: "forward" or "backward".
        source: The user's `file:line`.
    """

    name: str
    opcode: str
    dtype: str
    result: str
    shape: tuple[int, ...]
    reason: str
    phase: str
    source: str


def autocast_rows(flow: Flow, body: Body) -> Iterator[AutocastRow]:
    """A row for each op that reads and returns floats, in program order."""
    untouched = "the plan is float32" if flow.plan.type is Type.FP32 else None
    return _rows(flow, body, outer_boundary(body), (), untouched)


def _rows(
    flow: Flow, body: Body, boundary: Boundary, callers: tuple[Op, ...], untouched: str | None
) -> Iterator[AutocastRow]:
    for op in body.ops:
        decision = Decision(()) if untouched else flow.layout(body, boundary).decisions[op]
        for inner in op.entered:
            reason = untouched or tables.FRAGILE.get(op.primitive) or _inner_reason(op)
            yield from _rows(flow, inner, decision.boundary, (*callers, op), reason)
        dtypes = [atom.aval.dtype for atom in op.eqn.invars if holds_floats(atom)]
        results = [var.aval for var in op.eqn.outvars if holds_floats(var)]
        if op.bodies or not (dtypes and results):
            continue
        names = [dtype.name for dtype in dtypes]
        if decision.choice and decision.choice.type:
            names = [d.name for d in operand_dtypes(decision.choice.type, decision.choice.gradient)]
        elif decision.narrow:
            names = ["bfloat16"]
        yield AutocastRow(
            op.name,
            op.opcodes[0],
            " x ".join(dict.fromkeys(names)),
            "bfloat16" if decision.narrow else results[0].dtype.name,
            results[0].shape,
            untouched or _reason(flow, op, decision),
            "backward" if op.scope.backward else "forward",
            Site(op, callers).source,
        )


def _inner_reason(call: Op) -> str | None:
    return SETTLED if Mark.SETTLED.is_on(call) else None


def _reason(flow: Flow, op: Op, decision: Decision) -> str:
    if decision.choice:
        return decision.choice.reason
    if decision.narrow:
        return "between matmuls"
    if spared := flow.spares(op):
        return spared
    if op.hidden or op.unreadable:
        return "its body cannot be rewritten"
    if op.primitive in tables.MOVES:
        return "its operand or a later op is not narrow"
    usual = "arithmetic" if op.primitive in tables.TOLERANT else "as written"
    return tables.FRAGILE.get(op.primitive, usual)


def autocast_tables(rows: Sequence[AutocastRow]) -> list[Table]:
    """The matmuls one by one, then the other ops by type and reason."""
    matmuls, others = [], collections.defaultdict(list)
    for row in rows:
        if row.opcode in MATMUL_OPCODES:
            source = short_source(row.source)
            matmuls.append((row.name, row.dtype, row.result, row.reason, row.phase, source))
        else:
            others[row.dtype, row.reason].append(row.opcode)
    groups = [(*key, len(ops), ", ".join(sorted(set(ops)))) for key, ops in sorted(others.items())]
    headers = ("op", "operands", "result", "why", "phase", "source")
    return [
        Table(f"Autocast, matmuls and convolutions: {len(matmuls):,}", headers, matmuls),
        Table("Autocast, other ops", ("type", "why", "count", "opcodes"), groups),
    ]
