"""Train a GPT with a Slowrun or nanochat recipe, on CPUs or GPUs.

    python train/train_gpt.py --input-bin DATA --run-dir runs/try
    torchrun --standalone --nproc-per-node 8 train/train_gpt.py --recipe slow --input-bin DATA --run-dir runs/slow

Started again on the same --run-dir, with any number of processes, it resumes.
"""

# Part 1, the experiment, says what is computed. Read it top to bottom, and change it.
#
#     1.1 Config          every recipe field and flag
#     1.2 Model           rotary tables, attention, the MLP, the stack of layers
#     1.3 Loss            the head and the training objective
#     1.4 Schedules       everything that changes with the step
#     1.5 Update rules    Muon, AdamW, and which parameter takes which
#     1.6 The step        rows in, gradients out
#     1.7 The loop        steps, validation, averages and the final score
#
# Part 2, the harness, runs part 1 on any hardware. An ordinary edit to part 1 needs none there.
#
#     2.1 Flags   2.2 Token files   2.3 Batches   2.4 Kernels   2.5 Memory   2.6 Ranks   2.7 Sharded optimizer
#     2.8 Engine   2.9 Trials of fast paths   2.10 Checkpoints   2.11 Records   2.12 Trainer
#
# To add    a flag        give Config a field, such as `z_loss: float = opt(0.0, "its help")`, and read cfg.z_loss
#           a parameter   make it in an __init__, as in any PyTorch model; likewise a module or a buffer. It is
#           or a layer    trained, sharded, saved and resumed. A line in update_rules overrides its default rule
#           a loss        add it in GPT.chunk_loss if it needs logits, else in GPT.loss. Validation never sees it
#
# A row is one sequence of tokens. Shapes are written with B rows, T positions, D width, H heads of size E,
# and V tokens in the vocabulary.

from __future__ import annotations

import argparse
import ast
import bisect
import contextlib
import copy
import ctypes
import difflib
import errno
import fcntl
import fnmatch
import functools
import gc
import glob
import hashlib
import importlib.metadata
import importlib.util
import inspect
import io
import itertools
import json
import math
import mmap
import operator
import os
import queue
import re
import resource
import shutil
import signal
import socket
import statistics
import struct
import subprocess
import sys
import sysconfig
import textwrap
import threading
import time
import tomllib
import traceback
import urllib.error
import urllib.parse
import urllib.request
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import Field, asdict, dataclass, field, fields, replace
from datetime import timedelta
from pathlib import Path
from types import ModuleType
from typing import IO, Any, NamedTuple, NoReturn, Protocol, TypeVar, overload

if __name__ == "__main__":
    # OpenMP's idle threads spin for milliseconds. On a busy CPU they take the core from the thread that they wait
    # for. It reads this when torch loads it.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn

# =====================================================================================================================
# PART 1: THE EXPERIMENT
# =====================================================================================================================
# 1.1 Config


class UserError(Exception):
    """A fault that the user can fix. It is shown as one message, without a traceback."""


def opt(default: Any, help: str, low: float = 0, high: float = math.inf, **meta: Any) -> Any:
    """A recipe field and its flag.

    choices  the values that text may take
    width    the length of a table's rows
    free     it may change when a run is resumed
    """
    metadata = {"help": help, "low": low, "high": high, **meta}
    return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


SWITCH = ("auto", "on", "off")


@dataclass
class Config:
    """Every recipe field and flag. The defaults are the tiny track's recipe."""

    # The run
    track: str = opt("tiny", "whose rules the run is held to", choices=("tiny", "slow", "two_hour", "unlimited", ""))
    input_bin: str = opt("", "training tokens: a file, folder, glob or s3:// address", free=True)
    input_val_bin: str = opt("", "validation tokens; by default the val files in --input-bin", free=True)
    run_dir: str = opt("runs/default", "where history, checkpoints and weights go", free=True)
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
    target_loss: float = opt(0.0, "finish at the first validation at or below this loss", free=True)
    time_budget: float = opt(0.0, "finish within this many minutes on the training clock", free=True)
    patience: int = opt(-1, "finish after this many epochs without a better validation; -1 never", low=-1, free=True)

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

    # Hardware
    device: str = opt("auto", "auto takes a GPU if there is one", choices=("auto", "cpu", "cuda"), free=True)
    device_batch_size: int = opt(32, "most rows per micro-batch; fewer if memory demands", low=1, free=True)
    precision: str = opt("auto", "auto follows the hardware", choices=("auto", "bf16", "fp16", "fp32"), free=True)
    cpu_bf16: bool = opt(False, "let auto take bf16 on a CPU that has instructions for it", free=True)
    compile: str = opt("auto", "torch.compile; auto where it works", choices=SWITCH, free=True)
    fp8_head: bool = opt(True, "train the head in fp8, on Hopper and newer", free=True)
    activation_checkpointing: bool = opt(False, "recompute layers even where memory would do", free=True)
    peak_tflops: float = opt(0.0, "a device's peak rate, for MFU; 0 measures a matrix product", free=True)

    # Fast paths. On a GPU, those left on auto are checked and timed before the run, and the fastest are taken.
    tune: str = opt("auto", "try them; again forgets earlier trials", choices=(*SWITCH, "again"), free=True)
    attention: str = opt("auto", "the kernel: mask, flex, flash, cudnn, fa3 or fa4", free=True)
    joined_products: str = opt("auto", "one product for q, k and v, and one for w1 and w2", choices=SWITCH, free=True)
    weight_copies: str = opt("auto", "cast the weights once, not for each micro-batch", choices=SWITCH, free=True)
    fused_sums: str = opt("auto", "let a matrix product add its result to a sum itself", choices=SWITCH, free=True)
    fused_norms: str = opt("auto", "one kernel for each residual sum and its norm", choices=SWITCH, free=True)
    compiler_tuning: str = opt("auto", "let torch.compile tune its kernels", choices=SWITCH, free=True)
    trial_timeout: float = opt(420.0, "seconds after which a trial counts as hung", low=1, free=True)
    fp8_layers: bool = opt(False, "train the layers' large products in fp8; this changes the results", free=True)

    # Saving and logging
    checkpoint_every: int = opt(0, "steps between checkpoints, beside the timer", free=True)
    checkpoint_minutes: float = opt(10.0, "minutes between checkpoints; 0 turns the timer off", free=True)
    hang_timeout: float = opt(600.0, "seconds without progress that end the run", low=1, free=True)
    mirror: bool = opt(False, "this node has its own disk, and keeps its own copy of the run folder", free=True)
    profile: bool = opt(False, "write trace.json, a torch.profiler trace of this start's steps 3 and 4", free=True)
    wandb_project: str = opt("slowrun", "the wandb project; empty turns wandb off", free=True)
    wandb_group: str = opt("", "the run's group on wandb", free=True)
    run_name: str = opt("", "the name in metrics.json and on wandb; without --run-dir, also runs/NAME", free=True)
    save_result: str = opt("", "a path for a copy of the final metrics.json", free=True)
    output_json: str = opt("", "another such path", free=True)
    logit_avg_dir: str = opt("", "where a probability average's members go, if not in the run folder", free=True)
    eval_logit_avg: bool = opt(False, "train nothing: only score the average of the members saved there", free=True)

    @property
    def batch_rows(self) -> int:
        return self.total_batch_size // self.seq_len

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

    def resolve(self) -> None:
        """Fill in what follows from other fields, and refuse what cannot go together."""
        self.n_head = count_heads(self)
        self.ema = self.ema and self.update_ema_every > 0
        check_config(self)


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


# ---------------------------------------------------------------------------------------------------------------------
# 1.2 Model


class Phase(NamedTuple):
    """What the schedules set at one step."""

    lr: float = 1.0  # a factor on every peak learning rate
    weight_decay: float = 0.0
    momentum: float = 0.85
    offsets: tuple[float, ...] = ()  # loss weights of the tokens after the next one
    stage: int = 0  # which row of Config.windows
    reuse: bool = False
    distill: bool = False  # for chain.py
    meta_step: float = 0.0  # the meta-gradient step's distance; 0 takes the plain gradient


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
    speed = 10000 ** (-torch.arange(turning, dtype=torch.float64) / turning)
    speed = F.pad(speed, (0, pairs - turning))  # [E / 2]
    gain = 1.0

    # Whenever the long window has grown, stretch the slow rotations over it (YaRN, arXiv 2309.00071).
    long_windows = [window_sizes(cfg, earlier)[1] for earlier in range(stage + 1)]
    for old, new in itertools.pairwise(long_windows):
        if new > old:
            turns = old * speed / math.tau
            unchanged = ((turns - 1) / 31).clamp(0, 1)
            speed = speed * (old / new + (1 - old / new) * unchanged)
            gain *= 1 + 0.2 * math.log(new / old)
    return speed, gain


def make_stage(cfg: Config, stage: int, kernels: Kernels, device: torch.device) -> Stage:
    speed, gain = rotary_speeds(cfg, stage)
    angle = torch.outer(torch.arange(cfg.seq_len), speed)[:, None]  # [T, 1, E / 2]
    dtype = DTYPES[kernels.precision]
    cos = torch.cat([angle.cos(), angle.cos()], -1).to(device, dtype)
    sin = torch.cat([angle.sin(), -angle.sin()], -1).to(device, dtype)
    short, long = stage_windows(cfg, stage, kernels, device)
    return Stage(cos, sin, torch.tensor(gain, device=device), short, long)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn coordinates j and j + E / 2 of each head by an angle that grows with the position."""
    return x * cos + x.roll(x.size(-1) // 2, -1) * sin


def shift_keys(k: Tensor) -> Tensor:
    """The second half of each key comes from the previous position. Position 0 keeps its own."""
    half = k.size(-1) // 2
    own = k[..., :half]
    previous = torch.cat([k[:, :1, :, half:], k[:, :-1, :, half:]], 1)
    return torch.cat([own, previous], -1)


def constant(value: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.full(shape, float(value)))


def normal(std: float, *shape: int) -> nn.Parameter:
    weight = torch.empty(shape)
    if not weight.is_meta:  # for an estimate, which has no values, torch would take seconds to load its compiler
        weight.normal_(std=std)
    return nn.Parameter(weight)


def input_matrix(cfg: Config, outputs: int, inputs: int) -> nn.Parameter:
    """A matrix that reads the residual stream."""
    if cfg.init == "nanochat":
        return normal(inputs**-0.5 * min(1, math.sqrt(outputs / inputs)), outputs, inputs)
    bound = math.sqrt(3 / cfg.n_embd)
    return nn.Parameter(torch.empty(outputs, inputs).uniform_(-bound, bound))


def output_matrix(cfg: Config, outputs: int, inputs: int) -> nn.Parameter:
    """A matrix that writes to the residual stream. If it is zero, its branch starts as no change."""
    std = cfg.n_embd**-0.5 if cfg.init == "normal_out" else 0.0
    return normal(std, outputs, inputs)


class Block(nn.Module):
    """One layer: mix the residual stream, attend, then apply the MLP.

    The parameters of all three are the block's own, so their names here are their names in checkpoints.
    The block at index n_layer is the extra one of multi-token prediction.
    """

    def __init__(self, cfg: Config, layer: int, dtype: torch.dtype, kernels: Kernels | None = None) -> None:
        super().__init__()
        self.cfg = cfg
        self.kernels = kernels or Kernels()
        self.dtype = dtype  # of the activations; parameters are always fp32
        self.init_mix(cfg, layer)
        self.init_attention(cfg, layer)
        self.init_mlp(cfg)

    def forward(
        self, x: Tensor, embedded: Tensor, early: Tensor | None, cos: Tensor, sin: Tensor, gain: Tensor, window: Any
    ) -> Tensor:
        """x is the residual stream, `embedded` its start and `early` an early layer's output; all are [B, T, D]."""
        x = self.mix(x, embedded, early)
        u = norm(x).to(self.dtype)
        x = x + F.dropout(self.attention(u, embedded, cos, sin, gain, window), self.dropout, self.training)
        u = norm(x).to(self.dtype)
        x = x + F.dropout(self.feed_forward(u), self.mlp_dropout, self.training)
        return x

    def linears(self, u: Tensor, *weights: Tensor) -> list[Tensor]:
        """linear(u, weight) for each weight, by the fastest path. `u` must be normed."""
        return fast_linears(u, weights, self.kernels, self.training, normed=True)

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """linear(x, weight) for any x, by the fastest path."""
        return fast_linears(x, [weight], self.kernels, self.training, normed=False)[0]

    # The mix

    def init_mix(self, cfg: Config, layer: int) -> None:
        mixes = cfg.extras and layer < cfg.n_layer
        in_second_half = 2 * layer >= cfg.n_layer
        self.skip = constant(1) if mixes and in_second_half else None
        self.keep = constant(cfg.residual_init) if mixes else None
        self.blend = constant(0.1) if mixes else None

    def mix(self, x: Tensor, embedded: Tensor, early: Tensor | None) -> Tensor:
        """Add the output of the mirror-image layer, as a U-Net does, and some of the embedding."""
        if self.skip is not None and early is not None:
            x = x + self.skip * early
        if self.keep is not None and self.blend is not None:
            x = self.keep * x + self.blend * embedded
        return x

    # Attention

    def init_attention(self, cfg: Config, layer: int) -> None:
        width = cfg.n_embd
        self.heads = heads = cfg.n_head
        self.dropout = cfg.dropout
        self.scaled = len(cfg.windows) > 1
        self.key_shift = cfg.key_shift and is_long(cfg, layer)

        self.wq = input_matrix(cfg, width, width)
        self.wk = input_matrix(cfg, width, width)
        self.wv = input_matrix(cfg, width, width)
        self.wo = output_matrix(cfg, width, width)

        self.mix_q = nn.Parameter(torch.eye(heads)) if cfg.iha else None
        self.mix_k = nn.Parameter(torch.eye(heads)) if cfg.iha else None
        self.mix_v = nn.Parameter(torch.eye(heads)) if cfg.iha else None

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

    def project(self, u: Tensor, weight: Tensor, mix: Tensor | None = None) -> Tensor:
        """[B, T, D] to [B, T, H, E]."""
        (y,) = self.linears(u, self.mix_heads(weight, mix))
        return y.unflatten(-1, (self.heads, -1))

    def attention(self, u: Tensor, embedded: Tensor, cos: Tensor, sin: Tensor, gain: Tensor, window: Any) -> Tensor:
        """u is the normed residual stream. It and the result are [B, T, D]."""
        wq = self.mix_heads(self.wq, self.mix_q)
        wk = self.mix_heads(self.wk, self.mix_k)
        wv = self.mix_heads(self.wv, self.mix_v)
        q, k, v = (y.unflatten(-1, (self.heads, -1)) for y in self.linears(u, wq, wk, wv))  # [B, T, H, E]
        if self.value_map is not None and self.value_gate is not None:
            share = 2 * linear(u[..., :32], self.value_gate).sigmoid()  # [B, T, H]
            v = v + share[..., None] * self.project(embedded.to(self.dtype), self.value_map)

        q = norm(rotate(q, cos, sin))
        k = norm(rotate(k, cos, sin))
        if self.key_shift:
            k = shift_keys(k)
        if self.scaled:
            q = q * gain
        out = attend(q, k, v, window)  # [B, T, H, E]: causal, within the window, scaled by E ** -0.5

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

    # The MLP

    def init_mlp(self, cfg: Config) -> None:
        self.mlp_dropout = cfg.dropout if cfg.mlp_dropout else 0.0
        self.w1 = input_matrix(cfg, cfg.hidden, cfg.n_embd)
        self.w2 = input_matrix(cfg, cfg.hidden, cfg.n_embd) if cfg.mlp == "swiglu" else None
        self.w3 = output_matrix(cfg, cfg.n_embd, cfg.hidden)

    def feed_forward(self, u: Tensor) -> Tensor:
        """u is the normed residual stream. It and the result are [B, T, D]."""
        if self.w2 is None:  # squared ReLU (Primer, arXiv 2109.08668)
            (up,) = self.linears(u, self.w1)  # [B, T, hidden]
            positive = F.relu(up)
            hidden = positive * positive
        else:  # SwiGLU (arXiv 2002.05202)
            gate, up = self.linears(u, self.w1, self.w2)
            hidden = F.silu(gate) * up
        return self.linear(hidden, self.w3)


class CopyPointer(nn.Module):
    """One attention head on the final hidden states, which predicts that a token that it attends to comes next.

    It is from modded-nanogpt's pull request 379. The head gives it some probability through a spare row, and it gives
    back what falls on its sink.
    """

    SIZE = 128

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cap = cfg.logit_cap
        self.wq = input_matrix(cfg, self.SIZE, cfg.n_embd)
        self.wk = input_matrix(cfg, self.SIZE, cfg.n_embd)
        self.gain = constant(1)
        self.sink = normal(1.0, self.SIZE)
        self.spare_row = normal(0.001, cfg.n_embd)

    def forward(self, h: Tensor, documents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Attention on the document's earlier positions [B, T, T] and on the sink [B, T, 1], and the spare logit."""
        q = norm(linear(h, self.wq)) * (self.gain * self.SIZE**-0.5)  # [B, T, SIZE]
        k = norm(linear(h, self.wk))
        positions = torch.arange(h.size(1), device=h.device)
        visible = (positions[:, None] > positions) & (documents[:, :, None] == documents[:, None, :])
        on_tokens = (q @ k.mT).float().masked_fill(~visible, -math.inf)
        on_sink = linear(q, norm(self.sink)[None]).float()
        attention = torch.cat([on_tokens, on_sink], -1).softmax(-1)
        spare = self.cap * torch.tanh(linear(h, self.spare_row[None]).float() / self.cap)  # [B, T, 1]
        return attention[..., :-1], attention[..., -1:], spare

    def on_next_tokens(self, h: Tensor, rows: Tensor, documents: Tensor) -> Tensor:
        """[B, T, 3]: the attention on the tokens that equal the next one, that on the sink, and the spare logit."""
        attention, sink, spare = self(h, documents)
        is_next = rows[:, None, :-1] == rows[:, 1:, None]  # [B, T, T]
        return torch.cat([(attention * is_next).sum(-1, keepdim=True), sink, spare], -1)


def with_copies(log_p: Tensor, log_total: Tensor, copied: Tensor, sink: Tensor, spare: Tensor) -> Tensor:
    """Log-probabilities with a copy pointer, from the head's own and the log-sum-exp of its logits."""
    share = (spare - log_total).sigmoid()  # the spare row's part of a softmax that includes it
    mixed = log_p.exp() * (1 - share + share * sink) + share * copied
    return mixed.clamp_min(1e-30).log()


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


class GPT(nn.Module):
    def __init__(self, cfg: Config, vocab: int, kernels: Kernels, device: torch.device) -> None:
        super().__init__()
        self.cfg = cfg
        self.vocab = vocab
        self.bos = vocab - 1  # the token that starts a document; the harness sets the data's
        self.kernels = kernels
        self.device = device
        self.dtype = DTYPES[kernels.precision]  # of the activations

        with device:
            width = cfg.n_embd
            stored_vocab = round_up(vocab, 64)  # matrix products are faster at such sizes
            self.embedding = normal(1.0, stored_vocab, width)
            self.head = normal(0.0 if cfg.init == "nanochat" else 0.001, stored_vocab, width)
            self.mtp_map = input_matrix(cfg, width, 2 * width) if cfg.mtp_block else None
            blocks = cfg.n_layer + 1 if cfg.mtp_block else cfg.n_layer
            self.blocks: Any = nn.ModuleList(Block(cfg, layer, self.dtype, kernels) for layer in range(blocks))
            self.pointer = CopyPointer(cfg) if cfg.copy_pointer else None

        # What the harness sets and uses. Compiling by the layer takes seconds, where the whole model takes minutes,
        # and layers can then be replayed or dropped with no new graph.
        self.phase = Phase()  # the one that loaded weights were saved in
        self.stages: dict[int, Stage] = {}
        self.recompute = False
        self.spares_on_host = False
        self.chunk_rows = loss_chunk_rows(vocab, device.type != "cpu", kernels.compile)
        self.run_block = self.compiled(block_forward(kernels))
        self.norm = self.compiled(lambda x, dtype: norm(x).to(dtype))
        self.head_forward = self.compiled(head_forward)
        self.head_backward = self.compiled(head_backward)
        self.run_pointer = self.compiled(CopyPointer.on_next_tokens)
        self.run_chunk = self.compiled(lambda model, *inputs, **shared: model.chunk_loss(*inputs, **shared))

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return compile_with(self.kernels, function)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Matrix products within it are taken in the activations' precision, whatever their inputs are."""
        if self.dtype == torch.float32 or self.device.type == "meta":
            return contextlib.nullcontext()
        # A cast that was cached in a pass without gradients would lose the next pass's gradient.
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    def initialise(self) -> None:
        """Go back to the initial values that the seed gives."""
        torch.manual_seed(self.cfg.seed)
        self.load_state_dict(type(self)(self.cfg, self.vocab, self.kernels, self.device).state_dict())

    def stage(self, index: int) -> Stage:
        if index not in self.stages:
            self.stages[index] = make_stage(self.cfg, index, self.kernels, self.device)
        return self.stages[index]

    def documents(self, tokens: Tensor) -> Tensor:
        """[B, T]: which of its row's documents each token belongs to."""
        return (tokens == self.bos).cumsum(1)

    def stage_for(self, tokens: Tensor, phase: Phase) -> Stage:
        """The phase's stage, fitted to these rows."""
        stage = shortened(self.stage(phase.stage), tokens.size(1))
        if not self.cfg.doc_attention:
            return stage
        short, long = (document_window(self, tokens, size) for size in window_sizes(self.cfg, phase.stage))
        return stage._replace(short=short, long=long)

    def embed(self, tokens: Tensor) -> Tensor:
        """[B, T] to [B, T, D]: the start of the residual stream, which would overflow in fp16."""
        dtype = torch.float32 if self.dtype == torch.float16 else self.dtype
        return shared_by_layers(self.norm(F.embedding(tokens, self.embedding), dtype), self.kernels)

    def layer(self, index: int, x: Tensor, embedded: Tensor, early: Tensor | None, stage: Stage) -> Tensor:
        window = stage.long if is_long(self.cfg, index) else stage.short
        inputs = (self.blocks[index], x, embedded, early, stage.cos, stage.sin, stage.gain, window)
        if self.recompute:
            return recomputed(self.run_block, *inputs)
        return self.run_block(*inputs)

    def stack(
        self, x: Tensor, embedded: Tensor, phase: Phase, dropped: Sequence[bool], stage: Stage | None = None
    ) -> Tensor:
        """One pass through the layers."""
        stage = stage or self.stage(phase.stage)
        first_half: dict[int, Tensor] = {}  # those layers' outputs, for the skips
        for call, index in enumerate(layer_order(self.cfg, phase.reuse)):
            block = self.blocks[index]
            early = None if block.skip is None else first_half[self.cfg.n_layer - 1 - index]
            if dropped and dropped[call]:
                x = block.mix(x, embedded, early)
            else:
                x = self.layer(index, x, embedded, early, stage)
            if 2 * index < self.cfg.n_layer:
                first_half[index] = x
        return norm(x)

    def forward(self, tokens: Tensor, phase: Phase, dropped: Sequence[bool] = ()) -> Tensor:
        """[B, T] to the final hidden states, [B, T, D]. `dropped` says which layer calls stochastic depth omits."""
        with self.autocast():
            stage = self.stage_for(tokens, phase)
            embedded = self.embed(tokens)
            x = embedded
            for _ in range(count_passes(self.cfg, phase.reuse) - 1):
                with torch.no_grad():  # only the last pass is trained
                    x = self.stack(x, embedded, phase, dropped, stage)
            return self.stack(x, embedded, phase, dropped, stage).to(self.dtype)

    # -----------------------------------------------------------------------------------------------------------------
    # 1.3 Loss
    #
    # While head_logits and chunk_loss are as they were shipped, a fused kernel in part 2 computes the same faster.
    # Edit either, and your code runs instead; the log says so.

    def head_logits(self, h: Tensor) -> Tensor:
        """[..., D] to [..., V], in fp32. The cap is a soft one (Gemma 2, arXiv 2408.00118)."""
        z = F.linear(h, self.head.to(h.dtype))[..., : self.vocab].float()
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
            log_p = with_copies(-losses[:, :1], logits.logsumexp(-1, keepdim=True), *pointed.split(1, -1))
            losses = torch.cat([-log_p, losses[:, 1:]], 1)
        objective = (losses * weights).sum()
        first = (losses[:, 0] * weights[:, 0]).sum()
        return objective, first.detach()

    def score_ahead(self, h: Tensor, rows: Tensor, real: Tensor, weight_at: dict[int, float]) -> tuple[Tensor, Tensor]:
        """Score each position on the tokens that many places ahead. One beyond the row's end has no weight."""
        length = h.size(1)
        positions = torch.arange(length, device=h.device)
        targets = []
        weights = []
        for ahead, weight in weight_at.items():
            targets.append(rows.roll(-ahead, 1)[:, :length])  # [B, T]
            weights.append(real[:, None] * (positions + ahead <= length) * weight)
        flat_targets = torch.stack(targets, -1).flatten(0, 1)  # [B * T, len(weight_at)]
        flat_weights = torch.stack(weights, -1).flatten(0, 1)
        if self.pointer is None or 1 not in weight_at:
            return loss_in_chunks(self, h.flatten(0, 1), flat_targets, flat_weights)
        pointed = recomputed(self.run_pointer, self.pointer, h, rows, self.documents(rows[:, :-1]))
        return loss_in_chunks(self, h.flatten(0, 1), flat_targets, flat_weights, pointed.flatten(0, 1))

    def loss(self, h: Tensor, rows: Tensor, real: Tensor, phase: Phase) -> tuple[Tensor, Tensor]:
        """The training objective and the next-token loss, each summed over tokens.

        h     [B, T, D]   the final hidden states
        rows  [B, T + 1]  the tokens
        real  [B]         1, or 0 for a row that only pads the micro-batch
        """
        weight_at = dict(enumerate((1.0, *phase.offsets), start=1))
        objective, next_token = self.score_ahead(h, rows, real, weight_at)

        if self.mtp_map is not None:
            # One more block sees the next token, and predicts the one after it (DeepSeek-V3, arXiv 2412.19437).
            following = self.embed(rows[:, 1:])
            x = linear(torch.cat([h, following.to(self.dtype)], -1), self.mtp_map).to(following.dtype)
            length = h.size(1)
            no_window = document_window(self, rows[:, :-1], length) if self.cfg.doc_attention else None
            x = self.layer(self.cfg.n_layer, x, following, None, self.stage(phase.stage)._replace(long=no_window))
            after_next, _ = self.score_ahead(norm(x).to(self.dtype), rows, real, {2: 1.0})
            mean_over_fewer = length / (length - 1)  # the last position has no token after next
            objective = objective + self.cfg.mtp_block * mean_over_fewer * after_next
        return objective, next_token

    def logits_from(self, h: Tensor, tokens: Tensor) -> Tensor:
        """The model's prediction, [B, T, V], from the final hidden states of these tokens."""
        with self.autocast():
            logits = self.head_logits(h)
            if self.pointer is None:
                return logits
            attention, sink, spare = self.pointer(h, self.documents(tokens))
            copied = torch.zeros_like(logits).scatter_add(-1, tokens[:, None, :].expand_as(attention), attention)
            return with_copies(logits.log_softmax(-1), logits.logsumexp(-1, keepdim=True), copied, sink, spare)

    def logits(self, tokens: Tensor, phase: Phase | None = None) -> Tensor:
        """[B, T] to the logits of each next token, [B, T, V], for any T up to the context."""
        if not 0 < tokens.size(-1) <= self.cfg.seq_len:
            raise UserError(f"the model takes 1 to {self.cfg.seq_len} tokens at a time, not {tokens.size(-1)}")
        if tokens.dim() == 1:
            return self.logits(tokens[None], phase)[0]
        tokens = tokens.to(self.device)
        return self.logits_from(self(tokens, phase or self.phase), tokens)

    @torch.no_grad()
    def token_losses(self, rows: Tensor, phase: Phase) -> Tensor:
        """[B, T + 1] to the cross-entropy of `logits` at each position, [B, T]. Validation is the mean of these."""
        h = self(rows[:, :-1], phase)
        return next_token_losses(self, h, rows)


# ---------------------------------------------------------------------------------------------------------------------
# 1.4 Schedules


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

        momentum = 0.95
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
        )

    def snapshots(self) -> int:
        """How many files of weights the run keeps beside its checkpoints."""
        if self.cfg.mixture_rows:  # the averages and the last weights are members too
            return len(self.averaged) + 3
        return len(self.averaged) if self.cfg.average == "probabilities" else 0

    def flops(self, model: GPT, step: int) -> tuple[float, float]:
        return flops_per_token(model, self.at(step))


# ---------------------------------------------------------------------------------------------------------------------
# 1.5 Update rules


class Rule(NamedTuple):
    """How a parameter is updated: by AdamW with these betas, or by Muon if there are none."""

    lr: float
    betas: tuple[float, float] | None = (0.8, 0.95)
    decays: bool = False


def update_rules(cfg: Config) -> dict[str, Rule]:
    """The rule for each parameter. A key is the end of a name: "wq", "blocks.3.wq" or "router.*".

    The first key that fits counts. A parameter that none fits takes default_rule.
    """
    scale = cfg.lr_multiplier
    table_scale = scale
    if cfg.lr_width:
        table_scale = scale * (cfg.n_embd / cfg.lr_width) ** -0.5
    muon = Rule(scale * cfg.matrix_lr, betas=None, decays=True)
    return {
        "embedding": Rule(table_scale * cfg.embedding_lr, decays=True),
        "head": Rule(table_scale * cfg.head_lr, decays=True),
        "skip": Rule(scale * cfg.scalar_lr / 100),
        "keep": Rule(scale * cfg.scalar_lr / 100),
        "blend": Rule(scale * cfg.scalar_lr, betas=(0.96, 0.95)),
        "wq": muon,
        "wk": muon,
        "wv": muon,
        "wo": muon,
        "mix_q": Rule(cfg.iha_lr),
        "mix_k": Rule(cfg.iha_lr),
        "mix_v": Rule(cfg.iha_lr),
        "value_map": muon,
        "value_gate": muon,
        "xsa": Rule(scale * (cfg.gate_lr or cfg.scalar_lr), betas=(0.9, 0.95)),
        "head_gate": Rule(scale * cfg.gate_lr, betas=(0.9, 0.99)) if cfg.gate_lr else muon,
        "w1": muon,
        "w2": muon,
        "w3": muon,
        "mtp_map": muon,
        "pointer.gain": Rule(scale * cfg.scalar_lr / 10),
        "pointer.sink": Rule(scale * cfg.scalar_lr / 10),
        "pointer.spare_row": Rule(table_scale * cfg.head_lr),
    }


def default_rule(cfg: Config, vocab: int, module: nn.Module, p: Tensor) -> Rule:
    """The rule of the recipe's most similar parameter."""
    rules = update_rules(cfg)
    if isinstance(module, nn.Embedding):
        return rules["embedding"]
    if p.dim() == 2 and len(p) in (vocab, round_up(vocab, 64)):
        return rules["head"]
    if p.dim() == 2 and min(p.shape) > 1:
        return rules["wq"]
    return rules["keep"]  # gains, biases, scalars and convolutions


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


def muon_update(
    weights: Tensor,
    grad: Tensor,
    state: dict[str, Tensor],
    dials: Tensor,
    polar: bool,
    row_norm: bool,
    dtype: torch.dtype,
) -> None:
    """One step of Muon (Jordan et al., kellerjordan.github.io/posts/muon) on a stack of [N, outputs, inputs]."""
    lr, decay, momentum = dials.unbind()  # a tensor, so that the schedules compile nothing
    outputs, inputs = weights.shape[1:]

    state["momentum"].lerp_(grad, 1 - momentum)
    update = grad.lerp(state["momentum"], momentum)  # Nesterov
    if row_norm:
        update = F.normalize(update, dim=2, eps=1e-7)
    update = orthogonalise(update, polar, dtype)

    if polar:
        # Even out the rows, or the columns of a wide matrix, and keep the update's size (NorMuon, arXiv 2510.05491).
        mean_square = update.square().mean(2 if outputs >= inputs else 1, keepdim=True)
        state["variance"].lerp_(mean_square, 0.05)
        evened = update * state["variance"].clamp_min(1e-10).rsqrt()
        update = evened * (frobenius(update) / frobenius(evened).clamp_min(1e-10))

    # Decay only the weights that the update shrinks too (cautious weight decay, arXiv 2510.12402).
    shrinking = update * weights >= 0
    shape_factor = math.sqrt(max(1, outputs / inputs))
    weights.sub_(lr * shape_factor * (update + decay * weights * shrinking))


def adamw_update(weights: Tensor, grad: Tensor, state: dict[str, Tensor], rule: Rule, phase: Phase, count: int) -> None:
    """Step number `count`, from 1, of AdamW (arXiv 1711.05101)."""
    assert rule.betas
    beta1, beta2 = rule.betas
    lr = rule.lr * phase.lr
    state["momentum"].lerp_(grad, 1 - beta1)
    state["variance"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    correction = math.sqrt(1 - beta2**count)
    spread = torch.sqrt(state["variance"], out=grad)  # the gradient is spent, so its memory is reused
    spread.add_(1e-10 * correction)
    if rule.decays and phase.weight_decay:
        weights.mul_(1 - lr * phase.weight_decay)
    weights.addcdiv_(state["momentum"], spread, value=-lr * correction / (1 - beta1**count))


# ---------------------------------------------------------------------------------------------------------------------
# 1.6 The step


def draw_dropped_layers(cfg: Config, phase: Phase, rng: np.random.Generator) -> list[bool]:
    """Stochastic depth (arXiv 1603.09382): the deeper a layer is, the likelier a call of it is omitted."""
    depths = np.array(layer_order(cfg, phase.reuse))
    chances = depths * cfg.stoch_depth / max(1, cfg.n_layer - 1)
    return (rng.random(len(chances)) < chances).tolist()


def accumulate(engine: Engine, rows: Tensor, total: int, phase: Phase, rng: np.random.Generator, last: bool) -> Tensor:
    """Add these rows' share of the step's gradient to every parameter's .grad, one micro-batch at a time.

    `total` is the number of rows in the whole step, and `last` says that no gradient will be added after these.
    Returns the rows' share of the step's mean objective and mean next-token loss.
    """
    tokens = total * engine.cfg.seq_len
    sums = torch.zeros(2, device=engine.world.device)
    batches = list(engine.micro_batches(rows, total, phase))
    with engine.weight_copies.in_place():
        for index, (part, real) in enumerate(batches):
            h = engine.model(part[:, :-1], phase, draw_dropped_layers(engine.cfg, phase, rng))
            objective, next_token = engine.objective(h, part, real, phase)
            engine.backpropagate(objective, tokens, last=last and index == len(batches) - 1)
            sums += torch.stack([objective, next_token]).detach()
    return sums / tokens


def is_plastic(cfg: Config, name: str, rule: Rule) -> bool:
    """Whether the meta-gradient step moves this parameter."""
    if rule.betas:
        return False
    in_mlp = role_of(name) in ("w1", "w2", "w3") or "mlp" in name
    return in_mlp or cfg.mg_plastic == "matrix_all"


def meta_gradient(
    engine: Engine, rows: Tensor, total: int, phase: Phase, rng: np.random.Generator, first: bool, last: bool
) -> Tensor:
    """One group's gradient: the first half's at the weights, the second's after a step down the first half's.

    This rewards an update for helping on rows that it was not taken from. It is from Slowrun's pull requests 98 and 99.
    `first` and `last` are the group's place among this rank's.
    """
    half = len(rows) // 2
    plastic = engine.plastic  # each such parameter, with a spare tensor of its shape
    if not first:
        for p, spare in plastic:
            spare.copy_(p.grad)
    sums = accumulate(engine, rows[:half], total, phase, rng, last=False)

    # The first half's own gradient is what it has added.
    gradients = [p.grad if first else torch.sub(p.grad.to(spare.device), spare, out=spare) for p, spare in plastic]
    length = torch.nn.utils.get_total_norm(gradients)
    floor = 1e-12 * engine.loss_scale * half / total  # on the half's mean gradient, it is 1e-12
    with engine.weights_moved(gradients, -phase.meta_step / length.clamp_min(floor)):
        return sums + accumulate(engine, rows[half:], total, phase, rng, last)


def compute_gradients(engine: Engine, rows: Tensor, total: int, phase: Phase, step: int) -> Tensor:
    """Add the gradient of this rank's rows, of `total` in the step, to every parameter's .grad.

    Returns this rank's share of the mean objective and of the mean next-token loss. The harness then sums the
    gradients over the ranks, clips them, and applies the update rules.
    """
    seed = engine.cfg.seed
    if not engine.count_groups(total, phase):
        rng = seed_draws(seed, step, engine.world.rank)
        return accumulate(engine, rows, total, phase, rng, last=True)

    # Group g holds rows g, g + G, g + 2 G and so on. A rank takes whole groups, one after the other.
    sums = torch.zeros(2, device=engine.world.device)
    groups = engine.my_groups(rows, total, phase)
    for index, (group, its_rows) in enumerate(groups):
        rng = seed_draws(seed, step, group)
        sums += meta_gradient(engine, its_rows, total, phase, rng, first=index == 0, last=index == len(groups) - 1)
    return sums


# ---------------------------------------------------------------------------------------------------------------------
# 1.7 The loop


def training_loop(trainer: Trainer) -> None:
    """Train until the run is finished, or is asked to stop."""
    progress = trainer.progress
    batches = trainer.begin()
    while not progress.finished_by:
        with garbage_collector_paused():
            row = trainer.train_step(batches)
        stop, save, out_of_time = trainer.poll(progress.step, trainer.out_of_time())
        if progress.step == trainer.schedule.steps:
            progress.finished_by = "steps"
        elif out_of_time:
            progress.finished_by = "time_budget"

        if progress.finished_by or progress.step in trainer.schedule.validations:
            row |= trainer.validate()
        trainer.record.log(row)
        if stop or save or progress.finished_by:
            trainer.save_patiently(last=stop or bool(progress.finished_by))
        if stop:
            return


def train_one_step(trainer: Trainer, batches: Iterator[Tensor]) -> dict[str, Any]:
    """Returns the step's row of history.jsonl."""
    cfg = trainer.cfg
    progress = trainer.progress
    start = time.perf_counter()
    phase = trainer.schedule.at(progress.step)
    total = len(trainer.schedule.rows(progress.step))
    results = trainer.engine.step(next(batches), total, phase, progress.step)
    progress.step += 1

    if cfg.ema and progress.step % cfg.update_ema_every == 0:
        # The average starts at 0. Dividing by the weight gathered so far corrects for that as it goes.
        share = 1 - trainer.schedule.ema_decay
        progress.ema_mass += share * (1 - progress.ema_mass)
        trainer.optimizer.blend("ema", share / progress.ema_mass)

    objective, loss, grad_norm = results.tolist()  # the step's one wait for the device
    trainer.finite(objective + grad_norm, "loss or its gradient")
    row = {
        "_step": progress.step,
        "_timestamp": time.time(),
        "train/loss": loss,
        "train/objective": objective,
        "train/lr": rule_for(cfg, "matrix").lr * phase.lr,
        "train/grad_norm": grad_norm,
    }
    return row | trainer.time_step(time.perf_counter() - start, total * cfg.seq_len, loss)


def out_of_patience(trainer: Trainer) -> bool:
    """Whether --patience epochs have passed since the best validation."""
    best_step, _ = min(trainer.progress.validations, key=lambda validation: validation[1])
    since = trainer.progress.step - best_step
    steps_per_epoch = trainer.schedule.steps // trainer.schedule.epochs
    return trainer.cfg.patience >= 0 and since > 0 and since >= trainer.cfg.patience * steps_per_epoch


def validate_model(trainer: Trainer) -> dict[str, Any]:
    """Returns what the validation adds to the step's row of history.jsonl."""
    progress = trainer.progress
    losses, bits = trainer.score()  # [validation rows, T]
    loss = trainer.finite(losses.double().mean().item(), "validation loss")
    progress.validations.append([progress.step, loss])
    progress.bits_per_byte = bits

    row = {"val/loss": loss}
    line = f"step {progress.step}: val_loss {loss:.4f}"
    if bits:
        row["val/bits_per_byte"] = bits
        line += f", {bits:.4f} bits per byte"
    trainer.world.say(line)

    if loss <= trainer.cfg.target_loss:
        progress.finished_by = "target_loss"
    elif out_of_patience(trainer) and not progress.finished_by:
        progress.finished_by = "patience"
    trainer.after_validation(losses)
    return row


# The probability averages that each --logit-avg-mode scores.
MIXTURES = {"weighted": ["recent"], "equal": ["equal"], "both": ["recent", "equal"]}


def member_probabilities(trainer: Trainer, val_losses: Tensor) -> Tensor:
    """The present weights' probability of each target: [held-out rows, then validation rows, T]."""
    return (-torch.cat([trainer.score_held_out(), val_losses])).exp()


def fit_mixture(probabilities: Tensor) -> Tensor:
    """The weights that give [members, targets] the highest likelihood, by expectation maximisation."""
    weights = probabilities.new_full((len(probabilities),), 1 / len(probabilities))
    for _ in range(300):
        joint = weights[:, None] * probabilities
        weights = (joint / joint.sum(0).clamp_min(1e-30)).mean(1)
    return weights / weights.sum()


def score_mixture(trainer: Trainer, members: dict[str, Tensor]) -> float:
    """Weight the members on the held-out training rows alone, and score that mixture on validation."""
    held = trainer.cfg.mixture_rows
    stacked = torch.stack(list(members.values()))  # [members, held-out rows + validation rows, T]
    weights = fit_mixture(stacked[:, :held].flatten(1).double())
    trainer.mixture = dict(zip(members, weights.tolist(), strict=True))
    mixture = weights.float() @ stacked[:, held:].flatten(1)
    return -mixture.double().log().mean().item()


def update_averages(trainer: Trainer, losses: Tensor) -> None:
    """Add the model that was just validated to the average of the last checkpoints."""
    progress = trainer.progress
    if progress.step not in trainer.schedule.averaged:
        return
    progress.averaged += 1
    share = 2 / (progress.averaged + 1)  # a running mean with the weights 1 : 2 : 3 ...
    if trainer.cfg.average == "weights":
        trainer.optimizer.blend("average", share)
    else:  # each member is scored with the windows and replay that it was trained with
        probabilities = (-losses).exp()
        trainer.kept["recent"].lerp_(probabilities, share)
        trainer.kept["equal"].lerp_(probabilities, 1 / progress.averaged)
    if trainer.cfg.mixture_rows:
        trainer.kept["members"][progress.averaged - 1] = member_probabilities(trainer, losses)
    if trainer.schedule.snapshots():
        trainer.snapshot()


def best_epoch(trainer: Trainer) -> float:
    """The lowest validation loss. With recurrence, only models that ran as many passes as the last one count."""

    def passes_at(step: float) -> int:
        return count_passes(trainer.cfg, trainer.schedule.at(int(step) - 1).reuse)

    final = passes_at(trainer.progress.step)
    return min(loss for step, loss in trainer.progress.validations if passes_at(step) == final)


def finish_run(trainer: Trainer) -> None:
    """Score the averages, and keep the best weights among them and the last ones."""
    cfg = trainer.cfg
    progress = trainer.progress
    scores = {"last": progress.validations[-1][1]}
    best = FinalWeights("last", progress.bits_per_byte, trainer.host_weights())

    members = {}  # of the fitted mixture, by the names of their snapshots
    if cfg.mixture_rows:
        steps = trainer.schedule.averaged[: progress.averaged]
        members = {f"step_{step:09d}": trainer.kept["members"][index] for index, step in enumerate(steps)}
        if progress.step not in steps:
            members["last"] = member_probabilities(trainer, trainer.score()[0])
            trainer.snapshot("last")

    averages = []
    if progress.ema_mass > 0:
        averages.append("ema")
    if progress.averaged > 1 and cfg.average == "weights":
        averages.append("average")
    for name in averages:
        trainer.optimizer.swap(name)
        losses, bits = trainer.score()
        scores[name] = losses.double().mean().item()
        if scores[name] < scores[best.name]:
            best = FinalWeights(name, bits, trainer.host_weights())
        if cfg.mixture_rows:
            members[name] = member_probabilities(trainer, losses)
            trainer.snapshot(name)
        trainer.optimizer.swap(name)

    if progress.averaged > 1 and cfg.average == "probabilities":
        for name in MIXTURES[cfg.logit_avg_mode]:
            scores[f"{name}_mixture"] = -trainer.kept[name].double().log().mean().item()
    if cfg.mixture_rows:
        scores["fitted_mixture"] = score_mixture(trainer, members)

    scores["best_epoch"] = best_epoch(trainer)
    trainer.complete(scores, best)


# =====================================================================================================================
# PART 2: THE HARNESS
# =====================================================================================================================
# 2.1 Flags

FORMAT_VERSION = 2  # of config.json, metrics.json, checkpoints and weights; it only added keys to version 1

AnyConfig = TypeVar("AnyConfig", bound=Config)
Layer = dict[str, Any]  # the settings from one source: a recipe, the environment or the command line


class MissingData(UserError):
    """The data is not there yet. The launcher can wait for it."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_free(setting: Field[Any]) -> bool:
    return setting.metadata.get("free", False)


def count_heads(cfg: Config) -> int:
    """--n-head if it fits the width; without it, the fewest heads of at most 128. Rotary needs sizes that 4 divides."""
    fitting = [heads for heads in range(1, cfg.n_embd) if cfg.n_embd % (4 * heads) == 0]
    small_enough = [heads for heads in fitting if heads * 128 >= cfg.n_embd]
    heads = cfg.n_head or min(small_enough, default=1)
    if heads in fitting:
        return heads
    fix = f"make --n-embd a multiple of {4 * heads}"
    if fitting:
        fix = f"--n-head can be {', '.join(map(str, fitting[:12]))}"
    raise UserError(f"--n-embd {cfg.n_embd} makes no {heads} heads of a size that 4 divides: {fix}")


def check_config(cfg: Config) -> None:
    if cfg.total_batch_size % cfg.seq_len:
        raise UserError(
            f"--total-batch-size {cfg.total_batch_size} is no multiple of --seq-len {cfg.seq_len}: "
            f"use {round_up(cfg.total_batch_size, cfg.seq_len)}"
        )
    for name in ("windows", "wd_knots"):
        epochs = [row[0] for row in getattr(cfg, name)]
        if epochs[:1] != [0] or epochs != sorted(epochs):
            raise UserError(f"{flag(name)} must start at epoch 0 and go up")
    if not all(0 < short <= long <= 1 for _, short, long in cfg.windows):
        raise UserError("--windows are parts of the context: 0 < short <= long <= 1")
    if cfg.min_iterations > cfg.num_iterations:
        raise UserError(f"--min-iterations {cfg.min_iterations} is over --num-iterations: raise that, or lower this")


def type_of(setting: Field[Any], default: Any) -> type:
    """By the field's annotation, as in `float` or `int | None`, or else by its default."""
    annotation = getattr(setting.type, "__name__", str(setting.type))
    plain = {kind.__name__: kind for kind in (bool, int, float, str, list, tuple)}
    return plain.get(re.split(r"\W", annotation)[0], type(default))


def unmet_need(setting: Field[Any], wanted: type, value: Any) -> str:
    """What the value must be and is not; empty if it is good. A field that was not made by `opt` has no bounds."""
    meta = setting.metadata
    low = meta.get("low", -math.inf)
    high = meta.get("high", math.inf)

    def is_number(x: Any) -> bool:
        return type(x) in (int, float) and math.isfinite(x) and low <= x <= high

    def is_row(row: Any) -> bool:
        return isinstance(row, list) and len(row) == meta["width"] and all(map(is_number, row))

    if "choices" in meta:
        good = value in meta["choices"]
        need = "one of " + ", ".join(map(repr, meta["choices"]))
    elif wanted is str:
        good = isinstance(value, str)
        need = "text"
    elif wanted is bool:
        good = value in (0, 1)
        need = "true or false"
    elif "width" in meta:
        good = isinstance(value, list) and all(map(is_row, value))
        need = f"a list of lists of {meta['width']} numbers"
    elif wanted in (list, tuple):
        good = isinstance(value, list)
        need = "a list, as in [1, 2]"
    elif wanted in (int, float):
        good = is_number(value) and wanted(value) == value
        need = "a whole number" if wanted is int else "a number"
        if low > -math.inf:
            need += f" from {low}"
        if high < math.inf:
            need += f" to {high}"
    else:
        return "declared in Config as bool, int, float, str or list"
    return "" if good else need


def unknown_flag(kind: type[Config], name: str, origin: str) -> UserError:
    """A guess is shown with its help, so that a flag that only looks alike is not taken for the one that was meant."""
    helps = {setting.name: setting.metadata.get("help", "") for setting in (*fields(SlowrunFlags), *fields(kind))}
    if name in helps:
        instead = helps[name].rpartition("; ")[2]
        return UserError(f"{origin}: {flag(name)} is for the command line only. Here, set {instead}")
    helps |= {alias: helps[target] for alias, target in SLOWRUN_NAMES.items()}
    hint = "--help lists them"
    last_word = name.replace("learning_rate", "lr").rpartition("_")[2]
    related = [other for other in helps if last_word in other.split("_") and other not in SLOWRUN_NAMES]
    if close := difflib.get_close_matches(name, helps, n=1, cutoff=0.85):
        hint = f"did you mean {flag(close[0])} ({helps[close[0]]})?"
    elif 0 < len(related) <= 8:
        hint = f"see {', '.join(map(flag, related))} in --help"
    return UserError(f"{origin}: {flag(name)} is not a trainer setting: {hint}")


def from_text(text: str, wanted: type) -> Any:
    """The value that text spells, or else the text."""
    try:
        if wanted in (int, float):
            return float(text)
        if wanted is bool:
            return json.loads(text.lower())
        return text if wanted is str else json.loads(text)
    except ValueError:
        return text


def checked(kind: type[Any], name: str, value: Any, origin: str) -> Any:
    """A field's value, from a recipe or from text, with the field's type and within its bounds."""
    known = {setting.name: setting for setting in fields(kind)}
    if name not in known:
        raise unknown_flag(kind, name, origin)
    wanted = type_of(known[name], getattr(kind(), name))
    parsed = from_text(value, wanted) if isinstance(value, str) else value
    if need := unmet_need(known[name], wanted, parsed):
        raise UserError(f"{origin}: {flag(name)} must be {need}, not {value!r}")
    return wanted(parsed)


def layer_of(kind: type[Config], values: dict[str, Any], origin: str) -> Layer:
    """The checked settings from one source. A later source overrides an earlier one."""
    layer = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        name = slowrun_names(kind).get(name, name)
        layer[name] = checked(kind, name, value, origin)
    if layer.get("depth"):
        layer = {"n_layer": layer["depth"], "n_embd": 64 * layer["depth"], **layer}
    return layer


def read_toml(path: Path) -> dict[str, Any]:
    raw = path.read_bytes()
    encoding = "utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        return tomllib.loads(raw.decode(encoding))
    except ValueError as error:
        raise UserError(f"{path} is not TOML in UTF-8: {error}") from None


# What these names meant in version 1, before the meta-gradient step.
OLD_RECIPES = {"tiny": "tiny_2026_07", "slow": "slow_2026_07"}


def has_old_recipes(run_dir: str) -> bool:
    """Whether version 1 began this run, which then keeps the recipe that it had."""
    saved = read_json(Path(run_dir, "config.json"))
    return saved.get("schema_version") == 1 or saved.get("old_recipes", False)


def shipped_recipes() -> dict[str, Path]:
    """Those beside this file, or under it if it is a copy at the top of a checkout."""
    here = Path(__file__).parent
    return {path.stem: path for path in sorted([*here.glob("train/recipes/*.toml"), *here.glob("recipes/*.toml")])}


def load_recipe(
    kind: type[Config], name: str, beside: Path = Path(), seen: tuple[Path, ...] = (), old: bool = False
) -> Layer:
    """A shipped recipe or a TOML file, over the one that it extends."""
    shipped = shipped_recipes()
    if old and OLD_RECIPES.get(name) in shipped:
        name = OLD_RECIPES[name]
    path = shipped.get(name, beside / os.path.expanduser(name)).resolve()
    if seen and not path.is_file():  # a shipped recipe that was given by its path extends its neighbours by name
        path = path.with_name(f"{path.name}.toml")
    if not path.is_file():
        if name == "tiny":  # a copy of this file needs nothing beside it
            return {}
        problem = f"there is no recipe {name!r}"
        if seen:
            problem = f"{seen[-1]}: {problem} to extend"
        raise UserError(f"{problem}: give a TOML file, or one of {', '.join(shipped) or 'tiny'}")
    if path in seen:
        raise UserError(f"{path} extends itself: remove its `extends` line")
    values = read_toml(path)
    if not values:
        raise UserError(f'the recipe {path} is empty: give it settings, or the line extends = "tiny"')
    base = {}
    if "extends" in values:
        base = load_recipe(kind, str(values.pop("extends")), path.parent, (*seen, path), old)
    if "cycle_epochs" in values and not hasattr(kind(), "cycle_epochs"):
        raise UserError(f"the recipe {path.stem} trains in cycles: use the job train_unlimited, or train/chain.py")
    return base | layer_of(kind, values, str(path))


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def make_parser(kind: type[Config]) -> Parser:
    parser = Parser(description=__doc__, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recipe", default=os.environ.get("SLOWRUN_RECIPE", "tiny"), help="a recipe's name or path")
    defaults = kind()
    for setting in fields(kind):
        name = setting.name
        default = getattr(defaults, name)
        spellings = [flag(name), *(flag(alias) for alias, target in slowrun_names(kind).items() if target == name)]
        note = f"{setting.metadata.get('help', '')} (default: {default!r})".replace("%", "%%")
        metavar = "|".join(map(str, setting.metadata.get("choices", "X")))
        if isinstance(default, bool):
            parser.add_argument(*spellings, dest=name, metavar=metavar, help=note, nargs="?", const="true")
            parser.add_argument(flag("no_" + name), dest=name, action="store_false", help=argparse.SUPPRESS)
        else:
            parser.add_argument(*spellings, dest=name, metavar=metavar, help=note)

    group = parser.add_argument_group("Slowrun's own flags", "Their epochs do not scale with --num-epochs.")
    for setting in fields(SlowrunFlags):
        if not hasattr(defaults, setting.name):
            metavar = "|".join(setting.metadata.get("choices", "X"))
            group.add_argument(flag(setting.name), metavar=metavar, help=setting.metadata["help"])
    return parser


def read_flags(argv: Sequence[str], kind: type[Config]) -> dict[str, Any]:
    """The flags that were given, still as text. They may be spelt with - or _."""
    words = [re.sub(r"^--[\w-]+", lambda found: found[0].replace("_", "-"), word) for word in argv]
    given, rest = make_parser(kind).parse_known_args(words)
    if rest and rest[0].startswith("--"):
        name = rest[0].removeprefix("--").partition("=")[0]
        raise unknown_flag(kind, name.replace("-", "_"), "command line")
    if rest:
        raise UserError(f"command line: {rest[0]!r} belongs to no flag (see --help)")
    return {name: value for name, value in vars(given).items() if value is not None}


def read_variables(kind: type[Config]) -> dict[str, str]:
    variables = {setting.name: f"SLOWRUN_{setting.name.upper()}" for setting in fields(kind)}
    return {name: os.environ[variable] for name, variable in variables.items() if variable in os.environ}


# Slowrun's scripts spell some settings differently. These are only other names:
SLOWRUN_NAMES = {
    "warmdown_ratio": "decay_part",
    "unembedding_lr": "head_lr",
    "mtp_weight": "mtp_block",
    "run": "run_name",
}


def slowrun_names(kind: type[Config]) -> dict[str, str]:
    """Those that an edit has not made fields of their own."""
    own = {setting.name for setting in fields(kind)}
    return {alias: target for alias, target in SLOWRUN_NAMES.items() if alias not in own}


@dataclass
class SlowrunFlags:
    """These are turned into Config's fields, which each help ends by naming. The defaults only give their types."""

    wd_phase1_epoch: float = opt(0.0, "weight decay starts to fall after this epoch; wd_knots")
    wd_phase2_epoch: float = opt(0.0, "it is lowest after this one; wd_knots")
    wd_mid: float = opt(0.0, "the weight decay there; wd_knots")
    wd_end: float = opt(0.0, "the weight decay at the end; wd_knots")
    swa_last_epochs: int = opt(0, "epochs of cosine cycles, and of the weight average; swa_epochs and average_epochs")
    iteration_schedule: str = opt("", "when recurrence begins; reuse_after", choices=("late-transition", "constant"))
    iteration_transition_ratio: float = opt(0.0, "the last part of the run, which has it; reuse_after", high=1)
    xsa_mode: str = opt("", "the layers with XSA; xsa and xsa_layers", choices=("all", "first6", "off"))
    mtp_predict: int = opt(1, "tokens scored on each position's logits; mtp_offsets", low=1, high=4)
    mtp_anneal_frac: float = opt(0.0, "the part of the run in which the extra ones fade; mtp_offsets", high=1)
    dupe_start_epoch: int = opt(1, "the first epoch with replay; reuse_after", low=1)
    dupe_layers_start: int = opt(0, "the first replayed layer; replay_start")
    dupe_layers_end: int = opt(1, "the layer after the last replayed one; replay_end", low=1)
    dupe_loops: int = opt(0, "extra runs of those layers; replay_count")
    logit_avg: int = opt(0, "last checkpoints whose probabilities are averaged; average and average_epochs")
    window_schedule: str = opt("", "epochs and windows, as in 1-6:256,768;7-22:768,2048; windows")


def in_schedule_epochs(cfg: Config, epochs: float) -> float:
    """Epochs of this run, as the same part of a run of schedule_epochs."""
    if cfg.tokens_per_parameter:
        raise UserError(
            "this run's length comes from --tokens-per-parameter, so a flag cannot count its epochs: "
            "add --tokens-per-parameter 0 --num-epochs N"
        )
    return round(epochs * cfg.schedule_epochs / cfg.num_epochs, 10)


def translate_weight_decay(cfg: Config, given: Layer) -> None:
    names = [name for name in given if name.startswith("wd_")]
    if not names:
        return
    if len(cfg.wd_knots) != 4 or not cfg.weight_decay:
        raise UserError(
            f"{flag(names[0])} moves one of tiny's four knots of weight decay, and this run has none such: "
            f"use --weight-decay and --wd-knots, now {json.dumps(cfg.wd_knots)}"
        )
    start, first, middle, end = cfg.wd_knots = copy.deepcopy(cfg.wd_knots)
    if "wd_phase1_epoch" in given:
        first[0] = in_schedule_epochs(cfg, given["wd_phase1_epoch"])
    if "wd_phase2_epoch" in given:
        middle[0] = in_schedule_epochs(cfg, given["wd_phase2_epoch"])
    if "wd_mid" in given:
        middle[1] = round(given["wd_mid"] / cfg.weight_decay, 10)
    if "wd_end" in given:
        end[1] = round(given["wd_end"] / cfg.weight_decay, 10)
    if first[0] > middle[0]:
        raise UserError("--wd-phase1-epoch comes after --wd-phase2-epoch: give both, in order")
    if middle[0] > end[0]:  # the run ends before the last phase
        cfg.wd_knots = [start, first, middle]


def translate_reuse(cfg: Config, given: Layer) -> None:
    if "iteration_transition_ratio" in given:
        cfg.reuse_after = round((1 - given["iteration_transition_ratio"]) * cfg.schedule_epochs, 10)
    if given.get("iteration_schedule") == "constant":
        cfg.reuse_after = 0.0
    if "dupe_start_epoch" in given:
        cfg.reuse_after = in_schedule_epochs(cfg, given["dupe_start_epoch"] - 1)
    if "dupe_loops" in given:
        cfg.replay_count = given["dupe_loops"] + 1
    if given.keys() & {"dupe_layers_start", "dupe_layers_end"}:
        start = given.get("dupe_layers_start", round(cfg.replay_start * cfg.n_layer))
        end = given.get("dupe_layers_end", round(cfg.replay_end * cfg.n_layer))
        if not start < end <= cfg.n_layer:
            raise UserError(
                f"layers {start} to {end} cannot be replayed: "
                f"give --dupe-layers-start below --dupe-layers-end, and that at most {cfg.n_layer}"
            )
        cfg.replay_start = start / cfg.n_layer
        cfg.replay_end = end / cfg.n_layer


def translate_offsets(cfg: Config, given: Layer) -> None:
    """The extra tokens fade in turn, the furthest first, in equal shares of the annealed part of the run."""
    if not given.keys() & {"mtp_predict", "mtp_anneal_frac"}:
        return
    extra = given.get("mtp_predict", 1 + len(cfg.mtp_offsets)) - 1
    annealed = given.get("mtp_anneal_frac", max((end for _, _, end in cfg.mtp_offsets), default=0.66))
    cfg.mtp_offsets = []
    for ahead in range(1, extra + 1):
        turn = extra - ahead
        start, end = (round(annealed * edge / extra, 10) for edge in (turn, turn + 1))
        cfg.mtp_offsets.append([0.5**ahead, start, end])


def translate_averages(cfg: Config, given: Layer) -> None:
    if "swa_last_epochs" in given:
        cfg.swa_epochs = in_schedule_epochs(cfg, given["swa_last_epochs"])
        if cfg.average == "weights":
            cfg.average_epochs = cfg.swa_epochs
    if given.get("logit_avg"):
        cfg.average = "probabilities"
        cfg.average_epochs = in_schedule_epochs(cfg, given["logit_avg"])
    elif "logit_avg" in given and cfg.average == "probabilities":
        cfg.average = "none"


def translate_windows(cfg: Config, schedule: str) -> None:
    cfg.windows = []
    next_epoch = 1
    for stage in schedule.replace(" ", "").strip(";").split(";"):
        found = re.fullmatch(r"(\d+)-(\d+):(\d+),(\d+)", stage)
        first, last, short, long = map(int, found.groups()) if found else (0, 0, 0, 0)
        if not (next_epoch == first <= last and 0 < short <= long <= cfg.seq_len):
            raise UserError(
                f"--window-schedule has {stage!r}: give FIRST-LAST:SHORT,LONG for each range of epochs from 1 on, "
                f'with windows of at most {cfg.seq_len}, as in "1-6:256,768;7-22:768,2048"'
            )
        cfg.windows.append([in_schedule_epochs(cfg, first - 1), short / cfg.seq_len, long / cfg.seq_len])
        next_epoch = last + 1


def translate(cfg: Config, given: Layer) -> None:
    """Set the fields that Slowrun's flags stand for."""
    translate_weight_decay(cfg, given)
    translate_reuse(cfg, given)
    translate_offsets(cfg, given)
    translate_averages(cfg, given)
    if "window_schedule" in given:
        translate_windows(cfg, given["window_schedule"])
    if "xsa_mode" in given:
        cfg.xsa = given["xsa_mode"] != "off"
        cfg.xsa_layers = 6 if given["xsa_mode"] == "first6" else 0


def refuse_idle_flags(cfg: Config, given: Iterable[str]) -> None:
    """Refuse a flag that would do nothing, unless what it tunes was turned off on purpose beside it."""
    given = list(given)
    recurs = cfg.reuse == "recurrence"
    # The flags, whether they would act, the flags that turn them off, and what to use.
    needs = [
        ("num_iterations", recurs, "reuse", "--reuse recurrence, or --max-train-steps for the run's length"),
        ("min_iterations|iteration_.*", recurs, "reuse", "--reuse recurrence"),
        ("dupe_.*", cfg.reuse == "replay", "reuse", "--reuse replay, or the --iteration flags"),
        ("update_ema_every|ema_decay_per_epoch", cfg.ema or not cfg.update_ema_every, "ema", "--ema"),
        ("logit_avg_(mode|dir)", cfg.average == "probabilities" or cfg.eval_logit_avg, "logit_avg", "--logit-avg N"),
        ("mtp_anneal_frac", bool(cfg.mtp_offsets), "mtp_predict", "--mtp-predict N, or --mtp-weight"),
        ("mg_(?!every).*", cfg.mg_every > 0, "mg_every", "--mg-every 1"),
    ]
    for pattern, acts, switch, instead in needs:
        for name in given:
            if re.fullmatch(pattern, name) and not acts and switch not in given:
                raise UserError(f"{flag(name)} would do nothing with this recipe: use {instead}")


@overload
def parse_config(argv: Sequence[str]) -> tuple[Config, Layer]: ...
@overload
def parse_config(argv: Sequence[str], kind: type[AnyConfig], old: bool | None = None) -> tuple[AnyConfig, Layer]: ...
def parse_config(argv: Sequence[str], kind: type[Config] = Config, old: bool | None = None) -> tuple[Config, Layer]:
    """The config, and the recipe under it. Flags beat SLOWRUN_<FIELD> variables, which beat the recipe.

    `old` takes the recipes as version 1 had them. By default, the run folder says whether to.
    """
    flags = read_flags(argv, kind)
    recipe_name = flags.pop("recipe")
    own = {setting.name for setting in fields(kind)}
    slowrun = {name: checked(SlowrunFlags, name, flags[name], "command line") for name in flags if name not in own}
    chosen = layer_of(kind, read_variables(kind), "environment")
    chosen |= layer_of(kind, {name: text for name, text in flags.items() if name in own}, "command line")

    recipe = load_recipe(kind, recipe_name, old=bool(old))
    if old:
        recipe = {"mg_every": 0} | recipe
    cfg = kind(**recipe | chosen)
    if "run_name" in flags and "run_dir" not in recipe | chosen:
        cfg.run_dir = f"runs/{cfg.run_name}"
    if old is None and has_old_recipes(cfg.run_dir):
        return parse_config(argv, kind, old=True)

    for pattern, instead in getattr(kind, "IDLE_FLAGS", {}).items():
        if idle := [name for name in flags if re.fullmatch(pattern, name)]:
            raise UserError(f"{flag(idle[0])} would do nothing in this program: use {instead}")
    translate(cfg, slowrun)
    cfg.resolve()
    refuse_idle_flags(cfg, flags)
    return cfg, recipe


# ---------------------------------------------------------------------------------------------------------------------
# 2.2 Token files

PREPARE = "bash submit.sh prepare_data"
TOKENIZERS = {"bytes": (257, 256), "gpt2": (50257, 50256), "llama3": (128256, 128000)}  # vocabulary, BOS
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
OFFICIAL_FILES = (  # SHA-256 of Slowrun's training and validation files, in the current layout and the old one
    (
        "36e7c95c1e7f6ed952fb002d76a03044e8617fea7e696a68d7dc1ce78465dcaf",
        "6868ed375b289a89c72c2f9df1ecbdcff700c4b9478ca806435d2dbfad8573b1",
    ),
    (
        "e7e089aedbccb6865ce76c78453fa473c823969846fccd4000f5f13aef54e70e",
        "80e7e430d3a7d10892c2ff32579370c5b65fbe833579d7ea5d55cbd0504c8462",
    ),
)
SUFFIXES = (".bin", ".ds", ".idx", ".npy", ".pt")
# Arrays that trainers keep beside their tokens: the index maps of GPT-NeoX and Megatron, offsets and loss masks.
NOT_TOKENS = r"indexmap|[-_.](idx|index|indices|offsets|lengths|lens|masks?|doc_starts)\.(npy|bin|pt)$"
TOKENIZER_FILES = ("tokenizer.json", "token_bytes.json")  # prepare_data writes them for all but gpt2 and bytes
SPLITS = {
    "train": "train",
    "test": "test",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "eval": "val",
    "dev": "val",
}
SCAN_LIMIT = 2**28  # a larger corpus is not read through: it is sampled for checks, and shuffled by rows alone
GPT2_VOCABULARY = "6c7ea1a7e38e3a7f062df639a5b80947f075ffe6"  # the name of its vocab.json in tiktoken's cache


class File(Protocol):
    """A file on this disk, or an object on S3."""

    @property
    def name(self) -> str: ...
    @property
    def size(self) -> int: ...
    def read(self, offset: int, count: int) -> bytes: ...


@functools.lru_cache(maxsize=128)  # each map holds a file descriptor
def mapped(file: LocalFile) -> mmap.mmap:
    with open(file.name, "rb") as handle:
        view = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ)
    view.madvise(mmap.MADV_RANDOM)
    return view


class LocalFile:
    PAGE = 2**21  # a huge page

    def __init__(self, name: str) -> None:
        self.name = name
        self.size = os.path.getsize(name)

    def read(self, offset: int, count: int) -> bytes:
        if offset >= self.size:
            return b""
        view = mapped(self)
        data = view[offset : offset + count]
        # Give the pages back, or all that was ever read would count as this process's memory.
        start = offset - offset % self.PAGE
        view.madvise(mmap.MADV_DONTNEED, start, round_up(offset + count, self.PAGE) - start)
        return data


class Shard(NamedTuple):
    """One file's tokens."""

    name: str
    length: int
    read: Callable[[int, int], np.ndarray]  # from, to


def damaged(name: str, why: str) -> UserError:
    return UserError(f"{name} is damaged or cut short: {why}. Copy it again, or remove its folder and run: {PREPARE}")


def array_shard(file: File, dtype: Any, offset: int, length: int) -> Shard:
    """`length` tokens that fill a file from `offset` on."""
    kind = np.dtype(dtype)
    if kind.kind not in "iu":
        raise UserError(f"{file.name} holds {kind} values, not token ids. Make tokens from text with: {PREPARE}")
    size = offset + length * kind.itemsize
    if length < 0 or size != file.size:
        raise damaged(file.name, f"{length:,} tokens take {size:,} bytes, not {file.size:,}")

    def read(start: int, stop: int) -> np.ndarray:
        raw = file.read(offset + start * kind.itemsize, (stop - start) * kind.itemsize)
        return np.frombuffer(raw, kind)

    return Shard(file.name, length, read)


def unshuffle_old_layout(saved: dict[str, Any], split: str) -> np.ndarray:
    """Slowrun's old files hold rows that were shuffled with a seed that is not stored."""
    chunks = []
    for chunk, count in zip(saved["chunks"], saved["valid_counts"], strict=True):
        chunks.append(chunk.numpy().reshape(-1, saved["sequence_size"])[:count])
    rows = np.concatenate(chunks)
    seeds = (42, 43) if split == "val" else (43, 42)
    orders = [np.argsort(np.random.RandomState(seed).permutation(len(rows))) for seed in seeds]
    starting_with_bos = [order for order in orders if int(rows[order[0], 0]) in (256, 50256)]
    order = (starting_with_bos or orders)[0]
    return rows[order].ravel()


def torch_shard(file: File) -> Shard:
    """Either of Slowrun's layouts, or a bare tensor."""
    if not isinstance(file, LocalFile):
        raise UserError(f"{file.name}: .pt files do not stream. Write shards with: DATA_FORMAT=llmc {PREPARE}")
    try:
        saved = torch.load(file.name, map_location="cpu", weights_only=True, mmap=file.read(0, 2) == b"PK")
        if not isinstance(saved, dict):
            tokens = saved.numpy().ravel()
        elif "chunks" in saved:
            tokens = unshuffle_old_layout(saved, split_of(file.name))
        else:
            tokens = saved["tokens"].numpy().ravel()
    except Exception:  # a bad archive can raise nearly anything
        raise damaged(file.name, "it holds neither Slowrun's data nor a tensor (objects are never unpickled)") from None
    if tokens.dtype.kind not in "iu":
        raise UserError(f"{file.name} holds {tokens.dtype} values, not token ids. Make tokens with: {PREPARE}")
    return Shard(file.name, len(tokens), lambda start, stop: tokens[start:stop])


def megatron_shard(file: File, index: File) -> Shard:
    """The index holds a header, then each sequence's length, each one's byte offset, and the documents' bounds."""
    header = struct.Struct("<9sQBQQ")
    magic, version, code, sequences, documents = header.unpack(index.read(0, header.size).ljust(header.size, b"\0"))
    if magic != b"MMIDIDX\0\0" or version != 1 or code not in MEGATRON_DTYPES or not sequences:
        raise damaged(index.name, "its header is not that of a Megatron index of token ids")
    lengths_end = header.size + 4 * sequences
    offsets_end = lengths_end + 8 * sequences
    size = offsets_end + 8 * documents
    if index.size not in (size, size + sequences):  # a multimodal index has one more byte per sequence
        raise damaged(index.name, f"its header calls for {size:,} bytes, not {index.size:,}")
    (last_length,) = struct.unpack("<i", index.read(lengths_end - 4, 4))
    (last_offset,) = struct.unpack("<q", index.read(offsets_end - 8, 8))
    dtype = np.dtype(MEGATRON_DTYPES[code])
    return array_shard(file, dtype, 0, last_offset // dtype.itemsize + last_length)


def numpy_shard(file: File, head: bytes) -> Shard:
    stream = io.BytesIO(head)
    try:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, by_column, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, by_column, dtype = np.lib.format.read_array_header_2_0(stream)
    except Exception:
        raise damaged(file.name, "its .npy header cannot be read") from None
    if by_column:
        raise UserError(f"{file.name} is in Fortran order: save numpy.ascontiguousarray of it instead")
    return array_shard(file, dtype, stream.tell(), math.prod(shape))


def packed_shard(file: File, head: bytes) -> Shard:
    """Lit-GPT's and TinyLlama's packed files: seven letters, then a version, a type code and the count."""
    header = struct.Struct("<7sQBQ")
    _, version, code, count = header.unpack(head[: header.size].ljust(header.size, b"\0"))
    if version != 1 or code not in MEGATRON_DTYPES:
        raise damaged(file.name, "its LITPKDS header has an unknown version or type")
    return array_shard(file, MEGATRON_DTYPES[code], header.size, count)


def datatrove_shard(file: File, metadata: File) -> Shard:
    """The file is bare tokens. Its metadata starts with the lines TOKENIZER|BYTES_PER_TOKEN and COUNT."""
    found = re.match(rb".*\|([24])\r?\n(\d+)", metadata.read(0, 4096))
    if not found:  # older versions give no size
        return open_shard(file)
    return array_shard(file, f"<u{int(found[1])}", 0, int(found[2]))


def bare_shard(file: File, head: bytes) -> Shard:
    """Without a header, only their empty high bytes show that ids are wider than 16 bits."""
    for width in (8, 4):
        ids = np.frombuffer(head, f"<u{width}", len(head) // width)
        if len(ids) >= 64 and ids.max() < 2**18 and (ids % 2**16).max() > 16:
            return array_shard(file, ids.dtype, 0, ceil_div(file.size, width))
    return array_shard(file, "<u2", 0, ceil_div(file.size, 2))


def holds_text(name: str, head: bytes) -> bool:
    if re.search(r"\.(txt|md|jsonl?|[ct]sv|parquet|gz|bz2|xz|zst)$", name):
        return True
    if head.startswith((b"\xff\xfe", b"\xfe\xff", b"\x1f\x8b\x08", b"PAR1", b"\x28\xb5\x2f\xfd")):
        return True  # UTF-16, gzip, Parquet or zstd
    return bool(head) and not re.search(rb"[\0-\x08\x0e-\x1a]", head)  # token ids have control bytes


def open_shard(file: File, index: File | None = None) -> Shard:
    """The tokens of one file, whose format is told from its content."""
    if index:
        return megatron_shard(file, index)
    head = file.read(0, 4096)
    if head.startswith((b"PK\3\4", b"\x80\2\x8a\n")):  # torch.save's zip file, or its older format
        return torch_shard(file)
    if head.startswith(b"\x93NUMPY"):
        return numpy_shard(file, head)
    if head.startswith(b"LITPKDS"):
        return packed_shard(file, head)

    magic, version, count = struct.unpack("<3i", head[:12].ljust(12, b"\0"))
    if (magic, version) in LLMC_DTYPES:
        return array_shard(file, LLMC_DTYPES[magic, version], 1024, count)
    padded_like_llmc = any(head[1024:]) and not any(head[16:1024])
    if magic in (20240520, 20240801) or padded_like_llmc:
        raise damaged(file.name, "its llm.c header has an unknown magic number or version")

    if holds_text(file.name, head):
        raise UserError(f"{file.name} holds text, not tokens. Tokenize it with: DATA_SOURCE={file.name} {PREPARE}")
    # Dolma's .npy files are bare arrays. One with the remains of a header, or too short for one, is something else.
    broken_numpy = file.name.endswith(".npy") and (len(head) < 128 or re.search(rb"descr|shape", head[:128]))
    if not head or broken_numpy or file.name.endswith((".pt", ".idx")):
        raise damaged(file.name, "it does not start as such a file does")
    return bare_shard(file, head)


def split_of(name: str, by_folder: bool = False) -> str:
    """train, val or test, by the last such word in a file's name, or else by its folder's name."""
    *folders, base = name.lower().split("/")
    words = re.findall("[a-z]+", base)
    if by_folder:
        words = folders[-1:] + words
    splits = [SPLITS[word] for word in words if word in SPLITS]
    return splits[-1] if splits else "train"


def natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def find_local_files(spec: str) -> tuple[list[str], dict[str, File]]:
    if os.path.isfile(spec):
        names = [spec]
    elif os.path.isdir(spec):
        names = glob.glob(f"{glob.escape(spec)}/*")
        if not any(name.endswith(SUFFIXES) for name in names):
            names = [name for split in SPLITS for name in glob.glob(f"{glob.escape(spec)}/{split}/*")]
    else:
        names = glob.glob(spec, recursive=True) or glob.glob(spec + ".bin")
    near: dict[str, File] = {}
    for folder in {os.path.dirname(name) for name in names}:
        near |= {str(path): LocalFile(str(path)) for path in Path(folder).iterdir() if path.is_file()}
    return names, near


def find_remote_files(spec: str) -> tuple[list[str], dict[str, File]]:
    try:
        import s3_files
    except ImportError as error:
        raise UserError(
            f"s3:// data needs boto3 and train/s3_files.py ({error}): EXTRAS=s3 bash setup_env.sh"
        ) from None
    return s3_files.find(spec)


def holds_tokens(name: str, near: dict[str, File]) -> bool:
    """Whether a file that a folder or glob offers is one of tokens, as far as its name and its neighbours say."""
    if not name.endswith(SUFFIXES) or re.search(NOT_TOKENS, os.path.basename(name)):
        return False
    if name.endswith("_unshuffled.ds"):  # datatrove's first copy of the same tokens
        return name.removesuffix("unshuffled.ds") + "shuffled.ds" not in near
    return True


def find_files(spec: str) -> tuple[list[File], dict[str, File]]:
    """The token files that a file, folder, glob or Megatron prefix stands for, and every file beside them."""
    if spec.startswith("s3://"):
        names, near = find_remote_files(spec)
    elif "://" in spec:
        raise UserError(f"{spec} is no path or s3:// address. Other stores are reached with AWS_ENDPOINT_URL")
    else:
        spec = os.path.abspath(os.path.expanduser(spec))
        names, near = find_local_files(spec)
    if names != [spec]:  # a file that is named in full may have any ending
        names = [name for name in names if holds_tokens(name, near)]
        if any(name.endswith(".idx") for name in names):  # beside Megatron's pairs, NumPy files are its caches
            names = [name for name in names if not name.endswith(".npy")]
    unique = {re.sub(r"\.idx$", ".bin", name) for name in names}
    if absent := sorted(unique - set(near)):
        raise UserError(f"{absent[0]} is missing: a Megatron .idx needs its .bin beside it")
    if not unique:
        raise MissingData(f"there are no token files at {spec}. Make them with: {PREPARE}")
    return [near[name] for name in sorted(unique, key=natural_order)], near


class Readers:
    """Threads that start at their first use. On S3, each header and each row is a round trip."""

    @functools.cached_property
    def pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(16)

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        return self.pool.map(function, items)


READERS = Readers()


class Corpus:
    """Shards laid end to end, or a stretch of them."""

    def __init__(self, shards: list[Shard], start: int = 0, stop: int | None = None) -> None:
        self.shards = shards
        self.edges = [0, *itertools.accumulate(shard.length for shard in shards)]
        self.start = start
        self.length = (self.edges[-1] if stop is None else stop) - start
        self.remote = shards[0].name.startswith("s3://")

    def part(self, start: int, stop: int) -> Corpus:
        return Corpus(self.shards, self.start + start, self.start + stop)

    def read(self, start: int, stop: int) -> np.ndarray:
        at = self.start + start
        end = self.start + min(stop, self.length)
        pieces = []
        while at < end:
            index = bisect.bisect_right(self.edges, at) - 1
            first = self.edges[index]
            until = min(end, self.edges[index + 1])
            pieces.append(self.shards[index].read(at - first, until - first))
            at = until
        if len(pieces) == 1:
            return pieces[0]
        return np.concatenate(pieces or [np.empty(0, np.uint16)])

    def read_many(self, spans: Iterable[tuple[int, int]]) -> list[np.ndarray]:
        if self.remote:
            return list(READERS.map(lambda span: self.read(*span), spans))
        return [self.read(*span) for span in spans]

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """All the tokens, a few million at a time, each block with its position."""
        for at in range(0, self.length, 2**22):
            yield at, self.read(at, at + 2**22)

    def next_document(self, at: int, bos: int, within: int) -> int:
        """The first document start from `at` on; `at` itself if there is none that near."""
        found = np.flatnonzero(self.read(at, at + min(within, 2**21)) == bos)
        return at + int(found[0]) if len(found) else at

    def filler(self) -> tuple[float, int]:
        """The share of evenly spaced samples that repeat one id throughout, and that id."""
        size = 256
        if self.length < size:
            return 0.0, 0
        places = np.linspace(0, self.length - size, 8 if self.remote else 200).astype(int).tolist()
        samples = self.read_many((at, at + size) for at in places)
        repeated = [int(sample[0]) for sample in samples if (sample == sample[0]).all()]
        return len(repeated) / len(samples), max(repeated, key=repeated.count, default=0)

    def survey(self) -> dict[str, Any]:
        """Length, digest and range of ids: of all the tokens where that is quick, else of evenly spaced samples."""
        blocks: Iterable[np.ndarray]
        if self.length <= SCAN_LIMIT and not self.remote:
            key = "sha256"
            blocks = (block for _, block in self.blocks())
        else:
            key = "sample_sha256"
            places = np.linspace(0, max(self.length - 4096, 0), 4 if self.remote else 256).astype(int).tolist()
            blocks = self.read_many((at, at + 4096) for at in places)
        digest = hashlib.sha256()
        low = high = 0
        for block in filter(len, blocks):
            low = min(low, int(block.min()))
            high = max(high, int(block.max()))
            digest.update(np.ascontiguousarray(block, "<u2" if high < 2**16 else "<u4").data)
        return {"tokens": self.length, key: digest.hexdigest(), "ids": [low, high]}


def sha256_of(path: str | Path) -> str:
    with open(path, "rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()


class Data:
    """The training and validation tokens, and what is known about them."""

    def __init__(self, cfg: Config) -> None:
        if not cfg.input_bin:
            raise UserError(f"give --input-bin a token file or folder. Make one with: {PREPARE}")
        self.notes: list[str] = []
        self.near: dict[str, File] = {}
        self.files = self.sort_files(cfg)
        self.folder = os.path.dirname(self.files["train"][0].name)
        self.manifest = self.read_manifest(self.files["train"])

        self.train = self.open(self.files["train"])
        surveys = {"train": self.train.survey()}
        if self.files["val"]:
            self.val = self.open(self.files["val"])
            surveys["val"] = self.val.survey()
        self.identify(cfg, surveys)
        if not self.files["val"]:
            self.hold_out_validation(cfg)
        official = self.official()
        if cfg.mixture_rows:
            self.hold_out_for_mixture(cfg)
        self.warnings = list(self.find_filler())
        self.facts: dict[str, Any] = {
            "surveys": surveys,
            "manifest": self.manifest,
            "official": official,
            "warnings": self.warnings,
        }

    @property
    def left_out(self) -> list[str]:
        """The files beside the tokens that might have been taken for tokens, and are not used."""
        used = {file.name for files in self.files.values() for file in files}
        used |= {name.removesuffix(".bin") + ".idx" for name in used}
        return sorted(name for name in self.near if name.endswith(SUFFIXES) and name not in used)

    def find_filler(self) -> Iterator[str]:
        for split, corpus in (("training", self.train), ("validation", self.val)):
            share, token = corpus.filler()
            if share >= 0.05:
                yield (
                    f"about {share:.0%} of the {split} tokens are long runs of id {token}, as padding or a preparation "
                    "that was cut short leaves. They make the loss look lower than it is: make the data again"
                )

    def find(self, spec: str) -> list[File]:
        files, near = find_files(spec)
        self.near |= near
        return files

    def sort_files(self, cfg: Config) -> dict[str, list[File]]:
        """The training files and the validation files."""
        files = self.find(cfg.input_bin)
        by_folder = len({os.path.dirname(file.name) for file in files}) > 1
        splits: dict[str, list[File]] = {"train": [], "val": [], "test": []}
        for file in files:
            split = split_of(file.name, by_folder) if len(files) > 1 else "train"
            splits[split].append(file)
        if splits["test"] and splits["train"]:
            self.notes.append(f"test files are left out: {', '.join(file.name for file in splits['test'][:3])}")

        val = splits["val"]
        if cfg.input_val_bin:
            given = self.find(cfg.input_val_bin)
            val = [file for file in given if split_of(file.name) == "val"] or given
        val_names = {file.name for file in val}
        train = [file for file in splits["train"] or splits["test"] if file.name not in val_names]
        if not train:
            raise UserError(f"{cfg.input_bin} holds only validation files: give --input-bin the training files")
        return {"train": train, "val": val}

    def open(self, files: list[File]) -> Corpus:
        def open_one(file: File) -> Shard:
            if file.name.endswith(".ds") and f"{file.name}.metadata" in self.near:
                return datatrove_shard(file, self.near[f"{file.name}.metadata"])
            return open_shard(file, self.near.get(file.name[:-4] + ".idx"))

        return Corpus(list(READERS.map(open_one, files)))

    def hold_out_validation(self, cfg: Config) -> None:
        whole = self.train
        size = min(cfg.eval_tokens, whole.length // 10)
        cut = whole.next_document(whole.length - size, self.bos, size // 2)
        self.train = whole.part(0, cut)
        self.val = whole.part(cut, whole.length)
        self.notes.append(f"no validation files: the last {self.val.length:,} tokens are held out")

    def hold_out_for_mixture(self, cfg: Config) -> None:
        """The last training tokens. The document that the cut would divide is not trained on either."""
        whole = self.train
        size = cfg.mixture_rows * (cfg.seq_len + 1)
        if size > whole.length // 4:
            most = whole.length // 4 // (cfg.seq_len + 1)
            raise UserError(f"--mixture-rows {cfg.mixture_rows} is over a quarter of the data: use at most {most}")
        cut = whole.length - size
        reach = min(cut, 3 * size, 2**21)
        starts = np.flatnonzero(whole.read(cut - reach, cut + 1) == self.bos)
        self.held = whole.part(cut, whole.length)
        self.train = whole.part(0, cut - reach + int(starts[-1]) if len(starts) else cut)

    def read_json(self, name: str) -> Any:
        """The content of a file beside the tokens; None if there is no such file."""
        if name not in self.near:
            return None
        file = self.near[name]
        try:
            return json.loads(file.read(0, file.size))
        except ValueError:
            raise damaged(name, "it is not JSON") from None

    def read_manifest(self, files: list[File]) -> dict[str, Any] | None:
        """The manifest that prepare_data left beside these files, if it speaks of them."""
        folder = os.path.dirname(files[0].name)
        manifest = self.read_json(f"{folder}/manifest.json")
        work = f"{folder}/.prepare"
        if manifest is None and (os.path.exists(f"{work}/publishing.json") or work in self.near):
            raise MissingData(f"the data in {folder} is unfinished. Finish it with: {PREPARE}")
        if not isinstance(manifest, dict) or manifest.get("format") != "slowrun-playbook-data":
            return None
        if not manifest.keys() >= {"files", "splits", "source", "tokenizer", "vocab_size", "bos_id"}:
            raise damaged(f"{folder}/manifest.json", "some of its keys are missing")

        listed = {f"{folder}/{name}": entry for name, entry in manifest["files"].items()}
        beside = [file.name for file in files if os.path.dirname(file.name) == folder]
        strays = [name for name in beside if name not in listed]
        if strays and strays != beside:
            raise UserError(f"{strays[0]} is not part of the data that was prepared in {folder}: move it away")
        if any(file.name not in listed for file in files):
            return None
        for name, entry in listed.items():
            if name not in self.near or self.near[name].size != entry["bytes"]:
                raise damaged(name, f"its manifest calls for {entry['bytes']:,} bytes")
        return manifest

    def identify(self, cfg: Config, surveys: dict[str, Any]) -> None:
        """Settle the tokenizer, the vocabulary and the BOS id, and check the tokens against them."""
        if self.manifest:
            self.tokenizer: str = self.manifest["tokenizer"]
            self.vocab: int = self.manifest["vocab_size"]
            self.bos: int = self.manifest["bos_id"]
        else:
            self.guess_tokenizer(max(survey["ids"][1] for survey in surveys.values()))
        self.vocab = cfg.vocab_size or self.vocab
        for split, survey in surveys.items():
            self.check_against_manifest(split, survey)
            low, high = survey["ids"]
            if low < 0:
                raise self.outside(low, getattr(self, split))
            if high >= self.vocab:
                raise self.outside(high, getattr(self, split))

    def guess_tokenizer(self, highest: int) -> None:
        """The smallest known vocabulary that holds the ids. The tokenizer is named only if its BOS is the highest."""
        if self.files["train"][0].read(0, 4) == struct.pack("<i", 20240801):
            name = "llama3"
        elif highest <= 256:
            name = "bytes"
        else:
            name = "gpt2"
        self.vocab, self.bos = TOKENIZERS[name]
        self.tokenizer = name if highest == self.bos or name == "llama3" else "unknown"

    def check_against_manifest(self, split: str, survey: dict[str, Any]) -> None:
        manifest = self.read_manifest(self.files[split])
        if not manifest:
            return
        name = self.files[split][0].name
        recorded = manifest["splits"][split_of(name)]
        comparable = survey["tokens"] == recorded["tokens"] and "sha256" in survey
        if comparable and survey["sha256"] != recorded["sha256"]:
            raise damaged(name, "the tokens are not those that its manifest records")
        if len({manifest["tokenizer"], self.tokenizer} - {"unknown"}) > 1:
            raise UserError(
                f"{name} holds {manifest['tokenizer']} tokens, and the training files {self.tokenizer} tokens: "
                "give --input-val-bin data of the same tokenizer"
            )

    def outside(self, token: int, corpus: Corpus) -> UserError:
        return UserError(
            f"token {token} in {os.path.dirname(corpus.shards[0].name)} is outside the vocabulary of {self.vocab}. "
            f"Give your tokenizer's size as --vocab-size, or make the data again with: {PREPARE}"
        )

    def official(self) -> bool:
        """Whether these are Slowrun's published files."""
        names = [file.name for file in self.files["train"] + self.files["val"]]
        plausible = len(names) == 2 and names[0].endswith(".pt") and 99e6 < self.train.length <= 1e8
        return plausible and tuple(map(sha256_of, names)) in OFFICIAL_FILES

    def gpt2_token_bytes(self) -> list[int]:
        """Its vocab.json spells a token with one character per byte."""
        ids = self.read_json(f"{self.folder}/vocab.json")
        cached = Path(os.environ.get("TIKTOKEN_CACHE_DIR", "/nonexistent"), GPT2_VOCABULARY)
        if not ids and cached.exists():
            ids = json.loads(cached.read_bytes())
        tokens = sorted(ids or {}, key=lambda token: ids[token])
        return [len(token) for token in tokens[: self.bos]]

    def tokenizer_files(self) -> dict[str, bytes]:
        """By name, what the data's folder holds of its tokenizer."""
        listed = self.manifest["files"] if self.manifest else {}
        files = {name: self.near[f"{self.folder}/{name}"] for name in TOKENIZER_FILES if name in listed}
        return {name: file.read(0, file.size) for name, file in files.items()}

    def token_bytes(self) -> Tensor | None:
        """Each token's length in bytes, 0 for BOS; None where the tokenizer is unknown."""
        lengths = []
        if self.tokenizer == "bytes":
            lengths = [1] * 256
        elif self.tokenizer == "gpt2":
            lengths = self.gpt2_token_bytes()
        elif self.manifest:
            lengths = self.read_json(f"{self.folder}/token_bytes.json")
        if not lengths:
            return None
        return torch.tensor(lengths + [0] * (self.vocab - len(lengths)))


# ---------------------------------------------------------------------------------------------------------------------
# 2.3 Batches


def row_multiple(cfg: Config) -> int:
    return math.gcd(cfg.row_multiple, cfg.batch_rows)


def epoch_rows(cfg: Config, tokens: int) -> int:
    """Rows per epoch. The records drop a remainder that depends on their batch; ours is theirs at any world size."""
    rows = tokens // (cfg.seq_len + 1)
    if rows < cfg.batch_rows:
        raise UserError(
            f"{tokens:,} training tokens make {rows} rows of {cfg.seq_len}, and one step takes {cfg.batch_rows}: "
            "lower --total-batch-size or --seq-len, or prepare more data"
        )
    return rows - rows % row_multiple(cfg)


def validation_rows(cfg: Config, tokens: int) -> np.ndarray:
    """Which rows of the validation tokens are scored: the same as in the records."""
    rows = tokens // (cfg.seq_len + 1)
    if not rows:
        raise UserError(f"{tokens:,} validation tokens make no row of {cfg.seq_len}: lower --seq-len or prepare more")
    count = min(rows, max(1, cfg.eval_tokens // cfg.seq_len))
    if count >= row_multiple(cfg):
        count -= count % row_multiple(cfg)
    return np.random.RandomState(42).permutation(rows)[:count]


def permutation(count: int, seed: int) -> np.ndarray:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed)).numpy()


def row_shuffle(count: int, seed: int) -> Callable[[int], int]:
    """A permutation of range(count), as a function."""
    if count <= 2**23:
        return permutation(count, seed).item
    # A table would be too large. Any stride that shares no factor with the count visits each row once.
    stride = int(count * np.random.RandomState(seed % 2**32).uniform(0.3, 0.7))
    while math.gcd(stride, count) != 1:
        stride += 1
    return lambda index: (index + 1) * stride % count


class Loader:
    """Maps a position in the endless stream of training rows to its tokens, so a resume needs only the step.

    Each epoch from `first_shuffle` on shuffles the documents of the one before, cuts rows, and shuffles those.
    """

    def __init__(self, cfg: Config, data: Data, first_shuffle: int = 2, seed: int = 0) -> None:
        self.data = data
        self.corpus = data.train
        self.width = cfg.seq_len + 1
        self.per_epoch = epoch_rows(cfg, data.train.length)
        self.first_shuffle = first_shuffle
        self.shuffles_documents = cfg.doc_shuffle and data.train.length <= SCAN_LIMIT
        self.seed = seed
        self.epoch = 0  # the one that `order`, `ends` and `row_at` describe; they count from 1

    @functools.cached_property
    def documents(self) -> np.ndarray:
        """[start, length] of each document."""
        found = [at + np.flatnonzero(block == self.data.bos) for at, block in self.corpus.blocks()]
        starts = np.union1d([0], np.concatenate(found))
        return np.stack([starts, np.diff(starts, append=self.corpus.length)], axis=1)

    def document_order(self, epoch: int) -> np.ndarray:
        if epoch < self.first_shuffle or not self.shuffles_documents:
            return np.array([[0, self.corpus.length]])  # as they are, they may as well be one
        if self.first_shuffle <= self.epoch < epoch:  # go on from the epoch at hand
            order = self.order
            first = self.epoch + 1
        else:
            order = self.documents
            first = self.first_shuffle
        for shuffle in range(first, epoch + 1):
            order = order[permutation(len(order), self.seed + shuffle)]
        return order

    def enter(self, epoch: int) -> None:
        self.order: np.ndarray = self.document_order(epoch)
        self.ends = np.cumsum(self.order[:, 1])
        self.row_at = row_shuffle(self.corpus.length // self.width, self.seed + 1000 + epoch)
        self.epoch = epoch

    def spans(self, position: int) -> Iterator[tuple[int, int]]:
        """The stretches of the corpus that make up a row: one for each document in it."""
        epochs_done, index = divmod(position, self.per_epoch)
        if self.epoch != epochs_done + 1:
            self.enter(epochs_done + 1)
        at = self.row_at(index) * self.width  # among the shuffled documents
        end = at + self.width
        document = int(self.ends.searchsorted(at, side="right"))
        while at < end:
            start, length = self.order[document].tolist()
            unread = int(self.ends[document]) - at
            take = min(end - at, unread)
            first = start + length - unread
            yield first, first + take
            at += take
            document += 1

    def tensor(self, corpus: Corpus, spans: Iterable[tuple[int, int]]) -> Tensor:
        pieces = [np.empty(0, np.int64), *corpus.read_many(spans)]
        tokens = np.concatenate(pieces, dtype=np.int64, casting="unsafe")
        wrong = tokens[(tokens < 0) | (tokens >= self.data.vocab)]
        if len(wrong):
            raise self.data.outside(int(wrong[0]), corpus)
        return torch.from_numpy(tokens).view(-1, self.width)

    def rows(self, positions: Iterable[int]) -> Tensor:
        """Training rows, [len(positions), T + 1]."""
        return self.tensor(self.corpus, [span for position in positions for span in self.spans(position)])

    def plain_rows(self, corpus: Corpus, indices: Iterable[int]) -> Tensor:
        """Rows of any corpus, cut as it stands."""
        return self.tensor(corpus, [(i * self.width, (i + 1) * self.width) for i in indices])


def prefetched(items: Iterator[Any], ahead: int = 8) -> Iterator[Any]:
    """The same items, made in the background from now on."""
    ready: queue.Queue[tuple[Any, Exception | None]] = queue.Queue(ahead)

    def fill() -> None:
        try:
            for item in items:
                ready.put((item, None))
        except Exception as error:
            ready.put((None, error))

    def take() -> Iterator[Any]:
        while True:
            item, error = ready.get()
            if error:
                raise error
            yield item

    threading.Thread(target=fill, daemon=True).start()
    return take()


# ---------------------------------------------------------------------------------------------------------------------
# 2.4 Kernels

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Kernels:
    """How this hardware runs the model. The defaults are the plain paths that the fast ones are checked against."""

    precision: str = "fp32"
    windows: str = "mask"  # the attention kernel: a key of ATTENTION
    compile: bool = False
    fp8: bool = False  # the head
    notes: tuple[str, ...] = ()
    joined_products: bool = False
    weight_copies: bool = False
    compiler_tuning: bool = False
    fp8_layers: bool = False
    fused_sums: bool = False
    fused_norms: bool = False

    def paths(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "notes"}

    def switched_on(self) -> list[str]:
        """In words."""
        words = {"compile": "compiled", "fp8": "fp8 head"}
        return [words.get(name, name.replace("_", " ")) for name, value in self.paths().items() if value is True]


# The paths that change only the speed, and are on or off, each with the setting that wins a close race.
# Config has a field for each.
SWITCHED_PATHS = {
    "fused_sums": True,
    "fused_norms": True,
    "weight_copies": True,
    "joined_products": False,
    "compiler_tuning": False,
}


def compile_with(kernels: Kernels, function: Callable[..., Any]) -> Callable[..., Any]:
    if not kernels.compile:
        return function
    torch._dynamo.config.recompile_limit = 64  # each kind of layer and shape of matrix is a graph of its own
    # The stock dropout kernel draws four numbers in the time that a generated one takes for one.
    options: dict[str, Any] = {"fallback_random": True}
    if kernels.compiler_tuning:
        options["coordinate_descent_tuning"] = True
    if kernels.fused_sums:
        options["post_grad_custom_pre_pass"] = fusing_pass()
        # Let a kernel work a value out again, where the compiler would write it to memory and read it back.
        options |= {"realize_reads_threshold": 12, "realize_acc_reads_threshold": 20, "realize_opcount_threshold": 100}
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)


def recomputed(function: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
    """Call a function and keep only its inputs. The backward pass calls it again."""
    if not torch.is_grad_enabled():
        return function(*inputs, **named)
    from torch.utils.checkpoint import checkpoint

    return checkpoint(function, *inputs, use_reentrant=False, **named)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if device.type == "meta":
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)


def first_line(error: BaseException) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0]


def obstacle_to(path: Kernels, cfg: Config, device: torch.device) -> str:
    """Why the compiler, or the fused windows or fp8 head on top of it, cannot work here; empty if a trial works."""
    if not (shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")):
        return "there is no C compiler (load a gcc module)"
    if not Path(sysconfig.get_paths()["include"], "Python.h").exists():
        return "this Python has no Python.h (use a conda or module Python)"
    try:
        x = torch.ones(64, 64, device=device)
        if path.fp8:
            gradient = fp8_product(x, x, 1, 1).to(torch.float8_e5m2)
            fp8_product(gradient, x, 1, 1)
        elif path.windows == "flex":  # its blocks for this head size and precision may not fit the GPU's shared memory
            shape = (3, 1, cfg.seq_len, cfg.n_head, cfg.head_size)
            q, k, v = x.new_ones(shape, dtype=DTYPES[path.precision], requires_grad=True)
            window = window_mask(cfg.seq_len // 2, cfg.seq_len, "flex", device)
            torch.compile(attend, fullgraph=True, dynamic=False)(q, k, v, window).sum().backward()
        else:
            torch.compile(lambda x: x.sin() + 1)(x)
    except Exception as error:
        return f"a trial failed ({first_line(error)})"
    return ""


def flash_has_windows() -> bool:
    try:
        from torch.nn.attention import varlen
    except ImportError:  # it came with torch 2.10
        return False
    return "window_size" in inspect.signature(varlen.varlen_attn).parameters


def choose_precision(cfg: Config, capability: float) -> str:
    if cfg.precision == "bf16" and 0 < capability < 8:
        raise UserError(f"a GPU of compute capability {capability} has no bf16: use --precision auto")
    if cfg.precision != "auto":
        return cfg.precision
    if not capability:  # on a CPU without such instructions, bf16 is a hundred times slower than fp32
        native = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
        return "bf16" if cfg.cpu_bf16 and native else "fp32"
    if capability >= 8:  # is_bf16_supported() would say yes on older GPUs too, by emulation
        return "bf16"
    if capability >= 7:
        return "fp16"
    return "fp32"


def impossible(path: Kernels, cfg: Config, capability: float) -> str:
    """Why a path cannot exist for this run, whatever is installed; empty if it can."""
    if path.windows not in ATTENTION:
        return f"--attention must be auto or one of {', '.join(ATTENTION)}, not {path.windows!r}"
    attention = ATTENTION[path.windows]
    if capability < attention.oldest_gpu:
        return f"--attention {path.windows} needs a GPU of compute capability {attention.oldest_gpu}: use auto"
    if capability > attention.newest_gpu:
        return f"--attention {path.windows} has no kernels for compute capability {capability}: use auto"
    if cfg.doc_attention and path.windows not in ("mask", "flex"):
        return f"--attention {path.windows} cannot keep to documents: use auto"
    if path.windows == "flex" and not path.compile:
        return "--attention flex needs torch.compile: use auto for both"
    if path.windows not in ("mask", "flex") and attention.oldest_gpu and path.precision == "fp32":
        return f"--attention {path.windows} has no fp32: use auto"
    if path.weight_copies and path.precision == "fp32":
        return "--weight-copies on needs bf16 or fp16: use auto"
    if path.fused_sums and not path.compile:
        return "--fused-sums on needs torch.compile: use auto for both"
    if path.fused_norms and not (path.fused_sums and path.precision == "bf16" and capability):
        return "--fused-norms on needs a GPU, bf16 and fused sums: use auto"
    if path.fused_sums and probes_gradients():
        return "--fused-sums on hides gradients from your edit's autograd.grad, retain_grad or hooks: use auto"
    if path.fused_norms and not cfg.extras:
        return "--fused-norms on is for layers that mix in the embedding: use auto"
    if path.fused_norms and not has_fused_block():
        return "--fused-norms on cannot follow your edit of Block.forward, Block.mix or norm: use auto"
    if path.compiler_tuning and not path.compile:
        return "--compiler-tuning on needs torch.compile: use auto for both"
    if path.fp8_layers and (path.precision != "bf16" or 0 < capability < 8.9):
        return "--fp8-layers needs bf16, and a GPU of compute capability 8.9 or more: leave it out"
    if path.fp8_layers and any(size % 16 for size in (cfg.n_embd, cfg.hidden, cfg.seq_len)):
        return "--fp8-layers needs multiples of 16 for --n-embd, --mlp-hidden and --seq-len"
    return ""


def choose_kernels(cfg: Config, capability: float, obstacle: Callable[[Kernels], str] = lambda _: "") -> Kernels:
    """The usual paths for a compute capability, 0 being a CPU, under those that flags force. Trials start here."""
    precision = choose_precision(cfg, capability)
    notes = []

    compiled = False
    if cfg.compile == "on" or (cfg.compile == "auto" and capability > 0):
        oldest = 7 if cfg.compile == "on" else 8
        if 0 < capability < oldest:
            why_not = f"it is unproven at compute capability {capability}"
        else:
            why_not = obstacle(Kernels(compile=True))
        if why_not and cfg.compile == "on":
            raise UserError(f"cannot compile: {why_not}. Use --compile auto")
        if why_not:
            notes.append(f"not compiling: {why_not}")
        compiled = not why_not

    def works(path: Kernels, name: str) -> bool:
        why_not = obstacle(path)
        if why_not:
            notes.append(f"not using {name}: {why_not}")
        return not why_not

    windows = "mask"
    fusable = capability >= 8 and cfg.head_size in range(16, 257, 8)
    if cfg.attention != "auto":
        windows = cfg.attention
    elif fusable and compiled and works(Kernels(precision, "flex", compile=True), "FlexAttention"):
        windows = "flex"
    elif fusable and precision != "fp32" and not cfg.doc_attention and flash_has_windows():
        windows = "flash"
    elif capability:
        notes.append("sliding windows use a mask: there is no fused kernel for this GPU, head size and torch")

    fp8 = False
    fp8_shapes = cfg.n_embd % 16 == 0 and cfg.seq_len % 16 == 0
    if cfg.fp8_head and capability >= 9 and compiled and precision == "bf16" and fp8_shapes:
        fp8 = works(Kernels(fp8=True), "fp8")

    forced = {name: getattr(cfg, name) == "on" for name in SWITCHED_PATHS}
    if forced["fused_norms"] and cfg.fused_sums == "auto":
        forced["fused_sums"] = True
    kernels = Kernels(precision, windows, compiled, fp8, tuple(notes), **forced, fp8_layers=cfg.fp8_layers)
    if why_not := impossible(kernels, cfg, capability):
        raise UserError(why_not)
    return kernels


# Attention


def load_cudnn() -> Callable[..., Tensor]:
    """From the package nvidia-cudnn-frontend. Importing it registers an operator that has a backward pass."""
    importlib.import_module("cudnn.sdpa.fwd.torch_op")

    def attention(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
        left = window + 1 if window + 1 < q.size(1) else -1  # cuDNN counts the token itself; -1 is no limit
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out, _ = torch.ops.cudnn.sdpa_fwd(q, k, v, q.size(-1) ** -0.5, is_causal=True, window_left=left)
        return out.transpose(1, 2)

    return attention


FA3_ON_THE_HUB = "kernels-community/flash-attn3"


def load_fa3() -> Callable[..., Tensor]:
    """FlashAttention 3, as the package `kernels` has it in the hub's cache. Set-up fetches it, and a job never does."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    flash_attn_func = importlib.import_module("kernels").get_kernel(FA3_ON_THE_HUB, version=1).flash_attn_func

    def attention(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
        out = flash_attn_func(q, k, v, causal=True, window_size=(window, 0))
        return out[0] if isinstance(out, tuple) else out  # older builds add the log-sum-exp

    return attention


def load_fa4() -> Callable[..., Tensor]:
    """FlashAttention 4, from the package flash-attn-4. torch.compile cannot trace it, so it becomes two operators."""
    fa4 = importlib.import_module("flash_attn.cute.interface")

    @torch.library.custom_op("slowrun::fa4_forward", mutates_args=())
    def forward(q: Tensor, k: Tensor, v: Tensor, window: int) -> tuple[Tensor, Tensor]:
        band = {"causal": True, "window_size_left": window, "window_size_right": 0}
        out, log_sum_exp, *_ = fa4._flash_attn_fwd(q, k, v, return_lse=True, **band)
        return out.contiguous(), log_sum_exp.contiguous()

    @torch.library.custom_op("slowrun::fa4_backward", mutates_args=())
    def backward(
        q: Tensor, k: Tensor, v: Tensor, out: Tensor, grad: Tensor, log_sum_exp: Tensor, window: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        band = {"causal": True, "window_size_left": window, "window_size_right": 0}
        q_grad, k_grad, v_grad = fa4._flash_attn_bwd(q, k, v, out, grad, log_sum_exp, **band)
        return q_grad.contiguous(), k_grad.contiguous(), v_grad.contiguous()

    def forward_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        rows, length, heads, _size = q.shape
        return q.new_empty(q.shape), q.new_empty((rows, heads, length), dtype=torch.float32)

    def keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        q, k, v, ctx.window = inputs
        ctx.save_for_backward(q, k, v, *output)

    def gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sum_exp = ctx.saved_tensors
        return *backward(q, k, v, out, grad, log_sum_exp, ctx.window), None

    forward.register_fake(forward_shapes)
    backward.register_fake(lambda q, k, v, *_: tuple(x.new_empty(x.shape) for x in (q, k, v)))
    forward.register_autograd(gradients, setup_context=keep)
    return lambda q, k, v, window: forward(q, k, v, window)[0]


class AttentionKernel(NamedTuple):
    oldest_gpu: float = 0  # a compute capability
    package: str = ""  # the distribution that it needs
    load: Callable[[], Callable[..., Tensor]] | None = None  # gives attention(q, k, v, window) on [B, T, H, E]
    newest_gpu: float = math.inf


# The likeliest to be fastest come first, as an earlier one wins a close race.
# PyTorch's own three serve the layers that have a window, and leave the others to scaled_dot_product_attention.
ATTENTION = {
    "fa3": AttentionKernel(8.0, "kernels", load_fa3, newest_gpu=9.0),
    "cudnn": AttentionKernel(8.0, "nvidia-cudnn-frontend", load_cudnn),
    "fa4": AttentionKernel(9.0, "flash-attn-4", load_fa4),
    "flex": AttentionKernel(7.0),
    "flash": AttentionKernel(8.0),
    "mask": AttentionKernel(),
}


def installed_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""


@functools.cache
def load_attention(kernel: str) -> Callable[..., Tensor]:
    load = ATTENTION[kernel].load
    assert load
    try:
        return load()
    except Exception as error:
        raise UserError(
            f"the attention kernel {kernel} does not load ({first_line(error)}): EXTRAS={kernel} bash setup_env.sh"
        ) from None


class Window(NamedTuple):
    """A window for a kernel from another package."""

    attention: Callable[..., Tensor]
    size: int


def window_mask(size: int, length: int, kernel: str, device: torch.device) -> Any:
    """A sliding window in the form that a kernel takes: a Window, a size, a BlockMask, or a table of what is seen."""
    if ATTENTION[kernel].load:
        return Window(load_attention(kernel), size)
    if kernel == "flash":
        return size
    reach = torch.tensor(size, device=device)  # a tensor, so that another size compiles nothing

    def visible(row: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (query - key <= reach)

    if kernel == "flex":
        from torch.nn.attention.flex_attention import create_block_mask

        return create_block_mask(visible, None, None, length, length, device=device)
    positions = torch.arange(length, device=device)
    return visible(0, 0, positions[:, None], positions)


def document_window(model: GPT, tokens: Tensor, size: int) -> Any:
    """A sliding window that ends at its document's start, as a BlockMask or as a table of [B, 1, T, T]."""
    rows, length = tokens.shape
    documents = model.documents(tokens)
    reach = torch.full((), size, device=tokens.device)

    def visible(row: Tensor, head: Any, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (query - key <= reach) & (documents[row, query] == documents[row, key])

    if model.kernels.windows == "flex" and length == model.cfg.seq_len:
        from torch.nn.attention.flex_attention import create_block_mask

        return create_block_mask(visible, rows, None, length, length, device=tokens.device)
    positions = torch.arange(length, device=tokens.device)
    each_row = torch.arange(rows, device=tokens.device)[:, None, None, None]
    return visible(each_row, 0, positions[:, None], positions)


def stage_windows(cfg: Config, stage: int, kernels: Kernels, device: torch.device) -> list[Any]:
    """The short and the long window. One that always spans the context is None, which has a faster kernel."""
    windows: list[Any] = []
    for column, size in enumerate(window_sizes(cfg, stage), start=1):
        if all(row[column] == 1 for row in cfg.windows) and not ATTENTION[kernels.windows].load:
            windows.append(None)
        else:
            windows.append(window_mask(size, cfg.seq_len, kernels.windows, device))
    return windows


def shortened(stage: Stage, length: int) -> Stage:
    """The stage for rows that are shorter than the context."""
    if length == len(stage.cos):
        return stage

    def cut(window: Any) -> Any:
        if isinstance(window, Tensor):
            return window[:length, :length]
        if hasattr(window, "mask_mod"):  # FlexAttention's blocks hold for one length
            positions = torch.arange(length, device=stage.cos.device)
            return window.mask_mod(0, 0, positions[:, None], positions)
        return window

    return Stage(stage.cos[:length], stage.sin[:length], stage.gain, cut(stage.short), cut(stage.long))


def flash_attention(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """PyTorch's own FlashAttention 2, which takes the rows laid end to end."""
    from torch.nn.attention.varlen import varlen_attn

    rows, length = q.shape[:2]
    edges = torch.arange(0, (rows + 1) * length, length, dtype=torch.int32, device=q.device)
    flat_q, flat_k, flat_v = (x.flatten(0, 1) for x in (q, k, v))
    out: Any = varlen_attn(flat_q, flat_k, flat_v, edges, edges, length, length, window_size=(window, 0))
    return out.view_as(q)


def unfused_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
    """On [B, H, T, E]. For short rows in bf16, a CPU's fused kernel is five times slower than this."""
    if visible is None:
        visible = torch.ones(q.size(2), q.size(2), dtype=torch.bool).tril()
    bias = torch.zeros_like(visible, dtype=q.dtype).masked_fill(~visible, -math.inf)
    scores = torch.baddbmm(bias, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=q.size(3) ** -0.5)
    return (scores.softmax(-1) @ v.flatten(0, 1)).view(q.shape)


def attend(q: Tensor, k: Tensor, v: Tensor, window: Any) -> Tensor:
    """Causal attention over [B, T, H, E]; `window` is None or comes from window_mask."""
    q = q.to(v.dtype)  # a gain in fp32 would have promoted them
    k = k.to(v.dtype)
    if isinstance(window, Window):
        return window.attention(q, k, v, window.size)
    if isinstance(window, int):
        return flash_attention(q, k, v, window)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out: Any
    one_for_all_rows = window is None or (isinstance(window, Tensor) and window.dim() == 2)
    if q.device.type == "cpu" and q.dtype == torch.bfloat16 and q.size(2) <= 256 and one_for_all_rows:
        out = unfused_attention(q, k, v, window)
    elif window is None or isinstance(window, Tensor):
        out = F.scaled_dot_product_attention(q, k, v, attn_mask=window, is_causal=window is None)
    else:
        from torch.nn.attention.flex_attention import flex_attention

        out = flex_attention(q, k, v, block_mask=window)
    return out.transpose(1, 2)


# Norms and matrix products

NORM_EPSILON = 2**-23


class Norm(torch.autograd.Function):
    """RMS norm that keeps its output, as what follows it does anyway. The stock one keeps or recomputes its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        scale = (x.float().square().mean(-1, keepdim=True) + NORM_EPSILON).rsqrt()
        out = (x * scale).to(x.dtype, copy=True)  # compiled by torch 2.11, a cast that does nothing loses the gradient
        ctx.save_for_backward(out, scale)
        return out

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Tensor:
        out, scale = ctx.saved_tensors
        grad = upstream[0].float()
        along = (grad * out).mean(-1, keepdim=True)
        return (scale * (grad - out * along)).to(out.dtype)


def norm(x: Tensor) -> Tensor:
    """RMS norm over the last dimension, with no gain."""
    if torch.compiler.is_compiling():
        return Norm.apply(x)
    if not x.is_cuda:
        return F.rms_norm(x, (x.size(-1),), eps=NORM_EPSILON).to(x.dtype)
    with without_autocast(x.device):  # it would copy x to fp32 and back; the kernel sums in fp32 anyway
        return F.rms_norm(x, (x.size(-1),), eps=NORM_EPSILON)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T. Weights stay in fp32, and are cast for each product."""
    return F.linear(x, weight.to(x.dtype))


def mix_row_blocks(mix: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Cut the weight's rows into len(mix) blocks. Block i of the result is the sum of mix[i, j] * block j.

    In 16 bits, a GPU's fast kernels need sizes that 8 divides. So each block is cut further, and its parts are mixed
    side by side: 14 heads become 56 parts. The terms that this adds are zeros.
    """
    parts = 8 // math.gcd(len(mix), 8)
    if dtype.itemsize == 2 and parts > 1:
        side_by_side = torch.eye(parts, device=mix.device)
        mix = (mix[:, None, :, None] * side_by_side[:, None]).view(len(mix) * parts, -1)
    return (mix @ diverted(weight).view(len(mix), -1)).view_as(weight)


def parameter(*shape: int, wanted: bool = True) -> Any:
    """A parameter of zeros, or None."""
    return constant(0, *shape) if wanted else None


HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.T, without a gradient. On AMD's CPUs oneDNN is twice as fast at the head's shapes as the default, MKL."""
    if a.device.type == "cpu" and a.dtype == torch.float32 and HAS_ONEDNN and not torch.compiler.is_compiling():
        return torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")
    return a @ b.T


def to_fp8(x: Tensor, scale: float) -> Tensor:
    largest = torch.finfo(torch.float8_e4m3fn).max
    return (x / scale).clamp(-largest, largest).to(torch.float8_e4m3fn)


def fp8_product(a: Tensor, b: Tensor, scale_a: float, scale_b: float) -> Tensor:
    """a @ b.T; `a` may be in fp8 already. The kernel wants its left side by rows and its right side by columns."""
    if a.dtype.itemsize > 1:
        a = to_fp8(a, scale_a)
    b = to_fp8(b, scale_b)
    scales = [torch.full((), scale, dtype=torch.float32, device=a.device) for scale in (scale_a, scale_b)]
    return torch._scaled_mm(a.contiguous(), b.contiguous().T, scales[0], scales[1], out_dtype=torch.bfloat16)


def fp8_scale(x: Tensor, dtype: torch.dtype, headroom: float) -> Tensor:
    """From every 61st row, which spares a pass over the rest. A value beyond the headroom saturates."""
    sample = x[::61] if len(x) >= 61 * 64 else x
    return (sample.abs().amax().float() * (headroom / torch.finfo(dtype).max)).clamp_min(1e-25)


def quantised(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return (x.float() / scale).clamp(-largest, largest).to(dtype)


def scaled_product(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """a @ b.T of two fp8 matrices."""
    return torch._scaled_mm(a.contiguous(), b.contiguous().T, a_scale, b_scale, out_dtype=dtype)


def fp8_linears(x: Tensor, weights: Sequence[Tensor], normed: bool) -> tuple[list[Tensor], list[Tensor]]:
    """[N, inputs] @ weight.T for each weight, and what the backward pass needs. The weights share a scale."""
    e4m3 = torch.float8_e4m3fn
    largest = torch.finfo(e4m3).max
    if normed:  # no value exceeds the root of the width, so the cast need not wait for a maximum
        x_scale = torch.full((), math.sqrt(x.size(1)) / largest, dtype=torch.float32, device=x.device)
    else:
        x_scale = fp8_scale(x, e4m3, headroom=4)
    largest_weight = torch.stack([weight.abs().amax() for weight in weights]).amax()
    weight_scale = (largest_weight.float() / largest).clamp_min(1e-25)
    x8 = quantised(x, x_scale, e4m3)
    weights8 = [quantised(weight, weight_scale, e4m3) for weight in weights]
    results = [scaled_product(x8, x_scale, weight8, weight_scale, torch.bfloat16) for weight8 in weights8]
    return results, [x8, x_scale, weight_scale, *weights8]


class Fp8Linears(torch.autograd.Function):
    """fp8_linears, with its gradients in fp8 too. It keeps no state between steps.

    The results' gradients share a scale, so that the input's is one product and not a sum of several.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, normed: bool, *weights: Tensor) -> tuple[Tensor, ...]:
        results, kept = fp8_linears(x, weights, normed)
        ctx.save_for_backward(*kept)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        e5m2 = torch.float8_e5m2
        x8, x_scale, weight_scale, *weights8 = ctx.saved_tensors
        grad_scale = torch.stack([fp8_scale(grad, e5m2, headroom=64) for grad in upstream]).amax()
        grads8 = [quantised(grad, grad_scale, e5m2) for grad in upstream]
        all_weights8 = torch.cat(weights8).T
        x_grad = scaled_product(torch.cat(grads8, 1), grad_scale, all_weights8, weight_scale, torch.bfloat16)
        x8_by_columns = x8.T.contiguous()
        weight_grads = [scaled_product(grad8.T, grad_scale, x8_by_columns, x_scale, torch.float32) for grad8 in grads8]
        return x_grad, None, *weight_grads


def fast_linears(x: Tensor, weights: Sequence[Tensor], kernels: Kernels, training: bool, normed: bool) -> list[Tensor]:
    """linear(x, weight) for each weight. Evaluation is never in fp8."""
    weights = [diverted(weight) for weight in weights]
    if kernels.fp8_layers and training and all(size % 16 == 0 for weight in weights for size in weight.shape):
        if torch.is_grad_enabled():
            results = Fp8Linears.apply(x.flatten(0, -2), normed, *weights)
        else:  # here the compiler would mistake which argument is which
            results, _ = fp8_linears(x.flatten(0, -2), weights, normed)
        return [y.unflatten(0, x.shape[:-1]) for y in results]
    if kernels.joined_products and len(weights) > 1:  # the backward pass then has no input gradients to add up
        joined = torch.cat([weight.to(x.dtype) for weight in weights])
        return list(linear(x, joined).split([len(weight) for weight in weights], -1))
    return [linear(x, weight) for weight in weights]


# Fused sums. A step on a GPU spends a third of its time reading and writing activations, and much of that on sums
# that have a pass of their own. With --fused-sums, a matrix product adds its result to the sum itself.
#
# A gradient is a sum too, over layers or micro-batches, which autograd takes between the compiled graphs. A tensor
# that has the attribute `gradient_sum` has its gradients added to that within the graphs instead.


class AddGradientTo(torch.autograd.Function):
    """Changes no value. The backward pass adds the gradient to `total`, and passes none on."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, total: Tensor) -> Tensor:
        ctx.total = total
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[None, None]:
        ctx.total.add_(upstream[0])
        return None, None


class TakeGradientFrom(torch.autograd.Function):
    """Changes no value. The backward pass, which comes here after all that used x, passes `total` on."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, total: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.total = total
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor, None]:
        total, ctx.total = ctx.total, None
        return (total if upstream[0] is None else total.add_(upstream[0])), None


def gradient_sum_of(x: Tensor) -> Tensor | None:
    return getattr(x, "gradient_sum", None) if torch.is_grad_enabled() else None


def diverted(x: Tensor) -> Tensor:
    """x, with its gradient going to its gradient_sum if it has one."""
    total = gradient_sum_of(x)
    return x if total is None else AddGradientTo.apply(x, total)


def shared_by_layers(x: Tensor, kernels: Kernels) -> Tensor:
    """Give an input of every layer a gradient_sum."""
    if not (kernels.fused_sums and x.requires_grad):
        return x
    total = torch.zeros_like(x)
    shared = TakeGradientFrom.apply(x, total)
    shared.gradient_sum = total
    return shared


def block_forward(kernels: Kernels) -> Callable[..., Tensor]:
    """What is compiled for each kind of layer. It takes Block.forward's arguments."""
    if kernels.fused_norms:
        define_operators()
        return fused_block_forward
    if kernels.fused_sums:
        return lambda block, x, embedded, *others: Block.forward(block, x, diverted(embedded), *others)
    return Block.forward


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add a @ b to the first columns of `total`. A GPU reads them while it multiplies, so the sum takes no time."""
    memory = total.untyped_storage().data_ptr()
    a, b = (x.clone() if x.untyped_storage().data_ptr() == memory else x for x in (a, b))  # as in x + x @ w
    columns = total.data.view(len(a), -1)[:, : b.size(1)]  # .data, as autograd must not see a saved tensor change
    if columns.dtype == a.dtype:
        columns.addmm_(a, b)
    elif columns.is_cuda:
        torch.addmm(columns, a, b, out_dtype=columns.dtype, out=columns)
    else:
        columns.add_(a @ b)


# The compiler's pass that finds such sums. A Node is a call in one of torch.fx's graphs.

Node = Any


class Product(NamedTuple):
    a: Node
    b: Node
    transposed: bool


def insert(graph: Any, function: Any, *args: Any, **kwargs: Any) -> Node:
    """Add a call to a graph, with the shape of its result."""
    node = graph.call_function(function, args, kwargs)
    its_args, its_kwargs = torch.fx.map_arg((args, kwargs), lambda given: given.meta["val"])
    node.meta["val"] = function(*its_args, **its_kwargs)
    return node


def fills_first_columns(node: Node) -> bool:
    """Whether a node pads rows with zeros at their ends, as the gradient of u[..., :12] does."""
    if node.target is not torch.ops.aten.slice_scatter.default or len(node.args) != 5:
        return False
    background, _, dim, start, _ = node.args
    is_zero = background.target is torch.ops.aten.full.default and background.args[1] == 0
    return is_zero and dim in (-1, node.meta["val"].dim() - 1) and start == 0


def product_behind(node: Node) -> Product | None:
    """The matrix product that a node is, at most reshaped, transposed, padded or widened, if it has no other use."""
    aten = torch.ops.aten
    padded = fills_first_columns(node) and len(node.users) == 1
    if padded:
        node = node.args[1]
    shape = node.meta["val"].shape
    transposed = False
    while len(node.users) == 1:
        if node.target is aten.mm.default:
            has_our_rows = node.meta["val"].size(0 if transposed else 1) == shape[-1]
            return Product(node.args[0], node.args[1], transposed) if has_our_rows or not padded else None
        is_reshaped = node.target in (aten.view.default, aten.reshape.default) and not transposed
        is_widened = node.target is torch.ops.prims.convert_element_type.default and node.args[1] == torch.float32
        if node.target is aten.permute.default and list(node.args[1]) == [1, 0]:
            transposed = not transposed
        elif not (is_reshaped or is_widened):
            return None
        node = node.args[0]
    return None


def is_sum(node: Node) -> bool:
    """Of two tensors of one shape."""
    if node.target is not torch.ops.aten.add.Tensor or node.kwargs:
        return False
    terms = [getattr(term, "meta", {}).get("val") for term in node.args]
    return all(isinstance(x, Tensor) and x.shape == node.meta["val"].shape for x in terms)


def is_inner_sum(node: Node) -> bool:
    return is_sum(node) and len(node.users) == 1 and is_sum(next(iter(node.users)))


def terms_of(node: Node) -> list[Node]:
    terms = []
    for term in node.args:
        terms += terms_of(term) if is_inner_sum(term) else [term]
    return terms


def fuse_sum(graph: Any, node: Node) -> None:
    """Rewrite a sum of products as calls of add_product. Inductor then runs them in place, wherever that is safe."""
    aten = torch.ops.aten
    terms = terms_of(node)
    products = {term: product for term in terms if (product := product_behind(term))}
    others = [term for term in terms if term not in products]
    whole = [term for term in products if not fills_first_columns(term)]
    if len(set(terms)) < len(terms) or not products:
        return

    # A sum that no other kernel reads would have a pass of its own. Any other is taken by its reader, for one read.
    is_stored = any(
        user.op == "output" or user.target in (aten.copy_.default, torch.ops.higher_order.auto_functionalized_v2)
        for user in node.users
    )
    if is_stored and len(others) == 1:
        total = others.pop()
    elif len(products) > 1 and whole:
        total = whole[0]
        del products[total]
    else:
        return
    if not total.meta["val"].is_contiguous() or total.meta["val"].dtype != node.meta["val"].dtype:
        return

    for a, b, transposed in products.values():
        if transposed:
            a, b = insert(graph, aten.permute.default, b, [1, 0]), insert(graph, aten.permute.default, a, [1, 0])
        added = insert(
            graph,
            torch.ops.higher_order.auto_functionalized,
            torch.ops.slowrun.add_product.default,
            total=total,
            a=a,
            b=b,
        )
        total = insert(graph, operator.getitem, added, 1)
    for term in others:
        total = insert(graph, aten.add.Tensor, total, term)
    node.replace_all_uses_with(total)


@functools.cache
def fusing_pass() -> Any:
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class FusingPass(CustomGraphPass):
        def __call__(self, graph: Any) -> None:
            for node in [node for node in graph.nodes if is_sum(node) and not is_inner_sum(node)]:
                with graph.inserting_before(node):
                    fuse_sum(graph, node)
            graph.eliminate_dead_code()

        def uuid(self) -> str:
            """The compiler's caches hold for one such value."""
            functions = (fuse_sum, product_behind, fills_first_columns, terms_of, is_sum, is_inner_sum)
            return "".join(map(fingerprint, functions))

    define_operators()
    return FusingPass()


# Fused norms: Triton kernels for the two residual sums of a layer, each with the norm that follows it. One program
# takes one token. They spare passes over the activations in ways that the compiler does not find:
#
# - The mixed stream is never written. It is its normed self over the norm's scale, to the same precision.
# - Dropout's mask is never written. The backward pass draws it again from the seed.
# - The embedding's gradient is added to its sum, and the scales' are taken, while the stream's is in registers.

tl: Any = None  # triton.language, once `jitted` has imported it; a CPU build of torch comes without


@functools.cache
def jitted(kernel: Callable[..., None]) -> Any:
    global tl
    tl = importlib.import_module("triton.language")
    return importlib.import_module("triton").jit(kernel)


def for_each_token(kernel: Callable[..., None], x: Tensor, *others: Any) -> None:
    """Launch a kernel with one program for each row of x, which is [B, T, D]."""
    width = x.size(-1)
    block = max(16, 2 ** (width - 1).bit_length())
    warps = min(16, max(1, block // 256))  # 8 values a thread make one load of 16 bytes
    jitted(kernel)[(x.numel() // width,)](x, *others, width, block, num_warps=warps)


def mix_kernel(
    x: tl.tensor,
    embedded: tl.tensor,
    early: tl.tensor,
    factors: tl.tensor,
    normed: tl.tensor,
    scales: tl.tensor,
    epsilon: float,
    width: int,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    inside = tl.arange(0, block) < width
    at = token.to(tl.int64) * width + tl.arange(0, block)

    stream = tl.load(factors) * tl.load(x + at, inside, 0.0).to(tl.float32)
    stream += tl.load(factors + 1) * tl.load(embedded + at, inside, 0.0).to(tl.float32)
    if early is not None:
        stream += tl.load(factors + 2) * tl.load(early + at, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(stream * stream) / width + epsilon)
    tl.store(normed + at, stream * scale, inside)
    tl.store(scales + token, scale)


def mix_backward_kernel(
    x: tl.tensor,
    embedded: tl.tensor,
    early: tl.tensor,
    factors: tl.tensor,
    scales: tl.tensor,
    stream_grad: tl.tensor,
    normed_grad: tl.tensor,
    x_grad: tl.tensor,
    embedded_sum: tl.tensor,
    early_grad: tl.tensor,
    factor_grads: tl.tensor,  # [factors, tokens]
    width: int,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    tokens = tl.num_programs(0)
    inside = tl.arange(0, block) < width
    at = token.to(tl.int64) * width + tl.arange(0, block)

    # The factors' gradients need the terms, so the norm is worked out from them and not read.
    its_x = tl.load(x + at, inside, 0.0).to(tl.float32)
    its_embedded = tl.load(embedded + at, inside, 0.0).to(tl.float32)
    stream = tl.load(factors) * its_x + tl.load(factors + 1) * its_embedded
    if early is not None:
        its_early = tl.load(early + at, inside, 0.0).to(tl.float32)
        stream += tl.load(factors + 2) * its_early
    scale = tl.load(scales + token)
    u = stream * scale

    u_grad = tl.load(normed_grad + at, inside, 0.0).to(tl.float32)
    grad = tl.load(stream_grad + at, inside, 0.0).to(tl.float32)
    grad += scale * (u_grad - u * (tl.sum(u_grad * u) / width))

    so_far = tl.load(embedded_sum + at, inside, 0.0).to(tl.float32)
    tl.store(x_grad + at, tl.load(factors) * grad, inside)
    tl.store(embedded_sum + at, so_far + tl.load(factors + 1) * grad, inside)
    tl.store(factor_grads + token, tl.sum(grad * its_x))
    tl.store(factor_grads + tokens + token, tl.sum(grad * its_embedded))
    if early is not None:
        tl.store(early_grad + at, tl.load(factors + 2) * grad, inside)
        tl.store(factor_grads + 2 * tokens + token, tl.sum(grad * its_early))


def add_kernel(
    branch: tl.tensor,
    last_normed: tl.tensor,
    last_scales: tl.tensor,
    seed: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    scales: tl.tensor,
    dropout: float,
    epsilon: float,
    width: int,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    inside = tl.arange(0, block) < width
    at = token.to(tl.int64) * width + tl.arange(0, block)

    added = tl.load(branch + at, inside, 0.0).to(tl.float32)
    if seed is not None:  # one round of Philox gives four numbers
        a, b, c, d = tl.rand4x(tl.load(seed), token * (block // 4) + tl.arange(0, block // 4))
        drawn = tl.interleave(tl.interleave(a, b), tl.interleave(c, d))
        added = tl.where(drawn >= dropout, added * (1 / (1 - dropout)), 0.0)
    stream = tl.load(last_normed + at, inside, 0.0).to(tl.float32) * (1 / tl.load(last_scales + token)) + added
    scale = tl.rsqrt(tl.sum(stream * stream) / width + epsilon)
    tl.store(total + at, stream, inside)
    tl.store(normed + at, stream * scale, inside)
    tl.store(scales + token, scale)


def add_backward_kernel(
    normed: tl.tensor,
    scales: tl.tensor,
    seed: tl.tensor,
    total_grad: tl.tensor,
    normed_grad: tl.tensor,
    stream_grad: tl.tensor,
    branch_grad: tl.tensor,
    dropout: float,
    width: int,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    inside = tl.arange(0, block) < width
    at = token.to(tl.int64) * width + tl.arange(0, block)

    u = tl.load(normed + at, inside, 0.0).to(tl.float32)
    u_grad = tl.load(normed_grad + at, inside, 0.0).to(tl.float32)
    grad = tl.load(total_grad + at, inside, 0.0).to(tl.float32)
    grad += tl.load(scales + token) * (u_grad - u * (tl.sum(u_grad * u) / width))
    tl.store(stream_grad + at, grad, inside)
    if seed is not None:  # as in add_kernel
        a, b, c, d = tl.rand4x(tl.load(seed), token * (block // 4) + tl.arange(0, block // 4))
        drawn = tl.interleave(tl.interleave(a, b), tl.interleave(c, d))
        tl.store(branch_grad + at, tl.where(drawn >= dropout, grad * (1 / (1 - dropout)), 0.0), inside)


@functools.cache
def define_operators() -> Any:
    """Make these functions operators, which the compiler calls as they are. They last while the library does.

    Each writes into the arguments that are marked with `!`, and returns nothing.
    """
    library = torch.library.Library("slowrun", "FRAGMENT")

    def define(name: str, arguments: str, function: Callable[..., None]) -> None:
        if not hasattr(torch.ops.slowrun, name):  # another copy of this file may have come first
            library.define(f"{name}({arguments}) -> ()")
            library.impl(name, function, "CompositeExplicitAutograd")
            library.impl(name, lambda *_: None, "Meta")

    define("add_product", "Tensor(a!) total, Tensor a, Tensor b", add_product)
    mixed = "Tensor x, Tensor embedded, Tensor? early, Tensor factors"
    define(
        "mix",
        f"{mixed}, Tensor(a!) normed, Tensor(b!) scales, float epsilon",
        functools.partial(for_each_token, mix_kernel),
    )
    define(
        "mix_backward",
        f"{mixed}, Tensor scales, Tensor stream_grad, Tensor normed_grad, "
        "Tensor(a!) x_grad, Tensor(b!) embedded_sum, Tensor(c!)? early_grad, Tensor(d!) factor_grads",
        functools.partial(for_each_token, mix_backward_kernel),
    )
    define(
        "add",
        "Tensor branch, Tensor last_normed, Tensor last_scales, Tensor? seed, "
        "Tensor(a!) total, Tensor(b!) normed, Tensor(c!) scales, float dropout, float epsilon",
        functools.partial(for_each_token, add_kernel),
    )
    define(
        "add_backward",
        "Tensor normed, Tensor scales, Tensor? seed, Tensor total_grad, Tensor normed_grad, "
        "Tensor(a!) stream_grad, Tensor(b!)? branch_grad, float dropout",
        functools.partial(for_each_token, add_backward_kernel),
    )
    return library


class MixAndNorm(torch.autograd.Function):
    """The stream factors[0] * x + factors[1] * embedded + factors[2] * early, as its norm and that norm's scales.

    The first result holds no values. It stands for the stream in autograd's graph, to bring its gradient here.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, embedded: Tensor, early: Tensor | None, factors: Tensor, embedded_sum: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        normed = torch.empty_like(x)
        scales = x.new_empty(x.shape[:-1], dtype=torch.float32)
        torch.ops.slowrun.mix(x, embedded, early, factors, normed, scales, NORM_EPSILON)
        ctx.save_for_backward(x, embedded, early, factors, scales)
        ctx.embedded_sum = embedded_sum
        ctx.mark_non_differentiable(scales)
        return x.new_zeros(()).expand(x.shape), normed, scales

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, embedded, early, factors, scales = ctx.saved_tensors
        x_grad = torch.empty_like(x)
        embedded_grad = torch.zeros_like(x) if ctx.embedded_sum is None else None
        early_grad = None if early is None else torch.empty_like(x)
        factor_grads = scales.new_empty(len(factors), scales.numel())
        embedded_sum = ctx.embedded_sum if embedded_grad is None else embedded_grad
        given = (x, embedded, early, factors, scales, upstream[0].contiguous(), upstream[1].contiguous())
        torch.ops.slowrun.mix_backward(*given, x_grad, embedded_sum, early_grad, factor_grads)
        return x_grad, embedded_grad, early_grad, factor_grads.sum(1), None


class AddAndNorm(torch.autograd.Function):
    """stream + dropout(branch), and its norm. The stream is given as MixAndNorm's three results."""

    @staticmethod
    def forward(
        ctx: Any,
        stream: Tensor,
        last_normed: Tensor,
        last_scales: Tensor,
        branch: Tensor,
        seed: Tensor | None,
        dropout: float,
    ) -> tuple[Tensor, Tensor]:
        total = torch.empty_like(last_normed)
        normed = torch.empty_like(last_normed)
        scales = torch.empty_like(last_scales)
        torch.ops.slowrun.add(branch, last_normed, last_scales, seed, total, normed, scales, dropout, NORM_EPSILON)
        ctx.save_for_backward(normed, scales, seed)
        ctx.dropout = dropout
        return total, normed

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        normed, scales, seed = ctx.saved_tensors
        total_grad, normed_grad = (grad.contiguous() for grad in upstream)
        stream_grad = torch.empty_like(normed)
        branch_grad = None if seed is None else torch.empty_like(normed)
        torch.ops.slowrun.add_backward(
            normed, scales, seed, total_grad, normed_grad, stream_grad, branch_grad, ctx.dropout
        )
        return stream_grad, None, None, stream_grad if branch_grad is None else branch_grad, None, None


def fits_fused_norms(block: Block, x: Tensor, *terms: Tensor | None) -> bool:
    """Whether a layer mixes as the shipped ones do: by single factors, and terms of one shape and type."""
    if type(block).mix is not Block.mix or block.keep is None or block.blend is None:
        return False
    has_single_factors = all(p is None or p.dim() == 0 for p in (block.keep, block.blend, block.skip))
    has_like_terms = all(term is None or (term.shape == x.shape and term.dtype == x.dtype) for term in terms)
    return has_single_factors and has_like_terms and x.dtype == block.dtype


def fused_block_forward(block: Any, x: Tensor, embedded: Tensor, early: Tensor | None, *for_attention: Any) -> Tensor:
    """Block.forward, with Block.mix written out."""
    if not fits_fused_norms(block, x, embedded, early):
        return Block.forward(block, x, diverted(embedded), early, *for_attention)
    factors = [block.keep, block.blend]
    if block.skip is not None and early is not None:
        factors.append(block.keep * block.skip)
        early = early.contiguous()
    else:
        early = None
    x = x.contiguous().view_as(x)  # it may be one of the other two, and the compiler takes no tensor twice
    stream, u, scales = MixAndNorm.apply(
        x, embedded.contiguous(), early, torch.stack(factors), gradient_sum_of(embedded)
    )
    branch = block.attention(u, diverted(embedded), *for_attention).expand_as(x).contiguous()

    drops = block.training and block.dropout > 0
    seed = torch.randint(2**62, (1,), device=x.device) if drops else None
    x, u = AddAndNorm.apply(stream, u, scales, branch, seed, float(block.dropout))
    return x + F.dropout(block.feed_forward(u), block.mlp_dropout, block.training)


# The fused loss. N is the number of tokens in a chunk, and K the number of targets for each.

# The records' fixed scales for the head in fp8.
FP8_HIDDEN = 100 / 448
FP8_WEIGHT = 1.6 / 448
FP8_GRADIENT = 0.75 / 448


def capped_odds(z: Tensor, cap: float, vocab: int) -> tuple[Tensor, Tensor]:
    """The logits squashed between 0 and 1, and the odds that they give once capped. It may overwrite `z`.

    cap * tanh(z / cap) is 2 * cap * sigmoid(2 * z / cap) less a constant, which a softmax ignores. Being bounded,
    it needs no running maximum. Sigmoid and exp2 are several times faster on a CPU than tanh and exp.
    """
    scaled = z.float() * (2 / cap) if torch.compiler.is_compiling() else z.float().mul_(2 / cap)
    squashed = scaled.sigmoid_()
    odds = (squashed * (2 * cap / math.log(2))).exp2_()
    odds[:, vocab:] = 0  # the head's rows that only pad
    return squashed, odds


def head_forward(h: Tensor, head: Tensor, targets: Tensor, cap: float, vocab: int, fp8: bool) -> tuple[Tensor, Any]:
    """The targets' losses, [N, K], and what head_backward needs.

    The two are separate graphs because fp8 needs the logits' gradient by rows and by columns. Alone, both are written
    in tiles. Fused into the sum, which works row by row, the second would be written one scattered byte at a time.
    """
    head = head.to(h.dtype)
    z = fp8_product(h, head, FP8_HIDDEN, FP8_WEIGHT) if fp8 else product(h, head)  # [N, V]
    picked = (z.gather(1, targets).float() * (2 / cap)).sigmoid()
    squashed, odds = capped_odds(z, cap, vocab)
    total = odds.sum(1, keepdim=True)
    losses = total.log() - 2 * cap * picked
    if torch.compiler.is_compiling():  # a fused kernel works the odds out again faster than it reads them
        return losses, (total, z)
    return losses, (total, (squashed, odds))


def head_backward(
    kept: Any,
    weights: Tensor,
    head_grad: Tensor | None,
    h: Tensor,
    head: Tensor,
    targets: Tensor,
    cap: float,
    vocab: int,
    fp8: bool,
    log_total_grad: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The gradients of `h` and of the head, which is added to `head_grad` if given. The cap's slope is 4 s (1 - s)."""
    head = head.to(h.dtype)
    total, logits = kept
    factor = 4 / FP8_GRADIENT if fp8 else 4
    weights = weights * factor
    on_softmax = weights.sum(1, keepdim=True)
    if log_total_grad is not None:
        on_softmax = on_softmax + factor * log_total_grad
    per_odds = on_softmax / total
    if torch.compiler.is_compiling():
        squashed, odds = capped_odds(logits, cap, vocab)
        grad = odds * per_odds
        columns = torch.arange(len(head), dtype=torch.int32, device=h.device)
        for k in range(targets.size(1)):  # a comparison fuses with its neighbours; a scatter would not
            is_target = columns == targets[:, k, None].int()
            grad = torch.where(is_target, grad - weights[:, k, None], grad)
        grad = grad * squashed * (1 - squashed)
    else:
        squashed, odds = logits
        grad = odds.mul_(per_odds).scatter_add_(1, targets, -weights)
        torch.ops.aten.sigmoid_backward(grad, squashed, grad_input=grad)

    if fp8:
        grad = grad.to(torch.float8_e5m2)
        of_head = fp8_product(grad.T, h.T, FP8_GRADIENT, FP8_HIDDEN)
        of_h = fp8_product(grad, head.T, FP8_GRADIENT, FP8_WEIGHT)
    else:
        grad = grad.to(h.dtype)
        # Each device's order is the one in which the head is stored there.
        of_head = product(h.T, grad.T).T if h.device.type == "cpu" else product(grad.T, h.T)
        of_h = product(grad, head.T)
    return of_h, of_head if head_grad is None else head_grad.add_(of_head)


def pointer_losses(losses: Tensor, total: Tensor, cap: float, pointed: Tensor) -> Tensor:
    """[N, 1] losses with the copy pointer, from what head_forward gives. Its odds are e ** (logit + cap)."""
    return -with_copies(-losses, total.log() - cap, *pointed.split(1, -1))


def through_pointer(losses: Tensor, total: Tensor, cap: float, pointed: Tensor, weights: Tensor) -> list[Tensor]:
    """Those losses, then their weighted sum's gradients: of the head's losses, of log(total), and of `pointed`."""
    with torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in (losses, total, pointed)]
        mixed = pointer_losses(inputs[0], inputs[1], cap, inputs[2])
        loss_grad, total_grad, pointed_grad = torch.autograd.grad(mixed, inputs, weights)
    return [mixed.detach(), loss_grad, total_grad * total, pointed_grad]


class CappedLoss(torch.autograd.Function):
    """The weighted sum of losses, and its part from the first targets.

    Gradients are taken chunk by chunk in the forward pass, so no logits are kept.
    """

    @staticmethod
    def forward(
        ctx: Any, h: Tensor, head: Tensor, targets: Tensor, weights: Tensor, model: GPT, pointed: Any = None
    ) -> tuple[Tensor, Tensor]:
        ctx.head_sum = getattr(head, "gradient_sum", None) if head.requires_grad else None
        in_one_chunk = len(h) <= model.chunk_rows
        if not (in_one_chunk and model.kernels.fp8):  # else it goes to fp8 at once
            head = head.to(h.dtype)
        if h.device.type == "cpu":  # its products are faster with the head stored by columns
            head = head.T.contiguous().T
        head_grad = None if in_one_chunk else torch.zeros_like(head, dtype=torch.float32)
        h_grads = []
        pointed_grad: Any = None if pointed is None else torch.empty_like(pointed)
        losses = torch.empty_like(weights)
        for start in range(0, len(h), model.chunk_rows):
            chunk = slice(start, start + model.chunk_rows)
            inputs = (h[chunk], head, targets[chunk], model.cfg.logit_cap, model.vocab, model.kernels.fp8)
            losses[chunk], kept = model.head_forward(*inputs)
            its_weights = weights[chunk]
            log_total_grad = None
            if pointed is not None:
                its_weights = its_weights.clone()
                losses[chunk, :1], its_weights[:, :1], log_total_grad, pointed_grad[chunk] = through_pointer(
                    losses[chunk, :1], kept[0], model.cfg.logit_cap, pointed[chunk], weights[chunk, :1]
                )
            h_grad, head_grad = model.head_backward(kept, its_weights, head_grad, *inputs, log_total_grad)
            h_grads.append(h_grad)
            del kept  # before the next chunk's logits are made
        ctx.save_for_backward(h_grad if in_one_chunk else torch.cat(h_grads), head_grad, pointed_grad)
        sums = (losses * weights).sum(0)
        first = sums[0].clone()
        ctx.mark_non_differentiable(first)
        return sums.sum(), first

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        h_grad, head_grad, pointed_grad = ctx.saved_tensors
        if ctx.head_sum is None:
            head_grad = (head_grad.float() * upstream[0]).contiguous()
        else:
            ctx.head_sum.addcmul_(head_grad, upstream[0])
            head_grad = None
        grads = (h_grad * upstream[0], head_grad, None, None, None)
        return grads if pointed_grad is None else (*grads, pointed_grad * upstream[0])


def loss_chunk_rows(vocab: int, on_gpu: bool, compiled: bool) -> int:
    """Tokens per chunk of logits: enough to fill a GPU, or few enough for a CPU's cache."""
    if not on_gpu:
        return round_up(max(1, 6 * 2**20 // vocab), 64)
    # A power of two divides the usual micro-batches, so that one compiled shape serves.
    most_logits = 2**31 - 1 if compiled else 2**26  # the first is as far as 32-bit indices reach
    return 2 ** ((most_logits // round_up(vocab, 64)).bit_length() - 1)


# The code of part 1 that the fused kernel equals, as `fingerprint` gives it. Never update these to match an edit,
# unless you have changed head_forward and head_backward to match it too.
FUSED_CODE = {
    "head_logits": "c4f233c6748aad51",
    "chunk_loss": "717586505edc5e54",
    "logits_from": "f3c2ec7052b38147",
}
# Likewise for fused_block_forward: Block.forward, Block.mix and norm.
FUSED_BLOCK_CODE = ["39bade281f1f1822", "dedf5b7c997e950b", "e974588079e97995"]


@functools.cache
def fingerprint(function: Callable[..., Any]) -> str:
    """A digest of a function's code, whatever its comments and layout; empty if its source cannot be had."""
    if hasattr(function, "__wrapped__"):  # its source would be that of the function within
        return ""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, TypeError, SyntaxError, ValueError):
        return ""
    if isinstance(definition, ast.FunctionDef) and ast.get_docstring(definition):
        del definition.body[0]
    return hashlib.sha256(ast.unparse(definition).encode()).hexdigest()[:16]


def is_fusable(model: GPT, *methods: str) -> bool:
    """Whether these methods of the model are still what the fused kernel computes."""
    if torch.compiler.is_compiling():  # someone compiles the whole model, and that fuses the plain code
        return False
    for name in methods:
        method = getattr(model, name)
        if fingerprint(getattr(method, "__func__", method)) != FUSED_CODE[name]:
            return False
    return True


def has_fused_loss(model: GPT) -> bool:
    return is_fusable(model, "head_logits", "chunk_loss")


@functools.cache
def probes_gradients() -> bool:
    """Whether an edit of this file asks autograd for gradients. With fused sums, many never pass through it."""
    the_harness_does = ("through_pointer", "attention_error", "fused_dropout_error")
    probes = ("retain_grad", "register_hook", "register_full_backward_hook")
    for statement in ast.parse(own_source()).body:
        if getattr(statement, "name", "") in the_harness_does:
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("autograd.grad", *probes)):
                return True
    return False


def has_fused_block() -> bool:
    return [fingerprint(function) for function in (Block.forward, Block.mix, norm)] == FUSED_BLOCK_CODE


def loss_in_chunks(
    model: GPT, h: Tensor, targets: Tensor, weights: Tensor, *per_token: Tensor, **shared: Any
) -> tuple[Tensor, Tensor]:
    """model.chunk_loss, summed over chunks of the tokens so that whole logits are never held.

    Further tensors are cut into the same chunks, and keyword arguments are passed on whole.
    """
    if has_fused_loss(model) and not shared:
        with without_autocast(h.device):
            return CappedLoss.apply(h, model.head, targets, weights, model, *per_token)
    size = max(1, model.chunk_rows // 4)  # autograd keeps several copies of a chunk's logits
    objective = first = h.new_zeros((), dtype=torch.float32)
    for chunk in zip(*(x.split(size) for x in (h, targets, weights, *per_token)), strict=True):
        its_objective, its_first = recomputed(model.run_chunk, model, *chunk, **shared)
        objective = objective + its_objective
        first = first + its_first
    return objective, first


def next_token_losses(model: GPT, h: Tensor, rows: Tensor) -> Tensor:
    """[B, T] losses of the hidden states [B, T, D], in chunks and never in fp8."""
    losses = []
    if is_fusable(model, "head_logits", "logits_from"):
        cap = model.cfg.logit_cap
        head = model.head.to(model.dtype)
        states = h.flatten(0, 1).split(model.chunk_rows)
        targets = rows[:, 1:].reshape(-1, 1).split(model.chunk_rows)
        totals = []
        for chunk, its_targets in zip(states, targets, strict=True):
            its_losses, kept = model.head_forward(chunk, head, its_targets, cap, model.vocab, False)
            losses.append(its_losses)
            totals.append(kept[0])
            del kept  # before the next chunk's logits are made
        if model.pointer is not None:
            with model.autocast():
                pointed = model.run_pointer(model.pointer, h, rows, model.documents(rows[:, :-1]))
            losses = [pointer_losses(torch.cat(losses), torch.cat(totals), cap, pointed.flatten(0, 1))]
    else:
        size = max(1, model.chunk_rows // 4 // h.size(1))
        for chunk, its_rows in zip(h.split(size), rows.split(size), strict=True):
            logits = model.logits_from(chunk, its_rows[:, :-1])
            losses.append(F.cross_entropy(logits.flatten(0, 1).float(), its_rows[:, 1:].flatten(), reduction="none"))
    return torch.cat(losses).view(len(rows), -1)


# ---------------------------------------------------------------------------------------------------------------------
# 2.5 Memory, and FLOPs

USABLE_MEMORY = 0.94  # the part of a GPU's memory that a plan may fill


def count_parameters(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters())


def head_parameters(model: GPT) -> int:
    return round_up(model.vocab, 64) * model.cfg.n_embd


def added_matrix_parameters(model: GPT) -> int:
    """Those of matrices that an edit has added outside the blocks. A table that is only looked up costs no FLOPs."""
    count = 0
    for name, module in model.named_children():
        if name not in ("blocks", "head") and not isinstance(module, nn.Embedding):
            count += sum(p.numel() for p in module.parameters() if p.dim() == 2)
    return count


def flops_per_token(model: GPT, phase: Phase) -> tuple[float, float]:
    """Training FLOPs by the recipe's own formula, and as executed. A weight costs 2 forward and 4 backward."""
    cfg = model.cfg

    def attention(window: int) -> float:
        seen = min(window + 1, cfg.seq_len)
        mean_seen = seen - seen * (seen - 1) / (2 * cfg.seq_len)  # the first positions have fewer before them
        return 12 * cfg.n_embd * mean_seen

    head = 6 * head_parameters(model)
    matrices = [6 * sum(p.numel() for p in block.parameters() if p.dim() == 2) for block in model.blocks]
    short, long = window_sizes(cfg, phase.stage)
    layers = [matrices[i] + attention(long if is_long(cfg, i) else short) for i in range(cfg.n_layer)]
    added = 6 * added_matrix_parameters(model)

    passes = count_passes(cfg, phase.reuse)
    counted = head + sum(layers) * passes
    last_pass = sum(layers[i] for i in layer_order(cfg, phase.reuse))
    executed = head + last_pass * ((passes + 2) / 3)  # a pass without gradients costs a third
    if model.mtp_map is not None:
        extra_block = matrices[-1] + 6 * model.mtp_map.numel()
        counted += extra_block
        executed += extra_block + head + attention(cfg.seq_len)
    if cfg.flop_count == "nanochat":
        counted = head + sum(matrices) + 12 * cfg.n_layer * cfg.n_embd * cfg.seq_len
    return counted + added, executed + added


def running_averages(cfg: Config) -> list[str]:
    """The averages of the weights that the optimizer holds."""
    names = []
    if cfg.ema:
        names.append("ema")
    if cfg.average == "weights":
        names.append("average")
    return names


def memory_need(model: GPT, ranks: int, rows: int, recompute: bool) -> int:
    """An estimate of one rank's peak bytes."""
    cfg = model.cfg
    count = count_parameters(model)
    head = head_parameters(model)
    tokens = rows * cfg.seq_len
    itemsize = model.dtype.itemsize
    compiled = model.kernels.compile

    weights_and_gradients = 8 * count
    state_values = count * (1 + len(running_averages(cfg))) + 2 * head  # AdamW's two tables have variances too
    spares = 0  # the meta-gradient step's
    if not model.spares_on_host:
        rules, _ = assign_rules(model)
        spares = 4 * sum(p.numel() for p in plastic_parameters(model, rules).values())
    fixed = weights_and_gradients + spares + 4 * state_values // ranks + 12 * head + 2**30
    logits = min(model.chunk_rows, tokens) * model.vocab * (4 if compiled else 14)

    # What one call of a layer keeps of each token for the backward pass.
    streams = 9
    if cfg.extras:
        streams = 11 if compiled else 12
    values = streams * cfg.n_embd + (3 if cfg.mlp == "swiglu" else 2) * cfg.hidden
    layer = values * itemsize * (1 if compiled else 1.7)
    calls = len(layer_order(cfg, reuse=True)) + len(model.blocks) - cfg.n_layer
    cast_weights = 0
    if recompute:
        per_token = 2 * layer + calls * 2 * cfg.n_embd * 4
    else:
        per_token = (calls + 1) * layer
        if itemsize < 4:
            cast_weights = calls * itemsize * count_parameters(model.blocks[-1])
    if model.kernels.weight_copies:
        copies = itemsize * count_parameters(model.blocks)
        still_made = 0.0  # the part of a layer's matrices
        if model.kernels.joined_products:
            still_made = 2 / 3
        elif cfg.iha:
            still_made = 1 / 4
        cast_weights = copies + int(still_made * cast_weights)
    if cfg.copy_pointer:  # a few copies of its attention, in fp32
        per_token += 16 * cfg.seq_len
    return int(fixed + logits + cast_weights + tokens * per_token)


def without_much_padding(cfg: Config, ranks: int, most: int) -> int:
    """The most rows, up to `most`, that pad a step by a twentieth or less: 16 rows go faster as 4 x 4 than as 3 x 6."""
    rows, count = micro_batch_plan(cfg, ranks, 1)
    needed = rows * count
    for size in range(most, 1, -1):
        rows, count = micro_batch_plan(cfg, ranks, size)
        if rows * count <= 1.05 * needed:
            return size
    return 1


def fit_memory(model: GPT, ranks: int, memory: float) -> tuple[int, bool] | None:
    """The most rows per micro-batch that fit, and whether layers must be recomputed; None if nothing fits.

    As a last resort it sets model.spares_on_host, which keeps the meta-gradient step's copies off the device.
    """
    cfg = model.cfg
    most = min(cfg.device_batch_size, ceil_div(cfg.batch_rows, ranks))
    for recompute, on_host in ((cfg.activation_checkpointing, False), (True, False), (True, True)):
        model.spares_on_host = on_host
        need = functools.partial(memory_need, model, ranks, recompute=recompute)
        if rows := bisect.bisect_right(range(1, most + 1), USABLE_MEMORY * memory, key=need):
            return (rows if rows == most else without_much_padding(cfg, ranks, rows)), recompute
    return None


def shapes_only(cfg: Config, vocab: int, kernels: Kernels, on_gpu: bool) -> GPT:
    """The model for counting and estimating. On the meta device it takes no memory."""
    try:
        model = GPT(cfg, vocab, Kernels(kernels.precision), torch.device("meta"))
    except RuntimeError:  # an edit reads a tensor's values while it builds the model
        model = GPT(cfg, vocab, Kernels(kernels.precision), torch.device("cpu"))
    model.kernels = kernels
    model.chunk_rows = loss_chunk_rows(vocab, on_gpu, kernels.compile)
    return model


def free_memory(world: World) -> int:
    """The bytes that every rank can still take of its GPU; 0 for any other device.

    The driver's context and other processes hold some of a card. What torch has reserved but does not use is free.
    """
    device = world.device
    if device.type != "cuda":
        return 0
    untaken, _ = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return min(world.gather(untaken + cached))


def cpu_memory(model: GPT, ranks: int) -> float:
    """On a CPU, larger micro-batches gain nothing, so activations get a fixed allowance."""
    return (memory_need(model, ranks, 1, True) + 4 * 2**30) / USABLE_MEMORY


@contextlib.contextmanager
def garbage_collector_paused() -> Iterator[None]:
    """A collection on one rank would stall all the others. It runs between steps instead."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, so that every step would fault all its activations in again."""
    trim_threshold = -1  # mallopt's names for its settings
    mmap_threshold = -3
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 2**25)
        mallopt(trim_threshold, 2**30)


# ---------------------------------------------------------------------------------------------------------------------
# 2.6 Ranks


def node_name() -> str:
    return os.environ.get("SLOWRUN_NODE") or socket.gethostname()


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def capability_of(device: torch.device) -> float:
    if device.type != "cuda":
        return 0.0
    major, minor = torch.cuda.get_device_capability(device)
    return major + minor / 10


def leave(code: int, message: str = "") -> NoReturn:
    """Exit now. An orderly exit would wait for threads, and for ranks that may be gone."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        if message:
            sys.stderr.write(message + "\n")
        sys.stderr.flush()
    os._exit(code)


def choose_device(cfg: Config, local_rank: int) -> torch.device:
    found = torch.cuda.device_count()
    if cfg.device == "cpu" or (cfg.device == "auto" and not found):
        return torch.device("cpu")
    needed = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    usable = found if torch.cuda.is_available() else 0
    if usable < needed:
        cause = "check nvidia-smi and the job's GPU request" if torch.version.cuda else "this torch is a CPU build"
        raise UserError(
            f"asked for {needed} GPU(s) on {node_name()} but torch {torch.__version__} can use {usable}: "
            f"{cause}. Run `bash submit.sh doctor`, or pass --device cpu"
        )
    return torch.device("cuda", local_rank)


class Heartbeat(NamedTuple):
    node: str
    collectives: int  # how many the rank has entered
    number: int


class World:
    """This process among the ranks: the collectives, and a watchdog that names a rank that holds the others up."""

    def __init__(self, device: torch.device, rank: int = 0, size: int = 1) -> None:
        self.device = device
        self.rank = rank
        self.size = size
        self.writes = rank == 0  # whether this process writes the run folder
        self.control: Any = None  # a group between the CPUs, for small messages that must not wait for a GPU

        self.meetings = 0  # collectives entered
        self.last_tick = time.monotonic()
        self.patience = math.inf  # seconds without a tick that end the run
        self.longest_wait = math.inf  # the patience while starting, compiling and waiting for the disk
        self.seen: dict[int, tuple[Heartbeat, float]] = {}  # each rank's last heartbeat, and when it came

    @staticmethod
    def join(cfg: Config) -> World:
        """Take the place that torchrun gives this process, or be the only rank."""
        rank = int(os.environ.get("RANK", 0))
        size = int(os.environ.get("WORLD_SIZE", 1))
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        world = World(choose_device(cfg, local_rank), rank, size)
        world.writes = rank == 0 or (cfg.mirror and local_rank == 0)
        world.longest_wait = max(3 * cfg.hang_timeout, 300)
        world.patience = world.longest_wait

        on_gpu = world.device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(world.device)
        else:
            keep_freed_memory()
        if size > 1:
            limit = timedelta(seconds=world.patience + 60)  # the watchdog speaks first, as it can name the culprit
            if on_gpu:
                dist.init_process_group("nccl", timeout=limit, device_id=world.device)
            else:
                dist.init_process_group("gloo", timeout=limit)
            world.control = dist.new_group(backend="gloo", timeout=limit)
            threading.Thread(target=world.beat, daemon=True).start()
        threading.Thread(target=world.watch, daemon=True).start()
        return world

    def kernels(self, cfg: Config) -> Kernels:
        """The paths that every rank can take. Ranks on different ones would not enter the same collectives."""

        def obstacle(path: Kernels) -> str:
            for node, why in self.gather([node_name(), obstacle_to(path, cfg, self.device)]):
                if why:
                    return f"{why}, on {node}"
            return ""

        oldest = min(self.gather(capability_of(self.device)))
        return choose_kernels(cfg, oldest, obstacle)

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)

    def send(self, x: Tensor) -> Tensor:
        """To the device, without waiting for it."""
        if self.device.type == "cuda":
            return x.pin_memory().to(self.device, non_blocking=True)
        return x.to(self.device)

    def sum(self, x: Tensor) -> Tensor:
        """All-reduce, in place."""
        self.tick()
        if self.size > 1:
            dist.all_reduce(x)
        return x

    def share(self, x: Tensor, source: int = 0) -> Tensor:
        """Broadcast, in place."""
        self.tick()
        if self.size > 1:
            dist.broadcast(x, source)
        return x

    def tell(self, value: Any, source: int = 0) -> Any:
        """One rank's value, on every rank. It travels as JSON, so nothing is unpickled."""
        if self.size == 1:
            return value
        text = json.dumps(value).encode()
        size = torch.tensor(len(text))
        dist.broadcast(size, source, group=self.control)
        if self.rank == source:
            buffer = torch.tensor(list(text), dtype=torch.uint8)
        else:
            buffer = torch.empty(int(size), dtype=torch.uint8)
        dist.broadcast(buffer, source, group=self.control)
        return json.loads(buffer.numpy().tobytes())

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        self.tick()
        return [self.tell(value, source) for source in range(self.size)]

    def agree(self, *flags: bool) -> list[bool]:
        """Whether any rank has set each flag. It travels between CPUs, so no GPU is waited for."""
        self.tick()
        votes = torch.tensor(flags, dtype=torch.int32)
        if self.size > 1:
            dist.all_reduce(votes, group=self.control)
        return votes.bool().tolist()

    def tick(self, meeting: bool = True) -> None:
        """Tell the watchdog of progress. Collectives are counted: whoever has entered fewest keeps the rest waiting."""
        if meeting:
            self.meetings += 1
        self.last_tick = time.monotonic()

    def beat(self) -> None:
        """Publish this rank's heartbeat twice a second, and read the others'."""
        with contextlib.suppress(Exception):  # the store has gone, and rank 0's heartbeat with it
            store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
            keys = [f"heartbeat/{rank}" for rank in range(self.size)]
            for number in itertools.count():
                store.set(keys[self.rank], json.dumps(Heartbeat(node_name(), self.meetings, number)))
                for rank, text in enumerate(store.multi_get(keys)):
                    beat = Heartbeat(*json.loads(text))
                    if rank not in self.seen or self.seen[rank][0] != beat:
                        self.seen[rank] = (beat, time.monotonic())
                time.sleep(0.5)

    def culprits(self) -> str:
        """The ranks whose heartbeat has stopped, or else those that the others are waiting for."""
        if self.size == 1:
            return f"rank 0 on {node_name()}"
        beats = {rank: beat for rank, (beat, _) in self.seen.items()}
        ranks = [rank for rank, (_, heard) in self.seen.items() if time.monotonic() - heard > 2]
        if self.rank in ranks:  # even our own is missing, so the store has gone
            ranks = [0]
        elif not ranks:
            furthest = max((beat.collectives for beat in beats.values()), default=0)
            ranks = [rank for rank, beat in beats.items() if beat.collectives < furthest]
        return ", ".join(f"rank {rank} on {beats[rank].node}" for rank in ranks) or "a device or the network"

    def watch(self) -> None:
        launcher = os.getppid()
        while time.monotonic() - self.last_tick < self.patience:
            if "LOCAL_RANK" in os.environ and os.getppid() != launcher:
                leave(1, f"error: rank {self.rank} on {node_name()} has lost its launcher")
            time.sleep(0.25)
        leave(1, f"error: no progress for {self.patience:.0f} s (--hang-timeout): {self.culprits()} stopped responding")


# ---------------------------------------------------------------------------------------------------------------------
# 2.7 Sharded optimizer


# The names that the recipes' own parameters have. A step updates these even if it does not use them, as when
# stochastic depth omits their layer. Any other parameter is then left alone, as torch.optim would leave it.
RECIPE_PARAMETER = (
    r"embedding|head|mtp_map|pointer\.(wq|wk|gain|sink|spare_row)|"
    r"blocks\.\d+\.(skip|keep|blend|w[qkvo123]|mix_[qkv]|value_map|value_gate|xsa|head_gate)"
)


def is_recipes_own(name: str) -> bool:
    return bool(re.fullmatch(RECIPE_PARAMETER, name))


def is_hooked(p: Tensor) -> bool:
    """Whether an edit has called p.register_hook. Its gradient must then come through autograd, and no shortcut."""
    return bool(p._backward_hooks)


def role_of(name: str) -> str:
    """The last part of a parameter's name: blocks.3.wq has the role wq."""
    return name.rpartition(".")[2]


def rule_for(cfg: Config, role: str) -> Rule:
    """A role's rule, or Muon's."""
    muon = Rule(cfg.lr_multiplier * cfg.matrix_lr, betas=None, decays=True)
    return update_rules(cfg).get(role, muon)


def fits(name: str, key: str) -> bool:
    return fnmatch.fnmatchcase(name, key) or fnmatch.fnmatchcase(name, f"*.{key}")


def describe_rule(rule: Rule) -> str:
    text = f"{'AdamW' if rule.betas else 'Muon'}, learning rate {rule.lr:.3g}"
    return f"{text}, with weight decay" if rule.decays else text


def assign_rules(model: GPT) -> tuple[dict[str, Rule], list[str]]:
    """The rule of each trained parameter, and notes on those that took a default and on keys that fit nothing."""
    table = update_rules(model.cfg)
    rules = {}
    notes = []
    for name, p in model.named_parameters():
        if not p.requires_grad:
            continue
        keys = [key for key in table if fits(name, key)]
        if keys:
            rule = table[keys[0]]
        else:
            rule = default_rule(model.cfg, model.vocab, model.get_submodule(name.rpartition(".")[0]), p)
            in_any_layer = re.sub(r"^blocks\.\d+", "blocks.*", name)
            notes.append(f"{in_any_layer} is not in update_rules, so it takes a default: {describe_rule(rule)}")
        if not rule.betas and p.dim() < 2:
            raise UserError(f"{name} is no matrix, so Muon cannot update it: give it betas in update_rules")
        rules[name] = rule
    for key in table:
        may_be_absent = is_recipes_own(key) or is_recipes_own(f"blocks.0.{key}")
        if not may_be_absent and not any(fits(name, key) for name in rules):
            notes.append(f"the key {key!r} of update_rules fits no parameter")
    return rules, list(dict.fromkeys(notes))


def parameters_behind(objective: Tensor) -> set[int]:
    """The ids of the parameters that a backward pass from here will reach."""
    found = set()
    seen = set()
    waiting: list[Any] = [objective.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                found.add(id(node.variable))
            waiting += [following for following, _ in node.next_functions]
    return found


@dataclass(eq=False)
class Piece:
    """Some matrices of one shape, or some rows of a table. One rank, its owner, holds their state and updates them."""

    bank: str  # the name of the bank's first parameter
    rule: Rule
    span: slice  # among the bank's units
    units: int  # in the whole bank: its parameters, or a table's rows
    shape: tuple[int, ...]  # of one unit
    params: list[Tensor]
    flat: Tensor  # [units in the span, values in a unit]: the memory that the parameters are views of
    flat_grad: Tensor
    owner: int = 0
    state: dict[str, Tensor] = field(default_factory=dict)
    travels_rounded: bool = False  # after a step, the other ranks get its weights in bf16

    def stacked(self, flat: Tensor) -> Tensor:
        """[units in the span, *shape], without the padding."""
        return flat[:, : math.prod(self.shape)].view(-1, *self.shape)

    def state_shapes(self, cfg: Config) -> dict[str, tuple[int, ...]]:
        full = (len(self.flat), *self.shape)
        shapes = {"momentum": full, "variance": full}
        if not self.rule.betas:  # Muon's is one value for each row, or for each column of a wide matrix
            *stack, outputs, inputs = full
            shapes["variance"] = (*stack, outputs, 1) if outputs >= inputs else (*stack, 1, inputs)
        for name in running_averages(cfg):
            shapes[name] = full
        return shapes


def refuse_undeclared(keys: set[str], function: str) -> None:
    """Only declared state is sharded, saved and restored. Any other would be lost without a word."""
    if keys:
        key = min(keys)
        raise UserError(
            f'{function} adds state["{key}"], which no checkpoint would hold. Declare it in Piece.state_shapes, as in '
            f'shapes["{key}"] = full; it then starts as zeros'
        )


class Optimizer:
    """Muon and AdamW, with the state divided among the ranks.

    Parameters of one shape and rule become views of one bank, which is cut into pieces. A piece's gradient is summed
    on its owner while the backward pass goes on, and its new weights are sent out while other pieces are updated.
    A bank is the same at every world size, and so is a checkpoint.
    """

    def __init__(self, model: GPT, world: World) -> None:
        self.cfg = model.cfg
        self.world = world
        self.updates = 0
        self.dtype = torch.bfloat16 if model.kernels.precision == "bf16" else torch.float32  # for orthogonalising
        self.muon = model.compiled(muon_update)
        self.rules, _ = assign_rules(model)
        self.vocab = model.vocab

        pieces = [piece for members in self.banks(model) for piece in self.cut(members)]
        self.assign_owners(pieces)
        # Every rank must start its transfers in one order. This is the order in which gradients become ready.
        # Where an edit uses its own parameters is unknown, so those go last.
        first_use = [model.embedding, *model.blocks.parameters(), model.mtp_map, model.head]
        place = {id(p): index for index, p in enumerate(first_use)}
        self.pieces = sorted(pieces, key=lambda piece: -place.get(id(piece.params[0]), -1))
        self.mine = [piece for piece in self.pieces if piece.owner == world.rank]
        self.added = [piece for piece in self.pieces if not is_recipes_own(piece.bank)]

        self.used: set[int] = set()  # the parameters that have had a gradient in this step, on this rank
        self.unused: set[Piece] = set()  # the added pieces that have had none on any rank
        self.ready: set[int] | None = None  # during a step's last backward pass, the parameters that it has finished
        self.transfers: list[Any] = []
        self.holds_rounded = False  # whether other ranks' weights are here only as far as bf16 has them
        for name, p in model.named_parameters():
            if name in self.rules:
                p.register_post_accumulate_grad_hook(self.on_gradient)
        if model.kernels.fused_sums:
            for name in filter(is_recipes_own, self.rules):  # an added one counts as used only if autograd reaches it
                matrix: Any = model.get_parameter(name)
                if not is_hooked(matrix):
                    matrix.gradient_sum = matrix.grad.data

    def banks(self, model: GPT) -> list[dict[str, Tensor]]:
        banks: dict[Any, dict[str, Tensor]] = {}
        for name, rule in self.rules.items():
            p = model.get_parameter(name)
            if not is_recipes_own(name) or p.dim() > 2:  # alone, so that a step can leave it out
                kind = name
            elif rule.betas:  # by role, so that the banks do not depend on which learning rates happen to be equal
                kind = role_of(name)
            else:
                kind = "muon"
            banks.setdefault((kind, rule, p.shape), {})[name] = p
        return list(banks.values())

    def cut(self, members: dict[str, Tensor]) -> Iterator[Piece]:
        """Move a bank's parameters into one tensor, and cut that into pieces."""
        name = next(iter(members))
        rule = self.rules[name]
        params = list(members.values())
        first = params[0]
        # A table with a row for each token is large, and AdamW can update its rows on different ranks.
        has_token_rows = first.dim() == 2 and len(first) >= self.vocab and first.size(1) % 4 == 0
        is_table = has_token_rows and bool(rule.betas) and not name.startswith("blocks.")
        units = len(first) if is_table else len(params)
        shape = tuple(first.shape[1:] if is_table else first.shape)

        # Padded, because compiled kernels assume that every parameter starts on a 16-byte boundary.
        flat = first.new_zeros(units, round_up(math.prod(shape), 4), dtype=torch.float32)
        flat_grad = torch.zeros_like(flat)
        for index, p in enumerate(params):
            value, grad = (x if is_table else x[index, : p.numel()].view(shape) for x in (flat, flat_grad))
            p.data = value.copy_(p.detach())
            p.grad = grad

        if flat.numel() < 2**12:  # not worth several transfers
            spread = 1
        elif is_table:
            spread = min(self.world.size, 8)
        else:
            spread = self.world.size
        bounded = ceil_div(flat.numel(), 2**26)  # an update takes a few temporary copies of its piece
        count = min(units, max(spread, bounded))
        for start, stop in itertools.pairwise(units * i // count for i in range(count + 1)):
            span = slice(start, stop)
            its_params = params if is_table else params[span]
            yield Piece(name, rule, span, units, shape, its_params, flat[span], flat_grad[span])

    @staticmethod
    def cost(piece: Piece) -> int:
        return piece.flat.numel() * (1 if piece.rule.betas else 2)

    def assign_owners(self, pieces: list[Piece]) -> None:
        """The costliest piece first, each to the rank that has least so far."""
        load = [0] * self.world.size
        for piece in sorted(pieces, key=lambda piece: -self.cost(piece)):
            piece.owner = load.index(min(load))
            load[piece.owner] += self.cost(piece)
            if piece.owner == self.world.rank:
                piece.state = {key: piece.flat.new_zeros(shape) for key, shape in piece.state_shapes(self.cfg).items()}

    def expect_last_pass(self, reached: set[int]) -> None:
        """Send each gradient as soon as it is complete. One that this pass does not reach is complete already."""
        self.ready = {id(p) for piece in self.pieces for p in piece.params} - reached
        self.send_gradients(self.ready)

    def on_gradient(self, p: Tensor) -> None:
        self.used.add(id(p))
        if self.ready is None:
            return
        if id(p) in self.ready:
            raise UserError(
                "a parameter got more gradient after its own had left for another rank: "
                "if you call torch.utils.checkpoint, pass use_reentrant=False"
            )
        self.ready.add(id(p))
        self.send_gradients(self.ready)

    def send_gradients(self, ready: set[int] | None = None) -> None:
        """Start the next transfers, as far as their parameters are ready; without `ready`, all that are left."""
        if self.world.size == 1:
            return
        for piece in self.pieces[len(self.transfers) :]:
            if ready is not None and any(id(p) not in ready for p in piece.params):
                return
            self.transfers.append(dist.reduce(piece.flat_grad, piece.owner, async_op=True))

    def finish_gradients(self) -> Tensor:
        """Wait until the owners hold the summed gradients; return this rank's share of their squared norm."""
        self.world.tick()
        self.send_gradients()
        for transfer in self.transfers:
            transfer.wait()
        self.ready = None
        self.transfers = []
        if not self.mine:
            return torch.zeros((), device=self.world.device)
        gradients = [piece.flat_grad.view(-1) for piece in self.mine]
        return torch.stack([torch.dot(grad, grad) for grad in gradients]).sum()

    def zero_gradients(self) -> None:
        for piece in self.pieces:
            piece.flat_grad.zero_()
        self.used.clear()

    @torch.no_grad()
    def update(self, piece: Piece, phase: Phase, scale: Tensor | None) -> None:
        if piece in self.unused:
            return
        weights = piece.stacked(piece.flat)
        grad = piece.stacked(piece.flat_grad)
        if scale is not None:
            grad.mul_(scale)
        if self.updates == 1 and not piece.shape:
            # While every branch is zero, a scale has no gradient. Adam would make a full step of the rounding error.
            grad.masked_fill_(grad.abs() < 1e-8, 0)
        if piece.rule.betas:
            declared = set(piece.state)
            adamw_update(weights, grad, piece.state, piece.rule, phase, self.updates)
            refuse_undeclared(piece.state.keys() - declared, "adamw_update")
            return
        decay = phase.weight_decay if piece.rule.decays else 0.0
        dials = [piece.rule.lr * phase.lr, decay, phase.momentum]
        self.apply_muon(self.muon, weights, grad, piece.state, dials)

    def apply_muon(
        self, muon: Callable[..., None], weights: Tensor, grad: Tensor, state: dict[str, Tensor], dials: list[float]
    ) -> None:
        # A parameter with more than two dimensions is a stack of matrices itself.
        weights, grad = (x.detach().flatten(0, -3) for x in (weights, grad))
        views = {key: state[key].flatten(0, -3) for key in self.own_state(state)}
        given = dict(views)
        on_device = self.world.send(torch.tensor(dials))
        muon(weights, grad, given, on_device, self.cfg.muon == "polar", self.cfg.muon_row_norm, self.dtype)
        refuse_undeclared(given.keys() - views.keys(), "muon_update")
        for key, view in views.items():
            if given[key] is not view:  # the update has assigned to it, and not changed it in place
                view.copy_(given[key])

    def own_state(self, state: dict[str, Tensor]) -> list[str]:
        """The keys that belong to the update rule. The others are averages of the weights."""
        return [key for key in state if key not in running_averages(self.cfg)]

    @torch.no_grad()
    def compiled_muon_error(self, piece: Piece) -> float:
        """Against the plain code, over two steps on made-up values of this piece's shape."""
        results = []
        for muon in (self.muon, muon_update):
            generator = torch.Generator(self.world.device).manual_seed(0)
            weights, grad = (piece.stacked(torch.empty_like(piece.flat)) for _ in range(2))
            weights.normal_(std=max(piece.shape) ** -0.5, generator=generator)  # as large as an update is
            before = weights.clone()
            state = {key: torch.zeros_like(piece.state[key]) for key in self.own_state(piece.state)}
            for _ in range(2):
                self.apply_muon(muon, weights, grad.normal_(generator=generator), state, [0.1, 0.25, 0.9])
            results.append([weights - before, *state.values()])
        errors = [relative_error(ours, plain) for ours, plain in zip(*results, strict=True)]
        return torch.stack(errors).max().item()

    def check_muon(self) -> None:
        """Compile the update for each of this rank's shapes. If it is wrong for one, the plain code runs instead."""
        if self.muon is muon_update:
            return
        pieces = {(piece.shape, len(piece.flat)): piece for piece in self.mine if not piece.rule.betas}
        for piece in pieces.values():
            error = self.compiled_muon_error(piece)
            # bf16 explains 2%. A thin matrix has too few singular values to average over, and 9% has been seen.
            allowed = 0.08 if min(piece.shape[-2:]) >= 32 else 0.3
            if not error < allowed:
                print(f"note: rank {self.world.rank} runs Muon uncompiled: compiled, it is {error:.0%} off", flush=True)
                self.muon = muon_update
                return

    def round_transfers(self, exact: set[int]) -> None:
        """Send in bf16 the weights that are only ever used in bf16. Those with an id in `exact` are not."""
        for piece in self.pieces:
            multiplied = is_recipes_own(piece.bank) and (piece.bank == "head" or not piece.rule.betas)
            piece.travels_rounded = multiplied and not any(id(p) in exact for p in piece.params)

    @torch.no_grad()
    def each_piece(self, change: Callable[[Piece], Any], rounded: bool = False) -> None:
        """Let the owners change their pieces' weights, and broadcast the result."""
        owned = [[piece for piece in self.pieces if piece.owner == rank] for rank in range(self.world.size)]
        transfers = []
        for turn in itertools.zip_longest(*owned):  # all ranks work on one piece each, and send it while on the next
            if turn[self.world.rank]:
                change(turn[self.world.rank])
            for piece in filter(None, turn) if self.world.size > 1 else ():
                parcel = piece.flat
                if rounded and piece.travels_rounded:
                    parcel = torch.empty_like(piece.flat, dtype=torch.bfloat16)
                    if piece.owner == self.world.rank:
                        parcel.copy_(piece.flat)
                transfers.append((piece, parcel, dist.broadcast(parcel, piece.owner, async_op=True)))
        self.world.tick()
        for piece, parcel, transfer in transfers:
            transfer.wait()
            if parcel is not piece.flat and piece.owner != self.world.rank:
                piece.flat.copy_(parcel)
        self.holds_rounded = any(parcel is not piece.flat for piece, parcel, _ in transfers)

    def broadcast_weights(self) -> None:
        """Give every rank the owners' weights."""
        self.each_piece(change=lambda piece: None)

    def make_exact(self) -> None:
        """Call this on every rank before the weights are read for anything but a step."""
        if self.holds_rounded:
            self.broadcast_weights()

    def step(self, phase: Phase, scale: Tensor | None = None) -> None:
        self.updates += 1
        self.each_piece(lambda piece: self.update(piece, phase, scale), rounded=True)

    def blend(self, key: str, share: float) -> None:
        """Move a running average toward the present weights."""
        for piece in self.mine:
            piece.state[key].lerp_(piece.stacked(piece.flat), share)

    def swap(self, key: str) -> None:
        """Exchange the weights with a running average."""

        def exchange(piece: Piece) -> None:
            weights = piece.stacked(piece.flat)
            before = weights.clone()
            weights.copy_(piece.state[key])
            piece.state[key] = before

        self.each_piece(exchange)

    def state_parts(self) -> Iterator[tuple[str, Piece, Tensor]]:
        """Each piece's state in bank order: the real tensor on its owner, and a scratch one elsewhere."""
        for piece in sorted(self.pieces, key=lambda piece: (piece.bank, piece.span.start)):
            for key, shape in piece.state_shapes(self.cfg).items():
                tensor = piece.state[key] if piece.state else piece.flat.new_empty(shape)
                yield f"{key}/{piece.bank}", piece, tensor


# ---------------------------------------------------------------------------------------------------------------------
# 2.8 Engine

LARGEST_LOSS_SCALE = 2.0**24


def seed_draws(*place: int) -> np.random.Generator:
    """Seed dropout, and return a generator for other draws. Both follow from the step, so no state needs saving."""
    rng = np.random.default_rng(place)
    torch.manual_seed(int(rng.integers(2**62)))
    return rng


def is_out_of_memory(error: Exception) -> bool:
    """On a GPU. cuBLAS, Triton and the compiler each have their own way to say it."""
    return isinstance(error, RuntimeError) and bool(
        re.search("out of memory|OutOfMemoryError|ALLOC_FAILED", repr(error))
    )


def even_size(rows: int, most: int) -> int:
    """The size of the fewest equal micro-batches that hold these rows."""
    count = ceil_div(rows, most)
    return ceil_div(rows, count)


def meta_groups(cfg: Config, total: int, ranks: int) -> int:
    """The groups that a meta-gradient step of `total` rows forms; 0 if there is no such step.

    A group stays on one rank, so no rank is left idle for want of one. Each needs a row for either half.
    """
    if not cfg.mg_every or not cfg.mg_step_norm:
        return 0
    return min(max(cfg.mg_groups, ranks), total // 2)


def meta_gradient_notes(cfg: Config, ranks: int) -> list[str]:
    """How the meta-gradient step on these ranks departs from the recipe's, and what it costs."""
    if not cfg.mg_every or not cfg.mg_step_norm:
        return []
    groups = meta_groups(cfg, cfg.batch_rows, ranks)
    notes = []
    if not groups:
        return ["the meta-gradient step is off: it needs two rows in a step, and this one has one"]
    if groups > cfg.mg_groups:
        notes.append(
            f"the meta-gradient step forms {groups} groups, not {cfg.mg_groups}, as there are {ranks} ranks: "
            f"give --mg-groups {groups} to runs on fewer that you compare with this one"
        )
    elif groups < cfg.mg_groups:
        notes.append(
            f"the meta-gradient step forms {groups} groups, not {cfg.mg_groups}: "
            f"each needs two of the step's {cfg.batch_rows} rows"
        )
    if groups % ranks:
        idle = 1 - groups / round_up(groups, ranks)
        notes.append(f"{groups} groups do not divide among {ranks} ranks, which will idle {idle:.0%} of the time")
    return notes


def micro_batch_rows(total: int, ranks: int, groups: int, most: int) -> int:
    """The one size of a step's micro-batches. They divide a rank's rows, or else each half of a group."""
    share = ceil_div(total, 2 * groups if groups else ranks)
    return even_size(share, most)


def micro_batch_plan(cfg: Config, ranks: int, most: int) -> tuple[int, int]:
    """The largest micro-batch of the run, and how many of those the busiest rank takes in a step."""
    total = cfg.batch_rows
    groups = meta_groups(cfg, total, ranks) if cfg.mg_every == 1 else 0
    rows = micro_batch_rows(total, ranks, groups, most)
    if groups:
        halves = 2 * ceil_div(groups, ranks)
        return rows, halves * ceil_div(total, 2 * groups * rows)
    return rows, ceil_div(total, ranks * rows)


def plastic_parameters(model: GPT, rules: dict[str, Rule]) -> dict[str, Tensor]:
    cfg = model.cfg
    if not meta_groups(cfg, cfg.batch_rows, ranks=1):
        return {}
    plastic: dict[str, Tensor] = {
        name: model.get_parameter(name) for name, rule in rules.items() if is_plastic(cfg, name, rule)
    }
    if not plastic:
        raise UserError(
            f"--mg-plastic {cfg.mg_plastic} finds no matrix to move in this model: "
            "name them in is_plastic, or use --mg-plastic matrix_all or --mg-every 0"
        )
    return plastic


class WeightCopies:
    """The layers' large matrices in the activations' precision, to stand in for them over several micro-batches."""

    ROLES = ("wq", "wk", "wv", "wo", "value_map", "w1", "w2", "w3")

    def __init__(self, model: GPT, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.places: list[tuple[nn.Module, str, Tensor]] = []  # a block, a role, and the parameter that it has there
        self.copies: dict[Tensor, nn.Parameter] = {}
        if not model.kernels.weight_copies:
            return
        for block, role in itertools.product(model.blocks, self.ROLES):
            p = getattr(block, role, None)
            if isinstance(p, nn.Parameter) and p.requires_grad and not is_hooked(p):
                self.places.append((block, role, p))
                self.copies[p] = nn.Parameter(torch.empty_like(p, dtype=model.dtype))
                self.copies[p].gradient_sum = getattr(p, "gradient_sum", None)  # type: ignore[attr-defined]
                self.copies[p].register_post_accumulate_grad_hook(functools.partial(self.pass_gradient_on, p))

    def pass_gradient_on(self, p: Any, its_copy: Tensor) -> None:
        if its_copy.grad is not None:
            p.grad.add_(its_copy.grad)
        its_copy.grad = None
        self.optimizer.on_gradient(p)

    def originals(self, ids: set[int]) -> set[int]:
        return ids | {id(p) for p, its_copy in self.copies.items() if id(its_copy) in ids}

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """The copies are made afresh each time, so whatever changed the weights in between takes effect."""
        try:
            for block, role, p in self.places:
                self.copies[p].data.copy_(p.detach())
                self.copies[p].requires_grad_(p.requires_grad)  # an edit may freeze it for some steps
                self.copies[p].grad = None  # a pass that ran out of memory may have left one
                setattr(block, role, self.copies[p])
            yield
        finally:
            for block, role, p in self.places:
                setattr(block, role, p)


@torch.no_grad()
def sees_later_tokens(cfg: Config, vocab: int, bos: int, device: torch.device) -> bool:
    """Whether the model's predictions change with the tokens after them. Its losses would then mean nothing.

    The run's own model is built in fp32, where rounding is far below any leak that training could use.
    """
    model = GPT(cfg, vocab, Kernels(), device).eval()
    model.bos = bos
    for p in model.parameters():
        if p.is_floating_point():  # a branch that starts at zero would hide what it sees
            p.add_(torch.randn_like(p), alpha=p.size(-1) ** -0.5 if p.dim() >= 2 else 0.25)
    phase = Phase(stage=len(cfg.windows) - 1, reuse=cfg.reuse != "none")
    tokens = torch.randint(vocab, (1, cfg.seq_len), device=device)
    kept = cfg.seq_len // 2 | 1  # odd, so that it falls within any block of positions that an edit pools
    changed = torch.cat([tokens[:, :kept], (tokens[:, kept:] + 1) % vocab], 1)

    def early_logits(row: Tensor) -> Tensor:
        torch.manual_seed(0)  # in case an edit draws at random even in evaluation
        h = model(row, phase)
        near = slice(max(0, kept - 128), kept + 128)  # whole logits might not fit
        return model.logits_from(h[:, near], row[:, near])[:, : kept - near.start]

    return not torch.allclose(early_logits(tokens), early_logits(changed), rtol=0, atol=1e-3, equal_nan=True)


def model_notes(model: GPT, ranks: int) -> list[str]:
    """What a user should know of how this model is trained."""
    _, notes = assign_rules(model)
    if not has_fused_loss(model):
        notes.append("the loss is edited, so it runs as it is written: not as the fused kernel, and not in fp8")
    if model.spares_on_host and model.cfg.mg_every:
        notes.append("the meta-gradient step's copies of the weights fit only in host memory, which is much slower")
    return notes + meta_gradient_notes(model.cfg, ranks)


class Engine:
    """A model and its optimizer on one rank: turns this rank's rows into a step, in micro-batches that fit."""

    def __init__(self, cfg: Config, vocab: int, kernels: Kernels, world: World) -> None:
        self.cfg = cfg
        self.world = world
        memory = free_memory(world)
        torch.manual_seed(cfg.seed)
        self.model = GPT(cfg, vocab, kernels, world.device)
        fit = fit_memory(self.model, world.size, memory or cpu_memory(self.model, world.size))
        self.micro, self.model.recompute = fit or (1, True)  # the most rows in a micro-batch

        self.optimizer = Optimizer(self.model, world)
        # Different GPU models initialise differently from one seed, so copy the owners' weights.
        self.optimizer.broadcast_weights()
        for x in named_state(self.model).values():
            if not x.requires_grad:
                world.share(x)
        plastic = plastic_parameters(self.model, self.optimizer.rules)
        self.plastic: list[tuple[Any, Tensor]] = []
        for p in plastic.values():
            self.plastic.append((p, torch.empty_like(p, device="cpu" if self.model.spares_on_host else None)))
        if kernels.precision == "bf16":
            # A plastic matrix moves by less than bf16's steps, so rounding it first would undo most of the move.
            self.optimizer.round_transfers(exact={id(p) for p in plastic.values()})
        self.weight_copies = WeightCopies(self.model, self.optimizer)
        self.loss_scale = LARGEST_LOSS_SCALE if kernels.precision == "fp16" else 1.0
        self.clean_steps = 0  # since the loss scale last overflowed

    def count_groups(self, total: int, phase: Phase) -> int:
        """0 for a step with the plain gradient."""
        return meta_groups(self.cfg, total, self.world.size) if phase.meta_step else 0

    def my_rows(self, total: int, phase: Phase) -> list[int]:
        """Which of a step's rows this rank takes."""
        groups = self.count_groups(total, phase) or total  # without groups, each row is dealt out alone
        return [row for row in range(total) if row % groups % self.world.size == self.world.rank]

    def my_groups(self, rows: Tensor, total: int, phase: Phase) -> list[tuple[int, Tensor]]:
        """This rank's rows by group: each group's number, and its rows."""
        groups = self.count_groups(total, phase)
        group_of_row = torch.tensor(self.my_rows(total, phase), dtype=torch.int64) % groups
        return [(group, rows[group_of_row == group]) for group in range(self.world.rank, groups, self.world.size)]

    @contextlib.contextmanager
    def weights_moved(self, directions: list[Tensor], rate: Tensor) -> Iterator[None]:
        """Add rate * direction to each plastic parameter for a while. Its exact value is kept, and comes back."""
        overflow_possible = self.model.kernels.precision == "fp16"
        moved: list[tuple[Tensor, Tensor, Tensor | None]] = []  # a parameter, its own memory, and its value if copied
        try:
            with torch.no_grad():
                for (p, spare), direction in zip(self.plastic, directions, strict=True):
                    room = spare if spare.device == p.device else None
                    target = torch.addcmul(p, direction.to(p.device), rate.to(p.device), out=room)
                    if overflow_possible:  # the step will be redone, if its loss stays finite
                        torch.where(target.isfinite(), target, p, out=target)
                    if room is None:  # the device has no room for both, so the host keeps the value
                        moved.append((p, p.data, spare.copy_(p)))
                        p.copy_(target)
                    else:  # the parameter points at the spare, and nothing is copied
                        moved.append((p, p.data, None))
                        p.data = target
            yield
        finally:
            for p, its_memory, value in moved:
                p.data = its_memory if value is None else its_memory.copy_(value)

    def micro_size(self, total: int, phase: Phase) -> int:
        return micro_batch_rows(total, self.world.size, self.count_groups(total, phase), self.micro)

    def micro_batches(self, rows: Tensor, total: int, phase: Phase | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Equal micro-batches, each with 1 for its real rows. They are padded so that one compiled shape serves."""
        size = self.micro_size(total, phase or Phase())
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            real = (torch.arange(size) < len(part)).float()
            padded = F.pad(part, (0, 0, 0, size - len(part)))
            yield self.world.send(padded), self.world.send(real)

    def objective(self, h: Tensor, rows: Tensor, real: Tensor, phase: Phase) -> tuple[Tensor, Tensor]:
        with self.model.autocast():
            return self.model.loss(h, rows, real, phase)

    def backpropagate(self, objective: Tensor, tokens: int, last: bool) -> None:
        """Add the gradient of objective / tokens. In a step's last pass, finished gradients go to their owners."""
        if last and self.world.size > 1:
            self.optimizer.expect_last_pass(self.weight_copies.originals(parameters_behind(objective)))
        (objective * (self.loss_scale / tokens)).backward()
        self.world.tick(meeting=False)

    def backward(self, rows: Tensor, total: int, phase: Phase, step: int) -> Tensor:
        return compute_gradients(self, rows, total, phase, step)

    def gradients(self, rows: Tensor, total: int, phase: Phase, step: int) -> Tensor:
        """Objective, next-token loss and squared gradient norm, over all ranks. Retries while memory runs out."""
        optimizer = self.optimizer
        restore_buffers = self.remember_buffers()
        while True:
            optimizer.zero_gradients()
            sums = None
            try:
                sums = self.backward(rows, total, phase, step)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            squared = optimizer.finish_gradients()  # even so: the other ranks are waiting for these transfers
            used_here = [id(piece.params[0]) in optimizer.used for piece in optimizer.added]
            any_ran_out, *used = self.world.agree(sums is None, *used_here)
            optimizer.unused = {piece for piece, is_used in zip(optimizer.added, used, strict=True) if not is_used}
            if sums is not None and not any_ran_out:
                return self.world.sum(torch.cat([sums, squared[None]]))
            self.use_less_memory(self.micro_size(total, phase))
            restore_buffers()

    def remember_buffers(self) -> Callable[[], None]:
        """Returns a function that puts the buffers back as they are now, for passes that must leave no trace."""
        before = {name: x.clone() for name, x in saved_buffers(self.model).items()}

        @torch.no_grad()
        def restore() -> None:
            for name, x in before.items():
                self.model.get_buffer(name).copy_(x)

        return restore

    def use_less_memory(self, failed_size: int) -> None:
        if failed_size > 1:
            self.micro = failed_size // 2
        elif not self.model.recompute:
            self.micro = 1
            self.model.recompute = True
        elif self.plastic and not self.model.spares_on_host:
            self.model.spares_on_host = True
            self.plastic = [(p, torch.empty_like(p, device="cpu")) for p, _ in self.plastic]
        else:
            raise UserError("out of memory at one row per micro-batch: use more or larger GPUs, or a smaller model")
        self.world.say(f"memory ran out: going on with micro-batches of {self.micro}, and the same global batch")
        torch.cuda.empty_cache()

    def overflowed(self, results: Tensor) -> bool:
        """Adjust fp16's loss scale. This is the only path that waits for the device within a step."""
        objective, _, grad_norm = results.tolist()
        if math.isfinite(objective) and not math.isfinite(grad_norm) and self.loss_scale > 1:
            self.loss_scale /= 2
            self.clean_steps = 0
            return True
        self.clean_steps += 1
        if self.clean_steps % 200 == 0 and self.loss_scale < LARGEST_LOSS_SCALE:
            self.loss_scale *= 2
        return False

    def step(self, rows: Tensor, total: int, phase: Phase, step: int) -> Tensor:
        """Returns the objective, the next-token loss and the gradient norm, still on the device."""
        in_fp16 = self.model.kernels.precision == "fp16"
        loss_scale = self.loss_scale
        restore_buffers = self.remember_buffers()
        results = self.gradients(rows, total, phase, step)
        results[2] = results[2].sqrt() / loss_scale
        if in_fp16 and self.overflowed(results):
            restore_buffers()
            return self.step(rows, total, phase, step)  # redone rather than skipped, so that no data is lost

        scale = None  # a factor on every gradient
        if self.cfg.grad_clip:
            scale = (self.cfg.grad_clip / (results[2] + 1e-6)).clamp(max=1) / loss_scale
        elif in_fp16:
            scale = results.new_full((), 1 / loss_scale)  # made on the device, so that nothing waits
        self.optimizer.step(phase, scale)
        for x in saved_buffers(self.model).values():  # as in PyTorch's DistributedDataParallel, rank 0's count
            self.world.share(x)
        return results

    def warm_up(self, schedule: Schedule, steps: Iterable[int]) -> None:
        """Compile every graph that the run will need, off the training clock, and change no state."""
        restore_buffers = self.remember_buffers()
        examples = {}
        for step in steps:
            phase = schedule.at(step)
            examples[len(schedule.rows(step)), phase.stage, phase.reuse, phase.distill, bool(phase.meta_step)] = step
        for step in examples.values():
            total = len(schedule.rows(step))
            phase = schedule.at(step)
            count = len(self.my_rows(total, phase))
            if not self.count_groups(total, phase):  # one micro-batch will do
                count = self.micro_size(total, phase)
            self.gradients(torch.zeros(count, self.cfg.seq_len + 1, dtype=torch.int64), total, phase, step)
        restore_buffers()
        self.optimizer.zero_gradients()
        self.optimizer.check_muon()


def evaluate(model: GPT, world: World, mine: Tensor, total: int, phase: Phase, micro: int) -> Tensor:
    """The loss at every position of `total` rows, on all ranks. Rank r brings rows r, r + world size and so on."""
    losses = torch.zeros(total, model.cfg.seq_len, device=world.device)
    my_losses = losses[world.rank :: world.size]
    model.eval()
    done = 0
    while done < len(mine):
        part = mine[done : done + micro]
        count = len(part)
        if model.kernels.compile:  # one shape, one graph
            part = F.pad(part, (0, 0, 0, micro - count))
        try:
            my_losses[done : done + count] = model.token_losses(world.send(part), phase)[:count]
            done += count
        except RuntimeError as error:
            if micro == 1 or not is_out_of_memory(error):
                raise
            micro //= 2  # no collective is under way, so the other ranks need not know
        world.tick(meeting=False)
    model.train()
    return world.sum(losses)


# ---------------------------------------------------------------------------------------------------------------------
# 2.9 Trials of fast paths
#
# A trial trains two layers of this file's model, one with the short window and one with the long, at the run's own
# width, context and micro-batch. It runs in a process of its own, so that a crash or a hang costs only that trial.
# The fastest path is then checked on a whole step, with the head and all else that the recipe has beside its layers.

TRIAL_VOCAB = 1024  # small, so that the layers take the time
WORTHWHILE = 0.99  # a path replaces the best so far if it takes at most this part of its time


@dataclass
class Trial:
    """What a path gave on one GPU, or the worst of what it gave on several."""

    error: float | None = None  # of its worst gradient, relative to the plain path's
    seconds: float | None = None
    problem: str = ""  # why it cannot be used

    def is_verdict(self) -> bool:
        """Whether it passed or gave a wrong result. A timeout, a crash or a lack of memory may not happen again."""
        return self.error is not None

    def summary(self) -> str:
        if self.problem:
            return self.problem
        if self.seconds is None:
            return f"error {self.error:.2%}"
        return f"error {self.error:.2%}, {1000 * self.seconds:.2f} ms"


def scramble(model: nn.Module) -> None:
    """Weights far from the quiet start, where a wrong gradient could hide among zeros."""
    generator = torch.Generator().manual_seed(0)
    for p in model.parameters():
        if p.is_floating_point():
            noise = torch.randn(p.shape, generator=generator)
            # Scales near 0 would shrink the residual stream, and the norms would magnify its rounding.
            p.data.copy_(noise * p.size(-1) ** -0.5 if p.dim() >= 2 else 1 + noise / 4)


def checked_gradients(model: nn.Module) -> list[Tensor]:
    """Each matrix's on its own, so that a wrong one is not lost among the others. The few scales are joined in one."""
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    matrices = []
    scales = []
    for grad in grads:
        if grad.dim() >= 2 and grad.numel() > 16:
            matrices.append(grad.clone())
        else:  # a matrix of a few values, such as a mix of two heads, can cancel as a scale does
            scales.append(grad.flatten())
    return [*matrices, torch.cat(scales)] if scales else matrices


def relative_error(ours: Tensor, plain: Tensor) -> Tensor:
    return (ours.float() - plain).norm() / plain.norm().clamp_min(1e-30)


def worst_error(ours: Sequence[Tensor], plain: Sequence[Tensor]) -> float:
    """Relative, in the L2 norm. A scale's gradient is a sum that mostly cancels, so its error counts a fifth."""
    typical = torch.stack([b.norm() for b in plain]).median()
    errors = []
    for a, b in zip(ours, plain, strict=True):
        error = relative_error(a, b)
        if b.norm() < 1e-4 * typical:  # it is 0 but for rounding, as a gain's is just before a norm
            error = a.float().norm() / typical
        errors.append(error if b.dim() >= 2 else error / 5)
    return torch.stack(errors).max().item()


def allowed_error(path: Kernels) -> float:
    if path.fp8_layers:
        return 0.3
    if path.fp8:
        return 0.2
    return 1e-3 if path.precision == "fp32" else 0.08


def attention_error(cfg: Config, path: Kernels, device: torch.device) -> float:
    """Against the mask, at a window so small that one token more or less shows. At the real size it would not."""
    length = min(cfg.seq_len, 256)
    inputs = torch.randn(4, 2, length, cfg.n_head, cfg.head_size, device=device).to(DTYPES[path.precision])
    results = []
    for its_path in (path, Kernels()):
        q, k, v, upstream = inputs.to(DTYPES[its_path.precision], copy=True).requires_grad_()
        function = compile_with(its_path, attend) if its_path.windows == "flex" else attend
        out = function(q, k, v, window_mask(3, length, its_path.windows, device))
        results.append([out, *torch.autograd.grad(out, (q, k, v), upstream)])
    return worst_error(*results)


def fused_dropout_error(width: int, device: torch.device, tokens: int = 4096) -> float:
    """Trials run without dropout, as no two paths draw the same masks. So the fused kernels' own is checked here."""
    define_operators()
    zeros = torch.zeros(1, tokens, width, dtype=torch.bfloat16, device=device)
    scales = torch.ones(1, tokens, device=device)
    branch = torch.ones_like(zeros, requires_grad=True)
    first, second = (
        AddAndNorm.apply(zeros, zeros, scales, branch, torch.tensor([seed], device=device), 0.5)[0] for seed in (1, 2)
    )
    (in_backward,) = torch.autograd.grad(first, branch, torch.ones_like(first))

    signs = first.detach().float() - 1  # 1 where kept and doubled, -1 where dropped
    unrelated = (second.detach().float() - 1, signs.roll(1, 1), signs.roll(1, 2))
    errors = [
        signs.abs().mean() - 1,
        signs.mean(),
        relative_error(in_backward, first.detach().float()),
        *((signs * other).mean() for other in unrelated),
    ]
    return torch.stack(errors).abs().max().item()


def seconds_of(call: Callable[[], Any], device: torch.device) -> float:
    """A GPU is timed by its own clock."""
    if device.type != "cuda":
        start = time.perf_counter()
        call()
        return time.perf_counter() - start
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    before.record()
    call()
    after.record()
    after.synchronize()
    return before.elapsed_time(after) / 1000


def seconds_per_call(call: Callable[[], Any], device: torch.device) -> float:
    times: list[float] = []
    while len(times) < 3 or (len(times) < 50 and sum(times) < 1):
        times.append(seconds_of(call, device))
    return statistics.median(times)


class Comparison:
    """A path beside the plain one, in fp32, with the same scrambled weights and random rows."""

    def __init__(self, cfg: Config, vocab: int, path: Kernels, device: torch.device) -> None:
        self.path = path
        self.world = World(device)
        generator = torch.Generator().manual_seed(0)
        self.rows = torch.randint(vocab, (cfg.batch_rows, cfg.seq_len + 1), generator=generator)
        self.plain = Engine(cfg, vocab, Kernels(), self.world)
        self.fast = Engine(cfg, vocab, path, self.world)
        for engine in (self.plain, self.fast):
            scramble(engine.model)
            engine.loss_scale = min(engine.loss_scale, 2.0**12)  # fp16's first one is meant to overflow

    def step(self, engine: Engine, phase: Phase, number: int = 0) -> Tensor:
        return engine.gradients(self.rows, len(self.rows), phase, number)

    def draws_at_random(self, phase: Phase) -> bool:
        """Whether the plain code disagrees with itself under another seed, as with dropout that an edit has added."""
        results = []
        for number in (0, 1):
            self.step(self.plain, phase, number)
            results.append(checked_gradients(self.plain.model))
        return worst_error(*results) > 0.02

    def gradients(self, phase: Phase) -> Trial:
        if self.draws_at_random(phase):  # two paths would draw differently
            self.plain.model.eval()
            self.fast.model.eval()
        plain_loss, loss = (self.step(engine, phase)[0].item() for engine in (self.plain, self.fast))
        gradients = [grad / self.fast.loss_scale for grad in checked_gradients(self.fast.model)]
        error = worst_error(gradients, checked_gradients(self.plain.model))
        if error < allowed_error(self.path) and abs(loss / plain_loss - 1) < 0.01:
            return Trial(error)
        return Trial(error, problem=f"its loss is {loss:.4f} for {plain_loss:.4f}, and a gradient is {error:.0%} off")

    def validation(self, phase: Phase) -> Trial:
        """Losses are all near their mean, so their errors are taken against their spread."""
        rows = self.rows[: self.fast.micro]
        plain, ours = (
            evaluate(engine.model, self.world, rows, len(rows), phase, engine.micro)
            for engine in (self.plain, self.fast)
        )
        error = relative_error(ours - plain.mean(), plain - plain.mean()).item()
        if error < allowed_error(Kernels(self.path.precision)):  # it is never in fp8
            return Trial(error)
        return Trial(error, problem=f"its validation losses are {error:.0%} off")


def try_path(cfg: Config, path: Kernels, device: torch.device) -> Trial:
    """Check the layers' loss and gradients on a path against the plain path's, then time them."""
    if not (error := attention_error(cfg, path, device)) < 0.03:
        return Trial(error, problem=f"its attention is wrong by {error:.0%}")
    if path.fused_norms and not (error := fused_dropout_error(cfg.n_embd, device)) < 0.03:
        return Trial(error, problem=f"its dropout is wrong by {error:.0%}")
    comparison = Comparison(cfg, TRIAL_VOCAB, path, device)
    phase = Phase(stage=len(cfg.windows) - 1)
    trial = comparison.gradients(phase)
    if not trial.problem:
        trial.seconds = seconds_per_call(lambda: comparison.step(comparison.fast, phase), device)
    return trial


def check_whole_step(cfg: Config, path: Kernels, device: torch.device) -> Trial:
    """Check a step and a validation in a phase that has everything switched on."""
    comparison = Comparison(cfg, cfg.vocab_size, path, device)
    offsets = tuple(weight for weight, _, _ in cfg.mtp_offsets)
    phase = Phase(offsets=offsets, reuse=cfg.reuse != "none", meta_step=cfg.mg_step_norm)
    trials = [comparison.gradients(phase), comparison.validation(phase)]
    return max(trials, key=lambda trial: (bool(trial.problem), trial.error))


def trial_in_this_process(cfg: Config, path: Kernels, device: torch.device, whole_step: bool) -> Trial:
    try:
        return check_whole_step(cfg, path, device) if whole_step else try_path(cfg, path, device)
    except UserError as error:  # whole, as it ends with the fix
        return Trial(problem=str(error))
    except Exception as error:
        return Trial(problem=f"it failed ({first_line(error)[:200]})")


def serve_trial(request: dict[str, Any]) -> NoReturn:
    """The trial's own process. Its last line is the answer."""
    signal.alarm(math.ceil(request["timeout"]) + 5)  # should the trainer be gone, and not end it
    device = torch.device(request["device"])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    cfg = Config(**request["config"])
    trial = trial_in_this_process(cfg, Kernels(**request["path"]), device, request["whole_step"])
    print("\n" + json.dumps(asdict(trial)))
    leave(0)


def run_trial(cfg: Config, path: Kernels, device: torch.device, timeout: float, whole_step: bool = False) -> Trial:
    request = {
        "config": asdict(cfg),
        "path": path.paths(),
        "device": str(device),
        "timeout": timeout,
        "whole_step": whole_step,
        "imports": sys.path,
    }
    program = (
        "import json, runpy, sys; request = json.load(sys.stdin); sys.path[:] = request['imports']; "
        "runpy.run_path(sys.argv[1], run_name='train_gpt')['serve_trial'](request)"
    )
    command = [sys.executable, "-c", program, str(own_path())]
    pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes, errors="replace", start_new_session=True) as process:
        try:
            output, errors = process.communicate(json.dumps(request), timeout)
        except subprocess.TimeoutExpired:
            return Trial(problem=f"it did not finish in {timeout:.0f} s (--trial-timeout)")
        finally:
            with contextlib.suppress(ProcessLookupError):  # with the compiler's workers
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        last_words = "".join(errors.strip().splitlines()[-1:])[:200]
        return Trial(problem=f"it crashed with code {process.returncode} {last_words}".strip())
    return Trial(**json.loads(output.splitlines()[-1]))


def trial_config(cfg: Config, ranks: int, micro: int, recompute: bool) -> Config:
    """Two layers, nothing random, and as many micro-batches as the run has between changes of the weights, up to 4."""
    groups = meta_groups(cfg, cfg.batch_rows, ranks)
    rows = micro_batch_rows(cfg.batch_rows, ranks, groups, micro)
    between_changes = ceil_div(cfg.batch_rows, rows * (2 * groups or ranks))
    own = {setting.name: getattr(cfg, setting.name) for setting in fields(Config)}  # a subclass's are left out
    return replace(
        Config(**own),
        n_layer=min(cfg.n_layer, 2),
        total_batch_size=min(between_changes, 4) * rows * cfg.seq_len,
        device_batch_size=rows,
        activation_checkpointing=recompute,
        dropout=0.0,
        stoch_depth=0.0,
        mtp_block=0.0,
        mg_every=0,
    )


def whole_step_config(cfg: Config, layers: Config, vocab: int) -> Config:
    """A trial's layers, with the rest of the recipe. Each half of its one group is a micro-batch."""
    return replace(
        layers,
        vocab_size=vocab,
        total_batch_size=2 * layers.device_batch_size * cfg.seq_len,
        mtp_block=cfg.mtp_block,
        mg_every=cfg.mg_every,
        mg_groups=1,
    )


class TrialMemory:
    """Earlier passes and wrong results, as files in the cache folder. Two are kept of each pass.

    A time holds for the card, the versions and the shapes, so it serves every copy of this file. A verdict holds only
    for the code that was checked.
    """

    SHAPES = (
        *("n_layer", "n_embd", "n_head", "seq_len", "mlp", "mlp_hidden", "windows", "total_batch_size"),
        *("extras", "key_shift", "xsa", "iha", "doc_attention", "device_batch_size", "activation_checkpointing"),
        "vocab_size",
    )

    def __init__(self, cfg: Config, device: torch.device, whole_step: bool = False) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "slowrun-playbook")
        self.folder = Path(os.environ.get("SLOWRUN_CACHE_DIR") or default, "trials")
        packages = ["triton", *filter(None, (kernel.package for kernel in ATTENTION.values()))]
        self.circumstances = [
            device_name(device),
            versions(),
            {package: installed_version(package) for package in packages},
            {name: getattr(cfg, name) for name in self.SHAPES},
            whole_step,
        ]
        # A flag may switch code on or off, so it counts as part of the code. Rates and seeds do not.
        switches = {}
        for setting in fields(cfg):
            value = getattr(cfg, setting.name)
            if not is_free(setting):
                switches[setting.name] = value if isinstance(value, str) else bool(value)
        self.code = [own_digest(), switches]

    def file(self, path: Kernels, this_code: bool) -> Path:
        key = json.dumps([self.circumstances, path.paths(), self.code if this_code else None])
        return self.folder / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"

    def read(self, path: Kernels, this_code: bool) -> Trial | None:
        try:
            return Trial(**json.loads(self.file(path, this_code).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def recall(self, path: Kernels, must_be_checked: bool) -> Trial | None:
        verdict = self.read(path, this_code=True)
        timing = self.read(path, this_code=False)
        if verdict and timing and not verdict.problem:  # the time that the others' were taken beside
            return replace(verdict, seconds=timing.seconds)
        return verdict if verdict or must_be_checked else timing

    def note(self, path: Kernels, trial: Trial, replace_time: bool) -> None:
        if not trial.is_verdict():
            return
        with contextlib.suppress(OSError):  # a read-only cache only means trying again next time
            self.folder.mkdir(parents=True, exist_ok=True)
            write_json(self.file(path, this_code=True), asdict(trial))
            if not trial.problem and (replace_time or not self.read(path, this_code=False)):
                write_json(self.file(path, this_code=False), asdict(trial))


class Tuner:
    """Finds the fastest path that is right on every rank. All ranks run it in step, and so reach the same choice."""

    def __init__(self, cfg: Config, vocab: int, usual: Kernels, world: World) -> None:
        self.cfg = cfg
        self.vocab = vocab
        self.usual = usual
        self.world = world
        self.capability = min(world.gather(capability_of(world.device)))
        self.capacity = free_memory(world)
        self.trial_cfg = trial_config(cfg, world.size, *self.fit_of(usual) or (1, True))
        self.step_cfg = whole_step_config(cfg, self.trial_cfg, vocab)
        self.memory = TrialMemory(self.trial_cfg, world.device)
        self.step_memory = TrialMemory(self.step_cfg, world.device, whole_step=True)
        self.timeout = min(cfg.trial_timeout, 0.8 * world.longest_wait)  # the other ranks are waiting

        # One rank tries each kind of card on each node.
        places = world.gather([node_name(), device_name(world.device)])
        self.tries = places.index(places[world.rank]) == world.rank
        self.results: dict[Kernels, Trial] = {}
        self.checked: set[Kernels] = set()  # with this very code
        self.step_results: dict[Kernels, Trial] = {}

    def is_possible(self, path: Kernels) -> bool:
        """Weight copies may not cost a smaller micro-batch, unless a flag forces them."""
        if impossible(path, self.cfg, self.capability):
            return False
        if path.weight_copies and not self.usual.weight_copies:
            return self.plan_of(path) == self.plan_of(replace(path, weight_copies=False))
        return True

    def plan_of(self, path: Kernels) -> tuple[tuple[int, int], bool]:
        most, recompute = self.fit_of(path) or (1, True)
        return micro_batch_plan(self.cfg, self.world.size, most), recompute

    def fit_of(self, path: Kernels) -> tuple[int, bool] | None:
        model = shapes_only(self.cfg, self.vocab, path, on_gpu=self.capability > 0)
        return fit_memory(model, self.world.size, self.capacity or cpu_memory(model, self.world.size))

    def try_here(self, path: Kernels, must_be_checked: bool) -> Trial:
        package = ATTENTION[path.windows].package
        if package and not installed_version(package):
            return Trial(problem=f"not installed (EXTRAS={path.windows} bash setup_env.sh)")
        afresh = self.cfg.tune == "again"
        if not afresh and (earlier := self.memory.recall(path, must_be_checked)):
            return earlier
        trial = run_trial(self.trial_cfg, path, self.world.device, self.timeout)
        self.memory.note(path, trial, replace_time=afresh)
        if trial.problem:
            return trial
        return self.memory.recall(path, must_be_checked=True) or trial

    def worst_of_all(self, try_here: Callable[[], Trial]) -> Trial:
        mine = asdict(try_here()) if self.tries else None
        trials = [Trial(**found) for found in self.world.gather(mine) if found]
        failed = [trial for trial in trials if trial.problem]
        return failed[0] if failed else max(trials, key=lambda trial: trial.seconds or 0)

    def result(self, path: Kernels, must_be_checked: bool = False) -> Trial:
        if path in self.results and (path in self.checked or not must_be_checked):
            return self.results[path]
        worst = self.worst_of_all(lambda: self.try_here(path, must_be_checked))
        if worst.problem or path not in self.results:
            self.world.say(f"trial: {describe_path(path)}: {worst.summary()}")
        self.results[path] = worst
        if must_be_checked or self.cfg.tune == "again":
            self.checked.add(path)
        return worst

    def check_step_here(self, path: Kernels) -> Trial:
        if self.cfg.tune != "again" and (earlier := self.step_memory.read(path, this_code=True)):
            return earlier
        device = self.world.device
        if self.nothing_has_run():
            trial = trial_in_this_process(self.step_cfg, path, device, whole_step=True)
            gc.collect()  # its engines, before the run's own sees what memory is free
        else:
            trial = run_trial(self.step_cfg, path, device, self.timeout, whole_step=True)
            if not trial.is_verdict():  # what it has compiled is kept, and the fp8 head is worth a second try
                trial = run_trial(self.step_cfg, path, device, self.timeout, whole_step=True)
        self.step_memory.note(path, trial, replace_time=False)
        return trial

    def step_result(self, path: Kernels) -> Trial:
        if path not in self.step_results:
            self.step_results[path] = self.worst_of_all(lambda: self.check_step_here(path))
            self.world.say(f"check: a whole step in {describe_path(path)}: {self.step_results[path].summary()}")
        return self.step_results[path]

    def fastest(self, paths: Iterable[Kernels]) -> Kernels | None:
        """An earlier one wins a close race."""
        best = None
        best_seconds = math.inf
        for path in filter(self.is_possible, dict.fromkeys(paths)):
            trial = self.result(path)
            if not trial.problem and trial.seconds and trial.seconds < WORTHWHILE * best_seconds:
                best = path
                best_seconds = trial.seconds
        return best

    def search(self, start: Kernels) -> Kernels | None:
        """The attention kernel first, then each switch in turn."""
        names = list(ATTENTION) if self.cfg.attention == "auto" else [start.windows]
        unmasked = all(short == 1 for _, short, _ in self.cfg.windows) and not self.cfg.doc_attention
        if unmasked:  # PyTorch's three kernels are then one
            names = [name for name in names if name == start.windows or ATTENTION[name].load]
        best = self.fastest(replace(start, windows=name) for name in names)
        for switch, usually in SWITCHED_PATHS.items():
            if best and getattr(self.cfg, switch) == "auto":
                settings: list[dict[str, Any]] = [{switch: usually}, {switch: not usually}]
                best = self.fastest([replace(best, **setting) for setting in settings])
        return best

    def best_from(self, start: Kernels) -> Kernels | None:
        """The search may go by the times of another copy of this file, but its winner is checked with this one."""
        while best := self.search(start):
            if not self.result(best, must_be_checked=True).problem:
                break
        return best

    def nothing_has_run(self) -> bool:
        """Whether no trial has got as far as a result, as on a GPU that only one process may use."""
        return not any(trial.is_verdict() for trial in self.results.values())

    def simpler_than(self, best: Kernels, start: Kernels) -> Iterator[Kernels]:
        """The best path without its handwritten kernels, its switches, its attention kernel, and at last all three."""
        yield replace(best, fused_norms=start.fused_norms)
        yield replace(start, windows=best.windows)
        others = [path for path in self.results if replace(path, windows=start.windows) == start]
        if runner_up := self.fastest(path for path in others if path.windows != best.windows):
            yield replace(best, windows=runner_up.windows)
        yield start

    def candidates(self) -> Iterator[Kernels]:
        """What to check on a whole step, the best first. Each gives up something that may have failed the last."""
        usual = self.usual
        start = replace(usual, fp8=False)  # the head has no part in the layers' trials
        has_fp8_head = usual.fp8 and has_fused_loss(shapes_only(self.cfg, self.vocab, usual, on_gpu=True))
        if best := self.best_from(start):
            yield replace(best, fp8=has_fp8_head)
            yield best
            for layers in self.simpler_than(best, start):
                yield replace(layers, fp8=has_fp8_head)
            yield start

        # An edit may be more than the compiler can follow.
        may_go_uncompiled = usual.compile and self.cfg.compile == "auto" and not self.is_forced()
        if may_go_uncompiled and (uncompiled := self.best_from(Kernels(usual.precision, notes=usual.notes))):
            yield uncompiled

        package = ATTENTION[start.windows].package
        if self.nothing_has_run() and (not package or installed_version(package)):
            yield replace(start, fp8=has_fp8_head)
            yield start

    def is_forced(self) -> bool:
        cfg = self.cfg
        return cfg.attention != "auto" or cfg.fp8_layers or any(getattr(cfg, name) == "on" for name in SWITCHED_PATHS)

    def first_problem(self) -> str:
        """Of the best path that was given up."""
        usual = self.results.get(replace(self.usual, fp8=False), Trial())
        trials = [*self.step_results.values(), usual, *self.results.values()]
        return next(trial.problem for trial in trials if trial.problem)

    def given_up_for(self, chosen: Kernels) -> list[str]:
        """In words: what the first path that was checked on a whole step has, and the chosen one lacks."""
        first = next(iter(self.step_results))
        words = [word for word in first.switched_on() if word not in chosen.switched_on()]
        if first.windows != chosen.windows:
            words.append(f"{first.windows} attention")
        return words

    def with_notes(self, chosen: Kernels) -> Kernels:
        """Say what the run goes without."""
        notes = []
        fa3 = [trial.problem for path, trial in self.results.items() if path.windows == "fa3"]
        if self.capability == 9 and fa3 and all(fa3):
            notes.append(f"not using FlashAttention 3, as the records do, but {chosen.windows}: {fa3[0]}")
        if chosen.compile and self.cfg.fused_sums == "auto" and probes_gradients():
            notes.append("your edit asks autograd for gradients, so it runs without fused sums and fused norms")
        if chosen.fused_sums and self.cfg.fused_norms == "auto" and not has_fused_block():
            notes.append("Block.forward, Block.mix or norm is edited, so it runs as it is written, without fused norms")
        if self.usual.compile and not chosen.compile:
            notes.append(f"not compiling, which is much slower: {self.first_problem()}")
        elif given_up := self.given_up_for(chosen):
            notes.append(f"not using {', '.join(given_up)}, as a whole step failed: {self.first_problem()}")
        return replace(chosen, notes=(*chosen.notes, *notes))

    def choose(self) -> Kernels:
        usual = self.usual
        for path in self.candidates():
            if not self.step_result(path).problem:
                return self.with_notes(path)
        why = self.first_problem()
        if self.is_forced() or self.cfg.compile == "on":
            raise UserError(
                f"the path that flags force, {describe_path(usual)}, fails its trial: {why}. "
                "Leave those flags out, or take it unchecked with --tune off"
            )
        note = (
            f"no fast path agrees with the plain code, so that runs, which is much slower: {why}. "
            "If your edit draws at random even in evaluation, no two paths can agree: skip the checks with --tune off"
        )
        return Kernels(usual.precision, notes=(*usual.notes, note))

    def records(self) -> list[dict[str, Any]]:
        """Every trial, for metrics.json."""
        trials = {describe_path(path): trial for path, trial in self.results.items()}
        trials |= {f"a whole step in {describe_path(path)}": trial for path, trial in self.step_results.items()}
        records = [{"path": words, **asdict(trial)} for words, trial in trials.items()]
        for record in records:
            if not math.isfinite(record["error"] or 0):  # JSON has no NaN
                record["error"] = None
        return records


def describe_path(path: Kernels) -> str:
    return ", ".join([path.precision, f"{path.windows} attention", *path.switched_on()])


def tunes(cfg: Config, on_gpu: bool) -> bool:
    """A CPU is left out by default: its runs are meant to give the same bits each time."""
    return cfg.tune in ("on", "again") or (cfg.tune == "auto" and on_gpu)


def tuned_kernels(cfg: Config, vocab: int, world: World) -> tuple[Kernels, list[dict[str, Any]]]:
    """The path that the run takes, and the trials that led to it."""
    usual = world.kernels(cfg)
    if not tunes(cfg, world.device.type == "cuda"):
        return usual, []
    world.say("trying the fast paths; what is found is remembered for this hardware")
    tuner = Tuner(cfg, vocab, usual, world)
    return tuner.choose(), tuner.records()


# ---------------------------------------------------------------------------------------------------------------------
# 2.10 Checkpoints

SAFETENSORS_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class DamagedFile(UserError):
    """A file of the run folder cannot be read."""


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[io.BufferedWriter]:
    """A file that appears whole or not at all."""
    partial = path.with_name(path.name + ".partial")
    try:
        with open(partial, "wb") as handle:
            yield handle
            handle.flush()
            os.fsync(handle.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def as_json(value: Any) -> Any:
    """The value as a file gives it back: a tuple becomes a list."""
    return json.loads(json.dumps(value))


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as handle:
        handle.write(json.dumps(value, indent=1).encode() + b"\n")


def refuse_newer(path: Path, content: dict[str, Any]) -> None:
    if content.get("schema_version", 0) > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer version of this trainer: upgrade it")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not path.exists():
        return {}
    try:
        value = json.loads(path.read_bytes())
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise DamagedFile(f"{path} is damaged: restore it, or remove it")
    refuse_newer(path, value)
    return value


def write_tensors(path: Path, tensors: dict[str, Tensor], about: dict[str, Any]) -> str:
    """Write a safetensors file and return its SHA-256. Plain writes let go of the GIL, so training goes on."""
    header: dict[str, Any] = {"__metadata__": {"slowrun": json.dumps({"schema_version": FORMAT_VERSION, **about})}}
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))  # so that each one is aligned
    offset = 0
    for name, x in tensors.items():
        span = [offset, offset + x.nbytes]
        header[name] = {"dtype": SAFETENSORS_DTYPES[x.dtype], "shape": x.shape, "data_offsets": span}
        offset += x.nbytes
    text = json.dumps(header).encode()
    text = text.ljust(round_up(len(text), 8))

    digest = hashlib.sha256()
    with atomic(path) as handle:

        def write(chunk: Any) -> None:
            handle.write(chunk)
            digest.update(chunk)

        write(struct.pack("<Q", len(text)) + text)
        for x in tensors.values():
            write(x.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
            about = json.loads(file.metadata()["slowrun"])
    except Exception as error:
        raise UserError(f"{path} cannot be read ({error}): restore it, or resume its run") from None
    refuse_newer(path, about)
    return tensors, about


def opens(weights: Path) -> bool:
    """Whether a file of weights is there, and as long as its header says."""
    try:
        with safe_open(weights, "pt"):
            return True
    except Exception:
        return False


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers, but for those registered with persistent=False."""
    buffers = dict(model.named_buffers())
    persistent = model.state_dict() if buffers else {}
    return {name: x for name, x in buffers.items() if name in persistent}


def named_state(model: nn.Module) -> dict[str, Tensor]:
    """What a file of weights holds."""
    return dict(model.named_parameters()) | saved_buffers(model)


def copy_weights(model: GPT, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """On the host. Buffers keep their own type."""
    parameters = {name: p.detach().to("cpu", dtype, copy=True) for name, p in model.named_parameters()}
    return parameters | {name: x.detach().to("cpu", copy=True) for name, x in saved_buffers(model).items()}


def misfit(wanted: dict[str, Tensor], saved: dict[str, Tensor]) -> str:
    """The first way in which saved tensors are not this model's; empty if they are."""
    for name, x in wanted.items():
        if name not in saved:
            return f"it lacks {name}"
        if saved[name].shape != x.shape:
            return f"its {name} is {list(saved[name].shape)}, not {list(x.shape)}"
    for name in saved:
        if name not in wanted and "/" not in name:  # a checkpoint's other state has a slash in its names
            return f"the model has no {name}"
    return ""


class Checkpoints:
    """checkpoints/step_N/ holds state.safetensors and, written last, checkpoint.json with its checksum."""

    KEEP = 2

    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints"
        self.writer = ThreadPoolExecutor(1)
        self.writes: list[Future[Any]] = []

    def whole(self) -> list[Path]:
        """Those that were written to the end, the newest last."""
        return sorted(path.parent for path in self.folder.glob("step_*[0-9]/checkpoint.json"))

    @staticmethod
    def is_sound(path: Path) -> bool:
        try:
            recorded = json.loads((path / "checkpoint.json").read_bytes())["sha256"]
            return sha256_of(path / "state.safetensors") == recorded
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return False

    def latest(self) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        """The newest sound checkpoint. Newer ones that are damaged are set aside."""
        bad: list[Path] = []
        for path in reversed(self.whole()):
            if not self.is_sound(path):
                bad.append(path)
                continue
            read_json(path / "checkpoint.json")  # refuses a newer format
            for other in bad:
                print(f"warning: {other} is damaged; falling back to {path.name}", flush=True)
                shutil.rmtree(other.with_suffix(".damaged"), ignore_errors=True)
                other.rename(other.with_suffix(".damaged"))
            return read_tensors(path / "state.safetensors")
        if bad:
            raise UserError(
                f"every checkpoint in {self.folder} is damaged: restore one, or remove them to start afresh"
            )
        return None

    def write(self, step: int, tensors: dict[str, Tensor], about: dict[str, Any]) -> None:
        buffers = about.get("buffers", [])  # a mask may well hold infinities
        if not all(x.sum().isfinite() for name, x in tensors.items() if name not in buffers):
            raise UserError(f"the weights are not finite at step {step}, so they are not saved: lower --lr-multiplier")
        path = self.folder / f"step_{step:09d}"
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir(parents=True)
        digest = write_tensors(path / "state.safetensors", tensors, about)
        write_json(path / "checkpoint.json", {"schema_version": FORMAT_VERSION, "step": step, "sha256": digest})

        kept = [other for other in self.whole() if other <= path][-self.KEEP :]
        for old in set(self.folder.glob("step_*[0-9]")) - set(kept):
            (old / "checkpoint.json").unlink(missing_ok=True)  # first, so that half a removal is not taken for damage
            shutil.rmtree(old)

    def later(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Write in the background, in order. Nothing is written after a write has failed."""
        previous = self.writes[-1] if self.writes else None

        def write() -> Any:
            if previous:
                previous.result()  # raises what it raised
            return function(*arguments)

        self.writes.append(self.writer.submit(write))

    def busy(self, wait: bool = False) -> bool:
        """Whether a write is under way. Raises what a finished one raised."""
        while self.writes and (wait or self.writes[0].done()):
            self.writes.pop(0).result()
        return bool(self.writes)


def own_path() -> Path:
    """Where this code is. __file__ says only where its recipes are looked for."""
    return Path(own_path.__code__.co_filename).absolute()


@functools.cache
def own_source() -> bytes:
    """This file. It is read once, at the start, so that editing it while a run goes on changes no record."""
    return own_path().read_bytes()


def own_digest() -> str:
    return hashlib.sha256(own_source()).hexdigest()


def keep_own_source(folder: Path) -> None:
    """A run folder holds its trainer as trainer.py, and any that it had before a resume under other names."""
    path = folder / "trainer.py"
    if path.exists() and (digest := sha256_of(path)) != own_digest():
        path.rename(folder / f"trainer.{digest[:8]}.py")
    with atomic(path) as handle:
        handle.write(own_source())


def weights_of(run: Path) -> Path:
    """A file of weights itself, or a run folder's final weights, or else its newest checkpoint."""
    checkpoints = [folder / "state.safetensors" for folder in reversed(Checkpoints(run).whole())]
    for path in (run, run / "model.safetensors", *checkpoints):
        if path.is_file():
            return path
    if not run.exists():
        raise UserError(f"{run} does not exist: give a run folder, or a file of weights")
    if read_json(run / "metrics.json").get("status") == "completed":
        raise UserError(
            f"{run} has finished, but its weights have been removed: restore model.safetensors, or train it again"
        )
    raise UserError(f"{run} has no weights yet: wait for its first checkpoint")


def run_folder_of(weights: Path) -> Path:
    folder = weights.absolute().parent
    if folder.name == "snapshots":
        return folder.parent
    if folder.parent.name == "checkpoints":
        return folder.parent.parent
    return folder


def submitted_trainer(folder: Path) -> Path | None:
    """The trainer in the snapshot that submit.sh took for a run, or for the sweep that it is a point of."""
    for run in (folder, folder.parent):
        if (run / "run.json").exists():
            record = json.loads((run / "run.json").read_bytes())
            for point in record.get("swept", []):  # an arm of a sweep file may have a trainer of its own
                if run / point["folder"] == folder and (run / point["trainer"]).is_file():
                    return run / point["trainer"]
            own = record["settings"].get("TRAINER", "")
            _, in_snapshot, name = own.partition(f"/{run.name}/project/")
            if not in_snapshot:  # the run may have been renamed
                _, in_snapshot, name = own.rpartition("/project/")
            path = run / "project" / name if in_snapshot else run / "code/train/train_gpt.py"
            return path if path.is_file() else None
    return None


def trainer_of(weights: Path, digest: str | None) -> Path | None:
    """The trainer that wrote a file of weights, if its run folder has it. Version 1 recorded no digest."""
    folder = run_folder_of(weights)
    submitted = submitted_trainer(folder)
    if not digest:
        return submitted
    candidates = [submitted] if submitted else []  # first, as the modules that it imports lie beside it
    candidates += sorted(folder.glob("trainer*.py"))
    return next((path for path in candidates if sha256_of(path) == digest), None)


def import_trainer(path: Path, name: str = "") -> ModuleType:
    """Another copy of this file, as a module. It can import what lies beside it."""
    name = name or f"train_gpt_{sha256_of(path)[:16]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module  # dataclasses look for it there
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module


def version_1_logits(model: Any, tokens: Tensor, phase: Any = None) -> Tensor:
    """GPT.logits for a trainer from before that method. Its tables have one length, so the rows are padded to it."""
    length = tokens.size(-1)
    if not 0 < length <= model.cfg.seq_len:
        raise UserError(f"the model takes 1 to {model.cfg.seq_len} tokens at a time, not {length}")
    padded = F.pad(tokens.to(model.device), (0, model.cfg.seq_len - length))
    h = model(padded.view(-1, model.cfg.seq_len), phase or model.phase)
    return GPT.head_logits(model, h[:, :length]).view(*tokens.shape, -1)


def load_with(trainer: Path, weights: Path, device: torch.device) -> tuple[GPT, Phase, dict[str, Any]]:
    module = import_trainer(trainer)
    try:
        model, phase, about = module.load_model(weights, device)
    except module.UserError as error:
        raise UserError(str(error)) from None
    if not hasattr(model, "logits"):
        model.phase = phase
        module.GPT.logits = version_1_logits
    return model, phase, about


def load_model(
    path: str | Path, device: str | torch.device = "cpu", own_trainer: bool = True
) -> tuple[GPT, Phase, dict[str, Any]]:
    """A saved model in evaluation mode, the phase that it was saved in, and all that its file says of it.

        model, _, about = load_model("runs/NAME")
        logits = model.logits(torch.tensor([[about["bos"], 464]]))

    `path` is a run folder or a file of weights. If another copy of this file trained it, the copy in the run folder
    is imported and builds the model. With own_trainer=False, this file builds it whatever trained it.
    """
    weights = weights_of(Path(path).expanduser())
    device = torch.device(device)
    tensors, about = read_tensors(weights)
    digest = about.get("trainer_sha256")
    if own_trainer and digest != own_digest():
        trainer = trainer_of(weights, digest)
        if trainer and sha256_of(trainer) != own_digest():
            return load_with(trainer, weights, device)
        if digest:
            print(
                f"warning: {weights} was written by another trainer than this one, and its run folder's trainer.py "
                "is not beside it. If the two models differ, so will the results",
                file=sys.stderr,
            )

    problem = ""
    if unknown := about["config"].keys() - {setting.name for setting in fields(Config)}:
        problem = f"this trainer has no {flag(min(unknown))}"
    else:
        cfg = Config(**about["config"], compile="off")
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(cfg.seed)  # for what is drawn but not saved
            model = GPT(cfg, about["vocab"], World(device).kernels(cfg), device).eval()
        problem = misfit(named_state(model), tensors)
    if problem:
        raise UserError(f"{weights} does not fit this trainer's model ({problem}): load it with the one that wrote it")
    for name, x in named_state(model).items():
        x.detach().copy_(tensors[name])
    model.bos = about["bos"]
    model.phase = Phase(**about["phase"])
    return model, model.phase, about


def lock(run_dir: Path) -> IO[str]:
    """Claim the run folder. The kernel releases the claim when this process ends, however it ends."""
    run_dir.mkdir(parents=True, exist_ok=True)
    handle = open(run_dir / ".trainer.lock", "a")  # noqa: SIM115
    for _ in range(50):  # a killed predecessor may need a moment to go
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return handle
        except BlockingIOError:
            time.sleep(0.1)
        except OSError as error:
            print(f"warning: {run_dir} cannot be locked ({error.strerror}); start no second job on it", flush=True)
            return handle
    raise UserError(f"another process is training in {run_dir}: wait for it, or choose another --run-dir")


def refuse_replaced(data: Data) -> None:
    """The launcher passes on a digest of the data that it checked, as a job may wait for days."""
    expected = os.environ.get("SLOWRUN_DATA_SHA256")
    if expected and expected != hashlib.sha256(json.dumps(data.facts["surveys"]).encode()).hexdigest():
        raise UserError(
            f"the data in {data.folder} has changed since this run was submitted: put it back, or submit a new run"
        )


def has_saved(folder: Path) -> bool:
    return bool(Checkpoints(folder).whole()) or (folder / "model.safetensors").exists()


def refuse_changes(cfg: Config, data: Data) -> None:
    """A run that has saved anything goes on only with the same recipe and data."""
    folder = Path(cfg.run_dir)
    saved = read_json(folder / "config.json")
    if not saved or not has_saved(folder):
        return
    before = as_json(asdict(type(cfg)())) | {"mg_every": 0} | saved["config"]  # version 1 had no meta-gradient step
    now = as_json(asdict(cfg))
    if not before["mg_every"]:  # its other settings had no effect
        before |= {name: value for name, value in now.items() if re.match("mg_(?!every)", name)}
    changes = []
    for setting in fields(cfg):
        name = setting.name
        if not is_free(setting) and before[name] != now[name]:
            changes.append(f"{flag(name)} was {before[name]}, now {now[name]}")
    for split in ("train", "val"):
        old = saved["data"]["surveys"].get(split, {"tokens": 0})
        new = data.facts["surveys"].get(split, {"tokens": 0})
        comparable = (old.keys() & new.keys()) - {"ids"}  # on S3 there is only a sample's digest
        if any(old[key] != new[key] for key in comparable):
            changes.append(f"the {split} data differs ({old['tokens']:,} tokens then, {new['tokens']:,} now)")
    if changes:
        raise UserError(f"{folder} holds another run: {'; '.join(changes)}. Undo that, or start a new run")


# ---------------------------------------------------------------------------------------------------------------------
# 2.11 Records

TRACK_RULES = {"tiny": (15, 8), "slow": (60, 8), "two_hour": (120, 8), "unlimited": (7 * 24 * 60, 64)}  # minutes, H100s


def wandb_logged_in() -> bool:
    """By the library's own rules, which change between versions. It asks no server."""
    try:
        import wandb
    except ModuleNotFoundError:
        return False
    if "prompt" in inspect.signature(wandb.login).parameters:
        return wandb.login(prompt=False, verify=False)
    return bool(wandb.api.api_key)  # type: ignore[attr-defined]


def answers(url: str) -> bool:
    try:
        urllib.request.urlopen(url, timeout=4).close()
    except urllib.error.HTTPError:  # a refusal is an answer
        return True
    except OSError:
        return False
    return True


def wandb_mode() -> str:
    """online, offline or disabled. Asking first saves the time for which wandb waits for a silent server."""
    mode = os.environ.get("WANDB_MODE") or "online"
    if mode == "offline":
        return "offline"
    if mode != "online" or not wandb_logged_in():
        return "disabled"
    if os.environ.get("SLOWRUN_INTERNET") == "0":
        return "offline"
    import wandb

    server = wandb.setup().settings.base_url
    if answers(server):
        return "online"
    print(f"warning: wandb's server, {urllib.parse.urlsplit(server).hostname}, does not answer", flush=True)
    return "offline"


def versions() -> dict[str, str | None]:
    python = ".".join(map(str, sys.version_info[:3]))
    return {"python": python, "torch": str(torch.__version__), "cuda": torch.version.cuda, "numpy": np.__version__}


def dataset_source(data: Data) -> str:
    if data.facts["official"]:
        return "HuggingFaceFW/fineweb"
    if data.manifest:
        return data.manifest["source"]["name"]
    return f"tokens:{data.folder}"


class Record:
    """A run folder's config.json, history.jsonl and metrics.json, and the same rows on wandb."""

    def __init__(self, cfg: Config, data: Data, world: World, step: int) -> None:
        self.folder = Path(cfg.run_dir)
        self.active = world.writes
        self.metrics: dict[str, Any] = {}
        self.rows: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()  # for wandb; None ends them
        self.uploader: threading.Thread | None = None
        if not self.active:
            return
        wandb_id = read_json(self.folder / "config.json").get("wandb_id") or uuid.uuid4().hex[:12]
        keep_own_source(self.folder)
        for name, content in data.tokenizer_files().items():
            with atomic(self.folder / name) as handle:
                handle.write(content)
        about = {
            "schema_version": FORMAT_VERSION,
            "wandb_id": wandb_id,
            "config": asdict(cfg),
            "data": data.facts,
            "trainer_sha256": own_digest(),
            "versions": versions(),
            "old_recipes": has_old_recipes(cfg.run_dir),
        }
        write_json(self.folder / "config.json", about)
        self.metrics = {
            "schema_version": FORMAT_VERSION,
            "run": cfg.run_name or self.folder.resolve().name,
            "dataset_source": dataset_source(data),
            "data": data.facts,
            "device": world.device.type,
            "world_size": world.size,
            "has_heldout_validation": True,
        }
        self.history = open(self.folder / "history.jsonl", "a+b", buffering=0)  # noqa: SIM115
        self.history.truncate(self.bytes_up_to(step))  # the steps after the checkpoint are about to be run again
        if world.rank == 0 and cfg.wandb_project:
            self.uploader = threading.Thread(target=self.upload, args=(cfg, wandb_id), daemon=True)
            self.uploader.start()

    def bytes_up_to(self, step: int) -> int:
        """Where the last row up to that step ends. A damaged line before it costs no other row."""
        size = end = 0
        for line in (self.folder / "history.jsonl").read_bytes().splitlines(keepends=True):
            end += len(line)
            with contextlib.suppress(ValueError, KeyError, TypeError):
                if json.loads(line)["_step"] <= step and line.endswith(b"\n"):
                    size = end
        return size

    def start_wandb(self, cfg: Config, wandb_id: str, mode: Any) -> Any:
        import wandb

        return wandb.init(
            project=os.environ.get("WANDB_PROJECT", cfg.wandb_project),
            group=cfg.wandb_group or None,
            name=self.metrics["run"],
            id=wandb_id,
            resume="allow" if mode == "online" else None,
            mode=mode,
            dir=self.folder,
            config=asdict(cfg),
            settings=wandb.Settings(console="off", silent=True, init_timeout=12 if mode == "online" else 90),
        )

    def upload(self, cfg: Config, wandb_id: str) -> None:
        """In a thread of its own, so that nothing that wandb does can stop the run."""
        try:
            mode = wandb_mode()
            if mode == "disabled":
                return
            run = None
            if mode == "online":
                try:
                    run = self.start_wandb(cfg, wandb_id, "online")
                    print("wandb: online", flush=True)
                except Exception as error:
                    print(f"warning: wandb's server did not take the run ({first_line(error)})", flush=True)
            if run is None:
                run = self.start_wandb(cfg, wandb_id, "offline")
                print("wandb: offline; upload later with `bash submit.sh sync`", flush=True)
            for row in iter(self.rows.get, None):
                values = {key: value for key, value in row.items() if not key.startswith("_")}
                run.log(values, step=row["_step"], commit=True)
            run.finish()
        except Exception as error:
            print(f"warning: going on without wandb ({type(error).__name__}: {error})", flush=True)

    def log(self, row: dict[str, Any]) -> None:
        if self.active:
            self.history.write(json.dumps(row).encode() + b"\n")
        if self.uploader and self.uploader.is_alive():
            self.rows.put(row)

    def sync(self) -> None:
        os.fsync(self.history.fileno())

    def update(self, **metrics: Any) -> None:
        self.metrics |= metrics
        if self.active:
            write_json(self.folder / "metrics.json", self.metrics)

    def close(self) -> None:
        if self.uploader:
            self.rows.put(None)
            self.uploader.join(30)


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The best FLOP/s seen in a few square products."""
    size = 8192 if device.type == "cuda" else 512
    x = torch.randn(size, size, device=device).to(dtype)
    best = 0.0
    for _ in range(6):
        start = time.perf_counter()
        (x @ x)[0, 0].item()
        best = max(best, 2 * size**3 / (time.perf_counter() - start))
    return best


def telemetry(device: torch.device) -> dict[str, float]:
    per_gigabyte = 2**30 if sys.platform == "darwin" else 2**20  # it counts bytes there, and kilobytes on Linux
    row = {"system/host_memory_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / per_gigabyte}
    if device.type == "cuda":
        row["system/gpu_memory_gb"] = torch.cuda.max_memory_allocated(device) / 2**30
        with contextlib.suppress(Exception):  # it needs nvidia-ml-py, and a GPU that is not split
            row["system/gpu_utilization"] = torch.cuda.utilization(device)
    return row


def track_result(track: str, official: bool, hardware: list[list[Any]], seconds: float) -> dict[str, Any] | None:
    """How a run stands against the rules of its track."""
    if not track:
        return None
    minutes, gpus = TRACK_RULES[track]
    rules = {
        "official_data": official,
        "hardware": all("H100" in name and count <= gpus for name, count in hardware),
        "time": seconds <= 60 * minutes,
    }
    return {"name": track, "met": all(rules.values()), "rules": rules}


# ---------------------------------------------------------------------------------------------------------------------
# 2.12 Trainer


@dataclass
class Progress:
    """What a checkpoint holds beside tensors. Data position, schedules and random state follow from `step`."""

    step: int = 0
    train_seconds: float = 0.0  # the leaderboard's clock: without compilation, evaluation and saving
    device_seconds: float = 0.0  # all the time held, times the number of devices
    initial_val_loss: float | None = None
    validations: list[list[float]] = field(default_factory=list)  # step, loss
    bits_per_byte: float | None = None
    hardware: list[list[Any]] = field(default_factory=list)  # each device name and count that the run has had
    ema_mass: float = 0.0
    averaged: int = 0  # checkpoints in the average so far
    finished_by: str = ""
    trainers: list[str] = field(default_factory=list)  # the SHA-256 of each trainer that has taken its steps
    mg_groups: list[int] = field(default_factory=list)  # each number of groups that its steps have formed
    paths: list[dict[str, Any]] = field(default_factory=list)  # each set of Kernels that it has run on
    flops: float | None = 0.0  # as executed; None if version 1, which did not count them, began the run


def add_once(seen: list[Any], item: Any) -> None:
    if item not in seen:
        seen.append(item)


class FinalWeights(NamedTuple):
    """A candidate for model.safetensors."""

    name: str  # among the scores
    bits_per_byte: float | None
    tensors: dict[str, Tensor]


def snapshot_folder(cfg: Config) -> Path:
    return Path(cfg.logit_avg_dir).expanduser() if cfg.logit_avg_dir else Path(cfg.run_dir, "snapshots")


def saved_snapshots(cfg: Config) -> list[Path]:
    return sorted(snapshot_folder(cfg).glob("step_*.safetensors"))


def check_outputs(cfg: Config) -> None:
    """Refuse now what would fail, or be overwritten, at the run's end."""
    for name in ("save_result", "output_json"):
        path = Path(getattr(cfg, name)).expanduser()
        if getattr(cfg, name) and (path.is_dir() or not os.access(path.parent, os.W_OK)):
            raise UserError(f"{flag(name)} {path} cannot be written: give a file in a folder that exists")
    if cfg.eval_logit_avg:
        if not saved_snapshots(cfg):
            raise UserError(f"{snapshot_folder(cfg)} holds no snapshots: give --logit-avg-dir a run's snapshots folder")
    elif cfg.logit_avg_dir and saved_snapshots(cfg) and not Path(cfg.run_dir, "config.json").exists():
        raise UserError(f"--logit-avg-dir {cfg.logit_avg_dir} holds another run's snapshots: choose an empty folder")


def write_results(cfg: Config, results: dict[str, Any]) -> None:
    for path in filter(None, (cfg.save_result, cfg.output_json)):
        write_json(Path(path).expanduser(), results)


def score_snapshots(cfg: Config, data: Data, world: World) -> None:
    """--eval-logit-avg: each saved member runs with the windows and replay that it was trained with."""
    count = max(1, round(cfg.average_epochs * cfg.num_epochs / cfg.schedule_epochs))
    members = saved_snapshots(cfg)[-count:]
    mixtures: dict[str, Any] = {"recent": 0, "equal": 0}
    for number, path in enumerate(members, start=1):
        model, phase, about = load_model(path, world.device)
        if (about["tokenizer"], about["vocab"]) != (data.tokenizer, data.vocab):
            raise UserError(f"{path} was trained on {about['tokenizer']} tokens: give --input-bin such data")
        rows = validation_rows(model.cfg, data.val.length).tolist()
        mine = Loader(model.cfg, data).plain_rows(data.val, rows[world.rank :: world.size])
        probabilities = (-evaluate(model, world, mine, len(rows), phase, cfg.device_batch_size)).exp().double()
        mixtures["recent"] += probabilities * number / sum(range(len(members) + 1))
        mixtures["equal"] += probabilities / len(members)
    scores = {f"{name}_mixture": -mixtures[name].log().mean().item() for name in MIXTURES[cfg.logit_avg_mode]}
    for name, loss in scores.items():
        world.say(f"{name} of {len(members)} checkpoints: val_loss {loss:.4f}")
    if world.rank == 0:
        write_results(cfg, {"schema_version": FORMAT_VERSION, "members": list(map(str, members)), "scores": scores})


class Resumable:
    """Work in a run folder that can be stopped and taken up again."""

    record: Record

    def __init__(self, cfg: Config, world: World) -> None:
        self.cfg = cfg
        self.world = world
        self.folder = Path(cfg.run_dir)
        self.data = Data(cfg)
        refuse_replaced(self.data)
        self.checkpoints = Checkpoints(self.folder)
        self.stop_requested = False
        self.last_save = time.monotonic()

    def work(self) -> None:
        raise NotImplementedError

    def report(self, status: str, **more: Any) -> None:
        raise NotImplementedError

    def poll(self, step: int, wish: bool = False) -> tuple[bool, bool, bool]:
        """Whether to stop, whether a checkpoint is due, and whether any rank has set the third flag."""
        cfg = self.cfg
        now = time.monotonic()
        stop = self.stop_requested or (self.world.writes and (self.folder / "STOP").exists())
        idle = not self.checkpoints.busy()
        by_timer = idle and self.world.rank == 0 and 0 < 60 * cfg.checkpoint_minutes < now - self.last_save
        by_count = cfg.checkpoint_every > 0 and step % cfg.checkpoint_every == 0
        stop, due, wish = self.world.agree(stop, by_timer or by_count, wish)
        if due:
            self.last_save = now
        return stop, due, wish

    def stopped(self, step: int) -> None:
        self.checkpoints.busy(wait=True)
        self.report("stopped")
        self.world.say(f"stopped at step {step} and saved; the run can be resumed")
        if self.world.writes:
            (self.folder / "STOP").unlink(missing_ok=True)

    def request_stop(self, *_: Any) -> None:
        self.stop_requested = True

    def saved_metrics(self) -> dict[str, Any]:
        """Empty if the file is damaged: all that it says follows from the checkpoint."""
        try:
            return read_json(self.folder / "metrics.json")
        except DamagedFile:
            return {}

    def is_done(self) -> bool:
        return self.saved_metrics().get("status") == "completed" and opens(self.folder / "model.safetensors")

    def run(self) -> None:
        world = self.world
        self.claim = lock(self.folder) if world.writes else None
        if world.rank == 0:
            refuse_changes(self.cfg, self.data)
        if world.tell(world.rank == 0 and self.is_done()):
            world.say(f"{self.folder} is already completed; nothing to do")
            return
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, self.request_stop)
        try:
            self.work()
        except Exception as error:
            if isinstance(error, UserError | OSError) or is_out_of_memory(error):
                with contextlib.suppress(OSError, AttributeError):  # there may be no record yet, or no room for one
                    self.report("failed", error=explain(error))
            raise
        self.record.close()


class Trainer(Resumable):
    """What part 1's loop works with. A subclass can change the loader, the schedule, the engine and each method."""

    schedule_class: type[Schedule] = Schedule
    engine_class: type[Engine] = Engine

    # These methods are written in part 1.
    loop = training_loop
    train_step = train_one_step
    validate = validate_model
    after_validation = update_averages
    finish = finish_run

    def __init__(self, cfg: Config, world: World) -> None:
        super().__init__(cfg, world)
        self.progress = Progress()
        self.kept: dict[str, Tensor] = {}  # tensors beside the model's and optimizer's that checkpoints must hold
        self.staging: dict[str, Tensor] = {}
        self.mixture: dict[str, float] = {}  # the fitted mixture's weights, by the names of its members' snapshots
        self.profiler: Any = None
        self.pace = 0.0  # a running mean of the seconds per step
        self.counted_until = time.monotonic()  # for device_seconds

    def run(self) -> None:
        if self.world.rank == 0:
            check_outputs(self.cfg)
        if self.cfg.eval_logit_avg:
            score_snapshots(self.cfg, self.data, self.world)
        else:
            super().run()

    def is_done(self) -> bool:
        """A run is taken up again to rebuild damaged results, or if the limit that finished it has changed."""
        metrics = self.saved_metrics()
        limit = metrics.get("finished_by")
        before = read_json(self.folder / "config.json").get("config", {})
        new_limit = limit in before and before[limit] != getattr(self.cfg, str(limit))
        if super().is_done() and not new_limit:
            return True
        had_finished = metrics.get("status") == "completed" or (self.folder / "model.safetensors").exists()
        if had_finished and not self.checkpoints.whole():
            raise UserError(f"{self.folder} has finished, and has no checkpoint left to go on from: start a new run")
        return False

    def reconsider_finishing(self) -> None:
        """Go on if the limit that finished the run is no longer reached."""
        progress = self.progress
        if not progress.finished_by or progress.step >= self.schedule.steps:
            return
        mean_step = progress.train_seconds / progress.step
        if progress.finished_by == "target_loss":
            reached = progress.validations[-1][1] <= self.cfg.target_loss
        elif progress.finished_by == "time_budget":
            reached = 0 < 60 * self.cfg.time_budget < progress.train_seconds + 3 * mean_step
        else:
            reached = out_of_patience(self)
        if not self.world.tell(reached):
            progress.finished_by = ""

    def work(self) -> None:
        self.set_up()
        self.resume()
        self.reconsider_finishing()
        if not self.progress.finished_by:
            self.note_circumstances()
        self.record = Record(self.cfg, self.data, self.world, self.progress.step)
        with self.profiling():
            self.loop()
        if self.progress.finished_by:
            self.finish()
        else:
            self.stopped(self.progress.step)

    # Starting

    def make_loader(self) -> Loader:
        return Loader(self.cfg, self.data)

    def refuse_lookahead(self) -> None:
        world = self.world
        torch.manual_seed(self.cfg.seed)
        leaks = world.rank == 0 and sees_later_tokens(self.cfg, self.data.vocab, self.data.bos, world.device)
        torch.cuda.empty_cache()
        if world.tell(leaks):
            raise UserError(
                "the model's predictions depend on later tokens, so its losses would mean nothing. Look in your edit "
                "for what mixes positions: a roll, a mean over them, or a convolution that is padded on the right"
            )

    def set_up(self) -> None:
        cfg = self.cfg
        self.refuse_lookahead()
        kernels, self.trials = tuned_kernels(cfg, self.data.vocab, self.world)
        self.loader = self.make_loader()
        self.engine = self.engine_class(cfg, self.data.vocab, kernels, self.world)
        self.model = self.engine.model
        self.model.bos = self.data.bos
        self.optimizer = self.engine.optimizer
        self.schedule = self.schedule_class(cfg, self.loader.per_epoch, count_parameters(self.model))
        self.val_rows = validation_rows(cfg, self.data.val.length)
        self.token_bytes = self.data.token_bytes()
        self.peak = 1e12 * cfg.peak_tflops or matrix_rate(self.world.device, self.model.dtype)
        if cfg.average == "probabilities":
            for key in ("recent", "equal"):
                self.kept[key] = torch.zeros(len(self.val_rows), cfg.seq_len, device=self.world.device)
        if cfg.mixture_rows:
            rows = cfg.mixture_rows + len(self.val_rows)
            shape = (len(self.schedule.averaged), rows, cfg.seq_len)
            self.kept["members"] = torch.zeros(shape, device=self.world.device)
        self.introduce()

    def paths_taken(self) -> Kernels:
        kernels = self.model.kernels
        return replace(kernels, fp8=kernels.fp8 and has_fused_loss(self.model))

    def note_circumstances(self) -> None:
        """A run may be resumed on other hardware or with other code. Its record lists all that it has had."""
        progress = self.progress
        if progress.trainers and progress.trainers[-1] != own_digest():
            self.world.say("warning: the trainer has changed since the last checkpoint, and the run goes on with it")
        add_once(progress.hardware, [device_name(self.world.device), self.world.size])
        add_once(progress.trainers, own_digest())
        add_once(progress.paths, self.paths_taken().paths() | {"fused_loss": has_fused_loss(self.model)})
        add_once(progress.mg_groups, meta_groups(self.cfg, self.cfg.batch_rows, self.world.size))

    def introduce(self) -> None:
        cfg = self.cfg
        data = self.data
        kernels = self.model.kernels
        say = self.world.say
        say(f"model: {count_parameters(self.model):,} parameters, {cfg.n_layer} layers of width {cfg.n_embd}")
        say(
            f"data: {data.folder}: {data.train.length:,} tokens ({data.tokenizer}, vocabulary {data.vocab}), "
            f"{self.schedule.steps:,} steps of {cfg.batch_rows} rows, {len(self.val_rows):,} validation rows"
        )
        hardware = [
            f"{self.world.size} x {device_name(self.world.device)}",
            describe_path(self.paths_taken()),
            f"micro-batches of up to {micro_batch_plan(cfg, self.world.size, self.engine.micro)[0]}",
        ]
        if self.model.recompute:
            hardware.append("recomputed layers")
        peak = f"{self.peak / 1e12:.3g} TFLOP/s"
        if not cfg.peak_tflops:
            peak += " (measured)"
        say(f"hardware: {', '.join(hardware)}; MFU is against {peak}")
        if groups := meta_groups(cfg, cfg.batch_rows, self.world.size):
            say(f"meta-gradient step: {groups} groups, {len(self.engine.plastic)} plastic matrices")
        if data.left_out:
            say(f"note: {len(data.left_out)} files beside the data are not used, such as {data.left_out[0]}")
        for note in (*data.notes, *kernels.notes, *model_notes(self.model, self.world.size)):
            say(f"note: {note}")
        for warning in data.warnings:
            say(f"warning: {warning}")

    def my_batch(self, step: int) -> Tensor:
        """This rank's rows of a step, [rows, T + 1]."""
        positions = self.schedule.rows(step)
        mine = self.engine.my_rows(len(positions), self.schedule.at(step))
        return self.loader.rows(positions[row] for row in mine)

    def begin(self) -> Iterator[Tensor]:
        """Do what comes before the first step, off the training clock. Returns this rank's rows for each step."""
        world = self.world
        progress = self.progress
        self.counted_until = time.monotonic()
        self.first_step = progress.step
        steps = range(progress.step, self.schedule.steps)
        batches = prefetched(map(self.my_batch, steps))
        compiles = self.model.kernels.compile
        # Even uncompiled, a GPU's first calls build attention kernels and copy rotary tables.
        if (compiles or world.device.type == "cuda") and not progress.finished_by:
            world.say("compiling" if compiles else "warming up")
            self.engine.warm_up(self.schedule, steps)
            # The compiler leaves millions of objects. Frozen, they are not searched again by each full collection.
            gc.collect()
            gc.freeze()
        if progress.initial_val_loss is None:  # a few rows will do: an untrained model scores them all alike
            losses, _ = self.score(8)
            progress.initial_val_loss = losses.mean().item()
        self.report("running")
        return batches

    # Stepping and scoring

    @contextlib.contextmanager
    def profiling(self) -> Iterator[None]:
        if not self.cfg.profile or self.world.rank:
            yield
            return

        def write(profiler: Any) -> None:
            profiler.export_chrome_trace(str(self.folder / "trace.json"))
            self.world.say(f"wrote {self.folder / 'trace.json'}: open it at ui.perfetto.dev")

        steps = torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=1)
        with torch.profiler.profile(schedule=steps, on_trace_ready=write) as self.profiler:
            yield

    def time_step(self, seconds: float, tokens: int, loss: float) -> dict[str, float]:
        """Put a step on the clocks, and print it. Returns what that adds to its row of history.jsonl."""
        progress = self.progress
        steps = self.schedule.steps
        now = time.monotonic()
        progress.train_seconds += seconds
        progress.device_seconds += (now - self.counted_until) * self.world.size
        self.counted_until = now
        self.pace = 0.9 * self.pace + 0.1 * seconds if self.pace else seconds
        self.world.patience = max(self.cfg.hang_timeout, 5 * self.pace)

        speed = tokens / seconds
        left = round(self.pace * (steps - progress.step))
        _, executed_flops = self.schedule.flops(self.model, progress.step - 1)
        if progress.flops is not None:
            progress.flops += tokens * executed_flops
        mfu = speed * executed_flops / (self.peak * self.world.size)
        self.world.say(
            f"step {progress.step}/{steps} ({progress.step / steps:.0%})  "
            f"loss {loss:.4f}  {speed:,.0f} tokens/s  MFU {mfu:.1%}  ETA {timedelta(seconds=left)}"
        )
        if self.profiler:
            self.profiler.step()
        row = {"train/tokens_per_second": speed, "train/mfu": mfu, "train/eta_seconds": left}
        return row | telemetry(self.world.device)

    def out_of_time(self) -> bool:
        """Whether another step might overrun --time-budget."""
        return 0 < 60 * self.cfg.time_budget < self.progress.train_seconds + 1.2 * self.pace

    def finite(self, value: float, what: str) -> float:
        if not math.isfinite(value):
            self.checkpoints.busy(wait=True)
            raise UserError(
                f"the {what} is not finite at step {self.progress.step}; earlier checkpoints are untouched. "
                "Start a run with a lower --lr-multiplier, or resume with --precision fp32"
            )
        return value

    def last_phase(self) -> Phase:
        """The phase that the present weights were last trained in. They are scored and saved with it."""
        return self.schedule.at(max(0, self.progress.step - 1))

    def score(self, count: int | None = None) -> tuple[Tensor, float | None]:
        """The loss of each validation target, and bits per byte."""
        world = self.world
        self.optimizer.make_exact()
        rows = self.val_rows[:count]
        mine = self.loader.plain_rows(self.data.val, rows[world.rank :: world.size].tolist())
        losses = evaluate(self.model, world, mine, len(rows), self.last_phase(), self.engine.micro)
        if self.token_bytes is None:
            return losses, None
        lengths = world.send(self.token_bytes[mine[:, 1:]])
        my_nats = (losses[world.rank :: world.size] * (lengths > 0)).sum()
        nats, size = world.sum(torch.stack([my_nats, lengths.sum()]).double()).tolist()
        return losses, nats / math.log(2) / max(size, 1)

    def score_held_out(self) -> Tensor:
        """The loss of each target in the rows that --mixture-rows holds out."""
        world = self.world
        count = self.cfg.mixture_rows
        mine = self.loader.plain_rows(self.data.held, range(world.rank, count, world.size))
        return evaluate(self.model, world, mine, count, self.last_phase(), self.engine.micro)

    # Saving and resuming

    def replicated(self) -> dict[str, Tensor]:
        """What every rank holds whole."""
        return named_state(self.model) | {f"kept/{key}": x for key, x in self.kept.items()}

    def staged(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Host memory for a checkpoint's tensor. It is used again, as fresh pages take longer than the copy itself."""
        if name not in self.staging:
            self.staging[name] = torch.empty(shape, dtype=dtype)
        return self.staging[name]

    def about(self) -> dict[str, Any]:
        """What a file of weights needs to be run on its own."""
        phase = self.last_phase()
        fixed = [setting.name for setting in fields(Config) if not is_free(setting)]
        return {
            "config": {name: getattr(self.cfg, name) for name in fixed},
            "phase": {"stage": phase.stage, "reuse": phase.reuse},
            "precision": self.model.kernels.precision,
            "tokenizer": self.data.tokenizer,
            "vocab": self.data.vocab,
            "bos": self.data.bos,
            "buffers": list(saved_buffers(self.model)),
            "trainer_sha256": own_digest(),
        }

    @torch.no_grad()
    def save(self) -> None:
        """Copy the state to the host, and leave the disk to a thread."""
        self.checkpoints.busy(wait=True)
        self.optimizer.make_exact()
        for name, piece, x in self.optimizer.state_parts():
            self.world.share(x, piece.owner)
            if self.world.writes:
                bank = self.staged(name, (piece.units, *x.shape[1:]), x.dtype)
                bank[piece.span] = x
        if self.world.writes:
            for name, x in self.replicated().items():
                self.staged(name, x.shape, x.dtype).copy_(x)
            counters = [self.optimizer.updates, self.engine.loss_scale, self.engine.clean_steps]
            about = self.about() | {"progress": asdict(self.progress), "counters": counters}
            self.checkpoints.later(self.record.sync)
            self.checkpoints.later(self.checkpoints.write, self.progress.step, self.staging, about)
        self.report("running")

    def save_patiently(self, last: bool) -> None:
        """A save may wait for the disk, and after the last one the run does, so the watchdog allows more."""
        usual = self.world.patience
        self.world.patience = self.world.longest_wait
        self.save()
        if not last:
            self.world.patience = usual

    @torch.no_grad()
    def resume(self) -> None:
        """Rank 0 reads and the others are told, so they need not see the same disk."""
        world = self.world
        latest = self.checkpoints.latest() if world.rank == 0 else None
        tensors, about = latest or ({}, {})
        about = world.tell(about)
        if not about:
            return
        if problem := world.tell(misfit(self.replicated(), tensors) if tensors else ""):
            raise UserError(
                f"the checkpoint in {self.folder} is of another model ({problem}): "
                f"resume it with its own trainer.py, or start a new run"
            )
        for name, x in self.replicated().items():
            if tensors:
                x.copy_(tensors[name])
            world.share(x)
        for name, piece, x in self.optimizer.state_parts():
            if tensors:
                x.copy_(tensors[name][piece.span])
            world.share(x)

        self.progress = Progress(**{"flops": None} | about["progress"])
        self.optimizer.updates, loss_scale, clean_steps = about["counters"]
        if self.model.kernels.precision == about["precision"]:
            self.engine.loss_scale = loss_scale
            self.engine.clean_steps = clean_steps
        world.say(f"resumed from step {self.progress.step}")

    def snapshot(self, name: str = "") -> None:
        """Keep the present weights in bf16. Without a name, they are those that were just validated."""
        if not self.world.writes:
            return
        snapshot_folder(self.cfg).mkdir(parents=True, exist_ok=True)
        about = self.about()
        if not name:
            name = f"step_{self.progress.step:09d}"
            about["val_loss"] = self.progress.validations[-1][1]
        path = snapshot_folder(self.cfg) / f"{name}.safetensors"
        self.checkpoints.later(write_tensors, path, copy_weights(self.model, torch.bfloat16), about)

    # Reporting

    def host_weights(self) -> dict[str, Tensor]:
        return copy_weights(self.model) if self.world.writes else {}

    def complete(self, scores: dict[str, float], best: FinalWeights) -> None:
        """Write the final weights and metrics, and say how the run stands against its track."""
        progress = self.progress
        self.checkpoints.busy(wait=True)
        self.world.tick(meeting=False)
        if self.world.writes:
            write_tensors(self.folder / "model.safetensors", best.tensors, self.about())
        track = track_result(self.cfg.track, self.data.facts["official"], progress.hardware, progress.train_seconds)
        lowest = min(scores.values())
        self.report(
            "completed",
            val_loss=scores[best.name],
            best_val_loss=lowest,
            bits_per_byte=best.bits_per_byte,
            scores=scores,
            saved_weights=best.name,
            mixture=self.mixture,
            track=track,
        )

        minutes = progress.train_seconds / 60
        listed = ", ".join(f"{name} {loss:.4f}" for name, loss in scores.items())
        self.world.say(f"completed: best_val_loss {lowest:.4f} after {minutes:.2f} min of training ({listed})")
        if track:
            missed = ", ".join(rule.replace("_", " ") for rule, met in track["rules"].items() if not met)
            verdict = f"not met ({missed})" if missed else "met"
            self.world.say(f"rules of the {track['name']} track: {verdict}")
        # Slowrun's scripts end with these two lines.
        self.world.say(f"Total training time: {minutes:.2f}m")
        self.world.say(f"Min val Loss: {lowest:.6f}")
        if self.world.rank == 0:
            write_results(self.cfg, self.record.metrics)

    def report(self, status: str, **more: Any) -> None:
        """Write metrics.json."""
        progress = self.progress
        losses = [loss for _, loss in progress.validations]
        metrics = {
            "status": status,
            "parameter_count": count_parameters(self.model),
            "steps_completed": progress.step,
            "steps_planned": self.schedule.steps,
            "tokens_seen": self.schedule.rows(progress.step).start * self.cfg.seq_len,
            "val_loss": losses[-1] if losses else None,
            "best_val_loss": min(losses, default=None),
            "trials": self.trials,
            "micro_batch": micro_batch_plan(self.cfg, self.world.size, self.engine.micro)[0],
        }
        shown = {key: value for key, value in asdict(progress).items() if key not in ("step", "ema_mass", "averaged")}
        self.record.update(**metrics | shown | more)


def explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "the disk or quota is full; the last good checkpoint is kept. Free some space, then resume the run"
    if is_out_of_memory(error):
        return (
            f"the GPU ran out of memory on {node_name()}, where smaller micro-batches cannot help. Whatever was saved "
            "is kept. See whether nvidia-smi shows another process on it, or use more or larger GPUs"
        )
    return str(error)


def launch(program: Callable[[Any, World], Any], kind: type[Config] = Config) -> NoReturn:
    """Run a program as one rank, and turn its failures into one message each."""
    world = None
    try:
        own_source()
        cfg, _ = parse_config(sys.argv[1:], kind)
        world = World.join(cfg)
        if world.size > 1:  # only rank 0 is sure to see the run folder
            cfg, _ = parse_config(sys.argv[1:], kind, old=world.tell(has_old_recipes(cfg.run_dir)))
        program(cfg, world)
        world.agree(True)  # no rank leaves while another may still need it
    except (UserError, OSError) as error:
        if isinstance(error, UserError) and os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(3)  # most such faults strike every rank: let the first one speak
        leave(1, f"error: {explain(error)}")
    except KeyboardInterrupt:
        leave(130)
    except Exception as error:
        if is_out_of_memory(error):
            leave(1, f"error: {explain(error)}")
        if world and world.size > 1 and re.search(r"gloo|NCCL|Connection (closed|reset)", str(error)):
            time.sleep(2.5)  # long enough for a dead rank's heartbeat to be missed
            leave(1, f"error: rank {world.rank} lost contact with {world.culprits()}: {first_line(error)}")
        rank = os.environ.get("RANK", 0)
        leave(1, f"{traceback.format_exc()}error: rank {rank} on {node_name()} failed: {error!r}")
    leave(0)


def main(cfg: Config, world: World) -> None:
    Trainer(cfg, world).run()


def hand_over_fine_tuning() -> None:
    """--init-from is finetune.py's, which then runs this file's model and loop."""
    if not any(re.match(r"--init[-_]from(=|$)", word) for word in sys.argv[1:]):
        return
    programs = [path for name in ("finetune.py", "train/finetune.py") for path in own_path().parent.glob(name)]
    if not programs:
        leave(1, f"error: --init-from is for the playbook's train/finetune.py: run that with --trainer {own_path()}")
    is_a_copy = own_path() != programs[0].with_name("train_gpt.py")
    trainer = [f"--trainer={own_path()}"] if is_a_copy else []
    os.execv(sys.executable, [sys.executable, str(programs[0]), *trainer, *sys.argv[1:]])


if __name__ == "__main__":
    hand_over_fine_tuning()
    launch(main)
