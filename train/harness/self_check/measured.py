"""A loss that an edited trainer reports must be one that was measured on all the validation rows."""

from __future__ import annotations

import math

from harness.errors import UserError, WrongLoss


def is_among(loss: float, measured: list[float]) -> bool:
    return any(math.isclose(loss, each, rel_tol=1e-5) for each in measured)


def refuse_unmeasured_scores(scores: dict[str, float], measured: list[float]) -> None:
    """The lowest becomes the result. `measured` has the run's validations, and its mixtures of them."""
    for name, score in scores.items():
        if math.isfinite(score) and not is_among(score, measured):
            raise UserError(
                f"its score {name} is not the mean of what self.score() gives for all the validation rows. If it mixes "
                "such losses, take it from self.mixture_loss. Pass any other figure to self.complete as a keyword"
            )


def refuse_unmeasured(loss: float, measured: list[float]) -> None:
    """`measured` are the mean losses on all the validation rows that were taken since the last step."""
    if not is_among(loss, measured):
        raise WrongLoss(
            f"its val/loss, {loss:.4f}, is not the mean of what self.score() gives for all the validation rows, so it "
            "cannot be compared with another run's. Report any other figure with log()"
        )
