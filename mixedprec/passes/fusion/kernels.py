"""A fused module read as kernels: fusions, and the ops that stayed outside them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mixedprec.config.hlo_pb2 import Computation, Instruction, Module, Shape
from mixedprec.ir.program import Site
from mixedprec.passes.fusion.origins import ENTERED, MOVES_DATA, OURS, Origins, last_name
from mixedprec.passes.fusion.shapes import Path, float_arrays
from mixedprec.passes.selection import Candidate

# These only name memory that another instruction wrote.
_STORES_NOTHING = frozenset(
    """tuple get-tuple-element bitcast opt-barrier add-dependency after-all domain send recv
    send-done outfeed async-done""".split()
)


class FusedOp(NamedTuple):
    """An instruction as rules see it, and the user's op that it came from."""

    identity: Candidate
    site: Site | None


class Kernel(NamedTuple):
    """An instruction that stores its result.

    Attributes:
        op: What `UNFUSED_OP_OUTPUTS` sees. A fusion that only wraps one op is that op.
        contents: The user's ops in a fusion. Empty for an unfused op.
        inputs: A fusion's floating-point operands, by position and place in a tuple.
        outputs: The floating-point results that something reads.
    """

    computation: Computation
    instruction: Instruction
    op: FusedOp
    contents: tuple[FusedOp, ...]
    inputs: tuple[tuple[Path, Shape], ...]
    outputs: tuple[tuple[Path, Shape], ...]


def read_kernels(module: Module, sites: Sequence[Site]) -> list[Kernel]:
    """The kernels in program order, those of loop bodies and branches too."""
    return list(_Reader(module, sites).kernels(module.entry_computation_id))


class _Reader:
    def __init__(self, module: Module, sites: Sequence[Site]) -> None:
        self.computations = {computation.id: computation for computation in module.computations}
        self.entry, self.sites = module.entry_computation_id, sites
        self.origins = Origins(self.computations, self.computations[self.entry], sites).numbers
        self.instructions = {i.id: i for c in module.computations for i in c.instructions}
        self.seen: set[int] = set()

    def kernels(self, computation_id: int) -> Iterator[Kernel]:
        if computation_id in self.seen:
            return
        self.seen.add(computation_id)
        computation = self.computations[computation_id]
        # The elements that are read of each value; None stands for the whole of it.
        read: dict[int, set[int | None]] = {computation.root_id: {None}}
        for user in computation.instructions:
            for operand in user.operand_ids:
                part = user.tuple_index if user.opcode == "get-tuple-element" else None
                read.setdefault(operand, set()).add(part)

        for instruction in computation.instructions:
            if instruction.opcode in ENTERED:
                for called in instruction.called_computation_ids:
                    yield from self.kernels(called)
            elif instruction.opcode != "parameter" or computation_id == self.entry:
                parts = read.get(instruction.id, set())
                outputs = tuple(
                    (path, shape)
                    for path, shape in float_arrays(instruction.shape)
                    if None in parts or (path and path[0] in parts)
                )
                if kernel := self.kernel(computation, instruction, outputs):
                    yield kernel

    def kernel(
        self,
        computation: Computation,
        instruction: Instruction,
        outputs: tuple[tuple[Path, Shape], ...],
    ) -> Kernel | None:
        alone = instruction
        if instruction.opcode == "fusion":
            everything = list(self.inside(instruction))
            theirs = [inner for inner in everything if self.origins.get(inner.id) != OURS]
            work = [inner for inner in theirs if not self.is_plumbing(inner)]
            if len(work) > 1:
                contents = tuple(map(self.op, theirs))
                name, _, backward = (last := self.op(work[-1])).identity
                op = last._replace(identity=Candidate(name, ("fusion",), backward))
                inputs = tuple(
                    array
                    for position, operand in enumerate(instruction.operand_ids)
                    for array in float_arrays(self.instructions[operand].shape, (position,))
                )
                return Kernel(computation, instruction, op, contents, inputs, outputs)
            if not work and (len(theirs) < len(everything) or not theirs):
                return None
            alone = (work or theirs)[-1]
        elif self.stores_nothing(instruction):
            return None
        return Kernel(computation, instruction, self.op(alone), (), (), outputs)

    def inside(self, fusion: Instruction) -> Iterator[Instruction]:
        for inner in self.computations[fusion.called_computation_ids[0]].instructions:
            if inner.opcode == "fusion":
                yield from self.inside(inner)
            elif inner.opcode not in ("parameter", "tuple", "get-tuple-element"):
                yield inner

    def stores_nothing(self, instruction: Instruction) -> bool:
        """Whether an unfused instruction makes no new value of the user's."""
        opcode = instruction.opcode
        if opcode == "copy":  # XLA's own, to keep buffers apart, unless it changes the layout.
            return bool(self.instructions[instruction.operand_ids[0]].shape == instruction.shape)
        ours = opcode != "parameter" and self.origins.get(instruction.id) == OURS
        return ours or opcode in _STORES_NOTHING or opcode.endswith(("-start", "-update"))

    def is_plumbing(self, inner: Instruction) -> bool:
        """Whether a fused instruction only feeds an op a constant, a view or a wider type."""
        if inner.opcode == "broadcast":
            return self.instructions[inner.operand_ids[0]].opcode == "constant"
        if inner.opcode == "convert":
            return last_name(inner) != "convert_element_type"
        return inner.opcode in ("constant", "bitcast")

    def op(self, instruction: Instruction) -> FusedOp:
        opcode = instruction.opcode.removesuffix("-done")
        number = self.origins.get(instruction.id)
        if opcode == "parameter" or number is None:
            return FusedOp(Candidate(opcode, (opcode,), False), None)
        site = self.sites[number]
        op = site.op
        # A loop's own slices and counters have no equation.
        primitive = (last_name(instruction) or opcode) if op.bodies else op.primitive
        opcodes: tuple[str, ...] = (opcode,)
        if opcode == "custom-call":  # A library call still is the dot that it stands for.
            opcodes = tuple(dict.fromkeys((*op.opcodes, opcode)))
        elif opcode in op.opcodes or opcode not in MOVES_DATA:
            opcodes = (opcode, primitive) if primitive not in op.opcodes[:-1] else opcodes
        return FusedOp(Candidate(op.scope.name(primitive), opcodes, op.scope.backward), site)
