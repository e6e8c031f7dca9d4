"""Plot a sweep: tokens per step by budget, and throughput and latency by concurrency."""

import statistics
import textwrap
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure

from patchkit.remote.jobs.bench.results import Point, Results

_BASELINES = ("#8c8c8c", "#d95f02", "#7570b3")


def draw(results: Results, file: Path) -> None:
    arms: dict[str, list[Point]] = {}
    for point in results.points:
        arms.setdefault(point.arm, []).append(point)
    styles = _styles(arms)
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    per_step, speed, latency = figure.subplots(1, 3)
    _draw_tokens_per_step(per_step, arms, styles)
    for name, points in arms.items():
        loads, style = [point.concurrency for point in points], styles[name]
        repeats = [point.tokens_per_second_by_repeat for point in points]
        speed.plot(loads, [point.tokens_per_second for point in points], "o", label=name, **style)
        speed.vlines(loads, list(map(min, repeats)), list(map(max, repeats)), style["color"])
        latency.plot(loads, [point.latency_median for point in points], "o", **style)
    for axes, title in ((speed, "Tokens a second"), (latency, "Median latency, seconds")):
        _label(axes, title, "concurrency", {point.concurrency for point in results.points})
    figure.legend(loc="outside right center", frameon=False)
    model = results.model or "the series' own model"
    title = f"{results.series}, SGLang {results.sglang}, {model}, {results.device_name}"
    figure.suptitle(title, parse_math=False)
    figure.supxlabel(textwrap.fill(" ".join(results.caveats), 130), fontsize="medium")
    figure.savefig(file, dpi=100)


def _styles(arms: dict[str, list[Point]]) -> dict[str, dict[str, Any]]:
    """Baselines are dashed; the larger a budget, the darker its line."""
    swept = [name for name, points in arms.items() if points[0].budget is not None]
    baselines = [name for name in arms if name not in swept]
    styles: dict[str, dict[str, Any]] = {
        name: {"color": _BASELINES[at % len(_BASELINES)], "linestyle": "--"}
        for at, name in enumerate(baselines)
    }
    for at, name in enumerate(swept, 1):
        styles[name] = {"color": colormaps["Blues"](0.3 + 0.7 * at / len(swept)), "linestyle": "-"}
    return styles


def _draw_tokens_per_step(
    axes: Any, arms: dict[str, list[Point]], styles: dict[str, dict[str, Any]]
) -> None:
    curve = {}
    for name, points in arms.items():
        value, budget = statistics.mean(p.tokens_per_step for p in points), points[0].budget
        if budget is None:
            axes.axhline(value, **styles[name])
            place = {"transform": axes.get_yaxis_transform(), "ha": "right", "va": "bottom"}
            axes.text(0.99, value, f"{name} {value:.2f}", **place)
        else:
            curve[budget] = value
            axes.plot(budget, value, "o", zorder=3, color=styles[name]["color"])
            axes.annotate(
                f"{value:.2f}", (budget, value), (0, 7), textcoords="offset points", ha="center"
            )
    axes.plot(list(curve), list(curve.values()), color=colormaps["Blues"](0.7))
    _label(axes, "Tokens a step", "budget", set(curve))


def _label(axes: Any, title: str, x_label: str, ticks: set[int]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(sorted(ticks), labels=map(str, sorted(ticks)))
    axes.minorticks_off()
    axes.margins(0.1, 0.2)
    axes.set(title=title, xlabel=x_label, ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
