"""Pads arguments and trims results, on the CPU without a compile."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mixedprec.compiler.signature import Shape
from mixedprec.ir.compat import Value
from mixedprec.passes.padding.plan import pad_on_host


class Resizer:
    """Takes a list of arrays from old shapes to new ones, keeping their leading corners."""

    def __init__(self, old: Sequence[Any], new: Sequence[Any], platform: str) -> None:
        pairs = enumerate(zip(old, new, strict=True))
        shapes = self.shapes = {i: b.shape for i, (a, b) in pairs if a.shape != b.shape}
        # A host array cannot be weakly typed, and a round trip from an accelerator is slow.
        self.on_host = platform == "cpu" and not any(new[i].weak_type for i in shapes)
        if not self.on_host:
            # A function of its own, so that the small executable is freed with this object.
            self._on_device = jax.jit(lambda xs: list(map(_resize_on_device, xs, shapes.values())))

    def __call__(self, arrays: Sequence[Value], to_device: bool = True) -> list[Value]:
        resized = list(arrays)
        if self.on_host:
            guarded = jax.config.jax_transfer_guard_host_to_device not in (None, "allow")  # type: ignore[attr-defined]
            # The user's transfer guard is about the user's transfers.
            with jax.transfer_guard("allow") if guarded else contextlib.nullcontext():
                for position, shape in self.shapes.items():
                    x = arrays[position]
                    moves = to_device or (guarded and isinstance(x, jax.Array))
                    resized[position] = _resize_on_host(x, shape, moves)
        elif self.shapes:
            moved = self._on_device([arrays[position] for position in self.shapes])
            for position, array in zip(self.shapes, moved, strict=True):
                resized[position] = array
        return resized


def _resize_on_device(x: Value, shape: Shape) -> Value:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        data = jax.random.key_data(x)
        data = _resize_on_device(data, shape + data.shape[len(shape) :])
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    amounts = [(0, new - old, 0) for old, new in zip(x.shape, shape, strict=True)]
    return lax.pad(x, lax.full_like(x, 0, shape=()), amounts)


def _resize_on_host(x: Value, shape: Shape, to_device: bool) -> Value:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        data = jax.random.key_data(x)
        data = _resize_on_host(data, shape + data.shape[len(shape) :], to_device=True)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    # Always a copy: a view would keep the whole padded buffer alive.
    array = pad_on_host(np.asarray(x)[tuple(map(slice, shape))], shape)
    if isinstance(x, jax.Array) and x.committed:
        return jax.device_put(array, x.sharding)
    return jax.device_put(array) if to_device else array
