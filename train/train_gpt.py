"""Train a GPT with a Slowrun or nanochat recipe, on CPUs or GPUs.

    python train/train_gpt.py --input-bin DATA --run-dir runs/try
    torchrun --standalone --nproc-per-node 8 train/train_gpt.py --recipe slow --input-bin DATA --run-dir runs/slow

Started again on the same --run-dir, with any number of processes, it resumes.
"""

# This file holds all that decides the numbers. Read it top to bottom, copy it, and change it.
#
#     1 Config          every recipe field and flag
#     2 Model           rotary tables, attention, the MLP, the stack of layers
#     3 Loss            the head and the training objective
#     4 Optimizers      Muon, AdamW, and which parameter takes which
#     5 Schedules       everything that changes with the step
#     6 The step        rows in, new weights out
#     7 The loop        steps, validation, averages and the final score
#
# The harness, in train/harness/, runs it on any hardware: flags, data, kernels, ranks and checkpoints. No idea needs
# to touch that. examples/edits/ has a tested example of each of these:
#
# To add    a flag          give Config a field, such as `z_loss: float = opt(0.0, "its help")`, and read cfg.z_loss
#           a parameter     make it in an __init__, as in any PyTorch model; likewise a module or a buffer. It is
#           or a layer      trained, sharded, saved and resumed. A line in update_rules overrides its default rule
#           an optimizer    write a class like AdamW, with init_state and update, and name it in update_rules
#           a loss          call add_loss("name", mean) in any module, or edit GPT.chunk_loss if it needs logits
#           a metric        call log("name", value) anywhere. It is averaged over micro-batches and ranks
#
# A row is one sequence of tokens. Shapes are written with B rows, T positions, D width, H heads of size E,
# and V tokens in the vocabulary.
#
# Leave the next line as it is in a copy: `bash submit.sh merge` brings in all that has changed here since.
# Version: cae8cfcb1593

from __future__ import annotations

import itertools
import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

if __name__ == "__main__":
    # OpenMP's idle threads spin for milliseconds. On a busy CPU they take the core from the thread that they wait
    # for. It reads this when torch loads it.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    sys.path.append(os.path.abspath("train"))  # where a copy that is run from the playbook's root finds the harness

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from addons.copy_pointer import CopyPointer
from addons.fitted_mixture import FittedMixture
from addons.saved_average import score_snapshots
from addons.slowrun_flags import SlowrunFlags
from harness import (
    AttentionShape,
    BaseEngine,
    BaseTrainer,
    CompiledRule,
    FinalWeights,
    Kernels,
    Layer,
    Model,
    Rule,
    RunConfig,
    State,
    UserError,
    add_loss,  # noqa: F401 (for your edits)
    attend,
    attention_flops,
    constant,
    document_window,
    garbage_collector_paused,
    linear,
    load_saved,
    log,  # noqa: F401 (likewise)
    loss_in_chunks,
    mix_row_blocks,
    next_token_losses,
    norm,
    normal,
    opt,
    parameter,
    round_up,
    seed_draws,
    shared_by_layers,
    shortened_window,
    sliding_window,
    start,
    weight_flops,
)

# ---------------------------------------------------------------------------------------------------------------------
# 1 Config


@dataclass
class Config(RunConfig):
    """Train a GPT with a Slowrun or nanochat recipe. The defaults are the tiny track's."""

    # RunConfig has the flags that decide no number: data, hardware, fast kernels, saving and logging.
    other_flags = SlowrunFlags  # the spellings of Slowrun's own scripts

    seed: int = opt(42, "seed of the initial weights and of dropout", high=2**31)

    # The model
    n_layer: int = opt(16, "layers", low=1)
    n_embd: int = opt(1024, "width", low=4)
    n_head: int = opt(0, "attention heads; 0 takes heads of at most 128")
    depth: int = opt(0, "nanochat's size dial: sets --n-layer to it and --n-embd to 64 times it")
    seq_len: int = opt(2048, "context length", low=4)
    vocab_size: int = opt(0, "0 takes the data's")
    mlp: str = opt("swiglu", "feed-forward kind", choices=("swiglu", "relu2"))
    mlp_hidden: int = opt(0, "feed-forward width; 0 takes 8/3 of the width, rounded up to 256 (relu2: 4 times)")
    init: str = opt("zero_out", "initial matrices", choices=("zero_out", "normal_out", "nanochat"))
    extras: bool = opt(True, "U-Net skips, embedding mix, value projections and head gates")
    residual_init: float = opt(1.1, "initial scale of the residual in the embedding mix")
    half_rotary: bool = opt(True, "rotate only the faster half of the frequencies")
    key_shift: bool = opt(True, "long layers take half of each key from the previous position")
    xsa: bool = opt(True, "remove a token's own value from its attention output")
    xsa_layers: int = opt(0, "if set, only this many first layers do that")
    iha: bool = opt(False, "mix the heads of queries, keys and values")
    logit_cap: float = opt(15.0, "logits become cap * tanh(z / cap)", low=1, high=30)
    dropout: float = opt(0.1, "dropout on a branch's output", high=0.99)
    mlp_dropout: bool = opt(False, "dropout on the feed-forward branch too")
    stoch_depth: float = opt(0.0, "chance of omitting the last layer; less for earlier ones", high=0.99)
    mtp_offsets: list[list[float]] = opt(
        [[0.5, 0.33, 0.66], [0.25, 0.0, 0.33]],
        "further tokens scored on the same logits: [weight, fades from, fades to], in parts of the run",
        width=3,
    )
    mtp_block: float = opt(0.0, "loss weight of an extra block that predicts the token after next")
    reuse: str = opt(
        "recurrence", "run the stack twice, or some layers again", choices=("none", "recurrence", "replay")
    )
    num_iterations: int = opt(2, "passes through the stack once recurrence has begun", low=1)
    min_iterations: int = opt(1, "passes before that", low=1)
    replay_start: float = opt(0.5, "first replayed layer, as a part of the depth", high=1)
    replay_end: float = opt(0.7, "end of the replayed layers, as a part of the depth", high=1)
    replay_count: int = opt(3, "times that the replayed layers run", low=1)

    # The run's length, and validation
    total_batch_size: int = opt(524288, "tokens per step, whatever the number of GPUs", low=1)
    num_epochs: int = opt(15, "passes over the data", low=1)
    tokens_per_parameter: float = opt(0.0, "if set, it decides the run's length instead of --num-epochs")
    max_train_steps: int = opt(0, "shorten the run, and its schedules, to this many steps")
    doc_shuffle: bool = opt(True, "shuffle the documents between epochs; without it, only the rows")
    row_multiple: int = opt(256, "an epoch, and validation, keep a multiple of this many rows", low=1)
    eval_tokens: int = opt(10_000_000, "most tokens scored by a validation", low=1)
    eval_every: int = opt(0, "steps between validations; 0 validates after each epoch")

    # Schedules and averages
    schedule_epochs: float = opt(15.0, "the run length that the next five fields assume; they scale with it", low=1)
    reuse_after: float = opt(10.5, "epochs before layers are reused")
    windows: list[list[float]] = opt([[0, 0.5, 1.0]], "[after epoch, short, long], in parts of the context", width=3)
    wd_knots: list[list[float]] = opt(
        [[0, 1.0], [2, 1.0], [8, 0.125], [15, 1.1625]], "[epoch, factor] on --weight-decay, joined by lines", width=2
    )
    swa_epochs: float = opt(4.0, "last epochs, each with a cosine cycle of the learning rate")
    average_epochs: float = opt(4.0, "last validated checkpoints that are averaged")
    average: str = opt("weights", "what is averaged", choices=("none", "weights", "probabilities"))
    logit_avg_mode: str = opt("both", "how probabilities are weighted", choices=("equal", "weighted", "both"))
    ema: bool = opt(True, "also score an exponential average of the weights")
    update_ema_every: int = opt(10, "steps between its updates; 0 turns it off")
    ema_decay_per_epoch: float = opt(0.15, "the weight that it leaves to all before the last epoch", high=0.999)
    warmup_ratio: float = opt(0.0, "first part of the run, in which the learning rate rises", high=1)
    swa_wd_rise: float = opt(0.0, "rise of the weight decay factor within each cycle")
    decay_part: float = opt(0.4, "last part of the run, in which the learning rate falls to 0", high=1)
    decay_power: float = opt(1.0, "exponent of that fall")

    # The optimizer
    weight_decay: float = opt(0.8, "base decay of matrices, embedding and head")
    lr_multiplier: float = opt(0.8, "scales every learning rate but --iha-lr")
    matrix_lr: float = opt(0.04, "Muon's peak learning rate")
    embedding_lr: float = opt(0.15, "peak learning rate of the embedding")
    head_lr: float = opt(0.001, "peak learning rate of the head")
    scalar_lr: float = opt(0.25, "peak learning rate of the embedding mix; other scales take a hundredth of it")
    gate_lr: float = opt(0.25, "AdamW's peak learning rate for head gates and XSA; 0 leaves the gates to Muon")
    iha_lr: float = opt(0.02, "peak learning rate of the head mixers")
    lr_width: int = opt(0, "if set, the embedding's and head's learning rates scale by (width / this) ** -0.5")
    muon: str = opt("polar", "polar: Polar Express with variance scaling", choices=("polar", "classic"))
    muon_row_norm: bool = opt(False, "normalise rows before orthogonalising (MuonEq-R)")
    momentum_steps: int = opt(300, "steps in which Muon's momentum rises from 0.85 to 0.95")
    grad_clip: float = opt(0.0, "largest gradient norm; 0 does not clip")
    flop_count: str = opt("slowrun", "whose formula counts attention FLOPs", choices=("slowrun", "nanochat"))

    # The meta-gradient step
    mg_every: int = opt(1, "steps between meta-gradient steps; 0 turns them off")
    mg_groups: int = opt(8, "groups that a step's rows form; the records have one for each of their GPUs", low=1)
    mg_plastic: str = opt("mlp", "the matrices that move: the MLPs', or all of Muon's", choices=("mlp", "matrix_all"))
    mg_step_norm: float = opt(0.5, "how far they move, as one L2 norm over all of them")
    mg_step_schedule: str = opt("const", "lr: that distance follows the learning rate", choices=("const", "lr"))

    # Ideas that no record has
    doc_attention: bool = opt(False, "a token attends only within its own document")
    copy_pointer: bool = opt(False, "a head that copies earlier tokens of the document")
    mixture_rows: int = opt(0, "training rows held out to weight a mixture of the last checkpoints and the averages")

    @property
    def head_size(self) -> int:
        return self.n_embd // self.n_head

    @property
    def hidden(self) -> int:
        """The MLP's width."""
        if self.mlp_hidden:
            return self.mlp_hidden
        if self.mlp == "relu2":
            return 4 * self.n_embd
        return round_up(8 * self.n_embd // 3, 256)

    @classmethod
    def expand(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """--depth stands for two other settings, unless they are given beside it."""
        if depth := settings.get("depth"):
            return {"n_layer": depth, "n_embd": 64 * depth} | settings
        return settings

    def resolve(self) -> None:
        """Fill in what follows from other fields, and refuse what cannot go together."""
        self.n_head = self.count_heads()
        self.ema = self.ema and self.update_ema_every > 0
        super().resolve()
        for flag, table in (("--windows", self.windows), ("--wd-knots", self.wd_knots)):
            epochs = [row[0] for row in table]
            if epochs[:1] != [0] or epochs != sorted(epochs):
                raise UserError(f"{flag} must start at epoch 0 and go up")
        if not all(0 < short <= long <= 1 for _, short, long in self.windows):
            raise UserError("--windows are parts of the context: 0 < short <= long <= 1")
        if self.min_iterations > self.num_iterations:
            raise UserError(
                f"--min-iterations {self.min_iterations} is over --num-iterations: raise that, or lower this"
            )

    def count_heads(self) -> int:
        """--n-head if it fits; without it, the fewest heads of at most 128. Rotary needs sizes that 4 divides."""
        fitting = [heads for heads in range(1, self.n_embd) if self.n_embd % (4 * heads) == 0]
        small_enough = [heads for heads in fitting if heads * 128 >= self.n_embd]
        heads = self.n_head or min(small_enough, default=1)
        if heads in fitting:
            return heads
        fix = f"make --n-embd a multiple of {4 * heads}"
        if fitting:
            fix = f"--n-head can be {', '.join(map(str, fitting[:12]))}"
        raise UserError(f"--n-embd {self.n_embd} makes no {heads} heads of a size that 4 divides: {fix}")

    def count_groups(self, rows: int, ranks: int) -> int:
        """Those of a meta-gradient step. Each rank needs one at least, and each group a row for either half."""
        if not self.mg_every or not self.mg_step_norm:
            return 0
        return min(max(self.mg_groups, ranks), rows // 2)

    # What the harness asks, as it knows none of the fields above.

    def build_model(self, vocab: int, kernels: Kernels, device: torch.device) -> GPT:
        return GPT(self, vocab, kernels, device)

    def shape_in_words(self) -> str:
        return f"{self.n_layer} layers of width {self.n_embd}"

    def attention_shape(self) -> AttentionShape:
        has_windows = any(short < 1 for _, short, _ in self.windows)
        return AttentionShape(self.n_head, self.head_size, has_windows, self.doc_attention)

    def running_averages(self) -> list[str]:
        names = ["ema"] if self.ema else []
        return [*names, "average"] if self.average == "weights" else names

    def held_out_rows(self) -> int:
        return self.mixture_rows

    def means_one_epoch(self) -> bool:
        return self.tokens_per_parameter > 0

    def always_forms_groups(self) -> bool:
        return self.mg_every == 1

    def usual_groups(self) -> int:
        return self.mg_groups if self.mg_every and self.mg_step_norm else 0

    def fixed_in_a_fork(self) -> dict[str, str]:
        shape = ("n_layer", "n_embd", "n_head", "depth", "mlp", "extras", "half_rotary", "key_shift")
        fixed = dict.fromkeys(shape, "the weights depend on it")
        fixed |= dict.fromkeys(("init", "residual_init"), "it only sets the first weights")
        fixed |= dict.fromkeys(("muon", "ema", "average"), "the checkpoint's state depends on it")
        return fixed | {"mixture_rows": "it decides which rows are trained on"}

    def gentler(self) -> dict[str, float]:
        """What to suggest if the run diverges."""
        return {"lr_multiplier": self.lr_multiplier / 2}

    def without_chance(self) -> dict[str, Any]:
        """Settings under which two ways to compute a step must agree."""
        return {"dropout": 0.0, "stoch_depth": 0.0}

    def for_a_trial(self, whole_step: bool) -> dict[str, Any]:
        """Fast kernels are checked and timed on one layer of each kind, and then on a whole step."""
        layers = {"n_layer": min(self.n_layer, 2)}
        return layers | ({"mg_groups": 1} if whole_step else {"mtp_block": 0.0, "mg_every": 0})

    def for_the_self_check(self) -> dict[str, Any]:
        """An edited copy is first checked at this size, which has every kind of layer and every stage of the run."""
        heads = min(self.n_head, 4)
        model = {"n_layer": min(self.n_layer, 5), "n_head": heads, "n_embd": 16 * heads, "mlp_hidden": 96}
        length = {"num_epochs": 8, "tokens_per_parameter": 0.0, "max_train_steps": 0, "eval_every": 0}
        if self.average_epochs:  # a fault in choosing among members may need several to show
            length["average_epochs"] = self.schedule_epochs * 7 / 8
        return model | length | {"mg_groups": 2, "update_ema_every": 2, "mixture_rows": min(self.mixture_rows, 2)}

    def narrower(self) -> Iterator[dict[str, Any]]:
        """What to suggest if the model does not fit the GPU."""
        for width in range(self.n_embd // 128 * 128, 0, -128):
            yield {"n_embd": width, "n_head": width // 128}


# ---------------------------------------------------------------------------------------------------------------------
# 2 Model


class Phase(NamedTuple):
    """What the schedules set at one step."""

    lr: float = 1.0  # a factor on every peak learning rate
    weight_decay: float = 0.0
    momentum: float = 0.85
    offsets: tuple[float, ...] = ()  # loss weights of the tokens after the next one
    stage: int = 0  # which row of Config.windows
    reuse: bool = False
    distill: bool = False  # for the unlimited track's chains
    meta_step: float = 0.0  # the meta-gradient step's distance; 0 takes the plain gradient
    step: int = 0  # how many steps came before this one


class Stage(NamedTuple):
    """Rotary tables and attention windows. They are tensors, so that a change of stage compiles nothing."""

    cos: Tensor  # [T, 1, E]
    sin: Tensor  # [T, 1, E]
    gain: Tensor  # a factor on the attention scale
    short: Any  # windows, in the form that `attend` takes
    long: Any


def is_long(cfg: Config, layer: int) -> bool:
    """Whether a layer takes the long window: every fourth one, and the last."""
    return layer % 4 == 3 or layer >= cfg.n_layer - 1


def window_sizes(cfg: Config, stage: int) -> list[int]:
    """The short and the long window. A token sees itself and this many before it."""
    _, short, long = cfg.windows[stage]
    return [max(1, round(part * cfg.seq_len)) for part in (short, long)]


def rotary_speeds(cfg: Config, stage: int) -> tuple[Tensor, float]:
    """The angle per position of each pair of coordinates (RoPE, arXiv 2104.09864), and the attention scale's gain."""
    pairs = cfg.head_size // 2
    turning = pairs // 2 if cfg.half_rotary else pairs
    # Speeds fall geometrically from 1 radian a position. The pairs that do not turn carry content alone.
    speed = 10000 ** (-torch.arange(turning, dtype=torch.float64) / turning)
    speed = F.pad(speed, (0, pairs - turning))  # [E / 2]
    gain = 1.0

    # Whenever the long window has grown, stretch the slow rotations over it (YaRN, arXiv 2309.00071).
    long_windows = [window_sizes(cfg, earlier)[1] for earlier in range(stage + 1)]
    for old, new in itertools.pairwise(long_windows):
        if new > old:
            turns = old * speed / math.tau  # within the old window
            unchanged = ((turns - 1) / 31).clamp(0, 1)  # 0 up to one turn, and 1 from 32 turns on
            speed = speed * (old / new + (1 - old / new) * unchanged)
            gain *= 1 + 0.2 * math.log(new / old)
    return speed, gain


def make_stage(cfg: Config, stage: int, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> Stage:
    speed, gain = rotary_speeds(cfg, stage)
    angle = torch.outer(torch.arange(cfg.seq_len), speed)[:, None]  # [T, 1, E / 2]
    cos = torch.cat([angle.cos(), angle.cos()], -1).to(device, dtype)
    sin = torch.cat([angle.sin(), -angle.sin()], -1).to(device, dtype)
    windows = []
    for column, size in enumerate(window_sizes(cfg, stage), start=1):
        always_whole = all(row[column] == 1 for row in cfg.windows)  # plain causal attention has a faster kernel
        windows.append(sliding_window(size, cfg.seq_len, kernels, device, always_whole))
    return Stage(cos, sin, torch.tensor(gain, device=device), *windows)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn coordinates j and j + E / 2 of each head by an angle that grows with the position."""
    return x * cos + x.roll(x.size(-1) // 2, -1) * sin


def shift_keys(k: Tensor) -> Tensor:
    """The second half of each key comes from the previous position. Position 0 keeps its own."""
    half = k.size(-1) // 2
    own = k[..., :half]
    previous = torch.cat([k[:, :1, :, half:], k[:, :-1, :, half:]], 1)
    return torch.cat([own, previous], -1)


def input_matrix(cfg: Config, outputs: int, inputs: int) -> nn.Parameter:
    """A matrix that reads the residual stream. As it is only multiplied, the harness may cast it ahead of time."""
    if cfg.init == "nanochat":
        return normal(inputs**-0.5 * min(1, math.sqrt(outputs / inputs)), outputs, inputs, only_multiplied=True)
    bound = math.sqrt(3 / cfg.n_embd)  # a uniform draw with the variance 1 / D
    return parameter(torch.empty(outputs, inputs).uniform_(-bound, bound), only_multiplied=True)


def output_matrix(cfg: Config, outputs: int, inputs: int) -> nn.Parameter:
    """A matrix that writes to the residual stream. If it is zero, its branch starts as no change."""
    std = cfg.n_embd**-0.5 if cfg.init == "normal_out" else 0.0
    return normal(std, outputs, inputs, only_multiplied=True)


class Attention(Layer):
    """Causal self-attention in a sliding window. Layer gives it `linears` and `linear`: x @ weight.T, done fast."""

    def __init__(self, cfg: Config, layer: int, kernels: Kernels) -> None:
        super().__init__(kernels)
        width = cfg.n_embd
        heads = cfg.n_head
        self.head_size = cfg.head_size
        self.scaled = len(cfg.windows) > 1
        self.key_shift = cfg.key_shift and is_long(cfg, layer)

        self.wq = input_matrix(cfg, width, width)
        self.wk = input_matrix(cfg, width, width)
        self.wv = input_matrix(cfg, width, width)
        self.wo = output_matrix(cfg, width, width)

        self.mix_q = parameter(torch.eye(heads)) if cfg.iha else None
        self.mix_k = parameter(torch.eye(heads)) if cfg.iha else None
        self.mix_v = parameter(torch.eye(heads)) if cfg.iha else None

        # Every other layer, the last one among them, adds a projection of the embedding to its values.
        adds_values = cfg.extras and layer < cfg.n_layer and (cfg.n_layer - 1 - layer) % 2 == 0
        self.value_map = input_matrix(cfg, width, width) if adds_values else None
        self.value_gate = constant(0, heads, min(width, 32)) if adds_values else None

        has_xsa = cfg.xsa and (not cfg.xsa_layers or layer < cfg.xsa_layers)
        self.xsa = constant(0, heads) if has_xsa else None
        self.head_gate = constant(0, heads, min(width, 12)) if cfg.extras else None

    def mix_heads(self, weight: Tensor, mix: Tensor | None) -> Tensor:
        """IHA: each head becomes a weighted sum of all heads. Mixing the weights is cheaper than mixing every token."""
        if mix is None:
            return weight
        return mix_row_blocks(mix, weight, self.dtype)

    def split_heads(self, x: Tensor) -> Tensor:
        """[B, T, H * E] to [B, T, H, E]."""
        return x.unflatten(-1, (-1, self.head_size))

    def forward(self, u: Tensor, embedded: Tensor, cos: Tensor, sin: Tensor, gain: Tensor, window: Any) -> Tensor:
        """u is the normed residual stream. It and the result are [B, T, D]."""
        wq = self.mix_heads(self.wq, self.mix_q)
        wk = self.mix_heads(self.wk, self.mix_k)
        wv = self.mix_heads(self.wv, self.mix_v)
        q, k, v = (self.split_heads(y) for y in self.linears(u, wq, wk, wv))  # [B, T, H, E]

        if self.value_map is not None and self.value_gate is not None:
            # Values get a view of the token itself (ResFormer, arXiv 2410.17897). The gate starts at 1.
            share = 2 * linear(u[..., :32], self.value_gate).sigmoid()  # [B, T, H]
            (from_embedding,) = self.linears(embedded.to(self.dtype), self.value_map)
            v = v + share[..., None] * self.split_heads(from_embedding)

        # QK norm: with queries and keys of one length, the scores cannot grow without bound.
        q = norm(rotate(q, cos, sin))
        k = norm(rotate(k, cos, sin))
        if self.key_shift:  # one layer can then find the token that followed an earlier match
            k = shift_keys(k)
        if self.scaled:
            q = q * gain
        out = attend(q, k, v, window)  # [B, T, H, E]: causal, within the window, scaled by E ** -0.5

        # A head can switch itself off, so it needs no attention sink (arXiv 2505.06708).
        gate: Tensor | int = 1
        if self.head_gate is not None:
            gate = linear(u[..., :12], self.head_gate).sigmoid()[..., None]  # [B, T, H, 1]
        if self.xsa is not None:
            # XSA: remove a learned part of the output's component along the token's own value.
            along = (out * v).sum(-1, dtype=torch.float32)  # [B, T, H]
            square = (v * v).sum(-1, dtype=torch.float32)
            own = (self.xsa.tanh() * along / square.clamp_min(1e-8)).to(self.dtype)[..., None]
            out = gate * out - gate * own * v  # gated term by term, the backward pass need not keep the difference
        elif self.head_gate is not None:
            out = gate * out
        return self.linear(out.flatten(2), self.wo)


class MLP(Layer):
    """The feed-forward branch. It works on each position alone."""

    def __init__(self, cfg: Config, kernels: Kernels) -> None:
        super().__init__(kernels)
        self.w1 = input_matrix(cfg, cfg.hidden, cfg.n_embd)
        self.w2 = input_matrix(cfg, cfg.hidden, cfg.n_embd) if cfg.mlp == "swiglu" else None
        self.w3 = output_matrix(cfg, cfg.n_embd, cfg.hidden)

    def forward(self, u: Tensor) -> Tensor:
        """u is the normed residual stream. It and the result are [B, T, D]."""
        if self.w2 is None:  # squared ReLU (Primer, arXiv 2109.08668)
            (up,) = self.linears(u, self.w1)  # [B, T, hidden]
            positive = F.relu(up)
            hidden = positive * positive
        else:  # SwiGLU (arXiv 2002.05202)
            gate, up = self.linears(u, self.w1, self.w2)
            hidden = F.silu(gate) * up
        return self.linear(hidden, self.w3)


class Block(nn.Module):
    """One layer: mix the residual stream, attend, then apply the MLP. Block n_layer is multi-token prediction's.

    While `forward` and `mix` compute what they were shipped with, fused kernels stand in for them on a GPU.
    """

    def __init__(self, cfg: Config, layer: int, dtype: torch.dtype, kernels: Kernels) -> None:
        super().__init__()
        self.dtype = dtype  # of the activations; parameters are always fp32
        self.dropout = cfg.dropout
        self.mlp_dropout = cfg.dropout if cfg.mlp_dropout else 0.0

        mixes = cfg.extras and layer < cfg.n_layer
        in_second_half = 2 * layer >= cfg.n_layer
        self.skip = constant(1) if mixes and in_second_half else None
        self.keep = constant(cfg.residual_init) if mixes else None
        self.blend = constant(0.1) if mixes else None

        self.attn = Attention(cfg, layer, kernels)
        self.mlp = MLP(cfg, kernels)

    def forward(
        self, x: Tensor, embedded: Tensor, early: Tensor | None, cos: Tensor, sin: Tensor, gain: Tensor, window: Any
    ) -> Tensor:
        """x is the residual stream, `embedded` its start and `early` an early layer's output; all are [B, T, D]."""
        x = self.mix(x, embedded, early)
        u = norm(x).to(self.dtype)
        x = x + F.dropout(self.attn(u, embedded, cos, sin, gain, window), self.dropout, self.training)
        u = norm(x).to(self.dtype)
        x = x + F.dropout(self.mlp(u), self.mlp_dropout, self.training)
        return x

    def mix(self, x: Tensor, embedded: Tensor, early: Tensor | None) -> Tensor:
        """Add the output of the mirror-image layer, as a U-Net does, and some of the embedding."""
        if self.skip is not None and early is not None:
            x = x + self.skip * early
        if self.keep is not None and self.blend is not None:
            x = self.keep * x + self.blend * embedded
        return x


def normed(x: Tensor, dtype: torch.dtype) -> Tensor:
    return norm(x).to(dtype)


def layer_order(cfg: Config, reuse: bool) -> list[int]:
    """The layers of one pass through the stack. With replay, a range of them runs several times in a row."""
    layers = list(range(cfg.n_layer))
    if not reuse or cfg.reuse != "replay":
        return layers
    start = min(round(cfg.replay_start * cfg.n_layer), cfg.n_layer - 1)
    end = max(round(cfg.replay_end * cfg.n_layer), start + 1)
    return layers[:start] + layers[start:end] * cfg.replay_count + layers[end:]


def count_passes(cfg: Config, reuse: bool) -> int:
    """How often the whole stack runs."""
    if cfg.reuse != "recurrence":
        return 1
    return cfg.num_iterations if reuse else cfg.min_iterations


class GPT(Model):
    """Model sets cfg, vocab, kernels, device and dtype, and compiles what is called through `run` or `run_block`."""

    def __init__(self, cfg: Config, vocab: int, kernels: Kernels, device: torch.device) -> None:
        super().__init__(cfg, vocab, kernels, device)
        self.phase = Phase()  # the one that loaded weights were saved in
        self.stages: dict[int, Stage] = {}

        with device:
            width = cfg.n_embd
            stored_vocab = round_up(vocab, 64)  # matrix products are faster at such sizes
            self.embedding = normal(1.0, stored_vocab, width)
            self.head = normal(0.0 if cfg.init == "nanochat" else 0.001, stored_vocab, width, only_multiplied=True)
            self.mtp_map = input_matrix(cfg, width, 2 * width) if cfg.mtp_block else None
            blocks = cfg.n_layer + 1 if cfg.mtp_block else cfg.n_layer
            self.blocks: Any = nn.ModuleList(Block(cfg, layer, self.dtype, kernels) for layer in range(blocks))
            self.pointer: Any = None
            if cfg.copy_pointer:
                self.pointer = CopyPointer(width, cfg.logit_cap, lambda *shape: input_matrix(cfg, *shape))

    def stage(self, index: int) -> Stage:
        if index not in self.stages:
            self.stages[index] = make_stage(self.cfg, index, self.kernels, self.device, self.dtype)
        return self.stages[index]

    def stage_for(self, tokens: Tensor, phase: Phase) -> Stage:
        """The phase's stage, fitted to these rows."""
        stage = self.stage(phase.stage)
        length = tokens.size(1)
        if length < self.cfg.seq_len:  # as in a prompt
            short, long = (shortened_window(window, length, self.device) for window in (stage.short, stage.long))
            stage = Stage(stage.cos[:length], stage.sin[:length], stage.gain, short, long)
        if self.cfg.doc_attention:
            short, long = (self.within_documents(tokens, size) for size in window_sizes(self.cfg, phase.stage))
            stage = stage._replace(short=short, long=long)
        return stage

    def within_documents(self, tokens: Tensor, size: int) -> Any:
        return document_window(size, self.documents(tokens), self.cfg.seq_len, self.kernels)

    def embed(self, tokens: Tensor) -> Tensor:
        """[B, T] to [B, T, D]: the start of the residual stream, which would overflow in fp16."""
        dtype = torch.float32 if self.dtype == torch.float16 else self.dtype
        embedded = self.run(normed, F.embedding(tokens, self.embedding), dtype)
        return shared_by_layers(embedded, self.kernels)

    def layer(self, index: int, x: Tensor, embedded: Tensor, early: Tensor | None, stage: Stage) -> Tensor:
        window = stage.long if is_long(self.cfg, index) else stage.short
        return self.run_block(self.blocks[index], x, embedded, early, stage.cos, stage.sin, stage.gain, window)

    def stack(self, x: Tensor, embedded: Tensor, phase: Phase, dropped: Sequence[bool], stage: Stage) -> Tensor:
        """One pass through the layers."""
        first_half: dict[int, Tensor] = {}  # those layers' outputs, for the skips
        for call, index in enumerate(layer_order(self.cfg, phase.reuse)):
            block = self.blocks[index]
            early = None if block.skip is None else first_half[self.cfg.n_layer - 1 - index]
            if dropped and dropped[call]:  # stochastic depth omits both branches, and keeps the mix
                x = block.mix(x, embedded, early)
            else:
                x = self.layer(index, x, embedded, early, stage)
            if 2 * index < self.cfg.n_layer:
                first_half[index] = x
        return norm(x)

    def forward(self, tokens: Tensor, phase: Phase, dropped: Sequence[bool] = (), stage: Stage | None = None) -> Tensor:
        """[B, T] to the final hidden states, [B, T, D].

        `dropped` says which layer calls stochastic depth omits. Sampling brings a `stage` with a key-value cache.
        """
        with self.autocast():
            stage = stage or self.stage_for(tokens, phase)
            embedded = self.embed(tokens)
            x = embedded
            for _ in range(count_passes(self.cfg, phase.reuse) - 1):
                with torch.no_grad():  # only the last pass is trained
                    x = self.stack(x, embedded, phase, dropped, stage)
            return self.stack(x, embedded, phase, dropped, stage).to(self.dtype)

    # -----------------------------------------------------------------------------------------------------------------
    # 3 Loss
    #
    # While head_logits and chunk_loss are as they were shipped, a fused kernel computes the same faster.
    # Edit either, and your code runs instead; the log says so.

    def head_logits(self, h: Tensor) -> Tensor:
        """[..., D] to [..., V], in fp32. The cap is a soft one (Gemma 2, arXiv 2408.00118)."""
        z = linear(h, self.head)[..., : self.vocab].float()
        cap = self.cfg.logit_cap
        return cap * torch.tanh(z / cap)

    def chunk_loss(
        self, h: Tensor, targets: Tensor, weights: Tensor, pointed: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The training objective and the first targets' loss, each summed over N tokens.

        h        [N, D]  the final hidden states
        targets  [N, K]  the tokens that each one is scored on
        weights  [N, K]  their weights in the objective; 0 for padding
        pointed  [N, 3]  with a copy pointer, what on_next_tokens gives
        """
        logits = self.head_logits(h)  # [N, V]
        losses = -logits.log_softmax(-1).gather(1, targets)  # [N, K]
        if pointed is not None:
            losses = self.pointer.correct_losses(losses, logits.logsumexp(-1, keepdim=True), pointed)
        objective = (losses * weights).sum()
        first = (losses[:, 0] * weights[:, 0]).sum()
        return objective, first.detach()

    def score_ahead(self, h: Tensor, rows: Tensor, real: Tensor, weight_at: dict[int, float]) -> tuple[Tensor, Tensor]:
        """Score each position on the tokens that many places ahead. One beyond the row's end has no weight."""
        length = h.size(1)
        positions = torch.arange(length, device=h.device)
        counted = self.target_weights(rows, real)  # [B, T]: 0 for padding, and for all but the assistant in a chat
        targets = []
        weights = []
        for ahead, weight in weight_at.items():
            targets.append(rows.roll(-ahead, 1)[:, :length])  # [B, T]
            weights.append(counted.roll(1 - ahead, 1) * (positions + ahead <= length) * weight)
        pointed = self.pointed(h, rows) if 1 in weight_at else None
        return loss_in_chunks(self, h, torch.stack(targets, -1), torch.stack(weights, -1), pointed)

    def pointed(self, h: Tensor, rows: Tensor) -> Tensor | None:
        if self.pointer is None:
            return None
        return self.run(CopyPointer.on_next_tokens, self.pointer, h, rows, self.documents(rows[:, :-1]), recompute=True)

    def loss(self, h: Tensor, rows: Tensor, real: Tensor, phase: Phase) -> tuple[Tensor, Tensor]:
        """The training objective and the next-token loss, each summed over tokens.

        h     [B, T, D]   the final hidden states
        rows  [B, T + 1]  the tokens
        real  [B]         1, or 0 for a row that only pads the micro-batch
        """
        # Early in the run, the same logits are also scored on the tokens after the next, with fading weights.
        weight_at = dict(enumerate((1.0, *phase.offsets), start=1))
        objective, next_token = self.score_ahead(h, rows, real, weight_at)

        if self.mtp_map is not None:
            # One more block sees the next token, and predicts the one after it (DeepSeek-V3, arXiv 2412.19437).
            following = self.embed(rows[:, 1:])
            x = linear(torch.cat([h, following.to(self.dtype)], -1), self.mtp_map).to(following.dtype)
            length = h.size(1)
            no_window = self.within_documents(rows[:, :-1], length) if self.cfg.doc_attention else None
            x = self.layer(self.cfg.n_layer, x, following, None, self.stage(phase.stage)._replace(long=no_window))
            after_next, _ = self.score_ahead(norm(x).to(self.dtype), rows, real, {2: 1.0})
            mean_over_fewer = length / (length - 1)  # the last position has no token after next
            objective = objective + self.cfg.mtp_block * mean_over_fewer * after_next
        return objective, next_token

    def logits_from(self, h: Tensor, tokens: Tensor) -> Tensor:
        """The model's prediction, [B, T, V], from the final hidden states of these tokens."""
        with self.autocast():
            logits = self.head_logits(h)
            if self.pointer is not None:
                logits = self.pointer.correct_logits(logits, h, tokens, self.documents(tokens))
            return logits

    @torch.no_grad()
    def token_losses(self, rows: Tensor, phase: Phase) -> Tensor:
        """[B, T + 1] to the cross-entropy of logits_from at each position, [B, T]. Validation is their mean."""
        h = self(rows[:, :-1], phase)
        return next_token_losses(self, h, rows, self.pointed(h, rows))

    # What the harness asks: for the optimizer, the memory estimate and the trials of fast kernels.

    def update_rules(self) -> dict[str, Rule]:
        return update_rules(self.cfg, self.dtype)

    def default_rule(self, rules: dict[str, Rule], module: nn.Module, p: Tensor) -> Rule:
        """For a parameter that update_rules does not name: the rule of the most similar one that it does."""
        if isinstance(module, nn.Embedding):
            return rules["embedding"]
        if p.dim() == 2 and len(p) in (self.vocab, round_up(self.vocab, 64)):
            return rules["head"]
        if p.dim() == 2 and min(p.shape) > 1:
            return rules["wq"]
        return rules["keep"]  # gains, biases, scalars and convolutions

    def is_plastic(self, name: str, rule: Rule) -> bool:
        """Whether the meta-gradient step moves this parameter."""
        if self.get_parameter(name).dim() < 2:
            return False
        return "mlp" in name or (self.cfg.mg_plastic == "matrix_all" and not isinstance(rule, AdamW))

    def layer_calls(self) -> list[nn.Module]:
        """The blocks of the longest pass, with multi-token prediction's."""
        return [self.blocks[index] for index in layer_order(self.cfg, True)] + list(self.blocks[self.cfg.n_layer :])

    def parameters_by_first_use(self) -> list[Any]:
        return [self.embedding, *self.blocks.parameters(), self.mtp_map, self.head]

    def other_bytes_per_token(self) -> int:
        return 0 if self.pointer is None else 16 * self.cfg.seq_len  # a few copies of its attention, in fp32

    def trial_phase(self, whole_step: bool) -> Phase:
        cfg = self.cfg
        if not whole_step:
            return Phase(stage=len(cfg.windows) - 1)
        offsets = tuple(weight for weight, _, _ in cfg.mtp_offsets)
        return Phase(offsets=offsets, reuse=cfg.reuse != "none", meta_step=cfg.mg_step_norm)


# ---------------------------------------------------------------------------------------------------------------------
# 4 Optimizers
#
# An optimizer is a Rule: its fields are its hyperparameters, init_state declares all that changes, and update changes
# the weights in place. The harness shards that state among the ranks (ZeRO-1), saves it and restores it.
#
# By default a rule gets one parameter at a time, as in torch.optim. `takes` asks for stacks, which are faster. If you
# edit a rule so that a value's or a matrix's update depends on others, delete its `takes`.


@dataclass(frozen=True)
class AdamW(Rule):
    """Adam with decoupled weight decay (arXiv 1711.05101)."""

    betas: tuple[float, float] = (0.8, 0.95)
    decays: bool = False
    takes = "values"  # [N, ...]: N parameters of one shape, or N rows of a table

    def init_state(self, weights: Tensor) -> State:
        return {"momentum": torch.zeros_like(weights), "variance": torch.zeros_like(weights)}

    def update(self, weights: Tensor, grad: Tensor, state: State, phase: Phase) -> None:
        beta1, beta2 = self.betas
        lr = self.lr * phase.lr
        count = phase.step + 1
        if count == 1 and weights.dim() == 1:
            # While every branch is zero, a scale has no gradient. Adam would make a full step of the rounding error.
            grad.masked_fill_(grad.abs() < 1e-8, 0)

        state["momentum"].lerp_(grad, 1 - beta1)
        state["variance"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        # Both averages start at 0, so each is divided by the weight that it has gathered: 1 - beta ** count.
        correction = math.sqrt(1 - beta2**count)
        denominator = torch.sqrt(state["variance"], out=grad)  # the gradient is spent, so its memory is reused
        denominator.add_(1e-10 * correction)
        if self.decays and phase.weight_decay:
            weights.mul_(1 - lr * phase.weight_decay)
        weights.addcdiv_(state["momentum"], denominator, value=-lr * correction / (1 - beta1**count))


# Each triple is one iteration, X = a X + (b Y + c Y Y) X with Y = X X^T, which pushes X's singular values toward 1.
# These are from Polar Express (Amsel, Persson, Musco and Gower, arXiv 2505.16932).
POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)
# These are Muon's first ones.
NEWTON_SCHULZ = ((3.4445, -4.7750, 2.0315),) * 5


def frobenius(x: Tensor) -> Tensor:
    """[N, outputs, inputs] to [N, 1, 1]."""
    return torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)


def orthogonalise(x: Tensor, polar: bool, dtype: torch.dtype) -> Tensor:
    """Roughly the nearest orthogonal matrix to each of [N, outputs, inputs]."""
    bound = 1.02 * frobenius(x) + 1e-6 if polar else frobenius(x) + 1e-7  # no singular value is larger
    x = (x / bound).to(dtype)
    tall = x.size(1) > x.size(2)
    if tall:  # so that Y is the smaller square
        x = x.mT
    for a, b, c in POLAR_EXPRESS if polar else NEWTON_SCHULZ:
        y = x @ x.mT
        polynomial = torch.baddbmm(y, y, y, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    if tall:
        x = x.mT
    return x.float()


@dataclass(frozen=True)
class Muon(CompiledRule):
    """Momentum, orthogonalised, so that every direction moves alike (kellerjordan.github.io/posts/muon)."""

    polar: bool = True
    row_norm: bool = False
    dtype: torch.dtype = torch.float32  # for orthogonalising
    decays: bool = True
    takes = "matrices"  # [N, outputs, inputs]

    def init_state(self, weights: Tensor) -> State:
        state = {"momentum": torch.zeros_like(weights)}
        if self.polar:  # one value for each row, or for each column of a wide matrix
            count, outputs, inputs = weights.shape
            state["variance"] = weights.new_zeros((count, outputs, 1) if outputs >= inputs else (count, 1, inputs))
        return state

    def scheduled(self, phase: Phase) -> list[float]:
        """`apply` is compiled on a GPU. It gets these as a tensor, so that the schedules compile nothing."""
        return [self.lr * phase.lr, phase.weight_decay if self.decays else 0.0, phase.momentum]

    def apply(self, weights: Tensor, grad: Tensor, state: State, scheduled: Tensor) -> None:
        lr, decay, momentum = scheduled.unbind()
        outputs, inputs = weights.shape[1:]

        state["momentum"].lerp_(grad, 1 - momentum)
        update = grad.lerp(state["momentum"], momentum)  # Nesterov
        if self.row_norm:
            update = F.normalize(update, dim=2, eps=1e-7)
        update = orthogonalise(update, self.polar, self.dtype)

        if self.polar:
            # Even out the rows or columns, and keep the update's size (NorMuon, arXiv 2510.05491).
            mean_square = update.square().mean(2 if outputs >= inputs else 1, keepdim=True)
            state["variance"].lerp_(mean_square, 0.05)
            normalised = update * state["variance"].clamp_min(1e-10).rsqrt()
            update = normalised * (frobenius(update) / frobenius(normalised).clamp_min(1e-10))

        # Decay only the weights that the update shrinks too (cautious weight decay, arXiv 2510.12402).
        shrinking = update * weights >= 0
        shape_factor = math.sqrt(max(1, outputs / inputs))  # a tall matrix spreads its update over more rows
        weights.sub_(lr * shape_factor * (update + decay * weights * shrinking))


def update_rules(cfg: Config, dtype: torch.dtype) -> dict[str, Rule]:
    """The rule for each parameter. A key is the end of a name: "wq", "blocks.3.attn.wq" or "router.*".

    The first key that fits counts. A parameter that none fits takes GPT.default_rule.
    """
    scale = cfg.lr_multiplier
    table_scale = scale
    if cfg.lr_width:  # a wider model needs smaller steps in its two tables
        table_scale = scale * (cfg.n_embd / cfg.lr_width) ** -0.5
    precision = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32  # fp16 would overflow
    matrices = Muon(scale * cfg.matrix_lr, polar=cfg.muon == "polar", row_norm=cfg.muon_row_norm, dtype=precision)
    return {
        "embedding": AdamW(table_scale * cfg.embedding_lr, decays=True),
        "head": AdamW(table_scale * cfg.head_lr, decays=True),
        "skip": AdamW(scale * cfg.scalar_lr / 100),
        "keep": AdamW(scale * cfg.scalar_lr / 100),
        "blend": AdamW(scale * cfg.scalar_lr, betas=(0.96, 0.95)),
        "wq": matrices,
        "wk": matrices,
        "wv": matrices,
        "wo": matrices,
        "mix_q": AdamW(cfg.iha_lr),
        "mix_k": AdamW(cfg.iha_lr),
        "mix_v": AdamW(cfg.iha_lr),
        "value_map": matrices,
        "value_gate": matrices,
        "xsa": AdamW(scale * (cfg.gate_lr or cfg.scalar_lr), betas=(0.9, 0.95)),
        "head_gate": AdamW(scale * cfg.gate_lr, betas=(0.9, 0.99)) if cfg.gate_lr else matrices,
        "w1": matrices,
        "w2": matrices,
        "w3": matrices,
        "mtp_map": matrices,
        "pointer.gain": AdamW(scale * cfg.scalar_lr / 10),
        "pointer.sink": AdamW(scale * cfg.scalar_lr / 10),
        "pointer.spare_row": AdamW(table_scale * cfg.head_lr),
    }


# ---------------------------------------------------------------------------------------------------------------------
# 5 Schedules


class Schedule:
    """The run's length, and everything that changes with the step. It holds no state."""

    def __init__(self, cfg: Config, rows_per_epoch: int, parameters: int) -> None:
        self.cfg = cfg
        if cfg.tokens_per_parameter:
            self.steps = max(1, int(cfg.tokens_per_parameter * parameters // cfg.total_batch_size))
        else:
            self.steps = round(cfg.num_epochs * rows_per_epoch / cfg.batch_rows)
        if cfg.max_train_steps:
            self.steps = min(self.steps, cfg.max_train_steps)
        self.epochs = max(1, round(self.steps * cfg.batch_rows / rows_per_epoch))

        # The steps after which the model is validated, and those of them whose checkpoints are averaged.
        every = cfg.eval_every or self.steps / self.epochs
        regular = {round(k * every) for k in range(1, int(self.steps / every) + 1)}
        self.validations = sorted(regular | {self.steps})
        members = self.scaled_epochs(cfg.average_epochs)
        self.averaged = self.validations[-members:] if members > 1 and cfg.average != "none" else []

        # The exponential average forgets at one rate an epoch, however often it is updated.
        self.ema_decay = cfg.ema_decay_per_epoch ** (cfg.update_ema_every * self.epochs / self.steps)

    def scaled_epochs(self, epochs: float) -> int:
        """The recipe counts in a run of schedule_epochs. This is the same part of this run."""
        return round(epochs * self.epochs / self.cfg.schedule_epochs)

    def step_at(self, epoch: float) -> int:
        return round(epoch / self.cfg.schedule_epochs * self.steps)

    def rows(self, step: int) -> range:
        """The step's places in the endless stream of training rows."""
        return range(step * self.cfg.batch_rows, (step + 1) * self.cfg.batch_rows)

    def lr_factor(self, step: int) -> float:
        """Rising in the warm-up, then constant, then falling to 0."""
        warmup_steps = round(self.cfg.warmup_ratio * self.steps)
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        decay_steps = max(1, round(self.cfg.decay_part * self.steps))
        return min(1, (self.steps - step) / decay_steps) ** self.cfg.decay_power

    def before_decay(self) -> int:
        """The last step at the constant rate, whose checkpoint is kept for forks; 0 if the rate is never constant."""
        cfg = self.cfg
        decay_start = self.steps - max(1, round(cfg.decay_part * self.steps))
        swa_start = math.floor(self.steps * (1 - self.scaled_epochs(cfg.swa_epochs) / self.epochs))
        step = min(decay_start, swa_start)
        return step if cfg.decay_part and step > round(cfg.warmup_ratio * self.steps) else 0

    def meta_step(self, step: int) -> float:
        cfg = self.cfg
        if not cfg.mg_every or step % cfg.mg_every:
            return 0.0
        if cfg.mg_step_schedule == "lr":
            return cfg.mg_step_norm * self.lr_factor(step)
        return cfg.mg_step_norm

    def at(self, step: int) -> Phase:
        cfg = self.cfg
        done = step / self.steps
        lr = self.lr_factor(step)
        knot_epochs, knot_factors = np.array(cfg.wd_knots).T
        decay = float(np.interp(done * cfg.schedule_epochs, knot_epochs, knot_factors))

        # In the last epochs the learning rate runs in cycles, whose ends are averaged (SWA, arXiv 1803.05407).
        cycle = self.steps / self.epochs
        into_swa = step - (self.steps - self.scaled_epochs(cfg.swa_epochs) * cycle)
        if into_swa >= 0:
            turn = into_swa % cycle / cycle
            lr = 0.05 + (max(lr, 0.05) - 0.05) * (1 + math.cos(math.pi * turn)) / 2
            decay += cfg.swa_wd_rise * turn

        momentum = 0.95  # Muon's; it starts lower, while the gradients change fast
        if cfg.momentum_steps:
            momentum = 0.85 + 0.1 * min(1, step / cfg.momentum_steps)

        offsets = [float(np.interp(done, [start, end], [weight, 0])) for weight, start, end in cfg.mtp_offsets]
        begun = [epoch for epoch, _, _ in cfg.windows if self.step_at(epoch) <= step]
        return Phase(
            lr=lr,
            weight_decay=cfg.weight_decay * decay,
            momentum=momentum,
            offsets=tuple(offsets),
            stage=len(begun) - 1,
            reuse=cfg.reuse != "none" and step >= self.step_at(cfg.reuse_after),
            meta_step=self.meta_step(step),
            step=step,
        )

    def snapshots(self) -> int:
        """How many files of weights the run keeps beside its checkpoints."""
        if self.cfg.mixture_rows:  # the averages and the last weights are members too
            return len(self.averaged) + 3
        return len(self.averaged) if self.cfg.average == "probabilities" else 0

    def flops(self, model: GPT, step: int) -> tuple[float, float]:
        """Training FLOPs for each token: by the recipe's own formula, and as they are executed."""
        cfg = self.cfg
        phase = self.at(step)
        head = 6 * cfg.n_embd * round_up(model.vocab, 64)  # a weight costs 2 forward and 4 backward
        weights = [weight_flops(block) for block in model.blocks]
        added = sum(weight_flops(module) for name, module in model.named_children() if name not in ("blocks", "head"))

        short, long = window_sizes(cfg, phase.stage)
        windows = [long if is_long(cfg, layer) else short for layer in range(cfg.n_layer)]
        layers = [weights[i] + attention_flops(cfg.n_embd, window, cfg.seq_len) for i, window in enumerate(windows)]

        passes = count_passes(cfg, phase.reuse)
        counted = head + sum(layers) * passes
        last_pass = sum(layers[i] for i in layer_order(cfg, phase.reuse))
        executed = head + last_pass * ((passes + 2) / 3)  # a pass without gradients costs a third
        if model.mtp_map is not None:
            extra_block = weights[-1] + 6 * model.mtp_map.numel()
            counted += extra_block
            executed += extra_block + head + attention_flops(cfg.n_embd, cfg.seq_len, cfg.seq_len)
        if cfg.flop_count == "nanochat":
            counted = head + sum(weights) + 12 * cfg.n_layer * cfg.n_embd * cfg.seq_len
        return counted + added, executed + added


# ---------------------------------------------------------------------------------------------------------------------
# 6 The step


def draw_dropped_layers(cfg: Config, phase: Phase, rng: np.random.Generator) -> list[bool]:
    """Stochastic depth (arXiv 1603.09382): the deeper a layer is, the likelier a call of it is omitted."""
    depths = np.array(layer_order(cfg, phase.reuse))
    chances = depths * cfg.stoch_depth / max(1, cfg.n_layer - 1)
    return (rng.random(len(chances)) < chances).tolist()


class Engine(BaseEngine):
    """The model and its optimizer on one rank. BaseEngine cuts micro-batches that fit, and sums over the ranks."""

    cfg: Config
    model: GPT

    def objective(self, h: Tensor, rows: Tensor, real: Tensor, phase: Phase) -> tuple[Tensor, Tensor]:
        with self.model.autocast():
            return self.model.loss(h, rows, real, phase)

    def accumulate(self, rows: Tensor, total: int, phase: Phase, rng: np.random.Generator, last: bool) -> Tensor:
        """Gradient accumulation: add these rows' share of the step's gradient, one micro-batch at a time.

        `total` is the number of rows in the whole step, and `last` says that no gradient will be added after these.
        Returns the rows' share of the step's mean objective and mean next-token loss.
        """
        tokens = total * self.cfg.seq_len
        sums = torch.zeros(2, device=self.world.device)
        with self.weight_copies.in_place():
            for part, real, is_last in self.micro_batches(rows, total, phase):
                h = self.model(part[:, :-1], phase, draw_dropped_layers(self.cfg, phase, rng))
                objective, next_token = self.objective(h, part, real, phase)
                objective = self.with_added_losses(objective, real)  # what modules have given to add_loss
                self.backpropagate(objective, tokens, last=last and is_last)
                sums += torch.stack([objective, next_token]).detach()
        return sums / tokens

    def count_groups(self, total: int, phase: Phase) -> int:
        """0 for a step with the plain gradient."""
        return self.cfg.count_groups(total, self.world.size) if phase.meta_step else 0

    def meta_gradient(
        self, rows: Tensor, total: int, phase: Phase, rng: np.random.Generator, first: bool, last: bool
    ) -> Tensor:
        """One group's gradient: the first half's at the weights, the second's after a step down the first half's.

        This rewards an update for helping on rows that it was not taken from (Slowrun's pull requests 98 and 99).
        `first` and `last` are the group's place among this rank's.
        """
        half = len(rows) // 2
        self.mark_gradients(are_zero=first)
        sums = self.accumulate(rows[:half], total, phase, rng, last=False)

        gradients = self.gradients_since_mark()  # the first half's own, of the plastic matrices
        length = torch.nn.utils.get_total_norm(gradients)
        floor = 1e-12 * self.loss_scale * half / total  # on the half's mean gradient, it is 1e-12
        with self.weights_moved(gradients, -phase.meta_step / length.clamp_min(floor)):
            return sums + self.accumulate(rows[half:], total, phase, rng, last)

    def backward(self, rows: Tensor, total: int, phase: Phase, step: int) -> Tensor:
        """The gradient of this rank's rows, of `total` in the step. Returns its share of the two mean losses."""
        # Dropout follows from the seed and the step, so a resumed run draws what an unbroken one would.
        if not self.count_groups(total, phase):
            rng = seed_draws(self.cfg.seed, step, self.world.rank)
            return self.accumulate(rows, total, phase, rng, last=True)

        # Group g holds rows g, g + G, g + 2 G and so on. A rank takes whole groups, one after the other.
        sums = torch.zeros(2, device=self.world.device)
        groups = self.my_groups(rows, total, phase)
        for index, (group, its_rows) in enumerate(groups):
            rng = seed_draws(self.cfg.seed, step, group)
            sums += self.meta_gradient(its_rows, total, phase, rng, first=index == 0, last=index == len(groups) - 1)
        return sums

    def step(self, rows: Tensor, total: int, phase: Phase, step: int) -> Tensor:
        """Returns the mean objective, the mean next-token loss and the gradient's norm, still on the device."""
        results = self.sum_gradients(rows, total, phase, step)  # runs `backward`, and sums over the ranks
        # From here on each parameter's .grad is the whole step's, so this is the place to log or change it.
        grad_norm = results[2]
        if self.cfg.grad_clip:
            self.optimizer.scale_gradients((self.cfg.grad_clip / (grad_norm + 1e-6)).clamp(max=1))
        self.optimizer.hold_unless_finite(results)  # so that the report of a NaN can find where it began
        self.optimizer.step(phase)  # each rule's update
        return results


# ---------------------------------------------------------------------------------------------------------------------
# 7 The loop


# The probability averages that each --logit-avg-mode scores.
MIXTURES = {"weighted": ["recent"], "equal": ["equal"], "both": ["recent", "equal"]}


class Trainer(BaseTrainer):
    """One rank of a run. BaseTrainer starts or resumes it, calls `loop` and then `finish`, and keeps its records.

    A checkpoint holds the model, the best epoch's weights, the rules' state, `progress`, and the tensors in the dict
    `kept`, and nothing else.
    """

    config_class = Config
    schedule_class = Schedule
    engine_class = Engine

    def run(self) -> None:
        if self.cfg.eval_logit_avg:
            score_snapshots(self.cfg, self.data, self.world, MIXTURES[self.cfg.logit_avg_mode])
        else:
            super().run()

    def set_up(self) -> None:
        super().set_up()
        if self.cfg.average == "probabilities":  # running means of each validation target's probability
            for key in ("recent", "equal"):
                self.kept[key] = torch.zeros(len(self.val_rows), self.cfg.seq_len, device=self.world.device)
        self.mixture = FittedMixture(self) if self.cfg.mixture_rows else None

    def loop(self) -> None:
        """Train until the run is finished, or is asked to stop."""
        progress = self.progress
        batches = self.begin()
        while not progress.finished_by:
            with garbage_collector_paused():
                row = self.train_step(batches)
            # All ranks agree on these: whether a signal has asked for a stop, and whether a checkpoint is due.
            stop, save, out_of_time = self.poll(progress.step, self.out_of_time())
            if progress.step == self.schedule.steps:
                progress.finished_by = "steps"
            elif out_of_time:
                progress.finished_by = "time_budget"

            if progress.finished_by or progress.step in self.schedule.validations:
                row |= self.validate()
            self.write_row(row)
            if stop or save or progress.finished_by:
                self.save_patiently(last=stop or bool(progress.finished_by))
            if stop:
                return

    def train_step(self, batches: Iterator[Tensor]) -> dict[str, Any]:
        """Returns the step's row of history.jsonl."""
        cfg = self.cfg
        progress = self.progress
        start = time.perf_counter()
        phase = self.schedule.at(progress.step)
        total = len(self.schedule.rows(progress.step))
        results = self.engine.step(next(batches), total, phase, progress.step)
        progress.step += 1

        if cfg.ema and progress.step % cfg.update_ema_every == 0:
            # The exponential average starts at 0. Dividing by the weight gathered so far corrects for that.
            share = 1 - self.schedule.ema_decay
            progress.ema_mass += share * (1 - progress.ema_mass)
            self.optimizer.blend("ema", share / progress.ema_mass)

        objective, loss, grad_norm = results.tolist()  # the step's one wait for the device
        self.finite(objective + grad_norm, "loss or its gradient")
        row = {
            "_step": progress.step,
            "_timestamp": time.time(),
            "train/loss": loss,
            "train/objective": objective,
            "train/lr": self.optimizer.main_rule().lr * phase.lr,  # of the rule that updates the most weights
            "train/grad_norm": grad_norm,
        }
        return row | self.time_step(time.perf_counter() - start, total * cfg.seq_len, row)

    def validate(self) -> dict[str, Any]:
        """Returns what the validation adds to the step's row of history.jsonl."""
        progress = self.progress
        losses, bits = self.score()  # [validation rows, T]
        loss = self.finite(losses.double().mean().item(), "validation loss")
        progress.validations.append([progress.step, loss])
        progress.bits_per_byte = bits
        self.keep_if_best(loss, bits, kind=self.passes_at(progress.step))

        row = {"val/loss": loss}
        line = f"step {progress.step}: val_loss {loss:.4f}"
        if bits:
            row["val/bits_per_byte"] = bits
            line += f", {bits:.4f} bits per byte"
        self.world.say(line)

        if loss <= self.cfg.target_loss:
            progress.finished_by = "target_loss"
        elif self.out_of_patience() and not progress.finished_by:
            progress.finished_by = "patience"
        self.after_validation(losses)
        return row

    def after_validation(self, losses: Tensor) -> None:
        """Add the model that was just validated to the average of the last checkpoints."""
        progress = self.progress
        if progress.step not in self.schedule.averaged:
            return
        progress.averaged += 1
        share = 2 / (progress.averaged + 1)  # a running mean with the weights 1 : 2 : 3 ...
        if self.cfg.average == "weights":
            self.optimizer.blend("average", share)
        else:  # each member is scored with the windows and replay that it was trained with
            probabilities = (-losses).exp()
            self.kept["recent"].lerp_(probabilities, share)
            self.kept["equal"].lerp_(probabilities, 1 / progress.averaged)
        if self.mixture:
            self.mixture.add_checkpoint(losses)
        if self.schedule.snapshots():
            self.snapshot()

    def passes_at(self, step: float) -> int:
        """How often the model that was validated after this step ran its layers."""
        return count_passes(self.cfg, self.schedule.at(int(step) - 1).reuse)

    def best_epoch(self) -> float:
        """The lowest validation loss. With recurrence, only models that ran as many passes as the last one count."""
        final = self.passes_at(self.progress.step)
        return min(loss for step, loss in self.own_validations() if self.passes_at(step) == final)

    def finish(self) -> None:
        """Score the averages, and keep the best weights among them, the last ones and the best epoch's."""
        cfg = self.cfg
        progress = self.progress
        scores = {"last": progress.validations[-1][1]}
        best = FinalWeights("last", progress.bits_per_byte, self.host_weights())
        if self.mixture:
            self.mixture.begin_final()

        averages = []
        if progress.ema_mass > 0:
            averages.append("ema")
        if progress.averaged > 1 and cfg.average == "weights":
            averages.append("average")
        for name in averages:
            self.optimizer.swap(name)  # the model holds that average until they are swapped back
            losses, bits = self.score()
            scores[name] = losses.double().mean().item()
            if scores[name] < scores[best.name]:
                best = FinalWeights(name, bits, self.host_weights())
            if self.mixture:
                self.mixture.add_final(name, losses)
            self.optimizer.swap(name)

        if progress.averaged > 1 and cfg.average == "probabilities":
            for name in MIXTURES[cfg.logit_avg_mode]:
                scores[f"{name}_mixture"] = self.mixture_loss(self.kept[name])
        member_weights: dict[str, float] = {}
        if self.mixture:
            scores["fitted_mixture"], member_weights = self.mixture.fit()

        scores["best_epoch"] = self.best_epoch()
        if scores["best_epoch"] < scores[best.name]:
            best = self.best.weights_scoring(scores["best_epoch"]) or best
        self.complete(scores, best, mixture=member_weights)


def load_model(
    path: str | Path, device: str | torch.device = "cpu", own_trainer: bool = True
) -> tuple[GPT, Phase, dict[str, Any]]:
    """A saved model in evaluation mode, the phase that it was saved in, and all that its file says of it.

        model, _, about = load_model("runs/NAME")
        logits = model.logits(torch.tensor([[about["bos"], 464]]))

    `path` is a run folder or a file of weights. If another copy of this file trained it, the copy in the run folder
    is imported and builds the model. With own_trainer=False, this file builds it whatever trained it.
    """
    return load_saved(Config, path, device, own_trainer)


if __name__ == "__main__":
    start(Trainer)
