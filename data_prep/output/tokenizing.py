"""From a source's documents to its validation and training tokens."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..common import ALL, BadSource, Source, Unit, batches, documents_of, say
from ..overlap import whole_documents
from ..progress import Progress
from ..request import NO_OWN_VALIDATION, VALIDATION_SHARE, Request
from ..sources.conversations import system_message_alone, without_system_message
from ..sources.download import refuse_if_short
from ..tokenizers.builtin import Tokenizer
from ..tokenizers.tokenizer_spec import bpe_size
from .decontamination import Decontamination, Selection, documents_within, with_margin
from .publish import holds_official_tokens
from .spool import Spool
from .writers import Tokens

KEEP_REPEATS = "If they share only boilerplate: -- --keep-repeats"


@dataclass
class Counts:
    """Of the conversations in one split."""

    total: int = 0
    cut: int = 0
    without_reply: int = 0  # cut before the assistant's first token, so that they have nothing to train on
    empty_replies: int = 0  # as an empty cell gives, which teach the model to say nothing


def without_marks(marked: Tokens, path: Path, max_tokens: int, chat_tokens: dict[str, int]) -> tuple[Tokens, Counts]:
    """Count the cut conversations, and write the finished tokens to `path`.

    In `marked`, a cut conversation has max_tokens + 1 tokens, the last of which only marks it as cut.
    """
    assistant_start = chat_tokens["<|assistant_start|>"]
    assistant_end = chat_tokens["<|assistant_end|>"]
    counts = Counts()
    with open(path, "wb") as file:
        for block in whole_documents(marked.blocks(), marked.bos):
            starts = np.flatnonzero(block == marked.bos)
            lengths = np.diff(starts, append=len(block))
            cut_starts = starts[lengths > max_tokens]
            counts.total += len(starts)
            counts.cut += len(cut_starts)
            is_empty_reply = (block[:-1] == assistant_start) & (block[1:] == assistant_end)
            counts.empty_replies += int(is_empty_reply.sum())
            for start in cut_starts:
                inputs = block[start : start + max_tokens - 1]  # the last token is only a target
                counts.without_reply += assistant_start not in inputs
            file.write(np.delete(block, cut_starts + max_tokens).data)
    length = len(marked) - counts.cut
    return Tokens([(path, length)], marked.dtype, marked.bos, 0, length), counts


@dataclass(frozen=True)
class Splits:
    val: Tokens
    train: Tokens
    own_validation: bool
    selection: Selection | None  # None for Slowrun's published split
    conversations: dict[str, Counts] | None = None  # by split; None for text


class Tokenization:
    """A spool for each unit of a source. Array tasks take the units in turn."""

    def __init__(self, args: Request, work: Path, source: Source, tokenizer: Tokenizer, progress: Progress) -> None:
        self.args = args
        self.work = work
        self.source = source
        self.tokenizer = tokenizer
        self.progress = progress
        self.train_spools = self.spools_for(source.units, "unit")
        self.val_spools = self.spools_for(source.val_units, "unit_val")
        self.test_spools = self.spools_for(source.test_units, "unit_test")

    def spools_for(self, units: list[Unit], prefix: str) -> list[Spool]:
        if self.tokenizer.files:  # TOKENIZER alone does not settle which tokenizer this is
            units = [replace(unit, identity=f"{unit.identity} {self.tokenizer.name}") for unit in units]
        if self.args.holds_conversations:
            limit = self.args.max_conversation_tokens
            units = [replace(unit, identity=f"{unit.identity} conversations of {limit}") for unit in units]
        width = self.tokenizer.dtype.itemsize
        return [Spool(self.work, index, unit, prefix, width) for index, unit in enumerate(units)]

    def is_mine(self, index: int) -> bool:
        return self.args.part is None or index % self.args.parts == self.args.part

    def tokens_so_far(self) -> int:
        return sum(spool.tokens for spool in (*self.val_spools, *self.train_spools))

    def fill(self, spools: list[Spool], target: int) -> Tokens:
        """Tokenize until the first `target` tokens are there, or the text ends."""
        begun: list[Spool] = []

        def total() -> int:
            return sum(spool.tokens for spool in begun)

        def on_save() -> None:
            """Other array tasks add to the total too. Only the spools so far count, and there may be thousands more."""
            for index, spool in enumerate(begun):
                if not self.is_mine(index) and not spool.done:
                    spool.refresh()
            self.progress.update(self.tokens_so_far())

        for index, spool in enumerate(spools):
            begun.append(spool)
            if self.is_mine(index):
                spool.fill(self.tokenizer, self.args.workers, lambda: total() >= target, on_save)
            else:
                spool.refresh()
            if total() >= target:
                break
        files = [(spool.path, spool.tokens) for spool in begun]
        return Tokens(files, self.tokenizer.dtype, self.tokenizer.bos, 0, total())

    def is_too_few(self, train_tokens: int) -> bool:
        if self.args.train_tokens == ALL:
            return train_tokens == 0
        return train_tokens < self.args.train_tokens

    def fill_training(self, target: int) -> Tokens:
        return self.fill(self.train_spools, target)

    def own_text(self, split: str) -> Iterator[np.ndarray]:
        """The source's validation or test documents, as far as training is compared with them."""
        wanted = self.args.held_tokens
        tokens = self.fill(self.val_spools if split == "val" else self.test_spools, wanted)
        if len(tokens) < wanted:
            refuse_if_short(self.work, split)
        else:
            note = f"training is compared with the first {wanted:,} tokens of the source's {split} split"
            self.source.notes[f"{split} compared"] = note
        return documents_within(tokens, wanted)

    def first_conversations(self, units: list[Unit], blocks: Iterable[np.ndarray]) -> list[str]:
        """`blocks` are the tokens of the first ones of these units, in which a system message cannot be told apart."""
        count = sum(int(np.count_nonzero(block == self.tokenizer.bos)) for block in blocks)
        return list(itertools.islice(documents_of(units), count))

    def encode_distinct(self, documents: Iterable[str | None]) -> list[np.ndarray]:
        distinct = dict.fromkeys(filter(None, documents))
        return [self.tokenizer.encode(batch) for batch in batches(distinct)]

    def select_all(self, start: int, budget: int) -> Selection:
        text = self.fill_training(start + budget)
        return Selection(self.first_tokens(text.part(start, len(text)), budget), 0, 0, was_compared=False)

    def select(self, val: Iterable[np.ndarray], val_units: list[Unit], start: int, budget: int) -> Selection:
        """`val` is the start of `val_units`."""
        args = self.args
        if args.keep_repeats:
            return self.select_all(start, budget)
        held_out = [val, self.own_text("test")]
        harmless = []
        if args.holds_conversations:
            val, test = map(list, held_out)
            documents = self.first_conversations(val_units, val)
            documents += self.first_conversations(self.source.test_units, test)
            # A system message is never scored. Different conversations may share one, and a repeat may have another.
            harmless = self.encode_distinct(map(system_message_alone, documents))
            held_out = [val, test, self.encode_distinct(map(without_system_message, documents))]
        decontamination = Decontamination(
            self.fill_training, start, budget, args.workers, self.progress, args.holds_conversations
        )
        selection = decontamination.run(held_out, self.tokenizer, harmless)
        if selection.recurring_share:
            raise BadSource(
                f"{selection.recurring_share:.0%} of the held-out text of {args.source} is also in many training "
                "documents, as with sliding windows or with rows that share a context. The loss would be too low: "
                f"give each text once, or put all the rows that share one into the same split. {KEEP_REPEATS}"
            )
        return selection

    def note_repeats(self, selection: Selection) -> None:
        if selection.documents_left_out:
            self.source.notes["repeats"] = (
                f"{selection.documents_left_out:,} documents ({selection.tokens_left_out:,} tokens) are left out of "
                "training, as they repeat validation or test text"
            )
            if selection.tokens_left_out > len(selection.tokens) // 10:
                self.source.notes["repeats"] += f". {KEEP_REPEATS}"

    def select_after(self, text: Tokens, val_tokens: int, budget: int) -> Selection:
        """For validation that is cut from the text's start."""
        start = text.next_document(min(val_tokens, len(text)))
        return self.select(documents_within(text, val_tokens), self.source.units, start, budget)

    def sizes_that_work(self, train: Selection, val: int) -> str:
        # Other sizes train another tokenizer, or find other templates, and either gives other counts.
        if bpe_size(self.args.tokenizer) or train.documents_left_out:
            return f"Try TRAIN_TOKENS=all VAL_TOKENS={val}"
        return f"These sizes work: TRAIN_TOKENS={len(train.tokens)} VAL_TOKENS={val}"

    def too_small(self, text: Tokens, selection: Selection) -> BadSource:
        args = self.args
        val = min(args.val_tokens, max(1, len(text) // 10))
        train = self.select_after(text, val, ALL)
        if args.holds_conversations and not len(train.tokens):
            return self.refusal(f"{args.source} needs at least two different conversations, as one is held out")
        fix = "It needs at least two different documents (see --split-at)"
        if len(train.tokens):
            fix = self.sizes_that_work(train, val)
        budget = "all" if args.train_tokens == ALL else args.train_tokens
        wanted = f"a training budget of {budget} after {args.val_tokens} for validation"
        count = len(text) - selection.tokens_left_out
        return self.refusal(f"{args.source} has only {count:,} tokens, too few for {wanted}. {fix}")

    def refusal(self, message: str) -> BadSource:
        """What was left out of a source may be why it is too small."""
        return BadSource(". Note: ".join([message, *self.source.notes.values()]))

    def first_tokens(self, tokens: Tokens, count: int) -> Tokens:
        """A conversation that begins among them stays whole."""
        if self.args.holds_conversations:
            count = tokens.next_document(min(count, len(tokens)))
        return tokens.part(0, count)

    def cut_from_training(self) -> Splits:
        """Validation is the text's start, and training begins with the next whole document."""
        args = self.args
        if args.val_tokens == ALL:
            raise BadSource(NO_OWN_VALIDATION)
        if self.val_spools:
            self.source.notes["val"] = "no text in the source is marked for validation, so that is cut from training"
        text = self.fill_training(with_margin(args.wanted))
        val_tokens = args.val_tokens
        if args.val_is_share and args.train_tokens == ALL:
            val_tokens = min(val_tokens, max(1, int(VALIDATION_SHARE * len(text))))
        train_start = text.next_document(min(val_tokens, len(text)))
        text = self.fill_training(train_start + args.train_tokens)
        val = self.first_tokens(text, val_tokens)
        train = text.part(train_start, train_start + args.train_tokens)
        # Slowrun's published split must stay as it is, repeats included.
        if not self.is_too_few(len(train)) and holds_official_tokens(args, {"val": val, "train": train}, self.work):
            return Splits(val, train, own_validation=False, selection=None)

        selection = self.select_after(text, val_tokens, args.train_tokens)
        self.note_repeats(selection)
        if self.is_too_few(len(selection.tokens)):
            refuse_if_short(self.work)
            raise self.too_small(self.fill_training(ALL), selection)
        dropped = train_start - len(val)
        if args.train_tokens == ALL and dropped > len(text) // 20:
            note = f"{dropped:,} tokens are dropped with the document that validation cuts (see --split-at)"
            self.source.notes["dropped"] = note
        return Splits(val, selection.tokens, own_validation=False, selection=selection)

    def with_own_validation(self, val: Tokens) -> Splits:
        args = self.args
        held = self.own_text("val")
        if len(val) < args.val_tokens and not args.val_is_share:  # the default for conversations is only a limit
            self.source.notes["val size"] = f"the source's validation split has {len(val):,} tokens, and all are used"
        self.fill_training(with_margin(args.train_tokens))
        selection = self.select(held, self.source.val_units, 0, args.train_tokens)
        self.note_repeats(selection)
        train = selection.tokens
        if self.is_too_few(len(train)):
            refuse_if_short(self.work)
            fix = self.sizes_that_work(selection, min(len(val), args.val_tokens))
            if not len(train):
                raise self.refusal(f"{args.source} has no text for training, only held-out text")
            raise self.refusal(f"{args.source} has only {len(train):,} tokens for training. {fix}")
        return Splits(self.first_tokens(val, args.val_tokens), train, own_validation=True, selection=selection)

    def finish_conversations(self, splits: Splits) -> Splits:
        limit = self.args.max_conversation_tokens
        chat_tokens = self.tokenizer.chat_tokens
        train, train_counts = without_marks(splits.train, self.work / "conversations_train", limit, chat_tokens)
        val, val_counts = without_marks(splits.val, self.work / "conversations_val", limit, chat_tokens)
        for name, counts in (("training", train_counts), ("validation", val_counts)):
            if counts.without_reply == counts.total:
                raise BadSource(
                    f"every {name} conversation is cut before the assistant's first token, at {limit:,} tokens: "
                    "raise --max-conversation-tokens"
                )
            if counts.empty_replies:
                note = f"{counts.empty_replies:,} of the assistant's replies in {name} are empty, and are kept"
                self.source.notes[f"empty {name}"] = note
            if counts.cut:
                self.source.notes[f"cut {name}"] = (
                    f"{counts.cut:,} of {counts.total:,} {name} conversations are cut to {limit:,} tokens "
                    f"(--max-conversation-tokens), {counts.without_reply:,} of them before the assistant's first token"
                )
        return replace(splits, train=train, val=val, conversations={"val": val_counts, "train": train_counts})

    def run(self) -> Splits | None:
        """None for an array task, which only fills its share of the spools."""
        args = self.args
        kept = self.tokens_so_far()
        self.progress.begin(kept)
        line = f"reading {self.source.about['name']} with {args.workers} workers"
        say(f"{line}, from token {kept:,}" if kept else line)

        val = self.fill(self.val_spools, args.held_tokens)
        if args.part is not None:
            self.fill(self.test_spools, args.held_tokens)
            self.fill_training(with_margin(args.train_tokens if len(val) else args.wanted))
            return None
        splits = self.with_own_validation(val) if len(val) else self.cut_from_training()
        return self.finish_conversations(splits) if args.holds_conversations else splits
