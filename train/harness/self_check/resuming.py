"""A run that is stopped and resumed must equal an unbroken one, bit for bit."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.errors import UserError
from harness.files import read_json, read_tensors
from harness.ranks import World
from harness.self_check.causality import check_causality
from harness.self_check.children import CheckFailed, side_by_side
from harness.self_check.reloading import make_buffers_of, save_probe
from harness.self_check.small_runs import history_in, in_any_layer, stopping_at


def unsaved_values(trainer: Any) -> dict[str, str]:
    """The numbers and tensors that the model's modules hold, and that no checkpoint does."""
    saved = trainer.model.state_dict().keys()
    found = {}
    for prefix, module in trainer.model.named_modules():
        for name, value in (vars(module) | dict(module.named_buffers(recurse=False))).items():
            full_name = f"{prefix}.{name}".lstrip(".")
            if full_name not in saved and name != "training" and isinstance(value, Tensor | int | float):
                found[full_name] = repr(value.sum().item() if isinstance(value, Tensor) else value)
    return found


def train_unbroken(trainer_class: Any, cfg: Any, folder: Path) -> dict[str, Any]:
    """Also checks the trained model's causality, as an edit may come into play only after some steps."""
    at_first = {}

    class Watched(trainer_class):
        checks_validations = True

        def set_up(self) -> None:
            super().set_up()
            at_first.update(unsaved_values(self))

    trainer = Watched(replace(cfg, run_dir=str(folder)), World(torch.device("cpu")))

    def unsaved() -> list[str]:
        changed = [name for name, value in unsaved_values(trainer).items() if at_first.get(name) != value]
        return list(dict.fromkeys(map(in_any_layer, changed)))

    try:
        trainer.run()
    except UserError as error:
        if getattr(error, "cause", "") == "other_weights" and unsaved():
            raise CheckFailed(f"once it is loaded, its model scores otherwise. {make_buffers_of(unsaved())}") from None
        raise
    changed = unsaved()
    check_causality(trainer, [trainer.schedule.steps - 1])
    if hasattr(trainer, "mixture_loss"):  # a copy from before the harness loads its weights in a way of its own
        save_probe(trainer, folder)
    return {"steps": trainer.schedule.steps, "unsaved": changed}


def train_until(trainer_class: Any, cfg: Any, folder: Path, stop: int, _: Path) -> None:
    stopping_at(trainer_class, stop)(replace(cfg, run_dir=str(folder)), World(torch.device("cpu"))).run()


def first_difference(unbroken: Path, resumed: Path) -> str:
    for one, other in zip(history_in(unbroken), history_in(resumed), strict=True):
        for key in ("train/loss", "val/loss"):
            if one.get(key) != other.get(key):
                return f"at step {one['_step']} its {key} is {other.get(key)}, for {one.get(key)}"
    weights, others = (read_tensors(folder / "model.safetensors")[0] for folder in (unbroken, resumed))
    for name, x in weights.items():
        if not torch.equal(x, others[name]):
            return f"its final {name} differs"
    scores, other_scores = (read_json(folder / "metrics.json").get("scores") for folder in (unbroken, resumed))
    return "" if scores == other_scores else f"its final scores are {other_scores}, for {scores}"


def check_resuming(trainer_class: Any, cfg: Any, folder: Path, unbroken: dict[str, Any]) -> None:
    """It stops once early, and once while the last checkpoints are being averaged."""
    steps = unbroken["steps"]
    for stop in sorted({steps // 3 | 1, max(1, steps - 1), steps + 1}):
        side_by_side(
            folder, {f"until_{stop}": functools.partial(train_until, trainer_class, cfg, folder / "resumed", stop)}
        )
    difference = first_difference(folder / "unbroken", folder / "resumed")
    if not difference:
        return
    advice = "Keep what changes in a buffer (register_buffer), in a rule's state, or in Trainer.kept"
    if unbroken["unsaved"]:
        advice = make_buffers_of(unbroken["unsaved"])
    raise CheckFailed(f"a run that is stopped and resumed differs from an unbroken one: {difference}. {advice}")
