"""FORK_FROM: continue from another run's checkpoint, with its trainer, settings and data.

The trainer chooses the step and checks the flags. RUN/parent gets all that it will read, to outlive that run. A fork
that waits for its parent reads the parent's own folder instead.
"""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

from ...config import consent
from ...errors import UserError
from ...files import read_json
from ...plan import Point, Resources, Stage
from ...record import BUNDLE, SweptPoint
from .. import data, idle_edits, resources, trainer
from ..code import bundling
from ..description import Description
from ..draft import Draft, FoundParent
from ..sweeps import sweep
from . import copies, finetune, own_trainer, swept

PARENT = "parent"  # the folder
COPIED = ("config.json", "history.jsonl", "self_check.json", "trainer*.py", ".trainers/*.py")


def is_wanted(draft: Draft) -> bool:
    if trainer.last_value(draft.flags, "--fork-from") is not None:
        raise UserError("--fork-from is set for you: use the command `fork`, or FORK_FROM")
    if draft.settings["FORK_STEP"] and not draft.settings["FORK_FROM"]:
        raise UserError("FORK_STEP needs FORK_FROM, the run whose step it is: set that, or unset FORK_STEP")
    return bool(draft.settings["FORK_FROM"])


def find_parent(draft: Draft) -> FoundParent:
    parent = draft.surroundings.find_parent(draft.settings["FORK_FROM"])
    if draft.traits.has_volume and not parent.model.on_volume:
        raise UserError(f"the pods cannot see {parent.model.path}: fork a run on their volume")
    if parent.is_only_on_a_volume and not draft.traits.has_volume:
        raise UserError(f"the checkpoints of {parent.model.name} are on its pods' volume: set BACKEND=kubernetes")
    return parent


def take_trainer(draft: Draft, parent: FoundParent) -> None:
    """The very file that the parent runs, unless TRAINER names another. An older one is bundled first."""
    program = "finetune" if parent.first_weights else ""
    if draft.settings["TRAINER"]:
        copies.take(draft, program)
        return
    script = draft.surroundings.trainer_of_parent(draft.settings["FORK_FROM"])
    project = bundling.project_in_a_run(script) if script else None
    if script and project:
        bundling.take_project(draft, project, [script])
        draft.cwd = parent.cwd
    if script and parent.bundle:
        text = script.read_text("utf-8", "replace")
        draft.bundles[BUNDLE] = replace(parent.bundle, text=text, path=script)
        draft.copies[BUNDLE] = script
        draft.pin(TRAINER=parent.bundle.original)
    else:
        bundling.add(draft, BUNDLE, bundling.make(draft, program, script, project))


def take_first_weights(draft: Draft, parent: FoundParent) -> None:
    """A fine-tuned run's schedules go by the run that it started from, so its fork needs that too."""
    weights = parent.first_weights
    if not weights:
        return
    awaited = weights.parent.parent / finetune.AWAITED
    if not weights.exists() and awaited.exists() and draft.traits.shares_disk:  # the job takes them as its parent will
        draft.copies[finetune.AWAITED] = awaited
        draft.reads.append(read_json(awaited)["folder"])
        return
    if not weights.is_file() or draft.traits.has_volume:
        raise UserError(
            f"{parent.model.name} is fine-tuned, and a fork needs the weights that it started from, {weights}, "
            "on this machine: fork it when they are there, or take its own weights with INIT_FROM"
        )
    draft.links[finetune.WEIGHTS] = weights
    if weights.with_name("origin.json").exists():
        draft.copies["init/origin.json"] = weights.with_name("origin.json")


def take_checkpoints(draft: Draft, parent: FoundParent, described: list[Description]) -> None:
    """Hard links, as the parent never writes into these files. Its history it does, so that is copied."""
    folder = parent.model.path
    last_step = max(run.fork["step"] for run in described)
    large = [Path(run.fork["checkpoint"], "state.safetensors") for run in described]
    for path in folder.glob("snapshots/step_*.safetensors"):
        if path.stem <= f"step_{last_step:09d}":  # saved weights from after the fork are not its own
            large.append(path)
    small = [Path(run.fork["checkpoint"], "checkpoint.json") for run in described]
    small += [path for pattern in COPIED for path in folder.glob(pattern)]
    draft.links |= {f"{PARENT}/{path.relative_to(folder)}": path for path in large}
    draft.copies |= {f"{PARENT}/{path.relative_to(folder)}": path for path in small}
    if parent.unrecorded_trainer:
        draft.copies[f"{PARENT}/trainer.py"] = parent.unrecorded_trainer
    draft.files[f"{PARENT}/origin.json"] = json.dumps({"run": parent.model.name, "folder": str(folder)}) + "\n"


def wait_for(draft: Draft, parent: FoundParent) -> list[Path]:
    """Returns the folders that must be completed."""
    model = parent.model
    if not model.is_training:
        return []
    if not model.can_be_awaited:
        raise UserError(f"{model.name} has yet to write that checkpoint, and this job cannot wait: fork it when it has")
    draft.after = [*draft.after, model.job]
    draft.say("starts", f"when {model.name} (job {model.job}) has completed")
    return [Path(model.on_volume) if draft.traits.has_volume else model.path]


def has_all_it_needs(draft: Draft, points: list[Point]) -> bool:
    """On a resume: whether the parent itself is out of the picture."""
    left = [draft.folder / point.folder for point in points if point.folder not in draft.done]
    has_begun = all((folder / "config.json").exists() for folder in left)
    return (has_begun and draft.traits.shares_disk) or (draft.folder / PARENT).is_dir()


def refuse_a_parent_cut_short(draft: Draft, parent: FoundParent, points: list[Point]) -> None:
    """On a resume of a fork that has waited for its parent's end. The newest checkpoint cannot stand in for that."""
    has_steps = all(trainer.last_value([*draft.flags, *point.flags], "--fork-step") for point in points)
    if draft.settings["FORK_STEP"] or has_steps or draft.traits.has_volume:
        return
    if not (parent.is_completed or parent.model.is_training):
        raise UserError(
            f"{draft.name} was to fork {parent.model.name} at its end, and that run has not completed: "
            "resume it first, or start another fork with --step"
        )


def start_flags(draft: Draft, parent_folder: str | Path, first_weights: Path | None) -> list[str]:
    flags = [f"--fork-from={parent_folder}"]
    if draft.settings["FORK_STEP"]:
        flags.append(f"--fork-step={draft.settings['FORK_STEP']}")
    return [f"--init-from={first_weights}", *flags] if first_weights else flags


def describe(
    draft: Draft,
    hardware: Resources,
    points: list[Point],
    start: list[str],
) -> tuple[list[Description], list[Path]]:
    draft.flags = start + draft.flags
    described, needs = data.describe_with_data(draft, hardware, "", points)
    draft.flags = draft.flags[len(start) :]
    if not draft.is_resume:  # the parent's settings, which the trainer has found
        draft.files["recipe.toml"] = trainer.recipe_text(described[0].recipe)
        draft.flags.append(f"--recipe={draft.folder / 'recipe.toml'}")
    return described, needs


def only_new(
    draft: Draft,
    of_a_file: list[SweptPoint],
    described: list[Description],
) -> tuple[list[Point], list[Description]]:
    """The points of a sweep file that have not been submitted from this parent and step before."""
    runs = {point.folder: run for point, run in zip(of_a_file, described, strict=True)}
    if not draft.is_resume:
        bundle = draft.bundles[BUNDLE]
        code = bundle.digests[-1] if bundle.path else swept.code_in(draft, bundle)[0]
        start = [code, draft.settings["FORK_FROM"], find_parent(draft).created]
        codes = {folder: [[*start, run.fork["step"]]] for folder, run in runs.items()}
        of_a_file = [swept.identified(draft, point, codes[point.folder], runs[point.folder]) for point in of_a_file]
    points = swept.keep_new(draft, of_a_file)
    return points, [runs[point.folder] for point in points]


def say_how_it_starts(draft: Draft, described: list[Description], is_awaited: bool) -> None:
    forks = [run.fork for run in described if run.fork]
    steps = {fork["step"] for fork in forks}
    summaries = list(dict.fromkeys(fork["summary"] for fork in forks))
    for summary in summaries[:3]:
        draft.say("starts", summary)
    if len(summaries) > 3:
        draft.say("starts", f"and {len(summaries) - 3:,} more")
    # Unpinned, the job would take whichever checkpoint it finds. Of a run that has ended on a volume, that is meant.
    is_known = all(fork["checkpoint"] or (is_awaited and not fork["is_its_end"]) for fork in forks)
    if len(steps) == 1 and is_known:
        draft.pin(FORK_STEP=str(steps.pop()))


def stage(draft: Draft) -> Stage:
    of_a_file = swept.points_of(draft) if sweep.is_file(draft) else None
    points = swept.with_flags_only(of_a_file, "in a fork") if of_a_file else sweep.sweep_points(draft)
    given = [] if draft.is_resume else list(draft.flags)  # the saved flags have the --recipe that we added
    given += [flag for point in points for flag in point.flags]
    for flag in ("--recipe", "--init-from", "--fork-from"):
        if trainer.last_value(given, flag) is not None:
            raise UserError(f"a fork has its parent's settings and weights, and takes no {flag}: leave it out")

    # Take the trainer and the flags from the parent. On a resume, the run folder may have all of that already.
    own_weights = draft.folder / finetune.WEIGHTS
    first_weights = own_weights if own_weights.parent.is_dir() else None
    source: str | Path = draft.folder / PARENT
    parent = None if draft.is_resume and has_all_it_needs(draft, points) else find_parent(draft)
    if parent and draft.is_resume:
        refuse_a_parent_cut_short(draft, parent, points)
    if parent and not draft.is_resume:
        take_trainer(draft, parent)
        take_first_weights(draft, parent)
        first_weights = parent.first_weights
        draft.flags = parent.flags + draft.flags
    if parent:
        source = parent.model.path
        draft.awaits_parent = parent.model.is_training or draft.traits.has_volume

    # The trainer chooses the step, and checks that the new flags can apply from there.
    draft.trainer = BUNDLE
    draft.env |= consent.variable()  # the job takes copies of its parent's trainers
    hardware = resources.for_training(draft)
    described, needs = describe(draft, hardware, points, start_flags(draft, source, first_weights))
    if parent and not draft.is_resume:
        idle_edits.refuse(draft, described, earlier_run=parent.model.path)
    if of_a_file:
        points, described = only_new(draft, of_a_file, described)
    say_how_it_starts(draft, described, is_awaited=bool(parent and parent.model.is_training))

    # A checkpoint that exists is linked into the run folder. For one that is still to come, the job waits.
    is_here = all(run.fork.get("checkpoint") for run in described) and not draft.traits.has_volume
    if parent and is_here:
        take_checkpoints(draft, parent, described)
        source = draft.folder / PARENT
    elif parent:
        needs = [*needs, *wait_for(draft, parent)]
        source = parent.model.on_volume if draft.traits.has_volume else parent.model.path
        draft.reads.append(str(source))

    job = trainer.trainer_stage(draft, hardware, "", points, described)
    start = start_flags(draft, source, own_weights if first_weights else None)
    program = [job.program[0], *start, *job.program[1:]]
    return replace(job, program=program, needs=needs, plain_python=own_trainer.is_plain_python(draft, hardware))
