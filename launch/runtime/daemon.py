"""A job script as a process that outlives its terminal, where no scheduler does that.

Its pid file stays locked while it lives, so a reused process id is never mistaken for it.
"""

from __future__ import annotations

import os
import signal
import subprocess
from pathlib import Path

from . import attempts


def start(pid_file: Path, script: Path, log: Path, reads_terminal: bool = False) -> subprocess.Popen[bytes]:
    """Given our terminal as its input, it can be debugged: its prompts come back through the log."""
    handle = attempts.lock(pid_file, patience=1)
    if handle is None:
        raise OSError(f"a job is already running from {pid_file.parent}")
    with handle, open(log, "ab") as output:
        process = subprocess.Popen(
            ["bash", str(script)],
            stdin=None if reads_terminal else subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[handle.fileno()],  # and with it the lock
            start_new_session=True,
        )
        handle.truncate(0)
        handle.write(str(process.pid))
    return process


def stop(pid_file: Path) -> None:
    if attempts.is_locked(pid_file):
        os.killpg(int(pid_file.read_text()), signal.SIGTERM)


def main(argv: list[str]) -> int:
    """start PID_FILE SCRIPT LOG, stop PID_FILE, or alive PID_FILE."""
    action = argv[0]
    pid_file = Path(argv[1])
    if action == "start":
        print(start(pid_file, Path(argv[2]).resolve(), Path(argv[3])).pid)
    elif action == "stop":
        stop(pid_file)
    else:
        print("running" if attempts.is_locked(pid_file) else "ended")
    return 0
