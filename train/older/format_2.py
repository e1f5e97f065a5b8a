"""What the harness's portable modules and the programs need, for a self-contained copy that writes format 2.

It runs only within a bundle. There `train_gpt` is the copy, with format_1.py before it if it is that old, and each name
that is defined here stands in for the harness's or the trainer's of that name. See Bundler.stand_ins.
"""

# mypy: ignore-errors

from __future__ import annotations

import contextlib
import hashlib
import re
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import torch

from harness.data_faults import admit_data
from harness.entry import start
from harness.files import read_json
from harness.fork_start import begin_fork, skip_missed_members
from harness.forks import last_change
from harness.older_formats import IN_ATTENTION, IN_MLP, VERSION_1_RECIPES
from harness.origins import bundle_bytes
from harness.recipes import as_a_recipe, recipe_files, recipe_named_in, shipped_recipes
from harness.s3 import find_remote_files
from harness.self_check.full_size import refuse_wrong_model
from harness.source import keep_source
from train_gpt import (
    FORMAT_VERSION,
    Kernels,
    Phase,
    Record,
    Tuner,
    UserError,
    World,
    count_parameters,
    describe_path,
    epoch_rows,
    head_parameters,
    layer_of,
    leave,
    micro_batch_plan,
    opt,
    running_averages,
    validation_rows,
)
from train_gpt import GPT as OlderGPT
from train_gpt import Config as OlderConfig
from train_gpt import Resumable as OlderResumable
from train_gpt import Trainer as OlderTrainer
from train_gpt import launch as older_launch
from train_gpt import parse_config as older_parse_config

S3_FILES = types.SimpleNamespace(find=find_remote_files)  # the bundler puts it for the copy's `import s3_files`


# Settings


@dataclass
class Config(OlderConfig):
    """Every recipe field and flag."""

    self_check: bool = opt(True, "check an edited trainer before it trains; without, it is not verified", free=True)
    fork_from: str = opt("", "a run folder: go on from its checkpoint, with its settings under these flags", free=True)
    fork_step: int = opt(0, "that checkpoint's step; 0 takes the newest", free=True)

    def fixed_in_a_fork(self) -> dict[str, str]:
        shape = ("n_layer", "n_embd", "n_head", "depth", "mlp", "extras", "half_rotary", "key_shift")
        fixed = dict.fromkeys(shape, "the weights depend on it")
        fixed |= dict.fromkeys(("init", "residual_init"), "it only sets the first weights")
        fixed |= dict.fromkeys(("muon", "ema", "average"), "the checkpoint's state depends on it")
        return fixed | {"mixture_rows": "it decides which rows are trained on"}


def load_recipe(kind: type, name: str) -> dict[str, Any]:
    """The copy itself would look for the shipped recipes in a folder. A bundle has them within it."""
    renamed = {}
    if FORMAT_VERSION == 1:
        renamed = {then: dated for then, dated in VERSION_1_RECIPES.items() if dated in shipped_recipes()}
    settings = {}
    for recipe in recipe_files(name, renamed):
        if "cycle_epochs" in recipe.values and not hasattr(kind(), "cycle_epochs"):
            raise UserError(f"the recipe {Path(recipe.name).stem} trains in cycles: use the job train_unlimited")
        settings |= layer_of(kind, recipe.values, recipe.name)
    return settings


@contextlib.contextmanager
def with_recipe_as_a_file(argv: Sequence[str], kind: type) -> Iterator[list[str]]:
    settings = load_recipe(kind, recipe_named_in(argv) or "tiny")
    # The copy refuses an empty file, and a field's default changes nothing.
    with as_a_recipe(settings or {"seed": kind().seed}) as recipe_flag:
        yield [*argv, recipe_flag]


def parse_config(argv: Sequence[str], kind: type = Config) -> tuple[Any, dict[str, Any]]:
    with with_recipe_as_a_file(argv, kind) as flags:
        return older_parse_config(flags, kind)


def launch(program: Callable[[Any, World], Any], kind: type) -> NoReturn:
    with contextlib.ExitStack() as until_parsed:
        sys.argv[1:] = until_parsed.enter_context(with_recipe_as_a_file(sys.argv[1:], kind))

        def run(cfg: Any, world: World) -> None:
            until_parsed.close()
            program(cfg, world)

        older_launch(run, kind)


def overridden(cfg: Any, settings: dict[str, Any]) -> Any:
    return replace(cfg, **{name: value for name, value in settings.items() if name in cfg.__dataclass_fields__})


def held_out_rows(cfg: Any) -> int:
    return getattr(cfg, "mixture_rows", 0)


def fit_to_vocabulary(cfg: Any, vocab: int) -> None:
    """No setting of such a copy depends on it."""


def means_one_epoch(cfg: Any) -> bool:
    return bool(getattr(cfg, "tokens_per_parameter", 0))


def small_config(cfg: Any) -> Any:
    """For the self-check. A copy may say more itself, with a method Config.for_the_self_check."""
    heads = min(cfg.n_head, 4)
    model = {"n_layer": min(cfg.n_layer, 5), "n_head": heads, "n_embd": 16 * heads, "mlp_hidden": 96}
    length = {"num_epochs": 8, "tokens_per_parameter": 0.0, "max_train_steps": 0, "eval_every": 0}
    stages = {"mg_groups": 2, "update_ema_every": 2, "mixture_rows": min(held_out_rows(cfg), 2)}
    its_own = cfg.for_the_self_check() if hasattr(cfg, "for_the_self_check") else {}
    return overridden(cfg, model | length | stages | its_own)


def certain_config(cfg: Any) -> Any:
    return overridden(cfg, {"dropout": 0.0, "stoch_depth": 0.0})


def narrower_configs(cfg: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    for width in range(cfg.n_embd // 128 * 128, 0, -128):
        settings = {"n_embd": width, "n_head": width // 128}
        yield overridden(cfg, settings), settings


# Rows


def packing_fault(cfg: Any, data: Any) -> str:
    return ""  # its rows are always contiguous


def count_rows(cfg: Any, data: Any, train_tokens: int, val_tokens: int) -> Any:
    """The copy cuts its rows from a contiguous stream."""
    return types.SimpleNamespace(
        per_epoch=[epoch_rows(cfg, train_tokens)],
        tokens_per_row=cfg.seq_len + 1,
        validation=len(validation_rows(cfg, val_tokens)),
        notes=[],
    )


# The model


class GPT(OlderGPT):
    def trial_phase(self, whole_step: bool) -> Phase:
        return Phase(reuse=self.cfg.reuse != "none")


def build_model(cfg: Any, vocab: int, kernels: Kernels, device: torch.device) -> GPT:
    model = GPT(cfg, vocab, kernels, device)
    if FORMAT_VERSION == 1:  # its parameters have no values until then
        model.initialise()
    return model


def restored_phase(like: Phase, saved: dict[str, Any]) -> Phase:
    return like._replace(stage=saved["stage"], reuse=saved["reuse"])


def with_present_names(by_name: dict[str, Any], about: dict[str, Any]) -> dict[str, Any]:
    """For this copy the older names are the present ones: a block holds its attention's and its MLP's parameters."""
    if about["schema_version"] < 3:
        return by_name
    nested = rf"^(blocks\.\d+)\.(?:attn|mlp)\.({IN_ATTENTION}|{IN_MLP})$"
    return {re.sub(nested, r"\1.\2", name): value for name, value in by_name.items()}


def state_layout(model: GPT) -> dict[str, str]:
    """Of the shipped rules, only the head gates' depends on a flag."""
    gates = " under AdamW" if getattr(model.cfg, "gate_lr", 0) else " under Muon"
    return {name: f"{list(p.shape)}{gates if 'head_gate' in name else ''}" for name, p in model.named_parameters()}


def checkpoint_bytes(model: GPT) -> int:
    copies = 2 + len(running_averages(model.cfg))  # the weights, the momentum and the averages
    return 4 * (copies * count_parameters(model) + 2 * head_parameters(model))


# Fast kernels


def describe_kernels(kernels: Kernels) -> str:
    return describe_path(kernels)


def kernels_for_all(cfg: Any, world: World) -> Kernels:
    return world.kernels(cfg)


def make_tuner(engine_class: type, cfg: Any, vocab: int, usual: Kernels, world: World) -> Tuner:
    class RecordingTuner(Tuner):
        def records(self) -> list[dict[str, Any]]:
            return [{"path": describe_path(tried), **asdict(trial)} for tried, trial in self.results.items()]

    return RecordingTuner(cfg, vocab, usual, world)


def serve_trial(program: Any) -> NoReturn:
    leave(1, "error: a copy from before the harness starts its trials by itself, and takes no --trial")


# Runs


def bundle_digest() -> str:
    return hashlib.sha256(bundle_bytes()).hexdigest()


class WrongLoss(UserError):
    """An edit has made the run's validation losses too low."""

    cause = "wrong_loss"


class Resumable(OlderResumable):
    def open_record(self, step: int) -> None:
        if self.world.writes:
            keep_source(self.folder, bundle_bytes())
        self.record = Record(self.cfg, self.data, self.world, step)


class Trainer(OlderTrainer):
    """It takes the copy's own steps, and records what the launcher now asks of a run."""

    config_class = Config
    forked_from = ()
    parents_validations = ()

    def work(self) -> None:
        if self.world.rank == 0:
            admit_data(self.cfg, self.data)
        if self.cfg.self_check:
            refuse_wrong_model(self.cfg, self.data.vocab, self.data.bos, self.world)
        self.earlier = {}  # the metrics.json of the run's last start
        with contextlib.suppress(UserError):  # all else in a damaged one is rebuilt too
            self.earlier = read_json(self.folder / "metrics.json")
        super().work()

    def resume(self) -> None:
        self.forked_from = begin_fork(self)
        super().resume()
        if self.forked_from:
            skip_missed_members(self)
            self.set_parents_validations_aside()
        if self.world.writes:
            keep_source(self.folder, bundle_bytes())
        if not self.progress.step:
            self.earlier = {}

    def about(self) -> dict[str, Any]:
        return super().about() | {"trainer_sha256": bundle_digest(), "forked_from": self.forked_from}

    def set_parents_validations_aside(self) -> None:
        """Those from before a fork changed something, as the copy ranks all that it has."""
        progress = self.progress
        first = last_change(self.forked_from)
        self.parents_validations = [[step, loss] for step, loss in progress.validations if step <= first]
        progress.validations = [[step, loss] for step, loss in progress.validations if step > first]
        if progress.finished_by and not progress.validations:
            limit = "--" + progress.finished_by.replace("_", "-")
            raise UserError(f"{limit} finishes this fork before its first step: fork again with a limit further off")

    def save(self) -> None:
        """A checkpoint holds all validations, as the history does."""
        own = self.progress.validations
        self.progress.validations = [*self.parents_validations, *own]
        try:
            super().save()
        finally:
            self.progress.validations = own

    def with_earlier(self, key: str, value: Any) -> list[Any]:
        """The copy's checkpoints have no place for such a list, so it is carried on in metrics.json."""
        return list(dict.fromkeys([*self.earlier.get(key, []), value]))

    def report(self, status: str, **more: Any) -> None:
        rows, _ = micro_batch_plan(self.cfg, self.world.size, self.engine.micro)
        added = {"micro_batch": rows, "micro_batches": self.with_earlier("micro_batches", rows)}
        added["forked_from"] = self.forked_from
        added["validations"] = [*self.parents_validations, *self.progress.validations]
        if FORMAT_VERSION == 1:
            added["trainers"] = self.with_earlier("trainers", bundle_digest())
        super().report(status, **added | more)


if __name__ == "__main__":
    start(Trainer)
