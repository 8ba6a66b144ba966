"""`explain`: what a config would do to a function, without running it."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax

from mixedprec.analysis.autocast_rows import AutocastRow, autocast_rows, autocast_tables
from mixedprec.analysis.fusion_rows import FusionRow, fused_kernels, fusion_rows, fusion_table
from mixedprec.analysis.report import Report, Table, definition_of, short_source
from mixedprec.analysis.subject import subject_statics
from mixedprec.compiler.pipeline import checked_convention
from mixedprec.compiler.post_fusion import post_fusion_pipeline
from mixedprec.config import Config, ConfigSource, Rule, Selector, load_config, parse_rules
from mixedprec.ir.models.layers import split_model
from mixedprec.ir.program import Body, Site, walk
from mixedprec.ir.tracing import TracedCall, trace_call
from mixedprec.passes.autocast import Mode, Request
from mixedprec.passes.fusion.selection import Choice, choose
from mixedprec.passes.fusion.shapes import FLOAT_NAMES
from mixedprec.passes.reduce_precision import is_post_fusion, is_stochastic
from mixedprec.passes.selection import Placement, Selection
from mixedprec.passes.wrapping import ROUNDING_KEY, rewritten
from mixedprec.runtime import ComputePrecision, Policy, Settings, TypeLike, configuration


@dataclasses.dataclass(frozen=True)
class RoundingRow:
    """One rounding.

    Attributes:
        rule: The position of its rule in the config, from 0.
        name: The op's name.
        opcode: The op's HLO opcode, or "parameter" or "constant".
        value: Which value: "input 0", "output 0", or an argument such as "params['w']".
        shape: The value's shape.
        dtype: The value's type.
        format: How it is rounded.
        phase: "forward" or "backward".
        source: The user's `file:line`.
    """

    rule: int
    name: str
    opcode: str
    value: str
    shape: tuple[int, ...]
    dtype: str
    format: str
    phase: str
    source: str


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Report):
    """What `explain` returns: autocast's `rows`, then those of the `rules`, in program order.

    Post-fusion roundings come last, and with them `fusions` lists the fusions that XLA made.
    """

    rules: tuple[Rule, ...]
    rows: tuple[AutocastRow | RoundingRow, ...]
    fusions: tuple[FusionRow, ...] = ()

    def tables(self) -> list[Table]:
        cast = [row for row in self.rows if isinstance(row, AutocastRow)]
        tables = autocast_tables(cast) if cast or not self.rules else []
        for index, rule in enumerate(self.rules):
            cells = [
                (r.name, r.opcode, r.value, _type(r), r.phase, short_source(r.source))
                for r in self.rows
                if isinstance(r, RoundingRow) and r.rule == index
            ]
            title = f"Rule {index + 1}, {rule}: {len(cells):,} rounded"
            tables.append(Table(title, ("op", "opcode", "value", "type", "phase", "source"), cells))
        return [*tables, fusion_table(self.fusions)] if self.fusions else tables


def _type(row: RoundingRow) -> str:
    return f"{row.dtype}[{','.join(map(str, row.shape))}]"


def explain(
    fun: Callable[..., Any],
    args: tuple[Any, ...],
    config: ConfigSource | None = None,
    *,
    policy: Policy | ComputePrecision | str | None = None,
    dtype: TypeLike | None = None,
    mode: Mode | None = None,
    keep: str | Iterable[str] | Selector = (),
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Explanation:
    """Lists what each rule rounds, and the type of each op under a policy.

    The function is never run: it is traced and, for post-fusion rules, compiled as far as fusion.
    Autocast is shown if a keyword, the config or `mixedprec.configuration` asks for it, or if
    there is no rule.

    Args:
        fun: The function, as it would be given to `reduce_precision` or `jit`.
        args: Its arguments, as a tuple. A `jax.ShapeDtypeStruct` can stand for an array.
        config: Anything that `load_config` takes.
        policy: As for `autocast`.
        dtype: As for `autocast`.
        mode: As for `autocast`. By default as in `jit`: training if `fun` holds a backward pass.
        keep: As for `autocast`.
        kwargs: Its keyword arguments.
        static_argnums: Positions of arguments that are neither traced nor rounded.
        static_argnames: The same, by name.

    Returns:
        A report with one of its `rows` for each op under autocast, and for each rounding.

    Raises:
        NoMatchError: If a rule rounds nothing, or a name in `keep` matches nothing.

    Example:
        >>> report = explain(lambda x: x * x + 1, (1.5,), "OP_OUTPUTS=5,10:multiply")
        >>> [(row.name, row.value) for row in report.rows]
        [('mul', 'output 0')]
    """
    loaded, kwargs = Config() if config is None else load_config(config), kwargs or {}
    rules = parse_rules(loaded)
    static = subject_statics(fun, args, kwargs, static_argnums, static_argnames)
    if bound := split_model(fun):  # As in `jit`, a model is an argument of what is compiled.
        fun, args, static = bound[0], (bound[1], *args), static.after_self()
    call = trace_call(fun, args, kwargs, static)
    request = Request.of(policy, dtype, mode, keep)
    request = dataclasses.replace(
        request, settings=request.settings.over(Settings.from_config(loaded))
    )
    cast: tuple[AutocastRow, ...] = ()
    subject = fun
    asked = request.settings.over(configuration.settings).requests_autocast
    if asked or mode or request.keep or not rules:
        cast = tuple(autocast_rows(request.flow(call.body), call.body))
        if rules:  # They apply to what autocast makes of the function.
            subject = rewritten(fun, request, static)
            call = trace_call(subject, args, kwargs, static)
    selection = Selection(rules)
    selection.check(call.body)
    rows: tuple[AutocastRow | RoundingRow, ...] = (*cast, *_rounding_rows(fun, call, selection))
    if not any(map(is_post_fusion, rules)):
        return Explanation(rules, rows)

    statics = {"static_argnums": tuple(static.positions), "static_argnames": tuple(static.names)}
    settings = Settings(request.settings.backend, Policy.DISABLED)  # `subject` is cast already.
    pipeline = post_fusion_pipeline(subject, rules, settings, checked_convention(fun, statics))
    if is_stochastic(rules):
        kwargs = {ROUNDING_KEY: jax.random.key(0), **kwargs}
    kernels = fused_kernels(pipeline, args, kwargs)
    choices = choose(rules, kernels)
    late = (row for choice in choices for row in _post_fusion_rows(fun, rules, choice))
    return Explanation(rules, (*rows, *late), tuple(fusion_rows(kernels, choices)))


def _post_fusion_rows(
    fun: Callable[..., Any], rules: tuple[Rule, ...], choice: Choice
) -> Iterator[RoundingRow]:
    rule, kernel, ((name, opcodes, backward), site), on_inputs = choice
    phase = "backward" if backward else "forward"
    source, format = site.source if site else definition_of(fun), str(rules[rule].rounder)
    for path, shape in kernel.inputs if on_inputs else kernel.outputs:
        value = f"{'input' if on_inputs else 'output'} {'.'.join(map(str, path)) or 0}"
        if kernel.contents:
            value += f" of {kernel.instruction.name}"
        elif opcodes == ("parameter",):
            value = kernel.instruction.metadata.op_name.replace("\\'", "'") or value
        array = tuple(shape.dimensions), FLOAT_NAMES[shape.element_type]
        yield RoundingRow(rule, name, opcodes[0], value, *array, format, phase, source)


def _rounding_rows(
    fun: Callable[..., Any], call: TracedCall, selection: Selection
) -> Iterator[RoundingRow]:
    def row(at: Placement, name: str, opcode: str, value: str, site: Site | None) -> RoundingRow:
        aval, rounder = at.atom.aval, selection.rules[at.rule].rounder
        phase = "backward" if site and site.op.scope.backward else "forward"
        source = site.source if site else definition_of(fun)
        dtype = aval.dtype.name
        return RoundingRow(
            at.rule, name, opcode, value, aval.shape, dtype, str(rounder), phase, source
        )

    def result_rows(body: Body, site: Site | None) -> Iterator[RoundingRow]:
        for at in selection.on_results(body):
            yield row(at, body.scope.name("constant"), "constant", f"result {at.position}", site)

    names = call.argument_names()
    for at in selection.on_parameters(call.body):
        yield row(at, "parameter", "parameter", names[at.position], None)
    for site in walk(call.body):
        op = site.op
        for at in selection.on_op(op):
            if at.side == "constant":
                yield row(at, op.name, "constant", f"input {at.position}", site)
            else:
                yield row(at, op.name, op.opcodes[0], f"{at.side} {at.position}", site)
        for body in op.entered:
            yield from result_rows(body, site)
    yield from result_rows(call.body, None)
