"""What the operands of particular ops mean."""

from mixedprec.ir.program import Op


def contracted_axes(op: Op, position: int) -> tuple[int, ...] | None:
    """The axes of an operand that a matmul or a convolution sums over, the main one last."""
    if position > 1:
        return None
    params = op.eqn.params
    if op.primitive in ("dot_general", "dot_general_ext") and "dimension_numbers" in params:
        return tuple(params["dimension_numbers"][0][position])
    if op.primitive == "ragged_dot_general":
        return tuple(params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0][position])
    if op.primitive == "conv_general_dilated":
        _, features, *spatial = params["dimension_numbers"][position]
        return (*spatial, features)
    return None
