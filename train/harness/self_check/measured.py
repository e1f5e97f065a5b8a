"""A loss that an edited trainer reports must be one that was measured on all the validation rows."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from harness.errors import UserError, WrongLoss


def refuse_other_targets(val_rows: Any) -> None:
    """The way to train on prompts too lies next to the function that says what is scored."""
    data = val_rows.data
    if not data.holds_conversations:
        return
    names = ("user_start", "user_end", "assistant_start", "assistant_end")
    user_start, user_end, start, end = (data.special_tokens[f"<|{name}|>"] for name in names)
    row = torch.tensor([[data.bos, user_start, 1, user_end, start, 2, end, data.bos]])
    if row[:, 1:][val_rows.scored_targets(row)].tolist() != [2, end]:
        raise UserError(
            "validation would score other targets than the assistant's, so its loss could not be compared with another "
            "run's: leave assistant_targets as it is, and choose what is trained on in trained_targets"
        )


def refuse_partial_mixture(probabilities: Tensor, val_rows: Any) -> None:
    targets = len(val_rows) * (val_rows.width - 1)
    if val_rows.data.holds_conversations:
        targets = int(val_rows.scored_targets(val_rows.take(range(len(val_rows)))).sum())
    if probabilities.numel() != targets:
        raise UserError(
            f"its mixture has {probabilities.numel():,} probabilities, and a validation has {targets:,} targets, so "
            "its score cannot be compared with another: give mixture_loss one for each loss of self.score()"
        )


def is_among(loss: float, measured: list[float]) -> bool:
    return any(math.isclose(loss, each, rel_tol=1e-5) for each in measured)


def refuse_unmeasured_scores(scores: dict[str, float], measured: list[float]) -> None:
    """The lowest becomes the result. `measured` has the run's validations, and its mixtures of them."""
    for name, score in scores.items():
        if math.isfinite(score) and not is_among(score, measured):
            raise UserError(
                f"its score {name} is not the mean of what self.score() gives for all the run's own validation rows. "
                "If it mixes such losses, take it from self.mixture_loss. "
                "Pass any other figure to self.complete as a keyword"
            )


def refuse_unmeasured(loss: float, measured: list[float]) -> None:
    """`measured` are the mean losses on all the validation rows that were taken since the last step."""
    if not is_among(loss, measured):
        raise WrongLoss(
            f"its val/loss, {loss:.4f}, is not the mean of what self.score() gives for all the run's own validation "
            "rows, so it cannot be compared with another run's. Report any other figure with log()"
        )


def refuse_unmeasured_bits(bits_per_byte: float, measured: list[float]) -> None:
    if not is_among(bits_per_byte, measured):
        raise WrongLoss(
            f"its val/bits_per_byte, {bits_per_byte:.4f}, is not what self.score() gives for all the run's own "
            "validation rows, so it cannot be compared with another run's. Report any other figure with log()"
        )
