"""The plan: everything that a job will do, checked and decided.

It is never edited. Whoever must change it, as a backend that fits it to a cluster's limits does, makes a new one.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from .record import SweptPoint
from .runtime.identity import sha256_of
from .traits import Traits

if TYPE_CHECKING:
    from .config.gpus import Gpu
    from .config.settings import Settings
    from .config.sites import Pool, Site

Item = TypeVar("Item")


def in_packs(items: list[Item], size: int) -> list[list[Item]]:
    return [items[first : first + size] for first in range(0, len(items), size)]


@dataclass(frozen=True)
class Resources:
    """What one job asks for. All its nodes are alike."""

    pool: Pool  # the partition, QOS and constraint that lead to such nodes
    cpus: int  # per node, as are memory_gb and gpus
    memory_gb: float
    gpus: int = 0
    gpu: Gpu | None = None
    gpu_request: str = ""  # the type as the scheduler knows it
    nodes: int = 1
    seconds: int = 0  # the time limit
    note: str = ""  # for the summary, where the request is not quite what was typed
    needed_memory_gb: float = 0  # by the estimate, where there is one; memory_gb may be more only by habit

    @property
    def processes(self) -> int:
        """Per node."""
        return max(1, self.gpus)

    @property
    def ranks(self) -> int:
        return self.processes * self.nodes

    @property
    def total_gpus(self) -> int:
        return self.gpus * self.nodes


@dataclass(frozen=True)
class Point:
    """One piece of work with a folder of its own: a sweep's point, a chain, or the whole of a plain run."""

    folder: str = ""  # within the run folder
    flags: list[str] = field(default_factory=list)
    done: bool = False
    data_sha256: str = ""  # of its data's fingerprint. The trainer refuses any other data
    trainer: str = ""  # a script of its own, in place of the first word of its stage's program


@dataclass(frozen=True)
class WorkingCopies:
    """Each point of a sweep has the code snapshot, RUN/project, copied to its own folder when it starts."""

    run: Path
    cwd: str  # where a point starts, within its folder

    def place_of(self, word: str) -> str:
        """Within a point's folder, of a word that names a file of the snapshot; empty for any other word."""
        return word.removeprefix(f"{self.run}/") if word.startswith(f"{self.run}/project/") else ""

    def for_point(self, word: str, point: Point) -> str:
        place = self.place_of(word)
        return str(self.run / point.folder / place) if place else word


@dataclass(frozen=True)
class Stage:
    """One program on one allocation, for each of its points. A stage needs all of the one before."""

    name: str
    resources: Resources
    program: list[str]  # what follows `python` or torchrun's own options
    cwd: Path
    torchrun: bool = True
    foreign: bool = False  # the program is not our trainer, and knows nothing of STOP files and metrics.json
    points: list[Point] = field(default_factory=lambda: [Point()])
    parallel: int = 0  # the most tasks at a time; 0 is all
    pack: int = 1  # the most points that a task runs in turn
    needs: list[Path] = field(default_factory=list)  # folders whose work must be complete first
    stop_seconds: int = 120  # from a request to stop until all is saved
    trains: bool = False  # it leaves a model, so `verify`, `report` and `sample` look at it
    writes: str = ""  # a file by which the jobs that need this stage know its work, should that be replaced
    plain_python: bool = False  # TORCHRUN=0: it is placed as torchrun would be, but is one process without ranks
    estimated_seconds: float = 0  # of all its pending points; this and the next two are 0 where they are unknown
    longest_point_seconds: float = 0
    disk_bytes: float = 0
    working_copies: WorkingCopies | None = None  # without them, all points start in `cwd`

    @property
    def is_array(self) -> bool:
        return len(self.points) > 1

    @property
    def pending(self) -> list[tuple[int, Point]]:
        return [(index, point) for index, point in enumerate(self.points) if not point.done]

    @property
    def is_packed(self) -> bool:
        return self.is_array and self.pack > 1

    @property
    def tasks(self) -> dict[int, list[Point]]:
        """The array's tasks that have work left, by their numbers."""
        if self.is_packed:
            points = [point for _, point in self.pending]
            return dict(enumerate(in_packs(points, self.pack)))
        # A task has the number of its point, so a resume submits a sparse array such as 2,5.
        return {index: [point] for index, point in self.pending}

    def command(self, point: Point) -> list[str]:
        words = [point.trainer or self.program[0], *self.program[1:], *point.flags]
        if self.working_copies:
            return [self.working_copies.for_point(word, point) for word in words]
        return words

    @property
    def has_own_trainers(self) -> bool:
        return any(point.trainer for point in self.points)

    @property
    def warning_seconds(self) -> int:
        """How long before the limit to ask for a stop; never so long that a start would get nothing done."""
        slurms_most = 65535  # the largest delay that sbatch --signal takes
        return max(1, min(self.stop_seconds, self.resources.seconds // 3, slurms_most))


@dataclass(frozen=True)
class Project:
    """The user's own trainer and the files around it, by their paths within `root`."""

    root: Path
    copied: list[str] = field(default_factory=list)
    linked: list[str] = field(default_factory=list)  # its own links to folders elsewhere
    left_out: list[str] = field(default_factory=list)  # for their size
    ignored: list[str] = field(default_factory=list)  # by git
    secrets: list[str] = field(default_factory=list)
    bundled: list[str] = field(default_factory=list)  # the copies of our trainer that are in a bundle instead
    shortcuts: dict[str, str] = field(default_factory=dict)  # the snapshot's other links, and where they lead


@dataclass(frozen=True)
class Bundle:
    """A trainer, joined with the harness into the one file that a job runs."""

    text: str
    original: str = ""  # the user's copy; empty for the shipped trainer
    place: str = ""  # where that would lie in the run folder
    project: Path | None = None  # the folder that RUN/project will be a snapshot of
    path: Path | None = None  # on a resume, the run's own file
    earlier: tuple[str, ...] = ()  # the SHA-256s that it was submitted with before
    advice: str = ""  # what the copy lacks of the shipped trainer

    @property
    def digests(self) -> list[str]:
        """With its own, which comes last."""
        own = sha256_of(self.path) if self.path else hashlib.sha256(self.text.encode()).hexdigest()
        others = [digest for digest in self.earlier if digest != own]
        return [*others, own]


@dataclass(frozen=True)
class ExtraSet:
    """A set of data that is mixed with the first."""

    name: str
    place: str
    files: list[str]  # empty while any set of the mixture is missing
    train_tokens: int | None = None


def spelled(sets: list[ExtraSet]) -> str:
    """As the trainer's --extra-data takes them."""
    return ",".join(f"{extra.name}={extra.place}" for extra in sets)


@dataclass(frozen=True)
class TrainingData:
    """The token files that a job reads, as its trainer describes them."""

    input_bin: str = ""
    input_val_bin: str = ""
    train_files: list[str] = field(default_factory=list)  # empty while the data is missing
    val_files: list[str] = field(default_factory=list)
    fingerprint: str = ""  # it follows from the tokens, wherever they lie
    extra: list[ExtraSet] = field(default_factory=list)

    @property
    def all_files(self) -> list[str]:
        return [*self.train_files, *self.val_files, *(name for extra in self.extra for name in extra.files)]


@dataclass(frozen=True)
class DataSize:
    train_tokens: int | None  # None: all that the source has
    val_tokens: int | None
    vocab: int
    content: str = "text"  # or "conversations"


@dataclass(frozen=True)
class Preparation:
    """The token files that a job writes."""

    out: str
    size: DataSize
    download: list[str] = field(default_factory=list)  # a program to run here first, where the job has no internet
    tokenizer: str = ""  # as data_prep spells it
    is_done: bool = False  # only a dry run gets this far then


class Line(NamedTuple):
    """A line of the summary that is shown before a job starts."""

    label: str
    text: str


@dataclass(frozen=True)
class Plan:
    # The request.
    job: str
    kind: str
    name: str
    folder: Path
    settings: Settings
    site: Site
    flags: list[str]  # the user's, with their paths pinned, as a resume will take them
    run_id: str = ""  # tells the run from an earlier one of the same name
    submission: int = 1  # each resume adds one
    traits: Traits = Traits()

    # The work.
    stages: list[Stage] = field(default_factory=list)
    after: list[str] = field(default_factory=list)  # other runs' jobs that must succeed first
    data: TrainingData = TrainingData()
    preparation: Preparation | None = None
    swept: list[SweptPoint] = field(default_factory=list)  # the points, if they come from a sweep file
    borrowed: dict[str, list[str]] = field(default_factory=dict)  # as in RunRecord
    on_cpu: bool = False  # the flags say so, whatever is allocated

    # What the job starts in.
    python: str = "python3"
    modules: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    container: str = ""  # the runtime, if the job runs in CONTAINER_IMAGE
    image: str = ""  # as that runtime spells it
    mounts: list[str] = field(default_factory=list)  # the folders that the container must see

    # What goes into the run folder.
    code: Path = Path()  # the playbook whose trainer is run
    bundles: dict[str, Bundle] = field(default_factory=dict)  # by file. A first submission has them in `files` too
    launcher: str = "code"  # the folder there with the launch/runtime that the job script calls
    snapshot: dict[str, Path] = field(default_factory=dict)  # each file's place there, and where it comes from
    links: dict[str, Path] = field(default_factory=dict)  # the same for large files, which are hard links if they can
    files: dict[str, str] = field(default_factory=dict)  # each further file's place, and its text
    originals: dict[str, str] = field(default_factory=dict)  # the user's files that are copied, and their SHA-256s
    project: Project | None = None
    cwd: str = ""  # where the user's own trainer starts, within the run folder

    summary: list[Line] = field(default_factory=list)

    @property
    def backend(self) -> str:
        return self.settings["BACKEND"]

    @property
    def dry(self) -> bool:
        return self.settings.on("DRY_RUN")

    @property
    def submission_id(self) -> str:
        return f"{self.run_id}-{self.submission}"

    def script_name(self, stem: str, suffix: str) -> str:
        """A resume keeps the scripts before it."""
        if self.submission == 1:
            return stem + suffix
        return f"{stem}.{self.submission}{suffix}"

    def with_line(self, label: str, text: str) -> Plan:
        return replace(self, summary=[*self.summary, Line(label, text)])

    def with_env(self, **variables: str) -> Plan:
        return replace(self, env=self.env | variables)
