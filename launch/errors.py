"""The ways in which a command ends early, without a traceback."""

from __future__ import annotations

from collections.abc import Iterable


class UserError(Exception):
    """A fault that the user can fix. Its message names the cause and the fix."""


class Crash(UserError):
    """One of the playbook's programs ended without an answer."""

    def __init__(self, message: str, cause: str, trainer_file: str = "", missing_module: str = "") -> None:
        super().__init__(message)
        self.cause = cause  # what it said, without our advice
        self.trainer_file = trainer_file  # the file that `cause` starts with, if the crash passed through a trainer
        self.missing_module = missing_module


class NothingToDo(Exception):
    """What was asked for is already there. The command says so, and succeeds."""


class AlreadySubmitted(NothingToDo):
    """Earlier runs are to give what was asked for, but not all of them have completed."""


def choices(given: str, valid: Iterable[str]) -> str:
    """The end of a refusal: the nearest valid name, if one is near, and all of them."""
    import difflib

    names = list(valid)
    listing = f"Choose from {', '.join(names)}"
    by_lower_case = {name.lower(): name for name in names}
    close = difflib.get_close_matches(given.lower(), by_lower_case, n=1)
    if close:
        return f"did you mean {by_lower_case[close[0]]}? {listing}"
    return listing
