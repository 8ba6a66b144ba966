"""The results of XLA's original pass, bit for bit."""

import contextlib
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mixedprec as mp

DATA = json.loads((Path(__file__).parents[1] / "data/xla_pass/cases.json").read_text())

SIMPLE = {
    "negate": lax.neg,
    "add": lax.add,
    "subtract": lax.sub,
    "multiply": lax.mul,
    "divide": lax.div,
    "maximum": lax.max,
    "compare": lax.gt,
    "select": lax.select,
    "dot": lax.dot,
}


def decode(array):
    bits = np.array([int(word, 16) for word in array["bits"]], np.uint32)
    return bits.view(np.float32).reshape(array["shape"])


def evaluate(op, inputs, args):
    def branch(name):
        return lambda *xs: run(op[name], xs, op["scope"])[0]

    match op["op"]:
        case "parameter":
            return args[op["index"]]
        case "constant":
            return decode(op["value"])
        case "broadcast":
            return lax.broadcast(inputs[0], op["shape"])
        case "transpose":
            return lax.transpose(inputs[0], op["permutation"])
        case "reshape":
            return lax.reshape(inputs[0], op["shape"])
        case "reduce":
            return lax.reduce_sum(inputs[0], op["dimensions"])
        case "conditional":
            return lax.cond(inputs[0], branch("on_true"), branch("on_false"), *inputs[1:])
        case "while":
            return lax.while_loop(
                lambda state: state[0] < op["trip_count"],
                lambda state: (state[0] + 1, branch("body")(state[1], *inputs[1:])),
                (0, inputs[0]),
            )[1]
    return SIMPLE[op["op"]](*inputs)


def run(program, args, outer=""):
    values = {}
    for op in program["ops"]:
        scope = op["scope"].removeprefix(outer).strip("/")
        with jax.named_scope(scope) if scope else contextlib.nullcontext():
            values[op["id"]] = evaluate(op, [values[name] for name in op["operands"]], args)
    return [values[name] for name in program["results"]]


def test_there_are_sixty_cases():
    assert len(DATA["cases"]) == 60


@pytest.mark.parametrize("wrap", [mp.reduce_precision, mp.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("case", DATA["cases"], ids=lambda case: case["name"])
def test_case(case, wrap):
    program = DATA["programs"][case["program"]]
    rounded = wrap(lambda *args: run(program, args), config=case["flags"])
    results = rounded(*(jnp.asarray(decode(array)) for array in case["inputs"]))
    for result, array in zip(results, case["outputs"], strict=True):
        actual, expected = np.asarray(result), decode(array)
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(
            actual[numbers].view(np.uint32), expected[numbers].view(np.uint32)
        )
