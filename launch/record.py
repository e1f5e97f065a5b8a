"""run.json: what was submitted, and as which jobs."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path

from .errors import UserError
from .files import Json, read_json, write_json
from .paths import ROOT

VERSION = 1


@dataclass
class StageRecord:
    name: str
    points: list[str]  # their folders, within the run folder
    trains: bool
    foreign: bool = False
    job: str = ""  # empty if the latest submission had nothing to do in this stage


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


@dataclass
class RunRecord:
    job: str
    backend: str
    created: float
    stages: list[StageRecord]
    submission: int = 1
    settings: dict[str, str] = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)
    cwd: str = ""
    gpu_type: str | None = None
    log_dir: str = ""
    after: list[str] = field(default_factory=list)  # the jobs of other runs that it waits for
    jobs: list[str] = field(default_factory=list)  # those of all submissions
    cancelled: list[str] = field(default_factory=list)  # by our own command, as a job that never starts cannot say so
    host: str = ""  # where a local job runs
    remote: Remote | None = None
    ended: bool = False  # every remote host has said so, and need not be asked again
    bare: bool = False  # there is no run.json: the trainer was pointed at the folder by hand


@dataclass
class Run:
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
    def code(self) -> Path:
        """The playbook whose programs fit this run: its own snapshot, where it has one."""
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

    def log_of(self, job: str) -> Path:
        return Path(self.record.log_dir, f"{self.record.job}_{job}.out")

    def save(self) -> None:
        write_json(self.folder / "run.json", {"schema_version": VERSION, **asdict(self.record)})


def parse_record(saved: Json) -> RunRecord:
    """Raises KeyError or TypeError if the record is not whole."""
    values = {key: value for key, value in saved.items() if key in RunRecord.__dataclass_fields__}
    values["stages"] = [StageRecord(**stage) for stage in saved["stages"]]
    if not values["stages"]:
        raise KeyError("stages")
    if saved.get("remote"):
        values["remote"] = Remote(**saved["remote"])
    return RunRecord(**values)


def load(folder: Path) -> Run:
    """A run, or a bare folder that the trainer was pointed at by hand."""
    saved = read_json(folder / "run.json")
    if saved.get("schema_version", 0) > VERSION:
        raise UserError(f"{folder} was made by a newer release: upgrade this one")
    try:
        return Run(folder, parse_record(saved))
    except (KeyError, TypeError):
        metrics = folder / "metrics.json"
        if (folder / "run.json").exists() or not metrics.exists():
            raise UserError(f"{folder} is no run folder, or its run.json is damaged") from None
    stage = StageRecord("job", points=[""], trains=True)
    return Run(folder, RunRecord("train", "local", metrics.stat().st_mtime, [stage], bare=True))
