"""Find the conversations that put a held-out example under another prompt template.

Such a copy has the same reply. That alone may be chance, as different questions have one answer. So unless the reply is
long and rare, the prompts must also have a stretch in common, other than a template's own words.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from .letters import MOST_SHARED, SHORTEST_ROW, STOCK_COUNT, Spans, Spelling, Table, Text, mixed

LONG_REPLY = 112  # letters
PICKED_ONE_IN = 3  # stretches of a prompt


@dataclass(frozen=True)
class Exchanges:
    """Each reply of at least SHORTEST_ROW letters, with the prompt before it."""

    conversations: np.ndarray  # (exchanges,) the number of the conversation that it is in
    replies: np.ndarray  # (exchanges,) digests
    text: Text  # whose documents are the turns
    reply_spans: Spans  # in it
    stretches: np.ndarray  # (stretches,) hashes, from the prompts
    owners: np.ndarray  # (stretches,) the exchange of each

    @classmethod
    def of(cls, tokens: np.ndarray, spelling: Spelling, chat_tokens: Mapping[str, int]) -> Exchanges:
        """`tokens` are whole conversations."""
        reply_start = chat_tokens["<|assistant_start|>"]
        is_break = (tokens == spelling.bos) | (tokens == reply_start) | (tokens == chat_tokens["<|user_start|>"])
        breaks = tokens[is_break]  # (turns,) the token that begins each
        text = spelling.text(np.where(is_break, spelling.bos, tokens))
        turns = np.flatnonzero((breaks == reply_start) & (text.documents.lengths >= SHORTEST_ROW))
        replies = text.documents.where(turns)

        exchange_of_prompt = np.full(len(breaks), -1)
        exchange_of_prompt[turns - 1] = np.arange(len(turns))
        places = text.picked_in_documents(PICKED_ONE_IN, SHORTEST_ROW)
        places = places[exchange_of_prompt[text.owners(places)] >= 0]
        return cls(
            conversations=np.cumsum(breaks == spelling.bos)[turns] - 1,
            replies=text.digests(replies),
            text=text,
            reply_spans=replies,
            stretches=text.passage_hashes(places, SHORTEST_ROW),
            owners=exchange_of_prompt[text.owners(places)],
        )

    def keys(self) -> np.ndarray:
        """(stretches,) a hash of each stretch together with its reply."""
        return self.stretches + mixed(self.replies[self.owners])


def are_frequent(hashes: np.ndarray, others: np.ndarray, frequency: float) -> np.ndarray:
    """Whether each of `hashes` occurs so often, among them and the others."""
    distinct, counts = np.unique(np.concatenate([hashes, others]), return_counts=True)
    return counts[np.searchsorted(distinct, hashes)] >= frequency


class HeldExamples:
    def __init__(
        self,
        held: np.ndarray,
        training: np.ndarray,
        spelling: Spelling,
        chat_tokens: Mapping[str, int],
        frequency: float,
    ) -> None:
        """A reply or a stretch is stock text if it occurs `frequency` times in the held-out and the training tokens."""
        self.spelling = spelling
        self.chat_tokens = chat_tokens
        ours = Exchanges.of(held, spelling, chat_tokens)
        sample = Exchanges.of(training, spelling, chat_tokens)
        is_long = ours.reply_spans.lengths >= LONG_REPLY
        is_formulaic = ours.text.own_lengths(ours.reply_spans) < SHORTEST_ROW  # little more than a fixed phrase
        is_stock_reply = is_formulaic | are_frequent(ours.replies, sample.replies, frequency)
        is_template = are_frequent(ours.stretches, sample.stretches, frequency)
        is_canned = are_frequent(ours.replies, sample.replies, STOCK_COUNT)
        # A few replies may be canned. If they add up, they are examples that were each given several prompts.
        is_augmented = is_long & is_canned & ~is_stock_reply & np.isin(ours.replies, sample.replies)
        lengths = ours.reply_spans.lengths
        if lengths[is_augmented].sum() > MOST_SHARED * lengths.sum():
            is_canned &= ~is_augmented
        self.long_replies = Table(ours.replies[is_long & ~is_canned])
        self.keys = Table(ours.keys()[~is_template & ~is_stock_reply[ours.owners]])

    def repeats_in(self, block: np.ndarray) -> np.ndarray:
        """The numbers of those of a block's conversations that have a held-out example."""
        theirs = Exchanges.of(block, self.spelling, self.chat_tokens)
        with_long_reply, _ = self.long_replies.matches(theirs.replies)
        stretches, _ = self.keys.matches(theirs.keys())
        return theirs.conversations[np.concatenate([with_long_reply, theirs.owners[stretches]])]
