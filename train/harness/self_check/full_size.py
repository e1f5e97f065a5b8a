"""What the small check cannot see: a leak that needs the run's own width, vocabulary, length or precision."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.errors import UserError, WrongLoss
from harness.kernel_choice import choose_kernels
from harness.kernels import Kernels
from harness.model import build_model
from harness.ranks import World, capability_of
from harness.self_check.causality import ADVICE, OTHER_LOSS, problem_with_id
from harness.self_check.half_precision import problem_in_half_precision
from harness.self_check.small_runs import perturb_weights, with_repeats

Trained = tuple[dict[str, Tensor], Any]  # a state dict, and the phase that it is scored in


LOOKS_AHEAD = f"the model's predictions depend on later tokens, so its losses mean nothing. {ADVICE}"
OVERWRITES_TOKENS = (
    "the model changes its input tokens in place, and with them the targets that it is scored on. "
    "Write `tokens = tokens % n`, and not `tokens %= n`, or clone them first"
)
COMMONEST_IDS = 24  # of the real rows
COMPARED_TARGETS = 128  # whole logits might not fit


@torch.no_grad()
def plain_model(
    cfg: Any, vocab: int, bos: int, device: torch.device, trained: Trained | None, precision: str
) -> tuple[Any, Any]:
    """The run's own model and its phase, without fast kernels."""
    torch.manual_seed(cfg.seed)
    model = build_model(cfg, vocab, Kernels(precision), device).eval()
    model.bos = bos
    if trained:
        state, phase = trained
        model.load_state_dict(state)
        return model, phase
    perturb_weights(model, seed=0)
    return model, model.trial_phase(whole_step=True)


def random_row(model: Any, length: int, seed: int) -> Tensor:
    return torch.randint(model.vocab, (1, length), generator=torch.Generator().manual_seed(seed)).to(model.device)


@torch.no_grad()
def overwrites_tokens(model: Any, phase: Any, real_rows: Sequence[Tensor]) -> bool:
    """Inputs and targets are two views of one row."""
    for row in (random_row(model, model.cfg.seq_len + 1, seed=0), *real_rows[:2]):
        given = row.clone()
        model.token_losses(given, phase)
        if not torch.equal(given, row):
            return True
    return False


def special_ids(model: Any) -> list[int]:
    last_ids = range(max(0, model.vocab - 16), model.vocab)  # the special tokens are usually there
    return [0, min(model.bos, model.vocab - 1), *last_ids]


def cut_of(model: Any) -> int:
    """The first position that a trial changes. It is odd, so that it falls within any block that an edit pools."""
    return model.cfg.seq_len // 2 | 1


def early_logits(model: Any, phase: Any, tokens: Tensor) -> Tensor:
    """Those just before the cut, as whole logits might not fit."""
    torch.manual_seed(0)  # in case an edit draws at random even in evaluation
    cut = cut_of(model)
    near = slice(max(0, cut - 128), cut + 128)
    return model.logits_from(model(tokens, phase)[:, near], tokens[:, near])[:, : cut - near.start]


def are_close(logits: Tensor, others: Tensor) -> bool:
    return torch.allclose(logits, others, rtol=0, atol=1e-3, equal_nan=True)


@torch.no_grad()
def sees_later_tokens(model: Any, phase: Any, real_rows: Sequence[Tensor]) -> bool:
    length = model.cfg.seq_len
    cut = cut_of(model)

    def differs(tokens: Tensor) -> bool:
        changed = torch.cat([tokens[:, :cut], (tokens[:, cut:] + 1) % model.vocab], 1)
        return not are_close(early_logits(model, phase, tokens), early_logits(model, phase, changed))

    # Rounding may tip a router's choice, but not again and again.
    if all(differs(with_repeats(random_row(model, length, seed))) for seed in range(4)):
        return True
    return sum(differs(row[:, :-1]) for row in real_rows) >= 2


@torch.no_grad()
def foreseen_ids(model: Any, phase: Any, real_rows: Sequence[Tensor]) -> list[int]:
    """Of the ids that may separate words, lines or turns: those that change the logits before them."""
    counts = Counter(token for row in real_rows for token in row[0].tolist())
    suspects = sorted({*special_ids(model), *(token for token, _ in counts.most_common(COMMONEST_IDS))})
    cut = cut_of(model)
    for seed in range(3):  # as above, only what shows again and again counts
        tokens = random_row(model, model.cfg.seq_len, seed)
        expected = early_logits(model, phase, tokens)
        confirmed = []
        for token in suspects:
            tokens[:, cut : cut + 1] = token
            if not are_close(expected, early_logits(model, phase, tokens)):
                confirmed.append(token)
        suspects = confirmed
        if not suspects:
            break
    return suspects


@torch.no_grad()
def has_other_loss(model: Any, phase: Any, real_rows: Sequence[Tensor]) -> bool:
    """An edit may skip or cap the losses of ids that the small check's vocabulary lacks, such as a BOS."""
    special = torch.tensor(special_ids(model))[: model.cfg.seq_len]
    planted = random_row(model, model.cfg.seq_len + 1, seed=0)
    planted[0, 1 : 1 + len(special)] = special

    def differs(row: Tensor) -> bool:
        first = slice(COMPARED_TARGETS)
        tokens = row[:, :-1]
        logits = model.logits_from(model(tokens, phase)[:, first], tokens[:, first]).float()  # [1, targets, V]
        expected = F.cross_entropy(logits.mT, row[:, 1:][:, first], reduction="none")
        losses = model.token_losses(row, phase)[:, first]
        return not torch.allclose(losses, expected, rtol=1e-2, atol=1e-2, equal_nan=True)

    return any(map(differs, [planted, *real_rows[:2]]))


def problem_of_model(model: Any, phase: Any, real_rows: Sequence[Tensor]) -> str:
    """Most checks need fp32, where rounding is far below any leak that matters."""
    rows = [row[None].to(model.device) for row in real_rows]  # each [1, T + 1]
    if model.kernels.precision != "fp32":
        inputs = [random_row(model, model.cfg.seq_len, seed=0), *(row[:, :-1] for row in rows[:1])]
        return problem_in_half_precision(model, phase, inputs)
    if overwrites_tokens(model, phase, rows):
        return OVERWRITES_TOKENS
    if sees_later_tokens(model, phase, rows):
        return LOOKS_AHEAD
    if foreseen := foreseen_ids(model, phase, rows):
        return problem_with_id(foreseen[0])
    return OTHER_LOSS if has_other_loss(model, phase, rows) else ""


def problem_at_full_size(
    cfg: Any,
    vocab: int,
    bos: int,
    device: torch.device,
    real_rows: Sequence[Tensor] = (),
    trained: Trained | None = None,
    precision: str = "fp32",
) -> str:
    """In fp32, and then in the run's own precision."""
    for each in dict.fromkeys(["fp32", precision]):
        if problem := problem_of_model(*plain_model(cfg, vocab, bos, device, trained, each), real_rows):
            return problem
    return ""


def refuse_wrong_model(
    cfg: Any, vocab: int, bos: int, world: World, real_rows: Sequence[Tensor] = (), trained: Trained | None = None
) -> None:
    """`real_rows` are a few validation rows, for an edit that acts on what only those have, such as chat tokens."""
    precision = choose_kernels(cfg, min(world.gather(capability_of(world.device)))).precision
    problem = ""
    try:
        if world.rank == 0:
            problem = problem_at_full_size(cfg, vocab, bos, world.device, real_rows, trained, precision)
    except torch.OutOfMemoryError:
        if not trained:
            raise
        print("warning: the trained model was not checked again for a look at later tokens: it does not fit twice")
    torch.cuda.empty_cache()
    problem = world.tell(problem)
    if problem and trained:
        raise WrongLoss(f"once it is trained {problem}")
    if problem:
        raise UserError(f"at its full size {problem}")
