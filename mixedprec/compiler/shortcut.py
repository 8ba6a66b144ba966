"""The shortcut: serves a new size with a larger one's executable, once that is proved right."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax

from mixedprec.compiler import buckets
from mixedprec.compiler.buckets import Axis
from mixedprec.compiler.cache import Lru
from mixedprec.compiler.executable import WrongSignatureError
from mixedprec.compiler.padded import PaddedExecutable, SizeRecord, Trace
from mixedprec.compiler.pipeline import Convention, Pipeline
from mixedprec.compiler.signature import Call, Kind, Shape, Signature, describe_padding
from mixedprec.compiler.store import Key, Store
from mixedprec.formats.eager import is_eager
from mixedprec.passes.padding import Plan, UnprovableError
from mixedprec.runtime.backend import device_for

Runner = Callable[[Call], Any]

RECORDS_PER_EXECUTABLE = 16
# A bucket may fail for its own size (a table of positions is too short), but seldom do three.
_BUCKETS_TRIED = 3


class Shortcut:
    """Decides, for each size that has no executable of its own, whether and how to pad it."""

    def __init__(self, pipeline: Pipeline, store: Store) -> None:
        self.pipeline, self.store = pipeline, store
        capacity = store.executables.capacity
        self.records: Lru[Signature, SizeRecord] = Lru(RECORDS_PER_EXECUTABLE * capacity)
        self.refusals: Lru[Key, str] = Lru(capacity)

    def find(self, call: Call) -> Runner | None:
        """How to run a size that has been proved, unless it has earned its own executable."""
        record = self.records.get(call.signature)
        if record is None or record.is_hot or not is_eager():
            return None
        executable = self.store.executables.get(record.key)
        if isinstance(executable, PaddedExecutable) and executable.token is record.token:
            return functools.partial(self.run, executable, record, True)
        return None

    def admit(self, call: Call, convention: Convention, traced: jax.stages.Traced) -> Runner | None:
        """How to run a new size, or None if it is to be compiled exactly."""
        record = self.records.get(call.signature)
        if record is not None and record.is_hot:
            return None
        family = call.signature.family
        try:
            with self.store.locks.holding(family), self.store.timing():
                known = self.store.executables.items()
                relatives = {key: entry for key, entry in known if key.signature.family == family}
                if not _varying_axes(call.signature, relatives):
                    return None
                return _Admission(self, call, convention, traced, relatives).serve()
        except UnprovableError as error:
            self.store.note_fallback(str(error))
            return None

    def run(self, executable: PaddedExecutable, record: SizeRecord, hit: bool, call: Call) -> Any:
        try:
            result = record.run(executable, call)
        except FloatingPointError:  # jax_debug_nans: only the real program can name the op.
            raise WrongSignatureError from None
        self.store.hits += hit
        self.store.padded_calls += 1
        return result


def _varying_axes(signature: Signature, relatives: Collection[Key]) -> frozenset[Axis]:
    """The axes that have had another length in a call that was otherwise the same."""
    axes = {axis for key in relatives for axis in key.padded_axes}
    for key in relatives:
        axes.update(_differing_axes(signature.shapes, key.signature.shapes))
    return frozenset(axes)


def _differing_axes(shapes: Sequence[Shape], others: Sequence[Shape]) -> list[Axis]:
    return [
        (leaf, axis)
        for leaf, (shape, other) in enumerate(zip(shapes, others, strict=True))
        if shape != other
        for axis in range(len(shape))
        if shape[axis] != other[axis]
    ]


def _is_committed(constant: Any) -> bool:
    return isinstance(constant, jax.Array) and constant.committed


class _Admission:
    """The search for a bucket that can serve one new size."""

    def __init__(
        self,
        shortcut: Shortcut,
        call: Call,
        convention: Convention,
        traced: jax.stages.Traced,
        relatives: dict[Key, Any],
    ) -> None:
        self.shortcut, self.call, self.convention = shortcut, call, convention
        self.shapes, self.relatives = call.signature.shapes, relatives
        self.axes = _varying_axes(call.signature, relatives)
        self.backend = shortcut.pipeline.settings.backend
        kinds = [Kind(*kind) for kind in call.signature.kinds]
        self.real = Trace(traced)
        shardings = [kind.sharding for kind in kinds if kind.role == "array" and kind.sharding]
        shardings += [x.sharding for x, _ in self.real.outline.values if _is_committed(x)]
        devices = {device for sharding in shardings for device in sharding.device_set}
        placed = [convention.options.get(n) for n in ("in_shardings", "out_shardings", "device")]
        if (
            len(devices) > 1
            or any(p is not None for p in placed)
            or not jax.sharding.get_abstract_mesh().empty
        ):
            raise UnprovableError("the call is sharded, and a bucket would be split differently")
        if any(kinds[leaf].role == "ref" for leaf, _ in self.axes):
            raise UnprovableError("a ref changed its size, and cannot be padded in place")
        if any(self.shapes[leaf][axis] == 0 for leaf, axis in self.axes):
            raise UnprovableError("an argument is empty")
        self.platform = (devices.pop() if devices else device_for(self.backend)).platform

    def serve(self) -> Runner:
        failures: list[UnprovableError] = []
        covering = [entry for key, entry in self.relatives.items() if self._is_covered_by(key)]
        for entry in sorted(covering, key=lambda entry: entry.padded.cost.work):
            if self._is_affordable(entry.padded):
                try:
                    entry.padded.require_twin(self.real)
                    return self._reuse(entry)
                except UnprovableError as error:
                    failures.append(error)
        key, padded = self._new_bucket(failures)
        try:
            plan = Plan(padded.outline, [self.real.outline, *self._witnesses(key, padded)], None)
            return self._compile(key, padded, plan)
        except UnprovableError as error:
            if min(self.shapes[leaf][axis] for leaf, axis in self.axes) > 1:  # 1 is a case apart.
                self.shortcut.refusals.put(key, str(error))
            raise

    def _is_covered_by(self, key: Key) -> bool:
        return bool(key.padded_axes) and all(
            (leaf, axis) in key.padded_axes
            and self.shapes[leaf][axis] < key.signature.shapes[leaf][axis]
            for leaf, axis in _differing_axes(self.shapes, key.signature.shapes)
        )

    def _is_affordable(self, padded: Trace) -> bool:
        if len(padded.outputs) != len(self.real.outputs):
            return True  # And the proof will say what is wrong.
        return buckets.is_affordable(self.real.cost, padded.cost_for(self.real), self.platform)

    def _new_bucket(self, failures: list[UnprovableError]) -> tuple[Key, Trace]:
        for shapes in buckets.candidates(self.shapes, self.axes):
            key = Key(self.call.signature._replace(shapes=shapes), self.axes)
            if (reason := self.shortcut.refusals.get(key)) is not None:
                raise UnprovableError(reason)
            if failures and (shapes == self.shapes or len(failures) >= _BUCKETS_TRIED):
                break
            if key in self.relatives:  # Tried already.
                continue
            try:
                padded = self._trace(shapes)
                if self._is_affordable(padded):
                    padded.require_twin(self.real)
                    return key, padded
            except UnprovableError as error:
                failures.append(error)
        raise failures[0] if failures else UnprovableError("padding would cost too much")

    def _trace(self, shapes: Sequence[Shape]) -> Trace:
        leaves = list(self.call.leaves)
        for leaf in {leaf for leaf, _ in self.axes}:
            aval = self.real.inputs[leaf]
            leaves[leaf] = jax.ShapeDtypeStruct(shapes[leaf], aval.dtype, weak_type=aval.weak_type)
        executable = self.shortcut.pipeline.executable(self.convention)
        try:
            return Trace(executable.trace(*self.call.with_leaves(leaves)))
        except Exception as error:  # The user's function may refuse any size but the real one.
            summary = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            raise UnprovableError(f"tracing at a padded size raised {summary}") from None

    def _witnesses(self, key: Key, padded: Trace) -> list[Any]:
        """Another size in the bucket, if this one hides what varies.

        It does when an axis fills the bucket, or when two axes have one length by coincidence.
        """
        others = [relative.signature.shapes for relative in self.relatives]
        history = {
            (leaf, axis): tuple(shapes[leaf][axis] for shapes in (self.shapes, *others))
            for leaf, axis in self.axes
        }
        groups = sorted(set(history.values()))
        shapes = [list(shape) for shape in key.signature.shapes]
        is_full = any(shapes[leaf][axis] == seen[0] for (leaf, axis), seen in history.items())
        if not is_full and len({seen[0] for seen in groups}) == len(groups):
            return []
        for (leaf, axis), seen in history.items():
            shapes[leaf][axis] = max(2, shapes[leaf][axis] - 1 - groups.index(seen))
        try:
            witness = self._trace([tuple(shape) for shape in shapes])
            padded.require_twin(witness)
        except UnprovableError:
            return []
        return [witness.outline]

    def _reuse(self, executable: PaddedExecutable) -> Runner:
        binding = executable.plan.bind(self.real.outline)
        if binding is None:  # This size varies something that the earlier ones did not.
            plan = Plan(executable.padded.outline, [self.real.outline], executable.plan)
            return self._compile(executable.key, executable.padded, plan)
        self.shortcut.store.executables.get(executable.key)
        record = SizeRecord(executable, self.real, binding, self.platform)
        return self._runner(executable, record, hit=True)

    def _compile(self, key: Key, padded: Trace, plan: Plan) -> Runner:
        store, fun = self.shortcut.store, self.shortcut.pipeline.fun
        binding = plan.bind(self.real.outline)
        assert binding is not None, "a plan has a slot for all that differs in its witnesses"
        options = self.convention.options
        executable = PaddedExecutable(key, store.name, padded, plan, options, self.backend)
        record = SizeRecord(executable, self.real, binding, self.platform)
        traced = executable.trace(record.arguments(self.call), {})
        store.note_miss(
            lambda: describe_padding(fun, self.call.signature, key.signature, key.padded_axes)
        )
        executable.compile(traced)
        store.add(key, executable)
        return self._runner(executable, record, hit=False)

    def _runner(self, executable: PaddedExecutable, record: SizeRecord, hit: bool) -> Runner:
        self.shortcut.records.put(self.call.signature, record)
        return functools.partial(self.shortcut.run, executable, record, hit)
