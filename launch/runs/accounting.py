"""What a run has cost."""

from __future__ import annotations

import itertools

from ..formatting import HOUR
from .state import PointState


def gpu_hours(point: PointState) -> float:
    held = 0.0
    for start, end in itertools.pairwise(point.all_events):
        if start["event"] == "start" and end["event"] == "end":
            held += (end["time"] - start["time"]) * start.get("gpus", 0)
    if point.metrics.get("device") == "cuda":  # a killed job notes no end, but its trainer has kept count
        held = max(held, point.metrics.get("device_seconds", 0))
    return held / HOUR
