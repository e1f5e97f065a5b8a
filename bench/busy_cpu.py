"""Training on two cores while another process keeps one of them busy, against OpenMP's own way of waiting.

python bench/busy_cpu.py
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import TRAINER, demo_tokens, measure, metrics, verdict

FLAGS = ["--recipe=cpu", "--device=cpu", "--max-train-steps=60", "--eval-tokens=512", "--wandb-project="]
OPENMP_DEFAULT = {"GOMP_SPINCOUNT": "300000"}


def seconds(data: Path, **env: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        measure(TRAINER, *FLAGS, f"--input-bin={data}", f"--run-dir={folder}", OMP_NUM_THREADS="2", **env)
        return metrics(Path(folder))["train_seconds"]


def main() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as scratch:
        data = demo_tokens(Path(scratch, "data"))
        idle = seconds(data)
        idle_default = seconds(data, **OPENMP_DEFAULT)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                busy = seconds(data)
                busy_default = seconds(data, **OPENMP_DEFAULT)
            finally:
                neighbour.kill()
    figure = f"{busy / idle:.1f}x the time on idle cores; with OpenMP's default, {busy_default / idle_default:.1f}x"
    verdict("one core busy", figure, "2.5x", busy <= 2.5 * idle)
    figure = f"{idle / idle_default:.2f}x the time with that default"
    verdict("both cores idle", figure, "1.1x", idle <= 1.1 * idle_default)


if __name__ == "__main__":
    main()
