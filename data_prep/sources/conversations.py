"""Read conversations in the layouts that people keep them in, and bring them into one standard form.

In the standard form, a user and the assistant take turns, the user first. A user's content is a string, and the
assistant's is a list of parts. A conversation travels through the preparation as that form's JSON text. So it is a
document like any other, and splitting, interleaving, downloading and resuming need no code of their own for it.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..common import BadSource, column_named, well_formed

Row = Mapping[str, Any]  # as a user's file has it, so unchecked
Message = dict[str, Any]  # {"role": ..., "content": ...}

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
}
PART_TYPES = ("text", "python", "python_output")
EXPECTED_COLUMNS = "messages, conversations, instruction with output, or prompt with completion"
LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
CALCULATION = re.compile(r"<<([^>]+)>>")


class Malformed(Exception):
    """What is wrong with one conversation. The reader adds where it stands."""


class HoldsConversations(BadSource):
    """A source that was read as text holds conversations."""

    def __init__(self, where: str) -> None:
        super().__init__(
            f"{where}: this is a conversation, but the source is read as text. "
            "Keep text and conversations in separate sources, and read these with: -- --content conversations"
        )


# The standard form


def string_in(value: object, what: str) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        raise Malformed(f"{what} is missing")
    raise Malformed(f"{what} is of type {type(value).__name__}, not a string")


def parts_of(content: object, what: str) -> list[dict[str, str]]:
    """A message's content, which is a string or a list of parts."""
    if not isinstance(content, list):
        return [{"type": "text", "text": string_in(content, f"the content of {what}")}]
    parts = []
    for part in content:
        if not isinstance(part, dict):
            raise Malformed(f"{what} has a part that is not an object with a type and a text")
        kind = part.get("type")
        if kind not in PART_TYPES:
            raise Malformed(f"{what} has a part of type {str(kind)[:30]!r}; the types are {', '.join(PART_TYPES)}")
        parts.append({"type": kind, "text": string_in(part.get("text"), f"the text of a part of {what}")})
    return parts


def standard_message(message: object, what: str) -> Message:
    """`role` and `content` are OpenAI's keys, and `from` and `value` are ShareGPT's."""
    if not isinstance(message, dict):
        raise Malformed(f"{what} is not an object with a role and a content")
    role_key, content_key = ("from", "value") if message.get("from") else ("role", "content")
    given_role = string_in(message.get(role_key), f"the role of {what}")
    role = ROLES.get(given_role.strip().lower())
    if not role:
        raise Malformed(f"{what} has the role {given_role[:30]!r}; the roles are system, user and assistant")
    # To ignore either of these would train the model on something other than the file says.
    if message.get("tool_calls") or message.get("function_call"):
        raise Malformed(f"{what} has tool calls, which can only be given as parts of type python and python_output")
    if role == "assistant" and message.get("weight") not in (None, 1):
        raise Malformed(f"{what} has a weight other than 1, but every assistant message is trained on")

    parts = parts_of(message.get(content_key), what)
    if role == "assistant":
        return {"role": role, "content": parts}
    if any(part["type"] != "text" for part in parts):
        raise Malformed(f"{what} has a python or python_output part, which only the assistant may have")
    return {"role": role, "content": "".join(part["text"] for part in parts)}


def standard_form(messages: list[Any]) -> list[Message]:
    """There is no token for the system's role. As in nanochat, its message goes in front of the user's first."""
    turns = [standard_message(message, f"message {number}") for number, message in enumerate(messages, 1)]
    system = turns.pop(0) if turns and turns[0]["role"] == "system" else None
    first_number = 2 if system else 1
    for index, turn in enumerate(turns):
        expected = "assistant" if index % 2 else "user"
        if turn["role"] != expected:
            raise Malformed(
                f"message {first_number + index} is the {turn['role']}'s, where the {expected}'s is due; "
                "after one optional system message, the user and the assistant must take turns"
            )
    if len(turns) < 2:
        raise Malformed("it has no assistant message, and so nothing to train on")
    if system:
        turns[0]["content"] = f"{system['content']}\n\n{turns[0]['content']}"
        turns[0]["system_length"] = len(system["content"])  # in characters, by which it is cut off again
    return turns


def as_document(messages: list[Any]) -> str:
    """One line of JSON."""
    return well_formed(json.dumps(standard_form(messages), ensure_ascii=False))


def turns_in(document: str) -> list[Message]:
    return json.loads(document)


def system_message_alone(document: str) -> str | None:
    """A conversation that has nothing but this one's system message. None if this one has none."""
    first = turns_in(document)[0]
    if not first.get("system_length"):
        return None
    system = {"role": "system", "content": first["content"][: first["system_length"]]}
    return as_document([system, *exchange("", "")])


def without_system_message(document: str) -> str | None:
    """The rest of a conversation. None if it has no system message."""
    first, *others = turns_in(document)
    if not first.get("system_length"):
        return None
    question = {"role": "user", "content": first["content"][first["system_length"] :].removeprefix("\n\n")}
    return as_document([question, *others])


def texts_in(turns: list[Message]) -> list[str]:
    """The strings that are encoded one by one, in order."""
    texts = []
    for turn in turns:
        if turn["role"] == "user":
            texts.append(turn["content"])
        else:
            texts += [part["text"] for part in turn["content"]]
    return texts


# The layouts: each turns a row into messages


def exchange(prompt: object, reply: object) -> list[Message]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def list_in(value: object, column: str) -> list[Any]:
    if isinstance(value, str):  # a CSV file can only hold a list as JSON text
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise Malformed(f"{column!r} is a string that is not JSON, where a list is due") from None
    if isinstance(value, dict) and value and all(isinstance(cells, list) for cells in value.values()):
        # Before version 4, the datasets library stored a list of objects as an object of lists.
        if len({len(cells) for cells in value.values()}) > 1:
            raise Malformed(f"the lists in {column!r} have different lengths")
        return [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]
    if not isinstance(value, list):
        raise Malformed(f"{column!r} is not a list")
    return value


def optional_text(row: Row, column: str) -> str:
    value = row.get(column)
    if value is None or value != value:  # pandas writes NaN for an empty cell
        return ""
    return string_in(value, repr(column))


def with_system(row: Row, messages: list[Any]) -> list[Any]:
    """Some datasets keep the system message in a column of its own, and some have it in both places."""
    system = optional_text(row, "system")
    if not system.strip():
        return messages
    if messages and standard_message(messages[0], "message 1")["role"] == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]


def from_messages(row: Row) -> list[Any]:
    return with_system(row, list_in(row["messages"], "messages"))


def from_instruction(row: Row) -> list[Any]:
    """Alpaca's layout. `history` holds the earlier turns, as pairs."""
    messages = []
    for pair in list_in(row.get("history") or [], "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise Malformed("'history' is not a list of pairs, each with an instruction and its output")
        messages += exchange(*pair)
    pieces = [string_in(row["instruction"], "'instruction'"), optional_text(row, "input")]
    prompt = "\n\n".join(piece for piece in pieces if piece.strip())
    return with_system(row, messages + exchange(prompt, string_in(row["output"], "'output'")))


def holds_messages(cell: object) -> bool:
    """Whether it is a list, or a list of messages as JSON text. Any other string is what the user wrote."""
    if isinstance(cell, str) and cell.startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            return is_message_list(json.loads(cell))
    return isinstance(cell, list)


def from_completion(row: Row) -> list[Any]:
    """TRL's layout: two strings, or two lists of messages."""
    if holds_messages(row["prompt"]):
        return with_system(row, list_in(row["prompt"], "prompt") + list_in(row["completion"], "completion"))
    prompt = string_in(row["prompt"], "'prompt'")
    return with_system(row, exchange(prompt, string_in(row["completion"], "'completion'")))


def from_mmlu(row: Row) -> list[Any]:
    """nanochat's prompt. No space comes before a letter, so that it is the same token as the bare letter replied."""
    choices = list_in(row["choices"], "choices")
    answer = row["answer"]
    if isinstance(answer, str) and re.fullmatch("[0-9]{1,2}", answer):  # from a CSV file
        answer = int(answer)
    if len(choices) > len(LETTERS):
        raise Malformed(f"it has more than {len(LETTERS)} choices")
    if type(answer) is not int or not 0 <= answer < len(choices):
        raise Malformed(f"'answer' is not the number of one of its {len(choices)} choices, counting from 0")
    question = string_in(row["question"], "'question'")
    lines = [f"Multiple Choice question: {question}"]
    for letter, choice in zip(LETTERS, choices, strict=False):
        lines.append(f"- {string_in(choice, 'a choice')}={letter}")
    lines += ["", "Respond only with the letter of the correct answer."]
    return exchange("\n".join(lines), LETTERS[answer])


def from_gsm8k(row: Row) -> list[Any]:
    """Each <<expression=result>> in the answer becomes a call of the calculator, and its output."""
    parts = []
    pieces = CALCULATION.split(string_in(row["answer"], "'answer'"))  # text and calculations, by turns
    for index, piece in enumerate(pieces):
        if index % 2 == 0:
            parts.append({"type": "text", "text": piece})
            continue
        expression, result = piece.rsplit("=", 1) if "=" in piece else (piece, "")
        parts.append({"type": "python", "text": expression})
        parts.append({"type": "python_output", "text": result})
    return exchange(string_in(row["question"], "'question'"), parts)


@dataclass(frozen=True)
class Layout:
    to_messages: Callable[[Row], list[Any]]
    required: tuple[str, ...]  # columns
    optional: tuple[str, ...] = ()


LAYOUTS = {
    "messages": Layout(from_messages, ("messages",), ("system",)),
    "instruction": Layout(from_instruction, ("instruction", "output"), ("input", "system", "history")),
    "completion": Layout(from_completion, ("prompt", "completion"), ("system",)),
    "mmlu": Layout(from_mmlu, ("question", "choices", "answer")),
    "gsm8k": Layout(from_gsm8k, ("question", "answer")),
}
# The other two are never guessed: `question` and `answer` may need a passage beside them, or hold a literal <<.
RECOGNISED = ("messages", "instruction", "completion")
SPELLINGS = {  # of the columns that have several
    "messages": ("messages", "conversations", "conversation"),
    "input": ("input", "context"),
    "output": ("output", "response"),
    "system": ("system", "system_prompt"),
}


@dataclass(frozen=True)
class Match:
    """A layout that fits a table."""

    layout: Layout
    columns: dict[str, str]  # the table's name for each of the layout's columns


@dataclass
class Reader:
    """Turns rows into documents."""

    column: str = "text"  # unless it is "text", the user has named the column with the messages
    layout: str = ""  # empty to recognise it by the columns
    skip_malformed: bool = False
    skipped: dict[str, str] = field(default_factory=dict)  # each fault by its place, as a row may be read many times
    matches: dict[tuple[str, ...], Match | None] = field(default_factory=dict)  # every row of JSON asks

    def find_column(self, names: list[str], wanted: str) -> str | None:
        spellings = SPELLINGS.get(wanted, (wanted,))
        if wanted == "messages" and self.column != "text":
            spellings = (self.column,)
        found = (column_named(names, spelling) for spelling in spellings)
        return next(filter(None, found), None)

    def layouts(self) -> list[Layout]:
        if self.layout:
            return [LAYOUTS[self.layout]]
        if self.column != "text":
            return [LAYOUTS["messages"]]
        return [LAYOUTS[name] for name in RECOGNISED]

    def find_match(self, names: list[str]) -> Match | None:
        for layout in self.layouts():
            found = {wanted: self.find_column(names, wanted) for wanted in (*layout.required, *layout.optional)}
            if all(found[wanted] for wanted in layout.required):
                return Match(layout, {wanted: name for wanted, name in found.items() if name})
        return None

    def match(self, names: list[str]) -> Match | None:
        key = tuple(names)
        if key not in self.matches:
            self.matches[key] = self.find_match(names)
        return self.matches[key]

    def mismatch(self, names: list[str]) -> str:
        expected = EXPECTED_COLUMNS
        if self.layout:
            expected = ", ".join(LAYOUTS[self.layout].required)
        elif self.column != "text":
            expected = self.column[:30]
        return f"a conversation needs the columns {expected}, and this has {shown_columns(names)}"

    def no_columns(self, names: list[str], where: str) -> BadSource:
        return BadSource(f"{where}: {self.mismatch(names)}. Rename the columns, or leave this data out")

    def columns_in(self, names: list[str], where: str) -> list[str]:
        """Those that must be read."""
        match = self.match(names)
        if not match:
            raise self.no_columns(names, where)
        return list(match.columns.values())

    def messages_in(self, record: object) -> list[Any]:
        if isinstance(record, list):
            return record
        if not isinstance(record, dict):
            raise Malformed("it is neither an object nor a list of messages")
        match = self.match(list(record))
        if not match:
            raise Malformed(self.mismatch(list(record)))
        return match.layout.to_messages({wanted: record[name] for wanted, name in match.columns.items()})

    def document(self, record: object, where: object) -> str | None:
        """None for a malformed conversation that is skipped."""
        try:
            return as_document(self.messages_in(record))
        except Malformed as fault:
            if self.skip_malformed:
                self.skipped[str(where)] = str(fault)
                return None
            raise BadSource(
                f"{where}: this conversation is malformed: {fault}. "
                "Fix or remove it, or leave out all such conversations with: -- --skip-malformed"
            ) from None

    def notes(self) -> list[str]:
        if not self.skipped:
            return []
        where, fault = next(iter(self.skipped.items()))
        return [
            f"malformed conversations are left out: {len(self.skipped):,} were seen, the first at {where} ({fault})"
        ]


def is_message_list(value: object) -> bool:
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    return value[0].keys() >= {"role", "content"} or value[0].keys() >= {"from", "value"}


def is_message_or_part(value: object) -> bool:
    return is_message_list([value]) or (isinstance(value, dict) and value.get("type") in PART_TYPES)


def from_json_cell(cell: str) -> object:
    """The datasets library stores a string that is valid JSON as it stands. So the reply `42` must stay a string."""
    value = json.loads(cell)
    first = value[0] if isinstance(value, list) and value else value
    return value if isinstance(value, str) or is_message_or_part(first) else cell


def shown_columns(names: list[str]) -> str:
    return ", ".join(repr(name[:30]) for name in names[:12]) or "nothing"


def no_text_column(where: str, names: list[str], wanted: str) -> BadSource:
    """The error for a table that is read as text, and lacks the column."""
    if Reader(wanted).match(names):
        return HoldsConversations(where)
    found = shown_columns(names)
    return BadSource(
        f"{where}: there is no {wanted!r} among {found}. Name the one with the text: -- --text-column NAME. "
        f"Conversations need the columns {EXPECTED_COLUMNS}"
    )
