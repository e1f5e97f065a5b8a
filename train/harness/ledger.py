"""`log` and `add_loss`: what any part of a model or of a step can report, without passing it up by hand.

Both only append to a list, which torch.compile can follow. The harness does the rest between micro-batches.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.errors import UserError
from harness.ranks import World


class Entry(NamedTuple):
    name: str
    value: Any
    is_loss: bool


class Ledger:
    def __init__(self) -> None:
        self.is_open = False  # only training is recorded
        self.entries: list[Entry] = []  # since they were last settled
        self.totals: dict[str, list[Any]] = {}  # over the step: each name's weighted sum, and its weight

    @contextlib.contextmanager
    def opened(self, is_open: bool = True) -> Iterator[None]:
        before = self.is_open
        self.is_open = is_open
        try:
            yield
        except BaseException:
            self.entries = []  # those of a pass that has failed belong to no step
            raise
        finally:
            self.is_open = before

    def collect(self, function: Callable[..., Any], *inputs: Any, **named: Any) -> tuple[Any, list[Entry]]:
        """A call's result, and its entries. It starts on an empty list, so that one compiled graph serves each call."""
        earlier = self.entries
        self.entries = []
        try:
            return function(*inputs, **named), self.entries
        finally:
            self.entries = earlier

    def count(self, name: str, mean: Any, weight: Any) -> None:
        total, so_far = self.totals.get(name, (0.0, 0.0))
        self.totals[name] = [total + mean * weight, so_far + weight]

    def settle(self, real: Tensor | None = None) -> list[Tensor]:
        """Add the entries to the totals, and return the mean of each loss among them.

        `real`, [B], is 1 for the rows of their micro-batch that are no padding. Without it they belong to none.
        """
        entries = self.entries
        self.entries = []
        losses = []
        for name, value, is_loss in entries:
            if is_loss and real is None:
                raise UserError("add_loss was called outside the model's forward pass and loss: call it within them")
            mean = mean_over_real_rows(value, real)
            if is_loss:
                losses.append(mean)
                mean = mean.detach()
            self.count(name, mean, 1.0 if real is None else real.sum())
        return losses

    def state(self) -> dict[str, list[Any]]:
        """For `restore`, after passes that must leave no trace."""
        self.settle()
        return dict(self.totals)

    def restore(self, totals: dict[str, list[Any]]) -> None:
        self.entries = []
        self.totals = dict(totals)

    def take_means(self, world: World) -> dict[str, float | None]:
        """Each name's mean over the step's calls, micro-batches and ranks. JSON has no NaN, so that becomes None."""
        mine = {name: [float(total), float(weight)] for name, (total, weight) in self.state().items()}
        self.totals = {}
        if not world.agree(bool(mine))[0]:
            return {}
        of_each_rank = world.gather(mine)
        means: dict[str, float | None] = {}
        for name in sorted({name for totals in of_each_rank for name in totals}):
            total, weight = map(sum, zip(*(totals[name] for totals in of_each_rank if name in totals), strict=True))
            means[name] = total / weight if math.isfinite(total) else None
        return means


def row_means(value: Tensor) -> Tensor:
    """[B, ...] to [B]. It is taken at once, so that no activation is written out or kept for the ledger's sake."""
    return value.float().flatten(1).mean(1) if value.dim() > 1 else value.float()


def mean_over_real_rows(value: Any, real: Tensor | None) -> Any:
    """`value` is a number, or what row_means gives."""
    if not isinstance(value, Tensor):
        return float(value)
    if real is None or value.shape != real.shape:
        return value.mean()
    return torch.where(real.to(value.device) > 0, value, 0).sum() / real.sum()


LEDGER = Ledger()


def log(name: str, value: Tensor | float) -> None:
    """Put a value in the step's row of history.jsonl, and on wandb: its mean over all calls, micro-batches and ranks.

    A tensor counts by its mean. If it is [B, ...], rows that only pad the micro-batch are left out.
    """
    if LEDGER.is_open:
        LEDGER.entries.append(Entry(name, row_means(value.detach()) if isinstance(value, Tensor) else value, False))


def add_loss(name: str, value: Tensor) -> None:
    """Add a term to the training objective, and log it. Validation never sees it.

    The term is the tensor's mean, on the scale of the mean loss of a token. Each call adds one, so layers add up.
    """
    if LEDGER.is_open and torch.is_grad_enabled():
        LEDGER.entries.append(Entry(name, row_means(value), True))
