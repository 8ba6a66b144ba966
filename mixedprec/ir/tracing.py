"""From a Python call to a program, and from the program's results back to a Python value."""

import dataclasses
import inspect
import itertools
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from mixedprec.ir.compat import Value
from mixedprec.ir.models import layers, state
from mixedprec.ir.program import Body, read_jaxpr
from mixedprec.ir.weights import Weight, has_matmul


class StaticArguments(NamedTuple):
    """The arguments that are not traced, by position and by keyword."""

    positions: frozenset[int] = frozenset()
    names: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls,
        fun: Callable[..., Any],
        argnums: int | Iterable[int] | None = None,
        argnames: str | Iterable[str] | None = None,
    ) -> Self:
        """As in `jax.jit`, an argument given one way counts when it is passed the other way."""
        positions = {argnums} if isinstance(argnums, int) else set(argnums or ())
        names = {argnames} if isinstance(argnames, str) else set(argnames or ())
        _check_static(fun, positions, names)
        if (argnums is None) != (argnames is None):
            for position, name in enumerate(positional_names(fun)):
                if position in positions or name in names:
                    positions.add(position)
                    names.add(name)
        return cls(frozenset(positions), frozenset(names))

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """These, and the static arguments among some `jax.jit` options."""
        return self.union(options["static_argnums"], options["static_argnames"])

    def union(self, positions: Iterable[int], names: Iterable[str]) -> Self:
        return type(self)(self.positions.union(positions), self.names.union(names))

    def after_self(self) -> Self:
        """The same arguments, once another is put in front of them."""
        return self._replace(positions=frozenset(p + (p >= 0) for p in self.positions))

    def holds(self, place: int | str, count: int) -> bool:
        """Whether a keyword, or a position among `count` arguments, is static."""
        if isinstance(place, str):
            return place in self.names
        return place in self.positions or place - count in self.positions

    def split(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[dict[int | str, Any], tuple[tuple[Any, ...], dict[str, Any]]]:
        """The static arguments by place, and the call with None in their stead."""
        places: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        static = {place: value for place, value in places if self.holds(place, len(args))}
        return static, replaced((args, kwargs), dict.fromkeys(static))


def declare_static(fun: Callable[..., Any], static_of: Callable[..., StaticArguments]) -> None:
    """Have transforms of `fun` leave untraced the arguments in `static_of(args, kwargs)`."""
    # With its owner, as functools.wraps copies it to wrappers whose arguments may differ.
    vars(fun)["_declared_static"] = weakref.ref(fun), static_of


def declared_static(fun: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> StaticArguments:
    """Those of this call's arguments that `declare_static` has named."""
    own = (fun.__self__,) if inspect.ismethod(fun) else ()
    fun = fun.__func__ if own else fun
    owner, static_of = getattr(fun, "__dict__", {}).get("_declared_static", (None, None))
    if owner is None or owner() is not fun:
        return StaticArguments()
    static, count = static_of((*own, *args), kwargs), len(own) + len(args)
    return StaticArguments(
        frozenset(i for i in range(len(args)) if static.holds(len(own) + i, count)),
        static.names.intersection(kwargs),
    )


def _check_static(fun: Callable[..., Any], positions: set[int], names: set[str]) -> None:
    """A misspelt static argument would be traced, and rounded, without a word."""
    parameters, count = parameters_of(fun), len(positional_names(fun))
    kinds = {parameter.kind for parameter in parameters.values()}
    unknown: list[object] = []
    if parameters and inspect.Parameter.VAR_POSITIONAL not in kinds:
        unknown += [position for position in positions if not -count <= position < count]
    if parameters and inspect.Parameter.VAR_KEYWORD not in kinds:
        unknown += sorted(names.difference(parameters))
    if unknown:
        raise ValueError(
            f"The static argument {unknown[0]!r} is none of the function's arguments, which are "
            f"{', '.join(parameters)}."
        )


def replaced(
    call: tuple[Sequence[Any], Mapping[str, Any]], values: Mapping[int | str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call with the arguments at some places exchanged."""
    args, kwargs = call
    return (
        tuple(values.get(position, arg) for position, arg in enumerate(args)),
        {name: values.get(name, arg) for name, arg in kwargs.items()},
    )


def parameters_of(fun: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(fun).parameters
    except (TypeError, ValueError):  # Some builtins have no signature.
        return {}


def positional_names(fun: Callable[..., Any]) -> list[str]:
    return [p.name for p in parameters_of(fun).values() if p.kind <= p.POSITIONAL_OR_KEYWORD]


def argument_name(fun: Callable[..., Any], path: Sequence[Any]) -> str:
    """A leaf of `(args, kwargs)` as the user would write it, such as `params['w']`."""
    return _root_name(positional_names(fun), path[1]) + jax.tree_util.keystr(tuple(path[2:]))


def _root_name(names: Sequence[str], place: Any) -> str:
    if isinstance(place, jax.tree_util.DictKey):
        return str(place.key)
    return names[place.idx] if place.idx < len(names) else f"args[{place.idx}]"


def is_array(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | jax.core.Tracer | jax.Ref | jax.ShapeDtypeStruct)


def is_traced(leaf: object) -> bool:
    """Arrays and Python floats are traced; bools, ints, strings and the like are not."""
    return is_array(leaf) or isinstance(leaf, float | complex)


def traced_flags(tree: Any, take: Callable[[Any], bool]) -> list[bool]:
    """`take` of each leaf. In an Equinox module only arrays are traced, as Equinox does it."""
    module = getattr(sys.modules.get("equinox"), "Module", None)
    if module is None:
        return list(map(take, jax.tree.leaves(tree)))
    flags: list[bool] = []
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, module)):
        flags += map(is_array, jax.tree.leaves(node)) if isinstance(node, module) else [take(node)]
    return flags


@dataclasses.dataclass(frozen=True)
class Holes:
    """A pytree with some leaves taken out, ready to be filled again."""

    tree: Any
    kept: tuple[tuple[int, Any], ...]

    @classmethod
    def punch(cls, value: Any, take: Callable[[Any], bool]) -> tuple[list[Any], Self]:
        leaves, tree = jax.tree.flatten(value)
        flags = traced_flags(value, take)
        kept = tuple((i, leaf) for i, leaf in enumerate(leaves) if not flags[i])
        return list(itertools.compress(leaves, flags)), cls(tree, kept)

    def fill(self, values: Iterable[Any]) -> Any:
        leaves = list(values)
        for position, leaf in self.kept:
            leaves.insert(position, leaf)
        return self.tree.unflatten(leaves)

    def paths(self) -> list[Any]:
        """The key path of each hole."""
        kept = dict(self.kept)
        stand_in = self.tree.unflatten([0] * self.tree.num_leaves)
        paths = jax.tree.leaves_with_path(stand_in)
        return [path for position, (path, _) in enumerate(paths) if position not in kept]


@dataclasses.dataclass(frozen=True)
class Result:
    """Turns a program's results into what the function returns."""

    holes: Holes
    stateful: list[Any]
    has_named_layers: bool

    def fill(self, values: Iterable[Any]) -> Any:
        """Finish the call: return its value, and update the caller's NNX objects."""
        return self._finish(values, self.stateful)

    def value(self, values: Iterable[Any]) -> Any:
        """The call's value, with the caller's objects left as they are."""
        return self._finish(values, [])

    def _finish(self, values: Iterable[Any], stateful: list[Any]) -> Any:
        result = self.holes.fill(values)
        if self.has_named_layers:
            layers.restore_layers(result)
        return state.write_back(stateful, result)


class TracedCall(NamedTuple):
    """A call as a program: `body` takes `args`, and its results fill `result`."""

    body: Body
    args: list[Value]
    arguments: Holes
    result: Result
    fun: Callable[..., Any]

    def argument_names(self) -> list[str]:
        return [argument_name(self.fun, path) for path in self.arguments.paths()]


class FlatCall(NamedTuple):
    """A call taken apart: `leaves` are traced, and fill `arguments`."""

    fun: Callable[..., Any]
    leaves: list[Value]
    arguments: Holes
    untraced: dict[int | str, Any]
    stateful: list[Any]


def flatten_call(
    fun: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], static: StaticArguments
) -> FlatCall:
    if (bound := layers.split_model(fun)) is not None:  # As an argument, a model gets its names.
        fun, args, static = bound[0], (bound[1], *args), static.after_self()
    untraced, dynamic = static.union(*declared_static(fun, args, kwargs)).split(args, kwargs)
    packed, stateful = state.pack(dynamic)
    return FlatCall(fun, *Holes.punch(packed, is_traced), untraced, stateful)


def trace_call(
    fun: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    static: StaticArguments = StaticArguments(),  # noqa: B008
    *,
    share: bool = True,
) -> TracedCall:
    """Trace one call afresh. Leaves that are not traced pass through, in and out."""
    fun, leaves, arguments, untraced, stateful = flatten_call(fun, args, kwargs, static)
    results: list[Holes] = []
    named: list[bool] = []

    def call(tree: Any) -> Any:
        call_args, call_kwargs = replaced(tree, untraced)
        return fun(*call_args, **call_kwargs)

    def trace(name_layers: bool) -> Any:
        def flat(*values: Value) -> list[Value]:
            unpacked = state.Unpacked(arguments.fill(values))
            named.append(name_layers and layers.name_layers(unpacked.tree))
            outputs, holes = Holes.punch(unpacked.call(call), is_traced)
            results.append(holes)
            return outputs

        flat.__name__ = flat.__qualname__ = getattr(fun, "__name__", type(fun).__name__)
        try:
            return jax.make_jaxpr(flat)(*leaves)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            _name_arguments(error, flat, fun, arguments)
            raise

    try:
        closed = trace(name_layers=True)
    except (TypeError, ValueError):
        if named == [False]:
            raise
        closed = None
    if closed is None:
        # The model met an unnamed copy of itself, as in eqx.combine with a closed-over half.
        closed = trace(name_layers=False)
    weights = _weights(fun, arguments) if has_matmul(closed) else ()
    body = read_jaxpr(closed, share=share, weights=weights)
    return TracedCall(body, leaves, arguments, Result(results[-1], stateful, named[-1]), fun)


def _name_arguments(
    error: Exception, flat: Callable[..., Any], fun: Callable[..., Any], arguments: Holes
) -> None:
    """Make JAX's error about a traced value name the user's argument, and not `flat`'s."""
    place = f" at {flat.__code__.co_filename}:{flat.__code__.co_firstlineno} for jit"
    before, found, after = str(error).partition(place)
    if found:
        paths = arguments.paths()
        after = re.sub(r"\bvalues\[(\d+)\]", lambda m: argument_name(fun, paths[int(m[1])]), after)
        error.args = (before + after,)
        error.add_note(
            "mixedprec traces arrays and Python floats. To let Python read an argument, name it "
            "in static_argnums or static_argnames."
        )


def _weights(fun: Callable[..., Any], arguments: Holes) -> list[Weight]:
    names, weights = positional_names(fun), []
    for position, (_, place, *keys) in enumerate(arguments.paths()):
        path = "/".join([_root_name(names, place), *layers.path_parts(keys)])
        weights.append(Weight(not keys, position, path))
    return weights
