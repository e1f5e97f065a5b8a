"""Job defaults: the files in slurm/jobs, and over them the user's own."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..files import read_toml
from ..paths import ROOT, config_folder
from . import settings
from .schema import build


@dataclass
class Job:
    help: str = ""
    kind: str = "train"  # which file of planning/kinds plans it
    flags: list[str] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)


def files() -> dict[str, Path]:
    """By the job's name. That is typed as a word, and becomes part of the names of folders and logs."""
    folders = (ROOT / "slurm/jobs", config_folder() / "jobs")
    paths = [path for folder in folders for path in folder.glob("*.toml")]
    return {path.stem: path for path in paths if re.fullmatch(r"\w[\w.+-]*", path.stem, re.ASCII)}


def names() -> list[str]:
    return sorted(files())


def read(path: Path) -> Job:
    job = build(Job, read_toml(path), str(path))
    return replace(job, settings=settings.from_file(job.settings, path))


def load(name: str) -> Job:
    return read(files()[name])
