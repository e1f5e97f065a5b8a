"""A training step at width 128 and GPT-2's vocabulary, against the same model with whole logits.

    python bench/step.py

The baseline is eager, with the same layers and optimizer; it takes the loss as one would first write it.
"""

from __future__ import annotations

import statistics
import sys
import time
from typing import Any

from measuring import measure, verdict

FLAGS = ["--n-layer=4", "--n-embd=128", "--seq-len=256", "--total-batch-size=2048", "--mtp-offsets=[]"]


def steps(plain: bool) -> None:
    import torch

    import train_gpt as gpt
    from harness.flags import parse_config
    from harness.kernels import Kernels
    from harness.ranks import World, keep_freed_memory

    class Plain(gpt.Engine):
        def objective(self, h: torch.Tensor, rows: torch.Tensor, real: torch.Tensor, phase: gpt.Phase) -> Any:
            logits = 15 * torch.tanh((h @ self.model.head.T)[..., : self.model.vocab] / 15)
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten(), reduction="sum")
            return loss, loss.detach()

    cfg = parse_config(FLAGS, gpt.Config)[0]
    keep_freed_memory()
    engine_class = Plain if plain else gpt.Engine
    engine = engine_class(cfg, 50257, Kernels(), World(torch.device("cpu")))
    times = []
    rows = torch.randint(50257, (cfg.batch_rows, cfg.seq_len + 1))
    for step in range(8):
        start = time.perf_counter()
        loss = engine.step(rows, len(rows), gpt.Phase(step=step), step)[1].item()
        times.append(time.perf_counter() - start)
    print(cfg.total_batch_size / statistics.median(times[2:]), loss)


def main() -> None:
    runs = {name: measure(__file__, name) for name in ("ours", "plain")}
    (speed, loss), (plain_speed, plain_loss) = (map(float, run.output.split()[-2:]) for run in runs.values())
    memory, plain_memory = (run.peak_mb for run in runs.values())
    verdict("loss after 8 steps", f"{loss:.4f} against {plain_loss:.4f}", "the same", abs(loss - plain_loss) < 0.01)
    verdict(
        "tokens/s",
        f"{speed:,.0f} against {plain_speed:,.0f}, {speed / plain_speed:.2f}x",
        "2x",
        speed >= 2 * plain_speed,
    )
    verdict(
        "peak memory",
        f"{memory:,.0f} against {plain_memory:,.0f} MB, {memory / plain_memory:.2f}x",
        "0.5x",
        2 * memory <= plain_memory,
    )


if __name__ == "__main__":
    steps(sys.argv[1] == "plain") if sys.argv[1:] else main()
