"""INIT_FROM: train on from another run's weights. The run folder gets them, and their trainer, to outlive that run."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ... import older_runs
from ...config.trainers import is_copy
from ...errors import UserError
from ...files import Json, read_json, write_text
from ...plan import Point, Resources, Stage
from ...record import BUNDLE, SweptPoint
from .. import data, idle_edits, trainer
from ..code import bundling
from ..draft import Draft, FoundModel
from . import copies, swept

WEIGHTS = "init/model.safetensors"
AWAITED = "init/awaited.json"  # in their place, until the job takes them: see train/programs/awaited_source.py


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
    if source.is_training and not (source.can_be_awaited and draft.traits.shares_disk):
        raise UserError(
            f"{source.name} is still training, and this job cannot wait for it: "
            "submit when it has finished, or name a checkpoint's file"
        )
    if draft.traits.has_volume and not source.on_volume:
        raise UserError(f"the pods cannot see {source.path}: give INIT_FROM a run on their volume")
    return source


def still_awaited(draft: Draft) -> FoundModel | None:
    """On a resume: the source, if the job has yet to take its weights."""
    folder = read_json(draft.folder / AWAITED).get("folder")
    if not folder or (draft.folder / WEIGHTS).exists() or any(draft.folder.glob("**/init.json")):
        return None
    source = find_source(draft)
    if not source.is_training and read_json(source.path / "metrics.json").get("status") != "completed":
        raise UserError(f"{source.name} did not complete, and {draft.name} starts from it: resume that first")
    return source


def awaited_record(source: FoundModel) -> str:
    return json.dumps({"schema_version": 1, "folder": str(source.path)}) + "\n"


@contextlib.contextmanager
def weights_to_check(draft: Draft, source: FoundModel | None) -> Iterator[Path]:
    """What --init-from names while the run is planned, and its folder is still empty."""
    if not (source and source.is_training):
        yield source.path if source else draft.folder / WEIGHTS
        return
    with tempfile.TemporaryDirectory(prefix="slowrun-") as folder:
        write_text(Path(folder, AWAITED), awaited_record(source))
        yield Path(folder, WEIGHTS)


def wait_for(draft: Draft, source: FoundModel | None) -> list[Path]:
    """Returns the folders that must be completed."""
    if not source:
        return []
    draft.reads.append(str(source.path))
    if not source.is_training:
        return []
    draft.after = [*draft.after, source.job]
    draft.say("starts", f"when {source.name} (job {source.job}) has completed")
    return [source.path]


def take_trainer(draft: Draft, weights: Path) -> None:
    """TRAINER, or else the one that the source needs, with the modules that it may import."""
    if given := draft.settings["TRAINER"]:
        if not is_copy(given):
            raise UserError(
                f"with INIT_FROM, TRAINER must be a file that is a copy of a shipped trainer, which {given} is not"
            )
        copies.take_copy(draft, "finetune")
        return
    flags = [f"--init-from={weights}", f"--run-dir={draft.folder}"]
    start = draft.surroundings.ask(draft.command("find-start"), {"flags": flags})
    for note in start["notes"]:
        draft.say("note", note)
    draft.pin(SHIPPED_TRAINER=start["shipped"])  # the source decides, whatever the job is for
    script = Path(start["trainer"]) if start["trainer"] else None
    project = bundling.project_in_a_run(script) if script else None
    if script and project:
        bundling.take_project(draft, project, [script])
    bundling.add(draft, BUNDLE, bundling.make(draft, "finetune", script, project))


def take_source(draft: Draft, source: FoundModel, init: Json) -> None:
    if source.is_training:
        draft.files[AWAITED] = awaited_record(source)
        draft.pin(INIT_FROM=str(source.path))
        return
    weights = Path(init["weights"])
    draft.links[WEIGHTS] = weights
    draft.files["init/origin.json"] = json.dumps(init["origin"], indent=1) + "\n"
    draft.pin(INIT_FROM=str(source.path))
    if draft.traits.has_volume:  # weights do not travel with a manifest
        draft.pin(INIT_FROM=os.path.normpath(Path(source.on_volume, weights.relative_to(source.path))))


def stage(draft: Draft, hardware: Resources, points: list[Point], of_a_file: list[SweptPoint] | None = None) -> Stage:
    """`of_a_file` has the same points, if they come from a sweep file."""
    if trainer.last_value(draft.flags, "--trainer") is not None:
        raise UserError("--trainer is set for you: name it as TRAINER")
    source = None if draft.is_resume else find_source(draft)
    awaited = still_awaited(draft) if draft.is_resume else None
    if source and source.is_training:
        awaited = source
    with weights_to_check(draft, source) as to_check:
        if source:
            take_trainer(draft, to_check)
        draft.trainer = draft.settings["TRAINER"] if draft.is_older else BUNDLE
        naming = older_runs.fine_tuning_flags(draft.code, draft.trainer) if draft.is_older else []
        start = [f"--init-from={to_check}", *naming]
        # These flags name the weights as they lie now. They are only for the check, and are not saved with the run.
        draft.flags = start + draft.flags
        described, needs = data.describe_with_data(draft, hardware, "finetune", points)
        draft.flags = draft.flags[len(start) :]
    if source:
        idle_edits.refuse(draft, described, earlier_run=source.path)
    needs = [*needs, *wait_for(draft, awaited)]
    if of_a_file:
        points, described = swept.new_fine_tunings(draft, of_a_file, described)
    init = described[0].init
    draft.say("starts", f"from {init['summary']}")
    if source:
        take_source(draft, source, init)

    job = trainer.trainer_stage(draft, hardware, "finetune", points, described)
    weights = draft.settings["INIT_FROM"] if draft.traits.has_volume else draft.folder / WEIGHTS
    start = [f"--init-from={weights}", *naming]
    return replace(job, program=[job.program[0], *start, *job.program[1:]], needs=needs)
