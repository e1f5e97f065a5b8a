"""run.json: what was submitted, and as which jobs.

Each version adds keys, with defaults that are right for an older run. From version 3, a training job runs the files in
`bundles`, and its setting TRAINER only says where the user's copy was. older_runs.py has the ways of earlier runs.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .errors import UserError
from .files import Json, read_json, write_json
from .paths import ROOT

VERSION = 3
BUNDLE = "trainer.py"  # what a training job runs, unless an arm of a sweep has a trainer of its own
PLANNED = "planned.json"  # each point's config, by which a fork can be planned before its parent has started
RECORD_FILES = ("run.json", ".run.json.copy")  # a run cannot be resumed without it, so it has a copy
SUBMIT_LOCK = ".submit.lock"  # held by the command that is submitting the run


class Unreadable(UserError):
    """The folder is a run's, but its run.json cannot be used."""


@dataclass
class StageRecord:
    name: str
    points: list[str]  # their folders, within the run folder
    trains: bool
    foreign: bool = False  # it runs a program that is not our trainer, and knows nothing of STOP files
    pending: list[str] = field(default_factory=list)  # the points that the latest submission has to complete
    job: str = ""  # empty if it had nothing to do in this stage
    mark: str = ""  # by which the scheduler knows the job, should its id never have reached us
    tasks: dict[str, int] = field(default_factory=dict)  # each pending point's array task, if they are packed


@dataclass
class SweptPoint:
    """A point of a sweep file. In a record, its recipe and trainer are paths within the run folder."""

    folder: str
    arm: str
    flags: list[str]
    recipe: str = ""  # or a shipped one's name
    trainer: str = ""  # empty for the run's own, as is `data`
    data: str = ""

    # By these a later submission of the file knows it.
    identity: str = ""  # a digest of its code, recipe, flags and variables
    data_places: list[str] = field(default_factory=list)
    data_sha256: str = ""  # empty if the data could not be read

    @property
    def key(self) -> str:
        return " ".join([self.identity, self.data_sha256, *self.data_places])


@dataclass
class BundleRecord:
    """A file of the run folder that a job runs: a trainer, joined with the harness."""

    original: str  # the user's copy, where it lay; empty for the shipped trainer
    place: str  # where that would lie in the run folder, beside the modules that it imports
    digests: list[str]  # each SHA-256 that it has been submitted with, the latest last


@dataclass
class Remote:
    """Where a backend with a disk of its own keeps the run."""

    folder: str
    hosts: list[str] = field(default_factory=list)  # ssh
    namespace: str = ""  # Kubernetes, as are the rest
    kind: str = ""
    manifest: str = ""
    mount: str = ""
    volume: str = ""


def prepared_sha256(data_dir: str) -> str:
    """Of the tokens that its manifest lists; empty if it has none."""
    splits = read_json(Path(data_dir, "manifest.json")).get("splits")
    return hashlib.sha256(json.dumps(splits).encode()).hexdigest() if splits else ""


@dataclass
class RunRecord:
    job: str
    backend: str
    created: float
    stages: list[StageRecord]
    run_id: str = ""  # tells the run from an earlier one of the same name
    submission: int = 1

    # What was asked for.
    settings: dict[str, str] = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)
    cwd: str = ""
    gpu_type: str | None = None
    log_dir: str = ""
    data_sha256: dict[str, str] = field(default_factory=dict)  # for each point, of its data's fingerprint
    prepared_sha256: str = ""  # for another program: of what DATA_DIR held, if it was prepared by then
    swept: list[SweptPoint] = field(default_factory=list)  # the points, if they come from a sweep file
    # By arm of that file: the keys of the points that were skipped, as an earlier run has them in another arm.
    borrowed: dict[str, list[str]] = field(default_factory=dict)
    bundles: dict[str, BundleRecord] = field(default_factory=dict)  # by file; none for other people's trainers

    # SHA-256s by which a resume notices the edits that it will not take.
    scripts: dict[str, str] = field(default_factory=dict)  # of the latest submission's, as rendered
    originals: dict[str, str] = field(default_factory=dict)  # of the user's recipe and trainer, where they came from
    unused: dict[str, str] = field(default_factory=dict)  # of the trainers in the snapshot, which no job runs

    # The jobs.
    after: list[str] = field(default_factory=list)  # those of other runs, for which it waits
    jobs: list[str] = field(default_factory=list)  # those of all submissions
    cancelled: list[str] = field(default_factory=list)  # by our own command, as a job that never starts cannot say so
    cluster: str = ""  # the Slurm cluster that has them
    host: str = ""  # where a local job runs
    remote: Remote | None = None
    ended: bool = False  # every remote host has said so, and need not be asked again

    bare: bool = False  # there is no run.json: the trainer was pointed at the folder by hand


@dataclass
class Run:
    """A run folder and its run.json. In the launcher, `leaf` is a point's folder within it, and "" for a plain run."""

    folder: Path
    record: RunRecord

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def backend(self) -> str:
        return self.record.backend

    @property
    def trains(self) -> bool:
        return any(stage.trains for stage in self.record.stages)

    @property
    def owner(self) -> int:
        return self.folder.stat().st_uid

    @property
    def code(self) -> Path:
        """Its code snapshot of the playbook, where it has one. A run with bundles has no trainer there."""
        snapshot = self.folder / "code"
        return snapshot if snapshot.exists() else ROOT

    @property
    def script_job(self) -> str:
        """The id of the one job that runs all the stages, on a backend without a queue."""
        return self.record.stages[0].job

    @property
    def latest_jobs(self) -> list[str]:
        """Those of the latest submission, in the order of its stages."""
        return list(dict.fromkeys(stage.job for stage in self.record.stages if stage.job))

    @property
    def awaits_an_id(self) -> bool:
        """A job has been handed to the scheduler, whose answer has not been recorded."""
        return any(stage.mark and not stage.job for stage in self.record.stages)

    def swept_point(self, leaf: str) -> SweptPoint | None:
        return next((point for point in self.record.swept if point.folder == leaf), None)

    def bundle_of(self, leaf: str) -> Path | None:
        """The file that a point's job runs, if that is a bundle."""
        swept = self.swept_point(leaf)
        file = swept.trainer if swept and swept.trainer else BUNDLE
        return self.folder / file if file in self.record.bundles else None

    def log_of(self, job: str) -> Path:
        return Path(self.record.log_dir, f"{self.record.job}_{job}.out")

    def save(self) -> None:
        self.record.jobs = list(dict.fromkeys(self.record.jobs + self.latest_jobs))
        for name in RECORD_FILES:
            write_json(self.folder / name, {"schema_version": VERSION, **asdict(self.record)})


def parse_record(saved: Json) -> RunRecord | None:
    """None if the record is not whole."""
    # Unknown keys are dropped, and missing ones take the defaults of RunRecord.
    values = {key: value for key, value in saved.items() if key in RunRecord.__dataclass_fields__}
    try:
        values["created"] = float(saved["created"])
        values["stages"] = [StageRecord(**stage) for stage in saved["stages"]]
        values["swept"] = [SweptPoint(**point) for point in saved.get("swept", [])]
        bundles = dict(saved.get("bundles", {}))
        values["bundles"] = {file: BundleRecord(**bundle) for file, bundle in bundles.items()}
        if saved.get("remote"):
            values["remote"] = Remote(**saved["remote"])
        return RunRecord(**values) if values["stages"] else None
    except (KeyError, TypeError, ValueError):
        return None


def read_record(path: Path) -> RunRecord | None:
    saved = read_json(path)
    version = saved.get("schema_version")
    if isinstance(version, int) and version > VERSION:
        raise Unreadable(f"{path.parent} was made by a newer release: upgrade this one")
    return parse_record(saved)


def bare_run(folder: Path) -> Run:
    metrics = folder / "metrics.json"
    if not metrics.exists():
        raise UserError(f"{folder} is not a run folder")
    stage = StageRecord("job", points=[""], trains=True)
    return Run(folder, RunRecord("train", "local", metrics.stat().st_mtime, [stage], bare=True))


def load(folder: Path) -> Run:
    """A run, or a bare folder that the trainer was pointed at by hand."""
    path, copy = (folder / name for name in RECORD_FILES)
    if record := read_record(path):
        return Run(folder, record)
    if not path.exists():
        return bare_run(folder)
    if not os.access(path, os.R_OK):
        raise PermissionError(f"{path} may not be read by you: ask its owner")
    if record := read_record(copy):
        print(f"warning: {path} is damaged, so {copy.name} is used: copy that over it", file=sys.stderr)
        return Run(folder, record)
    raise Unreadable(
        f"{path} is damaged. Its newest job script still continues the run; "
        "move run.json aside to verify, report or sample what it has trained"
    )
