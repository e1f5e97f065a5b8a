"""JOB_TEMPLATE, or a job file's `template`. The run keeps a copy, from which a resume renders its script."""

from __future__ import annotations

import os
from pathlib import Path

from .. import near_names, render
from ..config import credentials
from ..config.templates import FOLDER, IN_THE_RUN, SHIPPED, locate
from ..errors import UserError
from ..paths import config_folder
from .draft import Draft


def files_of(main: Path) -> dict[str, Path]:
    """The template, and those of the user's that it extends, includes or imports, by their names."""
    found = {main.name: main}
    waiting = [main]
    while waiting:
        for name in render.names_in(waiting.pop()):
            if name in found or name.startswith((SHIPPED, "/")) or ".." in Path(name).parts:
                continue
            places = (main.parent / name, config_folder() / "templates" / name)
            if path := next(filter(os.path.isfile, places), None):
                found[name] = path
                waiting.append(path)
    return found


def take(draft: Draft) -> None:
    given = draft.settings["JOB_TEMPLATE"]
    if not given or (draft.is_resume and given.startswith(IN_THE_RUN)):
        return
    located = locate(given, Path.cwd())
    if located.startswith(SHIPPED):
        draft.pin(JOB_TEMPLATE=located)
        return
    if not os.path.isfile(located):
        raise UserError(
            f"the template {located} is not a file{near_names.hint(located)}: "
            f"put it there or in {config_folder() / 'templates'}, or name another"
        )
    for name, path in files_of(Path(located)).items():
        if credentials.holds_a_secret(path):
            raise UserError(
                f"{path} seems to hold a key or token, which would be written into the job script: "
                "export it in your shell, or have the template read it from a file"
            )
        draft.copies[f"{FOLDER}/{name}"] = path
        draft.note_original(path)
    draft.pin(JOB_TEMPLATE=IN_THE_RUN + Path(located).name)
    draft.say("note", f"the job script comes from the template {located}")
