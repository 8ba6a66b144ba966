"""Which padded sizes to try, and which are too wasteful."""

from collections.abc import Collection, Iterator

from mixedprec.compiler.cost import Cost
from mixedprec.compiler.signature import Shape

Axis = tuple[int, int]  # A leaf of the arguments, and one of its axes.

SMALLEST_BUCKET = 16
MEMORY_SHARE = 0.25
MEMORY_SLACK = 64 * 2**20
# Padding may double a call's work. It may add more only while that is trifling beside a compile.
_WORK_SHARE = 1.0
_TRIFLING_SHARE_OF_A_COMPILE = 1 / 32


def candidates(shapes: tuple[Shape, ...], axes: Collection[Axis]) -> Iterator[tuple[Shape, ...]]:
    """Padded shapes, from coarse buckets that serve many sizes to fine ones that waste little."""
    seen = set()
    for level in range(6):
        padded = tuple(
            tuple(_bucket(n, level) if (leaf, axis) in axes else n for axis, n in enumerate(shape))
            for leaf, shape in enumerate(shapes)
        )
        if padded not in seen:
            seen.add(padded)
            yield padded


def _bucket(size: int, level: int) -> int:
    """Powers of four, then of two, then 4, 8, 16 and 32 steps from one power of two to the next."""
    exponent = (size - 1).bit_length()
    if level == 0:
        return max(SMALLEST_BUCKET, 1 << (exponent + exponent % 2))
    step = 1 << (exponent if level == 1 else max(0, exponent - 1 - level))
    return -(-size // step) * step


def is_affordable(real: Cost, padded: Cost, platform: str) -> bool:
    extra_work = padded.seconds(platform) - real.seconds(platform)
    allowed_work = max(
        _WORK_SHARE * real.seconds(platform), _TRIFLING_SHARE_OF_A_COMPILE * real.compile_seconds
    )
    allowed_memory = max(MEMORY_SHARE * real.memory, MEMORY_SLACK)
    return extra_work <= allowed_work and padded.memory - real.memory <= allowed_memory
