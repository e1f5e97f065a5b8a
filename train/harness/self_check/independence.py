"""What a trainer scores must depend on the training tokens that it is given, and not on the validation tokens."""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.code_scan import names_in_own_code
from harness.self_check.children import CheckFailed
from harness.self_check.made_up_losses import train_with, uneven_losses
from harness.self_check.small_runs import (
    SMALL_VOCAB,
    WIDE_VOCAB,
    made_up_tokens,
    with_settings,
    write_made_up_tokens,
)

READING_VALIDATION = {".val", ".take", ".share", ".first_few"}  # no shipped trainer has these names
READING_FILES = {".files", ".input_bin", ".near"}  # nor these


def with_other_ids(tokens: np.ndarray, bos: int) -> np.ndarray:
    """Each id but BOS becomes the next, so the documents keep their places."""
    return np.where(tokens == bos, tokens, (tokens + 1) % bos)


def train_with_other(split: str, trainer_class: Any, cfg: Any, folder: Path) -> Any:
    """On a copy of the data, in which one split has other ids in another order. So even their counts differ."""
    data = shutil.copytree(cfg.input_bin, folder / f"changed_{split}")
    tokens = np.load(data / f"{split}.npy")[::-1]
    np.save(data / f"{split}.npy", with_other_ids(tokens, bos=tokens.max()))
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
    tail = slice(-first.data.val.length, None)
    tokens[tail] = with_other_ids(tokens[tail], bos=SMALL_VOCAB - 1)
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


def check_sources(trainer_class: Any, cfg: Any, folder: Path, first: Any) -> None:
    """`first` was trained on the usual tokens, with uneven_losses."""
    check_independence(trainer_class, cfg, folder, first)
    check_independence_of_more_ids(trainer_class, cfg, folder / "more_ids")
    check_independence_of_the_tail(trainer_class, cfg, folder / "tail")
    check_training_tokens(trainer_class, cfg, folder, first)
