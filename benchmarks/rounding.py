"""Times `round_to` beside a jitted `x + 1`, gfloat, pychop, Qwix and torchao.

Peers run under `jax.jit` or `torch.compile`, except torchao's MX formats: torch.compile has no CPU
type for their scales. A peer that is not installed is skipped.
"""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from harness import Row, parse_options, race, show

import mixedprec as mp

SIZES = (2**10, 2**16, 2**22, 2**24)
Call = Callable[[], Any]


class Case(NamedTuple):
    format: str
    rounding: str = "nearest_even"
    scaling: str | None = None

    def __str__(self) -> str:
        return " ".join(filter(None, self))


CASES = (
    Case("float8_e5m2"),
    Case("float8_e4m3fn"),
    Case("bfloat16"),
    Case("float8_e5m2", "nearest_away"),
    Case("float8_e5m2", "toward_zero"),
    Case("float8_e5m2", "up"),
    Case("float8_e5m2", "odd"),
    Case("float8_e5m2", "stochastic"),
    Case("bfloat16", "stochastic"),
    Case("mxfp8_e4m3"),
    Case("mxfp4"),
    Case("nvfp4"),
    Case("int8", scaling="channel"),
)


def ours(case: Case, x: jax.Array) -> Call:
    key = jax.random.key(0)
    format, rounding, scaling = case
    return lambda: mp.round_to(x, format, rounding=rounding, scaling=scaling, key=key)


def gfloat_call(case: Case, x: jax.Array) -> Call | None:
    import gfloat
    from gfloat import formats

    info = {
        "float8_e5m2": formats.format_info_ocp_e5m2,
        "float8_e4m3fn": formats.format_info_ocp_e4m3,
        "bfloat16": formats.format_info_bfloat16,
    }.get(case.format)
    mode = {
        "nearest_even": gfloat.RoundMode.TiesToEven,
        "nearest_away": gfloat.RoundMode.TiesToAway,
        "toward_zero": gfloat.RoundMode.TowardZero,
        "up": gfloat.RoundMode.TowardPositive,
        "stochastic": gfloat.RoundMode.StochasticFastest,
    }.get(case.rounding)
    if info is None or mode is None:
        return None  # Its block formats are a Python loop over elements.

    def stochastic(x: jax.Array, key: jax.Array) -> Any:
        bits = jax.random.bits(key, x.shape, jnp.uint16)
        return gfloat.round_ndarray(info, x, mode, srbits=bits, srnumbits=16)

    if case.rounding == "stochastic":
        return functools.partial(jax.jit(stochastic), x, jax.random.key(0))
    return functools.partial(jax.jit(lambda x: gfloat.round_ndarray(info, x, mode)), x)


def pychop_call(case: Case, x: jax.Array) -> Call | None:
    from pychop.jx.lightchop import LightChop_

    if case.format not in ("float8_e5m2", "bfloat16"):
        return None  # It has IEEE-style formats, and its block formats are a loop over blocks.
    format = mp.Format(case.format)
    modes = {"nearest_even": 1, "up": 2, "toward_zero": 4, "stochastic": 5, "nearest_away": 8}
    chop = LightChop_(format.exponent_bits, format.mantissa_bits, modes.get(case.rounding, 9))

    def stochastic(x: jax.Array, key: jax.Array) -> Any:
        chop.rng_key = key
        return chop(x)

    if case.rounding == "stochastic":
        return functools.partial(jax.jit(stochastic), x, jax.random.key(0))
    return functools.partial(jax.jit(chop), x)


def qwix_call(case: Case, x: jax.Array) -> Call | None:
    import qwix

    qtype = {"mxfp8_e4m3": "mxfp8", "mxfp4": "mxfp4", "nvfp4": "nvfp4", "int8": "int8"}
    if case.format not in qtype:
        return None
    block = mp.Format(case.format).block_size
    options: dict[str, Any] = {"channelwise_axes": [0], "tiled_axes": {1: block} if block else {}}

    def round_trip(x: jax.Array) -> Any:
        return qwix.dequantize(qwix.quantize(x, qtype[case.format], **options))

    return functools.partial(jax.jit(round_trip), x)


def torchao_call(case: Case, x: jax.Array) -> Call | None:
    import torch
    from torchao.optim.quant_utils import _fp32_to_bf16_sr
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    def compiled(fun: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(fun, dynamic=False)

    def nvfp4(x: Any) -> Any:
        scale = per_tensor_amax_to_scale(x.abs().max())
        return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale).dequantize(torch.float32)

    torch.compiler.reset()  # Past a few shapes for one function, it would stop compiling.
    tensor = torch.tensor(np.array(x))
    if case == Case("bfloat16", "stochastic"):
        return functools.partial(compiled(lambda x: _fp32_to_bf16_sr(x).float()), tensor)
    if case == Case("nvfp4"):
        return functools.partial(compiled(nvfp4), tensor)
    dtype = {"mxfp8_e4m3": torch.float8_e4m3fn, "mxfp4": torch.float4_e2m1fn_x2}.get(case.format)
    if dtype is None:
        return None
    return lambda: MXTensor.to_mx(tensor, dtype, 32).dequantize(torch.float32)


PEERS = {"gfloat": gfloat_call, "pychop": pychop_call, "qwix": qwix_call, "torchao": torchao_call}


def target(case: Case, peer: str, size: int) -> str:
    if case.rounding == "stochastic":
        return "" if peer == "x + 1" else "<= 0.25"
    if case.format.startswith("mx"):
        return "" if peer == "x + 1" else "<= 0.5"
    if case.format == "nvfp4" or case.scaling:
        return ""
    if peer == "x + 1":
        return "<= 1.25"
    return "<= 0.333" if (peer, case.rounding, size) == ("gfloat", "nearest_even", 2**22) else ""


def sample(size: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal((size // 1024, 1024), np.float32))


def rows(options: mp.CachingCompilerOptions) -> Iterator[Row]:
    """A row for each size, case and peer. No cache option bears on them."""
    peers = {name: build for name, build in PEERS.items() if importlib.util.find_spec(name)}
    for name in PEERS:
        if name not in peers:
            print(f"{name} is not installed: skipping it")
    add_one = jax.jit(lambda x: x + 1)
    for size in SIZES:
        x = sample(size)
        for case in CASES:
            rivals = {name: call for name, build in peers.items() if (call := build(case, x))}
            rivals = {"x + 1": functools.partial(add_one, x), **rivals}
            times = race({"ours": ours(case, x), **rivals}, seconds=0.5)
            for peer in rivals:
                label = f"{case}, 2^{size.bit_length() - 1}"
                yield Row(label, peer, times["ours"], times[peer], target(case, peer, size))


if __name__ == "__main__":
    show(rows(parse_options(__doc__)))
