"""A run's file of weights: what it says of itself, its tokenizer, and its model in a chosen precision."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import codec
import torch
import train_gpt as gpt
from safetensors import safe_open


def newest_weights(run: Path) -> Path:
    """A run that has gone on after a limit still has the final weights of its first ending, which are older."""
    checkpoints = gpt.Checkpoints(run).whole()
    if checkpoints and gpt.read_json(run / "metrics.json").get("status", "completed") != "completed":
        return checkpoints[-1] / "state.safetensors"
    return gpt.weights_of(run)


@dataclass(frozen=True)
class SavedModel:
    """Only the file's header is read, so this is quick on a login node."""

    path: Path
    about: dict[str, Any]  # as Trainer.about wrote it
    shapes: dict[str, list[int]]  # of the model's tensors; a checkpoint's other state is left out

    @staticmethod
    def open(run_or_file: str | Path) -> SavedModel:
        path = newest_weights(Path(run_or_file).expanduser().absolute())
        try:
            with safe_open(path, "pt") as file:
                about = json.loads(file.metadata()["slowrun"])
                names = [name for name in file.keys() if "/" not in name]  # noqa: SIM118
                shapes = {name: file.get_slice(name).get_shape() for name in names}
        except Exception as error:  # the library raises nothing more specific
            raise gpt.UserError(
                f"{path} is no file of weights from train_gpt.py, or is damaged ({gpt.first_line(error)}): "
                "give a run, or its model.safetensors"
            ) from None
        gpt.refuse_newer(path, about)
        if "config" not in about:
            raise gpt.UserError(f"{path} holds no model yet: wait for its run to finish")
        return SavedModel(path, about, shapes)

    @property
    def folder(self) -> Path:
        return gpt.run_folder_of(self.path)

    @property
    def is_final(self) -> bool:
        return self.path.name == "model.safetensors"

    @property
    def trainer(self) -> Path | None:
        """The trainer that wrote it, if the run folder has that."""
        return gpt.trainer_of(self.path, self.about.get("trainer_sha256"))

    def require_trainer(self) -> None:
        """Another trainer's weights may fit this one's model, and mean something else in it."""
        if self.about.get("trainer_sha256") not in (None, gpt.own_digest()) and not self.trainer:
            raise gpt.UserError(f"the trainer that wrote {self.path} is not beside it: put its run's trainer.py there")

    def metrics(self) -> dict[str, Any]:
        """Its run's metrics.json; empty for a file on its own."""
        return gpt.read_json(self.folder / "metrics.json")

    def tokenizer_json(self) -> bytes | None:
        path = self.folder / "tokenizer.json"
        return path.read_bytes() if path.exists() else None

    def codec(self) -> codec.Codec:
        try:
            return codec.load(self.about["tokenizer"], self.about["bos"], self.tokenizer_json())
        except codec.Unavailable as error:
            raise gpt.UserError(str(error)) from None

    def load(self, device: torch.device, precision: str = "") -> gpt.GPT:
        """Built by its own trainer. Without a precision, it has the one that training would take on this device."""
        model, _, _ = gpt.load_model(self.path, device)
        model.requires_grad_(False)
        return in_precision(model, precision or model.kernels.precision)


def trainer_globals(model: gpt.GPT) -> dict[str, Any]:
    """The names of the copy of train_gpt.py that the model is from, which may be of any release."""
    return type(model).__init__.__globals__


def in_precision(model: gpt.GPT, precision: str) -> gpt.GPT:
    """The model itself, or its twin with other activations. The two share their weights."""
    if model.kernels.precision == precision:
        return model
    kernels = trainer_globals(model)["Kernels"](precision)
    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        torch.manual_seed(model.cfg.seed)  # for what is drawn but not saved
        twin = type(model)(model.cfg, model.vocab, kernels, model.device)
    twin.load_state_dict(model.state_dict(), assign=True)
    twin.phase = model.phase
    if hasattr(model, "bos"):  # the first release's has none
        twin.bos = model.bos
    return twin.eval().requires_grad_(False)
