"""Gives each layer of a model a scope named after its path, for libraries that name none."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from mixedprec.ir.names import LAYER_MARK

_MODULE_CLASSES = (("equinox", "Module"), ("flax.nnx", "Module"))


def module_classes() -> tuple[type, ...]:
    """The base classes of those libraries that the program has imported."""
    found = (getattr(sys.modules.get(library), name, None) for library, name in _MODULE_CLASSES)
    return tuple(cls for cls in found if cls is not None)


class Bound(functools.partial[Any]):
    """A transformed function with its model, which the next transform can take out again."""


def split_model(fun: Any) -> tuple[Callable[..., Any], Any] | None:
    """If `fun` is a model, its method, or a partial of either: the function, and the model."""
    if isinstance(fun, Bound):
        return fun.func, fun.args[0]
    classes = module_classes()
    if type(fun) is functools.partial:
        bound = None if fun.args else split_model(fun.func)
        if len(fun.args) == 1 and isinstance(fun.args[0], classes) and not split_model(fun.func):
            bound = fun.func, fun.args[0]
        if bound and fun.keywords:
            return functools.partial(bound[0], **fun.keywords), bound[1]
        return bound
    if isinstance(getattr(fun, "__self__", None), classes):
        return fun.__func__, fun.__self__
    if isinstance(fun, classes) and callable(fun) and not _is_wrapper(fun):
        return type(fun).__call__, fun
    return None


def path_parts(path: Sequence[Any]) -> list[str]:
    return [jax.tree_util.keystr((key,), simple=True) for key in path]


def _modules(tree: Any, prefix: tuple[str, ...] | None = None) -> Iterator[tuple[str, Any]]:
    """Every module below the outermost ones, with its path from there."""
    classes = module_classes()
    parent = None if prefix is None else tree

    def is_module(node: object) -> bool:
        return node is not parent and isinstance(node, classes)

    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=is_module) if classes else ():
        if is_module(node):
            # Paths start at the model, so that an optimiser's copies of it get the same classes.
            path = () if prefix is None else (*prefix, *path_parts(keys))
            path = tuple(part for part in path if not part.startswith("__"))
            if path:
                yield "/".join(path), node
            yield from _modules(node, path)


def name_layers(copy: Any) -> bool:
    """Make each layer in a pytree open its scope; True if any did not already.

    Changes the modules in place, so the pytree must be a copy.
    """
    changed = False
    for path, module in list(_modules(copy)):
        if callable(module) and _original(type(module)) is None and not _is_wrapper(module):
            cls: type = type(module)
            object.__setattr__(module, "__class__", _named_class(cls, path))
            changed = True
    return changed


def restore_layers(tree: Any) -> None:
    """Give layers their own classes back."""
    for _, module in list(_modules(tree)):
        if (original := _original(type(module))) is not None:
            object.__setattr__(module, "__class__", original)


def _original(cls: type) -> type | None:
    return cls.__base__ if "__layer_path__" in vars(cls) else None


def _is_wrapper(module: object) -> bool:
    return type(module).__module__.startswith("equinox._")  # Partial, filter_jit and the like.


# Never evicted: JAX registers a pytree class for good, and a new one would miss every cache.
@functools.cache
def _named_class(cls: type, path: str) -> type:
    def scoped(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            with jax.named_scope(LAYER_MARK + path):
                return method(*args, **kwargs)

        return call

    inherited = {name for base in module_classes() for name in dir(base)}
    names = [name for name in dir(cls) if not name.startswith("_") and name not in inherited]
    methods = {
        name: scoped(getattr(cls, name))
        for name in ("__call__", *names)
        if name == "__call__" or _is_method(cls, name)
    }
    identity = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls)(cls.__name__, (cls,), {**methods, **identity, "__layer_path__": path})


def _is_method(cls: type, name: str) -> bool:
    if name in getattr(cls, "__dataclass_fields__", ()):
        return False
    is_unbound = isinstance(inspect.getattr_static(cls, name), staticmethod | classmethod)
    return not is_unbound and inspect.isfunction(getattr(cls, name, None))
