"""A run of a sweep file. Its points may differ in recipe, trainer and data, and are pinned in the run's record."""

from __future__ import annotations

import hashlib
import os
from dataclasses import replace
from pathlib import Path

from ...config.trainers import is_copy
from ...errors import UserError
from ...plan import Point, Resources, Stage
from ...record import SweptPoint
from .. import data, repeats, resources, snapshot, sweep_file, trainer
from ..description import Description
from ..draft import Draft
from . import copies, own_trainer

Described = dict[str, Description]  # by each point's folder


def points_of(draft: Draft) -> list[SweptPoint]:
    """With paths that can be read now: the user's own, or on a resume the run's copies."""
    shipped = trainer.shipped_recipes(draft)
    if not draft.is_resume:
        draft.pin(SWEEP=os.path.abspath(os.path.expanduser(draft.settings["SWEEP"])))
        points = sweep_file.read(Path(draft.settings["SWEEP"]), shipped)
        repeats.say_what_is_overridden(draft, points)
        return points
    points = [replace(point) for point in draft.swept]
    for point in points:
        if point.recipe and point.recipe not in shipped:
            point.recipe = str(draft.folder / point.recipe)
        if point.trainer:
            point.trainer = str(draft.folder / point.trainer)
    return points


def check_count(draft: Draft, points: list[SweptPoint]) -> None:
    limit = resources.array_limit(draft) * resources.points_per_task(draft)
    if draft.traits.has_queue and len(points) > limit:
        raise UserError(
            f"{draft.settings['SWEEP']} has {len(points):,} points to run, and an array here holds {limit:,}: "
            "raise PACK, or submit some arms first and then add the others"
        )


def code_of(draft: Draft, script: Path) -> str:
    script = script.parent.resolve() / script.name
    return draft.surroundings.code_digest(script, snapshot.checkout_around(script.parent))


# Jobs in which the points differ only in their flags


def with_flags_only(points: list[SweptPoint], because: str) -> list[Point]:
    for point in points:
        for key in sweep_file.PATHS:
            if getattr(point, key):
                raise UserError(f"{because}, a sweep file can give flags but no {key}: remove that from {point.folder}")
    return [Point(point.folder, point.flags) for point in points]


def keep_new(draft: Draft, points: list[SweptPoint]) -> list[Point]:
    """Of points that are identified, and have only flags."""
    if not draft.is_resume:
        draft.swept = repeats.new_points(draft, points)
    check_count(draft, draft.swept)
    return [Point(point.folder, point.flags) for point in draft.swept]


def foreign_stage(draft: Draft, hardware: Resources, points: list[SweptPoint]) -> Stage:
    """What another program loads is unknown, so all the code and settings of its project count."""
    planned = with_flags_only(points, "with a TRAINER that is not checked as a copy of train_gpt.py")
    stage = own_trainer.stage(draft, hardware, planned)
    program = [word.removeprefix(str(draft.folder)) for word in stage.program[: len(stage.program) - len(draft.flags)]]
    program += [draft.cwd, draft.settings["RECIPE"]]
    if project := draft.project:
        file = Path(draft.settings["SWEEP"]).resolve()  # left out, or each addition would count as an edit of the code
        copied = [name for name in project.copied if (project.root / name).resolve() != file]
        draft.project = replace(project, copied=copied)
        program.append(draft.surroundings.project_digest(draft.project))
    places = [draft.settings["DATA_DIR"], *(trainer.last_value(draft.flags, flag) or "" for flag in repeats.BY_CONTENT)]
    planned = keep_new(draft, [repeats.identified(draft, point, program, places) for point in points])
    return replace(stage, points=planned, resources=own_trainer.with_time(draft, hardware, planned))


def new_fine_tunings(
    draft: Draft, points: list[SweptPoint], described: list[Description], named_trainer: str
) -> tuple[list[Point], list[Description]]:
    runs = {point.folder: run for point, run in zip(points, described, strict=True)}
    init = described[0].init
    script = Path(named_trainer or init["trainer"] or draft.code / "train/train_gpt.py").expanduser()
    program = [code_of(draft, script), init["origin"]["sha256"]]
    planned = keep_new(draft, [identified(draft, point, program, runs[point.folder]) for point in points])
    return planned, [runs[point.folder] for point in planned]


# Our trainer, and copies of it


def with_default_trainer(draft: Draft, points: list[SweptPoint]) -> list[SweptPoint]:
    if draft.is_resume:
        return points
    default = draft.settings["TRAINER"]
    if default:
        default = os.path.abspath(os.path.expanduser(default))
    points = [replace(point, trainer=point.trainer or default) for point in points]
    for path in dict.fromkeys(point.trainer for point in points if point.trainer):
        if not is_copy(path):
            raise UserError(f"{path} is no copy of train_gpt.py: give any other program as TRAINER, for all arms")
    return points


def describe(draft: Draft, hardware: Resources, points: list[SweptPoint]) -> tuple[Described, dict[str, Draft]]:
    """Each trainer is asked once for each data folder, on a draft of its own. Also returns each point's draft."""
    groups: dict[tuple[str, str], list[SweptPoint]] = {}
    for point in points:
        groups.setdefault((point.trainer, point.data), []).append(point)
    described: Described = {}
    drafts = {}
    for (copy, place), group in groups.items():
        flags = [*draft.flags, f"--input-bin={place}"] if place else list(draft.flags)
        its = replace(draft, copy=copy, flags=flags, files={}, summary=[], after=[])
        variants = [Point(point.folder, flags_of(point)) for point in group]
        try:
            runs, its.needs = data.describe_with_data(its, hardware, "train_gpt", variants)
        except UserError as error:
            raise UserError(f"{draft.settings['SWEEP']}: {str(error).removeprefix('command line: ')}") from None
        for point, run in zip(group, runs, strict=True):
            if run.missing and run.input_bin != runs[0].input_bin:  # its recipe names other data
                data.report_missing(its, run)
            described[point.folder] = run
            drafts[point.folder] = its
    return described, drafts


def flags_of(point: SweptPoint) -> list[str]:
    return [*point.flags, f"--recipe={point.recipe}"] if point.recipe else list(point.flags)


def identified(draft: Draft, point: SweptPoint, code: object, run: Description) -> SweptPoint:
    return repeats.identified(draft, point, [code, run.recipe], [run.input_bin, run.input_val_bin], run.fingerprint)


def not_yet_submitted(draft: Draft, points: list[SweptPoint], described: Described) -> list[SweptPoint]:
    stock = draft.code / "train/train_gpt.py"
    paths = {point.trainer for point in points}
    codes = {path: code_of(draft, Path(path or stock)) for path in paths}
    known = [identified(draft, point, codes[point.trainer], described[point.folder]) for point in points]
    return repeats.new_points(draft, known)


def take_findings(draft: Draft, drafts: list[Draft]) -> None:
    """What describing has found out about the data, and what the job must wait for."""
    draft.data = drafts[0].data
    draft.on_cpu = all(its.on_cpu for its in drafts)
    draft.summary += dict.fromkeys(line for its in drafts for line in its.summary)
    draft.after = list(dict.fromkeys(job for its in drafts for job in its.after))
    draft.needs = list(dict.fromkeys(folder for its in drafts for folder in its.needs))


def take_trainers(draft: Draft, points: list[SweptPoint]) -> dict[str, str]:
    """One snapshot holds them all. Returns each one's place in the run folder."""
    paths = {point.trainer for point in points if point.trainer}
    if draft.is_resume:
        return {path: str(Path(path).relative_to(draft.folder)) for path in paths}
    scripts = {path: Path(path).parent.resolve() / Path(path).name for path in sorted(paths)}
    given = draft.settings["TRAINER"]
    draft.pin(TRAINER="")
    if not scripts:
        return {}
    starts = [*(script.parent for script in scripts.values()), Path(draft.settings["SWEEP"]).parent.resolve()]
    roots = map(snapshot.checkout_around, dict.fromkeys(starts))
    root = next((root for root in roots if all(script.is_relative_to(root) for script in scripts.values())), None)
    if not root:
        raise UserError("the arms' trainers lie apart: put them in one git checkout, or under the sweep file's folder")
    project = snapshot.survey(root, draft, next(iter(scripts.values())))
    names = {path: str(script.relative_to(root)) for path, script in scripts.items()}
    draft.project = replace(project, copied=list(dict.fromkeys([*project.copied, *names.values()])))
    own_trainer.start_in_project(draft)
    for note in own_trainer.snapshot_caveats(draft):
        draft.say("note", note)
    for path, name in names.items():
        draft.note_original(path)
        draft.say("trainer", f"{path}, a copy of train_gpt.py")
        copies.add_s3_files(draft, draft.folder / "project" / name)
        if given and path == os.path.abspath(os.path.expanduser(given)):
            draft.pin(TRAINER=str(draft.folder / "project" / name))
    return {path: f"project/{name}" for path, name in names.items()}


def take_recipe(draft: Draft, point: SweptPoint, run: Description) -> str:
    """A shipped recipe's name, which only the stock trainer can find; or else a file in the run folder."""
    flags = [f"--recipe={draft.settings['RECIPE']}", *draft.flags, *flags_of(point)]
    given = trainer.last_value(flags, "--recipe") or ""
    is_shipped = given in trainer.shipped_recipes(draft)
    if is_shipped and not point.trainer:
        return given
    text = trainer.recipe_text(run.recipe)
    name = f"recipe.{hashlib.sha256(text.encode()).hexdigest()[:8]}.toml"
    if Path(given).parent == draft.folder:
        name = Path(given).name
    elif given and not is_shipped:
        draft.note_original(given)
    draft.files[name] = text
    return name


def take_data(draft: Draft, points: list[SweptPoint], described: Described) -> bool:
    """Whether each point must be told its data. Where all have the same, it is the run's, as without a sweep."""
    runs = [described[point.folder] for point in points]
    if len({(run.input_bin, run.input_val_bin) for run in runs}) == 1:
        trainer.pin_data_flags(draft, runs[0], draft.settings["DATA_DIR"])
        return False
    if not draft.traits.shares_disk:
        raise UserError(
            f"on BACKEND={draft.settings['BACKEND']} all arms must have the same data: submit a file for each"
        )
    for run in runs:
        draft.reads += [os.path.dirname(name) for name in run.data.train_files + run.data.val_files]
    return True


def stage(draft: Draft, hardware: Resources, points: list[SweptPoint]) -> Stage:
    points = with_default_trainer(draft, points)
    has_recipe = draft.settings["RECIPE"] or trainer.last_value(draft.flags, "--recipe")
    if not (has_recipe or all(point.recipe or point.trainer for point in points)):
        raise UserError(f'{draft.job} needs RECIPE, or a line such as recipe = "proxy" at the top of the sweep file')
    plain_python = any(point.trainer for point in points) and own_trainer.is_plain_python(draft, hardware)
    described, drafts = describe(draft, hardware, points)
    if not draft.is_resume:
        points = not_yet_submitted(draft, points, described)
    check_count(draft, points)
    take_findings(draft, [drafts[point.folder] for point in points])
    trainer.pin_output_flags(draft, len(points))
    places = take_trainers(draft, points)
    has_own_data = take_data(draft, points, described)

    draft.swept = []
    planned = []
    for point in points:
        run = described[point.folder]
        pinned = replace(point, recipe=take_recipe(draft, point, run), trainer=places.get(point.trainer, ""), data="")
        recipe = draft.folder / pinned.recipe if pinned.recipe in draft.files else pinned.recipe
        if has_own_data and run.input_val_bin:
            pinned.flags = [*trainer.without(point.flags, "--input-val-bin"), f"--input-val-bin={run.input_val_bin}"]
        flags = [*pinned.flags, f"--recipe={recipe}"]
        if has_own_data:
            flags.append(f"--input-bin={run.input_bin}")
        if has_own_data and run.input_bin != draft.settings["DATA_DIR"]:  # DATA_DIR may have moved by a resume
            pinned.data = run.input_bin
        draft.swept.append(pinned)
        planned.append(Point(point.folder, flags, trainer=str(draft.folder / pinned.trainer) if pinned.trainer else ""))
    job = trainer.trainer_stage(draft, hardware, "train_gpt", planned, [described[point.folder] for point in points])
    return replace(job, needs=draft.needs, plain_python=plain_python)
