"""How fine-tuning differs from training. finetune.py chooses the trainer first: `train_gpt` here may be any copy."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import init_source
import torch
import train_gpt as gpt
from init_source import Source

# These make the source's weights mean what they do.
SHAPE = (
    *("n_layer", "n_embd", "n_head", "depth", "seq_len", "vocab_size", "mlp", "mlp_hidden", "extras", "half_rotary"),
    *("key_shift", "logit_cap", "windows", "reuse", "reuse_after", "num_iterations", "min_iterations"),
    *("replay_start", "replay_end", "replay_count"),
)
# These come from the source too, but may be switched on.
ADDITIONS = ("xsa", "xsa_layers", "iha", "copy_pointer", "doc_attention", "mtp_block")
# These take the place of the source's, and of a shipped recipe's.
DEFAULTS: dict[str, Any] = {
    "num_epochs": 2,
    "tokens_per_parameter": 0.0,
    "max_train_steps": 0,
    "warmup_ratio": 0.1,  # the optimizer's state starts at 0, and its first steps are the largest
    "mtp_offsets": [],  # the source has ended on the next token alone
    "mixture_rows": 0,
    "fp8_head": False,  # its fixed scales are for tiny's head
}
HAS_WARMUP = "warmup_ratio" in gpt.Config.__dataclass_fields__  # the first release had none

parse_training_config = gpt.parse_config


@dataclass
class FineTuneConfig(gpt.Config):
    source: ClassVar[Source]

    init_from: str = gpt.opt("", "a run folder, or a file of weights, to start from", free=True)
    init_sha256: str = gpt.opt("", "the digest of those weights; it is set for you")
    init_lr_factor: float = gpt.opt(0.5, "a factor on every learning rate; 1 if --lr-multiplier is given")
    if not HAS_WARMUP:
        warmup_ratio: float = gpt.opt(0.0, "first part of the run, in which the learning rate rises", high=1)


def own_fields() -> set[str]:
    return {setting.name for setting in fields(FineTuneConfig)}


def source_settings(source: Source) -> dict[str, Any]:
    """A field that is newer than the source keeps its default, but the first release had no meta-gradient step."""
    settings = {"mg_every": 0, "cpu_bf16": source.about["precision"] == "bf16"} | source.about["config"]
    return {name: value for name, value in settings.items() if name in own_fields()}


def set_in_own_recipe(name: str, beside: Path = Path()) -> set[str]:
    """The fields that a user's recipe sets, apart from those of a shipped one that it extends."""
    if name in init_source.gpt.shipped_recipes():
        return set()
    path = beside / os.path.expanduser(name)
    if not path.is_file():
        return set()
    values = init_source.gpt.read_toml(path)
    names = {key.replace("-", "_") for key in values}
    return names | set_in_own_recipe(str(values["extends"]), path.parent) if "extends" in values else names


def recipe_for(source: Source, argv: Sequence[str]) -> dict[str, Any]:
    """All that lies under the flags. Without a recipe, the source's own settings stand in for one."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--recipe", nargs="?", default=os.environ.get("SLOWRUN_RECIPE"))
    parser.add_argument(
        "--lr-multiplier", "--lr_multiplier", nargs="?", default=os.environ.get("SLOWRUN_LR_MULTIPLIER")
    )
    given, _ = parser.parse_known_args(argv)

    inherited = source_settings(source)
    recipe = inherited
    chosen: dict[str, Any] = {}
    if given.recipe:
        shipped_fields = init_source.gpt.Config.__dataclass_fields__
        from_edits = {name: value for name, value in inherited.items() if name not in shipped_fields}
        recipe = from_edits | gpt.load_recipe(FineTuneConfig, given.recipe)
        chosen = {name: recipe[name] for name in set_in_own_recipe(given.recipe) if name in recipe}

    def as_in_the_source(names: Sequence[str]) -> dict[str, Any]:
        return {name: inherited.get(name, getattr(FineTuneConfig(), name)) for name in names if name in own_fields()}

    defaults = {name: value for name, value in DEFAULTS.items() if name in own_fields()}
    has_own_rates = given.lr_multiplier is not None or "lr_multiplier" in chosen
    defaults["init_lr_factor"] = 1.0 if has_own_rates else FineTuneConfig().init_lr_factor
    return recipe | as_in_the_source(ADDITIONS) | defaults | chosen | as_in_the_source(SHAPE) | {"track": ""}


def parse_config(argv: Sequence[str], kind: Any = None, old: Any = None) -> tuple[FineTuneConfig, dict[str, Any]]:
    """Stands in for the trainer's."""
    source = FineTuneConfig.source
    recipe = recipe_for(source, argv)
    with mock.patch.object(gpt, "load_recipe", return_value=dict(recipe)):
        cfg, _ = parse_training_config(argv, FineTuneConfig)
    for name in SHAPE:
        if name in recipe and getattr(cfg, name) != recipe[name]:
            raise gpt.UserError(
                f"{source.name} has {gpt.flag(name)} {recipe[name]}, not {getattr(cfg, name)}: "
                "shape, windows and layer reuse come from the source, so leave that flag out"
            )
    if cfg.track:
        raise gpt.UserError("a run that starts from trained weights is in no track: leave --track out")
    cfg.init_from = source.lineage[0]["folder"]
    cfg.init_sha256 = source.lineage[0]["sha256"]
    return cfg, recipe


def start_from(source: Source) -> None:
    """From now on, the trainer's flags are those of fine-tuning this source."""
    FineTuneConfig.source = source
    vars(gpt)["parse_config"] = parse_config


def check_tokens(source: Source, tokenizer: str, vocab: int) -> None:
    theirs = source.about["tokenizer"]
    if len({theirs, tokenizer} - {"unknown"}) < 2 and vocab == source.about["vocab"]:
        return
    same = theirs if theirs in ("gpt2", "bytes") else f"{source.lineage[0]['folder']}/tokenizer.json"
    raise gpt.UserError(
        f"{source.name} takes {theirs} tokens (vocabulary {source.about['vocab']}), and the data holds {tokenizer} "
        f"tokens ({vocab}): prepare it with TOKENIZER={same}"
    )


def check_weights(source: Source, model: gpt.GPT) -> list[str]:
    """Refuse weights that do not fit. Returns the names of the model's that the source lacks."""
    wanted = gpt.named_state(model)
    extra_block = ("mtp_map", f"blocks.{model.cfg.n_layer}.")  # it only helps training, so it may be left behind
    for name, shape in source.shapes.items():
        if name not in wanted and not name.startswith(extra_block):
            raise gpt.UserError(
                f"{source.name} has {name}, and this model has no place for it: "
                "leave out the flag that removes it, or use the source's own trainer"
            )
        if name in wanted and list(wanted[name].shape) != shape:
            raise gpt.UserError(
                f"{name} is {shape} in {source.name}, and {list(wanted[name].shape)} here: "
                "leave out the flag that changes it, or use the source's own trainer"
            )
    return [name for name in wanted if name not in source.shapes]


def notes(cfg: FineTuneConfig, model: gpt.GPT) -> Iterator[str]:
    source = cfg.source
    if new := check_weights(source, model):
        if len(new) > 12:
            new = list(dict.fromkeys(re.sub(r"^blocks\.\d+", "blocks.*", name) for name in new))
        yield f"{source.name} lacks these, which start as in a new model: {', '.join(new)}"
    if unknown := sorted(source.about["config"].keys() - own_fields()):
        yield f"this trainer lacks these settings of {source.name}: {', '.join(map(gpt.flag, unknown))}"


def summary(cfg: FineTuneConfig) -> str:
    origin = cfg.source.lineage[0]
    return (
        f"{origin['folder']}/{origin['weights']}, at {cfg.init_lr_factor:g} of the recipe's learning rates, "
        f"with a warm-up of {cfg.warmup_ratio:.0%}"
    )


class FineTuneSchedule(gpt.Schedule):
    cfg: FineTuneConfig

    def at(self, step: int) -> gpt.Phase:
        """The windows and the reuse stay those that the source has ended with."""
        cfg = self.cfg
        phase = super().at(step)
        lr = phase.lr * cfg.init_lr_factor
        if not HAS_WARMUP:
            lr *= min(1, (step + 1) / max(1, round(cfg.warmup_ratio * self.steps)))
        return phase._replace(lr=lr, **cfg.source.about["phase"])


class FineTuner(gpt.Trainer):
    schedule_class = FineTuneSchedule
    cfg: FineTuneConfig

    def __init__(self, cfg: FineTuneConfig, world: gpt.World, trainer: Path) -> None:
        super().__init__(cfg, world)
        check_tokens(cfg.source, self.data.tokenizer, self.data.vocab)
        self.code = trainer.read_bytes()
        self.digest = gpt.sha256_of(trainer)

    def make_loader(self) -> gpt.Loader:
        """The weights are given, so without dropout only the order of the data can tell one seed from another."""
        return gpt.Loader(self.cfg, self.data, first_shuffle=1, seed=10_000 * self.cfg.seed)

    def set_up(self) -> None:
        super().set_up()
        self.world.say(f"fine-tuning: {summary(self.cfg)}")
        for note in notes(self.cfg, self.model):
            self.world.say(f"note: {note}")
        if not self.world.writes:
            return
        self.cfg.source.record_in(self.folder)
        if gpt.FORMAT_VERSION == 1:  # that trainer keeps neither itself nor a tokenizer with its run
            files = {"trainer.py": self.code} | init_source.gpt.Data.tokenizer_files(self.data)
            for name, content in files.items():
                with gpt.atomic(self.folder / name) as handle:
                    handle.write(content)

    @torch.no_grad()
    def resume(self) -> None:
        super().resume()
        if self.progress.step:
            return
        tensors = self.read_source() if self.world.rank == 0 else {}
        for name, x in gpt.named_state(self.model).items():
            if name in tensors:
                x.copy_(tensors[name])
            self.world.share(x)
        # A trained model scores rows unlike each other, so this takes all of them, as later validations do.
        losses, _ = self.score()
        self.progress.initial_val_loss = losses.double().mean().item()
        self.world.say(f"step 0: val_loss {self.progress.initial_val_loss:.4f}")

    def read_source(self) -> dict[str, torch.Tensor]:
        path = Path(self.cfg.source.weights)
        if not path.exists() or gpt.sha256_of(path) != self.cfg.init_sha256:
            raise gpt.UserError(f"{path} has gone or changed, and this run has no checkpoint yet: start a new run")
        return init_source.gpt.read_tensors(path)[0]

    def about(self) -> dict[str, Any]:
        return super().about() | {"trainer_sha256": self.digest, "lineage": self.cfg.source.lineage}

    def report(self, status: str, **more: Any) -> None:
        lineage = self.cfg.source.lineage
        super().report(status, init_from=lineage[0], lineage=lineage, **more)
