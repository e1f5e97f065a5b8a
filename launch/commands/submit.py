"""A job's way from its name to the queue: resolve the settings, plan, render, make the run folder, and start."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..backends import backend
from ..config import jobs, sites
from ..config.jobs import Job
from ..config.settings import Settings
from ..config.trainers import is_copy, shipped_for
from ..environment import bundles, places, programs
from ..errors import UserError, choices
from ..paths import COMMAND, ROOT, SETUP
from ..plan import Bundle, Line, Plan
from ..planning import planner, request
from ..planning.code import bundling
from ..planning.draft import Draft
from ..planning.kinds import KINDS, PROGRAMS, demo
from ..record import Run, RunRecord
from ..runs import claims, create, dependencies, follow, forks
from ..runs.code import versions
from .shared import summary
from .shared.surroundings import Surroundings


class Started(NamedTuple):
    plan: Plan  # as the backend has fitted it
    run: Run | None  # a dry run has none


def resolve(name: str, job: Job, chosen: dict[str, str] | None) -> tuple[Settings, sites.Site]:
    """The settings of one job. `chosen` stands in for the environment and the config file."""
    settings, site = sites.resolve(name, job.settings, chosen)
    if job.kind == "demo" and chosen is None:
        settings = demo.own_settings(settings, job)
    if job.kind == "prepare" and not backend(settings["BACKEND"]).traits.prepares_data:
        # Such a backend gets a copy of data that is prepared on this machine.
        settings = settings.with_chosen(BACKEND="local")
    defaults = backend(settings["BACKEND"]).default_settings(site)
    return settings.with_defaults(**defaults), site


def job_of(run: Run) -> Job:
    """As it was when the run was submitted."""
    path = run.folder / f"code/slurm/jobs/{run.record.job}.toml"
    if not path.exists():
        raise UserError(f"{path} is missing, so the run's own code is gone: start a new run")
    return jobs.read(path)


def bundles_of(run: Run) -> dict[str, Bundle]:
    """As they are now, with any fixes."""
    found = {}
    for file, recorded in run.record.bundles.items():
        path = run.folder / file
        if not path.is_file():
            raise UserError(
                f"{path} is missing, and is the code that {run.name} runs: put it back, or start a new run. "
                "Once a job has started, a copy lies in the run's .trainers/, or in a point's folder"
            )
        text = path.read_text("utf-8", "replace")
        found[file] = Bundle(text, recorded.original, recorded.place, path=path, earlier=tuple(recorded.digests))
    return found


def make(
    name: str,
    flags: list[str],
    resumed: Run | None = None,
    chosen: dict[str, str] | None = None,
    folder: Path | None = None,
    done: Iterable[str] = (),
    planned: Sequence[Plan] = (),
) -> Plan:
    """The plan of a new run, in `folder` if one has been claimed; or of a resume, less the points in `done`."""
    job = job_of(resumed) if resumed else jobs.load(name)
    if job.kind not in KINDS:
        raise UserError(f"the job {name} has the kind {job.kind!r}: {choices(job.kind, KINDS)}")
    settings, site = resolve(name, job, chosen)
    if not settings["TRAINER"] or is_copy(settings["TRAINER"]):  # another program may take a flag twice
        request.refuse_repeats(flags)
    if settings["FORK_FROM"] and job.kind == "train" and not resumed:
        settings = forks.with_parents_settings(settings, site, job)
    if resumed:
        folder = resumed.folder
    elif not folder:
        folder = settings.path("RUNS_DIR") / claims.run_name(name, settings)
    code = resumed.code if resumed else ROOT
    surroundings = Surroundings(settings, site, code, planned)
    draft = Draft(
        job=name,
        kind=job.kind,
        name=folder.name,
        folder=folder,
        settings=settings,
        site=site,
        traits=backend(settings["BACKEND"]).traits_for(settings),
        flags=job.flags + flags,
        code=code,
        surroundings=surroundings,
        run_id="dry" if settings.on("DRY_RUN") else os.urandom(6).hex(),  # a dry run prints the same each time
    )
    if resumed:
        before = resumed.record  # new flags follow the saved ones, and so override them
        draft.flags = before.flags + flags
        draft.run_id = before.run_id or draft.run_id
        draft.submission = before.submission + 1
        draft.cwd = before.cwd
        draft.done = set(done)
        draft.data_sha256 = before.data_sha256
        draft.swept = before.swept
        draft.borrowed = before.borrowed
        draft.bundles = bundles_of(resumed)
    return planner.make_plan(draft, surroundings.awaited())


def check_ray(plan: Plan) -> None:
    if plan.traits.uses_ray and plan.traits.shares_disk and not programs.has_package(plan.settings, "ray"):
        raise UserError(f"Ray is an extra that the environment lacks: EXTRAS=ray {SETUP}")


def download(plan: Plan) -> None:
    """Where compute nodes have no internet, a preparation's text is downloaded here first."""
    words = plan.preparation.download if plan.preparation else []
    if words and programs.call(plan.settings, words, plan.code).returncode:
        raise UserError("the download failed, so nothing was queued: submit again to continue it")


def start(plan: Plan, before: RunRecord | None = None) -> Started:
    """`before` is the record of a run that is being resumed."""
    plan = backend(plan.backend).check(plan)
    scripts = backend(plan.backend).render(plan)
    if plan.dry:
        # Only the script goes to stdout, so that it can be redirected into a file.
        print("\n".join(scripts.values()), end="")
        summary.show(summary.summary(plan), sys.stderr)
        return Started(plan, None)
    check_ray(plan)
    with dependencies.only_one(plan):
        summary.show(summary.summary(plan))
        download(plan)
        run = create.start(plan, scripts, before)
    versions.keep_shipped(plan.settings)  # for a later `merge`
    submitted = Line("submitted", f"job {', then '.join(run.latest_jobs)}")
    summary.show([submitted, Line("log", summary.tail_line(plan, run))])
    return Started(plan, run)


def start_new(name: str, flags: list[str], chosen: dict[str, str] | None = None) -> Started:
    settings, _ = resolve(name, jobs.load(name), chosen)
    programs.enter_if_missing("jinja2", settings)
    if settings.on("DRY_RUN"):
        return start(make(name, flags, chosen=chosen))
    # The folder is claimed before planning, as the plan holds its path.
    with claims.new_folder(name, settings) as folder:
        return start(make(name, flags, chosen=chosen, folder=folder))


def stay(started: Started) -> int:
    """Follow the job if the backend or WAIT says so. Returns the command's exit code."""
    plan, run = started
    if run and (plan.traits.attached or plan.settings.on("WAIT")):
        return follow.until_the_end(run, stop_on_interrupt=plan.traits.attached)
    return 0


def submit(plan: Plan, before: RunRecord | None = None) -> int:
    return stay(start(plan, before))


def show_flags(name: str, job: Job, settings: Settings) -> int:
    print(f"{name}: {job.help}\n\nIts flags go after --:\n", flush=True)
    if settings["TRAINER"] and job.kind == "train" and not settings["INIT_FROM"]:
        copy = bundling.script_at(settings["TRAINER"])
        text = bundles.make(settings, copy, place=str(copy))["bundle"]
        with bundles.as_a_file(Bundle(text)) as path:
            return programs.run_python(settings, [str(path), "--help"]).returncode
    program = PROGRAMS.get(job.kind, ["train", "finetune"] if settings["INIT_FROM"] else [shipped_for(settings)])
    if job.kind == "benchmark":
        program = [*program, f"--trainer={ROOT / shipped_for(settings)}"]
    return programs.call(settings, [*program, "--help"]).returncode


def main(name: str, flags: list[str]) -> int:
    job = jobs.load(name)
    settings, _ = resolve(name, job, None)
    knows_the_flags = not settings["TRAINER"] or is_copy(settings["TRAINER"])
    if {"-h", "--help"} & set(flags) and knows_the_flags:
        return show_flags(name, job, settings)
    is_demo = job.kind == "demo" and not settings.on("DRY_RUN")
    if is_demo and not places.is_ready(places.location(settings)):
        from . import setup

        setup.install(*sites.resolve())
    started = start_new(name, flags)
    code = stay(started)
    if is_demo and code == 0 and started.plan.traits.attached:
        print(f"\nThat was a sample from the model just trained. Next: {COMMAND} verify, report, or help")
    return code
