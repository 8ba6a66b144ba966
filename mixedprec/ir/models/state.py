"""Carries Flax NNX objects across a trace, which would otherwise update only their copies."""

import dataclasses
import sys
from typing import Any

import jax


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def is_stateful(node: object) -> bool:
    nnx = _nnx()
    return nnx is not None and isinstance(node, nnx.Pytree | nnx.Variable)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Packed:
    """One object's arrays. The graph covers all the objects, so what they share stays shared."""

    state: Any
    graph: Any = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Updated:
    result: Any
    changes: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Returned:
    """An object that is both an argument and a result. Reports compare its `state`."""

    state: Any
    index: int = dataclasses.field(metadata={"static": True})


def _is_returned(node: object) -> bool:
    return type(node) is _Returned


def _is_packed(node: object) -> bool:
    return type(node) is _Packed


def pack(tree: Any) -> tuple[Any, list[Any]]:
    """The pytree with plain data in place of its NNX objects, and those objects."""
    if _nnx() is None:
        return tree, []
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_stateful)
    objects = list(filter(is_stateful, leaves))
    if not objects:
        return tree, []
    graph, state = _nnx().split(objects)
    packed = (_Packed(state.get(i, {}), None if i else graph) for i in range(len(objects)))
    leaves = [next(packed) if is_stateful(x) else x for x in leaves]
    return jax.tree.unflatten(structure, leaves), objects


class Unpacked:
    """A packed pytree as live objects again, inside a trace."""

    def __init__(self, tree: Any) -> None:
        self.tree, self._objects = tree, []
        if _nnx() is None:
            return
        leaves, structure = jax.tree.flatten(tree, is_leaf=_is_packed)
        if packed := list(filter(_is_packed, leaves)):
            state = _nnx().State({i: each.state for i, each in enumerate(packed)})
            self._objects = _nnx().merge(packed[0].graph, state, copy=True)
            objects = iter(self._objects)
            leaves = [next(objects) if _is_packed(x) else x for x in leaves]
            self.tree = jax.tree.unflatten(structure, leaves)

    def call(self, fun: Any, everything: bool = False) -> Any:
        """`fun(self.tree)`, with the variables that it changed, or with all, for `write_back`."""
        if not self._objects:
            return fun(self.tree)
        old_graph, old = self._snapshot()
        old_leaves = {path: jax.tree.leaves(variable) for path, variable in old.items()}
        result = fun(self.tree)
        graph, new = self._snapshot()
        if graph != old_graph and not _only_adds_variables(old_graph, old, graph, new):
            raise ValueError(
                "The function changes a static attribute or the structure of an NNX module, "
                "which cannot be carried out of a trace. Make such changes, model.eval() for "
                "one, before or after the call."
            )
        changes = {
            path: variable
            for path, variable in new.items()
            if everything
            or list(map(id, jax.tree.leaves(variable))) != list(map(id, old_leaves.get(path, ())))
        }
        return _Updated(self._marked(result), _nnx().from_flat_state(changes))

    def _marked(self, result: Any) -> Any:
        """As a pytree, a returned argument would come out as a copy with its weights untied."""
        places = {id(each): index for index, each in enumerate(self._objects)}
        if not any(id(x) in places for x in jax.tree.leaves(result, is_leaf=is_stateful)):
            return result
        return jax.tree.map(
            lambda x: _Returned(_nnx().state(x), places[id(x)]) if id(x) in places else x,
            result,
            is_leaf=is_stateful,
        )

    def _snapshot(self) -> tuple[Any, dict[Any, Any]]:
        graph, state = _nnx().split(self._objects)
        return graph, dict(_nnx().to_flat_state(state))


def _only_adds_variables(
    old_graph: Any, old: dict[Any, Any], graph: Any, new: dict[Any, Any]
) -> bool:
    """Whether `write_back` would give the caller's objects the new graph, as after a `sow`."""
    if not new.keys() > old.keys():
        return False
    nnx = _nnx()
    copies = nnx.merge(old_graph, nnx.from_flat_state(old), copy=True)
    nnx.update(copies, nnx.from_flat_state({path: new[path] for path in new.keys() - old.keys()}))
    return bool(nnx.graphdef(copies) == graph)


def write_back(objects: list[Any], result: Any) -> Any:
    """Apply a call's changes to the caller's objects, if given any, and return its own result."""
    if type(result) is not _Updated:
        return result
    for index, changes in result.changes.items() if objects else ():
        _nnx().update(objects[index], changes)
    if not any(map(_is_returned, jax.tree.leaves(result.result, is_leaf=_is_returned))):
        return result.result
    return jax.tree.map(
        lambda x: (objects[x.index] if objects else x.state) if _is_returned(x) else x,
        result.result,
        is_leaf=_is_returned,
    )
