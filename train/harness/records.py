"""What a run writes of itself: config.json, history.jsonl and metrics.json."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import resource
import shlex
import sys
import time
import uuid
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.config import RunConfig, flag, is_free
from harness.data import Data
from harness.errors import UserError
from harness.files import FORMAT_VERSION, as_json, atomic, read_json, write_json
from harness.forks import FIXED, changes_in_data
from harness.mixtures import extra_places, spelled
from harness.older_formats import has_old_recipes, settings_then
from harness.ranks import World
from harness.saved_files import has_saved
from harness.source import keep_source
from harness.token_files import absolute
from harness.wandb_upload import Uploader

FIRST_STEPS = 11  # nanochat's clock omits steps 0 to 10


def versions() -> dict[str, str | None]:
    python = ".".join(map(str, sys.version_info[:3]))
    return {"python": python, "torch": str(torch.__version__), "cuda": torch.version.cuda, "numpy": np.__version__}


def dataset_source(data: Data) -> str:
    if data.facts["official"]:
        return "HuggingFaceFW/fineweb"
    if data.manifest:
        return data.manifest["source"]["name"]
    return f"tokens:{data.folder}"


@dataclass
class Progress:
    """What a checkpoint holds beside tensors. Data position, schedules and random state follow from `step`."""

    step: int = 0
    tokens_seen: int = 0
    train_seconds: float = 0.0  # the leaderboard's clock: without compilation, evaluation and saving
    first_steps_seconds: float = 0.0  # the part of that in the FIRST_STEPS
    device_seconds: float = 0.0  # all the time held, times the number of devices
    initial_val_loss: float | None = None
    validations: list[list[float]] = field(default_factory=list)  # step, loss
    bits_per_byte: float | None = None
    extra_val_losses: dict[str, float] = field(default_factory=dict)  # of a mixture's sets, at the last validation
    hardware: list[list[Any]] = field(default_factory=list)  # each device name and count that the run has had
    ema_mass: float = 0.0
    averaged: int = 0  # checkpoints in the average so far
    finished_by: str = ""
    trainers: list[str] = field(default_factory=list)  # the SHA-256 of each trainer that has taken its steps
    is_edited: bool = False  # whether the last of those was no shipped one
    replaced_at: int = 0  # the step after which other code last took over from edited code
    mg_groups: list[int] = field(default_factory=list)  # each number of groups that its steps have formed
    micro_batches: list[int] = field(default_factory=list)  # each size of micro-batch that its steps have had
    paths: list[dict[str, Any]] = field(default_factory=list)  # each set of Kernels that it has run on
    flops: float | None = 0.0  # as executed; None if version 1, which did not count them, began the run
    step_time: dict[str, Any] = field(default_factory=dict)  # its parts, in the last start that took a step


class Record:
    """A run folder's config.json, history.jsonl and metrics.json, and the same rows on wandb."""

    def __init__(self, cfg: RunConfig, data: Data, world: World, step: int, source: bytes) -> None:
        self.folder = Path(cfg.run_dir)
        self.active = world.writes
        self.metrics: dict[str, Any] = {}
        self.uploader: Uploader | None = None
        if not self.active:
            return
        wandb_id = read_json(self.folder / "config.json").get("wandb_id") or uuid.uuid4().hex[:12]
        keep_source(self.folder, source)
        for name, content in data.tokenizer_files().items():
            with atomic(self.folder / name) as handle:
                handle.write(content)
        about = {
            "schema_version": FORMAT_VERSION,
            "wandb_id": wandb_id,
            "config": asdict(cfg),
            "data_places": {
                "input_bin": absolute(cfg.input_bin),
                "input_val_bin": absolute(cfg.input_val_bin),
                "extra_data": spelled(extra_places(cfg)),
            },
            "data": data.facts,
            "trainer_sha256": hashlib.sha256(source).hexdigest(),
            "versions": versions(),
            "old_recipes": has_old_recipes(cfg.run_dir),
        }
        write_json(self.folder / "config.json", about)
        self.metrics = {
            "schema_version": FORMAT_VERSION,
            "run": cfg.run_name or self.folder.resolve().name,
            "dataset_source": dataset_source(data),
            "data": data.facts,
            "device": world.device.type,
            "world_size": world.size,
            "has_heldout_validation": True,
        }
        self.history = open(self.folder / "history.jsonl", "a+b", buffering=0)  # noqa: SIM115
        self.history.truncate(self.bytes_up_to(step))  # the steps after the checkpoint are about to be run again
        if world.rank == 0 and cfg.wandb_project:
            self.uploader = Uploader(cfg, self.metrics["run"], wandb_id)

    def bytes_up_to(self, step: int) -> int:
        """Where the last row up to that step ends. A damaged line before it costs no other row."""
        size = end = 0
        for line in (self.folder / "history.jsonl").read_bytes().splitlines(keepends=True):
            end += len(line)
            with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
                if json.loads(line)["_step"] <= step and line.endswith(b"\n"):
                    size = end
        return size

    def log(self, row: dict[str, Any]) -> None:
        if self.active:
            self.history.write(json.dumps(row).encode() + b"\n")
        if self.uploader:
            self.uploader.log(row)

    def sync(self) -> None:
        os.fsync(self.history.fileno())

    def update(self, **metrics: Any) -> None:
        self.metrics |= metrics
        if self.active:
            write_json(self.folder / "metrics.json", self.metrics)

    def close(self) -> None:
        if self.uploader:
            self.uploader.close()


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The best FLOP/s seen in a few square products."""
    size = 8192 if device.type == "cuda" else 512
    x = torch.randn(size, size, device=device).to(dtype)
    best = 0.0
    for _ in range(6):
        start = time.perf_counter()
        (x @ x)[0, 0].item()
        best = max(best, 2 * size**3 / (time.perf_counter() - start))
    return best


def telemetry(device: torch.device) -> dict[str, float]:
    per_gigabyte = 2**30 if sys.platform == "darwin" else 2**20  # it counts bytes there, and kilobytes on Linux
    row = {"system/host_memory_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / per_gigabyte}
    if device.type == "cuda":
        row["system/gpu_memory_gb"] = torch.cuda.max_memory_allocated(device) / 2**30
        with contextlib.suppress(Exception):  # it needs nvidia-ml-py, and a GPU that is not split
            row["system/gpu_utilization"] = torch.cuda.utilization(device)
    return row


def refuse_changes(cfg: RunConfig, data: Data) -> None:
    """A run that has saved anything goes on only with the same recipe and data."""
    folder = Path(cfg.run_dir)
    saved = read_json(folder / "config.json")
    if not saved or not has_saved(folder):
        return
    now = as_json(asdict(cfg))
    before = as_json(asdict(type(cfg)())) | settings_then(saved["config"], now)
    changed = [its.name for its in fields(cfg) if not is_free(its) and before[its.name] != now[its.name]]
    changes = [f"{flag(name)} was {before[name]}, now {now[name]}" for name in changed]
    fix = f"branch off it: bash submit.sh fork {shlex.quote(str(folder))} -- FLAGS"
    if {*FIXED, *cfg.fixed_in_a_fork()}.intersection(changed):
        fix = "start a new run"
    undo = "Undo that"
    if data_changes := changes_in_data(saved, data):
        fix = "train on from its weights in a new run, with INIT_FROM"
        place = saved.get("data_places", saved["config"])["input_bin"]
        if place != absolute(cfg.input_bin):
            undo = f"Give DATA_DIR={place} in place of {cfg.input_bin}"
    if changes or data_changes:
        raise UserError(f"{folder} holds another run: {'; '.join(changes + data_changes)}. {undo}, or {fix}")
