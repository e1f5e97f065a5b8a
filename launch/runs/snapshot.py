"""Copy the code that a plan lists into its run folder."""

from __future__ import annotations

import shutil

from ..plan import Plan


def take(plan: Plan) -> None:
    for name, source in plan.snapshot.items():
        copy = plan.folder / name
        if source != copy:  # on a resume, most of it is there
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copy)
    if not plan.project:
        return
    for name in plan.project.linked:
        link = plan.folder / "project" / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to((plan.project.root / name).resolve())
    (plan.folder / plan.cwd).mkdir(parents=True, exist_ok=True)
