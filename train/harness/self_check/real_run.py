"""What is checked while an edited trainer runs. BaseTrainer calls each method at its point, on every rank."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from harness.batches import ValidationRows
from harness.final_weights import FinalWeights
from harness.fixed_weights import refuse_false_mixture
from harness.result_checks import refuse_other_weights, refuse_unsaved_result
from harness.self_check.full_size import refuse_wrong_model
from harness.self_check.measured import (
    refuse_other_targets,
    refuse_partial_mixture,
    refuse_unmeasured,
    refuse_unmeasured_scores,
)
from harness.self_check.watching import ValidationWatch
from harness.timing import PASSES
from harness.validation import refuse_other_rows


class RunChecks:
    def __init__(self, trainer: Any, is_real: bool) -> None:
        """If the run is not real, its model and its steps are checked elsewhere, as in the self-check's small run."""
        self.trainer = trainer
        self.is_real = is_real
        self.val_rows = ValidationRows(trainer.cfg, trainer.untouched_data)  # a copy that no edit has changed
        self.watch: ValidationWatch | None = None
        self.measured: list[float] = []  # the losses on all the validation rows since the last row of history
        self.mixtures: list[float] = []  # what mixture_loss has given

    @PASSES.off_the_clock()
    def check_model(self, trained: Any = None) -> None:
        trainer = self.trainer
        if self.is_real:
            some = self.val_rows.first_few()
            refuse_wrong_model(trainer.cfg, trainer.data.vocab, trainer.data.bos, trainer.world, some, trained)

    def after_set_up(self) -> None:
        refuse_other_rows(self.trainer, self.val_rows)
        if self.is_real:
            refuse_other_targets(self.trainer.val_rows)
            self.watch = ValidationWatch(self.trainer, self.val_rows)

    def watched(self, batches: Iterator[Tensor]) -> Iterator[Tensor]:
        return map(self.watch.note_batch, batches) if self.watch else batches

    def refuse_learning(self) -> None:
        """Before anything is scored or saved. A resume would not know of a step on validation rows."""
        if self.watch:
            self.watch.refuse_learning()

    def note_validation(self, losses: Tensor) -> None:
        if self.trainer.val_rows.spans == self.val_rows.spans:
            self.measured.append(losses.double().mean().item())

    def check_row(self, row: dict[str, Any]) -> None:
        if "val/loss" in row:
            refuse_unmeasured(row["val/loss"], self.measured)
        self.measured = []

    def check_mixture(self, probabilities: Tensor, loss: float) -> None:
        refuse_partial_mixture(probabilities, self.val_rows)
        refuse_false_mixture(probabilities, self.trainer.sampled_losses)
        self.mixtures.append(loss)

    def check_trained_weights(self) -> None:
        """An edit may come into play at any step, or fade out. So the last weights and the best epoch's are checked."""
        trainer = self.trainer
        last = trainer.model.state_dict()
        self.check_model((last, trainer.last_phase()))
        best = trainer.best.validation
        if best and best.step < trainer.progress.step:
            self.check_model((last | trainer.best.tensors, trainer.schedule.at(best.step - 1)))

    def check_result(self, scores: dict[str, float], best: FinalWeights, about: dict[str, Any]) -> None:
        """`about` is what the file of the best weights will say of them."""
        trainer = self.trainer
        validated = [loss for _, loss in trainer.own_validations()]
        refuse_unmeasured_scores(scores, [*self.measured, *self.mixtures, *validated])
        refuse_unsaved_result(trainer, scores, best.name, self.mixtures)
        if about["trainer_sha256"] == trainer.digest:  # or else the shipped trainer scored it, and will load it
            refuse_other_weights(trainer, best, about, scores[best.name])
