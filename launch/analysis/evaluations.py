"""What `eval` jobs have found, by the model that they scored."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from ..files import Json, read_json
from ..record import Run
from ..runtime import attempts

VERSION = 1  # of eval.json
NEARLY_ALL = 0.98  # of the validation tokens: two samples as large have nearly the same loss
PACKING_IN_WORDS = {"best_fit": ", packed by best fit", "conversations": ", the assistant's only,"}


def cropped_in(tasks: Iterable[Json]) -> str:
    """A score from cropped prompts is not averaged with one from whole prompts."""
    count = sum(task.get("cropped", 0) for task in tasks)
    return f", with {count:,} cropped" if count else ""


@dataclass(frozen=True)
class Evaluation:
    run: str  # the eval job's
    weights: str  # the file within the model's folder; model.safetensors is the final one
    mixture: str | None  # if a mixture of checkpoints was scored in its place
    data: str | None  # the folder or text that the loss is of; None if no loss was taken
    data_sha256: str | None
    tokens: int | None  # that the loss is of
    text_bytes: int | None  # if it is of a text, which is then the same for every tokenizer
    is_training_text: bool  # the model was trained on it, and --allow-training-text was given
    is_own_data: bool  # the rows that the run itself was validated on. Only then is the loss the run's own
    val_loss: float | None
    bits_per_byte: float | None
    tasks: dict[str, Json]  # by label: correct, count, accuracy and centered
    limit: int | None  # if set, the tasks were cut to this many items
    core: float | None
    packing: str  # of the rows that the loss is of: contiguous, best_fit or conversations
    row_length: int | None  # of those rows
    share: float | None  # of the validation tokens that contiguous rows take
    chat_tasks: dict[str, Json]  # as `tasks`, and with `whole`, `own` and `sha256`
    chat_core: float | None
    disputed: tuple[str, ...] = ()  # tasks that another evaluation took from other files, under the same name

    @property
    def is_final(self) -> bool:
        return self.weights == "model.safetensors"

    def version_of(self, tasks: dict[str, Json]) -> str:
        """Empty unless their names alone would not say which questions were asked."""
        if tasks.keys().isdisjoint(self.disputed):
            return ""
        digests = " ".join(tasks[label].get("sha256", "") for label in sorted(tasks))
        return f" ({hashlib.sha256(digests.encode()).hexdigest()[:8]})"

    def measures(self) -> dict[str, float]:
        """Its figures, under labels that are the same only where the figures can be compared."""
        found = {}
        source = f"{Path(self.data or '').name} ({(self.data_sha256 or '')[:8]})"
        if self.is_training_text:
            source += ", which it was trained on"
        tokens = f"{self.tokens or 0:,} tokens of {source}"
        if self.packing in PACKING_IN_WORDS:  # the rows' length decides which tokens are discarded
            tokens += f"{PACKING_IN_WORDS[self.packing]} in rows of {self.row_length}"
        elif self.share and self.share < NEARLY_ALL:  # it also decides which tokens are in a sample
            tokens += f", sampled in rows of {self.row_length}"
        text = f"{self.text_bytes:,} bytes of {source}" if self.text_bytes else tokens
        if self.val_loss is not None:
            found[f"val_loss on {tokens}"] = self.val_loss
        if self.bits_per_byte is not None:
            found[f"bits_per_byte on {text}"] = self.bits_per_byte
        for label, task in self.tasks.items():
            items = f" on {task['count']} items" if self.limit else ""
            found[f"{label}{self.version_of({label: task})} accuracy{items}{cropped_in([task])}"] = task["accuracy"]
        if self.core is not None:
            found[f"core{self.version_of(self.tasks)}{cropped_in(self.tasks.values())}"] = self.core
        for label, task in self.chat_tasks.items():
            name = label + self.version_of({label: task})
            if task["own"]:  # two files may have one name
                name = f"{label} ({task['sha256'][:8]})"
            questions = "" if task["whole"] else f" on {task['count']} questions"
            found[f"chat {name} accuracy{questions}{cropped_in([task])}"] = task["accuracy"]
        if self.chat_core is not None:
            benchmarks = {label: task for label, task in self.chat_tasks.items() if not task["own"]}
            found[f"chat_core{self.version_of(benchmarks)}{cropped_in(benchmarks.values())}"] = self.chat_core
        if self.mixture or not self.is_final:
            return {f"{label}, of {self.mixture or self.weights}": value for label, value in found.items()}
        return found


def latest_measures(found: list[Evaluation]) -> dict[str, float]:
    """Of one model's evaluations, which are in the order of their jobs."""
    return {label: value for evaluation in found for label, value in evaluation.measures().items()}


def parse(name: str, saved: Json) -> Evaluation:
    data = saved["data"] or {}
    return Evaluation(
        run=name,
        weights=saved["weights"],
        mixture=saved["mixture"],
        data=data.get("path"),
        data_sha256=data.get("sha256"),
        tokens=saved.get("tokens"),
        text_bytes=data.get("bytes"),
        is_training_text=data.get("training_text") == "found",
        is_own_data=data.get("own", False),
        val_loss=saved["val_loss"],
        bits_per_byte=saved["bits_per_byte"],
        tasks=saved["tasks"],
        limit=saved["limit"],
        core=saved.get("core"),
        packing=data.get("packing", "contiguous"),
        row_length=data.get("row_length"),
        share=data.get("share"),
        chat_tasks=saved.get("chat_tasks", {}),
        chat_core=saved.get("chat_core"),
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


def disputed_tasks(found: Iterable[Evaluation]) -> tuple[str, ...]:
    """The tasks of which several versions were scored. One that a limit has cut says so in its label already."""
    digests: dict[tuple[str, bool, int | None], set[str]] = {}
    for evaluation in found:
        for label, task in (*evaluation.tasks.items(), *evaluation.chat_tasks.items()):
            if "sha256" in task:
                is_chat = "whole" in task
                digests.setdefault((label, is_chat, evaluation.limit), set()).add(task["sha256"])
    return tuple(sorted({label for (label, _, _), seen in digests.items() if len(seen) > 1}))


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
    disputed = disputed_tasks(itertools.chain.from_iterable(found.values()))
    return {folder: [replace(each, disputed=disputed) for each in its] for folder, its in found.items()}
