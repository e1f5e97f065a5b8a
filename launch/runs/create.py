"""Make a run folder from a plan, and hand its job to the backend."""

from __future__ import annotations

import itertools
import shutil
import time
from pathlib import Path

from ..backends import backend
from ..config.settings import Settings
from ..errors import UserError
from ..files import write_text
from ..paths import COMMAND
from ..plan import Plan
from ..record import Run, RunRecord, StageRecord
from . import snapshot

NOT_RECORDED = ("DRY_RUN", "WAIT", "TORCH_INDEX_URL")  # the last may hold a password


def run_name(job: str, settings: Settings) -> str:
    runs_dir = settings.path("RUNS_DIR")
    if given := settings["RUN_NAME"]:
        if (runs_dir / given).exists():
            raise UserError(
                f"the run {given} exists: continue it with `{COMMAND} resume {given}`, or choose another RUN_NAME"
            )
        return given
    stem = f"{job}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not (runs_dir / name).exists())


def record_of(plan: Plan, before: RunRecord | None) -> RunRecord:
    gpus = [stage.resources.gpu for stage in plan.stages if stage.resources.gpu]
    stages = [
        StageRecord(stage.name, [point.folder for point in stage.points], stage.trains, stage.foreign)
        for stage in plan.stages
    ]
    return RunRecord(
        job=plan.job,
        backend=plan.backend,
        created=before.created if before else time.time(),
        stages=stages,
        submission=plan.submission,
        settings={name: value for name, value in plan.settings.chosen.items() if value and name not in NOT_RECORDED},
        flags=plan.flags,
        cwd=plan.cwd,
        gpu_type=gpus[0].name if gpus else None,
        log_dir=plan.settings["LOG_DIR"],
        after=plan.after,
        jobs=before.jobs if before else [],
        remote=before.remote if before else None,  # where the checkpoints are, until the backend says otherwise
    )


def write_files(plan: Plan, scripts: dict[str, str]) -> None:
    plan.settings.path("LOG_DIR").mkdir(parents=True, exist_ok=True)
    if plan.container:  # it is mounted
        plan.settings.path("CACHE_DIR").mkdir(parents=True, exist_ok=True)
    if plan.submission == 1:
        snapshot.take(plan)
    for name, text in (plan.files | scripts).items():
        write_text(plan.folder / name, text)


def undo(folder: Path, scripts: dict[str, str], before: RunRecord | None) -> None:
    if not before:
        shutil.rmtree(folder, ignore_errors=True)
        return
    for name in scripts:
        (folder / name).unlink(missing_ok=True)


def start(plan: Plan, scripts: dict[str, str], before: RunRecord | None) -> Run:
    """If the job is not accepted, the run folder is put back as it was."""
    run = Run(plan.folder, record_of(plan, before))
    if not before:
        plan.folder.mkdir(parents=True)
    try:
        write_files(plan, scripts)
        backend(plan.backend).submit(plan, run)
    except BaseException:
        undo(plan.folder, scripts, before)
        raise
    run.record.jobs = list(dict.fromkeys(run.record.jobs + run.latest_jobs))
    run.save()
    return run
