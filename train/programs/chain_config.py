"""What the chains and their ensemble share: their flags, and the documents that no chain trains on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from harness.config import opt
from harness.corpus import Corpus
from harness.data import Data
from harness.errors import UserError
from harness.mixtures import extra_places
from train_gpt import Config


@dataclass
class ChainConfig(Config):
    """Train one chain of Slowrun's unlimited track, or mix the snapshots of all chains."""

    IS_PROGRAM = True
    # Flags that a chain's schedule would ignore, and what to use instead.
    IDLE_FLAGS: ClassVar[dict[str, str]] = {
        "warmup_ratio|warmdown_ratio|decay_(part|power)|swa_(last_)?epochs": "--cycle-lr-fall",
        "wd_(phase.*|mid|end|knots)|swa_wd_rise": "--cycle-wd-start",
        "eval_every": "--cycle-epochs",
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
    if getattr(cfg, "packing", "contiguous") != "contiguous":  # a copy from before the harness has no such field
        raise UserError("chains and their ensemble cut rows from a contiguous stream: leave --packing out")
    if extra_places(cfg):
        raise UserError("chains and their ensemble train on one set of data: leave --extra-data out")
    whole = data.train
    size = max(cfg.seq_len + 1, min(cfg.heldout_tokens, whole.length // 20))
    cut = whole.next_document(size, data.bos, whole.length // 4)
    data.train = whole.part(cut, whole.length)
    return whole.part(0, cut)
