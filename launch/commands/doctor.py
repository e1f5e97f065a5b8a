"""Check the environment, the data, the disks, the Slurm account and wandb. Each problem comes with its fix."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..backends import backend, cluster_of
from ..backends.slurm import client, preflight
from ..config import sites
from ..config.settings import Settings
from ..config.sites import Site
from ..environment import bundles, installer, places, programs, wandb_client
from ..errors import UserError
from ..files import can_write_in, existing_parent
from ..formatting import size
from ..paths import COMMAND, SETUP, with_our_commands
from ..plan import Bundle
from ..planning.data import check_readable
from . import setup, submit
from .shared.parser import Parser

ROOM = {"DATA_DIR": 1e9, "RUNS_DIR": 20e9, "LOG_DIR": 1e8, "CACHE_DIR": 1e9}  # bytes, for the tiny track
# tiktoken's names for them. Its cache may hold other tokenizers too.
GPT2_FILES = ("6c7ea1a7e38e3a7f062df639a5b80947f075ffe6", "6d1cbeee0f20b3d9449abfede4726ed8212e3aee")


class Finding(NamedTuple):
    verdict: str  # ok, warn or FAIL
    text: str


def check_environment(settings: Settings, site: Site) -> Iterator[Finding]:
    path = places.ready_location(settings)
    result = programs.run_python(settings, ["-c", installer.IMPORTS], capture_output=True)
    if result.returncode:
        raise programs.failure(f"importing the packages of {path}", result)
    version, cuda = result.stdout.split()[-2:]
    yield Finding("ok", f"{path}, with torch {version}")
    for note in places.shadowing_notes(path):
        yield Finding("warn", note)
    targets = [] if settings["CONTAINER_IMAGE"] else setup.target_gpus(settings, site)
    for gpu in dict.fromkeys(targets):
        if not gpu.runs(None if cuda == "None" else cuda):
            yield Finding("warn", f"this torch build cannot run on {gpu.name}. Fix: GPU_TYPE={gpu.name} {SETUP}")
        elif not gpu.capability:
            yield Finding("warn", f"the model of the GPU {gpu.name} is unknown. `{COMMAND} doctor --node` tries it")
    cache = Path(programs.caches(settings)["TIKTOKEN_CACHE_DIR"])
    if not all((cache / name).is_file() for name in GPT2_FILES):
        yield Finding("warn", f"GPT-2's tokenizer is not in the cache. Fix: {SETUP}, where there is internet")


def check_data(settings: Settings, site: Site) -> Iterator[Finding]:
    check_readable(settings["DATA_DIR"])
    # Only the trainer reads token files, so it is asked to describe a run that any data can hold.
    smallest_run = ["--seq-len=4", "--total-batch-size=4", "--max-train-steps=1", "--run-dir=/nonexistent"]
    request = {"variants": [smallest_run], "data": settings["DATA_DIR"]}
    shipped = Bundle(bundles.make(settings)["bundle"])
    (data,) = bundles.ask(settings, shipped, "--describe", request)["runs"]
    if data["missing"]:
        yield Finding("warn", with_our_commands(data["missing"]))
        return
    amounts = f"{data['train_tokens']:,} training and {data['val_tokens']:,} validation tokens"
    yield Finding("ok", f"{data['input_bin']}: {amounts}")
    for warning in data.get("warnings", []):
        yield Finding("warn", warning)


def check_disk(settings: Settings, site: Site) -> Iterator[Finding]:
    for name, need in ROOM.items():
        if "://" in settings[name]:
            continue
        path = settings.path(name)
        free = shutil.disk_usage(existing_parent(path)).free
        if not can_write_in(path):
            verdict = "warn" if name == "DATA_DIR" else "FAIL"  # training only reads its data
            yield Finding(verdict, f"{name} {path} cannot be written. Fix: set {name}, or `scratch` in the profile")
        elif free < need:
            shortage = f"has {size(free)} free, and needs {size(need)}"
            yield Finding("warn", f"{name} {path} {shortage}. Fix: set {name} to a larger disk")
        else:
            yield Finding("ok", f"{name} {path}: {size(free)} free, not counting any quota")


def check_account(settings: Settings, site: Site) -> Iterator[Finding]:
    if not backend(settings["BACKEND"]).traits.has_queue:
        yield Finding("ok", f"the {settings['BACKEND']} backend needs none")
        return
    # A controller that is down is a finding, so it is asked once and not waited for.
    client.once("scontrol", "show", "config", timeout=30)
    cluster = cluster_of(settings, optional=False)
    assert cluster
    account = settings["SLURM_ACCOUNT"]
    preflight.check_account(cluster, account)
    if site.account_required and not account:
        example = cluster.accounts[0] if cluster.accounts else "..."
        raise UserError(f"{site.name} needs one. Fix: export SLURM_ACCOUNT={example}")
    if cluster.enforces("associations") and not cluster.accounts:
        yield Finding("warn", "Slurm lists no account for you. Fix: ask the administrators for one")
    partitions = ", ".join(cluster.best_first(account))
    yield Finding("ok", f"{account or 'the default'}; partitions open to you: {partitions}")


def check_wandb(settings: Settings, site: Site) -> Iterator[Finding]:
    """A run does not depend on wandb, so nothing here fails."""
    try:
        login = wandb_client.login(settings)
    except UserError as error:
        yield Finding("warn", str(error))
        return
    if not login.logged_in:
        fix = wandb_client.login_command(settings)
        yield Finding("warn", f"not logged in, so runs keep only their own history. Fix, if you want it: {fix}")
    elif not login.server_answers():
        yield Finding("warn", f"logged in, but {login.server} does not answer. Runs log offline, for `{COMMAND} sync`")
    elif site.internet:
        yield Finding("ok", f"logged in to {login.server}")
    else:
        yield Finding("ok", f"logged in to {login.server}; jobs log offline here, for `{COMMAND} sync`")


CHECKS: dict[str, Callable[[Settings, Site], Iterator[Finding]]] = {
    "environment": check_environment,
    "data": check_data,
    "disk": check_disk,
    "account": check_account,
    "wandb": check_wandb,
}


def findings(topic: str, settings: Settings, site: Site) -> Iterator[Finding]:
    try:
        yield from CHECKS[topic](settings, site)
    except UserError as error:
        yield Finding("FAIL", str(error))


def main(argv: list[str]) -> int:
    parser = Parser("doctor", __doc__)
    parser.add_argument("--node", action="store_true", help="also run a one-minute job that checks a compute node")
    args = parser.parse_args(argv)
    settings, site = sites.resolve()
    if args.node:
        programs.enter_if_missing("jinja2", settings)
    print(f"ok    site: {site.description or site.name} ({site.path}), backend {settings['BACKEND']}")
    verdicts = []
    for topic in CHECKS:
        for verdict, text in findings(topic, settings, site):
            print(f"{verdict:<6}{topic}: {text}", flush=True)
            verdicts.append(verdict)
    if "FAIL" in verdicts:
        return 1
    if not args.node:
        return 0
    print()
    # Settings that are exported for a training run must not reach the check.
    chosen = settings.chosen | {"WAIT": "1", "RUN_NAME": "", "SWEEP": "", "TRAINER": ""}
    return submit.stay(submit.start_new("check_node", [], chosen))
