"""A set of weight 0 counts as not trained on, for this run and for all that use its weights. An edit must keep that."""

from __future__ import annotations

from typing import Any

from harness.code_scan import names_in_own_code
from harness.mixtures import extra_places, sets_with_weight

OWN_MIXING = {".extra", ".sets", ".change_weights"}  # no shipped trainer has these names


def problem_with_unweighted_sets(trainer_class: Any, cfg: Any) -> str:
    extra = extra_places(cfg)
    if not extra or len(sets_with_weight(vars(cfg))) == 1 + len(extra):
        return ""
    names = sorted(OWN_MIXING & names_in_own_code(trainer_class))
    if not names:
        return ""
    return (
        f"it uses {names[0]}, so it may train on a set of weight 0, and such a set is never searched for validation "
        "text. Give every set a weight above 0, however small, as in --data-weights 1:0.000001"
    )
