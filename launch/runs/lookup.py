"""Find the run that the user means."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from ..config.settings import Settings
from ..errors import UserError, choices
from ..paths import COMMAND
from ..record import Run, load
from .state import points_of

Found = tuple[Run, str | None]  # a run, and the name of one point's folder if only that is meant


def every(settings: Settings) -> list[Run]:
    """All runs, the newest last."""
    found = []
    for folder in settings.path("RUNS_DIR").glob("*/"):
        with contextlib.suppress(UserError):
            found.append(load(folder))
    return sorted(found, key=lambda run: run.record.created)


def by_folder(folder: Path) -> Found | None:
    if (folder / "run.json").exists():
        return load(folder), None
    if (folder.parent / "run.json").exists():
        run = load(folder.parent)
        if any(point.folder == folder for point in points_of(run)):
            return run, folder.name
    if (folder / "metrics.json").exists():
        return load(folder), None
    return None


def by_job(run: Run, word: str) -> Found | None:
    """By a job's name, such as `demo`, or by an id. A task's id, such as 4711_2, means its point."""
    if word == run.record.job:
        return run, None
    for point in points_of(run):
        jobs = {point.job, *run.record.jobs, *(event["job"] for event in point.all_events)}
        if "_" in word and word in jobs:
            return run, point.folder.name
        if word in {job.partition("_")[0] for job in jobs}:
            return run, None
    return None


def find(settings: Settings, word: str | None, training: bool = False) -> Found:
    """What a name, folder or job id means. Without one it is the latest run, or the latest that trains."""
    runs_dir = settings.path("RUNS_DIR")
    if word:
        for folder in (runs_dir / word, word):
            if found := by_folder(Path(os.path.abspath(folder))):
                return found
    runs = every(settings)
    if not runs:
        raise UserError(f"there are no runs in {runs_dir}: start one, as with `{COMMAND} demo`")
    if not word:
        preferred = [run for run in runs if run.trains] if training else []
        return (preferred or runs)[-1], None
    for run in reversed(runs):
        if found := by_job(run, word):
            return found
    latest = [run.name for run in runs[-8:]]
    raise UserError(f"there is no run or job id {word!r} in {runs_dir}: {choices(word, latest)}")
