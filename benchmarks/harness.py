"""What the benchmark scripts share: side-by-side timing and the table of ratios."""

import argparse
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
from tabulate import tabulate

import mixedprec as mp

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import gpt2 as gpt2


class Row(NamedTuple):
    """One comparison. `ours` and `theirs` are seconds."""

    case: str
    peer: str
    ours: float
    theirs: float
    target: str = ""


def race(rivals: Mapping[str, Callable[[], object]], seconds: float = 1.0) -> dict[str, float]:
    """Seconds a call for each rival: the best of interleaved rounds, so drift hits all alike."""

    def time_calls(call: Callable[[], object], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / count

    counts = {}
    for name, call in rivals.items():
        time_calls(call, 1)
        counts[name] = max(1, int(0.01 / time_calls(call, 2)))
    best = dict.fromkeys(rivals, float("inf"))
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 5 or time.perf_counter() < deadline:
        rounds += 1
        for name, call in rivals.items():
            best[name] = min(best[name], time_calls(call, counts[name]))
    return best


def timed(action: Callable[[], object]) -> float:
    """Seconds for one call."""
    start = time.perf_counter()
    jax.block_until_ready(action())
    return time.perf_counter() - start


def in_new_process(function: Callable[..., Any], *args: object) -> Any:
    """`function(*args)`, where it finds no trace, executable or memory of an earlier run."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 1e-6:.3g} us"


def show(rows: Iterable[Row]) -> None:
    cells = [
        (case, peer, duration(ours), duration(theirs), f"{ours / theirs:.3f}", target)
        for case, peer, ours, theirs, target in rows
    ]
    headers = "case", "peer", "ours", "theirs", "ours/theirs", "target"
    print(tabulate(cells, headers, disable_numparse=True))


def parse_options(description: str | None) -> mp.CachingCompilerOptions:
    parser = argparse.ArgumentParser(description=description)
    options = mp.CachingCompilerOptions()
    options.register(parser)
    parser.parse_args()
    return options
