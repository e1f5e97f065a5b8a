"""Where this copy of the playbook is, and what its commands are called there."""

from __future__ import annotations

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]  # a checkout, an installed package, or a run's snapshot
IN_CHECKOUT = (ROOT / "submit.sh").exists()
INSTALLED = ROOT.name == "slowrun_playbook" and not IN_CHECKOUT
COMMAND = "slowrun-playbook" if INSTALLED else "bash submit.sh"
SETUP = "slowrun-playbook setup" if INSTALLED else "bash setup_env.sh"


def config_folder() -> Path:
    """The user's own config file, site profiles, jobs and templates."""
    base = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return Path(base, "slowrun-playbook")


def with_our_commands(message: str) -> str:
    """A message of the trainer's or of data_prep's. They name the checkout's scripts, which a package lacks."""
    return message.replace("bash submit.sh", COMMAND).replace("bash setup_env.sh", SETUP)
