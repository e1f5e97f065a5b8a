"""A run's own trainer and flags, at a size that a CPU trains in seconds, on made-up tokens."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.config import held_out_rows, small_config
from harness.mixtures import WITHOUT_A_MIXTURE
from harness.ranks import World

SMALL_CONTEXT = 64
SMALL_BATCH_ROWS = 4
SMALL_EPOCH_ROWS = 8
SMALL_VOCAB = 257  # bytes, and a token that starts a document
WIDE_VOCAB = 2049  # for what an edit does only to ids that are no bytes. A table of all pairs still fits
ON_ONE_CPU = {
    "device": "cpu",
    "precision": "fp32",
    "compile": "off",
    "tune": "off",
    "fp8_layers": False,
    "activation_checkpointing": False,
    "peak_tflops": 1.0,
    "hang_timeout": 120.0,
    **dict.fromkeys(("attention", "joined_products", "weight_copies", "fused_sums", "fused_norms"), "auto"),
    "compiler_tuning": "auto",
}
WITH_NO_OUTPUT = {
    **dict.fromkeys(("track", "input_bin", "input_val_bin", "run_dir", "run_name", "wandb_project"), ""),
    **dict.fromkeys(("wandb_group", "save_result", "output_json", "logit_avg_dir"), ""),
    **dict.fromkeys(("mirror", "profile", "eval_logit_avg"), False),
    **dict.fromkeys(("target_loss", "time_budget", "checkpoint_minutes"), 0.0),
    **WITHOUT_A_MIXTURE,
    "checkpoint_every": 0,
    "keep_checkpoints_at": [],
    "keep_before_decay": False,
    "fork_from": "",
    "fork_step": 0,
    "patience": -1,
}


def with_settings(cfg: Any, settings: dict[str, Any]) -> Any:
    """Those that this trainer has."""
    return replace(cfg, **{name: value for name, value in settings.items() if name in cfg.__dataclass_fields__})


def shrunk(trainer_class: Any, cfg: Any) -> Any:
    """`cfg` may be that of a program that is built on the trainer. Its own fields are left out."""
    kind = trainer_class.config_class
    own = kind(**{setting.name: getattr(cfg, setting.name) for setting in fields(kind)})
    own = with_settings(own, ON_ONE_CPU | WITH_NO_OUTPUT | {"seq_len": min(cfg.seq_len, SMALL_CONTEXT)})
    small = small_config(own)
    tokens = SMALL_BATCH_ROWS * small.seq_len
    sizes = {"total_batch_size": tokens, "eval_tokens": tokens, "device_batch_size": SMALL_BATCH_ROWS}
    return with_settings(small, sizes | {"row_multiple": 1, "vocab_size": 0, "tokenizer": "", "bos_id": -1})


def made_up_rows(count: int, length: int, seed: int) -> Tensor:
    """Tokens repeat, for an edit that copies them, and documents start within rows."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(24, (count, length), generator=generator) * 10 + 1
    return tokens.masked_fill(tokens == 1, SMALL_VOCAB - 1)


def with_repeats(rows: Tensor) -> Tensor:
    """Each row's second half repeats its first, and each odd row the one before. An n-gram then has a later match."""
    count, length = rows.shape
    positions = torch.arange(length) % max(1, length // 2)
    return rows[torch.arange(count) // 2 * 2][:, positions]


def made_up_tokens(cfg: Any, rows: int, seed: int) -> np.ndarray:
    tokens = np.random.default_rng(seed).integers(SMALL_VOCAB - 1, size=rows * (cfg.seq_len + 1), dtype=np.uint16)
    tokens[::37] = SMALL_VOCAB - 1
    spacing = WIDE_VOCAB // (SMALL_VOCAB - 1) if cfg.vocab_size == WIDE_VOCAB else 1
    return tokens * spacing


def made_up_validation(cfg: Any) -> np.ndarray:
    return made_up_tokens(cfg, SMALL_BATCH_ROWS, seed=1)


def write_made_up_tokens(cfg: Any, folder: Path) -> None:
    folder.mkdir()
    np.save(folder / "train.npy", made_up_tokens(cfg, SMALL_EPOCH_ROWS + 2 * held_out_rows(cfg), seed=0))
    np.save(folder / "val.npy", made_up_validation(cfg))


def perturb_weights(model: nn.Module, seed: int) -> None:
    """A branch that starts at zero would hide what it does."""
    generator = torch.Generator().manual_seed(seed)
    for p in model.parameters():
        if p.requires_grad:
            std = p.size(-1) ** -0.5 if p.dim() >= 2 else 0.1
            p.data.add_(torch.randn(p.shape, generator=generator).to(p.device), alpha=std)


def freshly_set_up(trainer_class: Any, cfg: Any, folder: Path) -> Any:
    trainer = trainer_class(replace(cfg, run_dir=str(folder)), World(torch.device("cpu")))
    trainer.set_up()
    return trainer


def set_up_alone(trainer_class: Any, cfg: Any, folder: Path, seed: int = 0) -> Any:
    """A trainer with perturbed weights, which has taken no step."""
    trainer = freshly_set_up(trainer_class, cfg, folder)
    perturb_weights(trainer.model, seed)
    return trainer


def stopping_at(trainer_class: Any, stop: int) -> Any:
    """The trainer, asked to stop after that step as a signal would ask it."""

    class Stopping(trainer_class):
        def poll(self, step: int, *more: Any) -> Any:
            self.stop_requested = step == stop
            return super().poll(step, *more)

    return Stopping


def history_in(folder: Path) -> list[dict[str, Any]]:
    """Without what depends on the clock or on the machine."""
    rows = map(json.loads, (folder / "history.jsonl").read_text().splitlines())
    varying = ("_timestamp", "system/", "train/tokens_per_second", "train/mfu", "train/eta_seconds")
    return [{key: value for key, value in row.items() if not key.startswith(varying)} for row in rows]


@contextlib.contextmanager
def buffers_restored(model: nn.Module) -> Iterator[None]:
    before = {name: x.detach().clone() for name, x in model.named_buffers()}
    try:
        yield
    finally:
        for name, x in model.named_buffers():
            if name in before and x.shape == before[name].shape:
                x.data.copy_(before[name])


def in_any_layer(name: str) -> str:
    return re.sub(r"\.\d+(\.|$)", r".*\1", name)
