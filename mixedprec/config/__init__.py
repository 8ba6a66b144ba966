"""Generated messages; files and flags in, validated frozen values out."""

from mixedprec.config.errors import ConfigError, NoMatchError
from mixedprec.config.messages import CachingCompilerOptions, Config, HloReducePrecisionOptions
from mixedprec.config.rules import Location, Rule, Selector
from mixedprec.config.sources import ConfigSource, load_config, recipe_names, save_config
from mixedprec.config.validation import parse_rules

__all__ = [
    "CachingCompilerOptions",
    "Config",
    "ConfigError",
    "ConfigSource",
    "HloReducePrecisionOptions",
    "Location",
    "NoMatchError",
    "Rule",
    "Selector",
    "load_config",
    "parse_rules",
    "recipe_names",
    "save_config",
]
