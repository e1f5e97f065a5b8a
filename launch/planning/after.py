"""AFTER=RUN: start only when other runs have completed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..formatting import shortlist
from ..plan import Stage
from .draft import Draft


@dataclass(frozen=True)
class Awaited:
    """What is left of another run, or of one of its points. Both lists are empty if it has completed."""

    name: str
    jobs: list[str]
    folders: list[Path]  # as the waiting job sees them


def wait_for(draft: Draft, stages: list[Stage], awaited: Sequence[Awaited]) -> list[Stage]:
    """The first stage that has work left checks the others' folders, as a job may end well with its work undone."""
    for other in awaited:
        if other.jobs:
            draft.say("starts", f"when {other.name} (job {shortlist(other.jobs)}) has completed")
        else:
            draft.say("note", f"{other.name} has completed, so there is no wait for it")
    # By name, as a resume must find the same runs, and a word such as `train` means the latest.
    draft.pin(AFTER=",".join(other.name for other in awaited if other.jobs))
    folders = [folder for other in awaited for folder in other.folders]
    draft.reads += map(str, folders)
    first = next((stage for stage in stages if stage.pending), None)
    return [replace(stage, needs=[*stage.needs, *folders]) if stage is first else stage for stage in stages]
