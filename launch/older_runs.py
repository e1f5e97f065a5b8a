"""Run folders of formats 1 and 2, and the self-contained trainers of those releases.

Such a run has no bundle. Its job runs the trainer where it lies in the snapshot, and RUN/code/train has a file for each
program, which is asked as its own release asked it.
"""

from __future__ import annotations

import ast
import functools
import json
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .files import Json, read_json, read_toml
from .paths import COMMAND
from .record import Run
from .runtime.attempts import Event

DataFaults = dict[Path, list[str] | None]  # by the folder of each run that was unchecked; None if its data has gone

# Each release's trainer has the number of the format that it writes, and reads its recipe and fields from variables.
MARKS = (rb"^FORMAT_VERSION = [12]\b", rb'"SLOWRUN_RECIPE"', rb'f"SLOWRUN_\{')
SNAPSHOT_SECONDS = 60  # the files of one snapshot are written within this time of one another
# The SHA-256 of each release's trainer, unedited.
RELEASED_TRAINERS = {
    "06baeb8b666c652f1359069cada4974739d22503446dce8bd4b6a7de81ca27be",
    "332ed95ff5a65130c07ae9d9e48dacf6db1291355cbffd58ac5dc345d9d16f72",
}
SHIPPED_TRAINER = "code/train/train_gpt.py"  # in the run folder
PROGRAMS = {"chains": ["chain.py"], "ensemble": ["chain.py", "ensemble.py"]}  # by stage, those built on the trainer
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# Those releases gave a failure no `cause`. Their messages can no longer change, so these words stand for it.
CAUSES = {
    "out of memory at one row": "gpu_memory",
    "the GPU ran out of memory": "gpu_memory",
    "disk or quota is full": "disk_full",
    "no token files": "missing_data",
    "is unfinished": "missing_data",
    "has changed since this run was submitted": "replaced_data",
    "is not finite": "not_finite",
    "are not finite": "not_finite",
    "GPU(s) on": "no_gpu",
}
# Nor did their jobs give an ending a `reason`.
REASONS = {
    "and this job needs it": "unmet_need",
    "was replaced after it was prepared": "replaced_data",
    "made no progress": "no_progress",
    "reached its time limit": "time_limit",
    "died or stopped responding": "lost_host",
    "did not join": "lost_host",
    ": resume the run": "not_requeued",
}
LOST_RANK = ("s (--hang-timeout): ", "lost contact with")
# They had no forks either. One serves for other settings, but not for other data.
OTHER_SETTINGS = re.compile(r"(?s)(.+) holds another run: (?!.*the (?:train|val) data differs).*or (start a new run)")


def is_older_trainer(source: bytes) -> bool:
    return all(re.search(mark, source, re.MULTILINE) for mark in MARKS)


def names_an_older_format(text: str) -> bool:
    """As a self-contained trainer does, however far it has been edited."""
    return bool(re.search(MARKS[0].decode(), text, re.MULTILINE))


def cause_in(text: str) -> str:
    """By a message or a log, for a program that has recorded no cause; empty if it has none of the words above."""
    return next((cause for words, cause in CAUSES.items() if words in text), "")


def with_reason(ending: Event) -> Event:
    """The last event of attempts.jsonl, as a job would write it today."""
    if "reason" in ending:
        return ending
    message = ending.get("message", "")
    reason = next((reason for words, reason in REASONS.items() if words in message), "")
    return {**ending, "reason": reason, "message": message.removesuffix(": resume the run")}


def cause_of_failure(metrics: Json) -> str:
    """Empty if a later format wrote these metrics, or if the message is none of those above."""
    if metrics.get("schema_version") not in (1, 2):
        return ""
    return cause_in(str(metrics.get("error", "")))


def with_fork_advice(message: str) -> str:
    """Their refusal to resume under other settings, with today's advice. Any other message is left as it is."""
    found = OTHER_SETTINGS.fullmatch(message)
    if not found:
        return message
    return f"{message[: found.start(2)]}branch off it: {COMMAND} fork {shlex.quote(found[1])} -- FLAGS"


def stored_format(folder: Path) -> int | None:
    """That of the trainer which has written this folder."""
    return read_json(folder / "config.json").get("schema_version")


def is_held_up_by_metrics(folder: Path, is_completed: bool, is_damaged: bool) -> bool:
    """Whether metrics.json must be set aside for a resume to do anything.

    The trainer of format 1 does nothing where that file says `completed`, and fails if it cannot be read. That of
    format 2 does nothing if its weights open, whatever is in them.
    """
    version = stored_format(folder)
    if version == 1:
        return is_completed or not read_json(folder / "metrics.json")
    return version == 2 and is_damaged


def keeps_no_trainer(folder: Path) -> bool:
    """The trainer of format 1 left no copy of itself beside its checkpoints."""
    return stored_format(folder) == 1


def needs_go_on(folders: list[Path], program: str) -> bool:
    """The trainer of format 1 never continues after an early stop, unless train/go_on.py starts it."""
    if program == "-m" or program.endswith("/finetune.py"):
        return False
    return any(stored_format(folder) == 1 for folder in folders)


def origin_of_weights(folder: Path, metrics: Json) -> tuple[Path, str] | None:
    """The checkpoint that a finished run's weights were taken from, and the prefix of their names in it."""
    prefix = {"last": "", "ema": "ema/", "average": "average/"}.get(str(metrics.get("saved_weights")))
    steps = metrics.get("steps_completed")
    if metrics.get("schema_version") not in (1, 2) or prefix is None or not isinstance(steps, int):
        return None
    checkpoint = folder / f"checkpoints/step_{steps:09d}"
    return (checkpoint / "state.safetensors", prefix) if (checkpoint / "checkpoint.json").exists() else None


def numerics(metrics: Json, config: Json) -> Json:
    """Format 1 recorded no kernels, nor did an ensemble of format 2. They follow from its flags and its device."""
    precision = config.get("precision", "auto")
    on_cpu = metrics.get("device") == "cpu"
    if precision == "auto" and on_cpu and not config.get("cpu_bf16"):
        precision = "fp32"
    elif precision == "auto":
        precision = "auto on " + ", ".join(sorted({name for name, _ in metrics.get("hardware", [])}))
    may_take_fp8 = not on_cpu and config.get("fp8_head") and config.get("compile") != "off"
    fp8_head = "if it works" if may_take_fp8 else False
    return {"precision": precision, "fp8_head": fp8_head, "fp8_layers": config.get("fp8_layers", False)}


def unchecked_data(folder: Path) -> str:
    """A text that is the same for all runs on the same tokens. It is empty if those tokens need no check."""
    saved = read_json(folder / "config.json")
    data = saved.get("data", {})
    if not data.get("surveys") or data.get("checked") or data.get("official"):
        return ""
    return json.dumps([data["surveys"], saved["config"]["input_bin"], saved["config"]["eval_tokens"]])


def data_faults(completed: list[Path], ask: Callable[[list[str]], Any]) -> DataFaults:
    """Those releases trained on leaking data without a word, so their runs' data is checked when they are judged.

    `ask` runs one of the playbook's programs, and returns its answer.
    """
    data_of = {folder: data for folder in completed if (data := unchecked_data(folder))}
    one_run_on = {data: folder for folder, data in data_of.items()}
    if not one_run_on:
        return {}
    answers = ask(["train", "check-data", *map(str, one_run_on.values())])
    by_data = dict(zip(one_run_on, answers, strict=True))
    return {folder: by_data[data] for folder, data in data_of.items()}


def is_older_snapshot(code: Path) -> bool:
    return (code / "train/describe.py").exists() and not (code / "train/harness").exists()


def can_ask_a_copy(code: Path) -> bool:
    """A run of format 1 has no program that could, and goes on as it began: unchecked."""
    return (code / "train/with_trainer.py").exists()


def command_file(command: str) -> str:
    """What stands for `train COMMAND`, within the snapshot."""
    name = "eval_model" if command == "eval" else command.replace("-", "_")
    return f"train/{name}.py"


def program_words(code: Path, program: str, copy: str) -> list[str]:
    """How a job starts the trainer, or a program that is built on it. `copy` is empty for the snapshot's own."""
    if program == "finetune" or not copy:
        return [str(code / f"train/{program or 'train_gpt'}.py")]
    if not program:
        return [copy]
    return [str(code / "train/with_trainer.py"), copy, f"{program}.py"]


def fine_tuning_flags(code: Path, copy: str) -> list[str]:
    """The source's weights are there without its trainer, so that is always named."""
    return [f"--trainer={copy or code / 'train/train_gpt.py'}"]


def description_question(program: str, copy: str, request: Json) -> tuple[list[str], Json]:
    """What stands for `TRAINER --describe`, within the snapshot, and its request."""
    request = request | {"program": program or "train_gpt"}
    if program == "finetune":
        return ["train/describe_finetune.py"], request
    if copy:
        return ["train/with_trainer.py", copy, "describe.py"], request
    return ["train/describe.py"], request


def recipe_for_a_copy(code: Path, name: str, copy: Path) -> Json:
    """A copy has no recipes beside it. These are a shipped one's values, over those that it extends; or empty."""
    source = copy.read_bytes() if copy.is_file() else b""
    if not is_older_trainer(source):
        return {}
    is_of_first_release = bool(re.search(rb"^FORMAT_VERSION = 1\b", source, re.MULTILINE))
    folder = code / "train/recipes"
    dated = folder / f"{name}_2026_07.toml"
    path = folder / f"{name}.toml"
    if is_of_first_release and dated.exists():  # the plain name has since gone to a newer record
        path = dated
    if "/" in name or not path.exists():
        return {}
    values = read_toml(path)
    if is_of_first_release:
        values.pop("mg_every", None)  # it has no meta-gradient step
    if "extends" in values:
        return recipe_for_a_copy(code, values.pop("extends"), copy) | values
    return values


def trainer_of(run: Run, leaf: str) -> Path:
    """The file that a point's job runs. The RUN/trainer.py of such a run is only a record of it."""
    if (swept := run.swept_point(leaf)) and swept.trainer:
        return run.folder / swept.trainer
    return Path(run.record.settings.get("TRAINER") or run.code / "train/train_gpt.py")


def edited_stock_trainer(run: Run) -> list[Path]:
    """The snapshot's train_gpt.py, if it was edited and no point runs it. Only its date can tell."""
    stock = run.code / "train/train_gpt.py"
    used = {trainer_of(run, leaf) for stage in run.record.stages for leaf in stage.points}
    if stock in used or not stock.exists():
        return []
    taken = (run.code / "train/describe.py").stat().st_mtime
    return [stock] if stock.stat().st_mtime > taken + SNAPSHOT_SECONDS else []


def programs_of(folder: Path, stage: str, is_fine_tuning: bool) -> dict[str, Path]:
    """The playbook's files that a run trained by, beside its trainer."""
    names = ["fine_tuning.py"] if is_fine_tuning else PROGRAMS.get(stage, [])
    paths = {name: folder / "code/train" / name for name in names}
    return {name: path for name, path in paths.items() if path.is_file()}


def dumped(value: object, minor: int) -> str:
    """As ast.dump of Python 3.`minor` would write it."""
    if isinstance(value, list):
        return f"[{', '.join(dumped(item, minor) for item in value)}]"
    if not isinstance(value, ast.AST):
        return repr(value)
    fields = dict(ast.iter_fields(value))
    if isinstance(value, DEFINITIONS) and minor == 11:
        fields.pop("type_params", None)
    elif isinstance(value, DEFINITIONS):
        fields.setdefault("type_params", [])
    shown = []
    for name, child in fields.items():
        is_absent = child is None and getattr(type(value), name, ...) is None
        if not is_absent and (minor < 13 or child != []):
            shown.append(f"{name}={dumped(child, minor)}")
    return f"{type(value).__name__}({', '.join(shown)})"


# A sweep file's points were known by digests of ast.dump's text, under whichever Python submitted them.
# The running Python's own comes last, for the f-strings that some releases of 3.12 parse in a way of their own.
DUMPS: list[Callable[[ast.AST], str]] = [
    functools.partial(dumped, minor=11),
    functools.partial(dumped, minor=12),
    functools.partial(dumped, minor=13),
    ast.dump,
]
