"""Generate text from a run. It takes --prompt, --tokens, --temperature, --top-k and --seed."""

from __future__ import annotations

import math

from ..backends import backend
from ..config import sites
from ..environment import programs
from ..errors import UserError
from ..runs import lookup, state


def main(argv: list[str]) -> int:
    names_a_run = bool(argv) and not argv[0].startswith("-")
    word = argv[0] if names_a_run else None
    flags = [flag for flag in (argv[1:] if names_a_run else argv) if flag != "--"]
    settings, _ = sites.resolve()
    if {"-h", "--help"} & set(flags):
        return programs.call(settings, ["train/sample.py", "--help"]).returncode
    run, leaf = lookup.find(settings, word, training=True)
    backend(run.backend).fetch(run, weights=True)
    points = [point for point in state.points_of(run) if point.stage.trains and point.is_named(leaf)]
    if not points:
        raise UserError(f"{run.name} trains no model: name a training run")
    if points[0].stage.foreign and not any(point.metrics for point in points):
        raise UserError(f"{run.name} ran a trainer of your own, whose weights are unknown here: use its own sampler")
    best = min(reversed(points), key=lambda point: point.metrics.get("best_val_loss") or math.inf)
    return programs.call(settings, ["train/sample.py", str(best.folder), *flags], run.code).returncode
