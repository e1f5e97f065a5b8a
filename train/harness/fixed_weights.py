"""A mixture that an edit reports must be a weighted mean of the run's validations, with one weight for each.

Only the probabilities of the targets are known, and not those of the other tokens. With fixed weights they still sum to
1 over the vocabulary. Weights that vary between targets may have seen the target, and nothing here could tell.
"""

from __future__ import annotations

import torch
from torch import Tensor

from harness.errors import UserError

SAMPLED_TARGETS = 8192
GOLDEN_RATIO = (1 + 5**0.5) / 2
ALLOWED_ON_A_CPU = 1e-4  # the relative error of a target's probability
ALLOWED_ON_A_GPU = 3e-3  # an edit may let it multiply in TF32


def sampled_targets(values: Tensor) -> Tensor:
    """Always the same targets, from all rows and positions. Even steps could fall on one position of each row."""
    values = values.detach().flatten()
    if len(values) > SAMPLED_TARGETS:
        fractions = torch.arange(SAMPLED_TARGETS, dtype=torch.float64) * GOLDEN_RATIO % 1
        values = values[(fractions * len(values)).long().to(values.device)]
    return values.to("cpu", copy=True)  # an edit may go on to change them in place


def with_validation(samples: Tensor | None, losses: Tensor) -> Tensor | None:
    """`samples` has the losses of each validation so far, [validations, targets]. It is None if some are unknown."""
    if samples is None:
        return None
    sample = sampled_targets(losses).float()[None]
    if samples.shape[1:] != sample.shape[1:]:  # it is the first, or a fork has other rows
        return sample
    return torch.cat([samples, sample])


def nearest_weights(ratios: Tensor) -> Tensor:
    """The weights, none negative, that bring [members, targets] nearest to 1 at each target."""
    sizes = ratios.norm(dim=1)
    weights = torch.zeros_like(sizes)
    is_used = sizes.isfinite() & (sizes > 0)
    ones = torch.ones(ratios.size(1), 1, dtype=ratios.dtype)
    while is_used.any():
        scaled = ratios[is_used] / sizes[is_used, None]  # an early model may be far off at a rare target
        weights.zero_()
        weights[is_used] = torch.linalg.lstsq(scaled.T, ones, driver="gelsd").solution[:, 0] / sizes[is_used]
        if weights.min() >= 0:
            break
        is_used &= weights > 0
    return weights.clamp_min(0)


def refuse_false_mixture(probabilities: Tensor, samples: Tensor | None) -> None:
    mixed = sampled_targets(probabilities).double()
    if samples is None or not mixed.log().isfinite().all():  # a score that is not finite is no result
        return
    allowed = ALLOWED_ON_A_CPU if probabilities.device.type == "cpu" else ALLOWED_ON_A_GPU
    members = (-samples.double()).exp().nan_to_num().view(-1, len(mixed))
    ratios = members / mixed
    weights = nearest_weights(ratios)
    if (weights @ ratios - 1).abs().max() > allowed:
        raise UserError(
            "its mixture is no mean of the validations' probabilities with one fixed weight for each, so it may have "
            "looked at the targets. Mix them in fp32, without logarithms, an epsilon, or weights that vary between "
            "targets. Put a gate inside the model, or pass its figure to self.complete as a keyword"
        )
    if abs(weights.sum() - 1) > allowed:
        raise UserError(
            f"its mixture's weights sum to {weights.sum():.4f}, and not to 1. Count the members in "
            "progress.averaged, add no epsilon, and do not sum them over the ranks"
        )
