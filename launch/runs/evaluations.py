"""What `eval` jobs have found, by the model that they scored."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ..files import Json, read_json
from ..record import Run
from ..runtime import attempts

VERSION = 1  # of eval.json


@dataclass(frozen=True)
class Evaluation:
    run: str  # the eval job's
    weights: str  # the file within the model's folder; model.safetensors is the final one
    mixture: str | None  # if a mixture of checkpoints was scored in its place
    data: str | None  # the folder or text that the loss is of; None if no loss was taken
    data_sha256: str | None
    is_own_data: bool  # the rows that the run itself was validated on. Only then is the loss the run's own
    val_loss: float | None
    bits_per_byte: float | None
    tasks: dict[str, Json]  # by label: correct, count, accuracy and centered
    limit: int | None  # if set, the tasks were cut to this many items
    core: float | None

    @property
    def is_final(self) -> bool:
        return self.weights == "model.safetensors"


def parse(name: str, saved: Json) -> Evaluation:
    data = saved["data"] or {}
    return Evaluation(
        run=name,
        weights=saved["weights"],
        mixture=saved["mixture"],
        data=data.get("path"),
        data_sha256=data.get("sha256"),
        is_own_data=data.get("own", False),
        val_loss=saved["val_loss"],
        bits_per_byte=saved["bits_per_byte"],
        tasks=saved["tasks"],
        limit=saved["limit"],
        core=saved.get("core"),
    )


def model_folder(saved: Json, runs_dir: Path) -> Path | None:
    """None for a model from the hub, and if the folder has been trained further, or now holds another run."""
    recorded = Path(saved["model"])
    then = saved["model_metrics"]
    if not then:
        return None
    for folder in (runs_dir / recorded.name, runs_dir / recorded.parent.name / recorded.name, recorded):
        now = attempts.metrics(folder)  # the runs may have moved, so it is known by its results
        if all(now.get(key) == value for key, value in then.items()):
            return folder
    return None


def by_model(runs: list[Run]) -> dict[Path, list[Evaluation]]:
    """The finished evaluations among these runs, in their order, for each run's or point's folder that has any."""
    found: dict[Path, list[Evaluation]] = {}
    for run in runs:
        saved = read_json(run.folder / "eval.json")
        if saved.get("schema_version") != VERSION:
            continue
        try:
            if folder := model_folder(saved, run.folder.parent):
                found.setdefault(folder, []).append(parse(run.name, saved))
        except (AttributeError, KeyError, TypeError):  # it has been damaged
            continue
    return found
