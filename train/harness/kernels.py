"""The ways in which one model can be run: precision, attention kernel, compilation and fusion."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch

from harness.fused_sums import fusing_pass

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Kernels:
    """How this hardware runs the model. The defaults are the plain code that fast kernels are checked against."""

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
    exact_maxima: bool = False  # the layers' fp8 scales follow each tensor's largest value, so that none saturates

    def choices(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "notes"}

    def switched_on(self) -> list[str]:
        """In words."""
        words = {"compile": "compiled", "fp8": "fp8 head"}
        return [words.get(name, name.replace("_", " ")) for name, value in self.choices().items() if value is True]


# The choices that change only the speed, and are on or off, each with the setting that wins a close race.
# RunConfig has a field for each.
KERNEL_SWITCHES = {
    "fused_sums": True,
    "fused_norms": True,
    "weight_copies": True,
    "joined_products": False,
    "compiler_tuning": False,
}


def describe_kernels(kernels: Kernels) -> str:
    return ", ".join([kernels.precision, f"{kernels.windows} attention", *kernels.switched_on()])


def compile_with(kernels: Kernels, function: Callable[..., Any]) -> Callable[..., Any]:
    if not kernels.compile:
        return function
    torch._dynamo.config.recompile_limit = 64  # each kind of layer and shape of matrix is a graph of its own
    torch._dynamo.config.skip_nnmodule_hook_guards = False  # or a layer with a hook takes the graph of one without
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
