"""A program taken apart into what must not depend on the size, and what may."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from mixedprec.ir.compat import Equation, Value
from mixedprec.ir.program import Body, Op, Site

# Parameters that repeat what the shapes of the results say.
_IMPLIED = {
    **dict.fromkeys(
        ("broadcast_in_dim", "iota", "empty", "random_bits", "random_split"), ("shape",)
    ),
    "reshape": ("new_sizes",),
    "slice": ("limit_indices",),
    "dynamic_slice": ("slice_sizes",),
    "split": ("sizes",),
    "tile": ("reps",),
}
# The parameter that may change with the size, and that the op's rule takes at run time.
SIZED = {
    "slice": "start_indices",
    "pad": "padding_config",
    "gather": "slice_sizes",
    "scan": "length",
    **dict.fromkeys(
        """conv_general_dilated reduce_window_sum reduce_window_max reduce_window_min
        select_and_scatter_add""".split(),
        "padding",
    ),
}
# All that matters of a call but its bodies, as nothing differentiates a padded program.
_CALL_PARAMETERS = ("reverse", "branches_platforms", "in_shardings", "out_shardings", "mesh")


class UnprovableError(Exception):
    """Padding cannot be shown to be invisible."""

    @classmethod
    def at(cls, site: Site | None, why: str) -> "UnprovableError":
        if site is None:
            return cls(f"the function's result {why}")
        return cls(f"{site.op.name} at {site.source} {why}")


class Outline:
    """Two programs are twins if their skeletons are equal; only numbers and values then differ.

    Attributes:
        skeleton: For each op and body: primitive, parameters, wiring, dtypes and ranks.
        numbers: The length of every axis, and the `SIZED` parameters.
        offsets: The positions in `numbers` of those that are no length.
        values: Every literal and constant, with its type.
        starts: For each op and body, where its numbers and its values start.
    """

    def __init__(self, body: Body) -> None:
        self.body = body
        self.skeleton: list[Any] = []
        self.numbers: list[int] = []
        self.offsets: list[int] = []
        self.values: list[tuple[Value, Any]] = []
        self.starts: dict[Op | Body, tuple[int, int]] = {}
        self._places: list[tuple[Op | None, tuple[Op, ...]]] = []
        self._add_body(body, ())

    def site(self, entry: int) -> Site | None:
        """The op behind an entry of the skeleton."""
        op, callers = self._places[entry]
        if op is None:
            return Site(callers[-1], callers[:-1]) if callers else None
        return Site(op, callers)

    def site_of_number(self, position: int) -> Site | None:
        return self.site(sum(start <= position for start, _ in self.starts.values()) - 1)

    def _add_body(self, body: Body, callers: tuple[Op, ...]) -> None:
        jaxpr = body.jaxpr
        inputs = (*jaxpr.constvars, *jaxpr.invars)
        index = {var: position for position, var in enumerate(inputs)}
        for op in body.ops:
            eqn, name = op.eqn, op.primitive
            params = eqn.params
            if op.bodies:
                params = {key: params[key] for key in _CALL_PARAMETERS if key in params}
                params["wiring"] = op.carried, [inner.operands for inner in op.bodies]
            elif name in _IMPLIED or name in SIZED:
                skipped = (*_IMPLIED.get(name, ()), SIZED.get(name))
                params = {key: value for key, value in params.items() if key not in skipped}
            if name == "conv_general_dilated":
                params.update(_outputs_per_group(eqn))
            self._add(op, callers, (eqn.primitive, params, eqn.ctx), eqn.invars, eqn.outvars, index)
            if name in SIZED:
                start = len(self.numbers)
                self.numbers += jax.tree.leaves(eqn.params[SIZED[name]])
                if name not in ("scan", "gather"):
                    self.offsets += range(start, len(self.numbers))
            for var in eqn.outvars:
                index[var] = len(index)
            for inner in op.bodies:
                self._add_body(inner, (*callers, op))
        self._add(body, callers, len(body.consts), jaxpr.outvars, inputs, index)
        self.values += zip(body.consts, (var.aval for var in jaxpr.constvars), strict=True)

    def _add(
        self,
        part: Op | Body,
        callers: tuple[Op, ...],
        head: object,
        reads: Sequence[Any],
        others: Sequence[Any],
        index: dict[Any, int],
    ) -> None:
        numbers, entry = self.numbers, [head]
        self.starts[part] = len(numbers), len(self.values)
        for atom in reads:
            if type(atom) is core.Literal:
                self.values.append((atom.val, atom.aval))
                entry.append(None)
            else:
                entry.append(index[atom])
        for atom in (*reads, *others):
            shape = shape_of(atom)
            numbers += shape
            entry.append((getattr(atom.aval, "dtype", None), len(shape)))
        self.skeleton.append(entry)
        self._places.append((part if isinstance(part, Op) else None, callers))

    def require_twin(self, other: "Outline") -> None:
        """Raise unless `other`, traced at another size, runs the same ops in the same way."""
        for position, (ours, theirs) in enumerate(zip(self.skeleton, other.skeleton, strict=False)):
            try:
                same = ours == theirs
            except (TypeError, ValueError):  # A parameter that cannot be compared.
                same = False
            if not same:
                site = other.site(position) or self.site(position)
                if site and "callback" in site.op.eqn.params:
                    raise UnprovableError.at(site, "calls Python, which may know the size")
                raise UnprovableError.at(site, "is traced differently at the padded size")
        if len(self.skeleton) != len(other.skeleton):
            raise UnprovableError("the function runs other ops at the padded size")


def _outputs_per_group(eqn: Equation) -> dict[str, tuple[int]]:
    """In place of a convolution's numbers of groups, which follow the batch size under vmap."""
    outputs = eqn.invars[1].aval.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
    counts = {name: eqn.params[name] for name in ("feature_group_count", "batch_group_count")}
    return {name: (outputs // count,) for name, count in counts.items() if count > 1}


def shape_of(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())  # A token has none.
