"""The usual kernels for a device, and why a choice of them may be impossible on it."""

from __future__ import annotations

import os
import shutil
import sysconfig
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.attention import ATTENTION, attend, flash_has_windows, window_mask
from harness.code_scan import probes_gradients
from harness.config import RunConfig
from harness.errors import UserError, first_line
from harness.fp8 import fp8_product
from harness.fused_block import why_no_fused_norms
from harness.kernels import DTYPES, KERNEL_SWITCHES, Kernels
from harness.model import shapes_only
from harness.ranks import World, capability_of, node_name


def obstacle_to(kernels: Kernels, cfg: RunConfig, device: torch.device) -> str:
    """Why the compiler, or the fused windows or fp8 head on top of it, cannot work here; empty if a trial works."""
    if not (shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")):
        return "there is no C compiler (load a gcc module)"
    if not Path(sysconfig.get_paths()["include"], "Python.h").exists():
        return "this Python has no Python.h (use a conda or module Python)"
    try:
        x = torch.ones(64, 64, device=device)
        if kernels.fp8:
            gradient = fp8_product(x, x, 1, 1).to(torch.float8_e5m2)
            fp8_product(gradient, x, 1, 1)
        elif kernels.windows == "flex":
            # Its blocks for this head size and precision may not fit the GPU's shared memory.
            heads, head_size, _, _ = cfg.attention_shape()
            shape = (3, 1, cfg.seq_len, heads, head_size)
            q, k, v = x.new_ones(shape, dtype=DTYPES[kernels.precision], requires_grad=True)
            window = window_mask(cfg.seq_len // 2, cfg.seq_len, "flex", device)
            torch.compile(attend, fullgraph=True, dynamic=False)(q, k, v, window).sum().backward()
        else:
            torch.compile(lambda x: x.sin() + 1)(x)
    except Exception as error:
        return f"a trial failed ({first_line(error)})"
    return ""


def choose_precision(cfg: RunConfig, capability: float) -> str:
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


def meta_model(cfg: RunConfig) -> Any:
    return shapes_only(cfg, cfg.vocab_size or 64, Kernels(), on_gpu=False)


def suits_fp8(cfg: RunConfig) -> bool:
    """The kernels take sizes that 16 divides. A small matrix that does not fit only stays in bf16."""
    layer = meta_model(cfg).layer_calls()[0]
    largest = max(layer.parameters(), key=Tensor.numel)
    return all(size % 16 == 0 for size in (cfg.seq_len, *largest.shape[-2:]))


def impossible(kernels: Kernels, cfg: RunConfig, capability: float) -> str:
    """Why these kernels cannot exist for this run, whatever is installed; empty if they can."""
    if kernels.windows not in ATTENTION:
        return f"--attention must be auto or one of {', '.join(ATTENTION)}, not {kernels.windows!r}"
    attention = ATTENTION[kernels.windows]
    if capability < attention.oldest_gpu:
        return f"--attention {kernels.windows} needs a GPU of compute capability {attention.oldest_gpu}: use auto"
    if capability > attention.newest_gpu:
        return f"--attention {kernels.windows} has no kernels for compute capability {capability}: use auto"
    if cfg.attention_shape().by_document and kernels.windows not in ("mask", "flex"):
        return f"--attention {kernels.windows} cannot keep to documents: use auto"
    if kernels.windows == "flex" and not kernels.compile:
        return "--attention flex needs torch.compile: use auto for both"
    if kernels.windows not in ("mask", "flex") and attention.oldest_gpu and kernels.precision == "fp32":
        return f"--attention {kernels.windows} has no fp32: use auto"
    if kernels.weight_copies and kernels.precision == "fp32":
        return "--weight-copies on needs bf16 or fp16: use auto"
    if kernels.fused_sums and not kernels.compile:
        return "--fused-sums on needs torch.compile: use auto for both"
    if kernels.fused_norms and not (kernels.fused_sums and kernels.precision == "bf16" and capability):
        return "--fused-norms on needs a GPU, bf16 and fused sums: use auto"
    if kernels.fused_sums and probes_gradients(type(cfg)):
        return "--fused-sums on hides gradients from your edit's autograd.grad, retain_grad or hooks: use auto"
    if kernels.fused_norms and (why_not := why_no_fused_norms(meta_model(cfg))):
        return f"--fused-norms on {why_not}: use auto"
    if kernels.compiler_tuning and not kernels.compile:
        return "--compiler-tuning on needs torch.compile: use auto for both"
    if kernels.fp8_layers and (kernels.precision != "bf16" or 0 < capability < 8.9):
        return "--fp8-layers needs bf16, and a GPU of compute capability 8.9 or more: add --no-fp8-layers"
    if kernels.fp8_layers and not suits_fp8(cfg):
        return "--fp8-layers needs multiples of 16 for the model's width, its MLP's and --seq-len"
    return ""


def choose_kernels(cfg: RunConfig, capability: float, obstacle: Callable[[Kernels], str] = lambda _: "") -> Kernels:
    """The usual kernels for a compute capability, 0 being a CPU, under those that flags force. Trials start here."""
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

    def works(kernels: Kernels, name: str) -> bool:
        why_not = obstacle(kernels)
        if why_not:
            notes.append(f"not using {name}: {why_not}")
        return not why_not

    windows = "mask"
    shape = cfg.attention_shape()
    fusable = capability >= 8 and shape.head_size in range(16, 257, 8)
    if cfg.attention != "auto":
        windows = cfg.attention
    elif fusable and compiled and works(Kernels(precision, "flex", compile=True), "FlexAttention"):
        windows = "flex"
    elif fusable and precision != "fp32" and not shape.by_document and flash_has_windows():
        windows = "flash"
    elif capability:
        notes.append("sliding windows use a mask: there is no fused kernel for this GPU, head size and torch")

    fp8 = False
    fp8_shapes = shape.heads * shape.head_size % 16 == 0 and cfg.seq_len % 16 == 0
    if cfg.fp8_head and capability >= 9 and compiled and precision == "bf16" and fp8_shapes:
        fp8 = works(Kernels(fp8=True), "fp8")

    forced = {name: getattr(cfg, name) == "on" for name in KERNEL_SWITCHES}
    if forced["fused_norms"] and cfg.fused_sums == "auto":
        forced["fused_sums"] = True
    kernels = Kernels(precision, windows, compiled, fp8, tuple(notes), **forced, fp8_layers=cfg.fp8_layers)
    if cfg.fp8_layers:
        kernels = replace(kernels, exact_maxima=cfg.takes_exact_maxima())
    if why_not := impossible(kernels, cfg, capability):
        raise UserError(why_not)
    return kernels


def kernels_for_all(cfg: RunConfig, world: World) -> Kernels:
    """The kernels that every rank can take. Ranks on different ones would not enter the same collectives."""

    def obstacle(kernels: Kernels) -> str:
        for node, why in world.gather([node_name(), obstacle_to(kernels, cfg, world.device)]):
            if why:
                return f"{why}, on {node}"
        return ""

    oldest = min(world.gather(capability_of(world.device)))
    return choose_kernels(cfg, oldest, obstacle)
