"""Job defaults: the files in slurm/jobs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from ..files import read_toml
from ..paths import ROOT
from . import settings
from .schema import build


@dataclass
class Job:
    help: str = ""
    kind: str = "train"  # which file of planning/kinds plans it
    flags: list[str] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)


def names() -> list[str]:
    return sorted(path.stem for path in (ROOT / "slurm/jobs").glob("*.toml"))


def load(name: str) -> Job:
    path = ROOT / f"slurm/jobs/{name}.toml"
    job = build(Job, read_toml(path), str(path))
    return replace(job, settings=settings.from_file(job.settings, path))
