"""--mixture-rows: a mixture of the last checkpoints and of the averages, weighted on held-out training rows.

Validation takes no part in choosing the weights.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def fit_mixture(probabilities: Tensor) -> Tensor:
    """The weights that give [members, targets] the highest likelihood, by expectation maximisation."""
    weights = probabilities.new_full((len(probabilities),), 1 / len(probabilities))
    for _ in range(300):
        joint = weights[:, None] * probabilities
        weights = (joint / joint.sum(0).clamp_min(1e-30)).mean(1)
    return weights / weights.sum()


class FittedMixture:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.held = trainer.cfg.mixture_rows
        shape = (len(trainer.schedule.averaged), self.held + len(trainer.val_rows), trainer.cfg.seq_len)
        trainer.kept["members"] = torch.zeros(shape, device=trainer.world.device)
        self.members: dict[str, Tensor] = {}  # by the names of their snapshots

    def probabilities(self, val_losses: Tensor) -> Tensor:
        """The present weights' probability of each target: [held-out rows, then validation rows, T]."""
        return (-torch.cat([self.trainer.score_held_out(), val_losses])).exp()

    def add_checkpoint(self, val_losses: Tensor) -> None:
        """The model that has just joined the average of the last checkpoints."""
        self.trainer.kept["members"][self.trainer.progress.averaged - 1] = self.probabilities(val_losses)

    def add_final(self, name: str, val_losses: Tensor) -> None:
        """The present weights, at the run's end."""
        self.members[name] = self.probabilities(val_losses)
        self.trainer.snapshot(name)

    def begin_final(self) -> None:
        trainer = self.trainer
        steps = trainer.schedule.averaged[: trainer.progress.averaged]
        self.members = {f"step_{step:09d}": trainer.kept["members"][index] for index, step in enumerate(steps)}
        if trainer.progress.step not in steps:
            self.add_final("last", trainer.score()[0])

    def fit(self) -> tuple[float, dict[str, float]]:
        """The mixture's validation loss, and each member's weight."""
        stacked = torch.stack(list(self.members.values()))  # [members, held-out rows + validation rows, T]
        weights = fit_mixture(stacked[:, : self.held].flatten(1).double())
        mixture = weights.float() @ stacked[:, self.held :].flatten(1)
        return self.trainer.mixture_loss(mixture), dict(zip(self.members, weights.tolist(), strict=True))
