"""What XLA wrote and what its flag meant, against files that XLA itself made."""

import json
from pathlib import Path

import pytest

from mixedprec.config import (
    Config,
    HloReducePrecisionOptions,
    Location,
    Rule,
    Selector,
    load_config,
    parse_rules,
    save_config,
)
from mixedprec.formats import Rounder

DATA = Path(__file__).parents[1] / "data" / "xla_pass"
FLAG = "OP_OUTPUTS=5,10:add,dot;foo,bar/baz"
RULE = Rule(
    location=Location.OP_OUTPUTS,
    selector=Selector(opcodes=frozenset({"add", "dot"}), substrings=("foo", "bar/baz")),
    rounder=Rounder.xla(5, 10),
)


def rules(source):
    return parse_rules(load_config(source))


@pytest.mark.parametrize("suffix", ["pb", "pbtxt"])
def test_serialised_rule_loads(suffix):
    path = DATA / f"reduce_precision_options.{suffix}"
    assert rules(path) == (RULE,)
    assert load_config(path) == load_config(FLAG)


@pytest.mark.parametrize("suffix", ["pb", "pbtxt"])
def test_a_saved_rule_is_what_xla_wrote(suffix, tmp_path):
    name = f"reduce_precision_options.{suffix}"
    save_config(load_config(FLAG).hlo_reduce_precision_options[0], tmp_path / name)
    assert (tmp_path / name).read_bytes() == (DATA / name).read_bytes()


def test_debug_options_load_without_their_other_fields():
    expected = load_config([FLAG, "OP_INPUTS=8,7:multiply,subtract"])
    assert load_config(DATA / "debug_options.pb") == expected
    assert load_config(Config.FromString((DATA / "debug_options.pb").read_bytes())) == expected


def test_every_opcode_number():
    for line in (DATA / "hlo_opcodes.tsv").read_text().splitlines():
        number, name = line.split("\t")
        options = HloReducePrecisionOptions(exponent_bits=5, opcodes_to_suffix=[int(number)])
        assert rules(options)[0].selector.opcodes == {name}


def test_xlas_whole_table_means_every_opcode():
    options = HloReducePrecisionOptions(exponent_bits=5, opcodes_to_suffix=range(100))
    assert rules(options)[0].selector == Selector()


def test_zeros_that_xla_omitted(tmp_path):
    (tmp_path / "rule.pb").write_bytes(bytes.fromhex("1008 220101"))
    (rule,) = rules(tmp_path / "rule.pb")
    assert (rule.location, rule.rounder) == (Location.OP_INPUTS, Rounder.xla(8, 0))


def test_every_recorded_flag_parses():
    recorded = json.loads((DATA / "cases.json").read_text())
    cases = recorded["cases"] if isinstance(recorded, dict) else recorded
    assert len(cases) == 60
    for case in cases:
        locations = [flag.partition("=")[0] for flag in case["flags"]]
        assert [rule.location.name for rule in rules(case["flags"])] == locations


@pytest.mark.parametrize(
    "flag",
    [
        f"--xla_reduce_precision={FLAG}",
        f'--xla_reduce_precision="{FLAG}"',
        " op_outputs = 5, 10 : ADD, Dot ; foo, bar/baz,\n",
    ],
)
def test_spellings_of_a_flag(flag):
    assert load_config(flag) == load_config(FLAG)


def test_several_flags_in_one_string():
    second = "OP_INPUTS=8,7:all"
    both = f"--xla_reduce_precision={FLAG} --xla_reduce_precision={second}"
    assert load_config(both) == load_config([FLAG, second])


@pytest.mark.parametrize("opcodes", ["", "all", "ALL", "all;", ";"])
def test_no_opcodes_in_a_flag_means_all(opcodes):
    assert rules(f"OP_INPUTS=8,7:{opcodes}")[0].selector == Selector()


def test_a_flag_takes_formats_primitives_and_any_name():
    (rule,) = rules("OP_INPUTS=BFloat16:dot_general;block.json")
    assert rule.rounder == Rounder.of("bfloat16")
    assert rule.selector == Selector(opcodes=frozenset({"dot_general"}), substrings=("block.json",))
