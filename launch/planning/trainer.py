"""What the jobs that run our trainer share: have it describe the run, and size a stage by its answer."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
from dataclasses import asdict, replace

from .. import older_runs
from ..config.gpus import Gpu
from ..errors import Crash, UserError
from ..files import Json, existing_parent
from ..formatting import duration, size, toml_value
from ..paths import ROOT, SETUP, config_folder
from ..plan import DataSize, Point, Resources, Stage
from ..record import PLANNED
from . import estimate, idle_edits, resources
from .description import Description
from .draft import Draft, Standing, Verdict

GIB = 2**30
HOST_BYTES_PER_GPU_RANK = 2 * GIB
OUTPUT_FLAGS = ("--save-result", "--output-json", "--logit-avg-dir")


def last_value(flags: list[str], name: str) -> str | None:
    """The value that a flag ends up with, whether it is given as `--a=1`, `--a 1` or with underscores."""
    words = []
    for word in flags:
        words += word.split("=", 1) if word.startswith("--") else [word]
    value = None
    for index, word in enumerate(words[:-1]):
        if word.replace("_", "-") == name:
            value = words[index + 1]
    return value


def without(flags: list[str], name: str) -> list[str]:
    """The flags less one that takes a value, in any of those forms."""
    names = [word.partition("=")[0].replace("_", "-") for word in flags]
    dropped = set()
    for index, word in enumerate(flags):
        if names[index] == name:
            dropped.add(index)
            if "=" not in word:  # its value is the next word
                dropped.add(index + 1)
    return [word for index, word in enumerate(flags) if index not in dropped]


def base_flags(draft: Draft, hardware: Resources) -> list[str]:
    """What the settings say to the trainer. The user's own flags follow, and so win."""
    flags = []
    if recipe := draft.settings["RECIPE"]:
        flags.append(f"--recipe={recipe}")
    if not last_value(draft.flags, "--device"):
        flags.append("--device=cuda" if hardware.gpus else "--device=cpu")
    return flags


def program_words(draft: Draft, program: str) -> list[str]:
    """How the job starts the trainer, or a program that is built on it. That of the chains also mixes them."""
    if draft.is_older:
        return older_runs.program_words(draft.code, program, draft.trainer)
    bundle = str(draft.folder / draft.trainer)
    return [bundle, "ensemble"] if program == "ensemble" else [bundle]


def ask_an_older_run(draft: Draft, program: str, request: Json) -> Json:
    try:
        return draft.surroundings.ask(*older_runs.description_question(program, draft.trainer, request))
    except UserError as error:
        message = older_runs.with_fork_advice(str(error))
        if message == str(error) or program in ("chain", "ensemble"):  # chains cannot be forked
            raise
        raise UserError(message) from None


def ask(draft: Draft, program: str, request: Json) -> Json:
    if draft.is_older:
        return ask_an_older_run(draft, program, request)
    bundle = draft.bundles[draft.trainer]
    try:
        return draft.surroundings.ask_trainer(bundle, "--describe", request)
    except Crash as crash:
        if bundle.original and draft.settings["TRAINER"] and not program:
            raise UserError(f"{crash}. Fix that; or, if it runs only on a compute node, set CHECK_TRAINER=0") from None
        raise


def describe(
    draft: Draft,
    hardware: Resources,
    program: str,
    points: list[Point],
    data: str = "",
    expected: DataSize | None = None,
    look: bool = True,
) -> list[Description]:
    """Have the trainer check every point, and pin what its flags refer to so that later edits cannot reach the job."""
    if last_value(draft.flags, "--run-dir") is not None:
        raise UserError("--run-dir is set for you: choose the folder with RUNS_DIR and RUN_NAME")
    flags = [*base_flags(draft, hardware), *draft.flags]
    gpu = hardware.gpu
    request = {
        "variants": [[*flags, *point.flags, f"--run-dir={draft.folder / point.folder}"] for point in points],
        "ranks": hardware.ranks,
        "gpu": {"capability": gpu.capability, "memory_gb": gpu.memory_gb} if gpu else None,
        "data": data,
        "expected": asdict(expected) if expected else None,
        "look": look,
        "awaited": draft.awaits_parent,
    }
    answer = ask(draft, program, request)
    described = [Description.from_answer(run) for run in answer["runs"]]
    for point, run in zip(points, described, strict=True):
        if run.self_check:
            verdict = Verdict.from_answer(run.self_check)
            draft.standings.append(Standing(draft.trainer, point.folder, verdict))
    if not (draft.is_resume or draft.settings["FORK_FROM"] or draft.settings["INIT_FROM"]):  # those two ask themselves
        idle_edits.refuse(draft, described, program)
    first = described[0]
    if last_value(points[0].flags, "--recipe") is None:  # a sweep over recipes takes only shipped ones
        pin_recipe(draft, last_value(flags, "--recipe"), first)
    pin_output_flags(draft, len(points))
    pin_data_flags(draft, first, data)
    draft.on_cpu = first.on_cpu
    if not first.on_cpu:
        check_gpus(draft, hardware, first)
    return described


def recipe_text(values: Json) -> str:
    lines = ["# The recipe as it was at submission, with all that it extends."]
    lines += [f"{key} = {toml_value(value)}" for key, value in values.items()]
    return "\n".join(lines) + "\n"


def shipped_recipes(draft: Draft) -> list[str]:
    """A bundle has them within it."""
    code = draft.code if draft.is_older else ROOT
    return sorted(path.stem for path in (code / "train/recipes").glob("*.toml"))


def lacks_recipes(draft: Draft) -> bool:
    """A copy in an older run has none beside it, and is given each as a file."""
    return draft.is_older and bool(draft.trainer)


def pin_recipe(draft: Draft, recipe: str | None, run: Description) -> None:
    """Write the recipe into the run folder, unless it is a shipped one, which the trainer has."""
    is_shipped = not recipe or recipe in shipped_recipes(draft)
    pinned = str(draft.folder / "recipe.toml")
    if recipe == pinned or (is_shipped and not lacks_recipes(draft)):
        return
    draft.files["recipe.toml"] = recipe_text(run.recipe)
    draft.flags.append(f"--recipe={pinned}")
    if recipe and not is_shipped:
        draft.note_recipe(recipe)


def with_recipe(draft: Draft, point: Point, run: Description) -> Point:
    """For a sweep over recipes."""
    name = last_value(point.flags, "--recipe")
    if not (name and lacks_recipes(draft)):
        return point
    draft.files[f"recipe.{name}.toml"] = recipe_text(run.recipe)
    return replace(point, flags=[*without(point.flags, "--recipe"), f"--recipe={draft.folder}/recipe.{name}.toml"])


def pin_output_flags(draft: Draft, points: int) -> None:
    """The job starts in another folder than the user stands in."""
    for flag in OUTPUT_FLAGS:
        path = last_value(draft.flags, flag)
        if path and points > 1:
            raise UserError(f"every point would write to the one {flag}: leave it out, as each has its own folder")
        if path and not os.path.isabs(path):
            draft.flags = [*without(draft.flags, flag), f"{flag}={os.path.abspath(os.path.expanduser(path))}"]


def pin_data_flags(draft: Draft, run: Description, data: str) -> None:
    """Data that a flag or a recipe names by a relative path gets its absolute one."""
    for flag, path in (("--input-bin", run.input_bin), ("--input-val-bin", run.input_val_bin)):
        if path not in ("", data, last_value(draft.flags, flag)):
            draft.flags.append(f"{flag}={path}")
    if run.extra_data:
        draft.flags = with_extra_data(draft.flags, run)
    pin_places(draft, "--init-data")


def absolute(path: str) -> str:
    if not path or "://" in path:
        return path
    return os.path.abspath(os.path.expanduser(path))


def pin_places(draft: Draft, flag: str) -> None:
    """For a flag that has commas between its paths."""
    given = last_value(draft.flags, flag)
    if given:
        places = [absolute(place.strip()) for place in given.split(",")]
        draft.flags = [*without(draft.flags, flag), f"{flag}={','.join(places)}"]


def with_extra_data(flags: list[str], run: Description) -> list[str]:
    """With the one spelling of that flag, by which an ssh host's copies and a fork take its place."""
    return [*without(flags, "--extra-data"), f"--extra-data={run.extra_data}"]


def check_gpus(draft: Draft, hardware: Resources, run: Description) -> None:
    resources.require_local_gpus(draft, hardware)
    gpu = hardware.gpu
    if not gpu:
        return
    if gpu.tflops:
        draft.env["SLOWRUN_PEAK_TFLOPS"] = f"{gpu.tflops:g}"
    if not gpu.capability:
        draft.say(
            "warning",
            f"the model of the GPU {gpu.name} is unknown, so the estimate assumes the slowest kernels. "
            f"Its memory is unchecked. You can describe it in {config_folder() / 'gpus.toml'}",
        )
    if draft.container:
        check_image(draft, gpu)
    elif draft.traits.shares_disk and not draft.traits.uses_ray:
        check_torch_build(draft, gpu, run)


def check_image(draft: Draft, gpu: Gpu) -> None:
    """NVIDIA's images are named for their month, and are built with CUDA 13 from August 2025."""
    image = draft.settings["CONTAINER_IMAGE"]
    month = re.search(r"nvidia/pytorch:([0-9]{2}\.[0-9]{2})", image)
    if month and month[1] >= "25.08" and not gpu.runs("13.0"):
        draft.refuse_unless_dry(f"{image} has no kernels for {gpu.name}: choose another GPU_TYPE or CONTAINER_IMAGE")


def check_torch_build(draft: Draft, gpu: Gpu, run: Description) -> None:
    if gpu.runs(run.torch_cuda):
        return
    fix = f"which cannot use {gpu.name}: GPU_TYPE={gpu.name} {SETUP}"
    if run.torch_cuda:
        draft.refuse_unless_dry(f"torch here is a CUDA {run.torch_cuda} build, {fix}")
    elif draft.surroundings.environment().needs_image:
        draft.refuse_unless_dry("this machine's glibc is too old for a torch with GPU support: set CONTAINER_IMAGE")
    else:  # a login node may see another torch than the nodes do
        draft.say("warning", f"torch here is a CPU build, {fix}")


def check_disk(draft: Draft, described: list[Description]) -> None:
    need = sum(run.disk_bytes for run in described)
    snapshots = sum(run.snapshots for run in described)
    what = f"checkpoints and {snapshots} sets of saved weights" if snapshots else "checkpoints"
    draft.say("disk", f"up to {size(need)} for {what}")
    if not draft.traits.shares_disk or draft.is_resume:
        return
    free = shutil.disk_usage(existing_parent(draft.folder)).free
    if need > free:
        draft.refuse_unless_dry(
            f"the run needs up to {size(need)}, "
            f"and {draft.folder.parent} has {size(free)} free: set RUNS_DIR to a larger disk"
        )


def host_gigabytes(hardware: Resources, run: Description) -> float:
    """What a node's ranks take, beside any checkpoint."""
    per_rank = run.memory_bytes if run.on_cpu else HOST_BYTES_PER_GPU_RANK
    return hardware.processes * per_rank / GIB


def with_data(draft: Draft, point: Point, run: Description) -> Point:
    """Bind a point to its data. Data that cannot be seen yet is bound to what an earlier submission saw, if any did."""
    recorded = draft.data_sha256.get(point.folder, "")
    if not run.fingerprint:
        return replace(point, data_sha256=recorded)
    digest = hashlib.sha256(run.fingerprint.encode()).hexdigest()
    if recorded not in ("", digest):
        raise UserError(
            f"{run.input_bin} no longer holds the data that {draft.name} was submitted with: "
            "put that back, give its place as DATA_DIR, or start a new run"
        )
    return replace(point, data_sha256=digest)


def planned_weights(draft: Draft, point: Point, run: Description) -> Json:
    """For train/programs/awaited_source.py. Weights know their trainer by its digest."""
    bundle = draft.bundles.get(os.path.basename(point.trainer) or draft.trainer)
    if not (bundle and run.weights):
        return {}
    about = run.weights["about"] | {"trainer_sha256": bundle.digests[-1]}
    return run.weights | {"about": about, "run_id": draft.run_id}


def trainer_stage(
    draft: Draft,
    hardware: Resources,
    program: str,
    points: list[Point],
    described: list[Description],
) -> Stage:
    """The points share one request, which suits the most demanding of them."""

    # Time and host memory.
    runs = {point.folder: run for point, run in zip(points, described, strict=True)}
    guesses = {folder: estimate.estimate(draft, hardware, run) for folder, run in runs.items()}
    longest = max(guesses, key=lambda folder: guesses[folder].total)
    run = runs[longest]
    guess = guesses[longest]
    host_memory = 0.0
    for its in described:
        staging = 1.5 * its.checkpoint_bytes / GIB  # a checkpoint passes through host memory
        host_memory = max(host_memory, host_gigabytes(hardware, its) + staging)
    hardware = resources.need_memory(draft, hardware, host_memory + 1)
    seconds = {folder: its.with_margin for folder, its in guesses.items()}
    hardware = resources.with_time_for(draft, hardware, seconds, least=estimate.LEAST_WALL_TIME)

    draft.summary += estimate.summary(hardware, runs, guesses)
    for note in dict.fromkeys(note for its in described for note in its.notes):
        draft.say("note", note)
    overhead = guess.starting + guess.stopping
    if draft.traits.has_queue and hardware.seconds < min(guess.total, overhead):
        draft.say(
            "warning", f"starting and stopping may take {duration(overhead)}, leaving none of TIME to train: raise it"
        )
    cannot_go_on = not draft.site.requeue and not draft.site.submit_from_jobs
    if draft.traits.has_queue and hardware.seconds < guess.total and cannot_go_on:
        draft.say("warning", "it may need more than one job, and here a job cannot start the next: `resume` it then")
    check_disk(draft, described)

    # A fork or a fine-tuning run can be planned from this before the run has started.
    if run.config and not draft.traits.has_volume:  # a manifest has no room for those of a large sweep
        configs = {folder: its.config for folder, its in runs.items()}
        weights = {point.folder: planned_weights(draft, point, runs[point.folder]) for point in points}
        draft.files[PLANNED] = json.dumps({"schema_version": 1, "configs": configs, "weights": weights}) + "\n"

    # The command line.
    words = [*program_words(draft, program), *base_flags(draft, hardware)]
    if not last_value(draft.flags, "--input-bin"):
        words.append(f"--input-bin={run.input_bin}")
    words += draft.flags
    points = [with_data(draft, point, its) for point, its in zip(points, described, strict=True)]
    points = [with_recipe(draft, point, its) for point, its in zip(points, described, strict=True)]
    cwd = draft.folder / draft.cwd
    stopping = max(its.stopping for its in guesses.values())
    left = [folder for folder in runs if folder not in draft.done]
    return Stage(
        "job",
        hardware,
        words,
        cwd,
        points=points,
        stop_seconds=round(stopping),
        trains=True,
        estimated_seconds=sum(guesses[folder].total for folder in left),
        longest_point_seconds=guess.total,
        disk_bytes=sum(runs[folder].disk_bytes for folder in left),
    )
