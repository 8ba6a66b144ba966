"""Rules as frozen values, and the one matcher that decides which ops they select."""

import enum
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from mixedprec.formats import Rounder

Phase = Literal["both", "forward", "backward"]


class Location(enum.Enum):
    """Where a rule puts its roundings. The values are XLA's."""

    OP_INPUTS = 0
    OP_OUTPUTS = 1
    UNFUSED_OP_OUTPUTS = 2
    FUSION_INPUTS_BY_CONTENT = 3
    FUSION_OUTPUTS_BY_CONTENT = 4


@dataclass(frozen=True, kw_only=True)
class Selector:
    """A set of ops. Opcode, name and phase must all match; what is left empty matches anything.

    Attributes:
        opcodes: Lower-case HLO opcodes or JAX primitive names.
        substrings: Case-sensitive parts of an op's name. Any one of them suffices.
        regexes: Searched for in an op's name, as alternatives to `substrings`.
        excludes: An op whose name holds one of these is never selected.
        phase: The pass that the op must belong to.
    """

    opcodes: frozenset[str] = frozenset()
    substrings: tuple[str, ...] = ()
    regexes: tuple[str, ...] = ()
    excludes: tuple[str, ...] = ()
    phase: Phase = "both"

    def matches(self, name: str, opcodes: Collection[str], backward: bool) -> bool:
        """Says whether an op is selected.

        Args:
            name: The op's scope path and primitive, such as "attn/dot_general".
            opcodes: The op's HLO opcodes and its primitive's name.
            backward: Whether the op belongs to a backward pass.

        Returns:
            True if the op is in the set.

        Example:
            >>> Selector(substrings=("attn",)).matches("attn/add", {"add"}, backward=False)
            True
        """
        if self.opcodes and self.opcodes.isdisjoint(opcodes):
            return False
        if self.phase == ("forward" if backward else "backward"):
            return False
        if any(part in name for part in self.excludes):
            return False
        return (
            not (self.substrings or self.regexes)
            or any(part in name for part in self.substrings)
            or any(re.search(regex, name) for regex in self.regexes)
        )

    def __str__(self) -> str:
        words = [", ".join(sorted(self.opcodes)) or "all ops"]
        names = [*map(repr, self.substrings), *(f"regex {regex}" for regex in self.regexes)]
        if names:
            words.append(f"named {' or '.join(names)}")
        if self.excludes:
            words.append(f"except {' and '.join(map(repr, self.excludes))}")
        if self.phase != "both":
            words.append(f"in the {self.phase} pass")
        return " ".join(words)


@dataclass(frozen=True, kw_only=True)
class Rule:
    """One validated `HloReducePrecisionOptions`: what to round, where, and how.

    Attributes:
        location: Which values of the selected ops are rounded.
        selector: Which ops are selected.
        rounder: The rounding, with that of its cotangent.
        optional: Whether selecting nothing is allowed.
    """

    location: Location
    selector: Selector
    rounder: Rounder
    optional: bool = False

    def __str__(self) -> str:
        optional = " (optional)" if self.optional else ""
        return f"{self.location.name} of {self.selector} to {self.rounder}{optional}"
