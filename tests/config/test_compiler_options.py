import argparse

import pytest

from mixedprec.config import CachingCompilerOptions, Config


def parse(*argv, options=None, prefix=""):
    options = CachingCompilerOptions() if options is None else options
    parser = argparse.ArgumentParser()
    options.register(parser, prefix)
    return options, parser.parse_args(argv)


def test_defaults_are_readable_yet_unset():
    options, namespace = parse()
    for source in (options, namespace, Config().caching_compiler_options):
        assert (source.use_shortcut, source.cache_capacity) == (True, 64)
    assert not options.ListFields()


@pytest.mark.parametrize(
    ("text", "value"),
    [(text, True) for text in ("", "=true", "=T", "=1", "=TRUE")]
    + [(text, False) for text in ("=false", "=f", "=0", "=False")],
)
def test_booleans(text, value):
    start = CachingCompilerOptions(use_shortcut=not value)
    options, namespace = parse(f"--use-shortcut{text}", options=start)
    assert options.use_shortcut is namespace.use_shortcut is value


def test_prefixes_keep_two_sets_of_options_apart():
    parser = argparse.ArgumentParser()
    first, second = CachingCompilerOptions(cache_capacity=5), CachingCompilerOptions()
    first.register(parser, "encoder")
    second.register(parser, prefix="decoder")
    namespace = parser.parse_args(["--decoder.cache-capacity", "8", "--encoder.use-shortcut=f"])
    assert (first.use_shortcut, first.cache_capacity) == (False, 5)
    assert (second.use_shortcut, second.cache_capacity) == (True, 8)
    assert (namespace.encoder_cache_capacity, namespace.decoder_cache_capacity) == (5, 8)


@pytest.mark.parametrize(
    "argument",
    ["--use-shortcut=yes", "--use-shortcut=", "--cache-capacity=0", "--cache-capacity=1.5"],
)
def test_bad_values(argument, capsys):
    with pytest.raises(SystemExit):
        parse(argument)
    assert f"{argument.partition('=')[0]}: expected" in capsys.readouterr().err
