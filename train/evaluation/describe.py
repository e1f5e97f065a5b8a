"""Check an evaluation's flags, fetch what it needs, and describe it for the launcher, as --describe does for training.

    flags            those of `python train eval`
    has_model        false if the model is still being trained, or lies on a disk that cannot be seen from here
    has_data         false if the same holds for the data
    has_text         false if it holds for --text
    has_bundle       false if it holds for CORE's task files
    has_chat_data    false if it holds for --chat-data
    has_questions    false if it holds for --questions
    fetch            whether a model from the hub, and ChatCORE's task files, may be downloaded
    fetch_bundle     whether CORE's task files may be, into the folder `cache`

A refusal is {"error": message}.
"""

from __future__ import annotations

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

from evaluation import chat_tasks, core_tasks
from evaluation.chat_scoring import REPLY_TOKENS
from evaluation.request import (
    Subject,
    chat_labels,
    check_unseen,
    choose_benchmarks,
    choose_loss_data,
    choose_own_questions,
    choose_tasks,
    has_chat_tasks,
    has_tasks,
    loss_data_from_text,
    parse,
    refuse_trained_questions,
)
from harness.errors import MissingData, UserError
from harness.gpt2_files import GPT2_MERGES, GPT2_VOCABULARY, in_tiktoken_cache
from harness.token_files import find_files
from inference.saved_model import SavedModel
from train_gpt import Config, count_passes, layer_order

Json = dict[str, Any]

SAMPLED_ITEMS = 8
CHARACTERS_PER_TOKEN = 4
USUAL_QUESTION_CHARACTERS = 500


def runs_of_a_layer(saved: SavedModel) -> float:
    """How often a layer runs in one forward pass, on average. It is 1 for a trainer that never reuses layers."""
    if "reuse" not in saved.about["phase"]:
        return 1.0
    known = Config.__dataclass_fields__
    cfg = Config(**{name: value for name, value in saved.about["config"].items() if name in known})
    reuse = saved.about["phase"]["reuse"]
    return count_passes(cfg, reuse) * len(layer_order(cfg, reuse)) / cfg.n_layer


def describe_run(subject: Subject, needs_text: bool) -> Json:
    saved = subject.saved
    assert saved
    if needs_text:
        saved.codec()
    members = list(subject.mixture.weights) if subject.mixture else []
    parameters = sum(math.prod(shape) for shape in saved.shapes.values())

    beside = ("metrics.json", "config.json", "tokenizer.json", "ensemble.json")
    files = [saved.path, *members, *(saved.folder / name for name in beside)]
    tiktoken = []
    if saved.about["tokenizer"] == "gpt2":
        tiktoken = [in_tiktoken_cache(name) for name in (GPT2_VOCABULARY, GPT2_MERGES)]
    return {
        "model_folder": str(saved.folder),
        "model_files": [str(path) for path in files if path.is_file()],
        "trainer": str(saved.trainer or ""),
        "tiktoken_files": [str(path) for path in tiktoken if path.is_file()],
        "parameters": parameters,
        "flops_per_token": 2 * parameters * runs_of_a_layer(saved),
        "members": max(1, len(members)),
    }


def describe_hub_model(subject: Subject) -> Json:
    assert subject.hub
    folder = subject.hub.path
    # Its weights may be in two bytes or in four, and this takes the larger count.
    parameters = sum(path.stat().st_size for path in folder.glob("*.safetensors")) // 2
    return {
        "model_folder": str(folder),
        "model_files": [str(path) for path in sorted(folder.iterdir()) if path.is_file()],
        "parameters": parameters,
        "flops_per_token": 2 * parameters,
    }


def describe_loss(args: argparse.Namespace, subject: Subject) -> Json:
    loss_data = choose_loss_data(args, subject)
    if not loss_data:
        return {"has_loss": False}
    if loss_data.documents:
        tokens = sum(map(len, loss_data.documents)) // characters_per_token(subject)
    else:
        assert loss_data.rows
        tokens = len(loss_data.rows) * subject.cfg.seq_len
    answer: Json = {"loss_tokens": tokens, "is_own_data": loss_data.about["own"]}
    verdict = check_unseen(args, subject, loss_data)
    if verdict == "absent":
        answer["unseen"] = loss_data.about["sha256"]
    elif verdict == "sampled":
        answer["unseen"] = f"{loss_data.about['sha256']}:sampled"
    if data := loss_data.data:
        answer["input_val_bin"] = loss_data.input_val_bin
        answer["data_files"] = {split: [file.name for file in files] for split, files in data.files.items()}
        answer["fingerprint"] = json.dumps(data.facts["surveys"])
    return answer


def check_loss_data(args: argparse.Namespace) -> Json:
    """As far as that can be done without the model."""
    if args.text is not None:
        loss_data_from_text(args)
    elif not has_tasks(args) or args.val:
        find_files(args.input_bin)
    return {}


def characters_per_token(subject: Subject | None) -> int:
    is_bytes = subject and subject.saved and subject.saved.about["tokenizer"] == "bytes"
    return 1 if is_bytes else CHARACTERS_PER_TOKEN


def describe_tasks(args: argparse.Namespace, subject: Subject | None, request: Json) -> Json:
    bundle = core_tasks.find_bundle(args.bundle, Path(request["cache"]), request["fetch_bundle"])
    if not bundle:
        return {}
    tasks = choose_tasks(args, bundle)
    tokens = 0.0
    for task, items in tasks.items():
        sample = [task.texts(items, index) for index in range(min(len(items), SAMPLED_ITEMS))]
        lengths = [len(before + answer) for texts in sample for before, answer in texts]
        characters = sum(lengths) / len(sample)  # of one item, with all its options
        tokens += len(items) * characters / characters_per_token(subject)  # as if no start were shared
    files = [bundle / "core.yaml", bundle / "eval_meta_data.csv", *(task.path for task in tasks)]
    return {
        "bundle": str(bundle),
        "bundle_files": list(map(str, files)),
        "tasks": {task.label: len(items) for task, items in tasks.items()},
        "task_tokens": round(tokens),
        "is_core": {task.label for task in tasks} >= core_tasks.CORE and not args.limit,
    }


def describe_chat_tasks(args: argparse.Namespace, subject: Subject | None, request: Json) -> Json:
    benchmarks = []
    if request["has_chat_data"]:
        benchmarks = choose_benchmarks(args, Path(request["cache"]), request["fetch"])
    own = choose_own_questions(args) if request["has_questions"] else []
    if subject:
        refuse_trained_questions(args, subject, own)

    # What cannot be read from here is taken to have its published size.
    labels = chat_labels(args)
    counts = {label: min(chat_tasks.CHAT_CORE[label].rows, args.limit or sys.maxsize) for label in labels}
    characters = {label: USUAL_QUESTION_CHARACTERS * count for label, count in counts.items()}
    generated = {label for label in labels if chat_tasks.CHAT_CORE[label].question is not chat_tasks.choice_question}
    for task in [*benchmarks, *own]:
        counts[task.label] = len(task.questions)
        characters[task.label] = sum(len(question.message) for question in task.questions)
        if not task.is_multiple_choice:
            generated.add(task.label)

    answer = {
        "chat_tasks": counts,
        "chat_prompt_tokens": sum(characters.values()) // characters_per_token(subject),
        "reply_tokens": sum(counts[label] for label in generated) * REPLY_TOKENS,
        "runs_code": "humaneval" in labels,
    }
    if benchmarks and len(benchmarks) == len(labels):
        answer["chat_data"] = str(benchmarks[0].path.parent)
        answer["chat_files"] = [str(task.path) for task in benchmarks]
    return answer


def describe(request: Json) -> Json:
    args = parse(request["flags"])
    answer: Json = {"has_loss": not has_tasks(args) or args.val is not False or args.text is not None}
    subject = None
    if request["has_model"]:
        try:
            subject = Subject(args, request["fetch"])
        except MissingData:  # a model from the hub, which may not be fetched
            subject = None
    if subject:
        needs_text = has_tasks(args) or args.text is not None or args.retokenize
        answer |= describe_hub_model(subject) if subject.hub else describe_run(subject, needs_text)

    if request["has_data" if args.text is None else "has_text"]:
        try:
            answer |= describe_loss(args, subject) if subject else check_loss_data(args)
        except MissingData as error:
            answer["missing"] = str(error)
    if args.tasks is not None and request["has_bundle"]:
        answer |= describe_tasks(args, subject, request)
    if has_chat_tasks(args):
        answer |= describe_chat_tasks(args, subject, request)
    return answer | {"notes": subject.notes if subject else []}


def main() -> None:
    try:
        answer = describe(json.load(sys.stdin))
    except (UserError, OSError) as error:
        answer = {"error": str(error)}
    print(json.dumps(answer))
