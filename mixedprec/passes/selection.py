"""Where rules put their roundings in a program. The pass and `explain` both ask here."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from jax.extend import core

from mixedprec.config import ConfigError, Location, NoMatchError, Rule
from mixedprec.formats import is_float, nearest_names
from mixedprec.ir.custom_rules import CUSTOM_DERIVATIVES
from mixedprec.ir.program import Body, Op, Site, holds_floats, walk
from mixedprec.passes.marks import Mark

# These write into a ref. Their output is the part that they wrote.
REF_WRITES = ("swap", "addupdate")

Side = Literal["parameter", "constant", "input", "output", "ref input", "ref output"]


class Placement(NamedTuple):
    """One rounding: the index of its rule, and the value that it rounds."""

    rule: int
    side: Side
    position: int
    atom: Any


class Selection:
    """A list of rules, applied to ops. Placements come in the order in which they run."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = tuple(rules)
        indexed = list(enumerate(rules))
        self._on_inputs = [(i, r) for i, r in indexed if r.location is Location.OP_INPUTS]
        self._on_outputs = [(i, r) for i, r in indexed if r.location is Location.OP_OUTPUTS][::-1]
        self._used: weakref.WeakKeyDictionary[Body, frozenset[int]] = weakref.WeakKeyDictionary()

    def _place(
        self,
        side: Side,
        atoms: Sequence[Any],
        positions: Iterable[int],
        name: str,
        opcodes: Sequence[str],
        backward: bool,
    ) -> list[Placement]:
        rules = self._on_inputs if side.endswith("input") else self._on_outputs
        chosen = [i for i, rule in rules if rule.selector.matches(name, opcodes, backward)]
        floats = [p for p in positions if side.startswith("ref") or holds_floats(atoms[p])]
        return [Placement(rule, side, p, atoms[p]) for rule in chosen for p in floats]

    def on_parameters(self, body: Body) -> list[Placement]:
        atoms = body.jaxpr.invars
        return self._place("parameter", atoms, range(len(atoms)), "parameter", ["parameter"], False)

    def on_results(self, body: Body) -> list[Placement]:
        """Roundings of the constants that a body returns without any op reading them."""
        atoms, scope = body.jaxpr.outvars, body.scope
        name = scope.name("constant")
        return self._place(
            "constant", atoms, body.constant_results, name, ["constant"], scope.backward
        )

    def on_op(self, op: Op) -> list[Placement]:
        ins, outs, name, backward = op.eqn.invars, op.eqn.outvars, op.name, op.scope.backward
        found = []
        if op.constants:
            found += self._place("constant", ins, op.constants, name, ["constant"], backward)
        if op.opcodes:
            identity = name, op.opcodes, backward
            writes = op.primitive in REF_WRITES and is_float(ins[0].aval.dtype)
            if writes and op.primitive == "addupdate":
                found += self._place("ref input", ins, [0], *identity)
            if self._on_inputs:
                found += self._place("input", ins, range(len(ins)), *identity)
            if writes:
                found += self._place("ref output", ins, [0], *identity)
            if self._on_outputs:
                kept = (p for p, var in enumerate(outs) if not (writes and _is_unused(var)))
                found += self._place("output", outs, kept, *identity)
        return found

    def rules_used(self, body: Body) -> frozenset[int]:
        """The rules that round something in a body, at any depth."""
        if body not in self._used:
            used = {placement.rule for placement in self.on_results(body)}
            for op in body.ops:
                used.update(placement.rule for placement in self.on_op(op))
                if op.hidden or op.unreadable:
                    self._check_readable(op)
                if op.is_matmul and Mark.SCALED.is_on(op):
                    self._check_scaled(op)
                for inner in op.entered:
                    used |= self.rules_used(inner)
            self._used[body] = frozenset(used)
        return self._used[body]

    def check(self, body: Body) -> None:
        """Raise `NoMatchError` for a rule that rounds nothing, or that would skip something."""
        used = self.rules_used(body) | {placement.rule for placement in self.on_parameters(body)}
        for index, rule in sorted(self._on_inputs + self._on_outputs, key=lambda pair: pair[0]):
            if index not in used and not rule.optional:
                raise no_match(index, rule, list(_candidates(body)))

    def _check_readable(self, op: Op) -> None:
        inside = {index for body in op.hidden for index in self.rules_used(body)}
        for index, rule in self._on_inputs + self._on_outputs:
            selector = rule.selector
            if index in inside or (
                op.unreadable and selector.matches(op.name, selector.opcodes, op.scope.backward)
            ):
                raise NoMatchError(
                    f"Rule {index + 1} ({rule}) would have to round ops inside {op.name!r} at "
                    f"{Site(op, ()).source}, whose body cannot be rewritten. To leave that op "
                    f'unrounded, add exclude_opname_substrings: "{op.primitive}" to the rule.'
                )

    def _check_scaled(self, op: Op) -> None:
        for index, rule in self._on_inputs + self._on_outputs:
            is_harmless = rule.rounder.ignores_scale and holds_floats(op.eqn.outvars[0])
            if not is_harmless and rule.selector.matches(op.name, op.opcodes, op.scope.backward):
                raise ConfigError(
                    f"Rule {index + 1} ({rule}) selects {op.name!r}, which autocast runs on scaled "
                    f"{op.eqn.invars[0].aval.dtype} operands, so the rule would meet other values "
                    "than the function's own. Name that layer in keep, or autocast to bf16."
                )

    def idle_gradients(self, body: Body) -> list[int]:
        """The rules with a `gradient_format` whose roundings all lie under custom derivatives."""
        idle = {i for i in self.rules_used(body) if self.rules[i].rounder.gradient}
        if idle:
            idle.difference_update(at.rule for at in self.on_parameters(body))
            for op, callers in walk(body):
                if not any(caller.primitive in CUSTOM_DERIVATIVES for caller in callers):
                    idle.difference_update(at.rule for at in self.on_op(op))
        return sorted(idle)


def _is_unused(var: Any) -> bool:
    return isinstance(var, core.DropVar)


class Candidate(NamedTuple):
    """An op that a rule might have meant."""

    name: str
    opcodes: tuple[str, ...]
    backward: bool


def _candidates(body: Body) -> Iterator[Candidate]:
    if any(map(holds_floats, body.jaxpr.invars)):
        yield Candidate("parameter", ("parameter",), False)
    for op, _ in walk(body):
        if op.opcodes and any(map(holds_floats, (*op.eqn.invars, *op.eqn.outvars))):
            yield Candidate(op.name, op.opcodes, op.scope.backward)
        if any(holds_floats(op.eqn.invars[position]) for position in op.constants):
            yield Candidate(op.name, ("constant",), op.scope.backward)


def no_match(index: int, rule: Rule, candidates: Sequence[Candidate]) -> NoMatchError:
    """The error for a rule that rounds nothing, with what the user may have meant."""
    selector = rule.selector
    lines = [f"Rule {index + 1} ({rule}) rounds nothing in this function."]
    if any(selector.matches(*candidate) for candidate in candidates):
        side = "inputs" if "INPUTS" in rule.location.name else "outputs"
        lines.append(f"It selects ops, but they have no floating-point {side}.")
    elif selector.phase == "backward" and not any(c.backward for c in candidates):
        lines.append(
            "The function has no backward pass: wrap the function that calls jax.grad, "
            "or set gradient_format to round the gradients that flow through."
        )
    names = list(dict.fromkeys(candidate.name for candidate in candidates))
    scopes = list(dict.fromkeys(part for name in names for part in (*name.split("/"), name)))
    for word in (*selector.substrings, *selector.regexes):
        lines.append(f"Names nearest to {word!r}: {', '.join(nearest_names(word, scopes))}.")
    if (selector.substrings or selector.regexes) and not any("/" in name for name in names):
        lines.append("No op has a scope; name parts of a function with jax.named_scope.")
    opcodes = sorted({candidate.opcodes[0] for candidate in candidates})
    for word in sorted(selector.opcodes.difference(opcodes)) if opcodes else ():
        lines.append(f"Opcodes nearest to {word!r}: {', '.join(nearest_names(word, opcodes))}.")
    lines.append(f"Its floating-point opcodes: {', '.join(opcodes) or 'none'}.")
    lines.append("If the rule may select nothing, set optional: true.")
    return NoMatchError("\n".join(lines))
