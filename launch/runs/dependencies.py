"""What a new job may wait for or take from other runs: data that is being prepared, AFTER, and a tokenizer."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from ..config.settings import Settings, side_folder
from ..errors import UserError
from ..files import read_json, write_json
from ..paths import COMMAND
from ..plan import DataSize, Plan, Preparation
from ..record import Run, load
from ..runtime import attempts
from . import integrity, lookup, state
from .state import PointState, states_of

# What to assume of a preparation that takes all that its source has.
USUAL_TRAIN_TOKENS = 10**8
USUAL_VAL_TOKENS = 10**7
PATIENCE = 60  # seconds to wait for another command's submission


def announce(plan: Plan) -> None:
    """Leave word of which run is making this data."""
    if plan.preparation:
        word = {"schema_version": 1, "run": str(plan.folder), **asdict(plan.preparation.size)}
        word["tokenizer"] = plan.preparation.tokenizer
        write_json(side_folder(plan.settings, plan.preparation.out) / "run.json", word)


def expected(size: DataSize) -> DataSize:
    train_tokens = size.train_tokens or USUAL_TRAIN_TOKENS
    return replace(size, train_tokens=train_tokens, val_tokens=size.val_tokens or USUAL_VAL_TOKENS)


def being_prepared(settings: Settings, data_dir: str) -> tuple[PointState, Preparation] | None:
    """The last stage of a live preparation of this data, and what it will make."""
    word = read_json(side_folder(settings, data_dir) / "run.json")
    try:
        run = load(Path(word["run"]))
    except (KeyError, OSError, UserError):
        return None
    last = states_of(run, patient=True)[-1]
    if run.trains or not last.may_be_active:  # a training run has taken the name of a preparation that was deleted
        return None
    size = DataSize(word["train_tokens"], word["val_tokens"], word["vocab"], word.get("content", "text"))
    return last, Preparation(data_dir, size, tokenizer=word.get("tokenizer", ""))


def refuse_a_second(plan: Plan) -> None:
    other = being_prepared(plan.settings, plan.preparation.out) if plan.preparation else None
    if other and other[0].run.folder != plan.folder:
        raise UserError(f"the run {other[0].run.name} is already preparing {other[1].out}: see `{COMMAND} status`")


@contextlib.contextmanager
def only_one(plan: Plan) -> Iterator[None]:
    """Around a submission. A second preparation would fail, and take the jobs that wait for it along."""
    if not plan.preparation:
        yield
        return
    out = plan.preparation.out
    folder = side_folder(plan.settings, out)
    folder.mkdir(parents=True, exist_ok=True)
    lock = attempts.lock(folder / "submit.lock", PATIENCE)
    if lock is None:
        raise UserError(f"another command is already preparing {out}: see `{COMMAND} status`")
    with lock:
        refuse_a_second(plan)
        announce(plan)  # before the job exists, so that no interrupt leaves it unannounced
        yield


# Find the work that AFTER names.

WITHOUT = "set AFTER= to start without it"


class Work(NamedTuple):
    name: str  # by which it can be found again
    left: list[PointState]  # all of them active


def find_awaited(settings: Settings, word: str) -> Work:
    """Work that will not complete by itself is refused."""
    try:
        run, leaf = lookup.find(settings, word)
    except UserError as error:
        raise UserError(f"AFTER: {error}; or {WITHOUT}") from None
    points = [point for point in state.states_of(run, patient=True) if point.is_named(leaf)]
    left = [point for point in points if point.state != "completed"]
    for point in left:
        if point.state == "unknown":
            raise UserError(f"AFTER: it is not known how {point.name} stands: see `{COMMAND} status {run.name}`")
        if not point.active:
            raise UserError(
                f"AFTER: {point.name} is {point.state}, and will not complete by itself: "
                f"first run `{COMMAND} resume {run.name}`, or {WITHOUT}"
            )
    place = run.name if run.folder.parent == settings.path("RUNS_DIR") else run.folder
    return Work(str(Path(place, leaf or "")), left)


def shows_an_old_ending(point: PointState) -> bool:
    """As a resumed point may. A job that watches its folder would take that for the ending that it waits for."""
    has_not_restarted = bool(point.all_events) and not point.latest_events
    return has_not_restarted or attempts.completed(point.all_events)


# Find the tokenizer of a run that TOKENIZER names.


def data_of(run: Run) -> str:
    """The folder that it reads or prepares. Planning has pinned a flag's path, in this one form."""
    for flag in reversed(run.record.flags):
        name, _, path = flag.partition("=")
        if name in ("--input-bin", "--out") and path:
            return path if os.path.isdir(path) or not Path(path).suffix else os.path.dirname(path)
    return run.record.settings.get("DATA_DIR", "")


def tokenizer_of_run(settings: Settings, word: str) -> str:
    """A built-in one's name, or the folder that has or will have its file. Empty if the word names no run."""
    folders = (settings.path("RUNS_DIR") / word, os.path.expanduser(word))
    candidates = (lookup.by_folder(Path(os.path.abspath(folder))) for folder in folders)
    found = next(filter(None, candidates), None)
    if not found:
        return ""
    run, leaf = found
    folder = run.folder / (leaf or "")
    if (folder / "tokenizer.json").exists():
        return str(folder)
    manifest = read_json(folder / "config.json").get("data", {}).get("manifest") or {}
    name = manifest.get("tokenizer") or integrity.tokenizer_in(folder)  # token files need no manifest
    if name in ("gpt2", "bytes"):
        return name
    if any(point.data for point in run.record.swept):
        raise UserError(f"the points of {run.name} have different data: give TOKENIZER the DATA_DIR that you mean")
    return data_of(run)
