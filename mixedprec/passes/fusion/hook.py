"""The one callback that XLA gives every fused module, and how it knows which to change.

A module is ours if its name ends in the marker of a `Plan`. The name is part of the key of JAX's
persistent cache, and reaches the callback on whichever thread compiles.
"""

import contextlib
import functools
import re
import threading
import uuid
import weakref
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.extend import xla

from mixedprec.config import ConfigError, NoMatchError, Rule
from mixedprec.config.hlo_pb2 import Module, ModuleName
from mixedprec.passes.fusion.editing import insert_roundings
from mixedprec.passes.fusion.kernels import read_kernels
from mixedprec.passes.fusion.labels import PROGRAM_TAG, Labels, digest
from mixedprec.passes.fusion.selection import choose

# Raise this with any change to what the pass does, so that cached executables are not served.
_REVISION = 1

_MARKER = re.compile(r"_mixedprec_[0-9a-f]{16}")
_NO_MATCH = re.compile(r"<no match>(Rule .*)</no match>", re.DOTALL)

_lock = threading.RLock()
_plans: "weakref.WeakSet[Plan]" = weakref.WeakSet()


class Plan:
    """What to do to the modules of one function. They can be compiled while it lives.

    Attributes:
        marker: What the function's name must end in.
        labels: The ops of the function, once traced.
        captured: With `capture`, the fused module. The compile stops there, so none is cached.
    """

    def __init__(self, rules: Sequence[Rule], capture: bool = False) -> None:
        self.rules, self.capture = tuple(rules), capture
        self.labels: Labels | None = None
        self.captured: Module | None = None
        identity = uuid.uuid4() if capture else (_REVISION, *map(_describe, rules))
        self.marker = f"_mixedprec_{digest(identity)}"
        with _lock:
            _plans.add(self)


def _describe(rule: Rule) -> object:
    selector = rule.selector
    names = selector.substrings, selector.regexes, selector.excludes
    return str(rule), sorted(selector.opcodes), names


def _transform(serialized: bytes) -> bytes | None:
    markers = _MARKER.findall(ModuleName.FromString(serialized).name)
    if not markers:
        return None
    found = PROGRAM_TAG.search(serialized)
    with _lock:
        plans = [plan for plan in _plans if plan.marker == markers[-1]]
    if found:  # Plans with one marker and one tag are alike.
        plans = [plan for plan in plans if plan.labels and plan.labels.tag == found[0].decode()]
    if not plans:
        raise RuntimeError("The function of this program is gone: lower it with mp.jit again.")
    plan, module = plans[0], Module.FromString(serialized)
    if plan.capture:
        plan.captured = module
        raise RuntimeError("The fused module is all that was wanted.")
    kernels = read_kernels(module, plan.labels.sites if found and plan.labels else ())
    try:
        choices = choose(plan.rules, kernels)
    except NoMatchError as error:
        # Failing the compile keeps it out of every cache. Only text gets back through XLA.
        raise RuntimeError(f"<no match>{error}</no match>") from None
    insert_roundings(module, plan.rules, choices)
    return module.SerializeToString() if choices else None


@contextlib.contextmanager
def raising_no_match() -> Iterator[None]:
    """Turns the failure of a compile back into the `NoMatchError` that caused it."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if found := _NO_MATCH.search(str(error)):
            raise NoMatchError(found[1]) from None
        raise


def require_hook(platform: str) -> None:
    """Install the callback on a platform, or say why post-fusion rules cannot work there."""
    with _lock:
        cause = _register(platform)
    if cause or not _is_called(platform):
        raise ConfigError(
            f"The {platform} backend does not hand over its fused program"
            f"{f' ({cause})' if cause else ''}, so post-fusion rules cannot work on it. Run on "
            "the CPU backend, or move the rules to OP_INPUTS or OP_OUTPUTS."
        )


@functools.cache
def _register(platform: str) -> str:
    try:
        xla.register_hlo_module_transformation(_transform, name="mixedprec", platforms=platform)
    except (RuntimeError, ValueError) as error:
        return str(error)
    return ""


@functools.cache
def _is_called(platform: str) -> bool:
    """A backend might accept the callback and never call it."""
    plan = Plan((), capture=True)

    def probe(x: jax.Array) -> jax.Array:
        return x + 1

    probe.__name__ += plan.marker
    with jax.default_device(platform), contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.jit(probe).lower(np.float32(0)).compile()
    return plan.captured is not None
