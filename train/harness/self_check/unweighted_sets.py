"""An edit that mixes the sets itself may train on one of weight 0, which the checks of the data have passed over."""

from __future__ import annotations

import itertools
from typing import Any

from harness.code_scan import names_in_own_code
from harness.data_faults import best_fit_width, leak_between, sets_of, trained_numbers
from harness.errors import UserError


def refuse_leak_in_unweighted_sets(trainer: Any) -> None:
    cfg = trainer.cfg
    sets = sets_of(cfg, trainer.untouched_data)
    trainer_class: type = type(trainer)
    if len(sets) == 1 or ".extra" not in names_in_own_code(trainer_class):
        return
    searched = trained_numbers(cfg)
    for validated, trained in itertools.permutations(range(len(sets)), 2):
        if trained not in searched and (fault := leak_between(sets[validated], sets[trained], best_fit_width(cfg))):
            raise UserError(f"it reads self.data.extra, so it may train on a set of weight 0. {fault}")
