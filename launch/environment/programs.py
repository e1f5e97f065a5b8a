"""Run the playbook's programs in the environment. The launcher's own Python may lack what they need."""

from __future__ import annotations

import importlib.util
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

from ..config.settings import Settings
from ..errors import UserError
from ..paths import ROOT, SETUP
from .places import is_ready, location, modules_of, not_ready, this_one_will_do

CACHES = {
    "TIKTOKEN_CACHE_DIR": "tiktoken",
    "HF_HUB_CACHE": "hub",
    "HF_XET_CACHE": "xet",
    "HF_DATASETS_CACHE": "datasets",
    "WANDB_CACHE_DIR": "wandb",
    "WANDB_DATA_DIR": "wandb",
}


def load_modules(modules: list[str]) -> str:
    """As a line of shell."""
    return f"source {shlex.quote(str(ROOT / 'slurm/modules.sh'))} && module load {shlex.join(modules)}"


def with_modules(modules: list[str], command: list[str]) -> list[str]:
    if not modules:
        return command
    return ["bash", "-c", f'{load_modules(modules)} >&2 && exec "$@"', "bash", *command]


def python(settings: Settings) -> list[str]:
    """A command for a Python with our dependencies: the jobs' own, or for a dry run any at hand."""
    for path in (location(settings), ROOT / ".venv"):
        if is_ready(path):
            return with_modules(modules_of(path), [str(path / "bin/python3")])
    if this_one_will_do():
        return [sys.executable]
    raise not_ready(location(settings))


def has_package(settings: Settings, name: str) -> bool:
    check = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({name!r}))"
    return subprocess.run([*python(settings), "-c", check]).returncode == 0


def caches(settings: Settings) -> dict[str, str]:
    """Keeps downloads out of a small or read-only home. A cache that the user has placed stays where it is."""
    return {name: os.environ.get(name) or str(settings.path("CACHE_DIR") / leaf) for name, leaf in CACHES.items()}


def variables(settings: Settings, code: Path = ROOT) -> dict[str, str]:
    return {
        **os.environ,
        **caches(settings),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(code), os.environ.get("PYTHONPATH")])),
        "PYTHONSAFEPATH": "1",  # nothing is imported from the user's current folder
        "PYTHONDONTWRITEBYTECODE": "1",
    }


def call(
    settings: Settings, arguments: list[str], code: Path = ROOT, **options: Any
) -> subprocess.CompletedProcess[str]:
    """Run one of the playbook's programs, given as a script's path within `code` or as -m and a module."""
    env = variables(settings, code)
    if arguments[0] != "-m":
        arguments = [str(code / arguments[0]), *arguments[1:]]
        del env["PYTHONSAFEPATH"]  # a script's own folder comes first, as it should
    return subprocess.run([*python(settings), *arguments], env=env, text=True, **options)


def failure(arguments: list[str], result: subprocess.CompletedProcess[str]) -> UserError:
    last_line = result.stderr.strip().rpartition("\n")[2] or f"exit code {result.returncode}"
    if last_line.startswith("error: "):
        return UserError(last_line.removeprefix("error: "))
    program = " ".join(arguments[:2]).removeprefix("-m ")
    if "ModuleNotFoundError" in last_line or "ImportError" in last_line:
        return UserError(f"{program} failed ({last_line}): run `{SETUP}`")
    return UserError(f"{program} failed ({last_line}): if you have edited it, fix it")


def ask(settings: Settings, arguments: list[str], request: Any = None, code: Path = ROOT) -> Any:
    """A program's JSON answer. Its refusal becomes ours."""
    result = call(settings, arguments, code, input=json.dumps(request), capture_output=True)
    if result.returncode:
        raise failure(arguments, result)
    answer = json.loads(result.stdout.splitlines()[-1])
    if isinstance(answer, dict) and "error" in answer:
        raise UserError(answer["error"])
    return answer


def become_launcher(settings: Settings, code: Path, words: list[str]) -> NoReturn:
    """Replace this process by the launcher in `code`, run in the environment."""
    start = f"import sys; sys.path[0] = {str(code)!r}; from launch.cli import main; main()"
    command = [*python(settings), "-c", start, *words]
    sys.stdout.flush()
    os.execvp(command[0], command)


def enter_if_missing(module: str, settings: Settings) -> None:
    """Start this command again in the environment, if the running Python lacks a module."""
    if importlib.util.find_spec(module):
        return
    if os.environ.pop("SLOWRUN_ENTERED", ""):
        raise UserError(f"the environment {location(settings)} lacks {module}: run `{SETUP}`")
    os.environ["SLOWRUN_ENTERED"] = "1"
    become_launcher(settings, ROOT, sys.argv[1:])
