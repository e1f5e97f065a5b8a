"""A fork's first start: its parent's checkpoint, history and snapshots become its own. It then resumes as any run does.

The parent is only read, and is not needed again.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from torch import Tensor

from harness.consent import require_consent
from harness.errors import UserError
from harness.files import atomic, read_json, read_tensors, write_json
from harness.fork_code import is_from_before_bundles, is_other_code, older_trainer
from harness.forks import (
    Parent,
    changes_from,
    changes_in_words,
    choose_step,
    intact_header,
    last_change,
    refuse_fixed_changes,
    refuse_idle_fork,
    refuse_other_data,
    refuse_other_state,
)
from harness.parameters import count_parameters
from harness.saved_files import has_saved, read_header, trainer_of
from harness.self_check.verdicts import SELF_CHECK_FILE
from harness.source import source_of


def members_so_far(schedule: Any, step: int, count: int) -> list[int]:
    """The steps of the `count` checkpoints that are in the average."""
    passed = [member for member in schedule.averaged if member <= step]
    return passed[-count:] if count else []


def take_average(trainer: Any, parent: Parent, tensors: dict[str, Tensor], progress: dict[str, Any]) -> list[int]:
    """The members of the parent's average, if this run would have had them too. Otherwise the average starts anew."""
    parameters = count_parameters(trainer.model)
    theirs = trainer.schedule_class(parent.config_like(trainer.cfg), trainer.loader.per_epoch, parameters)
    members = members_so_far(theirs, progress["step"], progress["averaged"])
    fits = members == members_so_far(trainer.schedule, progress["step"], progress["averaged"])
    for key, x in trainer.kept.items():
        name = f"kept/{key}"
        if name not in tensors or tensors[name].shape != x.shape:  # as one with a row for each member
            tensors[name] = x.cpu()
            fits = False
    if not fits:
        progress["averaged"] = 0
        return []
    return members


def take_snapshots(cfg: Any, parent: Parent, members: list[int]) -> None:
    theirs = parent.folder / "snapshots"
    if not theirs.is_dir():
        theirs = Path(parent.saved["config"].get("logit_avg_dir") or theirs).expanduser()
    ours = Path(getattr(cfg, "logit_avg_dir", "") or Path(cfg.run_dir, "snapshots")).expanduser()
    for step in members:
        name = f"step_{step:09d}.safetensors"
        if not (theirs / name).exists() or (ours / name).exists():
            continue
        ours.mkdir(parents=True, exist_ok=True)
        try:
            os.link(theirs / name, ours / name)
        except OSError:  # it is on another disk, or is a colleague's
            with open(theirs / name, "rb") as source, atomic(ours / name) as copy:
                shutil.copyfileobj(source, copy)


def take_history(folder: Path, parent: Parent, step: int) -> None:
    """Copy the parent's history up to the fork's step. Damaged and unfinished lines are left out."""
    path = parent.folder / "history.jsonl"
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    with atomic(folder / "history.jsonl") as history:
        for line in lines:
            with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
                if json.loads(line)["_step"] <= step and line.endswith(b"\n"):
                    history.write(line)


def take_trainers(folder: Path, parent: Parent, checkpoint: Path, digests: list[str]) -> None:
    """The code that took the parent's steps, and the self-check's verdicts on it, count for the fork too."""
    for digest in digests:
        path = trainer_of(checkpoint / "state.safetensors", digest)
        if path:
            require_consent(path)  # the copy is the user's own, so nothing would ask again
            (folder / ".trainers").mkdir(exist_ok=True)
            shutil.copy(path, folder / ".trainers" / f"{digest[:8]}.py")
    theirs = read_json(parent.folder / SELF_CHECK_FILE)
    if theirs:
        our_verdicts = read_json(folder / SELF_CHECK_FILE).get("trainers", {})
        their_verdicts = theirs.get("trainers", {})
        # The fork's pass, perhaps with other flags, says nothing of the steps that the parent took unchecked.
        skipped = {digest: each for digest, each in their_verdicts.items() if each.get("outcome") == "skipped"}
        verdicts = their_verdicts | our_verdicts | skipped
        write_json(folder / SELF_CHECK_FILE, theirs | {"trainers": verdicts})


def branch_off(trainer: Any) -> None:
    """The checkpoint is written last, so a start that is cut short is simply made again."""
    cfg = trainer.cfg
    parent = Parent.read(cfg.fork_from)
    refuse_fixed_changes(parent, cfg)
    refuse_other_data(parent, trainer.data)
    step = choose_step(parent, cfg.fork_step)
    checkpoint = parent.checkpoints()[step]
    digest = trainer.about()["trainer_sha256"]
    header = intact_header(checkpoint)
    refuse_other_state(parent, trainer.model, checkpoint)
    other_code = is_other_code(parent.folder, parent.saved, header, source_of(type(trainer)))
    refuse_idle_fork(parent, cfg, step, trainer.schedule.steps, header, other_code)

    tensors, about = read_tensors(checkpoint / "state.safetensors", already_checked=True)
    progress = about["progress"]
    changes = changes_from(parent, cfg)
    # New code may fix a fault that lowered an edit's losses, and a flag may switch it off.
    is_doubtful = bool(progress.get("is_edited") and (other_code or changes))
    had_members = progress["averaged"] > 0
    if is_doubtful:
        progress["averaged"] = 0
    members = take_average(trainer, parent, tensors, progress)
    about["starts_average_anew"] = is_doubtful or (had_members and not progress["averaged"])
    if progress["finished_by"] == "steps" and trainer.schedule.steps > step:
        progress["finished_by"] = ""
    progress["device_seconds"] = 0.0  # a cost, which the parent has paid. The training clock goes on

    branch: dict[str, Any] = {
        "run": parent.name,
        "folder": parent.home,
        "step": step,
        "changes": changes,
        "other_code": other_code,
        "train_seconds": progress["train_seconds"],
    }
    if is_from_before_bundles(parent.saved) and "trainers" in progress:  # its release had no self-check
        branch["trainers"] = progress["trainers"]
        progress["trainers"] = []
    elif is_from_before_bundles(parent.saved) and other_code:  # format 1 lists none
        theirs, _ = older_trainer(parent.folder, header)
        branch["trainers"] = [theirs] if theirs else []
    about["forked_from"] = [branch, *about.get("forked_from", [])]
    if last_change([branch]):  # the parent's best epoch says nothing of the change
        about["best"] = None
        tensors = {name: x for name, x in tensors.items() if not name.startswith("best/")}

    earlier = [*progress.get("trainers", []), *branch.get("trainers", [])]
    take_trainers(trainer.folder, parent, checkpoint, [other for other in earlier if other != digest])
    take_snapshots(cfg, parent, members)
    take_history(trainer.folder, parent, step)
    trainer.checkpoints.write(step, tensors, about)


def begin_fork(trainer: Any) -> list[dict[str, Any]]:
    """Every rank calls this before it resumes. Returns the run's lineage: its parent, then that one's, and so on."""
    world = trainer.world
    if trainer.cfg.fork_step and not trainer.cfg.fork_from:
        raise UserError("--fork-step needs --fork-from, the run whose step it is")
    if world.writes and trainer.cfg.fork_from and not has_saved(trainer.folder):
        branch_off(trainer)
    lineage = None
    if world.rank == 0:
        lineage = saved_lineage(trainer.checkpoints.whole())
    lineage = world.tell(lineage)
    if trainer.cfg.fork_from and lineage == []:
        raise UserError(f"{trainer.folder} holds a run that is no fork: give the fork a --run-dir of its own")
    if lineage:
        branch = lineage[0]
        world.say(f"a fork of {branch['run']} at step {branch['step']}, with {changes_in_words(branch['changes'])}")
    return lineage or []


def saved_lineage(checkpoints: list[Path]) -> list[dict[str, Any]] | None:
    """None if no checkpoint can be read, which is for the resume to deal with."""
    for checkpoint in reversed(checkpoints):
        with contextlib.suppress(UserError):
            about, _ = read_header(checkpoint / "state.safetensors")
            return about.get("forked_from", [])
    return None


def skip_missed_members(trainer: Any) -> None:
    """Call this once a run has resumed. Its average cannot have what only its parent, or earlier code, came by."""
    schedule = trainer.schedule
    progress = trainer.progress
    later = [step for step in schedule.averaged if step > progress.step]
    members = members_so_far(schedule, progress.step, progress.averaged) + later
    missed = len(schedule.averaged) - len(members)
    if missed:
        change = "the edit" if getattr(progress, "replaced_at", 0) else "the fork"
        trainer.world.say(f"note: the average of the last checkpoints lacks {missed} from before {change}")
    schedule.averaged = members
