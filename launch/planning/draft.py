"""A plan while it is being made, and what planning may ask of the world outside it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from .. import older_runs
from ..config import recipes
from ..config.limits import JobLimit
from ..config.settings import Settings
from ..config.sites import CpuPool, GpuPool, Pool, Site
from ..errors import UserError
from ..files import Json
from ..plan import Bundle, DataSize, Line, Preparation, Project, TrainingData
from ..record import SweptPoint
from ..runtime.identity import sha256_of
from ..traits import Traits


class Scheduler(Protocol):
    """What a cluster offers this user."""

    def gpu_pools(self, account: str, only: str = "") -> dict[str, GpuPool]: ...

    def cpu_pool(self, account: str, only: str = "") -> CpuPool: ...

    def shows_nodes(self) -> bool: ...

    def why_no_gpus(self, account: str) -> list[str]:
        """What shuts the user out of each partition that has some."""

    def array_limit(self) -> int:
        """The most tasks in an array; 0 if it does not say."""

    def array_size(self) -> JobLimit:
        """The same, with the name of the limit."""

    def queue_limits(self, site: Site, account: str, pool: Pool) -> list[JobLimit]:
        """How many more jobs the user may queue there."""

    def node_sizes(self, pool: Pool, kind: str) -> list[int]:
        """The GPUs of that type on each of the pool's nodes."""


@dataclass(frozen=True)
class Environment:
    """The Python environment that a job on this machine's disk runs in."""

    path: Path
    modules: list[str]
    variables: dict[str, str]
    needs_image: bool  # for GPUs, as no such build of torch runs on this machine
    notes: list[str]


@dataclass(frozen=True)
class RunningPreparation:
    """Another run that is making token files."""

    name: str
    job: str  # of its last stage
    folder: Path  # that stage's, as the job sees it
    can_be_awaited: bool  # by the job that is being planned
    size: DataSize
    tokenizer: str  # as data_prep spells it; empty if that is unknown


@dataclass(frozen=True)
class FoundModel:
    """Another run's weights, or a file of them."""

    name: str
    path: Path  # a folder or a file, on this machine
    on_volume: str  # the same as pods see it; empty if they do not
    is_training: bool = False
    job: str = ""  # the one that trains it
    can_be_awaited: bool = False


@dataclass(frozen=True)
class FoundParent:
    """The run that a fork goes on from."""

    model: FoundModel
    flags: list[str]  # that say where its data is, and whether it trains on CPUs
    bundle: Bundle | None  # without its text; None if its job runs none
    cwd: str
    first_weights: Path | None  # if it is fine-tuned
    is_only_on_a_volume: bool
    is_completed: bool
    created: float  # it tells the run from an earlier one of the same name
    unrecorded_trainer: Path | None  # of format 1, which keeps no copy beside its checkpoints


@dataclass(frozen=True)
class EarlierPoint:
    """One of another run of the same sweep file."""

    run: str
    point: SweptPoint
    state: str


@dataclass(frozen=True)
class Verdict:
    """A trainer's answer about its self-check. train/harness/self_check/verdicts.py sends it."""

    outcome: str  # shipped, passed, failed, skipped, needed, or unavailable on this machine
    problem: str = ""
    notes: list[str] = field(default_factory=list)
    config: Json = field(default_factory=dict)  # what to give --self-check, if that is needed

    @classmethod
    def from_answer(cls, answer: Json) -> Verdict:
        return cls(
            outcome=answer["outcome"],
            problem=answer.get("problem", ""),
            notes=answer.get("notes", []),
            config=answer.get("config") or {},
        )


class Standing(NamedTuple):
    """How a point stands with the self-check, as its trainer describes it."""

    file: str  # the bundle's
    point: str
    verdict: Verdict


class Surroundings(Protocol):
    """commands/shared/surroundings.py answers these, so planning knows no backend, environment or other run."""

    def scheduler(self) -> Scheduler | None:
        """None if the backend has none, or if a dry run cannot reach it."""

    def gpu_allowance(self, partition: str, gpu_type: str) -> int:
        """The most GPUs that the scheduler's limits allow one job there; 0 if they do not say."""

    def environment(self) -> Environment:
        """It is refused if the job needs it and it is not ready."""

    def ask(self, arguments: list[str], request: Any = None) -> Any:
        """The JSON answer of one of the run's own programs."""

    def bundle(self, trainer: str, program: str, name: str, place: str) -> Json:
        """The answer of `python train bundle`."""

    def ask_trainer(self, bundle: Bundle, question: str, request: Json) -> Json:
        """Its answer to --describe or --self-check."""

    def tell(self, label: str, text: str) -> None:
        """Show a line at once, before something that takes a while."""

    def has_module(self, name: str) -> bool:
        """Whether `python -m` would find it, from the current folder."""

    def preparation_of(self, data_dir: str) -> RunningPreparation | None: ...

    def tokenizer_of_run(self, word: str) -> str:
        """A built-in one's name, or the folder that has or will have its file. Empty if the word names no run."""

    def find_model(self, word: str) -> FoundModel: ...

    def find_parent(self, word: str) -> FoundParent: ...

    def trainer_of_parent(self, word: str) -> Path | None:
        """None for the shipped one."""

    def unedited_trainer(self, trainer: str, text: str) -> str:
        """The shipped trainer of that path, in the version that `text` was edited from if that can be found."""

    def earlier_points(self, sweep_file: str) -> list[EarlierPoint]: ...

    def helpers_of(self, script: Path, project: Path) -> list[Path]:
        """The modules that it imports, and the kernels and files of settings that it names."""

    def code_digests(self, script: Path, project: Path) -> list[str]:
        """Of a trainer and all the code that it uses: today's, then those that an older release may have stored."""

    def project_digests(self, project: Project) -> list[str]:
        """The same, of all the code and settings in another program's project."""


@dataclass
class Draft:
    """The planning of one job fills this in, and planner.finish turns it into a Plan, which explains the fields."""

    job: str
    kind: str
    name: str
    folder: Path
    settings: Settings
    site: Site
    traits: Traits
    flags: list[str]
    code: Path
    surroundings: Surroundings
    run_id: str

    # From the submissions before this one.
    submission: int = 1
    done: set[str] = field(default_factory=set)  # the points that they completed
    data_sha256: dict[str, str] = field(default_factory=dict)  # of the data that they recorded for each point

    container: str = ""
    env: dict[str, str] = field(default_factory=dict)
    trainer_variables: dict[str, str] = field(default_factory=dict)  # those of `env` that the user has set
    files: dict[str, str] = field(default_factory=dict)
    copies: dict[str, Path] = field(default_factory=dict)  # further files of the snapshot
    links: dict[str, Path] = field(default_factory=dict)
    reads: list[str] = field(default_factory=list)  # further folders that a container must see
    originals: dict[str, str] = field(default_factory=dict)
    project: Project | None = None
    bundles: dict[str, Bundle] = field(default_factory=dict)
    trainer: str = ""  # the file of the bundle that is asked and run. In an older run, the path of its copy, if any
    standings: list[Standing] = field(default_factory=list)
    runs_commands: bool = False  # the job calls `train COMMAND`, so its snapshot needs all of train/
    cwd: str = ""
    data: TrainingData = TrainingData()
    preparation: Preparation | None = None
    swept: list[SweptPoint] = field(default_factory=list)
    borrowed: dict[str, list[str]] = field(default_factory=dict)  # as in RunRecord
    identities: dict[str, str] = field(default_factory=dict)  # today's, by those that older releases gave the points
    on_cpu: bool = False
    awaits_parent: bool = False  # of a fork: the checkpoint may be still to come, or out of sight
    needs: list[Path] = field(default_factory=list)  # the folders that are preparing a sweep file's data
    after: list[str] = field(default_factory=list)
    summary: list[Line] = field(default_factory=list)

    @property
    def dry(self) -> bool:
        return self.settings.on("DRY_RUN")

    @property
    def is_resume(self) -> bool:
        return self.submission > 1

    @property
    def is_older(self) -> bool:
        """It resumes a run of format 1 or 2."""
        return self.is_resume and older_runs.is_older_snapshot(self.code)

    def command(self, name: str) -> list[str]:
        """`train COMMAND`, as it is called within the run's code."""
        return [older_runs.command_file(name)] if self.is_older else ["train", name]

    def job_command(self, name: str) -> list[str]:
        """The same, as the job calls it."""
        self.runs_commands = True
        program, *words = self.command(name)
        return [str(self.folder / "code" / program), *words]

    def pin(self, **values: str) -> None:
        """Record settings in a form that a resume can take, from any directory and with any config file."""
        self.settings = self.settings.with_chosen(**values)

    def note_original(self, path: str | Path) -> None:
        """Of a user's file that the run copies, so that a resume can tell if it has been edited since."""
        expanded = os.path.expanduser(path)
        self.originals[os.path.abspath(expanded)] = sha256_of(expanded)

    def note_recipe(self, path: str) -> None:
        """The run's copy also has the settings of the recipes that this one extends."""
        self.note_original(path)
        for base in recipes.bases_of(Path(path)):
            self.note_original(base)

    def say(self, label: str, text: str) -> None:
        self.summary.append(Line(label, text))

    def refuse_unless_dry(self, message: str) -> None:
        """For a fault of this machine or account: a dry run may be meant for another, so it only warns."""
        if not self.dry:
            raise UserError(message)
        self.say("warning", message)
