"""Each weight must have an update rule, and each rule must move the weights that it is given, and by their gradient."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from harness.hooks import without_new_hooks
from harness.self_check.children import CheckFailed
from harness.self_check.small_runs import in_any_layer, made_up_rows, set_up_alone


class TensorsWithGradients(TorchFunctionMode):
    """Those that any function is given. They are kept, so that no other takes the id of one."""

    def __init__(self) -> None:
        super().__init__()
        self.by_id: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in (*args, *(kwargs or {}).values()):
            for x in argument if isinstance(argument, list | tuple) else [argument]:
                if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():
                    self.by_id[id(x)] = x
        return func(*args, **(kwargs or {}))


def check_registered(trainer: Any) -> None:
    """A leaf that has a part in two passes is a weight. Anything else is made anew in each."""
    cfg = trainer.cfg
    step = trainer.schedule.steps - 1
    rows = made_up_rows(cfg.batch_rows, cfg.seq_len + 1, seed=0)
    passes = []
    for _ in range(2):
        with TensorsWithGradients() as used, without_new_hooks(trainer.model):
            trainer.engine.gradients(rows, len(rows), trainer.schedule.at(step), step)
        passes.append(used.by_id)
    registered = set(map(id, trainer.model.parameters()))
    for key, x in passes[0].items():
        if x.is_leaf and key in passes[1] and key not in registered:
            raise CheckFailed(
                f"its model uses a weight of shape {list(x.shape)} that is not among its parameters, so it would never "
                "be trained or saved. Use nn.ModuleList, nn.ParameterList or nn.ModuleDict, and not a list or a dict"
            )


@torch.no_grad()
def weights_after_a_run(trainer: Any, shard: Any, seed: int) -> Tensor:
    """On made-up gradients. The weights are put back."""
    before = shard.weights.clone()
    generator = torch.Generator().manual_seed(seed)
    trainer.optimizer.reset_state()
    for step in range(trainer.schedule.steps):
        shard.grad.copy_(torch.randn(shard.grad.shape, generator=generator))
        trainer.optimizer.update(shard, trainer.schedule.at(step), resting=set())
    after = shard.weights.clone()
    shard.weights.copy_(before)
    return after


def check_updates(trainer_class: Any, cfg: Any, folder: Path) -> None:
    trainer = set_up_alone(trainer_class, cfg, folder)
    shards = getattr(trainer.optimizer, "shards", ())  # a copy from before the harness has none
    if shards:
        check_registered(trainer)
    trained = [shard for shard in shards if shard.rule.lr and any(p.requires_grad for p in shard.params)]
    one_of_each_class = {type(shard.rule): shard for shard in trained}
    for kind, shard in one_of_each_class.items():
        if torch.equal(weights_after_a_run(trainer, shard, 0), weights_after_a_run(trainer, shard, 1)):
            raise CheckFailed(
                f"{kind.__name__} does not move {in_any_layer(shard.names[0])} by its gradient. "
                "Change the weights in place, as in weights.sub_(update), and not with `weights = ...`"
            )
