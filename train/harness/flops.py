"""Training FLOPs for each token. A weight costs 2 in the forward pass and 4 in the backward pass."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor, nn


def multiplied_parameters(module: nn.Module) -> Iterator[Tensor]:
    """Matrices, stacks of them and convolutions. A table that is only looked up costs no FLOPs."""
    looked_up = {id(part.weight) for part in module.modules() if isinstance(part, nn.Embedding)}
    return (p for p in module.parameters() if p.dim() >= 2 and id(p) not in looked_up)


def weight_flops(module: nn.Module) -> int:
    """As if each token met each weight once."""
    return 6 * sum(p.numel() for p in multiplied_parameters(module))


def attention_flops(width: int, window: int, length: int) -> float:
    seen = min(window + 1, length)
    mean_seen = seen - seen * (seen - 1) / (2 * length)  # the first positions have fewer before them
    return 12 * width * mean_seen
