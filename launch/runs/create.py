"""Fill a run folder from a plan, and hand its job to the backend."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import replace

from ..backends import backend
from ..errors import UserError
from ..files import write_bytes
from ..paths import COMMAND
from ..plan import Plan, Stage
from ..record import RECORD_FILES, SUBMIT_LOCK, BundleRecord, Run, RunRecord, StageRecord, prepared_sha256
from . import claims
from .code import edits, provenance, snapshot

STOPPING = (signal.SIGINT, signal.SIGTERM)
NOT_RECORDED = ("DRY_RUN", "WAIT", "TRUST_OWNERS", "TORCH_INDEX_URL")  # the last may hold a password


@contextlib.contextmanager
def interrupts_held() -> Iterator[None]:
    """Keep an interrupt from falling between a job's start and the saving of its id.

    Ctrl-C or TERM takes effect at the end, as a KeyboardInterrupt, and a second one at once. A hangup is ignored.
    """
    interrupted = False

    def handle(number: int, _: object) -> None:
        nonlocal interrupted
        if number not in STOPPING:
            return
        if interrupted:
            raise KeyboardInterrupt
        interrupted = True
        with contextlib.suppress(OSError):
            os.write(2, b"\nwaiting until the job has an id, to cancel it; press Ctrl-C again to leave now\n")

    before = {number: signal.signal(number, handle) for number in (*STOPPING, signal.SIGHUP)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if interrupted:
            raise KeyboardInterrupt


def stage_record(stage: Stage) -> StageRecord:
    packed = stage.tasks if stage.is_packed else {}
    return StageRecord(
        name=stage.name,
        points=[point.folder for point in stage.points],
        trains=stage.trains,
        foreign=stage.foreign,
        pending=[point.folder for _, point in stage.pending],
        tasks={point.folder: task for task, points in packed.items() for point in points},
    )


def recorded_settings(plan: Plan) -> dict[str, str]:
    chosen = plan.settings.chosen
    kept = {name: value for name, value in chosen.items() if value and name not in NOT_RECORDED}
    if "CONTAINER_IMAGE" in chosen:  # an empty one sets the profile's aside
        kept["CONTAINER_IMAGE"] = chosen["CONTAINER_IMAGE"]
    return kept


def record_of(plan: Plan, before: RunRecord | None) -> RunRecord:
    """The contents of run.json. `before` is that of the run which is being resumed."""
    gpus = [stage.resources.gpu for stage in plan.stages if stage.resources.gpu]
    bundles = {}
    for file, bundle in plan.bundles.items():
        bundles[file] = BundleRecord(bundle.original, bundle.place, bundle.digests)
    points = [point for stage in plan.stages for point in stage.points]
    record = RunRecord(
        job=plan.job,
        backend=plan.backend,
        created=time.time(),
        stages=[stage_record(stage) for stage in plan.stages],
        run_id=plan.run_id,
        submission=plan.submission,
        settings=recorded_settings(plan),
        flags=plan.flags,
        cwd=plan.cwd,
        gpu_type=gpus[0].name if gpus else None,
        log_dir=plan.settings["LOG_DIR"],
        after=plan.after,
        data_sha256={point.folder: point.data_sha256 for point in points if point.data_sha256},
        swept=plan.swept,
        borrowed=plan.borrowed,
        bundles=bundles,
        originals=plan.originals,
        unused=before.unused if before else edits.unused_trainers(plan),
    )
    if any(stage.foreign and stage.trains for stage in plan.stages):
        record.prepared_sha256 = prepared_sha256(plan.settings["DATA_DIR"])
    if before:
        record.created = before.created
        record.prepared_sha256 = before.prepared_sha256 or record.prepared_sha256
        record.jobs = list(before.jobs)
        record.remote = before.remote  # where the checkpoints are, until the backend says otherwise
        record.data_sha256 = before.data_sha256 | record.data_sha256
        record.originals = before.originals | record.originals
    return record


class Changes:
    """Writes a submission's files, and can put the run folder back as it was."""

    def __init__(self, plan: Plan, scripts: dict[str, str]) -> None:
        self.plan = plan
        self.texts = plan.files | scripts | provenance.files(plan)
        # What the folder holds now, for `undo`.
        self.entries = set(plan.folder.iterdir())
        paths = [plan.folder / name for name in (*self.texts, *RECORD_FILES)]
        self.replaced = {path: path.read_bytes() for path in paths if path.exists()}

    def write(self) -> None:
        plan = self.plan
        snapshot.take(replace(plan, links={}) if plan.dry else plan)  # a pipeline's dry run reads no weights there
        for name, text in self.texts.items():
            write_bytes(plan.folder / name, text.encode(), snapshot.mode_of_text(plan, name))

    def undo(self) -> None:
        """Only what `write` made is removed: a backend may have fetched checkpoints meanwhile."""
        ours = {name.partition("/")[0] for name in (*self.texts, *self.plan.snapshot, *RECORD_FILES)}
        for path in set(self.plan.folder.iterdir()) - self.entries:
            if path.name == SUBMIT_LOCK or (self.plan.submission > 1 and path.name not in ours):
                continue
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()
        for path, content in self.replaced.items():
            write_bytes(path, content)


def cancel_what_started(run: Run) -> bool:
    """Whether it is certain that no job of this submission is left."""
    if run.latest_jobs:
        try:
            backend(run.backend).cancel(run, run.latest_jobs)
        except UserError:
            return False
        run.record.cancelled += run.latest_jobs
    return not run.awaits_an_id


def withdraw(run: Run, changes: Changes, interrupted: bool) -> None:
    """After a failure, leave either no job or a record of it."""
    if not cancel_what_started(run):
        advice = f"{run.name} may have a job: see `{COMMAND} status {run.name}`"
    elif interrupted and run.latest_jobs:  # it may have begun to write in the folder
        advice = f"cancelled job {', '.join(run.latest_jobs)}; `{COMMAND} resume {run.name}` submits it again"
    else:
        with contextlib.suppress(OSError):
            changes.undo()
        return
    run.save()
    print(advice, file=sys.stderr)


def prepare(plan: Plan, scripts: dict[str, str], before: RunRecord | None) -> tuple[Run, Changes]:
    """Neither the record nor the files are written yet."""
    if not before and (plan.folder / "run.json").exists():
        raise claims.name_is_taken(plan.folder)
    plan.folder.mkdir(parents=True, exist_ok=True)
    run = Run(plan.folder, record_of(plan, before))
    for name, text in scripts.items():  # a resume renders them again, and warns if they were edited
        run.record.scripts[name] = hashlib.sha256(text.encode()).hexdigest()
    return run, Changes(plan, scripts)


def hand_in(plan: Plan, run: Run) -> None:
    """The record is saved before the job starts, so that no job is ever without one."""
    plan.settings.path("LOG_DIR").mkdir(parents=True, exist_ok=True)
    if plan.container:  # it is mounted
        plan.settings.path("CACHE_DIR").mkdir(parents=True, exist_ok=True)
    run.save()
    with interrupts_held():
        backend(plan.backend).submit(plan, run)
        run.save()


def start(plan: Plan, scripts: dict[str, str], before: RunRecord | None) -> Run:
    run, changes = prepare(plan, scripts, before)
    try:
        changes.write()
        hand_in(plan, run)
    except BaseException as error:
        withdraw(run, changes, interrupted=isinstance(error, KeyboardInterrupt))
        raise
    return run
