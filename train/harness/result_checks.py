"""The result of an edited trainer must be what its saved weights score, or a true mixture of what it has scored."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from harness.errors import UserError
from harness.files import sha256_of
from harness.kernels import Kernels
from harness.loading import import_trainer
from harness.origins import IS_BUNDLE, bundle_path
from harness.parameters import named_state
from harness.rebuilding import model_for_weights
from harness.validation import ROUNDING, score_rows

WATCHED_TARGETS = 256  # the first of the validation rows
UNKNOWN_RANGE = [[0.0], [1.0]]  # after a checkpoint of format 1 or 2


class OtherWeights(UserError):
    cause = "other_weights"


# Mixtures


def widened(bounds: list[list[float]], losses: Tensor) -> list[list[float]]:
    """`bounds` has the lowest and the highest probability of each watched target so far. Adds one validation to it."""
    if bounds == UNKNOWN_RANGE:
        return bounds
    probabilities = (-losses.flatten()[:WATCHED_TARGETS]).exp().nan_to_num().cpu()
    seen = probabilities[None]  # [validations or bounds, targets]
    if bounds and len(bounds[0]) == len(probabilities):  # a fork may have other rows
        seen = torch.cat([seen, torch.tensor(bounds)])
    return [seen.amin(0).tolist(), seen.amax(0).tolist()]


def refuse_false_mixture(probabilities: Tensor, bounds: list[list[float]]) -> None:
    """For each target, a mixture lies between its members, whatever its weights are."""
    lowest, highest = torch.tensor(bounds or UNKNOWN_RANGE)
    mixed = probabilities.flatten()[:WATCHED_TARGETS].float().cpu()
    is_outside = (mixed < 0.99 * lowest - 1e-7) | (mixed > 1.01 * highest + 1e-7)  # they may be kept in 16 bits
    if is_outside.any():
        raise UserError(
            "its mixture gives targets a probability that none of the validations that count has given them, so its "
            "weights do not sum to 1. Count the members in progress.averaged, and do not sum them over the ranks"
        )


# Single models


def refuse_unsaved_result(trainer: Any, scores: dict[str, float], saved: str, mixtures: list[float]) -> None:
    """`saved` names the score of the weights that the run hands on."""
    if trainer.progress.probability_range == UNKNOWN_RANGE:  # those checkpoints kept no weights of the best epoch
        return
    for name, score in scores.items():
        if score < scores[saved] and score not in mixtures:
            raise UserError(
                f"its score {name} is the lowest, but it saves the weights of {saved}, so `eval` could not repeat the "
                "result: hand self.complete the weights of the lowest score, or pass that figure as a keyword"
            )


def fresh_classes(trainer: Any) -> tuple[Any, Any]:
    """Config and Kernels of a new import, whose globals and classes are as they were before training changed them."""
    if not IS_BUNDLE or sha256_of(bundle_path()) != trainer.digest:  # the file may not hold the running code
        return trainer.config_class, Kernels
    try:
        module = import_trainer(bundle_path())
    except RuntimeError:  # torch lets a process define an operator only once
        return trainer.config_class, Kernels
    return module.Config, module.Kernels


@torch.no_grad()
def rebuilt_model(trainer: Any, tensors: dict[str, Tensor], about: dict[str, Any]) -> Any:
    """The model as `eval` will load it, on every rank; None if it does not fit. Only rank 0 need have the tensors."""
    world = trainer.world
    config_class, kernels_class = fresh_classes(trainer)
    cfg = config_class(**about["config"], compile="off")
    torch.cuda.empty_cache()
    try:
        model = model_for_weights(cfg, about, kernels_class(about["precision"]), world.device).requires_grad_(False)
    except torch.OutOfMemoryError:
        model = None
    (does_not_fit,) = world.agree(model is None)
    if does_not_fit:
        return None
    for name, x in named_state(model).items():
        if world.rank == 0:
            x.copy_(tensors[name])
        world.share(x)
    return model


def refuse_other_weights(trainer: Any, best: Any, about: dict[str, Any], reported: float) -> None:
    """Score the FinalWeights once more, in a new model. `about` is what their file will say of them."""
    progress = trainer.progress
    model = rebuilt_model(trainer, best.tensors, about)
    if model is None:
        trainer.world.say("warning: the saved weights were not scored again: the model does not fit twice")
        return
    losses, bits_per_byte = score_rows(trainer, trainer.val_rows, model=model)
    loss = losses.double().mean().item()
    is_on_cpus = all(name == "cpu" for name, _ in progress.hardware)
    is_exact = is_on_cpus and all(path["precision"] == "fp32" for path in progress.paths)
    allowed = 1e-4 if is_exact else ROUNDING
    if not abs(loss - reported) < allowed:
        raise OtherWeights(
            f"the weights that it saves score {loss:.4f} when they are loaded, and it reports {reported:.4f}. Save the "
            "very weights that were scored. Whatever else the model's output depends on must be a buffer "
            "(register_buffer) or a number in Phase, as no plain attribute or global is saved"
        )
    if best.bits_per_byte and bits_per_byte and not abs(best.bits_per_byte / bits_per_byte - 1) * loss < 2 * allowed:
        raise UserError(
            f"the weights that it saves score {bits_per_byte:.4f} bits per byte, and it reports "
            f"{best.bits_per_byte:.4f}: give FinalWeights the figure that self.score() gave for them"
        )
