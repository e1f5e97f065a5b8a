"""What is checked while an edited trainer runs. BaseTrainer calls each method at its point, on every rank."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from harness.batches import ValidationRows
from harness.errors import UserError, WrongLoss
from harness.final_weights import FinalWeights
from harness.fixed_weights import refuse_false_mixture
from harness.result_checks import refuse_other_weights, refuse_unsaved_result
from harness.self_check.causality import Probe
from harness.self_check.full_size import Trained, refuse_wrong_model
from harness.self_check.measured import (
    refuse_other_targets,
    refuse_partial_mixture,
    refuse_unmeasured,
    refuse_unmeasured_bits,
    refuse_unmeasured_scores,
)
from harness.self_check.switches import Switches
from harness.self_check.watching import ValidationWatch
from harness.timing import PASSES
from harness.validation import COMPARED_ROWS, refuse_other_rows


def refuse_leak_in_small_model(model: Any, phase: Any) -> None:
    """The self-check's model is on a CPU with plain kernels, so it can be tried itself, with any hook that it has."""
    problem = Probe(model.eval(), phase).problem()
    model.train()
    if problem:
        raise WrongLoss(f"once it is trained {problem}")


class RunChecks:
    def __init__(self, trainer: Any, is_real: bool) -> None:
        """If the run is not real, its model and its steps are checked elsewhere, as in the self-check's small run."""
        self.trainer = trainer
        self.is_real = is_real
        self.val_rows = ValidationRows(trainer.cfg, trainer.untouched_data)  # a copy that no edit has changed
        self.watch: ValidationWatch | None = None
        self.measured: list[float] = []  # the losses on all the validation rows since the last row of history
        self.measured_bits: list[float] = []  # likewise their bits per byte
        self.mixtures: list[float] = []  # what mixture_loss has given
        self.causal: list[float] = []  # the losses of the models that check_scored has passed

    @PASSES.off_the_clock()
    def check_model(self, trained: Trained | None = None) -> None:
        trainer = self.trainer
        if self.is_real:
            some = self.val_rows.first_few()
            refuse_wrong_model(trainer.cfg, trainer.data.vocab, trainer.data.bos, trainer.world, some, trained)

    def after_set_up(self) -> None:
        refuse_other_rows(self.trainer, self.val_rows)
        self.switches = Switches(self.trainer.model)
        if self.is_real:
            refuse_other_targets(self.trainer.val_rows)
            self.watch = ValidationWatch(self.trainer, self.val_rows)

    def watched(self, batches: Iterator[Tensor]) -> Iterator[Tensor]:
        return map(self.watch.note_batch, batches) if self.watch else batches

    def refuse_learning(self) -> None:
        """Before anything is scored or saved. A resume would not know of a step on validation rows."""
        if self.watch:
            self.watch.refuse_learning()

    def has_own_rows(self) -> bool:
        """An edit may score other rows for a while. Those of another file may lie at the very same places."""
        rows = self.trainer.val_rows
        some = range(0, len(rows), 1 + len(rows) // COMPARED_ROWS)
        return rows.spans == self.val_rows.spans and torch.equal(rows.take(some), self.val_rows.take(some))

    def note_validation(self, losses: Tensor, bits_per_byte: float | None) -> None:
        loss = losses.double().mean().item()
        if self.trainer.progress.finished_by and math.isfinite(loss):
            self.check_as_it_stands(loss)
        self.measured.append(loss)
        if bits_per_byte:
            self.measured_bits.append(bits_per_byte)

    def check_scored(self, loss: float, trained: Trained) -> None:
        """Two models with the very same loss are the same, so one check will do."""
        if loss not in self.causal:
            self.check_model(trained)
            self.causal.append(loss)

    def check_as_it_stands(self, loss: float) -> None:
        """After its last step, an edit may switch something on for one score, and off again."""
        trainer = self.trainer
        model = trainer.model
        phase = trainer.last_phase()
        gpus = [model.device] if model.device.type == "cuda" else []
        try:
            with torch.random.fork_rng(gpus):  # an edit's own draws must not depend on whether it is checked
                if trainer.checks_validations and loss not in self.causal:
                    refuse_leak_in_small_model(model, phase)
                self.check_scored(loss, Trained(model.state_dict(), phase, self.switches.changed()))
        except WrongLoss as error:
            is_a_further_score = any(step == trainer.progress.step for step, _ in trainer.progress.validations)
            if is_a_further_score:  # the run's own losses may be right, so it can be resumed with a fix
                raise UserError(f"in one of its final scores, {error}") from None
            raise

    def check_row(self, row: dict[str, Any]) -> None:
        if "val/loss" in row:
            refuse_unmeasured(row["val/loss"], self.measured)
        if row.get("val/bits_per_byte"):
            refuse_unmeasured_bits(row["val/bits_per_byte"], self.measured_bits)
        self.measured = []
        self.measured_bits = []

    def check_mixture(self, probabilities: Tensor, loss: float) -> None:
        refuse_partial_mixture(probabilities, self.val_rows)
        refuse_false_mixture(probabilities, self.trainer.sampled_losses)
        self.mixtures.append(loss)

    def check_trained_weights(self) -> None:
        """An edit may come into play at any step, or fade out. So the last weights and the best epoch's are checked."""
        trainer = self.trainer
        _, last_loss = trainer.progress.validations[-1]
        self.check_weights(last_loss, {}, trainer.progress.step)
        if best := trainer.best.validation:
            self.check_weights(best.loss, trainer.best.tensors, best.step)

    def check_weights(self, loss: float, tensors: dict[str, Tensor], step: int) -> None:
        """The model with `tensors` in place of its own, which scored `loss` after that step."""
        trainer = self.trainer
        self.check_scored(loss, Trained(trainer.model.state_dict() | tensors, trainer.schedule.at(step - 1)))

    def check_result(self, scores: dict[str, float], best: FinalWeights, about: dict[str, Any]) -> None:
        """`about` is what the file of the best weights will say of them."""
        trainer = self.trainer
        refuse_other_rows(trainer, self.val_rows)  # the saved weights are about to be scored on them
        validated = [loss for _, loss in trainer.own_validations()]
        refuse_unmeasured_scores(scores, [*self.measured, *self.mixtures, *validated])
        refuse_unsaved_result(trainer, scores, best.name, self.mixtures)
        if about["trainer_sha256"] == trainer.digest:  # or else the shipped trainer scored it, and will load it
            refuse_other_weights(trainer, best, about, scores[best.name])
            self.check_weights(scores[best.name], best.tensors, best.step or trainer.progress.step)
