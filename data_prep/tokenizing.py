"""From a source's documents to its validation and training tokens."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from .common import ALL, BadSource, Source, Unit, say
from .download import refuse_if_short
from .progress import Progress
from .request import NO_OWN_VALIDATION, Request
from .spool import Spool
from .tokenizer import Tokenizer
from .tokenizer_spec import bpe_size
from .writers import Tokens


class Tokenizing:
    """A spool for each unit of a source. Array tasks take the units in turn."""

    def __init__(self, args: Request, work: Path, source: Source, tokenizer: Tokenizer, progress: Progress) -> None:
        self.args = args
        self.work = work
        self.source = source
        self.tokenizer = tokenizer
        self.progress = progress
        self.train_spools = self.spools_for(source.units, "unit")
        self.val_spools = self.spools_for(source.val_units, "unit_val")

    def spools_for(self, units: list[Unit], prefix: str) -> list[Spool]:
        if self.tokenizer.files:  # TOKENIZER alone does not settle which tokenizer this is
            units = [replace(unit, identity=f"{unit.identity} {self.tokenizer.name}") for unit in units]
        width = self.tokenizer.dtype.itemsize
        return [Spool(self.work, index, unit, prefix, width) for index, unit in enumerate(units)]

    def is_mine(self, index: int) -> bool:
        return self.args.part is None or index % self.args.parts == self.args.part

    def tokens_so_far(self) -> int:
        return sum(spool.tokens for spool in (*self.val_spools, *self.train_spools))

    def on_save(self) -> None:
        for spools in (self.val_spools, self.train_spools):
            for index, spool in enumerate(spools):
                if not self.is_mine(index):
                    spool.refresh()
        self.progress.update(self.tokens_so_far())

    def fill(self, spools: list[Spool], target: int) -> Tokens:
        """Tokenize until the first `target` tokens are there, or the text ends."""
        begun: list[Spool] = []

        def total() -> int:
            return sum(spool.tokens for spool in begun)

        for index, spool in enumerate(spools):
            begun.append(spool)
            if self.is_mine(index):
                spool.fill(self.tokenizer, self.args.workers, lambda: total() >= target, self.on_save)
            if total() >= target:
                break
        files = [(spool.path, spool.tokens) for spool in begun]
        return Tokens(files, self.tokenizer.dtype, self.tokenizer.bos, 0, total())

    def is_too_few(self, train_tokens: int) -> bool:
        if self.args.train_tokens == ALL:
            return train_tokens == 0
        return train_tokens < self.args.train_tokens

    def sizes_that_work(self, train: int, val: int) -> str:
        if bpe_size(self.args.tokenizer):  # other sizes train another tokenizer, which gives other counts
            return f"Try TRAIN_TOKENS=all VAL_TOKENS={val}"
        return f"These sizes work: TRAIN_TOKENS={train} VAL_TOKENS={val}"

    def too_small(self, tokens: Tokens) -> BadSource:
        args = self.args
        val = min(args.val_tokens, max(1, len(tokens) // 10))
        train = len(tokens) - tokens.next_document(val)
        fix = self.sizes_that_work(train, val) if train else "It needs at least two documents (see --split-at)"
        budget = "all" if args.train_tokens == ALL else args.train_tokens
        wanted = f"a training budget of {budget} after {args.val_tokens} for validation"
        return self.refusal(f"{args.source} has only {len(tokens):,} tokens, too few for {wanted}. {fix}")

    def refusal(self, message: str) -> BadSource:
        """What was left out of a source may be why it is too small."""
        return BadSource(". Note: ".join([message, *self.source.notes.values()]))

    def cut_from_training(self) -> dict[str, Tokens]:
        """Validation is the text's start, and training begins with the next whole document."""
        args = self.args
        if args.val_tokens == ALL:
            raise BadSource(NO_OWN_VALIDATION)
        if self.val_spools:
            self.source.notes["val"] = "no text in the source is marked for validation, so that is cut from training"
        tokens = self.fill(self.train_spools, with_spare(args.wanted))
        train_start = tokens.next_document(min(args.val_tokens, len(tokens)))
        train_stop = train_start + args.train_tokens
        tokens = self.fill(self.train_spools, train_stop)
        if self.is_too_few(len(tokens) - train_start):
            refuse_if_short(self.work)
            raise self.too_small(tokens)
        dropped = train_start - args.val_tokens
        if args.train_tokens == ALL and dropped > len(tokens) // 20:
            note = f"{dropped:,} tokens are dropped with the document that validation cuts (see --split-at)"
            self.source.notes["dropped"] = note
        return {"val": tokens.part(0, args.val_tokens), "train": tokens.part(train_start, train_stop)}

    def with_own_validation(self, val: Tokens) -> dict[str, Tokens]:
        args = self.args
        if len(val) < args.val_tokens:
            refuse_if_short(self.work, "val")
            self.source.notes["val size"] = f"the source's validation split has {len(val):,} tokens, and all are used"
        train = self.fill(self.train_spools, args.train_tokens)
        if self.is_too_few(len(train)):
            refuse_if_short(self.work)
            fix = self.sizes_that_work(len(train), min(len(val), args.val_tokens))
            if not len(train):
                raise self.refusal(f"{args.source} has no text for training, only held-out text")
            raise self.refusal(f"{args.source} has only {len(train):,} tokens for training. {fix}")
        return {"val": val.part(0, args.val_tokens), "train": train.part(0, args.train_tokens)}

    def run(self) -> dict[str, Tokens] | None:
        """The splits; None for an array task, which only fills its share of the spools."""
        args = self.args
        kept = self.tokens_so_far()
        self.progress.begin(kept)
        line = f"reading {self.source.about['name']} with {args.workers} workers"
        say(f"{line}, from token {kept:,}" if kept else line)

        val = self.fill(self.val_spools, args.val_tokens)
        if args.part is not None:
            self.fill(self.train_spools, args.train_tokens if len(val) else with_spare(args.wanted))
            return None
        return self.with_own_validation(val) if len(val) else self.cut_from_training()


def with_spare(tokens: int) -> int:
    """A little more, since the rest of the document that validation cuts is dropped."""
    return tokens + min(2**16, tokens // 100)
