"""What a run has cost."""

from __future__ import annotations

import itertools

from ..formatting import HOUR
from .history import finite
from .state import PointState


def gpu_hours(point: PointState) -> float:
    held = 0.0
    for start, end in itertools.pairwise(point.all_events):
        if start["event"] == "start" and end["event"] == "end":
            held += (end["time"] - start["time"]) * start.get("gpus", 0)
    if point.metrics.get("device") == "cuda":  # a killed job notes no end, but its trainer has kept count
        held = max(held, point.metrics.get("device_seconds", 0))
    return held / HOUR


def training_flops(point: PointState) -> tuple[float | None, bool]:
    """As the trainer counted them; or else 6 x parameters x tokens, and then True."""
    metrics = point.metrics
    if finite(metrics.get("flops")):
        return metrics["flops"], False
    if finite(metrics.get("parameter_count")) and finite(metrics.get("tokens_seen")):
        return 6.0 * metrics["parameter_count"] * metrics["tokens_seen"], True
    return None, False
