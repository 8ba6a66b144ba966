"""Finds the user's op that each HLO instruction came from."""

from collections.abc import Mapping, Sequence

from mixedprec.config.hlo_pb2 import Computation, Instruction
from mixedprec.ir.opcodes import PRIMITIVE_OPCODES
from mixedprec.ir.program import Site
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

    XLA drops the tag of some instructions that it rewrites. Such a one is given the op of its
    opcode that is missing from the module and stood between its operands and its readers, or
    else the op of its first reader.
    """

    def __init__(
        self, computations: Mapping[int, Computation], entry: Computation, sites: Sequence[Site]
    ) -> None:
        self._computations, self._sites = computations, sites
        self.numbers: dict[int, int] = {}
        for computation in computations.values():
            for instruction in computation.instructions:
                op_name = instruction.metadata.op_name
                if ROUNDING_TAG in op_name:
                    self.numbers[instruction.id] = OURS
                elif tags := [n for n in map(int, OP_TAG.findall(op_name)) if n < len(sites)]:
                    # Inlining puts the caller's tag first. A caller's number is the lower.
                    self.numbers[instruction.id] = max(tags)
        self._tagged = dict(self.numbers)
        self._missing: dict[str, list[int]] = {}
        for number in sorted({*range(len(sites))} - {*self.numbers.values()}):
            for opcode in sites[number].op.opcodes:
                self._missing.setdefault(opcode, []).append(number)
        if sites:
            self._fill(entry, (), len(sites) - 1)

    def _fill(self, computation: Computation, arguments: Sequence[int], last: int) -> None:
        instructions = list(computation.instructions)
        earliest: dict[int, int] = {}
        for instruction in instructions:
            inherited = [earliest[operand] for operand in instruction.operand_ids]
            if instruction.opcode == "parameter" and arguments:
                inherited = [arguments[instruction.parameter_number]]
            earliest[instruction.id] = max([self._tagged.get(instruction.id, 0), *inherited])

        readers: dict[int, int] = {}
        read_by_ours: set[int] = set()
        for instruction in reversed(instructions):
            key, opcode = instruction.id, instruction.opcode
            latest = readers.get(key, last)
            if key in read_by_ours and key not in readers and opcode in MOVES_DATA:
                if key not in self._tagged or opcode == "constant":
                    self.numbers[key] = OURS
            elif key not in self._tagged or opcode == "constant":
                self.numbers[key] = self._guess(instruction, earliest[key], latest)
            number = self.numbers[key]
            if opcode == "fusion" or opcode in ENTERED:
                bounds = [earliest[operand] for operand in instruction.operand_ids]
                for called in instruction.called_computation_ids:
                    inner = self._computations[called]
                    fused = bounds if opcode == "fusion" else ()
                    self._fill(inner, fused, latest if number == OURS else number)
                    if opcode == "fusion" and key not in self._tagged:
                        number = self.numbers[key] = self.numbers[inner.root_id]
            for operand in instruction.operand_ids:
                if number == OURS:
                    read_by_ours.add(operand)
                if number != OURS or key in readers or opcode == "fusion":
                    bound = latest if number == OURS else number
                    readers[operand] = min(readers.get(operand, bound), bound)

    def _guess(self, instruction: Instruction, earliest: int, latest: int) -> int:
        if instruction.opcode in MOVES_DATA:
            return latest
        opcodes = (instruction.opcode, *PRIMITIVE_OPCODES.get(last_name(instruction), ()))
        missing = (number for opcode in opcodes for number in self._missing.get(opcode, ()))
        return max((number for number in missing if earliest <= number <= latest), default=latest)
