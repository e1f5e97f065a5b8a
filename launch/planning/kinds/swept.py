"""A run of a sweep file. Its points may differ in recipe, trainer and data, and are pinned in the run's record."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...config.trainers import is_copy, origin_of
from ...errors import UserError
from ...paths import ROOT
from ...plan import Bundle, Point, Resources, Stage
from ...record import BUNDLE, SweptPoint, prepared_sha256
from .. import arrays, data, trainer
from ..code import bundling, snapshot
from ..description import Description
from ..draft import Draft
from ..sweeps import repeats, sweep_file
from . import copies, own_trainer

Described = dict[str, Description]  # by each point's folder


def points_of(draft: Draft) -> list[SweptPoint]:
    """The sweep's points. Their recipes are the user's own files, or on a resume the copies in the run folder."""
    if not draft.is_resume:
        given = os.path.expanduser(draft.settings["SWEEP"])
        draft.pin(SWEEP=os.path.abspath(given))
        points = sweep_file.read(Path(draft.settings["SWEEP"]), trainer.shipped_recipes(draft))
        repeats.say_what_is_overridden(draft, points)
        return points
    points = [replace(point) for point in draft.swept]
    for point in points:
        if point.recipe.endswith(".toml"):
            point.recipe = str(draft.folder / point.recipe)
    return points


def check_count(draft: Draft, points: list[SweptPoint]) -> None:
    arrays.check_sweep(draft, len(points), draft.settings["SWEEP"])


def code_in(draft: Draft, bundle: Bundle) -> list[str]:
    script = Path(bundle.original or ROOT / origin_of(bundle.text))
    return draft.surroundings.code_digests(script, bundle.project or script.parent)


# Jobs in which the points differ only in their flags


def with_flags_only(points: list[SweptPoint], because: str) -> list[Point]:
    for point in points:
        for key in sweep_file.PATHS:
            if getattr(point, key):
                raise UserError(f"{because}, a sweep file can give flags but no {key}: remove that from {point.folder}")
    return [Point(point.folder, point.flags) for point in points]


def keep_new(draft: Draft, points: list[SweptPoint]) -> list[Point]:
    """Drop the points that were submitted before. These must have been identified, and differ only in flags."""
    if not draft.is_resume:
        draft.swept = repeats.new_points(draft, points)
    check_count(draft, draft.swept)
    return [Point(point.folder, point.flags) for point in draft.swept]


def foreign_stage(draft: Draft, hardware: Resources, points: list[SweptPoint]) -> Stage:
    """What another program loads is unknown, so all the code and settings of its project count."""
    planned = with_flags_only(points, "with a TRAINER that is not checked as a copy of a shipped one")
    stage = own_trainer.stage(draft, hardware, planned, copies.unchecked_program)
    # What identifies a point must not depend on the run folder, which is new each time.
    words_before_flags = stage.program[: len(stage.program) - len(draft.flags)]
    program = [word.removeprefix(str(draft.folder)) for word in words_before_flags]
    program += [draft.cwd, draft.settings["RECIPE"]]
    if draft.bundles and not draft.is_resume:
        program.append(code_in(draft, draft.bundles[BUNDLE])[0])
    names = [word.partition("=")[0] for word in draft.flags if word.startswith("--")]
    if len(set(names)) < len(names):  # it may take every one, as with --set a=1 --set b=2
        program += draft.flags
    programs = [program]
    project = draft.project
    if project:
        # The sweep file is left out, or each point that is added to it would count as an edit of the code.
        file = Path(draft.settings["SWEEP"]).resolve()
        copied = [name for name in project.copied if (project.root / name).resolve() != file]
        draft.project = replace(project, copied=copied)
        digests = draft.surroundings.project_digests(draft.project)
        programs = [[*program, digest] for digest in digests]

    places = [draft.settings["DATA_DIR"]]
    for flag in repeats.BY_CONTENT:
        places.append(trainer.last_value(draft.flags, flag) or "")
    prepared = prepared_sha256(places[0])
    fingerprint = json.dumps([prepared, *places[1:]]) if prepared else ""
    known = [repeats.identified(draft, point, programs, places, fingerprint) for point in points]
    planned = keep_new(draft, known)
    return replace(stage, points=planned, resources=own_trainer.with_time(draft, hardware, planned))


def new_fine_tunings(
    draft: Draft,
    points: list[SweptPoint],
    described: list[Description],
) -> tuple[list[Point], list[Description]]:
    runs = {point.folder: run for point, run in zip(points, described, strict=True)}
    if not draft.is_resume:
        first_weights = described[0].init["origin"]["sha256"]
        codes = [[digest, first_weights] for digest in code_in(draft, draft.bundles[BUNDLE])]
        points = [identified(draft, point, codes, runs[point.folder]) for point in points]
    planned = keep_new(draft, points)
    return planned, [runs[point.folder] for point in planned]


# Our trainer, and copies of it


def common_project(draft: Draft, scripts: list[Path]) -> Path:
    """The folder for the code snapshot, which must hold every one of these trainers."""
    starts = [script.parent for script in scripts]
    starts.append(Path(draft.settings["SWEEP"]).parent.resolve())
    for start in dict.fromkeys(starts):
        root = snapshot.checkout_around(start)
        if all(script.is_relative_to(root) for script in scripts):
            return root
    raise UserError("the arms' trainers lie apart: put them in one git checkout, or under the sweep file's folder")


def file_for(script: Path, taken: list[str]) -> str:
    """A free name for a trainer's bundle. Trainers in different folders may have one name."""
    stem = re.sub(r"[^\w-]", "_", script.stem, flags=re.ASCII)
    taken_in_lower_case = {name.lower() for name in taken}  # a disk may not tell upper from lower case
    file = f"trainer.{stem}.py"
    number = 2
    while file.lower() in taken_in_lower_case:
        file = f"trainer.{stem}_{number}.py"
        number += 1
    return file


def with_bundles(draft: Draft, points: list[SweptPoint]) -> list[SweptPoint]:
    """Bundle each trainer. The points then name their bundles' files, or nothing for the run's own."""
    default = None  # None stands for the shipped trainer
    if draft.settings["TRAINER"]:
        default = bundling.script_at(draft.settings["TRAINER"])
    scripts = [bundling.script_at(point.trainer) if point.trainer else default for point in points]
    own = [script for script in dict.fromkeys(scripts) if script]
    for script in own:
        if not is_copy(str(script)):
            raise UserError(f"{script} is not a copy of a trainer: give any other program as TRAINER, for all arms")
    root = common_project(draft, own) if own else None

    files = {default: ""}
    for script in own:
        files.setdefault(script, file_for(script, list(files.values())))
    for used in dict.fromkeys(scripts):
        draft.bundles[files[used] or BUNDLE] = bundling.make(draft, "", used, root)
    return [replace(point, trainer=files[script]) for point, script in zip(points, scripts, strict=True)]


def trainer_named(draft: Draft, file: str) -> str:
    """The value of Draft.trainer for a point's trainer file."""
    if draft.is_older:
        return str(draft.folder / file) if file else ""
    return file or BUNDLE


def describe(draft: Draft, hardware: Resources, points: list[SweptPoint]) -> tuple[Described, dict[str, Draft]]:
    """Each trainer is asked once for each data folder, on a draft of its own. Also returns each point's draft."""
    groups: dict[tuple[str, str], list[SweptPoint]] = {}
    for point in points:
        groups.setdefault((point.trainer, point.data), []).append(point)
    described: Described = {}
    drafts = {}
    for (file, place), group in groups.items():
        flags = list(draft.flags)
        if place:
            flags.append(f"--input-bin={place}")
        its = replace(
            draft,
            trainer=trainer_named(draft, file),
            flags=flags,
            files={},
            summary=[],
            after=[],
        )
        variants = [Point(point.folder, flags_of(point)) for point in group]
        try:
            runs, its.needs = data.describe_with_data(its, hardware, "", variants)
        except UserError as error:
            raise UserError(f"{draft.settings['SWEEP']}: {str(error).removeprefix('command line: ')}") from None
        for point, run in zip(group, runs, strict=True):
            names_other_data = run.input_bin != runs[0].input_bin  # through its recipe
            if run.missing and not run.extra_sets and names_other_data:
                data.report_missing(its, run.missing, run.input_bin, run.input_val_bin)
            described[point.folder] = run
            drafts[point.folder] = its
    return described, drafts


def flags_of(point: SweptPoint) -> list[str]:
    flags = list(point.flags)
    if point.recipe:
        flags.append(f"--recipe={point.recipe}")
    return flags


def identified(draft: Draft, point: SweptPoint, codes: Sequence[object], run: Description) -> SweptPoint:
    programs = [[code, run.recipe] for code in codes]
    places = [run.input_bin, run.input_val_bin]
    places += [extra.place for extra in run.data.extra]
    return repeats.identified(draft, point, programs, places, run.fingerprint)


def not_yet_submitted(draft: Draft, points: list[SweptPoint], described: Described) -> list[SweptPoint]:
    codes = {file: code_in(draft, bundle) for file, bundle in draft.bundles.items()}
    known = []
    for point in points:
        its_codes = codes[point.trainer or BUNDLE]
        known.append(identified(draft, point, its_codes, described[point.folder]))
    return repeats.new_points(draft, known)


def take_findings(draft: Draft, drafts: list[Draft]) -> None:
    """Gather from the points' drafts what was found out about the data, and what the job must wait for."""
    draft.data = drafts[0].data
    draft.on_cpu = all(its.on_cpu for its in drafts)
    summary = []
    after = []
    needs = []
    for its in drafts:
        summary += its.summary
        after += its.after
        needs += its.needs
    # Points may share a draft, so repeats are dropped.
    draft.summary += dict.fromkeys(summary)
    draft.after = list(dict.fromkeys(after))
    draft.needs = list(dict.fromkeys(needs))


def take_trainers(draft: Draft, points: list[SweptPoint]) -> None:
    """Keep only the bundles that these points use."""
    made = draft.bundles
    draft.bundles = {}
    for file in dict.fromkeys(point.trainer or BUNDLE for point in points):
        bundling.add(draft, file, made[file])
    draft.pin(TRAINER=draft.bundles.get(BUNDLE, Bundle("")).original)

    own = [bundle for bundle in draft.bundles.values() if bundle.original]
    if own and own[0].project:
        scripts = [Path(bundle.original) for bundle in made.values() if bundle.original]
        copies.take_project(draft, own[0].project, scripts)
    for note in own_trainer.snapshot_caveats(draft):
        draft.say("note", note)
    for bundle in own:
        draft.say("trainer", f"{bundle.original}, a copy of {Path(origin_of(bundle.text)).name}")
        copies.say_how_it_stands(draft, bundle)


def take_recipe(draft: Draft, point: SweptPoint, run: Description) -> str:
    """Return a shipped recipe's name, or else the name of the recipe's copy in the run folder."""
    flags = [f"--recipe={draft.settings['RECIPE']}", *draft.flags, *flags_of(point)]
    given = trainer.last_value(flags, "--recipe") or ""
    is_shipped = given in trainer.shipped_recipes(draft)
    if is_shipped or not given:
        return given
    text = trainer.recipe_text(run.recipe)
    # Named by its content, so that points with the same recipe share a file.
    digest = hashlib.sha256(text.encode()).hexdigest()
    name = f"recipe.{digest[:8]}.toml"
    if Path(given).parent == draft.folder:
        name = Path(given).name
    else:
        draft.note_recipe(given)
    draft.files[name] = text
    return name


def take_data(draft: Draft, points: list[SweptPoint], described: Described) -> bool:
    """Whether each point must be told its data. Where all have the same, it is the run's, as without a sweep."""
    runs = [described[point.folder] for point in points]
    different_data = {(run.input_bin, run.input_val_bin, run.extra_data) for run in runs}
    if len(different_data) == 1:
        trainer.pin_data_flags(draft, runs[0], draft.settings["DATA_DIR"])
        return False
    if not draft.traits.shares_disk:
        raise UserError(
            f"on BACKEND={draft.settings['BACKEND']} all arms must have the same data: submit a file for each"
        )
    for run in runs:
        draft.reads += [os.path.dirname(name) for name in run.data.all_files]
    return True


def says_what_to_train(draft: Draft) -> bool:
    """Whether a recipe or a trainer has been chosen for the whole run."""
    chosen = [draft.settings[name] for name in ("RECIPE", "TRAINER", "SHIPPED_TRAINER")]
    return any(chosen) or bool(trainer.last_value(draft.flags, "--recipe"))


def pin_point(draft: Draft, point: SweptPoint, run: Description, has_own_data: bool) -> tuple[SweptPoint, Point]:
    """The point for run.json, with paths within the run folder, and the point for the job, with all its flags."""
    pinned = replace(point, recipe=take_recipe(draft, point, run), data="")
    if has_own_data:
        if run.input_val_bin:
            other_flags = trainer.without(point.flags, "--input-val-bin")
            pinned.flags = [*other_flags, f"--input-val-bin={run.input_val_bin}"]
        if run.extra_data:
            pinned.flags = trainer.with_extra_data(pinned.flags, run)
        if run.input_bin != draft.settings["DATA_DIR"]:  # DATA_DIR may have moved by a resume
            pinned.data = run.input_bin

    flags = list(pinned.flags)
    if pinned.recipe in draft.files:
        flags.append(f"--recipe={draft.folder / pinned.recipe}")
    elif pinned.recipe:
        flags.append(f"--recipe={pinned.recipe}")
    if has_own_data:
        flags.append(f"--input-bin={run.input_bin}")
    own_trainer_file = str(draft.folder / pinned.trainer) if pinned.trainer else ""
    return pinned, Point(point.folder, flags, trainer=own_trainer_file)


def stage(draft: Draft, hardware: Resources, points: list[SweptPoint]) -> Stage:
    each_point_says = all(point.recipe or point.trainer for point in points)
    if not says_what_to_train(draft) and not each_point_says:
        raise UserError(f'{draft.job} needs RECIPE, or a line such as recipe = "proxy" at the top of the sweep file')
    has_copies = draft.settings["TRAINER"] or any(point.trainer for point in points)
    plain_python = bool(has_copies) and own_trainer.is_plain_python(draft, hardware)
    if not draft.is_resume:
        points = with_bundles(draft, points)

    # Every point is described, as only that tells which of them have been submitted before.
    draft.trainer = trainer_named(draft, "")
    described, drafts = describe(draft, hardware, points)
    if not draft.is_resume:
        points = not_yet_submitted(draft, points, described)
    check_count(draft, points)
    take_findings(draft, [drafts[point.folder] for point in points])
    trainer.pin_output_flags(draft, len(points))
    if not draft.is_resume:
        take_trainers(draft, points)
    has_own_data = take_data(draft, points, described)

    draft.swept = []
    planned = []
    runs = [described[point.folder] for point in points]
    for point, run in zip(points, runs, strict=True):
        pinned, for_the_job = pin_point(draft, point, run, has_own_data)
        draft.swept.append(pinned)
        planned.append(for_the_job)
    job = trainer.trainer_stage(draft, hardware, "", planned, runs)
    return replace(job, needs=draft.needs, plain_python=plain_python)
