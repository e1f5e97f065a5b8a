"""Run each part of the check in a process of its own, which starts as the trainer does: with no state."""

from __future__ import annotations

import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from harness.errors import UserError
from harness.origins import explain_in_one_line

CHILD_SECONDS = 900


class CheckFailed(Exception):
    """The trainer is at fault. The message names the cause."""


class CheckUnavailable(Exception):
    """The machine is at fault, so nothing is known of the trainer."""


class Child:
    """It is forked, which spares each one the seconds that importing torch takes."""

    def __init__(self, folder: Path, name: str, work: Callable[[Path], Any]) -> None:
        self.folder = folder / name
        self.folder.mkdir()
        sys.stdout.flush()
        try:
            self.pid = os.fork()
        except OSError as error:
            raise CheckUnavailable(f"no process can be started ({error})") from None
        if not self.pid:
            try:
                self.be_the_child(work)
            finally:
                os._exit(0)

    def be_the_child(self, work: Callable[[Path], Any]) -> None:
        signal.alarm(CHILD_SECONDS)
        log = os.open(self.folder / "log", os.O_WRONLY | os.O_CREAT)
        for stream in (1, 2):
            os.dup2(log, stream)
        torch.set_num_threads(1)
        try:
            answer = {"value": work(self.folder)}
        except (CheckFailed, UserError) as error:
            answer = {"failed": str(error)}
        except (CheckUnavailable, MemoryError) as error:
            answer = {"unavailable": str(error) or "memory ran out"}
        except Exception as error:
            answer = {
                "failed": f"{explain_in_one_line(error)}. That was on a CPU, at a small size. A GPU's kernel needs "
                "plain code beside it, and a larger size can be set in Config.for_the_self_check"
            }
        (self.folder / "answer.json").write_text(json.dumps(answer))

    def result(self) -> Any:
        _, status = os.waitpid(self.pid, 0)
        self.pid = 0
        if os.WIFSIGNALED(status):
            raise CheckUnavailable(f"it was ended by {signal.Signals(os.WTERMSIG(status)).name}")
        if not (self.folder / "answer.json").exists():  # as when the watchdog ends a rank that waits for another
            last_lines = (self.folder / "log").read_text(errors="replace").strip().splitlines()[-1:]
            raise CheckFailed("".join(last_lines).removeprefix("error: ") or "the trainer left without a word")
        answer = json.loads((self.folder / "answer.json").read_text())
        if "unavailable" in answer:
            raise CheckUnavailable(answer["unavailable"])
        if "failed" in answer:
            raise CheckFailed(answer["failed"])
        return answer["value"]

    def end(self) -> None:
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)


def side_by_side(folder: Path, works: dict[str, Callable[[Path], Any]]) -> list[Any]:
    """Each one's result. It is given a folder of its own, which has its name."""
    children: list[Child] = []
    try:
        for name, work in works.items():
            children.append(Child(folder, name, work))
        return [child.result() for child in children]
    finally:
        for child in children:
            child.end()
