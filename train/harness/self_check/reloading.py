"""A model that is loaded in a new process must be the one that was trained.

No file of weights holds a plain attribute, a class's attribute or a global, so `eval` would get their first values.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.files import read_tensors, write_tensors
from harness.kernels import Kernels
from harness.parameters import named_state
from harness.rebuilding import model_for_weights
from harness.self_check.children import CheckFailed
from harness.self_check.small_runs import made_up_rows, perturb_weights

PROBE_FILE = "probe.safetensors"
ADVICE = (
    "Whatever the model's output depends on must be a field of Config, a buffer (register_buffer), or a number in "
    "Phase. No attribute of a module or of a class is saved, and no global"
)


def make_buffers_of(names: list[str]) -> str:
    return f"No checkpoint holds {', '.join(names[:3])}: make that a buffer (register_buffer)"


@torch.no_grad()
def probe_losses(model: Any, phase: Any) -> Tensor:
    return model.eval().token_losses(made_up_rows(2, model.cfg.seq_len + 1, seed=0), phase)


def save_probe(trainer: Any, folder: Path) -> None:
    """The trained model with its losses. Its weights are perturbed first, as a few steps leave most branches idle."""
    model = trainer.model
    perturb_weights(model, seed=0)
    tensors = {f"state/{name}": x.detach().clone() for name, x in named_state(model).items()}
    tensors["losses"] = probe_losses(model, trainer.last_phase())
    write_tensors(folder / PROBE_FILE, tensors, trainer.about())


@torch.no_grad()
def check_reloading(trainer_class: Any, folder: Path, unsaved: list[str]) -> None:
    """Call this in a process that has not trained. `unsaved` are the modules' attributes that training has changed."""
    if not (folder / PROBE_FILE).exists():
        return
    tensors, about = read_tensors(folder / PROBE_FILE)
    cfg = trainer_class.config_class(**about["config"], compile="off")
    model = model_for_weights(cfg, about, Kernels(), torch.device("cpu"))
    for name, x in named_state(model).items():
        x.copy_(tensors[f"state/{name}"])
    losses = probe_losses(model, model.phase)
    difference = (losses - tensors["losses"]).abs().nan_to_num().quantile(0.9)  # rounding may tip a router's choice
    if difference > 1e-4:
        advice = make_buffers_of(unsaved) if unsaved else ADVICE
        raise CheckFailed(f"its model gives other losses once it is loaded in a new process. {advice}")
