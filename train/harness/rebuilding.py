"""Build the model that saved weights belong in. Loading and the checks of an edit must do that alike."""

from __future__ import annotations

from typing import Any

import torch

from harness.kernels import Kernels
from harness.model import build_model, restored_phase


def model_for_weights(cfg: Any, about: dict[str, Any], kernels: Kernels, device: torch.device) -> Any:
    """A new model for saved weights to be copied into. `about` is what their file says of them."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(cfg.seed)  # for what is drawn but not saved
        model = build_model(cfg, about["vocab"], kernels, device).eval()
    model.bos = about["bos"]
    model.phase = restored_phase(model.phase, about["phase"])
    return model
