"""What `jit` compiles: the user's function under its policy and its rules."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from mixedprec.compiler.executable import Executable
from mixedprec.compiler.signature import freeze, thaw
from mixedprec.config import Rule
from mixedprec.ir.jitted import inherited_options, is_jitted
from mixedprec.ir.models.state import Unpacked
from mixedprec.ir.tracing import StaticArguments, declared_static, replaced
from mixedprec.passes.autocast import Request
from mixedprec.passes.reduce_precision import is_stochastic, rounding_rewrite
from mixedprec.passes.wrapping import named_like, own_keywords, rewritten
from mixedprec.runtime import Settings, configuration

_DONATION = ("donate_argnums", "donate_argnames")


class Convention(NamedTuple):
    """How one form of call is passed to `jax.jit`."""

    static: StaticArguments
    options: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A function, and all that `mixedprec.jit` was told about it."""

    fun: Callable[..., Any]
    rules: tuple[Rule, ...]
    own_settings: Settings
    given: Convention
    _inherited: dict[Hashable, Convention] = dataclasses.field(default_factory=dict)

    @property
    def settings(self) -> Settings:
        return self.own_settings.over(configuration.settings)

    def convention(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Convention:
        """The given options, with the static and donated arguments of an already jitted `fun`."""
        form = (len(args), *kwargs)
        if form not in self._inherited:
            self._inherited[form] = self._inherit(args, own_keywords(self.fun, kwargs))
        return self._inherited[form]

    def _inherit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Convention:
        static, given = self.given
        options = dict(given)
        if is_jitted(self.fun):
            found = inherited_options(self.fun, args, kwargs)
            static, options = static.with_options(found), {**found, **given}
        elif any(declared := declared_static(self.fun, args, kwargs)):
            static = static.union(*declared)
        else:
            return self.given
        options.update(static_argnums=tuple(static.positions), static_argnames=tuple(static.names))
        if not given.keys().isdisjoint(_DONATION):
            options.update({name: given.get(name) for name in _DONATION})
        return Convention(static, options)

    def transformed(self, static: StaticArguments) -> Callable[..., Any]:
        """The function with its numerics changed, for the settings in force now."""
        fun = self.fun
        if self.settings.requests_autocast:
            fun = rewritten(fun, Request(self.own_settings), static)
        if self.rules:
            fun = rewritten(fun, rounding_rewrite(self.rules), static, is_stochastic(self.rules))
        return fun

    def function(self, convention: Convention) -> Callable[..., Any]:
        """The transformed function as `jax.jit` calls it, with frozen leaves in and out."""
        static, options = convention
        # A donated variable loses its buffer even if it is not changed, so all must come back.
        donates = any(options.get(name) not in (None, ()) for name in _DONATION)

        def run(*args: Any, **kwargs: Any) -> Any:
            untraced, dynamic = static.split(args, kwargs)

            def call(tree: Any) -> Any:
                args, kwargs = replaced(tree, untraced)
                fun = self.transformed(static)
                return fun(*args, **own_keywords(fun, kwargs))

            return freeze(Unpacked(thaw(dynamic)).call(call, everything=donates))

        return named_like(self.fun, run)

    def executable(self, convention: Convention) -> Executable:
        """A new cache entry, not yet traced."""
        return Executable(self.function(convention), convention.options, self.settings.backend)


def after_self(options: Mapping[str, Any]) -> dict[str, Any]:
    """`jax.jit` options for the same arguments, once another is put in front of them."""
    shifted = dict(options)
    for name in ("static_argnums", "donate_argnums"):
        if (given := options.get(name)) is not None:
            positions = [given] if isinstance(given, int) else given
            shifted[name] = tuple(position + (position >= 0) for position in positions)
    if (shardings := options.get("in_shardings")) is not None:
        if not isinstance(shardings, tuple | list):
            raise ValueError(
                "For a model or a jitted method, give in_shardings as a tuple with one entry for "
                "each argument, as a single sharding would also apply to its weights."
            )
        shifted["in_shardings"] = (None, *shardings)
    return shifted


def checked_convention(fun: Callable[..., Any], options: Mapping[str, Any]) -> Convention:
    """The user's `jax.jit` options. JAX checks them now, and not at the first call."""
    options = {n: tuple(v) if isinstance(v, Iterator) else v for n, v in options.items()}
    jax.jit(fun, **options)
    argnums, argnames = options.get("static_argnums"), options.get("static_argnames")
    return Convention(StaticArguments.of(fun, argnums, argnames), options)
