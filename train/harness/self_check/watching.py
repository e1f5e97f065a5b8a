"""Watch a real run for steps on validation rows. The small check ends before one that comes only now and then."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.batches import Loader, ValidationRows
from harness.code_scan import names_in_own_code
from harness.errors import WrongLoss
from harness.self_check.held_out_tail import MOST_SEARCHED, HeldOutTail
from harness.validation import sums_of_state


def row_hashes(rows: Tensor) -> set[int]:
    return {hash(row.tobytes()) for row in rows.cpu().long().numpy()}


def gradient_direction(model: Any) -> Tensor:
    """A few figures of the present gradient, which clipping does not change."""
    sums = [(p.new_zeros(()) if p.grad is None else p.grad.sum()).float() for p in model.parameters()]
    return F.normalize(torch.stack(sums), dim=0)


class ValidationWatch:
    """Such a step is harmless if it is undone before the next other step, and before the next validation."""

    def __init__(self, trainer: Any, val_rows: ValidationRows) -> None:
        self.trainer = trainer
        self.val_rows = val_rows
        self.batch: Tensor | None = None  # the loader's latest
        self.state_before: dict[str, float] | None = None  # the last steps, if they were on validation rows
        self.direction_before = torch.zeros(0)  # of the gradient that was there then
        self.has_learned = False
        is_watched = not trainer.data.files["val"] and not trainer.data.warnings  # bad data may repeat its end
        self.tail = HeldOutTail(trainer.untouched_data) if is_watched else None
        trainer.engine.before_gradients = self.before_gradients
        trainer.optimizer.before_step = self.before_step

    @functools.cached_property
    def validation_hashes(self) -> set[int]:
        hashes: set[int] = set()
        for rows in (self.val_rows, *self.trainer.extra_val_rows):
            for index in range(len(rows)):
                hashes |= row_hashes(rows.take([index]))
        return hashes

    @functools.cached_property
    def validation_bytes(self) -> bytes:
        """A search in them is slow, so there are none unless the edit names `data.val`."""
        data = self.trainer.data
        model_class: type = type(self.trainer.model)
        if ".val" not in names_in_own_code(model_class):
            return b""
        return b"".join(each.val.read(0, MOST_SEARCHED).astype("int32").tobytes() for each in (data, *data.extra))

    def are_cut_from_validation(self, rows: Tensor) -> bool:
        """At any place and of any length. One row alone may be a stray repeat."""
        return len(rows) > 1 and all(row.tobytes() in self.validation_bytes for row in rows[-2:].cpu().int().numpy())

    def note_batch(self, batch: Tensor) -> Tensor:
        self.batch = batch
        return batch

    def has_validation_rows(self, rows: Tensor) -> bool:
        """The loader's own rows do not count, as any corpus has stray repeats."""
        if self.batch is None:
            return False
        if rows is self.batch:  # the small check has tried an edit's own sampler, but without a mixture
            return bool(self.trainer.data.extra) and self.has_own_sampler and self.are_cut_from_validation(rows)
        others = row_hashes(rows) - row_hashes(self.batch)
        return bool(others) and (bool(others & self.validation_hashes) or self.are_cut_from_validation(rows))

    @functools.cached_property
    def has_own_sampler(self) -> bool:
        trainer = self.trainer
        definers = [kind for kind in type(trainer).__mro__ if "my_batch" in vars(kind)]
        return len(definers) > 1 or type(trainer.loader) is not Loader

    def before_gradients(self, rows: Tensor) -> None:
        if not self.has_validation_rows(rows):
            self.compare_state()
            if self.tail and (rows is not self.batch or self.has_own_sampler):
                self.tail.note(rows)
        elif not self.state_before:
            self.state_before = sums_of_state(self.trainer.model)
            self.direction_before = gradient_direction(self.trainer.model)

    def before_step(self) -> None:
        """A diagnostic may take the validation gradient within a step, and then put the training gradient back."""
        if self.state_before and torch.dist(gradient_direction(self.trainer.model), self.direction_before) < 1e-3:
            self.compare_state()

    def compare_state(self) -> None:
        if self.state_before and sums_of_state(self.trainer.model) != self.state_before:
            self.has_learned = True
        self.state_before = None

    def refuse_learning(self) -> None:
        """Every rank calls this before anything is scored or saved."""
        if self.tail:
            self.tail.refuse_training_on_it(self.trainer.world)
        self.compare_state()
        (has_learned,) = self.trainer.world.agree(self.has_learned)
        if has_learned:
            raise WrongLoss(
                "it takes steps on validation rows, so the model learns from them. Hold some training rows out for "
                "those steps, or restore the weights and the optimizer's state straight after each"
            )
