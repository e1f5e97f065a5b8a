"""Checks of a request that hold for every kind of job."""

from __future__ import annotations

import os

from ..config import settings
from ..config.secrets import refuse_secrets
from ..errors import UserError
from .draft import Draft

# A variable that is not a setting cannot be refused, but these are near enough to one to be meant as it.
SLIPS = {
    "NUM_GPU": "NUM_GPUS",
    "NUM_NODE": "NUM_NODES",
    "NUM_CPU": "NUM_CPUS",
    "RUN_DIR": "RUNS_DIR",
    "TRAIN_TOKEN": "TRAIN_TOKENS",
    "VAL_TOKEN": "VAL_TOKENS",
    "EXCLUDE_NODES": "EXCLUDE",
}
# A preparation passes them over, as they may be exported for the training that follows it.
TAKEN_BY = {"SWEEP": ("train", "prepare"), "TRAINER": ("train", "chains", "benchmark", "prepare")}


def check_words(draft: Draft) -> None:
    """Those that are written into the job script and the run's record."""
    for name in ("TRAINER", "SWEEP"):
        refuse_secrets(draft.settings[name].split(), f"{name}: ")
    refuse_secrets(draft.flags)
    for flag in draft.flags:
        settings.check_text("a flag", flag)


def check_settings(draft: Draft) -> None:
    for slip, name in SLIPS.items():
        if slip in os.environ and name not in os.environ:
            draft.say("warning", f"{slip} is no setting: did you mean {name}?")
    for name, kinds in TAKEN_BY.items():
        if draft.settings[name] and draft.kind not in kinds:
            raise UserError(f"{draft.job} takes no {name}: unset it, or use the job `train`")
    if draft.settings["INIT_FROM"] and draft.kind == "chains":
        raise UserError(f"{draft.job} takes no INIT_FROM: unset it, or use the job `train`")
    for name in ("EXCLUDE", "MAIL_USER", "MAIL_TYPE", "PACK"):
        if draft.settings.chosen.get(name) and not draft.traits.has_queue:
            draft.say("note", f"{name} is for Slurm, and does nothing here")


def check_account(draft: Draft) -> None:
    if draft.site.account_required and draft.traits.has_queue and not draft.settings["SLURM_ACCOUNT"]:
        draft.refuse_unless_dry(
            f"{draft.site.name} needs an account: export SLURM_ACCOUNT=... "
            "(`sacctmgr show assoc user=$USER` lists yours)"
        )


def check_request(draft: Draft) -> None:
    check_words(draft)
    check_settings(draft)
    check_account(draft)
    if not draft.dry:
        draft.settings.writable("LOG_DIR")
