"""Train one chain of Slowrun's unlimited track: cycles that each end in a snapshot, which teaches the next.

    torchrun --standalone --nproc-per-node 8 train/chain.py --recipe unlimited --input-bin DATA --run-dir RUN/chain_0

ensemble.py then mixes the snapshots of all chains.
"""

from __future__ import annotations

import bisect
import itertools
import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from train_gpt import GPT, Config, Corpus, Data, Engine, Kernels, Loader, Phase, Schedule, Trainer, World, launch, opt


@dataclass
class ChainConfig(Config):
    # Flags that a chain's schedule would ignore, and what to use instead.
    IDLE_FLAGS: ClassVar[dict[str, str]] = {
        "warmup_ratio|swa_last_epochs": "--cycle-lr-fall",
        "wd_(phase.*|mid|end)": "--cycle-wd-start",
        "logit_avg.*|eval_logit_avg|mixture_rows": "the ensemble, which mixes every snapshot",
    }

    chain: int = opt(0, "which chain this is; it is added to the seed")
    cycle_epochs: int = opt(2, "epochs per cycle", low=1)
    cycle_lr_fall: float = opt(0.92, "how far the learning rate falls within a cycle", high=1)
    cycle_wd_start: float = opt(0.7, "weight decay factor at a cycle's start; it rises to 1")
    small_batch: float = opt(0.75, "the batch of the first and last quarter of the cycles, as a part", 0.01, 1)
    distill_after: float = opt(8 / 96, "part of the cycles before distillation starts", high=1)
    distill_weight: float = opt(0.45, "the teacher's share of the loss", high=1)
    distill_temperature: float = opt(1.2, "both models' logits are divided by this", low=0.1)
    noise: float = opt(0.25, "noise after the first snapshot, relative to a tensor's spread; it falls to a fifth")
    heldout_tokens: int = opt(132_000, "training tokens kept back to fit the mixture; at most a twentieth", low=1)


def hold_out(cfg: ChainConfig, data: Data) -> Corpus:
    """Take the first whole documents out of the training data, and return them."""
    whole = data.train
    size = max(cfg.seq_len + 1, min(cfg.heldout_tokens, whole.length // 20))
    cut = whole.next_document(size, data.bos, whole.length // 4)
    data.train = whole.part(cut, whole.length)
    return whole.part(0, cut)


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

    def at(self, step: int) -> Phase:
        cfg = self.cfg
        k = self.cycle(step)
        turn = (step - self.starts[k]) / (self.starts[k + 1] - self.starts[k])
        lr = 1 - cfg.cycle_lr_fall * turn
        decay = cfg.weight_decay * (cfg.cycle_wd_start + (1 - cfg.cycle_wd_start) * turn)
        return super().at(step)._replace(lr=lr, weight_decay=decay, distill=self.distills(step))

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
        self.teacher = GPT(cfg, vocab, kernels, world.device).to(torch.bfloat16).eval().requires_grad_(False)
        for p in self.teacher.parameters():
            p.zero_()
        super().__init__(cfg, vocab, kernels, world)
        self.divergence = self.model.compiled(divergence)

    def gap_to_teacher(self, h: Tensor, rows: Tensor, real: Tensor, phase: Phase) -> Tensor:
        with torch.no_grad():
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
    schedule_class = ChainSchedule
    engine_class = ChainEngine
    cfg: ChainConfig
    schedule: ChainSchedule
    engine: ChainEngine

    def __init__(self, cfg: ChainConfig, world: World) -> None:
        super().__init__(replace(cfg, seed=cfg.seed + cfg.chain), world)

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


def main(cfg: ChainConfig, world: World) -> None:
    Chain(cfg, world).run()


if __name__ == "__main__":
    launch(main, ChainConfig)
