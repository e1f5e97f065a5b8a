"""The tasks of CORE (DCLM, arXiv 2406.11794), as nanochat scores them: its bundle of files, and each item's prompts."""

from __future__ import annotations

import csv
import difflib
import hashlib
import json
import os
import random
import shutil
import sys
import tempfile
import urllib.request
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

import yaml

from evaluation.scoring import Prompt, Score, common_start
from harness.errors import UserError, first_line, is_disk_full, writing_in

BUNDLE_URL = "https://karpathy-public.s3.us-west-2.amazonaws.com/eval_bundle.zip"
CORE = frozenset(
    (
        *("agi_eval_lsat_ar", "arc_challenge", "arc_easy", "bigbench_cs_algorithms", "bigbench_dyck_languages"),
        *("bigbench_language_identification", "bigbench_operators", "bigbench_qa_wikidata"),
        *("bigbench_repeat_copy_logic", "boolq", "commonsense_qa", "copa", "coqa", "hellaswag", "hellaswag_zeroshot"),
        *("jeopardy", "lambada_openai", "openbook_qa", "piqa", "squad", "winograd", "winogrande"),
    )
)
FIELDS = {
    "multiple_choice": "query, choices and gold",
    "schema": "context_options, continuation and gold",
    "language_modeling": "context and continuation",
}


# The bundle


def unpack(archive: Path, name: str, folder: Path) -> None:
    """The folder appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        try:
            with zipfile.ZipFile(archive) as content:
                content.extractall(f"{scratch}/whole")
        except (zipfile.BadZipFile, EOFError) as error:
            raise UserError(f"{name} is no whole zip file ({error}): give EVAL_BUNDLE an undamaged copy") from None
        if not index_folder(Path(scratch, "whole")):
            raise UserError(f"{name} holds no core.yaml: give EVAL_BUNDLE nanochat's eval_bundle.zip")
        try:
            Path(scratch, "whole").rename(folder)
        except OSError:
            if not folder.exists():  # or another command was quicker
                raise


def download(url: str, folder: Path) -> None:
    print(f"downloading the tasks from {url}, once", file=sys.stderr, flush=True)
    with tempfile.NamedTemporaryFile(dir=folder.parent) as archive:
        try:
            with urllib.request.urlopen(url, timeout=30) as reply:
                shutil.copyfileobj(reply, archive)
        except (OSError, HTTPException) as error:
            if is_disk_full(error):
                raise
            raise UserError(
                f"the tasks cannot be downloaded from {url} ({first_line(error)}): "
                "fetch that file where there is internet, and give it as EVAL_BUNDLE"
            ) from None
        archive.flush()
        unpack(Path(archive.name), url, folder)


def index_folder(folder: Path) -> Path | None:
    return next((path for path in (folder, folder / "eval_bundle") if (path / "core.yaml").is_file()), None)


def find_bundle(given: str, cache: Path, fetch: bool = True) -> Path | None:
    """The folder with core.yaml, from a folder, a zip file or an address. None if it would have to be fetched."""
    given = given or BUNDLE_URL
    is_address = given.startswith(("http://", "https://"))
    folder = path = Path(given).expanduser().absolute()
    if is_address or path.is_file():
        key = given.encode() if is_address else path.read_bytes()
        folder = cache / "eval_bundles" / hashlib.sha256(key).hexdigest()[:16]
        if not folder.exists():
            if not fetch:
                return None
            with writing_in(folder.parent, "free some space there, or give CACHE_DIR another folder"):
                folder.parent.mkdir(parents=True, exist_ok=True)
                if is_address:
                    download(given, folder)
                else:
                    unpack(path, given, folder)
    if found := index_folder(folder):
        return found
    raise UserError(f"there is no core.yaml in {folder}: give EVAL_BUNDLE nanochat's eval_bundle.zip, or its folder")


# Tasks and items


@dataclass(frozen=True)
class Item:
    options: list[tuple[str, str]]  # each one's text and answer; an item of language modelling has one
    gold: int


@dataclass(frozen=True)
class Question:
    """An item as a model is asked it."""

    prompts: list[Prompt]
    is_cropped: bool  # the model cannot take all of a prompt
    answer_fits: bool  # it can take all that is scored


def parse_item(kind: str, line: str) -> Item:
    """Raises KeyError, TypeError or ValueError if the line is no such item."""
    values = json.loads(line)
    if kind == "language_modeling":
        item = Item([(values["context"], values["continuation"])], gold=0)
    elif kind == "schema":
        item = Item([(text, values["continuation"]) for text in as_list(values["context_options"])], values["gold"])
    else:
        item = Item([(values["query"], answer) for answer in as_list(values["choices"])], values["gold"])
    all_text = all(isinstance(part, str) for option in item.options for part in option)
    if not all_text or type(item.gold) is not int or not 0 <= item.gold < len(item.options):
        raise ValueError(line)
    return item


def as_list(value: object) -> list[str]:
    if not isinstance(value, list):
        raise TypeError(value)
    return value


@dataclass(frozen=True)
class Task:
    label: str
    kind: str
    path: Path
    shots: int
    delimiter: str
    baseline: float  # the accuracy of guessing
    listed_items: int = 0  # as the bundle's table has it

    def is_cut_short(self, count: int) -> bool:
        """The table is only a rough guide: it gives arc_challenge twice as many items as that has."""
        return 3 * count < self.listed_items

    def items(self, limit: int = 0) -> list[Item]:
        items = []
        number = 0
        try:
            for number, line in enumerate(self.path.read_text("utf-8-sig").split("\n"), start=1):  # noqa: B007
                if line.strip():
                    items.append(parse_item(self.kind, line))
        except UnicodeError:
            raise UserError(f"{self.path} is not UTF-8: save it as that") from None
        except (KeyError, RecursionError, TypeError, ValueError):
            raise UserError(
                f"{self.path}, line {number}, is no JSON object with a fitting {FIELDS[self.kind]}: restore the file"
            ) from None
        if len(items) <= self.shots:
            raise UserError(f"{self.path} has {len(items)} items, and needs {self.shots + 1}: restore the file")
        if 0 < limit <= self.shots:
            raise UserError(f"{self.label} shows {self.shots} other items as examples: raise --limit above that")
        random.Random(1337).shuffle(items)
        return items[: limit or None]

    def sha256(self, items: Sequence[Item]) -> str:
        """Of all that decides its score, however its file was written."""
        asked = [self.kind, self.shots, self.delimiter, self.baseline, [vars(item) for item in items]]
        return hashlib.sha256(json.dumps(asked).encode()).hexdigest()

    def texts(self, items: Sequence[Item], index: int) -> list[tuple[str, str]]:
        """For each option of an item: all that comes before its answer, and the answer."""

        def up_to_the_answer(text: str) -> str:
            return (text.strip() if self.kind == "language_modeling" else text) + self.delimiter

        examples = ""
        for other in random.Random(1234 + index).sample(range(len(items) - 1), self.shots):
            example = items[other if other < index else other + 1]
            text, answer = example.options[example.gold]
            examples += f"{up_to_the_answer(text)}{answer}\n\n"
        return [(examples + up_to_the_answer(text), answer) for text, answer in items[index].options]

    def question(self, items: Sequence[Item], index: int, encode: Callable[[str], list[int]], most: int) -> Question:
        """`encode` puts BOS first. A prompt of more than `most` tokens keeps its end."""
        texts = self.texts(items, index)
        sequences = [encode(before + answer) for before, answer in texts]
        if self.kind == "multiple_choice":
            starts = [common_start(sequences)] * len(sequences)
        elif self.kind == "schema":
            common_end = common_start([tokens[::-1] for tokens in sequences])
            starts = [max(1, len(tokens) - common_end) for tokens in sequences]
        else:
            starts = [common_start([sequences[0], encode(texts[0][0].strip())])]

        prompts = []
        answer_fits = True
        for tokens, start in zip(sequences, starts, strict=True):
            dropped = max(0, len(tokens) - most)
            answer_fits = answer_fits and start > dropped
            prompts.append(Prompt(tuple(tokens[dropped:]), max(1, start - dropped)))
        return Question(prompts, max(map(len, sequences)) > most, answer_fits)

    def is_right(self, item: Item, question: Question, scores: Sequence[Score]) -> bool:
        if self.kind == "language_modeling":
            return question.answer_fits and scores[0].is_greedy
        losses = [score.mean_loss for score in scores]
        return losses.index(min(losses)) == item.gold

    def centered(self, accuracy: float) -> float:
        return (accuracy - self.baseline) / (1 - self.baseline)


def read_table(path: Path) -> dict[str, dict[str, str]]:
    """Each task's row, by the lower-case headings."""
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            heading, *rows = ([cell.strip() for cell in row] for row in csv.reader(file, skipinitialspace=True))
        names = [name.lower() for name in heading]
        label = names.index("eval task")
        baseline = names.index("random baseline")
        return {row[label]: dict(zip(names, row, strict=False)) for row in rows if len(row) > max(label, baseline)}
    except (OSError, ValueError, csv.Error):
        raise UserError(
            f"{path} is missing, or is no comma-separated UTF-8 with `Eval Task` and `Random baseline`: restore it"
        ) from None


def read_index(bundle: Path) -> dict[str, Task]:
    """A task without a usable baseline gets NaN, and is refused only if it is asked for."""
    table = read_table(bundle / "eval_meta_data.csv")
    tasks = {}
    try:
        for entry in yaml.safe_load((bundle / "core.yaml").read_bytes())["icl_tasks"]:
            label = str(entry["label"])
            row = table.get(label, {})
            listed = row.get("#datapoints", "")
            tasks[label] = Task(
                label=label,
                kind=entry["icl_task_type"],
                path=bundle / "eval_data" / entry["dataset_uri"],
                shots=int(entry["num_fewshot"][0]),
                delimiter=str(entry.get("continuation_delimiter", " ")),
                baseline=percent(row.get("random baseline")),
                listed_items=int(listed) if listed.isdecimal() else 0,
            )
    except (yaml.YAMLError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise UserError(
            f"{bundle}/core.yaml is no list of `icl_tasks` ({type(error).__name__}: {first_line(error)}): restore it"
        ) from None
    return tasks


def percent(text: str | None) -> float:
    try:
        return float(text or "nan") / 100
    except ValueError:
        return float("nan")


def choose_tasks(bundle: Path, wanted: str) -> list[Task]:
    """`wanted` is labels with commas between them. `core` stands for all of the bundle's."""
    known = read_index(bundle)
    labels: list[str] = []
    for label in wanted.replace(",", " ").split():
        labels += list(known) if label.lower() == "core" else [label]
    for label in labels:
        if label not in known:
            close = difflib.get_close_matches(label, known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"give core, or some of {', '.join(known)}"
            raise UserError(f"--tasks: {bundle} has no task {label!r}: {hint}")
    if not labels:
        raise UserError("--tasks names no task: give core, or labels such as copa,winograd")

    tasks = [known[label] for label in dict.fromkeys(labels)]
    if absent := [task for task in tasks if not task.path.is_file()]:
        names = ", ".join(f"{task.label} ({os.path.relpath(task.path, bundle)})" for task in absent)
        raise UserError(f"{bundle} lacks the files of {names}: give EVAL_BUNDLE a whole bundle, or name other --tasks")
    for task in tasks:
        if task.kind not in FIELDS or task.shots < 0:
            raise UserError(f"{bundle}/core.yaml: {task.label} needs shots from 0, and a type of {', '.join(FIELDS)}")
        if not 0 <= task.baseline < 1:
            raise UserError(f"{bundle}/eval_meta_data.csv has no baseline from 0 to 99 for {task.label}: add it")
    return tasks
