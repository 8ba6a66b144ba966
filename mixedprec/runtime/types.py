"""The compute types, with their dtypes, sizes and CUDA codes."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import ml_dtypes
import numpy as np
from jax.typing import DTypeLike

from mixedprec.runtime.choice import Choice

_Result = TypeVar("_Result")


class Type(Choice):
    """A type to compute in. Where one must be concrete, AUTO counts as FP32.

    Example:
        >>> Type("bf16"), Type(np.float16), Type.FP8.dtype.name
        (Type.BF16, Type.FP16, 'float8_e4m3fn')
    """

    AUTO = "AUTO"
    FP32 = "FP32"
    BF16 = "BF16"
    FP16 = "FP16"
    FP8 = "FP8"
    INT8 = "INT8"

    @classmethod
    def _missing_(cls, value: Any) -> "Type":
        with suppress(TypeError, ValueError):
            dtype = np.dtype(value.strip().lower() if isinstance(value, str) else value)
            for info in _INFO.values():
                if info.dtype == dtype:
                    return info.type
        return super()._missing_(value)

    @property
    def info(self) -> "TypeInfo":
        """Everything that is known about the type."""
        return _INFO[Type.FP32 if self is Type.AUTO else self]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The JAX dtype."""
        return self.info.dtype

    @property
    def bytes(self) -> int:
        """The size of one element."""
        return self.info.bytes

    @property
    def cudnn(self) -> int:
        """The `cudnnDataType_t`."""
        return self.info.cudnn

    @property
    def cuda(self) -> int:
        """The `cudaDataType_t`."""
        return self.info.cuda


TypeLike: TypeAlias = Type | DTypeLike


@dataclass(frozen=True)
class TypeInfo:
    """A concrete type, as `visit_type` hands it over.

    Attributes:
        type: The type; never AUTO.
        dtype: Its JAX dtype.
        cudnn: Its `cudnnDataType_t`.
        cuda: Its `cudaDataType_t`.
    """

    type: Type
    dtype: np.dtype[Any]
    cudnn: int
    cuda: int

    @property
    def name(self) -> str:
        """The type's name, such as "BF16"."""
        return self.type.name

    @property
    def bytes(self) -> int:
        """The size of one element."""
        return self.dtype.itemsize


_INFO = {
    info.type: info
    for info in (
        TypeInfo(Type.FP32, np.dtype(np.float32), cudnn=0, cuda=0),
        TypeInfo(Type.FP16, np.dtype(np.float16), cudnn=2, cuda=2),
        TypeInfo(Type.BF16, np.dtype(ml_dtypes.bfloat16), cudnn=9, cuda=14),
        TypeInfo(Type.INT8, np.dtype(np.int8), cudnn=3, cuda=3),
        TypeInfo(Type.FP8, np.dtype(ml_dtypes.float8_e4m3fn), cudnn=12, cuda=28),
    )
}


def as_type(type: Any) -> Type:
    """Returns the `Type` for a member, a name in any case, or a dtype."""
    return Type(type)


def type_bytes(type: TypeLike) -> int:
    """Returns the size of one element of a type.

    Example:
        >>> type_bytes("bf16")
        2
    """
    return as_type(type).bytes


def to_cudnn(type: TypeLike) -> int:
    """Returns a type's `cudnnDataType_t`.

    Example:
        >>> to_cudnn(Type.BF16)
        9
    """
    return as_type(type).cudnn


def to_cuda(type: TypeLike) -> int:
    """Returns a type's `cudaDataType_t`.

    Example:
        >>> to_cuda(Type.BF16)
        14
    """
    return as_type(type).cuda


def visit_type(
    type: TypeLike,
    function: Callable[[TypeInfo], _Result],
    supported: Iterable[TypeLike] | None = None,
) -> _Result:
    """Calls a function with a type's information.

    Args:
        type: The type. AUTO counts as FP32.
        function: Takes a `TypeInfo`.
        supported: The types that `function` can handle. By default, all.

    Returns:
        What `function` returns.

    Raises:
        ValueError: If the type is not supported.

    Example:
        >>> visit_type("fp16", lambda info: 10 * info.bytes, supported=["fp16", "bf16"])
        20
    """
    return function(*_supported_infos([type], supported))


def visit_type_pair(
    first: TypeLike,
    second: TypeLike,
    function: Callable[[TypeInfo, TypeInfo], _Result],
    supported: Iterable[TypeLike] | None = None,
) -> _Result:
    """Calls a function with the information of two types, such as an op's input and output.

    Args:
        first: The first type. AUTO counts as FP32.
        second: The second type.
        function: Takes two `TypeInfo`s.
        supported: The types that `function` can handle in either place. By default, all.

    Returns:
        What `function` returns.

    Raises:
        ValueError: If either type is not supported.

    Example:
        >>> visit_type_pair("fp8", "fp32", lambda a, b: b.bytes // a.bytes)
        4
    """
    return function(*_supported_infos([first, second], supported))


def _supported_infos(types: list[TypeLike], supported: Iterable[TypeLike] | None) -> list[TypeInfo]:
    if isinstance(supported, str):
        supported = [supported]
    allowed = {as_type(type).info.type for type in (Type if supported is None else supported)}
    infos = [as_type(type).info for type in types]
    for info in infos:
        if info.type not in allowed:
            names = ", ".join(sorted(allowed)) or "none"
            raise ValueError(f"{info.name} is not supported here. The supported types: {names}.")
    return infos
