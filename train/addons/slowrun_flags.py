"""The flags of Slowrun's own scripts, translated into the trainer's settings."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from harness.config import flag, opt
from harness.errors import UserError


def in_schedule_epochs(cfg: Any, epochs: float) -> float:
    """Epochs of this run, as the same part of a run of schedule_epochs."""
    if cfg.tokens_per_parameter:
        raise UserError(
            "this run's length comes from --tokens-per-parameter, so a flag cannot count its epochs: "
            "add --tokens-per-parameter 0 --num-epochs N"
        )
    return round(epochs * cfg.schedule_epochs / cfg.num_epochs, 10)


def translate_weight_decay(cfg: Any, given: dict[str, Any]) -> None:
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


def translate_reuse(cfg: Any, given: dict[str, Any]) -> None:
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


def translate_offsets(cfg: Any, given: dict[str, Any]) -> None:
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


def translate_averages(cfg: Any, given: dict[str, Any]) -> None:
    if "swa_last_epochs" in given:
        cfg.swa_epochs = in_schedule_epochs(cfg, given["swa_last_epochs"])
        if cfg.average == "weights":
            cfg.average_epochs = cfg.swa_epochs
    if given.get("logit_avg"):
        cfg.average = "probabilities"
        cfg.average_epochs = in_schedule_epochs(cfg, given["logit_avg"])
    elif "logit_avg" in given and cfg.average == "probabilities":
        cfg.average = "none"


def translate_windows(cfg: Any, schedule: str) -> None:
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


def translate_all(cfg: Any, given: dict[str, Any]) -> None:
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


def refuse_idle_flags(cfg: Any, given: list[str], beside: Collection[str]) -> None:
    """Refuse a flag that would do nothing, unless what it tunes was turned off on purpose, there or `beside` it."""
    has = vars(cfg).get  # an edit may have removed any field
    recurs = has("reuse") == "recurrence"
    averages = has("average") == "probabilities" or cfg.eval_logit_avg
    # The flags, whether they would act, the flags that turn them off, and what to use.
    needs = [
        ("num_epochs", not has("tokens_per_parameter"), "tokens_per_parameter", "--tokens-per-parameter 0 beside it"),
        ("num_iterations", recurs, "reuse", "--reuse recurrence, or --max-train-steps for the run's length"),
        ("min_iterations|iteration_.*", recurs, "reuse", "--reuse recurrence"),
        ("dupe_.*", has("reuse") == "replay", "reuse", "--reuse replay, or the --iteration flags"),
        ("update_ema_every|ema_decay_per_epoch", has("ema") or not has("update_ema_every"), "ema", "--ema"),
        ("logit_avg_(mode|dir)", averages, "logit_avg|average", "--logit-avg N"),
        ("mtp_anneal_frac", has("mtp_offsets"), "mtp_predict", "--mtp-predict N, or --mtp-weight"),
        ("mg_(?!every).*", has("mg_every"), "mg_every", "--mg-every 1"),
    ]
    for pattern, acts, switches, instead in needs:
        is_off_on_purpose = any(switch in given or switch in beside for switch in switches.split("|"))
        for name in given:
            if re.fullmatch(pattern, name) and not acts and not is_off_on_purpose:
                raise UserError(f"{flag(name)} would do nothing with this recipe: use {instead}")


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

    HEADING: ClassVar = ("Slowrun's own flags", "Their epochs do not scale with --num-epochs.")
    # These are only other names.
    ALIASES: ClassVar = {
        "warmdown_ratio": "decay_part",
        "unembedding_lr": "head_lr",
        "mtp_weight": "mtp_block",
        "run": "run_name",
    }

    @staticmethod
    def translate(cfg: Any, given: dict[str, Any]) -> None:
        fields_before = set(vars(cfg))
        try:
            translate_all(cfg, given)
            has_the_fields = set(vars(cfg)) == fields_before
        except AttributeError:
            has_the_fields = False
        if not has_the_fields:
            names = " or ".join(map(flag, given))
            raise UserError(f"{names} stands for a setting that this trainer no longer has: leave it out")

    @staticmethod
    def refuse_idle(cfg: Any, given: list[str], beside: Collection[str] = ()) -> None:
        refuse_idle_flags(cfg, given, beside)
