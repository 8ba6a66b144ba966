"""The groups of ops that a search gives formats to, and the rules that select them."""

import collections
import dataclasses
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from mixedprec.config import (
    Config,
    ConfigError,
    HloReducePrecisionOptions,
    Rule,
    Selector,
    load_config,
    parse_rules,
)
from mixedprec.formats import Format, Rounder
from mixedprec.formats.format import FormatLike
from mixedprec.ir.opcodes import MATMUL_OPCODES
from mixedprec.ir.program import Body, Op, walk
from mixedprec.passes.rounding import scaled_axes
from mixedprec.passes.selection import Placement, Selection

Groups: TypeAlias = Mapping[str, str | Sequence[str]] | Sequence[str]
FormatChoice: TypeAlias = FormatLike | HloReducePrecisionOptions

UNSCOPED = "(no scope)"
_SELECTOR_FIELDS = """location opcodes opcodes_to_suffix opname_substrings_to_suffix opname_regex
    exclude_opname_substrings phase optional""".split()


class Choice(NamedTuple):
    """A format on offer, and a rule that applies it to every op in question."""

    name: str
    options: HloReducePrecisionOptions
    rule: Rule


def read_choices(
    formats: Iterable[FormatChoice], opcodes: str | Iterable[str], location: Any
) -> list[Choice]:
    single = isinstance(formats, str | Format | HloReducePrecisionOptions)
    opcodes = [opcodes] if isinstance(opcodes, str) else list(opcodes)
    locations = HloReducePrecisionOptions.Location
    location = location.upper() if isinstance(location, str) else location
    if location not in ("OP_INPUTS", "OP_OUTPUTS", locations.OP_INPUTS, locations.OP_OUTPUTS):
        raise ConfigError(
            f"A search rounds at OP_INPUTS or OP_OUTPUTS, not at {location!r}. A post-fusion "
            "location needs a compile for each format: use mp.jit(fun, config=...)."
        )
    choices: dict[Rounder, Choice] = {}
    for given in [formats] if single else formats:
        options = _as_options(given)
        options.MergeFrom(HloReducePrecisionOptions(location=location, opcodes=opcodes))
        (rule,) = parse_rules(load_config(options))
        if rule.rounder.needs_seed:
            raise ConfigError(
                f"The error of {rule.rounder} is a random draw, which a search would chase. Search "
                "with a deterministic mode, then set the rounding in the config that it returns."
            )
        choices.setdefault(rule.rounder, Choice(str(rule.rounder), options, rule))
    if not choices:
        raise ValueError('Give at least one format, as in formats=["bfloat16", "mxfp4"].')
    return list(choices.values())


def _as_options(given: Any) -> HloReducePrecisionOptions:
    if not isinstance(given, HloReducePrecisionOptions):
        return HloReducePrecisionOptions(format=str(Format(given)))
    for field, _ in given.ListFields():
        if field.name in _SELECTOR_FIELDS:
            raise ConfigError(
                f"A rule among the formats only says how to round, so leave out its {field.name}. "
                "The keywords groups, opcodes and location say what is rounded."
            )
    return HloReducePrecisionOptions.FromString(given.SerializeToString())


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Exactly(Selector):
    """Ops by their whole names, which is quick to test for each of a thousand layers."""

    names: frozenset[str]

    def matches(self, name: str, opcodes: Collection[str], backward: bool) -> bool:
        return name in self.names and super().matches(name, opcodes, backward)


class _Operand(NamedTuple):
    """A value that a layer rounds, `runs` times in one call."""

    name: str
    opcodes: Sequence[str]
    aval: Any
    axes: tuple[int, ...]
    runs: int


def _operands(body: Body, rule: Rule) -> Iterator[_Operand]:
    selection = Selection([rule])
    selection.check(body)

    def operand(name: str, at: Placement, op: Op | None, callers: Sequence[Op]) -> _Operand:
        steps = (caller.eqn.params["length"] for caller in callers if caller.primitive == "scan")
        opcodes = op.opcodes if op and at.side != "constant" else [at.side]
        return _Operand(name, opcodes, at.atom.aval, scaled_axes(at, op), math.prod(steps))

    def results(body: Body, callers: Sequence[Op]) -> list[_Operand]:
        name = body.scope.name("constant")
        return [operand(name, at, None, callers) for at in selection.on_results(body)]

    yield from (operand("parameter", at, None, ()) for at in selection.on_parameters(body))
    for op, callers in walk(body):
        yield from (operand(op.name, at, op, callers) for at in selection.on_op(op))
        for inner in op.entered:
            yield from results(inner, (*callers, op))
    yield from results(body, ())


def _scope(name: str) -> str:
    return name.rpartition("/")[0] or UNSCOPED


class Layers:
    """The layers of one program, in program order.

    Attributes:
        op_names: The name of every op that could be rounded, in a layer or not.
        members: For each layer, the names of its ops.
        opcodes: All the opcodes that those ops answer to.
    """

    def __init__(self, body: Body, rule: Rule, groups: Groups | None) -> None:
        self._rule, self._body = rule, body
        self._operands = collections.defaultdict(list)
        for operand in _operands(body, rule):
            self._operands[operand.name].append(operand)
        self.op_names = list(self._operands)
        self.opcodes = {c for each in self._operands.values() for o in each for c in o.opcodes}
        self.members: dict[str, list[str]] = {}
        if groups is None:
            for name in self.op_names:
                self.members.setdefault(_scope(name), []).append(name)
            return
        groups = [groups] if isinstance(groups, str) else groups
        named = groups if isinstance(groups, Mapping) else {part: part for part in groups}
        for layer, parts in named.items():
            self.members[layer] = self._named([parts] if isinstance(parts, str) else parts)
        if not all([named, *self.members.values()]):
            raise ValueError("groups, and each group in it, must hold at least one name.")

    def _named(self, parts: Sequence[str]) -> list[str]:
        for part in parts:
            if not any(part in name for name in self.op_names):  # This raises, with suggestions.
                selector = dataclasses.replace(self._rule.selector, substrings=(part,))
                Selection([dataclasses.replace(self._rule, selector=selector)]).check(self._body)
        return [name for name in self.op_names if any(part in name for part in parts)]

    def selection(self) -> Selection:
        """A rule for each layer."""
        opcodes = self._rule.selector.opcodes
        return Selection(
            [
                dataclasses.replace(
                    self._rule, selector=_Exactly(opcodes=opcodes, names=frozenset(n))
                )
                for n in self.members.values()
            ]
        )

    def size(self, layer: str) -> int:
        """How many real numbers the layer rounds in one call."""
        return sum(_copies(each) * math.prod(each.aval.shape) for each in self._of(layer))

    def bits(self, layer: str, rounder: Rounder | None) -> float:
        """The bits that those numbers take, with their scales, rounded or as they are."""
        if rounder is None:
            return sum(
                o.runs * math.prod(o.aval.shape) * 8 * o.aval.dtype.itemsize
                for o in self._of(layer)
            )
        return sum(_copies(o) * rounder.storage_bits(o.aval.shape, o.axes) for o in self._of(layer))

    def _of(self, layer: str) -> list[_Operand]:
        return [operand for name in self.members[layer] for operand in self._operands[name]]


def _copies(operand: _Operand) -> int:
    return operand.runs * (2 if operand.aval.dtype.kind == "c" else 1)


def config_for(selected: Iterable[tuple[Choice, Collection[str]]], layers: Layers) -> Config:
    """A rule for each choice that selects just its ops, in the fewest words."""
    config = Config()
    for choice, ours in selected:
        rule = config.hlo_reduce_precision_options.add()
        rule.CopyFrom(choice.options)
        rule.opcodes[:] = [
            c for c in rule.opcodes if c in layers.opcodes or c not in MATMUL_OPCODES
        ]
        others = [name for name in layers.op_names if name not in ours]
        wanted, left_over = _prefixes(ours, others)
        unwanted, unexcluded = _prefixes(others, ours)
        if not unexcluded and len(unwanted) < len(wanted) + len(left_over):
            rule.exclude_opname_substrings.extend(unwanted)
        else:
            rule.opname_substrings_to_suffix.extend(wanted)
            if left_over:
                rule.opname_regex = f"^({'|'.join(map(re.escape, left_over))})$"
    return load_config(config)


def _prefixes(ours: Collection[str], others: Collection[str]) -> tuple[list[str], list[str]]:
    """The shortest paths that are in our names and in no other, and the names that have none."""
    haystack, found, left_over = "\n".join(others), [], []
    for name in ours:
        ends = [slash.end() for slash in re.finditer("/", name)] + [len(name)]
        prefix = next((name[:end] for end in ends if name[:end] not in haystack), None)
        if prefix is None:
            left_over.append(name)
        else:
            found.append(prefix)
    return list(dict.fromkeys(found)), left_over
