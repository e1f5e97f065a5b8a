"""Training FLOPs for each token. A weight costs 2 in the forward pass and 4 in the backward pass."""

from __future__ import annotations

from torch import nn


def weight_flops(module: nn.Module) -> int:
    """Of matrices, stacks of them and convolutions. A table that is only looked up costs no FLOPs.

    Each token meets each weight once, or the `active_share` of its own weights that a module says it does.
    """
    weights = {}  # by id, as tied ones appear twice
    for part in module.modules():
        for p in part.parameters(recurse=False):
            if p.dim() >= 2 and not isinstance(part, nn.Embedding):
                weights[id(p)] = p.numel() * getattr(part, "active_share", 1)
    return round(6 * sum(weights.values()))


def attention_flops(width: int, window: int, length: int) -> float:
    seen = min(window + 1, length)
    mean_seen = seen - seen * (seen - 1) / (2 * length)  # the first positions have fewer before them
    return 12 * width * mean_seen
