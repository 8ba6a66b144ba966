"""Which values differ between shards, for a `shard_map` whose types do not say."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from mixedprec.ir.program import Body, Op

Axes = frozenset[Any]
# For each op, the mesh axes along which each of its operands and results varies.
Variation = dict[tuple[Op, Any], Axes]

_REPLICATES = ("psum", "pmax", "pmin", "all_gather", "pbroadcast")


def find_variation(shard_map: Op) -> Variation:
    """Follow the input specs through a body, which must have been read with `share=False`."""
    found: Variation = {}
    specs = shard_map.eqn.params["in_specs"]
    _visit(shard_map.bodies[0], [_names(tuple(spec)) for spec in specs], found)
    return found


def _names(axes: Any) -> Axes:
    return frozenset(jax.tree.leaves(axes))


def _visit(body: Body, args: Sequence[Axes], found: Variation) -> list[Axes]:
    varying = dict(zip(body.jaxpr.invars, args, strict=True))

    def read(atoms: Sequence[Any]) -> list[Axes]:
        return [Axes() if type(a) is core.Literal else varying.get(a, Axes()) for a in atoms]

    for op in body.ops:
        varying.update(zip(op.eqn.outvars, _results(op, read(op.eqn.invars), found), strict=True))
        atoms = (*op.eqn.invars, *op.eqn.outvars)
        found.update(((op, atom), varying[atom]) for atom in atoms if _is_in(atom, varying))
    return read(body.jaxpr.outvars)


def _is_in(atom: Any, varying: dict[Any, Axes]) -> bool:
    return type(atom) is not core.Literal and atom in varying


def _results(op: Op, inputs: list[Axes], found: Variation) -> list[Axes]:
    if not op.bodies:
        named = _names(op.eqn.params.get("axis_name", op.eqn.params.get("axes", ())))
        named = frozenset(name for name in named if not isinstance(name, int))
        everything = Axes().union(*inputs)
        removes = op.primitive in _REPLICATES and not op.eqn.params.get("axis_index_groups")
        return [everything - named if removes else everything | named] * len(op.eqn.outvars)
    while True:  # What a loop returns is carried back in, until nothing changes.
        outs = [_visit(body, [inputs[i] for i in body.operands], found) for body in op.bodies]
        before = list(inputs)
        deciding = {"while": outs[0], "cond": inputs}.get(op.primitive, [Axes()])[0]
        branches = outs if op.primitive == "cond" else outs[-1:]
        results = [deciding.union(*each) for each in zip(*branches, strict=True)]
        for position, axes in zip(op.carried, results, strict=False):
            inputs[position] |= axes
        if inputs == before:
            return [*(inputs[position] for position in op.carried), *results[len(op.carried) :]]
