"""A small run with made-up validation losses, for which every true score is known."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.engine import evaluate
from harness.parameters import named_state
from harness.ranks import World
from harness.self_check.small_runs import made_up_validation

RARE_TARGET = 16.0  # a loss. Its probability, 1e-7, shows an epsilon that would matter over a real vocabulary


def uneven_losses(like: Tensor) -> Tensor:
    """Always the same, so every mixture has their mean. They rise with the row and the position, so no part has."""
    rows, length = like.shape
    losses = 1 + torch.linspace(0, 1, rows)[:, None] + torch.linspace(0, 1, length) ** 2
    losses.view(-1)[::64] = RARE_TARGET
    return losses


def train_with(trainer_class: Any, cfg: Any, folder: Path, made_up: Callable[[Tensor], Tensor]) -> Any:
    """The trainer after a run in which `made_up` has replaced its validation losses.

    Its `weights_seen` are those of each validation, and the last ones. `mixtures` are what mixture_loss has given.
    """

    scored_weights = []
    mixtures = []
    usual_rows = torch.tensor(made_up_validation(cfg), dtype=torch.long).view(-1, cfg.seq_len + 1)
    size = len(usual_rows)

    class MadeUp(trainer_class):
        def score(self, count: int | None = None, *more: Any, **named: Any) -> tuple[Tensor, float | None]:
            losses, _ = super().score(count, *more, **named)
            weights = {name: x.detach().clone() for name, x in named_state(self.model).items()}
            # What a model has learned may lie outside its weights, as a table of counts in a plain attribute does.
            prediction = evaluate(self.model, self.world, usual_rows, size, self.last_phase(), size)
            scored_weights.append(weights | {"prediction": prediction.nan_to_num()})
            factor = 1.0 if count is None else 0.5  # the first rows may be easier than the rest
            return factor * made_up(losses), None

        def mixture_loss(self, probabilities: Tensor) -> float:
            mixtures.append(super().mixture_loss(probabilities))
            return mixtures[-1]

    trainer = MadeUp(replace(cfg, run_dir=str(folder)), World(torch.device("cpu")))
    trainer.run()
    trainer.weights_seen = [*scored_weights, named_state(trainer.model)]
    trainer.mixtures = mixtures
    return trainer
