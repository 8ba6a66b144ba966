"""`load_config` and `save_config`: every way to name a config."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from mixedprec.config.errors import ConfigError, suggestion
from mixedprec.config.files import ENCODINGS, MAX_BYTES, read_config, write_message
from mixedprec.config.flags import parse_flags
from mixedprec.config.messages import CachingCompilerOptions, Config, HloReducePrecisionOptions
from mixedprec.config.validation import checked

ConfigSource: TypeAlias = (
    Config
    | HloReducePrecisionOptions
    | CachingCompilerOptions
    | str
    | os.PathLike[str]
    | Sequence["ConfigSource"]
)

_RECIPES = Path(__file__).with_name("recipes")


def recipe_names() -> tuple[str, ...]:
    """Returns the names of the configs that ship in the package."""
    return tuple(sorted(path.stem for path in _RECIPES.glob("*.txtpb")))


def load_config(source: ConfigSource) -> Config:
    """Reads a config and checks all of it.

    Args:
        source: A `Config`, one `HloReducePrecisionOptions` or a `CachingCompilerOptions`; the path
            of a .txtpb, .pbtxt, .textproto, .json, .binpb or .pb file; an XLA flag,
            `LOCATION=E,M:OPCODES;NAMES`; a recipe's name, such as "fp8"; or a list of these,
            whose rules are joined in order and whose later settings win.

    Returns:
        A new `Config`, with opcode and format names in lower case.

    Raises:
        ConfigError: With the file, the line where known, and the nearest valid name.

    Example:
        >>> config = load_config(["fp8", "OP_OUTPUTS=5,10:add;attn"])
        >>> config.hlo_reduce_precision_options[-1].mantissa_bits
        10
    """
    if isinstance(source, Config):
        return checked(source)
    if isinstance(source, HloReducePrecisionOptions):
        return checked(Config(hlo_reduce_precision_options=[source]))
    if isinstance(source, CachingCompilerOptions):
        return checked(Config(caching_compiler_options=source))
    if isinstance(source, str):
        return _load_string(source)
    if isinstance(source, os.PathLike):
        return read_config(Path(source).expanduser())
    if isinstance(source, Sequence) and not isinstance(source, bytes | bytearray):
        config = Config()
        for part in source:
            config.MergeFrom(load_config(part))
        return config
    raise ConfigError(
        "a config is a Config, a rule, a path, an XLA flag, a recipe's name or a list of these, "
        f"not {type(source).__name__}."
    )


def save_config(config: ConfigSource, path: str | os.PathLike[str]) -> None:
    """Checks a config and writes it atomically: a failure leaves any old file as it was.

    Args:
        config: Anything that `load_config` takes. One `HloReducePrecisionOptions` is saved as a
            bare rule, everything else as a `Config`.
        path: The file. Its suffix chooses text (.txtpb, .pbtxt, .textproto), JSON (.json) or
            binary (.binpb, .pb).

    Raises:
        ConfigError: If the config is invalid or empty, or the suffix unknown.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save_config("fp8", f"{folder}/mine.json")
        ...     load_config(f"{folder}/mine.json") == load_config("fp8")
        True
    """
    loaded = load_config(config)
    if not loaded.ListFields():
        raise ConfigError(f"{path}: not saved, as the config holds no rule and no setting.")
    is_bare = isinstance(config, HloReducePrecisionOptions)
    message = loaded.hlo_reduce_precision_options[0] if is_bare else loaded
    write_message(message, Path(path).expanduser())


def _load_string(text: str) -> Config:
    if len(text) > MAX_BYTES:
        raise ConfigError(f"a flag or path of {len(text):,} characters is over the 4 MiB limit.")
    recipes = recipe_names()
    if text.lower() in recipes:
        return read_config(_RECIPES / f"{text.lower()}.txtpb")
    path = Path(os.path.expanduser(text))
    has_suffix = path.suffix.lower() in ENCODINGS
    if os.path.isfile(path):
        return read_config(path)
    if "=" in text and (":" in text or not has_suffix):
        try:
            return checked(parse_flags(text))
        except ConfigError as error:
            raise ConfigError(f"flag {text!r}: {error}") from None
    if has_suffix:
        is_recipe = path.stem in recipes
        hint = f" For the recipe in the package, pass {path.stem!r}." if is_recipe else ""
        if not os.path.exists(path):
            raise ConfigError(f"{path}: no such file.{hint}")
        return read_config(path)
    raise ConfigError(
        f"{text!r} is not a file, a flag such as 'OP_OUTPUTS=5,10:dot' or a recipe."
        f"{suggestion(text, recipes)} The recipes are {', '.join(recipes)}."
    )
