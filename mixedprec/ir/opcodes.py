"""HLO opcodes, and the opcode of each JAX primitive."""

# Numbered as in TensorFlow 1.15 and 2.0, the last releases with the pass. Never reorder.
XLA_OPCODES: tuple[str, ...] = tuple(
    """
    abs add add-dependency after-all all-reduce all-to-all atan2 batch-norm-grad
    batch-norm-inference batch-norm-training bitcast bitcast-convert broadcast call ceil cholesky
    clamp collective-permute count-leading-zeros compare complex concatenate conditional constant
    convert convolution copy copy-done copy-start cosine custom-call divide domain dot
    dynamic-slice dynamic-update-slice exponential exponential-minus-one fft floor fusion gather
    get-dimension-size get-tuple-element imag infeed iota is-finite log log-plus-one and not or
    xor map maximum minimum multiply negate outfeed pad parameter partition-id popcnt power real
    recv recv-done reduce reduce-precision reduce-window remainder replica-id reshape reverse rng
    rng-get-and-update-state round-nearest-afz rsqrt scatter select select-and-scatter send
    send-done shift-left shift-right-arithmetic shift-right-logical sign sine slice sort sqrt
    subtract tanh trace transpose triangular-solve tuple tuple-select while
    """.split()
)

CALLS = frozenset(
    """
    jit remat2 remat_opt call closed_call eval_jaxpr composite custom_jvp_call custom_vjp_call
    custom_jvp_call_jaxpr custom_vmap_call custom_linear_solve linear_call shard_map run_state
    call_hi_primitive call_hi_primitive_linearized xla_metadata_call program_order core_map
    custom_partitioning call_exported
    """.split()
)
CONTROL_FLOW = CALLS | {"while", "scan", "cond", "conditional"}
MATMUL_OPCODES = ("dot", "convolution")

_PRIMITIVES_BY_OPCODE = {
    "abs": "abs",
    "acos": "acos acospi",
    "acosh": "acosh",
    "add": "add add_any addupdate accum_grad_in_ref fma fmuladd",
    "after-all": "after_all create_token",
    "all-gather": """all_gather all_gather_invariant all_gather_reduced all_gather_start
        all_gather_reduced_start all_gather_done""",
    "all-reduce": """psum psum_invariant pmax pmin pxor unreduced_psum unreduced_pmax
        unreduced_pmin psum_start psum_invariant_start unreduced_psum_start psum_done""",
    "all-to-all": "all_to_all all_to_all_start all_to_all_done",
    "and": "and",
    "asin": "asin asinpi",
    "asinh": "asinh",
    "atan2": "atan atanpi atan2 atan2pi",
    "atanh": "atanh",
    "bitcast-convert": "bitcast_convert_type",
    "broadcast": "broadcast_in_dim broadcast_to tile empty empty2 empty_ref zeros_like",
    "cbrt": "cbrt",
    "ceil": "ceil",
    "cholesky": "cholesky",
    "clamp": "clamp",
    "collective-broadcast": "pbroadcast pbroadcast_dynamic pbroadcast_start pbroadcast_done",
    "collective-permute": "ppermute ppermute_start ppermute_done",
    "compare": "eq ne lt le gt ge eq_to le_to lt_to",
    "complex": "complex conj",
    "concatenate": "concatenate stack",
    "convert": "convert_element_type to_edtype from_edtype",
    "convolution": "conv_general_dilated",
    # These hand a value on unchanged.
    "copy": """copy stop_gradient name stage tie device_put sharding_constraint reshard relayout
        layout_constraint with_memory_space_constraint pvary preduced reduced_vary_cast
        reduced_vary_cast_p vary_unreduced_cast vary_unreduced_cast_p new_ref freeze free_ref
        pin unpin xla_metadata_value create_linear""",
    "cosh": "cosh",
    "cosine": "cos cospi",
    "count-leading-zeros": "clz",
    # Library routines, special functions and host calls: no one instruction computes them.
    "custom-call": """bessel_i0e bessel_i1e digamma lgamma polygamma zeta erfc erf_inv igamma
        igammac igamma_grad_a regularized_incomplete_beta nextafter polynomial cholesky_update
        eig eigh geqp3 geqrf hessenberg householder_product lu lu_pivots_to_permutation ormqr qr
        schur svd tridiagonal tridiagonal_solve ffi_call pure_callback io_callback debug_callback
        debug_print check inspect_sharding dce_sink shape_assertion unreachable custom_lin
        cudnn_fusion pallas_call""",
    "divide": "div",
    "dot": """dot_general dot_general_ext ragged_dot_general scaled_dot scaled_matmul
        scaled_matmul_wrapper symmetric_product dot_product_attention_fwd
        dot_product_attention_bwd dot_product_attention_fwd_wrapper
        dot_product_attention_bwd_wrapper dot_product_attention_fp8_fwd
        dot_product_attention_fp8_bwd dot_product_attention_fp8_fwd_wrapper
        dot_product_attention_fp8_bwd_wrapper""",
    "dynamic-slice": "dynamic_slice get",
    "dynamic-update-slice": """dynamic_update_slice swap dynamic_update_slice_async_start
        dynamic_update_slice_async_done""",
    "erf": "erf",
    "exponential": "exp exp2",
    "exponential-minus-one": "expm1 exp2m1",
    "fft": "fft",
    "floor": "floor",
    "gather": "gather",
    "get-dimension-size": "dimension_size dim_as_value",
    "imag": "imag",
    "iota": "iota iota_2x32_shape",
    "is-finite": "is_finite",
    "log": "log log2",
    "log-plus-one": "log1p log2p1",
    "logistic": "logistic",
    "maximum": "max",
    "minimum": "min",
    "multiply": "mul mulhi square integer_pow one_minus_square fma fmuladd",
    "negate": "neg",
    "not": "not",
    "opt-barrier": "optimization_barrier",
    "or": "or",
    "pad": "pad",
    "partition-id": "axis_index platform_index",
    "popcnt": "population_count",
    "power": "pow",
    "ragged-all-to-all": "ragged_all_to_all",
    "ragged-dot": "ragged_dot_general",
    "real": "real",
    "recv": "precv",
    "reduce": """reduce reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or
        reduce_xor argmax argmin""",
    "reduce-precision": "reduce_precision",
    "reduce-scatter": """reduce_scatter pmax_scatter pmin_scatter unreduced_reduce_scatter
        reduce_scatter_start unreduced_reduce_scatter_start reduce_scatter_done""",
    "reduce-window": """reduce_window reduce_window_sum reduce_window_max reduce_window_min
        select_and_gather_add cumsum cumprod cummax cummin cumlogsumexp""",
    "remainder": "rem",
    "reshape": "reshape squeeze",
    "reverse": "rev",
    "rng": """rng_uniform random_gamma random_gamma_grad random_poisson random_seed random_split
        random_fold_in random_clone random_wrap random_unwrap""",
    "rng-bit-generator": """rng_bit_generator random_bits raw_bits threefry2x32 threefry4x32
        philox2x32 philox4x32""",
    "round-nearest-afz": "round",
    "round-nearest-even": "round",
    "rsqrt": "rsqrt",
    "scatter": "scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max",
    "select": "select_n",
    "select-and-scatter": "select_and_scatter select_and_scatter_add",
    "send": "psend",
    "shift-left": "shift_left",
    "shift-right-arithmetic": "shift_right_arithmetic",
    "shift-right-logical": "shift_right_logical",
    "sign": "sign",
    "sine": "sin sinpi",
    "sinh": "sinh",
    "slice": "slice split unstack",
    "sort": "sort top_k approx_top_k",
    "sqrt": "sqrt",
    "subtract": "sub one_minus_square",
    "tan": "tan tanpi",
    "tanh": "tanh",
    "topk": "top_k approx_top_k",
    "transpose": "transpose",
    "triangular-solve": "triangular_solve",
    "xor": "xor",
}

PRIMITIVE_OPCODES: dict[str, tuple[str, ...]] = {}
for _opcode, _primitives in _PRIMITIVES_BY_OPCODE.items():
    for _primitive in _primitives.split():
        PRIMITIVE_OPCODES[_primitive] = (*PRIMITIVE_OPCODES.get(_primitive, ()), _opcode)

OPCODE_NAMES = frozenset({*XLA_OPCODES, *_PRIMITIVES_BY_OPCODE, *PRIMITIVE_OPCODES, *CONTROL_FLOW})
