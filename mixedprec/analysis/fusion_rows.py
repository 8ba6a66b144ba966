"""What `explain` shows of post-fusion rules: XLA's fusions, and the roundings around them."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from mixedprec.analysis.report import Table
from mixedprec.compiler.post_fusion import PostFusionPipeline
from mixedprec.compiler.signature import read_call
from mixedprec.passes.fusion.kernels import Kernel, read_kernels
from mixedprec.passes.fusion.selection import Choice


@dataclasses.dataclass(frozen=True)
class FusionRow:
    """One fusion of several ops.

    Attributes:
        fusion: XLA's name for it.
        name: The name of its last op, by which `UNFUSED_OP_OUTPUTS` selects it.
        contents: The name and the HLO opcode of each op in it.
        input_rules: The positions of the rules that round its inputs, in the order applied.
        output_rules: The same for its outputs.
    """

    fusion: str
    name: str
    contents: tuple[tuple[str, str], ...]
    input_rules: tuple[int, ...]
    output_rules: tuple[int, ...]


def fused_kernels(
    pipeline: PostFusionPipeline, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> list[Kernel]:
    """The kernels that XLA makes of a call. It is compiled only as far as fusion."""
    convention = pipeline.convention(args, dict(kwargs))
    call = read_call(args, dict(kwargs), convention.static, None)
    executable = pipeline.executable(convention, capture=True)
    plan = executable.plan
    try:
        with jax.disable_jit(False):
            executable.compile(executable.trace(call.args, call.kwargs))
    except jax.errors.JaxRuntimeError:
        if plan.captured is None:
            raise
    assert plan.captured is not None and plan.labels is not None
    return read_kernels(plan.captured, plan.labels.sites)


def fusion_rows(kernels: Sequence[Kernel], choices: Sequence[Choice]) -> Iterator[FusionRow]:
    rules = collections.defaultdict(list)
    for choice in choices:
        rules[choice.kernel.instruction.id, choice.on_inputs].append(choice.rule)
    for kernel in kernels:
        if kernel.contents:
            key, name = kernel.instruction.id, kernel.op.identity.name
            contents = tuple((op.identity.name, op.identity.opcodes[0]) for op in kernel.contents)
            inputs, outputs = tuple(rules[key, True]), tuple(rules[key, False])
            yield FusionRow(kernel.instruction.name, name, contents, inputs, outputs)


def fusion_table(rows: Sequence[FusionRow]) -> Table:
    def numbers(rules: Sequence[int]) -> str:
        return ", ".join(f"rule {rule + 1}" for rule in rules)

    def opcodes(row: FusionRow) -> str:
        return " ".join(dict.fromkeys(opcode for _, opcode in row.contents))

    cells = [
        (row.fusion, row.name, opcodes(row), numbers(row.input_rules), numbers(row.output_rules))
        for row in rows
    ]
    return Table(f"Fusions: {len(rows):,}", ("fusion", "op", "holds", "inputs", "outputs"), cells)
