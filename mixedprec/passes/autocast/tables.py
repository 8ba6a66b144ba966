"""What autocast knows about each primitive. One that is in no table runs as it was written."""

MATMULS = frozenset(["dot_general", "conv_general_dilated", "ragged_dot_general"])

# Rounding commutes with these, so running them narrow adds no error. Broadcasts and gathers are
# not here, because their derivatives are sums.
MOVES = frozenset(
    """reshape squeeze transpose rev slice split unstack dynamic_slice concatenate stack pad copy
    stop_gradient name sharding_constraint reshard select_n max min neg abs
    reduce_window_max""".split()
)

# These run in float32, inside one fused kernel, but don't magnify the rounding of an operand.
TOLERANT = frozenset(
    """add add_any sub mul div broadcast_in_dim tile gather dynamic_update_slice clamp integer_pow
    square one_minus_square tanh logistic erf erfc""".split()
)

COMPARISONS = frozenset("eq ne lt le gt ge".split())

# Why the others stay in float32.
FRAGILE = {
    primitive: reason
    for reason, primitives in {
        "exponential": "exp exp2 expm1 sinh cosh",
        "logarithm": "log log2 log1p",
        "power": "pow sqrt rsqrt cbrt integer_pow square",
        "angle": "sin cos tan",
        "reduction": """reduce reduce_sum reduce_prod reduce_max reduce_min reduce_window
            reduce_window_sum cumsum cumprod cumlogsumexp argmax argmin psum psum_invariant""",
        "accumulator": "scatter-add scatter-sub scatter-mul",
        "linear algebra": """cholesky eig eigh geqrf householder_product lu qr schur svd
            triangular_solve tridiagonal_solve custom_linear_solve""",
        "FFT": "fft",
    }.items()
    for primitive in primitives.split()
}

# Their derivatives hold on to an array as large as their operand.
NONLINEAR = frozenset(
    """mul div integer_pow square tanh logistic erf erfc exp exp2 expm1 log log1p pow sqrt rsqrt
    sin cos max min abs select_n custom_jvp_call""".split()
)

# Cheaper to run again in the backward pass than to keep what they computed.
CHEAP = (
    (MOVES - {"name", "reduce_window_max", "sharding_constraint", "reshard"})
    | (TOLERANT - {"gather", "dynamic_update_slice"})
    | COMPARISONS
    | NONLINEAR
    | frozenset("jit reduce_sum reduce_max reduce_min convert_element_type iota".split())
    | frozenset("is_finite sign and or not".split())
)

# A narrow value can pass into and out of these. Loops, branches and the rest keep their types.
PLAIN_CALLS = frozenset(["jit", "remat2", "call", "closed_call", "eval_jaxpr"])

# The results of these say nothing of the size of their operands.
SCRAMBLES = frozenset(["bitcast_convert_type", "sin", "cos"])
