"""Score a trainer's present weights on validation rows. Every rank calls these functions together."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.batches import ValidationRows
from harness.engine import evaluate
from harness.errors import UserError, WrongLoss
from harness.parameters import named_state

ROUNDING = 0.005  # by which other hardware or kernels may move a validation loss
COMPARED_ROWS = 32  # with their file


def sums_of_state(model: nn.Module) -> dict[str, float]:
    """The sum of each parameter and saved buffer, which changes with nearly any change to it."""
    state = named_state(model)
    sums = torch.stack([x.detach().sum().real.double() for x in state.values()])
    return dict(zip(state, sums.nan_to_num().tolist(), strict=True))


def refuse_learning(trainer: Any, before: dict[str, float]) -> None:
    """A model that keeps something of the validation text would score it better the next time."""
    changed = [name for name, value in sums_of_state(trainer.model).items() if value != before.get(name)]
    (has_changed,) = trainer.world.agree(bool(changed))
    if has_changed:
        raise WrongLoss(
            f"validation changes {changed[0] if changed else 'the model'}, so the model learns from the validation "
            "text. Update it only under `if self.training`"
        )


def score_rows(
    trainer: Any, rows: ValidationRows, count: int | None = None, model: Any = None
) -> tuple[Tensor, float | None]:
    """The loss of each target that counts, and bits per byte. See BaseTrainer.score.

    `model` is a loaded one to score in place of the trainer's.
    """
    world = trainer.world
    phase = trainer.last_phase() if model is None else model.phase
    if model is None:
        model = trainer.model
    trainer.optimizer.make_exact()
    total = min(len(rows), count or len(rows))
    mine = rows.share(world, total)  # [this rank's rows, T + 1]
    is_scored = rows.scored_targets(mine)  # [this rank's rows, T]
    before = sums_of_state(trainer.model) if trainer.checks else None
    losses = evaluate(model, world, mine, total, phase, trainer.engine.micro)  # [total, T]
    if before:
        refuse_learning(trainer, before)

    bits_per_byte = None
    if trainer.token_bytes is not None:
        lengths = world.send(trainer.token_bytes[mine[:, 1:]] * is_scored)
        my_nats = (losses[world.rank :: world.size] * (lengths > 0)).sum()
        nats, size = world.sum(torch.stack([my_nats, lengths.sum()]).double()).tolist()
        bits_per_byte = nats / math.log(2) / max(size, 1)
    if rows.data.holds_conversations:
        marks = torch.zeros_like(losses)
        marks[world.rank :: world.size] = world.send(is_scored)
        losses = losses[world.sum(marks) > 0]
    return losses, bits_per_byte


def refuse_other_rows(trainer: Any, untouched: ValidationRows) -> None:
    if trainer.val_rows.spans != untouched.spans:
        raise UserError(
            "self.val_rows are not the rows that the run's flags choose, so its loss could not be compared with "
            "another run's: leave them and self.data.val as they are, and choose fewer with --eval-tokens"
        )
    if trainer.token_bytes is not None and not torch.equal(trainer.token_bytes, trainer.untouched_data.token_bytes()):
        raise UserError("self.token_bytes has been changed, so the bits per byte would be wrong: change a clone of it")
    rows = trainer.val_rows
    for index, spans in enumerate(rows.spans[:COMPARED_ROWS]):
        in_the_file = np.concatenate([trainer.untouched_data.val.read(*span) for span in spans])
        if not np.array_equal(rows.take([index])[0, : len(in_the_file)], in_the_file):  # padding may follow
            raise UserError(
                "the validation rows have other tokens than their file, so the loss could not be compared with "
                "another run's: map the ids within the model, and predict the file's own. After a score on other "
                "tokens, put self.val_rows and self.data.val back"
            )


def refuse_condemned(trainer: Any) -> None:
    """For a run that has no step left. Its best epoch and its averages are those of the code that was refused."""
    metrics = trainer.world.tell(trainer.saved_metrics())
    if metrics.get("cause") == WrongLoss.cause:
        raise WrongLoss("the run has taken all its steps with code whose losses were wrong: start a new run")


def refuse_stale_result(trainer: Any) -> None:
    """For a run whose trainer was edited after its last step, so that all its losses are the earlier code's."""
    _, reported = trainer.progress.validations[-1]
    losses, _ = trainer.score()
    loss = losses.double().mean().item()
    if not abs(loss - reported) < ROUNDING:
        raise UserError(  # and no WrongLoss, as the fault may be in the new code alone
            f"the trainer was edited after the last step, and its model now scores {loss:.4f} where it scored "
            f"{reported:.4f}. The run's losses are the earlier code's: undo that edit, or start a new run"
        )


def validate_extra_sets(trainer: Any) -> dict[str, float]:
    """A trainer validates on the first set of a mixture. Returns what the others add to the row of history.jsonl."""
    progress = trainer.progress
    row = {}
    for rows in trainer.extra_val_rows:
        name = rows.data.name
        losses, bits_per_byte = score_rows(trainer, rows)
        loss = trainer.finite(losses.double().mean().item(), f"validation loss of the set {name}")
        progress.extra_val_losses[name] = loss
        row[f"val/{name}/loss"] = loss
        line = f"step {progress.step}: on {name}, loss {loss:.4f}"
        if bits_per_byte:
            row[f"val/{name}/bits_per_byte"] = bits_per_byte
            line += f", {bits_per_byte:.4f} bits per byte"
        trainer.world.say(line)
    return row
