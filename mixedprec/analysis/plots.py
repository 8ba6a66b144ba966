"""The pictures of the reports. matplotlib is imported only when one is drawn."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mixedprec.formats import Format

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_BLUE, _RED, _GREY = "#2a6f97", "#c1121f", "#999999"
_LONGEST_LABEL = 48


class Range(NamedTuple):
    name: str
    smallest: float
    largest: float
    histogram: Mapping[int, float]


class Point(NamedTuple):
    bits: float
    error: float


def _canvas(width: float, height: float) -> tuple["Figure", "Axes"]:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from error
    return pyplot.subplots(figsize=(width, height), layout="constrained")


def _label_rows(axes: "Axes", names: Sequence[str]) -> None:
    short = [n if len(n) <= _LONGEST_LABEL else f"...{n[3 - _LONGEST_LABEL :]}" for n in names]
    axes.set_yticks(range(len(names)), short, parse_math=False, fontsize=9)
    axes.set_ylim(max(len(names), 1) - 0.5, -0.5)


def ranges(rows: Sequence[Range], format: Format) -> "Figure":
    """A line for each op from its smallest to its largest magnitude, thick where values are."""
    figure, axes = _canvas(9, 1.5 + 0.24 * len(rows))
    low, normal, high = np.log2([format.smallest_subnormal, format.smallest_normal, format.max])
    ends = [low, high]
    for y, row in enumerate(rows):
        ends += [math.log2(row.smallest), math.log2(row.largest)]
        axes.plot(ends[-2:], [y, y], color=_GREY, linewidth=0.8, marker="|", zorder=2)
        exponents, shares = np.array(list(row.histogram.items())).T
        heights = 0.8 * shares / shares.max()
        colors = np.where((exponents + 1 <= low - 1) | (exponents >= high), _RED, _BLUE)
        axes.bar(exponents, heights, 1, y - heights / 2, align="edge", color=colors, zorder=3)
    # A mask of -1e38 would squeeze the format's own range into a sliver.
    left, right = max(min(ends), low - 40) - 2, min(max(ends), high + 40) + 2
    axes.axvspan(left, low, color=_RED, alpha=0.1, linewidth=0)
    axes.axvspan(low, normal, color="orange", alpha=0.12, linewidth=0, label="subnormal")
    axes.axvspan(high, right, color=_RED, alpha=0.1, linewidth=0, label="out of range")
    axes.set(xlim=(left, right), xlabel="log2 of the magnitude", title=f"Values against {format}")
    _label_rows(axes, [row.name for row in rows])
    figure.legend(loc="outside lower right", ncols=2, frameon=False)
    return figure


def heat_map(layers: Sequence[str], formats: Sequence[str], errors: np.ndarray) -> "Figure":
    """A cell for each layer and format, dark where the error is large."""
    figure, axes = _canvas(3.5 + 0.9 * len(formats), 1.6 + 0.26 * len(layers))
    usable = np.isfinite(errors) & (errors > 0)
    low, high = np.log10([errors[usable].min(), errors[usable].max()] if usable.any() else [1, 1])
    shades = (np.log10(np.clip(errors, 10**low, 10**high)) - low) / ((high - low) or 1)
    shades = np.where(np.isinf(errors), 1, shades)
    axes.imshow(shades, cmap="YlOrRd", vmin=0, vmax=1, aspect="auto")
    for (y, x), error in np.ndenumerate(errors):
        color = "white" if shades[y, x] > 0.65 else "black"
        text = f"{error:.1e}" if math.isfinite(error) else "failed"
        axes.text(x, y, text, ha="center", va="center", color=color, fontsize=8)
    axes.set_xticks(range(len(formats)), formats, rotation=25, ha="right", fontsize=9)
    axes.set_title("Error when one layer is rounded")
    _label_rows(axes, layers)
    return figure


def frontier(
    tried: Sequence[Point], uniform: Mapping[str, Point], chosen: Point, budget: float
) -> "Figure":
    """Bits against error for every assignment that was run."""
    figure, axes = _canvas(8, 4)
    bits, errors = np.array(tried).T
    axes.scatter(bits, errors, s=10, color=_GREY, alpha=0.5, linewidths=0, label="tried")
    for (name, point), marker in zip(uniform.items(), itertools.cycle("osD^vP")):
        if math.isfinite(point.error):
            axes.scatter(point.bits, point.error, marker=marker, label=f"all in {name}")
    axes.scatter(chosen.bits, chosen.error, s=160, color=_RED, marker="*", label="chosen", zorder=3)
    axes.axhline(budget, color=_RED, linestyle="--", linewidth=1, label="budget")
    if all(point.error > 0 for point in (*tried, Point(0, budget))):
        axes.set_yscale("log")
    else:
        axes.set_yscale("symlog", linthresh=abs(budget) / 10 or 1e-6)
    axes.set(xlabel="mean bits", ylabel="error", title="Bits against error")
    figure.legend(loc="outside right center", frameon=False)
    return figure
