"""The settings of a fine-tuned run: which come from the source, which from a recipe, and which are its own."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from harness.config import flag, opt
from harness.errors import UserError
from harness.flags import load_recipe
from harness.recipes import recipe_files, recipe_named_in
from programs.init_source import Source
from train_gpt import Config

FOR_OTHER_DATA: dict[str, Any] = {"data_weights": [], "decay_weights": []}  # the source's were for its own sets

# The four lists are for train_gpt.py, and for its copies of every release. Another trainer's Config speaks for itself.

# These make the source's weights mean what they do.
SHAPE = (
    *("n_layer", "n_embd", "n_head", "depth", "seq_len", "vocab_size", "mlp", "mlp_hidden", "extras", "half_rotary"),
    *("key_shift", "logit_cap", "windows", "reuse", "reuse_after", "num_iterations", "min_iterations"),
    *("replay_start", "replay_end", "replay_count"),
)
# These come from the source too, but may be switched on.
ADDITIONS = ("xsa", "xsa_layers", "iha", "copy_pointer", "doc_attention", "mtp_block")
# These take the place of the source's, and of a shipped recipe's.
FINE_TUNING_DEFAULTS: dict[str, Any] = {
    "num_epochs": 2,
    "tokens_per_parameter": 0.0,
    "max_train_steps": 0,
    "warmup_ratio": 0.1,  # the optimizer's state starts at 0, and its first steps are the largest
    "mtp_offsets": [],  # the source has ended on the next token alone
    "mixture_rows": 0,
    **FOR_OTHER_DATA,
    "fp8_head": False,  # its fixed scales are for tiny's head
}
# With --recipe, these are that recipe's. A field in none of these lists is an edit's, and stays as in the source.
TRAINING = (
    *("track", "seed", "init", "residual_init", "dropout", "mlp_dropout", "stoch_depth", "cpu_bf16"),
    *("total_batch_size", "doc_shuffle", "row_multiple", "eval_tokens", "eval_every", "flop_count", "packing"),
    *("schedule_epochs", "wd_knots", "swa_epochs", "swa_wd_rise", "decay_part", "decay_power"),
    *("average_epochs", "average", "logit_avg_mode", "ema", "update_ema_every", "ema_decay_per_epoch"),
    *("weight_decay", "lr_multiplier", "matrix_lr", "embedding_lr", "head_lr", "scalar_lr", "gate_lr", "iha_lr"),
    *("lr_width", "muon", "muon_row_norm", "momentum_steps", "grad_clip"),
    *("mg_every", "mg_groups", "mg_plastic", "mg_step_norm", "mg_step_schedule"),
)
HAS_WARMUP = any(name.startswith("warmup_") for name in Config.__dataclass_fields__)  # format 1 has none


class Inheritance(NamedTuple):
    """Where each setting of a fine-tuned run comes from, as in the four lists above."""

    shape: Sequence[str]
    additions: Sequence[str]
    defaults: dict[str, Any]
    training: Sequence[str]

    def shipped_fields(self) -> set[str]:
        return {*self.shape, *self.additions, *self.defaults, *self.training}


def inheritance() -> Inheritance:
    cfg = Config()
    defaults = cfg.for_fine_tuning() if hasattr(cfg, "for_fine_tuning") else {}
    if not defaults:
        return Inheritance(SHAPE, ADDITIONS, FINE_TUNING_DEFAULTS, TRAINING)
    shape = (*cfg.fixed_in_a_fork(), "seq_len", "vocab_size")
    return Inheritance(shape, additions=(), defaults=FOR_OTHER_DATA | defaults, training=())


@dataclass
class FineTuneConfig(Config):
    """Train on from another run's weights, with that run's own trainer unless --trainer names another copy.

        python train finetune --init-from runs/base --input-bin DATA --run-dir runs/tuned

    It runs under torchrun, and resumes as the trainer does, also once the source has gone.
    """

    IS_PROGRAM = True

    init_from: str = opt("", "a run folder, or a file of weights, to start from", free=True)
    init_sha256: str = opt("", "the digest of those weights; it is set for you")
    init_lr_factor: float = opt(0.5, "a factor on every learning rate; 1 if --lr-multiplier is given")
    init_optimizer: bool = opt(False, "go on from the optimizer's state in the source's last checkpoint")
    init_data: str = opt("", "where the source's training tokens lie now; commas separate several places", free=True)
    assume_unseen: bool = opt(False, "start although the source's training tokens cannot be checked", free=True)
    if not HAS_WARMUP:
        warmup_ratio: float = opt(0.0, "first part of the run, in which the learning rate rises", high=1)

    def data_order(self) -> dict[str, int]:
        """The weights are given, so without dropout only the order of the data can tell one seed from another."""
        return {"first_shuffle": 1, "seed": 10_000 * self.seed}


def own_fields() -> set[str]:
    return {setting.name for setting in fields(FineTuneConfig)}


def source_settings(source: Source) -> dict[str, Any]:
    """A field that is newer than the source keeps its default, but format 1 has no meta-gradient step."""
    settings = {"mg_every": 0, "cpu_bf16": source.about["precision"] == "bf16"} | source.about["config"]
    if source.about["tokenizer"] == "unknown":  # an older release guessed the size
        settings["vocab_size"] = source.about["vocab"]
        if "bos" in source.about and source.about["bos"] < source.about["vocab"]:  # a queued source has none yet
            settings["bos_id"] = source.about["bos"]
    if source.about.get("special_tokens"):  # text leaves out chat tokens that were appended, and the model keeps them
        settings["vocab_size"] = source.about["vocab"]
    settable = bool | int | float | str | list  # no flag or recipe can have given it any other value
    return {name: value for name, value in settings.items() if name in own_fields() and isinstance(value, settable)}


def settings_of_edits(source: Source) -> dict[str, Any]:
    shipped = inheritance().shipped_fields()
    return {name: value for name, value in source_settings(source).items() if name not in shipped}


def set_in_own_recipe(name: str) -> set[str]:
    """The fields that a user's recipe sets, apart from those of a shipped one that it extends."""
    own = [recipe for recipe in recipe_files(name) if not recipe.is_shipped]
    return {key.replace("-", "_") for recipe in own for key in recipe.values}


def gives_lr_multiplier(argv: Sequence[str]) -> bool:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    default = os.environ.get("SLOWRUN_LR_MULTIPLIER")
    parser.add_argument("--lr-multiplier", "--lr_multiplier", nargs="?", default=default)
    return parser.parse_known_args(argv)[0].lr_multiplier is not None


def recipe_for(source: Source, argv: Sequence[str]) -> dict[str, Any]:
    """All that lies under the flags. Without a recipe, the source's own settings stand in for one."""
    origins = inheritance()
    inherited = source_settings(source)
    recipe = inherited
    chosen: dict[str, Any] = {}
    if named := recipe_named_in(argv):
        from_edits = settings_of_edits(source)
        recipe = from_edits | load_recipe(FineTuneConfig, named)
        chosen = {name: recipe[name] for name in sorted(set_in_own_recipe(named)) if name in recipe}

    def as_in_the_source(names: Sequence[str]) -> dict[str, Any]:
        return {name: inherited.get(name, getattr(FineTuneConfig(), name)) for name in names if name in own_fields()}

    defaults = {name: value for name, value in origins.defaults.items() if name in own_fields()}
    if gives_lr_multiplier(argv) or "lr_multiplier" in chosen:
        defaults["init_lr_factor"] = 1.0
    fixed = as_in_the_source(origins.shape) | {"track": ""}
    return recipe | as_in_the_source(origins.additions) | defaults | chosen | fixed


def refuse_another_shape(cfg: FineTuneConfig, source: Source, recipe: dict[str, Any]) -> None:
    for name in inheritance().shape:
        if name in recipe and getattr(cfg, name) != recipe[name]:
            raise UserError(
                f"{source.name} has {flag(name)} {recipe[name]}, not {getattr(cfg, name)}: "
                "the model's shape comes from the source, so leave that flag out"
            )
