"""The variables SLOWRUN_<FIELD>, which set the fields of a Config."""

from __future__ import annotations

import difflib
import os
import re
from dataclasses import fields
from typing import Any

from harness.errors import UserError

# These begin alike, and are the playbook's own. An edit's field `head` must not take the address of the first node.
SETS_NO_FIELD = re.compile(
    r"SLOWRUN_(HEAD|PORT|NODE|NODE_RANK|HOSTS?|WORKERS|JOB_ID|SUBMISSION|SUBMISSION_ID|RUN_FAULTS|RUN_IN_AFTER|WARNED"
    r"|RECIPE|DATA|DATA_SHA256|CACHE_DIR|PYTHON|PYTHON_MODULE|IN_CONTAINER|ENTERED|INTERNET|BACKOFF"
    r"|S3_(CACHE_DIR|CACHE_MB|PATIENCE)|SLURM_PATIENCE|TEST_\w+)"
)
IN_EVERY_JOB = "SLOWRUN_RUN_NAME"  # also if the trainer is too old to have that field


def fields_by_variable(kind: Any) -> dict[str, str]:
    named = {f"SLOWRUN_{setting.name.upper()}": setting.name for setting in fields(kind)}
    return {variable: name for variable, name in named.items() if not SETS_NO_FIELD.fullmatch(variable)}


def read_variables(kind: Any) -> dict[str, str]:
    """The text of each field that a variable sets."""
    return {name: os.environ[variable] for variable, name in fields_by_variable(kind).items() if variable in os.environ}


def is_stray(variable: str, kind: Any) -> bool:
    """Whether it looks as if it set a field, and does not."""
    is_known = variable in fields_by_variable(kind) or SETS_NO_FIELD.fullmatch(variable) or variable == IN_EVERY_JOB
    return variable.startswith("SLOWRUN_") and not is_known


def refuse_mistyped_variables(kind: Any) -> None:
    """One that is like no field may be for another trainer, or for a script of the user's."""
    names = list(fields_by_variable(kind).values())
    for variable in sorted(name for name in os.environ if is_stray(name, kind)):
        if close := difflib.get_close_matches(variable.removeprefix("SLOWRUN_").lower(), names, n=1, cutoff=0.85):
            raise UserError(f"{variable} sets nothing: did you mean SLOWRUN_{close[0].upper()}? If not, unset it")
