"""Dynamic loss scaling, which keeps small float16 gradients from underflowing."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

_STATE = ("scale", "good_steps", "skipped_steps", "is_stuck")
# The CPU flushes subnormals, and a division may be compiled as a product with the reciprocal.
_LOWEST, _HIGHEST = 2.0**-126, 2.0**126


class _Schedule(NamedTuple):
    growth_interval: int
    min_scale: float
    max_scale: float


@jax.tree_util.register_pytree_with_keys_class
class LossScale:
    """A loss scale that adapts itself. It is a pytree: pass it into a jitted step and return it.

    Args:
        scale: The first scale.
        growth_interval: The scale doubles after this many good steps in a row.
        min_scale: The floor. A bad step halves the scale, down to this.
        max_scale: The ceiling.

    Attributes:
        scale: The current scale, a float32 scalar.
        good_steps: Good steps since the last bad step or doubling.
        skipped_steps: All bad steps so far.
        is_stuck: Whether the last step was bad at the floor, so that scaling is not the cause.

    Example:
        >>> loss_scale = LossScale()
        >>> loss, grad, finite = loss_scale.value_and_grad(lambda w: w * w)(3.0)
        >>> float(loss), float(grad), bool(finite)
        (9.0, 6.0, True)
        >>> float(loss_scale.update(False).scale)
        32768.0
    """

    def __init__(
        self,
        scale: ArrayLike = 65536.0,
        *,
        growth_interval: int = 2000,
        min_scale: float = 1.0,
        max_scale: float = 2.0**24,
    ) -> None:
        if not 1 <= growth_interval < 2**31 or growth_interval % 1:
            raise ValueError(f"growth_interval must be a positive int32, got {growth_interval}.")
        if not _LOWEST <= min_scale <= max_scale <= _HIGHEST:
            raise ValueError(
                "Expected 2**-126 <= min_scale <= max_scale <= 2**126, "
                f"got min_scale={min_scale} and max_scale={max_scale}."
            )
        if np.ndim(scale) != 0:
            raise ValueError(f"scale must be a scalar, got shape {np.shape(scale)}.")
        if not isinstance(scale, jax.core.Tracer):
            value = float(np.asarray(scale))
            if not min_scale <= value <= max_scale:
                raise ValueError(
                    f"scale is {value}, outside min_scale={min_scale} and max_scale={max_scale}."
                )
        self.scale = jnp.asarray(scale, jnp.float32)
        self.good_steps = jnp.zeros((), jnp.int32)
        self.skipped_steps = jnp.zeros((), jnp.int32)
        self.is_stuck = jnp.zeros((), bool)
        self._schedule = _Schedule(int(growth_interval), float(min_scale), float(max_scale))

    def value_and_grad(
        self, fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
    ) -> Callable[..., tuple[Any, Any, jax.Array]]:
        """Like `jax.value_and_grad`, with the backward pass run at this scale.

        Args:
            fun: Returns a scalar loss, or `(loss, aux)`.
            argnums: The arguments to differentiate by.
            has_aux: Whether `fun` returns `(loss, aux)`.

        Returns:
            A function that returns `(value, grads, finite)`. `value` is what `fun` returns.
            `grads` are unscaled, and at least float32, where the small ones survive. `finite`
            says whether the loss and every gradient are finite.
        """

        def scaled(*args: Any, **kwargs: Any) -> tuple[jax.Array, Any]:
            value = fun(*args, **kwargs)
            if has_aux != isinstance(value, tuple | list):
                raise TypeError(
                    "Pass has_aux=True if the function returns (loss, aux), and only then. "
                    f"It returned {type(value).__name__}, with has_aux={has_aux}."
                )
            return _widen(value[0] if has_aux else value) * self.scale, value

        def value_and_grad(*args: Any, **kwargs: Any) -> tuple[Any, Any, jax.Array]:
            grads, value = jax.grad(scaled, argnums, has_aux=True)(*args, **kwargs)
            grads = jax.tree.map(lambda grad: _widen(grad) / self.scale, grads)
            leaves = jax.tree.leaves((value[0] if has_aux else value, grads))
            return value, grads, jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves]).all()

        return value_and_grad

    def update(self, finite: ArrayLike) -> Self:
        """Returns the loss scale for the next step.

        Args:
            finite: Whether this step's gradients were finite.
        """
        interval, floor, ceiling = self._schedule
        bad = ~_flag(finite)
        grow = ~bad & (self.good_steps + 1 >= interval)
        proposed = jnp.where(bad, self.scale / 2, jnp.where(grow, self.scale * 2, self.scale))
        result = copy.copy(self)
        result.scale = jnp.clip(proposed, floor, ceiling)
        result.good_steps = jnp.where(bad | grow, 0, self.good_steps + 1)
        result.skipped_steps = self.skipped_steps + bad
        result.is_stuck = bad & (self.scale <= floor)
        return result

    @staticmethod
    def select(finite: ArrayLike, new: Any, old: Any) -> Any:
        """Returns the pytree `new` after a good step and `old` after a bad one."""
        good = _flag(finite)
        return jax.tree.map(lambda a, b: jnp.where(good, a, b), new, old)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, jax.Array]], _Schedule]:
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _STATE]
        return leaves, self._schedule

    @classmethod
    def tree_unflatten(cls, schedule: _Schedule, leaves: Sequence[Any]) -> Self:
        result = object.__new__(cls)  # JAX also passes leaves that the constructor would refuse.
        vars(result).update(zip(_STATE, leaves, strict=True), _schedule=schedule)
        return result

    def __repr__(self) -> str:
        return f"LossScale({', '.join(f'{name}={getattr(self, name)}' for name in _STATE)})"


def _flag(finite: ArrayLike) -> jax.Array:
    """A loss passed by mistake would count as True, even if it is NaN."""
    flag = jnp.asarray(finite)
    if flag.ndim or jnp.issubdtype(flag.dtype, jnp.inexact):
        raise TypeError(
            f"finite must be one boolean, as value_and_grad returns it, not {jax.typeof(flag)}."
        )
    return flag.astype(bool)


def _widen(x: ArrayLike) -> jax.Array:
    array = jnp.asarray(x)
    is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return array.astype(jnp.float32) if is_narrow else array
