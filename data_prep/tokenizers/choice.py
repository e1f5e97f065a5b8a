"""The tokenizer of one request: its size before anything is queued, and itself for every job and array task."""

from __future__ import annotations

import functools
import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..common import VERSION, BadSource, Source, batches, documents_of, locked, write_atomically
from ..progress import Progress
from ..request import Request
from ..sources.conversations import texts_in, turns_in
from . import bpe, builtin, chat, tokenizer_json, tokenizer_spec
from .builtin import CHAT_TOKENS, Tokenizer

MOST_LOST = 0.2  # of the letters; a vocabulary of whole words loses about half as many


class Size(NamedTuple):
    """A number of ids."""

    base: int  # the tokenizer's own
    total: int  # with the chat tokens that are appended for conversations


class TokenizerChoice:
    def __init__(self, args: Request, identity: dict[str, Any]) -> None:
        self.args = args
        self.spec = args.tokenizer or "gpt2"
        self.is_built_in = self.spec in builtin.SIZES
        self.bpe_size = tokenizer_spec.bpe_size(self.spec)
        # A refused request may be followed by one with other sizes, for which another tokenizer is trained.
        deciding = {key: value for key, value in identity.items() if key != "format"}
        if self.bpe_size:  # one that an earlier version began may have learnt from repeats of held-out text
            deciding["version"] = VERSION
        self.file_name = f"tokenizer_{hashlib.sha256(json.dumps(deciding).encode()).hexdigest()[:16]}.json"
        threads = min(args.workers, 4) if args.describe else args.workers  # login nodes limit threads
        os.environ.setdefault("RAYON_NUM_THREADS", str(threads))  # the tokenizers library's

    @functools.cached_property
    def content(self) -> bytes:
        """The tokenizer.json of a tokenizer that exists already."""
        describe = self.args.describe
        return tokenizer_spec.obtain(self.spec, refresh=describe == "check", offline=describe == "offline")

    def size(self, work: Path) -> Size:
        """Found without training or awaiting the tokenizer."""
        args = self.args
        if self.is_built_in:
            ids = builtin.SIZES[self.spec][0]
            chat_tokens = 0
        elif known := self.bpe_size or args.awaited_vocab:
            ids = known
            has_them = tokenizer_spec.is_nanochat(self.spec) or args.awaited_chat_tokens
            chat_tokens = len(CHAT_TOKENS) if has_them else 0
        else:
            stored = work / self.file_name
            tokenizer = tokenizer_json.load(stored.read_bytes() if stored.exists() else self.content)
            ids = tokenizer.vocab_size
            chat_tokens = len(tokenizer.chat_tokens)
        appended = len(CHAT_TOKENS) - chat_tokens if args.holds_conversations else 0
        return Size(base=ids, total=ids + appended)

    def check(self) -> None:
        """Have at hand what the job will need, as its node may have no internet."""
        if self.spec == "gpt2" and self.args.describe == "check":
            builtin.fetch_gpt2()
        elif not self.is_built_in:
            tokenizer_json.library(f"TOKENIZER={self.spec}")

    def load(self, source: Source, work: Path, progress: Progress) -> Tokenizer:
        """The tokenizer for the source's documents, be they text or conversations."""
        base = self.load_base(source, work, progress)
        if not self.is_built_in and "token_bytes.json" not in base.files:  # with that file, it can spell any text
            self.refuse_unsuited(base, source)
        tokenizer = base
        if self.args.holds_conversations:
            tokenizer = chat.for_conversations(base, self.args.max_conversation_tokens)
        is_given = not (self.is_built_in or self.bpe_size)  # our own tokenizers change no text
        has_lengths = "token_bytes.json" in base.files
        if is_given and has_lengths and tokenizer_json.changes_size(base, self.first_texts(source)):
            files = {name: content for name, content in tokenizer.files.items() if name != "token_bytes.json"}
            source.notes["normalized"] = "the tokenizer normalizes this text, so runs on it have no bits per byte"
            return replace(tokenizer, files=files)
        return tokenizer

    def first_texts(self, source: Source) -> list[str]:
        texts = next(batches(documents_of([*source.val_units[:1], *source.units])), [])
        if self.args.holds_conversations:
            return [text for document in texts for text in texts_in(turns_in(document))]
        return texts

    def refuse_unsuited(self, tokenizer: Tokenizer, source: Source) -> None:
        """A text of unknown tokens is easy to predict, so its loss would say nothing."""
        lost = tokenizer_json.share_lost(tokenizer, self.first_texts(source))
        if lost > MOST_LOST:
            raise BadSource(
                f"TOKENIZER={self.spec} drops {lost:.0%} of the letters at the start of the source, or reads them as "
                "unknown: choose a tokenizer that knows this text, or train one with TOKENIZER=bpe:N"
            )

    def load_base(self, source: Source, work: Path, progress: Progress) -> Tokenizer:
        """The first job or array task stores the tokenizer in the work folder, and all others take it from there."""
        if self.is_built_in:
            return builtin.load(self.spec)
        stored = work / self.file_name
        with locked(work / "tokenizer.lock"):
            if not stored.exists() and self.bpe_size:
                write_atomically(stored, bpe.BpeTraining(self.args, self.bpe_size, source, work, progress).run())
            elif not stored.exists():
                write_atomically(stored, self.content)
        return tokenizer_spec.load(self.spec, stored.read_bytes())
