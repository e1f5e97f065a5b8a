"""Train a byte-level BPE tokenizer as nanochat does, on the training side of a source and nothing else."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from . import tokenizer_json
from .common import ALL, BadSource, Source, documents_of, say
from .download import GUESSED_BYTES_PER_TOKEN, refuse_if_short
from .progress import Progress
from .request import NO_OWN_VALIDATION, Request
from .spool import batches
from .tokenizer import Tokenizer, well_formed

PATTERN = (  # GPT-4's, with digits in groups of at most two
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
MOST_CHARACTERS = 2_000_000_000
DOCUMENT_CHARACTERS = 10_000  # only each document's start is learnt from, so that no long one dominates
RESERVED_BYTES_PER_TOKEN = 6  # generous for English


def sample_bytes(args: Request, size: int) -> int:
    """How far the training side is read: about as far as the training tokens go, but far enough for so many ids."""
    return max(4 * args.train_tokens, 1000 * size)


def tokens_to_download(args: Request, size: int) -> int:
    """Enough for all that `Training` reads, so that a download gives the same tokenizer as the hub does."""
    val_tokens = args.wanted - args.train_tokens
    bytes_read = 2 * RESERVED_BYTES_PER_TOKEN * val_tokens + sample_bytes(args, size)
    return max(args.wanted, bytes_read // GUESSED_BYTES_PER_TOKEN)


@dataclass
class Training:
    args: Request
    size: int  # ids, BOS among them
    source: Source
    work: Path
    progress: Progress

    def documents(self) -> Iterator[str]:
        for text in documents_of(self.source.units):
            yield well_formed(text)
        refuse_if_short(self.work)

    def sample(self, skip: int) -> Iterator[str]:
        """The text to learn from, after the first `skip` documents."""
        bytes_left = sample_bytes(self.args, self.size)
        characters = 0
        for batch in batches(itertools.islice(self.documents(), skip, None)):
            self.progress.learning(characters)
            for text in batch:
                start = text[:DOCUMENT_CHARACTERS]
                yield start
                characters += len(start)
                bytes_left -= len(text.encode())
                if characters >= MOST_CHARACTERS or bytes_left <= 0:
                    return

    def learn(self, skip: int) -> bytes:
        """A tokenizer.json. The library's training is deterministic, whatever the number of threads."""
        tokenizers = tokenizer_json.library()
        engine = tokenizer_json.byte_level(tokenizers.models.BPE(), PATTERN)
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=self.size - 1, initial_alphabet=alphabet, show_progress=False
        )
        engine.train_from_iterator(self.sample(skip), trainer)
        engine.add_special_tokens([tokenizer_json.NEW_BOS])
        if engine.get_vocab_size() < self.size:
            raise BadSource(
                f"the training text of {self.args.source} is too small for bpe:{self.size}, and gives only "
                f"{engine.get_vocab_size()} ids: ask for fewer ids or fewer VAL_TOKENS, or give more text. "
                f"Only the first {DOCUMENT_CHARACTERS:,} characters of each document count (see --split-at)"
            )
        return tokenizer_json.standard_form(engine.to_str().encode(), "the trained tokenizer")

    def likely_validation(self) -> int:
        """How many documents to set aside at first: enough at a generous length of token, but at most half the text."""
        reserve = RESERVED_BYTES_PER_TOKEN * self.args.val_tokens
        ends = []
        for end in itertools.accumulate(len(text.encode()) for text in self.documents()):
            ends.append(end)
            if end >= 2 * reserve:
                break
        half = ends[-1] // 2 if ends else 0
        return bisect.bisect_left(ends, min(reserve, half)) + 1

    def validation_documents(self, tokenizer: Tokenizer) -> int | None:
        """How many documents validation reaches into with this tokenizer; None if it takes them all."""
        tokens_left = self.args.val_tokens
        documents = 0
        for batch in batches(self.documents()):
            tokens = tokenizer.encode(batch)
            taken = int(np.count_nonzero(tokens[: max(tokens_left, 0)] == tokenizer.bos))
            documents += taken
            tokens_left -= len(tokens)
            if taken < len(batch):
                return documents
        return None

    def run(self) -> bytes:
        """Where validation is cut from the text's start, its end depends on the tokenizer that is yet to be trained.

        So some documents are set aside, and if validation turns out to reach past them, more are.
        """
        say(f"training a tokenizer of {self.size:,} ids")
        if any(documents_of(self.source.val_units)):
            return self.learn(skip=0)
        if self.args.val_tokens == ALL:
            raise BadSource(NO_OWN_VALIDATION)
        reserved = self.likely_validation()
        while True:
            content = self.learn(skip=reserved)
            needed = self.validation_documents(tokenizer_json.load(content))
            if needed is None or needed <= reserved:  # with nothing left to train on, the sizes are refused next
                return content
            say("validation reaches into the text that the tokenizer learnt from, so it is trained again")
            reserved = needed + needed // 20
