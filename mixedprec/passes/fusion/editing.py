"""Writes `reduce-precision` ops into a fused module.

XLA runs no pass after this one, and has already decided which values share a buffer. So what is
added must be ready to emit, and must not write before the kernel that it serves could have.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from mixedprec.config import Rule
from mixedprec.config.hlo_pb2 import Computation, Instruction, Module, Shape
from mixedprec.passes.fusion.placing import Placer
from mixedprec.passes.fusion.selection import Choice
from mixedprec.passes.fusion.shapes import (
    F16,
    F32,
    F64,
    PART_TYPES,
    PRED,
    TUPLE,
    Path,
    flattened,
    retyped,
)

Bits = tuple[int, int]


@dataclasses.dataclass
class _Roundings:
    """The arrays to round in some value, and the roundings that each gets in turn."""

    paths: Sequence[Path]
    bits: list[Bits] = dataclasses.field(default_factory=list)


def insert_roundings(module: Module, rules: Sequence[Rule], choices: Sequence[Choice]) -> None:
    """Change `module` so that it rounds what was chosen."""
    old_ids = {computation.id for computation in module.computations}
    fresh_ids = itertools.count(max(old_ids) + 1)
    placer = Placer(module)
    editors: dict[int, _Editor] = {}
    for index, kernel, _, on_inputs in choices:
        bits = rules[index].rounder.xla_bits
        assert bits is not None
        for computation, key, paths, before in placer.find(kernel, on_inputs):
            if computation.id not in editors:
                editors[computation.id] = _Editor(module, computation, fresh_ids)
            table = editors[computation.id].before if before else editors[computation.id].after
            table.setdefault(key, _Roundings(paths)).bits.append(bits)
    for editor in editors.values():
        editor.apply()
    # The new fusions call nothing, so they may all stand first.
    module.computations.sort(key=lambda computation: computation.id in old_ids)


def _needs_no_rounding(value: Instruction) -> bool:
    """Whether a value is empty, which XLA cannot loop over, or a reduction's 0 or infinity."""
    if value.opcode == "constant" and value.shape.element_type == F32:
        numbers = value.literal.f32s
        if len(numbers) == 1 and abs(numbers[0]) in (0, math.inf):
            return True
    return 0 in value.shape.dimensions


class _Editor:
    """Adds instructions to one computation.

    Attributes:
        before: By instruction, the roundings of its operands. A path starts with the position.
        after: By instruction, the roundings of its result.
    """

    def __init__(self, module: Module, computation: Computation, fresh_ids: Iterator[int]) -> None:
        self.module, self.computation, self.fresh_ids = module, computation, fresh_ids
        self.before: dict[int, _Roundings] = {}
        self.after: dict[int, _Roundings] = {}
        self.by_id = {instruction.id: instruction for instruction in computation.instructions}
        # An id holds its computation's in the upper half.
        self.ids = itertools.count(max(self.by_id, default=computation.id << 32) + 1)
        self.order: list[int] = []

    def apply(self) -> None:
        rounded: dict[int, int] = {}
        for key, instruction in list(self.by_id.items()):
            instruction.operand_ids[:] = [rounded.get(i, i) for i in instruction.operand_ids]
            if key in self.before:
                self.round_operands(instruction, self.before[key])
            self.order.append(key)
            if after := self.after.get(key):
                rounded[key] = self.round(instruction, after.paths, after.bits, ()).id
        computation = self.computation
        computation.root_id = rounded.get(computation.root_id, computation.root_id)
        places = {key: place for place, key in enumerate(self.order)}
        computation.instructions.sort(key=lambda instruction: places[instruction.id])

    def round_operands(self, fusion: Instruction, roundings: _Roundings) -> None:
        # A fusion that works in place now has the rounding write its buffer, so that must wait
        # for all that the fusion waited for.
        operands = list(fusion.operand_ids)
        waits = dict.fromkeys((*operands, *fusion.control_predecessor_ids))
        rounded: dict[int, int] = {}
        for position, operand in enumerate(operands):
            paths = [path[1:] for path in roundings.paths if path[0] == position]
            if paths and operand not in rounded:
                others = [key for key in waits if key != operand]
                rounded[operand] = self.round(self.by_id[operand], paths, roundings.bits, others).id
        fusion.operand_ids[:] = [rounded.get(operand, operand) for operand in operands]

    def add(self, opcode: str, shape: Shape, *operands: Instruction, **fields: Any) -> Instruction:
        key = next(self.ids)
        self.by_id[key] = self.computation.instructions.add(
            name=f"rounding_{opcode}.{self.computation.id}.{len(self.by_id)}",
            opcode=opcode,
            shape=shape,
            id=key,
            operand_ids=[operand.id for operand in operands],
            **fields,
        )
        self.order.append(key)
        return self.by_id[key]

    def round(
        self, value: Instruction, paths: Sequence[Path], bits: Sequence[Bits], waits: Sequence[int]
    ) -> Instruction:
        if not paths or _needs_no_rounding(value):
            return value
        if value.shape.element_type == TUPLE:
            elements = []
            for index, shape in enumerate(value.shape.tuple_shapes):
                element = self.add("get-tuple-element", shape, value, tuple_index=index)
                inner = [path[1:] for path in paths if path[0] == index]
                elements.append(self.round(element, inner, bits, waits))
            return self.add("tuple", value.shape, *elements)
        if self.computation.is_fusion_computation:
            for each in bits:
                value = self.round_array(value, each)
            return value
        # XLA compiles like kernels once, and as vectors more of them are alike.
        if flat := flattened(value.shape):
            vector = self.add_kernel(self.add("bitcast", flat, value), bits, waits)
            return self.add("bitcast", value.shape, vector)
        return self.add_kernel(value, bits, waits)

    def add_kernel(
        self, value: Instruction, bits: Sequence[Bits], waits: Sequence[int]
    ) -> Instruction:
        key = next(self.fresh_ids)
        fused = self.module.computations.add(
            name=f"rounding_computation.{key}",
            id=key,
            is_fusion_computation=True,
            execution_thread=self.computation.execution_thread,
        )
        inner = _Editor(self.module, fused, self.fresh_ids)
        fused.root_id = inner.round(inner.add("parameter", value.shape), [()], bits, ()).id
        return self.add(
            "fusion",
            value.shape,
            value,
            fusion_kind="kLoop",
            called_computation_ids=[key],
            control_predecessor_ids=waits,
        )

    def round_array(self, value: Instruction, bits: Bits) -> Instruction:
        shape = value.shape
        if shape.element_type in PART_TYPES:
            part_shape = retyped(shape, PART_TYPES[shape.element_type])
            parts = [self.add(opcode, part_shape, value) for opcode in ("real", "imag")]
            return self.add("complex", shape, *(self.round_array(part, bits) for part in parts))
        if shape.element_type not in (F16, F32, F64):
            wide = self.add("convert", retyped(shape, F32), value)
            return self.add("convert", shape, self.round_array(wide, bits))
        exponent, mantissa = bits
        result = self.add(
            "reduce-precision", shape, value, exponent_bits=exponent, mantissa_bits=mantissa
        )
        if mantissa == 0:  # XLA would turn NaN into inf.
            flags = retyped(shape, PRED)
            is_nan = self.add("compare", flags, value, value, comparison_direction="NE")
            result = self.add("select", shape, is_nan, value, result)
        return result
