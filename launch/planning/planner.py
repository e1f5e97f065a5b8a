"""From a request to one checked plan."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import replace

from ..config import consent, settings
from ..config.secrets import is_secret
from ..errors import UserError
from ..formatting import HOUR
from ..plan import Plan, Stage
from ..runtime.identity import SUBMISSION_FILE
from ..runtime.slurm_variables import INHERITED
from . import after, containers, job_template, request, resources, self_check
from .code import snapshot
from .draft import Draft
from .kinds import KINDS

# SLOWRUN_ variables that are not fields of the trainer's config.
OUR_OWN = r"SLOWRUN_(TEST_|SLURM_|PYTHON|JOB_ID|IN_CONTAINER|ENTERED|INTERNET|CACHE_DIR|S3_CACHE_DIR)"


def make_plan(draft: Draft, awaited: Sequence[after.Awaited] = ()) -> Plan:
    """Quick checks come first, so that a mistyped setting is refused before the trainer is asked anything."""
    draft.container = containers.container_runtime(draft)
    request.check_request(draft)
    job_template.take(draft)
    python, modules = enter_environment(draft)
    containers.pin_image(draft)

    # The job's kind decides the resources and the programs. For training, it has the trainer describe the run.
    stages = KINDS[draft.kind](draft)
    if draft.runs_commands:  # they load other runs' trainers
        draft.env |= consent.variable()
    if draft.traits.has_queue and any(stage.resources.nodes > 1 for stage in stages):
        modules += draft.site.multi_node_modules

    # What waits for what, and what is left to do.
    stages = [with_progress(draft, stage) for stage in in_order(draft, stages)]
    stages = after.wait_for(draft, stages, awaited)

    self_check.require(draft, stages)  # last, as it may take half a minute
    plan = finish(draft, stages, python, modules)
    awaited_jobs = [job for other in awaited for job in other.jobs]
    return replace(plan, after=list(dict.fromkeys(plan.after + awaited_jobs)))


def shell_plan(draft: Draft) -> Plan:
    """An allocation with no program and no run folder. It is small by default, as someone is waiting for it."""
    request.check_account(draft)
    if draft.traits.has_queue and not draft.settings.chosen.get("NUM_GPUS"):
        draft.pin(NUM_GPUS="1")
    python, modules = enter_environment(draft)
    hardware = resources.with_time(draft, resources.for_training(draft), HOUR)
    if hardware.nodes > 1 and draft.traits.has_queue:
        raise UserError("a shell has one node: unset NUM_NODES, and ask for no more GPUs than a node has")
    if draft.settings["CONTAINER_IMAGE"]:
        draft.say("note", "the shell itself is not in CONTAINER_IMAGE")
    return Plan(
        job=draft.job,
        kind=draft.kind,
        name=draft.name,
        folder=draft.folder,
        settings=draft.settings,
        site=draft.site,
        flags=[],
        traits=draft.traits,
        stages=[Stage("shell", hardware, [], draft.folder)],
        python=python,
        modules=modules,
        env=draft.env,
        summary=draft.summary,
    )


def trainer_variables() -> dict[str, str]:
    """SLOWRUN_<FIELD> sets a field of the trainer's. It is written down, as not every job inherits the environment."""
    found = {}
    for name, value in sorted(os.environ.items()):
        is_a_field = re.fullmatch(r"SLOWRUN_\w+", name, re.ASCII) and not re.match(f"{INHERITED}|{OUR_OWN}", name)
        if is_a_field and not is_secret(name, value):
            found[name] = settings.check_text(name, value)
    return found


def enter_environment(draft: Draft) -> tuple[str, list[str]]:
    """The Python and the modules that the job starts with. Its variables go into the draft."""
    site = draft.site
    environment = draft.surroundings.environment()
    python = "python3"
    modules: list[str] = []
    if draft.traits.shares_disk:
        python = str(environment.path / "bin/python3")
        site_modules = site.modules if draft.traits.has_queue else []
        # The environment's Python may need the modules that it was made with.
        modules = list(dict.fromkeys(site_modules + environment.modules))
        draft.env |= environment.variables
        for note in environment.notes:
            draft.say("note", note)
    if draft.container in ("apptainer", "singularity") and draft.traits.shares_disk:
        draft.env |= containers.cache_variable(draft.container, draft.settings)
    draft.trainer_variables = trainer_variables()
    draft.env |= site.env | draft.trainer_variables
    if not draft.settings.on("SELF_CHECK"):
        draft.env["SLOWRUN_SELF_CHECK"] = "0"
    if not site.internet:
        draft.env["SLOWRUN_INTERNET"] = "0"

    # A resume must find the same places, even if the config file or the site profile changes meanwhile.
    draft.pin(**{name: draft.settings[name] for name in (*settings.PLACES, "BACKEND")})
    draft.pin(ENV_PATH=str(environment.path), SITE=site.name if site.is_shipped else str(site.path))
    return python, modules


def in_order(draft: Draft, stages: list[Stage]) -> list[Stage]:
    """Have each stage need all of the one before."""
    ordered = stages[:1]
    for before, stage in itertools.pairwise(stages):
        ordered.append(replace(stage, needs=[draft.folder / point.folder for point in before.points]))
    return ordered


def with_progress(draft: Draft, stage: Stage) -> Stage:
    """Mark the points that an earlier submission has completed."""
    points = [replace(point, done=point.folder in draft.done) for point in stage.points]
    return replace(stage, points=points)


def finish(draft: Draft, stages: list[Stage], python: str, modules: list[str]) -> Plan:
    """Freeze the draft as a plan."""
    launcher = snapshot.launcher_place(draft)
    snapshot.refuse_keys_in_playbook(draft)
    plan = Plan(
        job=draft.job,
        kind=draft.kind,
        name=draft.name,
        folder=draft.folder,
        settings=draft.settings,
        site=draft.site,
        flags=draft.flags,
        run_id=draft.run_id,
        submission=draft.submission,
        traits=draft.traits,
        stages=stages,
        after=draft.after,
        data=draft.data,
        preparation=draft.preparation,
        swept=draft.swept,
        borrowed=draft.borrowed,
        on_cpu=draft.on_cpu,
        python=python,
        modules=modules,
        env=draft.env,
        container=draft.container,
        image=containers.image_name(draft.settings["CONTAINER_IMAGE"], draft.container),
        mounts=containers.mounts(draft),
        code=draft.code,
        bundles=draft.bundles,
        launcher=launcher,
        snapshot=dict(snapshot.contents(draft, launcher)) | draft.copies,
        links=draft.links,
        originals=draft.originals,
        project=draft.project,
        cwd=draft.cwd,
        summary=draft.summary,
    )
    new_bundles = {file: bundle.text for file, bundle in draft.bundles.items() if not bundle.path}
    files = draft.files | new_bundles
    # By this, a job of an earlier submission can tell that the folder is no longer its own.
    files[SUBMISSION_FILE] = f"{plan.submission_id}\n"
    return replace(plan, files=files)
