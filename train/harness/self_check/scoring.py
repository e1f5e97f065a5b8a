"""A trainer's scores must be losses on all the validation rows, or true mixtures of them."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.files import read_json
from harness.self_check.children import CheckFailed
from harness.self_check.independence import check_sources
from harness.self_check.made_up_losses import train_with, uneven_losses
from harness.self_check.measured import refuse_unmeasured_scores

BIAS = 0.05  # of each guess. It differs between models, so taking the better one for each target shows
LOWEST_SCORE = math.log(2) - 0.015  # an older release's copy may weight by the context, and be lucky by so much


def guessed_losses(like: Tensor, generator: torch.Generator) -> Tensor:
    """Of each two targets, one has the probability p and the other 1 - p. No true mixture scores below log 2."""
    pairs = (like.numel() + 1) // 2
    bias = BIAS * torch.randn(pairs, generator=generator).sign()
    probabilities = torch.stack([0.5 + bias, 0.5 - bias], dim=1)  # [pairs, 2]
    return -probabilities.flatten()[: like.numel()].log().view_as(like)


def scores_of(trainer: Any) -> dict[str, float]:
    return read_json(trainer.folder / "metrics.json").get("scores", {})


def check_mixtures(trainer_class: Any, cfg: Any, folder: Path) -> None:
    generator = torch.Generator().manual_seed(0)
    trainer = train_with(trainer_class, cfg, folder / "guessed", lambda like: guessed_losses(like, generator))
    for name, score in scores_of(trainer).items():
        if score < LOWEST_SCORE:
            raise CheckFailed(
                f"its score {name} is lower than the model's losses allow. Look for a validation on only some of "
                "the rows, for a mixture whose weights do not sum to 1, or for one that looks at the target"
            )
    # Here every single model has one loss, so any other score shows now, and not at the run's end.
    scores = scores_of(trainer)
    mixtures = trainer.mixtures
    if not hasattr(trainer_class, "mixture_loss"):  # an older release's copy
        mixtures = [score for name, score in scores.items() if name.endswith("mixture")]
    refuse_unmeasured_scores(scores, [trainer.score()[0].double().mean().item(), *mixtures])


def check_means(trainer: Any) -> None:
    expected = trainer.score()[0].mean().item()
    for name, score in scores_of(trainer).items():
        if math.isnan(score):
            raise CheckFailed(
                f"its score {name} is NaN after {trainer.progress.step} steps. If it begins at a fixed step, make that "
                "a field of Config, and lower it in Config.for_the_self_check"
            )
        if not math.isclose(score, expected, rel_tol=1e-3):
            raise CheckFailed(
                f"its score {name} is neither a mean of all that self.score() gives, nor a mixture of such losses "
                "with weights that sum to 1. Add no epsilon to a probability. The lowest score is the run's result, "
                "so pass any other figure to self.complete as a keyword"
            )


def check_scores(trainer_class: Any, cfg: Any, folder: Path) -> None:
    if not hasattr(trainer_class, "complete"):  # a copy from before the harness scores in a way of its own
        return
    check_mixtures(trainer_class, cfg, folder)
    trainer = train_with(trainer_class, cfg, folder / "uneven", uneven_losses)
    check_means(trainer)
    check_sources(trainer_class, cfg, folder, trainer)
