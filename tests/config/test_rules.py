import pytest

from mixedprec.config import (
    Config,
    ConfigError,
    HloReducePrecisionOptions,
    Location,
    Selector,
    load_config,
    parse_rules,
)
from mixedprec.formats import ROUNDING_MODES, Rounder


def rule(**fields):
    return parse_rules(load_config(HloReducePrecisionOptions(**{"opcodes": ["dot"], **fields})))[0]


@pytest.mark.parametrize(
    ("selector", "selected"),
    [
        (Selector(), "abcd"),
        (Selector(opcodes=frozenset({"dot"})), "abd"),
        (Selector(opcodes=frozenset({"mul"})), "c"),
        (Selector(substrings=("gate",)), "abc"),
        (Selector(substrings=("Gate",)), ""),
        (Selector(regexes=(r"\bgate\b",)), "ac"),
        (Selector(substrings=("gate",), excludes=("gate_proj",)), "ac"),
        (Selector(substrings=("head",), regexes=("proj/",)), "bd"),
        (Selector(opcodes=frozenset({"dot"}), substrings=("gate/",)), "a"),
        (Selector(phase="forward"), "abc"),
        (Selector(phase="backward"), "d"),
    ],
)
def test_the_matcher(selector, selected):
    ops = {
        "a": ("mlp/gate/dot_general", {"dot", "dot_general"}, False),
        "b": ("mlp/gate_proj/dot_general", {"dot", "dot_general"}, False),
        "c": ("mlp/gate/mul", {"multiply", "mul"}, False),
        "d": ("head/dot_general", {"dot", "dot_general"}, True),
    }
    assert "".join(key for key, op in ops.items() if selector.matches(*op)) == selected


def test_names_alone_mean_any_opcode():
    assert rule(format="float16", opcodes=[], opname_regex="a").selector == Selector(regexes=("a",))


def test_every_rounding_mode_has_its_enum():
    assert len(HloReducePrecisionOptions.Rounding.keys()) == len(ROUNDING_MODES)
    for mode in ROUNDING_MODES:
        expected = Rounder.of("float16", rounding=mode)
        assert rule(format="float16", rounding=mode.upper()).rounder == expected


@pytest.mark.parametrize(
    ("fields", "scaling"),
    [
        ({"scaling": "TENSOR"}, "tensor"),
        ({"scaling": "CHANNEL"}, "channel"),
        ({"scaling": "BLOCK", "block_size": 16}, 16),
        ({"block_size": 16}, 16),
    ],
)
def test_the_gradient_shares_the_rules_modes(fields, scaling):
    modes = {"rounding": "up", "overflow": "saturate", "scaling": scaling}
    expected = Rounder.of("int8", gradient=Rounder.of("float8_e5m2", **modes), **modes)
    fields = fields | {"rounding": "UP", "overflow": "SATURATE"}
    assert rule(format="int8", gradient_format="float8_e5m2", **fields).rounder == expected


def test_a_block_gradient_format_keeps_its_own_scaling():
    rounder = rule(format="int8", scaling="TENSOR", gradient_format="mxfp4").rounder
    assert rounder.gradient == Rounder.of("mxfp4")


def test_bit_counts_take_a_gradient_format():
    rounder = rule(exponent_bits=8, mantissa_bits=0, gradient_format="float16").rounder
    assert rounder == Rounder.xla(8, 0, gradient=Rounder.of("float16"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "no precision"),
        ({"format": "float16", "opcodes": []}, "names no ops"),
        ({"format": "float16", "mantissa_bits": 0}, "both"),
        ({"format": "e4m3"}, "float8_e4m3fn"),
        ({"exponent_bits": 5}, "needs mantissa_bits"),
        ({"mantissa_bits": 5}, "exponent_bits must be"),
        ({"exponent_bits": 12, "mantissa_bits": 5}, "from 1 to 11"),
        ({"exponent_bits": 5, "mantissa_bits": 2, "rounding": "UP"}, "rounding needs a format"),
        ({"format": "float16", "gradient_format": "bflaot16"}, "gradient_format: .*bfloat16"),
        ({"format": "int8", "scaling": "BLOCK"}, "needs a block_size"),
        ({"format": "int8", "scaling": "TENSOR", "block_size": 4}, "only with scaling: BLOCK"),
        ({"format": "mxfp4", "scaling": "TENSOR"}, "own scale"),
        ({"format": "float16", "opname_regex": "("}, "opname_regex"),
        ({"format": "float16", "exclude_opname_substrings": [""]}, "empty string"),
        ({"format": "float16", "opcodes_to_suffix": [100]}, "end at 99"),
        ({"format": "float16", "location": 9}, "none of OP_INPUTS"),
        ({"format": "float16", "opcodes": ["matmul"]}, "Did you mean 'dot'"),
    ],
)
def test_bad_rules(fields, message):
    with pytest.raises(ConfigError, match=message):
        rule(**fields)


def test_a_rule_is_hashable_and_prints_on_one_line():
    fields = {"format": "float16", "exclude_opname_substrings": ["head"], "phase": "FORWARD"}
    assert len({rule(**fields), rule(**fields, opcodes=["DOT"])}) == 1
    assert str(rule(**fields)) == "OP_INPUTS of dot except 'head' in the forward pass to float16"


def test_field_numbers_never_change():
    def numbers(message):
        return " ".join(f"{field.name}={field.number}" for field in message.fields)

    assert numbers(HloReducePrecisionOptions.DESCRIPTOR) == (
        "location=1 exponent_bits=2 mantissa_bits=3 opcodes_to_suffix=4 "
        "opname_substrings_to_suffix=5 opcodes=100 format=101 rounding=102 overflow=103 "
        "scaling=104 block_size=105 gradient_format=106 opname_regex=107 "
        "exclude_opname_substrings=108 phase=109 optional=110"
    )
    assert numbers(Config.DESCRIPTOR) == (
        "hlo_reduce_precision_options=80 policy=1000 backend=1001 training_type=1002 "
        "inference_type=1003 caching_compiler_options=1004"
    )
    locations = HloReducePrecisionOptions.Location.items()
    assert [(location.name, location.value) for location in Location] == locations


def test_a_flag_read_from_a_file_may_keep_its_bom_and_line_end():
    assert load_config("\ufeffOP_OUTPUTS=5,10:dot\r\n") == load_config("OP_OUTPUTS=5,10:dot")
