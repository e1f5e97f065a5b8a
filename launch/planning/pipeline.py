"""From a pipeline file and what was typed to one request for each step, as if each had been typed on its own."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..config import jobs, pipelines, settings, sites
from ..config.pipelines import TYPED_FLAGS, Pipeline, Step
from ..config.settings import Settings
from ..errors import UserError
from ..files import Json
from ..runtime.identity import sha256_of
from . import planner

# These say what a job does, so they reach only the steps that ask for them. The others say where and how it runs.
OF_THE_WORK = (
    *("DATA_SOURCE", "TOKENIZER", "TRAIN_TOKENS", "VAL_TOKENS", "DATA_FORMAT"),
    *("RECIPE", "TRAINER", "SHIPPED_TRAINER", "SWEEP", "CHAINS", "INIT_FROM", "FORK_FROM", "FORK_STEP", "MODEL"),
)


@dataclass(frozen=True)
class Request:
    step: str
    job: str
    run: str  # its run's name
    chosen: dict[str, str]  # all its settings
    overrides: dict[str, str]  # those that override the saved ones in a resume
    flags: list[str]
    needs: list[str]  # steps
    data_made: str  # DATA_DIR, if it is a preparation
    definition: Json  # all that decides its result, by which a later submission knows whether it has changed


@dataclass(frozen=True)
class Whole:
    """A pipeline, as it was asked for."""

    pipeline: Pipeline
    name: str
    settings: Settings
    stated: dict[str, str]  # the settings from the file and the environment, without the config file's
    typed_flags: list[str]

    @property
    def folder(self) -> Path:
        return self.settings.path("RUNS_DIR") / self.name


def refuse_unused(pipeline: Pipeline, stated: dict[str, str], typed_flags: list[str]) -> None:
    used = {name for step in pipeline.steps for name in step.placeholders}
    for name in OF_THE_WORK:
        if stated.get(name) and name not in used:
            raise UserError(
                f'no step of {pipeline.path} takes {name}: unset it, or give a step the line {name} = "{{{name}}}"'
            )
    if typed_flags and "flags" not in used:
        raise UserError(f'no step of {pipeline.path} takes flags: put "{TYPED_FLAGS}" among the flags of one')


def filled_settings(texts: dict[str, str], value_of: Callable[[str], str], path: Path) -> dict[str, str]:
    """$VARIABLES are those of the file's own text, and never of what a placeholder stands for."""
    places = {name: text for name, text in texts.items() if name in settings.PLACES}
    places = settings.from_file(places, path)
    values = {name: pipelines.filled(text, value_of) for name, text in (texts | places).items()}
    return {name: settings.checked(name, value, f"{path}: ") for name, value in values.items()}


def whole_of(pipeline: Pipeline, typed_flags: list[str]) -> Whole:
    """What is typed overrides the file's [settings], which override the config file."""
    config = settings.from_config()
    typed = settings.from_environment()

    def with_folder(folder: str) -> tuple[dict[str, str], Settings]:
        places = {"folder": folder, "here": str(pipeline.path.parent)}
        stated = filled_settings(pipeline.settings, places.__getitem__, pipeline.path) | typed
        return stated, sites.resolve(chosen=config | stated)[0]

    if "{folder}" in pipeline.settings.get("RUNS_DIR", ""):
        raise UserError(f"{pipeline.path}: {{folder}} lies within RUNS_DIR, so RUNS_DIR cannot use it")
    # {folder} depends on RUNS_DIR and RUN_NAME, so the settings are resolved once without it, and then again.
    _, first = with_folder("folder")
    name = first["RUN_NAME"] or pipeline.path.stem
    if not re.fullmatch(pipelines.NAME, name, re.ASCII):
        raise UserError(f"{name!r} cannot name a pipeline: set RUN_NAME to at most 60 letters, digits and . _ - +")
    stated, resolved = with_folder(str(first.path("RUNS_DIR") / name))
    refuse_unused(pipeline, stated, typed_flags)
    return Whole(pipeline, name, resolved, stated, typed_flags)


def definition_of(whole: Whole, job: str, its: Settings, flags: list[str], runs_dir: Path) -> Json:
    def anywhere(text: str) -> str:
        return text.replace(str(runs_dir), "RUNS_DIR").replace(whole.settings["RUNS_DIR"], "RUNS_DIR")

    all_flags = [*jobs.load(job).flags, *flags]
    found: Json = {"job": job, "flags": [anywhere(flag) for flag in all_flags]}
    found |= {name: anywhere(its[name]) for name in OF_THE_WORK if its[name]}
    found["DATA_DIR"] = anywhere(its["DATA_DIR"])
    has_tasks = any(flag.startswith("--tasks") for flag in all_flags)
    if its["EVAL_BUNDLE"] and has_tasks:
        found["EVAL_BUNDLE"] = anywhere(its["EVAL_BUNDLE"])
    if digest := sha256_of(its["SWEEP"]):
        found[pipelines.SWEEP_DIGEST] = digest
    return found | planner.trainer_variables()


def request_for(whole: Whole, step: Step, earlier: dict[str, Request], runs_dir: Path) -> Request:
    def value_of(name: str) -> str:
        if name in earlier:
            return earlier[name].data_made or str(runs_dir / earlier[name].run)
        places = {"folder": whole.folder, "here": whole.pipeline.path.parent}
        return str(places[name]) if name in places else whole.settings[name]

    own = filled_settings(step.settings, value_of, whole.pipeline.path)
    flags = []
    for text in step.flags:
        flags += whole.typed_flags if text == TYPED_FLAGS else [pipelines.filled(text, value_of)]
        for name in pipelines.placeholders_in(text):
            if name != "flags" and not value_of(name):
                raise UserError(f"the flag {text} needs {name}: set it")

    run = f"{whole.name}.{step.name}"
    shared = {name: value for name, value in whole.settings.chosen.items() if name not in OF_THE_WORK}
    if own.get("FORK_FROM"):  # it has its parent's data
        shared.pop("DATA_DIR", None)
    chosen = shared | own | {"RUN_NAME": run, "RUNS_DIR": str(runs_dir)}
    fixed = (*OF_THE_WORK, "DATA_DIR", "DATA_PARTS", "RUN_NAME")
    overrides = {name: value for name, value in (whole.stated | own).items() if name not in fixed}

    job = jobs.load(step.job)
    its, _ = sites.resolve(step.job, job.settings, chosen)
    data_made = its["DATA_DIR"] if job.kind == "prepare" else ""
    # A step needs those that it names, in `after` or as a placeholder, and the one that prepares its data.
    needs = [*step.after, *(name for name in step.placeholders if name in earlier)]
    for other in earlier.values():
        if data_made and other.data_made == data_made:
            raise UserError(f"the step {other.step} prepares {data_made} too: give each a DATA_DIR of its own")
        if other.data_made == its["DATA_DIR"]:
            needs.append(other.step)
    definition = definition_of(whole, step.job, its, flags, runs_dir)
    return Request(
        step=step.name,
        job=step.job,
        run=run,
        chosen=chosen,
        overrides=overrides,
        flags=flags,
        needs=list(dict.fromkeys(needs)),
        data_made=data_made,
        definition=definition,
    )


def requests(whole: Whole, runs_dir: Path) -> list[Request]:
    """`runs_dir` is RUNS_DIR, or the stand-in for it in which a dry run lays out its steps."""
    found: dict[str, Request] = {}
    for step in whole.pipeline.steps:
        try:
            found[step.name] = request_for(whole, step, found, runs_dir)
        except UserError as error:
            cause = str(error).removeprefix(f"{whole.pipeline.path}: ")
            raise UserError(f"{whole.pipeline.path}: [steps.{step.name}]: {cause}") from None
    return list(found.values())
