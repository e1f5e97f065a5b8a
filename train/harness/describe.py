"""`TRAINER --describe`: check flags and data, and describe the runs that they make, without training.

    echo '{"variants": [["--recipe", "slow"]]}' | python train/train_gpt.py --describe

This is how the launcher, which never imports torch, learns what only the trainer knows. The request:

    variants    a list of flags for each run; the answer has an entry in "runs" for each
    ranks, gpu  the hardware, as in 8 and {"capability": 9, "memory_gb": 79}; a memory_gb of 0 is unknown
    data        the data to take unless flags or recipe name other
    expected    train_tokens, val_tokens, vocab and content to assume of missing data; the answer says "missing"
    look        false if the data is on a disk that cannot be seen from here
    awaited     true if a fork's parent may have yet to write its checkpoint; see fork_description.py

A refusal is {"error": message}.
"""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Callable
from dataclasses import asdict, fields
from typing import Any

import torch

from harness.batches import count_rows
from harness.checkpoints import Checkpoints
from harness.codec import TokenizerUnavailable, load_codec, printable
from harness.config import fit_to_vocabulary, flag, held_out_rows, means_one_epoch, narrower_configs, overridden
from harness.data import Data
from harness.data_faults import admit_data, only_for_fine_tuning
from harness.engine import model_notes
from harness.errors import MissingData, UserError
from harness.flags import parse_config
from harness.fork_description import check_fork_data, describe_fork, parents_vocab_size
from harness.forks import with_inherited_recipe
from harness.kept_checkpoints import steps_to_keep
from harness.kernel_choice import choose_kernels
from harness.memory import USABLE_MEMORY, checkpoint_bytes, cpu_memory, fit_memory, memory_need
from harness.micro_batches import micro_batch_plan
from harness.mixtures import WITHOUT_A_MIXTURE, Mix, Stretch, extra_places, one_set, shares_of, spelled
from harness.model import shapes_only
from harness.origins import explain_in_one_line
from harness.outputs import check_outputs
from harness.parameters import count_parameters, named_state
from harness.program import Json, Program
from harness.records import refuse_changes
from harness.self_check.verdicts import self_check_standing
from harness.shared_data import copy_for_a_run
from harness.token_files import absolute
from harness.tuner import tunes

GIB = 2**30
PREVIEW_TOKENS = 60


def narrower_that_fits(model: Any, ranks: int, memory: float, extra: int) -> str:
    """The flags for a narrower model that fits this memory; empty if there is none."""
    for cfg, settings in narrower_configs(model.cfg):
        narrower = shapes_only(cfg, model.vocab, model.kernels, True)
        its_extra = extra * count_parameters(narrower) / count_parameters(model)
        if fit_memory(narrower, ranks, memory - its_extra):
            return " ".join(f"{flag(name)} {value}" for name, value in settings.items())
    return ""


def micro_batch(model: Any, ranks: int, memory_gb: float, extra: int) -> tuple[int, bool]:
    """The rows per micro-batch and whether to use activation checkpointing. A refusal says what would fit."""
    memory = memory_gb * GIB
    fit = fit_memory(model, ranks, memory - extra)
    if fit:
        return fit
    need = (memory_need(model, ranks, 1, True) + extra) / USABLE_MEMORY
    ways = [f"a GPU with {need / GIB:.0f} GB"]
    for count in (2, 4, 8, 16, 32, 64):
        if count > ranks and fit_memory(model, count, memory - extra):
            ways.append(f"{count} of these GPUs")
            break
    flags = narrower_that_fits(model, ranks, memory, extra)
    if flags:
        ways.append(f"the flags {flags}")
    raise UserError(
        f"{count_parameters(model):,} parameters do not fit {ranks} GPU(s) of {memory_gb:g} GB, even one row at "
        f"a time. What would: {', or '.join(ways)}"
    )


def open_data(program: Program, cfg: Any, opened: dict[Any, Data]) -> Data:
    """Opening reads every token, so the variants of a sweep that would open the same files alike share them."""
    held_out = (program.held_out_tokens(cfg), held_out_rows(cfg))
    named = [getattr(cfg, name, None) for name in ("tokenizer", "bos_id")]  # a copy from before the harness has neither
    places = (cfg.input_bin, cfg.input_val_bin, spelled(extra_places(cfg)))
    row_length = cfg.seq_len if any(held_out) else None  # it matters only where something is held out
    parent = getattr(cfg, "fork_from", None)  # a fork takes its vocabulary from there
    key = (*places, *named, cfg.vocab_size, parent, cfg.eval_tokens, held_out, row_length)
    if key not in opened:
        opened[key] = program.open_data(cfg)
    data = copy_for_a_run(opened[key])
    program.check_data(cfg, data)
    return data


def with_speakers(ids: list[int], decode: Callable[[list[int]], str], special_tokens: dict[str, int]) -> str:
    """Conversations as text. Each turn is labelled, so that the user can see whether the roles were read rightly."""
    labels = {special_tokens["<|user_start|>"]: " user: ", special_tokens["<|assistant_start|>"]: " assistant: "}
    pieces = []
    for label, tokens in itertools.groupby(ids, key=labels.get):
        pieces.append(label or decode(list(tokens)))
    return "".join(pieces)


def preview(data: Data) -> str:
    """The first training tokens: as text if their tokenizer is at hand, else as ids."""
    ids = data.train.read(0, PREVIEW_TOKENS).tolist()
    try:
        stored = data.tokenizer_files().get("tokenizer.json")
        decode = load_codec(data.tokenizer, data.bos, stored).decode
    except TokenizerUnavailable:
        return "ids " + " ".join(map(str, ids[:12]))
    manifest = data.manifest or {}
    if manifest.get("content") == "conversations":
        text = with_speakers(ids, decode, manifest["special_tokens"])
    else:
        text = decode(ids)
    one_line = " ".join(text.split())
    return printable(one_line)[:80]


def sizes_of(data: Data) -> Json:
    return {"train_tokens": data.train.length, "val_tokens": data.val.length, "vocab": data.vocab}


def look_at_each_set(program: Program, cfg: Any, opened: dict[Any, Data]) -> tuple[Json, dict[str, str]]:
    """For a mixture that cannot be opened: the first set's sizes if it is there, and the error of each missing set."""
    sizes = {}
    missing = {}
    try:
        first_set = open_data(program, overridden(cfg, WITHOUT_A_MIXTURE), opened)
        sizes = sizes_of(first_set)
    except MissingData as error:
        missing[cfg.input_bin] = str(error)
    for name, place in extra_places(cfg).items():
        try:
            Data(one_set(cfg, place), name)
        except MissingData as error:
            missing[place] = str(error)
    return sizes, missing


def describe_data(program: Program, cfg: Any, request: Json, opened: dict[Any, Data]) -> tuple[Json, Data | None]:
    """What the answer says of the data, and the data itself unless it is missing."""
    cfg.input_bin = absolute(cfg.input_bin or request.get("data", ""))
    cfg.input_val_bin = absolute(cfg.input_val_bin)
    answer: Json = {"input_bin": cfg.input_bin, "input_val_bin": cfg.input_val_bin, "notes": [], "missing": ""}
    places = extra_places(cfg)
    if places:
        cfg.extra_data = spelled(places)
        answer["extra_sets"] = [{"name": name, "place": place, "files": []} for name, place in places.items()]
    try:
        if not request.get("look", True) or not cfg.input_bin:
            raise MissingData("the data cannot be checked from here")
        data = open_data(program, cfg, opened)
    except MissingData as error:
        expected = request.get("expected") or program.data_to_expect()
        if expected.get("content") == "conversations" and not program.takes_init_from:
            raise only_for_fine_tuning(cfg.input_bin) from None
        if places and request.get("look", True):
            sizes, answer["missing_sets"] = look_at_each_set(program, cfg, opened)
            expected = expected | sizes
        vocab = max(cfg.vocab_size, parents_vocab_size(cfg)) or expected["vocab"]
        fit_to_vocabulary(cfg, vocab)
        return answer | expected | {"missing": str(error), "vocab": vocab}, None

    fit_to_vocabulary(cfg, data.vocab)
    refuse_changes(cfg, data)
    check_fork_data(cfg, data)
    admit_data(cfg, data)
    for index, about in enumerate(answer.get("extra_sets", [])):
        extra = data.extra[index]
        about["train_tokens"] = extra.train.length
        about["files"] = []
        for files in extra.files.values():
            about["files"] += [file.name for file in files]
    answer |= {
        "tokenizer": data.tokenizer,
        "content": getattr(data, "content", "text"),  # a copy from before the harness knows only text
        "special_tokens": getattr(data, "special_tokens", {}),
        "source": data.manifest["source"]["name"] if data.manifest else "",
        "train_tokens": data.train.length,
        "val_tokens": data.val.length,
        "vocab": data.vocab,
        "notes": data.notes,
        "warnings": data.warnings,
        "files_left_out": data.left_out,
        "preview": preview(data),
        "files": {split: [file.name for file in files] for split, files in data.files.items()},
        "fingerprint": json.dumps(data.facts["surveys"]),
    }
    return answer, data


def describe_memory(program: Program, model: Any, schedule: Any, ranks: int, gpu: Json | None) -> Json:
    """What the run takes of a device's memory, and of the disk."""
    cfg = model.cfg
    count = count_parameters(model)
    extra = program.extra_bytes(count)
    if gpu:
        memory_gb = gpu["memory_gb"] or 10**6  # where the memory is unknown, everything fits
        most, recompute = micro_batch(model, ranks, memory_gb, extra)
    else:
        most, recompute = fit_memory(model, ranks, cpu_memory(model, ranks)) or (1, True)
    rows, accumulation = micro_batch_plan(cfg, ranks, most)

    checkpoint = checkpoint_bytes(model) + extra
    reasons_by_step = steps_to_keep(cfg, schedule)
    asked_for = sum("asked" in reasons for reasons in reasons_by_step.values())
    checkpoints_on_disk = Checkpoints.KEEP + 1 + asked_for
    final_weights = 4 * count  # bytes, in fp32
    snapshots = 2 * count * schedule.snapshots()  # at 16 bits a weight
    return {
        "micro_batch": rows,
        "accumulation": accumulation,
        "recompute": recompute,
        "memory_bytes": memory_need(model, ranks, rows, recompute) + extra,
        "checkpoint_bytes": checkpoint,
        "snapshots": schedule.snapshots(),
        "disk_bytes": checkpoints_on_disk * checkpoint + final_weights + snapshots,
    }


def describe_weights(model: Any, schedule: Any, data: Json) -> Json:
    """What the run's file of weights will say of itself, so that a fine-tuning can be checked before it exists."""
    cfg = model.cfg
    last_phase = schedule.at(schedule.steps - 1)._asdict()
    about = {
        "schema_version": 3,
        "config": {its.name: getattr(cfg, its.name) for its in fields(cfg) if not its.metadata.get("free")},
        "phase": {name: value for name, value in last_phase.items() if isinstance(value, int | float)},
        "precision": model.kernels.precision,
        "tokenizer": data.get("tokenizer", "unknown"),
        "vocab": data["vocab"],
    }
    shapes = {name: list(x.shape) for name, x in named_state(model).items()}
    return {"about": about, "shapes": shapes}


def describe_mixture(cfg: Any, schedule: Any, per_epoch: list[int], at_the_fork: tuple[Stretch, int] | None) -> Json:
    """What the run takes of each set, counting the steps before a fork. Epochs are left out while a set is missing."""
    mix = Mix(cfg)
    mix.follow(schedule)
    if at_the_fork:
        mix.go_on_from(*at_the_fork)
    total_rows = schedule.rows(schedule.steps).start
    taken = mix.taken_before(total_rows)  # rows of each set
    epochs = []
    if len(per_epoch) == len(taken):
        epochs = [rows / count for rows, count in zip(taken, per_epoch, strict=True)]
    return {
        "shares": [float(share) for share in shares_of(mix.weights)],
        "decay_shares": [float(share) for share in shares_of(mix.decay_weights)],
        "decay_step": mix.decay_step,
        "tokens": [rows * cfg.seq_len for rows in taken],
        "epochs": epochs,
    }


def sampled_flops(model: Any, schedule: Any) -> tuple[list[float], list[float]]:
    """The FLOPs per token, as counted and as executed, at 100 evenly spaced steps of the schedule."""
    counted = []
    executed = []
    for percent in range(100):
        step = schedule.steps * percent // 100
        counted_here, executed_here = schedule.flops(model, step)
        counted.append(counted_here)
        executed.append(executed_here)
    return counted, executed


def idle_defaults(kind: Any, cfg: Any, given: list[str]) -> list[str]:
    """The fields that stand for others only when they are set, and whose default therefore does not do so."""
    idle = []
    for name, value in asdict(kind()).items():
        implied = kind.expand({name: value}) if value and hasattr(kind, "expand") else {}
        is_default = getattr(cfg, name) == value and name not in given
        if is_default and any(getattr(cfg, other) != implied[other] for other in implied.keys() - given):
            idle.append(name)
    return idle


def describe(program: Program, given: list[str], request: Json, opened: dict[Any, Data]) -> Json:
    inheriting = with_inherited_recipe(given, program.config_class, with_data=False)
    with inheriting as inherited, program.flags(inherited) as flags:
        cfg, recipe = parse_config(flags, program.config_class)
    given_fields = sorted(getattr(cfg, "given", ()))  # a copy from before the harness does not say
    cfg = program.settle(cfg)
    if request.get("look", True):
        check_outputs(cfg)
    data, tokens = describe_data(program, cfg, request, opened)
    if data.get("content") != "conversations":  # only packing tells how many rows those fill
        program.check_sizes(cfg, data["train_tokens"], data["val_tokens"])

    ranks = request.get("ranks", 1)
    gpu = None if cfg.device == "cpu" else request.get("gpu")
    kernels = choose_kernels(cfg, gpu["capability"] if gpu else 0)
    model = shapes_only(cfg, data["vocab"], kernels, bool(gpu))

    as_packed = cfg
    if data["missing"] and data.get("content") == "conversations":  # unlike text, they lose nothing to packing
        as_packed = overridden(cfg, {"packing": "contiguous"})
    counts = count_rows(as_packed, tokens, data["train_tokens"], data["val_tokens"])
    per_epoch = counts.per_epoch[0]
    schedule = program.schedule_class(cfg, per_epoch, count_parameters(model))

    rows = schedule.rows(schedule.steps).start  # all that the run trains on
    memory = describe_memory(program, model, schedule, ranks, gpu)
    notes = [*data["notes"], *counts.notes, *kernels.notes, *model_notes(model, ranks)]
    if means_one_epoch(cfg) and not extra_places(cfg) and rows > 1.5 * per_epoch:
        notes.append(
            f"the recipe means to see its data once, but will repeat it {rows / per_epoch:.0f} times; "
            f"prepare TRAIN_TOKENS={round(rows * counts.tokens_per_row)} in another DATA_DIR for one pass"
        )
    counted, executed = sampled_flops(model, schedule)
    run = {
        "recipe": recipe,
        "config": asdict(cfg),
        "defaults": asdict(program.config_class()),
        "idle_defaults": idle_defaults(program.config_class, cfg, given_fields),
        "given": given_fields,
        "weights": describe_weights(model, schedule, data),
        "notes": notes,
        "device": "cuda" if gpu else cfg.device,
        "torch_cuda": torch.version.cuda,
        "precision": kernels.precision,
        "compile": kernels.compile,
        "trials": tunes(cfg, bool(gpu)),
        "parameters": count_parameters(model),
        "steps": schedule.steps,
        "tokens": rows * cfg.seq_len,
        "flops_per_token": [counted[0], counted[-1]],
        "executed_flops_per_token": sum(executed) / len(executed),
        "validations": len(schedule.validations),
        "validation_tokens": counts.validation * cfg.seq_len,
        "time_budget_minutes": cfg.time_budget,
    }
    if program.is_checked:
        run["self_check"] = self_check_standing(program.trainer, cfg)
    run = data | run | memory
    at_the_fork = describe_fork(run, model, program.schedule_class, per_epoch, request.get("awaited", False))
    if extra_places(cfg):
        run["mixture"] = describe_mixture(cfg, schedule, counts.per_epoch, at_the_fork)
    program.amend_description(run, model)
    return run


def serve_description(program: Program) -> None:
    request = json.load(sys.stdin)
    opened: dict[Any, Data] = {}
    try:
        runs = [describe(program, flags, request, opened) for flags in request["variants"]]
        answer: Json = {"runs": runs}
    except (UserError, OSError) as error:
        answer = {"error": str(error)}
    except Exception as error:
        answer = {"error": explain_in_one_line(error)}
    print("\n" + json.dumps(answer))
