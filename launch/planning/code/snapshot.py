"""Choose the files that are copied into the run folder, so that editing the checkout cannot change a queued job."""

from __future__ import annotations

import filecmp
import os
from collections.abc import Iterator
from pathlib import Path

from ...config import credentials, jobs, trainers
from ...errors import UserError
from ...paths import IN_CHECKOUT, ROOT
from ...plan import Project
from ..draft import Draft
from . import project

PLAYBOOK = ("launch", "data_prep", "train", "slurm")
RAY_ENTRY = "train/ray_entry.py"  # any run may be resumed on Ray


def is_playbook(root: Path) -> bool:
    """This copy of the playbook, or a checkout of it, from which users of the package take the examples."""
    signs = ("submit.sh", "launch/runtime", "train/train_gpt.py")
    return root == ROOT or all((root / name).exists() for name in signs)


def checkout_around(start: Path) -> Path:
    """The git checkout that holds a folder, or else that folder."""
    return project.top_of_checkout(start) or start


def survey(root: Path, draft: Draft, start: Path | None = None) -> Project:
    """The files of the user's project. `start` is its program."""
    skip = {Path(draft.settings[name]) for name in ("RUNS_DIR", "LOG_DIR", "CACHE_DIR")}
    if is_playbook(root):  # a trainer that lies in it has no use for these
        folders = [root / name for name in ("bench", "docs", "launch", "tests", "tests/formats/releases")]
        skip |= {folder for folder in folders if not (start and start.is_relative_to(folder))}
    is_a_snapshot = (root.parent / "run.json").exists()  # all that it holds was chosen for its run
    include = "" if is_a_snapshot else draft.settings["SNAPSHOT_INCLUDE"]
    return project.sort_files(root, skip, start, include)


def walk(folder: Path) -> Iterator[Path]:
    """The files of the playbook or of a run's snapshot, less hidden ones and credentials."""
    for parent, subfolders, files in os.walk(folder):
        entries = [Path(parent, name) for name in sorted(subfolders + files)]
        entries = [path for path in entries if not project.is_never_source(path)]
        # os.walk descends only into the folders that are left in this list.
        subfolders[:] = [path.name for path in entries if path.is_dir()]
        yield from (path for path in entries if path.is_file() and not credentials.has_secret_name(path))


def files_under(folder: Path, place: str) -> Iterator[tuple[str, Path]]:
    for path in walk(folder):
        yield f"{place}/{path.relative_to(folder)}", path


def refuse_keys_in_playbook(draft: Draft) -> None:
    """Reading all its files would slow each submission, so git says which are the user's own work."""
    if draft.is_resume or not IN_CHECKOUT:
        return
    files = {path for folder in PLAYBOOK for path in walk(ROOT / folder)}
    if project.top_of_checkout(ROOT) == ROOT:
        files &= {ROOT / trainers.shipped_for(draft.settings), *project.uncommitted_in(ROOT, PLAYBOOK)}
    if found := sorted(filter(credentials.holds_a_secret, files)):
        raise UserError(
            f"{found[0]} seems to hold a key or token, which would be copied into the run folder: "
            "pass that in the environment, or move the file out of the playbook's folders"
        )


def playbook_files(draft: Draft) -> dict[str, Path]:
    """Users keep files of their own in their checkout, and have git ignore those that are private."""
    files: dict[str, Path] = {}
    for folder in PLAYBOOK:
        if folder == "train" and draft.bundles and not draft.runs_commands:  # the bundle is the one copy of it
            files[RAY_ENTRY] = draft.code / RAY_ENTRY
        else:
            files.update(files_under(draft.code / folder, folder))
    private = set()
    if (draft.code / ".git").exists():
        private = project.ignored_among(draft.code, list(files))
    return {f"code/{name}": path for name, path in files.items() if name not in private}


def launcher_files(place: str) -> Iterator[tuple[str, Path]]:
    """What a job script takes from the launcher that rendered it."""
    for name in ("launch/__init__.py", "slurm/modules.sh", "slurm/caches.sh"):
        yield f"{place}/{name}", ROOT / name
    yield from files_under(ROOT / "launch/runtime", f"{place}/launch/runtime")


def launcher_place(draft: Draft) -> str:
    """A resume keeps the run's trainer. But its script is rendered by this launcher, and needs this one's runtime."""
    if not draft.is_resume:
        return "code"
    # An earlier copy is used again if it is identical. None is ever changed, as its job scripts must keep working.
    for place in sorted(path.name for path in draft.folder.glob("code*")):
        copies = [(draft.folder / name, source) for name, source in launcher_files(place)]
        if all(copy.exists() and filecmp.cmp(copy, source, shallow=False) for copy, source in copies):
            return place
    return f"code.{draft.submission}"


def contents(draft: Draft, launcher: str = "code") -> Iterator[tuple[str, Path]]:
    """Each copied file's place in the run folder, and where it comes from. On a resume, most are there already."""
    yield from playbook_files(draft).items()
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
