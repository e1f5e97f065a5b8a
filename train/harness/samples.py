"""The start of a validation set, which is read and spelt once for all the checks of its text."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from harness.data import Data
from harness.letters import SPACES, Spelling, Text, count_up
from harness.manifests import spelling_of
from harness.reply_leaks import replies_in

SAMPLED_TOKENS = 2**17
FEWEST_ROWS = 8  # that show a pattern


@dataclass(frozen=True)
class Sample:
    name: str  # of its file
    tokens: np.ndarray  # those that are scored, which of conversations are the replies
    documents: np.ndarray  # for each token, the number of its document
    spelling: Spelling  # in conversations, each reply is a document to it

    @functools.cached_property
    def text(self) -> Text:
        """With its punctuation, which padding may be written in."""
        return Spelling(self.spelling.pieces, self.spelling.bos, ignored=SPACES).text(self.tokens)

    def spelt_documents(self) -> list[bytes]:
        """With their whitespace, which `text` lacks."""
        pieces = dict(enumerate(self.spelling.pieces)) | {self.spelling.bos: b""}
        documents = np.split(self.tokens, np.flatnonzero(self.tokens[1:] == self.spelling.bos) + 1)
        return [b"".join(pieces.get(token, b"") for token in document.tolist()) for document in documents]


def sample_of(data: Data, tokens: np.ndarray | None = None) -> Sample:
    """`tokens` are its first ones in another order than the files'."""
    if tokens is None:
        tokens = data.val.read(0, SAMPLED_TOKENS)
    documents = np.cumsum(tokens == data.bos)
    scored = np.arange(len(tokens))
    spelling = spelling_of(data)
    if getattr(data, "holds_conversations", False):  # an older release's Data has no special_tokens
        replies = replies_in(tokens, data.bos, data.special_tokens)
        lengths = replies.stops - replies.starts
        scored = np.repeat(replies.starts, lengths) + count_up(lengths)
        spelling = Spelling(spelling.pieces, data.special_tokens["<|assistant_start|>"])
    return Sample(data.val.shards[0].name, tokens[scored], documents[scored], spelling)


def sample_of_text(name: str, text: str) -> Sample:
    """As the bytes of one document."""
    tokens = np.frombuffer(text[:SAMPLED_TOKENS].encode(), np.uint8).astype(np.int64)
    return Sample(name, tokens, np.zeros_like(tokens), Spelling.of_bytes(bos=256))
