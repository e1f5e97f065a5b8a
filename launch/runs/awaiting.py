"""Find the work that AFTER names."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from ..config.settings import Settings
from ..errors import UserError
from ..paths import COMMAND
from ..runtime import attempts
from . import lookup, state
from .state import PointState

WITHOUT = "set AFTER= to start without it"


class Work(NamedTuple):
    name: str  # by which it can be found again
    left: list[PointState]  # all of them active


def find(settings: Settings, word: str) -> Work:
    """Work that will not complete by itself is refused."""
    try:
        run, leaf = lookup.find(settings, word)
    except UserError as error:
        raise UserError(f"AFTER: {error}; or {WITHOUT}") from None
    points = [point for point in state.states_of(run, patient=True) if point.is_named(leaf)]
    left = [point for point in points if point.state != "completed"]
    for point in left:
        if point.state == "unknown":
            raise UserError(f"AFTER: it is not known how {point.name} stands: see `{COMMAND} status {run.name}`")
        if not point.active:
            raise UserError(
                f"AFTER: {point.name} is {point.state}, and will not complete by itself: "
                f"first run `{COMMAND} resume {run.name}`, or {WITHOUT}"
            )
    place = run.name if run.folder.parent == settings.path("RUNS_DIR") else run.folder
    return Work(str(Path(place, leaf or "")), left)


def shows_an_old_ending(point: PointState) -> bool:
    """As a resumed point may. A job that watches its folder would take that for the ending that it waits for."""
    has_not_restarted = bool(point.all_events) and not point.latest_events
    return has_not_restarted or attempts.completed(point.all_events)
