"""Slowrun's records, and a run's distance from them."""

from __future__ import annotations

from ..files import read_json
from ..runs.code import self_checks
from ..runs.history import finite
from ..runs.state import PointState
from .arms import standing
from .configs import row_layout

RECORDS = {"tiny": 3.295, "slow": 3.183, "two_hour": 3.139, "unlimited": 2.987}  # as of September 2026
VALIDATION_TOKENS = 10_000_000
CONTEXT = 2048
ROW_MULTIPLE = 256  # a larger one drops more of the validation rows


def is_scored_unlike_the_records(point: PointState) -> bool:
    """On Slowrun's published files, but on fewer of their validation tokens, or with a longer context to help."""
    saved = read_json(point.folder / "config.json")
    config = saved.get("config", {})
    is_official = saved.get("data", {}).get("official") or point.metrics["track"]["rules"]["official_data"]
    has_all_rows = config.get("eval_tokens", 0) >= VALIDATION_TOKENS and row_layout(config)[1] <= ROW_MULTIPLE
    is_alike = has_all_rows and config.get("seq_len", 0) <= CONTEXT
    return is_official and not is_alike


def is_scored_as_the_records(point: PointState) -> bool:
    """The trainers of formats 1 and 2 judged the files alone, so their verdict is not enough."""
    track = point.metrics.get("track")
    if not track or not track["rules"]["official_data"]:
        return False
    return not is_scored_unlike_the_records(point)


def distance(point: PointState) -> float | None:
    """The run's loss less its track's record; None where that would mean nothing."""
    loss = point.metrics.get("best_val_loss")
    if standing(point) != "completed" or not finite(loss) or not is_scored_as_the_records(point):
        return None
    if self_checks.standing(point).problem:
        return None
    return loss - RECORDS[point.metrics["track"]["name"]]


def is_outside_the_rules(point: PointState) -> bool:
    """It has a distance from the record, but has missed its track's rules on hardware or time."""
    return distance(point) is not None and not point.metrics["track"]["met"]


def gap(point: PointState) -> str:
    """The distance as text, with a star if the run is outside its track's rules on hardware or time."""
    found = distance(point)
    if found is None:
        return ""
    track = point.metrics["track"]
    star = "" if track["met"] else "*"
    return f"{found:+.3f} ({track['name']}){star}"
