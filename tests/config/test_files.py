import os
import random
import re

import pytest

from mixedprec.config import (
    CachingCompilerOptions,
    Config,
    ConfigError,
    HloReducePrecisionOptions,
    load_config,
    parse_rules,
    recipe_names,
    save_config,
)

TEXT = """\
policy: DISABLED
hlo_reduce_precision_options {
  location: OP_OUTPUTS
  opcodes: "add"
  exponent_bits: 8
  mantissa_bits: 0
}
hlo_reduce_precision_options {
  opcodes: [
    "dot",
    "convolution"
  ]
  format: "float16"
  opname_substrings_to_suffix: "Gewicht#ü//"
  phase: FORWARD
}
caching_compiler_options { use_shortcut: false }
"""
JSON = """\
{
  "policy": "DISABLED",
  "hloReducePrecisionOptions": [
    {"location": "OP_OUTPUTS", "opcodes": ["add"], "exponentBits": 8, "mantissa_bits": 0},
    {
      "opcodes": ["dot",
                  "convolution"],
      "format": "float16",
      "opname_substrings_to_suffix": ["Gewicht#ü//"],
      "phase": "FORWARD"
    }
  ],
  "caching_compiler_options": {"use_shortcut": false}
}
"""
CONFIG = Config(
    policy="DISABLED",
    hlo_reduce_precision_options=[
        {"location": "OP_OUTPUTS", "opcodes": ["add"], "exponent_bits": 8, "mantissa_bits": 0},
        {
            "opcodes": ["dot", "convolution"],
            "format": "float16",
            "opname_substrings_to_suffix": ["Gewicht#ü//"],
            "phase": "FORWARD",
        },
    ],
    caching_compiler_options={"use_shortcut": False},
)
SAMPLES = {"a.txtpb": TEXT, "a.json": JSON}
SUFFIXES = [".txtpb", ".pbtxt", ".textproto", ".json", ".binpb", ".pb", ".JSON"]


@pytest.fixture
def load(tmp_path):
    def load(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(tmp_path / name)

    return load


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_round_trip(suffix, tmp_path):
    path = tmp_path / f"lr=0.1{suffix}"
    save_config(CONFIG, path)
    assert load_config(str(path)) == CONFIG
    for rule in CONFIG.hlo_reduce_precision_options:
        save_config(rule, str(path))
        assert load_config(path) == Config(hlo_reduce_precision_options=[rule])
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: ("# note\n" + text).replace("\n", "\r"),
        lambda text: "# it's { format\n" + text.replace("\n", ' // "why"\n') + "/* a\n* b */",
        lambda text: text.replace("dot", "DOT").replace("float16", "Float16"),
    ],
    ids=["clean", "bom", "crlf", "cr", "comments", "case"],
)
def test_untidy_files_equal_clean_ones(load, name, change):
    assert load(name, change(SAMPLES[name])) == CONFIG


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("convolution", "convolutoin"),
        ("float16", "flaot16"),
        ("phase", "phaze"),
        ("policy", "polcy"),
        ("FORWARD", "forward"),
        ("OP_OUTPUTS", "OP_OUTPUT"),
        ("use_shortcut", "use_shortcuts"),
    ],
)
def test_a_misspelling_gives_file_line_and_nearest_name(load, name, right, wrong):
    text = f"# {wrong}\n" + SAMPLES[name]
    line = text[: text.index(right, len(wrong) + 2)].count("\n") + 1
    text = f"# {wrong}\n" + SAMPLES[name].replace(right, wrong)
    with pytest.raises(ConfigError, match=rf"{name}:{line}: .*{wrong}.*Did you mean .*{right}"):
        load(name, text)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txtpb", "", "empty"),
        ("a.txtpb", "\ufeff# nothing\n", "empty"),
        ("a.pb", b"", "empty"),
        ("a.json", "{}", "no rule and no setting"),
        ("a.json", "[]", "one object"),
        ("a.json", "[" * 100_000, "too deeply|invalid JSON"),
        ("a.json", '{"policy": "AUTO",\n"policy": "DISABLED"}', "duplicate"),
        ("a.json", '{"format": "float16",\n"opcodes": "dot"}', r":2: .*\[\]"),
        ("a.pb", bytes.fromhex("f80103"), "no rule and no setting"),
        ("a.pb", TEXT, "name it .txtpb"),
        ("a.pb", bytes.fromhex("1005 220101 e01201"), "unknown field 300.*later release"),
        ("a.pb", Config(policy="AUTO").SerializeToString() + bytes.fromhex("807d01"), "field 2000"),
        ("a.txtpb", TEXT.encode("utf-16"), "Save it as UTF-8"),
        ("a.txtpb", TEXT.replace("8\n", "0\n"), ":5: rule 1: exponent_bits must be from 1"),
        ("a.txtpb", TEXT.replace("0\n", "53\n"), ":6: rule 1: mantissa_bits must be from 0"),
        ("a.txtpb", TEXT.replace("0\n", "-1\n"), ":6: "),
        ("a.txtpb", TEXT.replace("phase: FORWARD", "exponent_bits: 5"), ":13: rule 2: .*both"),
        ("a.txtpb", TEXT.replace('format: "float16"', ""), ":8: rule 2: it has no precision"),
        ("a.txtpb", 'format: "float16"\nopname_regex: "h1\\b"', ":2: .*word boundary"),
        ("a.json", JSON.replace(": 8", ": NaN"), ":4: .*integer"),
        ("a.txtpb", TEXT + "/* open", ":18: "),
        ("a.txtpb", 'format: "float16"\nopcodes: dot', ":2: .*quotes"),
        ("a.txtpb", 'format: "float16"\nformat: "bfloat16"', ":2: .*multiple"),
        ("a.txtpb", 'opcodes: "dot"\npolicy: AUTO', ":2: .*belongs at the top level"),
        ("a.txtpb", 'fromat: "float16"', ":1: .*Did you mean 'format'"),
        ("a.txtpb", "caching_compiler_options {\ncache_capacity: 0 }", ":2: .*at least 1"),
        ("a.txtpb", TEXT + " " * 2**22, "4 MiB"),
        ("a.yaml", TEXT, "must end in .txtpb"),
    ],
    ids=lambda value: re.sub(r"\W+", "_", str(value))[:30],
)
def test_bad_files(load, name, content, message):
    with pytest.raises(ConfigError, match=message) as error:
        load(name, content)
    assert name in str(error.value)


def test_a_file_cut_inside_a_rule_is_refused(load):
    first = TEXT.index("hlo_")
    second = TEXT.rindex("hlo_")
    for end in [*range(first + 1, second - 1), *range(second + 1, TEXT.index("caching") - 1)]:
        with pytest.raises(ConfigError):
            load("a.txtpb", TEXT[:end])
    with pytest.raises(ConfigError, match="truncated"):
        load("a.txtpb", TEXT[: TEXT.index("  phase")])
    for end in range(len(JSON) - 1):
        with pytest.raises(ConfigError):
            load("a.json", JSON[:end])
    data = Config(hlo_reduce_precision_options=CONFIG.hlo_reduce_precision_options[1:])
    for end in range(data.ByteSize()):
        with pytest.raises(ConfigError):
            load("a.pb", data.SerializeToString()[:end])


def test_random_bytes_are_refused(load):
    rng = random.Random(0)
    for _ in range(300):
        with pytest.raises(ConfigError):
            load(rng.choice(["a.pb", "a.txtpb", "a.json"]), rng.randbytes(rng.randint(1, 12)))


@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
def test_damaged_text_raises_only_config_errors(load):
    rng = random.Random(0)
    refused = 0
    for name, text in list(SAMPLES.items()) * 150:
        at = rng.randrange(len(text))
        try:
            load(name, text[:at] + rng.choice("{}[]<:\"'\\#9-x\0") + text[at + rng.randrange(9) :])
        except ConfigError:
            refused += 1
    assert refused > 200


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "a.txtpb"
    path.write_text("old")

    def full_disk(_):
        raise OSError(28, "No space left on device")

    for bad in (Config(), HloReducePrecisionOptions(format="float16")):
        with pytest.raises(ConfigError):
            save_config(bad, path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*a\.txtpb"):
        save_config(CONFIG, path)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_saving_keeps_permissions_and_links(tmp_path):
    path, link = tmp_path / "a.txtpb", tmp_path / "link.txtpb"
    path.touch(mode=0o600)
    link.symlink_to(path)
    save_config(CONFIG, link)
    assert link.is_symlink()
    assert (load_config(path), path.stat().st_mode & 0o777) == (CONFIG, 0o600)


def test_a_list_joins_rules_and_later_settings_win():
    config = load_config(
        [CONFIG, ("bf16", Config(policy="AUTO")), CachingCompilerOptions(cache_capacity=3)]
    )
    assert [rule.format for rule in config.hlo_reduce_precision_options] == [
        "",
        "float16",
        "bfloat16",
    ]
    assert config.policy == Config(policy="AUTO").policy
    assert config.caching_compiler_options == CachingCompilerOptions(
        use_shortcut=False, cache_capacity=3
    )
    assert not config.HasField("backend")


def test_loading_leaves_the_source_alone():
    rule = HloReducePrecisionOptions(format="Float16", opcodes=["DOT"])
    source = Config(hlo_reduce_precision_options=[rule])
    assert load_config(source).hlo_reduce_precision_options[0].opcodes == ["dot"]
    assert source == Config(hlo_reduce_precision_options=[rule])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.txtpb", "missing.txtpb: no such file"),
        ("fp8.txtpb", "pass 'fp8'"),
        ("mxfp44", "Did you mean 'mxfp4'"),
        ("", "not a file"),
        (None, "not NoneType"),
        (b"fp8", "not bytes"),
        ("OP_OUTPUT=5,10:dot", "Did you mean 'OP_OUTPUTS'"),
        ("OP_OUTPUTS=5,10", "expected LOCATION=E,M"),
        ("OP_OUTPUTS=5:dot", "neither two bit counts nor a format"),
        ("OP_OUTPUTS=5,-1:dot", "neither two bit counts nor a format"),
        ("OP_OUTPUTS=5,10:dott", "Did you mean 'dot'"),
        ("OP_OUTPUTS=5,10:dot;a;b", "Separate names with commas"),
        ("OP_OUTPUTS=5,10:dot;a,OP_INPUTS=8,7:add", "as a list"),
        ("--xla_reduce_precision=OP_OUTPUTS=5,10:dot;a --xla_dump_to=b", "as a list"),
    ],
)
def test_bad_sources(source, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=message):
        load_config(source)


def test_recipes_are_found_by_name():
    assert {"fp8", "bf16", "fp16", "tf32", "int8", "mxfp8", "mxfp4", "nvfp4"} <= set(recipe_names())
    for name in recipe_names():
        assert parse_rules(load_config(name.upper()))
    forward = parse_rules(load_config("fp8"))[0].rounder
    assert (str(forward.format), forward.scaling) == ("float8_e4m3fn", "tensor")
    assert (str(forward.gradient.format), forward.gradient.scaling) == ("float8_e5m2", "tensor")
