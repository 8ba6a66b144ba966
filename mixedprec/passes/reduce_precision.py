"""`reduce_precision`: the rounding pass as a function transform."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

from mixedprec.config import ConfigError, ConfigSource, Location, Rule, load_config, parse_rules
from mixedprec.formats import fold_seed, seed_from_key
from mixedprec.ir.tracing import StaticArguments, trace_call
from mixedprec.passes.rounding import RoundingPass
from mixedprec.passes.selection import Selection
from mixedprec.passes.wrapping import ROUNDING_KEY, Rewrite, key_users, own_keywords, transform

P = ParamSpec("P")
R = TypeVar("R")


def is_post_fusion(rule: Rule) -> bool:
    return rule.location not in (Location.OP_INPUTS, Location.OP_OUTPUTS)


def is_stochastic(rules: Sequence[Rule]) -> bool:
    return any(rule.rounder.needs_seed for rule in rules)


def rounding_rewrite(rules: Sequence[Rule]) -> Rewrite:
    """The rewrite that applies the OP_INPUTS and OP_OUTPUTS rules among `rules` to a call."""
    selection, stochastic = Selection(rules), is_stochastic(rules)

    def rewrite(
        fun: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        static: StaticArguments,
    ) -> Any:
        seed = None
        if stochastic:
            if kwargs.get(ROUNDING_KEY) is None:
                raise TypeError(
                    "A rule rounds stochastically, so the call needs a random key: pass "
                    f"{ROUNDING_KEY}=jax.random.key(0), and a new key for each step."
                )
            # Stacked wrappers get the same key, and must not draw the same noise from it.
            seed = fold_seed(seed_from_key(kwargs[ROUNDING_KEY]), key_users(fun))
        call = trace_call(fun, args, own_keywords(fun, kwargs), static, share=not stochastic)
        results = RoundingPass(selection=selection, context=seed).rewrite(call.body, call.args)
        return call.result.fill(results)

    return rewrite


@overload
def reduce_precision(
    fun: Callable[P, R],
    config: ConfigSource,
    *,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Callable[P, R]: ...
@overload
def reduce_precision(
    *,
    config: ConfigSource,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def reduce_precision(
    fun: Callable[..., Any] | None = None,
    config: ConfigSource | None = None,
    *,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Callable[..., Any]:
    """Returns `fun` with the roundings that the rules in `config` select.

    Args:
        fun: Any JAX function, jitted or not. Leave it out to get a decorator.
        config: A `Config`, one rule, a path, a recipe's name, an XLA flag, or a list of these.
        static_argnums: Positions of arguments that are neither traced nor rounded.
        static_argnames: The same, by name.

    Returns:
        A function like `fun`. With a stochastic rule, it also takes `rounding_key=`.

    Raises:
        ConfigError: If the config is invalid, or has no rule that can work here.
        NoMatchError: From a call, if a rule rounds nothing.

    Example:
        >>> add = reduce_precision(lambda x, y: x + y, "OP_OUTPUTS=8,7:add")
        >>> float(add(1.0, 2.0**-9))
        1.0
    """
    if config is None:
        raise TypeError(
            "reduce_precision needs a config: call reduce_precision(fun, config), or decorate "
            "with @reduce_precision(config=...)."
        )
    loaded = load_config(config)
    if fun is None:
        return functools.partial(
            reduce_precision,
            config=loaded,
            static_argnums=static_argnums,
            static_argnames=static_argnames,
        )
    rules = parse_rules(loaded)
    if not rules:
        raise ConfigError(
            "The config has no rounding rule, so reduce_precision would change nothing. "
            "Add a rule; a policy is applied by mp.jit or mp.autocast."
        )
    for rule in filter(is_post_fusion, rules):
        raise ConfigError(
            f"{rule.location.name} is defined by the fusions of a compiled program, which "
            "reduce_precision never sees. Use mp.jit(fun, config=...) as the outermost transform."
        )
    static = StaticArguments.of(fun, static_argnums, static_argnames)
    return transform(fun, rounding_rewrite(rules), static, uses_key=is_stochastic(rules))
