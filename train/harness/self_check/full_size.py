"""What the small check cannot see: a leak that needs the run's own width, vocabulary, length or precision."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.engine import evaluate
from harness.errors import UserError, WrongLoss
from harness.kernel_choice import choose_kernels
from harness.kernels import Kernels
from harness.model import build_model
from harness.ranks import World, capability_of
from harness.self_check.causality import ADVICE, ADVICE_ON_ROWS, OTHER_LOSS, problem_with_id
from harness.self_check.half_precision import problem_in_half_precision
from harness.self_check.real_text import Windows, windows_of
from harness.self_check.small_runs import perturb_weights, with_repeats
from harness.self_check.switches import Attributes, set_attributes


class Trained(NamedTuple):
    """A model as it was scored."""

    state: dict[str, Tensor]
    phase: Any
    attributes: Attributes | None = None


LOOKS_AHEAD = f"the model's predictions depend on later tokens, so its losses mean nothing. {ADVICE}"
SEES_OTHER_ROWS = f"the model's predictions depend on other rows. {ADVICE_ON_ROWS}"
OVERWRITES_TOKENS = (
    "the model changes its input tokens in place, and with them the targets that it is scored on. "
    "Write `tokens = tokens % n`, and not `tokens %= n`, or clone them first"
)
CUTS = range(-16, 16)  # from the middle of a row; so one is at the end of any patch of up to 32 tokens
COMMONEST_IDS = 24  # of the real rows
MOST_LOGITS = 2**27  # at once: 512 MB, which holds a whole row of 2,048 positions with GPT-2's vocabulary


@torch.no_grad()
def plain_model(
    cfg: Any, vocab: int, bos: int, device: torch.device, trained: Trained | None, precision: str
) -> tuple[Any, Any]:
    """The run's own model and its phase, without fast kernels."""
    torch.manual_seed(cfg.seed)
    model = build_model(cfg, vocab, Kernels(precision), device).eval()
    model.bos = bos
    if trained:
        model.load_state_dict(trained.state)
        set_attributes(model, trained.attributes or {})
        return model, trained.phase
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


def positions_that_fit(model: Any) -> int:
    return min(model.cfg.seq_len, max(128, MOST_LOGITS // model.vocab))


class Trials:
    """Change a row from a cut near its middle on, and look at the logits before that cut."""

    def __init__(self, model: Any, phase: Any, tokens: Tensor, middle: int = 0) -> None:
        self.model = model
        self.phase = phase
        self.tokens = tokens
        self.middle = middle or tokens.size(1) // 2 | 1  # odd, so that it falls within any block that an edit pools
        self.near = self.compared_positions()
        self.expected = self.logits(tokens)

    def compared_positions(self) -> slice:
        return slice(max(0, self.middle - 128), self.middle + 128)  # a hundred trials of whole logits would be slow

    def logits(self, tokens: Tensor) -> Tensor:
        torch.manual_seed(0)  # in case an edit draws at random even in evaluation
        return self.model.logits_from(self.model(tokens, self.phase)[:, self.near], tokens[:, self.near])

    def moves_earlier_logits(self, changed: Tensor, cut: int) -> bool:
        early = slice(cut - self.near.start)
        found = self.logits(changed)[:, early]
        return not torch.allclose(found, self.expected[:, early], rtol=0, atol=1e-3, equal_nan=True)

    def sees_past(self, offset: int) -> bool:
        """The cut is that far from the middle."""
        cut = self.middle + offset
        if not 0 < cut < self.tokens.size(1):
            return False
        changed = torch.cat([self.tokens[:, :cut], (self.tokens[:, cut:] + 1) % self.model.vocab], 1)
        return self.moves_earlier_logits(changed, cut)

    def sees_past_position(self, cut: int) -> bool:
        return Trials(self.model, self.phase, self.tokens, cut).sees_past(0)

    def foresees(self, token: int) -> bool:
        changed = self.tokens.clone()
        changed[:, self.middle : self.middle + 1] = token
        return self.moves_earlier_logits(changed, self.middle)


class WholeRowTrials(Trials):
    """For an edit of the head that needs some history, as a cache of earlier chunks does."""

    def compared_positions(self) -> slice:
        return slice(0, positions_that_fit(self.model))


def confirmed(
    model: Any, phase: Any, trial: Callable[[Trials, int], bool], suspects: Iterable[int], kind: type[Trials] = Trials
) -> list[int]:
    """Those for which the trial is true in each of four rows. Rounding may tip a router's choice, but not so often."""
    left = list(suspects)
    for seed in range(4):
        if left:
            trials = kind(model, phase, with_repeats(random_row(model, model.cfg.seq_len, seed)))
            left = [suspect for suspect in left if trial(trials, suspect)]
    return left


def spread_cuts(length: int) -> list[int]:
    """A leak may be only in a row's first or last block, of any size."""
    distances = [3 * 2**power // 2 | 1 for power in range(length.bit_length())]  # 1, 3, 7, 13, 25 and so on
    near_the_ends = [distance for distance in distances if distance < length // 2]
    return [*near_the_ends, *(length - distance for distance in near_the_ends)]


def boundaries(model: Any, real_rows: Sequence[Tensor]) -> list[list[tuple[Tensor, int]]]:
    """For each kind of place beside a special token, such as the start of a reply: a few inputs, each with that cut."""
    special = set(special_ids(model))
    by_kind = defaultdict(list)
    for row in real_rows:
        tokens = row[:, :-1]
        marks = [token if token in special else None for token in tokens[0].tolist()]
        for cut, kind in enumerate(itertools.pairwise(marks), start=1):
            if kind != (None, None):
                by_kind[kind].append((tokens, cut))
    # From different rows, and not only at their starts.
    return [places[len(places) // 6 :: max(1, len(places) // 3)][:3] for places in by_kind.values()]


def sees_past_boundaries(model: Any, phase: Any, real_rows: Sequence[Tensor]) -> bool:
    """An edit may act only within replies, which can be too short for any fixed cut to fall in one."""
    for places in boundaries(model, real_rows):
        if sum(Trials(model, phase, tokens, cut).sees_past(0) for tokens, cut in places) >= 2:
            return True
    return False


@torch.no_grad()
def sees_later_tokens(model: Any, phase: Any, real_rows: Sequence[Tensor]) -> bool:
    if confirmed(model, phase, Trials.sees_past, CUTS):
        return True
    if confirmed(model, phase, Trials.sees_past_position, spread_cuts(model.cfg.seq_len)):
        return True
    end = positions_that_fit(model) - model.cfg.seq_len // 2  # from the middle
    late_cuts = [end - positions_that_fit(model) // 4, end - 4]
    if model.cfg.seq_len > 128 and confirmed(model, phase, Trials.sees_past, late_cuts, WholeRowTrials):
        return True
    if sum(Trials(model, phase, row[:, :-1]).sees_past(0) for row in real_rows) >= 2:
        return True
    return sees_past_boundaries(model, phase, real_rows)


@torch.no_grad()
def foreseen_ids(model: Any, phase: Any, real_rows: Sequence[Tensor]) -> list[int]:
    """Of the ids that may separate words, lines or turns: those that change the logits before them."""
    counts = Counter(token for row in real_rows for token in row[0].tolist())
    suspects = {*special_ids(model), *(token for token, _ in counts.most_common(COMMONEST_IDS))}
    return confirmed(model, phase, Trials.foresees, sorted(suspects))


@torch.no_grad()
def has_other_loss(model: Any, phase: Any, real_rows: Sequence[Tensor]) -> bool:
    """An edit may skip or cap the losses of ids that the small check's vocabulary lacks, such as a BOS."""
    special = torch.tensor(special_ids(model))[: model.cfg.seq_len]
    planted = random_row(model, model.cfg.seq_len + 1, seed=0)
    planted[0, 1 : 1 + len(special)] = special

    def differs(row: Tensor) -> bool:
        first = slice(positions_that_fit(model))
        tokens = row[:, :-1]
        logits = model.logits_from(model(tokens, phase)[:, first], tokens[:, first]).float()  # [1, targets, V]
        expected = F.cross_entropy(logits[0], row[0, 1:][first], reduction="none")[None]
        losses = evaluate(model, World(model.device), row.cpu(), 1, phase, 1)[:, first]  # as a validation does
        model.eval()
        return not torch.allclose(losses, expected, rtol=1e-3, atol=1e-3, equal_nan=True)

    return any(map(differs, [planted, *real_rows[:2]]))


@torch.no_grad()
def problem_in_real_text(model: Any, phase: Any, real_rows: Sequence[Tensor]) -> str:
    windows = windows_of(model, phase, real_rows)
    if windows.sees_other_rows():
        return SEES_OTHER_ROWS
    whole = model.cfg.seq_len
    if windows.length < whole and Windows(model, phase, real_rows, whole).sees_other_rows():
        return SEES_OTHER_ROWS
    return LOOKS_AHEAD if windows.sees_later_tokens() else ""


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
    if has_other_loss(model, phase, rows):
        return OTHER_LOSS
    return problem_in_real_text(model, phase, rows) if rows else ""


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
