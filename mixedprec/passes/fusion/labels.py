"""Carries each op's name and phase through XLA, as a numbered tag in its `op_name`.

XLA's own `op_name` mixes scopes with transforms and control flow, and cannot be told apart again.
A tag leads back to the very op that the jaxpr passes see.
"""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

from jax.extend import core

from mixedprec.ir import compat
from mixedprec.ir.compat import Jaxpr
from mixedprec.ir.program import Body, Op, Site, walk

PROGRAM_TAG = re.compile(rb"mixedprec_program_[0-9a-f]{16}")
OP_TAG = re.compile(r"mixedprec_program_[0-9a-f]{16}_op_(\d+)")
ROUNDING_TAG = "mixedprec_inside_rounding"


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


class Labels:
    """The ops of one program, numbered in program order.

    Attributes:
        tag: Differs between any two programs that name their ops differently.
    """

    def __init__(self, body: Body) -> None:
        first_sites: dict[Op, Site] = {}
        for site in walk(body):
            first_sites.setdefault(site.op, site)
        self.sites = list(first_sites.values())
        self._numbers = {op: number for number, op in enumerate(first_sites)}
        self._body = body
        self._tagged: dict[Any, Jaxpr] = {}
        self.tag = f"mixedprec_program_{digest(list(self._outline(body)))}"

    def _outline(self, body: Body) -> Iterator[object]:
        # With the wiring, as which of two like ops is dead code shows nowhere else.
        places = {var: place for place, var in enumerate(body.jaxpr.invars)}

        def wires(atoms: Any) -> list[int | None]:
            return [None if type(atom) is core.Literal else places.get(atom) for atom in atoms]

        for op in body.ops:
            yield self._numbers[op], op.name, op.scope.backward, op.is_rounding
            yield wires(op.eqn.invars)
            places.update((var, len(places)) for var in op.eqn.outvars)
            for inner in op.entered:
                yield from self._outline(inner)
        yield wires(body.jaxpr.outvars)

    def tagged_program(self) -> Jaxpr:
        """The same program with a tag on each op. No op is traced again."""
        return self._tag(self._body, in_rounding=False)

    def _tag(self, body: Body, in_rounding: bool) -> Jaxpr:
        key = body.closed if in_rounding else body
        if key not in self._tagged:
            eqns = [self._tag_op(op, in_rounding or op.is_rounding) for op in body.ops]
            self._tagged[key] = compat.with_equations(body.closed, eqns)
        return self._tagged[key]

    def _tag_op(self, op: Op, in_rounding: bool) -> compat.Equation:
        tag = ROUNDING_TAG if in_rounding else f"{self.tag}_op_{self._numbers[op]}"
        info, params = op.eqn.source_info, op.eqn.params
        if op.bodies:
            bodies = {id(body.closed): self._tag(body, in_rounding) for body in op.bodies}
            params = {name: _exchange(value, bodies) for name, value in params.items()}
        if op.primitive == "jit" and op in self._body.ops:
            # The persistent cache hashes the names of functions, but not those of ops.
            params = {**params, "name": self.tag}
        info = info.replace(name_stack=info.name_stack.extend(tag))
        return op.eqn.replace(source_info=info, params=params)


def _exchange(value: Any, jaxprs: dict[int, Jaxpr]) -> Any:
    if not (isinstance(value, tuple) and any(True for _ in compat.jaxprs_in(value))):
        return jaxprs.get(id(value), value)
    return getattr(value, "_make", tuple)(_exchange(item, jaxprs) for item in value)
