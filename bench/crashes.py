"""SIGKILL at 50 random moments, saves included; and what checkpoints cost at the default interval.

python bench/crashes.py
"""

from __future__ import annotations

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from measuring import TRAINER, demo_tokens, measure, verdict

# isort: split
import torch

import train_gpt as gpt
from harness.flags import parse_config
from harness.ranks import World

KILLS, SAVES = 50, 6  # an hour's
SMALL = [
    "--n-layer=2",
    "--n-embd=64",
    "--seq-len=32",
    "--total-batch-size=512",
    "--max-train-steps=500",
    "--device=cpu",
]


def result(folder: Path) -> tuple[bytes, list[Any]]:
    rows = map(json.loads, (folder / "history.jsonl").read_text().splitlines())
    return (folder / "model.safetensors").read_bytes(), [(row["_step"], row["train/loss"]) for row in rows]


def kills(scratch: Path, data: Path) -> None:
    flags, rng, in_a_save = [str(TRAINER), *SMALL, f"--input-bin={data}"], random.Random(0), 0
    measure(*flags, f"--run-dir={scratch / 'whole'}")
    flags += [f"--run-dir={scratch / 'killed'}", "--checkpoint-every=1"]
    for _ in range(KILLS):
        with subprocess.Popen([sys.executable, *flags], stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            lines = iter(process.stdout)
            for _ in range(rng.randint(1, 14)):  # from its first line, while it is still loading, to some steps in
                next(lines)
            time.sleep(rng.uniform(0, 0.03))
            process.kill()
        in_a_save += any(not (path / "checkpoint.json").exists() for path in scratch.glob("killed/checkpoints/*"))
    measure(*flags, "--checkpoint-every=0")
    same = result(scratch / "killed") == result(scratch / "whole")
    verdict(
        f"{KILLS} kills, {in_a_save} of them within a save",
        "identical weights and history" if same else "they differ",
        "identical",
        same,
    )


def cost(scratch: Path, data: Path) -> None:
    """Saves of the full-size tiny model. Their writer takes its CPU time from the cores that train."""
    flags = ["--vocab-size=50257", "--seq-len=32", "--total-batch-size=32", "--device=cpu", "--wandb-project="]
    cfg = parse_config([*flags, f"--input-bin={data}", f"--run-dir={scratch}"], gpt.Config)[0]
    trainer = gpt.Trainer(cfg, World.join(cfg))
    trainer.set_up()
    trainer.open_record(0)
    pause = work = whole = 0.0
    for trainer.progress.step in range(SAVES):
        start = time.perf_counter()
        trainer.save()
        pause, busy = pause + (time.perf_counter() - start) / SAVES, time.process_time()
        trainer.checkpoints.busy(wait=True)
        work, whole = work + (time.process_time() - busy) / SAVES, whole + (time.perf_counter() - start) / SAVES
    gigabytes = next(scratch.glob("checkpoints/*/state.safetensors")).stat().st_size / 1e9
    print(f"a checkpoint of {gigabytes:.1f} GB is on the disk after {whole:.1f} s")
    interval = 60 * cfg.checkpoint_minutes
    for what, seconds in (
        ("training pauses", pause),
        ("with the writer's share", pause + work / torch.get_num_threads()),
    ):
        verdict(
            what, f"{seconds:.1f} s, {seconds / interval:.2%} of the interval", "under 2%", seconds < 0.02 * interval
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for part in (kills, cost):
            part(Path(folder), demo_tokens(Path(folder, "data")))
