import collections
import inspect
import math

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from helpers import normal
from jax import lax
from workloads import random_tokens, transformer_loss, transformer_params

import mixedprec as mp
from mixedprec.analysis.profiling.ledger import Ledger


def row(report, name):
    (found,) = (each for each in report.rows if each.name == name)
    return found


def test_an_overflowing_dot_is_named_with_its_line():
    def f(x):
        with jax.named_scope("scores"):
            return x @ x

    report = mp.profile(f, (jnp.full(128, 32.0),))
    first = report.first_overflow
    assert (first.name, first.opcode, first.max) == ("scores/dot_general", "dot", 131072)
    assert first.source == f"{__file__}:{inspect.getsourcelines(f)[1] + 2}"
    assert first.iteration is None and report.first_nan is None and report.rows[0] == first
    assert "131,072 > 65,504" in str(report)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_an_overflow_is_reported_though_the_result_is_finite(dtype):
    first = mp.profile(lambda x: 1 / (x * x), (jnp.array(300, dtype),)).first_overflow
    assert (first.name, first.overflow, first.dtype) == ("mul", 1, jnp.dtype(dtype).name)


LOOPS = {
    "scan": lambda x: lax.scan(lambda c, _: (c * 100, None), x, length=6)[0],
    "while": lambda x: lax.while_loop(lambda s: s[0] < 6, lambda s: (s[0] + 1, s[1] * 100), (0, x)),
    "jit and remat": lambda x: lax.fori_loop(
        0, 6, lambda _, c: jax.remat(jax.jit(lambda c: c * 100))(c), x
    ),
    "vmapped while": lambda x: jax.vmap(
        lambda n: lax.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * 100), (0.0, x))
    )(jnp.array([6.0, 6.0])),
    "cond in scan": lambda x: lax.fori_loop(
        0, 6, lambda i, c: lax.cond(i < 9, lambda: c * 100, lambda: c / 7), x
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_names_the_multiply_and_the_iteration(name, checks):
    report = mp.profile(LOOPS[name], (1.0,))
    first = report.first_overflow
    assert (first.opcode, first.iteration, first.overflow) == ("multiply", 2, 4 / 6)
    assert (first.min, first.max) == (100, np.float32(1e12))
    assert all(each.opcode != "divide" for each in report.rows)


def test_first_means_first_in_time():
    def step(carry, _):
        with jax.named_scope("slow"):
            a = carry[0] * 10
        with jax.named_scope("fast"):
            b = lax.fori_loop(0, 2, lambda _, b: b * 10, carry[1])
        return (a, b), None

    report = mp.profile(lambda x: lax.scan(step, (x, x), length=9), (1.0,))
    assert (report.first_overflow.name, report.first_overflow.iterations) == ("fast/mul", (2, 0))
    assert row(report, "slow/mul").iterations == (4,)


def test_the_test_of_a_while_loop_is_seen():
    report = mp.profile(
        lambda x: lax.while_loop(lambda x: x * x < 1e6, lambda x: x + 200, x), (0.0,)
    )
    assert (report.first_overflow.name, report.first_overflow.iteration) == ("mul", 2)


def test_the_backward_pass_of_a_scan():
    def f(x):
        with jax.named_scope("grow"):
            return lax.scan(lambda c, _: (c * 100, None), x, length=5)[0]

    first = mp.profile(jax.grad(f), (1e-7,)).first_overflow
    assert (first.name, first.phase, first.iteration) == ("grow/mul", "backward", 2)


@pytest.mark.parametrize(
    "name",
    ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e3m4"],
)
def test_shares_are_those_of_a_real_cast(name):
    dtype = getattr(ml_dtypes, name, np.float16)
    info = ml_dtypes.finfo(dtype)
    step = 2.0 ** (math.frexp(float(info.max))[1] - 1 - info.nmant)
    ties = np.float32([float(info.max) + step / 2, float(info.smallest_subnormal) / 2])
    spread = normal(5000) * 2.0 ** np.random.default_rng(0).integers(-40, 30, 5000)
    x = np.concatenate(
        [ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), spread, [0, np.nan, np.inf]]
    )
    x = x.astype(np.float32)
    with np.errstate(all="ignore"):
        cast = x.astype(dtype).astype(np.float32)
    (found,) = mp.profile(lambda x: x, (x,), name).rows
    finite = x[np.isfinite(x)]
    assert found.overflow == pytest.approx((~np.isfinite(cast) & ~np.isnan(x)).mean(), rel=1e-12)
    assert found.underflow == ((cast == 0) & (x != 0)).mean()
    assert found.nan == pytest.approx(1 / x.size, rel=1e-12)
    assert (found.min, found.max) == (finite.min(), finite.max())
    assert found.smallest == abs(finite[finite != 0]).min()


def test_the_histogram_is_exact_for_a_small_array_and_near_for_a_large_one():
    for size, tolerance in ((2000, 1e-12), (200_000, 0.03)):
        x = normal(size // 10, 10) * np.float32([1000] + [1] * 9)
        counts = collections.Counter(np.frexp(x.ravel())[1] - 1)
        (found,) = mp.profile(lambda x: x, (x,)).rows
        for exponent, count in counts.items():
            assert found.histogram.get(exponent, 0) == pytest.approx(count / size, abs=tolerance)


def test_other_types():
    def f(z, half, empty, count):
        return z + z, half * 2, empty - 1, count + 1

    args = np.complex64([1 + 4e4j, 2 - 3j]), jnp.bfloat16([-3, 1e-9]), np.ones((0, 2)), np.int32(1)
    report = mp.profile(f, args)
    assert (row(report, "add").overflow, row(report, "add").min) == (0.25, -6)
    assert (row(report, "mul").underflow, row(report, "mul").min) == (0.5, -6)
    with jax.enable_x64(True):
        report = mp.profile(
            lambda x, y: (lax.fori_loop(0, 3, lambda _, x: x * x, x), -y),
            (1e10, args[1]),
            "float32",
        )
    assert (report.first_overflow.iteration, report.first_overflow.max) == (
        1,
        (1e10**2) ** 2 * (1e10**2) ** 2,
    )
    assert row(report, "neg").max == 3


CAUSAL = np.tri(4, dtype=bool)
MASKINGS = {
    "where": lambda s, bias: jnp.where(CAUSAL, s, -jnp.inf),
    "where, finite": lambda s, bias: jnp.where(CAUSAL, s, jnp.finfo(s.dtype).min) / 2,
    "product": lambda s, bias: s + (1 - jnp.tri(4)) * -1e9,
    "triu": lambda s, bias: s + jnp.triu(jnp.full((4, 4), -1e9), 1),
    "constant": lambda s, bias: s + np.where(CAUSAL, 0, -1e9),
    "argument": lambda s, bias: s + bias,
    "minus one": lambda s, bias: s + (jnp.tri(4) - 1) * 1e9,
    "subtracted": lambda s, bias: s - 1e5 * (1 - jnp.tri(4)),
    "negated later": lambda s, bias: s + (1 - jnp.tri(4)) * 1e9 * -1,
    "combined": lambda s, bias: s + (1 - jnp.minimum(jnp.tri(4) + jnp.eye(4), 1)) * -1e9,
    "indexed": lambda s, bias: s.at[:, 0].add(-1e9),
    "ref": lambda s, bias: jax.new_ref(jnp.where(CAUSAL, s, -jnp.inf))[...],
    "log": lambda s, bias: s + jnp.log(jnp.tri(4)),
    "online": lambda s, bias: (
        s - lax.scan(lambda m, r: (jnp.maximum(m, r), jnp.exp(m - r)), jnp.full(4, -jnp.inf), s)[0]
    ),
}


@pytest.mark.parametrize("name", MASKINGS)
def test_a_mask_is_no_overflow(name):
    def f(s, bias):
        return jnp.exp(jax.nn.log_softmax(MASKINGS[name](s, bias))).var()

    report = mp.profile(f, (normal(4, 4), np.float32(np.where(CAUSAL, 0, -1e9))))
    assert report.first_overflow is None and report.first_nan is None
    assert any(each.masked for each in report.rows if each.name != "bias" or name == "argument")
    assert not any(each.overflow or each.nan for each in report.rows)


@pytest.mark.parametrize(
    ("f", "name"),
    [
        (lambda s: s * -1e9, "mul"),
        (lambda s: s - jnp.full(4, 1e9), "sub"),
        (lambda s: jnp.where(CAUSAL, s, -jnp.inf) * 1e4 * 1e4, "mul"),
        (lambda s: jnp.where(CAUSAL, s, -1e9).sum(), "reduce_sum"),
        (lambda s: jnp.exp(100 * s), "exp"),
        (lambda s: jnp.log(jax.nn.sigmoid(jnp.sign(s) * 200)), "log"),
        (lambda s: (s > 0) * 1e5, "mul"),
        (jax.grad(lambda s: (s * 1e-3).sum() * 65536.0), "mul"),
        (lambda s: s + np.float32([0, 1e5, 0, 0]), "add"),
        (lambda s: jnp.concatenate([s, normal(4, 4) * 1e6]), "concatenate"),
    ],
)
def test_an_overflow_is_no_mask(f, name):
    assert mp.profile(f, (normal(4, 4),)).first_overflow.name == name


def test_a_mask_in_a_loop_is_not_blamed_for_a_later_overflow():
    def step(x, _):
        return x * 100 * jax.nn.softmax(jnp.where(CAUSAL, x, -jnp.inf)).max(), None

    report = mp.profile(lambda x: lax.scan(step, x, length=5), (np.ones((4, 4), "f4"),))
    assert (report.first_overflow.name, report.first_overflow.iteration) == ("mul", 2)


@pytest.mark.parametrize("start", [-np.inf, -1e9])
def test_a_carry_that_starts_as_a_mask_can_overflow(start):
    def best_path(scores):
        return lax.scan(lambda c, s: (jnp.maximum(c + 3e4, s), None), jnp.full(2, start), scores)

    first = mp.profile(best_path, (np.ones((8, 2), "f4"),)).first_overflow
    assert (first.name, first.iteration, first.overflow, first.masked) == ("add", 3, 5 / 8, 1 / 8)


@pytest.mark.parametrize("dtype", ["fp16", "fp8", "int8"])
def test_a_scaled_matmul_shows_its_true_result(dtype):
    def loss(w, x):
        def step(x, _):
            with jax.named_scope("layer"):
                return jnp.tanh(x @ w), None

        image = lax.scan(step, x, length=2)[0][None, None]
        return lax.conv(image, w[None, None, :2, :2], (1, 1), "SAME").sum() * 1e-3

    narrow = mp.autocast(loss, dtype=dtype)
    w, x = np.full((8, 8), 0.125, "f4"), np.ones((4, 8), "f4")
    assert mp.profile(jax.grad(narrow), (w, x)).first_overflow is None
    assert mp.profile(jax.vmap(narrow, (None, 0)), (w, np.stack([x, x]))).first_overflow is None
    first = mp.profile(narrow, (w * 512, x * 256)).first_overflow
    assert (first.name, first.iteration) == ("layer/dot_general", 0)
    assert first.max == pytest.approx(8 * 64 * 256, rel=1e-6)


def test_the_first_nan():
    report = mp.profile(lambda x: jnp.sqrt(x - 1).sum(), (np.float32([0, 2]),))
    assert (report.first_nan.name, report.first_nan.nan) == ("sqrt", 0.5)


def test_more_batches_of_any_shape():
    batches = iter([(np.full(2, 2.0),), (np.float32([1, 1, 1, 300]),)])
    first = mp.profile(jnp.square, (np.ones(2),), batches=batches).first_overflow
    assert (first.batch, first.overflow, first.min, first.max) == (2, 1 / 8, 1, 90000)


def test_a_training_step_is_clean_and_keeps_its_arguments():
    params = transformer_params(layers=1, width=16)
    step = jax.jit(jax.grad(transformer_loss), donate_argnums=0)
    report = mp.profile(step, (params, random_tokens(2)))
    assert report.first_overflow is None and report.first_nan is None
    assert {each.phase for each in report.rows if "mlp" in each.name} == {"forward", "backward"}
    assert row(report, "params['head']").max == params["head"].max()


def test_effects_happen_once():
    seen = []
    mp.profile(
        lambda x: lax.fori_loop(
            0, 3, lambda i, x: (jax.debug.callback(seen.append, i), x * 2)[1], x
        ),
        (1.0,),
    )
    jax.effects_barrier()
    assert seen == [0, 1, 2]


def test_a_long_loop_holds_no_activations():
    def f(x):
        return lax.fori_loop(0, 100_000, lambda _, x: x + 1, x)

    first = mp.profile(f, (np.zeros(8, "f4"),)).first_overflow
    assert (first.iteration, first.max) == (65519, 100_000)


def test_counts_go_past_32_bits():
    almost = Ledger.empty(1, 0)._replace(sums=Ledger.empty(1, 0).sums + np.uint32(2**32 - 1))
    total = almost.merge(almost).merge(almost)
    assert int(total.sums[0, 0]) + (int(total.carries[0, 0]) << 32) == 3 * (2**32 - 1)


def test_a_rounded_function_shows_its_roundings():
    f = mp.reduce_precision(lambda x: x * x, "OP_OUTPUTS=float16:multiply")
    assert row(mp.profile(f, (300.0,)), "round").overflow == 1


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: mp.profile(jnp.sin, (1.0,), "mxfp4"), ValueError, "sweep"),
        (lambda: mp.profile(jnp.sin, 1.0), TypeError, "tuple"),
        (lambda: mp.profile(jnp.sin, (1.0,), batches=[np.ones(2)]), TypeError, "Each batch"),
        (lambda: mp.profile(jnp.sin, (jax.ShapeDtypeStruct((), "f4"),)), TypeError, "real arrays"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("sized", [list, iter])
def test_many_batches_are_compiled_whole_and_give_the_same_report(sized, compiles):
    def f(x):
        return lax.fori_loop(0, 2, lambda _, y: y * x, x + 1)

    batches = sized([(np.float32([n / 16, 0]),) for n in range(1, 1000)])
    report = mp.profile(f, (np.zeros(2, "f4"),), batches=batches)
    x = np.arange(1000) / 16
    too_large = (x + 1) * x * x >= 65520
    first = report.first_overflow
    assert (first.name, first.batch, first.iteration) == ("mul", too_large.argmax(), 1)
    assert first.overflow == too_large.sum() / 4000 and row(report, "add").max == x[-1] + 1
    assert "jit(_run)" in compiles
