"""What a running job asks of Slurm: where its nodes are, why it is being stopped, and to be run again."""

from __future__ import annotations

import os
import re
import subprocess
import sys

from . import network
from .retry import retry
from .slurm_variables import FILTERS, INHERITED, OVERRIDING, clean_environment  # noqa: F401


def ask(*command: str, patience: float = 12) -> str | None:
    """A command's output, or None after a warning."""

    def run() -> str:
        env = clean_environment(os.environ)
        return subprocess.run(command, capture_output=True, text=True, env=env, check=True).stdout

    try:
        return retry(run, subprocess.CalledProcessError, patience, pause=2)
    except subprocess.CalledProcessError as error:
        print(f"warning: {command[0]} failed: {error.stderr.strip()}", file=sys.stderr, flush=True)
        return None


def fields(line: str) -> dict[str, str]:
    """The Key=value pairs that scontrol prints. The first of a name counts: a later one is part of a user's text."""
    pairs = re.findall(r"(?:^| )([A-Z][\w/:]*)=(\S*)", line)
    return dict(reversed(pairs))


def show(kind: str, name: str) -> dict[str, str]:
    return fields(ask("scontrol", "-ao", "show", kind, name) or "")


def job_id() -> str:
    task = os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}" if task else os.environ["SLURM_JOB_ID"]


def node_names() -> list[str]:
    listing = ask("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]) or ""
    return listing.split()


def node_address(name: str) -> str:
    return show("node", name).get("NodeAddr", name)


def head_address() -> str:
    """The first node's address, as the job's other nodes reach it. The batch script usually runs on that node."""
    nodes = node_names()
    if len(nodes) < 2:
        return "127.0.0.1"
    if os.environ.get("SLURMD_NODENAME") == nodes[0]:
        on_route = network.address_toward(node_address(nodes[1]))
        if on_route:
            return on_route
    return node_address(nodes[0])


def restart_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def situation() -> str:
    """Why the job has been signalled: requeued, preempted, node_down, timeout, cancelled; or `running`."""
    job = show("job", job_id())
    state = job.get("JobState", "RUNNING")
    if int(job.get("Restarts", 0)) > restart_count():
        return "requeued"
    if job.get("PreemptTime", "None") != "None":
        return "preempted"
    if job.get("Reason") == "NodeDown" or state == "NODE_FAIL":
        return "node_down"
    if job.get("Reason") == "TimeLimit" or state == "TIMEOUT":
        return "timeout"
    return "running" if state == "RUNNING" else "cancelled"


def silent_nodes() -> list[str]:
    """The job's nodes that no longer run anything. Slurm itself takes minutes to notice."""
    nodes = node_names()
    if len(nodes) < 2:
        return []
    command = ["timeout", "-k", "5", "30", "srun", "--overlap", "--ntasks-per-node=1", "printenv", "SLURMD_NODENAME"]
    alive = subprocess.run(command, capture_output=True, text=True).stdout.split()
    return [node for node in nodes if node not in alive]


def requeue() -> bool:
    return ask("scontrol", "requeue", job_id(), patience=1) is not None


def submit_successor(script: str, dependency: str) -> str | None:
    task = os.environ.get("SLURM_ARRAY_TASK_ID")
    options = [f"--dependency={dependency}", "--kill-on-invalid-dep=yes"]
    if task:
        options.append(f"--array={task}")
    reply = ask("sbatch", "--parsable", *options, script, patience=0)
    if not reply:
        return None
    successor = reply.split()[-1].partition(";")[0]
    return f"{successor}_{task}" if task else successor


def pass_on_dependents(successor: str) -> None:
    """Have the runs that wait for this job wait for its successor. Slurm would start them too early, or cancel them."""
    base, _, task = job_id().partition("_")
    waits_for_us = re.compile(rf"after(ok|any):{base}(_\*|_{task})?")
    queue = ask("squeue", "-ah", "-t", "pending", "-u", str(os.getuid()), "-o", "%F|%E|%o", patience=1) or ""
    for line in set(queue.splitlines()):
        if line.count("|") < 2:
            continue
        job, dependency, script = line.split("|", 2)
        terms = re.sub(r"\(\w+\)", "", dependency).split(",")  # without such remarks as (unfulfilled)
        is_a_run = os.path.exists(os.path.join(os.path.dirname(script), "run.json"))
        is_the_successor = job == successor.partition("_")[0]
        if not is_a_run or is_the_successor or not any(map(waits_for_us.fullmatch, terms)):
            continue
        terms = [term.replace("afterok", "afterany") if waits_for_us.fullmatch(term) else term for term in terms]
        terms.append(f"afterok:{successor}")
        ask("scontrol", "update", f"job={job}", f"dependency={','.join(terms)}", patience=1)
