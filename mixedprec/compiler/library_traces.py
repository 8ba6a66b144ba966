"""Bounds the traces of `jax.numpy`'s own jitted functions, which JAX keeps for every shape."""

import gc
import itertools

from mixedprec.ir.jitted import JITTED

_TRACES_BETWEEN_PURGES = 256
_LIBRARIES = ("jax.", "mixedprec.formats.")
_traces = itertools.count(1)


def count_trace() -> None:
    """Called for each new signature. `jax.clear_caches` would drop users' executables too."""
    if next(_traces) % _TRACES_BETWEEN_PURGES == 0:
        for found in gc.get_objects():
            if type(found) is JITTED and str(getattr(found, "__module__", "")).startswith(
                _LIBRARIES
            ):
                found.clear_cache()  # type: ignore[attr-defined]
