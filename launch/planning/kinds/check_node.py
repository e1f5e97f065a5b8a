"""The job of `doctor --node`."""

from __future__ import annotations

from ...plan import Stage
from .. import resources, trainer
from ..draft import Draft

SECONDS = 300


def stages(draft: Draft) -> list[Stage]:
    hardware = resources.with_time(draft, resources.for_training(draft), SECONDS)
    program = [*draft.job_command("check-node"), *trainer.base_flags(draft, hardware), *draft.flags]
    return [Stage("job", hardware, program, draft.folder, foreign=True)]
