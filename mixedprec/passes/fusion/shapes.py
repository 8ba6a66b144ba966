"""XLA's element types and shapes."""

import math
from collections.abc import Iterator

from mixedprec.config.hlo_pb2 import Shape

PRED, F16, F32, F64, TUPLE, C64, C128 = 1, 10, 11, 12, 13, 15, 18

FLOAT_NAMES = {
    F16: "float16",
    F32: "float32",
    F64: "float64",
    C64: "complex64",
    16: "bfloat16",
    C128: "complex128",
    19: "float8_e5m2",
    20: "float8_e4m3fn",
    23: "float8_e4m3b11fnuz",
    24: "float8_e5m2fnuz",
    25: "float8_e4m3fnuz",
    28: "float8_e4m3",
    29: "float8_e3m4",
    32: "float4_e2m1fn",
    33: "float8_e8m0fnu",
    35: "float6_e3m2fn",
    36: "float6_e2m3fn",
}
PART_TYPES = {C64: F32, C128: F64}

Path = tuple[int, ...]


def float_arrays(shape: Shape, path: Path = ()) -> Iterator[tuple[Path, Shape]]:
    """The real and complex arrays in a shape, each with its place among nested tuples."""
    if shape.element_type in FLOAT_NAMES:
        yield path, shape
    for index, element in enumerate(shape.tuple_shapes):
        yield from float_arrays(element, (*path, index))


def flattened(shape: Shape) -> Shape | None:
    """A vector over the same memory as an array of several axes, if its elements lie densely."""
    if len(shape.dimensions) < 2 or shape.layout.tiles or any(shape.is_dynamic_dimension):
        return None
    result = Shape()
    result.CopyFrom(shape)
    result.dimensions[:] = [math.prod(shape.dimensions)]
    result.is_dynamic_dimension[:] = [False]
    result.layout.minor_to_major[:] = [0]
    return result


def retyped(shape: Shape, element_type: int) -> Shape:
    """An array of the same dimensions and layout, of a type that fills whole bytes."""
    result = Shape()
    result.CopyFrom(shape)
    result.element_type = element_type
    result.layout.element_size_in_bits = 0
    return result
