"""How fine-tuning differs from training. find_start.py chooses the trainer first: `train_gpt` here may be any copy.

Its `--describe` adds "init" to each run:

    weights   the source's file
    origin    what origin.json beside a copy of it must hold
    summary   a line for the user
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.batches import Loader
from harness.config import held_out_rows
from harness.conversations import trained_targets
from harness.data import Data
from harness.data_faults import Start, note_start, refuse_lost_tokens
from harness.entry import start
from harness.errors import MissingData, UserError
from harness.manifests import holds_conversations, manifests_of
from harness.model import restored_phase
from harness.program import Json, Program
from harness.ranks import World
from harness.recipes import as_a_recipe
from harness.saved_files import has_saved
from harness.trained_on import places_in, with_places
from harness.vocabulary import OutsideVocabulary, UnknownTokenizer
from programs.finetune_config import HAS_WARMUP, FineTuneConfig, recipe_for, refuse_another_shape, settings_of_edits
from programs.finetune_weights import (
    changed_weights,
    code_that_sets_up,
    growing_tables,
    listed,
    notes_on_source,
    read_optimizer_state,
    read_weights,
    take_optimizer_state,
    take_weights,
    take_weights_if_there,
)
from programs.init_source import Source, find_source
from train_gpt import GPT, Phase, Schedule, Trainer

CHAT_TOKENS = 8  # that prepare_data appends to a tokenizer that lacks them
HAS_HARNESS = hasattr(GPT, "target_weights")  # false for a copy from an older release


def check_tokens(source: Source, tokenizer: str, vocab: int, room: int = 0) -> None:
    """`room` is the most tokens that the data may have added after the source's last."""
    theirs = source.about["tokenizer"]
    # Data that is awaited has no tokenizer yet, and nor has a source that waits for its own. The job checks again.
    is_undecided = not tokenizer or (source.is_planned and theirs == "unknown")
    if (tokenizer == theirs or is_undecided) and 0 <= vocab - source.about["vocab"] <= room:
        return
    stored = Path(source.lineage[0]["folder"], "tokenizer.json")
    if tokenizer == "unknown" != theirs and (vocab or theirs in ("gpt2", "bytes")):
        fix = f"if they are {theirs} tokens all the same, add --tokenizer {theirs}"
    elif theirs in ("gpt2", "bytes"):
        fix = f"prepare it in another DATA_DIR, with TOKENIZER={theirs}"
    elif stored.is_file():
        fix = f"prepare it in another DATA_DIR, with TOKENIZER={stored}"
    elif theirs == "unknown":
        fix = "make its token files with the tokenizer that made the source's, which no file here records"
    else:
        fix = "prepare it in another DATA_DIR, and give TOKENIZER the tokenizer.json of the source's run or data"
    held = f"{tokenizer} tokens ({vocab})" if vocab else "tokens of an unknown tokenizer"
    raise UserError(
        f"{source.name} takes {theirs} tokens (vocabulary {source.about['vocab']}), and the data holds {held}: {fix}"
    )


def check_sizes(cfg: FineTuneConfig, source: Source, train_tokens: int, val_tokens: int) -> None:
    """The context is the source's, so rows cannot be made shorter. One message has all that must change."""
    width = cfg.seq_len + 1
    rows = train_tokens // width
    fixes = []
    if val_tokens < width or not rows:
        rows = (train_tokens + val_tokens) // width - 1
        text = "the text" if rows > 0 else f"more text, at least {2 * width:,} tokens,"
        fixes.append(f"prepare {text} in another DATA_DIR, with VAL_TOKENS={width} TRAIN_TOKENS=all")
    is_contiguous = getattr(cfg, "packing", "contiguous") == "contiguous"  # else the loader counts the rows
    if is_contiguous and 0 < rows < cfg.batch_rows:
        fixes.append(f"add the flag --total-batch-size {rows * cfg.seq_len}")
    if fixes:
        raise UserError(
            f"the data has {train_tokens:,} training and {val_tokens:,} validation tokens. A row of {source.name}'s "
            f"context takes {width}, a step {cfg.batch_rows} rows, and validation at least one: {', and '.join(fixes)}"
        )


def start_in_words(cfg: FineTuneConfig, source: Source) -> str:
    origin = source.lineage[0]
    words = f"{origin['folder']}/{origin['weights']}, at {cfg.init_lr_factor:g} of the recipe's learning rates"
    if warmup := getattr(cfg, "warmup_ratio", 0):  # a trainer may count its warm-up in steps instead
        words += f", with a warm-up of {warmup:.0%}"
    return words


class FineTuneSchedule(Schedule):
    cfg: FineTuneConfig

    def __init__(self, source: Source, cfg: FineTuneConfig, rows_per_epoch: int, parameters: int) -> None:
        super().__init__(cfg, rows_per_epoch, parameters)
        # The windows and the reuse stay those that the source has ended with.
        ended = source.about["phase"]
        self.as_ended = {name: ended[name] for name in ("stage", "reuse") if name in ended and name in Phase._fields}
        self.earlier_steps = 0  # that the optimizer's state has seen; Adam's bias correction counts on from them

    def at(self, step: int) -> Phase:
        cfg = self.cfg
        phase = super().at(step)
        lr = phase.lr * cfg.init_lr_factor
        if not HAS_WARMUP:
            lr *= min(1, (step + 1) / max(1, round(cfg.warmup_ratio * self.steps)))
        if self.earlier_steps:
            phase = phase._replace(step=self.earlier_steps + step)
        return phase._replace(lr=lr, **self.as_ended)


def refuse_unfit_for_chat(cfg: FineTuneConfig) -> None:
    if not HAS_HARNESS:
        raise UserError(
            "this copy of the trainer is from an older release, and would train on the user's tokens too: "
            "make its edits in a new copy of train/train_gpt.py, and name that as TRAINER"
        )
    if held_out_rows(cfg):
        raise UserError("rows cannot be held out of conversations: leave --mixture-rows out")


def start_of(source: Source) -> Start:
    """Once the submission has compared the validation text with the source's training tokens, a job can do without."""
    was_compared = bool(os.environ.get("SLOWRUN_DATA_SHA256")) and not source.was_awaited
    return Start(source.about, source.lineage, needs_their_tokens=not (was_compared or source.is_planned))


def check_data(cfg: FineTuneConfig, source: Source, data: Data) -> None:
    has_chat_tokens = any((manifest or {}).get("special_tokens") for manifest in manifests_of(data))
    check_tokens(source, data.tokenizer, data.vocab, room=CHAT_TOKENS if has_chat_tokens else 0)
    if holds_conversations(data):
        refuse_unfit_for_chat(cfg)
    note_start(data, start_of(source))


class FineTuner(Trainer):
    cfg: FineTuneConfig

    def __init__(self, cfg: FineTuneConfig, world: World, init: Source) -> None:
        super().__init__(cfg, world)
        check_data(cfg, init, self.data)
        if not holds_conversations(self.data):  # only packing tells how many rows those fill
            check_sizes(cfg, init, self.data.train.length, self.data.val.length)
        self.init = init
        self.lineage = with_places(init.lineage, places_in(cfg.init_data))  # so that they need not be named again
        self.schedule_class: Any = functools.partial(FineTuneSchedule, init)

    def make_loader(self) -> Loader:
        return super().make_loader() if HAS_HARNESS else Loader(self.cfg, self.data, **self.cfg.data_order())

    def make_engine(self, kernels: Any) -> Any:
        """An edit may copy the weights as it is set up, as for a reference model. So it gets the source's at once."""
        if not self.is_edited:
            return super().make_engine(kernels)
        load = functools.partial(take_weights_if_there, self.init, self.cfg.init_sha256, self.world)
        from_source = type("Engine", (self.engine_class,), {"load_weights": staticmethod(load)})
        return from_source(self.cfg, self.data.vocab, kernels, self.world)

    def set_up(self) -> None:
        super().set_up()
        self.world.say(f"fine-tuning: {start_in_words(self.cfg, self.init)}")
        for note in notes_on_source(self.init, self.model):
            self.world.say(f"note: {note}")
        if holds_conversations(self.data):
            self.keep_to_replies()
        if self.cfg.init_optimizer:  # in each checkpoint, as the source's may have gone by the time of a resume
            self.kept["earlier_steps"] = torch.zeros((), dtype=torch.int64, device=self.world.device)
        if self.world.writes:
            self.init.record_in(self.folder)

    def last_phase(self) -> Phase:
        """Before the first step the weights are the source's, so its phase is theirs. An edit may schedule more."""
        phase = super().last_phase()
        return phase if self.progress.step else restored_phase(phase, self.init.about["phase"])

    def keep_to_replies(self) -> None:
        """Train on the assistant's tokens alone. Validation scores only those already."""
        rows = self.val_rows
        self.engine.trained_targets = lambda part: trained_targets(part, self.data.bos, self.data.special_tokens)
        for name, x in self.kept.items():
            if x.shape == (len(rows), self.cfg.seq_len):  # it has a value for each loss that `score` gives
                is_scored = rows.scored_targets(rows.take(range(len(rows))))
                self.kept[name] = x[self.world.send(is_scored)]
        self.world.say("conversations: only the assistant's tokens are trained on and scored")

    @torch.no_grad()
    def resume(self) -> None:
        super().resume()
        if not self.progress.step:
            self.start_from_source()
        if self.cfg.init_optimizer:
            self.schedule.earlier_steps = int(self.kept["earlier_steps"])

    def start_from_source(self) -> None:
        weights = read_weights(self.init, self.cfg.init_sha256) if self.world.rank == 0 else {}
        if HAS_HARNESS and self.is_edited:
            self.refuse_changed_weights(weights)
        take_weights(self.init, self.model, weights, self.world)
        if hasattr(self.optimizer, "reset_state"):  # in a copy from before the harness, all state starts at 0
            self.optimizer.reset_state()
        if self.cfg.init_optimizer:
            self.warm_start(weights)
        # A trained model scores rows unlike each other, so this takes all of them, as later validations do.
        losses, _ = self.score()
        self.progress.initial_val_loss = losses.double().mean().item()
        self.world.say(f"step 0: val_loss {self.progress.initial_val_loss:.4f}")

    def refuse_changed_weights(self, weights: dict[str, Tensor]) -> None:
        """If the source was set up in the same way, that initialises a new model, and is rightly undone."""
        changed = self.world.tell(changed_weights(self.init, self.model, weights))
        if not changed:
            return
        code = code_that_sets_up(Trainer, self.engine_class, GPT)
        new = [name for name, value in settings_of_edits(self.init).items() if getattr(self.cfg, name) != value]
        if not self.world.tell(self.world.rank == 0 and self.init.was_trained_with(code, new)):
            raise UserError(
                f"this trainer changes {changed[0]} as it is set up, and the source's weights would undo that. "
                "To change those, do it in Trainer.loop, before self.begin(), if progress.step is 0. "
                "To initialise a new model only, do it in GPT.__init__"
            )

    def warm_start(self, weights: dict[str, Tensor]) -> None:
        world = self.world
        tensors, about = read_optimizer_state(self.init, weights) if world.rank == 0 else ({}, {})
        steps = world.tell(about.get("progress", {}).get("step", 0))
        if not steps:
            world.say(f"note: {self.init.name} has no checkpoint of these weights left, so the optimizer starts fresh")
            return
        fresh = take_optimizer_state(self.optimizer, tensors, growing_tables(self.init, self.model), world)
        before_the_source = world.tell(int(tensors.get("kept/earlier_steps", 0)))  # if that was a fine-tuning too
        self.kept["earlier_steps"].fill_(before_the_source + steps)
        self.optimizer.own_steps = world.tell(about.get("own_steps", {})) | dict.fromkeys(fresh, 0)
        world.say(f"the optimizer goes on from its state at step {steps:,} of {self.init.name}")
        if fresh:
            world.say(f"note: {self.init.name} has no state that fits these, so theirs starts fresh: {listed(fresh)}")

    def about(self) -> dict[str, Any]:
        about = super().about() | {"lineage": self.lineage}
        if not about.get("special_tokens"):  # text does not name the chat tokens that the source has
            about["special_tokens"] = self.init.about.get("special_tokens", {})
        return about

    def report(self, status: str, **more: Any) -> None:
        lineage = self.lineage
        is_warm = bool(self.schedule.earlier_steps)
        super().report(status, init_from=lineage[0], lineage=lineage, optimizer_warm_start=is_warm, **more)


class FineTuning(Program):
    """`flags` finds the source, and the other methods speak of the one that it found last."""

    takes_init_from = True

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self.config_class = FineTuneConfig
        self.schedule_class = FineTuneSchedule

    @contextlib.contextmanager
    def flags(self, given: Sequence[str]) -> Iterator[list[str]]:
        if {"-h", "--help"} & set(given):
            yield ["--help"]
            return
        self.source, _, _, flags = find_source(given)
        self.recipe = recipe_for(self.source, flags)
        self.schedule_class = functools.partial(FineTuneSchedule, self.source)
        with as_a_recipe(self.recipe) as recipe_flag:
            yield [*flags, recipe_flag]

    def settle(self, cfg: FineTuneConfig) -> FineTuneConfig:
        refuse_another_shape(cfg, self.source, self.recipe)
        if cfg.track:
            raise UserError("a run that starts from trained weights is in no track: leave --track out")
        if cfg.init_optimizer and not HAS_HARNESS:
            raise UserError("this copy of the trainer is from an older release: leave --init-optimizer out")
        cfg.init_from = self.source.lineage[0]["folder"]
        cfg.init_sha256 = self.source.lineage[0]["sha256"]
        return cfg

    def open_data(self, cfg: FineTuneConfig) -> Data:
        try:
            return super().open_data(cfg)
        except MissingData:
            if not has_saved(Path(cfg.run_dir)):
                refuse_lost_tokens(cfg, start_of(self.source))
            raise
        except UnknownTokenizer:  # its advice, a flag of the model's shape, would be refused
            check_tokens(self.source, "unknown", 0)
            raise
        except OutsideVocabulary as error:  # the size is the source's, so the likely cause is another tokenizer
            if error.vocab:
                check_tokens(self.source, error.tokenizer, error.vocab, room=CHAT_TOKENS)
            raise

    def check_data(self, cfg: FineTuneConfig, data: Data) -> None:
        check_data(cfg, self.source, data)

    def data_to_expect(self) -> Json:
        return super().data_to_expect() | {"vocab": self.source.about["vocab"]}

    def check_sizes(self, cfg: FineTuneConfig, train_tokens: int, val_tokens: int) -> None:
        check_sizes(cfg, self.source, train_tokens, val_tokens)

    def amend_description(self, run: Json, model: Any) -> None:
        source = self.source
        check_tokens(source, run.get("tokenizer", ""), run["vocab"], room=CHAT_TOKENS)
        run["notes"] += notes_on_source(source, model)
        summary = start_in_words(model.cfg, source)
        run["init"] = {"weights": source.weights, "origin": source.lineage[0], "summary": summary}

    def run(self, cfg: FineTuneConfig, world: World) -> None:
        FineTuner(cfg, world, self.source).run()


if __name__ == "__main__":
    start(Trainer, FineTuning)
