"""Refusals that read the same whether the limit comes from a site profile or from the cluster itself."""

from __future__ import annotations

from ..errors import UserError
from ..formatting import slurm_time
from .settings import Settings
from .trainers import is_copy


def too_long(settings: Settings, limit: int, whose: str) -> UserError:
    message = (
        f"TIME={settings['TIME']} is over the limit of {whose}, so the job would never start. "
        f"Use TIME={slurm_time(limit)}"
    )
    if not settings["TRAINER"] or is_copy(settings["TRAINER"]):
        message += ": a longer run continues by itself"
    return UserError(message)
