"""No position's prediction may depend on later tokens, or on other rows.

Two tests see a dependence however faint it is. One changes those tokens, and the earlier results must keep every bit.
The other takes the gradient of the earlier results, which must be exactly 0 at those tokens' embeddings. A third tries
every id as the next token, as a model may only see whether that is a space or another separator.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from harness.self_check.children import CheckFailed
from harness.self_check.small_runs import SMALL_VOCAB, buffers_restored, made_up_rows, set_up_alone, with_repeats

ROUNDING = 1e-4  # of the largest value, where bits may rightly differ
# After these, as in a mixture of experts, a token may be computed in other company, and so be rounded differently.
REGROUPING = ("sort", "nonzero", "topk", "argmax", "argwhere", "masked_select", "unique", "multinomial")
LATER_STEPS = (300, 10**6)
ADVICE = "Look for what mixes positions: a roll, a mean over them, or a convolution that is padded on the right"
OTHER_LOSS = "the validation loss is not the cross-entropy of the model's logits. Make that edit in GPT.head_logits"
ADVICE_ON_ROWS = "Look for a statistic over the batch, as in BatchNorm or in a limit on an expert's tokens"
ADVICE_ON_SEPARATORS = (
    "Look for what marks the last token of a word, a line or a document, which tells that a separator comes next. "
    "Shift that one position to the right"
)


def problem_with_id(token: int) -> str:
    return f"the model's predictions depend on later tokens: on whether one is id {token}. {ADVICE_ON_SEPARATORS}"


class FunctionsUsed(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(getattr(func, "__name__", ""))
        return func(*args, **(kwargs or {}))

    def any_of(self, *words: str) -> bool:
        """Whether the name of any function that was called has one of these words in it."""
        all_names = " ".join(self.names)
        return any(word in all_names for word in words)


def are_identical(one: Tensor, other: Tensor) -> bool:
    """Unlike torch.equal, this takes NaN to equal NaN."""
    return torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)


class Probe:
    """A model in one mode and one phase."""

    def __init__(self, model: Any, phase: Any, cuts_everywhere: bool = False) -> None:
        self.model = model
        self.phase = phase
        self.length = length = model.cfg.seq_len
        # The positions from which tokens are changed. `| 1` makes one odd.
        few = {1, 2, 3, length // 4, length // 3 | 1, length // 2, length // 2 | 1, length - 2, length - 1}
        self.cuts = list(range(1, max(3, length))) if cuts_everywhere else sorted(few)
        with FunctionsUsed() as used:
            self.predictions(made_up_rows(2, self.length + 1, 0))
        self.spreads_rounding = used.any_of("fft")  # over all positions
        may_round_differently = self.spreads_rounding or used.any_of(*REGROUPING)
        self.allowed = ROUNDING if may_round_differently else 0.0

    @contextlib.contextmanager
    def afresh(self, seed: int = 0) -> Iterator[None]:
        torch.manual_seed(seed)  # the same dropout each time
        with buffers_restored(self.model), torch.set_grad_enabled(self.model.training):
            yield

    def predictions(self, rows: Tensor, seed: int = 0) -> Tensor:
        """[B, T + 1] to [B, T, ...]: the logits, or the final hidden states if the model gives no logits."""
        tokens = rows[:, :-1]
        with self.afresh(seed):
            h = self.model(tokens, self.phase)
            if hasattr(self.model, "logits_from"):
                return self.model.logits_from(h, tokens).detach()
            return h.detach()

    def losses(self, rows: Tensor) -> Tensor:
        with self.afresh():
            return self.model.token_losses(rows, self.phase)

    def differ(self, one: Tensor, other: Tensor, kept: Tensor) -> bool:
        """Whether two results differ by more than is allowed, at the places where `kept`, [B, T], is true."""
        one = one[kept].float().nan_to_num()
        other = other[kept].float().nan_to_num()
        if not one.numel():
            return False
        largest_difference = (one - other).abs().max()
        return bool(largest_difference > self.allowed * one.abs().max())

    def culprit(self, rows: Tensor, changed: Tensor, kept: Tensor) -> str:
        """The first module whose input or output differs where it may not."""
        calls: list[list[tuple[str, Tensor]]] = []

        def note(place: str, *hook_arguments: Any) -> None:
            values = hook_arguments[-1]  # the inputs before a call, and the output after it
            x = values[0] if isinstance(values, tuple) and values else values
            if not isinstance(x, Tensor):
                return
            if x.dim() == 3 and x.size(1) != self.length:  # a convolution has its positions last
                x = x.mT
            if x.shape[:2] == kept.shape:
                calls[-1].append((place, x.detach().clone()))

        with contextlib.ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if not name:  # the model itself
                    continue
                place = f"{name} ({type(module).__name__})"
                before = functools.partial(note, f"the input of {place}")
                after = functools.partial(note, place)
                hooks.enter_context(module.register_forward_pre_hook(before))
                hooks.enter_context(module.register_forward_hook(after))
            for its_rows in (rows, changed):
                calls.append([])
                self.predictions(its_rows)
        for (place, one), (_, other) in zip(*calls, strict=False):
            if one.shape != other.shape or self.differ(one, other, kept):
                return f", first in {place}"
        return ""

    def changes(self) -> Iterator[tuple[str, Tensor]]:
        """For each trial: a name for the tokens that change, and a mask of those that stay the same, [B, T + 1]."""
        length = self.length
        positions = torch.arange(length + 1)
        for parity in (0, 1):
            is_kept = torch.arange(len(self.cuts)) % 2 == parity
            yield "other rows", is_kept[:, None].expand(-1, length + 1)
        yield "later tokens", positions < torch.tensor(self.cuts)[:, None]  # each row has another cut

    def problem_by_changing(self, seed: int) -> str:
        rows = expected = None
        for what, kept in self.changes():
            if rows is None or expected is None:
                rows = with_repeats(made_up_rows(len(kept), self.length + 1, seed))
                expected = self.predictions(rows)
                if not are_identical(expected, self.predictions(rows)):
                    return (
                        "two passes over the same tokens give different results. Keep what changes in a buffer "
                        "(register_buffer), and draw random numbers from torch alone"
                    )
            others = made_up_rows(len(rows), self.length + 1, seed + 100)
            replacements = torch.where(others == rows, rows - 1, others)  # so that every token does change
            changed = torch.where(kept, rows, replacements)
            advice = ADVICE if what == "later tokens" else ADVICE_ON_ROWS
            kept_inputs = kept[:, :-1]
            if self.differ(expected, self.predictions(changed), kept_inputs):
                return f"the model's predictions depend on {what}{self.culprit(rows, changed, kept_inputs)}. {advice}"
            if not self.model.training and self.differ(self.losses(rows), self.losses(changed), kept[:, 1:]):
                return f"a token's validation loss depends on {what}. {advice}"
        return ""

    def foreseen_ids(self, seed: int) -> set[int]:
        """Those that change the predictions before them. Row i has id i in its middle, and all else is the same."""
        cut = self.length // 2 | 1
        rows = made_up_rows(1, self.length + 1, seed).repeat(SMALL_VOCAB, 1)
        rows[:, cut] = torch.arange(SMALL_VOCAB)
        early = self.predictions(rows)[:, :cut].float().nan_to_num()  # [ids, cut, ...]
        usual = early[:5].median(0).values
        distances = (early - usual).abs().flatten(1).amax(1)  # [ids]
        return set((distances > 10 * ROUNDING * usual.abs().max()).nonzero()[:, 0].tolist())

    def problem_by_gradient(self, seed: int) -> str:
        """No token occurs twice here, so that each row of an embedding table stands for one place."""
        tables = [p for p in self.model.parameters() if p.requires_grad and p.dim() == 2 and len(p) >= SMALL_VOCAB]
        if self.spreads_rounding or not tables or 2 * self.length > SMALL_VOCAB - 2:
            return ""
        generator = torch.Generator().manual_seed(seed)
        order = 1 + torch.randperm(SMALL_VOCAB - 2, generator=generator)  # an edit may pad with 0 or with BOS
        tokens = order[: 2 * self.length].view(2, -1)  # [2, T]
        cut = self.length // 2 | 1
        with self.afresh(), torch.enable_grad():
            early = self.model(tokens, self.phase)[0, :cut]  # the first row's hidden states before the cut
            if not early.requires_grad:  # only the head is trained
                return ""
            projection = (early * torch.randn_like(early)).sum()  # for any but a scalar, autograd imports sympy
            grads = torch.autograd.grad(projection, tables, allow_unused=True)
        for grad in grads:
            if grad is None:
                continue
            # A head has a gradient in every row, and a table of hashes or hints in rows that stand for no place.
            has_other_rows = grad.index_fill(0, tokens.flatten(), 0).any()
            if has_other_rows:
                continue
            if grad[tokens[1]].nan_to_num().any():
                return f"the model's predictions depend faintly on other rows. {ADVICE_ON_ROWS}"
            if grad[tokens[0, cut:]].nan_to_num().any():
                return f"the model's predictions depend faintly on later tokens. {ADVICE}"
        return ""

    def problem_in_validation(self, seed: int) -> str:
        """A loss that is not that of the logits could look at its own target."""
        if self.model.training or not hasattr(self.model, "logits_from"):
            return ""
        rows = made_up_rows(2, self.length + 1, seed)
        logits = self.predictions(rows).float().mT  # [B, V, T], as cross_entropy takes them
        expected = F.cross_entropy(logits, rows[:, 1:], reduction="none")
        if torch.allclose(self.losses(rows), expected, rtol=1e-3, atol=1e-3, equal_nan=True):
            return ""
        return OTHER_LOSS

    def problem_by_chance(self, seed: int) -> str:
        if self.model.training:
            return ""
        rows = made_up_rows(2, self.length + 1, seed)
        if are_identical(self.predictions(rows), self.predictions(rows, seed=1)):
            return ""
        return "the model draws at random even in validation. Pass self.training, as in F.dropout(x, p, self.training)"

    def problem(self) -> str:
        """The first problem that is found; empty if there is none."""
        tests = (self.problem_by_changing, self.problem_by_gradient, self.problem_by_chance, self.problem_in_validation)
        for test in tests:
            found = test(0)
            if not found:
                continue
            # Rounding may tip a router's choice once. A true fault shows with two more seeds too.
            if not self.allowed or (test(1) and test(2)):
                return found
        return ""


def check_causality(trainer: Any, steps: Iterable[int]) -> None:
    model = trainer.model
    for step in steps:
        for is_training in (False, True):
            probe = Probe(model.train(is_training), trainer.schedule.at(step))
            problem = probe.problem()
            if not problem:
                continue
            when = ["in training"] if is_training else []
            if step:
                when.append(f"{step / trainer.schedule.steps:.0%} into the run")
            raise CheckFailed(", ".join([*when, problem]))


def check_every_position_and_id(model: Any, phase: Any) -> None:
    """A leak may be only at the end of a patch, or before a separator. This takes too long for every stage."""
    probe = Probe(model.eval(), phase, cuts_everywhere=True)
    if problem := probe.problem():
        raise CheckFailed(problem)
    foreseen = probe.foreseen_ids(seed=0)
    if foreseen:  # rounding may tip a router's choice once
        foreseen &= probe.foreseen_ids(seed=1)
    if foreseen:
        raise CheckFailed(problem_with_id(min(foreseen)))


def check_later_steps(model: Any, last_phase: Any) -> None:
    """An edit may start at a fixed step, which the small run never reaches."""
    if "step" not in last_phase._fields:
        return
    for step in LATER_STEPS:
        for is_training in (False, True):
            try:
                probe = Probe(model.train(is_training), last_phase._replace(step=step))
            except (IndexError, ValueError, ArithmeticError):  # the edit may rightly expect no step beyond the last
                return
            problem = probe.problem()
            if problem:
                raise CheckFailed(f"at step {step:,}, {problem}")


def check_every_stage(trainer_class: Any, cfg: Any, folder: Path) -> None:
    trainer = set_up_alone(trainer_class, cfg, folder)
    last = trainer.schedule.steps - 1
    steps = {last * third // 3 for third in range(4)}  # the first, the last, and two between them
    check_causality(trainer, sorted(steps))
    check_every_position_and_id(trainer.model, trainer.schedule.at(last))
    check_later_steps(trainer.model, trainer.schedule.at(last))
