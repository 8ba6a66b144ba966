"""Finds or compiles the executable for a call."""

import contextlib
import functools
from typing import Any

import jax

from mixedprec.compiler.executable import Executable, WrongSignatureError
from mixedprec.compiler.guesses import Guesses
from mixedprec.compiler.library_traces import count_trace
from mixedprec.compiler.pipeline import Convention, Pipeline
from mixedprec.compiler.shortcut import Runner, Shortcut
from mixedprec.compiler.signature import (
    Call,
    Context,
    current_context,
    describe_change,
    read_call,
    thaw,
)
from mixedprec.compiler.store import Key, Store
from mixedprec.formats.eager import is_eager
from mixedprec.ir.models import state


class Dispatcher:
    """The cache of one `mixedprec.jit` function."""

    def __init__(self, pipeline: Pipeline, name: str, capacity: int, use_shortcut: bool) -> None:
        self.pipeline = pipeline
        self.store = Store(name, capacity)
        self.shortcut = Shortcut(pipeline, self.store) if use_shortcut else None
        self._context: Context | None = None

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        convention = self.pipeline.convention(args, kwargs)
        # The last context seen is a safe guess, as an executable refuses any but its own.
        call = read_call(args, kwargs, convention.static, self._context)
        result = self._run(call, convention)
        return state.write_back(call.stateful, result) if call.stateful else result

    def _run(self, call: Call, convention: Convention) -> Any:
        try:
            runner = self._find(call)
        except TypeError as error:
            for place, value in call.static.items():
                if isinstance(value, jax.core.Tracer):
                    raise TypeError(
                        f"Argument {place!r} of {self.store.name} is static, but an outer "
                        "transform traces it. Make it static there too."
                    ) from error
            raise ValueError(  # As from jax.jit.
                f"An argument of {self.store.name} is static or is no array, so it must be "
                f"hashable: {error}. Pass a tuple for a list, or a frozen dataclass."
            ) from error
        if runner is not None:
            try:
                return runner(call)
            except WrongSignatureError:
                pass

        context = self._context = current_context()
        refused = runner is not None and context is call.signature.context
        call = call._replace(signature=call.signature._replace(context=context))
        if not refused:
            with self.store.locks.holding(call.signature):
                runner = self._find(call)
                if runner is None:
                    return self._compile_and_run(call, convention, pad=True)
            with contextlib.suppress(WrongSignatureError):
                return runner(call)
        return self._compile_and_run(call, convention, pad=False)

    def _find(self, call: Call) -> Runner | None:
        # Taken before the lookup, so that what is evicted meanwhile goes into a stale table.
        guesses = self.store.guesses
        executable = self.store.executables.get(Key(call.signature))
        if executable is not None:
            return functools.partial(self._hit, executable, guesses)
        guesses.break_streak()
        return self.shortcut.find(call) if self.shortcut else None

    def _hit(self, executable: Executable, guesses: Guesses, call: Call) -> Any:
        result = executable.call(*call.args, **call.kwargs)
        self.store.hits += 1
        if call.is_changed or not is_eager():
            guesses.break_streak()
        else:
            guesses.learn(call.args, executable, self.store.executables, Key(call.signature))
        return result

    def _compile_and_run(self, call: Call, convention: Convention, pad: bool) -> Any:
        store = self.store
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return thaw(self.pipeline.function(convention)(*call.args, **call.kwargs))
        runs_now = is_eager()
        executable = self.pipeline.executable(convention)
        with store.timing():
            count_trace()
            traced = executable.trace(call.args, call.kwargs)
        if self.shortcut and pad and runs_now:
            runner = self.shortcut.admit(call, convention, traced)
            if runner is not None:
                with contextlib.suppress(WrongSignatureError):
                    return runner(call)

        known = [key.signature for key, _ in store.executables.items() if not key.padded_axes]
        store.note_miss(lambda: describe_change(self.pipeline.fun, call.signature, known))
        if runs_now:
            with store.timing():
                executable.compile(traced)
        try:
            return executable.call(*call.args, **call.kwargs)
        finally:
            store.add(Key(call.signature), executable, runs_now and not call.is_changed)
