"""What one pass tells a later one about the ops that it made.

A mark is a transform on the name stack: derivatives inherit it, and it is no part of a name.
"""

import enum
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from jax.extend import source_info_util

from mixedprec.ir.program import Op


class Mark(enum.Enum):
    SETTLED = "autocast"  # No enclosing autocast, such as `jit`'s, may change the op.
    SCALED = "scaled"  # A matmul whose operands and result are multiples of the user's.

    def on_new_ops(self, active: bool = True) -> AbstractContextManager[Any]:
        return source_info_util.transform_name_stack(self.value) if active else nullcontext()

    def is_on(self, op: Op) -> bool:
        stack = op.eqn.source_info.name_stack.stack
        return any(entry.name == self.value and type(entry).__name__ != "Scope" for entry in stack)
