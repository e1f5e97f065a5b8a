"""The seed must draw the first weights. Otherwise `compare` would count one lucky draw once for each seed."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.ranks import World
from harness.self_check.children import CheckFailed


def first_weights(trainer_class: Any, cfg: Any, folder: Path, seed: int) -> tuple[Tensor, int]:
    """All in one row, and the seed that torch is left with."""
    torch.manual_seed(seed)
    trainer = trainer_class(replace(cfg, run_dir=str(folder), seed=seed), World(torch.device("cpu")))
    trainer.set_up()
    weights = torch.cat([p.detach().flatten().float() for p in trainer.model.parameters()])
    return weights, torch.initial_seed()


def check_seeding(trainer_class: Any, cfg: Any, folder: Path) -> None:
    weights, torchs_seed = first_weights(trainer_class, cfg, folder, seed=1)
    other_weights, torchs_other_seed = first_weights(trainer_class, cfg, folder, seed=2)
    if torchs_seed != torchs_other_seed:  # weights that are then alike are meant to be, as an identity matrix is
        return
    is_alike = (weights == other_weights)[weights != 0]
    if is_alike.float().mean() > 0.5:
        raise CheckFailed(
            f"it sets torch's seed to {torchs_seed}, so every --seed starts from the same weights. "
            "Remove that call of torch.manual_seed, or draw what must be fixed from a torch.Generator of its own"
        )
