"""breakpoint() in a trainer. It needs a terminal, which only a job that this command stays with can have."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from ..formatting import DAY

if TYPE_CHECKING:
    from ..plan import Plan

CALL = re.compile(rb"""^[^#"'`\n]*\b(breakpoint|set_trace)\(""", re.MULTILINE)  # not in a comment or a string


def has_terminal() -> bool:
    """A command in the background must leave what is typed to the shell."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def find_breakpoint(plan: Plan) -> str:
    """The file and line of the first in a trainer's own file; empty if there is none."""
    usual = plan.settings["TRAINER"] or plan.folder / "code/train/train_gpt.py"
    trainers = [Path(point.trainer or usual) for stage in plan.stages if stage.trains for point in stage.points]
    places = (breakpoint_in(plan, trainer) for trainer in dict.fromkeys(trainers))
    return next(filter(None, places), "")


def breakpoint_in(plan: Plan, trainer: Path) -> str:
    if not trainer.is_relative_to(plan.folder):
        return ""
    try:
        source = plan.snapshot.get(str(trainer.relative_to(plan.folder)), trainer).read_bytes()
    except OSError:
        return ""
    if found := CALL.search(source):
        line = 1 + source.count(b"\n", 0, found.start())
        return f"{trainer.name}, line {line}"
    return ""


def check(plan: Plan) -> Plan:
    """Make room for a breakpoint, or warn of one that nobody could answer."""
    place = find_breakpoint(plan)
    if not place or os.environ.get("PYTHONBREAKPOINT") == "0":
        return plan
    if not (plan.traits.attached and has_terminal()):
        return plan.with_line(
            "warning",
            f"the breakpoint in {place} would fail the job, which has no terminal: "
            "remove it, or run with BACKEND=local in a terminal",
        )
    if any(stage.resources.ranks > 1 for stage in plan.stages):
        plan = plan.with_line(
            "warning", "every rank reads this terminal: use NUM_GPUS=1, or torch.distributed.breakpoint()"
        )
    if "SLOWRUN_HANG_TIMEOUT" not in plan.env:  # the trainer would take the pause for a hang
        plan = plan.with_env(SLOWRUN_HANG_TIMEOUT=str(DAY))
    return plan.with_line("note", f"the breakpoint in {place} will wait for you in this terminal")
