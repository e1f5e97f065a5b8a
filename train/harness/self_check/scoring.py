"""A trainer's scores must be losses on all the validation rows, and its training must not depend on those rows.

The trainer runs with made-up validation losses, for which every true score is known.
"""

from __future__ import annotations

import itertools
import math
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.files import read_json
from harness.parameters import named_state
from harness.ranks import World
from harness.self_check.children import CheckFailed
from harness.self_check.measured import refuse_unmeasured_scores
from harness.self_check.small_runs import SMALL_VOCAB

GOLDEN_RATIO = 1.618034
BIAS = 0.05  # of each guess. It differs between models, so taking the better one for each target shows
LOWEST_SCORE = math.log(2) - 0.015  # a mixture whose weights depend on the context may be lucky by so much
RARE_TARGET = 16.0  # a loss. Its probability, 1e-7, shows an epsilon that would matter over a real vocabulary


def guessed_losses(like: Tensor, generator: torch.Generator) -> Tensor:
    """Of each two targets, one has the probability p and the other 1 - p. No true mixture scores below log 2."""
    pairs = (like.numel() + 1) // 2
    bias = BIAS * torch.randn(pairs, generator=generator).sign()
    probabilities = torch.stack([0.5 + bias, 0.5 - bias], dim=1)  # [pairs, 2]
    return -probabilities.flatten()[: like.numel()].log().view_as(like)


def uneven_losses(like: Tensor) -> Tensor:
    """Always the same, so every mixture has their mean. They rise with the row and the position, so no part has."""
    rows, length = like.shape
    losses = 1 + torch.linspace(0, 1, rows)[:, None] + torch.linspace(0, 1, length) ** 2
    losses.view(-1)[::64] = RARE_TARGET
    return losses


def train_with(trainer_class: Any, cfg: Any, folder: Path, made_up: Callable[[Tensor], Tensor]) -> Any:
    """The trainer after a run in which `made_up` has replaced its validation losses.

    Its `weights_seen` are those of each validation, and the last ones. `mixed` has each mixture's probabilities.
    """

    scored_weights = []
    mixed = []

    class MadeUp(trainer_class):
        def score(self, count: int | None = None, *more: Any, **named: Any) -> tuple[Tensor, float | None]:
            losses, _ = super().score(count, *more, **named)
            scored_weights.append({name: x.detach().clone() for name, x in named_state(self.model).items()})
            factor = 1.0 if count is None else 0.5  # the first rows may be easier than the rest
            return factor * made_up(losses), None

        def mixture_loss(self, probabilities: Tensor) -> float:
            mixed.append(probabilities.flatten().clone())
            return super().mixture_loss(probabilities)

    trainer = MadeUp(replace(cfg, run_dir=str(folder)), World(torch.device("cpu")))
    trainer.run()
    trainer.weights_seen = [*scored_weights, named_state(trainer.model)]
    trainer.mixed = mixed
    return trainer


def scores_of(trainer: Any) -> dict[str, float]:
    return read_json(trainer.folder / "metrics.json").get("scores", {})


def place_in(values: Tensor, cfg: Any) -> int:
    return max(0, values.numel() - 3 * cfg.seq_len // 2)


def train_with_one_target(trainer_class: Any, cfg: Any, folder: Path, is_flipped: bool) -> Any:
    """Each model gives one target a probability p of its own, or flipped 1 - p.

    The very last target gets the other of the two, so that the model's mean loss stays. The first lies in the row
    before, or the two would cancel in weights that come from a window of losses, or from their row.
    """
    generator = torch.Generator().manual_seed(0)
    numbers = itertools.count()

    def made_up(like: Tensor) -> Tensor:
        p = 0.1 + 0.8 * (next(numbers) * GOLDEN_RATIO % 1)  # so that any few differ widely
        losses = guessed_losses(like, generator)
        losses.view(-1)[[place_in(losses, cfg), -1]] = -torch.tensor([1 - p, p] if is_flipped else [p, 1 - p]).log()
        return losses

    return train_with(trainer_class, cfg, folder / f"flipped_{is_flipped}", made_up)


def check_mixture_weights(trainer_class: Any, cfg: Any, folder: Path) -> None:
    """The two runs are like the two values of a target. A true mixture's probabilities of them sum to 1."""
    first, second = (train_with_one_target(trainer_class, cfg, folder, is_flipped) for is_flipped in (False, True))
    sums = [(one + other)[place_in(one, cfg)] for one, other in zip(first.mixed, second.mixed, strict=False)]
    if any(total < 0.99 for total in sums):
        raise CheckFailed(
            "its mixture's probabilities sum to less than 1 over the vocabulary, so its score is too high. Average "
            "the members' probabilities, and not their logarithms"
        )
    if any(total > 1.01 for total in sums):
        raise CheckFailed(
            "its mixture looks at the target: a member weighs more where it has given the right token a higher "
            "probability. The weights at a position may depend only on the losses before it"
        )


def mixed_at_last_target(trainer_class: Any, cfg: Any, folder: Path, place: int, token: int) -> list[float]:
    """Each mixture's probability of the last target, if that is `token`. It lies at `place` in the validation file."""
    data = shutil.copytree(cfg.input_bin, folder / f"ending_in_{token}/data")
    tokens = np.load(data / "val.npy")
    tokens[place] = token
    np.save(data / "val.npy", tokens)
    trainer = train_with_one_target(trainer_class, replace(cfg, input_bin=str(data)), data.parent, is_flipped=False)
    return [float(probabilities[-1]) for probabilities in trainer.mixed]


def check_target_ids(trainer_class: Any, cfg: Any, folder: Path, val_rows: Any) -> None:
    """The last target is no input. So if the members' losses stay, its id changes nothing in a true mixture."""
    bos = SMALL_VOCAB - 1
    if val_rows.take([len(val_rows) - 1])[0, -1] == bos:  # another id there would pack the rows otherwise
        return
    _, stop = val_rows.spans[-1][-1]
    # Weights may be fitted on the training tokens or on their held-out end, so one id is common in both, and one rare.
    train = np.load(Path(cfg.input_bin, "train.npy"))
    counts = np.bincount(np.concatenate([train, *[train[-cfg.seq_len :]] * 8]), minlength=SMALL_VOCAB)[:bos]
    ids = (int(counts.argmax()), int(counts.argmin()))
    common, rare = (mixed_at_last_target(trainer_class, cfg, folder, stop - 1, token) for token in ids)
    if not np.allclose(common, rare, rtol=1e-5, equal_nan=True):  # check_means names the cause of a NaN
        raise CheckFailed(
            "its mixture's weights depend on the target's id, so its probabilities do not sum to 1 over the "
            "vocabulary. Look them up by the inputs, rows[:, :-1], and not by the targets, rows[:, 1:]"
        )


def with_two_members(trainer_class: Any) -> Any:
    """The trainer with a shorter average. An error in the weights' sum may fade as the members grow in number."""

    class Shorter(trainer_class.schedule_class):
        def __init__(self, *arguments: Any, **named: Any) -> None:
            super().__init__(*arguments, **named)
            self.averaged: list[int] = self.averaged[-2:]

    class TwoMembers(trainer_class):
        schedule_class = Shorter

    return TwoMembers


def check_mixtures(trainer_class: Any, cfg: Any, folder: Path) -> None:
    generator = torch.Generator().manual_seed(0)
    trainer = train_with(trainer_class, cfg, folder / "guessed", lambda like: guessed_losses(like, generator))
    for name, score in scores_of(trainer).items():
        if score < LOWEST_SCORE:
            raise CheckFailed(
                f"its score {name} is lower than the model's losses allow. Look for a validation on only some of "
                "the rows, for a mixture whose weights do not sum to 1, or for one that looks at the target"
            )
    # Here every single model has one loss, so any other score shows now, and not at the run's end.
    scores = scores_of(trainer)
    by_name = [score for name, score in scores.items() if name.endswith("mixture")]  # as an older release's copy has
    mixtures = getattr(trainer, "mixtures", by_name)
    refuse_unmeasured_scores(scores, [trainer.score()[0].double().mean().item(), *mixtures])
    if not trainer.mixed:
        return
    check_mixture_weights(trainer_class, cfg, folder)
    check_target_ids(trainer_class, cfg, folder, trainer.val_rows)
    if len(trainer.schedule.averaged) > 2:
        check_means(train_with(with_two_members(trainer_class), cfg, folder / "two_members", uneven_losses))


def check_means(trainer: Any) -> None:
    expected = trainer.score()[0].mean().item()
    for name, score in scores_of(trainer).items():
        if math.isnan(score):
            raise CheckFailed(
                f"its score {name} is NaN after {trainer.progress.step} steps. If it begins at a fixed step, make that "
                "a field of Config, and lower it in Config.for_the_self_check"
            )
        if not math.isclose(score, expected, rel_tol=1e-3):
            raise CheckFailed(
                f"its score {name} is neither a mean of all that self.score() gives, nor a mixture of such losses "
                "with weights that sum to 1. Add no epsilon to a probability. The lowest score is the run's result, "
                "so pass any other figure to self.complete as a keyword"
            )


def train_with_other(split: str, trainer_class: Any, cfg: Any, folder: Path) -> Any:
    """On a copy of the data, in which one split has other ids in another order. So even their counts differ."""
    data = shutil.copytree(cfg.input_bin, folder / f"changed_{split}")
    tokens = np.load(data / f"{split}.npy")[::-1]
    bos = SMALL_VOCAB - 1
    np.save(data / f"{split}.npy", np.where(tokens == bos, tokens, (tokens + 1) % bos))
    return train_with(trainer_class, replace(cfg, input_bin=str(data)), folder / f"other_{split}", uneven_losses)


def check_training_tokens(trainer_class: Any, cfg: Any, folder: Path, first: Any) -> None:
    """`first` was trained on the usual tokens."""
    second = train_with_other("train", trainer_class, cfg, folder)
    theirs = second.weights_seen[-1]
    if all(torch.equal(x, theirs[name]) for name, x in first.weights_seen[-1].items()):
        raise CheckFailed(
            "its weights do not depend on the training tokens that it is given, and only those are checked for "
            "validation text. Read them from self.data.train or self.loader, and not from a path"
        )


def check_independence(trainer_class: Any, cfg: Any, folder: Path, first: Any) -> None:
    """`first` was trained with the usual validation tokens."""
    second = train_with_other("val", trainer_class, cfg, folder)
    for ours, theirs in zip(first.weights_seen, second.weights_seen, strict=False):
        for name, x in ours.items():
            if not torch.equal(x, theirs[name]):
                raise CheckFailed(
                    f"its {name} depends on the validation tokens, so the model learns from them. Take statistics "
                    "from the training tokens. After a step on validation rows, restore the weights and the "
                    "optimizer's state before anything is scored"
                )


def check_scores(trainer_class: Any, cfg: Any, folder: Path) -> None:
    if not hasattr(trainer_class, "complete"):  # a copy from before the harness scores in a way of its own
        return
    check_mixtures(trainer_class, cfg, folder)
    trainer = train_with(trainer_class, cfg, folder / "uneven", uneven_losses)
    check_means(trainer)
    check_independence(trainer_class, cfg, folder, trainer)
    check_training_tokens(trainer_class, cfg, folder, trainer)
