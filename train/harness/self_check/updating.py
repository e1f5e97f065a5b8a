"""Each update rule must move the weights that it is given, and by their gradient."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.self_check.children import CheckFailed
from harness.self_check.small_runs import in_any_layer, set_up_alone


@torch.no_grad()
def weights_after_a_run(trainer: Any, shard: Any, seed: int) -> Tensor:
    """On made-up gradients. The weights are put back."""
    before = shard.weights.clone()
    generator = torch.Generator().manual_seed(seed)
    trainer.optimizer.reset_state()
    for step in range(trainer.schedule.steps):
        shard.grad.copy_(torch.randn(shard.grad.shape, generator=generator))
        trainer.optimizer.update(shard, trainer.schedule.at(step))
    after = shard.weights.clone()
    shard.weights.copy_(before)
    return after


def check_updates(trainer_class: Any, cfg: Any, folder: Path) -> None:
    trainer = set_up_alone(trainer_class, cfg, folder)
    shards = getattr(trainer.optimizer, "shards", ())  # a copy from before the harness has none
    one_of_each_class = {type(shard.rule): shard for shard in shards if shard.rule.lr}
    for kind, shard in one_of_each_class.items():
        if torch.equal(weights_after_a_run(trainer, shard, 0), weights_after_a_run(trainer, shard, 1)):
            raise CheckFailed(
                f"{kind.__name__} does not move {in_any_layer(shard.names[0])} by its gradient. "
                "Change the weights in place, as in weights.sub_(update), and not with `weights = ...`"
            )
