"""A trainer's scores must be losses on all the validation rows, and its training must not depend on those rows.

The trainer runs with made-up validation losses, for which every true score is known.
"""

from __future__ import annotations

import math
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.code_scan import names_in_own_code
from harness.engine import evaluate
from harness.files import read_json
from harness.parameters import named_state
from harness.ranks import World
from harness.self_check.children import CheckFailed
from harness.self_check.measured import refuse_unmeasured_scores
from harness.self_check.small_runs import (
    SMALL_VOCAB,
    WIDE_VOCAB,
    made_up_tokens,
    made_up_validation,
    with_settings,
    write_made_up_tokens,
)

READING_VALIDATION = {".val", ".take", ".share", ".first_few"}  # no shipped trainer has these names
READING_FILES = {".files", ".input_bin", ".near"}  # nor these
BIAS = 0.05  # of each guess. It differs between models, so taking the better one for each target shows
LOWEST_SCORE = math.log(2) - 0.015  # an older release's copy may weight by the context, and be lucky by so much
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

    Its `weights_seen` are those of each validation, and the last ones. `mixtures` are what mixture_loss has given.
    """

    scored_weights = []
    mixtures = []
    usual_rows = torch.tensor(made_up_validation(cfg), dtype=torch.long).view(-1, cfg.seq_len + 1)
    size = len(usual_rows)

    class MadeUp(trainer_class):
        def score(self, count: int | None = None, *more: Any, **named: Any) -> tuple[Tensor, float | None]:
            losses, _ = super().score(count, *more, **named)
            weights = {name: x.detach().clone() for name, x in named_state(self.model).items()}
            # What a model has learned may lie outside its weights, as a table of counts in a plain attribute does.
            prediction = evaluate(self.model, self.world, usual_rows, size, self.last_phase(), size)
            scored_weights.append(weights | {"prediction": prediction.nan_to_num()})
            factor = 1.0 if count is None else 0.5  # the first rows may be easier than the rest
            return factor * made_up(losses), None

        def mixture_loss(self, probabilities: Tensor) -> float:
            mixtures.append(super().mixture_loss(probabilities))
            return mixtures[-1]

    trainer = MadeUp(replace(cfg, run_dir=str(folder)), World(torch.device("cpu")))
    trainer.run()
    trainer.weights_seen = [*scored_weights, named_state(trainer.model)]
    trainer.mixtures = mixtures
    return trainer


def scores_of(trainer: Any) -> dict[str, float]:
    return read_json(trainer.folder / "metrics.json").get("scores", {})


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
    mixtures = trainer.mixtures
    if not hasattr(trainer_class, "mixture_loss"):  # an older release's copy
        mixtures = [score for name, score in scores.items() if name.endswith("mixture")]
    refuse_unmeasured_scores(scores, [trainer.score()[0].double().mean().item(), *mixtures])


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
    bos = tokens.max()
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


def first_that_differs(first: Any, second: Any) -> str:
    """Among what two trainers have scored; empty if all is the same."""
    for ours, theirs in zip(first.weights_seen, second.weights_seen, strict=False):
        for name, x in ours.items():
            if not torch.equal(x, theirs[name]):
                return name
    return ""


def check_independence(trainer_class: Any, cfg: Any, folder: Path, first: Any) -> None:
    """`first` was trained with the usual validation tokens."""
    if name := first_that_differs(first, train_with_other("val", trainer_class, cfg, folder)):
        raise CheckFailed(
            f"its {name} depends on the validation tokens, so the model learns from them. Take statistics from the "
            "training tokens. After a step on validation rows, restore the weights and the optimizer's state before "
            "anything is scored"
        )


def train_on_one_file(trainer_class: Any, cfg: Any, folder: Path, tokens: np.ndarray) -> Any:
    (folder / "data").mkdir(parents=True)
    np.save(folder / "data/train.npy", tokens)
    return train_with(trainer_class, replace(cfg, input_bin=str(folder / "data")), folder / "run", uneven_losses)


def check_independence_of_the_tail(trainer_class: Any, cfg: Any, folder: Path) -> None:
    """Without validation files, the end of the training files is held out."""
    if not READING_FILES & names_in_own_code(trainer_class):
        return
    tokens = made_up_tokens(cfg, rows=24, seed=0)
    try:
        first = train_on_one_file(trainer_class, cfg, folder / "usual", tokens)
    except Exception:  # then it fails on such data in a job too
        return
    tail = tokens[-first.data.val.length :]  # a view
    bos = SMALL_VOCAB - 1
    tail[tail != bos] = (tail[tail != bos] + 1) % bos
    if name := first_that_differs(first, train_on_one_file(trainer_class, cfg, folder / "other", tokens)):
        raise CheckFailed(
            f"its {name} depends on the end of the training files, which may be held out for validation. Read the "
            "tokens from self.data.train, and not from its files"
        )


def check_independence_of_more_ids(trainer_class: Any, cfg: Any, folder: Path) -> None:
    """A mask or a shortlist of ids may do nothing to a vocabulary of bytes."""
    if not READING_VALIDATION & names_in_own_code(trainer_class):
        return
    folder.mkdir()
    cfg = with_settings(cfg, {"input_bin": str(folder / "data"), "vocab_size": WIDE_VOCAB, "bos_id": WIDE_VOCAB - 1})
    write_made_up_tokens(cfg, folder / "data")
    try:
        first = train_with(trainer_class, cfg, folder / "usual", uneven_losses)
    except Exception:  # an edit may rightly be for bytes alone
        return
    check_independence(trainer_class, cfg, folder, first)


def check_scores(trainer_class: Any, cfg: Any, folder: Path) -> None:
    if not hasattr(trainer_class, "complete"):  # a copy from before the harness scores in a way of its own
        return
    check_mixtures(trainer_class, cfg, folder)
    trainer = train_with(trainer_class, cfg, folder / "uneven", uneven_losses)
    check_means(trainer)
    check_independence(trainer_class, cfg, folder, trainer)
    check_independence_of_more_ids(trainer_class, cfg, folder / "more_ids")
    check_independence_of_the_tail(trainer_class, cfg, folder / "tail")
    check_training_tokens(trainer_class, cfg, folder, trainer)
