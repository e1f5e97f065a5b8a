"""The curves of `report`, as inline SVG. They hold no text of the user's: the page's table is their legend."""

from __future__ import annotations

import io
import math
import statistics

from ..files import Json

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#555555"]
CURVES = {
    "Training loss": "train/loss",
    "Validation loss": "val/loss",
    "Tokens per second": "train/tokens_per_second",
    "MFU": "train/mfu",
    "GPU use (%)": "system/gpu_utilization",
    "Peak GPU memory (GB)": "system/gpu_memory_gb",
    "Peak host memory (GB)": "system/host_memory_gb",
}
MOST_POINTS = 300

Series = tuple[list[float], list[float]]  # steps, and values


def series(rows: list[Json], key: str) -> Series:
    """Averaged in buckets where there are many steps."""
    found = [row for row in rows if isinstance(row.get(key), int | float)]
    width = max(1, math.ceil(len(found) / MOST_POINTS))
    buckets = [found[start : start + width] for start in range(0, len(found), width)]
    steps = [bucket[-1]["_step"] for bucket in buckets]
    values = [statistics.fmean(row[key] for row in bucket) for bucket in buckets]
    return steps, values


def chart(lines: list[Series], key: str) -> str:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.6, 3.1), layout="constrained")
    axes = figure.subplots()
    for i, (steps, values) in enumerate(lines):
        axes.plot(
            steps,
            values,
            color=COLOURS[i % len(COLOURS)],
            linewidth=1.3,
            marker="o" if len(steps) < 30 else "",
            markersize=3.5,
        )
    if not key.endswith("loss"):
        axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
    axes.set_xlim(left=0)
    axes.set_xlabel("step")
    axes.grid(color="#e6e9ef")
    axes.spines[["top", "right"]].set_visible(False)
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "<svg" + svg.getvalue().split("<svg", 1)[1]


def draw(histories: list[list[Json]]) -> tuple[list[tuple[str, str]], list[str]]:
    """Each chart with its title, and the titles of those that have no data."""
    drawn = []
    absent = []
    for title, key in CURVES.items():
        lines = [series(rows, key) for rows in histories]
        if any(steps for steps, _ in lines):
            drawn.append((title, chart(lines, key)))
        else:
            absent.append(title)
    return drawn, absent
