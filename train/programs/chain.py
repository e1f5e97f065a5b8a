"""Train one chain of Slowrun's unlimited track: cycles that each end in a snapshot, which teaches the next.

    torchrun --standalone --nproc-per-node 8 train chain --recipe unlimited --input-bin DATA --run-dir RUN/chain_0

ensemble.py then mixes the snapshots of all chains. This file's bundle runs that if its first word is `ensemble`.
"""

from __future__ import annotations

import bisect
import copy
import itertools
import math
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from harness.batches import Loader
from harness.data import Data
from harness.entry import start
from harness.kernels import Kernels
from harness.ledger import LEDGER
from harness.model import build_model
from harness.program import Program
from harness.ranks import World
from programs.chain_config import ChainConfig, hold_out
from programs.ensemble import EnsembleProgram
from train_gpt import GPT, Engine, Phase, Schedule, Trainer


class ChainSchedule(Schedule):
    cfg: ChainConfig

    def __init__(self, cfg: ChainConfig, rows_per_epoch: int, parameters: int) -> None:
        super().__init__(cfg, rows_per_epoch, parameters)
        cycles = cfg.num_epochs // cfg.cycle_epochs
        if cfg.max_train_steps:
            cycles = min(cycles, cfg.max_train_steps)
        self.cycles = cycles = max(1, cycles)

        # Each cycle's rows per step. The middle half of the cycles take the whole batch.
        small = max(1, round(cfg.small_batch * cfg.batch_rows))
        self.batches = [cfg.batch_rows if cycles <= 4 * k < 3 * cycles else small for k in range(cycles)]
        lengths = [round(cfg.cycle_epochs * rows_per_epoch / rows) for rows in self.batches]
        if 0 < cfg.max_train_steps < sum(lengths):
            lengths = [(cfg.max_train_steps + k) // cycles for k in range(cycles)]
        rows_per_cycle = [steps * rows for steps, rows in zip(lengths, self.batches, strict=True)]

        self.starts = [0, *itertools.accumulate(lengths)]
        self.first_rows = [0, *itertools.accumulate(rows_per_cycle)]
        self.steps = self.starts[-1]
        self.validations = self.starts[1:]
        self.averaged = []

    def cycle(self, step: int) -> int:
        return min(bisect.bisect_right(self.starts, step), self.cycles) - 1

    def distills(self, step: int) -> bool:
        first = max(1, round(self.cfg.distill_after * self.cycles))  # cycle 0 has no teacher
        return self.cfg.distill_weight > 0 and self.cycle(step) >= first

    def noise(self, snapshot: int) -> float:
        return self.cfg.noise * (0.6 + 0.4 * math.cos(math.pi * snapshot / max(1, self.cycles - 2)))

    def rows(self, step: int) -> range:
        k = self.cycle(step)
        first = self.first_rows[k] + (step - self.starts[k]) * self.batches[k]
        return range(first, first + self.batches[k])

    def turn(self, step: int) -> float:
        """How much of its cycle lies before a step."""
        k = self.cycle(step)
        return (step - self.starts[k]) / (self.starts[k + 1] - self.starts[k])

    def lr_factor(self, step: int) -> float:
        return 1 - self.cfg.cycle_lr_fall * self.turn(step)

    def at(self, step: int) -> Phase:
        cfg = self.cfg
        decay = cfg.weight_decay * (cfg.cycle_wd_start + (1 - cfg.cycle_wd_start) * self.turn(step))
        return super().at(step)._replace(lr=self.lr_factor(step), weight_decay=decay, distill=self.distills(step))

    def before_decay(self) -> int:
        return 0  # the rate falls in every cycle

    def snapshots(self) -> int:
        return self.cycles

    def flops(self, model: GPT, step: int) -> tuple[float, float]:
        counted, executed = super().flops(model, step)
        if self.distills(step):  # the teacher's forward pass
            executed *= 4 / 3
        return counted, executed


def divergence(student: GPT, teacher: GPT, h: Tensor, their_h: Tensor, real: Tensor, tau: float) -> Tensor:
    """KL(teacher || student) at the temperature tau, summed over N tokens (Hinton et al., arXiv 1503.02531)."""
    ours = (student.head_logits(h) / tau).log_softmax(-1)  # [N, V]
    theirs = (teacher.head_logits(their_h) / tau).log_softmax(-1)
    per_token = F.kl_div(ours, theirs, log_target=True, reduction="none").sum(-1)
    return (per_token * real).sum()


class ChainEngine(Engine):
    cfg: ChainConfig

    def __init__(self, cfg: ChainConfig, vocab: int, kernels: Kernels, world: World) -> None:
        # The teacher comes first, so that the engine sees how much memory is left.
        self.teacher = build_model(cfg, vocab, kernels, world.device).to(torch.bfloat16).eval().requires_grad_(False)
        for p in self.teacher.parameters():
            p.zero_()
        super().__init__(cfg, vocab, kernels, world)
        self.divergence = self.model.compiled(divergence)

    def gap_to_teacher(self, h: Tensor, rows: Tensor, real: Tensor, phase: Phase) -> Tensor:
        with torch.no_grad(), LEDGER.opened(False):  # what the teacher logs is not the student's
            their_h = self.teacher(rows[:, :-1], phase)
        tau = self.cfg.distill_temperature

        # The backward pass computes each chunk again, so neither model's logits are ever held whole.
        per_token = (h.flatten(0, 1), their_h.flatten(0, 1), real.repeat_interleave(h.size(1)))
        chunks = zip(*(x.split(self.model.chunk_rows // 4) for x in per_token), strict=True)
        gap = h.new_zeros((), dtype=torch.float32)
        with self.model.autocast():
            for chunk in chunks:
                gap = gap + checkpoint(self.divergence, self.model, self.teacher, *chunk, tau, use_reentrant=False)
        return gap

    def objective(self, h: Tensor, rows: Tensor, real: Tensor, phase: Phase) -> tuple[Tensor, Tensor]:
        own, next_token = super().objective(h, rows, real, phase)
        if not phase.distill:
            return own, next_token
        share = self.cfg.distill_weight
        tau = self.cfg.distill_temperature
        gap = self.gap_to_teacher(h, rows, real, phase)
        return (1 - share) * own + share * tau**2 * gap, next_token


class Chain(Trainer):
    schedule_class: Any = ChainSchedule
    engine_class = ChainEngine
    cfg: ChainConfig
    schedule: ChainSchedule
    engine: ChainEngine

    def make_loader(self) -> Loader:
        hold_out(self.cfg, self.data)
        return Loader(self.cfg, self.data, first_shuffle=1, seed=10_000 * self.cfg.seed)

    def set_up(self) -> None:
        super().set_up()
        self.engine.teacher.bos = self.data.bos
        self.kept |= {f"teacher.{name}": x for name, x in self.engine.teacher.state_dict().items()}

    def after_validation(self, losses: Tensor) -> None:
        self.snapshot()
        if not self.progress.finished_by:
            self.engine.teacher.load_state_dict(self.model.state_dict())
            self.add_noise(snapshot=self.schedule.cycle(self.progress.step) - 1)

    @torch.no_grad()
    def add_noise(self, snapshot: int) -> None:
        """Each tensor's noise is relative to its spread. A scalar's spread is that of its kind over the layers."""
        groups: dict[str, list[Tensor]] = {}
        for name, p in self.model.named_parameters():
            if p.requires_grad:
                kind = name if p.dim() else name.rpartition(".")[2]
                groups.setdefault(kind, []).append(p)
        generator = torch.Generator(self.world.device).manual_seed(1000 * self.cfg.seed + snapshot)
        for params in groups.values():
            spread = torch.stack(params).std(correction=0) * self.schedule.noise(snapshot)
            for x in params:
                x.add_(spread * torch.randn(x.shape, generator=generator, device=x.device))
        # Different GPU models draw different noise from one seed, so copy the owners' weights.
        self.optimizer.broadcast_weights()


class ChainProgram(Program):
    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self.config_class = ChainConfig
        self.schedule_class = ChainSchedule
        self.engine_class = ChainEngine

    def settle(self, cfg: ChainConfig) -> ChainConfig:
        cfg = copy.copy(cfg)
        cfg.seed += cfg.chain
        return cfg

    def open_data(self, cfg: ChainConfig) -> Data:
        data = super().open_data(cfg)
        hold_out(cfg, data)
        return data

    def held_out_tokens(self, cfg: ChainConfig) -> int:
        return cfg.heldout_tokens

    def extra_bytes(self, parameters: int) -> int:
        return 2 * parameters  # the teacher, in bf16

    def run(self, cfg: ChainConfig, world: World) -> None:
        Chain(cfg, world).run()


if __name__ == "__main__":
    if sys.argv[1:2] == ["ensemble"]:
        del sys.argv[1]
        start(Trainer, EnsembleProgram)
    else:
        start(Trainer, ChainProgram)
