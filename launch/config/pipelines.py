"""Pipeline files: those in slurm/pipelines, over them the user's own, and any that is named by its path."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import near_names
from ..errors import UserError, choices
from ..files import Json, read_toml
from ..paths import ROOT, config_folder
from . import jobs
from .settings import SETTINGS

NAME = r"\w[\w.+-]{0,59}"
STEP_NAME = r"[a-z][a-z0-9_-]{0,29}"  # upper case is for settings
PLACEHOLDER = re.compile(r"\{\{([A-Za-z][\w-]*)\}\}|(?<!\$)\{([A-Za-z][\w-]*)\}")
PLACES = ("folder", "here")  # the pipeline's own folder, and that of its file
TYPED_FLAGS = "{flags}"
OF_THE_WHOLE = ("RUN_NAME", "RUNS_DIR", "BACKEND", "SITE", "SLURM_CLUSTERS", "DRY_RUN", "WAIT", "AFTER")
SWEEP_DIGEST = "the sweep file"  # the key under which a step's definition has the digest of that file
NAMING_A_RUN = ("MODEL", "INIT_FROM", "FORK_FROM")
COMMANDS_ON_A_RESULT = ("verify", "export", "sample", "chat", "report", "compare")


@dataclass(frozen=True)
class Step:
    """Its texts still have their placeholders."""

    name: str
    job: str
    settings: dict[str, str]
    flags: list[str]
    after: list[str]

    @property
    def placeholders(self) -> list[str]:
        return [name for text in (*self.settings.values(), *self.flags) for name in placeholders_in(text)]


@dataclass(frozen=True)
class Pipeline:
    path: Path
    help: str
    settings: dict[str, str]
    steps: list[Step]


def placeholders_in(text: str) -> list[str]:
    return [name for _, name in PLACEHOLDER.findall(text) if name]


def filled(text: str, value_of: Callable[[str], str]) -> str:
    """In one pass, so that a value stays text. {{name}} stands for {name} itself."""
    return PLACEHOLDER.sub(lambda found: value_of(found[2]) if found[2] else f"{{{found[1]}}}", text)


def files() -> dict[str, Path]:
    """By the name that is typed."""
    folders = (ROOT / "slurm/pipelines", config_folder() / "pipelines")
    paths = [path for folder in folders for path in sorted(folder.glob("*.toml"))]
    return {path.stem: path for path in paths if re.fullmatch(NAME, path.stem, re.ASCII)}


def file_for(word: str) -> Path | None:
    """None if the word names no pipeline."""
    if not word.lower().endswith(".toml"):
        return files().get(word)
    path = Path(os.path.abspath(os.path.expanduser(word)))
    if not path.is_file():
        raise UserError(f"there is no pipeline file {word}{near_names.hint(word)}: give one, or a job's name")
    return path


def table(value: Any, where: str) -> Json:
    if not isinstance(value, dict):
        raise UserError(f"{where} must be a table, under a heading such as [settings] or [steps.data]")
    return value


def texts(value: Any, where: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise UserError(f'{where} must be a list of text in quotes, as in ["a", "b"]')
    return value


def read_settings(values: Json, where: str, other_keys: tuple[str, ...] = ()) -> dict[str, str]:
    """Their values are checked once the placeholders are filled."""
    found = {}
    for name, value in values.items():
        if name in other_keys:
            continue
        if name not in SETTINGS:
            raise UserError(f"{where}: unknown key {name!r}: {choices(name, [*other_keys, *SETTINGS])}")
        if not isinstance(value, str | int | float):
            raise UserError(f"{where}: {name} must be text in quotes, or a number")
        found[name] = str(int(value)) if isinstance(value, bool) else str(value)
    return found


def check_references(step: Step, where: str, earlier: list[str], every: list[str]) -> None:
    """A step names only those above it, so no two can wait for each other."""
    for name in (*step.after, *step.placeholders):
        if name in every and name not in earlier:
            raise UserError(f"{where} needs the step {name}, which does not come before it: move that up")
    for name in step.after:
        if name not in earlier:
            raise UserError(f"{where}: after names no step {name!r}: {choices(name, every)}")
    for setting in NAMING_A_RUN:
        name = step.settings.get(setting, "").partition("/")[0]
        if name in every:  # an older run may have that name, and would be taken without a word
            raise UserError(
                f"{where}: {setting} names a run {name}, and not the step: write {{{name}}} for the step, "
                "or give that run's whole path"
            )
    if any(TYPED_FLAGS in text for text in (*step.settings.values(), *set(step.flags) - {TYPED_FLAGS})):
        raise UserError(f'{where}: "{TYPED_FLAGS}" stands for several words, so make it an item of its own in flags')
    for name in step.placeholders:
        if name not in (*earlier, *PLACES, "flags", *SETTINGS):
            known = SETTINGS if name.isupper() else [*earlier, *PLACES]
            raise UserError(
                f"{where}: {{{name}}} is not a step or a setting; for that very text, write {{{{{name}}}}}. "
                f"Otherwise, {choices(name, known)}"
            )


def in_place_of_job(job: str) -> str:
    if job == "fork":
        return 'for a fork, write job = "train" and FORK_FROM'
    if job in COMMANDS_ON_A_RESULT:
        return "it is a command, so run it afterwards, or in the block `after` of a JOB_TEMPLATE"
    return choices(job, jobs.names())


def read_step(name: str, values: Any, where: str) -> Step:
    if not re.fullmatch(STEP_NAME, name) or name in (*PLACES, "flags"):
        raise UserError(f"{where}: name a step with lower-case letters, digits, _ and -, and not folder, here or flags")
    values = table(values, where)
    settings = read_settings(values, where, other_keys=("job", "flags", "after"))
    for setting in OF_THE_WHOLE:
        if setting in settings:
            fix = 'write after = ["STEP"]' if setting == "AFTER" else "move it under [settings]"
            raise UserError(f"{where}: {setting} holds for the whole pipeline: {fix}")
    if "job" not in values:
        raise UserError(f'{where} needs a line such as job = "train"')
    job = str(values["job"])
    if job not in jobs.names():
        raise UserError(f"{where}: there is no job {job!r}: {in_place_of_job(job)}")
    flags = texts(values.get("flags", []), f"{where}: flags")
    jobs.refuse_joined_flags(flags, f"{where}: flags")
    return Step(name, job, settings, flags, texts(values.get("after", []), f"{where}: after"))


def read(path: Path) -> Pipeline:
    values = read_toml(path)
    if values.pop("version", 1) != 1:
        raise UserError(f"{path} was written for a newer release: upgrade this one")
    if not values.get("steps"):
        raise UserError(
            f"{path} has no [steps.NAME], so it is not a pipeline. A sweep file is given as SWEEP={path.name}. "
            f"A job file goes in {config_folder() / 'jobs'}, and is submitted by its name, {path.stem}"
        )
    for key in values.keys() - {"help", "settings", "steps"}:
        fix = "move it under [settings]" if key in SETTINGS else choices(key, ["help", "settings", "steps"])
        raise UserError(f"{path}: unknown key {key!r}: {fix}")

    where = f"{path}: [settings]"
    settings = read_settings(table(values.get("settings", {}), where), where)
    for name in (name for text in settings.values() for name in placeholders_in(text)):
        if name not in PLACES:
            raise UserError(f"{where} can use {{folder}} and {{here}}, but not {{{name}}}: move that to a step")

    steps: list[Step] = []
    tables = table(values["steps"], f"{path}: steps")
    for name, its_values in tables.items():
        where = f"{path}: [steps.{name}]"
        step = read_step(name, its_values, where)
        check_references(step, where, [earlier.name for earlier in steps], list(tables))
        steps.append(step)
    return Pipeline(path, str(values.get("help", "")), settings, steps)
