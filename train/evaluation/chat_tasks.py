"""The tasks of ChatCORE, as nanochat asks and marks them, and files of a user's own questions in the same forms."""

from __future__ import annotations

import functools
import hashlib
import json
import re
import statistics
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from harness.errors import UserError, first_line

LARGEST_FILE = 2**27  # bytes
FINAL_NUMBER = re.compile(r"#### (-?[0-9.,]+)")
PLAIN_NUMBER = re.compile(r"-?[0-9][0-9,]*(\.[0-9]+)?")
FENCED_CODE = re.compile(r"```(?:python)?\s*\n(.*?)\n```", re.DOTALL)

Row = dict[str, Any]


class BadRow(Exception):
    """The message says what the row needs."""


@dataclass(frozen=True)
class ChoiceQuestion:
    """The model's answer is the letter with the highest logit."""

    message: str
    letters: list[str]
    answer: str


@dataclass(frozen=True)
class NumberQuestion:
    """The model writes a reply, which must hold `#### NUMBER`."""

    message: str
    answer: str


@dataclass(frozen=True)
class CodeQuestion:
    """The model completes a function, which must pass its tests."""

    message: str
    test: str
    entry_point: str

    def program(self, reply: str) -> str:
        fenced = FENCED_CODE.search(reply)
        code = fenced[1] if fenced else reply
        return f"{leading_imports(self.message)}\n\n{code.strip()}\n\n{self.test}\n\ncheck({self.entry_point})\n"


Question = ChoiceQuestion | NumberQuestion | CodeQuestion


def final_number(text: str) -> str | None:
    """Numbers are compared as text, so 3.0 is not 3."""
    found = FINAL_NUMBER.search(text)
    return found[1].replace(",", "") if found else None


def leading_imports(code: str) -> str:
    imports = []
    for line in map(str.strip, code.split("\n")):
        if line.startswith(("import ", "from ")):
            imports.append(line)
        elif line and not line.startswith("#"):
            break
    return "\n".join(imports)


# From rows to questions


def text_in(row: Row, column: str) -> str:
    text = row.get(column)
    if not isinstance(text, str) or not text.strip():
        raise BadRow(f"needs text in `{column}`")
    return text


def is_list_of_text(value: object) -> TypeGuard[list[str]]:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def labelled_choices(row: Row) -> tuple[list[str], list[str], str]:
    """The choices, their letters and the right one, from ARC's form. It has labels of its own, sometimes digits."""
    choices = row["choices"].get("text")
    letters = row["choices"].get("label")
    answer = row.get("answerKey")
    if not is_list_of_text(letters) or not is_list_of_text(choices) or len(letters) != len(choices):
        raise BadRow("needs `choices.text` and `choices.label` to be lists of text, of one length")
    if not isinstance(answer, str) or answer not in letters or len(set(letters)) < len(letters):
        raise BadRow("needs labels that differ, with `answerKey` among them")
    return choices, letters, answer


def listed_choices(row: Row) -> tuple[list[str], list[str], str]:
    """The same, from MMLU's form: a list of choices, and the right one's index."""
    choices = row.get("choices")
    if not is_list_of_text(choices) or len(choices) > len(string.ascii_uppercase):
        raise BadRow("needs `choices` to be a list of at most 26 texts")
    letters = list(string.ascii_uppercase[: len(choices)])
    answer = row.get("answer")
    if type(answer) is int and 0 <= answer < len(letters):
        answer = letters[answer]
    if not isinstance(answer, str) or answer not in letters:
        raise BadRow("needs `answer` to be the right choice's index, as a whole number from 0, or its capital letter")
    return choices, letters, answer


def choice_question(row: Row) -> ChoiceQuestion:
    read = labelled_choices if isinstance(row.get("choices"), dict) else listed_choices
    choices, letters, answer = read(row)
    if len(choices) < 2:
        raise BadRow("needs at least two `choices`")

    message = f"Multiple Choice question: {text_in(row, 'question')}\n"
    for choice, letter in zip(choices, letters, strict=True):
        message += f"- {choice}={letter}\n"
    message += "\nRespond only with the letter of the correct answer."
    return ChoiceQuestion(message, letters, answer)


def number_question(row: Row) -> NumberQuestion:
    question = text_in(row, "question")
    answer = final_number(row["answer"]) if isinstance(row.get("answer"), str) else None
    if answer is None:
        raise BadRow('needs an `answer` with its number after "#### ", as in "#### 42", or else `choices`')
    return NumberQuestion(question, answer)


def code_question(row: Row) -> CodeQuestion:
    return CodeQuestion(text_in(row, "prompt"), text_in(row, "test"), text_in(row, "entry_point"))


def own_question(row: Row) -> Question:
    """It is never one of code: only HumanEval, asked for by name, runs what a model wrote."""
    if row.get("choices") is not None:
        return choice_question(row)
    question = number_question(row)
    # GSM8K's rule would read 1/2 as 1, and then mark a reply of 1/3 as right.
    if not PLAIN_NUMBER.fullmatch(row["answer"].partition("#### ")[2].strip()):
        raise BadRow('needs its `answer` to end with one plain number after "#### ", such as 42 or -1,200.5')
    return question


class Benchmark(NamedTuple):
    dataset: str  # on the Hugging Face hub
    subset: str
    rows: int  # of its test split
    baseline: float  # the accuracy of guessing
    question: Callable[[Row], Question]


CHAT_CORE = {
    "arc_easy": Benchmark("allenai/ai2_arc", "ARC-Easy", 2376, 0.25, choice_question),
    "arc_challenge": Benchmark("allenai/ai2_arc", "ARC-Challenge", 1172, 0.25, choice_question),
    "mmlu": Benchmark("cais/mmlu", "all", 14042, 0.25, choice_question),
    "gsm8k": Benchmark("openai/gsm8k", "main", 1319, 0.0, number_question),
    "humaneval": Benchmark("openai/openai_humaneval", "openai_humaneval", 164, 0.0, code_question),
}
STANDARD = ("arc_easy", "arc_challenge", "mmlu", "gsm8k")  # those that run no code


def choose_labels(wanted: str) -> list[str]:
    """`wanted` is labels with commas between them."""
    labels: list[str] = []
    for word in wanted.replace(",", " ").split():
        label = word.lower().replace("-", "_")  # nanochat writes ARC-Easy
        if label == "standard":
            labels += STANDARD
        elif label in CHAT_CORE:
            labels.append(label)
        else:
            raise UserError(
                f"--chat-tasks has no task {word!r}: give standard, or some of {', '.join(CHAT_CORE)}. "
                "ChatCORE is standard,humaneval, and HumanEval runs the code that the model writes"
            )
    if not labels:
        raise UserError("--chat-tasks names no task: give standard, or labels such as mmlu,gsm8k")
    return list(dict.fromkeys(labels))


# Files


def parquet_rows(path: Path) -> list[Row]:
    import pyarrow.parquet

    try:
        return pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} cannot be read as Parquet ({first_line(error)}): copy it again") from None


def json_row(line: str, place: str) -> Row:
    try:
        row = json.loads(line)
        json.dumps(row, ensure_ascii=False).encode()  # JSON can hold half a surrogate pair, which is no text
    except (RecursionError, ValueError):
        row = None
    if not isinstance(row, dict):
        raise UserError(f"{place} is not a JSON object of valid text: write one object on each line (JSON Lines)")
    return row


def read_rows(path: Path, name: str) -> Iterator[tuple[str, Row]]:
    """Each row, after its place in words. `name` is what the user calls the file."""
    if not path.is_file():
        raise UserError(f"{name} is no file: give one with a question on each line, as JSON")
    if path.stat().st_size > LARGEST_FILE:
        raise UserError(f"{name} is larger than {LARGEST_FILE >> 20} MB: score it in parts")
    if path.suffix == ".parquet":
        for number, row in enumerate(parquet_rows(path), start=1):
            yield f"{name}, row {number},", row
        return

    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except UnicodeError:
        raise UserError(f"{name} is not UTF-8: save it as that") from None
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        place = f"{name}, line {number},"
        yield place, json_row(line, place)


def read_questions(path: Path, name: str, make: Callable[[Row], Question]) -> list[Question]:
    """In nanochat's shuffled order, so that the first few are a fair sample."""
    questions: list[Question] = []
    for place, row in read_rows(path, name):
        try:
            questions.append(make(row))
        except BadRow as fault:
            raise UserError(f"{place} {fault}") from None
        if type(questions[-1]) is not type(questions[0]):
            raise UserError(f"{place} is of another form than the first question: give each form a file of its own")
    if not questions:
        raise UserError(f"{name} is empty: give a file with questions")
    return [questions[index] for index in np.random.default_rng(42).permutation(len(questions))]


@dataclass(frozen=True)
class ChatTask:
    label: str
    path: Path
    questions: list[Question]
    baseline: float
    is_whole: bool  # it has every row of its benchmark, or of the user's file
    is_own: bool = False

    @property
    def is_multiple_choice(self) -> bool:
        return isinstance(self.questions[0], ChoiceQuestion)

    @functools.cached_property
    def sha256(self) -> str:
        """Of the questions that are asked, however their file was written."""
        return hashlib.sha256(json.dumps([vars(question) for question in self.questions]).encode()).hexdigest()

    def centered(self, accuracy: float) -> float:
        return (accuracy - self.baseline) / (1 - self.baseline)


def benchmark_task(label: str, path: Path, limit: int) -> ChatTask:
    benchmark = CHAT_CORE[label]
    questions = read_questions(path, str(path), benchmark.question)
    asked = questions[: limit or None]
    return ChatTask(label, path, asked, benchmark.baseline, is_whole=len(asked) == len(questions) == benchmark.rows)


def own_task(path: Path, name: str, limit: int) -> ChatTask:
    questions = read_questions(path, name, own_question)
    asked = questions[: limit or None]
    chances = [1 / len(question.letters) for question in asked if isinstance(question, ChoiceQuestion)]
    baseline = statistics.fmean(chances) if chances else 0.0
    label = Path(name).name
    if label in CHAT_CORE:  # it must not be taken for the benchmark
        label += ".jsonl"
    return ChatTask(label, path, asked, baseline, is_whole=len(asked) == len(questions), is_own=True)


def chat_core(scores: dict[str, dict[str, Any]]) -> float | None:
    """None unless every question of all five tasks was asked."""
    if not all(label in scores and scores[label]["whole"] for label in CHAT_CORE):
        return None
    return statistics.fmean(scores[label]["centered"] for label in CHAT_CORE)
