"""The small tiny and one-hour runs against the curves of the record scripts, shrunk alike.

python bench/curves.py REFERENCE      # the folder that holds bytes/, tiny Shakespeare as Slowrun prepares it
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from measuring import TRAINER, measure, metrics, verdict

SMALL = [
    "--n-layer=4",
    "--n-embd=64",
    "--n-head=2",
    "--seq-len=128",
    "--total-batch-size=2048",
    "--device-batch-size=16",
]
# The record scripts' scores; for today's tiny, the mean of two runs of a plain implementation of its step.
RECORDS = {"tiny_2026_07": 1.552, "slow_2026_07": 1.673, "tiny": 1.554}


def main(reference: Path) -> None:
    for recipe, record in RECORDS.items():
        with tempfile.TemporaryDirectory() as folder:
            measure(
                TRAINER,
                f"--recipe={recipe}",
                *SMALL,
                "--device=cpu",
                f"--input-bin={reference / 'bytes'}",
                f"--run-dir={folder}",
            )
            loss = metrics(Path(folder))["best_val_loss"]
        verdict(recipe, f"{loss:.4f}", f"within 0.02 of {record}", abs(loss - record) <= 0.02)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve() if sys.argv[1:] else sys.exit(__doc__))
