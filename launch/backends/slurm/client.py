"""Run Slurm's commands from the login node."""

from __future__ import annotations

import getpass
import os
import re
import subprocess
import sys

from ...errors import UserError
from ...runtime.retry import retry
from ...runtime.slurm_variables import clean_environment

TRANSIENT = (
    r"Unable to contact slurm controller|Socket timed out|Zero Bytes were transmitted|"
    r"Connection refused|Communication connection failure|in standby mode|temporarily un"
)
NO_CLUSTER = r"configuration source|slurm\.conf|configuration file"


class Unreachable(UserError):
    """The controller did not answer."""


def complaint(stderr: str) -> str:
    """A command's messages on one line, without its name and without repeats."""
    lines = [re.sub(r"^\w+: (error: )?", "", line) for line in stderr.splitlines() if line.strip()]
    return "; ".join(dict.fromkeys(lines))


def once(*command: str, timeout: float = 120) -> str:
    try:
        result = subprocess.run(
            command,
            capture_output=True,
            text=True,
            env=clean_environment(os.environ),
            timeout=timeout,
            start_new_session=True,  # so that sbatch outlasts a dropped connection
        )
    except FileNotFoundError:
        raise UserError(f"{command[0]} is not on this machine: log in to the cluster, or set BACKEND=local") from None
    except subprocess.TimeoutExpired:
        raise Unreachable(f"Slurm did not answer {command[0]} in {timeout:.0f} s: try again later") from None
    if result.returncode == 0:
        return result.stdout
    said = complaint(result.stderr)
    if re.search(TRANSIENT, said):
        raise Unreachable(f"Slurm's controller does not answer ({said}): try again later, or set BACKEND=local")
    if re.search(NO_CLUSTER, said):
        raise UserError("Slurm is installed here but belongs to no cluster: to run here, `export BACKEND=local`")
    raise UserError(f"{command[0]} refused: {said}")


def patience() -> float:
    return float(os.environ.get("SLOWRUN_SLURM_PATIENCE", 120))


def say_trying_again() -> None:
    print("Slurm's controller does not answer; trying again", file=sys.stderr)


def ask(*command: str) -> str:
    """Run a command that is safe to repeat, waiting out a controller that is briefly down."""
    return retry(lambda: once(*command), Unreachable, patience(), pause=2, say=say_trying_again)


def find_marked(mark: str) -> str | None:
    """The job that has this comment."""
    try:
        queue = ask("squeue", "-ah", "-t", "all", "-u", getpass.getuser(), "-o", "%F %k")
    except Unreachable as error:
        raise UserError(f"{error}. If a job with the comment {mark} shows up in the queue, scancel it") from None
    return next((line.split()[0] for line in queue.splitlines() if line.endswith(mark)), None)


def sbatch(script: str, after: list[str]) -> str:
    """Submit exactly once. A request that timed out may have been taken all the same, so it carries a mark."""
    mark = f"slowrun-{os.urandom(6).hex()}"
    options = ["--parsable", f"--comment={mark}"]
    if after:
        options += [f"--dependency=afterok:{':'.join(after)}", "--kill-on-invalid-dep=yes"]
    tried = False

    def attempt() -> str:
        nonlocal tried
        if tried and (job := find_marked(mark)):
            return job
        tried = True
        reply = once("sbatch", *options, script)
        return reply.split()[-1].partition(";")[0]

    return retry(attempt, Unreachable, patience(), pause=2, say=say_trying_again)
