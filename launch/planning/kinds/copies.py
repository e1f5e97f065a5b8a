"""The trainer that a job runs: the shipped one, or TRAINER=my_gpt.py, an edited copy, which is treated alike."""

from __future__ import annotations

from pathlib import Path

from ... import older_runs
from ...config.trainers import is_copy, origin_of
from ...errors import Crash, UserError
from ...plan import Bundle
from ...record import BUNDLE
from .. import self_check
from ..code import bundling
from ..draft import Draft
from . import own_trainer


def names_a_copy(draft: Draft) -> bool:
    """On a resume, the user's own file may have changed or gone."""
    if draft.is_resume and not draft.is_older:
        return bool(draft.bundles)
    return is_copy(draft.settings["TRAINER"])


def is_checked(draft: Draft) -> bool:
    can_ask = not draft.is_older or older_runs.can_ask_a_copy(draft.code)
    return can_ask and draft.settings.on("CHECK_TRAINER") and names_a_copy(draft)


def excuse_missing_packages(draft: Draft) -> None:
    """A job in an image or on other hosts may have packages that this machine lacks. The copy then goes unchecked."""
    if draft.is_resume or not is_checked(draft) or (draft.traits.shares_disk and not draft.container):
        return
    copy = bundling.script_at(draft.settings["TRAINER"])
    bundle = bundling.make(draft, "", copy, bundling.project_around(copy))
    try:
        draft.surroundings.ask_trainer(bundle, "--describe", {"variants": []})
    except Crash as crash:  # any other is for describing to report
        if crash.missing_module:
            draft.pin(CHECK_TRAINER="0")
            problem = f"{copy} cannot be imported here (No module named {crash.missing_module!r})"
            draft.say("warning", f"{problem}, so it is queued without checks, like any other program")


def take_project(draft: Draft, root: Path, scripts: list[Path]) -> None:
    bundling.take_project(draft, root, scripts)
    own_trainer.start_in_project(draft, scripts)


def say_how_it_stands(draft: Draft, bundle: Bundle) -> None:
    if bundle.advice:
        draft.say("warning", bundle.advice)
    bundling.refuse_another_harness(Path(bundle.original))


def take_copy(draft: Draft, program: str) -> None:
    """TRAINER's bundle, and a snapshot of its project."""
    script = bundling.script_at(draft.settings["TRAINER"])
    root = bundling.project_around(script)
    if root:
        take_project(draft, root, [script])
    bundle = bundling.make(draft, program, script, root)
    bundling.add(draft, BUNDLE, bundle)
    say_how_it_stands(draft, bundle)
    draft.pin(TRAINER=str(script))


def origin_name(copy: Path) -> str:
    """The file name of the shipped trainer that it was copied from."""
    return Path(origin_of(copy.read_text("utf-8", "replace"))).name


def take(draft: Draft, program: str = "") -> None:
    """Choose what the job runs. `program` is one that is built on the trainer, or empty for plain training."""
    given = draft.settings["TRAINER"]
    if given and not is_checked(draft):
        raise UserError(
            f"{draft.job} needs a TRAINER that is a copy of a shipped one, and CHECK_TRAINER=1. "
            "For any other program, use the job `train`"
        )
    draft.trainer = given if draft.is_older else BUNDLE
    if draft.is_resume:
        if given:
            draft.say(
                "trainer", f"{draft.folder / draft.trainer}, a copy of {origin_name(draft.folder / draft.trainer)}"
            )
    elif given:
        draft.say("trainer", f"{given}, a copy of {origin_name(bundling.script_at(given))}")
        take_copy(draft, program)
        for note in own_trainer.snapshot_caveats(draft):
            draft.say("note", note)
    else:
        bundling.add(draft, BUNDLE, bundling.make(draft, program))


def unchecked_program(draft: Draft) -> list[str]:
    """The words that name a TRAINER which is not asked anything. A copy is bundled all the same."""
    if draft.is_older or not names_a_copy(draft):
        return own_trainer.program(draft)
    if not draft.is_resume:
        take_copy(draft, "")
    self_check.say_what_an_unchecked_copy_does(draft)
    return [str(draft.folder / BUNDLE)]
