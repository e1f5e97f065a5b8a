"""ZeRO-1 sharding: parameters of one shape and rule become views of one bank, which is cut into shards.

A bank is the same at every world size. One rank, a shard's owner, holds its optimizer state and updates it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from harness.model import Model
from harness.parameters import EVERY_STEP, has_tag, is_table
from harness.rules import Rule, State
from harness.sizes import ceil_div, round_up


@dataclass(eq=False)
class ParameterShard:
    """Some parameters of one shape, or some rows of a table."""

    names: list[str]
    params: list[Tensor]
    rule: Rule
    rows: slice | None  # of a table
    flat: Tensor  # [parameters or rows, values in one]: the memory that the parameters are views of
    flat_grad: Tensor
    owner: int = 0
    state: State = field(default_factory=dict)  # the rule's, on the owner
    averages: State = field(default_factory=dict)  # of the weights, on the owner
    travels_rounded: bool = False  # after a step, the other ranks get its weights in bf16

    @property
    def is_whole(self) -> bool:
        """Whether its rule gets one parameter as it is. One with over two dimensions is a stack of matrices itself."""
        return self.rule.takes == "parameter" or (self.rule.takes == "matrices" and self.params[0].dim() > 2)

    def as_its_rule_takes(self, flat: Tensor) -> Tensor:
        shape = self.params[0].shape[1:] if self.rows else self.params[0].shape
        stack = flat[:, : math.prod(shape)].view(-1, *shape)  # without the padding
        if self.rule.takes == "parameter":
            return stack[0]
        return stack.flatten(0, -3) if self.rule.takes == "matrices" else stack

    @property
    def weights(self) -> Tensor:
        return self.as_its_rule_takes(self.flat)

    @property
    def grad(self) -> Tensor:
        return self.as_its_rule_takes(self.flat_grad)

    def by_parameter(self, x: Tensor) -> dict[str, Tensor]:
        """A tensor of its state, cut into each parameter's part. For a table, that is only its own rows."""
        if self.rows or self.is_whole:
            return {self.names[0]: x}
        return dict(zip(self.names, x, strict=True))


def form_banks(model: Model, rules: dict[str, Rule]) -> list[dict[str, Tensor]]:
    """By the rule as an object, so that they do not depend on which learning rates happen to be equal."""
    banks: dict[Any, dict[str, Tensor]] = {}
    for name, rule in rules.items():
        p = model.get_parameter(name)
        may_be_left_out = not has_tag(p, EVERY_STEP)
        is_large_table = rule.takes == "values" and is_table(p, model.vocab)
        is_alone = may_be_left_out or is_large_table or rule.takes == "parameter" or p.dim() > 2
        banks.setdefault(name if is_alone else (id(rule), p.shape), {})[name] = p
    return list(banks.values())


def cut_bank(members: dict[str, Tensor], rule: Rule, vocab: int, ranks: int) -> Iterator[ParameterShard]:
    """Move a bank's parameters into one tensor, and cut that into shards."""
    names = list(members)
    params = list(members.values())
    first = params[0]
    # A table with a row for each token is large, so its rows are updated on different ranks if its rule allows.
    has_token_rows = first.dim() == 2 and len(first) >= vocab and first.size(1) % 4 == 0
    by_rows = has_token_rows and rule.takes == "values" and len(params) == 1
    units = len(first) if by_rows else len(params)
    shape = tuple(first.shape[1:] if by_rows else first.shape)

    # Padded, because compiled kernels assume that every parameter starts on a 16-byte boundary.
    flat = first.new_zeros(units, round_up(math.prod(shape), 4), dtype=torch.float32)
    flat_grad = torch.zeros_like(flat)
    for index, p in enumerate(params):
        value, grad = (x if by_rows else x[index, : p.numel()].view(shape) for x in (flat, flat_grad))
        p.data = value.copy_(p.detach())
        p.grad = grad

    if flat.numel() < 2**12:  # not worth several transfers
        spread = 1
    elif by_rows:
        spread = min(ranks, 8)
    else:
        spread = ranks
    bounded = ceil_div(flat.numel(), 2**26)  # an update takes a few temporary copies of its shard
    count = min(units, max(spread, bounded))
    for start, stop in itertools.pairwise(units * i // count for i in range(count + 1)):
        span = slice(start, stop)
        if by_rows:
            yield ParameterShard(names, params, rule, span, flat[span], flat_grad[span])
        else:
            yield ParameterShard(names[span], params[span], rule, None, flat[span], flat_grad[span])


def assign_owners(shards: list[ParameterShard], ranks: int) -> None:
    """The costliest shard first, each to the rank that has least so far."""

    def cost(shard: ParameterShard) -> int:
        return shard.flat.numel() * (1 if shard.rule.takes == "values" else 2)

    load = [0] * ranks
    for shard in sorted(shards, key=lambda shard: -cost(shard)):
        shard.owner = load.index(min(load))
        load[shard.owner] += cost(shard)
