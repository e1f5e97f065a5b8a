"""Check the fast paths, and measure an allocation."""

from __future__ import annotations

from ...plan import Point, Stage
from .. import resources, trainer
from ..draft import Draft

SECONDS = 1500


def stages(draft: Draft) -> list[Stage]:
    hardware = resources.for_training(draft)
    (run,) = trainer.describe(draft, hardware, "benchmark", [Point()], look=False)
    hardware = resources.need_memory(draft, hardware, trainer.host_gigabytes(hardware, run) + 2)
    hardware = resources.with_time(draft, hardware, SECONDS)
    program = [draft.script("benchmark.py"), *trainer.base_flags(draft, hardware), *draft.flags]
    return [Stage("job", hardware, program, draft.folder, foreign=True)]
