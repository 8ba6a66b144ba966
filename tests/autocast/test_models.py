"""A whole transformer and a whole convolutional net."""

import re

import autocast_models as models
import jax
import numpy as np
import optax
import pytest
from autocast_helpers import error

import mixedprec as mp

ELEMENTS = {"bf16": {"bf16"}, "fp16": {"f16"}, "fp8": {"f8E4M3FN", "f8E5M2", "bf16"}}
MATMUL = re.compile(r"stablehlo\.(?:dot_general|convolution).*x(\w+)>, .*x(\w+)>\) -> .*x(\w+)>")


@pytest.fixture(params=models.MODELS)
def model(request):
    loss, make_params, sample = models.MODELS[request.param]
    return loss, make_params(), sample(np.random.default_rng(0))


@pytest.mark.parametrize("dtype", ELEMENTS)
def test_every_matmul_of_a_training_step_is_narrow_on_cuda(model, dtype):
    loss, params, batch = model
    optimizer = optax.sgd(0.1)

    def matmuls(step):
        traced = jax.jit(step).trace(params, optimizer.init(params), batch)
        assert {leaf.dtype.name for leaf in jax.tree.leaves(traced.out_info)} == {"float32"}
        return MATMUL.findall(traced.lower(lowering_platforms=("cuda",)).as_text())

    plain = models.training_step(loss, optimizer)
    outside = models.training_step(mp.autocast(loss, dtype=dtype), optimizer)
    count = len(matmuls(plain))
    for found in matmuls(outside), matmuls(mp.autocast(plain, dtype=dtype)):
        assert len(found) == count > 0
        assert all({a, b} <= ELEMENTS[dtype] and result == "f32" for a, b, result in found)


def test_bfloat16_saves_at_most_six_tenths_of_the_bytes(model):
    loss, *args = model
    saved_bytes = models.saved_bytes
    assert saved_bytes(mp.autocast(loss, dtype="bf16"), *args) <= 0.6 * saved_bytes(loss, *args)


def test_a_transformers_gradients_are_right_and_as_lean_in_both_orders():
    shape = models.SMALL._replace(layers=1)
    args = models.transformer_params(shape), models.text(np.random.default_rng(0))
    loss = models.transformer_loss
    expected = jax.jit(jax.grad(loss))(*args)
    scratch = []
    for fun in jax.grad(mp.autocast(loss, dtype="bf16")), mp.autocast(jax.grad(loss), dtype="bf16"):
        compiled = jax.jit(fun).lower(*args).compile()
        assert error(compiled(*args), expected) < 2e-2
        scratch.append(compiled.memory_analysis().temp_size_in_bytes)
    assert scratch[1] <= 1.1 * scratch[0]
