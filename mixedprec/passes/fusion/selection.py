"""Where post-fusion rules put their roundings. The pass and `explain` both ask here."""

from collections.abc import Sequence
from typing import NamedTuple

from mixedprec.config import ConfigError, Location, NoMatchError, Rule
from mixedprec.passes.fusion.kernels import FusedOp, Kernel
from mixedprec.passes.reduce_precision import is_post_fusion
from mixedprec.passes.selection import no_match


class Choice(NamedTuple):
    """A rule that rounds a kernel's inputs or outputs, and the op that made it do so."""

    rule: int
    kernel: Kernel
    op: FusedOp
    on_inputs: bool


def check_expressible(rules: Sequence[Rule]) -> None:
    """Refuse a post-fusion rule that one `reduce-precision` op cannot carry out."""
    for index, rule in enumerate(rules):
        if is_post_fusion(rule) and (rule.rounder.xla_bits is None or rule.rounder.gradient):
            raise ConfigError(
                f"Rule {index + 1} ({rule}): after fusion, the only rounding is XLA's "
                "reduce-precision, which has no format, rounding, overflow, scaling or "
                "gradient_format. Give exponent_bits and mantissa_bits alone, or move the rule "
                "to OP_INPUTS or OP_OUTPUTS."
            )


def choose(rules: Sequence[Rule], kernels: Sequence[Kernel]) -> list[Choice]:
    """Every rounding, in the order in which they run. Raises if a rule rounds nothing."""
    indexed = [(index, rule) for index, rule in enumerate(rules) if is_post_fusion(rule)]
    on_inputs = [pair for pair in indexed if pair[1].location is Location.FUSION_INPUTS_BY_CONTENT]
    on_outputs = [pair for pair in reversed(indexed) if pair not in on_inputs]
    choices = []
    for kernel in kernels:
        for is_input, side in ((True, on_inputs), (False, on_outputs)):
            for index, rule in side if (kernel.inputs if is_input else kernel.outputs) else ():
                matches = (op for op in _seen(rule, kernel) if rule.selector.matches(*op.identity))
                if op := next(matches, None):
                    choices.append(Choice(index, kernel, op, is_input))
    used = {choice.rule for choice in choices}
    for index, rule in indexed:
        if index not in used and not rule.optional:
            raise _no_match(index, rule, kernels)
    return choices


def _seen(rule: Rule, kernel: Kernel) -> Sequence[FusedOp]:
    return (kernel.op,) if rule.location is Location.UNFUSED_OP_OUTPUTS else kernel.contents


def _no_match(index: int, rule: Rule, kernels: Sequence[Kernel]) -> NoMatchError:
    seen = [op.identity for kernel in kernels for op in _seen(rule, kernel)]
    first, *rest = str(no_match(index, rule, seen)).splitlines()
    if rule.location is Location.UNFUSED_OP_OUTPUTS:
        others = [op for kernel in kernels for op in kernel.contents]
        hint = "XLA fused the ops that it names: use FUSION_OUTPUTS_BY_CONTENT for those."
    else:
        others = [kernel.op for kernel in kernels if not kernel.contents]
        hint = "XLA left the ops that it names unfused: use UNFUSED_OP_OUTPUTS for those."
    hints = [hint] if any(rule.selector.matches(*op.identity) for op in others) else []
    return NoMatchError("\n".join([first, *hints, *rest]))
