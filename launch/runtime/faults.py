"""What went wrong in one start of a program.

A rank that fails leaves a note in the folder that SLOWRUN_RUN_FAULTS names. torchrun.py leaves one for a rank that
could not, as it was killed. One fault usually fails every rank, so the supervisor picks the note that tells its root.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import time
from pathlib import Path
from typing import Any, TypedDict

from .parsing import parse

VARIABLE = "SLOWRUN_RUN_FAULTS"
PULSE_MARGIN = 15  # seconds beyond the trainer's own patience: its watchdog knows more, and should speak first

# The causes that may be transient, each before those that may be only its effect. Any other, such as `not_finite`, is
# the program's own verdict, and comes before them all.
TRANSIENT = (
    "gpu",
    "host_memory",
    "changed_file",
    "exception",
    "os_error",
    "hung",
    "killed",
    "lost_contact",
    "exit",
    "launcher",
)


class Fault(TypedDict, total=False):
    cause: str
    message: str
    nodes: list[str]  # those that may be to blame
    time: float

    # The supervisor adds these.
    step: int  # the last that this start took; 0 if it took none
    saved_step: int  # of the last checkpoint
    lost_steps: int
    lost_seconds: float  # since the last step that is kept, or since the start
    action: str  # restart, exclude or stop
    excluded: str  # the node


def new(cause: str, message: str, *nodes: str) -> Fault:
    return Fault(cause=cause, message=message, nodes=list(nodes), time=time.time())


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def leave_note(name: str, fault: Fault) -> None:
    if folder := os.environ.get(VARIABLE):
        with contextlib.suppress(OSError):
            Path(folder, f"{name}.json").write_text(json.dumps(fault))


def has_note(name: str) -> bool:
    return VARIABLE in os.environ and os.path.exists(f"{os.environ[VARIABLE]}/{name}.json")


def root_of(notes: list[Fault]) -> Fault | None:
    """The note with the most basic cause, and of those the earliest."""

    def order(note: Fault) -> tuple[int, float]:
        place = TRANSIENT.index(note["cause"]) if note["cause"] in TRANSIENT else -1
        return place, note["time"]

    return min(notes, key=order, default=None)


def read_object(path: Path) -> dict[str, Any]:
    """Empty if its writer was killed halfway."""
    try:
        value = parse(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


class Notes:
    """The supervisor's end of the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pulse: dict[str, Any] = {}
        self.silent_looks = 0

    def open(self) -> None:
        self.close()
        with contextlib.suppress(OSError):
            self.folder.mkdir()
        os.environ[VARIABLE] = str(self.folder)

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def read(self) -> list[Fault]:
        notes = [read_object(path) for path in self.folder.glob("*.json")]
        return [
            Fault(cause=note["cause"], message=note["message"], nodes=note["nodes"], time=note["time"])
            for note in notes
            if note.keys() >= {"cause", "message", "nodes", "time"}
        ]

    def has_lost_the_pulse(self) -> bool:
        """Call it once a second. Calls are counted, not seconds, so that a job may be suspended as a whole."""
        pulse = read_object(self.folder / "pulse")
        if pulse and pulse == self.pulse:
            self.silent_looks += 1
        else:
            self.silent_looks = 0
        self.pulse = pulse
        return self.silent_looks > pulse.get("patience", 0) + PULSE_MARGIN
