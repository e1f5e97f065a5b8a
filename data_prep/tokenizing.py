"""From a source's documents to its validation and training tokens."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np

from .common import ALL, BadSource, Source, say
from .download import refuse_if_short
from .progress import Progress
from .request import Request
from .spool import Spool
from .tokenizer import Tokenizer
from .writers import Tokens

NextDocument = Callable[[int], int]  # the first document start from a token on, or the end


def too_small(args: Request, total: int, next_document: NextDocument) -> BadSource:
    val = min(args.val_tokens, max(1, total // 10))
    train = total - next_document(val)
    if train:
        fix = f"These sizes work: TRAIN_TOKENS={train} VAL_TOKENS={val}"
    else:
        fix = "It needs at least two documents (see --split-at)"
    budget = "all" if args.train_tokens == ALL else args.train_tokens
    wanted = f"a training budget of {budget} after {args.val_tokens} for validation"
    return BadSource(f"{args.source} has only {total:,} tokens, too few for {wanted}. {fix}")


def check_split(args: Request, work: Path, total: int, next_document: NextDocument) -> str:
    """Refuse a source that is too small. Returns a note if the split costs much of one that is not."""
    train_start = next_document(min(args.val_tokens, total))
    least = 1 if args.train_tokens == ALL else args.train_tokens
    if total - train_start < least:
        refuse_if_short(work)
        raise too_small(args, total, next_document)
    dropped = train_start - args.val_tokens
    if args.train_tokens == ALL and dropped > total // 20:
        return f"{dropped:,} tokens are dropped with the document that validation cuts (see --split-at)"
    return ""


def check_in_memory(args: Request, work: Path, source: Source, tokenizer: Tokenizer) -> str:
    """`check_split` for a small source, before its job is queued."""
    tokens = tokenizer.encode([text for unit in source.units for text in unit.read(0)])
    edges = np.append(np.flatnonzero(tokens == tokenizer.bos), len(tokens))

    def next_document(at: int) -> int:
        return int(edges[edges.searchsorted(min(at, len(tokens)))])

    return check_split(args, work, len(tokens), next_document)


class Tokenizing:
    """A spool for each unit of a source. Array tasks take the units in turn."""

    def __init__(self, args: Request, work: Path, source: Source, tokenizer: Tokenizer, progress: Progress) -> None:
        self.args = args
        self.work = work
        self.source = source
        self.tokenizer = tokenizer
        self.progress = progress
        self.spools = [Spool(work, index, unit) for index, unit in enumerate(source.units)]

    def is_mine(self, index: int) -> bool:
        return self.args.part is None or index % self.args.parts == self.args.part

    def on_save(self) -> None:
        for index, spool in enumerate(self.spools):
            if not self.is_mine(index):
                spool.refresh()
        self.progress.update(sum(spool.tokens for spool in self.spools))

    def fill(self, target: int) -> Tokens:
        """Tokenize until the source's first `target` tokens are there, or it ends."""
        begun: list[Spool] = []

        def total() -> int:
            return sum(spool.tokens for spool in begun)

        for index, spool in enumerate(self.spools):
            begun.append(spool)
            if self.is_mine(index):
                spool.fill(self.tokenizer, self.args.workers, lambda: total() >= target, self.on_save)
            if total() >= target:
                break
        files = [(spool.path, spool.tokens) for spool in begun]
        return Tokens(files, np.dtype("<u2"), self.tokenizer.bos, 0, total())

    def run(self) -> dict[str, Tokens] | None:
        """The splits; None for an array task, which only fills its share of the spools."""
        args = self.args
        kept = sum(spool.tokens for spool in self.spools)
        self.progress.begin(kept)
        line = f"reading {self.source.about['name']} with {args.workers} workers"
        say(f"{line}, from token {kept:,}" if kept else line)

        wanted = args.val_tokens + args.train_tokens
        spare = min(2**16, wanted // 100)  # the rest of the document that validation cuts is dropped
        tokens = self.fill(wanted + spare)
        if args.part is not None:
            return None
        train_start = tokens.next_document(min(args.val_tokens, len(tokens)))
        train_stop = train_start + args.train_tokens
        tokens = self.fill(train_stop)
        for note in (self.source.note, check_split(args, self.work, len(tokens), tokens.next_document)):
            if note:
                say(f"note: {note}")
        return {"val": tokens.part(0, args.val_tokens), "train": tokens.part(train_start, train_stop)}
