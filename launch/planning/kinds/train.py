"""A training run, or a sweep of them."""

from __future__ import annotations

from dataclasses import replace

from ...errors import UserError
from ...plan import Stage
from .. import data, resources, sweep, trainer
from ..draft import Draft
from . import copies, finetune, own_trainer

PARALLEL_POINTS = 4


def stages(draft: Draft) -> list[Stage]:
    fine_tunes = finetune.is_wanted(draft)
    settings = draft.settings
    if not (fine_tunes or settings["RECIPE"] or settings["TRAINER"] or trainer.last_value(draft.flags, "--recipe")):
        raise UserError(f"{draft.job} needs RECIPE=my.toml, a shipped one such as RECIPE=cpu, or TRAINER=my_script.py")
    points = sweep.sweep_points(draft)
    hardware = resources.for_training(draft)
    if fine_tunes:
        stage = finetune.stage(draft, hardware, points)
    elif settings["TRAINER"] and not copies.is_checked(draft):
        stage = own_trainer.stage(draft, hardware, points)
    else:
        copies.take(draft)
        plain_python = bool(draft.copy) and own_trainer.is_plain_python(draft, hardware)
        described, needs = data.describe_with_data(draft, hardware, "train_gpt", points)
        stage = trainer.trainer_stage(draft, hardware, "train_gpt", points, described)
        stage = replace(stage, needs=needs, plain_python=plain_python)
    parallel = settings.number("MAX_PARALLEL") or PARALLEL_POINTS
    return [replace(stage, parallel=parallel, pack=resources.points_per_task(draft))]
