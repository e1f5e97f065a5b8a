"""Choose the files that are copied into the run folder, so that editing the checkout cannot change a queued job."""

from __future__ import annotations

import filecmp
import itertools
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from ..config import jobs
from ..errors import UserError
from ..paths import ROOT
from ..plan import Project
from .draft import Draft

PLAYBOOK = ("launch", "data_prep", "train", "slurm")
RAY_ENTRY = "train/ray_entry.py"  # any run may be resumed on Ray
COPY_BUDGET = 2**28  # bytes of a user's project; the largest files beyond it are linked instead
MOST_FILES = 20_000
SECRET = (
    r"[^.].*\.(pem|key|env)|id_(rsa|ecdsa|ed25519)|"
    r"(secrets?|credentials?|passwords?|token)(\.(ya?ml|json|toml|ini|txt))?"
)
LEFT_OUT = rf"\..*|__pycache__|node_modules|wandb|.*\.pyc|{SECRET}"
CHECKPOINT = r"(?i)ckpt|checkpoint|\.pth$|\.safetensors$"  # never linked: the job would write over the original
NOT_SOURCE = ("pyvenv.cfg", "conda-meta", "code/launch/runtime")  # what marks an environment or a run folder


def is_package(path: Path) -> bool:
    return os.path.exists(path / "__init__.py")


def is_playbook(root: Path) -> bool:
    """This copy of the playbook, or a checkout of it, from which users of the package take the examples."""
    return root == ROOT or all((root / name).exists() for name in ("submit.sh", "launch/runtime", "train/train_gpt.py"))


def is_source_folder(path: Path) -> bool:
    if not os.access(path, os.X_OK) or any((path / mark).exists() for mark in NOT_SOURCE):
        return False
    return is_package(path) or not re.fullmatch(LEFT_OUT, path.name)


def walk(root: Path, skip: set[Path], secrets: list[str] | None = None) -> Iterator[str]:
    """Files and links, less hidden ones, environments, runs, and files that usually hold secrets, which are noted."""
    for folder, subfolders, files in os.walk(root):
        here = Path(folder)
        within = here.relative_to(root)
        for name in sorted(subfolders + files):
            if secrets is not None and re.fullmatch(SECRET, name) and not is_package(here / name):
                secrets.append(str(within / name))
        subfolders[:] = [
            name for name in sorted(subfolders) if here / name not in skip and is_source_folder(here / name)
        ]
        for name in subfolders:
            if (here / name).is_symlink():
                yield str(within / name)
        for name in sorted(files):
            if (here / name).is_file() and not re.fullmatch(LEFT_OUT, name):
                yield str(within / name)


def checkout_around(start: Path) -> Path:
    """The git checkout that holds a folder, or else that folder. A home that is kept in git is no project."""
    if not shutil.which("git"):
        return start
    command = ["git", "-C", str(start), "rev-parse", "--show-toplevel"]
    top = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return Path(top) if top and Path(top) != Path.home() else start


def survey(root: Path, draft: Draft, start: Path | None = None) -> Project:
    """Sort the files of the user's project into those to copy, to link and to leave out. `start` is its program."""
    too_much = UserError(f"{root} holds too much for a snapshot: give TRAINER a folder of its own")
    if root == Path.home():
        raise too_much
    project = Project(root)
    skip = {Path(draft.settings[name]) for name in ("RUNS_DIR", "LOG_DIR", "CACHE_DIR")}
    if is_playbook(root):  # a trainer that lies in it has no use for these
        folders = [root / name for name in ("bench", "docs", "launch", "tests", "tests/releases")]
        skip |= {folder for folder in folders if not (start and start.is_relative_to(folder))}
    names = list(itertools.islice(walk(root, skip, project.secrets), MOST_FILES + 1))
    if len(names) > MOST_FILES:
        raise too_much
    sizes = {name: (root / name).stat().st_size for name in names}
    room = COPY_BUDGET
    for name in sorted(names, key=sizes.__getitem__):
        if not (root / name).is_file():
            project.linked.append(name)
        elif sizes[name] <= room:
            room -= sizes[name]
            project.copied.append(name)
        elif re.search(CHECKPOINT, name):
            project.left_out.append(name)
        else:
            project.linked.append(name)
    return project


def files_under(folder: Path, place: str) -> Iterator[tuple[str, Path]]:
    for name in walk(folder, set()):
        yield f"{place}/{name}", folder / name


def launcher_files(place: str) -> Iterator[tuple[str, Path]]:
    """What a job script takes from the launcher that rendered it."""
    for name in ("launch/__init__.py", "launch/aliases.py", "slurm/modules.sh"):
        yield f"{place}/{name}", ROOT / name
    yield from files_under(ROOT / "launch/runtime", f"{place}/launch/runtime")


def launcher_place(draft: Draft) -> str:
    """A resume keeps the run's trainer. But its script is rendered by this launcher, and needs this one's runtime."""
    if not draft.is_resume:
        return "code"
    for place in sorted(path.name for path in draft.folder.glob("code*")):
        copies = [(draft.folder / name, source) for name, source in launcher_files(place)]
        if all(copy.exists() and filecmp.cmp(copy, source, shallow=False) for copy, source in copies):
            return place
    return f"code.{draft.submission}"


def contents(draft: Draft, launcher: str = "code") -> Iterator[tuple[str, Path]]:
    """Each copied file's place in the run folder, and where it comes from. On a resume, most are there already."""
    for folder in PLAYBOOK:
        if folder == "train" and draft.bundles and not draft.runs_commands:  # the bundle is the one copy of it
            yield f"code/{RAY_ENTRY}", draft.code / RAY_ENTRY
        else:
            yield from files_under(draft.code / folder, f"code/{folder}")
    if launcher != "code":
        yield from launcher_files(launcher)
    if not draft.is_resume:  # it may be the user's own
        yield f"code/slurm/jobs/{draft.job}.toml", jobs.files()[draft.job]
    if draft.project:
        for name in draft.project.copied:
            yield f"project/{name}", draft.project.root / name
    if draft.is_resume and draft.traits.has_volume:  # they travel with each submission
        yield from files_under(draft.folder / "project", "project")
        for name in ("recipe.toml", *draft.bundles):
            yield name, draft.folder / name
