"""TRAINER=my_gpt.py, an edited copy of train_gpt.py. It describes its own run, and is treated as the stock file is."""

from __future__ import annotations

import os
import re
from pathlib import Path

from ...config.trainers import is_copy
from ...errors import UserError
from ..draft import Draft
from . import own_trainer


def is_checked(draft: Draft) -> bool:
    """A run of the first release has no program that could ask a copy, and goes on as it began."""
    can_ask = (draft.code / "train/with_trainer.py").exists()
    return can_ask and draft.settings.on("CHECK_TRAINER") and is_copy(draft.settings["TRAINER"])


def excuse_missing_packages(draft: Draft) -> None:
    """A job in an image or on other hosts may have packages that this machine lacks. The copy then goes unchecked."""
    if not is_checked(draft) or (draft.traits.shares_disk and not draft.container):
        return
    copy = os.path.abspath(os.path.expanduser(draft.settings["TRAINER"]))
    try:
        draft.surroundings.ask(["train/with_trainer.py", copy, "describe.py"], {"variants": []})
    except UserError as error:
        if not (missing := re.search(r"ModuleNotFoundError: (No module named '[^']*')", str(error))):
            raise
        draft.pin(CHECK_TRAINER="0")
        draft.say("warning", f"{copy} cannot be imported here ({missing[1]}), so it is queued as any other program")


def add_s3_files(draft: Draft, in_snapshot: Path) -> None:
    """A copy imports that module for s3:// data, and a resume may move the data there."""
    if not draft.project:
        return
    beside = in_snapshot.with_name("s3_files.py").relative_to(draft.folder)
    if str(beside.relative_to("project")) not in draft.project.copied:
        draft.copies[str(beside)] = draft.code / "train/s3_files.py"


def take(draft: Draft) -> None:
    """Have the job run the copy, from a snapshot of its project."""
    given = draft.settings["TRAINER"]
    if not given:
        return
    if not is_checked(draft):
        raise UserError(
            f"{draft.job} needs a TRAINER that is a copy of train_gpt.py, and CHECK_TRAINER=1. "
            "For any other program, use the job `train`"
        )
    draft.copy = os.path.abspath(os.path.expanduser(given))
    (in_snapshot,) = own_trainer.program(draft)
    draft.say("trainer", f"{given}, a copy of train_gpt.py")
    for note in own_trainer.snapshot_caveats(draft):
        draft.say("note", note)
    add_s3_files(draft, Path(in_snapshot))
