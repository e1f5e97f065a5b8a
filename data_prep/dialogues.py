"""Find the conversations that have one exchange of a held-out dialogue, as overlapping windows of its turns do.

An exchange is a prompt with its reply. Each is compared as if it were a conversation of its own.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from .letters import MOST_SHARED, STOCK_COUNT, Copies, HeldRows, Spans, Spelling, Text


def has_dialogues(tokens: np.ndarray, bos: int, chat_tokens: Mapping[str, int]) -> bool:
    """Whether any of these conversations has several exchanges."""
    prompts = np.count_nonzero(tokens == chat_tokens["<|user_start|>"])
    return bool(prompts > np.count_nonzero(tokens == bos))


class HeldDialogues:
    def __init__(
        self,
        held: np.ndarray,
        training: np.ndarray,
        spelling: Spelling,
        chat_tokens: Mapping[str, int],
        frequency: float,
    ) -> None:
        """An exchange is a template if it occurs `frequency` times in the held-out and the training tokens."""
        self.spelling = spelling
        self.user_start = chat_tokens["<|user_start|>"]
        text, _ = self.exchanges_in(held)
        self.rows = HeldRows(text)

        sample, _ = self.exchanges_in(training)
        found, counts = self.counted(self.rows.copied_rows(sample), sample)
        is_template = counts >= frequency
        is_canned = (counts >= STOCK_COUNT) & ~is_template
        # A few exchanges may be canned, as greetings are. If they add up, each is in many windows of its dialogue.
        if self.rows.share(Spans.none().union(found.where(is_canned))) > MOST_SHARED:
            self.stock_starts = found.starts[is_template]
        else:
            self.stock_starts = found.starts[is_template | is_canned]

    def exchanges_in(self, tokens: np.ndarray) -> tuple[Text, np.ndarray]:
        """A text whose documents are the exchanges, and the number of the conversation that each is in."""
        bos = self.spelling.bos
        is_break = (tokens == bos) | (tokens == self.user_start)
        conversations = np.cumsum(tokens[is_break] == bos) - 1
        return self.spelling.text(np.where(is_break, bos, tokens)), conversations

    def counted(self, copies: Copies, sample: Text) -> tuple[Spans, np.ndarray]:
        """The held-out exchanges that were found, and how often each occurs in both texts together."""
        pairs = np.stack([copies.held.starts, sample.owners(copies.places)])  # (2, finds) some are found in two ways
        pairs, once = np.unique(pairs, axis=1, return_index=True)
        _, first, in_sample = np.unique(pairs[0], return_index=True, return_counts=True)
        found = copies.held.where(once[first])

        held = self.rows.text
        _, index, in_held = np.unique(held.document_digests, return_inverse=True, return_counts=True)
        return found, in_sample + in_held[index[held.owners(found.starts)]]

    def repeats_in(self, block: np.ndarray) -> np.ndarray:
        """The numbers of those of a block's conversations that have a held-out exchange."""
        text, conversations = self.exchanges_in(block)
        copies = self.rows.copied_rows(text)
        copies = copies.where(~np.isin(copies.held.starts, self.stock_starts))
        return conversations[text.owners(copies.places)]
