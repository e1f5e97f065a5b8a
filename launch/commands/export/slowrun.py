"""export --slowrun: the track's train.py for Slowrun's repository, the run's log, and a draft pull request."""

from __future__ import annotations

import math
import os
import re
import sys
from pathlib import Path

from ...analysis import arms, comparison, diffs, leaderboard, sweeps
from ...analysis.arms import Arm, Result
from ...analysis.comparison import Comparison
from ...config import consent, trainers
from ...config.credentials import holds_a_secret
from ...config.secrets import KNOWN_FORMS
from ...config.settings import Settings
from ...environment import programs
from ...errors import UserError
from ...files import can_write_in, write_text
from ...formatting import MINUTE
from ...paths import COMMAND
from ...render import render
from ...runs import kernels, lineage, lookup
from ...runs.code import bundles, provenance, self_checks, sources
from ...runs.state import PointState
from ...runtime.attempts import START_MARK
from .. import compare
from ..shared import pages
from . import late_self_check

SCRIPT = "train.py"
LOG = "train.log"
DRAFT = "pull_request.md"
TRACKS = {"tiny": "Tiny track", "slow": "One-hour track", "two_hour": "Two-hour track", "unlimited": "Unlimited track"}
PLACES = {"tiny": "tiny/train.py", "two_hour": "two_hour/train.py"}  # upstream; the one-hour track's is at the top
# What Slowrun's pyproject.toml asks for, and what that brings along.
UPSTREAM_PACKAGES = {"datasets", "numpy", "tiktoken", "torch", "wandb", "tqdm", "triton"}
KERNEL_PACKAGES = {"cudnn": "nvidia-cudnn-frontend", "fa3": "kernels", "fa4": "flash-attn-4"}  # by attention kernel
ONLY_FOR_A_KERNEL = {"cudnn", "kernels", "flash_attn"}  # their modules, which the stock trainer can do without
DIFF_LINES_IN_THE_DRAFT = 200
START_OF_A_POINT = rf"(?m)^(?=[0-9-]{{10}} [0-9:]{{8}} .+{START_MARK}[0-9]+ on )"


def choose(settings: Settings, chosen: list[lookup.Found], word: str | None) -> tuple[Result, Arm]:
    """The run to export. In a sweep that is the best arm's first seed, as its best seed would overstate the gain."""
    run = chosen[0][0]
    if any(stage.name == "chains" for stage in run.record.stages):
        raise UserError(
            f"{run.name} is an ensemble, which several jobs make: "
            "only a run of one trainer can be exported as one script"
        )
    runs = {its.folder: its for its, _ in chosen}  # a sweep file may have been submitted again, with more seeds
    points = pages.training_points([(its, None) for its in runs.values()])
    results = pages.checked_results(settings, points)
    named = [result for result in results if pages.is_named(result.point, chosen)]
    candidates = []
    for arm in arms.group(results):
        candidates += [(result, arm) for result in arm.counted if result in named]
    if not named:
        raise UserError(f"{word} trains no model: name a training run")
    if not candidates:
        raise UserError(f"{named[0].name} has no result, {named[0].why_left_out}: see `{COMMAND} status {run.name}`")
    validation_sets = {arm.settings["validation"] for _, arm in candidates}
    if len(validation_sets) > 1:
        raise UserError(f"the points of {run.name} were scored on different tokens: name one, such as {named[0].name}")

    def rank(candidate: tuple[Result, Arm]) -> tuple[bool, float]:
        _, arm = candidate
        return bool(arm.missing), arm.mean or math.inf  # an arm that lacks a seed comes last

    return min(candidates, key=rank)


def refuse_unrepeatable(result: Result) -> None:
    name = result.name
    code = result.code
    if "config" not in result.saved:
        raise UserError(f"{name} ran a program that is not a copy of train_gpt.py: submit that program itself")
    if "init_from" in result.point.metrics:
        raise UserError(f"{name} started from another run's weights, which no track allows: export a run from scratch")
    earlier = lineage.earlier_settings(result.point.metrics)
    if earlier:
        raise UserError(f"{name} is a fork that had {earlier}, so no one script repeats it: export a run from scratch")
    if code.was_changed:
        raise UserError(f"{name} was resumed with an edited trainer, so no one file repeats it: run it again")
    if not code.trainer:
        raise UserError(f"{name} no longer holds the trainer that it ran: put it back as trainer.py, or run it again")
    origin = trainers.origin_of(bundles.text_of(code.trainer))
    if origin != trainers.DEFAULT:
        raise UserError(f"{name} was trained by {origin}, which is not for a Slowrun track: use --standalone or --hf")
    program = sources.program_around(result.point)
    if program:
        raise UserError(f"{name} ran {program.name}, which imports the trainer: make the change in a copy of that")
    problem = result.self_check.problem
    if problem:
        raise UserError(f"{name} is {self_checks.MARK}, as {problem}: train it again with the self-check")
    for path in code.files.values():
        if holds_a_secret(path):
            raise UserError(f"{path} holds an access token, which a pull request would publish: remove it")


def check_folder(folder: Path, force: bool) -> None:
    if not can_write_in(folder):
        raise UserError(f"{folder} is not a folder that you can write to: give --slowrun another")
    for name in (SCRIPT, LOG, DRAFT):
        if (folder / name).exists() and not force:
            raise UserError(f"{folder / name} exists: give --slowrun another folder, or add --force to replace it")


def log_of(point: PointState) -> str:
    """The logs of all the point's jobs, with access tokens removed."""
    logs = [path for path in point.logs if path.is_file()]
    text = "".join(path.read_text(encoding="utf-8", errors="replace") for path in logs)
    if point.leaf and not point.has_own_job:  # without a queue, the points of a sweep share one log
        own_parts = []
        for part in re.split(START_OF_A_POINT, text):
            first_line = part.partition("\n")[0]
            if f"/{point.leaf}{START_MARK}" in first_line:
                own_parts.append(part)
        text = "".join(own_parts)
    return re.sub(KNOWN_FORMS, "[secret]", text)


def missing_packages(result: Result) -> list[str]:
    """What the script imports and upstream's environment lacks."""
    code = result.code
    imported: set[str] = set()
    for name, path in code.files.items():
        modules = {sources.top_package(module) for module in sources.parse(path).imports}
        if name == sources.TRAINER:
            modules -= ONLY_FOR_A_KERNEL
        imported |= modules
    if code.trainer and bundles.is_bundle(bundles.text_of(code.trainer)):
        imported.add("safetensors")  # all that the harness needs, beside torch and numpy

    own: set[str] = set()  # the helpers, and the packages that they lie in
    for name in code.helpers:
        own.update(part.removesuffix(".py") for part in Path(name).parts)
    lacking = imported - own - sources.PLUMBING - UPSTREAM_PACKAGES - sys.stdlib_module_names
    lacking.discard("")  # from relative imports

    for used in result.point.metrics.get("paths", []):
        attention_kernel = used["windows"]
        if attention_kernel in KERNEL_PACKAGES:
            lacking.add(KERNEL_PACKAGES[attention_kernel])
    return sorted(lacking)


def warnings_on(result: Result, arm: Arm, log: str) -> list[str]:
    track = result.point.metrics.get("track")
    warnings = []
    if not track:
        warnings.append("The run was in no track.")
    else:
        missed = [rule.replace("_", " ") for rule, met in track["rules"].items() if not met]
        if missed:
            warnings.append(f"The run missed the rules of the {track['name']} track on {', '.join(missed)}.")
        if leaderboard.is_scored_unlike_the_records(result.point):
            warnings.append("It was scored on fewer tokens than the records, or with a longer context.")
    if result.saved["config"].get("time_budget"):
        warnings.append("It has a --time-budget, so another start may take another number of steps.")
    if arm.self_check.problem:
        warnings.append(f"Some of the other seeds are {self_checks.MARK}, as they have not passed the self-check.")
    if arm.missing:
        warnings.append(f"Its arm has {arm.missing_in_words}. The figures leave that out, and may flatter it.")
    if any(each.has_unchecked_data for each in arm.counted):
        warnings.append("Its data has gone, and was never checked for validation text in training.")
    if not log:
        warnings.append("Its log was not found.")
    files = [name for name in result.code.helpers if not name.endswith(".py")]
    if files:
        warnings.append(f"The script may read {', '.join(files)}. Only its modules find the copies that it holds.")
    return warnings


def against(settings: Settings, baseline: str, result: Result, chosen: list[lookup.Found]) -> Comparison:
    """Compare the run's arm with the baseline. The sweep's other arms count in the p-value, as they were tried too."""
    runs = list(dict.fromkeys(str(run.folder) for run, _ in chosen))
    files = sweeps.SweepFiles(settings)
    points, in_baseline = compare.choose(files, baseline, runs)
    results = pages.checked_results(settings, points)
    first, others, _ = compare.split(files, results, in_baseline, baseline)
    for each in comparison.compare(first, others):
        if each.arm.settings == result.settings:
            return each
    raise UserError(f"{result.name} is in the baseline's own arm: give --baseline a run that differs")


def as_code(text: object) -> str:
    """Users' names stay text in Markdown."""
    return "`" + re.sub(r"[`\s]+", " ", str(text)).strip() + "`"


def as_diff(text: str) -> str:
    """A block of Markdown, whose fence is longer than any in the text."""
    longest = max((len(ticks) for ticks in re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}diff\n{text}\n{fence}"


def edit_in_words(compared: Comparison | None, result: Result) -> list[str]:
    """The paragraphs that show how the code differs from the baseline's."""
    if not compared or "code" not in compared.changes:
        return []
    baseline = compared.baseline.results[0].code
    paragraphs = diffs.notes_on("this run", result.code, "the baseline", baseline)
    text = diffs.diff(baseline, result.code, DIFF_LINES_IN_THE_DRAFT)
    if text:
        paragraphs.append(as_diff(text))
    return paragraphs


def export(settings: Settings, word: str | None, given: str, baseline: str | None, force: bool) -> int:
    if not given:
        raise UserError("--slowrun is empty: give a folder to write")
    if baseline is not None:
        programs.enter_if_missing("scipy", settings)
    programs.enter_if_missing("jinja2", settings)
    folder = Path(os.path.abspath(os.path.expanduser(given)))
    check_folder(folder, force)
    chosen = compare.find(sweeps.SweepFiles(settings), word) if word else [lookup.find(settings, None, training=True)]
    result, arm = choose(settings, chosen, word)
    consent.require(result.point.run.folder)
    refuse_unrepeatable(result)
    compared = None if baseline is None else against(settings, baseline, result, chosen)
    print(f"exporting {result.name}", flush=True)
    late_self_check.require(settings, result)

    metrics = result.point.metrics
    config = result.saved["config"]
    groups = max(metrics.get("mg_groups", []), default=0)  # as they were formed, which depends on the ranks
    if groups:
        config = config | {"mg_groups": max(groups, config["mg_groups"])}
    place = PLACES.get(config["track"], SCRIPT)
    request = {
        "trainer": str(result.code.trainer),
        "helpers": {name: str(path) for name, path in result.code.helpers.items()},
        "config": config,
        "path": place,
        "ranks": min(8, metrics["world_size"]),  # a track allows one node
    }
    script = programs.ask(settings, ["train", "export-slowrun"], request)["script"]

    log = log_of(result.point)
    packages = missing_packages(result)
    warnings = warnings_on(result, arm, log)
    draft = render(
        "pull_request.md.j2",
        result=result,
        arm=arm,
        track=TRACKS.get(config["track"], "No track"),
        place=place,
        ranks=request["ranks"],
        minutes=metrics["train_seconds"] / MINUTE,
        gap=leaderboard.distance(result.point),
        origin=provenance.read(result.point, result.saved),
        paths=kernels.describe(metrics),
        compared=compared,
        edit=edit_in_words(compared, result),
        packages=packages,
        warnings=warnings,
        code=as_code,
    )
    texts = {SCRIPT: script, LOG: log, DRAFT: draft}
    files = {name: text for name, text in texts.items() if text}
    for name, text in files.items():
        write_text(folder / name, text)
    if not log:  # with --force, one that is there is another run's
        (folder / LOG).unlink(missing_ok=True)

    print(f"wrote {', '.join(files)} in {folder}")
    print(f"in Slowrun's repository the script is {place}; start it from the folder that holds fineweb_data/")
    if packages:
        print(f"Slowrun's environment lacks: pip install {' '.join(packages)}")
    for warning in warnings:
        print(f"warning: {warning}")
    return 0
