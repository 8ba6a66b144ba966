"""Names a matmul that has no scope after the weight that it reads."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend import core

from mixedprec.formats import ROUNDING_NAME
from mixedprec.ir import compat
from mixedprec.ir.compat import Equation, Jaxpr
from mixedprec.ir.opcodes import PRIMITIVE_OPCODES

_MATMULS = frozenset({"dot_general", "ragged_dot_general", "conv_general_dilated"})
_KEEPS_IDENTITY = frozenset(
    """transpose reshape convert broadcast copy reverse slice dynamic-slice
    reduce-precision""".split()
)


class Weight(NamedTuple):
    """An argument's leaf. The least of two is the weight: in a container, or passed first."""

    is_bare: bool
    position: int
    path: str


_has_matmul: weakref.WeakKeyDictionary[Jaxpr, bool] = weakref.WeakKeyDictionary()


def has_matmul(closed: Jaxpr) -> bool:
    if closed not in _has_matmul:
        _has_matmul[closed] = any(
            eqn.primitive.name in _MATMULS
            or any(map(has_matmul, compat.jaxprs_in(tuple(eqn.params.values()))))
            for eqn in compat.open_jaxpr(closed)[0].eqns
        )
    return _has_matmul[closed]


class WeightTracker:
    """Follows weights through one body, equation by equation."""

    def __init__(self, variables: Sequence[Any], weights: Sequence[Weight | None]) -> None:
        self._weights = dict(zip(variables, weights, strict=False))
        self._sources: dict[Any, Any] = {}
        self._by_activation: dict[Any, list[Weight]] = {}
        self._by_traceback: dict[int, Weight] = {}
        self._gradients: list[tuple[Any, Equation]] = []

    def of(self, atom: Any) -> Weight | None:
        return self._weights.get(self._source(atom))

    def _source(self, atom: Any) -> Any:
        return None if type(atom) is core.Literal else self._sources.get(atom, atom)

    def see(self, op: Any) -> None:
        """Set `op.weight`, now or in `finish`."""
        eqn = op.eqn
        opcode = PRIMITIVE_OPCODES.get(op.primitive, ("",))[0]
        if eqn.invars and (opcode in _KEEPS_IDENTITY or eqn.params.get("name") == ROUNDING_NAME):
            self._sources.update(dict.fromkeys(eqn.outvars, self._source(eqn.invars[0])))
        if op.primitive not in _MATMULS or op.scope.is_named:
            return
        sources = [self._source(atom) for atom in eqn.invars[:2]]
        found = list(filter(None, map(self._weights.get, sources)))
        if op.scope.backward and (not found or any(s in self._by_activation for s in sources)):
            self._gradients.append((op, eqn))
        elif found:
            weight = self._by_traceback[id(eqn.source_info.traceback)] = min(found)
            op.weight = weight.path
            for source in sources:
                if self._weights.get(source) != weight and not op.scope.backward:
                    self._by_activation.setdefault(source, []).append(weight)

    def finish(self) -> None:
        """Name the matmuls that make a weight's gradient, which do not read the weight."""
        for op, eqn in self._gradients:
            # One forward op gives two backward ones, in the reverse of the forward order.
            weight = self._by_traceback.get(id(eqn.source_info.traceback))
            for atom in eqn.invars[:2]:
                if readers := self._by_activation.get(self._source(atom)):
                    weight = weight or readers[-1]
                    if weight in readers:
                        readers.remove(weight)
            op.weight = weight.path if weight else ""
