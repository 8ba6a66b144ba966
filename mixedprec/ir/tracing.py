"""From a Python call to a program, and from the program's results back to a Python value."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from mixedprec.ir.compat import Value
from mixedprec.ir.program import Body, read_jaxpr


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
        if (argnums is None) != (argnames is None):
            for position, name in enumerate(positional_names(fun)):
                if position in positions or name in names:
                    positions.add(position)
                    names.add(name)
        return cls(frozenset(positions), frozenset(names))

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """These, and the static arguments among some `jax.jit` options."""
        return type(self)(
            self.positions.union(options["static_argnums"]),
            self.names.union(options["static_argnames"]),
        )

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
    place, names = path[1], positional_names(fun)
    if isinstance(place, jax.tree_util.DictKey):
        root = str(place.key)
    else:
        root = names[place.idx] if place.idx < len(names) else f"args[{place.idx}]"
    return root + jax.tree_util.keystr(tuple(path[2:]))


def is_array(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | jax.core.Tracer | jax.Ref | jax.ShapeDtypeStruct)


def is_traced(leaf: object) -> bool:
    """Arrays and Python floats are traced; bools, ints, strings and the like are not."""
    return is_array(leaf) or isinstance(leaf, float | complex)


@dataclasses.dataclass(frozen=True)
class Holes:
    """A pytree with some leaves taken out, ready to be filled again."""

    tree: Any
    kept: tuple[tuple[int, Any], ...]

    @classmethod
    def punch(cls, value: Any, take: Callable[[Any], bool]) -> tuple[list[Any], Self]:
        leaves, tree = jax.tree.flatten(value)
        kept = tuple((i, leaf) for i, leaf in enumerate(leaves) if not take(leaf))
        return [leaf for leaf in leaves if take(leaf)] if kept else leaves, cls(tree, kept)

    def fill(self, values: Iterable[Any]) -> Any:
        leaves = list(values)
        for position, leaf in self.kept:
            leaves.insert(position, leaf)
        return self.tree.unflatten(leaves)

    def paths(self) -> list[Any]:
        """The key path of each hole."""
        kept = dict(self.kept)
        stand_in = self.tree.unflatten([object()] * self.tree.num_leaves)
        paths = jax.tree.leaves_with_path(stand_in)
        return [path for position, (path, _) in enumerate(paths) if position not in kept]


class TracedCall(NamedTuple):
    """A call as a program: `body` takes `args`, and its results fill `result`."""

    body: Body
    args: list[Value]
    arguments: Holes
    result: Holes


def trace_call(
    fun: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    static: StaticArguments = StaticArguments(),  # noqa: B008
    *,
    share: bool = True,
) -> TracedCall:
    """Trace one call afresh. Leaves that are not traced pass through, in and out."""
    untraced, dynamic = static.split(args, kwargs)
    leaves, arguments = Holes.punch(dynamic, is_traced)
    results: list[Holes] = []

    def flat(*values: Value) -> list[Value]:
        call_args, call_kwargs = replaced(arguments.fill(values), untraced)
        outputs, holes = Holes.punch(fun(*call_args, **call_kwargs), is_traced)
        results.append(holes)
        return outputs

    flat.__name__ = flat.__qualname__ = getattr(fun, "__name__", type(fun).__name__)
    closed = jax.make_jaxpr(flat)(*leaves)
    return TracedCall(read_jaxpr(closed, share=share), leaves, arguments, results[0])
