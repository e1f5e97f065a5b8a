"""Continue a run from its last checkpoint, with its own code and config.

New settings, such as GPU_TYPE, NUM_GPUS, NUM_NODES and TIME, override the saved ones.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import time
from collections.abc import Container, Iterator
from dataclasses import replace
from pathlib import Path

from .. import older_runs
from ..backends import backend
from ..config import consent, sites
from ..config.settings import Settings, from_environment
from ..environment import programs
from ..errors import NothingToDo, UserError
from ..paths import COMMAND
from ..plan import Plan
from ..planning.trainer import last_value
from ..record import Run
from ..runs import claims, early_stops, integrity, lookup, state
from ..runs.code import edits
from ..runs.state import PointState
from . import submit
from .shared.parser import RUN_HELP, Parser, split_flags

CANCEL_SECONDS = 120  # for a cancelled job to save and leave the queue; Slurm's default KillWait is 30

# These decide what the run is, so they are refused if they differ: ignoring them would mislead.
DEFINING = ("RECIPE", "TRAINER", "SHIPPED_TRAINER", "SWEEP", "CHAINS", "INIT_FROM", "FORK_FROM", "FORK_STEP")
# These define a preparation. For a training run they are left over from one, and are ignored.
PREPARING = ("DATA_SOURCE", "TOKENIZER", "TRAIN_TOKENS", "VAL_TOKENS", "DATA_FORMAT", "DATA_PARTS")
FIXED = (*DEFINING, *PREPARING, "MODEL", "RUN_NAME", "RUNS_DIR")


def is_other_data(run: Run, given: str) -> bool:
    """Data may move. But until a run has saved something, the trainer cannot tell moved data from other data."""
    own = run.record.settings["DATA_DIR"]
    flags = run.record.flags
    has_saved = any(point.metrics.get("steps_completed") for point in state.points_of(run))
    is_foreign = any(stage.foreign for stage in run.record.stages)
    has_data_flags = any(flag.startswith("--input") for flag in flags)
    if submit.job_of(run).kind == "eval":  # it saves nothing by which other data could be told
        ignores_data_dir = any(flag.startswith(("--input-bin", "--text", "--no-val")) for flag in flags)
        if ignores_data_dir:
            return False
    elif has_saved or is_foreign or has_data_flags:
        return False
    return os.path.isdir(own) and os.path.realpath(own) != os.path.realpath(given)


def refuse_redefinition(run: Run, typed: dict[str, str]) -> None:
    job = submit.job_of(run)
    saved = job.settings | run.record.settings
    names: tuple[str, ...] = DEFINING
    if job.kind == "prepare":
        names = (*DEFINING, *PREPARING)
    elif job.kind == "eval":
        names = ("MODEL",)
    for name in names:
        given = typed.get(name, "").rstrip("/")
        # A path or a dataset is on record in full, so it is compared by what was most likely typed.
        last_part = saved.get(name, "").lower().split("/")[-1]
        is_the_same = os.path.basename(given).lower() in last_part.split(":")
        if given and given != saved.get(name) and not is_the_same:
            raise UserError(
                f"{run.name} was not started with {name}={typed[name]}, and a resume cannot change that: unset {name}"
            )


def settings_for(run: Run) -> dict[str, str]:
    """The saved settings, with those that are set now overriding them."""
    saved = run.record.settings
    typed = from_environment()
    refuse_redefinition(run, typed)
    wanted = typed.get("BACKEND") or run.backend
    if wanted != run.backend:
        both_share_disk = backend(wanted).traits.shares_disk and backend(run.backend).traits.shares_disk
        if not both_share_disk:
            raise UserError(f"the checkpoints of {run.name} are where its {run.backend} job left them: unset BACKEND")
    if submit.job_of(run).kind == "prepare":
        # Its half-written output stays where it is, whatever DATA_DIR is now.
        typed.pop("DATA_DIR", None)
    elif "DATA_DIR" in typed and is_other_data(run, Settings(typed)["DATA_DIR"]):
        raise UserError(f"{run.name} was started with DATA_DIR={saved['DATA_DIR']}: set that, or start a new run")
    if "HOSTS" in typed:
        # The saved count belongs to the old hosts.
        typed.setdefault("NUM_NODES", "")
    changes = {name: value for name, value in typed.items() if name not in FIXED}
    return saved | changes | {"RUNS_DIR": str(run.folder.parent)}


def relocated(run: Run) -> Run:
    """The run, with the paths of its own recipe and trainer leading to where its folder is now."""
    recipe = run.folder / "recipe.toml"
    flags = list(run.record.flags)
    for index, flag in enumerate(flags):
        if flag.startswith("--recipe=/") and flag.endswith("/recipe.toml") and recipe.exists():
            flags[index] = f"--recipe={recipe}"
    settings = dict(run.record.settings)
    # With a bundle, TRAINER only says where the user's copy was, and is never run.
    parts = () if run.record.bundles else Path(settings.get("TRAINER", "")).parts
    for index, part in enumerate(parts):
        moved = run.folder.joinpath(*parts[index:])
        if part == "project" and moved.is_file():
            settings["TRAINER"] = str(moved)
            break
    return Run(run.folder, replace(run.record, flags=flags, settings=settings))


def states_after_a_cancel(run: Run) -> list[PointState]:
    """scancel returns before its job has ended, so a `resume` that is typed next would find it running."""
    deadline = time.monotonic() + CANCEL_SECONDS
    is_told = False
    while True:
        points = state.states_of(run, patient=True)
        active = [point for point in points if point.active]
        is_ending = active and all(point.cancelled_here for point in active)
        if not is_ending or time.monotonic() > deadline:
            return points
        if not is_told:
            print(f"waiting for the cancelled job {active[0].job} to end", flush=True)
            is_told = True
        time.sleep(2)


def refuse_if_active(run: Run, points: list[PointState], force: bool) -> None:
    for point in points:
        if point.active:
            raise UserError(
                f"{point.name} is still {point.state} (job {point.job}): "
                f"wait, or run `{COMMAND} cancel {run.name}` first"
            )
        if point.state == "unknown" and not force:
            why = point.live.detail if point.live else "no answer"
            raise UserError(
                f"job {point.job} of {point.name} may still be running ({why}). "
                f"If you know that it is not: `{COMMAND} resume {run.name} --force`"
            )


def to_rebuild(points: list[PointState]) -> dict[str, str]:
    """The completed points whose results are damaged, each with its damage."""
    damaged = {}
    lost = []
    for point in points:
        damage = integrity.damage(point, read_all=True)
        if damage and integrity.can_be_rebuilt(point):
            damaged[point.leaf] = damage
        elif damage:
            lost.append(f"{point.name}: {damage}, and there is no checkpoint to rebuild it from")
    if lost and not damaged and all(point.state == "completed" for point in points):
        raise UserError(lost[0])
    for loss in lost:  # as after `clean`. It must not hold up the other points
        print(f"warning: {loss}", file=sys.stderr)
    return damaged


def fork_advice(run: Run, flags: list[str] | None = None) -> str:
    is_foreign = any(stage.foreign and stage.trains for stage in run.record.stages)
    if is_foreign or submit.job_of(run).kind not in ("train", "demo"):
        return "start a new run"
    is_a_sweep = bool(run.record.settings.get("SWEEP"))
    name = f"{run.name}/POINT" if is_a_sweep else run.name
    fork = f"{COMMAND} fork {name} -- {shlex.join(flags or ['FLAGS'])}"
    return f"start a new run. Unless the flag changes the seed, the model's shape or the rows, `{fork}` continues it"


def flag_name(flag: str) -> str:
    """`--weight_decay=0.1` gives `weight-decay`."""
    name, _, _ = flag.partition("=")
    return name.lstrip("-").replace("_", "-")


def swept_items(run: Run) -> list[str]:
    """Words among which are the names of the flags that the run's sweep varies."""
    points = run.record.swept
    if not points:  # it has no sweep file, so SWEEP itself names them
        return run.record.settings.get("SWEEP", "").replace("=", " = ").split()
    items = []
    for point in points:
        items += [flag.partition("=")[0].lstrip("-") for flag in point.flags]
    items.append("recipe")
    if any(point.data for point in points):
        items.append("input-bin")
    return items


def refuse_swept_flags(run: Run, flags: list[str]) -> None:
    """A point's own flags come last, and would override the new ones."""
    given = {flag_name(flag) for flag in flags if flag.startswith("--")}
    for item in swept_items(run):
        if flag_name(item) in given:
            raise UserError(f"{run.name} sweeps over {item}, so a flag cannot change it: {fork_advice(run)}")


@contextlib.contextmanager
def metrics_set_aside(points: list[PointState], damaged: Container[str]) -> Iterator[None]:
    """Move metrics.json away where it would keep an older trainer from resuming. It is put back after a failure."""
    moved = []
    for point in points:
        metrics = point.folder / "metrics.json"
        is_completed = point.state == "completed"
        if metrics.exists() and older_runs.is_held_up_by_metrics(point.folder, is_completed, point.leaf in damaged):
            moved.append(metrics.replace(point.folder / "metrics.before.json"))
    try:
        yield
    except BaseException:  # nothing was queued
        for path in moved:
            if not path.with_name("metrics.json").exists():
                path.replace(path.with_name("metrics.json"))
        raise


def with_edits_named(plan: Plan, run: Run) -> Plan:
    for note in edits.taken(run):
        plan = plan.with_line("note", note)
    for warning in edits.warnings(run):
        plan = plan.with_line("warning", warning)
    return plan


def resume(run: Run, points: list[PointState], flags: list[str], leaf: str | None) -> submit.Started:
    damaged = to_rebuild(points)
    new_limits = {}
    for flag in early_stops.LIMITS.values():
        value = last_value(flags, flag)
        if value:
            new_limits[flag] = value
    # A completed point runs again if its results are damaged, or if the limit that stopped it early is raised.
    reopened = {*damaged, *early_stops.lifted(points, new_limits)}
    unfinished = [point for point in points if point.state != "completed" or point.leaf in reopened]
    if not unfinished and flags:
        raise UserError(f"{run.name} has already finished, so {flags[0]} cannot change it: {fork_advice(run, flags)}")
    if not unfinished:
        raise NothingToDo(f"{run.name} has already finished; nothing to do")
    if not all(point.is_named(leaf) for point in unfinished):
        raise UserError(f"a resume continues every unfinished point, not one: `{COMMAND} resume {run.name}`")
    refuse_swept_flags(run, flags)

    done = {point.leaf for point in points} - {point.leaf for point in unfinished}
    plan = submit.make(run.record.job, flags, run, settings_for(run), done=done)
    plan = early_stops.for_the_first_release(plan, unfinished)
    for name, damage in damaged.items():
        plan = plan.with_line("note", f"{Path(run.name, name)}: {damage}, and is rebuilt from the last checkpoint")
    plan = with_edits_named(plan, run)
    with metrics_set_aside([] if plan.dry else unfinished, damaged):
        return submit.start(plan, run.record)


def main(argv: list[str]) -> int:
    parser = Parser("resume", __doc__)
    parser.add_argument("run", nargs="?", help=RUN_HELP)
    parser.add_argument("--force", action="store_true", help="resume even if the state of its last job is unknown")
    parser.epilog = "Flags after -- are added to the run's own, as in: -- --device-batch-size 8"
    own, flags = split_flags(argv)
    args = parser.parse_args(own)
    settings, _ = sites.resolve()
    run, leaf = lookup.find(settings, args.run)
    if run.record.bare:
        raise UserError(f"{run.folder} was not submitted from here: start the trainer again with the same --run-dir")
    consent.require(run.folder)
    programs.enter_if_missing("jinja2", Settings(run.record.settings | settings.chosen, settings.defaults))
    run = relocated(run)
    points = states_after_a_cancel(run)
    refuse_if_active(run, points, args.force)
    # The claim keeps a second `resume`, or a `clean`, out until the job is queued.
    with claims.existing_folder(run):
        started = resume(run, points, flags, leaf)
    return submit.stay(started)
