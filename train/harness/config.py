"""The settings of a run that decide no number, and what the harness asks of a trainer's own."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch

from harness.errors import UserError
from harness.sizes import round_up


def opt(default: Any, help: str, low: float = 0, high: float = math.inf, **meta: Any) -> Any:
    """A recipe field and its flag.

    choices  the values that text may take
    width    the length of a table's rows
    steps    it is a list of steps, which may be written as 12,500
    ratio    it is a list of weights, which may be written as 7:2:1
    free     it may change when a run is resumed
    """
    metadata = {"help": help, "low": low, "high": high, **meta}
    return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


SWITCH = ("auto", "on", "off")
PACKINGS = ("contiguous", "best_fit")
PACKING_HELP = "cut rows from a stream of documents, or start each row with one; their losses do not compare"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_free(setting: Field[Any]) -> bool:
    return setting.metadata.get("free", False)


class AttentionShape(NamedTuple):
    """What decides which attention kernels can run a model."""

    heads: int
    head_size: int
    has_windows: bool  # whether a layer ever sees less than the whole context
    by_document: bool  # whether each row has a mask of its own


class RequiredFields:
    """Every trainer's Config has these fields. They decide numbers, so their defaults stand there."""

    seed: int
    seq_len: int
    vocab_size: int
    total_batch_size: int
    doc_shuffle: bool
    row_multiple: int
    eval_tokens: int


@dataclass
class RunConfig(RequiredFields):
    """A trainer's Config extends this. The harness knows the trainer only through the methods below."""

    # The run
    track: str = opt("tiny", "whose rules the run is held to", choices=("tiny", "slow", "two_hour", "unlimited", ""))
    input_bin: str = opt("", "training tokens: a file, folder, glob or s3:// address", free=True)
    input_val_bin: str = opt("", "validation tokens; by default the val files in --input-bin", free=True)
    extra_data: str = opt("", "more sets to mix with --input-bin, as in data/code,math=data/proofs", free=True)
    data_weights: list[float] = opt([], "each set's weight, --input-bin's first, as in 7:2:1", ratio=True)
    decay_weights: list[float] = opt([], "the weights while the learning rate decays, if they differ", ratio=True)
    tokenizer: str = opt("", "of files without a manifest: gpt2, bytes, or any name with --vocab-size", free=True)
    bos_id: int = opt(-1, "the id that starts a document, for such a tokenizer; -1 if none", low=-1, free=True)
    packing: str = opt("contiguous", PACKING_HELP, choices=PACKINGS)
    allow_bad_data: bool = opt(False, "train even on filler or validation text; the run is not verified", free=True)
    run_dir: str = opt("runs/default", "where history, checkpoints and weights go", free=True)
    target_loss: float = opt(0.0, "finish at the first validation at or below this loss", free=True)
    time_budget: float = opt(0.0, "finish within this many minutes on the training clock", free=True)
    patience: int = opt(-1, "finish after this many epochs without a better validation; -1 never", low=-1, free=True)
    self_check: bool = opt(True, "check an edited trainer before it trains; without, it is not verified", free=True)
    fork_from: str = opt("", "a run folder: go on from its checkpoint, with its settings under these flags", free=True)
    fork_step: int = opt(0, "that checkpoint's step; 0 takes the one before the decay, or else the newest", free=True)

    # Hardware
    device: str = opt("auto", "auto takes a GPU if there is one", choices=("auto", "cpu", "cuda"), free=True)
    device_batch_size: int = opt(32, "most rows per micro-batch of gradient accumulation", low=1, free=True)
    precision: str = opt("auto", "auto follows the hardware", choices=("auto", "bf16", "fp16", "fp32"), free=True)
    cpu_bf16: bool = opt(False, "let auto take bf16 on a CPU that has instructions for it", free=True)
    compile: str = opt("auto", "torch.compile; auto where it works", choices=SWITCH, free=True)
    fp8_head: bool = opt(True, "train the head in fp8, on Hopper and newer", free=True)
    activation_checkpointing: bool = opt(False, "use activation checkpointing even where memory would do", free=True)
    peak_tflops: float = opt(0.0, "a device's peak rate, for MFU; 0 measures a matrix product", free=True)

    # Fast kernels. On a GPU, those left on auto are checked and timed before the run, and the fastest are taken.
    tune: str = opt("auto", "run kernel trials; again forgets earlier ones", choices=(*SWITCH, "again"), free=True)
    attention: str = opt("auto", "attention kernel: mask, flex, flash, cudnn, fa3 or fa4", free=True)
    joined_products: str = opt("auto", "one product for the matrices that share an input", choices=SWITCH, free=True)
    weight_copies: str = opt("auto", "cast the weights once, not for each micro-batch", choices=SWITCH, free=True)
    fused_sums: str = opt("auto", "let a matrix product add its result to a sum itself", choices=SWITCH, free=True)
    fused_norms: str = opt("auto", "one kernel for each residual sum and its norm", choices=SWITCH, free=True)
    compiler_tuning: str = opt("auto", "let torch.compile tune its kernels", choices=SWITCH, free=True)
    trial_timeout: float = opt(420.0, "seconds after which a trial counts as hung", low=1, free=True)
    fp8_layers: bool = opt(False, "train the layers' large products in fp8; this changes the results", free=True)

    # Saving and logging
    checkpoint_every: int = opt(0, "steps between checkpoints, beside the timer", free=True)
    checkpoint_minutes: float = opt(10.0, "minutes between checkpoints; 0 turns the timer off", free=True)
    keep_checkpoints_at: list[int] = opt([], "steps to keep for forks, as in 12,500", low=1, steps=True, free=True)
    keep_before_decay: bool = opt(True, "also keep the step before the rate decays, if the disk has room", free=True)
    hang_timeout: float = opt(600.0, "seconds without progress that end the run", low=1, free=True)
    mirror: bool = opt(False, "this node has its own disk, and keeps its own copy of the run folder", free=True)
    profile: bool = opt(False, "profile this start's steps 3 and 4, in the log and in trace.json", free=True)
    wandb_project: str = opt("slowrun", "the wandb project; empty turns wandb off", free=True)
    wandb_group: str = opt("", "the run's group on wandb", free=True)
    run_name: str = opt("", "the name in metrics.json and on wandb; without --run-dir, also runs/NAME", free=True)
    save_result: str = opt("", "a path for a copy of the final metrics.json", free=True)
    output_json: str = opt("", "another such path", free=True)
    logit_avg_dir: str = opt("", "where a probability average's members go, if not in the run folder", free=True)
    eval_logit_avg: bool = opt(False, "train nothing: only score the average of the members saved there", free=True)

    given: ClassVar[frozenset[str]] = frozenset()  # on an instance, the fields that a flag or a variable has set
    default_recipe: ClassVar[str] = "tiny"  # empty in a trainer that the shipped recipes are not for
    aliases: ClassVar[dict[str, str]] = {}  # other names of fields, each with the field's own
    other_flags: ClassVar[Any] = None  # another program's spellings of these fields; see addons/slowrun_flags.py

    @property
    def batch_rows(self) -> int:
        return self.total_batch_size // self.seq_len

    @classmethod
    def expand(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """The settings from one source, such as a recipe, with those that they stand for."""
        return settings

    def resolve(self) -> None:
        """Fill in what follows from other fields, and refuse what cannot go together."""
        if self.total_batch_size % self.seq_len:
            raise UserError(
                f"--total-batch-size {self.total_batch_size} is no multiple of --seq-len {self.seq_len}: "
                f"use {round_up(self.total_batch_size, self.seq_len)}"
            )

    def fit_to_vocabulary(self, vocab: int) -> None:
        """Fill in what follows from the size of the data's vocabulary, which `resolve` cannot know."""

    def build_model(self, vocab: int, kernels: Any, device: torch.device) -> Any:
        raise NotImplementedError

    def attention_shape(self) -> AttentionShape:
        raise NotImplementedError

    def shape_in_words(self) -> str:
        raise NotImplementedError

    def running_averages(self) -> list[str]:
        """The names of the averages of the weights that the optimizer holds."""
        return []

    def held_out_rows(self) -> int:
        """How many of the last training rows are kept out of training."""
        return 0

    def data_order(self) -> dict[str, int]:
        """The first epoch whose documents are shuffled, and the seed of all shuffles. These are the records'."""
        return {"first_shuffle": 2, "seed": 0}

    def takes_exact_maxima(self) -> bool:
        """Whether --fp8-layers scales each tensor by its largest value, or by a sample's, which is faster."""
        return False

    def means_one_epoch(self) -> bool:
        """Whether the run's length is not set in epochs, so that too little data would be repeated unnoticed."""
        return False

    def count_groups(self, rows: int, ranks: int) -> int:
        """The groups that some steps form of their rows. A group stays on one rank, and is taken in two halves."""
        return 0

    def always_forms_groups(self) -> bool:
        return False

    def usual_groups(self) -> int:
        """Those that the recipe asks for. The log says so if the ranks or the rows make them more or fewer."""
        return 0

    def fixed_in_a_fork(self) -> dict[str, str]:
        """The fields that a fork cannot change, each with the reason. Those that change a shape need no listing."""
        return {}

    def gentler(self) -> dict[str, float]:
        """What to suggest for the fork that rolls back a run that has diverged."""
        return {}

    # These give settings to override. Any that is no field is ignored, so a feature can be deleted from a copy.

    def without_chance(self) -> dict[str, Any]:
        """No dropout or other draws, so that two ways of computing a step can be compared."""
        return {}

    def for_a_trial(self, whole_step: bool) -> dict[str, Any]:
        """One layer of each kind, at full width. `whole_step` keeps all that the recipe has beside its layers."""
        return {}

    def for_fine_tuning(self) -> dict[str, Any]:
        """What a run with INIT_FROM takes in place of its source's. programs/finetune_config.py has train_gpt.py's."""
        return {}

    def for_the_self_check(self) -> dict[str, Any]:
        """A model and a schedule that a CPU trains in seconds."""
        return {}

    def narrower(self) -> Iterator[dict[str, Any]]:
        """Ever smaller models, to suggest for one that does not fit."""
        yield from ()


AnyConfig = TypeVar("AnyConfig", bound=RunConfig)


def overridden(cfg: AnyConfig, settings: dict[str, Any]) -> AnyConfig:
    own = {setting.name for setting in fields(cfg)}
    return replace(cfg, **{name: value for name, value in settings.items() if name in own})


def small_config(cfg: AnyConfig) -> AnyConfig:
    return overridden(cfg, cfg.for_the_self_check())


def certain_config(cfg: AnyConfig) -> AnyConfig:
    return overridden(cfg, cfg.without_chance())


def narrower_configs(cfg: AnyConfig) -> Iterator[tuple[AnyConfig, dict[str, Any]]]:
    for settings in cfg.narrower():
        yield overridden(cfg, settings), settings


def held_out_rows(cfg: RunConfig) -> int:
    return cfg.held_out_rows()


def fit_to_vocabulary(cfg: RunConfig, vocab: int) -> None:
    cfg.fit_to_vocabulary(vocab)


def means_one_epoch(cfg: RunConfig) -> bool:
    return cfg.means_one_epoch()


def model_settings(cfg: RunConfig) -> dict[str, Any]:
    """All that a file of weights needs. A program that is built on a trainer marks its Config with IS_PROGRAM."""
    trainers_own = next(kind for kind in type(cfg).__mro__ if "IS_PROGRAM" not in vars(kind))
    return {setting.name: getattr(cfg, setting.name) for setting in fields(trainers_own) if not is_free(setting)}
