"""Finds the user's op that each HLO instruction came from."""

from collections.abc import Mapping, Sequence

from mixedprec.config.hlo_pb2 import Computation, Instruction
from mixedprec.ir.opcodes import PRIMITIVE_OPCODES
from mixedprec.ir.program import Op, Site
from mixedprec.passes.fusion.labels import OP_TAG, ROUNDING_TAG

ENTERED = frozenset({"while", "conditional", "call", "async-start"})
MOVES_DATA = frozenset(
    """parameter constant broadcast bitcast reshape transpose copy convert tuple
    get-tuple-element""".split()
)

OURS = -1


def last_name(instruction: Instruction) -> str:
    """The primitive that JAX was lowering when it made an instruction, or ""."""
    return instruction.metadata.op_name.rpartition("/")[2]


class Origins:
    """For each instruction, the number of its op, or `OURS` if it is part of a rounding.

    XLA drops the tag of some instructions that it rewrites, and gives a dot that of a transpose
    folded into it. Such an instruction is given the op of its opcode that is missing from the
    module and stood between its operands and its readers, or else the op of its first reader.
    """

    def __init__(
        self, computations: Mapping[int, Computation], entry: Computation, sites: Sequence[Site]
    ) -> None:
        self._computations, self._sites = computations, sites
        self.numbers: dict[int, int] = {}
        self._trusted: dict[int, int] = {}
        present = set()
        for computation in computations.values():
            for instruction in computation.instructions:
                number = self._read_tag(instruction)
                if number is None:
                    continue
                self.numbers[instruction.id] = number
                if instruction.opcode not in MOVES_DATA:
                    present.add(number)
                if number == OURS or self._fits(instruction, sites[number].op):
                    self._trusted[instruction.id] = number
        self._missing: dict[str, list[int]] = {}
        for number in sorted({*range(len(sites))} - present):
            for opcode in sites[number].op.opcodes:
                self._missing.setdefault(opcode, []).append(number)
        if sites:
            self._fill(entry, (), len(sites) - 1)

    def _read_tag(self, instruction: Instruction) -> int | None:
        op_name = instruction.metadata.op_name
        if instruction.opcode == "constant":  # Shared between ops: it takes its reader's name.
            return None
        if ROUNDING_TAG in op_name:
            return OURS
        # Inlining adds the callers' tags, and a caller's number is the lower.
        return max(map(int, OP_TAG.findall(op_name)), default=None) if op_name else None

    @staticmethod
    def _fits(instruction: Instruction, op: Op) -> bool:
        if instruction.opcode == "broadcast":
            return False
        return instruction.opcode in MOVES_DATA or MOVES_DATA.isdisjoint(op.opcodes)

    def _fill(self, computation: Computation, arguments: Sequence[int], last: int) -> None:
        instructions = list(computation.instructions)
        earliest: dict[int, int] = {}
        for instruction in instructions:
            inherited = [earliest[operand] for operand in instruction.operand_ids]
            if instruction.opcode == "parameter" and arguments:
                inherited = [arguments[instruction.parameter_number]]
            earliest[instruction.id] = max([0, self._trusted.get(instruction.id, 0), *inherited])

        # For each value: the first of the user's ops after it, and whether any of them reads it.
        latest: dict[int, int] = {}
        is_theirs = {computation.root_id}
        for instruction in reversed(instructions):
            key, opcode, operands = instruction.id, instruction.opcode, instruction.operand_ids
            bound = latest.get(key, last)
            if key not in self._trusted:
                if opcode in MOVES_DATA and key not in is_theirs:
                    self.numbers.setdefault(key, OURS)
                elif opcode != "fusion":
                    self.numbers[key] = self._guess(instruction, earliest[key], bound)
            number = self.numbers.get(key, OURS)
            bounds = [bound if number == OURS else number] * len(operands)
            if opcode in ENTERED:
                for called in instruction.called_computation_ids:
                    self._fill(self._computations[called], (), bound)
            elif opcode == "fusion":
                fused = self._computations[instruction.called_computation_ids[0]]
                self._fill(fused, [earliest[operand] for operand in operands], bound)
                self.numbers[key] = self.numbers[fused.root_id]
                for inner in fused.instructions:
                    if inner.opcode == "parameter" and self.numbers[inner.id] != OURS:
                        bounds[inner.parameter_number] = self.numbers[inner.id]
                        is_theirs.add(operands[inner.parameter_number])
            if opcode != "fusion" and number != OURS:
                is_theirs.update(operands)
            for operand, each in zip(operands, bounds, strict=True):
                latest[operand] = min(latest.get(operand, each), each)

    def _guess(self, instruction: Instruction, earliest: int, latest: int) -> int:
        latest = self.numbers.get(instruction.id, latest)
        # XLA starts a large reduction with strided windows, which belong to what reads them.
        strided = any(dimension.stride > 1 for dimension in instruction.window.dimensions)
        if instruction.opcode in MOVES_DATA or (strided and instruction.opcode == "reduce-window"):
            return latest
        opcodes = (instruction.opcode, *PRIMITIVE_OPCODES.get(last_name(instruction), ()))
        missing = (n for o in opcodes if o not in MOVES_DATA for n in self._missing.get(o, ()))
        return max((number for number in missing if earliest <= number <= latest), default=latest)
