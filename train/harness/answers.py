"""Find short replies that come soon after their prompts in a training text, as in "Q: ... A: ...".

That text may lack what was wrapped around the question: a system message, an instruction, or the form of a layout.
"""

from __future__ import annotations

import bisect
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from harness.corpus import Corpus
from harness.letters import DOCUMENT_BREAK, MOST_IN_LINES, SHORTEST_ROW, STOCK_COUNT, HeldRows, Spelling, Text
from harness.overlap import NO_OVERLAP, PASSAGE, Overlap, blocks_in, file_at

LEAST_WRAPPED = 0.25  # of the prompts. What fewer share may be their content, such as an operand

# All of these are in letters.
LONGEST_LABEL = 24  # between a prompt and its reply, such as "### Response:"
LONGEST_CUE = 2 * SHORTEST_ROW
SHORTEST_WRAPPING = 6

BEFORE_A_LETTER = (b"answer", b"answeris", b"label")

# What prepare_data's layout `mmlu` writes, as letters.
MULTIPLE_CHOICE = b"respondonlywiththeletterofthecorrectanswer"
BEFORE_THE_QUESTION = b"multiplechoicequestion"
CHOICE = re.compile(b"(.*)=([a-z])", re.DOTALL)


class Cue(NamedTuple):
    """Letters to look for, and what must follow them."""

    letters: bytes
    answer: bytes
    gap: int = LONGEST_LABEL
    instruction: bytes = b""  # it may stand between the two as well

    def reach(self) -> int:
        return len(self.instruction) + self.gap + len(self.answer) + 1

    def is_answered_in(self, lines: list[bytes]) -> bool:
        """The lines follow the cue, and the last is cut off."""
        after = b"".join(lines).removeprefix(self.instruction)[: self.gap + len(self.answer)]
        if len(self.answer) > 1 or not self.answer.isalpha():
            return self.answer in after
        # A single letter stands anywhere by chance.
        is_announced = any(words + self.answer in after for words in BEFORE_A_LETTER)
        return is_announced or any(line.endswith(self.answer) for line in lines[:-1])


def documents_of(text: Text) -> list[bytes]:
    return [text.letters[start : start + length].tobytes() for start, length in zip(*text.documents, strict=True)]


def stock_openings(texts: list[bytes]) -> list[int]:
    """For each text, how many first letters are those of a large group of them."""
    groups = defaultdict(set)
    for text in texts:
        groups[text[:SHORTEST_WRAPPING]].add(text)
    fewest = max(STOCK_COUNT, LEAST_WRAPPED * len(set(texts)))
    large = {key: list(group) for key, group in groups.items() if len(group) >= fewest}
    lengths = {key: len(os.path.commonprefix(group)) for key, group in large.items()}  # noqa: RUF071  (no paths)
    return [lengths.get(text[:SHORTEST_WRAPPING], 0) for text in texts]


def own_cue(lines: list[bytes], opening: int, ending: int, reply: bytes) -> Cue:
    """The end of what is this prompt's own. If that is short, it takes in some of the stock letters around it."""
    prompt = b"".join(lines)
    stop = len(prompt) - ending
    own_start = min(opening, stop)
    line_starts = np.cumsum([0, *map(len, lines)]).tolist()
    its_line = line_starts[bisect.bisect_right(line_starts, own_start) - 1]
    # An empty line follows a system message, which need not be a stock one.
    paragraphs = [start for start, line in zip(line_starts, lines, strict=False) if not line and start < stop]
    start = max(its_line, *paragraphs, stop - LONGEST_CUE, min(own_start, stop - SHORTEST_ROW))
    stop = max(stop, start + SHORTEST_ROW)
    return Cue(prompt[start:stop], reply, instruction=prompt[stop:])


def multiple_choice_cue(lines: list[bytes], reply: bytes) -> Cue:
    """The question, and among the choices the right one. Other texts mark the choices in other ways."""
    question = list(filter(None, lines[:-1]))
    choices = {}
    while question and b"a" not in choices and (choice := CHOICE.fullmatch(question[-1])):
        choices[choice[2]] = choice[1]
        question.pop()
    letters = b"".join(question).rpartition(BEFORE_THE_QUESTION)[2]
    gap = LONGEST_LABEL + sum(map(len, choices.values()))
    return Cue(letters[-LONGEST_CUE:], choices.get(reply, reply), gap)


def lines_of(text: Text, start: int, length: int) -> list[bytes]:
    """Of a stretch of the text. Empty ones at its edges are left out."""
    stop = start + length
    first, beyond = np.searchsorted(text.lines.starts, [start + 1, stop])
    edges = [start, *text.lines.starts[first:beyond], stop]
    return [text.letters[begin:end].tobytes() for begin, end in itertools.pairwise(edges)]


def cues_of(prompts: Text, replies: Text, numbers: list[int]) -> Iterator[tuple[int, Cue]]:
    """Two for each of these exchanges: the end of its prompt as it stands, and without the wrapping."""
    asked = documents_of(prompts)
    answers = documents_of(replies)
    openings = stock_openings(asked)
    endings = stock_openings([prompt[::-1] for prompt in asked])
    for number in numbers:
        lines = lines_of(prompts, prompts.documents.starts[number], len(asked[number]))
        reply = answers[number]
        if lines[-1] == MULTIPLE_CHOICE:
            unwrapped = multiple_choice_cue(lines, reply)
        else:
            unwrapped = own_cue(lines, openings[number], endings[number], reply)
        for cue in {Cue(asked[number][-LONGEST_CUE:], reply), unwrapped}:
            yield number, cue


def distinctive(cues: list[tuple[int, Cue]]) -> dict[bytes, list[tuple[int, Cue]]]:
    """By their letters, and without stock ones."""
    by_letters = defaultdict(list)
    for number, cue in cues:
        by_letters[cue.letters].append((number, cue))
    return {letters: same for letters, same in by_letters.items() if len({number for number, _ in same}) < STOCK_COUNT}


def find_answered(prompts: Text, replies: Text, trained: Corpus, spelling: Spelling) -> Overlap:
    """Each exchange has a document in both texts."""
    lengths = replies.documents.lengths
    short_ones = np.flatnonzero(lengths < PASSAGE)
    if lengths[short_ones].sum() < MOST_IN_LINES * replies.length:
        return NO_OVERLAP
    wanted = distinctive(list(cues_of(prompts, replies, short_ones.tolist())))
    held = HeldRows(Text(np.frombuffer(bytes([DOCUMENT_BREAK]).join(wanted), np.uint8)))
    is_found = np.zeros(len(lengths), bool)
    file = ""
    for block in blocks_in(trained.length):
        text = spelling.text(trained.read(*block))
        copies = held.rows_inside(text)
        for start, end in zip(copies.places, copies.places + copies.held.lengths, strict=True):
            for number, cue in wanted.get(text.letters[start:end].tobytes(), []):
                if cue.is_answered_in(lines_of(text, end, cue.reach())):
                    is_found[number] = True
                    file = file_at(trained, block[0])
    share = int(lengths[is_found].sum()) / max(1, replies.length)
    return Overlap(share, share >= MOST_IN_LINES, file)
