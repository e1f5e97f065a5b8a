"""Edits made by hand since a run was submitted, which a resume does not take."""

from __future__ import annotations

import filecmp

from ..formatting import shortlist
from ..paths import ROOT, config_folder
from ..record import Run
from ..runtime.identity import sha256_of


def to_scripts(run: Run) -> list[str]:
    return [
        f"{name} was edited by hand, and a resume renders a new one without that. To keep an edit, make it a setting, "
        f"extra_args in the site profile, or a template in {config_folder() / 'templates'}"
        for name, digest in run.record.scripts.items()
        if sha256_of(run.folder / name) not in ("", digest)
    ]


def to_originals(run: Run) -> list[str]:
    """To the user's recipe or trainer, and to the playbook's own."""
    changed = [path for path, digest in run.record.originals.items() if sha256_of(path) not in ("", digest)]
    if run.trains and not run.record.settings.get("TRAINER"):
        for ours in sorted([*ROOT.glob("train/*.py"), *ROOT.glob("train/recipes/*.toml")]):
            its = run.code / ours.relative_to(ROOT)
            if its.exists() and not filecmp.cmp(ours, its, shallow=False):
                changed.append(str(ours.relative_to(ROOT)))
    if not changed:
        return []
    return [
        f"the run keeps its own copy of what has changed since it was submitted: {shortlist(changed)}. "
        f"Edit the copy in {run.folder}, or start a new run"
    ]


def warnings(run: Run) -> list[str]:
    return to_scripts(run) + to_originals(run)
