"""Where in a module a chosen rounding is cheapest to run. Every place gives the same values.

A kernel of its own costs a compile and a trip through memory, so a rounding goes inside the fusion
that writes the value, or inside all that read it, where it can.
"""

from collections.abc import Sequence
from typing import NamedTuple

from mixedprec.config.hlo_pb2 import Computation, Instruction, Module
from mixedprec.passes.fusion.kernels import Kernel
from mixedprec.passes.fusion.shapes import F32, F64, Path

# Fusions with these work in place, or have an emitter of their own that expects them as they are.
_KEPT_AS_IS = frozenset({"dynamic-update-slice", "scatter", "dot", "convolution", "sort", "fusion"})


class Place(NamedTuple):
    """Some arrays in an instruction's result or, with `before`, among its operands."""

    computation: Computation
    instruction_id: int
    paths: Sequence[Path] = ((),)
    before: bool = False


class Placer:
    def __init__(self, module: Module) -> None:
        self._computations = {computation.id: computation for computation in module.computations}
        self._readers: dict[int, dict[int, list[tuple[Instruction, int]]]] = {}
        self._parameters: dict[int, dict[int, int]] = {}

    def find(self, kernel: Kernel, on_inputs: bool) -> list[Place]:
        computation, instruction = kernel.computation, kernel.instruction
        arrays = kernel.inputs if on_inputs else kernel.outputs
        paths = [path for path, _ in arrays]
        own_kernel = [Place(computation, instruction.id, paths, on_inputs)]
        # Within one kernel, a conversion to a narrow type and back may be dropped.
        if any(len(path) > on_inputs or a.element_type not in (F32, F64) for path, a in arrays):
            return own_kernel
        if not self._open_parameters(instruction):
            return (not on_inputs and self._in_readers(computation, instruction.id)) or own_kernel
        if on_inputs:
            return [self._parameter(instruction, path[0]) for path in paths]
        return [Place(self._fused(instruction), self._fused(instruction).root_id)]

    def _in_readers(self, computation: Computation, key: int) -> list[Place]:
        """A place in each reader of a value, or none if some reader has no room for it."""
        if key == computation.root_id:
            return []
        if computation.id not in self._readers:
            readers = self._readers[computation.id] = {}
            for reader in computation.instructions:
                for position, operand in enumerate(reader.operand_ids):
                    readers.setdefault(operand, []).append((reader, position))
        places = []
        for reader, position in self._readers[computation.id].get(key, ()):
            if self._open_parameters(reader):
                places.append(self._parameter(reader, position))
            elif reader.opcode == "bitcast" and reader.shape.element_type in (F32, F64):
                further = self._in_readers(computation, reader.id)
                if not further:
                    return []
                places += further
            else:
                return []
        return places

    def _fused(self, fusion: Instruction) -> Computation:
        return self._computations[fusion.called_computation_ids[0]]

    def _parameter(self, fusion: Instruction, position: int) -> Place:
        return Place(self._fused(fusion), self._open_parameters(fusion)[position])

    def _open_parameters(self, fusion: Instruction) -> dict[int, int]:
        """The parameters' ids by position, if this is a fusion that may take more ops."""
        if fusion.id not in self._parameters:
            inside = self._fused(fusion).instructions if fusion.fusion_kind == "kLoop" else ()
            is_open = _KEPT_AS_IS.isdisjoint(inner.opcode for inner in inside)
            self._parameters[fusion.id] = {
                i.parameter_number: i.id for i in inside if is_open and i.opcode == "parameter"
            }
        return self._parameters[fusion.id]
