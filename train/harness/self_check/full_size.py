"""What the small check cannot see: a leak that only the run's own width, vocabulary or length brings about."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.errors import UserError, WrongLoss
from harness.kernels import Kernels
from harness.model import build_model
from harness.ranks import World
from harness.self_check.causality import ADVICE, OTHER_LOSS
from harness.self_check.small_runs import perturb_weights, with_repeats

Trained = tuple[dict[str, Tensor], Any]  # a state dict, and the phase that it is scored in


LOOKS_AHEAD = f"the model's predictions depend on later tokens, so its losses mean nothing. {ADVICE}"
COMPARED_TARGETS = 128  # whole logits might not fit


@torch.no_grad()
def plain_model(cfg: Any, vocab: int, bos: int, device: torch.device, trained: Trained | None) -> tuple[Any, Any]:
    """The run's own model and its phase. It is built in fp32, where rounding is far below any leak that matters."""
    torch.manual_seed(cfg.seed)
    model = build_model(cfg, vocab, Kernels(), device).eval()
    model.bos = bos
    if trained:
        state, phase = trained
        model.load_state_dict(state)
        return model, phase
    perturb_weights(model, seed=0)
    return model, model.trial_phase(whole_step=True)


@torch.no_grad()
def sees_later_tokens(model: Any, phase: Any, vocab: int, device: torch.device) -> bool:
    cfg = model.cfg

    def early_logits(row: Tensor, kept: int) -> Tensor:
        torch.manual_seed(0)  # in case an edit draws at random even in evaluation
        h = model(row, phase)
        near = slice(max(0, kept - 128), kept + 128)  # whole logits might not fit
        return model.logits_from(h[:, near], row[:, near])[:, : kept - near.start]

    def differs(seed: int) -> bool:
        drawn = torch.randint(vocab, (1, cfg.seq_len), generator=torch.Generator().manual_seed(seed))
        tokens = with_repeats(drawn).to(device)
        kept = cfg.seq_len // 2 | 1  # odd, so that it falls within any block of positions that an edit pools
        changed = torch.cat([tokens[:, :kept], (tokens[:, kept:] + 1) % vocab], 1)
        results = [early_logits(row, kept) for row in (tokens, changed)]
        return not torch.allclose(results[0], results[1], rtol=0, atol=1e-3, equal_nan=True)

    return all(map(differs, range(4)))  # rounding may tip a router's choice, but not each time


@torch.no_grad()
def has_other_loss(model: Any, phase: Any, vocab: int, device: torch.device) -> bool:
    """An edit may skip or cap the losses of ids that the small check's vocabulary lacks, such as GPT-2's BOS."""
    row = torch.randint(vocab, (1, model.cfg.seq_len + 1), generator=torch.Generator().manual_seed(0))
    special = torch.tensor([0, min(model.bos, vocab - 1), vocab - 1])[: model.cfg.seq_len]
    row[0, 1 : 1 + len(special)] = special
    row = row.to(device)
    first = slice(COMPARED_TARGETS)
    tokens = row[:, :-1]
    logits = model.logits_from(model(tokens, phase)[:, first], tokens[:, first]).float()  # [1, targets, V]
    expected = F.cross_entropy(logits.mT, row[:, 1:][:, first], reduction="none")
    return not torch.allclose(model.token_losses(row, phase)[:, first], expected, rtol=1e-2, atol=1e-2, equal_nan=True)


def problem_at_full_size(cfg: Any, vocab: int, bos: int, device: torch.device, trained: Trained | None = None) -> str:
    model, phase = plain_model(cfg, vocab, bos, device, trained)
    if sees_later_tokens(model, phase, vocab, device):
        return LOOKS_AHEAD
    return OTHER_LOSS if has_other_loss(model, phase, vocab, device) else ""


def refuse_wrong_model(cfg: Any, vocab: int, bos: int, world: World, trained: Trained | None = None) -> None:
    try:
        problem = problem_at_full_size(cfg, vocab, bos, world.device, trained) if world.rank == 0 else ""
    except torch.OutOfMemoryError:
        if not trained:
            raise
        print("warning: the trained model was not checked again for a look at later tokens: it does not fit twice")
        problem = ""
    torch.cuda.empty_cache()
    problem = world.tell(problem)
    if problem and trained:
        raise WrongLoss(f"once it is trained {problem}")
    if problem:
        raise UserError(f"at its full size {problem}")
