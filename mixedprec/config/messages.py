"""The protobuf messages under their public names, and their command-line options."""

import argparse
from typing import TYPE_CHECKING, Any

from mixedprec.config import compiler_options_pb2
from mixedprec.config.config_pb2 import Config
from mixedprec.config.rules_pb2 import HloReducePrecisionOptions

__all__ = ["CachingCompilerOptions", "Config", "HloReducePrecisionOptions"]

_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_MAX_CAPACITY = 2**31 - 1


def _boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"expected true, t, 1, false, f or 0, got {text!r}")
    return _BOOLEANS[text.lower()]


def _capacity(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MAX_CAPACITY):
        raise argparse.ArgumentTypeError(
            f"expected a whole number from 1 to {_MAX_CAPACITY}, got {text!r}"
        )
    return int(text)


def _register(
    self: compiler_options_pb2.CachingCompilerOptions,
    parser: argparse.ArgumentParser,
    prefix: str = "",
) -> None:
    """Adds `--use-shortcut` and `--cache-capacity` to a parser.

    Parsing stores the values in this message and in the namespace. An option that is not given
    keeps the message's value.

    Args:
        parser: The parser to extend.
        prefix: With "decoder", the options are `--decoder.use-shortcut` and
            `--decoder.cache-capacity`, and the namespace has `decoder_use_shortcut` and
            `decoder_cache_capacity`.

    Example:
        >>> options, parser = CachingCompilerOptions(), argparse.ArgumentParser()
        >>> options.register(parser)
        >>> _ = parser.parse_args(["--use-shortcut=F", "--cache-capacity=8"])
        >>> options.use_shortcut, options.cache_capacity
        (False, 8)
    """

    def add(field: str, **argument: Any) -> None:
        class Store(argparse.Action):
            def __call__(action, parser: Any, namespace: Any, value: Any, flag: Any = None) -> None:
                setattr(self, field, value)
                setattr(namespace, action.dest, value)

        name = ".".join(filter(None, [prefix, field.replace("_", "-")]))
        destination = name.replace(".", "_").replace("-", "_")
        parser.add_argument(
            f"--{name}", action=Store, dest=destination, default=getattr(self, field), **argument
        )

    add(
        "use_shortcut",
        type=_boolean,
        nargs="?",
        const=True,
        metavar="BOOL",
        help="pad inputs of a new size to reuse an executable (default: %(default)s)",
    )
    add(
        "cache_capacity",
        type=_capacity,
        metavar="N",
        help="how many executables to keep (default: %(default)s)",
    )


# Generated classes can't be subclassed at run time, and their stubs can't declare a method.
if TYPE_CHECKING:

    class CachingCompilerOptions(compiler_options_pb2.CachingCompilerOptions):
        register = _register

else:
    CachingCompilerOptions = compiler_options_pb2.CachingCompilerOptions
    CachingCompilerOptions.register = _register
