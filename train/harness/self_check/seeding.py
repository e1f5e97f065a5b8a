"""The seed must draw the first weights. Otherwise `compare` would count one lucky draw once for each seed."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.self_check.children import CheckFailed
from harness.self_check.small_runs import freshly_set_up


def first_weights(trainer_class: Any, cfg: Any, folder: Path, seed: int) -> list[Tensor]:
    """The matrices that are trained."""
    trainer = freshly_set_up(trainer_class, replace(cfg, seed=seed), folder)
    return [p.detach() for p in trainer.model.parameters() if p.requires_grad and p.dim() >= 2]


def looks_random(weights: Tensor) -> bool:
    """Zeros and identity matrices are meant to be fixed, and have few different values."""
    return len(weights.unique()) > weights.numel() / 2


def check_seeding(trainer_class: Any, cfg: Any, folder: Path) -> None:
    drawn = fixed = 0  # matrices; by their sizes, the embedding would outweigh all the layers of a small model
    for weights, others in zip(*(first_weights(trainer_class, cfg, folder, seed) for seed in (1, 2)), strict=True):
        if not torch.equal(weights, others):
            drawn += 1
        elif looks_random(weights):
            fixed += 1
    if fixed > drawn:
        raise CheckFailed(
            "every --seed starts from the same random weights, so one lucky draw would count once for each. "
            "Remove the fixed seed, such as torch.manual_seed(0), or derive it from cfg.seed"
        )
