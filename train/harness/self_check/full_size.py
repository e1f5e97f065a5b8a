"""What the small check cannot see: a leak that only the run's own width, context or length brings about."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from harness.errors import UserError, WrongLoss
from harness.kernels import Kernels
from harness.model import build_model
from harness.ranks import World
from harness.self_check.causality import ADVICE
from harness.self_check.small_runs import perturb_weights

Trained = tuple[dict[str, Tensor], Any]  # a state dict, and the phase that it is scored in


@torch.no_grad()
def sees_later_tokens(cfg: Any, vocab: int, bos: int, device: torch.device, trained: Trained | None = None) -> bool:
    """The run's own model is built in fp32, where rounding is far below any leak that training could use."""
    torch.manual_seed(cfg.seed)
    model = build_model(cfg, vocab, Kernels(), device).eval()
    model.bos = bos
    if trained:
        state, phase = trained
        model.load_state_dict(state)
    else:
        perturb_weights(model, seed=0)
        phase = model.trial_phase(whole_step=True)

    def early_logits(row: Tensor, kept: int) -> Tensor:
        torch.manual_seed(0)  # in case an edit draws at random even in evaluation
        h = model(row, phase)
        near = slice(max(0, kept - 128), kept + 128)  # whole logits might not fit
        return model.logits_from(h[:, near], row[:, near])[:, : kept - near.start]

    def differs(seed: int) -> bool:
        tokens = torch.randint(vocab, (1, cfg.seq_len), generator=torch.Generator().manual_seed(seed)).to(device)
        kept = cfg.seq_len // 2 | 1  # odd, so that it falls within any block of positions that an edit pools
        changed = torch.cat([tokens[:, :kept], (tokens[:, kept:] + 1) % vocab], 1)
        results = [early_logits(row, kept) for row in (tokens, changed)]
        return not torch.allclose(results[0], results[1], rtol=0, atol=1e-3, equal_nan=True)

    return all(map(differs, range(4)))  # rounding may tip a router's choice, but not each time


def refuse_lookahead(cfg: Any, vocab: int, bos: int, world: World, trained: Trained | None = None) -> None:
    try:
        leaks = world.rank == 0 and sees_later_tokens(cfg, vocab, bos, world.device, trained)
    except torch.OutOfMemoryError:
        if not trained:
            raise
        print("warning: the trained model was not checked again for a look at later tokens: it does not fit twice")
        leaks = False
    torch.cuda.empty_cache()
    if world.tell(leaks):
        problem = f"the model's predictions depend on later tokens, so its losses mean nothing. {ADVICE}"
        if trained:
            raise WrongLoss(f"once it is trained {problem}")
        raise UserError(f"at its full size {problem}")
