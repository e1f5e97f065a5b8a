"""Check training flags and data, and describe the run that they make, without training.

    echo '{"variants": [["--recipe", "slow"]], "gpu": {"capability": 9, "memory_gb": 79}}' | python train/describe.py

This is how the launcher, which never imports torch, learns what only the trainer knows. The request:

    variants    a list of flags for each run; the answer has an entry in "runs" for each
    ranks, gpu  the hardware; a memory_gb of 0 is unknown
    program     train_gpt, chain or benchmark
    data        the data to take unless flags or recipe name other
    expected    train_tokens, val_tokens and vocab to assume if the data is missing; the answer then says "missing"
    look        false if the data is on a disk that cannot be seen from here

A refusal is {"error": message}.
"""

from __future__ import annotations

import json
import os
import sys
from dataclasses import replace
from typing import Any

import benchmark
import chain
import codec
import torch
import train_gpt as gpt

Json = dict[str, Any]

OFFICIAL_SIZE = {"train_tokens": 10**8, "val_tokens": 10**7, "vocab": 50257}
GIB = 2**30
PREVIEW_TOKENS = 60
PROGRAMS: dict[str, tuple[type[gpt.Config], type[gpt.Schedule]]] = {
    "train_gpt": (gpt.Config, gpt.Schedule),
    "chain": (chain.ChainConfig, chain.ChainSchedule),
    "benchmark": (benchmark.BenchmarkConfig, gpt.Schedule),
}


def widest_that_fits(model: gpt.GPT, ranks: int, memory: float, extra: int) -> int | None:
    for width in range(model.cfg.n_embd // 128 * 128, 0, -128):
        narrower = replace(model.cfg, n_embd=width, n_head=width // 128)
        its_extra = extra * (width / model.cfg.n_embd) ** 2
        if gpt.fit_memory(gpt.shapes_only(narrower, model.vocab, model.kernels, True), ranks, memory - its_extra):
            return width
    return None


def micro_batch(model: gpt.GPT, ranks: int, memory_gb: float, extra: int) -> tuple[int, bool]:
    """The rows per micro-batch and whether layers are recomputed, or a refusal that says what would fit."""
    memory = memory_gb * GIB
    if fit := gpt.fit_memory(model, ranks, memory - extra):
        return fit
    need = (gpt.memory_need(model, ranks, 1, True) + extra) / gpt.USABLE_MEMORY
    ways = [f"a GPU with {need / GIB:.0f} GB"]
    for count in (2, 4, 8, 16, 32, 64):
        if count > ranks and gpt.fit_memory(model, count, memory - extra):
            ways.append(f"{count} of these GPUs")
            break
    if width := widest_that_fits(model, ranks, memory, extra):
        ways.append(f"the flags --n-embd {width} --n-head {width // 128}")
    raise gpt.UserError(
        f"{gpt.count_parameters(model):,} parameters do not fit {ranks} GPU(s) of {memory_gb:g} GB, even one row at "
        f"a time. What would: {', or '.join(ways)}"
    )


def absolute(spec: str) -> str:
    if not spec or spec.startswith("s3://"):
        return spec
    return os.path.abspath(os.path.expanduser(spec))


def open_data(cfg: gpt.Config, opened: dict[Any, gpt.Data]) -> gpt.Data:
    """Opening reads every token, so the variants of a sweep share what they can."""
    held_out = (getattr(cfg, "heldout_tokens", 0), getattr(cfg, "mixture_rows", 0))
    key = (cfg.input_bin, cfg.input_val_bin, cfg.vocab_size, cfg.eval_tokens, held_out, any(held_out) and cfg.seq_len)
    if key not in opened:
        opened[key] = gpt.Data(cfg)
        if isinstance(cfg, chain.ChainConfig):
            chain.hold_out(cfg, opened[key])
    return opened[key]


def preview(data: gpt.Data) -> str:
    """The first training tokens: as text if their tokenizer is at hand, else as ids."""
    ids = data.train.read(0, PREVIEW_TOKENS).tolist()
    try:
        stored = data.tokenizer_files().get("tokenizer.json")
        text = codec.load(data.tokenizer, data.bos, stored).decode(ids)
    except codec.Unavailable:
        return "ids " + " ".join(map(str, ids[:12]))
    return codec.printable(" ".join(text.split()))[:80]


def describe_data(cfg: gpt.Config, request: Json, opened: dict[Any, gpt.Data]) -> Json:
    cfg.input_bin = absolute(cfg.input_bin or request.get("data", ""))
    cfg.input_val_bin = absolute(cfg.input_val_bin)
    answer = {"input_bin": cfg.input_bin, "input_val_bin": cfg.input_val_bin, "notes": [], "missing": ""}
    try:
        if not request.get("look", True) or not cfg.input_bin:
            raise gpt.MissingData("the data cannot be checked from here")
        data = open_data(cfg, opened)
    except gpt.MissingData as error:
        expected = request.get("expected") or OFFICIAL_SIZE
        return answer | expected | {"missing": str(error), "vocab": cfg.vocab_size or expected["vocab"]}

    as_it_runs = replace(cfg, seed=cfg.seed + cfg.chain) if isinstance(cfg, chain.ChainConfig) else cfg
    gpt.refuse_changes(as_it_runs, data)
    return answer | {
        "tokenizer": data.tokenizer,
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


def describe_memory(model: gpt.GPT, schedule: gpt.Schedule, ranks: int, gpu: Json | None) -> Json:
    """What the run takes of a device's memory, and of the disk."""
    cfg = model.cfg
    count = gpt.count_parameters(model)
    teacher = 2 * count if isinstance(cfg, chain.ChainConfig) else 0  # bytes, in bf16
    if gpu:
        most, recompute = micro_batch(model, ranks, gpu["memory_gb"] or 10**6, teacher)
    else:
        most, recompute = gpt.fit_memory(model, ranks, gpt.cpu_memory(model, ranks)) or (1, True)
    rows, accumulation = gpt.micro_batch_plan(cfg, ranks, most)

    copies = 2 + len(gpt.running_averages(cfg))  # the weights, the momentum and the averages
    checkpoint = 4 * (copies * count + 2 * gpt.head_parameters(model)) + teacher
    final_weights = 4 * count
    snapshots = 2 * count * schedule.snapshots()
    return {
        "micro_batch": rows,
        "accumulation": accumulation,
        "recompute": recompute,
        "memory_bytes": gpt.memory_need(model, ranks, rows, recompute) + teacher,
        "checkpoint_bytes": checkpoint,
        "snapshots": schedule.snapshots(),
        "disk_bytes": (gpt.Checkpoints.KEEP + 1) * checkpoint + final_weights + snapshots,
    }


def describe(flags: list[str], request: Json, opened: dict[Any, gpt.Data]) -> Json:
    config_class, schedule_class = PROGRAMS[request.get("program", "train_gpt")]
    cfg, recipe = gpt.parse_config(flags, config_class)
    if request.get("look", True):
        gpt.check_outputs(cfg)
    data = describe_data(cfg, request, opened)
    ranks = request.get("ranks", 1)
    gpu = None if cfg.device == "cpu" else request.get("gpu")
    kernels = gpt.choose_kernels(cfg, gpu["capability"] if gpu else 0)
    model = gpt.shapes_only(cfg, data["vocab"], kernels, bool(gpu))
    per_epoch = gpt.epoch_rows(cfg, data["train_tokens"])
    schedule = schedule_class(cfg, per_epoch, gpt.count_parameters(model))

    rows = schedule.rows(schedule.steps).start
    memory = describe_memory(model, schedule, ranks, gpu)
    notes = [*data["notes"], *kernels.notes, *gpt.model_notes(model, ranks)]
    if cfg.tokens_per_parameter and rows > 1.5 * per_epoch:
        notes.append(
            f"the recipe means to see its data once, but will repeat it {rows / per_epoch:.0f} times; "
            f"prepare TRAIN_TOKENS={rows * (cfg.seq_len + 1)} in another DATA_DIR for one pass"
        )
    counted, executed = zip(*(schedule.flops(model, schedule.steps * i // 100) for i in range(100)), strict=True)
    run = {
        "recipe": recipe,
        "notes": notes,
        "device": "cuda" if gpu else cfg.device,
        "torch_cuda": torch.version.cuda,
        "precision": kernels.precision,
        "compile": kernels.compile,
        "trials": gpt.tunes(cfg, bool(gpu)),
        "parameters": gpt.count_parameters(model),
        "steps": schedule.steps,
        "tokens": rows * cfg.seq_len,
        "flops_per_token": [counted[0], counted[-1]],
        "executed_flops_per_token": sum(executed) / len(executed),
        "validations": len(schedule.validations),
        "validation_tokens": len(gpt.validation_rows(cfg, data["val_tokens"])) * cfg.seq_len,
        "time_budget_minutes": cfg.time_budget,
    }
    return data | run | memory


def main() -> None:
    request = json.load(sys.stdin)
    opened: dict[Any, gpt.Data] = {}
    try:
        answer: Json = {"runs": [describe(flags, request, opened) for flags in request["variants"]]}
    except (gpt.UserError, OSError) as error:
        answer = {"error": str(error)}
    print(json.dumps(answer))


if __name__ == "__main__":
    main()
