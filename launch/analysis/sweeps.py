"""The runs that were made from one sweep file."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

from ..config.settings import Settings
from ..errors import UserError, choices
from ..paths import COMMAND
from ..record import Run, SweptPoint
from ..runs import lookup
from .submissions import without_seed


def arms_with(point: SweptPoint, runs: list[Run]) -> set[str]:
    """Its own, and any that has taken it over since, as when the winning idea becomes the baseline."""
    borrowers = {arm for run in runs for arm, keys in run.record.borrowed.items() if point.key in keys}
    return {point.arm, *borrowers}


def split(word: str) -> tuple[str, str]:
    """ideas.toml, or ideas.toml/ARM, as the file and the arm. Both are empty for any other word."""
    folder, _, arm = word.rpartition("/")
    for parts in ((word, ""), (folder, arm)):
        is_a_point = "=" in os.path.basename(parts[0])  # such as base_recipe=mine.toml
        if os.path.isfile(parts[0]) or (parts[0].lower().endswith(".toml") and not is_a_point):
            return parts
    return "", ""


@dataclass(frozen=True)
class SweepFiles:
    """It lists RUNS_DIR once, and only if a word names a file."""

    settings: Settings

    @functools.cached_property
    def runs(self) -> list[Run]:
        return [run for run in lookup.every(self.settings) if run.record.swept]

    def runs_of(self, file: str) -> list[Run]:
        """The oldest first. The file is known by its place, as its content is meant to change."""
        place = os.path.realpath(os.path.expanduser(file))
        return [run for run in self.runs if os.path.realpath(run.record.settings["SWEEP"]) == place]

    def find(self, word: str) -> list[lookup.Found]:
        """All the runs of a file, or the points of one arm. Empty if the word names no sweep file."""
        file, arm = split(word)
        if not file or (self.settings.path("RUNS_DIR") / file / "run.json").exists():
            return []
        runs = self.runs_of(file)
        if not runs:
            raise UserError(
                f"no run in {self.settings['RUNS_DIR']} was made from {os.path.abspath(file)}: "
                f"submit it with `SWEEP={file} {COMMAND} JOB`, or name the runs if it has moved"
            )
        if not arm:
            return [(run, None) for run in runs]
        points = [(run, point) for run in runs for point in run.record.swept]
        found = []
        for run, point in points:
            if arm in arms_with(point, runs) or arm in (point.folder, without_seed(point.folder)):
                found.append((run, point))
        if not found:
            names = dict.fromkeys(point.arm or without_seed(point.folder) for _, point in points)
            raise UserError(f"no run of {file} has an arm {arm}: {choices(arm, names)}")
        return [(run, point.folder) for run, point in found]

    def as_baseline(self, word: str, others: list[str]) -> str:
        """In `compare ARM ideas.toml`, an arm of the file goes before a run of the same name."""
        for file, _ in map(split, others):
            points = [point for run in self.runs_of(file) for point in run.record.swept] if file else []
            if word and any(word in (point.arm, without_seed(point.folder)) for point in points):
                return f"{file}/{word}"
        return word
