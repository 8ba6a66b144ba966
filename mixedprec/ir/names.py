"""An op's scope path, its phase, and the line of the user's code that made it."""

import functools
import os
import re
import sysconfig
from collections.abc import Sequence
from typing import Any, NamedTuple

from mixedprec.ir.compat import Equation

# Starts a scope that holds a layer's whole path from its model, whoever calls the layer.
LAYER_MARK = "mixedprec_layer="
_CLASS_SCOPE = "eqx.nn."
_RECOMPUTED = "rematted_computation"
# jnp.einsum opens a scope named after its subscripts, which no user wrote as a layer name.
_EINSUM_SUBSCRIPTS = re.compile(r"(?=.*(,|->))[a-zA-Z., ]*(->[a-zA-Z. ]*)?")

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY_FOLDERS = (_OUR_FOLDER, sysconfig.get_path("stdlib") + os.sep, "<frozen")
_TOOL_FILE = re.compile(r"[/\\](jax|jaxlib|mixedprec)[/\\]")


class Scope(NamedTuple):
    """Where an op stands. Recomputed ops are forward ops that remat runs again."""

    path: str = ""
    backward: bool = False
    recomputed: bool = False
    derivatives: int = 0
    layer: str = ""

    @property
    def is_named(self) -> bool:
        """Whether the path says more than the class of an Equinox layer."""
        return bool(self.path) and not all(
            part.startswith(_CLASS_SCOPE) for part in self.path.split("/")
        )

    def name(self, primitive: str) -> str:
        return f"{self.path}/{primitive}" if self.path else primitive


def scope_of(eqn: Equation, outer: Scope) -> Scope:
    stack = eqn.source_info.name_stack.stack
    if not stack:
        return outer
    # Scope and Transform entries are tuples that compare equal, so the kind goes in the key.
    entries = tuple((type(entry).__name__ == "Scope", entry.name) for entry in stack)
    return _extend(outer, entries, bool(eqn.params.get("differentiated")))


@functools.lru_cache(maxsize=4096)
def _extend(outer: Scope, entries: tuple[tuple[bool, str], ...], is_remat: bool) -> Scope:
    names: list[str] = []
    _, backward, recomputed, derivatives, layer = outer
    transposed_at = None
    if not is_remat:
        derivatives += entries.count((False, "jvp"))
    for is_scope, name in entries:
        if not is_scope:
            if name == "transpose":
                backward, recomputed, transposed_at = True, False, len(names)
            elif name == "jvp" and transposed_at is not None:
                # A custom backward rule repeats the scopes that enclose the `grad` call.
                del names[transposed_at:]
                transposed_at = None
        elif name == _RECOMPUTED:
            backward, recomputed = False, True
        elif not _EINSUM_SUBSCRIPTS.fullmatch(name):
            names.append(name)
    # Each differentiation of a remat repeats the scopes around it, with their transforms.
    is_second_order = max(derivatives, entries.count((False, "jvp")) - 1) > 1
    for _ in range(len(names) if (backward or recomputed) and is_second_order else is_remat):
        names = _without_repeat(names)
    path = outer.path.split("/") if outer.path else []
    for name in names:
        if name.startswith(LAYER_MARK):
            # An enclosing layer has given the start of the path, and its class would break it up.
            while path and path[-1].startswith(_CLASS_SCOPE):
                path.pop()
            whole = name.removeprefix(LAYER_MARK)
            name, layer = f"{whole}/".removeprefix(f"{layer}/").rstrip("/"), whole
        path += [name] if name else []
    return Scope("/".join(path), backward, recomputed, derivatives, layer)


def _without_repeat(names: list[str]) -> list[str]:
    """Drop one copy of the longest run of names that stands twice in a row."""
    for length in range(len(names) // 2, 0, -1):
        for start in range(len(names) - 2 * length + 1):
            if names[start : start + length] == names[start + length : start + 2 * length]:
                return names[:start] + names[start + length :]
    return names


def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARY_FOLDERS) or "-packages" + os.sep in file


def source_of(eqns: Sequence[Equation]) -> str:
    """The user's `file:line` for the last equation; the others are the calls around it."""
    frames: list[Any] = []
    for eqn in reversed(eqns):
        if eqn.source_info.traceback is not None:
            frames += eqn.source_info.traceback.frames
    ours = (frame for frame in frames if not _is_library(frame.file_name))
    installed = (frame for frame in frames if not _TOOL_FILE.search(frame.file_name))
    frame = next(ours, None) or next(installed, None)
    return f"{frame.file_name}:{frame.line_num}" if frame else ""
