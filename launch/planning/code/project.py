"""Sort the files of the user's project into those that a code snapshot takes, and those that it leaves out.

A file is copied or left out, and never linked: a job could write through a link, and no mode stops one that is root.
"""

from __future__ import annotations

import fnmatch
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ... import near_names
from ...config import credentials
from ...errors import UserError
from ...formatting import shortlist
from ...plan import Project

# Ask git which files of a project are ignored. A .gitignore counts outside a checkout too, as in a download.


def git(folder: Path, *words: str, given: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["git", "-C", str(folder), *words], input=given, capture_output=True)


def top_of_checkout(folder: Path) -> Path | None:
    """The top of the git checkout around a folder, if any. A home folder that is kept in git is not a project."""
    if not shutil.which("git"):
        return None
    answer = git(folder, "rev-parse", "--show-toplevel")
    top = os.fsdecode(answer.stdout).removesuffix("\n")
    if not top or Path(top) == Path.home():
        return None
    return Path(top)


def ignored_among(root: Path, names: list[str]) -> set[str]:
    """Those of `names` that git ignores. They are paths from `root`, and none lies within a submodule.

    A tracked file is never ignored.
    """
    if not shutil.which("git"):
        for name in names:
            if os.path.basename(name) == ".gitignore":
                raise UserError(f"{root / name} says what to keep out of the run folder: install git, which reads it")
        return set()
    given = b"".join(os.fsencode(f"./{name}\0") for name in names)  # without ./, a leading colon has a meaning
    question = ["check-ignore", "-z", "--stdin"]
    if top_of_checkout(root):
        answer = git(root, *question, given=given)
    else:
        # git reads .gitignore only in a repository, so it is lent an empty one.
        with tempfile.TemporaryDirectory(prefix="slowrun-") as empty:
            git(Path(empty), "init", "--bare", "--template=")
            answer = git(root, f"--git-dir={empty}", "--work-tree=.", *question, given=given)
    if answer.returncode > 1:  # 1 means that none is ignored
        raise UserError(f"git cannot say which files of {root} are ignored: {os.fsdecode(answer.stderr).strip()}")
    return {os.fsdecode(name).removeprefix("./") for name in answer.stdout.split(b"\0") if name}


COPY_BUDGET = 2**30  # bytes; the largest files beyond it are left out
MOST_FILES = 20_000
NEVER_SOURCE = r"\..*|__pycache__|node_modules|wandb|.*\.pyc"
CHECKPOINT = r"(?i)ckpt|checkpoint|\.pth$|\.safetensors$"  # likely an earlier output, and so the last to get room
MARKS = ("pyvenv.cfg", "conda-meta", "code/launch/runtime")  # of an environment or a run folder
IMPORT = r"(?m)^[ \t]*(?:from|import)[ \t]+([\w.]+)"


def is_package(path: Path) -> bool:
    return os.path.exists(path / "__init__.py")


def is_never_source(path: Path) -> bool:
    if path.is_dir() and not os.access(path, os.R_OK | os.X_OK):
        return True
    if path.is_dir() and any((path / mark).exists() for mark in MARKS):
        return True
    return bool(re.fullmatch(NEVER_SOURCE, path.name)) and not is_package(path)


def too_much(root: Path) -> UserError:
    return UserError(f"{root} holds too much for a code snapshot: give TRAINER a folder of its own")


@dataclass
class Survey:
    project: Project
    skip: set[Path]  # folders that are no part of it
    start: Path | None  # its program: a script, or a package
    wanted: list[str]  # SNAPSHOT_INCLUDE: paths and patterns from the project's top
    sizes: dict[str, int] = field(default_factory=dict)  # of the files to copy, if there is room
    starts_in_an_ignored_folder: bool = False

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.project.root).as_posix()

    def is_named(self, path: Path) -> bool:
        name = self.name_of(path)
        return any(name == wanted or fnmatch.fnmatchcase(name, wanted) for wanted in self.wanted)

    def is_wanted(self, path: Path) -> bool:
        within = [folder for folder in (path, *path.parents) if folder.is_relative_to(self.project.root)]
        return any(map(self.is_named, within))

    def may_hold_wanted(self, folder: Path) -> bool:
        parts = self.name_of(folder).split("/")
        for wanted in self.wanted:
            # The folder's path and the pattern are compared part by part, as far as the shorter one goes.
            pairs = zip(parts, wanted.split("/"), strict=False)
            if all(fnmatch.fnmatchcase(part, pattern) for part, pattern in pairs):
                return True
        return False

    def leads_to_start(self, path: Path) -> bool:
        return bool(self.start and self.start.is_relative_to(path))

    def is_its_code(self, path: Path) -> bool:
        """A program may lie in an ignored folder. It still needs its modules, but no other file from there."""
        if self.leads_to_start(path):
            self.starts_in_an_ignored_folder |= path.is_dir()
            return True
        if not self.start or not self.starts_in_an_ignored_folder:
            return False
        if not path.is_relative_to(self.start.parent):
            return False
        return path.suffix == ".py" or is_package(path)

    def walk(self, checkout: Path) -> None:
        """Visit a level at a time, so that git is asked only a few times, and no ignored folder is listed."""
        is_a_snapshot = (checkout.parent / "run.json").exists()  # it has been sorted, and may lie in an ignored runs/
        folders = [checkout]
        while folders:
            entries = []
            for folder in folders:
                entries += sorted(folder.iterdir())
            names = {path: str(path.relative_to(checkout)) for path in entries}
            ignored = set() if is_a_snapshot else ignored_among(checkout, list(names.values()))
            folders = []
            for path, name in names.items():
                is_ignored = name in ignored and not self.is_its_code(path)
                if not self.visit(path, is_ignored):
                    continue
                if (path / ".git").exists():  # a submodule has rules of its own
                    self.walk(path)
                else:
                    folders.append(path)

    def visit(self, path: Path, is_ignored: bool) -> bool:
        """Returns whether it is a folder to look into."""
        name = self.name_of(path)
        holds_wanted = path.is_dir() and self.may_hold_wanted(path) and not is_never_source(path)
        is_asked_for = self.is_named(path) or holds_wanted
        if path in self.skip:
            return False
        if is_never_source(path) and not is_asked_for and not self.leads_to_start(path):
            return False
        if self.is_secret(path) and not self.is_named(path):
            self.project.secrets.append(name)
        elif path.is_dir() and path.is_symlink():
            self.take_link(path)
        elif is_ignored and not is_asked_for and not self.is_wanted(path):
            self.project.ignored.append(name)
        elif path.is_dir():
            return True
        elif path.is_file():
            self.sizes[name] = path.stat().st_size
        if len(self.sizes) > MOST_FILES:
            raise too_much(self.project.root)
        return False

    def is_secret(self, path: Path) -> bool:
        if path.is_dir():
            return credentials.has_secret_name(path) and not is_package(path) and not self.leads_to_start(path)
        if not path.is_file():
            return False
        if not os.access(path, os.R_OK):  # its owner has kept it from us
            return True
        names = (path, path.resolve())
        return any(map(credentials.has_secret_name, names)) or credentials.holds_a_secret(path)

    def take_link(self, link: Path) -> None:
        """Keep a link to a folder. One that leads elsewhere is how a project names its data.

        No link may lead back to the original files, so one within the project is made relative, and one to a folder
        above the project is dropped.
        """
        root = self.project.root.resolve()
        target = link.resolve()
        name = self.name_of(link)
        if target.is_relative_to(root):
            self.project.shortcuts[name] = os.path.relpath(target, link.parent.resolve())
        elif not root.is_relative_to(target):
            self.project.linked.append(name)

    def place_in_line(self, name: str) -> tuple[bool, int]:
        """Small files get room first, and checkpoints last."""
        return bool(re.search(CHECKPOINT, name)), self.sizes[name]

    def fill_the_budget(self) -> None:
        room = COPY_BUDGET
        for name in sorted(self.sizes, key=self.place_in_line):
            if self.is_wanted(self.project.root / name):
                self.project.copied.append(name)
            elif self.sizes[name] <= room:
                room -= self.sizes[name]
                self.project.copied.append(name)
            else:
                self.project.left_out.append(name)


def wanted_in(root: Path, setting: str) -> list[str]:
    wanted = []
    for given in setting.split(","):
        given = given.strip()
        if not given:
            continue
        name = os.path.relpath(root / os.path.expanduser(given), root)
        if name.split("/")[0] == "..":
            raise UserError(f"SNAPSHOT_INCLUDE={given} is outside the project {root}: the job can read it where it is")
        if not os.path.lexists(root / name) and not any(root.glob(name)):
            raise UserError(
                f"SNAPSHOT_INCLUDE: there is no {root / name}{near_names.hint(root / name)}: "
                "give paths from the top of the project"
            )
        wanted.append(name)
    return wanted


def refuse_missing_code(project: Project, script: Path) -> None:
    """Refuse a script that imports a module which is not copied.

    Otherwise the job would fail after its wait in the queue, or go on without a module whose import is optional.
    """
    absent = {project.root / name: name for name in (*project.ignored, *project.secrets)}
    if script in absent:
        raise UserError(f"{script} holds a key or an access token, and is copied: pass that in the environment")
    # In Latin-1 every byte is a character, and the pattern is ASCII.
    imported = re.findall(IMPORT, script.read_text("latin-1"))
    modules = []
    for module in imported:
        parts = [part for part in module.split(".") if part]  # a relative import starts with dots
        modules.append(script.parent.joinpath(*parts))
    needed = []
    for path, name in absent.items():
        is_code = path.suffix == ".py" or is_package(path)
        if is_code and any(module.is_relative_to(path.with_suffix("")) for module in modules):
            needed.append(name)
    if needed:
        raise UserError(
            f"{script.name} imports {shortlist(needed)}, which git ignores or which holds a secret, and so stays out "
            f"of the run folder. To copy it all the same, set SNAPSHOT_INCLUDE={','.join(needed)}"
        )


def uncommitted_in(root: Path, folders: Sequence[str]) -> list[Path]:
    """The files there that git shows as new or changed."""
    listing = git(root, "ls-files", "-z", "--others", "--modified", "--exclude-standard", "--", *folders).stdout
    return [root / os.fsdecode(name) for name in listing.split(b"\0") if name]


def sort_files(root: Path, skip: set[Path], start: Path | None, include: str) -> Project:
    if root == Path.home():
        raise too_much(root)
    survey = Survey(Project(root), skip, start, wanted_in(root, include))
    survey.walk(root)
    survey.fill_the_budget()
    if start and start.is_file():
        refuse_missing_code(survey.project, start)
    return survey.project
