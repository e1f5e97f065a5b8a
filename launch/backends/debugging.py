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
PART_HEADING = re.compile(rb"^# ==== \w+: (.+), from line (\d+) ====\n", re.MULTILINE)  # in a bundle


def has_terminal() -> bool:
    """A command in the background must leave what is typed to the shell."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def find_breakpoint(plan: Plan) -> str:
    """The file and line of the first in a trainer's own file; empty if there is none."""
    commands = [stage.command(point) for stage in plan.stages if stage.trains for point in stage.points]
    scripts = [Path(word) for command in commands for word in command[:2] if word.endswith(".py")]
    places = (breakpoint_in(plan, script) for script in dict.fromkeys(scripts))
    return next(filter(None, places), "")


def breakpoint_in(plan: Plan, script: Path) -> str:
    if not script.is_relative_to(plan.folder):
        return ""
    name = str(script.relative_to(plan.folder))
    bundle = plan.bundles.get(name)
    try:
        source = bundle.text.encode() if bundle else plan.snapshot.get(name, script).read_bytes()
    except OSError:
        return ""
    found = CALL.search(source)
    if not found:
        return ""
    before = source[: found.start()]
    headings = list(PART_HEADING.finditer(before))
    if bundle and not bundle.path and headings:  # on a resume, the file to edit is the bundle itself
        line = int(headings[-1][2]) + before.count(b"\n", headings[-1].end())
        return f"{headings[-1][1].decode()}, line {line}"
    line = 1 + before.count(b"\n")
    return f"{script.name}, line {line}"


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
