"""The seed must draw the first weights. Otherwise `compare` would count one lucky draw once for each seed."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.ranks import World
from harness.self_check.children import CheckFailed


def first_weights(trainer_class: Any, cfg: Any, folder: Path, seed: int) -> Tensor:
    """All that are trained, in one row."""
    trainer = trainer_class(replace(cfg, run_dir=str(folder), seed=seed), World(torch.device("cpu")))
    trainer.set_up()
    return torch.cat([p.detach().flatten().float() for p in trainer.model.parameters() if p.requires_grad])


def check_seeding(trainer_class: Any, cfg: Any, folder: Path) -> None:
    weights = first_weights(trainer_class, cfg, folder, seed=1)
    is_alike = weights == first_weights(trainer_class, cfg, folder, seed=2)
    # Random values differ from one another. Those that are meant to be fixed, as in an identity matrix, mostly do not.
    if len(weights[is_alike].unique()) > weights.count_nonzero() / 2:
        raise CheckFailed(
            "every --seed starts from the same random weights, so one lucky draw would count once for each. "
            "Remove the fixed seed, such as torch.manual_seed(0), or derive it from cfg.seed"
        )
