"""Find the model that the user means: a run's, a point's, or a file of weights."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import NamedTuple

from .. import near_names
from ..backends import backend
from ..config import consent
from ..config.settings import Settings
from ..errors import UserError
from ..files import read_json
from ..paths import COMMAND
from ..record import Run
from ..runs import integrity, lookup, state
from ..runs.code import self_checks
from ..runs.state import PointState
from . import arms, configs, scores


class Model(NamedTuple):
    path: Path  # a folder, or a file of weights
    point: PointState | None = None  # the work that leaves it, where that was named


def named_directly(settings: Settings, word: str) -> Path | None:
    """A file, or a folder of weights that is not a run's."""
    for given in (settings.path("RUNS_DIR") / word, os.path.expanduser(word)):
        path = Path(os.path.abspath(given))
        if path.is_file():
            return path
        if lookup.by_folder(path):
            return None
        if (path / "model.safetensors").is_file():
            return path
    if word.endswith(".safetensors"):
        raise UserError(f"there is no file {word}{near_names.hint(word)}: give a run, or a file of weights")
    return None


def rank_of(point: PointState) -> tuple[bool, float]:
    """A trainer that has not passed its self-check may have seen the answers, so its loss counts last."""
    loss = scores.loss_of_weights(point.metrics)
    has_problem = bool(self_checks.standing(point).problem)
    if loss is None:
        loss = math.inf
    return has_problem, loss


def best_point(points: list[PointState]) -> PointState:
    """An ensemble rather than its chains, and of a sweep the finished point whose weights have the lowest loss."""
    for point in points:
        if not point.leaf and (point.active or point.state == "completed"):
            return point
    alive = [point for point in points if arms.standing(point) != "diverged"]
    scored = [point for point in alive if scores.loss_of_weights(point.metrics) is not None]
    finished = [point for point in scored if point.state == "completed"]
    candidates = finished or scored or alive or points
    by_validation = {configs.validation_of(point): point for point in reversed(finished or scored)}  # the first of each
    if len(by_validation) > 1:
        names = " or ".join(sorted(point.name for point in by_validation.values())[:2])
        raise UserError(
            f"the points of {points[0].run.name} were scored on different validation tokens, "
            f"so none is the best: name one, such as {names}"
        )
    return min(reversed(candidates), key=rank_of)  # a tie goes to the later point


def refuse_damaged_file(path: Path) -> None:
    """A file that is not even whole is left to its reader, which can tell what else it may be."""
    if not integrity.is_whole(path):
        return
    metrics = read_json(path.with_name("metrics.json"))
    if path.name == integrity.WEIGHTS and metrics.get("status") == "completed":
        fault = integrity.fault_of_weights(path.parent, metrics, read_all=True)
        if fault:
            raise UserError(f"{path.parent}: {fault}. Restore it, or resume its run")
    elif not integrity.is_intact(path):
        raise UserError(f"{path} is damaged, as it does not match its checksum: restore it, or name another file")


def refuse_damaged(point: PointState) -> None:
    """Refuse damaged weights before a job is queued for them. A trainer of format 1 or 2 would load them silently."""
    if point.state == "completed" and os.path.exists(point.folder / integrity.WEIGHTS):
        fault = integrity.fault_of_weights(point.folder, point.metrics, read_all=True)
        if fault:
            raise UserError(f"{point.name}: {fault}. Next: {integrity.remedy(point)}")
    elif not point.active:
        saved = integrity.complete_checkpoints(point.folder)
        if saved:
            refuse_damaged_file(saved[-1] / "state.safetensors")


def trains_on_conversations(run: Run) -> bool:
    """By config.json, which every backend brings home. A sweep has one in each point's folder."""
    for path in (run.folder / "config.json", *run.folder.glob("*/config.json")):
        if configs.has_conversations(read_json(path)):
            return run.trains
    return False


def has_weights(point: PointState) -> bool:
    return point.state == "completed" or integrity.has_checkpoint(point)


def latest_chat_run(settings: Settings) -> Run:
    """The user's latest run that was trained on conversations, and has saved weights."""
    for run in reversed(lookup.own(lookup.every(settings))):
        if not trains_on_conversations(run):
            continue
        if any(has_weights(point) for point in state.chosen_points(run, None)):
            return run
    raise UserError(
        f"none of your runs in {settings.path('RUNS_DIR')} is a chat model yet: fine-tune one on conversations, with "
        f"INIT_FROM=RUN DATA_DIR=CONVERSATIONS {COMMAND} train, or try `{COMMAND} demo_chat`"
    )


def find(settings: Settings, word: str | None, for_a_job: bool = False) -> Model:
    """The model that a word names, or else the latest run's. Weights on another disk are fetched."""
    if word:
        path = named_directly(settings, word)
        if path:
            refuse_damaged_file(path if path.is_file() else path / integrity.WEIGHTS)
            return Model(path)
        word = os.path.expanduser(word)
    run, leaf = lookup.find(settings, word, training=True)
    consent.require(run.folder)
    backend(run.backend).fetch(run, weights=True)
    points = [point for point in state.chosen_points(run, leaf) if point.stage.trains]
    if not points:
        raise UserError(f"{run.name} trains no model: name a training run")
    if points[0].stage.foreign and not any(point.metrics or point.active for point in points):
        raise UserError(f"{run.name} ran a trainer of your own, whose weights are unknown here: use its own sampler")
    point = best_point(points)
    is_chosen_among_several = point.leaf and len(points) > 1
    if for_a_job and is_chosen_among_several and any(other.active for other in points):
        raise UserError(f"the best point of {run.name} is not known yet: name one, such as {point.name}")
    refuse_damaged(point)
    return Model(point.folder, point)
