"""XLA's flag syntax, `LOCATION=E,M:OPCODES;NAMES`."""

import re

from mixedprec.config.errors import ConfigError, suggestion
from mixedprec.config.messages import Config, HloReducePrecisionOptions
from mixedprec.config.rules import Location
from mixedprec.ir.opcodes import XLA_OPCODES

_FLAG_NAME = re.compile(r"(?:^|\s)--xla_reduce_precision=")
_RULE = re.compile(
    r"(?P<location>[^=:]*)=(?P<precision>[^=:]+):(?P<opcodes>[^;]*)(;(?P<names>.*))?"
)
_BITS = re.compile(r"([0-9]{1,9})\s*,\s*([0-9]{1,9})")
_SYNTAX = "expected LOCATION=E,M:OPCODES;NAMES, such as 'OP_OUTPUTS=5,10:dot,add;attn'."
_SECOND_FLAG = re.compile(r"\s--|\w=[^=:]*:")


def parse_flags(text: str) -> Config:
    """Turns one bare rule, or several `--xla_reduce_precision=` flags, into an unchecked Config."""
    first, *others = _FLAG_NAME.split(text.removeprefix("\ufeff").strip())
    rules = [first, *others] if first or not others else others
    return Config(hlo_reduce_precision_options=[_parse_rule(rule.strip()) for rule in rules])


def _parse_rule(text: str) -> HloReducePrecisionOptions:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    match = _RULE.fullmatch(text)
    if match is None:
        raise ConfigError(_SYNTAX)
    names = match["names"] or ""
    # Left among the names, these would be substrings that silently match nothing.
    if ";" in names or _SECOND_FLAG.search(names):
        raise ConfigError(
            f"{_SYNTAX} Separate names with commas, and pass several rules as a list."
        )

    location = match["location"].strip().upper()
    if location not in Location.__members__:
        hint = suggestion(location, Location.__members__)
        raise ConfigError(
            f"unknown location {match['location']!r}.{hint} "
            f"The locations are {', '.join(Location.__members__)}."
        )
    rule = HloReducePrecisionOptions(location=location, opname_substrings_to_suffix=_items(names))

    precision = match["precision"].strip()
    if bits := _BITS.fullmatch(precision):
        rule.exponent_bits, rule.mantissa_bits = map(int, bits.groups())
    elif precision[:1].isalpha() and "," not in precision:
        rule.format = precision
    else:
        raise ConfigError(f"{precision!r} is neither two bit counts nor a format: {_SYNTAX}")

    # Numbers where XLA had them, so that a flag gives the very message that XLA made of it.
    for opcode in _items(match["opcodes"].lower()) or ["all"]:
        if opcode in XLA_OPCODES:
            rule.opcodes_to_suffix.append(XLA_OPCODES.index(opcode))
        else:
            rule.opcodes.append(opcode)
    return rule


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]
