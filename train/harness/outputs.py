"""What a run may write outside its folder: snapshots of its weights, and copies of its results."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from harness.config import RunConfig, flag
from harness.errors import UserError
from harness.files import write_json

OWNER_FILE = ".run"  # in a --logit-avg-dir: the folder of the run that writes there


def snapshot_folder(cfg: RunConfig) -> Path:
    return Path(cfg.logit_avg_dir).expanduser() if cfg.logit_avg_dir else Path(cfg.run_dir, "snapshots")


def saved_snapshots(cfg: RunConfig) -> list[Path]:
    return sorted(snapshot_folder(cfg).glob("step_*.safetensors"))


def of_the_last_code(snapshots: list[Path], metrics: dict[str, Any]) -> list[Path]:
    """Those from before a fix are no members of the run's average, as the fault may have lowered their losses."""
    return [path for path in snapshots if path.stem > f"step_{metrics.get('replaced_at', 0):09d}"]


def check_outputs(cfg: RunConfig) -> None:
    """Refuse now what would fail, or be overwritten, at the run's end."""
    for name in ("save_result", "output_json"):
        path = Path(getattr(cfg, name)).expanduser()
        if getattr(cfg, name) and (path.is_dir() or not os.access(path.parent, os.W_OK)):
            raise UserError(f"{flag(name)} {path} cannot be written: give a file in a folder that exists")
    if cfg.eval_logit_avg:
        if not saved_snapshots(cfg):
            raise UserError(f"{snapshot_folder(cfg)} holds no snapshots: give --logit-avg-dir a run's snapshots folder")
    elif takes_a_new_folder(cfg):
        owner = snapshot_folder(cfg) / OWNER_FILE
        if saved_snapshots(cfg) or (owner.exists() and owner.read_text() != os.path.abspath(cfg.run_dir)):
            raise UserError(f"--logit-avg-dir {cfg.logit_avg_dir} is for another run's snapshots: choose a new folder")


def takes_a_new_folder(cfg: RunConfig) -> bool:
    return bool(cfg.logit_avg_dir) and not Path(cfg.run_dir, "config.json").exists()


def claim_outputs(cfg: RunConfig) -> None:
    """Snapshots come late in a run, so two runs could both find their folder empty."""
    if takes_a_new_folder(cfg):
        snapshot_folder(cfg).mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError), open(snapshot_folder(cfg) / OWNER_FILE, "x") as file:
            file.write(os.path.abspath(cfg.run_dir))
    check_outputs(cfg)


def write_results(cfg: RunConfig, results: dict[str, Any]) -> None:
    for path in filter(None, (cfg.save_result, cfg.output_json)):
        write_json(Path(path).expanduser(), results)
