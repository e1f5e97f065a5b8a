"""The run that FORK_FROM names, and the settings that a fork takes from it."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from pathlib import Path

from .. import older_runs
from ..backends import backend
from ..config import consent, jobs, sbatch_args, templates
from ..config.settings import Settings, from_config
from ..config.sites import Site
from ..errors import UserError
from ..files import Json, read_json
from ..formatting import shortlist
from ..record import PLANNED, Run
from . import lookup, state
from .code import sources
from .state import PointState

# A fork runs where its parent did, unless these are set again. Its length, and so its TIME, is its own.
HARDWARE = (
    *("GPU_TYPE", "NUM_GPUS", "NUM_NODES", "NUM_CPUS", "MEMORY_GB", "CONTAINER_IMAGE", "TORCHRUN", "HOSTS", "HOST_DIR"),
    *("SLURM_CLUSTERS", "PARTITION", "QOS", "CONSTRAINT", "KUBE_KIND", "KUBE_NAMESPACE", "KUBE_QUEUE", "KUBE_VOLUME"),
)
ONCE = ("--begin", "--deadline", "--hold")  # of SBATCH_ARGS: they say when the parent was to run, and not how


def find(settings: Settings, word: str) -> PointState:
    """One point that our trainer, or a copy of it, trains."""
    run, leaf = lookup.find(settings, os.path.expanduser(word), training=True)
    consent.require(run.folder)
    backend(run.backend).fetch(run, weights=True)
    points = [point for point in state.chosen_points(run, leaf) if point.stage.trains]
    if not points:
        raise UserError(f"{run.name} trains no model: name a training run")
    if any(point.stage.name in ("chains", "ensemble") for point in points):
        raise UserError(f"{run.name} trains chains, which cannot be forked: INIT_FROM trains on from its weights")
    if len(points) > 1:
        raise UserError(f"{run.name} is a sweep: fork one of its points, {shortlist([point.name for point in points])}")
    (point,) = points
    if config_of(point):
        return point
    if point.stage.foreign:
        raise UserError(f"{point.name} runs a program of your own, whose checkpoints are unknown here")
    raise UserError(f"{point.name} has not started, so it has no checkpoint: fork it once it has one")


def config_of(point: PointState) -> Json:
    """As it was planned here, which has this machine's paths, or else as its trainer has recorded it."""
    planned = read_json(point.run.folder / PLANNED).get("configs", {}).get(point.leaf)
    return planned or read_json(point.folder / "config.json").get("config", {})


def settings_of(run: Run) -> dict[str, str]:
    job_file = run.folder / f"code/slurm/jobs/{run.record.job}.toml"
    return (jobs.read(job_file).settings if job_file.exists() else {}) | run.record.settings


def origin_settings(settings: Settings, run: Run) -> dict[str, str]:
    """Those of the first run that is no fork, or of the earliest that is still there."""
    theirs = settings_of(run)
    if theirs.get("FORK_FROM"):
        with contextlib.suppress(UserError):
            parent, _ = lookup.find(settings, theirs["FORK_FROM"])
            if parent.record.created < run.record.created:  # otherwise another run has taken its name
                return origin_settings(settings, parent)
    return theirs


def shape_of(run: Run, has_queue: bool) -> dict[str, str]:
    """Its template and its options for sbatch. Without its block `before`, a fork might compute something else."""
    theirs = settings_of(run)
    template = theirs.get("JOB_TEMPLATE", "")
    if template.startswith(templates.IN_THE_RUN):
        template = str(run.folder / templates.FOLDER / template.removeprefix(templates.IN_THE_RUN))
    options = sbatch_args.joined(sbatch_args.split(theirs.get("SBATCH_ARGS", ""))) if has_queue else []
    lasting = [option for option in options if option.partition("=")[0] not in ONCE]
    shape = {"JOB_TEMPLATE": template, "SBATCH_ARGS": shlex.join(lasting)}
    return {name: value for name, value in shape.items() if value}


def with_parents_settings(settings: Settings, site: Site, job: jobs.Job) -> Settings:
    """As in a resume, the parent's override the config file, and what is typed overrides the parent's."""
    parent = find(settings, settings["FORK_FROM"])
    theirs = settings_of(parent.run)
    from_file = from_config()
    typed = {name: value for name, value in settings.chosen.items() if from_file.get(name) != value}
    for name in ("RECIPE", "INIT_FROM"):
        given = typed.get(name) or settings.defaults.get(name, "")
        if given and Path(given).name != Path(origin_settings(settings, parent.run).get(name, "")).name:
            raise UserError(
                f"a fork has the settings of {parent.name}, and takes no {name}={given}: "
                "unset that, and give what is to change as flags after --"
            )

    names = ["DATA_DIR"]
    if parent.run.backend == settings["BACKEND"]:
        names += HARDWARE
        if parent.run.owner == os.getuid():  # a colleague's account is not ours to charge
            names.append("SLURM_ACCOUNT")
    if "GPU_TYPE" in typed and typed["GPU_TYPE"] != theirs.get("GPU_TYPE"):  # they went with the other type
        names = [name for name in names if name not in ("PARTITION", "QOS", "CONSTRAINT")]
    inherited = {name: theirs[name] for name in names if name in theirs}
    shape = shape_of(parent.run, backend(settings["BACKEND"]).traits.has_queue)
    inherited |= {name: value for name, value in shape.items() if name not in job.settings}
    own = {
        "TRAINER": typed.get("TRAINER", ""),
        "SHIPPED_TRAINER": "",  # it keeps its parent's trainer
        "RECIPE": "",
        "INIT_FROM": "",
        "FORK_FROM": str(parent.folder),
    }
    defaults = {name: value for name, value in settings.defaults.items() if name not in own}
    chosen = settings.chosen | inherited | typed | own
    if site.trainer_image and theirs.get("TRAINER") and "CONTAINER_IMAGE" not in chosen:  # as sites.resolve gave it
        defaults["CONTAINER_IMAGE"] = site.trainer_image
    return Settings(chosen, defaults)


DATA_FLAGS = {"--input-bin": "input_bin", "--input-val-bin": "input_val_bin", "--extra-data": "extra_data"}


def data_flags(point: PointState) -> list[str]:
    """For data that is not simply its DATA_DIR."""
    config = config_of(point)
    if point.run.record.remote and not (point.run.folder / PLANNED).exists():  # the config has a host's paths
        return [word for word in point.run.record.flags if word.partition("=")[0] in DATA_FLAGS]
    places = {flag: config.get(field) for flag, field in DATA_FLAGS.items()}
    own_place = point.run.record.settings.get("DATA_DIR")
    return [f"{flag}={place}" for flag, place in places.items() if place and place != own_place]


def device_flags(point: PointState) -> list[str]:
    """If it was told to train on CPUs, whatever it was allocated."""
    words = " ".join(point.run.record.flags).replace("=", " ")
    devices = re.findall(r"--device (\w+)", words)
    return ["--device=cpu"] if devices[-1:] == ["cpu"] else []


def first_weights(point: PointState) -> Path | None:
    """Those that a fine-tuned run started from."""
    config = config_of(point)
    if "init_sha256" not in config:
        return None
    if point.run.record.bare:
        return Path(read_json(point.folder / "init.json").get("source", {}).get("weights", config["init_from"]))
    return point.run.folder / "init/model.safetensors"


def trainer_of(point: PointState) -> Path | None:
    """The file that its job runs, or that took its last steps. None if the shipped trainer computes the same."""
    if bundle := point.run.bundle_of(point.leaf):
        trainers: dict[str, Path | None] = {"": bundle if bundle.is_file() else None}
    else:
        trainers = sources.trainers_of(point, read_json(point.folder / "config.json"))
    digest, path = list(trainers.items())[-1] if trainers else ("", None)
    if digest in older_runs.RELEASED_TRAINERS:
        return None
    if not path:
        raise UserError(f"{point.name} no longer holds the trainer that it ran: put it back, or name it as TRAINER")
    return path


def unrecorded_trainer(point: PointState) -> Path | None:
    """The file in the snapshot that a run of format 1 ran. A fork tells by it whether its own trainer is another."""
    if not older_runs.keeps_no_trainer(point.folder) or point.run.record.bundles:
        return None
    return sources.submitted_script(point)
