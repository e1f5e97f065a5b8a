"""Where the environment is, and whether it is ready."""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path

from ..config.settings import Settings
from ..errors import UserError
from ..files import read_json
from ..formatting import shortlist
from ..paths import IN_CHECKOUT, ROOT, SETUP

RECORD = "slowrun-env.json"  # written by set-up, first as unfinished
CONDA_BUILD = "conda-forge cpu"


def this_one_will_do() -> bool:
    return all(importlib.util.find_spec(name) for name in ("torch", "jinja2", "safetensors"))


def location(settings: Settings, for_setup: bool = False) -> Path:
    """ENV_PATH; else the checkout's .venv; else the running Python's own, if it has what jobs need."""
    if settings["ENV_PATH"]:
        return settings.path("ENV_PATH")
    own = ROOT / ".venv"
    if IN_CHECKOUT and (for_setup or own.exists() or not this_one_will_do()):
        return own
    return Path(sys.prefix)


def is_ready(path: Path) -> bool:
    """An environment that the user has made has no record, and is taken as it is."""
    return (path / "bin/python3").exists() and read_json(path / RECORD).get("finished", True)


def not_ready(path: Path) -> UserError:
    state = "is being set up, or was left unfinished" if path.exists() else "does not exist"
    return UserError(f"the environment {path} {state}: run `{SETUP}`")


def ready_location(settings: Settings) -> Path:
    path = location(settings)
    if not is_ready(path):
        raise not_ready(path)
    return path


def modules_of(path: Path) -> list[str]:
    return read_json(path / RECORD).get("modules", [])


def is_from_conda_forge(path: Path) -> bool:
    """As set-up makes it where no wheel of torch runs. Its torch has no GPU support."""
    return read_json(path / RECORD).get("torch", [])[1:] == [CONDA_BUILD]


def shadowing_notes(path: Path) -> list[str]:
    """Which packages on PYTHONPATH the environment's own come before, in case that the user meant those."""
    own = [torch.parent for torch in path.glob("lib/python3*/site-packages/torch")]
    entries = [Path(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    others = [entry for entry in entries if not entry.is_relative_to(path)]
    packages = {init.parent.name for entry in others for init in entry.glob("*/__init__.py")}
    hidden = sorted(name for name in packages if any((folder / name).is_dir() for folder in own))
    if not hidden:
        return []
    return [f"PYTHONPATH also has {shortlist(hidden)}, but the environment's own packages come first"]
