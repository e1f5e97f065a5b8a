"""A look at later tokens that only bf16 or fp16 brings about. The other checks are made in fp32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from harness.self_check.causality import REGROUPING, FunctionsUsed, are_identical

CUTS = 8  # neighbouring ones at the row's end, where rounding merges the most positions
FEWEST_LEAKING_CUTS = 3
# Where rounding spreads, it may tip a router's choice. That moves the logits by less than this, as a share of what
# the position's own token does.
ROUNDING_SHARE = 0.3

ADVICE = "Look for a mask that is made from positions in the activations' dtype, or a branch on that dtype"


def last_logits(model: Any, phase: Any, tokens: Tensor) -> Tensor:
    """[1, T] to [CUTS + 1, V], or fewer positions if the row is shorter."""
    torch.manual_seed(0)  # in case an edit draws at random even in evaluation
    last = slice(-CUTS - 1, None)
    return model.logits_from(model(tokens, phase)[:, last], tokens[:, last])[0].float().nan_to_num(0, 0, 0)


def count_leaking_cuts(model: Any, phase: Any, tokens: Tensor) -> int:
    """How often the logits just before a cut move, when the tokens from there on change."""
    with FunctionsUsed() as used:
        last_logits(model, phase, tokens)
    expected = last_logits(model, phase, tokens)
    is_repeatable = all(are_identical(expected, last_logits(model, phase, tokens)) for _ in range(2))
    allowed = 0.0 if is_repeatable and not used.any_of("fft", *REGROUPING) else ROUNDING_SHARE

    count = 0
    for cut in range(1 - len(expected), 0):  # counted from the end
        changed = torch.cat([tokens[:, :cut], (tokens[:, cut:] + 1) % model.vocab], 1)
        moved = (last_logits(model, phase, changed) - expected).norm(dim=1)  # [CUTS + 1]
        is_causal = moved[cut - 1] <= allowed * moved[cut]  # this way round, as on the stub GPU every test is true
        count += not is_causal
    return count


@torch.no_grad()
def problem_in_half_precision(model: Any, phase: Any, rows: Sequence[Tensor]) -> str:
    """`rows` are inputs, each [1, T]."""
    if all(count_leaking_cuts(model, phase, tokens) < FEWEST_LEAKING_CUTS for tokens in rows):
        return ""
    precision = model.kernels.precision
    return f"the model's predictions depend on later tokens in {precision}, so its losses mean nothing. {ADVICE}"
