"""What an executable depends on, as a key, and how two keys differ, in words."""

import dataclasses
import operator
import sys
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from mixedprec.ir.models import state
from mixedprec.ir.tracing import (
    Holes,
    StaticArguments,
    argument_name,
    is_array,
    positional_names,
    replaced,
    traced_flags,
)
from mixedprec.runtime import configuration

Shape = tuple[int, ...]
_SCALARS = (bool, int, float, complex)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Frozen:
    """A leaf that JAX cannot trace, such as a function or `self`, as a pytree without leaves."""

    type: type
    value: Any


def freeze(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    flags = traced_flags(tree, lambda leaf: is_array(leaf) or isinstance(leaf, _SCALARS))
    if all(flags):
        return tree
    return jax.tree.unflatten(
        structure,
        (x if flag else Frozen(type(x), x) for x, flag in zip(leaves, flags, strict=True)),
    )


def thaw(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.value if _is_frozen(x) else x, tree, is_leaf=_is_frozen)


def holds_frozen(structure: Any) -> bool:
    node = structure.node_data()
    return node is not None and (node[0] is Frozen or any(map(holds_frozen, structure.children())))


def _is_frozen(node: object) -> bool:
    return type(node) is Frozen


@jax.tree_util.register_static
class Context:
    """One combination of all the settings that JAX keys its traces on. Compared by identity."""

    def __init__(self) -> None:
        self.values = {**jax.config.values, **configuration.settings._asdict()}


# JAX retraces this whenever it would retrace anything, so no list of settings is kept here.
_context_probe = jax.jit(lambda: Context())


def current_context() -> Context:
    context: Context = _context_probe.trace().out_tree.unflatten([])
    return context


class Kind(NamedTuple):
    """All about an array but its shape."""

    dtype: Any
    weak_type: bool
    sharding: Any
    role: str


class Signature(NamedTuple):
    """One call's types. Calls of one family differ only in their shapes."""

    context: Context | None
    tree: Any
    static: tuple[tuple[int | str, type, Any], ...]
    kinds: tuple[tuple[Any, ...], ...]
    shapes: tuple[Shape, ...]

    @property
    def family(self) -> Hashable:
        return *self[:-1], tuple(map(len, self.shapes))


def _describe_array(x: Any) -> tuple[tuple[Any, ...], Shape]:
    aval = x.aval  # Fifteen times faster than jax.typeof.
    return (aval.dtype, aval.weak_type, x.sharding if x.committed else None, "array"), aval.shape


def _describe_host_value(x: Any) -> tuple[tuple[Any, ...], Shape]:
    aval = jax.typeof(x)
    return (aval.dtype, aval.weak_type, None, "array"), aval.shape


def _describe_abstract(x: Any) -> tuple[tuple[Any, ...], Shape]:
    aval = jax.typeof(x)
    role = "ref" if isinstance(x, jax.Ref) else "tracer"
    return (aval.dtype, aval.weak_type, aval.sharding, role), aval.shape


def _describe_scalar(x: Any) -> tuple[tuple[Any, ...], Shape]:
    return _describe_host_value(x)


class _Describers(dict[type, Any]):
    """A function for each type of leaf; None for a type that JAX cannot trace."""

    def __missing__(self, leaf_type: type) -> Any:
        describer = None
        if issubclass(leaf_type, np.ndarray | np.generic):
            describer = None if issubclass(leaf_type, np.character) else _describe_host_value
        elif issubclass(leaf_type, _SCALARS):
            describer = _describe_scalar
        elif issubclass(leaf_type, jax.core.Tracer | jax.Ref | jax.ShapeDtypeStruct):
            describer = _describe_abstract
        elif issubclass(leaf_type, jax.Array) or hasattr(leaf_type, "committed"):
            describer = _describe_array
        self[leaf_type] = describer
        return describer


_describers = _Describers()
_WITH_SHAPES = (_describe_array, _describe_host_value)


def outer_shapes(args: tuple[Any, ...]) -> Hashable:
    """The shapes of those arguments that are arrays themselves: a quick and rough signature."""
    return tuple([x.shape for x in args if _describers[type(x)] in _WITH_SHAPES])


class Call(NamedTuple):
    """One call, ready for `jax.jit`: NNX objects are packed, and other leaves frozen.

    Attributes:
        stateful: The NNX objects that the result must be written back to.
        is_changed: Whether the arguments differ from those that the user gave.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    leaves: list[Any]
    static: dict[int | str, Any]
    stateful: list[Any]
    is_changed: bool
    signature: Signature

    def with_leaves(self, leaves: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments of the same call on other arrays."""
        return replaced(self.signature.tree.unflatten(leaves), self.static)


def read_call(
    args: tuple[Any, ...], kwargs: dict[str, Any], static: StaticArguments, context: Context | None
) -> Call:
    untraced, dynamic = static.split(args, kwargs) if any(static) else ({}, (args, kwargs))
    prepared, stateful = state.pack(dynamic)
    leaves, tree = jax.tree_util.tree_flatten(prepared)
    describers = [_describers[type(leaf)] for leaf in leaves]
    if None in describers or (_describe_scalar in describers and "equinox" in sys.modules):
        prepared = freeze(prepared)
        leaves, tree = jax.tree_util.tree_flatten(prepared)
        describers = [_describers[type(leaf)] for leaf in leaves]
    if prepared is not dynamic:
        args, kwargs = replaced(prepared, untraced)
    described = list(map(operator.call, describers, leaves))
    kinds, shapes = zip(*described, strict=True) if described else ((), ())
    # 1, 1.0 and True are equal, but trace differently.
    values = tuple([(place, type(value), value) for place, value in untraced.items()])
    signature = Signature(context, tree, values, kinds, shapes)
    return Call(args, kwargs, leaves, untraced, stateful, prepared is not dynamic, signature)


def describe_change(fun: Callable[..., Any], new: Signature, known: list[Signature]) -> str:
    """Why `new` is not the nearest of the known signatures."""
    if not known:
        return "nothing is cached yet"
    changes = min((list(_changes(fun, old, new)) for old in reversed(known[-16:])), key=len)
    more = f" and {len(changes) - 3} more" if len(changes) > 3 else ""
    return "; ".join(changes[:3]) + more or "JAX dropped its trace"


def describe_padding(
    fun: Callable[..., Any], real: Signature, bucket: Signature, axes: Collection[tuple[int, int]]
) -> str:
    leaf = min(leaf for leaf, _ in axes)
    name = argument_name(fun, Holes(real.tree, ()).paths()[leaf])
    return f"{name} changed shape to {real.shapes[leaf]}, which is padded to {bucket.shapes[leaf]}"


def _changes(fun: Callable[..., Any], old: Signature, new: Signature) -> Iterator[str]:
    if old.context is not new.context and old.context and new.context:
        was, now = old.context.values, new.context.values
        changed = [name for name in now if was.get(name) != now[name]]
        yield from (f"the setting {n} changed from {was.get(n)} to {now[n]}" for n in changed)
        if not changed:
            yield "JAX's tracing context changed, or its caches were cleared"
    names: dict[Any, str] = dict(enumerate(positional_names(fun)))
    before = {entry[0]: entry for entry in old.static}
    for entry in new.static:
        place, _, value = entry
        if place in before and before[place] != entry:
            name = names.get(place, place)
            yield f"static argument {name} changed from {before[place][2]!r} to {value!r}"
    if old.tree != new.tree:
        yield from _structure_changes(names, old.tree, new.tree)
        return
    paths = None
    for index, pair in enumerate(zip(new.kinds, new.shapes, strict=True)):
        if pair != (old.kinds[index], old.shapes[index]):
            paths = paths or Holes(new.tree, ()).paths()
            was_now = zip((*old.kinds[index], old.shapes[index]), (*pair[0], pair[1]), strict=True)
            for field, (a, b) in zip((*Kind._fields, "shape"), was_now, strict=True):
                if a != b:
                    yield f"{argument_name(fun, paths[index])} changed {field} from {a} to {b}"


def _structure_changes(names: dict[int, str], old: Any, new: Any) -> Iterator[str]:
    def by_place(tree: Any) -> dict[Any, Any]:
        args, kwargs = tree.children()
        keywords = kwargs.node_data()[1]
        return dict([*enumerate(args.children()), *zip(keywords, kwargs.children(), strict=True)])

    was, now = by_place(old), by_place(new)
    for place in {**was, **now}:
        name = names.get(place, place)
        if place not in was or place not in now:
            yield f"argument {name} is now {'given' if place in now else 'left out'}"
        elif was[place] != now[place]:
            yield f"{name} changed its pytree structure or a leaf that is no array"
