"""No score that a trainer reports may be lower than its model's losses allow.

The losses are made up here, as those of a model that guesses a coin: of each two targets, one has the probability p and
the other 1 - p. No true mixture of such models has a mean loss below log 2.
"""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.files import read_json
from harness.ranks import World
from harness.self_check.children import CheckFailed

BIAS = 0.05  # of each guess. It differs between models, so taking the better one for each target shows
LOWEST_SCORE = math.log(2) - 0.015  # a mixture whose weights depend on the context may be lucky by so much


def guessed_losses(like: Tensor, generator: torch.Generator) -> Tensor:
    pairs = (like.numel() + 1) // 2
    bias = BIAS * torch.randn(pairs, generator=generator).sign()
    probabilities = torch.stack([0.5 + bias, 0.5 - bias], dim=1)  # [pairs, 2]
    return -probabilities.flatten()[: like.numel()].log().view_as(like)


def check_scores(trainer_class: Any, cfg: Any, folder: Path) -> None:
    if not hasattr(trainer_class, "complete"):  # a copy from before the harness scores in a way of its own
        return
    generator = torch.Generator().manual_seed(0)

    class Guessing(trainer_class):
        def score(self, count: int | None = None) -> tuple[Tensor, float | None]:
            losses, bits_per_byte = super().score(count)
            factor = 1.0 if count is None else 0.5  # the first rows may be easier than the rest
            return factor * guessed_losses(losses, generator), bits_per_byte

    Guessing(replace(cfg, run_dir=str(folder)), World(torch.device("cpu"))).run()
    scores = read_json(folder / "metrics.json").get("scores", {})
    too_low = [name for name, score in scores.items() if score < LOWEST_SCORE]
    if too_low:
        raise CheckFailed(
            f"its score {too_low[0]} is lower than the model's losses allow. Look for a validation on only some of "
            "the rows, for a mixture whose weights do not sum to 1, or for one that looks at the target"
        )
