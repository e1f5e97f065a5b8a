"""Look for faults in the data of runs that an earlier release trained, which did not look for them.

    python train check-data RUN...

It prints a JSON list with each run's faults, or null for a run whose data is no longer there.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

from harness.data_faults import Start, faults_of, note_start
from harness.files import read_json
from harness.surveys import has_all_tokens
from harness.trained_on import candidates, training_record
from train_gpt import Config


def faults_in(run: Path) -> list[str] | None:
    for recorded in training_record(run)[:1]:  # those releases had no mixtures
        for data in candidates(run, recorded, Config()):
            if not has_all_tokens(data, recorded["surveys"]):
                continue
            lineage = read_json(run / "metrics.json").get("lineage", [])
            about = {"vocab": data.vocab, "tokenizer": data.tokenizer}
            note_start(data, Start(about, lineage, needs_their_tokens=False))
            return faults_of(Config(), data)
    return None


def main() -> None:
    if not sys.argv[1:] or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    print(json.dumps([faults_in(Path(run)) for run in sys.argv[1:]]))
