"""How a training job finds the run that is preparing its data."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

from ..config.settings import Settings, side_folder
from ..files import read_json, write_json
from ..plan import DataSize, Plan
from ..record import load
from .state import PointState, states_of

# What to assume of a preparation that takes all that its source has.
USUAL_TRAIN_TOKENS = 10**8
USUAL_VAL_TOKENS = 10**7


def announce(plan: Plan) -> None:
    """Leave word of which run is making this data."""
    if plan.preparation:
        word = {"schema_version": 1, "run": str(plan.folder), **asdict(plan.preparation.size)}
        write_json(side_folder(plan.settings, plan.preparation.out) / "run.json", word)


def being_prepared(settings: Settings, data_dir: str) -> tuple[PointState, DataSize] | None:
    """The last stage of a live preparation of this data, and the size that it will have."""
    word = read_json(side_folder(settings, data_dir) / "run.json")
    if not word or not Path(word["run"], "run.json").exists():
        return None
    last = states_of(load(Path(word["run"])), patient=True)[-1]
    if not last.active:
        return None
    size = DataSize(word["train_tokens"] or USUAL_TRAIN_TOKENS, word["val_tokens"] or USUAL_VAL_TOKENS, word["vocab"])
    return last, size
