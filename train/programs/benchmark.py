"""Measure what an allocation is worth, after checking each fast kernel against the plain code.

    torchrun --standalone --nproc-per-node 8 train benchmark --recipe tiny --run-dir runs/benchmark

It takes the trainer's flags, trains on random tokens, and writes benchmark.json and a report, benchmark.md.
"""

from __future__ import annotations

import functools
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.batches import epoch_rows
from harness.config import fit_to_vocabulary, opt, overridden
from harness.engine import kind_of_phase
from harness.entry import start
from harness.errors import UserError
from harness.files import FORMAT_VERSION, atomic, write_json, write_tensors
from harness.kernel_choice import kernels_for_all
from harness.kernels import DTYPES, Kernels, describe_kernels
from harness.model import build_model
from harness.parameters import count_parameters
from harness.program import Program
from harness.ranks import World, device_name
from harness.records import matrix_rate, telemetry, versions
from harness.trials import Trial, allowed_error, checked_gradients, scramble, worst_error
from harness.tuner import make_tuner, tunes
from harness.vocabulary import TOKENIZERS
from train_gpt import Config, Engine, Schedule, Trainer

NCCL_LOG = Path(tempfile.gettempdir(), f"slowrun-nccl-{os.getpid()}.log")

# By track: the record's parameters, and its tokens per second on each of its eight H100s.
RECORD_RATES = {
    "tiny": (316_935_848, 219_200),
    "slow": (1_443_722_775, 38_800),
    "two_hour": (1_443_722_775, 39_000),
    "nanochat": (1_384_122_122, 123_000),
}
# The first pattern that fits a kernel's name gives its kind. FlexAttention's kernels are Triton templates.
# The compiler names its other kernels after all the operations around them, attention and products among them.
KERNEL_KINDS = {
    "communication": r"nccl|gloo|c10d",
    "attention": r"^triton_tem|^(?!triton_).*(flash|fmha|flex|sdpa|attention|fa4)",
    "matrix products": r"^(?!triton_).*(gemm|nvjet|cutlass|xmma|mm$|_linear)",
    "the rest": r"",
}


@dataclass
class BenchmarkConfig(Config):
    """Check each fast kernel against the plain code, and measure what an allocation is worth."""

    IS_PROGRAM = True

    seconds: float = opt(20.0, "how long each phase of the recipe is timed")


def gradients(cfg: Config, kernels: Kernels, device: torch.device) -> tuple[float, list[Tensor]]:
    """The loss of a small model with scrambled weights, and its gradients."""
    model = build_model(cfg, 1000, kernels, device)
    scramble(model)
    rows = torch.randint(1000, (2, cfg.seq_len + 1), generator=torch.Generator().manual_seed(0)).to(device)
    phase = model.trial_phase(whole_step=True)
    with model.autocast():
        loss, _ = model.loss(model(rows[:, :-1], phase), rows, torch.ones(2, device=device), phase)
    loss.backward()
    return loss.item(), checked_gradients(model)


def check_fast_kernels(cfg: Config, kernels: Kernels, device: torch.device) -> Iterator[tuple[str, float, bool]]:
    """Switch the usual kernels on one after the other: each one's name, its worst gradient's error, and the verdict."""
    # A few layers of width 256, one of them with a window. Each trainer takes the fields that it has.
    in_gpt = {"n_layer": 2, "n_embd": 256, "n_head": 2, "mlp_hidden": 0, "dropout": 0.0, "windows": [[0, 0.5, 1.0]]}
    in_nanochat = {"depth": 3, "aspect_ratio": 64, "head_dim": 128, "short_window": 128}
    small = overridden(cfg, in_gpt | in_nanochat | {"seq_len": 256})
    plain_loss, plain = gradients(small, Kernels(), device)
    steps = {
        kernels.precision: Kernels(kernels.precision),
        "compile": Kernels(kernels.precision, compile=kernels.compile),
        f"{kernels.windows} windows": Kernels(kernels.precision, kernels.windows, kernels.compile),
        "fp8 head": Kernels(kernels.precision, kernels.windows, kernels.compile, kernels.fp8),
    }
    before = Kernels()
    for name, tried in steps.items():
        if tried != before:
            loss, grads = gradients(small, tried, device)
            error = worst_error(grads, plain)
            yield name, error, error < allowed_error(tried) and abs(loss / plain_loss - 1) < 0.01
        before = tried


def all_reduce_rate(world: World) -> float | None:
    """Bus bandwidth in bytes/s, as nccl-tests counts it."""
    if world.size == 1:
        return None
    x = torch.zeros(2**26 if world.device.type == "cuda" else 2**22, device=world.device)
    world.sum(x)[0].item()
    began = time.perf_counter()
    for _ in range(5):
        world.sum(x)
    x[0].item()
    return 5 * x.nbytes * 2 * (world.size - 1) / world.size / (time.perf_counter() - began)


def transport(world: World) -> str:
    if world.device.type != "cuda":
        return "gloo over TCP"
    log = NCCL_LOG.read_text() if NCCL_LOG.exists() else ""
    routes = re.findall(r" via ([A-Za-z0-9]+(?:/[A-Za-z_]+)?)", log)
    return "NCCL " + (", ".join(sorted(set(routes))) or "(set no NCCL_DEBUG to have the route found)")


def write_rate(folder: Path) -> float:
    x = torch.rand(2**26)
    began = time.perf_counter()
    write_tensors(folder / "probe.safetensors", {"x": x}, {})
    seconds = time.perf_counter() - began
    (folder / "probe.safetensors").unlink()
    return x.nbytes / seconds


def kind_of_kernel(name: str) -> str:
    return next(kind for kind, pattern in KERNEL_KINDS.items() if re.search(pattern, name, re.IGNORECASE))


def time_by_kind(step: Callable[[], Any], device: torch.device) -> dict[str, float]:
    """Each kind of kernel's share of one step's time on the device."""
    kinds = torch.profiler.ProfilerActivity
    activity = kinds.CUDA if device.type == "cuda" else kinds.CPU
    with torch.profiler.profile(activities=[activity], acc_events=True) as profiler:  # torch 2.11 warns otherwise
        step()
    times = dict.fromkeys(KERNEL_KINDS, 0.0)
    for event in profiler.key_averages():
        kind = kind_of_kernel(event.key)
        if device.type != "cuda":
            times[kind] += event.self_cpu_time_total
        elif event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation:
            times[kind] += event.self_device_time_total
    total = sum(times.values())
    return {kind: time / total for kind, time in times.items() if time}


def seconds_per_step(step: Callable[[], Any], seconds: float, world: World) -> float:
    step()  # the first one compiles
    times: list[float] = []
    while not times or not world.agree(sum(times) >= seconds)[0]:
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    return sum(times) / len(times)


def vocabulary(cfg: Config) -> int:
    return cfg.vocab_size or TOKENIZERS["gpt2"][0]


def time_recipe(cfg: BenchmarkConfig, kernels: Kernels, world: World) -> dict[str, Any]:
    """Tokens/s and FLOP/s over a whole run, from timing each of its phases."""
    engine = Engine(replace(cfg), vocabulary(cfg), kernels, world)
    schedule = Schedule(cfg, epoch_rows(cfg, 10**8), count_parameters(engine.model))
    total = cfg.batch_rows
    if not kernels.compile and total > 2 * engine.micro * world.size:
        # A slow device gets a part of the batch. That overstates the optimizer's share, which is small there.
        total = 2 * engine.micro * world.size
        engine.cfg.mg_groups = world.size
    tokens = total * cfg.seq_len

    def take_step(step: int) -> None:
        phase = schedule.at(step)
        rows = torch.randint(vocabulary(cfg), (len(engine.my_rows(total, phase)), cfg.seq_len + 1))
        engine.step(rows, total, phase, step).tolist()

    phases: dict[Any, list[int]] = {}  # a hundred evenly spaced steps, by what they cost
    for step in (schedule.steps * i // 100 for i in range(100)):
        phases.setdefault(kind_of_phase(schedule.at(step)), []).append(step)
    seconds = flops = 0.0
    for steps in phases.values():
        label = f"phase        from step {steps[0]:,}"
        world.say(f"{label}: timing")
        pace = seconds_per_step(functools.partial(take_step, steps[0]), cfg.seconds, world)
        world.say(f"{label}: {tokens / pace:,.0f} tokens/s")
        seconds += len(steps) * pace
        flops += len(steps) * schedule.flops(engine.model, steps[0])[1]

    memory = telemetry(world.device)
    return {
        "tokens_per_second": 100 * tokens / seconds,
        "flops_per_device": flops * tokens / seconds / world.size,
        "peak_memory_gb": memory.get("system/gpu_memory_gb", memory["system/host_memory_gb"]),
        "micro_batch": engine.micro_size(total, schedule.at(0)),
        "parameters": count_parameters(engine.model),
        "profile": time_by_kind(functools.partial(take_step, 0), world.device),
    }


def check_usual_kernels(cfg: Config, kernels: Kernels, world: World) -> dict[str, float]:
    errors = {}
    for name, error, passed in check_fast_kernels(cfg, kernels, world.device):
        world.say(f"check        {name}: gradients differ from the plain code's by at most {error:.2%}")
        errors[name] = error
        if not passed:
            raise UserError(
                f"{name} gives wrong results on {device_name(world.device)}. Train without it "
                "(--no-fp8-head, --attention mask, --compile off or --precision fp32), and please report this"
            )
    if not errors:
        world.say("check        this hardware takes only the plain code")
    return errors


def try_candidates(cfg: Config, usual: Kernels, world: World) -> tuple[Kernels, list[dict[str, Any]]]:
    """The chosen kernels, and every trial. They are all run afresh, and later runs take their results."""
    if not tunes(cfg, world.device.type == "cuda"):
        return usual, []
    tuner = make_tuner(Engine, replace(cfg, tune="again"), vocabulary(cfg), usual, world)
    return tuner.choose(), tuner.records()


def measure_machine(kernels: Kernels, folder: Path, world: World) -> dict[str, Any]:
    result: dict[str, Any] = {"matrix_flops": matrix_rate(world.device, DTYPES[kernels.precision])}
    world.say(f"matrix       {result['matrix_flops'] / 1e12:.3g} TFLOP/s in {kernels.precision}")
    if bandwidth := all_reduce_rate(world):
        result |= {"all_reduce_bytes_per_second": bandwidth, "transport": transport(world)}
        world.say(f"all-reduce   {bandwidth / 1e9:.3g} GB/s among {world.size} ranks, {result['transport']}")
    if world.rank == 0:
        result["write_bytes_per_second"] = write_rate(folder)
        world.say(f"checkpoints  {result['write_bytes_per_second'] / 1e6:.0f} MB/s")
    return result


def record_rate(cfg: Config, parameters: int) -> int | None:
    """None if no record has this model."""
    its_parameters, rate = RECORD_RATES.get(cfg.track, (0, 0))
    return rate if parameters == its_parameters and cfg.seq_len == 2048 else None


def beside_the_record(cfg: Config, result: dict[str, Any]) -> str:
    rate = result["tokens_per_second"] / result["world_size"]
    record = record_rate(cfg, result["parameters"])
    if not record:
        return f"{rate:,.0f}; no record has this model"
    return f"{rate:,.0f}, which is {rate / record:.0%} of the record's {record:,} on an H100"


def report(cfg: Config, result: dict[str, Any]) -> str:
    """Markdown, to paste into an issue or a message."""
    software = ", ".join(f"{name} {version}" for name, version in result["versions"].items() if version)
    profile = ", ".join(f"{kind} {share:.0%}" for kind, share in result["profile"].items())
    facts = {
        "Hardware": f"{result['world_size']} x {result['device']}",
        "Software": software,
        "Model": f"{result['parameters']:,} parameters, micro-batches of {result['micro_batch']}",
        "Kernels": result["path"],
        "Tokens/s per device": beside_the_record(cfg, result),
        "MFU": f"{result['mfu']:.1%}",
        "Peak memory": f"{result['peak_memory_gb']:.1f} GiB",
        "Time by kind of kernel": profile or "the profiler saw none",
    }
    lines = ["| Benchmark | |", "|---|---|", *(f"| {name} | {text} |" for name, text in facts.items())]
    if result["trials"]:
        lines += ["", "| Candidate, on two layers | Result |", "|---|---|"]
    for trial in result["trials"]:
        summary = Trial(trial["error"], trial["seconds"], trial["problem"]).summary()
        lines.append(f"| {trial['path']} | {summary.replace('|', '/')} |")
    return "\n".join(lines) + "\n"


def run_benchmark(cfg: BenchmarkConfig, world: World) -> None:
    folder = Path(cfg.run_dir)
    folder.mkdir(parents=True, exist_ok=True)
    fit_to_vocabulary(cfg, vocabulary(cfg))
    usual = kernels_for_all(cfg, world)
    kernels, trials = try_candidates(cfg, usual, world)
    for note in kernels.notes:
        world.say(f"note: {note}")
    result: dict[str, Any] = {
        "schema_version": FORMAT_VERSION,
        "device": device_name(world.device),
        "world_size": world.size,
        "precision": kernels.precision,
        "versions": versions(),
        "path": describe_kernels(kernels),
        "trials": trials,
        "checks": check_usual_kernels(cfg, kernels, world),
    }
    result |= measure_machine(kernels, folder, world)
    result |= time_recipe(cfg, kernels, world)
    result["mfu"] = result["flops_per_device"] / (1e12 * cfg.peak_tflops or result["matrix_flops"])
    world.say(
        f"recipe       {result['tokens_per_second']:,.0f} tokens/s, MFU {result['mfu']:.1%}, "
        f"peak memory {result['peak_memory_gb']:.1f} GiB at {result['micro_batch']} rows per micro-batch"
    )
    text = report(cfg, result)
    world.say(f"\n{text}")
    if world.writes:
        write_json(folder / "benchmark.json", result)
        with atomic(folder / "benchmark.md") as handle:
            handle.write(text.encode())
    NCCL_LOG.unlink(missing_ok=True)


class BenchmarkProgram(Program):
    is_checked = False  # it reports speeds, and no loss

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self.config_class = BenchmarkConfig

    def run(self, cfg: BenchmarkConfig, world: World) -> None:
        run_benchmark(cfg, world)


if __name__ == "__main__":
    if "NCCL_DEBUG" not in os.environ:  # NCCL names its routes only in its log
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(NCCL_LOG))
    start(Trainer, BenchmarkProgram)
