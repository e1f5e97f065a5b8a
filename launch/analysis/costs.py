"""What a run has cost: GPU-hours, FLOPs, and the time that was lost to restarts."""

from __future__ import annotations

import itertools
from typing import TypedDict

from ..formatting import HOUR, duration
from ..runs.code import self_checks
from ..runs.history import finite
from ..runs.state import PointState
from ..runtime.restarts import step_times


def gpu_hours(point: PointState) -> float:
    held = 0.0
    for start, end in itertools.pairwise(point.all_events):
        if start["event"] == "start" and end["event"] == "end":
            held += (end["time"] - start["time"]) * start.get("gpus", 0)
    if point.metrics.get("device") == "cuda":  # a killed job notes no end, but its trainer has kept count
        held = max(held, point.metrics.get("device_seconds", 0))
    return held / HOUR


def training_flops(point: PointState) -> tuple[float | None, bool]:
    """With whether they are an estimate: 6 x parameters x tokens, or by a formula that an edit may have outdated."""
    metrics = point.metrics
    if finite(metrics.get("flops")):
        return metrics["flops"], self_checks.standing(point).outcome not in ("shipped", None)
    if finite(metrics.get("parameter_count")) and finite(metrics.get("tokens_seen")):
        return 6.0 * metrics["parameter_count"] * metrics["tokens_seen"], True
    return None, False


# The faults that a run has come through, and what each has cost.


class Restart(TypedDict):
    """One of `restarts` in `status --json`."""

    time: float  # in seconds since 1970
    cause: str
    message: str
    saved_step: int  # from which the run went on
    lost_steps: int
    lost_seconds: float  # from the last step that was kept until the next one that was, as far as that is known
    excluded: str  # a node


def restarts_of(point: PointState) -> list[Restart]:
    events = point.all_events
    places = [place for place, event in enumerate(events) if "fault" in event and event.get("outcome") == "continued"]
    ended = step_times(point.folder) if places else {}
    restarts = []
    for place in places:
        event = events[place]
        fault = event["fault"]
        # If the next start has kept nothing, its time is counted with the fault that ended it.
        later_ends = [later["time"] for later in events[place + 1 :] if later["event"] == "end"]
        next_end = later_ends[0] if later_ends else float("inf")
        steps_since = [time for time in ended.values() if event["time"] < time < next_end]
        back_at = min(steps_since, default=event["time"])
        restart = Restart(
            time=event["time"],
            cause=fault["cause"],
            message=fault["message"],
            saved_step=fault["saved_step"],
            lost_steps=fault["lost_steps"],
            lost_seconds=round(fault["lost_seconds"] + back_at - event["time"], 1),
            excluded=fault.get("excluded", ""),
        )
        restarts.append(restart)
    return restarts


def describe_restart(restart: Restart) -> str:
    cost = duration(restart["lost_seconds"])
    if restart["lost_steps"]:
        cost += f" and {restart['lost_steps']} step{'s' * (restart['lost_steps'] > 1)}"
    excluded = f"; node {restart['excluded']} was excluded" if restart["excluded"] else ""
    return f"{restart['message'][:200]}{excluded}; it cost {cost}"
