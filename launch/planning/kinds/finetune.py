"""INIT_FROM: train on from another run's weights. The run folder gets them, and their trainer, to outlive that run."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from pathlib import Path

from ...errors import UserError
from ...files import Json
from ...plan import Point, Project, Resources, Stage
from ...record import SweptPoint
from .. import data, snapshot, trainer
from ..draft import Draft, FoundModel
from . import own_trainer, swept

WEIGHTS = "init/model.safetensors"


def is_wanted(draft: Draft) -> bool:
    """The flag --init-from becomes the setting."""
    given = trainer.last_value(draft.flags, "--init-from")
    if given is not None:
        if draft.is_resume:
            raise UserError("a resume cannot change --init-from: start a new run")
        draft.flags = trainer.without(draft.flags, "--init-from")
        draft.pin(INIT_FROM=given)
    return bool(draft.settings["INIT_FROM"])


def find_source(draft: Draft) -> FoundModel:
    given = draft.settings["INIT_FROM"]
    if given.startswith("hf:"):
        raise UserError(f"INIT_FROM={given} is not of this trainer: give one of your runs, or its file of weights")
    source = draft.surroundings.find_model(given)
    if source.is_training:
        raise UserError(f"{source.name} is still training: submit when it has finished, or name a checkpoint's file")
    if draft.traits.has_volume and not source.on_volume:
        raise UserError(f"the pods cannot see {source.path}: give INIT_FROM a run on their volume")
    return source


def named_trainer(draft: Draft) -> str:
    """The user's TRAINER, where it can be read now."""
    given = draft.settings["TRAINER"]
    if given.startswith("-m") or (given and not os.path.isfile(os.path.expanduser(given))):
        raise UserError(f"with INIT_FROM, TRAINER must be a file that is a copy of train_gpt.py, which {given} is not")
    if given:
        own_trainer.script_program(draft, given)
    return given


def take_trainer(draft: Draft, path: Path) -> None:
    """The source's own, with the modules that it may import."""
    projects = [folder for folder in path.parents if folder.name == "project" and (folder.parent / "run.json").exists()]
    if projects:
        draft.project = snapshot.survey(projects[0], draft, path)
    elif path.match("code/train/train_gpt.py"):  # the playbook's own, edited in place or of another version
        added = [other.name for other in path.parent.glob("*.py") if not (draft.code / "train" / other.name).exists()]
        draft.project = Project(path.parent, copied=[path.name, *added])
    else:
        draft.project = Project(path.parent, copied=[path.name])
    draft.pin(TRAINER=str(draft.folder / "project" / path.relative_to(draft.project.root)))


def take_source(draft: Draft, source: FoundModel, init: Json) -> None:
    weights = Path(init["weights"])
    draft.links[WEIGHTS] = weights
    draft.files["init/origin.json"] = json.dumps(init["origin"], indent=1) + "\n"
    draft.pin(INIT_FROM=str(source.path))
    if draft.traits.has_volume:  # weights do not travel with a manifest
        draft.pin(INIT_FROM=os.path.normpath(Path(source.on_volume, weights.relative_to(source.path))))
    if init["trainer"] and not draft.settings["TRAINER"]:
        take_trainer(draft, Path(init["trainer"]))


def stage(draft: Draft, hardware: Resources, points: list[Point], of_a_file: list[SweptPoint] | None = None) -> Stage:
    """`of_a_file` has the same points, if they come from a sweep file."""
    if trainer.last_value(draft.flags, "--trainer") is not None:
        raise UserError("--trainer is set for you: name it as TRAINER")
    source = None if draft.is_resume else find_source(draft)
    shipped = draft.code / "train/train_gpt.py"
    # On a resume, the source's weights are a copy without its trainer, so that is always named.
    its_trainer = named_trainer(draft) or (shipped if draft.is_resume else "")
    start = [f"--init-from={source.path if source else draft.folder / WEIGHTS}"]
    if its_trainer:
        start.append(f"--trainer={its_trainer}")

    draft.flags = start + draft.flags
    described, needs = data.describe_with_data(draft, hardware, "finetune", points)
    draft.flags = draft.flags[len(start) :]
    if of_a_file:
        points, described = swept.new_fine_tunings(draft, of_a_file, described, str(its_trainer))
    init = described[0].init
    draft.say("starts", f"from {init['summary']}")
    if source:
        take_source(draft, source, init)

    job = trainer.trainer_stage(draft, hardware, "finetune", points, described)
    weights = draft.settings["INIT_FROM"] if draft.traits.has_volume else draft.folder / WEIGHTS
    start = [f"--init-from={weights}", f"--trainer={draft.settings['TRAINER'] or draft.script(shipped.name)}"]
    return replace(job, program=[job.program[0], *start, *job.program[1:]], needs=needs)
