"""What `--describe` says of a fork, and its refusals: those of the fork's first start, before anything is queued.

The answer's "fork" has:

    step         the parent's
    checkpoint   that step's folder; empty if the parent has yet to write it
    is_its_end   the step stands for the parent's last, which a limit on time may bring forward
    summary      a line for the user
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from harness.errors import UserError
from harness.fork_code import is_other_code
from harness.forks import (
    Parent,
    awaited_step,
    changes_from,
    changes_in_words,
    choose_step,
    intact_header,
    jumps_in_schedule,
    refuse_fixed_changes,
    refuse_idle_fork,
    refuse_other_data,
    refuse_other_state,
)
from harness.mixtures import Mix, Stretch, extra_places, saved_stretch
from harness.parameters import count_parameters
from harness.saved_files import has_saved
from harness.source import source_of


def is_a_new_fork(cfg: Any) -> bool:
    return bool(cfg.fork_from) and not has_saved(Path(cfg.run_dir))


def parents_vocab_size(cfg: Any) -> int:
    """For when the data is missing. It may have added chat tokens to those of a fine-tuning's source."""
    return Parent.read(cfg.fork_from).saved["config"].get("vocab_size", 0) if is_a_new_fork(cfg) else 0


def parent_of(cfg: Any) -> Parent | None:
    """None for any other run, and for a fork that has begun and needs its parent no more."""
    if cfg.fork_step and not cfg.fork_from:
        raise UserError("--fork-step needs --fork-from, the run whose step it is")
    if not is_a_new_fork(cfg):
        return None
    parent = Parent.read(cfg.fork_from)
    refuse_fixed_changes(parent, cfg)
    return parent


def check_fork_data(cfg: Any, data: Any) -> None:
    if parent := parent_of(cfg):
        refuse_other_data(parent, data)


def describe_fork(
    run: dict[str, Any], model: Any, schedule_class: Any, per_epoch: int, is_awaited: bool
) -> tuple[Stretch, int] | None:
    """The steps and tokens of `run` become those that the fork itself will train.

    For a fork with a mixture, returns how the parent's stands at the fork, and the number of rows before that.
    """
    cfg = model.cfg
    parent = parent_of(cfg)
    if not parent:
        return None
    their_cfg = parent.config_like(cfg)
    theirs, ours = (schedule_class(its, per_epoch, count_parameters(model)) for its in (their_cfg, cfg))
    step = awaited_step(parent, cfg.fork_step, their_cfg, theirs) if is_awaited else choose_step(parent, cfg.fork_step)
    checkpoint = parent.checkpoints().get(step)
    header = intact_header(checkpoint) if checkpoint else {}
    refuse_other_state(parent, model, checkpoint)
    other_code = is_other_code(parent.folder, parent.saved, header, source_of(type(cfg)))
    refuse_idle_fork(parent, cfg, step, ours.steps, header, other_code)
    if passed := [kept for kept in getattr(cfg, "keep_checkpoints_at", []) if kept < step]:
        raise UserError(f"--keep-checkpoints-at {passed[0]} is before the fork, at step {step}: give later steps")

    summary = f"from step {step:,} of {parent.name}, with {changes_in_words(changes_from(parent, cfg))}"
    if other_code:
        summary += ", and another trainer"
    if jumps := jumps_in_schedule(theirs, ours, step):
        run["notes"].append(f"at the fork, the schedules jump: {jumps}")
    is_its_end = not cfg.fork_step and not checkpoint and step == theirs.steps
    run["fork"] = {"step": step, "checkpoint": str(checkpoint or ""), "is_its_end": is_its_end, "summary": summary}
    run["steps"] = ours.steps - step
    run["tokens"] -= ours.rows(step).start * cfg.seq_len
    run["validations"] = sum(validation > step for validation in ours.validations)

    if not extra_places(cfg):
        return None
    position = ours.rows(step).start
    if header:
        return saved_stretch(header.get("loader", {})), position
    their_mix = Mix(their_cfg)
    their_mix.follow(theirs)
    return their_mix.stretch_to_save(position), position
