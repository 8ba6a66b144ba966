"""Mends the name stacks that differentiation cuts short or doubles."""

import functools
import itertools
import operator
import os
from collections.abc import Sequence
from typing import Any

import jax

from mixedprec.ir import compat
from mixedprec.ir.compat import Equation
from mixedprec.ir.names import Scope, scope_of

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep


def _with_stack(eqn: Equation, stack: Any) -> Equation:
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=stack))


def _traced_function(eqn: Equation) -> tuple[str, int] | None:
    """The function whose trace made the equation: JAX ends a traceback there."""
    traceback = eqn.source_info.traceback
    for frame in reversed(traceback.frames if traceback else ()):
        if not frame.file_name.startswith(_JAX_FOLDER):
            return frame.file_name, frame.function_start_line
    return None


def _is_from_body(eqn: Equation, scan: Equation) -> bool:
    function = _traced_function(eqn)
    if function in (None, _traced_function(scan)):
        return False
    return function in map(_traced_function, compat.open_jaxpr(scan.params["jaxpr"])[0].eqns)


def with_hoisted_scopes(eqns: Sequence[Equation], outer: Scope) -> list[Equation]:
    """JAX 0.10 moves a differentiated scan's invariant ops before it, without its scopes."""
    mended = list(eqns)
    for position, scan in enumerate(eqns):
        if scan.primitive.name != "scan" or not (stack := scan.source_info.name_stack).stack:
            continue
        scope = scope_of(scan, outer)
        if scope.backward or not (scope.derivatives or scope.recomputed):
            continue
        for before in reversed(range(position)):
            own = eqns[before].source_info.name_stack
            # What encloses a remat, or a call that was inlined, stands before both.
            shared = sum(itertools.takewhile(bool, map(operator.eq, own.stack, stack.stack)))
            if shared == len(stack) or not _is_from_body(eqns[before], scan):
                break
            mended[before] = _with_stack(eqns[before], stack + own[shared:])
    return mended


@functools.lru_cache(maxsize=4096)
def _doubled_lengths(entries: tuple[Any, ...]) -> list[int]:
    return [n for n in range(len(entries) // 2, 0, -1) if entries[:n] == entries[n : 2 * n]]


def without_doubled_scopes(eqn: Equation, outer: Scope, forward: set[str]) -> Equation:
    """In a jit or shard_map, a custom JVP's backward ops may repeat the scopes around its call.

    A user's own repeat stays, as it is among `forward`, the paths of the forward ops so far.
    """
    stack = eqn.source_info.name_stack

    def is_forward(length: int) -> bool:
        start = scope_of(_with_stack(eqn, stack[:length]), outer).path + "/"
        return any(f"{path}/".startswith(start) for path in forward)

    for length in _doubled_lengths(stack.stack):
        if is_forward(length) and not is_forward(2 * length):
            return _with_stack(eqn, stack[length:])
    return eqn
