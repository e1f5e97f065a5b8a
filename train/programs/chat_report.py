"""Write a one-page report, report.md, on a model that was pretrained, scored, fine-tuned on conversations and scored.

It only reads the JSON files of those four runs, so it needs no GPU and does not import torch.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

Json = dict[str, Any]

REPORT = Path("report.md")  # a job starts in its run folder

# From karpathy/nanochat at 92d63d4. The repository has no chat scores for the model that holds its record.
NANOCHAT_RECORD = {
    "Hardware": "8 x H100",
    "Training time after step 10": "1.65 h",
    "Validation bits per byte": "0.7180",
    "CORE": "0.2626",
}
NANOCHAT_OCTOBER_2025 = {
    "arc_easy": "0.3876",
    "arc_challenge": "0.2807",
    "mmlu": "0.3151",
    "gsm8k": "0.0455",
    "humaneval": "0.0854",
    "ChatCORE": "0.0884",
}
GPT2_CORE = 0.256525
CLIMBMIX = "karpathy/climbmix-400b-shuffle"
RECORD_ROWS = {"packing": "best_fit", "seq_len": 2048}  # other rows give another loss on the same text
FEWEST_VALIDATION_TOKENS = 10**7  # it had 42M

ON_THE_RECORD = f"""\
nanochat's figures are those of its record of 14 March 2026: depth 24 on ClimbMix, the mean of five runs. That model
predates two changes to Muon that train_nanochat.py has. Its clock leaves out steps 0 to 10. Its bits per byte are
shown only beside a run that was validated as it was: on 10M or more tokens of ClimbMix, in best-fit rows of 2,048.
GPT-2's CORE, the score to exceed, is {GPT2_CORE}."""
ON_THE_CHAT_SCORES = """\
nanochat's figures are those of another model: its depth 20 of October 2025, after fine-tuning and before reinforcement
learning. It has published none for today's model."""
NOT_MEASURED = "not measured"


class Row(NamedTuple):
    label: str
    value: str
    key: str = ""  # among nanochat's figures; empty where they would not compare


class Unfinished(Exception):
    """A run lacks what the report needs. The message is for the user."""


def read_result(folder: Path, name: str) -> Json:
    """One of the files of a run that has completed."""
    try:
        metrics = json.loads((folder / "metrics.json").read_bytes())
        result = json.loads((folder / name).read_bytes())
    except (OSError, ValueError) as error:
        raise Unfinished(f"{folder} has no {name} that can be read ({error}): give a run that has completed") from None
    if metrics.get("status") != "completed":
        raise Unfinished(f"{folder.name} has not completed: resume it first")
    return result


def read_scores(folder: Path, model: Path) -> Json:
    scores = read_result(folder, "eval.json")
    if Path(scores["model"]).name != model.name:
        raise Unfinished(f"{folder.name} has scored {scores['model']}, and not {model}: give that model's own eval")
    if (scored := scores.get("mixture") or scores["weights"]) != "model.safetensors":
        raise Unfinished(f"{folder.name} has scored {scored}, not the final weights: run eval with MODEL={model.name}")
    metrics = read_result(model, "metrics.json")
    then = scores.get("model_metrics") or {}
    if any(metrics.get(key) != value for key, value in then.items()):
        raise Unfinished(f"{model.name} has been trained since {folder.name} scored it: run eval again")
    return scores


def decimals(value: float | None) -> str:
    return NOT_MEASURED if value is None else f"{value:.4f}"


def clock(seconds: float) -> str:
    if seconds >= 1800:
        return f"{seconds / 3600:.2f} h"
    return f"{seconds / 60:.1f} min"


def is_validated_as_the_record(recorded: Json) -> bool:
    """`recorded` is a run's config.json."""
    config = recorded["config"]
    manifest = recorded["data"].get("manifest")
    if not manifest or manifest["source"]["name"] != CLIMBMIX or config.get("input_val_bin"):
        return False
    if min(config["eval_tokens"], manifest["splits"]["val"]["tokens"]) < FEWEST_VALIDATION_TOKENS:
        return False
    return all(config.get(name) == value for name, value in RECORD_ROWS.items())


def training_rows(folder: Path, with_nanochats_clock: bool = False) -> list[Row]:
    metrics = read_result(folder, "metrics.json")
    recorded = read_result(folder, "config.json")
    manifest = recorded["data"].get("manifest")
    hardware = ", then ".join(f"{count} x {name}" for name, count in metrics["hardware"])
    rows = [Row("Run", folder.name)]
    if manifest:
        others = [about["name"] for about in recorded["data"].get("extra", [])]
        rows.append(Row("Data", ", ".join([manifest["source"]["name"], *others])))
        rows.append(Row("Tokenizer", f"{manifest['tokenizer']}, {manifest['vocab_size']:,} tokens"))
    rows += [
        Row("Parameters", f"{metrics['parameter_count']:,}"),
        Row("Training tokens", f"{metrics['tokens_seen']:,} in {metrics['steps_completed']:,} steps"),
        Row("Hardware", hardware, "Hardware"),
        Row("Training time", clock(metrics["train_seconds"])),
    ]
    if with_nanochats_clock:
        seconds = metrics["train_seconds"] - metrics.get("first_steps_seconds", 0)
        rows.append(Row("Training time after step 10", clock(seconds), "Training time after step 10"))
    rows.append(Row("Validation loss", decimals(metrics["val_loss"])))
    key = "Validation bits per byte" if is_validated_as_the_record(recorded) else ""
    rows.append(Row("Validation bits per byte", decimals(metrics["bits_per_byte"]), key))
    return rows


def require_fine_tuning_of(base: Path, chat: Path) -> None:
    lineage = read_result(chat, "metrics.json").get("lineage", [])
    checksum = read_result(base, "metrics.json").get("weights_checksum")
    # A source that was unfinished, or of an older release, has no checksum.
    alike = [source for source in lineage if source.get("checksum") in (None, checksum)]
    if base.name not in [Path(source["folder"]).name for source in alike]:
        raise Unfinished(f"{chat.name} was not fine-tuned from {base.name}: give --base the run that it started from")


def core_row(scores: Json) -> Row:
    if scores.get("core") is None and scores["tasks"]:
        return Row("CORE", f"{NOT_MEASURED}: only a part of it was run", "CORE")
    value = decimals(scores.get("core"))
    if cropped := sum(task["cropped"] for task in scores["tasks"].values()):
        value += f", with {cropped:,} items cropped"
    return Row("CORE", value, "CORE")


def chat_task_row(label: str, task: Json) -> Row:
    value = f"{task['accuracy']:.4f} ({task['correct']:,} of {task['count']:,})"
    if task["cropped"]:
        value += f", {task['cropped']:,} cropped to fit the context"
    if not task["whole"]:
        return Row(label, f"{value}, not the whole task")
    return Row(label, value, label)


def chat_score_rows(scores: Json) -> list[Row]:
    rows = [chat_task_row(label, task) for label, task in scores.get("chat_tasks", {}).items()]
    if scores.get("chat_core") is None:
        return [*rows, Row("ChatCORE", f"{NOT_MEASURED}: it needs all five tasks, whole", "ChatCORE")]
    return [*rows, Row("ChatCORE", decimals(scores["chat_core"]), "ChatCORE")]


def as_text(cell: str) -> str:
    """A run's or a file's name must not become Markdown or HTML."""
    escaped = "".join(f"\\{character}" if character in "\\`*[]<>|&" else character for character in cell)
    return " ".join(escaped.split())


def table(rows: list[Row], their_heading: str = "", theirs: dict[str, str] | None = None) -> str:
    """In Markdown, with its columns lined up so that it also reads well in the job's log."""
    lines = [["", "This run", their_heading]]
    lines += [[as_text(row.label), as_text(row.value), (theirs or {}).get(row.key, "")] for row in rows]
    columns = 3 if theirs else 2
    widths = [max(len(line[column]) for line in lines) for column in range(columns)]
    lines.insert(1, ["-" * width for width in widths])
    padded = ([cell.ljust(width) for cell, width in zip(line, widths, strict=False)] for line in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)


def page(base: Path, base_scores: Path, chat: Path, chat_scores: Path, beside_nanochat: bool) -> str:
    pretraining = [*training_rows(base, beside_nanochat), core_row(read_scores(base_scores, base))]
    fine_tuning = training_rows(chat)
    scores = chat_score_rows(read_scores(chat_scores, chat))
    require_fine_tuning_of(base, chat)

    parts = ["# From text to a chat", "## Pretraining"]
    if beside_nanochat:
        parts += [table(pretraining, "nanochat's record", NANOCHAT_RECORD), ON_THE_RECORD]
    else:
        parts.append(table(pretraining))
    parts += [
        "## Chat fine-tuning",
        table(fine_tuning),
        "Its loss and bits per byte are those of the assistant's tokens.",
    ]
    parts.append("## Chat accuracy")
    if beside_nanochat:
        parts += [table(scores, "nanochat, October 2025", NANOCHAT_OCTOBER_2025), ON_THE_CHAT_SCORES]
    else:
        parts.append(table(scores))
    parts.append(f"Talk to it with: bash submit.sh chat {as_text(chat.name)}")
    return "\n\n".join(parts) + "\n"


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--base", type=Path, required=True, help="the pretraining run")
    parser.add_argument("--base-scores", type=Path, required=True, help="the eval run that has scored it")
    parser.add_argument("--chat", type=Path, required=True, help="the run that has fine-tuned it on conversations")
    parser.add_argument("--chat-scores", type=Path, required=True, help="the eval run that has scored that")
    parser.add_argument("--beside-nanochat", action="store_true", help="add a column of nanochat's own figures")
    return parser.parse_args()


def main() -> None:
    args = parse_flags()
    try:
        text = page(args.base, args.base_scores, args.chat, args.chat_scores, args.beside_nanochat)
        REPORT.write_text(text, encoding="utf-8")
    except (Unfinished, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"{text}\nThis report is {REPORT.absolute()}")
