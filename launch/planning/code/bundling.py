"""A training job runs one file, RUN/trainer.py: the trainer, joined with the harness and the recipes.

The user's copy is in no other place of the run folder. The files around it are in RUN/project, where it finds them.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ...config import trainers
from ...errors import UserError
from ...files import Json
from ...paths import COMMAND, IN_CHECKOUT, ROOT
from ...plan import Bundle
from ..draft import Draft
from . import snapshot
from .project import refuse_missing_code

# The heading of each part of a bundle that comes from the playbook. train/bundler/parts.py writes them.
PLAYBOOKS_PART = re.compile(r"^# ==== (?:harness|addon|adapter|program): (train/.+), from line \d+ ====$", re.MULTILINE)
# What a job never takes from a project that is the playbook itself. Modules that the user has put in train/ stay.
PLAYBOOKS_OWN = (
    r"train/(train_gpt|train_nanochat|__main__|eval_model|ray_entry|go_on)\.py|"
    r"train/(harness|addons|bundler|programs|older|recipes|evaluation|inference|export)/.*"
)
IN_ITS_PLACE = "{name} is not here: the job runs it as a part of {file}, at the top of the run folder. Edit it there.\n"


def script_at(given: str) -> Path:
    """A link stays where it is, as the modules beside it count."""
    script = Path(given).expanduser().absolute()
    return script.parent.resolve() / script.name


def run_around(script: Path) -> Path | None:
    for folder in script.parents:
        if (folder / "run.json").exists() and (folder / "code").is_dir():
            return folder
    return None


def project_in_a_run(script: Path) -> Path | None:
    """The folder with the modules of a trainer that a run folder has kept."""
    run = run_around(script)
    if run and script.is_relative_to(run / "code/train"):  # an older run's, which may have been edited in place
        return script.parent
    if run and (run / "project").is_dir():
        return run / "project"
    return None


def project_around(script: Path) -> Path | None:
    if run_around(script):
        return project_in_a_run(script)
    return snapshot.checkout_around(script.parent)


def make(draft: Draft, program: str, script: Path | None = None, project: Path | None = None) -> Bundle:
    """Of the user's copy, or without one of the shipped trainer. `program` is empty for plain training."""
    if not script:
        shipped = ROOT / trainers.shipped_for(draft.settings)
        return Bundle(draft.surroundings.bundle(str(shipped), program, "", "")["bundle"])
    name = script.name
    place = ""
    if project and script.is_relative_to(project):
        name = script.relative_to(project).as_posix()
        place = f"project/{name}"
    answer = draft.surroundings.bundle(str(script), program, name, place)
    refuse_other_origin(draft, script, answer["bundle"])
    parts = Path(answer["place"]).parts  # a trainer that is a bundle already keeps the place that it has
    if parts[:1] == ("project",) and ".." not in parts:
        place = answer["place"]
    return Bundle(answer["bundle"], str(script), place, project, advice=advice_on(script, answer))


def refuse_other_origin(draft: Draft, script: Path, text: str) -> None:
    """Both trainers take --depth, so a TRAINER that is left over from other work would train the wrong model."""
    wanted = trainers.shipped_for(draft.settings)
    origin = trainers.origin_of(text)
    if draft.settings["SHIPPED_TRAINER"] and draft.settings["TRAINER"] and origin != wanted:
        raise UserError(
            f"{draft.job} is for {wanted}, and {shown(script)} is a copy of {origin}: "
            "unset TRAINER, or use the job `train`"
        )


def shown(script: Path) -> str:
    """As the user would type it here."""
    return str(script.relative_to(Path.cwd())) if script.is_relative_to(Path.cwd()) else str(script)


def advice_on(script: Path, answer: Json) -> str:
    """What a copy lacks of the shipped trainer; empty if it is up to date."""
    name = shown(script)
    origin = trainers.origin_of(answer["bundle"])
    changelog = "CHANGELOG.md" if IN_CHECKOUT else "the changelog"
    if answer["older_format"]:
        return f"{name} is a self-contained copy from before the harness, and gets no fixes: see {changelog}"
    if answer["is_bundle"]:
        return f"{name} is a bundle, which keeps the harness that it was made with, and gets no fixes: see {changelog}"
    if not answer["version"]:
        return f"{name} has lost its line `# Version:`, so nobody can tell what it lacks of {origin}"
    if answer["version"] != answer["shipped_version"]:
        return f"{name} is behind {origin}: `{COMMAND} merge {shlex.quote(name)}` brings in the changes"
    return ""


def refuse_another_harness(script: Path) -> None:
    """As in a second checkout. An idea that was written there would not run, and would seem to make no difference."""
    if not script.with_name("harness").joinpath("entry.py").exists():
        return
    for package in ("harness", "addons", "programs"):
        for theirs in sorted(script.with_name(package).rglob("[!.]*.py")):
            ours = ROOT / "train" / theirs.relative_to(script.parent)
            if not ours.exists() or ours.read_bytes() != theirs.read_bytes():
                raise UserError(
                    f"{theirs} is not as in {ROOT}, whose harness the job would run: submit from that checkout, "
                    f"or copy {script.name} to a folder of its own"
                )


def add(draft: Draft, file: str, bundle: Bundle) -> None:
    """Put it in the run folder, and note all that it was joined from."""
    draft.bundles[file] = bundle
    draft.note_original(bundle.original or ROOT / trainers.origin_of(bundle.text))
    for name in PLAYBOOKS_PART.findall(bundle.text):
        draft.note_original(ROOT / name)
    for recipe in sorted(ROOT.glob("train/recipes/*.toml")):
        draft.note_original(recipe)
    if bundle.place and bundle.project:  # it also keeps the folder, by which the bundle finds its modules
        draft.files[f"{bundle.place}.txt"] = IN_ITS_PLACE.format(name=os.path.basename(bundle.place), file=file)


def take_project(draft: Draft, root: Path, scripts: Iterable[Path]) -> None:
    """The snapshot of the files around these copies, less all that is in their bundles."""
    scripts = list(scripts)
    project = snapshot.survey(root, draft, scripts[0])
    for script in scripts[1:]:
        refuse_missing_code(project, script)
    bundled = [str(script.relative_to(root)) for script in scripts if script.is_relative_to(root)]
    copied = [name for name in project.copied if name not in bundled]
    if snapshot.is_playbook(root):
        copied = [name for name in copied if not re.fullmatch(PLAYBOOKS_OWN, name)]
    draft.project = replace(project, copied=copied, bundled=bundled)
