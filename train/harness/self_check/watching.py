"""Watch a real run for steps on validation rows. The small check ends before one that comes only now and then."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from harness.errors import WrongLoss
from harness.validation import sums_of_state


def row_hashes(rows: Tensor) -> set[int]:
    return {hash(row.tobytes()) for row in rows.cpu().long().numpy()}


class ValidationWatch:
    """Such a step is harmless if it is undone before the next other step, and before the next validation."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.batch: Tensor | None = None  # the loader's latest
        self.state_before: dict[str, float] | None = None  # the last steps, if they were on validation rows
        self.has_learned = False
        trainer.engine.before_gradients = self.before_gradients

    @functools.cached_property
    def validation_hashes(self) -> set[int]:
        trainer = self.trainer
        hashes: set[int] = set()
        for rows in (trainer.untouched_val_rows, *trainer.extra_val_rows):
            for index in range(len(rows)):
                hashes |= row_hashes(rows.take([index]))
        return hashes

    def note_batch(self, batch: Tensor) -> Tensor:
        self.batch = batch
        return batch

    def has_validation_rows(self, rows: Tensor) -> bool:
        """The loader's own rows do not count, as any corpus has stray repeats."""
        if self.batch is None or rows is self.batch:
            return False
        others = row_hashes(rows) - row_hashes(self.batch)
        return bool(others and others & self.validation_hashes)

    def before_gradients(self, rows: Tensor) -> None:
        if self.has_validation_rows(rows):
            self.state_before = self.state_before or sums_of_state(self.trainer.model)
        else:
            self.compare_state()

    def compare_state(self) -> None:
        if self.state_before and sums_of_state(self.trainer.model) != self.state_before:
            self.has_learned = True
        self.state_before = None

    def refuse_learning(self) -> None:
        """Every rank calls this before anything is scored or saved."""
        self.compare_state()
        (has_learned,) = self.trainer.world.agree(self.has_learned)
        if has_learned:
            raise WrongLoss(
                "it takes steps on validation rows, so the model learns from them. Hold some training rows out for "
                "those steps, or restore the weights and the optimizer's state straight after each"
            )
