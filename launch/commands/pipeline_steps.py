"""Decide what each step of a pipeline still needs, and lay out its run folder. Nothing is queued here.

A step is planned against the folders of those before it, just as if their jobs were waiting in the queue.
"""

from __future__ import annotations

import contextlib
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..backends import backend
from ..config import consent, jobs
from ..errors import AlreadySubmitted, NothingToDo, UserError
from ..paths import COMMAND
from ..plan import Plan
from ..planning.pipeline import Request, Whole
from ..record import RECORD_FILES, SUBMIT_LOCK, Run
from ..runs import claims, create, dependencies, pipelines, state, step_changes
from ..runs.state import PointState
from . import resume, submit


@dataclass
class Step:
    request: Request
    standing: str = "completed"  # or pending, running, new or resumed
    run: Run | None = None  # None if its result was there already
    plan: Plan | None = None  # this and the rest only if it is to be submitted
    scripts: dict[str, str] = field(default_factory=dict)
    changes: create.Changes | None = None
    claim: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    replaced: Path | None = None  # where an outdated run that never started is kept meanwhile


@dataclass
class Layout:
    whole: Whole
    runs_dir: Path  # a dry run's is a stand-in, with links to the real runs
    steps: list[Step] = field(default_factory=list)

    @property
    def dry(self) -> bool:
        return self.whole.settings.on("DRY_RUN")

    @property
    def plans(self) -> list[Plan]:
        return [step.plan for step in self.steps if step.plan]

    def needed_by(self, step: Step) -> list[Step]:
        return [other for other in self.steps if other.request.step in step.request.needs]

    def made_from(self, step: Step) -> dict[str, str]:
        """The ids of the runs that it needs. If one of those is made again, this step is outdated."""
        run_ids = {}
        for other in self.needed_by(step):
            run_ids[other.request.step] = other.run.record.run_id if other.run else ""
        return run_ids

    def with_waits(self, step: Step, chosen: dict[str, str]) -> dict[str, str]:
        waits = [other.request.run for other in self.needed_by(step) if other.standing != "completed"]
        given = self.whole.settings["AFTER"]
        after = ",".join(name for name in (given, *waits) if name)
        return chosen | {"AFTER": after, "RUNS_DIR": str(self.runs_dir)}

    def add(self, request: Request) -> None:
        step = Step(request)
        self.steps.append(step)
        try:
            run = pipelines.run_in(self.runs_dir / request.run)
            if run:
                self.take_up(step, run)
            else:
                self.start(step)
        except AlreadySubmitted as elsewhere:
            found = str(elsewhere).replace("\n", "; ")
            raise UserError(f"step {request.step}: {found}. Submit the pipeline when those have completed") from None
        except NothingToDo:  # such as data that is prepared already
            step.claim.close()
        except UserError as error:
            raise UserError(f"step {request.step}: {error}") from None

    def take_up(self, step: Step, run: Run) -> None:
        """A step that has a run already: it is outdated, completed, still active, or to be resumed."""
        consent.require(run.folder)
        points = resume.states_after_a_cancel(run)
        change = step_changes.change_since(run, step.request.definition, self.made_from(step))
        change = change or self.change_of_data(step, run, points)
        if change:
            self.replace_outdated(step, run, points, change)
            return
        step.run = run
        active = [point for point in points if point.active]
        if all(point.state == "completed" for point in points):
            self.check_its_data(step)
        elif active:
            is_running = any(point.state == "running" for point in active)
            step.standing = "running" if is_running else "pending"
            self.check_its_waits(step)
        else:
            resume.refuse_if_active(run, points, force=False)
            self.resume(step, run)

    def replace_outdated(self, step: Step, run: Run, points: list[PointState], change: str) -> None:
        """Replace a run that never started, and so holds nothing that could be lost. Any other is refused."""
        if any(point.may_be_active for point in points):
            raise UserError(f"{change}, but {run.name} is still queued: first run `{COMMAND} cancel {run.name}`")
        if any(has_started(point) for point in points):
            raise UserError(
                f"{run.name} is not what the step now asks for, as {change}. Undo that; or keep both, under another "
                f"RUN_NAME; or remove it, with `{COMMAND} clean {run.name} --also=everything`"
            )
        step.replaced = run.folder.rename(self.set_aside_at(run))
        self.start(step)

    def set_aside_at(self, run: Run) -> Path:
        place = (self.runs_dir if self.dry else self.whole.folder) / f".{run.name}.replaced"
        shutil.rmtree(place, ignore_errors=True)  # a killed command may have left one
        return place

    def check_its_data(self, step: Step) -> None:
        """The preparation itself knows whether its data is still there, and still that of its source."""
        request = step.request
        if not request.data_made or not step.run:
            return
        chosen = step.run.record.settings | request.overrides | {"AFTER": "", "RUNS_DIR": str(self.runs_dir)}
        plan = submit.make(request.job, [], step.run, chosen)
        if plan.preparation and not plan.preparation.is_done:
            raise UserError(
                f"{request.data_made} no longer holds what {request.run} prepared: put that back, "
                f"or have it made again, after `{COMMAND} clean {request.run} --also=everything`"
            )

    def change_of_data(self, step: Step, run: Run, points: list[PointState]) -> str:
        """Whether the tokens of a completed step have been replaced. A resume finds that out by itself."""
        recorded = list(step_changes.recorded_digests(run))
        if not recorded or any(point.state != "completed" for point in points):
            return ""
        # The step is planned afresh, as a dry run in a folder that does not exist, to learn what it would read today.
        request = step.request
        chosen = request.chosen | {"AFTER": "", "DRY_RUN": "1"}
        unused = self.runs_dir / f".{run.name}.afresh"
        try:
            plan = submit.make(request.job, request.flags, chosen=chosen, folder=unused)
        except (UserError, NothingToDo):  # its result stands, although it could not run again
            return ""
        is_replaced = step_changes.has_other_tokens(recorded, plan.data.fingerprint)
        return "its data has been replaced by other tokens" if is_replaced else ""

    def check_its_waits(self, step: Step) -> None:
        for other in self.needed_by(step):
            if other.plan:
                raise UserError(
                    f"{step.request.run} is still queued behind an earlier job of {other.request.run}: "
                    f"first run `{COMMAND} cancel {step.request.run}`"
                )

    def start(self, step: Step) -> None:
        request = step.request
        chosen = self.with_waits(step, request.chosen)
        settings, _ = submit.resolve(request.job, jobs.load(request.job), chosen)
        folder = step.claim.enter_context(claims.new_folder(request.job, settings))
        plan = submit.make(request.job, request.flags, chosen=chosen, folder=folder, planned=self.plans)
        record = step_changes.step_record(request.definition, self.made_from(step))
        plan = replace(plan, files=plan.files | {pipelines.STEP_RECORD: record})
        self.lay_out(step, plan, None)
        step.standing = "new"

    def resume(self, step: Step, run: Run) -> None:
        if self.dry:
            run = with_a_record_of_its_own(run)
        run = resume.relocated(run)
        points = state.states_of(run, patient=True)
        step.claim.enter_context(claims.existing_folder(run))
        chosen = self.with_waits(step, run.record.settings | step.request.overrides)
        done = [point.leaf for point in points if point.state == "completed"]
        plan = submit.make(run.record.job, [], run, chosen, done=done, planned=self.plans)
        self.lay_out(step, resume.with_edits_named(plan, run), run)
        step.standing = "resumed"

    def lay_out(self, step: Step, plan: Plan, before: Run | None) -> None:
        if plan.preparation and plan.preparation.is_done:
            raise NothingToDo
        plan = backend(plan.backend).check(plan)
        step.scripts = backend(plan.backend).render(plan)
        if not self.dry:
            submit.check_ray(plan)
            dependencies.refuse_a_second(plan)
        earlier_record = before.record if before else None
        step.run, changes = create.prepare(plan, step.scripts, earlier_record)
        step.plan = plan
        step.changes = changes
        if not (self.dry and before):  # that folder's files are the real run's
            changes.write()
        step.run.save()


def has_started(point: PointState) -> bool:
    return any(event["event"] == "start" for event in point.all_events)


def with_a_record_of_its_own(run: Run) -> Run:
    """Turn a dry run's link to a real run into a folder of links, in which the record can be replaced."""
    real = run.folder.resolve()
    run.folder.unlink()
    run.folder.mkdir()
    for entry in real.iterdir():
        if entry.name not in (SUBMIT_LOCK, *RECORD_FILES):
            (run.folder / entry.name).symlink_to(entry)
    run.save()
    return run
