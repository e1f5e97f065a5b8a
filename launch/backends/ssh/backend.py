"""Hosts without a scheduler. Each gets the run folder and the data under HOST_DIR, and runs the same script."""

from __future__ import annotations

import contextlib
import json
import re
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from ... import older_runs
from ...config.settings import Settings
from ...errors import UserError
from ...files import naming
from ...paths import SETUP
from ...plan import Plan
from ...record import Remote, Run
from ...traits import Traits
from ..base import Live, ScriptBackend, note_job, results
from ..script import render_script
from . import host_data
from .hosts import Host

NOT_SENT = ["--exclude=/job.*.pid", "--exclude=/host_*.out", "--exclude=__pycache__", "--exclude=.*.lock"]
NOT_CARRIED = [
    f"--exclude={name}" for name in ("/*run.json*", "/submission.id", "/code*", "/job.*", ".*.lock", "wandb")
]

# Given a file, and the digests that it may have.
SET_ASIDE = """
digest=$(sha256sum <"$1" 2>/dev/null | cut -c1-64)
case "$2" in *"$digest"*) ;; *) cp "$1" "$1.edited" && echo edited ;; esac
"""

# Given a run's folder, it prints when that run was created, and the records of the jobs that have started there.
WHOSE_FOLDER = """
grep -os '"created": *[0-9.]*' "$1/run.json"
find "$1" -maxdepth 3 -name attempts.jsonl 2>/dev/null || true
"""


@dataclass(frozen=True)
class Facts:
    """What runtime/probe.py finds on a host."""

    interface: str | None
    address: str | None
    port: int
    gpus: int
    python: str | None
    runtimes: list[str]


def hosts_of(run: Run) -> list[Host]:
    remote = run.record.remote
    return [Host(name, remote.folder) for name in remote.hosts] if remote else []


def refuse_another_run(host: Host, run: Run) -> None:
    """A run may be deleted on one side, and its name used again. Format version 1 has no id to tell them apart."""
    said = host.shell(WHOSE_FOLDER, host.folder)
    is_ours = run.record.created in map(float, re.findall(r'"created": *([0-9.]+)', said))
    if "attempts.jsonl" in said and not is_ours:
        raise UserError(
            f"host {host.name} already has another run named {run.name}: "
            f"remove {host.folder} there, or choose another RUN_NAME"
        )


def keeps_own_copy(hosts: list[Host]) -> list[bool]:
    """Which hosts see a run folder that no host before them sees. Each looks for a mark, and then leaves it."""
    mark = f".seen-{uuid.uuid4().hex}"
    listings = [host.shell('mkdir -p "$1" && ls -a "$1" && : >"$1/$2"', host.folder, mark) for host in hosts]
    for host in hosts:
        host.run("rm", "-f", f"{host.folder}/{mark}")
    return [mark not in listing for listing in listings]


def inspect(host: Host, plan: Plan) -> Facts:
    env_path = plan.settings.path("ENV_PATH")
    in_home = env_path  # a host's home may have another path than this machine's
    if env_path.is_relative_to(Path.home()):
        in_home = "~" / env_path.relative_to(Path.home())
    pythons = [f"{env_path}/bin/python3", f"{in_home}/bin/python3", "python3"]
    facts = Facts(**json.loads(host.runtime("probe", "facts", plan.site.interface, *pythons)))
    wanted = plan.stages[0].resources.gpus
    if plan.container and plan.container not in facts.runtimes:
        raise UserError(f"host {host.name} has no {plan.container}: install it, or set CONTAINER_IMAGE to nothing")
    if not plan.container and not facts.python:
        raise UserError(
            f"host {host.name} has no Python with torch at {in_home}: run `{SETUP}` there, or set CONTAINER_IMAGE"
        )
    if facts.gpus < wanted and not plan.on_cpu and "cpu" not in plan.flags:
        raise UserError(f"host {host.name} has {facts.gpus} GPU(s), not {wanted}: use NUM_GPUS={facts.gpus}")
    if not facts.address:
        raise UserError(
            f"host {host.name} has no IPv4 address on {facts.interface}: "
            "bring it up, or change `interface` in the site profile"
        )
    return facts


def meeting_place(hosts: list[Host], facts: list[Facts]) -> tuple[str, str]:
    """The head's address and a port, once every other host has reached them."""
    head, *others = hosts
    address = str(facts[0].address)
    port = str(facts[0].port)
    if not others:
        return "127.0.0.1", port
    if address.startswith("127.") or ":" in address:  # loopback or IPv6, as when the head is this machine
        address = head.runtime("probe", "route", str(facts[1].address)) or address
    # A firewall would otherwise show only as a rendezvous that hangs for minutes.
    listen = head.command(*head.runtime_words("probe", "listen", address, port, str(len(others))))
    with subprocess.Popen(listen, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as listener:
        assert listener.stdout
        for line in listener.stdout:
            if line.strip() == "listening":
                break
        for host in others:
            try:
                host.runtime("probe", "connect", address, port)
            except UserError:
                listener.kill()
                raise UserError(
                    f"host {host.name} cannot reach {head.name} at {address}:{port}: check the cable and the firewall, "
                    "or name another `interface` in the site profile"
                ) from None
    return address, port


def has_working_copies(run: Run) -> bool:
    """Whether it is a sweep of another program, whose points each work in a copy of the project."""
    return bool(run.record.cwd and run.record.settings.get("SWEEP") and not run.record.bundles)


def without_working_copies(run: Run) -> list[str]:
    """rsync's rules. The snapshot may itself have a folder of that name."""
    return ["--include=/project/project", "--exclude=/*/project"] if has_working_copies(run) else []


def only_sent(run: Run) -> list[str]:
    """rsync's rules for the code that counts here. A host's copy must never replace a fix to it."""
    if has_working_copies(run):  # an older release's points have written into the snapshot itself
        return ["--exclude=/project/**.py" if older_runs.is_older_snapshot(run.code) else "--exclude=/project"]
    if not run.record.bundles:
        return []
    return [f"--exclude=/{name}" for name in (*run.record.bundles, "project/**.py", "recipe*.toml")]


def set_edits_aside(host: Host, run: Run) -> None:
    """A bundle that was edited on the host is about to be replaced."""
    for file, bundle in run.record.bundles.items():
        said = host.shell(SET_ASIDE, f"{host.folder}/{file}", " ".join(bundle.digests))
        if said.split()[-1:] == ["edited"]:
            print(
                f"warning: {file} was edited on {host.name}, and is set aside there as {file}.edited. "
                f"The copy that counts is {run.folder / file}: make the edit there",
                file=sys.stderr,
            )


def send_run(host: Host, plan: Plan, run: Run, was_carried: bool) -> None:
    """Copy what is missing or differs. The points' working copies here are out of date, unless they have just come."""
    if plan.submission > 1:
        set_edits_aside(host, run)
    rules = NOT_SENT if was_carried else [*NOT_SENT, *without_working_copies(run)]
    host.rsync("--checksum", *rules, f"{plan.folder}/", host.place(host.folder))
    host_data.send_data(host, plan)


def carry_checkpoints(run: Run, hosts: list[Host]) -> bool:
    """Before a resume on other hosts, bring the checkpoints here, to go with the rest. Returns whether it has."""
    before = hosts_of(run)
    names = [host.name for host in before]
    if names in ([], [host.name for host in hosts]):
        return False
    for host in before:
        with contextlib.suppress(UserError):
            refuse_another_run(host, run)
            host.rsync(*NOT_CARRIED, *only_sent(run), host.place(host.folder), f"{run.folder}/")
            return True
    raise UserError(f"none of {', '.join(names)} answers, and they hold the checkpoints: bring one back first")


def on_each(run: Run, action: str) -> list[str | None]:
    """Each host's answer to runtime/daemon.py, or None where it gives none."""

    def ask(rank: int, host: Host) -> str | None:
        try:
            return host.runtime("daemon", action, f"{host.folder}/job.{rank}.pid")
        except UserError:
            return None

    hosts = hosts_of(run)
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(ask, range(len(hosts)), hosts))


class Ssh(ScriptBackend):
    traits = Traits(
        named_hosts=True,
        shares_disk=False,
        prepares_data=False,
        container_runtimes=("docker", "apptainer", "singularity"),
    )

    def place(self, settings: Settings) -> str:
        return settings["HOSTS"]

    def check(self, plan: Plan) -> Plan:
        if plan.bundles:  # in HOST_DIR, which a container sees too, so that a host remembers a pass of the self-check
            plan = plan.with_env(SLOWRUN_CACHE_DIR=str(plan.folder / "../../cache"))
        return replace(plan, stages=[host_data.reading_the_copies(plan, stage) for stage in plan.stages])

    def render(self, plan: Plan) -> dict[str, str]:
        return {plan.script_name("job", ".sh"): render_script("host.sh.j2", plan)}

    def submit(self, plan: Plan, run: Run) -> None:
        folder = f"{plan.settings['HOST_DIR']}/runs/{plan.name}"
        names = plan.settings["HOSTS"].split(",")
        hosts = [Host(name, folder) for name in names]
        for host in hosts:
            refuse_another_run(host, run)
        # Hosts may share a disk. The run is then copied there once, and only one of them writes its records.
        own_copy = keeps_own_copy(hosts)
        was_carried = carry_checkpoints(run, hosts)
        print(f"copying code and data to {', '.join(names)}", flush=True)
        with ThreadPoolExecutor(8) as pool:
            with_own_copy = [host for host, own in zip(hosts, own_copy, strict=True) if own]
            list(pool.map(lambda host: send_run(host, plan, run, was_carried), with_own_copy))
            facts = list(pool.map(lambda host: inspect(host, plan), hosts))
        run.record.remote = Remote(folder, hosts=names)
        self.start(plan, run, facts, own_copy)

    def start(self, plan: Plan, run: Run, facts: list[Facts], own_copy: list[bool]) -> None:
        hosts = hosts_of(run)
        address, port = meeting_place(hosts, facts)
        job = f"{time.strftime('%H%M%S')}{plan.submission}"  # there is no scheduler to give it an id
        try:
            for rank, host in enumerate(hosts):
                env = {
                    "SLOWRUN_HEAD": address,
                    "SLOWRUN_PORT": port,
                    "SLOWRUN_NODE_RANK": str(rank),
                    "SLOWRUN_HOST": host.name,
                    "SLOWRUN_HOSTS": plan.settings["HOSTS"],
                    "SLOWRUN_MIRROR": "1" if own_copy[rank] else "0",
                    "SLOWRUN_JOB_ID": job,
                    "SLOWRUN_PYTHON": facts[rank].python or "python3",
                }
                if interface := facts[rank].interface:
                    env["NCCL_SOCKET_IFNAME"] = interface
                script = f"{host.folder}/{plan.script_name('job', '.sh')}"
                log = f"{host.folder}/host_{rank}.{job}.out"
                host.runtime("daemon", "start", f"{host.folder}/job.{rank}.pid", script, log, env=env)
        except BaseException:
            on_each(run, "stop")
            raise
        note_job(run, job)

    def standing(self, runs: list[Run]) -> list[Live | None]:
        answers: list[Live | None] = []
        for run in runs:
            may_be_alive = run.record.remote and not run.record.ended
            answers.append(self.ask_hosts(run) if may_be_alive else None)
        return answers

    def ask_hosts(self, run: Run) -> Live:
        answers = on_each(run, "alive")
        self.fetch(run)
        if "running" in answers:
            return Live("running")
        if not any(answers):
            return Live("unknown", "no host answers")
        if all(answers):
            run.record.ended = True
            with contextlib.suppress(PermissionError):  # a colleague's
                run.save()
        return Live("ended")

    def cancel(self, run: Run, jobs: list[str]) -> None:
        if all(answer is None for answer in on_each(run, "stop")):
            raise UserError("no host answers, so nothing was cancelled: try again when they do")

    def fetch(self, run: Run, weights: bool = False) -> None:
        """Results come from the first host that answers. The log is the head's, and the others' lie beside it."""
        have_results = False
        for rank, host in enumerate(hosts_of(run)):
            wanted = [f"host_{rank}.*.out"] if have_results else [*results(weights), "host_*.out"]
            # For each path, rsync takes the first rule that matches.
            rules = ["--exclude=/code*", "--exclude=/project", *without_working_copies(run), *only_sent(run)]
            rules.append("--include=*/")
            rules += [f"--include={name}" for name in wanted]
            rules.append("--exclude=*")
            with contextlib.suppress(UserError, FileNotFoundError):
                refuse_another_run(host, run)
                host.rsync(
                    "--prune-empty-dirs",
                    "--modify-window=-1",
                    *rules,
                    host.place(host.folder),
                    f"{run.folder}/",
                )
                publish_log(run, rank, host, head_is_gone=rank > 0 and not have_results)
                have_results = True

    def fetch_checkpoints(self, run: Run, leaf: str) -> None:
        """From the first host that answers. If none does, those that were fetched earlier may do."""
        wanted = [f"--include=/{name}/***" for name in ("checkpoints", "snapshots")]
        for host in hosts_of(run):
            with contextlib.suppress(UserError):
                refuse_another_run(host, run)
                place = host.place(f"{host.folder}/{leaf}".rstrip("/"))
                host.rsync("--exclude=*.partial", *wanted, "--exclude=*", place, f"{run.folder / leaf}/")
                return


def publish_log(run: Run, rank: int, host: Host, head_is_gone: bool) -> None:
    """Copy a fetched log to LOG_DIR. It is written in place, so that `tail -f` keeps following it."""
    job = run.script_job
    main_log = run.log_of(job)
    main_log.parent.mkdir(parents=True, exist_ok=True)
    text = (run.folder / f"host_{rank}.{job}.out").read_bytes()
    log = main_log.with_suffix(f".{host.name}.out") if rank else main_log
    with naming(log):
        log.write_bytes(text)
    if head_is_gone:  # this host's word on that belongs in the main log
        heads = run.folder / f"host_0.{job}.out"
        before = heads.read_bytes() if heads.exists() else b""
        with naming(main_log):
            main_log.write_bytes(before + text)
