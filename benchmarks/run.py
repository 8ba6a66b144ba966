"""Runs every benchmark, or those named, and prints one table of ratios against peers."""

import argparse
import importlib

from harness import show

import mixedprec as mp

BENCHMARKS = (
    "rounding",
    "calls",
    "rewriting",
    "shortcut",
    "autocast",
    "fusion",
    "analysis",
    "everything",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
    options = mp.CachingCompilerOptions()
    options.register(parser)
    rows = []
    for name in parser.parse_args().only:
        print(f"Running {name}...", flush=True)
        rows += importlib.import_module(name).rows(options)
    show(rows)


if __name__ == "__main__":
    main()
