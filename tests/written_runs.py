"""Run folders that are written from one real run's files, for commands that only read them."""

import hashlib
import json

from launch.record import Run, RunRecord, StageRecord

TRAINER = """import helper

FORMAT_VERSION = 2
activation = "silu"

def parse_config(): ...
def launch(): ...
class Trainer: ...
"""


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_point(real, folder, loss, trainer=TRAINER, metrics=None, outcome="completed", **config):
    folder.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256(trainer.encode()).hexdigest()
    saved = json.loads((real / "config.json").read_text())
    saved |= {"config": saved["config"] | config, "trainer_sha256": digest}
    results = json.loads((real / "metrics.json").read_text())
    results |= {"best_val_loss": loss, "val_loss": loss, "trainers": [digest]} | (metrics or {})
    events = [{"event": "start", "time": 0, "gpus": 2}, {"event": "end", "time": 1800, "outcome": outcome}]
    lines = [json.dumps(event | {"job": "1", "submission": 1}) + "\n" for event in events]

    (folder / "trainer.py").write_text(trainer)
    (folder / "config.json").write_text(json.dumps(saved))
    (folder / "metrics.json").write_text(json.dumps(results))
    (folder / "history.jsonl").write_bytes((real / "history.jsonl").read_bytes())
    (folder / "attempts.jsonl").write_text("".join(lines))


def write_record(folder, points, trainer=TRAINER, beside=None, trains=True):
    """As if the trainer had been given as TRAINER, with the files `beside` it."""
    (folder / "project").mkdir(parents=True, exist_ok=True)
    for name, text in {"my_gpt.py": trainer, **(beside or {})}.items():
        (folder / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "project" / name).write_text(text)
    stage = StageRecord("job", points, trains=trains, pending=points)
    settings = {"TRAINER": str(folder / "project/my_gpt.py")}
    created = len(list(folder.parent.iterdir()))
    Run(folder, RunRecord("train", "local", created, [stage], settings=settings, log_dir=str(folder))).save()
    return folder


def write_sweep(real, folder, losses, trainer=TRAINER, beside=None, **options):
    """SWEEP="seed=..."; `losses` are by seed."""
    for seed, loss in losses.items():
        write_point(real, folder / f"seed={seed}", loss, trainer, seed=seed, **options)
    return write_record(folder, [f"seed={seed}" for seed in losses], trainer, beside)


def write_run(real, folder, loss, trainer=TRAINER, beside=None, **options):
    write_point(real, folder, loss, trainer, **options)
    return write_record(folder, [""], trainer, beside)
