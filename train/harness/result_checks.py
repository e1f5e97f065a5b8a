"""The result of an edited trainer must be what its saved weights score, unless it is a mixture."""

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


class OtherWeights(UserError):
    cause = "other_weights"


def refuse_unsaved_result(trainer: Any, scores: dict[str, float], saved: str, mixtures: list[float]) -> None:
    """`saved` names the score of the weights that the run hands on."""
    if trainer.sampled_losses is None:  # a checkpoint of format 1 or 2 kept no weights of the best epoch either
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
