"""Slowrun's --eval-logit-avg: train nothing, and score the average of a run's saved snapshots."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from harness.batches import ValidationRows
from harness.config import overridden
from harness.data import Data
from harness.data_faults import Start, admit_data, note_start
from harness.engine import evaluate
from harness.errors import UserError
from harness.files import FORMAT_VERSION, read_json
from harness.loading import load_saved
from harness.outputs import OWNER_FILE, check_outputs, of_the_last_code, saved_snapshots, snapshot_folder, write_results
from harness.ranks import World
from harness.saved_files import read_header


def run_of(snapshots: Path) -> Path:
    owner = snapshots / OWNER_FILE
    return Path(owner.read_text()) if owner.exists() else snapshots.absolute().parent


def start_of(snapshot: Path) -> Start:
    """The data at hand may be other data than the snapshots' run was trained on."""
    about, _ = read_header(snapshot)
    run = run_of(snapshot.parent)
    return Start(about, [{"run": run.name, "folder": run}, *about.get("lineage", [])], needs_their_tokens=False)


def score_snapshots(cfg: Any, data: Data, world: World, names: list[str]) -> None:
    """Each member runs with the windows and replay that it was trained with. `names` are the averages to score."""
    if world.rank == 0:
        check_outputs(cfg)
        note_start(data, start_of(saved_snapshots(cfg)[-1]))
        admit_data(cfg, data)
    count = max(1, round(cfg.average_epochs * cfg.num_epochs / cfg.schedule_epochs))
    run = run_of(snapshot_folder(cfg))
    members = of_the_last_code(saved_snapshots(cfg), read_json(run / "metrics.json"))[-count:]
    if not members:
        raise UserError(f"{run} has no snapshot from after its trainer was fixed: finish that run first")
    mixtures: dict[str, Any] = {"recent": 0, "equal": 0}
    for number, path in enumerate(members, start=1):
        model, phase, about = load_saved(type(cfg), path, world.device, own_trainer=True)
        if (about["tokenizer"], about["vocab"]) != (data.tokenizer, data.vocab):
            raise UserError(f"{path} was trained on {about['tokenizer']} tokens: give --input-bin such data")
        rows = ValidationRows(overridden(cfg, about["config"]), data)
        mine = rows.share(world)
        probabilities = (-evaluate(model, world, mine, len(rows), phase, cfg.device_batch_size)).exp().double()
        mixtures["recent"] += probabilities * number / sum(range(len(members) + 1))
        mixtures["equal"] += probabilities / len(members)
    scores = {f"{name}_mixture": -mixtures[name].log().mean().item() for name in names}
    for name, loss in scores.items():
        world.say(f"{name} of {len(members)} checkpoints: val_loss {loss:.4f}")
    if world.rank == 0:
        write_results(cfg, {"schema_version": FORMAT_VERSION, "members": list(map(str, members)), "scores": scores})
