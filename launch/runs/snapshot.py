"""Copy the code that a plan lists into its run folder."""

from __future__ import annotations

import shutil
from pathlib import Path

from ..plan import Plan


def link_or_copy(source: Path, target: Path) -> None:
    """A hard link takes no room, and outlives the original."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:  # it is on another disk, or is a colleague's
        shutil.copy(source, target)


def take(plan: Plan) -> None:
    for name, source in plan.snapshot.items():
        copy = plan.folder / name
        if source != copy:  # on a resume, most of it is there
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copy)
    for name, source in plan.links.items():
        link_or_copy(source.resolve(), plan.folder / name)
    if not plan.project:
        return
    for name in plan.project.linked:
        link = plan.folder / "project" / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to((plan.project.root / name).resolve())
    (plan.folder / plan.cwd).mkdir(parents=True, exist_ok=True)
    for name, target in plan.project.shortcuts.items():
        (plan.folder / "project" / name).symlink_to(target)
