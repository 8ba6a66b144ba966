"""A `jax.jit` that holds one executable, and refuses a call that would need another.

Such a jit checks its own signature in C++, so the likeliest entry can be called on a guess, and
dropping it frees exactly one executable.
"""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax

from mixedprec.compiler.signature import holds_frozen, thaw
from mixedprec.formats.eager import is_eager
from mixedprec.passes.wrapping import named_like
from mixedprec.runtime import Backend, placement

_COMPILE_STARTS = (
    "/jax/core/compile/jaxpr_to_mlir_module_duration",
    "/jax/core/compile/backend_compile_duration",
)


class WrongSignatureError(Exception):
    """The call needs another executable. Nothing has run."""


class _Guess(threading.local):
    """The name, as JAX logs it, of the function that this thread is calling on a guess."""

    name: str | None = None


guess = _Guess()


def _refuse_compile(event: str, value: object, **details: object) -> None:
    # A new device or sharding recompiles without a new trace, so the trace cannot refuse it.
    if event in _COMPILE_STARTS and guess.name and details.get("fun_name") == guess.name:
        raise WrongSignatureError


@functools.cache
def _watch_compiles() -> None:
    jax.monitoring.register_scalar_listener(_refuse_compile)


class Executable:
    """One cache entry.

    Attributes:
        call: Runs it, once traced. After `seal`, raises `WrongSignatureError` for other types.
        logged_name: What JAX calls it when it lowers.
    """

    call: Callable[..., Any]
    logged_name: str

    def __init__(
        self, fun: Callable[..., Any], options: Mapping[str, Any], backend: Backend | None
    ) -> None:
        _watch_compiles()
        sealed = self._sealed = threading.Event()

        # JAX keeps executables for as long as the traced function lives, so each entry has its own.
        def traced_once(*args: Any, **kwargs: Any) -> Any:
            if sealed.is_set() and not is_eager():  # jax_debug_nans reruns eagerly.
                raise WrongSignatureError
            return fun(*args, **kwargs)

        self._jitted = jax.jit(named_like(fun, traced_once), **options)
        self.backend = backend

    def trace(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> jax.stages.Traced:
        jitted, backend = self._jitted, self.backend

        def placed(*args: Any, **kwargs: Any) -> Any:
            with placement(backend):
                return jitted(*args, **kwargs)

        with placement(backend):
            traced = jitted.trace(*args, **kwargs)
        self.logged_name = f"jit({traced.fun_name})"
        call = jitted if backend in (None, Backend.AUTO) else placed
        if holds_frozen(traced.out_tree):
            self.call = lambda *args, **kwargs: thaw(call(*args, **kwargs))
        else:
            self.call = call
        return traced

    def lower(self, traced: jax.stages.Traced) -> jax.stages.Lowered:
        with placement(self.backend):
            lowered: jax.stages.Lowered = traced.lower()
        return lowered

    def compile(self, traced: jax.stages.Traced) -> None:
        """Compile ahead of the first call, which finds the result in JAX's own cache."""
        with placement(self.backend):
            traced.lower().compile()

    def seal(self) -> None:
        self._sealed.set()
