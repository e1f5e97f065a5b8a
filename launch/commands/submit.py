"""A job's way from its name to the queue: resolve the settings, plan, render, make the run folder, and start."""

from __future__ import annotations

import signal
import sys

from ..backends import backend
from ..config import jobs, sites
from ..config.jobs import Job
from ..config.settings import Settings
from ..environment import places, programs
from ..errors import UserError, choices
from ..paths import COMMAND, ROOT, SETUP
from ..plan import Line, Plan
from ..planning import planner
from ..planning.draft import Draft
from ..planning.kinds import KINDS, PROGRAMS, demo
from ..record import Run, RunRecord
from ..runs import create, follow, preparations
from . import summary
from .surroundings import Surroundings


def resolve(name: str, job: Job, chosen: dict[str, str] | None) -> tuple[Settings, sites.Site]:
    """The settings of one job. `chosen` stands in for the environment and the config file."""
    settings, site = sites.resolve(name, job.settings, chosen)
    if job.kind == "demo" and chosen is None:
        settings = demo.own_settings(settings, job)
    if job.kind == "prepare" and not backend(settings["BACKEND"]).traits.prepares_data:
        settings = settings.with_chosen(BACKEND="local")
    return settings.with_defaults(**backend(settings["BACKEND"]).default_settings(site)), site


def make(name: str, flags: list[str], resumed: Run | None = None, chosen: dict[str, str] | None = None) -> Plan:
    job = jobs.load(name)
    if job.kind not in KINDS:
        raise UserError(f"the job {name} has the kind {job.kind!r}: {choices(job.kind, KINDS)}")
    settings, site = resolve(name, job, chosen)
    programs.enter_if_missing("jinja2", settings)
    folder = resumed.folder if resumed else settings.path("RUNS_DIR") / create.run_name(name, settings)
    draft = Draft(
        job=name,
        kind=job.kind,
        name=folder.name,
        folder=folder,
        settings=settings,
        site=site,
        traits=backend(settings["BACKEND"]).traits_for(settings),
        flags=job.flags + flags,
        code=ROOT,
        surroundings=Surroundings(settings, site, ROOT),
    )
    if resumed:
        draft.flags = resumed.record.flags + flags
        draft.submission = resumed.record.submission + 1
        draft.cwd = resumed.record.cwd
    return planner.make_plan(draft)


def check_ray(plan: Plan) -> None:
    if plan.traits.uses_ray and plan.traits.shares_disk and not programs.has_package(plan.settings, "ray"):
        raise UserError(f"Ray is an extra that the environment lacks: EXTRAS=ray {SETUP}")


def download(plan: Plan) -> None:
    words = plan.preparation.download if plan.preparation else []
    if words and programs.call(plan.settings, words, plan.code).returncode:
        raise UserError("the download failed, so nothing was queued: submit again to continue it")


def submit(plan: Plan, before: RunRecord | None = None) -> int:
    """`before` is the record of a run that is being resumed. Returns the command's exit code."""
    plan = backend(plan.backend).check(plan)
    scripts = backend(plan.backend).render(plan)
    if plan.dry:
        print("\n".join(scripts.values()), end="")
        summary.show(summary.summary(plan), sys.stderr)
        return 0
    check_ray(plan)
    summary.show(summary.summary(plan))
    download(plan)
    on_hangup = signal.signal(signal.SIGHUP, lambda *_: None)  # a dropped connection must not leave a job unrecorded
    run = create.start(plan, scripts, before)
    preparations.announce(plan)
    signal.signal(signal.SIGHUP, on_hangup)
    submitted = Line("submitted", f"job {', then '.join(run.latest_jobs)}")
    summary.show([submitted, Line("log", summary.tail_line(plan, run))])
    if plan.traits.attached or plan.settings.on("WAIT"):
        return follow.until_the_end(run, stop_on_interrupt=plan.traits.attached)
    return 0


def show_flags(name: str, job: Job, settings: Settings) -> int:
    print(f"{name}: {job.help}\n\nIts flags go after --:\n", flush=True)
    program = PROGRAMS.get(job.kind, ["train/train_gpt.py"])
    return programs.call(settings, [*program, "--help"]).returncode


def main(name: str, flags: list[str]) -> int:
    job = jobs.load(name)
    settings, _ = resolve(name, job, None)
    if {"-h", "--help"} & set(flags) and not settings["TRAINER"]:
        return show_flags(name, job, settings)
    is_demo = job.kind == "demo" and not settings.on("DRY_RUN")
    if is_demo and not places.is_ready(places.location(settings)):
        from . import setup

        setup.install(*sites.resolve())
    plan = make(name, flags)
    code = submit(plan)
    if is_demo and code == 0 and plan.traits.attached:
        print(f"\nThat was a sample from the model just trained. Next: {COMMAND} verify, report, or help")
    return code
