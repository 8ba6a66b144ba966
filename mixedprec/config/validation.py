"""Messages in, checked values out."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from mixedprec.config.errors import FieldError, suggestion
from mixedprec.config.messages import Config, HloReducePrecisionOptions
from mixedprec.config.rules import Location, Phase, Rule, Selector
from mixedprec.formats import Format, Rounder
from mixedprec.ir.opcodes import OPCODE_NAMES, XLA_OPCODES

FIRST_OWN_RULE_FIELD = 100
FIRST_OWN_CONFIG_FIELD = 1000
# No type is wider than float64, so more bits than it has can only be a slip.
_BIT_RANGES = {"exponent_bits": (1, 11), "mantissa_bits": (0, 52)}
# What people call these ops, which spelling alone would match to others.
_OTHER_WORDS = {"matmul": "dot", "einsum": "dot", "linear": "dot", "conv": "convolution"}


def parse_rules(config: Config) -> tuple[Rule, ...]:
    """Checks a config's rules and turns them into frozen values.

    Args:
        config: A message, usually from `load_config`.

    Returns:
        The rules, in the order listed.

    Raises:
        ConfigError: If a rule is invalid.

    Example:
        >>> from mixedprec.config import load_config
        >>> (rule,) = parse_rules(load_config("OP_OUTPUTS=5,10:dot;attn"))
        >>> rule.selector.substrings
        ('attn',)
    """
    rules = []
    for index, options in enumerate(config.hlo_reduce_precision_options):
        try:
            rules.append(_parse_rule(options))
        except FieldError as error:
            raise FieldError(
                f"rule {index + 1}: {error}", error.field, error.value, index
            ) from None
    return tuple(rules)


def checked(config: Config) -> Config:
    """Returns a copy with names in lower case and without XLA's unrelated debug options."""
    parse_rules(config)
    _check_known(config, skip_below=FIRST_OWN_CONFIG_FIELD)
    _check_known(config.caching_compiler_options)
    if (capacity := config.caching_compiler_options.cache_capacity) < 1:
        raise FieldError(f"cache_capacity must be at least 1, got {capacity}.", "cache_capacity")

    result = Config()
    result.CopyFrom(config)
    result.DiscardUnknownFields()
    for rule in result.hlo_reduce_precision_options:
        rule.opcodes[:] = [_plain(opcode) for opcode in rule.opcodes]
        rule.format = _plain(rule.format)
        rule.gradient_format = _plain(rule.gradient_format)
    return result


def unknown_numbers(message: Message) -> list[int]:
    """The numbers of the fields that a binary message held and that this release lacks."""
    return [field.field_number for field in cast(Any, UnknownFieldSet(message))]


def _plain(name: str) -> str:
    return name.strip().lower()


def _check_known(message: Message, skip_below: int = 0) -> None:
    """Refuses what a later release may have written: skipping it would change the numbers."""
    cause = "The data is damaged, or needs a later release of mixedprec."
    for number in unknown_numbers(message):
        if number >= skip_below or number in message.DESCRIPTOR.fields_by_number:
            raise FieldError(f"{message.DESCRIPTOR.name} has an unknown field {number}. {cause}")
    for field, value in message.ListFields():
        if field.enum_type is not None and value not in field.enum_type.values_by_number:
            names = ", ".join(field.enum_type.values_by_name)
            raise FieldError(f"{field.name} is {value}, which is none of {names}.", field.name)


@contextmanager
def _blame(field: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, re.error) as error:
        raise FieldError(f"{field}: {error}", field) from None


def _parse_rule(options: HloReducePrecisionOptions) -> Rule:
    _check_known(options)
    return Rule(
        location=Location(options.location),
        rounder=_rounder(options),
        selector=_selector(options),
        optional=options.optional,
    )


def _selector(options: HloReducePrecisionOptions) -> Selector:
    for field in ("opname_substrings_to_suffix", "exclude_opname_substrings"):
        if "" in getattr(options, field):
            raise FieldError(f"{field} holds an empty string, which is in every name.", field)
    if "\b" in options.opname_regex:
        raise FieldError(
            r"opname_regex holds a backspace. For a word boundary, write \\b in a file, "
            "or use a raw string in Python.",
            "opname_regex",
        )
    with _blame("opname_regex"):
        re.compile(options.opname_regex)
    selector = Selector(
        opcodes=_opcodes(options),
        substrings=tuple(options.opname_substrings_to_suffix),
        regexes=(options.opname_regex,) if options.opname_regex else (),
        excludes=tuple(options.exclude_opname_substrings),
        phase=cast(Phase, options.Phase.Name(options.phase).lower()),
    )
    has_names = selector.substrings or selector.regexes or selector.excludes
    if not (options.opcodes or options.opcodes_to_suffix or has_names):
        raise FieldError(
            'it names no ops. Give opcodes (opcodes: "all" for every op), '
            "opname_substrings_to_suffix or opname_regex."
        )
    return selector


def _opcodes(options: HloReducePrecisionOptions) -> frozenset[str]:
    for number in options.opcodes_to_suffix:
        if number >= len(XLA_OPCODES):
            raise FieldError(
                f"opcodes_to_suffix holds {number}, but XLA's numbers end at "
                f'{len(XLA_OPCODES) - 1}. Give newer opcodes by name, as in opcodes: "erf".',
                "opcodes_to_suffix",
                str(number),
            )
    for written in options.opcodes:
        if (name := _plain(written)) != "all" and name not in OPCODE_NAMES:
            hint = suggestion(_OTHER_WORDS.get(name, name), OPCODE_NAMES | {"all"})
            raise FieldError(f"unknown opcode {written!r}.{hint}", "opcodes", written)

    names = {XLA_OPCODES[number] for number in options.opcodes_to_suffix}
    names.update(map(_plain, options.opcodes))
    # XLA's flag spelt `all` as its whole table; newer opcodes belong to it too.
    if "all" in names or names.issuperset(XLA_OPCODES):
        return frozenset()
    return frozenset(names)


def _rounder(options: HloReducePrecisionOptions) -> Rounder:
    has_bits = options.HasField("exponent_bits") or options.HasField("mantissa_bits")
    if has_bits and options.format:
        raise FieldError("it has both bit counts and a format. Keep one of them.", "format")
    if has_bits:
        return _xla_rounder(options)
    if not options.format:
        raise FieldError(
            'it has no precision. Give a format (format: "bfloat16"), '
            "or exponent_bits and mantissa_bits."
        )
    modes = _modes(options)
    gradient = _gradient_rounder(options, modes)
    with _blame("format"):
        return Rounder.of(_plain(options.format), gradient=gradient, **modes)


def _xla_rounder(options: HloReducePrecisionOptions) -> Rounder:
    for field in ("rounding", "overflow", "scaling", "block_size"):
        if getattr(options, field):
            raise FieldError(
                f"{field} needs a format: bit counts always mean XLA's reduce-precision. "
                'Replace them with, for example, format: "float16".',
                field,
            )
    # XLA omitted zeros. In a rule that it can't have written, the omission is an oversight.
    ours = any(field.number >= FIRST_OWN_RULE_FIELD for field, _ in options.ListFields())
    if ours and not options.HasField("mantissa_bits"):
        raise FieldError("exponent_bits needs mantissa_bits, even if that is 0.", "exponent_bits")
    for field, (lowest, highest) in _BIT_RANGES.items():
        if not lowest <= (bits := getattr(options, field)) <= highest:
            raise FieldError(f"{field} must be from {lowest} to {highest}, got {bits}.", field)
    gradient = _gradient_rounder(options, {})
    return Rounder.xla(options.exponent_bits, options.mantissa_bits, gradient=gradient)


def _modes(options: HloReducePrecisionOptions) -> dict[str, Any]:
    """The rule's enums, as the keywords of `Rounder.of`."""
    scaling: str | int | None = None
    if options.HasField("block_size") or options.scaling == options.BLOCK:
        if options.scaling not in (options.NONE, options.BLOCK):
            raise FieldError("block_size goes only with scaling: BLOCK.", "block_size")
        if options.block_size < 1:
            raise FieldError("scaling: BLOCK needs a block_size of at least 1.", "scaling")
        scaling = options.block_size
    elif options.scaling != options.NONE:
        scaling = options.Scaling.Name(options.scaling).lower()
    return {
        "rounding": options.Rounding.Name(options.rounding).lower(),
        "overflow": "saturate" if options.overflow == options.SATURATE else None,
        "scaling": scaling,
    }


def _gradient_rounder(options: HloReducePrecisionOptions, modes: dict[str, Any]) -> Rounder | None:
    if not options.gradient_format:
        return None
    with _blame("gradient_format"):
        format = Format(_plain(options.gradient_format))
        if format.block_size:
            modes = modes | {"scaling": None}
        return Rounder.of(format, **modes)
