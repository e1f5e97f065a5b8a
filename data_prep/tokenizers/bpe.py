"""Train a byte-level BPE tokenizer by nanochat's method, on the training side of a source and nothing else."""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..common import ALL, BadSource, Source, batches, documents_of, say, well_formed
from ..letters import Spelling
from ..overlap import TEMPLATE_TOKENS, HeldOut
from ..progress import Progress
from ..request import NO_OWN_VALIDATION, Request
from ..sources import conversations
from ..sources.download import GUESSED_BYTES_PER_TOKEN, refuse_if_short
from . import chat, tokenizer_json
from .builtin import CHAT_TOKENS, SIZES, Tokenizer, encode_bytes
from .tokenizer_spec import is_nanochat

OTHER_PIECES = r"\p{N}{1,2}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
# GPT-4's, with digits in groups of at most two
NANOCHAT_PATTERN = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|" + OTHER_PIECES
# Vowel signs, accents and joiners are no letters to Unicode, yet lie within the words of Hindi, Thai or Persian.
PATTERN = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{M}\p{N}]?+[\p{L}\p{M}][\p{L}\p{M}\x{200C}\x{200D}]*|" + OTHER_PIECES
# The trainer's memory grows with the different words that it has seen, and in text without spaces each clause is one.
WORDS = re.compile(rb" ?[A-Za-z\x80-\xff]+|[^A-Za-z0-9\x80-\xff]+")  # no shorter than the pattern's, and quick to find
MEMORY_PER_WORD_BYTE = 160  # random Chinese signs take about 150
WORD_BYTES_PER_ID = 512
LEAST_WORD_BYTES = 2**21
MOST_WORD_BYTES = 96 * 2**20  # more than 2B characters of English are likely to have
MOST_CHARACTERS = 2_000_000_000
DOCUMENT_CHARACTERS = 10_000  # only each document's start is learnt from, so that no long one dominates
NANOCHAT_DOWNLOAD_BYTES = 3 * MOST_CHARACTERS // 2  # long documents count only with their starts
RESERVED_BYTES_PER_TOKEN = 6  # generous for English


def sample_bytes(args: Request, size: int) -> int:
    """How far the training side is read: about as far as the training tokens go, but far enough for so many ids."""
    if is_nanochat(args.tokenizer):
        return ALL  # only MOST_CHARACTERS ends it, so that the tokenizer does not depend on TRAIN_TOKENS
    return max(4 * args.train_tokens, 1000 * size)


def word_bytes(args: Request, size: int) -> int:
    """The sample ends early once its different words have so many bytes."""
    if is_nanochat(args.tokenizer):
        return MOST_WORD_BYTES
    return min(max(WORD_BYTES_PER_ID * size, LEAST_WORD_BYTES), MOST_WORD_BYTES)


def memory_needed(args: Request, size: int, source_bytes: int = ALL) -> int:
    """Bytes, for the worst text."""
    return MEMORY_PER_WORD_BYTE * min(word_bytes(args, size), sample_bytes(args, size), source_bytes)


def as_bytes(documents: Iterable[str], count: int) -> Iterator[np.ndarray]:
    """The documents that begin within `count` bytes, in blocks of byte tokens."""

    def first_ones(left: int) -> Iterator[str]:
        for text in documents:
            yield text
            left -= len(text.encode(errors="replace"))
            if left <= 0:
                return

    return map(encode_bytes, batches(first_ones(count)))


def tokens_to_download(args: Request, size: int) -> int:
    """Enough for all that `BpeTraining` reads, so that a download gives the same tokenizer as the hub does."""
    val_tokens = args.wanted - args.train_tokens
    sample = NANOCHAT_DOWNLOAD_BYTES if is_nanochat(args.tokenizer) else sample_bytes(args, size)
    bytes_read = 2 * RESERVED_BYTES_PER_TOKEN * val_tokens + sample
    return max(args.wanted, bytes_read // GUESSED_BYTES_PER_TOKEN)


def bytes_in_order() -> list[str]:
    spell = tokenizer_json.byte_spelling()
    return [spell(bytes([byte])) for byte in range(256)]


@dataclass
class BpeTraining:
    args: Request
    size: int  # ids, the special tokens among them
    source: Source
    work: Path
    progress: Progress

    def documents(self) -> Iterator[str]:
        for text in documents_of(self.source.units):
            yield well_formed(text)
        refuse_if_short(self.work)

    def as_text(self, document: str) -> str:
        """Of a conversation, the tokenizer learns the words, and not the JSON around them."""
        if not self.args.holds_conversations:
            return document
        return "\n".join(conversations.texts_in(conversations.turns_in(document)))

    def texts(self, start: int, stop: int | None = None) -> Iterator[str]:
        return map(self.as_text, itertools.islice(self.documents(), start, stop))

    def held_out(self, skip: int) -> HeldOut:
        """The source's own held-out text, and its first `skip` documents. There are no tokens yet but bytes."""
        own = [map(self.as_text, documents_of(units)) for units in (self.source.val_units, self.source.test_units)]
        splits = [as_bytes(documents, self.args.held_tokens) for documents in own]
        splits.append(as_bytes(self.texts(0, skip), ALL))
        template_bytes = min(sample_bytes(self.args, self.size), TEMPLATE_TOKENS)
        training = as_bytes(self.texts(skip), template_bytes)
        vocab_size, bos = SIZES["bytes"]
        return HeldOut(list(splits), training, Spelling.of_bytes(bos), vocab_size)

    def sample(self, skip: int, held: HeldOut) -> Iterator[str]:
        """The text to learn from, after the first `skip` documents."""
        bytes_left = sample_bytes(self.args, self.size)
        word_bytes_left = word_bytes(self.args, self.size)
        characters = 0
        words: set[bytes] = set()
        for batch in batches(self.texts(skip)):
            self.progress.learning(characters)
            repeats = held.compare(encode_bytes(batch)).is_repeat
            for text, is_repeat in zip(batch, repeats, strict=True):
                start = "" if is_repeat else text[:DOCUMENT_CHARACTERS]
                yield start
                new_words = set(WORDS.findall(start.encode())) - words
                words |= new_words
                word_bytes_left -= sum(map(len, new_words))
                characters += len(start)
                bytes_left -= len(text.encode())
                if characters > MOST_CHARACTERS or bytes_left <= 0:
                    return
                if word_bytes_left <= 0:
                    say(f"the tokenizer learns from {characters:,} characters, as more would take too much memory")
                    return

    def learn(self, skip: int) -> bytes:
        """A tokenizer.json. The library's training is deterministic, whatever the number of threads."""
        tokenizers = tokenizer_json.library()
        as_in_nanochat = is_nanochat(self.args.tokenizer)
        pattern = NANOCHAT_PATTERN if as_in_nanochat else PATTERN
        specials = [tokenizer_json.NEW_BOS, *CHAT_TOKENS] if as_in_nanochat else [tokenizer_json.NEW_BOS]
        # In nanochat a byte's id is its value, which also decides between pairs that are equally frequent. The library
        # would sort the bytes by their spellings, but it numbers what it takes for special tokens first, and in order.
        numbered_first = bytes_in_order() if as_in_nanochat else []
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=self.size - len(specials),
            initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
            special_tokens=numbered_first,
            show_progress=False,
        )
        learner = tokenizer_json.byte_level(tokenizers.models.BPE(), pattern)
        learner.train_from_iterator(self.sample(skip, self.held_out(skip)), trainer)
        engine = tokenizer_json.byte_level(learner.model, pattern)  # in which the bytes are ordinary tokens again
        engine.add_special_tokens(specials)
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
        if self.args.holds_conversations:
            tokenizer = chat.for_conversations(tokenizer, self.args.max_conversation_tokens)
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
