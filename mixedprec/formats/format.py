"""Number formats: their names, and the values that they hold."""

from __future__ import annotations

import dataclasses
import math
import operator
import re
import sys
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np
from jax.typing import DTypeLike

from mixedprec.formats.spelling import nearest_names

BlockScale = Literal["e8m0", "e4m3"]


class _Fields(NamedTuple):
    exponent_bits: int
    mantissa_bits: int
    bias: int
    subnormals: bool = True
    inf: bool = True
    nan: bool = True
    negative_zero: bool = True
    is_integer: bool = False
    block_size: int | None = None
    block_scale: BlockScale | None = None


def _integer(bits: int, fraction_bits: int = 0) -> _Fields:
    # A magnitude's top bit reads as a one-bit exponent: both of its binades have the same step.
    bias = 3 - bits + fraction_bits
    return _Fields(1, bits - 2, bias, inf=False, nan=False, negative_zero=False, is_integer=True)


_ELEMENTS = {
    "float64": _Fields(11, 52, 1023),
    "float32": _Fields(8, 23, 127),
    "tf32": _Fields(8, 10, 127),
    "bfloat16": _Fields(8, 7, 127),
    "float16": _Fields(5, 10, 15),
    "float8_e3m4": _Fields(3, 4, 3),
    "float8_e4m3": _Fields(4, 3, 7),
    "float8_e4m3fn": _Fields(4, 3, 7, inf=False),
    "float8_e4m3fnuz": _Fields(4, 3, 8, inf=False, negative_zero=False),
    "float8_e4m3b11fnuz": _Fields(4, 3, 11, inf=False, negative_zero=False),
    "float8_e5m2": _Fields(5, 2, 15),
    "float8_e5m2fnuz": _Fields(5, 2, 16, inf=False, negative_zero=False),
    "float6_e2m3fn": _Fields(2, 3, 1, inf=False, nan=False),
    "float6_e3m2fn": _Fields(3, 2, 3, inf=False, nan=False),
    "float4_e2m1fn": _Fields(2, 1, 1, inf=False, nan=False),
    **{f"int{bits}": _integer(bits) for bits in range(8, 1, -1)},
}
_MICROSCALED = {
    "mxfp8_e4m3": _ELEMENTS["float8_e4m3fn"],
    "mxfp8_e5m2": _ELEMENTS["float8_e5m2"],
    "mxfp6_e2m3": _ELEMENTS["float6_e2m3fn"],
    "mxfp6_e3m2": _ELEMENTS["float6_e3m2fn"],
    "mxfp4": _ELEMENTS["float4_e2m1fn"],
    "mxint8": _integer(8, fraction_bits=6),
}
_NAMED = {
    **_ELEMENTS,
    **{name: f._replace(block_size=32, block_scale="e8m0") for name, f in _MICROSCALED.items()},
    "nvfp4": _ELEMENTS["float4_e2m1fn"]._replace(block_size=16, block_scale="e4m3"),
}
_NAMES = {fields: name for name, fields in _NAMED.items()}
_ALIASES = {
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "tensorfloat32": "tf32",
    "mxfp4_e2m1": "mxfp4",
    **{name.partition("_")[2]: name for name in _ELEMENTS if "fn" in name},
}
_AMBIGUOUS = {
    "e4m3": "float8_e4m3fn (largest value 448), float8_e4m3 (IEEE-style, 240), float8_e4m3fnuz",
    "e2m1": "float4_e2m1fn (largest value 6), e2m1_ieee (with inf, 3)",
    "e2m3": "float6_e2m3fn (largest value 7.5), e2m3_ieee (with inf, 3.75)",
    "e3m2": "float6_e3m2fn (largest value 28), e3m2_ieee (with inf, 14)",
    **dict.fromkeys(("fp8", "float8"), "float8_e4m3fn, float8_e5m2"),
    **dict.fromkeys(("fp6", "float6"), "float6_e2m3fn, float6_e3m2fn"),
    **dict.fromkeys(("fp4", "float4"), "float4_e2m1fn, mxfp4, nvfp4"),
    "mxfp8": "mxfp8_e4m3, mxfp8_e5m2",
    "mxfp6": "mxfp6_e2m3, mxfp6_e3m2",
}
_SUFFIXES = {"subnormals": "_nosub", "inf": "_noinf", "nan": "_nonan", "negative_zero": "_uz"}
_CUSTOM = re.compile(
    r"e(?P<e>\d{1,6})m(?P<m>\d{1,6})(?:_bias(?P<bias>-?\d{1,6}))?"
    rf"(?P<suffixes>_ieee|(?:{'|'.join(_SUFFIXES.values())})*)"
)


def _ieee_bias(exponent_bits: int) -> int:
    return (1 << (exponent_bits - 1)) - 1


def _custom(exponent_bits: int, mantissa_bits: int, bias: int | None, **has: bool) -> _Fields:
    exponent_bits, mantissa_bits = operator.index(exponent_bits), operator.index(mantissa_bits)
    if not (1 <= exponent_bits <= 11 and 0 <= mantissa_bits <= 52):
        raise ValueError(
            "A format has 1 to 11 exponent bits and 0 to 52 mantissa bits, "
            f"not {exponent_bits} and {mantissa_bits}."
        )
    if has["inf"] and not (has["nan"] and has["negative_zero"]):
        raise ValueError("A format without NaN or negative zero has no inf either: set inf=False.")
    bias = _ieee_bias(exponent_bits) if bias is None else operator.index(bias)
    flags = (bool(has[feature]) for feature in _SUFFIXES)
    return _Fields._make((exponent_bits, mantissa_bits, bias, *flags, False, None, None))


def _parse(spelling: str) -> _Fields:
    name = spelling.strip().lower()
    name = _ALIASES.get(name, name)
    if name in _NAMED:
        return _NAMED[name]
    if name in _AMBIGUOUS:
        raise ValueError(f"The format {spelling!r} is ambiguous. Name one of: {_AMBIGUOUS[name]}.")
    if match := _CUSTOM.fullmatch(name):
        has = {feature: suffix not in match["suffixes"] for feature, suffix in _SUFFIXES.items()}
        bias = int(match["bias"]) if match["bias"] else None
        return _custom(int(match["e"]), int(match["m"]), bias, **has)
    nearest = dict.fromkeys(_ALIASES.get(n, n) for n in nearest_names(name, [*_NAMED, *_ALIASES]))
    raise ValueError(f"Unknown format {spelling!r}. Did you mean {' or '.join(nearest)}?")


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Format:
    """A number format, by name or by bit counts. `Format(str(f)) == f` for every format.

    Args:
        name_or_exponent_bits: A name in any letter case, a dtype, or the number of exponent bits.
        mantissa_bits: Stored mantissa bits, when the first argument is a bit count.
        exponent_bits: The number of exponent bits, as a keyword.
        bias: The exponent's bias; IEEE's by default.
        subnormals: If False, there is no value between zero and the smallest normal.
        inf: If False, the top exponent holds numbers too, and only its last code is NaN.
        nan: If False (with `inf=False`), every code is a number.
        negative_zero: If False (with `inf=False`), NaN takes the code of -0.

    Example:
        >>> Format(4, 3, inf=False)
        Format('float8_e4m3fn')
        >>> Format("float16").max
        65504.0
    """

    exponent_bits: int
    mantissa_bits: int
    bias: int
    subnormals: bool
    inf: bool
    nan: bool
    negative_zero: bool
    is_integer: bool
    block_size: int | None
    block_scale: BlockScale | None

    def __init__(
        self,
        name_or_exponent_bits: FormatLike | int | None = None,
        /,
        mantissa_bits: int | None = None,
        *,
        exponent_bits: int | None = None,
        bias: int | None = None,
        subnormals: bool = True,
        inf: bool = True,
        nan: bool = True,
        negative_zero: bool = True,
    ) -> None:
        if (name_or_exponent_bits is None) == (exponent_bits is None):
            raise ValueError('Give a name or bit counts: Format("float16") or Format(5, 10).')
        first: Any = name_or_exponent_bits if exponent_bits is None else exponent_bits
        has = {"subnormals": subnormals, "inf": inf, "nan": nan, "negative_zero": negative_zero}
        if isinstance(first, int | np.integer):
            if mantissa_bits is None:
                raise ValueError("Give both exponent and mantissa bits, as in Format(5, 10).")
            fields = _custom(int(first), mantissa_bits, bias, **has)
        elif mantissa_bits is not None or bias is not None or not all(has.values()):
            raise ValueError(f"{first!r} is a complete format. To vary it, give bit counts.")
        else:
            fields = _parse(str(first) if isinstance(first, str | Format) else np.dtype(first).name)
        for name, value in fields._asdict().items():
            object.__setattr__(self, name, value)
        self._check_range()

    def _check_range(self) -> None:
        in_reach = abs(self.bias) < 2048 and self.min_exponent - self.mantissa_bits >= -1074
        if not in_reach or self.exact_max > sys.float_info.max:
            raise ValueError(f"{self} has values outside float64's range. Change its bias or bits.")
        if self.exact_max < self.smallest_subnormal:
            raise ValueError(f"{self} holds no number but zero. Give it more bits.")

    @property
    def bits(self) -> int:
        """Bits in one element, without any scale."""
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def min_exponent(self) -> int:
        """The power of two of the smallest normal value."""
        return 1 - self.bias

    @property
    def exact_max(self) -> Fraction:
        """`max`, as a fraction."""
        binade = 1 << self.mantissa_bits
        reserved = binade if self.inf else int(self.nan and self.negative_zero)
        exponent, mantissa = divmod((binade << self.exponent_bits) - 1 - reserved, binade)
        significand = Fraction(mantissa, binade) + (exponent > 0)
        return significand * Fraction(2) ** (max(exponent, 1) - self.bias)

    @property
    def max(self) -> float:
        """The largest finite value of an element."""
        return float(self.exact_max)

    @property
    def smallest_normal(self) -> float:
        """The smallest positive value with full precision; for integers, the step."""
        return self.smallest_subnormal if self.is_integer else math.ldexp(1, self.min_exponent)

    @property
    def smallest_subnormal(self) -> float:
        """The smallest positive value."""
        return math.ldexp(1, self.min_exponent - self.mantissa_bits * self.subnormals)

    def __str__(self) -> str:
        if name := _NAMES.get(_Fields(*dataclasses.astuple(self))):
            return name
        name = f"e{self.exponent_bits}m{self.mantissa_bits}"
        if self.bias != _ieee_bias(self.exponent_bits):
            name += f"_bias{self.bias}"
        name += "".join(text for feature, text in _SUFFIXES.items() if not getattr(self, feature))
        return f"{name}_ieee" if name in _AMBIGUOUS else name

    def __repr__(self) -> str:
        return f"Format({str(self)!r})"


FormatLike = Format | str | DTypeLike


def format_of_dtype(dtype: DTypeLike) -> Format | None:
    """The format of a real dtype; None for the unsigned floats that only hold scales."""
    name = np.dtype(dtype).name
    return Format(name) if name in _ELEMENTS else None
