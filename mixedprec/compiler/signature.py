"""What an executable depends on, as a key, and how two keys differ, in words."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from mixedprec.ir.tracing import (
    Holes,
    StaticArguments,
    argument_name,
    is_array,
    positional_names,
    replaced,
)
from mixedprec.runtime import configuration

Shape = tuple[int, ...]
_SCALARS = (bool, int, float, complex)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Frozen:
    """A leaf that JAX cannot trace, such as a function or `self`, as a pytree without leaves."""

    value: Any


def freeze(tree: Any) -> Any:
    return jax.tree.map(lambda x: x if is_array(x) or isinstance(x, _SCALARS) else Frozen(x), tree)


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


class _Describers(dict[type, Callable[[Any], tuple[tuple[Any, ...], Shape]]]):
    """By the leaf's type. A type that JAX cannot trace is a KeyError."""

    def __missing__(self, leaf_type: type) -> Callable[[Any], tuple[tuple[Any, ...], Shape]]:
        if issubclass(leaf_type, np.character):
            raise KeyError(leaf_type)
        if issubclass(leaf_type, (np.ndarray, np.generic, *_SCALARS)):
            self[leaf_type] = _describe_host_value
        elif issubclass(leaf_type, jax.core.Tracer | jax.Ref | jax.ShapeDtypeStruct):
            self[leaf_type] = _describe_abstract
        elif hasattr(leaf_type, "committed"):
            self[leaf_type] = _describe_array
        else:
            raise KeyError(leaf_type)
        return self[leaf_type]


_describers = _Describers()


class Call(NamedTuple):
    """One call, ready for `jax.jit`: leaves that cannot be traced are frozen."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    leaves: list[Any]
    static: dict[int | str, Any]
    has_frozen: bool
    signature: Signature

    def with_leaves(self, leaves: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments of the same call on other arrays."""
        return replaced(self.signature.tree.unflatten(leaves), self.static)


def read_call(
    args: tuple[Any, ...], kwargs: dict[str, Any], static: StaticArguments, context: Context | None
) -> Call:
    untraced, dynamic = static.split(args, kwargs) if any(static) else ({}, (args, kwargs))
    leaves, tree = jax.tree_util.tree_flatten(dynamic)
    has_frozen = False
    try:
        described = [_describers[type(leaf)](leaf) for leaf in leaves]
    except KeyError:
        has_frozen, dynamic = True, freeze(dynamic)
        leaves, tree = jax.tree_util.tree_flatten(dynamic)
        described = [_describers[type(leaf)](leaf) for leaf in leaves]
        args, kwargs = replaced(dynamic, untraced)
    kinds, shapes = zip(*described, strict=True) if described else ((), ())
    # 1, 1.0 and True are equal, but trace differently.
    values = tuple([(place, type(value), value) for place, value in untraced.items()])
    signature = Signature(context, tree, values, kinds, shapes)
    return Call(args, kwargs, leaves, untraced, has_frozen, signature)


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
