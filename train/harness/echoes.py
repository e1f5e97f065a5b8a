"""Find validation replies that can be copied from their own conversation, through a slip in how the rows were made.

Editing and extraction rightly copy parts of a prompt. So only a copy of a whole turn counts, and only in many rows.
"""

from __future__ import annotations

import itertools
import re
from typing import NamedTuple

from harness.data import Data
from harness.letters import MOST_SHARED, SHORTEST_ROW
from harness.manifests import spelling_of
from harness.reply_leaks import replies_in
from harness.samples import FEWEST_ROWS, SAMPLED_TOKENS

MOST_ECHOING = 0.25  # of the conversations
MOST_GIVEN_AWAY = 0.9  # of the replies; a prompt that lists two choices ends with the right one half of the time
END_MARKER = rb"<[^<>]{1,20}>$"  # such as </s>, with which a formatted example may close


class Exchange(NamedTuple):
    """Its texts have no whitespace."""

    conversation: int
    prompt_lines: list[bytes]
    reply: bytes

    @property
    def prompt(self) -> bytes:
        return b"".join(self.prompt_lines)


def first_exchanges(data: Data) -> list[Exchange]:
    tokens = data.val.read(0, SAMPLED_TOKENS)
    pieces = dict(enumerate(spelling_of(data).pieces)) | dict.fromkeys(data.special_tokens.values(), b"")

    def lines_of(start: int, stop: int) -> list[bytes]:
        text = b"".join(pieces.get(token, b"") for token in tokens[start:stop].tolist())
        return [b"".join(line.split()) for line in text.splitlines()]

    exchanges = []
    for conversation, prompt, start, stop in zip(*replies_in(tokens, data.bos, data.special_tokens), strict=True):
        exchanges.append(Exchange(int(conversation), lines_of(prompt, start), b"".join(lines_of(start, stop))))
    return exchanges


def echoed_prompts(exchanges: list[Exchange]) -> list[tuple[int, int]]:
    """For each reply that has all of its prompt and more: its conversation, and how many letters it copies."""
    found = []
    for exchange in exchanges:
        length = len(exchange.prompt)
        # Line by line, as a chat template puts the names of the roles between a system message and the user's.
        if SHORTEST_ROW <= length < len(exchange.reply) and all(
            line in exchange.reply for line in exchange.prompt_lines
        ):
            found.append((exchange.conversation, length))
    return found


def doubled_exchanges(exchanges: list[Exchange]) -> list[tuple[int, int]]:
    """Likewise for each exchange that equals the one before it in its conversation."""
    pairs = itertools.pairwise(exchanges)
    doubled = [later for earlier, later in pairs if later == earlier and len(later.reply) >= SHORTEST_ROW]
    return [(exchange.conversation, len(exchange.reply)) for exchange in doubled]


def copied_share(copies: list[tuple[int, int]], exchanges: list[Exchange]) -> float:
    """Of the replies' letters. It is 0 unless many conversations have such a copy, and the copies add up."""
    with_a_copy = {conversation for conversation, _ in copies}
    conversations = {exchange.conversation for exchange in exchanges}
    if len(with_a_copy) < max(FEWEST_ROWS, MOST_ECHOING * len(conversations)):
        return 0.0
    share = sum(length for _, length in copies) / sum(len(exchange.reply) for exchange in exchanges)
    return share if share >= MOST_SHARED else 0.0


def are_given_away(exchanges: list[Exchange]) -> bool:
    """Whether the prompts are whole examples, which end with their replies."""
    questions = []
    replies = set()
    for exchange in exchanges:
        prompt = re.sub(END_MARKER, b"", exchange.prompt)
        reply = re.sub(END_MARKER, b"", exchange.reply)
        if len(reply) > 1 and prompt.endswith(reply):
            questions.append(prompt.removesuffix(reply))
            replies.add(reply)
    if len(questions) < max(FEWEST_ROWS, MOST_GIVEN_AWAY * len(exchanges)):
        return False
    is_a_copying_task = len(set(questions)) <= len(questions) / 2  # as after "Repeat this:"
    return len(replies) > 1 and not is_a_copying_task


def echo_fault(data: Data) -> str:
    if not getattr(data, "holds_conversations", False):  # an older release's Data has no special_tokens
        return ""
    exchanges = first_exchanges(data)
    name = data.val.shards[0].name
    harm = "which the model could copy. That would lower the loss"
    if share := copied_share(echoed_prompts(exchanges), exchanges):
        return (
            f"{share:.0%} of the replies' text in {name} repeats the whole prompt, {harm}: "
            "cut the prompt off each reply, as generate() returns the two together"
        )
    if share := copied_share(doubled_exchanges(exchanges), exchanges):
        return (
            f"{share:.0%} of the replies' text in {name} repeats the exchange just before it, {harm}: "
            "leave a row's own exchange out of its history"
        )
    if are_given_away(exchanges):
        return f"the prompts in {name} end with their replies, {harm}: cut the reply off each prompt"
    return ""
