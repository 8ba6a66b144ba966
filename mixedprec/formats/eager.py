"""Whether JAX is running ops or tracing them."""

import jax
from jax.extend import core

with jax.core.eval_context():
    _RUNNING = core.get_opaque_trace_state()


def is_eager() -> bool:
    """Whether an op bound now would run, as opposed to being traced."""
    return bool(core.get_opaque_trace_state() == _RUNNING)
